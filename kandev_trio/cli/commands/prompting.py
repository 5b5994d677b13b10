"""`run` and `resume`."""

import os
import signal
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

import attrs
import trio

from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.commands import sessions
from kandev_trio.cli.commands.follow import Audience, Follower
from kandev_trio.cli.commands.repositories import repository_of
from kandev_trio.cli.render import advice, describe, text
from kandev_trio.cli.render.screen import Screen
from kandev_trio.model import requests as r
from kandev_trio.model.errors import InvalidRequest, KandevError, NoSuchSession, Unavailable
from kandev_trio.model.info import RUNTIME_UNAVAILABLE, SessionInfo, TurnInfo
from kandev_trio.model.prompts import Attachment
from kandev_trio.model.settings import Policy
from kandev_trio.model.values import Json
from kandev_trio.support.tasks import background


@attrs.frozen(kw_only=True)
class RunOptions:
    prompt: str
    attachments: tuple[Attachment, ...]
    name: str | None
    latest: bool
    agent: str | None
    command: tuple[str, ...] | None
    cwd: str
    cwd_was_named: bool
    worktree: bool
    permissions: Policy | None
    model: str | None
    mode: str | None
    agent_options: Mapping[str, str]
    mcp_servers: Json
    timeout: float | None
    detach: bool


@attrs.frozen
class _Started:
    session: SessionInfo
    turns: Sequence[TurnInfo]


async def run(port: Port, options: RunOptions, audience: Audience) -> int:
    screen = audience.screen

    async def start() -> _Started:
        session = await _find_session(port, options) or await _create_session(port, options)
        if not (options.name or options.latest):
            screen.tell(f"session {session.name}", "dim")
        elif not session.last_turn and audience.output_format == "text":
            screen.tell(f"new session {session.name} ({session.agent})", "dim")
        if session.branch and not session.last_turn:
            screen.tell(f"branch {session.branch}, in {session.cwd}", "dim")
        elif session.cwd != options.cwd:
            screen.tell(f"Continuing {session.name} in its own folder, {session.cwd}", "yellow")
            if options.permissions:
                screen.tell(f"Its permissions are now: {session.permissions}", "yellow")
        queued = await port.call(
            r.SendPrompt(
                session_id=session.id,
                prompt=options.prompt,
                timeout=options.timeout,
                attachments=options.attachments,
                env=r.sendable_environment(os.environ),
            )
        )
        _name_dropped(screen, session.name, queued.unsent)
        if queued.session.waiting and audience.output_format == "text":
            screen.tell("Waiting for other sessions' turns to end (max_running_turns).", "dim")
        return _Started(queued.session, [queued.turn])

    if not port.runtime.available:
        raise Unavailable(RUNTIME_UNAVAILABLE)
    if not options.detach:
        return await _follow(port, start, audience)
    started = await start()
    if audience.output_format == "json":
        screen.write(text.json_line(await _first_event(port, started.turns[0])))
    elif audience.output_format == "text":
        watch = advice.command("logs", started.session.name, "--follow")
        screen.tell(f"Queued. To watch: {watch}")
    return exits.DONE


def _name_dropped(screen: Screen, session_name: str, dropped: Sequence[TurnInfo]) -> None:
    for turn in dropped:
        screen.tell(f"Left unsent: {describe.prompt(turn, 66)}", "yellow")
    if dropped:
        logs = advice.command("logs", session_name, "--after", str(dropped[0].first_seq - 1))
        screen.tell(f"The new prompt drops what was unsent. To send it again, copy it from: {logs}")


async def resume(
    port: Port, name: str, audience: Audience, *, fresh: bool, agent_options: Mapping[str, str]
) -> int:
    session = await port.call(r.GetSession(session_id=name))
    session_id = session.id
    if agent_options:
        merged = _merged(session.agent_options, agent_options)
        await port.call(r.UpdateSession(session_id=session_id, agent_options=merged))

    async def start() -> _Started:
        env = r.sendable_environment(os.environ)
        resumed = await port.call(r.ResumeSession(session_id=session_id, fresh=fresh, env=env))
        if fresh and not resumed.session.open_turns:
            audience.screen.tell(f"The next prompt to {name} starts a new conversation.")
        elif not resumed.turns:
            busy = "; waiting for its running turns" if resumed.session.open_turns else ""
            audience.screen.tell(f"{resumed.session.name} has nothing to resume{busy}.")
        return _Started(resumed.session, resumed.turns)

    status = await _follow(port, start, audience)
    latest = port.latest(session_id)
    if latest and latest.open_turns and status not in (exits.CANCELLED, exits.STOPPED):
        shown = "text" if audience.output_format == "text" else "quiet"
        return await sessions.wait(port, audience.screen, shown, session_id)
    return status


def _merged(stored: Mapping[str, str], typed: Mapping[str, str]) -> dict[str, str] | None:
    """The agent options with those typed added, and an empty one dropped. None if none is typed."""
    return {name: text for name, text in {**stored, **typed}.items() if text} if typed else None


async def _first_event(port: Port, turn: TurnInfo) -> Json:
    return (await port.feed(turn.session_id, turn.first_seq - 1).next_page())[0]


async def _follow(port: Port, start: Callable[[], Awaitable[_Started]], audience: Audience) -> int:
    async with background() as nursery:
        # Caught from before the prompt is sent, so that no Ctrl-C leaves its turn running.
        sender, receiver = trio.open_memory_channel[Sequence[TurnInfo]](1)
        if not audience.standalone:
            await nursery.start(
                _cancel_on_interrupt, port, receiver, audience, nursery.cancel_scope
            )
        started = await start()
        if not started.turns:
            return exits.DONE
        sender.send_nowait(started.turns)
        return await Follower(port, started.session.name, started.turns, audience).run()
    return exits.CANCELLED


async def _cancel_on_interrupt(
    port: Port,
    ours: trio.MemoryReceiveChannel[Sequence[TurnInfo]],
    audience: Audience,
    following: trio.CancelScope,
    task_status: trio.TaskStatus[None],
) -> None:
    async def cancel() -> None:
        with suppress(KandevError):
            for turn in reversed(await ours.receive()):
                await port.call(r.CancelTurns(session_id=turn.session_id, turn_id=turn.id))

    with trio.open_signal_receiver(signal.SIGINT) as interrupts:
        task_status.started()
        await anext(interrupts)
        audience.screen.tell("Cancelling. Ctrl-C again leaves at once.", "dim")
        async with background() as nursery:
            nursery.start_soon(cancel)
            await anext(interrupts)
    following.cancel()


async def _find_session(port: Port, options: RunOptions) -> SessionInfo | None:
    if options.latest:
        listed = await port.call(r.ListSessions(cwd=options.cwd))
        if not listed.sessions:
            raise NoSuchSession(f"no session to continue in {options.cwd}")
        return await _continue(port, listed.sessions[0], options)
    if options.name is not None:
        with suppress(NoSuchSession):
            return await _continue(
                port, await port.call(r.GetSession(session_id=options.name)), options
            )
    return None


async def _continue(port: Port, session: SessionInfo, options: RunOptions) -> SessionInfo:
    another = f"use another name, or first run `{advice.command('rm', session.name)}`"
    other_agent = options.agent is not None and (options.agent != session.agent or session.command)
    if other_agent or options.command not in (None, session.command):
        agent = " ".join(session.command or [session.agent])
        raise InvalidRequest(f"session {session.name} uses the agent {agent!r}; {another}")
    if options.cwd_was_named and options.cwd not in (session.cwd, session.origin):
        raise InvalidRequest(f"session {session.name} works in {session.cwd}; {another}")
    if options.worktree and not session.branch:
        raise InvalidRequest(f"session {session.name} has no worktree; {another}")
    if options.worktree and await _is_in_another_repository(options.cwd, session):
        raise InvalidRequest(
            f"session {session.name} belongs to another repository, at {session.origin}; {another}"
        )
    update = r.UpdateSession(
        session_id=session.id,
        permissions=options.permissions,
        model=options.model,
        mode=options.mode,
        agent_options=_merged(session.agent_options, options.agent_options),
        mcp_servers=options.mcp_servers,
    )
    return session if update == r.UpdateSession(session_id=session.id) else await port.call(update)


async def _is_in_another_repository(folder: str, session: SessionInfo) -> bool:
    own = [each for each in (session.cwd, session.origin) if each]  # Either may have been deleted.
    if folder in own or (here := await repository_of(folder)) is None:
        return False
    return here not in [await repository_of(each) for each in own]


async def _create_session(port: Port, options: RunOptions) -> SessionInfo:
    request = r.CreateSession(
        cwd=options.cwd,
        agent=options.agent,
        command=options.command,
        name=options.name,
        permissions=options.permissions or Policy.ASK,
        model=options.model,
        mode=options.mode,
        agent_options=_merged({}, options.agent_options),
        mcp_servers=options.mcp_servers,
        worktree=options.worktree,
        env=r.sendable_environment(os.environ),
    )
    try:
        return await port.call(request)
    except InvalidRequest:
        # Another `run -s NAME` may have created it since we looked.
        if session := await _find_session(port, options):
            return session
        raise
