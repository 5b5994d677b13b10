"""The executions of this agentctl: each is one agent or one shell command, and one task.

No connection owns those tasks, which is why agents work on while the backend is away.
"""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import trio

from kandev_trio.agentctl.children import run_shell
from kandev_trio.agentctl.faults import StartFailed
from kandev_trio.agentctl.handler import run_agent
from kandev_trio.agentctl.lease import Lease
from kandev_trio.agentctl.spool import Channel
from kandev_trio.protocol import link
from kandev_trio.protocol.packets import START_NUMBER, Held, Packet
from kandev_trio.support.processes import Spawn
from kandev_trio.support.tasks import BulkLane, Changes, background

log = logging.getLogger(__name__)

# Slurm and systemd send SIGKILL some seconds after SIGTERM.
_HALT_SECONDS = 2.5

Order = link.Start | link.Run
"""The command with which an execution begins."""


@asynccontextmanager
async def open_executions(
    spawn: Spawn, lease: Lease, adapt: Callable[[Order], Order] | None
) -> AsyncIterator["ExecutionTable"]:
    """Run executions for the length of the block, and kill those that are left at its end."""
    async with background() as nursery:
        yield ExecutionTable(nursery, spawn, lease, adapt)


class ExecutionTable:
    """Starts executions, routes commands to them, and picks the next frame to send.

    A channel outlives its task: it stays until the backend has stored its last frame and drops it.
    """

    def __init__(
        self,
        nursery: trio.Nursery,
        spawn: Spawn,
        lease: Lease,
        adapt: Callable[[Order], Order] | None,
    ) -> None:
        self.channels: dict[str, Channel] = {}
        self.changes = Changes()
        """Notified when a frame may be ready to send, and when an execution ends."""
        self._nursery = nursery
        self._spawn = spawn
        self._lease = lease
        self._adapt = adapt
        self._lane = BulkLane()
        self._halt_seconds: dict[Channel, float] = {}
        """For each execution whose task still runs: how long `halt` lets it wind down."""
        self._with_unsent: dict[Channel, None] = {}

    def obey(self, packet: Packet) -> None:
        """Pass a command to its execution, or start one. A command for a dropped one is ignored."""
        if channel := self.channels.get(packet.execution):
            channel.obey(packet)
        elif packet.number == START_NUMBER:
            (order,) = packet.messages()
            channel = self.channels[packet.execution] = Channel(packet.execution, self._on_unsent)
            self._halt_seconds[channel] = _HALT_SECONDS if isinstance(order, link.Start) else 0
            self._nursery.start_soon(self._run, channel, order)

    def drop(self, execution_id: str) -> None:
        """Forget an execution, and kill whatever is left of it."""
        if channel := self.channels.pop(execution_id, None):
            channel.pause()
            channel.cancel_scope.cancel()
            self.changes.notify()

    def pause(self) -> dict[str, Held]:
        """Send no frames until a backend resumes their channels, and say where each one stands."""
        return {channel.id: channel.pause() for channel in self.channels.values()}

    def next_frame(self) -> Packet | None:
        """Take a frame from each execution in turn, so that no flood starves the others."""
        while self._with_unsent:
            channel = next(iter(self._with_unsent))
            del self._with_unsent[channel]
            if frame := channel.take():
                self._with_unsent[channel] = None
                return frame
        return None

    async def halt(self) -> None:
        """Once the lease has ended, wait until every execution is gone.

        An agent's handler sees the lease end for itself and stops the agent politely, so its
        deadline is only a backstop. A shell command has nothing to save, and is cancelled at once.
        """
        for channel, seconds in self._halt_seconds.items():
            channel.cancel_scope.relative_deadline = seconds
        with trio.move_on_after(2 * _HALT_SECONDS):
            await self.changes.until(lambda: not self._halt_seconds)

    def undelivered(self) -> list[Packet]:
        return [frame for channel in self.channels.values() for frame in channel.undelivered()]

    def _on_unsent(self, channel: Channel) -> None:
        self._with_unsent[channel] = None
        self.changes.notify()

    async def _run(self, channel: Channel, order: link.Message) -> None:
        """Run one execution. Unless it was dropped, its last frame ends with exactly one `Gone`."""
        last: list[link.Message] = []
        with channel.cancel_scope:
            try:
                if not self._lease.reason:
                    last = await self._carry_out(channel, order)
            except StartFailed as failure:
                await self._lease.wait_for_pending_signal()
                last = [link.Gone(fault=failure.fault)]
            except Exception as bug:  # Its processes have been swept on the way here.
                log.exception("internal error while running an agent")
                last = [link.Gone(fault=link.internal_fault(bug))]
        if reason := self._lease.reason:
            last = [link.Gone(fault=link.halted(reason))]
        channel.finish(*last)
        del self._halt_seconds[channel]
        self.changes.notify()

    async def _carry_out(self, channel: Channel, order: link.Message) -> list[link.Message]:
        assert isinstance(order, Order)
        if self._adapt:
            order = self._adapt(order)
        if isinstance(order, link.Start):
            return [await run_agent(order, channel, self._spawn, self._lane, self._lease)]
        ran = await run_shell(order, self._spawn)
        if ran.exit_status:
            await self._lease.wait_for_pending_signal()
        return [ran, link.Gone()]
