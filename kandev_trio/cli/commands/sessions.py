"""The verbs that take several sessions: `resume`, `wait`, `cancel`, `rm` and `archive`.

Given several, a verb does all that it can, and prints one outcome for each.
"""

import os
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import click
import trio

from kandev_trio.api.callbacks import watch_permissions
from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.commands import session_flags
from kandev_trio.cli.commands.follow import (
    Follower,
    ResultLine,
    cancelling_on_interrupt,
    run_with_audience,
)
from kandev_trio.cli.commands.permissions import Audience
from kandev_trio.cli.options import (
    check_sessions_or_all,
    format_option,
    format_or_result_option,
    sessions_argument,
    sessions_or_all,
)
from kandev_trio.cli.render import advice, describe, text
from kandev_trio.cli.render.screen import Screen
from kandev_trio.cli.render.text import Line
from kandev_trio.cli.runner import as_client, client_verb, verb
from kandev_trio.protocol import codec, work
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest, KandevError, WouldLoseWork
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.merges import WorkStatus
from kandev_trio.protocol.outcome import SessionState
from kandev_trio.protocol.settings import SettingChanges
from kandev_trio.protocol.values import Json
from kandev_trio.session.attention import Attention
from kandev_trio.support.home import Home
from kandev_trio.support.tasks import background, plain_nursery

T = TypeVar("T")
_Start = Callable[[str], Awaitable[r.Resumed]]

_RESULT_FIELDS = ("turn_id", "outcome", "reason", "error", "text", "final_text", "output", "usage")
_force_option = click.option(
    "--force", is_flag=True, help="Do it even if the session is running, or work would be lost."
)


class Result(NamedTuple):
    """What a verb made of one session: `data` is for programs, and `lines` for people."""

    data: object
    lines: Sequence[Line]
    status: int = exits.DONE
    names_session: bool = False


@verb
@sessions_or_all("Every stopped, failed or unfinished session, unless cancelled or at a cap.")
@click.option("--fresh", is_flag=True, help="Continue in a new conversation.")
@click.option("--setup", metavar="COMMAND", help="Run this in place of a setup that has failed.")
@session_flags.setting_options()
@session_flags.standalone_option
@format_or_result_option
def resume(
    home: Home,
    names: Sequence[str],
    every: bool,
    fresh: bool,
    setup: str | None,
    standalone: bool,
    output_format: str,
    **settings: object,
) -> int | None:
    check_sessions_or_all(names, every)
    resuming = partial(
        resume_sessions, names, fresh, session_flags.read_settings(settings), setup=setup
    )
    return run_with_audience(home, output_format, resuming, standalone=standalone)


async def resume_sessions(
    names: Sequence[str],
    fresh: bool,
    settings: SettingChanges,
    audience: Audience,
    setup: str | None = None,
) -> int:
    """With no names, resume every session that is due."""
    port = audience.port

    async def start(name: str) -> r.Resumed:
        session = await port.call(r.GetSession(session_id=name))
        await session_flags.change_settings(port, session, settings)
        env = r.sendable_environment(os.environ)
        return await port.call(
            r.ResumeSession(session_id=session.id, fresh=fresh, setup=setup, env=env)
        )

    if len(names) == 1:
        return await _resume_one(audience, names[0], start, fresh)
    if not names:
        every = await _oldest_first(port)
        names = [each.name for each in every if _is_due(each)]
        if capped := [each.name for each in every if each.attention == Attention.BUDGET]:
            audience.screen.tell(f"At a cap, so resumed only by name: {', '.join(capped)}.", "dim")
    audience.several = True
    return await _resume_several(audience, names, start, fresh)


def _is_due(session: SessionInfo) -> bool:
    interrupted = session.state in (SessionState.STOPPED, SessionState.FAILED)
    # A check that has only just failed at every attempt is no reason by itself.
    is_unfinished = not session.open_turns and len(session.unfinished) > bool(session.failed_check)
    return (interrupted or is_unfinished) and not (session.cancelled or session.at_cap)


def _why_no_turns(session: SessionInfo, fresh: bool) -> str:
    if fresh and not session.open_turns:
        return f"The next prompt to {session.name} starts a new conversation."
    busy = "; waiting for its running turns" if session.open_turns else ""
    return f"{session.name} has nothing to resume{busy}."


async def _resume_one(audience: Audience, name: str, start: _Start, fresh: bool) -> int:
    """Print the resumed turns as `run` would, and then wait for any others that are open."""
    port, screen = audience.port, audience.screen
    status, result = exits.CANCELLED, None
    async with cancelling_on_interrupt(audience) as name_turns:
        resumed = await start(name)
        name_turns(resumed.turns)
        session = resumed.session
        if resumed.turns:
            status, result = await Follower(audience, session, resumed.turns).run()
        else:
            screen.tell(_why_no_turns(session, fresh))
            result = await ResultLine(port, screen).make(session, session.last_turn)
            status = exits.DONE
    broke_off = status in (exits.CANCELLED, exits.STOPPED, exits.CHECK_STILL_FAILS, exits.AT_CAP)
    if not broke_off and (latest := port.latest(session.id)) and latest.open_turns:
        if screen.format == "json":  # Stdout has events, so `wait`'s session does not belong.
            return exits.for_session(await port.call(r.WaitForSession(session_id=latest.id)))
        return await wait_for_all(port, screen, [latest.id])
    if result:
        screen.json(result)
    return status


async def _resume_several(
    audience: Audience, names: Sequence[str], start: _Start, fresh: bool
) -> int:
    """Print only questions and outcomes, since the sessions' transcripts would be mixed up."""
    screen = audience.screen

    async def finish(name: str) -> Result:
        if isinstance(resumed := started[name], KandevError):
            raise resumed
        session = resumed.session
        if session.open_turns or resumed.turns:
            return await _wait_for(audience, session.id, tell=True)
        line = await ResultLine(audience.port, screen).make(session, session.last_turn)
        return Result(line or session, [(_why_no_turns(session, fresh), None)])

    async with cancelling_on_interrupt(audience) as name_turns:
        started = await _attempt_each(names, start)
        going = [each for each in started.values() if isinstance(each, r.Resumed) and each.turns]
        name_turns([turn for each in going for turn in each.turns])
        if going:
            screen.note(f"Resumed {', '.join(each.session.name for each in going)}.", "dim")
        return _print_each(screen, await _attempt_each(names, finish))
    return exits.CANCELLED


@verb
@sessions_or_all("Every session.")
@format_or_result_option
def wait(home: Home, output_format: str, names: Sequence[str], every: bool) -> int | None:
    check_sessions_or_all(names, every)
    return trio.run(as_client, home, output_format, partial(wait_for_all, names=names))


async def wait_for_all(port: Port, screen: Screen, names: Sequence[str]) -> int:
    """Wait for the named sessions, or with no names for every one."""
    audience = Audience(port, screen, several=len(names) != 1)
    action = partial(_wait_for, audience, tell=screen.format == "text")
    chosen = names or [each.name for each in await _oldest_first(port)]
    return await _act(screen, chosen, action, every=not names)


async def _wait_for(audience: Audience, name: str, *, tell: bool) -> Result:
    """Wait until the session has no open turn. With `tell`, say meanwhile what it waits for.

    One that has none already gets no watcher. A home may hold thousands of those.
    """
    port, line = audience.port, ResultLine(audience.port, audience.screen)
    session = await port.call(r.GetSession(session_id=name))
    async with background() as nursery:
        if session.open_turns:
            nursery.start_soon(line.keep_up, session.id)
            if tell:
                nursery.start_soon(watch_permissions, port, session.id, audience.answer)
                nursery.start_soon(audience.tell_of_delays, session.id, describe.waiting_retry)
                nursery.start_soon(audience.tell_of_delays, session.id, describe.waiting_job)
            session = await port.call(r.WaitForSession(session_id=session.id))
        data = await line.make(session, session.held_up_by or session.last_turn) or session
    return Result(data, describe.session_end(session), exits.for_session(session))


@verb
@sessions_or_all("Every session that is running.")
@click.option(
    "--stop-agent", is_flag=True, help="Also end the agent's process, until the next prompt."
)
@format_option
def cancel(
    home: Home, output_format: str, names: Sequence[str], every: bool, stop_agent: bool
) -> int | None:
    check_sessions_or_all(names, every)
    return trio.run(
        as_client, home, output_format, partial(_cancel, names=names, stop_agent=stop_agent)
    )


async def _cancel(port: Port, screen: Screen, names: Sequence[str], stop_agent: bool) -> int:
    async def cancel_one(name: str) -> Result:
        session = await port.call(r.GetSession(session_id=name))
        await port.call((r.StopAgent if stop_agent else r.CancelTurns)(session_id=session.id))
        said = "Nothing was running."
        if turns := session.open_turns:  # The queued ones have ended already.
            await port.call(r.WaitForTurn(session_id=session.id, turn_id=turns[0], text=False))
            said = f"Cancelled {text.counted(len(turns), 'turn')}."
        lines: list[Line] = [(f"{said} The agent is stopped." if stop_agent else said, None)]
        after = await port.call(r.GetSession(session_id=session.id))
        given_up = (turn for turn in session.unfinished if turn not in after.unfinished)
        lines += [(f"Gave up: {describe.task(turn, 70)}", "yellow") for turn in given_up]
        return Result(after, lines)

    chosen = names or [each.name for each in await _oldest_first(port) if each.open_turns]
    return await _act(screen, chosen, cancel_one, every=not names)


@client_verb
@sessions_argument(metavar="SESSION...", required=True)
@_force_option
async def rm(port: Port, screen: Screen, names: Sequence[str], force: bool) -> int:
    async def remove_one(name: str) -> Result:
        session, removed = await _remove(port, "rm", name, force)
        also = f", its worktree and the branch {session.branch}" if _has_worktree(session) else ""
        return _removal(session, removed, f"Removed {session.name}{also}.")

    return await _act(screen, names, remove_one, at_once=False)


@client_verb
@sessions_argument(metavar="SESSION...|--merged")
@click.option("--merged", is_flag=True, help="Every merged one here that needs no attention.")
@_force_option
async def archive(
    port: Port, screen: Screen, names: Sequence[str], merged: bool, force: bool
) -> int:
    if merged == bool(names):
        raise InvalidRequest("give either SESSION or --merged")
    if merged:
        found = await of_this_repository(port, WorkStatus.MERGED)
        names = [each.name for each in found if not each.attention]

    async def archive_one(name: str) -> Result:
        session, removed = await _remove(port, "archive", name, force)
        said = f"Archived {session.name} ({session.id})"
        if _has_worktree(session):
            said += f", and removed its worktree and the branch {session.branch}"
        return _removal(await port.call(r.GetSession(session_id=session.id)), removed, f"{said}.")

    return await _act(screen, names, archive_one, every=merged, at_once=False)


def _has_worktree(session: SessionInfo) -> bool:
    return bool(session.branch) and not session.archived


async def _remove(port: Port, how: str, name: str, force: bool) -> tuple[SessionInfo, r.Removed]:
    """Return the session as it was before, and what went. `how` is the verb."""
    session = await port.call(r.GetSession(session_id=name))
    request = r.RemoveSession if how == "rm" else r.ArchiveSession
    try:
        return session, await port.call(request(session_id=session.id, force=force))
    except InvalidRequest as refusal:
        if refusal.reason != WouldLoseWork.reason:
            raise
        forced = advice.command(how, session.name, "--force")
        raise InvalidRequest(f"{refusal}\nTo discard all of that: {forced}") from None


def _removal(session: SessionInfo, removed: r.Removed, message: str) -> Result:
    went = f" This was lost:\n{work.describe(removed.losses)}" if removed.losses else ""
    lines: list[Line] = [(message + went, None)]
    if removed.trash:
        lines.append(
            (f"The files that git ignored are kept for seven days in {removed.trash}", None)
        )
    if removed.left:
        lines.append((f"Warning: {removed.left}", "yellow"))
    return Result(codec.to_json(session) | codec.to_json(removed), lines, names_session=True)


async def _oldest_first(port: Port) -> list[SessionInfo]:
    """The sessions from which `--all` chooses."""
    return sorted((await port.call(r.ListSessions())).sessions, key=lambda each: each.created_at)


async def of_this_repository(port: Port, status: WorkStatus) -> list[SessionInfo]:
    """The current repository's sessions that are at rest with such work, the oldest first."""
    here = session_flags.folder_here(None)
    if (git_dir := await session_flags.repository_of(here)) is None:
        raise InvalidRequest(f"{here} is not in a git repository")
    return [
        each
        for each in await _oldest_first(port)
        if each.work and each.work.status == status and not each.open_turns
        if each.repository
        and await trio.Path(each.repository).resolve() in (git_dir, git_dir.parent)
    ]


async def _attempt_each(
    names: Sequence[str], action: Callable[[str], Awaitable[T]], *, at_once: bool = True
) -> dict[str, T | KandevError]:
    """Do `action` for each name, and keep their order. One's error does not stop the others."""
    results: dict[str, T | KandevError] = {}

    async def attempt(name: str) -> None:
        try:
            results[name] = await action(name)
        except KandevError as error:
            results[name] = error

    async with plain_nursery() as nursery:
        for name in dict.fromkeys(names):
            if at_once:
                nursery.start_soon(attempt, name)
            else:
                await attempt(name)
    return {name: results[name] for name in names}


async def _act(
    screen: Screen,
    names: Sequence[str],
    action: Callable[[str], Awaitable[Result]],
    *,
    every: bool = False,
    at_once: bool = True,
) -> int:
    """Do `action` and print its results. One named session gets no list, and raises its error."""
    if every or len(names) > 1:
        return _print_each(screen, await _attempt_each(names, action, at_once=at_once))
    result = await action(names[0])
    if screen.format in ("json", "result"):
        screen.json(result.data)
    elif screen.format == "text":
        screen.tell_lines(result.lines)
    return result.status


def _print_each(screen: Screen, results: dict[str, Result | KandevError]) -> int:
    """Print one outcome for each session, and return the first status that is not 0."""
    listed = []
    for name, found in results.items():
        result = _refusal(screen, name, found) if isinstance(found, KandevError) else found
        listed.append(codec.to_json(result.data) | {"exit_status": result.status})
        if screen.format == "result":
            screen.json(result.data)
        if screen.format == "text" or isinstance(found, KandevError):
            (first, style), *rest = result.lines or [("Nothing has run.", None)]
            first = first if result.names_session else f"{name}: {first}"
            screen.tell_lines([(first, style), *describe.indented(rest)])
    if screen.format == "json":
        screen.json(listed)
    elif screen.format == "text" and not listed:
        screen.tell("There is no session to act on.")
    return next((each["exit_status"] for each in listed if each["exit_status"]), exits.DONE)


def _refusal(screen: Screen, name: str, error: KandevError) -> Result:
    name, why = text.safe(name), {"code": error.code, "message": text.safe(str(error))}
    data: Json = {"name": name, "error": why}
    if screen.format == "result":
        data = {"session": name, **dict.fromkeys(_RESULT_FIELDS), "error": why}
    return Result(data, [(advice.explain(error), "red")], exits.for_error(error))
