"""The accept loop of both servers. Whatever a connection does, it ends that connection only."""

import errno
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from math import inf

import trio
from trio.lowlevel import enable_ki_protection
from trio_websocket import ConnectionClosed

log = logging.getLogger(__name__)

SECONDS_TO_AUTHENTICATE = 10
MOST_UNAUTHENTICATED = 128
_OUT_OF_RESOURCES = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS}
_HANG_UPS = (trio.BrokenResourceError, trio.ClosedResourceError, ConnectionError, ConnectionClosed)

Handler = Callable[[trio.SocketStream, Callable[[], None]], Awaitable[None]]
"""Serves one connection, and calls its second argument once the peer has shown the token."""


class Acceptor:
    """Accepts connections. Those that have not shown the token are kept few and short-lived."""

    def __init__(self, listener: trio.SocketListener, handler: Handler) -> None:
        self._listener = listener
        self._handler = handler
        self._unauthenticated: dict[trio.CancelScope, None] = {}

    @enable_ki_protection
    async def accept_into(self, nursery: trio.Nursery) -> None:
        while True:
            try:
                stream = await self._listener.accept()
            except OSError as error:
                if error.errno not in _OUT_OF_RESOURCES:
                    raise
                log.warning("cannot accept a connection: %s", error)
                await trio.sleep(0.1)
                continue
            if len(self._unauthenticated) >= MOST_UNAUTHENTICATED:
                # The oldest goes, so that idlers cannot lock out a client that has the token.
                oldest = next(iter(self._unauthenticated))
                del self._unauthenticated[oldest]
                oldest.cancel()
            life = trio.move_on_after(SECONDS_TO_AUTHENTICATE)
            self._unauthenticated[life] = None
            nursery.start_soon(self._serve, stream, life)

    def _admit(self, life: trio.CancelScope) -> None:
        self._unauthenticated.pop(life, None)
        life.deadline = inf

    @enable_ki_protection
    async def _serve(self, stream: trio.SocketStream, life: trio.CancelScope) -> None:
        try:
            with life:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_close_when_cancelled, stream)
                    await self._handler(stream, partial(self._admit, life))
                    nursery.cancel_scope.cancel()
        # except*: the error may come in one group with the server's own cancellation.
        except* Exception as errors:
            _, unexpected = errors.split(_HANG_UPS)
            was_admitted = life.deadline == inf  # Otherwise anybody could fill the log.
            if unexpected and was_admitted:
                log.error("a connection failed", exc_info=unexpected)
            else:
                log.info("dropped a connection: %r", errors.exceptions[0])
        finally:
            self._unauthenticated.pop(life, None)


@enable_ki_protection
async def _close_when_cancelled(stream: trio.SocketStream) -> None:
    # Hypercorn shields its sends: only closing the socket frees one that a peer does not read.
    try:
        await trio.sleep_forever()
    finally:
        stream.socket.close()
