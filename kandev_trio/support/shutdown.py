"""Shutdown: a flag, a cancel scope, and one clock that all the steps share.

1. `begin` sets the flag. New prompts are refused, and no end that is seen later is a failure.
2. `scope` is cancelled. Each turn observes that, and winds down until `TURNS` (sessions/runner.py).
3. Each session stops its agent, until `AGENTS` (runtime/execution.py).
4. agentctl is stopped, and what remains is swept (runtime/local.py).
5. Clients get their last events (gateway/server.py), and the store is closed (boot.py).

A shutdown that *keeps* the turns has the same flag and scope, and leaves out steps 2 to 4: nothing
more is heard from the agents, nothing is said to them, and the next boot goes on from the store.
"""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf

import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.protocol.errors import KandevError, Unavailable

log = logging.getLogger(__name__)

# Deadlines, as shares of the grace.
AT_ONCE = 0.0
FETCHES = 0.3
TURNS = 0.4
AGENTS = 0.9


class Shutdown:
    """One boot's shutdown. `grace` is how many seconds all its steps may wait together."""

    def __init__(self, grace: float) -> None:
        self.begun = False
        self.keeping = False
        """It leaves the agents at work, for the next boot."""
        self.scope = trio.CancelScope()
        self.failure: BaseException | None = None
        """The store error or bug that made us shut down, if one did."""
        self._grace = grace
        self._began_at = inf
        self._waits: dict[trio.CancelScope, float] = {}
        self._token = trio.lowlevel.current_trio_token()

    def begin(self) -> None:
        """Safe in a signal handler: it sets the flag, and leaves the rest to the run loop."""
        self.begun = True
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._cancel, idempotent=True)

    def keep(self) -> None:
        """Like `begin`, but keep the turns, unless a shutdown that stops them has begun."""
        self.keeping = self.keeping or not self.begun
        self.begin()

    @property
    def stopping(self) -> bool:
        """Whether a shutdown has begun that ends the turns."""
        return self.begun and not self.keeping

    def hurry(self) -> None:
        """Skip the waiting, not the recording or the sweep. Safe in a signal handler too."""
        self._grace = 0
        self.begin()

    def admit(self) -> None:
        """Raise Unavailable if it is too late for new work."""
        if self.begun:
            raise Unavailable("the supervisor is shutting down")

    async def wait(self) -> None:
        """Wait until it has begun. For tasks outside `scope`."""
        with self.at_most_until(AT_ONCE):
            await trio.sleep_forever()

    def fail(self, error: BaseException) -> None:
        """Shut down for an error that is not one session's or one request's."""
        if self.failure is None:
            self.failure = error
            bug = None if isinstance(error, KandevError) else error
            log.error("shutting down: %s", error, exc_info=bug)
        self.begin()

    def seconds_until(self, share: float) -> float:
        return max(0, min(self._deadline(share) - trio.current_time(), self._grace * share))

    @contextmanager
    def until(self, share: float) -> Iterator[trio.CancelScope]:
        """Shield a wait until this share of the grace has passed."""
        with trio.CancelScope(shield=True, deadline=self._deadline(share)) as wait:
            self._waits[wait] = share
            try:
                yield wait
            finally:
                del self._waits[wait]

    @contextmanager
    def at_most_until(self, share: float) -> Iterator[None]:
        """As `until`, with no shield."""
        with self.until(share) as wait:
            wait.shield = False
            yield

    def start_soon(self, nursery: trio.Nursery, task: Callable[[], Awaitable[None]]) -> None:
        """Start a task of the tree. A bug in it begins an orderly shutdown, not a bare cancel."""
        nursery.start_soon(self._guard, task, name=task)

    @enable_ki_protection
    async def _guard(self, task: Callable[[], Awaitable[None]]) -> None:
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
