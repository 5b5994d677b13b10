"""The verbs for the daemon itself: `serve`, `open`, `status`, `restart`, `reload` and `shutdown`.

`status`, `reload` and `shutdown` work with a daemon of any version, since they are how a person
sees that it is of another, and replaces it.
"""

import os
import sys
import time
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import click
import trio

from kandev_trio.api.connect import reach
from kandev_trio.api.port import Port
from kandev_trio.cli import launch
from kandev_trio.cli.options import Duration, choice
from kandev_trio.cli.render import advice, text
from kandev_trio.cli.render.screen import Screen
from kandev_trio.cli.runner import (
    client_verb,
    reach_same_version,
    screen_verb,
    verb,
    warn_of_full_disk,
)
from kandev_trio.protocol import codec
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import (
    HomeLocked,
    InvalidRequest,
    RuntimeUnavailable,
    Unavailable,
    Unsupported,
)
from kandev_trio.protocol.events import timestamp
from kandev_trio.protocol.info import RUNTIME_UNAVAILABLE
from kandev_trio.protocol.validation import spell_duration
from kandev_trio.support.home import Home, NoDaemon, open_private
from kandev_trio.version import VERSION

_POLL_SECONDS = 0.01
_RELEASE_SECONDS = 10
_EXIT_SECONDS = 2
_option_with_default = partial(click.option, show_default=True)


@verb
@_option_with_default("--host", default="127.0.0.1", help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    help="0 is any free one. [default: this home's last one, if it is free]",
)
@click.option("--allow-insecure-host", is_flag=True, help="Allow a --host that is not loopback.")
@_option_with_default("--grace", type=Duration(0), default=5, help="How long a shutdown may wait.")
@_option_with_default(
    "--restart",
    type=choice("manual", "auto", "never"),
    default="manual",
    help="manual: on request. auto: also when the agent runtime dies.",
)
@click.option("--resume-stopped", is_flag=True, help="At startup, resume interrupted turns.")
@click.option(
    "--keep-turns",
    type=Duration(0),
    default=0,
    help="After SIGTERM, SIGHUP or a crash, agents keep working this long for the next daemon.",
)
@click.option(
    "--log-format",
    type=choice("text", "json"),
    default="text",
    help="The format of the log on stderr.",
)
@click.option("--on-demand", type=Duration(0, min_open=True), hidden=True)
@click.option("--inherit", type=click.IntRange(3, 2**31 - 1), hidden=True)
@click.option("--launched", is_flag=True, hidden=True)
def serve(home: Home, inherit: int | None, launched: bool, **options: Any) -> None:
    from kandev_trio.runtime.child import Agentctl

    async def run() -> None:
        async with aclosing(Agentctl(home)) as agentctl:
            # A command is waiting, so let agentctl's imports overlap the rest of ours.
            if launched:
                with suppress(OSError):  # The boot tries again, and says what is wrong.
                    await agentctl.start()
            from kandev_trio.cli.daemon.options import ServeOptions
            from kandev_trio.cli.daemon.serve import run_daemon

            await run_daemon(home, ServeOptions(**options), inherit, agentctl)

    if launched:
        if (variables := launch.await_release()) is None:
            return
        os.environ.update(variables)
        with home.writing(), open_private(home.log_file, os.O_APPEND) as log:
            os.chdir(home.path)
            os.dup2(log.fileno(), sys.stdout.fileno())
            os.dup2(log.fileno(), sys.stderr.fileno())
    trio.run(run)


@client_verb
@click.option("--print", "only_print", is_flag=True, help="Print the link; start no browser.")
async def open(port: Port, screen: Screen, only_print: bool) -> None:
    import webbrowser

    if not only_print:
        # Every user of the machine can read a browser's command line.
        link = await port.call(r.OpenConsole(same_user=True))
        if await trio.to_thread.run_sync(webbrowser.open, link.url, abandon_on_cancel=True):
            return screen.report(link, "Opened the console in your browser.")
        screen.tell("No browser was found. Open this link; it works once:")
    link = await port.call(r.OpenConsole())
    screen.write(text.json_line(link) if screen.format == "json" else link.url + "\n")


@screen_verb
async def status(home: Home, screen: Screen) -> None:
    async with reach(home) as daemon:
        seen, runtime = daemon.status, daemon.status.runtime
    advice.note_supervisor(can_restart=seen.can_restart)
    if screen.format == "json":
        screen.json(codec.to_json(seen) | {"url": daemon.address.url, "agentRuntime": runtime})
    elif screen.format == "text":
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


@screen_verb
async def restart(home: Home, screen: Screen) -> None:
    asked_at = timestamp(time.time())
    async with reach_same_version(home) as daemon:
        # A boot that began since we were called is somebody else's restart, and serves as ours.
        if not asked_at < daemon.status.started_at <= timestamp(time.time()):
            await daemon.port.call(r.Restart())
            await daemon.port.changes.until(lambda: daemon.port.is_closed)
    booted = await _next_boot(home, screen, "restart")
    screen.report(booted, f"Restarted; boot {booted.boot_id}.")


@screen_verb
async def reload(home: Home, screen: Screen) -> None:
    async with reach(home) as daemon:
        try:
            # A daemon that names no interpreter of its own would refuse the field.
            await daemon.port.call(r.Reload(python=daemon.status.python and sys.executable))
        except InvalidRequest as refusal:
            raise InvalidRequest(advice.refused_reload(refusal)) from None
        except Unsupported as refusal:
            if daemon.status.version == VERSION:
                raise
            advice.note_supervisor(can_restart=False)
            raise Unsupported(f"{refusal}\n{advice.other_version(daemon.status.version)}") from None
    booted = await _next_boot(home, screen, "reload")  # The old one accepts no more connections.
    screen.report(booted, f"Reloaded; version {booted.version}, boot {booted.boot_id}.")
    if booted.version != VERSION or booted.python != sys.executable:
        screen.note(advice.other_installation(booted.python), "yellow")


async def _next_boot(home: Home, screen: Screen, occasion: str) -> r.Status:
    """Wait for the daemon to come back, and return its status."""
    try:
        async with reach(home) as daemon:
            booted = daemon.status
    except Unavailable as error:
        raise Unavailable(f"the daemon did not come back (see its log): {error}") from None
    if booted.shutting_down:
        raise Unavailable(f"the daemon was told to shut down during the {occasion}")
    warn_of_full_disk(screen, booted)
    return booted


async def _shut_down(home: Home, screen: Screen) -> None:
    """Stop the daemon, and then whatever agents a daemon has left working for its successor."""
    from kandev_trio.cli.daemon.kept_agents import (
        kept_turns,
        machines_left_working,
        stop_kept_turns,
    )

    was_running = await _stop_daemon(home)
    said = "The daemon has shut down." if was_running else "No daemon is running."
    # A daemon that was on its way out already may have kept its turns.
    kept = kept_turns(home)
    try:
        # Even with no kept turn, there may be idle agents to end, or an expired lease to record.
        if await stop_kept_turns(home) and kept:
            said += " The turns that were kept have been stopped."
    except HomeLocked:
        if not was_running:  # A daemon has just started, and has picked the turns up.
            return await _shut_down(home, screen)
    screen.report({"was_running": was_running}, said)
    for machine, until in machines_left_working(home).items():
        lease = f"until the lease ends, at {text.clock_time(timestamp(until))}"
        screen.warn(f"the machine {machine} did not answer. Any agents there may work on {lease}.")


shutdown = screen_verb(_shut_down)


async def _stop_daemon(home: Home) -> bool:
    """Ask the daemon to shut down and wait until it has. Return whether one was running."""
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
    """Wait only briefly, since the pid of a daemon in a container is another process here."""
    import psutil

    with trio.move_on_after(_EXIT_SECONDS), suppress(psutil.Error):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:  # noqa: ASYNC110
            await trio.sleep(_POLL_SECONDS)
