"""`resume`."""

import os
from collections.abc import Sequence

from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.commands import sessions, several
from kandev_trio.cli.commands.asking import Asker
from kandev_trio.cli.commands.follow import Audience, Follower
from kandev_trio.cli.commands.interrupts import cancelling_on_interrupt
from kandev_trio.cli.commands.settings import Settings
from kandev_trio.cli.commands.summaries import Summary
from kandev_trio.cli.render import text
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import KandevError
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.outcome import Reason, SessionState
from kandev_trio.protocol.values import Json


async def resume(
    port: Port, names: Sequence[str], audience: Audience, *, fresh: bool, settings: Settings
) -> int:
    """With no names, it takes all that are due."""
    if len(names) == 1:
        return await _resume_one(port, names[0], audience, fresh, settings)
    if not names:
        every = await several.every_session(port)
        names = [each.name for each in every if _is_due(each)]
        if capped := [each.name for each in every if each.attention == Reason.BUDGET]:
            audience.screen.tell(f"At a cap, so resumed only by name: {', '.join(capped)}.", "dim")
    return await _resume_several(port, names, audience, fresh, settings)


def _is_due(session: SessionInfo) -> bool:
    interrupted = session.state in (SessionState.STOPPED, SessionState.FAILED)
    return interrupted and not (session.cancelled or session.at_cap)


async def _start(port: Port, name: str, fresh: bool, settings: Settings) -> r.Resumed:
    session = await settings.apply(port, await port.call(r.GetSession(session_id=name)))
    env = r.sendable_environment(os.environ)
    return await port.call(r.ResumeSession(session_id=session.id, fresh=fresh, env=env))


def _why_no_turns(session: SessionInfo, fresh: bool) -> str:
    if fresh and not session.open_turns:
        return f"The next prompt to {session.name} starts a new conversation."
    busy = "; waiting for its running turns" if session.open_turns else ""
    return f"{session.name} has nothing to resume{busy}."


async def _as_it_stands(port: Port, session: SessionInfo, audience: Audience) -> Json:
    """For `--format result`, the line of a session that had nothing to resume."""
    if audience.output_format != "result":
        return None
    return await Summary(port).line(session, session.last_turn)


async def _resume_one(
    port: Port, name: str, audience: Audience, fresh: bool, settings: Settings
) -> int:
    status, result = exits.CANCELLED, None
    async with cancelling_on_interrupt(port, audience) as these_are_ours:
        resumed = await _start(port, name, fresh, settings)
        these_are_ours(resumed.turns)
        if resumed.turns:
            follower = Follower(port, resumed.session, resumed.turns, audience)
            status, result = await follower.run(), follower.result
        else:
            audience.screen.tell(_why_no_turns(resumed.session, fresh))
            status, result = exits.DONE, await _as_it_stands(port, resumed.session, audience)
    if status not in (exits.CANCELLED, exits.STOPPED, exits.CHECK_STILL_FAILS, exits.AT_CAP):
        latest = port.latest(resumed.session.id)
        if latest and latest.open_turns:
            shown = "quiet" if audience.output_format == "json" else audience.output_format
            return await sessions.wait(port, audience.screen, shown, [latest.id])
    if result:
        audience.screen.write(text.json_line(result))
    return status


async def _resume_several(
    port: Port, names: Sequence[str], audience: Audience, fresh: bool, settings: Settings
) -> int:
    """Their transcripts would be mixed up, so only questions and outcomes are printed."""
    screen = audience.screen
    asker = Asker(port, screen, audience.keyboard, standalone=audience.standalone, several=True)

    async def finish(name: str) -> several.Result:
        if isinstance(resumed := started[name], KandevError):
            raise resumed
        if resumed.session.open_turns or resumed.turns:
            return await sessions.wait_for(port, resumed.session.id, asker, audience.output_format)
        data = await _as_it_stands(port, resumed.session, audience) or resumed.session
        return several.Result(data, [(_why_no_turns(resumed.session, fresh), None)])

    async with cancelling_on_interrupt(port, audience) as these_are_ours:
        started = await several.attempt_each(names, lambda it: _start(port, it, fresh, settings))
        going = [each for each in started.values() if isinstance(each, r.Resumed) and each.turns]
        these_are_ours([turn for each in going for turn in each.turns])
        if going and audience.output_format == "text":
            screen.tell(f"Resumed {', '.join(each.session.name for each in going)}.", "dim")
        results = await several.attempt_each(names, finish)
        return several.print_each(screen, audience.output_format, results)
    return exits.CANCELLED
