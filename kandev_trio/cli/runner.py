"""Runs a verb: connects it to the daemon, gives it a screen, and turns errors into statuses."""

import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NoReturn

import click
import trio

from kandev_trio.api.connect import reach
from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.daemon.autostart import start_daemon
from kandev_trio.cli.render import advice, text
from kandev_trio.cli.render.screen import (
    OutputClosed,
    Screen,
    open_screen,
    tell_of_gap,
    warn_of_full_disk,
)
from kandev_trio.protocol.errors import InvalidRequest, KandevError
from kandev_trio.support.home import Home
from kandev_trio.version import VERSION


def finish(main: Callable[[], Awaitable[int | None]]) -> NoReturn:
    try:
        status = trio.run(main) or exits.DONE
    except KandevError as error:
        click.echo(f"kandev-trio: {text.safe(advice.explain(error))}", err=True)
        status = exits.for_error(error)
    except KeyboardInterrupt:
        status = exits.CANCELLED
    except OutputClosed:
        status = exits.FAILED
    sys.exit(status)


async def as_client(home: Home, verb: Callable[[Port, Screen], Awaitable[int]]) -> int:
    async with (
        open_screen() as screen,
        reach(home, start_daemon, partial(tell_of_gap, screen)) as daemon,
    ):
        advice.note_supervisor(can_restart=daemon.status.can_restart)
        warn_of_full_disk(screen, daemon.status)
        try:
            return await verb(daemon.port, screen)
        except InvalidRequest as error:
            if daemon.status.version == VERSION:
                raise
            raise InvalidRequest(
                f"{error}\n{advice.other_version(daemon.status.version)}"
            ) from None
