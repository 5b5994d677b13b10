"""agentctl's task tree. It lives until its lease ends, it is told to stop, or it is signalled."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import orjson
import psutil
import trio

from kandev_trio.agentctl.connections import Connections
from kandev_trio.agentctl.executions import Executions
from kandev_trio.agentctl.lease import Lease
from kandev_trio.agentctl.reaper import Reaper
from kandev_trio.protocol import link
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.packets import Leaving, Leftovers
from kandev_trio.support import websocket
from kandev_trio.support.acceptor import Acceptor
from kandev_trio.support.files import replace_privately
from kandev_trio.support.sweep import sweep
from kandev_trio.support.tasks import background

if TYPE_CHECKING:  # A local agentctl never needs it, and every boot waits for its imports.
    from kandev_trio.agentctl.site import Site

# For the sweep. A spawn needs more than this, so a link is still taken, and told why it fails.
_RESERVED_DESCRIPTORS = 8
_DELIVERY_SECONDS = 1.0


async def serve_parent(token: str, leftovers: Path) -> None:
    """Serve the backend that holds the other end of our stdin. The port goes to stdout."""
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    lease = Lease(0, has_lifeline=True)
    async with background() as nursery:
        nursery.start_soon(_watch_lifeline, lease)
        with suppress(BrokenPipeError):  # The backend may be shutting down already.
            os.write(sys.stdout.fileno(), b"%d\n" % listener.socket.getsockname()[1])
        await serve(listener, partial(websocket.bears_token, token=token), lease, leftovers)


async def serve(
    listener: trio.SocketListener,
    may_enter: websocket.Guard,
    lease: Lease,
    leftovers: Path,
    site: "Site | None" = None,
) -> None:
    """Run until the lease ends. What could not be delivered by then goes to `leftovers`."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: lease.end(Reason.MACHINE_SHUTDOWN))
    reaper = Reaper()
    try:
        async with background() as nursery:
            await nursery.start(reaper.run)
            executions = Executions(nursery, reaper, lease, site.adapt if site else None)
            operations = partial(site.answer, reaper=reaper) if site else None
            connections = Connections(executions, lease, operations)
            logging.basicConfig(
                level=logging.INFO, format="%(message)s", handlers=[_ToBackend(connections, lease)]
            )
            handler = partial(_serve_connection, may_enter, connections)
            acceptor = Acceptor(listener, handler, reserve=_RESERVED_DESCRIPTORS)
            async with listener, background() as accepting:
                accepting.start_soon(acceptor.accept_into, nursery)
                reason = await lease.run()
            if lease.is_awaited:
                connections.tell(Leaving(reason=reason))
                await executions.halted()
                with trio.move_on_after(_DELIVERY_SECONDS):
                    await executions.changes.until(lambda: not connections.has_news_to_deliver)
                if executions.channels or not site:
                    _leave(Leftovers(reason, executions.undelivered()), leftovers)
    finally:
        # Each handler has swept its own. What is left scrubbed its tag and lost its parent.
        await sweep("", psutil.Process().children())
        reaper.reap()


def _leave(leftovers: Leftovers, path: Path) -> None:
    with suppress(OSError):  # The next boot then knows only that we are gone.
        path.parent.parent.mkdir(exist_ok=True)
        replace_privately(path, leftovers.encode())


async def _watch_lifeline(lease: Lease) -> None:
    async with trio.lowlevel.FdStream(os.dup(sys.stdin.fileno())) as lifeline:
        while await lifeline.receive_some():
            pass
    lease.lose_lifeline()


async def _serve_connection(
    may_enter: websocket.Guard,
    connections: Connections,
    stream: trio.SocketStream,
    admit: Callable[[], None],
) -> None:
    async with websocket.answer(stream) as request:
        if not may_enter(request.headers):
            await request.reject(401)
        elif b"origin" in dict(request.headers):
            await request.reject(403)  # No browser has any business here.
        elif request.path != link.PATH:
            await request.reject(404)
        else:
            admit()
            await connections.serve(await request.accept())


class _ToBackend(logging.Handler):
    """A parent reads our stderr, a line for each record. Any other backend has only the link."""

    def __init__(self, connections: Connections, lease: Lease) -> None:
        super().__init__()
        self._connections = connections
        self._lease = lease
        self._token = trio.lowlevel.current_trio_token()

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record).encode(errors="replace").decode()
        with suppress(OSError, trio.RunFinishedError):
            if self._lease.has_lifeline:
                sys.stderr.buffer.write(orjson.dumps([record.levelno, text]) + b"\n")
                sys.stderr.buffer.flush()
            else:  # The sweep logs from its thread.
                self._token.run_sync_soon(self._connections.log, record.levelno, text)
