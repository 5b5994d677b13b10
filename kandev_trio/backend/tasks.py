"""Work in the shutdown scope that is no turn, and that outlives whoever asked for it."""

import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.protocol.errors import Unavailable
from kandev_trio.support.shutdown import Shutdown
from kandev_trio.support.tasks import Changes, Eventual

log = logging.getLogger(__name__)

T = TypeVar("T")


class Tasks:
    """Starts such work. Both ways to do that raise Unavailable once the shutdown has begun."""

    def __init__(self, nursery: trio.Nursery, shutdown: Shutdown) -> None:
        self._nursery = nursery
        self._shutdown = shutdown
        self._unfinished = 0
        self._finished = Changes()

    @property
    def is_busy(self) -> bool:
        """Whether work is under way that must not be left half done."""
        return self._unfinished > 0

    async def until_not_busy(self) -> None:
        await self._finished.until(lambda: not self.is_busy)

    def start_soon(self, task: Callable[[], Awaitable[None]]) -> None:
        """Start work that nobody waits for. An exception ends it alone, and is logged."""
        self._shutdown.admit()
        self._nursery.start_soon(_logging_errors, task, name=task)

    async def run_to_completion(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do work that its caller's cancel must not leave half done. Only a shutdown ends it."""
        result = Eventual[T | Exception]()

        async def task() -> None:
            outcome: T | Exception = Unavailable("kandev-trio is shutting down")
            try:
                outcome = await work()
            except Exception as error:  # One request's failure, not the tree's.
                outcome = error
            finally:
                result.set(outcome)
                self._unfinished -= 1
                self._finished.notify()

        self.start_soon(task)
        self._unfinished += 1
        if isinstance(outcome := await result.wait(), Exception):
            raise outcome
        return outcome


@enable_ki_protection
async def _logging_errors(task: Callable[[], Awaitable[None]]) -> None:
    try:
        await task()
    except* Exception:
        log.exception("internal error in %r", task)
