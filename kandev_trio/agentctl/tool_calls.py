"""Merges an agent's partial updates of tool calls, and emits only what they changed.

Many agents repeat a command's whole output in each update. Emitting that would make the journal
grow with the square of the output, so text that was only appended goes out by itself.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import cache
from operator import attrgetter

import attrs

from kandev_trio.acp.untrusted import objects_at, text_at, texts_of
from kandev_trio.agentctl import quirks
from kandev_trio.agentctl.tool_payloads import ToolState, snapshot
from kandev_trio.agents.loops import LoopDetector
from kandev_trio.protocol import codec, limits
from kandev_trio.protocol.events import FINAL_TOOL_STATUSES, Event, ToolOutput, ToolUpdated
from kandev_trio.protocol.link import Looping
from kandev_trio.protocol.payloads import PAYLOAD_KINDS, MiscPayload, Payload
from kandev_trio.protocol.values import Json, fields

_PAYLOAD_KEYS = frozenset({"kind", "rawInput", "rawOutput", "content", "locations"})
# Every tool.updated repeats the title, and agents use whole commands as titles.
_TITLE_CHARACTERS = 500
# A finished call may still get a late update, but a long turn must not keep them all.
_FINISHED_CALLS_KEPT = 64
_FORGOTTEN_IDS_KEPT = 10_000
_CHEAP_PAYLOAD_BYTES = 4 * limits.KIB


@attrs.define(kw_only=True, eq=False, repr=False)
class ToolCall(ToolState):
    """One tool call: what the agent has said of it, and how much of that has been emitted."""

    id: str
    emitted: Payload | None = None
    """The payload that readers can put together from the events so far."""
    withheld_bytes: int = 0
    """How much output has been replaced since `emitted`."""
    overhead_bytes: int | None = None
    """The size of `emitted` without its output, once that has been needed."""
    interrupted: bool = False
    """The call was a running command when its turn was cancelled."""
    refused: bool = False
    """Its permission was denied or cancelled, so it is not running, whatever its status."""


class ToolCalls:
    """One agent's open and recently finished tool calls. Their changes go to `emit` as events."""

    def __init__(self, emit: Callable[[Event | Looping], None]) -> None:
        self._emit = emit
        self._loops = LoopDetector()
        self._open: dict[str, ToolCall] = {}
        self._finished: OrderedDict[str, ToolCall] = OrderedDict()
        self._forgotten: OrderedDict[str, None] = OrderedDict()

    @property
    def newest_open(self) -> ToolCall | None:
        return next(reversed(self._open.values()), None)

    @property
    def command_running(self) -> bool:
        """Whether an open call runs a command whose permission was not refused."""
        return any(
            (call.kind == "execute" or call.command) and not call.refused
            for call in self._open.values()
        )

    def has_forgotten(self, call_id: str) -> bool:
        """Whether a call finished so long ago that nothing is left to merge an update into."""
        return call_id in self._forgotten

    def update(self, call_id: str, update: dict[str, Json]) -> ToolCall:
        """Merge an ACP update into its call, which may be new, and emit what changed."""
        call = self._open.get(call_id) or self._finished.get(call_id)
        reuses_id = call_id in self._finished and update.get("sessionUpdate") == "tool_call"
        if call is None or reuses_id:
            self._finished.pop(call_id, None)
            self._forgotten.pop(call_id, None)
            call = self._open[call_id] = ToolCall(id=call_id)
        heading = (call.title, call.status)
        touched = not _PAYLOAD_KEYS.isdisjoint(update)
        _merge(call, update)
        if call.kind == "execute" or "_meta" in update:
            touched |= _merge_meta(call, update.get("_meta"))
        if call.interrupted and call.status == "completed" and call.exit_status != 0:
            call.status = "cancelled"  # Gemini and OpenCode call a command that they killed done.
        finishing = call.status in FINAL_TOOL_STATUSES and call_id in self._open
        payload = None
        if call.emitted is None or finishing or touched:
            payload = self._changed_payload(call, finishing=finishing)
        if payload or heading != (call.title, call.status):
            self._emit_update(call, payload)
        if finishing:
            self._finished[call_id] = self._open.pop(call_id)
            self._look_for_loop(call)
            if len(self._finished) > _FINISHED_CALLS_KEPT:
                self._forget_oldest()
        return call

    def _look_for_loop(self, call: ToolCall) -> None:
        loops, before = self._loops, self._loops.looping
        if call.status == "failed" or call.exit_status:
            loops.failed(_identity(call), (call.command or call.title)[:_TITLE_CHARACTERS])
        elif call.status == "completed" and call.kind in ("edit", "delete", "move"):
            loops.edited()
        elif call.status == "completed" and loops.looping:
            loops.succeeded(_identity(call))
        if loops.looping != before:
            self._emit(Looping(title=loops.looping))

    def _forget_oldest(self) -> None:
        call_id, call = self._finished.popitem(last=False)
        self._emit_withheld(call)
        self._forgotten[call_id] = None
        if len(self._forgotten) > _FORGOTTEN_IDS_KEPT:
            self._forgotten.popitem(last=False)

    def _emit_withheld(self, call: ToolCall) -> None:
        if call.withheld_bytes:
            call.emitted, call.withheld_bytes = snapshot(call), 0
            self._emit_update(call, call.emitted)

    def ask(self, call_id: str, tool: dict[str, Json]) -> tuple[ToolCall, tuple[str, ...] | None]:
        """Merge a permission request's tool call. Also return its paths, if it only reads."""
        known = self._open.get(call_id)
        if known and known.kind != "other" and tool.get("kind") == "other":
            # OpenCode asks about one side of a call, such as a folder outside the project. The
            # question must still show the command or the diff, and is never about a mere read.
            # It may come before the call's own input.
            locations = None if known.paths else tool.get("locations")
            return self.update(call_id, {"title": tool.get("title"), "locations": locations}), None
        if known and known.raw_input is None and text_at(tool, "title"):
            # The first title may stand in for the command, so use the one that is asked about.
            known.first_title = ""
        tool = quirks.without_quotes_around_command(tool)
        # A finished call needs no permission, so this is a new one that reuses its id.
        call = self.update(call_id, {**tool, "sessionUpdate": "tool_call"})
        if not call.plan and (plan := self._plan_outside_input(call)):
            call.plan = plan
            self.update(call_id, {"rawInput": None})  # Emits the payload that this has changed.
        return call, call.paths_read

    def _plan_outside_input(self, state: ToolState) -> str | None:
        if state.kind == "switch_mode":
            return state.text  # As in ACP's own example.
        if state.kind == "other" and (path := quirks.plan_file(state.title)):
            for call in reversed(self._finished.values()):
                for diff in call.diffs:  # Gemini's hold the whole file.
                    if call.status == "completed" and diff.get("path") == path:
                        return text_at(diff, "newText")
        return None

    def interrupt_commands(self) -> None:
        """Mark the open commands as interrupted, so that `completed` is not taken on trust."""
        for call in self._open.values():
            call.interrupted = call.kind == "execute"

    def close_all(self) -> None:
        """End the turn. A call that never got a final status is given `cancelled`."""
        for call_id in list(self._open):
            self.update(call_id, {"status": "cancelled"})
        for call in self._finished.values():
            self._emit_withheld(call)
        self._loops = LoopDetector()

    def _changed_payload(self, call: ToolCall, *, finishing: bool) -> Payload | None:
        """Emit appended output by itself. Return the payload if readers need all of it."""
        before, call.emitted = call.emitted, snapshot(call)
        if before is None:
            return call.emitted
        (old_rest, old), (new_rest, new) = _split_output(before), _split_output(call.emitted)
        same_rest = old_rest == new_rest
        had = "" if old is None else old
        if type(had) is str and type(new) is str and len(new) > len(had) and new.startswith(had):
            if had or not finishing or call.kind == "execute":
                self._emit(ToolOutput(tool_call_id=call.id, text=new[len(had) :]))
            if not finishing and same_rest:
                return None
        elif same_rest and not finishing and new != old and _withholds(call, new):
            call.emitted = before
            return None
        call.withheld_bytes = 0
        if not same_rest:
            call.overhead_bytes = None
        return None if same_rest and new == old else call.emitted

    def _emit_update(self, call: ToolCall, payload: Payload | None) -> None:
        self._emit(
            ToolUpdated(tool_call_id=call.id, title=call.title, status=call.status, payload=payload)
        )


def _identity(call: ToolCall) -> int:
    """Equal for the same tool with the same input. How a command is described is no part of it."""
    if call.command:
        return hash((call.command, call.command_folders))
    return hash((call.kind, call.first_title, codec.encode(call.raw_input), call.paths))


def _withholds(call: ToolCall, output: Json) -> bool:
    """Whether to hold back an update whose output replaces the last, as a progress bar's does.

    Such output can only go out with the whole payload. So a large payload waits until the agent has
    sent as much as repeating it would cost.
    """
    if call.overhead_bytes is None:
        call.overhead_bytes = len(codec.encode(call.emitted)) - len(codec.encode(output))
    if call.overhead_bytes <= _CHEAP_PAYLOAD_BYTES:
        return False
    call.withheld_bytes += len(codec.encode(output))
    return call.withheld_bytes < call.overhead_bytes


@cache
def _all_but_output(kind: str) -> Callable[[Payload], object]:
    names = (field.name for field in fields(PAYLOAD_KINDS[kind]) if field.name != "output")
    return attrgetter("kind", *names)


def _split_output(payload: Payload) -> tuple[object, Json]:
    """All that a payload holds besides its output, and that output."""
    if isinstance(payload, MiscPayload):
        details = payload.details.copy()
        output = details.pop("output")
        return (payload.truncated, details), output
    return _all_but_output(payload.kind)(payload), getattr(payload, "output", None)


def _merge(state: ToolState, update: dict[str, Json]) -> None:
    """Merge an update into the state. A field that is absent or null is unchanged."""
    if type(title := update.get("title")) is str:
        state.first_title = state.first_title or title
        state.title = title if len(title) <= _TITLE_CHARACTERS else title[:_TITLE_CHARACTERS] + "…"
    if type(kind := update.get("kind")) is str:
        state.kind = kind[:_TITLE_CHARACTERS]
    if type(status := update.get("status")) is str:
        state.status = status[:_TITLE_CHARACTERS]
    raw_input = update.get("rawInput")
    if raw_input is not None and (raw_input != {} or state.raw_input is None):
        state.raw_input = raw_input
    if state.kind == "switch_mode":
        state.plan = text_at(state.raw_input, "plan") or state.plan
    if (raw_output := update.get("rawOutput")) is not None:
        state.raw_output = raw_output
    if update.get("locations"):
        state.locations = texts_of(objects_at(update, "locations"), "path")
    if update.get("content") is not None:
        _merge_content(state, objects_at(update, "content"))


def _merge_meta(state: ToolState, meta: Json) -> bool:
    """Merge in the output and exit status from `_meta`. Return whether either has changed."""
    before = (len(state.streamed), state.exit_status)
    piece = meta and quirks.streamed_output(meta)
    if piece and len(state.streamed) <= limits.TOOL_FIELD_BYTES:
        state.streamed += piece
    if state.kind == "execute" and state.exit_status is None:
        state.exit_status = quirks.exit_status(meta, state.raw_output, state.status, state.output)
    return before != (len(state.streamed), state.exit_status)


def _merge_content(state: ToolState, content: list[dict[str, Json]]) -> None:
    texts, diffs, others = [], [], []
    for item in content:
        if item.get("type") == "diff":
            diffs.append(item)
        elif (text := text_at(item, "content", "text")) is None:
            others.append(item)
        elif not quirks.describes_call(text, state.kind, state.status, state.raw_input):
            texts.append(text)
    state.text = "\n".join(texts)
    state.other_content = tuple(others)
    # The closing update often replaces the diff with a line such as "done".
    state.diffs = tuple(diffs) or state.diffs
