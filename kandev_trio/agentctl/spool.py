"""Holds an execution's reports, from when they are written until the backend has stored them.

A report is one line. Lines gather into numbered frames, and each frame is unsent, then sent, and
then acknowledged and forgotten. `Spool` is that bookkeeping, with no waiting. `Channel` adds the
commands that go the other way, and the back-pressure.
"""

from collections import deque
from collections.abc import Callable

import trio

from kandev_trio.protocol import link
from kandev_trio.protocol.limits import KIB
from kandev_trio.protocol.packets import START_NUMBER, WINDOW_BYTES, Held, Packet, weight
from kandev_trio.protocol.sandbox import HostRules
from kandev_trio.support.tasks import Changes, Outbox

SPOOL_BYTES = 8 * KIB * KIB
_FRAME_BYTES = 128 * KIB


class Spool:
    """One execution's frames, numbered from 1. Nothing is ever shed: whoever fills it must wait.

    The frames up to `acknowledged` are gone. `_sent` has the next ones, and `_unsent` the rest.
    """

    def __init__(self) -> None:
        self.acknowledged = 0
        self._sent: deque[bytes] = deque()
        self._unsent: deque[bytes] = deque()
        self._lines: list[bytes] = []
        self._line_bytes = self._sent_bytes = self._frame_bytes = 0

    @property
    def is_full(self) -> bool:
        return self._frame_bytes + self._line_bytes >= SPOOL_BYTES

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent or self._lines)

    def put(self, line: bytes) -> None:
        """Add a line. Lines gather until they can be sent, so a long gap makes few frames."""
        self._lines.append(line)
        self._line_bytes += len(line) + 1
        if self._line_bytes >= _FRAME_BYTES:
            self.seal()

    def seal(self) -> int:
        """End the frame that is being gathered, and return the number of the last frame."""
        if self._lines:
            self._unsent.append(frame := b"\n".join(self._lines))
            self._frame_bytes += len(frame)
            self._lines, self._line_bytes = [], 0
        return self.acknowledged + len(self._sent) + len(self._unsent)

    def take(self) -> tuple[int, bytes] | None:
        """Return the next frame with its number, if there is one and the window has room."""
        if self._sent_bytes >= WINDOW_BYTES or not self.has_unsent:
            return None
        if not self._unsent:
            self.seal()
        return self._advance()

    def acknowledge(self, number: int) -> None:
        while self._sent and self.acknowledged < number:
            frame = self._sent.popleft()
            self._sent_bytes -= weight(frame)
            self._frame_bytes -= len(frame)
            self.acknowledged += 1

    def resume(self, after: int) -> None:
        """Start again for a new connection, whose backend has the frames up to `after`."""
        self._unsent.extendleft(reversed(self._sent))
        self._sent, self._sent_bytes = deque(), 0
        while self._unsent and self.acknowledged + len(self._sent) < after:
            self._advance()

    def unacknowledged(self) -> list[tuple[int, bytes]]:
        self.seal()
        return list(enumerate((*self._sent, *self._unsent), self.acknowledged + 1))

    def _advance(self) -> tuple[int, bytes]:
        self._sent.append(frame := self._unsent.popleft())
        self._sent_bytes += weight(frame)
        return self.acknowledged + len(self._sent), frame


class Channel:
    """One execution's share of the link. It outlives every connection, and the execution's task.

    Commands come out of `commands`, each once however often it is resent. Reports go in by `put`.
    `on_unsent` is called whenever `take` may have something new.
    """

    def __init__(self, execution_id: str, on_unsent: Callable[["Channel"], None]) -> None:
        self.id = execution_id
        self.commands: Outbox[link.Message] = Outbox()
        self.cancel_scope = trio.CancelScope()
        """The scope in which the execution's task runs."""
        self.host_rules: HostRules | None = None
        """For its sandbox, if they have changed since the order to start."""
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
        """Add the last frame, which holds these messages and nothing else."""
        self._spool.seal()
        self.put(b"\n".join(map(link.to_line, last)))
        self._spool.seal()

    async def wait_for_room(self) -> None:
        """Wait until the execution may report more. If it may already, this is not a checkpoint.

        While a backend listens, the agent keeps step with it, so that a cancel does not wait behind
        megabytes of output. While none does, the agent works on until the spool is full.
        """
        spool = self._spool
        while self._back_pressure and (spool.is_full or (self._is_flowing and spool.has_unsent)):
            await self._room.wait()

    def lift_back_pressure(self) -> None:
        """Let an agent that is being stopped say the rest, whether or not anybody listens."""
        self._back_pressure = False
        self._room.notify()

    # For the connection.

    def obey(self, packet: Packet) -> None:
        if packet.number > self._obeyed:
            self._obeyed = packet.number
            for command in packet.messages():
                self.commands.put(command)

    def take(self) -> Packet | None:
        """Return the next frame to send, if one may be sent."""
        if not (self._is_flowing and (frame := self._spool.take())):
            return None
        self._room.notify()
        return self._packet(*frame)

    def acknowledge(self, number: int) -> None:
        self._spool.acknowledge(number)
        self._room.notify()
        self._on_unsent(self)

    def pause(self) -> Held:
        """Send nothing until `resume`, and return the numbers that a backend needs to resume."""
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
