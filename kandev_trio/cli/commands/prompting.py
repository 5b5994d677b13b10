"""`run`."""

import os
from collections.abc import Sequence
from contextlib import suppress

import attrs

from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.commands.follow import Audience, Follower
from kandev_trio.cli.commands.interrupts import cancelling_on_interrupt
from kandev_trio.cli.commands.repositories import repository_of
from kandev_trio.cli.commands.settings import Settings
from kandev_trio.cli.commands.summaries import Summary
from kandev_trio.cli.render import advice, describe, text
from kandev_trio.cli.render.screen import Screen
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import (
    InvalidRequest,
    NoSuchSession,
    RuntimeUnavailable,
)
from kandev_trio.protocol.info import RUNTIME_UNAVAILABLE, SessionInfo, TurnInfo
from kandev_trio.protocol.prompts import Attachment
from kandev_trio.protocol.settings import Policy
from kandev_trio.protocol.values import Json


@attrs.frozen(kw_only=True)
class RunOptions:
    prompt: str
    attachments: tuple[Attachment, ...]
    name: str | None
    latest: bool
    agent: str | None
    command: tuple[str, ...] | None
    machine: str | None
    cwd: str
    cwd_was_named: bool
    worktree: bool
    base: str | None
    setup: str | None
    settings: Settings
    timeout: float | None
    until: str | None
    output_schema: Json
    max_attempts: int | None
    detach: bool


async def run(port: Port, options: RunOptions, audience: Audience) -> int:
    if not port.runtime.available:
        raise RuntimeUnavailable(RUNTIME_UNAVAILABLE)
    if options.detach:
        return await _detach(port, await _start(port, options, audience), audience)
    async with cancelling_on_interrupt(port, audience) as these_are_ours:
        queued = await _start(port, options, audience)
        these_are_ours([queued.turn])
        follower = Follower(port, queued.session, [queued.turn], audience)
        status = await follower.run()
        if follower.result:
            audience.screen.write(text.json_line(follower.result))
        return status
    return exits.CANCELLED


async def _start(port: Port, options: RunOptions, audience: Audience) -> r.Queued:
    screen = audience.screen
    session = await _find_session(port, options) or await _create_session(port, options)
    if not (options.name or options.latest):
        screen.tell(f"session {session.name}", "dim")
    elif not session.last_turn and audience.output_format == "text":
        screen.tell(f"new session {session.name} ({session.agent})", "dim")
    if session.branch and not session.last_turn:
        where = f"on the machine {session.machine}" if session.machine else f"in {session.cwd}"
        screen.tell(f"branch {session.branch}, {where}", "dim")
    elif session.cwd != options.cwd:
        screen.tell(
            f"Continuing {session.name} in its own folder, {describe.place(session)}", "yellow"
        )
        if options.settings.permissions:
            screen.tell(f"Its permissions are now: {session.permissions}", "yellow")
    elif session.machine and audience.output_format == "text":
        screen.tell(f"in {describe.place(session)}", "dim")
    queued = await port.call(
        r.SendPrompt(
            session_id=session.id,
            prompt=options.prompt,
            timeout=options.timeout,
            until=options.until,
            output_schema=options.output_schema,
            max_attempts=options.max_attempts,
            attachments=options.attachments,
            env=r.sendable_environment(os.environ),
        )
    )
    _name_dropped(screen, session.name, queued.unsent)
    lacks_a_slot = queued.session.waiting and not queued.session.waiting_reason
    if lacks_a_slot and audience.output_format == "text":
        screen.tell("Waiting for other sessions' turns to end (max_running_turns).", "dim")
    return queued


async def _detach(port: Port, queued: r.Queued, audience: Audience) -> int:
    screen, session = audience.screen, queued.session
    if audience.output_format == "json":
        screen.write(text.json_line(await _first_event(port, queued.turn)))
    elif audience.output_format == "result":
        screen.write(text.json_line(await Summary(port).line(session, queued.turn)))
    if session.at_cap and not session.open_turns:  # It is stored, but it will not run.
        screen.tell(advice.at_cap(session), "yellow")
        return exits.AT_CAP
    if audience.output_format == "text":
        if session.retry_at:
            screen.tell(describe.behind_retry(session.retry_at), "yellow")
        screen.tell(f"Queued. To watch: {advice.command('logs', session.name, '--follow')}")
    return exits.DONE


def _name_dropped(screen: Screen, session_name: str, dropped: Sequence[TurnInfo]) -> None:
    for turn in dropped:
        screen.tell(f"Left unsent: {describe.prompt(turn, 66)}", "yellow")
    if dropped:
        logs = advice.command("logs", session_name, "--after", str(dropped[0].first_seq - 1))
        screen.tell(f"The new prompt drops what was unsent. To send it again, copy it from: {logs}")


async def _first_event(port: Port, turn: TurnInfo) -> Json:
    return (await port.feed(turn.session_id, turn.first_seq - 1).next_page())[0]


async def _find_session(port: Port, options: RunOptions) -> SessionInfo | None:
    if options.latest:
        return await _continue(port, await _latest_session(port, options), options)
    if options.name is not None:
        with suppress(NoSuchSession):
            session = await port.call(r.GetSession(session_id=options.name))
            if not (session.archived and session.name == options.name):  # It gives up its name.
                return await _continue(port, session, options)
    return None


async def _latest_session(port: Port, options: RunOptions) -> SessionInfo:
    """With no machine named, one on any machine will do."""
    cwd, machine = options.cwd, options.machine
    for session in (await port.call(r.ListSessions(cwd=cwd))).sessions:
        if machine in (None, session.machine):
            return session
    there = "" if machine is None else f" on the machine {machine}"
    raise NoSuchSession(f"no session to continue in {cwd}{there}")


async def _continue(port: Port, session: SessionInfo, options: RunOptions) -> SessionInfo:
    another = f"use another name, or first run `{advice.command('rm', session.name)}`"
    other_agent = options.agent is not None and (options.agent != session.agent or session.command)
    if other_agent or options.command not in (None, session.command):
        agent = " ".join(session.command or [session.agent])
        raise InvalidRequest(f"session {session.name} uses the agent {agent!r}; {another}")
    if options.machine not in (None, session.machine):
        where = f"the machine {session.machine}" if session.machine else "this machine"
        raise InvalidRequest(f"session {session.name} runs on {where}; {another}")
    if options.cwd_was_named and options.cwd not in (session.cwd, session.origin):
        raise InvalidRequest(
            f"session {session.name} works in {describe.place(session)}; {another}"
        )
    if options.base is not None or options.setup is not None:
        flag = "--setup" if options.base is None else "--base"
        raise InvalidRequest(f"{flag} is for a new session, and {session.name} exists; {another}")
    if options.worktree and not session.branch:
        raise InvalidRequest(f"session {session.name} has no worktree; {another}")
    if options.worktree and await _is_in_another_repository(options.cwd, session):
        raise InvalidRequest(
            f"session {session.name} belongs to another repository, at {session.origin}; {another}"
        )
    return await options.settings.apply(port, session)


async def _is_in_another_repository(folder: str, session: SessionInfo) -> bool:
    worktree = None if session.machine else session.cwd
    own = [each for each in (worktree, session.origin) if each]  # Either may have been deleted.
    if folder in own or (here := await repository_of(folder)) is None:
        return False
    return here not in [await repository_of(each) for each in own]


async def _create_session(port: Port, options: RunOptions) -> SessionInfo:
    settings = options.settings.fields()
    settings["permissions"] = options.settings.permissions or Policy.ASK
    request = r.CreateSession(
        cwd=options.cwd,
        machine=options.machine,
        agent=options.agent,
        command=options.command,
        name=options.name,
        worktree=options.worktree,
        base=options.base,
        setup=options.setup,
        env=r.sendable_environment(os.environ),
        **settings,
    )
    try:
        return await port.call(request)
    except InvalidRequest:
        # Another `run -s NAME` may have created it since we looked.
        if session := await _find_session(port, options):
            return session
        raise
