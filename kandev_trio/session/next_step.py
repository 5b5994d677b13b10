"""What a session's task does next. The task itself decides nothing: it matches on this answer."""

from collections.abc import Callable

import attrs

from kandev_trio.protocol.records import Retry, TurnRecord
from kandev_trio.session import transitions
from kandev_trio.session.draft import Draft
from kandev_trio.session.state import (
    AtCommand,
    Guarding,
    Judging,
    Landing,
    Merging,
    Preparing,
    Starting,
    State,
)


@attrs.frozen
class Apply:
    """Make this transition, which needs nothing from outside."""

    transition: Callable[[Draft], None]


@attrs.frozen
class AwaitRetry:
    """Wait for the retry's time."""

    retry: Retry


@attrs.frozen
class BeginTurn:
    """Read the turn's prompt from the store, and make it the active one."""

    turn: TurnRecord


@attrs.frozen
class Prepare:
    """Connect to the runtime that will run this turn, and make the session's folder ready."""


@attrs.frozen
class RunCommand:
    """Start the setup command or the check."""

    command: str


@attrs.frozen
class StartAgent:
    """Start an agent process."""


@attrs.frozen
class GivePrompt:
    """Give the agent its prompt. A retry first waits for its place among other sessions'."""

    is_retry: bool
    needs_recap: bool


@attrs.frozen
class MeetDeadline:
    """Read what has already arrived, which may be in time after all, and only then act."""


@attrs.frozen
class JudgeOutput:
    """Compare the turn's last message with its schema."""

    turn: TurnRecord


@attrs.frozen
class Guard:
    """Compare the protected files with the merge base."""


@attrs.frozen
class AdvanceMerge:
    """Bring the target in, or move it."""


@attrs.frozen
class FinishMerge:
    """End a merge that has landed or was cancelled, once nothing of it is half done."""


@attrs.frozen
class Wait:
    """Wait for the session to change, or for its next deadline."""


Step = (
    Apply
    | AwaitRetry
    | BeginTurn
    | Prepare
    | RunCommand
    | StartAgent
    | GivePrompt
    | MeetDeadline
    | JudgeOutput
    | Guard
    | AdvanceMerge
    | FinishMerge
    | Wait
)


@attrs.frozen(kw_only=True)
class Conditions:
    """What the next step depends on beside the state. None of it outlasts a boot."""

    is_due: bool = False
    """One of the state's deadlines has come."""
    runtime_is_lost: bool = False
    may_begin: bool = True
    """It has a slot, and the command of its last turn is gone."""
    is_prepared: bool = True
    """This boot has prepared the active turn, on a runtime that is still in reach."""


def next_step(state: State, now: Conditions) -> Step:
    """The first line that applies wins."""
    is_merge_over = state.is_merging and (state.has_landed or state.queue[0].cancel)
    if is_merge_over and not state.command_process:
        return FinishMerge()
    if isinstance(state.phase, Merging | Landing):
        return AdvanceMerge()
    if start := _what_to_start(state):
        return start if now.is_prepared else Prepare()
    if state.queue and not state.active and now.runtime_is_lost and not state.is_merge_next:
        return Apply(transitions.runtime_lost)
    if now.is_due:
        return MeetDeadline()
    if isinstance(state.phase, Judging):
        return JudgeOutput(state.queue[0])
    if state.retry_waits and state.waiting_retry:
        return AwaitRetry(state.waiting_retry)
    is_agent_leaving = state.agent and state.agent.stop_reason
    if state.is_merge_next and state.agent and state.agent.is_cut_off:
        is_agent_leaving = None  # It may never be heard to go, and a merge needs no agent.
    if state.queue and not state.active and now.may_begin and not is_agent_leaving:
        return BeginTurn(state.queue[0])
    return Wait()


def _what_to_start(state: State) -> Step | None:
    """The step by which the active turn's phase sets a process to work, if it has yet to."""
    match state.phase:
        case Preparing():
            return Prepare()
        case Guarding():
            return Guard()
        case AtCommand(command=command, process=None):
            return RunCommand(command)
        case Starting() if state.agent is None:
            return StartAgent()
        case Starting() if state.agent and state.agent.ready and not state.agent.stop_sent:
            needs_recap = state.record.conversation.needs_recap and state.begins_conversation
            return GivePrompt(state.queue[0].retry is not None, needs_recap)
    return None
