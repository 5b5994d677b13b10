"""Drains one boot's connections when turns are kept, so that clients go on with the next boot."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from kandev_trio.support.tasks import Changes

# Time for a request to arrive on a new connection, and for a short command to finish.
_NEWCOMER_SECONDS = 0.5
_REQUEST_SECONDS = 10
_CLOSE_SECONDS = 1


class Drain:
    """Counts a boot's connections and requests, and can end its waits.

    A reload calls `stop_accepting` and `dismiss_and_wait`, while the boot still runs. After a
    signal there is only `dismiss`, once the boot is over. `is_keeping` says whether that signal has
    kept the turns.
    """

    def __init__(self, is_keeping: Callable[[], bool] = lambda: False) -> None:
        self.accepting = trio.CancelScope()
        self.dismissed = trio.Event()
        self._is_keeping = is_keeping
        self._arrivals: list[float] = []
        self._requests = 0
        self._waits: set[trio.CancelScope] = set()
        self._changes = Changes()

    @property
    def under_way(self) -> bool:
        """Whether clients are to go on with the next boot."""
        return self.dismissed.is_set() or self._is_keeping()

    async def stop_accepting(self) -> None:
        """Accept no more. Whoever connects now waits in the listener's backlog.

        A client that has only just connected cannot reconnect yet, so it gets a moment to finish.
        """
        self.accepting.cancel()
        await trio.lowlevel.checkpoint()  # The last one to be accepted has yet to be counted.
        while self._arrivals:
            with trio.move_on_at(self._arrivals[-1] + _NEWCOMER_SECONDS) as patience:
                await self._changes.wait()
            if patience.cancelled_caught:
                return

    def dismiss(self) -> None:
        """End every wait and subscription. Connections close once their requests are answered."""
        self.dismissed.set()
        for wait in self._waits:
            wait.cancel()

    async def dismiss_and_wait(self) -> None:
        """Dismiss the clients, and wait for all but a stalled one to go."""
        self.dismiss()
        with trio.move_on_after(_REQUEST_SECONDS):
            await self._changes.until(lambda: not self._requests)
        with trio.move_on_after(_CLOSE_SECONDS):
            await self._changes.until(lambda: not self._arrivals)

    @contextmanager
    def connection(self) -> Iterator[None]:
        self._arrivals.append(came_at := trio.current_time())
        try:
            yield
        finally:
            self._arrivals.remove(came_at)
            self._changes.notify()

    @contextmanager
    def request(self) -> Iterator[None]:
        self._requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            self._changes.notify()

    @contextmanager
    def until_dismissed(self) -> Iterator[trio.CancelScope]:
        """A cancel scope for what only waits, and can do so again at the next boot."""
        with trio.CancelScope() as wait:
            if self.dismissed.is_set():
                wait.cancel()
            self._waits.add(wait)
            try:
                yield wait
            finally:
                self._waits.remove(wait)
