"""The nursery inside the shutdown scope, for all work that a shutdown ends."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.protocol.errors import Unavailable
from kandev_trio.support.shutdown import AGENTS, Shutdown
from kandev_trio.support.tasks import Changes

log = logging.getLogger(__name__)

T = TypeVar("T")
Job = Callable[[], Awaitable[None]]


class Jobs:
    """It takes work from the start of `run` until the shutdown begins."""

    _nursery: trio.Nursery

    def __init__(self, shutdown: Shutdown) -> None:
        self._shutdown = shutdown
        self._unfinished = 0
        self._finished = Changes()

    @property
    def is_busy(self) -> bool:
        """Whether work is under way that must not be left half done."""
        return self._unfinished > 0

    async def until_not_busy(self) -> None:
        await self._finished.until(lambda: not self.is_busy)

    async def run(self, on_open: Callable[[], None]) -> None:
        """Return when the shutdown scope has been cancelled, and every job has wound down."""
        with self._shutdown.scope:
            async with trio.open_nursery() as self._nursery:
                on_open()
                await trio.sleep_forever()

    def admit(self) -> None:
        """Raise Unavailable if it is too late for new work."""
        self._shutdown.admit()

    def cleaning_up(self) -> AbstractContextManager[trio.CancelScope]:
        """Shield a job's clean-up for as long as the shutdown can wait for it."""
        return self._shutdown.until(AGENTS)

    def start_vital(self, job: Job) -> None:
        """Start work that has been admitted, and that handles its own trouble.

        An exception that escapes it means that its promises cannot be kept, and is a shutdown.
        """
        self._shutdown.start_soon(self._nursery, job)

    def start_soon(self, job: Job) -> None:
        """Start work that nobody waits for. An exception ends it alone, and is logged."""
        self.admit()
        self._nursery.start_soon(_logging_errors, job, name=job)

    async def run_to_completion(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do work that its caller's cancel must not leave half done. Only shutdown ends it."""
        sender, receiver = trio.open_memory_channel[T | Exception](1)

        async def job() -> None:
            with sender:
                try:
                    sender.send_nowait(await work())
                except Exception as error:  # One request's failure, not the tree's.
                    sender.send_nowait(error)
                finally:
                    self._unfinished -= 1
                    self._finished.notify()

        self.start_soon(job)
        self._unfinished += 1
        async for outcome in receiver:
            if isinstance(outcome, Exception):
                raise outcome
            return outcome
        raise Unavailable("the supervisor is shutting down")


@enable_ki_protection
async def _logging_errors(job: Job) -> None:
    try:
        await job()
    except* Exception:
        log.exception("internal error in %r", job)
