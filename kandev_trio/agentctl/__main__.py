"""Started by the backend's launcher. The token comes on stdin, and the port goes to stdout."""

import gc
import logging
import sys

import orjson


class _ForLauncher(logging.Formatter):
    """One line a record, which the launcher passes to the backend's own log."""

    def format(self, record: logging.LogRecord) -> str:
        return orjson.dumps([record.levelno, super().format(record)]).decode()


def main() -> None:
    gc.set_threshold(50_000)  # As in the command, and likewise before the imports.
    import trio

    from kandev_trio.agentctl.server import serve

    handler = logging.StreamHandler()
    handler.setFormatter(_ForLauncher())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    if token := sys.stdin.buffer.readline().decode().strip():
        trio.run(serve, token)
    gc.freeze()


main()
