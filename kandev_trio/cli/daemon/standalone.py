"""`--standalone`: the command is the supervisor, and nothing runs on after it."""

import logging
from collections.abc import Awaitable, Callable

import trio

from kandev_trio.api.local import LocalPort
from kandev_trio.api.port import Port
from kandev_trio.backend.boot import BootOptions
from kandev_trio.cli import exits
from kandev_trio.cli.daemon.log import start_logging
from kandev_trio.cli.daemon.signals import StopSignals
from kandev_trio.cli.render import text
from kandev_trio.cli.render.screen import STDERR, Screen, open_screen
from kandev_trio.supervisor import open_boot
from kandev_trio.support.home import Home
from kandev_trio.support.tasks import background

GRACE_SECONDS = 5
_LAST_OUTPUT_SECONDS = 0.5


async def as_supervisor(
    home: Home, output_format: str, verb: Callable[[Port, Screen], Awaitable[int]]
) -> int:
    # A CI job's log should have the warnings. At a terminal they would only repeat the outcome.
    start_logging(logging.ERROR if text.is_terminal(STDERR) else logging.WARNING)
    config = home.read_config()
    shutdown = StopSignals().new_shutdown(GRACE_SECONDS)
    async with (
        home.hold(serves_api=False),
        open_boot(BootOptions(home, config), shutdown) as boot,
        background() as nursery,
    ):

        async def give_up_on_stalled_reader() -> None:
            await boot.subscriptions.closed.wait()
            nursery.cancel_scope.deadline = trio.current_time() + _LAST_OUTPUT_SECONDS

        nursery.start_soon(give_up_on_stalled_reader)
        async with open_screen(output_format) as screen:
            return await verb(LocalPort(boot), screen)
    return exits.STOPPED
