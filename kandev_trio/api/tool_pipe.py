"""The MCP server that an agent starts for a host's tools. Usage: tool_pipe.py SOCKET

It only joins its stdio to the host program. It is run by path, with the standard library alone.
"""

import os
import socket
import sys
import threading
from contextlib import suppress

TOKEN_VARIABLE = "KANDEV_TRIO_TOOLS_TOKEN"


def _copy(source: int, target: int) -> None:
    with suppress(OSError), open(target, "wb", closefd=False) as out:
        while data := os.read(source, 65536):
            out.write(data)
            out.flush()


def _send_all(host: socket.socket) -> None:
    _copy(0, host.fileno())
    with suppress(OSError):
        host.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(sys.argv[1])
        except OSError as error:
            sys.exit(f"the program that offered these tools has gone: {error}")
        connection.sendall(os.environ.get(TOKEN_VARIABLE, "").encode() + b"\n")
        threading.Thread(target=_send_all, args=(connection,), daemon=True).start()
        _copy(connection.fileno(), 1)
