"""`run --standalone`: the command is the supervisor, and nothing runs on after it."""

import logging

import trio

from kandev_trio.backend.boot import open_boot
from kandev_trio.backend.local import LocalPort
from kandev_trio.cli import exits, prompting, text
from kandev_trio.cli.follow import Audience
from kandev_trio.cli.log import start_logging
from kandev_trio.cli.screen import STDERR, open_screen
from kandev_trio.cli.signals import StopSignals
from kandev_trio.home import Home
from kandev_trio.tasks import background

GRACE_SECONDS = 5
_LAST_OUTPUT_SECONDS = 0.5


async def run_standalone(
    home: Home, options: prompting.RunOptions, output_format: str, keyboard: int | None
) -> int:
    # A CI job's log should have the warnings. At a terminal they would only repeat the outcome.
    start_logging(logging.ERROR if text.is_terminal(STDERR) else logging.WARNING)
    config = home.read_config()
    shutdown = StopSignals().new_shutdown(GRACE_SECONDS)
    async with (
        home.hold(serves_api=False),
        open_boot(home, config, shutdown, {}) as boot,
        background() as nursery,
    ):

        async def give_up_on_stalled_reader() -> None:
            await boot.finished.wait()
            nursery.cancel_scope.deadline = trio.current_time() + _LAST_OUTPUT_SECONDS

        nursery.start_soon(give_up_on_stalled_reader)
        async with open_screen() as screen:
            audience = Audience(
                screen=screen, output_format=output_format, keyboard=keyboard, standalone=True
            )
            return await prompting.run(LocalPort(boot), options, audience)
    return exits.STOPPED
