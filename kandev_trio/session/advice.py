"""What to do next about a session, in words and as commands that are ready to paste.

The backend fills the `hint` and `next_command` fields from here, for the default home. The command
line calls the same functions with a `Spelling` of its own, which repeats the `--home` it was given.
"""

import shlex
from collections.abc import Callable, Sequence
from enum import StrEnum, auto
from typing import TYPE_CHECKING

from kandev_trio.protocol.events import (
    AgentNotice,
    Event,
    Failure,
    PermissionRequested,
    TurnEnded,
    TurnStalled,
)
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.outcome import Code, Reason, SessionState
from kandev_trio.protocol.payloads import QuestionPayload
from kandev_trio.protocol.validation import spell_duration
from kandev_trio.session.attention import Attention

if TYPE_CHECKING:  # Every command imports this module, and value classes are slow to make.
    from kandev_trio.protocol.records import SessionRecord

Spelling = Callable[..., str]
"""Turns the arguments of a `kandev-trio` command into a line for a shell."""

_HINTS: dict[str, str] = {
    Code.AUTH_REQUIRED: "{remedy} Then: {again}",
    Code.RATE_LIMITED: "Wait a little, then: {again}",
    Code.QUOTA_EXCEEDED: "Add credit, or wait for the quota to reset. Then: {again}",
    Code.PROVIDER_UNAVAILABLE: "Check the network and the provider's status. Then: {again}",
    Code.CONTEXT_OVERFLOW: "The conversation is too long for the model. Start a new one: "
    "{again} --fresh",
    Code.AGENT_NOT_FOUND: "{remedy}",
    Code.START_FAILED: "Fix the cause that the message names. Then: {again}",
    Code.AGENT_EXITED: "Start the agent again and continue: {again}",
    Code.PROTOCOL_ERROR: "Check that the agent speaks ACP v1, and update it if it is old.",
    Code.RESUME_FAILED: "The agent cannot load this conversation. Start a new one: {again} --fresh",
    Code.AGENTCTL_EXITED: "Saved data is safe. If the runtime is still down, {restart}. "
    "Then: {again}",
    Code.AGENT_RUNTIME_ERROR: "Start the agent again and continue: {again}",
    Code.MACHINE_UNREACHABLE: "Fix the cause that the message names. Then: {again}",
    Code.MACHINE_LOST: "When the machine is back, continue: {again}",
    Code.SETUP_FAILED: "Fix the cause. This runs the setup command again: {again} "
    "(add --setup COMMAND to correct it)",
    Code.SANDBOX_UNAVAILABLE: "Fix the cause that the message names. Then: {again}",
    Code.OUTPUT_LIMIT: "Raise max_turn_bytes in config.toml if this much output is wanted. "
    "To continue: {again}",
    Code.STALLED: "Start the agent again and continue: {again}",
    Code.LOOPING: "See what it tried, and give it a hint; or continue: {again}",
    Code.INTERNAL_ERROR: "This is a bug in kandev-trio, and the daemon's log has its traceback. "
    "To continue: {again}",
}
_UNTIL_IT_LIFTS = "The limit resets at {when}. Then: {again}"
_ELSEWHERE = (
    "Start a new session, with --cwd for a folder on that machine, or with --worktree to send "
    "your repository. Or create the folder there, then: {again}"
)
_SUMMARY_CHARACTERS = 300
_NEEDS: dict[str | None, str] = {
    Attention.BUDGET: "has reached a cap",
    Attention.CHECK_FAILED: "still fails its check",
    Attention.UNFINISHED: "has a prompt that is not finished",
    Attention.MISSED_APPROVAL: "went on without an approval that nobody gave in time",
    Attention.LOOPING: "kept repeating a tool call that failed",
    Attention.DENIED: "was denied all that it asked for",
    Attention.NO_CHANGES: "has changed no file",
    Attention.EMPTY_ANSWER: "gave an empty answer",
}
_RESTART = "restart kandev-trio"
# Two of the classifier's rules, which need other advice than the rest of their code.
_REFUSED_SETTINGS = "phase.settings"
_NO_FOLDER_THERE = "machine.no_folder"


class Suggestion(StrEnum):
    """The values of a report's `next_step`."""

    APPROVE = auto()
    FOLLOW = auto()
    CHANGE_SETTINGS = auto()
    RAISE_CAP = auto()
    RESUME_FRESH = auto()
    RESUME = auto()
    RESTART = auto()
    MERGE = auto()
    READ = auto()
    PROMPT = auto()


def command_line(*arguments: str) -> str:
    """A command of ours, for the default home."""
    return shlex.join(["kandev-trio", *arguments])


def hint(
    error: Failure, session_name: str, spell: Spelling = command_line, restart: str = _RESTART
) -> str:
    """What to do about a session's failure. `restart` says how this supervisor is restarted."""
    if error.rule == _REFUSED_SETTINGS:
        flags = "--model, --mode, --agent-option or --mcp-config"
        return f"Resume with a {flags} that the agent takes: {spell('resume', session_name)} ..."
    if error.rule == _NO_FOLDER_THERE:
        return _ELSEWHERE.format(again=spell("resume", session_name))
    return _hint_for_code(error, spell("resume", session_name), restart)


def hint_after_check(
    error: Failure,
    arguments: Sequence[str],
    spell: Spelling = command_line,
    restart: str = _RESTART,
) -> str:
    """What to do about an agent that failed `agents --check` with these arguments."""
    return _hint_for_code(error, spell("agents", "--check", *arguments), restart)


def hint_after_machine_check(error: Failure, machine: str, spell: Spelling = command_line) -> str:
    """What to do about a machine that failed `machines --check`."""
    return _hint_for_code(error, spell("machines", "--check", machine), _RESTART)


def _hint_for_code(error: Failure, again: str, restart: str) -> str:
    """`again` is the command that tries the same thing once more."""
    if error.retry_at:
        when = error.retry_at.replace("T", " ").replace("Z", " UTC")
        return _UNTIL_IT_LIFTS.format(when=when, again=again)
    template = _HINTS.get(error.code)
    if template is None or ("{remedy}" in template and error.remedy is None):
        return error.hint  # A command that carried on through a reload may meet a newer code.
    return template.format(remedy=error.remedy, again=again, restart=restart)


def urgent_step(session: SessionInfo) -> str | None:
    """The `Suggestion` of a session, or None if it is simply at rest."""
    error = session.last_agent_error
    if session.archived:
        return Suggestion.READ
    if session.pending_permissions:
        return Suggestion.APPROVE
    if session.state is SessionState.RUNNING:
        return Suggestion.FOLLOW
    if session.attention == Attention.MERGE_FAILED:  # A merge ignores caps.
        return Suggestion.RESUME
    is_undone = session.attention in (Attention.CHECK_FAILED, Attention.UNFINISHED)
    if session.at_cap and (is_undone or session.attention in (Attention.BUDGET, Attention.FAILED)):
        return Suggestion.RAISE_CAP
    if is_undone:
        return Suggestion.RESUME
    if error and error.rule == _REFUSED_SETTINGS:  # A plain `resume` would be refused again.
        return Suggestion.CHANGE_SETTINGS
    if error and error.code in (Code.RESUME_FAILED, Code.CONTEXT_OVERFLOW):
        return Suggestion.RESUME_FRESH
    if session.at_cap and session.state is SessionState.IDLE and not session.branch:
        return Suggestion.RAISE_CAP  # A prompt would only be stopped. Work can still be merged.
    return None if session.state is SessionState.IDLE else Suggestion.RESUME


def step_command(step: str, session: SessionInfo, spell: Spelling = command_line) -> str:
    """The command that takes a `Suggestion`."""
    name = session.name
    arguments = {
        Suggestion.APPROVE: ("approve", name, *_first_request(session)),
        Suggestion.FOLLOW: ("logs", name, "--follow"),
        Suggestion.CHANGE_SETTINGS: ("resume", name, *_settings_to_change(session)),
        Suggestion.RAISE_CAP: ("resume", name, *_caps_to_raise(session)),
        Suggestion.RESUME_FRESH: ("resume", name, "--fresh"),
        Suggestion.RESUME: ("resume", name),
        Suggestion.RESTART: ("restart",),
        Suggestion.MERGE: ("merge", name),
        Suggestion.READ: ("logs", session.id),  # It is archived, so another may have its name.
        Suggestion.PROMPT: ("run", "-s", name, "..."),
    }
    return spell(*arguments[Suggestion(step)])


def _first_request(session: SessionInfo) -> list[str]:
    """The arguments with which `approve` answers the permission request that has waited longest."""
    if not session.pending_permissions:
        return []
    request = session.pending_permissions[0]
    if isinstance(request.payload, QuestionPayload):
        return [request.permission_id, "--option", "..."]
    return [request.permission_id]


def _settings_to_change(session: SessionInfo) -> list[str]:
    options = [word for name in session.agent_options for word in ("--agent-option", f"{name}=...")]
    return ["--model", "...", "--mode", "...", *options]


def _caps_to_raise(session: SessionInfo) -> list[str]:
    """No sum would satisfy a cap that has nothing to count, so that is turned off."""
    words = []
    for cap in session.caps_reached:
        higher = "PERCENT" if cap.name == "max_plan" else "TOTAL"
        words += [f"--{cap.name.replace('_', '-')}", "0" if cap.used is None else higher]
    return words


def summary(event: Event, session: SessionInfo) -> str:
    """One sentence on an event that calls for a person."""
    last = session.last_turn
    merge = last.merge if last and last.id == event.turn_id else None
    match event:
        case PermissionRequested():
            what = f"needs approval for {event.subject}"
        case TurnStalled():
            what = f"has been silent for {spell_duration(event.seconds)}"
        case TurnEnded(error=Failure() as error):
            what = f"failed ({error.code}): {error.message}"
        case TurnEnded(reason=Reason.MERGE_FAILED) if merge:
            what = f"was not merged: {merge.message}"
        case TurnEnded() if merge and merge.commit:
            what = f"is merged into {merge.into}"
        case TurnEnded() if session.attention in _NEEDS:
            what = _NEEDS[session.attention]
        case TurnEnded(reason=Reason.END_TURN):
            what = "has finished a prompt, and goes on" if session.open_turns else "is done"
        case TurnEnded():
            what = f"has had a turn {event.outcome} ({event.reason})"
        case _:
            assert isinstance(event, AgentNotice)
            what = f"needs attention: {event.message}"
    line = " ".join(f"{session.name} {what}"[:_SUMMARY_CHARACTERS].split())
    return "".join(filter(str.isprintable, line)).rstrip(".") + "."


def take_over_command(session: "SessionRecord", spell: Spelling = command_line) -> str | None:
    """The command that opens the conversation in the agent's own tool, if we know one."""
    from kandev_trio.agents.presets import recognise  # Only the backend needs the presets.

    agent, conversation = recognise(session.conversation.known_as), session.conversation
    if not (agent.take_over and conversation.id) or conversation.is_empty:
        return None
    if session.settings.sandbox:  # Outside, the tool would run hooks that the agent has written.
        return spell("exec", session.name, "--", *agent.take_over, conversation.id)
    opening = shlex.join([*agent.take_over, conversation.id])
    return f"cd {shlex.quote(session.works_in)} && {opening}"
