"""Finds the daemon of a home, and connects to it."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import attrs
import trio

from kandev_trio.api.client import Client
from kandev_trio.api.remote import RemotePort
from kandev_trio.model import requests as r
from kandev_trio.model.errors import Unavailable
from kandev_trio.support import wire
from kandev_trio.support.home import Address, Home, NoDaemon, StrPath
from kandev_trio.support.tasks import background

_PATIENCE_SECONDS = 30
_POLL_SECONDS = 0.01


@attrs.frozen
class DaemonConnection:
    """An open connection, with the daemon's address and its status when it was made."""

    port: RemotePort
    address: Address
    status: r.Status


async def wait_for_another(home: Home) -> None:
    """For `reach`: start no daemon, but go on trying while somebody else starts one."""
    if home.is_vacant():
        raise NoDaemon(home)


@asynccontextmanager
async def reach(
    home: Home, start: Callable[[Home], Awaitable[None]] = wait_for_another
) -> AsyncIterator[DaemonConnection]:
    """Connect, waiting for a daemon that is starting or restarting. `start` starts one."""
    give_up_at = trio.current_time() + _PATIENCE_SECONDS
    while True:
        holder = home.holder()
        if holder is None:
            await start(home)
        elif not holder.serves_api:
            raise Unavailable(f"{home.path} is held by pid {holder.pid}, which serves no API")
        elif address := home.address(holder):
            async with background() as nursery:
                daemon = await _try_to_connect(nursery, address, give_up_at)
                if daemon:
                    yield daemon
            if daemon:
                return
        if trio.current_time() > give_up_at:
            pid = holder.pid if holder else "unknown"
            raise Unavailable(f"the daemon (pid {pid}) has not answered in {_PATIENCE_SECONDS} s")
        await trio.sleep(_POLL_SECONDS)


async def _try_to_connect(
    nursery: trio.Nursery, address: Address, deadline: float
) -> DaemonConnection | None:
    with trio.move_on_at(deadline), suppress(OSError, Unavailable):
        port: RemotePort = await nursery.start(_stay_connected, address)
        port.send(r.SubscribeUser(), lambda _: None)
        status = await port.call(r.GetStatus())
        if not status.coming_back:
            return DaemonConnection(port, address, status)
    return None


@trio.lowlevel.enable_ki_protection
async def _stay_connected(address: Address, task_status: trio.TaskStatus[RemotePort]) -> None:
    async with wire.dial(address.url, "/ws", address.token) as socket, background() as nursery:
        task_status.started(RemotePort(socket, nursery))
        await trio.sleep_forever()


@asynccontextmanager
async def connect(home: StrPath | None = None) -> AsyncIterator[Client]:
    """Connect to a running daemon, and give a `Client` for an `async with` block.

    It starts no daemon, but waits up to 30 seconds for one that is starting or restarting.
    Leaving the block closes the connection and cancels `on_permission` callbacks; turns go on.
    A connection that is lost is not made again: calls and waits then raise `Unavailable`.

    Args:
        home: The daemon's home folder. The default is `$KANDEV_TRIO_HOME`, or else
            `kandev-trio` in the user's data folder.

    Raises:
        Unavailable: No daemon runs there, it does not answer, or the supervisor that holds the
            home serves no API.
    """
    async with reach(Home(home)) as daemon:
        yield Client(daemon.port)
