"""One execution's frames in agentctl, from when they are written until they are acknowledged."""

from collections import deque

from kandev_trio.protocol.limits import KIB
from kandev_trio.protocol.packets import WINDOW_BYTES, weight

SPOOL_BYTES = 8 * KIB * KIB
_FRAME_BYTES = 128 * KIB


class Spool:
    """Frames are numbered from 1. Nothing is ever shed: whoever fills it must wait."""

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
        """Lines gather until they can be sent, so a long gap makes few frames."""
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
        """The next frame to send, with its number, if there is one and the window is open."""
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
        """A new connection has the frames up to this number, and gets all the others."""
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
