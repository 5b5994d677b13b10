"""Runs a verb: gives it its home, a screen and a connection, and turns errors into statuses.

Each of the three decorators makes a click command of a function, which returns the exit status, or
None for success. They go above the verb's own options. All add `--home`, and those that give a
screen add `--format`. A verb that needs a daemon and finds none starts one, as tmux does.
"""

import functools
import gc
import os
import shutil
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Concatenate

import click
import trio

from kandev_trio.api.connect import DaemonConnection, reach, wait_for_another
from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.launch import dismiss_unused, launch
from kandev_trio.cli.options import format_option, home_option
from kandev_trio.cli.render import advice, text
from kandev_trio.cli.render.screen import OutputClosed, Screen, open_screen
from kandev_trio.protocol.config import SLURM_VARIABLES
from kandev_trio.protocol.errors import InvalidRequest, KandevError, StoreError, Unavailable
from kandev_trio.protocol.requests import Status
from kandev_trio.protocol.validation import spell_duration
from kandev_trio.support.home import Home, open_private
from kandev_trio.version import VERSION

# Where ssh, Slurm and the like find their own services. Only a home with machines needs them.
_KEPT_FOR_MACHINES = (
    "SSH_AUTH_SOCK",
    "KRB5CCNAME",
    *SLURM_VARIABLES,
    "KUBECONFIG",
    "DOCKER_HOST",
    "DOCKER_CONTEXT",
    "CONTAINER_HOST",
)
_POLL_SECONDS = 0.01
_ERROR_PREFIX = "kandev-trio: "


Work = Callable[[Port, Screen], Awaitable[int | None]]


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
            click.echo(_ERROR_PREFIX + text.safe(advice.explain(error)), err=True)
            status = exits.for_error(error)
        except KeyboardInterrupt:
            status = exits.CANCELLED
        except OutputClosed:
            status = exits.FAILED
        sys.exit(status or exits.DONE)

    return click.command()(home_option(invoke))


def screen_verb(function: Callable[[Home, Screen], Awaitable[None]]) -> click.Command:
    """For a verb that acts on the daemon itself, and so makes its own connections."""

    async def on_screen(home: Home, output_format: str) -> None:
        async with open_screen(output_format) as screen:
            await function(home, screen)

    @functools.wraps(function)
    def start(home: Home, output_format: str) -> None:
        trio.run(on_screen, home, output_format)

    return format_option(verb(start))


def client_verb(
    function: Callable[Concatenate[Port, Screen, ...], Awaitable[int | None]],
) -> click.Command:
    """For a verb that only asks the daemon, which is started if none is running."""

    @functools.wraps(function)
    def start(home: Home, output_format: str, **options: object) -> int | None:
        return trio.run(as_client, home, output_format, functools.partial(function, **options))

    return format_option(verb(start))


async def as_client(home: Home, output_format: str, work: Work) -> int | None:
    """Do `work` on a connection that carries on through a reload."""
    async with (
        open_screen(output_format) as screen,
        reach_same_version(home, start_daemon, functools.partial(_tell_of_gap, screen)) as daemon,
    ):
        dismiss_unused()  # Now, since `work` may take all night.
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


async def start_daemon(home: Home) -> None:
    """Start one in the background, unless somebody else is quicker or `autostart` is off."""
    config = home.read_config()
    if not config.autostart:
        return await wait_for_another(home)
    async with home.starting():
        if home.holder() is None:
            with home.writing():
                await _spawn(home, _KEPT_FOR_MACHINES if config.machines else ())


async def _spawn(home: Home, also_kept: tuple[str, ...]) -> None:
    with open_private(home.log_file, os.O_APPEND) as log:
        start_of_log = log.seek(0, os.SEEK_END)
        daemon = launch(home.path, also_kept)
        while daemon.poll() is None:
            if (holder := home.holder()) and home.address(holder):
                return
            await trio.sleep(_POLL_SECONDS)
        if home.holder() is None:
            log.seek(start_of_log)
            raise _why_not(daemon.returncode, log.read().decode(errors="replace"), home)


def _why_not(status: int, log: str, home: Home) -> KandevError:
    _, found, reason = log.rpartition(_ERROR_PREFIX)
    if not found and not shutil.disk_usage(home.path).free:  # It could not even write its log.
        return StoreError(f"cannot write in {home.path}: the disk is full. Free some space.")
    if not found:
        return Unavailable(f"the daemon exited with status {status}; see {home.log_file}")
    return {1: KandevError, 2: InvalidRequest}.get(status, Unavailable)(reason.strip())
