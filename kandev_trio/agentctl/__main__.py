"""agentctl's entry point.

The backend starts it with no argument, and sends the token and the path for leftovers on stdin. On
another machine `relay` starts it with one argument, a `DetachedStart`.
"""

import gc
import os
import sys
from pathlib import Path


def main() -> None:
    gc.disable()  # What the imports make is never garbage, so collecting only slows the start.
    import trio

    from kandev_trio.agentctl.server import serve_parent
    from kandev_trio.support.system import raise_descriptor_limit

    raise_descriptor_limit()
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
    if sys.argv[1:]:
        from kandev_trio.agentctl.machine import serve_detached
        from kandev_trio.protocol import codec
        from kandev_trio.protocol.packets import DetachedStart

        trio.run(serve_detached, codec.decode(os.fsencode(sys.argv[1]), DetachedStart))
    elif words := sys.stdin.buffer.readline().decode().split():
        token, leftovers = words
        trio.run(serve_parent, token, Path(os.fsdecode(bytes.fromhex(leftovers))))
    gc.freeze()  # Or the exit, which the backend waits for, would begin with a full collection.


main()
