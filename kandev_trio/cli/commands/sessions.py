"""The verbs that act on sessions: `logs`, `wait`, `cancel`, `rm` and `archive`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from kandev_trio.api.permission_watch import watch_permissions
from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.commands import several
from kandev_trio.cli.commands.asking import Asker
from kandev_trio.cli.commands.delays import watch_job
from kandev_trio.cli.commands.summaries import Summary
from kandev_trio.cli.render import advice, describe
from kandev_trio.cli.render.screen import Screen
from kandev_trio.cli.render.transcript import Transcript
from kandev_trio.protocol import codec, work
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest, WouldLoseWork
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.support.tasks import background


async def logs(
    port: Port, screen: Screen, output_format: str, name: str, after: int, *, follow: bool
) -> int:
    session = await port.call(r.GetSession(session_id=name))
    transcript = Transcript(screen, output_format, session.machine, history=True)
    feed = port.feed(session.id, after)
    while follow or after < session.last_seq:
        page = await feed.next_page()
        if not page:
            break
        transcript.show(page)
        after = page[-1]["seq"]
        await screen.drained()
    transcript.finish()
    return exits.DONE


async def wait(port: Port, screen: Screen, output_format: str, names: Sequence[str]) -> int:
    """With no names, it waits for every session."""
    asker = Asker(port, screen, None, several=len(names) != 1) if output_format == "text" else None
    chosen = names or await several.names_of(port, lambda _: True)
    action = partial(wait_for, port, asker=asker, output_format=output_format)
    return await several.act(screen, output_format, chosen, action, every=not names)


async def wait_for(
    port: Port, name: str, asker: Asker | None, output_format: str
) -> several.Result:
    """Wait until the session is at rest, and meanwhile tell `asker` what it waits for."""
    session = await port.call(r.GetSession(session_id=name))
    summary = Summary(port) if output_format == "result" else None
    async with background() as nursery:
        if summary:
            nursery.start_soon(summary.keep_up, session.id)
        if asker:
            nursery.start_soon(watch_permissions, port, session.id, asker.answer)
            nursery.start_soon(_watch_retries, port, session.id, asker)
            nursery.start_soon(watch_job, port, session.id, asker)
        session = await port.call(r.WaitForSession(session_id=session.id))
        data = await summary.line(session, session.last_turn) if summary else session
    return several.Result(data, describe.session_end(session), exits.for_session(session))


async def _watch_retries(port: Port, session_id: str, asker: Asker) -> None:
    told = None
    while not port.is_closed and (session := port.latest(session_id)):
        if session.retry_at and session.retry_at != told:
            told = session.retry_at
            asker.tell(session.name, describe.waiting_retry(told))
        await port.session_changed(session_id)


async def cancel(
    port: Port, screen: Screen, output_format: str, names: Sequence[str], *, stop_agent: bool
) -> int:
    """With no names, it cancels every session that is running."""
    chosen = names or await several.names_of(port, lambda session: bool(session.open_turns))
    action = partial(_cancel, port, stop_agent=stop_agent)
    return await several.act(screen, output_format, chosen, action, every=not names)


async def _cancel(port: Port, name: str, *, stop_agent: bool) -> several.Result:
    session = await port.call(r.GetSession(session_id=name))
    await port.call((r.StopAgent if stop_agent else r.CancelTurns)(session_id=session.id))
    count = len(session.open_turns)
    for turn_id in session.open_turns[:1]:  # The queued ones have ended already.
        ended = await port.call(r.WaitForTurn(session_id=session.id, turn_id=turn_id, text=False))
        session = ended.session
    message = f"Cancelled {count} turn{'s' * (count > 1)}." if count else "Nothing was running."
    return several.Result(session, [(message + " The agent is stopped." * stop_agent, None)])


async def remove(
    port: Port, screen: Screen, output_format: str, names: Sequence[str], *, force: bool
) -> int:
    action = partial(_remove, port, force=force)
    return await several.act(screen, output_format, names, action, at_once=False)


async def archive(
    port: Port, screen: Screen, output_format: str, names: Sequence[str], *, force: bool
) -> int:
    action = partial(_archive, port, force=force)
    return await several.act(screen, output_format, names, action, at_once=False)


async def _remove(port: Port, name: str, *, force: bool) -> several.Result:
    session = await port.call(r.GetSession(session_id=name))
    with _naming_force("rm", session):
        removed = await port.call(r.RemoveSession(session_id=session.id, force=force))
    also = f", its worktree and the branch {session.branch}" if _has_worktree(session) else ""
    return _gone(session, removed, f"Removed {session.name}{also}.")


async def _archive(port: Port, name: str, *, force: bool) -> several.Result:
    session = await port.call(r.GetSession(session_id=name))
    with _naming_force("archive", session):
        removed = await port.call(r.ArchiveSession(session_id=session.id, force=force))
    also = f", and removed its worktree and the branch {session.branch}" * _has_worktree(session)
    archived = await port.call(r.GetSession(session_id=session.id))
    return _gone(archived, removed, f"Archived {session.name} ({session.id}){also}.")


def _has_worktree(session: SessionInfo) -> bool:
    return bool(session.branch) and not session.archived


@contextmanager
def _naming_force(verb: str, session: SessionInfo) -> Iterator[None]:
    try:
        yield
    except WouldLoseWork as refusal:
        forced = advice.command(verb, session.name, "--force")
        raise InvalidRequest(f"{refusal}\nTo discard all of that: {forced}") from None


def _gone(session: SessionInfo, removed: r.Removed, message: str) -> several.Result:
    went = f" This was lost:\n{work.describe(removed.losses)}" if removed.losses else ""
    lines: list[describe.Line] = [(message + went, None)]
    if removed.left:
        lines.append((f"Warning: {removed.left}", "yellow"))
    return several.Result(codec.to_json(session) | codec.to_json(removed), lines)
