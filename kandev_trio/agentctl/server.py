"""agentctl's task tree. It lives as long as the backend holds the other end of its stdin."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import psutil
import trio
from trio_websocket import ConnectionClosed

from kandev_trio.agentctl.handler import Handler
from kandev_trio.agentctl.reaper import Reaper
from kandev_trio.model.link import AGENT_PATH, HEALTH_PATH
from kandev_trio.support import wire
from kandev_trio.support.acceptor import Acceptor
from kandev_trio.support.sweep import sweep
from kandev_trio.support.tasks import BulkLane, background

# For the sweep. A spawn needs more than this, so a link is still taken, and told why it fails.
_RESERVED_DESCRIPTORS = 8


async def serve(token: str) -> None:
    reaper = Reaper()
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    handler = partial(_serve_connection, token, reaper, BulkLane())
    acceptor = Acceptor(listener, handler, reserve=_RESERVED_DESCRIPTORS)
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        try:
            async with background() as nursery:
                await nursery.start(reaper.run)
                nursery.start_soon(acceptor.accept_into, nursery)
                nursery.start_soon(_watch_lifeline, nursery.cancel_scope)
                with suppress(BrokenPipeError):  # The backend may be shutting down already.
                    os.write(sys.stdout.fileno(), b"%d\n" % listener.socket.getsockname()[1])
                await anext(signals)
        finally:
            # Each handler has swept its own. What is left scrubbed its tag and lost its parent.
            await sweep("", psutil.Process().children())
            reaper.reap()


async def _watch_lifeline(everything: trio.CancelScope) -> None:
    async with trio.lowlevel.FdStream(os.dup(sys.stdin.fileno())) as lifeline:
        while await lifeline.receive_some():
            pass
    everything.cancel()


async def _serve_connection(
    token: str, reaper: Reaper, lane: BulkLane, stream: trio.SocketStream, admit: Callable[[], None]
) -> None:
    async with wire.answer(stream) as request:
        if not wire.bears_token(request.headers, token):
            await request.reject(401)
        elif b"origin" in dict(request.headers):
            await request.reject(403)  # No browser has any business here.
        elif request.path not in (AGENT_PATH, HEALTH_PATH):
            await request.reject(404)
        else:
            admit()
            socket = await request.accept()
            with suppress(ConnectionClosed):
                if request.path == AGENT_PATH:
                    await Handler(socket, reaper, lane).run()
                else:
                    while True:
                        await socket.send_message(await socket.get_message())
