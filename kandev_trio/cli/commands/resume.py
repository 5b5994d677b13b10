"""`resume`: continues the interrupted turns of one session, or of several at once."""

import os
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import click

from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.commands import session_flags, sessions
from kandev_trio.cli.commands.follow import (
    Follower,
    ResultLine,
    cancelling_on_interrupt,
    run_with_audience,
)
from kandev_trio.cli.commands.permissions import Asker, Audience
from kandev_trio.cli.options import format_or_result_option, sessions_or_all
from kandev_trio.cli.render.screen import Screen
from kandev_trio.cli.runner import verb
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import KandevError
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.outcome import SessionState
from kandev_trio.protocol.settings import SettingChanges
from kandev_trio.protocol.values import Json
from kandev_trio.session.attention import Attention
from kandev_trio.support.home import Home


@verb
@sessions_or_all("Every stopped or failed session, unless cancelled or at a cap.")
@click.option("--fresh", is_flag=True, help="Continue in a new conversation.")
@session_flags.setting_options(for_resume=True)
@session_flags.standalone_option
@format_or_result_option
def resume(
    home: Home,
    names: Sequence[str],
    fresh: bool,
    standalone: bool,
    output_format: str,
    **typed: object,
) -> int:
    work = partial(
        resume_sessions, names=names, fresh=fresh, settings=session_flags.read_settings(typed)
    )
    return run_with_audience(home, output_format, work, standalone=standalone, stdin_was_read=False)


async def resume_sessions(
    port: Port, audience: Audience, names: Sequence[str], fresh: bool, settings: SettingChanges
) -> int:
    """With no names, resume every session that is due."""

    async def start(name: str) -> r.Resumed:
        session = await port.call(r.GetSession(session_id=name))
        await session_flags.change_settings(port, session, settings)
        env = r.sendable_environment(os.environ)
        return await port.call(r.ResumeSession(session_id=session.id, fresh=fresh, env=env))

    if len(names) == 1:
        return await _resume_one(port, audience, partial(start, names[0]), fresh)
    if not names:
        every = await sessions.oldest_first(port)
        names = [each.name for each in every if _is_due(each)]
        if capped := [each.name for each in every if each.attention == Attention.BUDGET]:
            audience.screen.tell(f"At a cap, so resumed only by name: {', '.join(capped)}.", "dim")
    return await _resume_several(port, audience, names, start, fresh)


def _is_due(session: SessionInfo) -> bool:
    interrupted = session.state in (SessionState.STOPPED, SessionState.FAILED)
    return interrupted and not (session.cancelled or session.at_cap)


def _why_no_turns(session: SessionInfo, fresh: bool) -> str:
    if fresh and not session.open_turns:
        return f"The next prompt to {session.name} starts a new conversation."
    busy = "; waiting for its running turns" if session.open_turns else ""
    return f"{session.name} has nothing to resume{busy}."


async def _as_it_stands(port: Port, screen: Screen, session: SessionInfo) -> Json:
    """For `--format result`, the line of a session that had nothing to resume. Otherwise None."""
    if screen.format != "result":
        return None
    return await ResultLine(port).make(session, session.last_turn)


async def _resume_one(
    port: Port, audience: Audience, start: Callable[[], Awaitable[r.Resumed]], fresh: bool
) -> int:
    """Print the resumed turns as `run` would, and then wait for any others that are open."""
    screen = audience.screen
    status, result = exits.CANCELLED, None
    async with cancelling_on_interrupt(port, audience) as name_turns:
        resumed = await start()
        name_turns(resumed.turns)
        if resumed.turns:
            status, result = await Follower(port, resumed.session, resumed.turns, audience).run()
        else:
            screen.tell(_why_no_turns(resumed.session, fresh))
            status, result = exits.DONE, await _as_it_stands(port, screen, resumed.session)
    if status not in (exits.CANCELLED, exits.STOPPED, exits.CHECK_STILL_FAILS, exits.AT_CAP):
        latest = port.latest(resumed.session.id)
        if latest and latest.open_turns:
            if screen.format == "json":  # Stdout has events, so `wait`'s session does not belong.
                return exits.for_session(await port.call(r.WaitForSession(session_id=latest.id)))
            return await sessions.wait_for_all(port, screen, [latest.id])
    if result:
        screen.json(result)
    return status


async def _resume_several(
    port: Port,
    audience: Audience,
    names: Sequence[str],
    start: Callable[[str], Awaitable[r.Resumed]],
    fresh: bool,
) -> int:
    """Print only questions and outcomes, since the sessions' transcripts would be mixed up."""
    screen, asker = audience.screen, Asker(port, audience, several=True)

    async def finish(name: str) -> sessions.Result:
        if isinstance(resumed := started[name], KandevError):
            raise resumed
        if resumed.session.open_turns or resumed.turns:
            return await sessions.wait_for(port, screen, asker, resumed.session.id)
        data = await _as_it_stands(port, screen, resumed.session) or resumed.session
        return sessions.Result(data, [(_why_no_turns(resumed.session, fresh), None)])

    async with cancelling_on_interrupt(port, audience) as name_turns:
        started = await sessions.attempt_each(names, start)
        going = [each for each in started.values() if isinstance(each, r.Resumed) and each.turns]
        name_turns([turn for each in going for turn in each.turns])
        if going and screen.format == "text":
            screen.tell(f"Resumed {', '.join(each.session.name for each in going)}.", "dim")
        return sessions.print_each(screen, await sessions.attempt_each(names, finish))
    return exits.CANCELLED
