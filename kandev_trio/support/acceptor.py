"""The accept loop of the gateway and of agentctl.

`trio.serve_listeners` lets one handler's exception end the server, and accepts without limit. Here,
whatever a connection does ends that connection only.
"""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from math import inf

import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.support import descriptors

log = logging.getLogger(__name__)

SECONDS_TO_AUTHENTICATE = 10
MOST_UNAUTHENTICATED = 128
_MOST_RESERVED = 256
# A host program may itself hold most of its descriptors. That must not shut everybody out.
_ALWAYS_SERVED = 4
_IDLE_SECONDS = 0.5
_RETRY_SECONDS = 0.05
_WARNING_INTERVAL_SECONDS = 60
_HANG_UPS = (trio.BrokenResourceError, trio.ClosedResourceError, ConnectionError)

Handler = Callable[[trio.SocketStream, Callable[[], None]], Awaitable[None]]
"""Serves one connection, and calls its second argument once the peer has shown the token."""


class Acceptor:
    """Accepts connections. Those that have not shown the token are kept few and short-lived.

    Connections never get the last `reserve` descriptors, which the rest of the process needs:
    newcomers wait in the listener's backlog until there is room. The default is a quarter of the
    limit, and at most 256.
    """

    def __init__(
        self, listener: trio.SocketListener, handler: Handler, *, reserve: int | None = None
    ) -> None:
        self._listener = listener
        self._handler = handler
        self._reserve = reserve
        self._connections = 0
        self._unauthenticated: dict[trio.CancelScope, float] = {}  # When each came, oldest first.
        self._warned_at = -inf

    @enable_ki_protection
    async def accept_into(self, nursery: trio.Nursery) -> None:
        """Serve each connection as a task in `nursery`, until this is cancelled."""
        while True:
            stream = await self._accept()
            if len(self._unauthenticated) >= MOST_UNAUTHENTICATED:
                # The oldest goes, so that idlers cannot lock out a client that has the token.
                self._drop(next(iter(self._unauthenticated)))
            scope = trio.move_on_after(SECONDS_TO_AUTHENTICATE)
            self._unauthenticated[scope] = trio.current_time()
            self._connections += 1
            nursery.start_soon(self._serve, stream, scope)

    async def _accept(self) -> trio.SocketStream:
        while True:
            await trio.lowlevel.wait_readable(self._listener.socket)
            reserve = self._reserve or min(descriptors.limit() // 4, _MOST_RESERVED)
            try:
                if self._connections < _ALWAYS_SERVED or descriptors.free() > reserve:
                    return await self._listener.accept()
            except OSError as error:
                if not descriptors.is_shortage(error):
                    raise
            self._make_room()
            await trio.sleep(_RETRY_SECONDS)  # Nothing reports that a descriptor was closed.

    def _make_room(self) -> None:
        now = trio.current_time()
        for scope, came_at in list(self._unauthenticated.items()):
            if now - came_at >= _IDLE_SECONDS:
                self._drop(scope)
        if now - self._warned_at >= _WARNING_INTERVAL_SECONDS:
            self._warned_at = now
            log.warning(
                "short of file descriptors, so new connections wait: %d are open; ulimit -n is %d",
                self._connections,
                descriptors.limit(),
            )

    def _drop(self, scope: trio.CancelScope) -> None:
        del self._unauthenticated[scope]
        scope.cancel()

    def _admit(self, scope: trio.CancelScope) -> None:
        self._unauthenticated.pop(scope, None)
        scope.deadline = inf

    @enable_ki_protection
    async def _serve(self, stream: trio.SocketStream, scope: trio.CancelScope) -> None:
        try:
            with scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_close_when_cancelled, stream)
                    await self._handler(stream, partial(self._admit, scope))
                    nursery.cancel_scope.cancel()
        # except*: the error may come in one group with the server's own cancellation.
        except* Exception as errors:
            _, unexpected = errors.split(_HANG_UPS)
            was_admitted = scope.deadline == inf  # Otherwise anybody could fill the log.
            if unexpected and was_admitted:
                log.error("a connection failed", exc_info=unexpected)
            else:
                log.info("dropped a connection: %r", errors.exceptions[0])
        finally:
            self._connections -= 1
            self._unauthenticated.pop(scope, None)


@enable_ki_protection
async def _close_when_cancelled(stream: trio.SocketStream) -> None:
    # Hypercorn shields its sends: only closing the socket frees one that a peer does not read.
    try:
        await trio.sleep_forever()
    finally:
        stream.socket.close()
