"""Finds the daemon of a home, connects to it, and carries on with its successor."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import attrs
import orjson
import trio
from trio_websocket import ConnectionClosed, WebSocketConnection

from kandev_trio.api.client import Client, require_trio
from kandev_trio.api.remote import LOST, RemotePort, encode_frame
from kandev_trio.protocol import codec
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import KandevError, Unavailable, error_from_wire
from kandev_trio.protocol.validation import spell_duration
from kandev_trio.protocol.values import Json
from kandev_trio.support import websocket
from kandev_trio.support.home import Address, Holder, Home, NoDaemon, StrPath
from kandev_trio.support.tasks import background

OnGap = Callable[[float | None], None]

_GOING_AWAY, _KEEPING_TURNS = 1001, 1012
_PATIENCE_SECONDS = 30
_RELOAD_SECONDS = 60
_POLL_SECONDS = 0.01
_GAP_POLL_SECONDS = 0.05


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
    home: Home,
    start: Callable[[Home], Awaitable[None]] = wait_for_another,
    on_gap: OnGap | None = None,
) -> AsyncIterator[DaemonConnection]:
    """Connect, waiting for a daemon that is starting or restarting. `start` starts one.

    With `on_gap`, the port carries on with the next daemon if this one leaves and keeps its turns.
    It is told for how many seconds that is waited for, and None when the wait has succeeded.
    """
    async with background() as nursery:
        yield await _Connector(home, nursery, on_gap).find_first(start)


class _Connector:
    """Gives one port its connections. Each has a task, which ends by finding the next."""

    def __init__(self, home: Home, nursery: trio.Nursery, on_gap: OnGap | None) -> None:
        self._home = home
        self._nursery = nursery
        self._on_gap = on_gap
        self._port = RemotePort(nursery, carries_on=on_gap is not None)

    async def find_first(self, start: Callable[[Home], Awaitable[None]]) -> DaemonConnection:
        home, give_up_at = self._home, trio.current_time() + _PATIENCE_SECONDS
        while True:
            holder = home.holder()
            if holder is None:
                await start(home)
            elif not holder.serves_api:
                raise Unavailable(f"{home.path} is held by pid {holder.pid}, which serves no API")
            elif daemon := await self._try_to_connect(holder, give_up_at):
                return daemon
            if trio.current_time() > give_up_at:
                pid = holder.pid if holder else "unknown"
                raise Unavailable(
                    f"the daemon (pid {pid}) has not answered in {_PATIENCE_SECONDS} s"
                )
            await trio.sleep(_POLL_SECONDS)

    async def _try_to_connect(self, holder: Holder, deadline: float) -> DaemonConnection | None:
        if address := self._home.address(holder):
            with trio.move_on_at(deadline), suppress(OSError, ConnectionClosed, Unavailable):
                daemon: DaemonConnection = await self._nursery.start(self._stay_connected, address)
                return daemon
        return None

    @trio.lowlevel.enable_ki_protection
    async def _stay_connected(
        self, address: Address, task_status: trio.TaskStatus[DaemonConnection]
    ) -> None:
        port = self._port
        async with websocket.dial(address.url, "/ws", address.token) as socket:
            told = await _ask_status(socket)
            status = codec.structure(told, r.Status)
            if status.coming_back:
                raise Unavailable("the daemon is leaving")
            port.carries_on &= "keep_turns" in told  # An earlier release keeps none.
            port.attach(status)
            task_status.started(DaemonConnection(port, address, status))
            code = await port.converse(socket)
        if code == _GOING_AWAY:
            port.close("the daemon has shut down or is restarting", said_goodbye=True)
        elif not port.carries_on:
            port.close()
        else:
            in_order = code == _KEEPING_TURNS
            lease = status.keep_turns or _RELOAD_SECONDS * in_order
            if not await self._find_next(status, lease, in_order=in_order):
                waited = f", and none came back in {spell_duration(lease)}" if lease else ""
                port.close(LOST + waited)

    async def _find_next(self, last: r.Status, lease: float, *, in_order: bool) -> bool:
        """Look for a daemon during the lease, and for as long as the last one may be reloading.

        A reader that lags misses the close code, so the second holds even with no lease.
        """
        assert self._on_gap is not None
        began, longest = trio.current_time(), max(lease, _RELOAD_SECONDS)
        if lease:
            self._on_gap(lease)
        while True:
            holder = None
            with suppress(KandevError):  # The home cannot be read.
                holder = self._home.holder()
            is_same = holder is not None and holder.pid == last.pid and last.can_restart
            if trio.current_time() - began >= (longest if is_same else lease):
                return False
            if not self._port.is_away:
                self._port.detach(in_order=in_order)
            if holder and await self._try_to_connect(holder, began + longest):
                if lease:
                    self._on_gap(None)
                return True
            await trio.sleep(_GAP_POLL_SECONDS)


async def _ask_status(socket: WebSocketConnection) -> Json:
    await socket.send_message(encode_frame("0", r.GetStatus.action, {}).decode())
    while (frame := orjson.loads(await socket.get_message()))["id"] != "0":
        pass
    if frame["type"] == "error":
        raise error_from_wire(frame["payload"])
    return frame["payload"]


@asynccontextmanager
async def connect(home: StrPath | None = None) -> AsyncIterator[Client]:
    """Connect to a running daemon, and give a `Client` for an `async with` block.

    It starts no daemon, but waits up to 30 seconds for one that is starting or restarting.
    Leaving the block closes the connection and cancels `on_permission` callbacks; turns go on.

    While a daemon reloads, or is away and keeps its turns, calls and waits pause and then continue
    with the next one. If it stops its turns, or none comes in time, they raise `Unavailable`.

    Args:
        home: The daemon's home folder. The default is `$KANDEV_TRIO_HOME`, or else
            `kandev-trio` in the user's data folder.

    Raises:
        Unavailable: No daemon runs there, it does not answer, or the supervisor that holds the
            home serves no API.
    """
    require_trio("connect")
    async with reach(Home(home), on_gap=lambda _: None) as daemon:
        yield Client(daemon.port)
