"""The events of a session's journal."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, ClassVar

import attrs

from kandev_trio.model.outcome import Outcome
from kandev_trio.model.payloads import Payload
from kandev_trio.model.values import Json, value

ENVELOPE = ("seq", "session_id", "turn_id", "at")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


def _left_out_if_none() -> Any:
    return attrs.field(default=None, metadata={"omit_if_default": True})


@value
class Failure:
    """A classified failure. `hint` says what to do next."""

    code: str
    message: str
    confidence: str
    rule: str
    retryable: bool
    hint: str


@value
class Usage:
    """Tokens and cost. What the agent did not report is None."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    currency: str | None = None


@value
class PermissionOption:
    option_id: str
    name: str
    kind: str


@value
class PlanEntry:
    content: str
    status: str
    priority: str | None = None


@value
class Event:
    """The base of all events. The journal fills in these four fields when it stores one."""

    type: ClassVar[str]
    seq: int = 0
    session_id: str = ""
    turn_id: str | None = None
    at: str = ""


@value
class TurnQueued(Event):
    type = "turn.queued"
    prompt: str
    attachments: tuple[str, ...] = ()


@value
class TurnStarted(Event):
    type = "turn.started"


@value
class TurnStalled(Event):
    type = "turn.stalled"
    seconds: float
    tool_call_id: str | None = None
    title: str | None = None


@value
class TurnEnded(Event):
    type = "turn.ended"
    outcome: Outcome
    reason: str
    error: Failure | None = None


@value
class AgentStarted(Event):
    type = "agent.started"
    execution_id: str
    pid: int
    resumed: bool
    environment: str


@value
class AgentStopped(Event):
    type = "agent.stopped"
    execution_id: str
    reason: str


@value
class AgentFailed(Event):
    type = "agent.failed"
    execution_id: str
    error: Failure


@value
class AgentNotice(Event):
    """Something about the agent that the person should know."""

    type = "agent.notice"
    code: str
    message: str


@value
class AgentUpdate(Event):
    """An update of a kind that we do not know, as it came."""

    type = "agent.update"
    raw: Json


@value
class MessageChunk(Event):
    type = "message.chunk"
    text: str
    content: Json = _left_out_if_none()


@value
class ThoughtChunk(Event):
    type = "thought.chunk"
    text: str
    content: Json = _left_out_if_none()


@value
class ToolUpdated(Event):
    """`payload` is None when only the title, the status or appended output changed."""

    type = "tool.updated"
    tool_call_id: str
    title: str
    status: str
    payload: Payload | None = _left_out_if_none()


@value
class ToolOutput(Event):
    type = "tool.output"
    tool_call_id: str
    text: str


@value
class PermissionRequested(Event):
    type = "permission.requested"
    permission_id: str
    title: str
    options: tuple[PermissionOption, ...]
    payload: Payload
    tool_call_id: str | None = None
    paths: tuple[str, ...] = ()
    """Every file that the call names."""

    def option(self, kind: str) -> str | None:
        """The id of the first option of this kind, such as `allow_once`, if there is one."""
        return next((option.option_id for option in self.options if option.kind == kind), None)


@value
class PermissionResolved(Event):
    type = "permission.resolved"
    permission_id: str
    option_id: str | None
    by: str


@value
class PlanUpdated(Event):
    type = "plan.updated"
    entries: tuple[PlanEntry, ...]


@value
class UsageUpdated(Event):
    """The session's totals so far, and how full the agent's context is."""

    type = "usage.updated"
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    currency: str | None = None
    context_used: int | None = None
    context_size: int | None = None


@value
class SessionUpdated(Event):
    """Only what changed is set."""

    type = "session.updated"
    title: str | None = _left_out_if_none()
    mode: str | None = _left_out_if_none()
    options: Json = _left_out_if_none()
    commands: Json = _left_out_if_none()


FINAL_TOOL_STATUSES = frozenset({"completed", "failed", "cancelled"})

# Listed, not collected from subclasses: a user's subclass must not change what is decoded.
EVENT_TYPES: Mapping[str, type[Event]] = {
    cls.type: cls
    for cls in (
        TurnQueued,
        TurnStarted,
        TurnStalled,
        TurnEnded,
        AgentStarted,
        AgentStopped,
        AgentFailed,
        AgentNotice,
        AgentUpdate,
        MessageChunk,
        ThoughtChunk,
        ToolUpdated,
        ToolOutput,
        PermissionRequested,
        PermissionResolved,
        PlanUpdated,
        UsageUpdated,
        SessionUpdated,
    )
}
