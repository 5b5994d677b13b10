"""WebSockets, with trio-websocket's sharp edges covered: limits, deadlines, reader failures."""

import hashlib
import hmac
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import trio
from trio.lowlevel import enable_ki_protection
from trio_websocket import (
    WebSocketConnection,
    WebSocketRequest,
    wrap_client_stream,
    wrap_server_stream,
)

from kandev_trio.protocol import limits
from kandev_trio.support.tasks import background

log = logging.getLogger(__name__)

# Both ends have shown the token before a message is read, and each bounds what it sends.
_ANY_SIZE = 1 << 30
_BUFFER_BYTES = 256 * limits.KIB

T = TypeVar("T")


class HandshakeFailed(OSError):
    """The peer refused, garbled or abandoned the WebSocket handshake."""


class _Reader:
    """Stands in for the nursery in which trio-websocket starts its reader task.

    Left alone, that task is open to KeyboardInterrupt, raises whatever a bad peer provokes, and
    leaves the handshake waiting for ever if the peer hangs up.
    """

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery = nursery
        self.handshake = trio.CancelScope()
        self.problem = "the connection was closed during the handshake"

    def start_soon(self, read: Callable[[], Awaitable[None]]) -> None:
        self._nursery.start_soon(self._run, read)

    @enable_ki_protection
    async def _run(self, read: Callable[[], Awaitable[None]]) -> None:
        try:
            await read()
        except Exception as error:
            self.problem = repr(error)
            log.debug("WebSocket ended by its peer: %s", self.problem)
        self.handshake.cancel()


@asynccontextmanager
async def _shake_hands(
    wrap: Callable[..., Awaitable[T]], stream: trio.abc.Stream, **options: Any
) -> AsyncIterator[T]:
    """Call one of trio-websocket's `wrap_*_stream`. The reader task lasts as long as the block."""
    async with background() as nursery:
        reader = _Reader(nursery)
        with reader.handshake:
            wrapped = await wrap(reader, stream, receive_buffer_size=_BUFFER_BYTES, **options)
        if reader.handshake.cancelled_caught:
            raise HandshakeFailed(reader.problem)
        yield wrapped


@asynccontextmanager
async def dial(url: str, path: str, token: str) -> AsyncIterator[WebSocketConnection]:
    """Connect, or raise OSError. Leaving the block drops the socket without waiting."""
    address = urlsplit(url)
    host = address.hostname or ""
    # Not open_tcp_stream: its helper tasks are open to KeyboardInterrupt.
    with trio.socket.socket(trio.socket.AF_INET6 if ":" in host else trio.socket.AF_INET) as socket:
        await socket.connect((host, address.port or 80))
        async with greet(trio.SocketStream(socket), address.netloc, path, token) as connection:
            yield connection


def greet(
    stream: trio.abc.Stream, host: str, path: str, token: str, largest_message: int = _ANY_SIZE
) -> AbstractAsyncContextManager[WebSocketConnection]:
    """Be the client on a stream that the caller closes. Entering raises HandshakeFailed."""
    headers = [(b"authorization", f"Bearer {token}".encode())]
    wrap = partial(wrap_client_stream, host=host, resource=path, extra_headers=headers)
    return _shake_hands(wrap, stream, max_message_size=largest_message)


@asynccontextmanager
async def answer(stream: trio.SocketStream) -> AsyncIterator[WebSocketRequest]:
    """Read a client's handshake, or raise HandshakeFailed."""
    with stream.socket:
        async with _shake_hands(wrap_server_stream, stream, max_message_size=_ANY_SIZE) as request:
            yield request


def bears_token(headers: Iterable[tuple[bytes, bytes]], token: str) -> bool:
    """Whether the `Authorization` header has this bearer token, compared in constant time."""
    return hmac.compare_digest(_bearer(headers), token.encode())


def bears_token_with_hash(headers: Iterable[tuple[bytes, bytes]], token_hash: str) -> bool:
    """Like `bears_token`, for a server that knows only the `hash_of` the token."""
    return hmac.compare_digest(hash_of(_bearer(headers)), token_hash)


def hash_of(token: bytes) -> str:
    return hashlib.sha256(token).hexdigest()


def _bearer(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    scheme, _, offered = dict(headers).get(b"authorization", b"").partition(b" ")
    return offered.strip() if scheme.lower() == b"bearer" else b""
