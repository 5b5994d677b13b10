"""The first program inside a sandbox. Usage: launcher.py DESCRIPTOR COMMAND...

The sandbox has no network but its own loopback. A socket that listens there can still be served
from outside, so this opens those sockets, sends them out, and becomes the command. No process
stays behind to forward. If its parent has died meanwhile, the send fails and nothing runs.

It also furnishes `HOME`. That must be done inside, where no link of the agent's leads anywhere.

It is run by path, with the standard library alone, and imports little because it runs often.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import sys


def _furnish(
    own: str, folders: list[str], links: dict[str, str], servers: dict[str, object]
) -> None:
    """What fails is skipped, or a mess in `HOME` could keep even `exec` from starting."""
    for folder in folders:
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError:
            continue
    for path, target in links.items():
        try:
            if os.path.islink(path) and os.readlink(path) == target:
                continue
            # Otherwise an earlier link has led into a folder of the person's.
            if os.path.realpath(os.path.dirname(path)).startswith(f"{own}/"):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                if os.path.lexists(path):
                    os.replace(path, f"{path}.replaced")
                os.symlink(target, path)
        except OSError:
            continue
    for path, wanted in servers.items():
        import json

        try:
            with open(path, "a+", encoding="utf-8") as file:
                file.seek(0)
                content = json.loads(file.read() or "{}")
                if content.get("mcpServers") != wanted:
                    file.truncate(0)
                    json.dump(content | {"mcpServers": wanted}, file)
        except (OSError, ValueError, AttributeError):
            continue


def _listen(port: int) -> _socket.socket:
    listener = _socket.socket()
    listener.bind(("127.0.0.1", port))
    listener.listen(1024)
    return listener


def main(descriptor: int, command: list[str]) -> None:
    os.set_inheritable(descriptor, False)  # So its end tells our parent that the exec has worked.
    channel = _socket.socket(fileno=descriptor)
    order = marshal.loads(b"".join(iter(lambda: channel.recv(65536), b"")))
    _furnish(order["folder"], order["folders"], order["links"], order["servers"])

    listeners = [_listen(port) for port in (*order["ports"], 0)]
    numbers = b"".join(each.fileno().to_bytes(4, sys.byteorder) for each in listeners)
    channel.sendmsg([b"!"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)])
    env, proxy = order["env"], f"http://127.0.0.1:{listeners[-1].getsockname()[1]}"
    for name in ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"):
        env[name] = proxy
    env["NO_PROXY"] = env["no_proxy"] = "localhost,127.0.0.1,::1"
    env["NODE_USE_ENV_PROXY"] = "1"

    if order["has_terminal"]:
        import fcntl
        import termios

        os.setsid()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    for ignored in (_signal.SIGTERM, _signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(ignored, _signal.SIG_DFL)
    try:
        os.chdir(order["cwd"])
        os.execvpe(command[0], command, env)
    except OSError as error:
        channel.sendall(b"%d" % (error.errno or 0))
        sys.exit(127)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
