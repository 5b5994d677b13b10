"""One client of `/ws`. A client that reads slowly delays only itself, and costs no memory."""

from typing import Any

import orjson
import trio
from starlette.websockets import WebSocket, WebSocketDisconnect
from trio.lowlevel import enable_ki_protection

from kandev_trio.backend.subscriptions import Cursor
from kandev_trio.gateway.api import AskAgain, Caller, parse_request, refusal
from kandev_trio.protocol import codec, limits
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest, KandevError, error_to_wire
from kandev_trio.protocol.values import Json
from kandev_trio.support.tasks import Changes, Outbox, background

GOING_AWAY = 1001
SERVICE_RESTART = 1012
_NOTIFICATION = b'{"id":null,"type":"notification"'
_READ_AHEAD_BYTES = 8 * limits.KIB


class Connection:
    """One task reads the socket, one writes it, and each subscription and wait has its own."""

    def __init__(self, socket: WebSocket, caller: Caller) -> None:
        self._socket = socket
        self._caller = caller
        self._backend = caller.boot.subscriptions
        self._drain = caller.drain
        self._frames: Outbox[bytes] = Outbox()
        self._reply_bytes = 0
        self._streams: dict[tuple[str, str | None], trio.CancelScope] = {}
        self._wants_sessions = False
        self._changed_sessions: dict[str, None] = {}
        self._news = Changes()
        self._told_runtime = self._backend.runtime

    async def run(self) -> None:
        """Serve until the client leaves, or the boot is over and the client has heard it all.

        If turns are kept, it hears only its answers: the next boot has the rest.
        """
        with self._backend.client(self._on_session_changed):
            await self._serve()

    async def _serve(self) -> None:
        written = trio.Event()
        try:
            async with background() as nursery:
                nursery.start_soon(self._write, written)
                # These end by themselves after the boot, once the client has heard everything.
                async with trio.open_nursery() as replies:
                    replies.start_soon(self._notify)
                    async with background() as reading:
                        reading.start_soon(self._read, replies, reading.cancel_scope)
                        await self._backend.closed.wait()
                self._frames.close()
                await written.wait()
                kept = self._drain.under_way
                await self._socket.close(SERVICE_RESTART if kept else GOING_AWAY)
                # Closing a socket with unread input resets it, which can cost the client frames.
                while (await self._socket.receive())["type"] != "websocket.disconnect":
                    pass
        except* WebSocketDisconnect:
            pass

    @enable_ki_protection
    async def _write(self, written: trio.Event) -> None:
        async for frames in self._frames:
            for frame in frames:
                # The close frame must not wait behind a flood, or a slow client would miss it.
                if not (self._drain.under_way and frame.startswith(_NOTIFICATION)):
                    await self._socket.send_text(frame.decode())
        written.set()

    def _put(self, frame_id: Json, kind: str, action: Json, payload: Any) -> int:
        frame = codec.encode({"id": frame_id, "type": kind, "action": action, "payload": payload})
        self._frames.put(frame)
        return len(frame)

    @enable_ki_protection
    async def _read(self, replies: trio.Nursery, reading: trio.CancelScope) -> None:
        while True:
            # Only between requests, so that each one that takes effect is answered.
            with self._drain.until_dismissed() as listening:
                # Not after each answer, or every request would wait for a page of every flood.
                if self._reply_bytes >= _READ_AHEAD_BYTES:
                    self._reply_bytes = 0
                    await self._frames.taken()
                message = await self._socket.receive()
            if listening.cancelled_caught:
                return reading.cancel()
            if message["type"] == "websocket.disconnect":
                raise WebSocketDisconnect
            frame: dict[str, Json] = {}
            try:
                frame = _parse_frame(message.get("text"))
                if frame.get("type", "request") != "request":
                    raise InvalidRequest('a client sends only frames of type "request"')
                request = parse_request(frame.get("action"), frame.get("payload"))
                if request.may_wait:
                    replies.start_soon(self._answer, frame, request)
                elif r.Nature.SYNCS in request.nature:
                    replies.start_soon(self._answer, frame, request, in_effect := trio.Event())
                    await in_effect.wait()  # So that prompts keep their order.
                elif not self._subscribe(frame, request, replies):
                    await self._answer(frame, request)
            except KandevError as error:
                self._reply(frame, "error", refusal(error))

    def _reply(self, frame: dict[str, Json], kind: str, payload: Any) -> None:
        frame_id, action = (_scalar(frame.get(key)) for key in ("id", "action"))
        self._reply_bytes += self._put(frame_id, kind, action, payload)

    @enable_ki_protection
    async def _answer(
        self, frame: dict[str, Json], request: r.Request[Any], in_effect: trio.Event | None = None
    ) -> None:
        try:
            self._reply(frame, "response", await self._caller.perform(request, in_effect))
        except AskAgain:
            pass  # The close code says so.
        except KandevError as error:
            self._reply(frame, "error", refusal(error))
        if in_effect is not None:  # It may have been refused.
            in_effect.set()

    def _subscribe(
        self, frame: dict[str, Json], request: r.Request[Any], replies: trio.Nursery
    ) -> bool:
        """Handle the request if it concerns this connection's subscriptions."""
        if isinstance(request, r.SubscribeUser):
            self._wants_sessions = True
            self._reply(frame, "response", {})
            self._tell_runtime()
            return True
        if not isinstance(request, (r.Subscribe, r.Unsubscribe)):
            return False
        key = (self._backend.id_of(request.session_id), request.subscription_id)
        if earlier := self._streams.pop(key, None):
            earlier.cancel()
        if isinstance(request, r.Subscribe):
            scope = self._streams[key] = trio.CancelScope()
            cursor = self._backend.cursor(key[0], request.after)
            replies.start_soon(self._stream, cursor, *key, scope)
        self._reply(frame, "response", {})
        return True

    @enable_ki_protection
    async def _stream(
        self, cursor: Cursor, session_id: str, subscription_id: str | None, scope: trio.CancelScope
    ) -> None:
        about = {"session_id": session_id}
        if subscription_id is not None:
            about["subscription_id"] = subscription_id
        with scope, self._drain.until_dismissed():
            try:
                await self._frames.taken()
                while page := await cursor.next_encoded():
                    events = orjson.Fragment(b"[%s]" % b",".join(page))
                    self._put(None, "notification", r.EVENTS, {**about, "events": events})
                    await self._frames.taken()
            except KandevError as error:
                self._put(None, "error", r.EVENTS, {**about, **error_to_wire(error)})

    def _on_session_changed(self, session_id: str) -> None:
        if self._wants_sessions:
            self._changed_sessions[session_id] = None
            self._news.notify()

    def _tell_runtime(self) -> None:
        # Read and queued in one step, so a newer value can never be followed by an older one.
        self._told_runtime = self._backend.runtime
        self._put(None, "notification", r.RUNTIME_CHANGED, self._told_runtime)

    @enable_ki_protection
    async def _notify(self) -> None:
        async def pass_on_runtime_changes() -> None:
            while True:
                self._news.notify()
                await self._backend.changes.wait()

        with self._drain.until_dismissed():
            async with background() as nursery:
                nursery.start_soon(pass_on_runtime_changes)
                await self._tell_changes()

    async def _tell_changes(self) -> None:
        backend = self._backend
        while True:
            if self._told_runtime != backend.runtime:
                self._tell_runtime()
            elif self._changed_sessions:
                changed, self._changed_sessions = self._changed_sessions, {}
                for session_id in changed:
                    self._tell_session(session_id)
                await self._frames.taken()
            elif backend.closed.is_set():
                return
            else:
                await self._news.wait()

    def _tell_session(self, session_id: str) -> None:
        about = {"session_id": session_id}
        if session := self._backend.latest(session_id):
            self._put(None, "notification", r.STATE_CHANGED, about | codec.to_json(session))
        else:
            self._put(None, "notification", r.REMOVED, about)


def _parse_frame(text: str | None) -> dict[str, Json]:
    if text is None:
        raise InvalidRequest("frames must be text, not binary")
    if len(text.encode()) > limits.FRAME_BYTES:
        raise InvalidRequest("the frame exceeds the limit of 32 MiB")
    try:
        frame = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"the frame is not JSON: {error}") from None
    if not isinstance(frame, dict):
        raise InvalidRequest("a frame must be a JSON object")
    return frame


def _scalar(item: Json) -> Json:
    return item if isinstance(item, (str, int, float)) else None
