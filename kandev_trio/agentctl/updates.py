"""Turns an agent's `session/update` notifications into events.

Every chunk of every answer passes through here, so the common cases do as little as they can.
"""

import secrets
from collections.abc import Callable
from typing import ClassVar

from kandev_trio.acp.untrusted import at, objects_at, text_at
from kandev_trio.agentctl import metering, quirks
from kandev_trio.agentctl.tool_calls import ToolCalls
from kandev_trio.protocol.events import (
    AgentNotice,
    AgentUpdate,
    Event,
    MessageChunk,
    PlanEntry,
    PlanUpdated,
    SessionUpdated,
    ThoughtChunk,
)
from kandev_trio.protocol.link import Configured, Message, Titled
from kandev_trio.protocol.values import Json

Update = dict[str, Json]

# These describe the present, so they are passed on even while history is being replayed.
_NEVER_MUTED = (
    "notice",
    "available_commands_update",
    "config_option_update",
    "current_mode_update",
)
_TITLE_CHARACTERS = 200
_ID_CHARACTERS = 200
_TEXT_CHARACTERS = 4000


class _Malformed(Exception):
    """An update lacks a field that its kind needs."""


class Normaliser:
    """Turns one agent's updates into events for `emit`. `mask` hides secrets in error text."""

    def __init__(self, emit: Callable[[Event | Message], None], mask: Callable[[str], str]) -> None:
        self._emit = emit
        self._mask = mask
        self.tools = ToolCalls(emit)
        self.replayed = 0
        """How many updates were passed over as history."""
        self.begin_turn()

    def begin_turn(self) -> None:
        """Reset what is tracked for each turn."""
        self.replaying = False
        """Set while the agent may be replaying history that the journal has already."""
        self.acknowledging = False
        """Set once a setting has been made, which Gemini acknowledges with message text."""
        self.modes_expected: tuple[str, ...] = ()
        """The modes that the very next chunk may name. Any later one could be the model's text."""
        self.last_words = ""
        """The latest chunk of the turn's text."""
        self.first_words = ""
        """The start of the turn's text."""
        self.did_something = False
        """Whether the turn has held anything but white space."""
        self.did_work = False
        """Whether the turn has held more than text and thoughts."""
        self._own_message_id: str | None = None
        """Our id for the message under way, if the agent gives its messages none."""
        self.rejected_limit: Json = None
        """The turn's latest `quirks.rejected_limit`."""
        self.disguised_error: str | None = None
        """The text of an error that the agent is about to pass off as `end_turn`."""

    def begin_call(self) -> None:
        """Note that a tool call begins. That ends a message which has no id from the agent."""
        self.did_something = self.did_work = True
        self._own_message_id = None
        self.modes_expected = ()

    def receive(self, params: Json, conversation_id: str) -> None:
        """Handle one `session/update`.

        One that is unknown, malformed or for another conversation becomes an `AgentUpdate`.
        """
        update = at(params, "update")
        kind = text_at(update, "sessionUpdate")
        if self.replaying and kind not in _NEVER_MUTED:
            self.replayed += 1
            return
        named = text_at(params, "sessionId")
        is_foreign = named != conversation_id and named and conversation_id
        read = Normaliser._unknown if is_foreign else self._READERS.get(kind, Normaliser._unknown)
        try:
            read(self, update)
        except _Malformed:
            self._unknown(update)

    def _unknown(self, update: Update) -> None:
        self._emit(AgentUpdate(raw=update))

    def _message(self, update: Update) -> None:
        text, content = _read_chunk(update)
        if self.acknowledging:
            return
        if expected := self.modes_expected:
            self.modes_expected = ()
            if (mode := quirks.mode_in_message(text)) in expected:
                self._mode({"currentModeId": mode})
                return
        if self._own_message_id and "_meta" in update and quirks.restarts_stream(update):
            self._restart_message()
        self.last_words = text
        if len(self.first_words) < _TEXT_CHARACTERS:
            self.first_words += text
        if content:
            self.did_something = self.did_work = True
        elif not self.did_something:
            self.did_something = bool(text.strip())
        if self.disguised_error is not None:
            text = self._mask(text)
            self.disguised_error = (self.disguised_error + text)[:_TEXT_CHARACTERS]
        self._emit(MessageChunk(text=text, content=content, message_id=self._message_id(update)))

    def _message_id(self, chunk: Update) -> str:
        if "messageId" in chunk and (given := text_at(chunk, "messageId")):
            self._own_message_id = None
            return given[:_ID_CHARACTERS]
        if self._own_message_id is None:
            self._own_message_id = secrets.token_hex(4)
        return self._own_message_id

    def _restart_message(self) -> None:
        self._own_message_id = None
        message = "the provider's stream was interrupted, so the agent starts its message again"
        self._emit(AgentNotice(code="provider_retry", message=message))

    def _thought(self, update: Update) -> None:
        text, content = _read_chunk(update)
        self.modes_expected = ()
        if quirks.restarts_stream(update):
            self._restart_message()
            return
        self.did_something = True
        self._emit(ThoughtChunk(text=text, content=content))

    def _tool(self, update: Update) -> None:
        self.did_something = self.did_work = True
        call_id = _required(update, "toolCallId", str)
        if update["sessionUpdate"] == "tool_call":
            self.begin_call()
        elif self.tools.has_forgotten(call_id):
            self._unknown(update)
            return
        self.tools.update(call_id, update)
        if "rawOutput" in update and (plan := quirks.plan_in_result(update)):
            self._plan(plan)

    def _plan(self, update: Update) -> None:
        _required(update, "entries", list)
        entries = tuple(
            PlanEntry(
                content=_required(entry, "content", str),
                status=text_at(entry, "status") or "pending",
                priority=text_at(entry, "priority"),
            )
            for entry in objects_at(update, "entries")
        )
        self.did_something = self.did_work = True
        self._emit(PlanUpdated(entries=entries))

    def _usage(self, update: Update) -> None:
        self.rejected_limit = quirks.rejected_limit(update) or self.rejected_limit
        self._emit(metering.in_update(update))

    def _info(self, update: Update) -> None:
        if quirks.reports_failure(update):
            self.disguised_error = ""
        if retry := quirks.retry_notice(update):
            self._emit(AgentNotice(code="provider_retry", message=self._mask(retry)))
        if title := text_at(update, "title"):
            self._emit(Titled(title=title[:_TITLE_CHARACTERS]))

    def _notice(self, update: Update) -> None:
        parts = _required(update, "title", str), text_at(update, "description")
        message = self._mask(": ".join(filter(None, parts)))[:_TEXT_CHARACTERS]
        self._emit(AgentNotice(code="from_agent", message=message))

    def _mode(self, update: Update) -> None:
        self._emit(SessionUpdated(mode=_required(update, "currentModeId", str)))
        self._configured(Configured(mode=update["currentModeId"]))

    def _options(self, update: Update) -> None:
        self._emit(SessionUpdated(options=_required(update, "configOptions", list)))
        self._configured(_settings_in_use(update))

    def _configured(self, now: Configured) -> None:
        # During the handshake a change is our own doing, and more of ours may follow it.
        if not (self.acknowledging or self.replaying):
            self._emit(now)

    def _commands(self, update: Update) -> None:
        self._emit(SessionUpdated(commands=_required(update, "availableCommands", list)))

    _READERS: ClassVar[dict[str | None, Callable[["Normaliser", Update], None]]] = {
        "agent_message_chunk": _message,
        "agent_thought_chunk": _thought,
        "tool_call": _tool,
        "tool_call_update": _tool,
        "plan": _plan,
        "notice": _notice,
        "usage_update": _usage,
        "session_info_update": _info,
        "current_mode_update": _mode,
        "config_option_update": _options,
        "available_commands_update": _commands,
    }


def _required(item: Update, key: str, expected: type) -> Json:
    found = item.get(key)
    if type(found) is not expected:
        raise _Malformed
    return found


def _read_chunk(update: Update) -> tuple[str, Json]:
    content = _required(update, "content", dict)
    if content.get("type") == "text":
        return _required(content, "text", str), None
    return "", content


def option_id_of(offer: Json, category: str) -> str:
    """Return the id of the config option for `model` or `mode`. By default it is that word."""
    for each in objects_at(offer, "configOptions"):
        if category in (each.get("category"), each.get("id")):
            return text_at(each, "id") or category
    return category


def _settings_in_use(offer: Json) -> Configured:
    """Read the current value of each config option."""
    current = {
        option_id: text
        for each in objects_at(offer, "configOptions")
        if (option_id := text_at(each, "id")) and (text := text_at(each, "currentValue"))
    }
    return Configured(
        model=current.get(option_id_of(offer, "model")),
        mode=current.get(option_id_of(offer, "mode")),
        agent_options=current,
    )
