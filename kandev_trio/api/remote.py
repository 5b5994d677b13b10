"""The port of a supervisor in another process, over one WebSocket."""

import itertools
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import orjson
import trio
from trio.lowlevel import enable_ki_protection
from trio_websocket import ConnectionClosed, WebSocketConnection

from kandev_trio.model import codec, limits
from kandev_trio.model import requests as r
from kandev_trio.model.errors import InvalidRequest, KandevError, Unavailable, error_from_wire
from kandev_trio.model.info import Runtime, SessionInfo, TurnInfo
from kandev_trio.model.values import Json, evolve, fields
from kandev_trio.support.ending import Ending
from kandev_trio.support.tasks import Changes, Outbox

R = TypeVar("R")

_GOING_AWAY = 1001
_BUFFERED_BYTES = 4 * limits.MIB


class RemotePort:
    """A `Port` that sends requests to a daemon, and keeps a copy of the sessions that it hears of.

    Its reader and writer tasks run in `nursery`.
    """

    def __init__(self, socket: WebSocketConnection, nursery: trio.Nursery) -> None:
        self.changes = Changes()
        self.runtime = Runtime(status="available")
        self.is_closed = False
        self.said_goodbye = False
        """The daemon closed the connection itself, after everything that it had to say."""
        self._socket = socket
        self._nursery = nursery
        self._frames: Outbox[str] = Outbox()
        self._ids = itertools.count(1)
        self._awaited: dict[str, tuple[r.Request[Any], Callable[[Any], None]]] = {}
        self._sessions: dict[str, SessionInfo] = {}
        self._removed: set[str] = set()
        """Sessions that are gone, but that an answer which is still awaited may describe."""
        self._feeds: WeakValueDictionary[str, RemoteFeed] = WeakValueDictionary()
        nursery.start_soon(self._read)
        nursery.start_soon(self._write)

    @property
    def is_shutting_down(self) -> bool:
        return self.is_closed

    @property
    def lost(self) -> Unavailable:
        """The error for whatever needs the connection after it has closed."""
        if self.said_goodbye:
            return Unavailable("the daemon has shut down or is restarting")
        return Unavailable("the connection to the daemon was lost")

    def send(self, request: r.Request[R], on_answer: Callable[[R | KandevError], None]) -> None:
        """Queue a request. `on_answer` is called once, with the answer or an error."""
        if self.is_closed:
            on_answer(self.lost)
            return
        # Defaults are left out, so that an older daemon refuses only what it really cannot do.
        payload = orjson.loads(codec.encode_request(request))
        for field in fields(type(request)):
            if getattr(request, field.name) == field.default:
                del payload[field.name]
        request_id = str(next(self._ids))
        frame = {"id": request_id, "type": "request", "action": request.action, "payload": payload}
        data = orjson.dumps(frame)
        if len(data) > limits.FRAME_BYTES:
            raise InvalidRequest("the request exceeds the limit of 32 MiB for one frame")
        self._awaited[request_id] = (request, on_answer)
        self._frames.put(data.decode())

    async def call(self, request: r.Request[R]) -> R:
        await trio.lowlevel.checkpoint_if_cancelled()
        sender, receiver = trio.open_memory_channel[R | KandevError](1)
        self.send(request, sender.send_nowait)
        answer = await receiver.receive()
        if isinstance(answer, KandevError):
            raise answer
        return answer

    def latest(self, session_id: str) -> SessionInfo | None:
        return self._sessions.get(session_id)

    def follow(self, turn: TurnInfo, *, text: bool) -> Ending:
        ending = Ending()

        def on_answer(answer: r.Ended | KandevError) -> None:
            if isinstance(answer, KandevError):
                ending.error = answer
            else:
                ending.turn, ending.text = answer.turn, answer.text
            ending.done.set()

        self.send(r.WaitForTurn(session_id=turn.session_id, turn_id=turn.id, text=text), on_answer)
        return ending

    def feed(self, session_id: str, after: int) -> "RemoteFeed":
        return RemoteFeed(self, session_id, after)

    def subscribe(self, feed: "RemoteFeed") -> None:
        key = str(next(self._ids))
        self._feeds[key] = feed
        request = r.Subscribe(session_id=feed.session_id, after=feed.after, subscription_id=key)
        self.send(request, feed.on_answer)

    def start_soon(self, task: Callable[[], Awaitable[None]]) -> None:
        self._nursery.start_soon(task)

    @enable_ki_protection
    async def _write(self) -> None:
        with suppress(ConnectionClosed):
            async for frames in self._frames:
                for frame in frames:
                    await self._socket.send_message(frame)

    @enable_ki_protection
    async def _read(self) -> None:
        try:
            while True:
                message = await self._socket.get_message()
                self._on_frame(orjson.loads(message), len(message))
        except ConnectionClosed as closed:
            self.said_goodbye = closed.reason is not None and closed.reason.code == _GOING_AWAY
        finally:
            self.is_closed = True
            for _, on_answer in self._awaited.values():
                on_answer(self.lost)
            for feed in self._feeds.values():
                feed.grew.notify()
            self.changes.notify()

    def _on_frame(self, frame: Json, size: int) -> None:
        payload = frame["payload"]
        if frame["type"] == "error":
            error = error_from_wire(payload["code"], payload["message"])
            if awaited := self._awaited.pop(frame["id"], None):
                awaited[1](error)
            elif feed := self._feeds.get(payload.get("subscription_id")):
                feed.on_answer(error)
        elif frame["type"] == "response":
            request, on_answer = self._awaited.pop(frame["id"])
            answer = codec.structure(payload, request.response_type())
            for session in _sessions_in(answer):
                self._remember(session)
            on_answer(answer)
        elif frame["action"] == r.EVENTS:
            self._on_events(payload, size)
        elif frame["action"] == r.STATE_CHANGED:
            self._remember(codec.structure(payload, SessionInfo))
        elif frame["action"] == r.REMOVED:
            self._forget(payload["session_id"])
        elif frame["action"] == r.RUNTIME_CHANGED:
            self.runtime = codec.structure(payload, Runtime)
            self.changes.notify()

    def _on_events(self, payload: Json, size: int) -> None:
        key, last_seq = payload["subscription_id"], payload["events"][-1]["seq"]
        if (session := self._sessions.get(payload["session_id"])) and session.last_seq < last_seq:
            self._sessions[session.id] = evolve(session, last_seq=last_seq)
        feed = self._feeds.get(key)
        if feed is None or not feed.take(payload["events"], size):
            # Its reader has left or lags. The journal keeps the rest, so we need not.
            self._feeds.pop(key, None)
            stop = r.Unsubscribe(session_id=payload["session_id"], subscription_id=key)
            self.send(stop, lambda _: None)

    def _remember(self, session: SessionInfo) -> None:
        if session.id not in self._removed:
            self._sessions[session.id] = session
            self.changes.notify()

    def _forget(self, session_id: str) -> None:
        if not self._awaited:
            self._removed.clear()
        self._removed.add(session_id)
        self._sessions.pop(session_id, None)
        self.changes.notify()


def _sessions_in(answer: object) -> tuple[SessionInfo, ...]:
    if isinstance(answer, r.Sessions):
        return answer.sessions
    session = getattr(answer, "session", answer)
    return (session,) if isinstance(session, SessionInfo) else ()


class RemoteFeed:
    """A `Feed` over a connection, with a bounded buffer.

    It unsubscribes when its reader lags, and subscribes again from its cursor once the buffer
    has been read.
    """

    def __init__(self, port: RemotePort, session_id: str, after: int) -> None:
        self.session_id = session_id
        self.after = after
        self.grew = Changes()
        self._port = port
        self._pages: deque[tuple[list[Json], int]] = deque()
        self._buffered = 0
        self._subscribed = False
        self._error: KandevError | None = None

    def take(self, events: list[Json], size: int) -> bool:
        """Buffer a page, and say whether there is room for more."""
        self._pages.append((events, size))
        self._buffered += size
        self.after = events[-1]["seq"]
        self._subscribed = self._buffered < _BUFFERED_BYTES
        self.grew.notify()
        return self._subscribed

    def on_answer(self, answer: object) -> None:
        if isinstance(answer, KandevError):
            self._error = answer
            self.grew.notify()

    async def next_page(self) -> list[Json]:
        await trio.lowlevel.checkpoint()
        while not self._pages:
            if self._error:
                raise self._error
            if not self._subscribed:
                self._subscribed = True
                self._port.subscribe(self)
            elif self._port.said_goodbye:
                return []
            elif self._port.is_closed:
                raise self._port.lost
            else:
                await self.grew.wait()
        page, size = self._pages.popleft()
        self._buffered -= size
        return page
