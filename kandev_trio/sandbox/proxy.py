"""A sandbox's only way out: an HTTP proxy, and the forwarded ports of the host's loopback.

Each connection is a task, and whatever it does ends only that task. Memory is bounded because
connections are few, a head is short, and nothing is read until what came before has been sent.
"""

import base64
import logging
import socket
import ssl
from collections.abc import Callable, Collection, Mapping
from contextlib import AsyncExitStack, suppress
from fnmatch import fnmatchcase
from urllib.parse import unquote, urlsplit

import h11
import trio

from kandev_trio.protocol import limits
from kandev_trio.protocol.events import BlockedHost
from kandev_trio.protocol.sandbox import HostRules, Sandbox
from kandev_trio.sandbox import hosts
from kandev_trio.sandbox.hosts import Destination, Reach
from kandev_trio.support import descriptors

log = logging.getLogger(__name__)

MOST_CONNECTIONS = 256
HEAD_BYTES = 32 * 1024
OPENING_SECONDS = 30
IDLE_SECONDS = 3600
_CHUNK_BYTES = 64 * 1024
_ATTEMPT_SECONDS = 5
_RESERVED_DESCRIPTORS = 64
_RETRY_SECONDS = 0.05
_OUR_HEADERS = (b"host", b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization")
_HANG_UPS = (OSError, trio.BrokenResourceError, trio.ClosedResourceError, h11.ProtocolError)

Headers = list[tuple[bytes, bytes]]
OnBlocked = Callable[[BlockedHost], object]
NewRules = Callable[[], HostRules | None]
"""Asked at each connection for the rules, which may have changed since the sandbox was opened."""


class _Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Proxy:
    """Serves all the commands of one open sandbox."""

    def __init__(
        self, box: Sandbox, provider: Collection[str], on_blocked: OnBlocked, new_rules: NewRules
    ) -> None:
        self._new_rules = new_rules
        self._box = box
        self._provider = provider
        self._on_blocked = on_blocked
        self._reported: set[str] = set()
        self._room = trio.Semaphore(MOST_CONNECTIONS)
        # Look-ups can hang, and must not take the threads that other sessions need.
        self._lookups = trio.Semaphore(4)

    @property
    def rules(self) -> HostRules:
        return self._new_rules() or self._box.rules

    async def serve(self, listener: trio.SocketListener, port: int | None = None) -> None:
        """Serve the proxy's socket, or that of a forwarded `port`, until this is cancelled."""
        async with listener, trio.open_nursery() as connections:
            while True:
                await trio.lowlevel.wait_readable(listener.socket)
                await self._room.acquire()  # Meanwhile newcomers wait in the kernel's backlog.
                try:
                    while descriptors.free() < _RESERVED_DESCRIPTORS:  # noqa: ASYNC110
                        await trio.sleep(_RETRY_SECONDS)  # Nothing reports a close.
                    client = await listener.accept()
                except OSError:
                    self._room.release()
                    await trio.sleep(_RETRY_SECONDS)
                else:
                    connections.start_soon(self._serve_one, client, port)

    async def _serve_one(self, client: trio.SocketStream, port: int | None) -> None:
        try:
            with client.socket, trio.move_on_after(OPENING_SECONDS) as deadline:
                async with AsyncExitStack() as stack:
                    if port is None:
                        await self._answer(client, stack, deadline)
                    elif port not in self.rules.own_ports:
                        server = await _connect(["127.0.0.1", "::1"], port, stack)
                        await _join(client, server, deadline)
        except* _HANG_UPS:
            pass
        except* Exception:
            log.exception("internal error in the sandbox's proxy")
        finally:
            self._room.release()

    async def _answer(
        self, client: trio.SocketStream, stack: AsyncExitStack, deadline: trio.CancelScope
    ) -> None:
        reader = h11.Connection(h11.SERVER, max_incomplete_event_size=HEAD_BYTES)
        try:
            request, place = await _read_request(reader, client)
            server, upstream = await self._open(place, stack)
        except _Refusal as refusal:
            body = f"kandev-trio: {refusal}\n".encode()
            head = b"HTTP/1.1 %d Refused\r\nContent-Length: %d\r\nConnection: close\r\n\r\n"
            await client.send_all(head % (refusal.status, len(body)) + body)
            await client.send_eof()
            async for _ in client:  # To close with bytes unread would reset the answer away.
                pass
            return
        if place.path is None:
            await client.send_all(b"HTTP/1.1 200 Connection established\r\n\r\n")
            await server.send_all(reader.trailing_data[0])
            await _join(client, server, deadline)
        else:
            async with trio.open_nursery() as nursery:
                sent = _forwarded(request, place, upstream)
                nursery.start_soon(_send_request, sent, reader, client, server, deadline)
                await _copy(server, client, deadline)
                nursery.cancel_scope.cancel()

    async def _open(
        self, place: Destination, stack: AsyncExitStack
    ) -> tuple[trio.abc.Stream, Headers | None]:
        """Connect, if the rules allow it. If that is to the person's proxy, add its headers."""
        any_public = self._box.reaches_any_public_host
        reach = hosts.reach_of(place.host, self.rules, self._provider, any_public=any_public)
        if reach is Reach.NONE:
            raise self._block(hosts.blocked(place.host, self.rules))
        async with self._lookups:
            addresses = await _look_up(place.host)
        is_public = all(map(hosts.is_public, addresses))
        is_near = not is_public or any(map(_is_this_machine, addresses))
        if is_near and place.port in self.rules.own_ports:
            raise self._block(BlockedHost(host=place.authority, rule=None))
        if any(hosts.is_denied(address, self.rules) for address in addresses):
            raise self._block(BlockedHost(host=place.host, rule=None))
        if reach is Reach.PUBLIC and not is_public:
            raise self._block(hosts.blocked(place.host, self.rules))
        try:
            if url := _upstream_for(place, self._box.agent.environment(self._box.env)):
                return await _through_upstream(url, place, stack)
            return await _connect(addresses, place.port, stack), None
        except (*_HANG_UPS, ValueError) as error:
            raise _Refusal(502, f"cannot reach {place.authority}: {error}") from None

    def _block(self, blocked: BlockedHost) -> _Refusal:
        if blocked.host not in self._reported and len(self._reported) < limits.BLOCKED_HOSTS:
            self._reported.add(blocked.host)
            self._on_blocked(blocked)
        return _Refusal(403, blocked.message)


async def _next_event(reader: h11.Connection, stream: trio.abc.Stream) -> object:
    while (event := reader.next_event()) is h11.NEED_DATA:
        reader.receive_data(bytes(await stream.receive_some(HEAD_BYTES)))
    return event


async def _read_request(
    reader: h11.Connection, client: trio.SocketStream
) -> tuple[h11.Request, Destination]:
    start = bytes(await client.receive_some(HEAD_BYTES))
    if start.startswith(b"CONNECT "):  # Some leave out `Host`, which h11 demands of HTTP/1.1.
        start = start.replace(b" HTTP/1.1\r\n", b" HTTP/1.0\r\n", 1)
    reader.receive_data(start)
    with suppress(h11.RemoteProtocolError):
        request = await _next_event(reader, client)
        if isinstance(request, h11.Request):
            place = hosts.destination_of(request.method.decode(), request.target.decode("latin-1"))
            # With both, the next server might see the body end elsewhere than we do.
            framings = {b"content-length", b"transfer-encoding"} & dict(request.headers).keys()
            if place and len(framings) < 2:
                return request, place
    raise _Refusal(400, "that is no request for a proxy")


def _forwarded(request: h11.Request, place: Destination, upstream: Headers | None) -> h11.Request:
    """The request as we pass it on. It names the host that was judged, and no other."""
    authority = place.authority.removesuffix(":80")
    headers = [each for each in request.headers.raw_items() if each[0].lower() not in _OUR_HEADERS]
    ours = [(b"Host", authority.encode()), (b"Connection", b"close"), *(upstream or ())]
    target = f"{place.path}" if upstream is None else f"http://{authority}{place.path}"
    return h11.Request(method=request.method, target=target, headers=ours + headers)


async def _send_request(
    head: h11.Request,
    reader: h11.Connection,
    client: trio.SocketStream,
    server: trio.abc.Stream,
    deadline: trio.CancelScope,
) -> None:
    """Send one request and no more: the person's proxy would take a second to any host."""
    writer, event = h11.Connection(h11.CLIENT), None
    # The answer goes back as it is, so it must be in the version that the client speaks.
    version = b" HTTP/%s\r\n" % (reader.their_http_version or b"1.1")
    await server.send_all(writer.send(head).replace(b" HTTP/1.1\r\n", version, 1))
    while not isinstance(event, h11.EndOfMessage):
        deadline.relative_deadline = IDLE_SECONDS
        event = await _next_event(reader, client)
        assert isinstance(event, h11.Data | h11.EndOfMessage)
        await server.send_all(writer.send(event))
    async for _ in client:
        pass
    deadline.relative_deadline = OPENING_SECONDS  # Most likely, nobody waits for the answer now.


async def _look_up(host: str) -> list[str]:
    """Nothing if the name is unknown here. The person's proxy may still know it."""
    try:
        found = await trio.socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return [str(address[0]) for *_, address in found]


def _is_this_machine(address: str) -> bool:
    """Only an address of our own can be bound. It may well be a public one."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        with socket.socket(family) as probe:
            probe.bind((address, 0))
    except OSError as error:
        return descriptors.is_shortage(error)  # Then we cannot tell, and assume the worst.
    return True


async def _connect(addresses: list[str], port: int, stack: AsyncExitStack) -> trio.SocketStream:
    problem = OSError("the name is unknown" if not addresses else "timed out")
    for address in addresses:
        with trio.move_on_after(_ATTEMPT_SECONDS):
            try:
                return await stack.enter_async_context(await trio.open_tcp_stream(address, port))
            except OSError as error:
                problem = error
    raise problem


def _upstream_for(place: Destination, env: Mapping[str, str]) -> str | None:
    """The URL of the person's own proxy, unless their `NO_PROXY` has this host."""
    direct = (env.get("no_proxy") or env.get("NO_PROXY") or "").lower().split(",")
    for entry in (*hosts.LOOPBACK, *direct):
        name = entry.strip().removeprefix(".")
        if fnmatchcase(place.host, name) or (name and place.host.endswith(f".{name}")):
            return None
    names = ["https_proxy", "HTTPS_PROXY"]
    if place.path is not None:
        names = ["http_proxy", "HTTP_PROXY", *names]
    return next(filter(None, map(env.get, names)), None)


async def _through_upstream(
    url: str, place: Destination, stack: AsyncExitStack
) -> tuple[trio.abc.Stream, Headers]:
    """No error quotes the URL, which may hold a password, since the agent reads it."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host, port = parts.hostname or "", parts.port or {"http": 80, "https": 443}[parts.scheme]
    except (ValueError, KeyError):
        raise ValueError("HTTPS_PROXY must be an http:// or https:// URL") from None
    server: trio.abc.Stream = await _connect(await _look_up(host), port, stack)
    if parts.scheme == "https":
        context = await trio.to_thread.run_sync(ssl.create_default_context)
        server = trio.SSLStream(server, context, server_hostname=host, https_compatible=True)
    headers = []
    if parts.username:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
        headers.append((b"Proxy-Authorization", b"Basic " + base64.b64encode(login)))
    if place.path is None:
        authority = place.authority.encode()
        lines = [b"CONNECT %s HTTP/1.1" % authority, b"Host: " + authority]
        await server.send_all(b"\r\n".join([*lines, *map(b": ".join, headers), b"", b""]))
        head = b""
        while not head.endswith(b"\r\n\r\n"):  # By the byte: what follows is the tunnel's.
            if len(head) > HEAD_BYTES or not (byte := await server.receive_some(1)):
                raise ValueError("HTTPS_PROXY gave no answer")
            head += byte
        if (status := head[9:12].decode("latin-1")) != "200":
            raise ValueError(f"HTTPS_PROXY answered {status}")
    return server, headers


async def _join(one: trio.abc.Stream, other: trio.abc.Stream, deadline: trio.CancelScope) -> None:
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_copy, one, other, deadline)
        nursery.start_soon(_copy, other, one, deadline)


async def _copy(source: trio.abc.Stream, sink: trio.abc.Stream, deadline: trio.CancelScope) -> None:
    deadline.relative_deadline = IDLE_SECONDS
    while data := await source.receive_some(_CHUNK_BYTES):
        deadline.relative_deadline = IDLE_SECONDS
        await sink.send_all(data)
    if isinstance(sink, trio.SocketStream):
        await sink.send_eof()
    else:
        await sink.aclose()  # TLS cannot be closed by half.
