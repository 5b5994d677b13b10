"""One session, as it is open in an editor."""

import os
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import zip_longest

import attrs
import trio

from kandev_trio.acp.rpc import INTERNAL_ERROR, Rpc
from kandev_trio.acp.untrusted import text_at
from kandev_trio.api.callbacks import watch_permissions
from kandev_trio.api.port import Port
from kandev_trio.bridges.acp_updates import Updates, chunk, note, question
from kandev_trio.bridges.connection import LazyConnection
from kandev_trio.protocol import codec
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest, KandevError, Unavailable
from kandev_trio.protocol.events import PermissionRequested, TurnEnded
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.outcome import Outcome, Reason
from kandev_trio.protocol.prompts import Attachment
from kandev_trio.protocol.values import Json
from kandev_trio.support.tasks import Changes, Outbox, background

Work = Callable[[], Awaitable[None]]
Explain = Callable[[TurnEnded, SessionInfo], str]

_STOP_REASONS = ("end_turn", "max_tokens", "max_turn_requests", "refusal")


@attrs.define
class Editor:
    """What the views of one editor share: the other end of stdio, and the daemon."""

    outbox: Outbox[bytes]
    connection: LazyConnection
    nursery: trio.Nursery
    """For the tasks that follow the sessions' journals."""
    explain: Explain
    """Words the end of a turn that has gone wrong."""
    asked: deque[Work] = attrs.Factory(deque)
    """What the editor has asked for and is yet to be started, in order."""
    rpc: Rpc = attrs.field(init=False)
    """Set by the server, whose methods it calls, before the first line is read."""


@attrs.define(eq=False)
class EditorView:
    """Shows the editor all that a session's journal gets, whoever has prompted it.

    A prompt is answered from the journal too, so the answer never overtakes the output.
    """

    session: SessionInfo
    _editor: Editor
    _order: trio.StrictFIFOLock = attrs.Factory(trio.StrictFIFOLock)
    """Keeps prompts, cancels and answers in order, and a turn's events behind its id."""
    _port: Port | None = None
    _following: trio.CancelScope = attrs.Factory(trio.CancelScope)
    _updates: Updates = attrs.Factory(Updates)
    _shown_seq: int = 0
    _progress: Changes = attrs.Factory(Changes)
    _lost: KandevError | None = None
    _loads: int = 0
    """How many replays are under way. No question is asked before the editor has caught up."""
    _prompts: dict[str, Json] = attrs.Factory(dict)
    """The id of each unanswered `session/prompt`, by the open turn of its chain."""
    _mcp_servers: Json = None

    async def open(self, mcp_servers: Json = None) -> None:
        """Replay the journal, and go on following it. `mcp_servers` hold from the next prompt."""
        self._loads += 1
        try:
            async with self._order:
                port = await self._editor.connection.port()
                session = await port.call(r.GetSession(session_id=self.session.id))
                self._mcp_servers, self._updates, self._shown_seq = mcp_servers, Updates(), 0
                self._follow(port)
            await self._progress.until(lambda: self._lost or self._shown_seq >= session.last_seq)
            if self._lost:
                raise self._lost
        finally:
            self._loads -= 1
            self._progress.notify()

    async def prompt(
        self, request_id: Json, text: str, attachments: tuple[Attachment, ...]
    ) -> None:
        """Queue a prompt. The request is answered later, when its chain has ended."""
        request = r.SendPrompt(
            session_id=self.session.id,
            prompt=text,
            attachments=attachments,
            env=r.sendable_environment(os.environ),
        )
        async with self._order:
            port = await self._editor.connection.port()
            await self._give_mcp_servers(port)
            queued = await port.call(request)
            self._prompts[queued.turn_id] = request_id
            self._updates.typed_here.add(queued.turn_id)
            if self._lost or port is not self._port:
                self._follow(port)
            for turn in queued.unsent:
                self._show(note(f"an earlier prompt is still unsent: {turn.prompt}"))

    async def cancel(self) -> None:
        """Cancel the running turn and those queued."""
        async with self._order:
            await self._editor.connection.call(
                r.CancelTurns(session_id=self.session.id, keep_unfinished=True)
            )

    async def _give_mcp_servers(self, port: Port) -> None:
        if self._mcp_servers is not None:
            update = r.UpdateSession(session_id=self.session.id, mcp_servers=self._mcp_servers)
            try:
                await port.call(update)
            except InvalidRequest as error:
                self._show(note(f"the session keeps its earlier MCP servers: {error}"))
            self._mcp_servers = None

    def _follow(self, port: Port) -> None:
        """Follow the journal from `_shown_seq` on, in place of any task that does so now."""
        self._following.cancel()
        self._port, self._lost, self._following = port, None, trio.CancelScope()
        self._editor.nursery.start_soon(self._keep_up, port, self._following)

    async def _keep_up(self, port: Port, scope: trio.CancelScope) -> None:
        with scope:
            try:
                async with background() as nursery:
                    nursery.start_soon(watch_permissions, port, self.session.id, self._ask)
                    await self._show_events(port)
                lost: KandevError = Unavailable("the daemon has shut down or is restarting")
            except KandevError as error:
                lost = error
            if not scope.cancel_called:
                self._lose(lost)

    def _lose(self, error: KandevError) -> None:
        """Fail every load and prompt that waits, since no more events will come for them."""
        self._lost = error
        self._progress.notify()
        while self._prompts:
            _, request_id = self._prompts.popitem()
            self._editor.rpc.refuse(request_id, INTERNAL_ERROR, str(error), {"code": error.code})

    async def _show_events(self, port: Port) -> None:
        feed = port.feed(self.session.id, self._shown_seq)
        while page := await feed.next_page():
            events = list(map(codec.structure_event, page))
            async with self._order:
                await trio.lowlevel.checkpoint_if_cancelled()  # A newer follower may have begun.
                for event, following in zip_longest(events, events[1:]):
                    for update in self._updates.of(event, following):
                        self._show(update)
                    if isinstance(event, TurnEnded):
                        self._report(event, port.latest(self.session.id) or self.session)
                self._shown_seq = events[-1].seq
                self._progress.notify()
            await self._editor.outbox.taken()  # So that a slow editor costs no memory.

    def _show(self, update: Json) -> None:
        self._editor.rpc.notify("session/update", {"sessionId": self.session.id, "update": update})

    def _report(self, end: TurnEnded, session: SessionInfo) -> None:
        """Answer the prompt whose chain has ended, or pass it on to the turn's follow-up."""
        rpc, reason = self._editor.rpc, _stop_reason(end)
        if end.followed_by and reason is None:
            self._show(note(self._editor.explain(end, session)))
        if end.turn_id in self._prompts:
            request_id = self._prompts.pop(end.turn_id)
            if end.followed_by:
                self._prompts[end.followed_by] = request_id
            elif reason:
                rpc.respond(request_id, {"stopReason": reason})
            else:
                data = {"outcome": end.outcome, "reason": end.reason, "error": end.error}
                message = self._editor.explain(end, session)
                rpc.refuse(request_id, INTERNAL_ERROR, message, codec.to_json(data))
        elif reason is None and not end.followed_by:  # There is no request to carry the error.
            text = f"\n\nkandev-trio: {self._editor.explain(end, session)}\n"
            self._show(chunk("agent_message", text, f"{end.turn_id}-end"))

    async def _ask(self, request: PermissionRequested) -> str | None:
        """Keep the question open in the editor until it is settled, there or elsewhere."""
        await self._progress.until(lambda: self._shown_seq >= request.seq and not self._loads)
        rpc, is_open = self._editor.rpc, True

        def on_response(response: Json) -> None:
            nonlocal is_open
            if is_open:
                is_open = False
                # Not returned from here: it must get through even if the editor now closes.
                self._editor.asked.append(partial(self._answer, request, response))

        asked = rpc.request("session/request_permission", question(request), on_response)
        try:
            await trio.sleep_forever()
        finally:
            if is_open:
                is_open = False
                rpc.notify("$/cancel_request", {"requestId": asked})

    async def _answer(self, request: PermissionRequested, response: Json) -> None:
        outcome = text_at(response, "result", "outcome", "outcome")
        chosen = text_at(response, "result", "outcome", "optionId")
        if outcome == "cancelled":
            chosen = None
        elif outcome != "selected" or all(chosen != it.option_id for it in request.options):
            self._show(note("the editor chose no option, so the request waits for an answer."))
            return
        answer = r.Respond(
            session_id=request.session_id, permission_id=request.permission_id, option_id=chosen
        )
        async with self._order:
            assert self._port is not None
            with suppress(InvalidRequest):  # Someone else was quicker.
                await self._port.call(answer)


def _stop_reason(end: TurnEnded) -> str | None:
    """ACP's stop reason for the end of a turn, or None if none of them would be true."""
    if end.outcome is Outcome.CANCELLED:
        return None if end.reason == Reason.TIMEOUT else "cancelled"
    return end.reason if end.outcome is Outcome.COMPLETED and end.reason in _STOP_REASONS else None
