"""Runs a verb: gives it its home, a screen and a connection, and turns errors into statuses.

Each of the three decorators makes a click command of a function, which returns the exit status.
They go above the verb's own options.
"""

import functools
import gc
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Concatenate

import click
import trio

from kandev_trio.api.connect import DaemonConnection, reach, wait_for_another
from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.daemon.autostart import start_daemon
from kandev_trio.cli.options import home_option
from kandev_trio.cli.render import advice, text
from kandev_trio.cli.render.screen import OutputClosed, Screen, open_screen
from kandev_trio.protocol.errors import KandevError, Unavailable
from kandev_trio.protocol.requests import Status
from kandev_trio.protocol.validation import spell_duration
from kandev_trio.support.home import Home
from kandev_trio.version import VERSION


def verb(function: Callable[Concatenate[Home, ...], int | None]) -> click.Command:
    """For a verb that starts Trio itself, having read its input where blocking stops no task."""

    @functools.wraps(function)
    def invoke(home: str | None, **options: object) -> None:
        # All that was made so far lives as long as we do, so no collection need look at it.
        gc.freeze()
        gc.enable()
        try:
            status = function(Home(home or click.get_current_context().obj), **options)
        except KandevError as error:
            click.echo(f"kandev-trio: {text.safe(advice.explain(error))}", err=True)
            status = exits.for_error(error)
        except KeyboardInterrupt:
            status = exits.CANCELLED
        except OutputClosed:
            status = exits.FAILED
        sys.exit(status or exits.DONE)

    return click.command()(home_option(invoke))


def screen_verb(
    function: Callable[Concatenate[Home, Screen, ...], Awaitable[int]],
) -> click.Command:
    """For a verb that acts on the daemon itself, and so makes its own connections."""

    @functools.wraps(function)
    def start(home: Home, output_format: str, **options: object) -> int:
        async def on_screen() -> int:
            async with open_screen(output_format) as screen:
                return await function(home, screen, **options)

        return trio.run(on_screen)

    return verb(start)


def client_verb(
    function: Callable[Concatenate[Port, Screen, ...], Awaitable[int]],
) -> click.Command:
    """For a verb that only asks the daemon, which is started if none is running."""

    @functools.wraps(function)
    def start(home: Home, output_format: str, **options: object) -> int:
        return trio.run(as_client, home, output_format, functools.partial(function, **options))

    return verb(start)


async def as_client(
    home: Home, output_format: str, work: Callable[[Port, Screen], Awaitable[int]]
) -> int:
    """Do `work` on a connection that carries on through a reload."""
    async with (
        open_screen(output_format) as screen,
        reach_same_version(home, start_daemon, functools.partial(_tell_of_gap, screen)) as daemon,
    ):
        warn_of_full_disk(screen, daemon.status)
        return await work(daemon.port, screen)


@asynccontextmanager
async def reach_same_version(
    home: Home,
    start: Callable[[Home], Awaitable[None]] = wait_for_another,
    on_gap: Callable[[float | None], None] | None = None,
) -> AsyncIterator[DaemonConnection]:
    """Connect as `reach` does, but raise Unavailable if the daemon is of another version.

    Only the first daemon is compared. A command that follows a turn must not be thrown out by the
    reload that upgrades the daemon, since a reload stops no turn.
    """
    async with reach(home, start, on_gap) as daemon:
        advice.note_supervisor(can_restart=daemon.status.can_restart)
        if daemon.status.version != VERSION:
            raise Unavailable(advice.other_version(daemon.status.version))
        yield daemon


def warn_of_full_disk(screen: Screen, status: Status) -> None:
    if status.disk_full:
        way_out = f"Free some space, or remove a session: {advice.command('rm', 'SESSION')}"
        screen.warn(f"the disk is full, so no turn can start. {way_out}")


def _tell_of_gap(screen: Screen, seconds: float | None) -> None:
    """Say that the daemon has left and is awaited for `seconds`, or with None that it is back."""
    if seconds is not None:
        longest = spell_duration(seconds)
        screen.tell(f"Waiting for the daemon, up to {longest}. Its turns keep running.", "dim")
    elif screen.is_asking:
        screen.tell("The daemon is back. The question above still waits for your answer.", "dim")
    else:
        screen.tell("The daemon is back.", "dim")
