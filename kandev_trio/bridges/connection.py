"""A bridge's connection to the daemon. A bridge may outlive many daemons."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TypeVar

import trio

from kandev_trio.api.connect import DaemonConnection
from kandev_trio.api.port import Port
from kandev_trio.protocol.requests import Request
from kandev_trio.support.tasks import background

R = TypeVar("R")
Reach = Callable[[], AbstractAsyncContextManager[DaemonConnection]]


class LazyConnection:
    """Connects when a request first needs it, and again after a shutdown or a restart.

    So a daemon that cannot start is an error in an answer, where the user sees it. A connection
    outlives the request that opened it, so a task of `open_lazy_connection`'s nursery holds it.
    """

    def __init__(self, reach: Reach, nursery: trio.Nursery) -> None:
        self._reach = reach
        self._nursery = nursery
        self._connecting = trio.Lock()
        self._port: Port | None = None

    async def port(self) -> Port:
        """An open port. Raises KandevError if no daemon can be reached or started."""
        async with self._connecting:
            port = self._port
            if port is None or port.is_closed:
                port = self._port = await self._nursery.start(self._hold)
            return port

    async def call(self, request: Request[R]) -> R:
        return await (await self.port()).call(request)

    async def _hold(self, task_status: trio.TaskStatus[Port]) -> None:
        async with self._reach() as daemon:
            task_status.started(daemon.port)
            await daemon.port.changes.until(lambda: daemon.port.is_closed)


@asynccontextmanager
async def open_lazy_connection(reach: Reach) -> AsyncIterator[LazyConnection]:
    """Leaving the block closes the connection. Turns go on."""
    async with background() as nursery:
        yield LazyConnection(reach, nursery)
