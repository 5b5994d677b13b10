"""Small Trio tools that every part uses."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

import trio

T = TypeVar("T")


class Changes:
    """Wakes every waiter, so that each can look again at the state that it cares about."""

    def __init__(self) -> None:
        self._waiters = trio.lowlevel.ParkingLot()

    def notify(self) -> None:
        self._waiters.unpark_all()

    async def wait(self) -> None:
        """Wait for the next `notify`. An earlier one is not remembered."""
        await self._waiters.park()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition` holds. If it holds already, this is not a checkpoint."""
        while not condition():
            await self._waiters.park()


class Eventual(Generic[T]):
    """A value that one task provides, once, and that any number may wait for."""

    _value: T

    def __init__(self) -> None:
        self._is_set = trio.Event()

    def is_set(self) -> bool:
        return self._is_set.is_set()

    def set(self, value: T) -> None:
        self._value = value
        self._is_set.set()

    async def wait(self) -> T:
        await self._is_set.wait()
        return self._value


class BulkLane:
    """Lets one large batch through in each round of Trio's scheduler.

    A small request takes a dozen rounds. Without this, every round would hold a batch of every
    flood, and the request would wait for all of them a dozen times.
    """

    _SMALL_BYTES = 8192

    def __init__(self) -> None:
        self._lock = trio.StrictFIFOLock()

    async def take_turn(self, size: int) -> None:
        """Wait behind the other large batches, if this one of `size` bytes is large."""
        if size > self._SMALL_BYTES:
            await self._lock.acquire()
            self._lock.release()


class Outbox(Generic[T]):
    """Lets synchronous code feed the one task that writes to a stream, in batches.

    A send that is cancelled leaves half a line or frame behind, so only that task sends.
    """

    def __init__(self) -> None:
        self._items: list[T] = []
        self._filled = Changes()
        self._taken = Changes()
        self._closed = False
        self._back_pressure = True

    def put(self, item: T) -> None:
        """Queue an item without waiting. After `close` it is dropped."""
        if not self._closed:
            if not self._items:
                self._filled.notify()
            self._items.append(item)

    def close(self) -> None:
        """The writer ends after what is here now. Nothing more is taken in, or waited for."""
        self._closed = True
        self._filled.notify()
        self.lift_back_pressure()

    def lift_back_pressure(self) -> None:
        """From now on, `taken` does not wait."""
        self._back_pressure = False
        self._taken.notify()

    async def taken(self) -> None:
        """Back-pressure: wait until the writer has taken what was put."""
        await self._taken.until(lambda: not (self._back_pressure and self._items))

    def __aiter__(self) -> "Outbox[T]":
        return self

    async def __anext__(self) -> list[T]:
        await self._filled.until(lambda: self._items or self._closed)
        if not self._items:
            raise StopAsyncIteration
        batch, self._items = self._items, []
        self._taken.notify()
        return batch


@asynccontextmanager
async def plain_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery from which one exception comes out as itself. Others become notes on it."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        first, *later = sorted(group.exceptions, key=_precedence)
    else:
        return
    for other in later:
        if not _is_cancellation(other) and other is not first:
            first.add_note(f"Also raised: {other!r}")
    raise first


def _precedence(error: BaseException) -> int:
    """A Ctrl-C or an exit must reach the top, so it outranks an error, which outranks a cancel."""
    if _is_cancellation(error):
        return 2
    return 1 if isinstance(error, Exception) else 0


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.split(trio.Cancelled)[1] is None
    return isinstance(error, trio.Cancelled)


@asynccontextmanager
async def background() -> AsyncIterator[trio.Nursery]:
    """A nursery whose tasks serve the block, and are cancelled when it ends."""
    async with plain_nursery() as nursery:
        yield nursery
        nursery.cancel_scope.cancel()
