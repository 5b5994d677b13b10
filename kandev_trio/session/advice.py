"""What to do next, as commands that are ready to paste.

The backend deals in codes. It uses this module only to fill the `hint` and `next_command` fields,
and the command line makes its own from the same codes, with the `--home` that it was given.
"""

import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING

from kandev_trio.agents.presets import PRESETS, recognise
from kandev_trio.permissions.policy import is_question
from kandev_trio.protocol.events import Failure
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.outcome import Reason, SessionState
from kandev_trio.session.caps import tokens

if TYPE_CHECKING:  # Every command imports this module, and value classes are slow to make.
    from kandev_trio.protocol.records import SessionRecord

Spelling = Callable[..., str]
"""Turns the arguments of a `kandev-trio` command into a line for a shell."""

_HINTS = {
    "auth_required": "{remedy} Then: {again}",
    "rate_limited": "Wait a little, then: {again}",
    "quota_exceeded": "Add credit, or wait for the quota to reset. Then: {again}",
    "provider_unavailable": "Check the network and the provider's status. Then: {again}",
    "context_overflow": "The conversation is too long for the model. Start a new one: "
    "{again} --fresh",
    "agent_not_found": "{remedy}",
    "start_failed": "Fix the cause that the message names. Then: {again}",
    "agent_exited": "Start the agent again and continue: {again}",
    "protocol_error": "Check that the agent speaks ACP v1, and update it if it is old.",
    "resume_failed": "The agent cannot load this conversation. Start a new one: {again} --fresh",
    "agentctl_exited": "Saved data is safe. If the runtime is still down, {restart}. Then: {again}",
    "agent_runtime_error": "Start the agent again and continue: {again}",
    "machine_unreachable": "Fix the cause that the message names. Then: {again}",
    "machine_lost": "When the machine is back, continue: {again}",
    "setup_failed": "Fix the cause. This runs the setup command again: {again}",
    "output_limit": "Raise max_turn_bytes in config.toml if this much output is wanted. "
    "To continue: {again}",
    "internal_error": "This is a bug in kandev-trio, and the daemon's log has its traceback. "
    "To continue: {again}",
}
_UNTIL_IT_LIFTS = "The limit resets at {when}. Then: {again}"
_ELSEWHERE = (
    "Start a new session, with --cwd for a folder on that machine, or with --worktree to send "
    "your repository. Or create the folder there, then: {again}"
)
_RESTART = "restart the supervisor"
_REFUSED_SETTINGS = "phase.settings"
_NO_FOLDER_THERE = "machine.no_folder"
_NEED_A_FRESH_START = ("resume_failed", "context_overflow")


def command_line(*arguments: str) -> str:
    """A command of ours, for the default home."""
    return shlex.join(["kandev-trio", *arguments])


def hint(
    error: Failure, session_name: str, spell: Spelling = command_line, restart: str = _RESTART
) -> str:
    """What to do about a session's failure. `restart` says how this supervisor is restarted."""
    if error.rule == _REFUSED_SETTINGS:
        run = spell("run", "-s", session_name)
        flags = "--model, --mode, --agent-option or --mcp-config"
        return f"Prompt again with a {flags} that the agent takes: {run} ..."
    if error.rule == _NO_FOLDER_THERE:
        return _ELSEWHERE.format(again=spell("resume", session_name))
    return _filled(error, spell("resume", session_name), restart)


def hint_after_check(
    error: Failure, agent_name: str, spell: Spelling = command_line, restart: str = _RESTART
) -> str:
    """What to do about an agent that failed `agents --check`."""
    return _filled(error, spell("agents", "--check", agent_name), restart)


def hint_after_machine_check(error: Failure, machine: str, spell: Spelling = command_line) -> str:
    """What to do about a machine that failed `machines --check`."""
    return _filled(error, spell("machines", "--check", machine), _RESTART)


def _filled(error: Failure, again: str, restart: str) -> str:
    if error.retry_at:
        when = error.retry_at.replace("T", " ").replace("Z", " UTC")
        return _UNTIL_IT_LIFTS.format(when=when, again=again)
    template = _HINTS.get(error.code)
    if template is None or ("{remedy}" in template and error.remedy is None):
        return error.hint  # Another release made this error.
    return template.format(remedy=error.remedy, again=again, restart=restart)


def urgent_step(session: SessionInfo) -> str | None:
    """The code of what a session that is not simply at rest needs next."""
    error = session.last_agent_error
    if session.archived:
        return "read"
    if session.pending_permissions:
        return "approve"
    if session.state is SessionState.RUNNING:
        return "follow"
    if session.attention == Reason.BUDGET:
        return "raise_cap"
    if session.attention == Reason.CHECK_FAILED:
        return "resume"
    if error and error.rule == _REFUSED_SETTINGS:  # `resume` would only be refused again.
        return "change_settings"
    if error and error.code in _NEED_A_FRESH_START:
        return "resume_fresh"
    return None if session.state is SessionState.IDLE else "resume"


def step_command(step: str, session: SessionInfo, spell: Spelling = command_line) -> str | None:
    """The command for a report's `next_step`, if it is one of ours."""
    name, waiting = session.name, [each.permission_id for each in session.pending_permissions]
    choice = ("--option", "...") * any(map(is_question, session.pending_permissions[:1]))
    arguments = {
        "approve": ("approve", name, *waiting[:1], *choice),
        "follow": ("logs", name, "--follow"),
        "change_settings": ("run", "-s", name, *_settings_to_change(session), "..."),
        "raise_cap": ("resume", name, *_caps_to_raise(session)),
        "resume_fresh": ("resume", name, "--fresh"),
        "resume": ("resume", name),
        "restart": ("restart",),
        "merge": ("merge", name),
        "read": ("logs", session.id),  # Another session may have its name by now.
        "prompt": ("run", "-s", name, "..."),
    }.get(step)
    return spell(*arguments) if arguments else None


def _settings_to_change(session: SessionInfo) -> list[str]:
    options = [word for name in session.agent_options for word in ("--agent-option", f"{name}=...")]
    return ["--model", "...", "--mode", "...", *options]


def _caps_to_raise(session: SessionInfo) -> list[str]:
    """The flags of the caps that may have been reached. One that is None is `config.toml`'s."""
    caps = (
        ("--max-cost", session.max_cost, session.usage.cost),
        ("--max-tokens", session.max_tokens, tokens(session.usage)),
    )
    known = [flag for flag, cap, used in caps if cap and used and used >= cap]
    guessed = [flag for flag, cap, used in caps if cap is None and used]
    return [word for flag in known or guessed for word in (flag, "TOTAL")]


def take_over_command(session: "SessionRecord") -> str | None:
    """The command that opens the conversation in the agent's own tool, if we know one."""
    # A conversation of format 1 has no `known_as`.
    presets = (each for each in PRESETS if each.name == session.agent and not session.command)
    agent = recognise(session.known_as) if session.known_as else next(presets, None)
    if not (agent and agent.take_over and session.conversation_id) or session.conversation_is_empty:
        return None
    opening = shlex.join([*agent.take_over, session.conversation_id])
    return f"cd {shlex.quote(session.works_in)} && {opening}"
