"""The events of a session's journal."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import ClassVar

from kandev_trio.protocol.outcome import Cause, Outcome
from kandev_trio.protocol.payloads import Payload, ShellPayload
from kandev_trio.protocol.values import Json, left_out_if, value

ENVELOPE = ("seq", "session_id", "turn_id", "at")
"""The fields that every event has. The journal fills them in as it stores one."""


def timestamp(seconds: float) -> str:
    """A time in seconds since the epoch, as events state it."""
    stated = datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds")
    return stated.replace("+00:00", "Z")


@value
class Failure:
    """Why a turn or an agent failed.

    Attributes:
        code: The kind of failure, such as `rate_limited`. New codes may appear in any release.
        message: What went wrong, mostly in the agent's own words, with secrets masked.
        confidence: `high`, `medium` or `low`: how sure the classifier is of the code.
        rule: The name of the classifier's rule that gave the code.
        retryable: Whether trying again, with nothing changed, can succeed.
        hint: What to do next, for a person.
        retry_at: When the provider says that its limit resets (RFC 3339, UTC), if it says so.
        remedy: The part of the hint that is particular to this agent: how to log in or install.
    """

    code: str
    message: str
    confidence: str
    rule: str
    retryable: bool
    hint: str
    retry_at: str | None = None
    remedy: str | None = left_out_if(None)


@value
class PlanWindow:
    """One window of a subscription, as the agent last reported it.

    Attributes:
        used: The percentage that the whole account has used.
        resets_at: When it begins again (RFC 3339, UTC), if the agent says.
    """

    used: float
    resets_at: str | None = None


@value
class Usage:
    """The tokens and cost of a turn or a session. What the agent did not report is None.

    Attributes:
        input_tokens: Tokens sent to the model, except those that it read from its cache.
        output_tokens: Tokens that the model produced, its thinking included.
        cost: The cost, in `currency`.
        currency: The currency as the agent names it, such as `USD`.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    currency: str | None = None


@value
class PermissionOption:
    """One of the answers that an agent offers to a permission request.

    Attributes:
        option_id: What to pass to `Session.respond`, or to return from `on_permission`.
        name: The agent's label for it, to show to a person.
        kind: `allow_once`, `allow_always`, `reject_once` or `reject_always`.
    """

    option_id: str
    name: str
    kind: str


@value
class PlanEntry:
    """One step of an agent's plan.

    Attributes:
        content: What the step is.
        status: As the agent gave it; usually `pending`, `in_progress` or `completed`.
        priority: Usually `high`, `medium` or `low`; None if the agent gave none.
    """

    content: str
    status: str
    priority: str | None = None


@value
class Event:
    """The base of everything that `Session.events` and `Turn.events` give.

    Events are frozen, nested JSON included; `to_json` gives plain dicts and lists. Tell them apart
    with `isinstance` or by `type`, and ignore those that you do not know. The library only
    ever gives its own classes, never your subclasses of them.

    Attributes:
        type: The event's name in JSON, such as `turn.ended`.
        seq: Its position in its session: 1, 2, 3 and so on, with no gaps.
        session_id: The id of its session.
        turn_id: The id of its turn, or None outside a turn.
        at: When it was recorded, in RFC 3339, in UTC.
    """

    type: ClassVar[str]
    seq: int = 0
    session_id: str = ""
    turn_id: str | None = None
    at: str = ""


@value
class TurnQueued(Event):
    """A prompt was accepted. This is a turn's first event.

    Attributes:
        prompt: The whole text of the prompt.
        attachments: The URI of each attached file.
        cause: Why there is this turn: a person's `prompt`, a `resume`, or a follow-up that we
            made for a `retry`, a failed `check`, `feedback` or a `fallback` to another agent.
        follows: The id of the turn that it continues, unless its cause is `prompt`.
        purpose: What the turn is for, in words to show in place of a prompt that we wrote, or
            that a retry repeats. None if the prompt is to be shown as the person's.
        task: The start of the person's prompt that began the work, unless that is `prompt`.
    """

    type = "turn.queued"
    prompt: str
    attachments: tuple[str, ...] = ()
    cause: str = Cause.PROMPT.value
    follows: str | None = None
    purpose: str | None = left_out_if(None)
    task: str | None = left_out_if(None)


@value
class TurnStarted(Event):
    """The prompt goes to the agent. A turn that ends before that has no such event.

    Attributes:
        only_checks: This turn prompts no agent, since an earlier turn has done that part.
        for_merge: This turn is a merge, or a fix for one. Nothing in it answers a person's prompt.
    """

    type = "turn.started"
    only_checks: bool = left_out_if(False)
    for_merge: bool = left_out_if(False)


@value
class TurnStalled(Event):
    """The agent has gone silent in a turn. This is only a notice: the turn goes on.

    Attributes:
        seconds: How long it has been silent.
        tool_call_id: The id of the newest open tool call, if there is one.
        title: That call's title.
    """

    type = "turn.stalled"
    seconds: float
    tool_call_id: str | None = None
    title: str | None = None


@value
class TurnEnded(Event):
    """A turn is over. This is its last event, and every turn has exactly one.

    Attributes:
        outcome: `completed`, `cancelled`, `stopped` or `failed`.
        reason: Why: the agent's stop reason such as `end_turn`, who cancelled it such as `user`
            or `timeout`, what stopped it such as `backend_shutdown`, or the error's code.
        error: What went wrong, if the outcome is `failed`.
        followed_by: The id of the follow-up that continues it, if there is one.
    """

    type = "turn.ended"
    outcome: Outcome
    reason: str
    error: Failure | None = None
    followed_by: str | None = None


@value
class RetryScheduled(Event):
    """This turn is a retry, and waits for its time.

    Attributes:
        retry_at: It starts no sooner than this (RFC 3339, UTC).
        attempt: 1 for the first retry after a failure, 2 for the next, and so on.
        code: The code of the failure that it follows.
    """

    type = "retry.scheduled"
    retry_at: str
    attempt: int
    code: str


@value
class CheckStarted(Event):
    """The turn's `until` command has been started.

    Attributes:
        command: The command, which runs through `sh -c` in the session's folder.
        attempt: 1 for the prompt's first check, 2 for the next, and so on.
    """

    type = "check.started"
    command: str
    attempt: int


@value
class CheckEnded(Event):
    """The turn's `until` command has ended, and so has all that it started.

    Attributes:
        exit_status: 0 if the check passed. None if it timed out or was interrupted.
        output: The last 64 KiB of its stdout and stderr.
        interrupted: Its turn ended first, so it has neither passed nor failed.
    """

    type = "check.ended"
    exit_status: int | None
    output: str = ""
    interrupted: bool = left_out_if(False)


@value
class AgentStarted(Event):
    """An agent's process has started, and has opened its conversation.

    Attributes:
        execution_id: Names this process in its `AgentFailed` and `AgentStopped` events.
        pid: Its process id.
        resumed: Whether it loaded the session's earlier conversation.
        environment: `client` if it got an environment that a client sent, or `daemon` if it
            got the supervisor's. On another machine this is about its `pass_env`, and is
            `machine` if it has none.
        host: The name of the host that it runs on, if that is another machine.
        job_id: Its Slurm job, if it has one.
    """

    type = "agent.started"
    execution_id: str
    pid: int
    resumed: bool
    environment: str
    host: str | None = left_out_if(None)
    job_id: str | None = left_out_if(None)


@value
class AgentStopped(Event):
    """An agent's process has ended. The session's next turn starts a new one.

    Attributes:
        execution_id: As in its `AgentStarted` event.
        reason: Why, such as `idle`, `settings_changed` or `backend_shutdown`.
    """

    type = "agent.stopped"
    execution_id: str
    reason: str


@value
class AgentDetached(Event):
    """The supervisor has lost touch with an agent, which keeps working. Its output is buffered.

    Attributes:
        execution_id: As in its `AgentStarted` event.
        link_down: The link to its machine broke. Otherwise it is the supervisor that went away.
    """

    type = "agent.detached"
    execution_id: str
    link_down: bool = left_out_if(False)


@value
class AgentAttached(Event):
    """The supervisor has reconnected to an agent. What it did meanwhile follows this event.

    Attributes:
        execution_id: As in its `AgentStarted` event.
    """

    type = "agent.attached"
    execution_id: str


@value
class AgentFailed(Event):
    """An agent failed. One that is stopped by a shutdown does not count as failed.

    Attributes:
        execution_id: Which process it was. One that could not start has no `AgentStarted`.
        error: What went wrong, and what to do next.
    """

    type = "agent.failed"
    execution_id: str
    error: Failure


@value
class AgentNotice(Event):
    """Something about the agent that a person should know, but that is no failure.

    Attributes:
        code: Its kind, such as `empty_answer`, `may_not_ask` or `provider_retry`.
        message: The text to show.
        detail: The part of it that is not our words: the command of `setup`, or the problem of
            `invalid_output`.
        host: For `host_blocked`, the host that the sandbox has refused.
        rule: For `host_blocked`, the allow rule that would admit it, if any would.
    """

    type = "agent.notice"
    code: str
    message: str
    detail: str | None = left_out_if(None)
    host: str | None = left_out_if(None)
    rule: str | None = left_out_if(None)


@value
class BlockedHost:
    """A host that a session's sandbox has refused.

    Attributes:
        host: Its name or address. If only one port was refused, it is `HOST:PORT`.
        rule: The allow rule that would admit it, or None if none would.
    """

    host: str
    rule: str | None

    @property
    def message(self) -> str:
        """A sentence for the person, and for the agent."""
        if self.rule:
            how = f"to allow it: --allow '{self.rule}'"
        elif self.host.startswith("[") or self.host.count(":") == 1:
            how = "no rule can allow the daemon's own port"
        elif ":" in self.host:
            how = "no rule can allow an IPv6 address, so use its name"
        else:
            how = "a deny rule has it, so no rule can allow it"
        return f"the sandbox has blocked {self.host}; {how}"


@value
class AgentUpdate(Event):
    """An update that this version cannot interpret, kept so that nothing is lost.

    Attributes:
        raw: The agent's ACP update as it came, or the whole of an event of an unknown type.
    """

    type = "agent.update"
    raw: Json


@value
class MessageChunk(Event):
    """A piece of the agent's answer. Join the pieces' `text` to get the answer.

    Attributes:
        text: The piece, or an empty string if it is not text.
        content: The ACP content block of anything but text, such as an image; else None.
        message_id: Equal for the pieces of one message; a turn may have several messages. It is
            the agent's own id, if it gives one. None in a journal of format 1.
    """

    type = "message.chunk"
    text: str
    message_id: str | None = left_out_if(None)
    content: Json = left_out_if(None)


@value
class ThoughtChunk(Event):
    """A piece of the agent's reasoning, which is no part of its answer.

    Attributes:
        text: The piece, or an empty string if it is not text.
        content: The ACP content block of anything but text; else None.
    """

    type = "thought.chunk"
    text: str
    content: Json = left_out_if(None)


@value
class ToolUpdated(Event):
    """A tool call began or changed.

    Attributes:
        tool_call_id: The same in all the events of one call.
        title: The agent's short description of the call.
        status: `pending` or `in_progress`, and in the end `completed`, `failed` or `cancelled`.
            A call that is still open when its turn ends is `cancelled`.
        payload: The call's whole input and output, which replace the earlier payload. None if
            only the title, the status or appended output changed.
    """

    type = "tool.updated"
    tool_call_id: str
    title: str
    status: str
    payload: Payload | None = left_out_if(None)


@value
class ToolOutput(Event):
    """A tool call produced more output.

    Attributes:
        tool_call_id: As in the call's `ToolUpdated` events.
        text: What to append to the `output` of the call's last payload.
    """

    type = "tool.output"
    tool_call_id: str
    text: str


@value
class PermissionRequested(Event):
    """The agent asks whether it may make a tool call, and waits for the answer.

    The session's `Policy`, an `on_permission` callback or `Session.respond` answers it. Exactly
    one `PermissionResolved` follows.

    Attributes:
        permission_id: What to pass to `Session.respond`.
        title: The agent's short description of the call.
        options: The answers on offer. `option` finds one by its kind.
        payload: What the call would do, such as its command or its diff.
        tool_call_id: As in the call's `ToolUpdated` events, if it has any.
        paths: Every file that the call names.
        suggested_rule: A narrow rule that would allow it, for a person who wants to keep one.
    """

    type = "permission.requested"
    permission_id: str
    title: str
    options: tuple[PermissionOption, ...]
    payload: Payload
    tool_call_id: str | None = None
    paths: tuple[str, ...] = ()
    suggested_rule: str | None = left_out_if(None)

    @property
    def subject(self) -> str:
        """What it is about, in at most 500 characters: its command or paths, or else its title."""
        command = self.payload.command if isinstance(self.payload, ShellPayload) else None
        return (command or ", ".join(self.paths) or self.title)[:500]

    def option(self, kind: str) -> str | None:
        """Return the id of the first option of this kind, or None if the agent offers none.

        Args:
            kind: `allow_once`, `allow_always`, `reject_once` or `reject_always`.
        """
        return next((option.option_id for option in self.options if option.kind == kind), None)


@value
class PermissionResolved(Event):
    """A permission request was answered or cancelled.

    Attributes:
        permission_id: As in its `PermissionRequested` event.
        option_id: The option that was chosen, or None if the request was cancelled.
        by: `user` (which includes `on_permission`), `policy`, `rule`, `timeout`, `nobody` (denied
            because nobody could be asked, or `on_permission` raised), or what cancelled it, such as
            `cancel` or `backend_shutdown`.
        rule: The rule that gave the answer, as it was written, if one did.
    """

    type = "permission.resolved"
    permission_id: str
    option_id: str | None
    by: str
    rule: str | None = left_out_if(None)


@value
class PlanUpdated(Event):
    """The agent made or changed its plan.

    Attributes:
        entries: The whole plan, which replaces the earlier one.
    """

    type = "plan.updated"
    entries: tuple[PlanEntry, ...]


@value
class UsageUpdated(Event):
    """The session's totals so far, and how full the agent's context is.

    What the agent did not report is None.

    Attributes:
        input_tokens: Tokens sent to the model, in all turns.
        output_tokens: Tokens that the model produced, in all turns.
        cost: The cost of all turns, in `currency`.
        currency: The currency as the agent names it, such as `USD`.
        context_used: How many tokens the context holds now.
        context_size: How many it can hold.
    """

    type = "usage.updated"
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    currency: str | None = None
    context_used: int | None = None
    context_size: int | None = None


@value
class SessionUpdated(Event):
    """The agent changed something about its conversation. What did not change is None.

    Attributes:
        title: The agent's title for the conversation.
        mode: The id of its current mode.
        options: Its settings, as ACP's `configOptions`.
        commands: Its slash commands, as ACP's `availableCommands`.
    """

    type = "session.updated"
    title: str | None = left_out_if(None)
    mode: str | None = left_out_if(None)
    options: Json = left_out_if(None)
    commands: Json = left_out_if(None)


FINAL_TOOL_STATUSES = frozenset({"completed", "failed", "cancelled"})

# Listed, not collected from subclasses: a user's subclass must not change what is decoded.
_EVENTS = (
    TurnQueued,
    TurnStarted,
    TurnStalled,
    TurnEnded,
    RetryScheduled,
    CheckStarted,
    CheckEnded,
    AgentStarted,
    AgentStopped,
    AgentDetached,
    AgentAttached,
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
EVENT_TYPES: Mapping[str, type[Event]] = {cls.type: cls for cls in _EVENTS}
