"""All that runs under this agentctl. Each execution is a task, and no connection owns it."""

import logging
from collections.abc import Callable

import trio

from kandev_trio.agentctl.channel import Channel
from kandev_trio.agentctl.command import run_shell
from kandev_trio.agentctl.handler import Handler
from kandev_trio.agentctl.lease import Lease
from kandev_trio.agentctl.reaper import Reaper
from kandev_trio.protocol import link
from kandev_trio.protocol.packets import START_NUMBER, Held, Packet
from kandev_trio.support.tasks import BulkLane, Changes

log = logging.getLogger(__name__)

# Slurm and systemd send SIGKILL some seconds after SIGTERM.
_HALT_SECONDS = 2.5


class Executions:
    """An execution is here from its first command until the backend drops it."""

    def __init__(
        self,
        nursery: trio.Nursery,
        reaper: Reaper,
        lease: Lease,
        adapt: Callable[[link.Message], link.Message] | None,
    ) -> None:
        self._adapt = adapt
        self.channels: dict[str, Channel] = {}
        self.changes = Changes()
        """Notified when a frame may be ready to send, and when an execution ends."""
        self._nursery = nursery
        self._reaper = reaper
        self._lease = lease
        self._lane = BulkLane()
        self._running: set[Channel] = set()
        self._with_unsent: dict[Channel, None] = {}

    def obey(self, packet: Packet) -> None:
        if channel := self.channels.get(packet.execution):
            channel.obey(packet)
        elif packet.number == START_NUMBER:
            (order,) = packet.messages()
            channel = self.channels[packet.execution] = Channel(packet.execution, self._on_unsent)
            self._running.add(channel)
            self._nursery.start_soon(self._run, channel, order)

    def drop(self, execution_id: str) -> None:
        if channel := self.channels.pop(execution_id, None):
            channel.pause()
            channel.life.cancel()
            self.changes.notify()

    def pause(self) -> dict[str, Held]:
        return {channel.id: channel.pause() for channel in self.channels.values()}

    def next_frame(self) -> Packet | None:
        """The executions take turns."""
        while self._with_unsent:
            del self._with_unsent[channel := next(iter(self._with_unsent))]
            if frame := channel.take():
                self._with_unsent[channel] = None
                return frame
        return None

    async def halted(self) -> None:
        """The lease has ended, which each execution sees for itself. Wait until all are gone."""
        for channel in self._running:
            channel.life.relative_deadline = _HALT_SECONDS
        with trio.move_on_after(2 * _HALT_SECONDS):
            await self.changes.until(lambda: not self._running)

    def undelivered(self) -> list[Packet]:
        return [frame for channel in self.channels.values() for frame in channel.undelivered()]

    def _on_unsent(self, channel: Channel) -> None:
        self._with_unsent[channel] = None
        self.changes.notify()

    async def _run(self, channel: Channel, order: link.Message) -> None:
        last: list[link.Message] = []
        with channel.life:
            try:
                if not self._lease.reason:
                    last = await self._carry_out(channel, order)
            except Exception as bug:  # Its processes have been swept on the way here.
                log.exception("internal error while running an agent")
                last = [link.Gone(fault=link.internal_fault(bug))]
        if reason := self._lease.reason:
            last = [link.Gone(fault=link.halted(reason))]
        channel.finish(*last)
        self._running.remove(channel)
        self.changes.notify()

    async def _carry_out(self, channel: Channel, order: link.Message) -> list[link.Message]:
        order = self._adapt(order) if self._adapt else order
        if isinstance(order, link.Run):
            return await run_shell(order, self._reaper, self._lease)
        assert isinstance(order, link.Start)
        return [await Handler(order, channel, self._reaper, self._lane, self._lease).run()]
