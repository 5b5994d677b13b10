"""Runs `notify_command`: a few at a time, each for a few seconds, and never in a turn's way."""

import itertools
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from kandev_trio.protocol import codec
from kandev_trio.protocol.masking import mask
from kandev_trio.protocol.values import Json
from kandev_trio.support.home import Home
from kandev_trio.support.processes import run_command
from kandev_trio.support.shutdown import AGENTS, Shutdown
from kandev_trio.support.tasks import plain_nursery

log = logging.getLogger(__name__)

SECONDS_EACH = 10
MOST_AT_ONCE = 4
MOST_WAITING = 100
_STDERR_KEPT_BYTES = 500


class Notifier:
    """A bounded queue of events, and the tasks that hand each to the user's command."""

    def __init__(self, command: tuple[str, ...], home: Home) -> None:
        self.is_wanted = bool(command)
        self._command = command
        self._home = home
        # Not under the boot's tag: the sweep after agentctl's death must not end these.
        self._tag = f"{home.tag}/notify"
        self._numbers = itertools.count()
        self.sender, self._receiver = trio.open_memory_channel[bytes](MOST_WAITING)

    def post(self, event: object, **more: Json) -> None:
        if self.is_wanted:
            try:
                self.sender.send_nowait(codec.encode(codec.to_json(event) | more) + b"\n")
            except trio.WouldBlock:
                log.warning("notify_command is %d events behind; dropped one", MOST_WAITING)

    async def work(self) -> None:
        """Deliver events, one at a time, until the queue is closed and empty."""
        async for event in self._receiver:
            try:
                if problem := await self._deliver(event):
                    log.warning("notify_command %s", mask(problem))
            except Exception:
                log.exception("internal error while running notify_command")

    async def _deliver(self, event: bytes) -> str | None:
        """Return what went wrong, if anything."""
        try:
            hook = await run_command(
                self._command,
                tag=f"{self._tag}/{next(self._numbers)}",
                env=os.environ,
                seconds=SECONDS_EACH,
                cwd=self._home.path,
                stdin=event,
                kept_bytes=_STDERR_KEPT_BYTES,
            )
        except (OSError, ValueError) as error:
            return f"cannot be run: {error}"
        if hook.status is None:
            return f"was killed after {SECONDS_EACH} s"
        last_words = hook.stderr.decode(errors="replace").strip()
        return f"exited with status {hook.status}: {last_words!r}" if hook.status else None


@asynccontextmanager
async def open_notifier(
    command: tuple[str, ...], home: Home, shutdown: Shutdown
) -> AsyncIterator[Notifier]:
    """After the block, the events that still wait may use the rest of the grace."""
    notifier = Notifier(command, home)

    async def work() -> None:
        with shutdown.move_on_at(AGENTS):
            await notifier.work()

    async with plain_nursery() as nursery:
        for _ in range(MOST_AT_ONCE):
            shutdown.start_soon(nursery, work)
        with notifier.sender:
            yield notifier
