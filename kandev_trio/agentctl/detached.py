"""agentctl on another machine: it has no parent, and listens on a UNIX socket of its own."""

import fcntl
import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import platformdirs
import trio

from kandev_trio.agentctl.lease import Lease
from kandev_trio.agentctl.relay import socket_folder
from kandev_trio.agentctl.server import serve
from kandev_trio.agentctl.site import Site
from kandev_trio.protocol.operations import LEFTOVERS
from kandev_trio.protocol.packets import DetachedStart
from kandev_trio.support import websocket


async def serve_detached(start: DetachedStart) -> None:
    """Run until the lease ends. Nothing of it stays but its leftovers, if there are any."""
    # Not a home: this machine's own daemon must not take its worktrees for strays.
    folder = Path(start.folder or platformdirs.user_data_dir("kandev-trio-machine"))
    site = Site(Path.home() / folder.expanduser(), start.tag)
    leftovers = site.transfer_path(f"{start.runtime}/{LEFTOVERS}")
    private = Path(socket_folder(start.runtime))
    private.mkdir(0o700)
    try:
        fcntl.flock(os.open(private, os.O_RDONLY), fcntl.LOCK_EX)
        socket = trio.socket.socket(trio.socket.AF_UNIX)
        await socket.bind(str(private / "link"))
        socket.listen()
        os.chdir("/")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        may_enter = partial(websocket.bears_token_with_hash, token_hash=start.token_hash)
        lease = Lease(start.lease, has_lifeline=False)
        await serve(trio.SocketListener(socket), may_enter, lease, leftovers, site)
    finally:
        with suppress(OSError):
            if not leftovers.exists():
                shutil.rmtree(leftovers.parent)
        shutil.rmtree(private, ignore_errors=True)
