"""What the command line tells a person to do next.

A command that we suggest must work as it is pasted, so it repeats the `--home` that this one was
given. `session.advice` has the advice that the API gives too. Errors from the layers below name no
command, and `explain` adds the one that helps.
"""

import time
from datetime import datetime

import click

from kandev_trio.cli.render import text
from kandev_trio.protocol.errors import KandevError, NoSuchSession, RuntimeUnavailable
from kandev_trio.protocol.events import Failure
from kandev_trio.protocol.info import RUNTIME_UNAVAILABLE, SessionInfo
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.requests import Report
from kandev_trio.protocol.validation import spell_duration
from kandev_trio.session import advice
from kandev_trio.support.home import HeldByDaemon, Home, NoDaemon
from kandev_trio.version import VERSION

_CAN_RESTART = "kandev_trio.can_restart"


def command(*arguments: str) -> str:
    """A command of ours, for the home that this one was given."""
    given = _given_home()
    return advice.command_line(*(("--home", given) if given else ()), *arguments)


def own_home() -> Home:
    return Home(_given_home())


def _given_home() -> str | None:
    context = click.get_current_context(silent=True)
    return (context.params.get("home") or context.obj) if context else None


def note_supervisor(*, can_restart: bool) -> None:
    """Remember, for the rest of this command, whether `restart` would work."""
    click.get_current_context().meta[_CAN_RESTART] = can_restart


def _can_restart() -> bool:
    context = click.get_current_context(silent=True)
    return bool(context and context.meta.get(_CAN_RESTART))


def _how_to_restart() -> str:
    if _can_restart():
        return f"run `{command('restart')}`"
    return "stop the daemon and start it again"


def explain(error: KandevError) -> str:
    """The error's message, and the command that helps."""
    match error:
        case NoSuchSession():
            return f"{error}; `{command('ls')}` lists the sessions"
        case NoDaemon():
            return _no_daemon(error)
        case HeldByDaemon():
            return f"{error}; `{command('shutdown')}` stops that daemon"
        case KandevError(reason=RuntimeUnavailable.reason):
            return runtime_unavailable()
    return str(error)


def _no_daemon(error: NoDaemon) -> str:
    """Agents may be working with no daemon, and then it matters how the next one is started."""
    from kandev_trio.cli.daemon.kept_agents import kept_lease, kept_turns, machines_with_agents

    home = Home(_given_home())
    if not (count := kept_turns(home)):
        return f"{error}; `{command('serve')}` starts one"
    turns, them = ("1 turn is", "it") if count == 1 else (f"{count} turns are", "them")
    stop = f"`{command('shutdown')}` stops {them}"
    if not ((lease := kept_lease(home)) or machines_with_agents(home)):
        # A daemon died in a reload, and only it had the token for their agentctl.
        return f"{error}, and {turns} kept, but no daemon can pick {them} up; {stop}"
    # A plain `serve` would pick them up too, and then stop them at its own exit.
    serve = command("serve", *(("--keep-turns", spell_duration(lease)) if lease else ()))
    return f"{error}, and {turns} kept; `{serve}` picks {them} up, and {stop}"


def runtime_unavailable() -> str:
    """That the runtime is down, and how to get it back."""
    return f"{RUNTIME_UNAVAILABLE} To continue, {_how_to_restart()}."


def other_version(daemon_version: str) -> str:
    """What to do about a daemon of another version."""
    differ = f"The daemon is version {daemon_version} and this client is {VERSION}."
    if not _can_restart():
        embedded = "If it is embedded in a program, restart that program."
        return f"{differ} It cannot reload. {embedded} Otherwise {_start_anew()}"
    return f"{differ} To match them, run `{command('reload')}`, which stops no turn."


def refused_reload(refusal: KandevError) -> str:
    """Why a daemon refused the installed code or `config.toml`, and what to do.

    A shutdown is only the last resort: it stops every turn, and a bad file lets no daemon start.
    """
    return (
        f"{refusal}\nNothing has changed. Fix that and reload again. "
        f"If the versions cannot be reloaded, {_start_anew()}"
    )


def other_installation(daemon_python: str | None) -> str:
    """What to do if a reload could not load the client's own code."""
    return (
        f"The daemon has loaded the code of {daemon_python or 'its own Python'}, and this client, "
        f"version {VERSION}, is installed elsewhere. To use this client's, {_start_anew()}"
    )


def _start_anew() -> str:
    return f"run `{command('shutdown')}`, and then `{command('resume', '--all')}`."


def hint(error: Failure, session: SessionInfo) -> str:
    """What to do about a session's failure, which no retry follows."""
    step = advice.hint(error, session.name, command, _how_to_restart())
    lifts_at = datetime.fromisoformat(error.retry_at).timestamp() if error.retry_at else 0
    if session.retry_for and lifts_at > time.time() + session.retry_for:
        return f"--retry-for {spell_duration(session.retry_for)} is too short to wait. {step}"
    return step


def hint_after_check(error: Failure, *arguments: str) -> str:
    """What to do about an agent that failed `agents --check`."""
    return advice.hint_after_check(error, arguments, command, _how_to_restart())


def hint_after_machine_check(error: Failure, machine: str) -> str:
    """What to do about a machine that failed `machines --check`."""
    return advice.hint_after_machine_check(error, machine, command)


def to_continue(session: SessionInfo) -> str:
    """What to do about a turn that was stopped."""
    return f"To continue: {command('resume', session.name)}"


def at_limit(reason: str | None, session: SessionInfo) -> str | None:
    """What to do about a chain that has used up its attempts or its cap. None for other reasons."""
    resume = command("resume", session.name)
    match reason:
        case Reason.CHECK_FAILED:
            return f"The check still fails. To check again and continue: {resume}"
        case Reason.INVALID_OUTPUT:
            return f"The output is still invalid. To ask for it again: {resume}"
        case Reason.BUDGET:
            return at_cap(session)
    return None


def at_cap(session: SessionInfo) -> str:
    """What to do about a session that has reached a cap."""
    step = advice.step_command(advice.Suggestion.RAISE_CAP, session, command)
    if any(cap.used is None for cap in session.caps_reached):
        why = "its agent reports nothing that the cap could count"
        return f"The session is at its cap, because {why}. To continue without it: {step}"
    higher = f"The session has reached its cap. To continue with a higher one: {step}"
    resets = [cap.resets_at for cap in session.caps_reached]
    if len(resets) == 1 and resets[0]:
        later = command("resume", session.name)
        return f"{higher}\nOr, after the plan resets at {text.clock_time(resets[0])}: {later}"
    return higher


def next_command(report: Report) -> str:
    """What to type next for the session. Empty if no command will do."""
    if report.next_step == advice.Suggestion.RESTART and not _can_restart():
        return ""
    return advice.step_command(report.next_step, report.session, command)
