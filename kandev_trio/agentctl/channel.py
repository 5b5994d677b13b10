"""One execution's share of the link. It outlives every connection, and the execution itself."""

from collections.abc import Callable

import trio

from kandev_trio.agentctl.spool import Spool
from kandev_trio.protocol import link
from kandev_trio.protocol.packets import START_NUMBER, Held, Packet
from kandev_trio.support.tasks import Changes, Outbox


class Channel:
    """Commands come out of it, each once, and reports go in. `on_unsent` wakes the writer."""

    def __init__(self, execution_id: str, on_unsent: Callable[["Channel"], None]) -> None:
        self.id = execution_id
        self.commands: Outbox[link.Message] = Outbox()
        self.life = trio.CancelScope()
        self._spool = Spool()
        self._obeyed = START_NUMBER
        self._on_unsent = on_unsent
        self._is_flowing = True
        self._back_pressure = True
        self._room = Changes()

    # For the execution.

    def put(self, line: bytes) -> None:
        if not self._spool.has_unsent:
            self._on_unsent(self)
        self._spool.put(line)

    def finish(self, *last: link.Message) -> None:
        """The last frame holds these, and nothing else."""
        self._spool.seal()
        self.put(b"\n".join(map(link.to_line, last)))
        self._spool.seal()

    async def room(self) -> None:
        """Back-pressure. It keeps step with a backend that listens, and else fills the spool."""
        spool = self._spool
        while self._back_pressure and (spool.is_full or (self._is_flowing and spool.has_unsent)):
            await self._room.wait()

    def lift_back_pressure(self) -> None:
        self._back_pressure = False
        self._room.notify()

    # For the connection.

    def obey(self, packet: Packet) -> None:
        if packet.number > self._obeyed:
            self._obeyed = packet.number
            for command in packet.messages():
                self.commands.put(command)

    def take(self) -> Packet | None:
        """The next frame to send, if one may be sent."""
        if not (self._is_flowing and (frame := self._spool.take())):
            return None
        self._room.notify()
        return self._packet(*frame)

    def acknowledge(self, number: int) -> None:
        self._spool.acknowledge(number)
        self._room.notify()
        self._on_unsent(self)

    def pause(self) -> Held:
        """Send nothing until `resume`, and say where it stands."""
        self._is_flowing = False
        self._room.notify()
        last = self._spool.seal()
        return Held(acknowledged=self._spool.acknowledged, last=last, obeyed=self._obeyed)

    def resume(self, after: int) -> None:
        self._spool.resume(after)
        self._is_flowing = True
        self._on_unsent(self)

    def undelivered(self) -> list[Packet]:
        return [self._packet(*frame) for frame in self._spool.unacknowledged()]

    def _packet(self, number: int, lines: bytes) -> Packet:
        return Packet(self.id, number, self._obeyed, lines)
