"""The verbs that act on the daemon: `open`, `status`, `restart`, `reload` and `shutdown`."""

from contextlib import suppress

import trio

from kandev_trio.api.connect import reach
from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.render import advice, text
from kandev_trio.cli.render.screen import Screen, report, warn_of_full_disk
from kandev_trio.protocol import codec
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import HomeLocked, InvalidRequest, RuntimeUnavailable, Unavailable
from kandev_trio.protocol.events import now, timestamp
from kandev_trio.protocol.info import RUNTIME_UNAVAILABLE
from kandev_trio.protocol.validation import spell_duration
from kandev_trio.support.home import Home, NoDaemon
from kandev_trio.version import VERSION

_POLL_SECONDS = 0.01
_RELEASE_SECONDS = 10
_EXIT_SECONDS = 2
_LEFT_WORKING = (
    "Warning: the machine {} did not answer. Any agents there may work on until the lease ends, "
    "at {}."
)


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


async def status(home: Home, screen: Screen, output_format: str) -> int:
    async with reach(home) as daemon:
        seen, runtime = daemon.status, daemon.status.runtime
    advice.note_supervisor(can_restart=seen.can_restart)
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
        if seen.keep_turns:
            screen.write(f"turns     kept for {spell_duration(seen.keep_turns)} after an exit\n")
        if seen.version != VERSION:
            screen.tell(advice.other_version(seen.version))
    warn_of_full_disk(screen, seen)
    if not runtime.available:
        raise RuntimeUnavailable(RUNTIME_UNAVAILABLE)
    return exits.DONE


async def restart(home: Home, screen: Screen, output_format: str) -> int:
    asked_at = now()
    async with reach(home) as daemon:
        # Otherwise we have just waited for someone else's restart, and two at once make one.
        if not asked_at < daemon.status.started_at <= now():
            await daemon.port.call(r.Restart())
            await daemon.port.changes.until(lambda: daemon.port.is_closed)
    booted = await _next_boot(home, screen, "restart")
    report(screen, output_format, booted, f"Restarted; boot {booted.boot_id}.")
    return exits.DONE


async def reload(home: Home, screen: Screen, output_format: str) -> int:
    try:
        async with reach(home) as daemon:
            await daemon.port.call(r.Reload())
    except InvalidRequest as error:
        if not str(error).startswith("unknown action"):
            raise
        raise InvalidRequest(
            f"the daemon's release cannot reload. Run `{advice.command('shutdown')}` "
            "and start it again; sessions stay resumable"
        ) from None
    booted = await _next_boot(home, screen, "reload")  # The old one accepts no more connections.
    said = f"Reloaded; version {booted.version}, boot {booted.boot_id}."
    report(screen, output_format, booted, said)
    if booted.version != VERSION and output_format == "text":
        screen.tell(advice.other_installation(), "yellow")
    return exits.DONE


async def _next_boot(home: Home, screen: Screen, occasion: str) -> r.Status:
    try:
        async with reach(home) as daemon:
            booted = daemon.status
    except Unavailable as error:
        raise Unavailable(f"the daemon did not come back (see its log): {error}") from None
    if booted.shutting_down:
        raise Unavailable(f"the daemon was told to shut down during the {occasion}")
    warn_of_full_disk(screen, booted)
    return booted


async def shut_down(home: Home, screen: Screen, output_format: str) -> int:
    from kandev_trio.cli.daemon.gap import kept_turns, machines_left_working, stop_kept_turns

    was_running = await _stop_daemon(home)
    said = "The daemon has shut down." if was_running else "No daemon is running."
    # A daemon that was on its way out already may have kept its turns.
    kept = kept_turns(home)
    try:
        # With none there is still work: idle agents to end, or a lease that ran out to record.
        if await stop_kept_turns(home) and kept:
            said += " The turns that were kept have been stopped."
    except HomeLocked:
        if not was_running:  # One has just come, and has picked them up.
            return await shut_down(home, screen, output_format)
    report(screen, output_format, {"was_running": was_running}, said)
    for machine, until in machines_left_working(home).items():
        screen.tell(_LEFT_WORKING.format(machine, text.clock_time(timestamp(until))), "yellow")
    return exits.DONE


async def _stop_daemon(home: Home) -> bool:
    """Say whether one was running."""
    try:
        async with reach(home) as daemon:
            with suppress(Unavailable):  # It was on its way out already.
                await daemon.port.call(r.ShutDown())
            await daemon.port.changes.until(lambda: daemon.port.is_closed)
    except NoDaemon:
        return False
    with trio.move_on_after(_RELEASE_SECONDS) as releasing:
        await home.released_by(daemon.address.pid)
    if releasing.cancelled_caught:
        raise Unavailable(f"the daemon (pid {daemon.address.pid}) has not exited")
    await _await_exit(daemon.address.pid)
    return True


async def _await_exit(pid: int) -> None:
    """Only briefly: the pid of a daemon in a container means another process here."""
    import psutil

    with trio.move_on_after(_EXIT_SECONDS), suppress(psutil.Error):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:  # noqa: ASYNC110
            await trio.sleep(_POLL_SECONDS)
