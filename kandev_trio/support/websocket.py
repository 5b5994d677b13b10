"""WebSockets: wsproto on a Trio stream, with no task of its own.

Whoever awaits a message reads the stream, so it arrives with no hand-over between tasks. Nobody
waits for a peer's goodbye: a connection ends when the block that owns its stream is left.
"""

import hashlib
import hmac
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import trio
from wsproto import ConnectionType, WSConnection, events
from wsproto.connection import ConnectionState

from kandev_trio.protocol import limits

# Both ends have shown the token before a message is read, and each bounds what it sends.
_ANY_SIZE = 1 << 30
_BUFFER_BYTES = 256 * limits.KIB


class Closed(ConnectionError):
    """The connection has ended, or never began. `code` is the peer's, if it gave one."""

    def __init__(self, why: str = "the connection was closed", code: int | None = None) -> None:
        super().__init__(why)
        self.code = code


class WebSocket:
    """One task may read while one other sends. Every method can raise Closed."""

    def __init__(self, stream: trio.abc.Stream, side: ConnectionType, largest: int) -> None:
        self._stream = stream
        self._protocol = WSConnection(side)
        self._largest = largest
        self._events: deque[events.Event] = deque()
        self._unfinished = bytearray()
        self._pong = b""

    async def get_message(self) -> bytes:
        """The next message. Text comes as UTF-8."""
        while True:
            match event := await self.receive_event():
                case events.Message(data=data):
                    self._unfinished += data.encode() if isinstance(data, str) else data
                    if len(self._unfinished) > self._largest:
                        raise Closed("a message is too large")
                    if event.message_finished:
                        message, self._unfinished = bytes(self._unfinished), bytearray()
                        return message
                case events.Ping() if self._protocol.state is ConnectionState.OPEN:
                    self._pong = self._protocol.send(
                        event.response()
                    )  # It goes with the next message.
                case events.CloseConnection():
                    raise Closed(code=event.code)

    async def send_message(self, message: bytes | str) -> None:
        if self._protocol.state is not ConnectionState.OPEN:
            raise Closed
        kind: Any = events.TextMessage if isinstance(message, str) else events.BytesMessage
        await self.send_event(kind(message))

    async def receive_event(self) -> events.Event:
        if self._events:
            await trio.lowlevel.checkpoint()
        while not self._events:
            try:
                data = await self._stream.receive_some(_BUFFER_BYTES)
            except (trio.BrokenResourceError, trio.ClosedResourceError):
                raise Closed from None
            if not data:
                raise Closed
            try:
                self._protocol.receive_data(bytes(data))
                self._events.extend(self._protocol.events())
            except Exception as error:  # A bad handshake provokes more kinds than wsproto names.
                raise Closed(f"the peer does not speak WebSocket: {error}") from None
        return self._events.popleft()

    async def send_event(self, event: events.Event) -> None:
        data, self._pong = self._pong + self._protocol.send(event), b""
        try:
            await self._stream.send_all(data)
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            raise Closed from None


@asynccontextmanager
async def dial(url: str, path: str, token: str) -> AsyncIterator[WebSocket]:
    """Connect, or raise OSError."""
    address = urlsplit(url)
    host = address.hostname or ""
    # Not open_tcp_stream: its helper tasks are open to KeyboardInterrupt.
    with trio.socket.socket(trio.socket.AF_INET6 if ":" in host else trio.socket.AF_INET) as socket:
        await socket.connect((host, address.port or 80))
        yield await greet(trio.SocketStream(socket), address.netloc, path, token)


async def greet(
    stream: trio.abc.Stream, host: str, path: str, token: str, largest_message: int = _ANY_SIZE
) -> WebSocket:
    """Be the client on a stream that the caller closes. Raises OSError."""
    socket = WebSocket(stream, ConnectionType.CLIENT, largest_message)
    headers = [(b"authorization", f"Bearer {token}".encode())]
    try:
        await socket.send_event(events.Request(host, path, extra_headers=headers))
        reply = await socket.receive_event()
    except Closed as error:
        raise OSError(f"the handshake failed: {error}") from None
    if isinstance(reply, events.RejectConnection):
        raise OSError(f"the handshake was refused with status {reply.status_code}")
    return socket


async def answer(stream: trio.abc.Stream, path: str, token_hash: str) -> WebSocket:
    """Be the server, for a program that bears the token. Raises Closed for anybody else."""
    socket = WebSocket(stream, ConnectionType.SERVER, _ANY_SIZE)
    request = await socket.receive_event()
    assert isinstance(request, events.Request)
    if not hmac.compare_digest(hash_of(_bearer(request.extra_headers)), token_hash):
        status = 401
    elif b"origin" in dict(request.extra_headers):
        status = 403  # No browser has any business here.
    elif request.target != path:
        status = 404
    else:
        await socket.send_event(events.AcceptConnection())
        return socket
    await socket.send_event(events.RejectConnection(status))
    raise Closed


def bears_token(headers: Iterable[tuple[bytes, bytes]], token: str) -> bool:
    """Whether the `Authorization` header has this bearer token, compared in constant time."""
    return hmac.compare_digest(_bearer(headers), token.encode())


def hash_of(token: bytes) -> str:
    return hashlib.sha256(token).hexdigest()


def _bearer(headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    scheme, _, offered = dict(headers).get(b"authorization", b"").partition(b" ")
    return offered.strip() if scheme.lower() == b"bearer" else b""
