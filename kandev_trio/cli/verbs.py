"""The verbs that act on a session or on the daemon."""

from contextlib import suppress

import trio

from kandev_trio.cli import describe, exits, text
from kandev_trio.cli.advice import at_this_home
from kandev_trio.cli.asking import Asker
from kandev_trio.cli.screen import Screen
from kandev_trio.cli.transcript import Transcript
from kandev_trio.client.connect import NoDaemon, reach
from kandev_trio.home import Home
from kandev_trio.model import codec
from kandev_trio.model import requests as r
from kandev_trio.model.errors import InvalidRequest, Unavailable
from kandev_trio.model.events import PermissionRequested, now
from kandev_trio.model.records import RUNTIME_UNAVAILABLE, SessionInfo
from kandev_trio.permission_watch import watch_permissions
from kandev_trio.port import Port
from kandev_trio.tasks import background
from kandev_trio.version import VERSION

_POLL_SECONDS = 0.01
_RELEASE_SECONDS = 10
_EXIT_SECONDS = 2


def report(screen: Screen, output_format: str, data: object, message: str) -> None:
    if output_format == "json":
        screen.write(text.json_line(data))
    elif output_format == "text":
        screen.tell(message)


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
        for line in describe.turn_end(session.last_turn, session.name):
            screen.tell(*line)
        if error and not session.last_turn.error:
            screen.tell(f"{error.message}\n{at_this_home(error.hint)}")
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
    await port.call(r.RemoveSession(session_id=session.id, force=force))
    also = f", its worktree and the branch {session.branch}" if session.branch else ""
    report(screen, output_format, session, f"Removed {session.name}{also}.")
    return exits.DONE


async def open_console(port: Port, screen: Screen, output_format: str, *, launch: bool) -> int:
    import webbrowser

    link = await port.call(r.OpenConsole())
    if launch and await trio.to_thread.run_sync(webbrowser.open, link.url, abandon_on_cancel=True):
        report(screen, output_format, link, "Opened the console in your browser.")
        return exits.DONE
    if launch:
        screen.tell("No browser was found. Open this link; it works once:")
    screen.write(text.json_line(link) if output_format == "json" else link.url + "\n")
    return exits.DONE


async def answer(
    port: Port,
    screen: Screen,
    output_format: str,
    name: str,
    permission_id: str | None,
    *,
    allow: bool,
    always: bool,
) -> int:
    session = await port.call(r.GetSession(session_id=name))
    request = _pick_request(session, permission_id)
    kind = f"{'allow' if allow else 'reject'}_{'always' if always else 'once'}"
    option_id = request.option(kind)
    if option_id is None and (allow or always):  # A plain denial can always be sent as a cancel.
        offered = ", ".join(option.kind for option in request.options)
        raise InvalidRequest(f"the agent offers no {kind} for this request, only {offered}")
    response = r.Respond(
        session_id=session.id, permission_id=request.permission_id, option_id=option_id
    )
    await port.call(response)
    what = text.one_line(describe.tool(request.title, request.payload), 200)
    report(screen, output_format, response, f"{'Approved' if allow else 'Denied'}: {what}")
    return exits.DONE


def _pick_request(session: SessionInfo, permission_id: str | None) -> PermissionRequested:
    waiting = session.pending_permissions
    matching = [each for each in waiting if permission_id in (None, each.permission_id)]
    if len(matching) == 1:
        return matching[0]
    if not waiting:
        raise InvalidRequest(f"{session.name} has no permission request waiting")
    listed = "".join(
        f"\n  {each.permission_id}  {text.one_line(describe.tool(each.title, each.payload), 64)}"
        for each in waiting
    )
    problem = "several requests wait" if matching else f"no request {permission_id!r} waits"
    raise InvalidRequest(f"{problem}; name one of these:{listed}")


async def status(home: Home, screen: Screen, output_format: str) -> int:
    async with reach(home) as daemon:
        seen, runtime = daemon.status, daemon.status.runtime
    if output_format == "json":
        fields = {"url": daemon.address.url, "agentRuntime": runtime}
        screen.write(text.json_line(codec.to_json(seen) | fields))
    elif output_format == "text":
        state = "shutting down" if seen.shutting_down else "running"
        outage = "" if runtime.available else f" since {runtime.occurred_at} ({runtime.reason})"
        screen.write(
            f"daemon    {state}, pid {seen.pid}, version {seen.version}\n"
            f"url       {daemon.address.url}\n"
            f"boot      {seen.boot_id}, up {text.age(seen.started_at)}\n"
            f"runtime   {runtime.status}{outage}\n"
            f"sessions  {seen.running_sessions} running\n"
        )
        if seen.version != VERSION:
            screen.tell(r.version_advice(seen.version))
    if not runtime.available:
        raise Unavailable(RUNTIME_UNAVAILABLE)
    return exits.DONE


async def restart(home: Home, screen: Screen, output_format: str) -> int:
    asked_at = now()
    async with reach(home) as daemon:
        # Otherwise we have just waited for someone else's restart, and two at once make one.
        if not asked_at < daemon.status.started_at <= now():
            await daemon.port.call(r.Restart())
            await daemon.port.changes.until(lambda: daemon.port.is_closed)
    try:
        async with reach(home) as daemon:
            booted = daemon.status
    except Unavailable as error:
        raise Unavailable(f"the daemon did not come back (see its log): {error}") from None
    if booted.shutting_down:
        raise Unavailable("the daemon was told to shut down during the restart")
    report(screen, output_format, booted, f"Restarted; boot {booted.boot_id}.")
    return exits.DONE


async def shut_down(home: Home, screen: Screen, output_format: str) -> int:
    try:
        async with reach(home) as daemon:
            with suppress(Unavailable):  # It was on its way out already.
                await daemon.port.call(r.ShutDown())
            await daemon.port.changes.until(lambda: daemon.port.is_closed)
    except NoDaemon:
        report(screen, output_format, {"was_running": False}, "No daemon is running.")
        return exits.DONE
    with trio.move_on_after(_RELEASE_SECONDS) as releasing:
        while (holder := home.holder()) and holder.pid == daemon.address.pid:  # noqa: ASYNC110
            await trio.sleep(_POLL_SECONDS)
    if releasing.cancelled_caught:
        raise Unavailable(f"the daemon (pid {daemon.address.pid}) has not exited")
    await _await_exit(daemon.address.pid)
    report(screen, output_format, {"was_running": True}, "The daemon has shut down.")
    return exits.DONE


async def _await_exit(pid: int) -> None:
    """Only briefly: the pid of a daemon in a container means another process here."""
    import psutil

    with trio.move_on_after(_EXIT_SECONDS), suppress(psutil.Error):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:  # noqa: ASYNC110
            await trio.sleep(_POLL_SECONDS)
