"""A shutdown is a flag, a cancel scope, and one clock that all its steps share.

`supervisor.py` has the steps.
"""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from math import inf

import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.protocol.errors import KandevError, Unavailable

log = logging.getLogger(__name__)

# Deadlines, as shares of the grace. They count from its start, so a quick step leaves more time to
# the next, and slow ones do not add up.
AT_ONCE = 0.0
FETCHES = 0.3
TURNS = 0.4
AGENTS = 0.9


class Shutdown:
    """One boot's shutdown. `grace` is how many seconds all its steps may wait together."""

    def __init__(self, grace: float) -> None:
        self.begun = False
        self.keeps_turns = False
        """It leaves the agents at work, for the next boot."""
        self.scope = trio.CancelScope()
        self.failure: BaseException | None = None
        """The store error or bug that made us shut down, if one did."""
        self._grace = grace
        self._began_at = inf
        self._waits: dict[trio.CancelScope, float] = {}
        self._token = trio.lowlevel.current_trio_token()

    def begin(self, *, keep_turns: bool = False) -> None:
        """Set the flag now, and have `scope` cancelled soon. Only the first `keep_turns` counts.

        It is safe in a signal handler, which may run between any two instructions of Trio's own.
        So it leaves the cancel to the run loop.
        """
        if not self.begun:
            self.keeps_turns, self.begun = keep_turns, True
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._cancel, idempotent=True)

    def hurry(self) -> None:
        """Skip the waiting, not the recording or the sweep. Safe in a signal handler too."""
        self._grace = 0
        self.begin()

    def fail(self, error: BaseException) -> None:
        """Shut down for an error that is not one session's or one request's."""
        if self.failure is None:
            self.failure = error
            bug = None if isinstance(error, KandevError) else error
            log.error("shutting down: %s", error, exc_info=bug)
        self.begin()

    @property
    def stops_turns(self) -> bool:
        return self.begun and not self.keeps_turns

    def admit(self) -> None:
        """Raise Unavailable if it is too late for new work."""
        if self.begun:
            raise Unavailable("kandev-trio is shutting down")

    async def wait(self) -> None:
        """Wait until it has begun. For tasks outside `scope`."""
        with self.move_on_at(AT_ONCE):
            await trio.sleep_forever()

    def seconds_until(self, share: float) -> float:
        return max(0, min(self._deadline(share) - trio.current_time(), self._grace * share))

    @contextmanager
    def move_on_at(self, share: float, *, shield: bool = False) -> Iterator[trio.CancelScope]:
        """A cancel scope that ends when this share of the grace has passed, whenever that is."""
        with trio.CancelScope(shield=shield, deadline=self._deadline(share)) as wait:
            self._waits[wait] = share
            try:
                yield wait
            finally:
                del self._waits[wait]

    def shield_until(self, share: float) -> AbstractContextManager[trio.CancelScope]:
        """For clean-up, which must wait although it has been cancelled, but not for ever."""
        return self.move_on_at(share, shield=True)

    def start_soon(self, nursery: trio.Nursery, task: Callable[[], Awaitable[None]]) -> None:
        """Start a task of the tree, in which a bug begins an orderly shutdown.

        Left to the nursery, it would cancel the task's siblings before the flag is set.
        """
        nursery.start_soon(self.guard, task, name=task)

    @enable_ki_protection
    async def guard(self, task: Callable[[], Awaitable[None]]) -> None:
        """Run a task. An exception in it is the boot's `failure`."""
        try:
            await task()
        except* Exception as bugs:
            self.fail(bugs.exceptions[0])

    def _deadline(self, share: float) -> float:
        return self._began_at + share * self._grace

    def _cancel(self) -> None:
        self._began_at = min(self._began_at, trio.current_time())
        self.scope.cancel()
        for wait, share in self._waits.items():
            wait.deadline = self._deadline(share)
