"""Runs Hypercorn's connections behind our own accept loop, for the length of one boot."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import h11
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from starlette.types import Receive, Scope, Send
from trio.lowlevel import enable_ki_protection

from kandev_trio.backend.boot import Boot
from kandev_trio.gateway.api import Caller
from kandev_trio.gateway.drain import Drain
from kandev_trio.gateway.endpoint import Endpoint
from kandev_trio.gateway.routes import make_app
from kandev_trio.protocol import limits
from kandev_trio.support.acceptor import Acceptor
from kandev_trio.support.tasks import Eventual, background

# For clients to read their last events. After it, their sockets are closed by force.
_FAREWELL_SECONDS = 0.3
_CLOSE_FRAME_TOO_BIG = RawData(b"\x88\x02" + (1009).to_bytes(2))


class _Server(TCPServer):
    async def protocol_send(self, event: Event) -> None:
        await super().protocol_send(event)
        # Hypercorn only asks the peer to stop, and goes on storing whatever it still sends.
        if event == _CLOSE_FRAME_TOO_BIG:
            await super().protocol_send(Closed())


async def serve(ready: Eventual[Boot], endpoint: Endpoint, drain: Drain) -> None:
    """Accept from now on, and answer once the boot is ready."""
    config = Config()
    config.errorlog = logging.getLogger("kandev_trio.gateway")
    config.include_server_header = False
    # Past our own limit a frame gets an error that names it. Past this one, a bare close (1009).
    config.websocket_max_message_size = 2 * limits.FRAME_BYTES
    routes = make_app()
    context = WorkerContext(max_requests=None)

    async def serve_connection(stream: trio.SocketStream, admit: Callable[[], None]) -> None:
        came_while_booting = not ready.is_set()

        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            nonlocal came_while_booting
            # Only the first HTTP request was sent unanswered; frames follow the handshake's answer.
            early, came_while_booting = came_while_booting and scope["type"] == "http", False
            state = {"caller": Caller(boot, endpoint, drain, admit, early)}
            # Hypercorn has answered a malformed request itself, which is worth no traceback.
            with suppress(h11.LocalProtocolError):
                await routes({**scope, "state": state}, receive, send)

        with drain.connection():
            boot = await ready.wait()
            app = ASGIWrapper(cast(Any, answer))
            await _Server(app, config, context, {}, cast(Any, stream)).run()

    @enable_ki_protection
    async def accept(connections: trio.Nursery) -> None:
        listener = trio.SocketListener(trio.socket.from_stdlib_socket(endpoint.socket))
        with drain.accepting:
            await Acceptor(listener, serve_connection).accept_into(connections)
        await drain.dismissed.wait()
        await context.terminated.set()  # Closes each connection as soon as it is idle.

    async with trio.open_nursery() as connections:
        async with background() as accepting:
            accepting.start_soon(accept, connections)
            await (await ready.wait()).subscriptions.closed.wait()
        if drain.under_way:
            drain.dismiss()
        await context.terminated.set()
        connections.cancel_scope.relative_deadline = _FAREWELL_SECONDS
