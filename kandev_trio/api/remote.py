"""The port of a supervisor in another process, over one WebSocket after another."""

import itertools
import os
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar
from weakref import WeakValueDictionary

import orjson
import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.protocol import codec, limits
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.agent import UMASK_VARIABLE
from kandev_trio.protocol.errors import (
    InvalidRequest,
    KandevError,
    NoSuchSession,
    Unavailable,
    error_from_wire,
)
from kandev_trio.protocol.events import PermissionResolved
from kandev_trio.protocol.info import Runtime, SessionInfo, TurnInfo
from kandev_trio.protocol.outcome import Cause
from kandev_trio.protocol.values import Json, evolve, fields
from kandev_trio.support import system
from kandev_trio.support.ending import Ending
from kandev_trio.support.home import Home
from kandev_trio.support.tasks import Changes, Outbox, background
from kandev_trio.support.websocket import Closed, WebSocket

R = TypeVar("R")

LOST = "the connection to the daemon was lost"
_NOT_A_PERSON = "only a person may answer a permission request, and this runs inside an agent"
_BUFFERED_BYTES = 4 * limits.MIB


class _Awaited(NamedTuple):
    """A request that has no answer yet, with its frame for whichever connection comes next."""

    request: r.Request[Any]
    frame: str
    on_answer: Callable[[Any], None]


class _CutOff(Unavailable):
    """Stands for the answer to a request that is not `REPEATABLE`, whose connection has ended."""

    def __init__(self, *, in_order: bool) -> None:
        super().__init__()
        self.in_order = in_order
        """As for `RemotePort.detach`."""


class RemotePort:
    """A `Port` that sends requests to a daemon, and keeps a copy of the sessions that it hears of.

    Its owner gives it each connection with `attach` and `converse`, and after each calls `detach`
    or `close`. Only if it `reconnects` may it detach. Its users then see nothing but a pause.
    """

    def __init__(self, nursery: trio.Nursery, home: Home, *, reconnects: bool) -> None:
        self.changes = Changes()
        self.runtime = Runtime(status="available")
        self.is_closed = False
        self.said_goodbye = False
        """The daemon closed the connection itself, after everything that it had to say."""
        self._home = home
        self._reconnects = reconnects
        self._why_closed = LOST
        self._nursery = nursery
        self._frames: Outbox[str] | None = None
        self._ids = itertools.count(1)
        self._awaited: dict[str, _Awaited] = {}
        self._sessions: dict[str, SessionInfo] = {}
        self._session_changes: WeakValueDictionary[str, Changes] = WeakValueDictionary()
        """Only for the sessions that a task waits for: the waiters keep each entry alive."""
        self._removed: set[str] = set()
        """Sessions that are gone, but that an answer which is still awaited may describe."""
        self._feeds: WeakValueDictionary[str, RemoteFeed] = WeakValueDictionary()
        nursery.start_soon(self._close_with_nursery)

    @property
    def is_shutting_down(self) -> bool:
        return self.is_closed

    @property
    def is_away(self) -> bool:
        return self._frames is None and not self.is_closed

    @property
    def lost(self) -> Unavailable:
        """The error for whatever needs the connection after it has closed."""
        return Unavailable(self._why_closed)

    def attach(self, status: r.Status) -> None:
        """Begin a new connection: refresh our copies of sessions, then resend what waits."""
        waiting = list(self._awaited.values())
        self._frames, self.runtime = Outbox(), status.runtime
        self.send(r.SubscribeUser(), lambda _: None)
        for session_id in self._sessions:
            self._refresh(session_id)
        for awaited in waiting:
            self._frames.put(awaited.frame)
        self.changes.notify()

    @enable_ki_protection
    async def converse(self, socket: WebSocket) -> int | None:
        """Write and read until the connection closes, and return its close code."""
        assert self._frames is not None
        async with background() as nursery:
            nursery.start_soon(_write, socket, self._frames)
            try:
                while True:
                    message = await socket.get_message()
                    self._on_frame(orjson.loads(message), len(message))
            except Closed as closed:
                code = closed.code
        return code

    def detach(self, *, in_order: bool) -> None:
        """End a connection. Keep what is safe to send again, and hold new requests for the next.

        `in_order` says that the daemon closed this one itself, having answered all that it did.
        """
        self._frames = None
        for key, awaited in list(self._awaited.items()):
            if isinstance(awaited.request, (r.SubscribeUser, r.Subscribe, r.Unsubscribe)):
                del self._awaited[key]
            elif r.Nature.REPEATABLE not in awaited.request.nature:
                self._awaited.pop(key).on_answer(_CutOff(in_order=in_order))
        for feed in self._feeds.values():
            feed.on_unsubscribed()
        self._feeds.clear()
        self.changes.notify()

    def close(self, why: str = LOST, *, said_goodbye: bool = False) -> None:
        """Fail all that waits, and all that is asked from now on."""
        if self.is_closed:
            return
        self.is_closed, self.said_goodbye, self._why_closed = True, said_goodbye, why
        while self._awaited:
            awaited = self._awaited.pop(next(iter(self._awaited)))
            awaited.on_answer(self.lost)
        for feed in self._feeds.values():
            feed.grew.notify()
        for changes in self._session_changes.values():
            changes.notify()
        self.changes.notify()

    def send(self, request: r.Request[R], on_answer: Callable[[R | KandevError], None]) -> str:
        """Queue a request, and return its key. `on_answer` gets the answer or an error, once."""
        key = str(next(self._ids))
        if self.is_closed:
            on_answer(self.lost)
            return key
        payload = _without_defaults(request)
        if env := payload.get("env"):
            payload["env"] = {UMASK_VARIABLE: f"{system.read_umask():03o}", **env}
        if self._reconnects and getattr(request, "request_id", "") is None:
            payload["request_id"] = os.urandom(16).hex()  # By this the daemon knows a repeat.
        data = encode_frame(key, request.action, payload)
        if len(data) > limits.FRAME_BYTES:
            raise InvalidRequest("the request exceeds the limit of 32 MiB for one frame")
        awaited = self._awaited[key] = _Awaited(request, data.decode(), on_answer)
        if self._frames is not None:
            self._frames.put(awaited.frame)
        return key

    async def call(self, request: r.Request[R]) -> R:
        await trio.lowlevel.checkpoint_if_cancelled()
        before = self._sessions.get(getattr(request, "session_id", ""))
        if isinstance(request, r.Respond | r.UpdateSession):
            _refuse_an_agents_answer(request, before, self._home.session_running(os.environ))
        sender, receiver = trio.open_memory_channel[R | KandevError](1)
        key = self.send(request, sender.send_nowait)
        try:
            answer = await receiver.receive()
        finally:
            self._awaited.pop(key, None)  # A cancelled call is not sent to the next daemon.
        if isinstance(answer, _CutOff):
            recovered: R = await _recover_answer(self, request, before, in_order=answer.in_order)
            return recovered
        if isinstance(answer, KandevError):
            raise answer
        return answer

    async def session_changed(self, session_id: str) -> None:
        await self._session_changes.setdefault(session_id, Changes()).wait()

    def latest(self, session_id: str) -> SessionInfo | None:
        return self._sessions.get(session_id)

    def follow(self, turn: TurnInfo, *, text: bool) -> Ending:
        return self._ending(r.WaitForTurn(session_id=turn.session_id, turn_id=turn.id, text=text))

    async def follow_chain(self, turn: TurnInfo) -> Ending:
        return self._ending(r.WaitForTurn(session_id=turn.session_id, turn_id=turn.id, chain=True))

    def _ending(self, request: r.WaitForTurn) -> Ending:
        ending = Ending()

        def on_answer(answer: r.Ended | KandevError) -> None:
            if isinstance(answer, KandevError):
                ending.fail(answer)
            else:
                ending.turn = answer.turn
                ending.text = answer.text
                ending.final_text = answer.final_text
                ending.answered = answer.answered
                ending.done.set()

        self.send(request, on_answer)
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
    async def _close_with_nursery(self) -> None:
        try:
            await trio.sleep_forever()
        finally:
            self.close()

    def _refresh(self, session_id: str) -> None:
        """Ask again for a session, which may have changed or gone between two connections."""

        def on_answer(answer: object) -> None:
            if isinstance(answer, NoSuchSession):
                self._forget(session_id)

        self.send(r.GetSession(session_id=session_id), on_answer)

    def _on_frame(self, frame: Json, size: int) -> None:
        payload = frame["payload"]
        if frame["type"] == "error":
            error = error_from_wire(payload)
            if awaited := self._awaited.pop(frame["id"], None):
                awaited.on_answer(error)
            elif feed := self._feeds.get(payload.get("subscription_id")):
                feed.on_answer(error)
        elif frame["type"] == "response":
            if awaited := self._awaited.pop(frame["id"], None):
                answer = codec.structure(payload, awaited.request.response_type())
                for session in _sessions_in(answer):
                    self._remember(session)
                awaited.on_answer(answer)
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
            self._wake_waiters_of(session.id)

    def _forget(self, session_id: str) -> None:
        if not self._awaited:
            self._removed.clear()
        self._removed.add(session_id)
        self._sessions.pop(session_id, None)
        self._wake_waiters_of(session_id)

    def _wake_waiters_of(self, session_id: str) -> None:
        if changes := self._session_changes.get(session_id):
            changes.notify()


def _without_defaults(request: r.Request[Any]) -> Json:
    """A request's JSON. A daemon refuses a field that it does not know, so unused ones stay out."""
    payload = orjson.loads(codec.encode_request(request))
    for field in fields(type(request)):
        if getattr(request, field.name) == field.default:
            del payload[field.name]
    return payload


def encode_frame(key: str, action: str, payload: Json) -> bytes:
    """Encode a request as a frame of the WebSocket API."""
    return orjson.dumps({"id": key, "type": "request", "action": action, "payload": payload})


@enable_ki_protection
async def _write(socket: WebSocket, outbox: Outbox[str]) -> None:
    """Only this task sends, because a caller's cancel in mid-send would leave half a frame."""
    with suppress(Closed):
        async for frames in outbox:
            for frame in frames:
                await socket.send_message(frame)


def _sessions_in(answer: object) -> tuple[SessionInfo, ...]:
    if isinstance(answer, r.SessionList):
        return answer.sessions
    session = getattr(answer, "session", answer)
    return (session,) if isinstance(session, SessionInfo) else ()


class RemoteFeed:
    """A `Feed` over a connection, with a bounded buffer.

    It unsubscribes when its reader lags. After that, or on a new connection, it subscribes again
    from its cursor once the buffer has been read.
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

    def on_unsubscribed(self) -> None:
        self._subscribed = False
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


def _refuse_an_agents_answer(
    request: r.Respond | r.UpdateSession, session: SessionInfo | None, own_id: str | None
) -> None:
    """If we run inside the session `own_id`, refuse what would answer in a person's place.

    Other rules are such an answer too: to the requests that wait, and to all of the agent's own.
    """
    if own_id and isinstance(request, r.Respond):
        raise InvalidRequest(_NOT_A_PERSON)
    if own_id and session and (session.pending_permissions or session.id == own_id):
        for name in ("permissions", "allow", "deny", "mode"):
            if getattr(request, name) not in (None, getattr(session, name)):
                raise InvalidRequest(f"{_NOT_A_PERSON}, so it cannot change {name} of that session")


async def _recover_answer(
    port: RemotePort, request: r.Request[Any], before: SessionInfo | None, *, in_order: bool
) -> Any:
    """Get the answer to a request that was cut off. No request may take effect twice.

    So find out whether it took effect, and send it again only if it did not. `before` is its
    session as it was known when the request was first sent.
    """
    match request:
        case r.Respond() if before:
            try:
                return await port.call(request)  # Only one answer to a question is ever taken.
            except InvalidRequest:
                if await _was_answered(port, request, before):
                    return r.Done()
                raise
        case r.ResumeSession() if before:
            return await _resumed_since(port, before) or await port.call(request)
        case r.RemoveSession() if before:
            with suppress(NoSuchSession):
                return await port.call(request)
            return r.Removed()
        case r.ArchiveSession():
            session = await port.call(r.GetSession(session_id=request.session_id))
            return r.Removed() if session.archived else await port.call(request)
    if in_order:
        return await port.call(request)
    raise Unavailable(
        f"the daemon went away before it answered {request.action}, which may or may not have been "
        "carried out. It was not sent again: look, and repeat it if need be"
    )


async def _was_answered(port: RemotePort, answer: r.Respond, before: SessionInfo) -> bool:
    """Whether the journal has recorded this very answer since `before`."""
    session = await port.call(r.GetSession(session_id=before.id))
    feed, seq = port.feed(before.id, before.last_seq), before.last_seq
    wanted = (PermissionResolved.type, answer.permission_id, answer.option_id, answer.by)
    while seq < session.last_seq and (page := await feed.next_page()):
        for event in page:
            if tuple(map(event.get, ("type", "permission_id", "option_id", "by"))) == wanted:
                return True
        seq = page[-1]["seq"]
    return False


async def _resumed_since(port: RemotePort, before: SessionInfo) -> r.Resumed | None:
    """The answer of a `resume` that has taken effect since `before`, if one has."""
    report = await port.call(r.ReportSession(session_id=before.id))
    if before.retry_at and report.session.retry_at != before.retry_at:  # Its wait is over.
        turns = [turn for turn in report.turns if turn.id in before.open_turns]
    else:
        new = [turn for turn in report.turns if turn.first_seq > before.last_seq]
        turns = [turn for turn in new if turn.cause == Cause.RESUME]
    return r.Resumed(turns=tuple(turns), session=report.session) if turns else None
