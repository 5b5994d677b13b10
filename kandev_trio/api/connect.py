"""Finds the daemon of a home, connects to it, and reconnects to the next one."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import orjson
import trio

from kandev_trio.api.remote import LOST, RemotePort, encode_frame
from kandev_trio.protocol import codec
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import KandevError, Unavailable, error_from_wire
from kandev_trio.protocol.validation import spell_duration
from kandev_trio.support import websocket
from kandev_trio.support.home import Address, Holder, Home, NoDaemon
from kandev_trio.support.tasks import background

OnGap = Callable[[float | None], None]

# WebSocket close codes.
_GOING_AWAY = 1001
_KEEPING_TURNS = 1012

_PATIENCE_SECONDS = 30
_RELOAD_SECONDS = 60
_POLL_SECONDS = 0.01
_GAP_POLL_SECONDS = 0.05


class DaemonConnection(NamedTuple):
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

    With `on_gap`, the port reconnects to the next daemon if this one leaves and keeps its turns.
    `on_gap` is called with the longest wait in seconds, and with None once the next has answered.
    """
    async with background() as nursery:
        yield await _Connector(home, nursery, on_gap).find_first(start)


class _Connector:
    """Gives one port its connections. Each has a task, which ends by finding the next."""

    def __init__(self, home: Home, nursery: trio.Nursery, on_gap: OnGap | None) -> None:
        self._home = home
        self._nursery = nursery
        self._on_gap = on_gap
        self._port = RemotePort(nursery, home, reconnects=on_gap is not None)

    async def find_first(self, start: Callable[[Home], Awaitable[None]]) -> DaemonConnection:
        home, give_up_at = self._home, trio.current_time() + _PATIENCE_SECONDS
        while True:
            if (holder := home.holder()) is None:
                await start(home)
                holder = home.holder()
            if holder and not holder.serves_api:
                raise Unavailable(f"{home.path} is held by pid {holder.pid}, which serves no API")
            if holder and (daemon := await self._try_to_connect(holder, give_up_at)):
                return daemon
            if trio.current_time() > give_up_at:
                pid = holder.pid if holder else "unknown"
                raise Unavailable(
                    f"the daemon (pid {pid}) has not answered in {_PATIENCE_SECONDS} s"
                )
            await trio.sleep(_POLL_SECONDS)

    async def _try_to_connect(self, holder: Holder, deadline: float) -> DaemonConnection | None:
        if address := self._home.address(holder):
            with trio.move_on_at(deadline), suppress(OSError, Unavailable):
                daemon: DaemonConnection = await self._nursery.start(self._stay_connected, address)
                return daemon
        return None

    @trio.lowlevel.enable_ki_protection
    async def _stay_connected(
        self, address: Address, task_status: trio.TaskStatus[DaemonConnection]
    ) -> None:
        port = self._port
        async with websocket.dial(address.url, "/ws", address.token) as socket:
            status = await _ask_status(socket)
            if status.coming_back:
                raise Unavailable("the daemon is leaving")
            port.attach(status)
            task_status.started(DaemonConnection(port, address, status))
            code = await port.converse(socket)
        if code == _GOING_AWAY:
            port.close("the daemon has shut down or is restarting", said_goodbye=True)
        elif self._on_gap is None:
            port.close()
        else:
            in_order = code == _KEEPING_TURNS
            lease = status.keep_turns or (_RELOAD_SECONDS if in_order else 0)
            if not await self._find_next(status, lease, in_order=in_order):
                waited = f", and none came back in {spell_duration(lease)}" if lease else ""
                port.close(LOST + waited)

    async def _find_next(self, last: r.Status, lease: float, *, in_order: bool) -> bool:
        """Look for the next daemon during the lease, and return whether the port has reached it.

        While the last one's process holds the home, look for as long as a reload may take, even
        with no lease: a client that reads slowly misses the close code that announces a reload.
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


async def _ask_status(socket: websocket.WebSocket) -> r.Status:
    """Ask before the port gets the socket, so that no request goes to a daemon that is leaving."""
    await socket.send_message(encode_frame("0", r.GetStatus.action, {}).decode())
    while (frame := orjson.loads(await socket.get_message()))["id"] != "0":
        pass
    if frame["type"] == "error":
        raise error_from_wire(frame["payload"])
    return codec.structure(frame["payload"], r.Status)
