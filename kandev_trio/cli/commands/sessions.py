"""`logs`, and the verbs that take several sessions: `wait`, `cancel`, `rm` and `archive`.

Given several, a verb does all that it can, and prints one outcome for each.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, TypeVar

import click

from kandev_trio.api.callbacks import watch_permissions
from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.commands.follow import ResultLine
from kandev_trio.cli.commands.permissions import Asker, Audience
from kandev_trio.cli.options import (
    format_option,
    format_or_result_option,
    session_argument,
    sessions_argument,
    sessions_or_all,
)
from kandev_trio.cli.render import advice, describe, text
from kandev_trio.cli.render.screen import Screen
from kandev_trio.cli.render.text import Line
from kandev_trio.cli.render.transcript import Transcript
from kandev_trio.cli.runner import client_verb
from kandev_trio.protocol import codec, work
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest, KandevError, WouldLoseWork
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.values import Json
from kandev_trio.support.tasks import background, plain_nursery

T = TypeVar("T")

_RESULT_FIELDS = ("turn_id", "outcome", "reason", "error", "text", "final_text", "output", "usage")
_force_option = click.option(
    "--force", is_flag=True, help="Do it even if the session is running, or work would be lost."
)


class Result(NamedTuple):
    """What a verb made of one session: `data` is for programs, and `lines` for people."""

    data: object
    lines: Sequence[Line]
    status: int = exits.DONE


@client_verb
@session_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing new events.")
@click.option(
    "--after",
    type=click.IntRange(0, 2**62),
    default=0,
    metavar="SEQ",
    help="Start after this event.",
)
@format_option
async def logs(port: Port, screen: Screen, session: str, follow: bool, after: int) -> int:
    found = await port.call(r.GetSession(session_id=session))
    transcript = Transcript(screen, found.machine, history=True)
    feed = port.feed(found.id, after)
    while (follow or after < found.last_seq) and (page := await feed.next_page()):
        transcript.show(page)
        after = page[-1]["seq"]
        await screen.drained()
    transcript.finish()
    return exits.DONE


@client_verb
@sessions_or_all("Every session.")
@format_or_result_option
async def wait(port: Port, screen: Screen, names: Sequence[str]) -> int:
    return await wait_for_all(port, screen, names)


async def wait_for_all(port: Port, screen: Screen, names: Sequence[str]) -> int:
    """Wait for the named sessions, or with no names for every one."""
    asker = Asker(port, Audience(screen), several=len(names) != 1)
    action = partial(wait_for, port, screen, asker if screen.format == "text" else None)
    chosen = names or [each.name for each in await oldest_first(port)]
    return await _act(screen, chosen, action, every=not names)


async def wait_for(port: Port, screen: Screen, asker: Asker | None, name: str) -> Result:
    """Wait until the session has no open turn, and meanwhile tell `asker` what it waits for.

    One that has none already gets no watcher. A home may hold thousands of those.
    """
    session = await port.call(r.GetSession(session_id=name))
    line = ResultLine(port) if screen.format == "result" else None
    async with background() as nursery:
        if session.open_turns:
            if line:
                nursery.start_soon(line.keep_up, session.id)
            if asker:
                nursery.start_soon(watch_permissions, port, session.id, asker.answer)
                nursery.start_soon(asker.tell_of_delays, session.id, describe.waiting_retry)
                nursery.start_soon(asker.tell_of_delays, session.id, describe.waiting_job)
            session = await port.call(r.WaitForSession(session_id=session.id))
        data = await line.make(session, session.last_turn) if line else session
    return Result(data, describe.session_end(session), exits.for_session(session))


@client_verb
@sessions_or_all("Every session that is running.")
@click.option(
    "--stop-agent", is_flag=True, help="Also end the agent's process, until the next prompt."
)
@format_option
async def cancel(port: Port, screen: Screen, names: Sequence[str], stop_agent: bool) -> int:
    async def cancel_one(name: str) -> Result:
        session = await port.call(r.GetSession(session_id=name))
        await port.call((r.StopAgent if stop_agent else r.CancelTurns)(session_id=session.id))
        said = "Nothing was running."
        if turns := session.open_turns:  # The queued ones have ended already.
            ending = r.WaitForTurn(session_id=session.id, turn_id=turns[0], text=False)
            session = (await port.call(ending)).session
            said = f"Cancelled {text.counted(len(turns), 'turn')}."
        return Result(session, [(f"{said} The agent is stopped." if stop_agent else said, None)])

    chosen = names or [each.name for each in await oldest_first(port) if each.open_turns]
    return await _act(screen, chosen, cancel_one, every=not names)


@client_verb
@sessions_argument
@_force_option
@format_option
async def rm(port: Port, screen: Screen, names: Sequence[str], force: bool) -> int:
    async def remove_one(name: str) -> Result:
        session = await port.call(r.GetSession(session_id=name))
        with _suggesting_force("rm", session):
            removed = await port.call(r.RemoveSession(session_id=session.id, force=force))
        also = f", its worktree and the branch {session.branch}" if _has_worktree(session) else ""
        return _removal(session, removed, f"Removed {session.name}{also}.")

    return await _act(screen, names, remove_one, at_once=False)


@client_verb
@sessions_argument
@_force_option
@format_option
async def archive(port: Port, screen: Screen, names: Sequence[str], force: bool) -> int:
    async def archive_one(name: str) -> Result:
        session = await port.call(r.GetSession(session_id=name))
        with _suggesting_force("archive", session):
            removed = await port.call(r.ArchiveSession(session_id=session.id, force=force))
        said = f"Archived {session.name} ({session.id})"
        if _has_worktree(session):
            said += f", and removed its worktree and the branch {session.branch}"
        return _removal(await port.call(r.GetSession(session_id=session.id)), removed, f"{said}.")

    return await _act(screen, names, archive_one, at_once=False)


def _has_worktree(session: SessionInfo) -> bool:
    return bool(session.branch) and not session.archived


@contextmanager
def _suggesting_force(verb_name: str, session: SessionInfo) -> Iterator[None]:
    try:
        yield
    except WouldLoseWork as refusal:
        forced = advice.command(verb_name, session.name, "--force")
        raise InvalidRequest(f"{refusal}\nTo discard all of that: {forced}") from None


def _removal(session: SessionInfo, removed: r.Removed, message: str) -> Result:
    went = f" This was lost:\n{work.describe(removed.losses)}" if removed.losses else ""
    lines: list[Line] = [(message + went, None)]
    if removed.left:
        lines.append((f"Warning: {removed.left}", "yellow"))
    return Result(codec.to_json(session) | codec.to_json(removed), lines)


async def oldest_first(port: Port) -> list[SessionInfo]:
    """The sessions from which `--all` chooses."""
    return sorted((await port.call(r.ListSessions())).sessions, key=lambda each: each.created_at)


async def attempt_each(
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
        return print_each(screen, await attempt_each(names, action, at_once=at_once))
    result = await action(names[0])
    if screen.format in ("json", "result"):
        screen.json(result.data)
    elif screen.format == "text":
        screen.tell_lines(result.lines)
    return result.status


def print_each(screen: Screen, results: dict[str, Result | KandevError]) -> int:
    """Print one outcome for each session, and return the first status that is not 0."""
    listed = []
    for name, found in results.items():
        result = _refusal(screen, name, found) if isinstance(found, KandevError) else found
        listed.append(codec.to_json(result.data) | {"exit_status": result.status})
        if screen.format == "result":
            screen.json(result.data)
        if screen.format == "text" or isinstance(found, KandevError):
            (first, style), *rest = result.lines or [("Nothing has run.", None)]
            screen.tell_lines([(f"{name}: {first}", style), *describe.indented(rest)])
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
