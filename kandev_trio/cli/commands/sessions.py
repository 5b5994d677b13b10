"""The verbs that act on one session: `logs`, `wait`, `cancel` and `rm`."""

from kandev_trio.api.permission_watch import watch_permissions
from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.commands.asking import Asker
from kandev_trio.cli.render import advice, describe, text
from kandev_trio.cli.render.screen import Screen, report
from kandev_trio.cli.render.transcript import Transcript
from kandev_trio.model import codec, losses
from kandev_trio.model import requests as r
from kandev_trio.model.errors import InvalidRequest
from kandev_trio.support.tasks import background


async def logs(
    port: Port, screen: Screen, output_format: str, name: str, after: int, *, follow: bool
) -> int:
    session = await port.call(r.GetSession(session_id=name))
    transcript = Transcript(screen, output_format, history=True)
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


async def wait(port: Port, screen: Screen, output_format: str, name: str) -> int:
    session = await port.call(r.GetSession(session_id=name))
    async with background() as nursery:
        if output_format == "text":
            asker = Asker(screen, session.name, None, None, standalone=False)
            nursery.start_soon(watch_permissions, port, session.id, asker.answer)
        session = await port.call(r.WaitForSession(session_id=session.id))
    if output_format == "json":
        screen.write(text.json_line(session))
    elif output_format == "text" and session.last_turn:
        error = session.last_agent_error
        for line in describe.turn_end(session.last_turn, session.name, unsent=bool(session.unsent)):
            screen.tell(*line)
        if error and not session.last_turn.error:
            screen.tell(f"{error.message}\n{advice.hint(error, session.name)}")
    return exits.for_turn(session.last_turn)


async def cancel(port: Port, screen: Screen, output_format: str, name: str) -> int:
    session = await port.call(r.GetSession(session_id=name))
    await port.call(r.CancelTurns(session_id=session.id))
    count = len(session.open_turns)
    for turn_id in session.open_turns[:1]:  # The queued ones have ended already.
        ended = await port.call(r.WaitForTurn(session_id=session.id, turn_id=turn_id, text=False))
        session = ended.session
    message = f"Cancelled {count} turn{'s' * (count > 1)}." if count else "Nothing was running."
    report(screen, output_format, session, message)
    return exits.DONE


async def remove(port: Port, screen: Screen, output_format: str, name: str, *, force: bool) -> int:
    session = await port.call(r.GetSession(session_id=name))
    try:
        removed = await port.call(r.RemoveSession(session_id=session.id, force=force))
    except InvalidRequest as refusal:
        if losses.WOULD_LOSE not in str(refusal):
            raise
        forced = advice.command("rm", session.name, "--force")
        raise InvalidRequest(f"{refusal}\nTo give all of that up: {forced}") from None
    also = f", its worktree and the branch {session.branch}" if session.branch else ""
    went = f" With it went:\n{losses.describe(removed.losses)}" if removed.losses else ""
    data = codec.to_json(session) | codec.to_json(removed)
    report(screen, output_format, data, f"Removed {session.name}{also}.{went}")
    return exits.DONE
