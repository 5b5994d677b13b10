"""Runs `notify_command`: a few at a time, each for a few seconds, and never in a turn's way."""

import itertools
import logging
import os
from contextlib import suppress
from functools import partial
from subprocess import DEVNULL, PIPE

import trio

from kandev_trio.backend.shutdown import AGENTS, Shutdown
from kandev_trio.model import codec
from kandev_trio.model.masking import mask
from kandev_trio.model.values import Json
from kandev_trio.support.home import Home
from kandev_trio.support.sweep import TAG_VARIABLE, sweep
from kandev_trio.support.tasks import background

log = logging.getLogger(__name__)

SECONDS_EACH = 10
MOST_AT_ONCE = 4
MOST_WAITING = 100
_STDERR_KEPT_BYTES = 500
_EXIT_SECONDS = 0.1


class Notifier:
    def __init__(self, command: tuple[str, ...], home: Home, shutdown: Shutdown) -> None:
        self._command = command
        self._home = home
        self._shutdown = shutdown
        # Not under the boot's tag: the sweep after agentctl's death must not end these.
        self._tag = f"{home.tag}/notify"
        self._numbers = itertools.count()
        self._sender, self._receiver = trio.open_memory_channel[bytes](MOST_WAITING)

    def post(self, event: object, **more: Json) -> None:
        if self._command:
            try:
                self._sender.send_nowait(codec.encode(codec.to_json(event) | more) + b"\n")
            except trio.WouldBlock:
                log.warning("notify_command is %d events behind; dropped one", MOST_WAITING)

    def close(self) -> None:
        """Nothing more will be posted. What is waiting may use the rest of the grace."""
        self._sender.close()

    async def run(self) -> None:
        with self._shutdown.until(AGENTS):
            async with trio.open_nursery() as nursery:
                for _ in range(MOST_AT_ONCE):
                    self._shutdown.start_soon(nursery, self._work)

    async def _work(self) -> None:
        async for event in self._receiver:
            if problem := await self._deliver(event):
                log.warning("notify_command %s", mask(problem))

    async def _deliver(self, event: bytes) -> str | None:
        """Return what went wrong, if anything."""
        tag = f"{self._tag}/{next(self._numbers)}"
        try:
            process = await trio.lowlevel.open_process(
                self._command,
                stdin=PIPE,
                stdout=DEVNULL,
                stderr=PIPE,
                cwd=self._home.path,
                env={**os.environ, TAG_VARIABLE: tag},
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            return f"cannot be run: {error}"
        stderr = bytearray()
        try:
            async with background() as nursery:
                self._shutdown.start_soon(nursery, partial(_feed, process, event))
                self._shutdown.start_soon(nursery, partial(_keep_stderr, process, stderr))
                with trio.move_on_after(SECONDS_EACH):
                    await process.wait()
            status = process.poll()
        finally:
            process.kill()
            await sweep(tag)
            with trio.move_on_after(_EXIT_SECONDS, shield=True):
                await process.wait()
        if status is None:
            return f"was killed after {SECONDS_EACH} s"
        last_words = stderr.decode(errors="replace").strip()
        return f"exited with status {status}: {last_words!r}" if status else None


async def _feed(process: trio.Process, event: bytes) -> None:
    assert process.stdin is not None
    async with process.stdin:
        with suppress(trio.BrokenResourceError):  # It need not read the event.
            await process.stdin.send_all(event)


async def _keep_stderr(process: trio.Process, tail: bytearray) -> None:
    assert process.stderr is not None
    async with process.stderr:
        async for data in process.stderr:
            tail[:] = (tail + data)[-_STDERR_KEPT_BYTES:]
