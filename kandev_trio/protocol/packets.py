"""The link: one WebSocket for all of a runtime's executions, which can be picked up again.

agentctl speaks first, with `Greeting`. The backend answers `StopAll`, or else `Attach`, and gets
`Holding`. From then on each packet is a control message, a command or a frame.

Both directions are numbered for each execution, so a break at any byte loses and doubles nothing.
agentctl holds a frame until it is acknowledged (`spool`), and the backend a command until a frame
says that it was obeyed. `Greeting`, `StopAll` and the form of a packet are the same in every
version, so that any release can end any agentctl.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from io import BytesIO
from typing import NamedTuple

import attrs

from kandev_trio.protocol import link
from kandev_trio.protocol.limits import KIB
from kandev_trio.protocol.link import Message
from kandev_trio.protocol.sandbox import HostRules
from kandev_trio.protocol.values import Json, evolve, value

BEAT_SECONDS = 1.0
START_NUMBER = 1
"""The command number of the `Start` or `Run` with which an execution begins."""
_CONTROL = "-"

Environments = Mapping[str, Mapping[str, str] | None]


class Packet(NamedTuple):
    """One WebSocket message. In a frame, `obeyed` is the number of the latest command."""

    execution: str
    number: int
    obeyed: int
    lines: bytes

    @classmethod
    def control(cls, *messages: Message) -> "Packet":
        return cls(_CONTROL, 0, 0, b"\n".join(map(link.to_line, messages)))

    @classmethod
    def decode(cls, data: bytes) -> "Packet":
        """Parse a WebSocket message, or raise ValueError if it is not a packet."""
        header, _, lines = data.partition(b"\n")
        execution, number, obeyed = header.split(b" ")
        return cls(execution.decode(), int(number), int(obeyed), lines)

    @property
    def is_control(self) -> bool:
        return self.execution == _CONTROL

    def encode(self) -> bytes:
        return b"%s %d %d\n%s" % (self.execution.encode(), self.number, self.obeyed, self.lines)

    def messages(self) -> list[Message]:
        """Decode the packet's messages, skipping any of a kind that only a later release knows."""
        return [item for item in link.read_frame(self.lines) if isinstance(item, Message)]


# From agentctl.


@value
class Greeting(Message):
    version: int
    release: str


@value
class Held:
    """Where one execution stands. agentctl has the frames after `acknowledged`, up to `last`."""

    acknowledged: int
    last: int
    obeyed: int


@value
class Holding(Message):
    executions: Mapping[str, Held]
    environments: Environments = attrs.field(factory=dict, repr=False)


@value
class Leaving(Message):
    """agentctl is halting every execution, and will exit."""

    reason: str


@value
class Logged(Message):
    level: int
    text: str


@value
class Reply(Message):
    """To the `Perform` with this number. With a `problem`, there is no `result`."""

    number: int
    result: Json = attrs.field(default=None, repr=False)
    problem: str | None = None


# From the backend.


@value
class StopAll(Message):
    reason: str


@value
class Attach(Message):
    """Take over from any earlier connection."""

    lease: float
    proves_life: bool = False
    """Both ends are on one machine, so the backend lives for as long as the connection is open."""


@value
class Resume(Message):
    """Send this execution's frames, from the one after this number."""

    execution: str
    after: int


@value
class Acknowledge(Message):
    """The frames up to this number are stored."""

    execution: str
    number: int


@value
class Drop(Message):
    """Forget this execution, and kill whatever is left of it."""

    execution: str


@value
class SetHostRules(Message):
    """Replace the rules of an execution's sandbox. It is sent again after each break."""

    execution: str
    rules: HostRules


@value
class Remember(Message):
    """Hold clients' environments, by session, for the next boot. They must never be on a disk."""

    environments: Environments = attrs.field(repr=False)


@value
class Perform(Message):
    """Run one of the `operations`. It ends with the connection."""

    number: int
    operation: str
    fields: Json = attrs.field(repr=False)


@value
class CancelOperation(Message):
    """Nobody waits for the `Perform` with this number any more, so end its operation."""

    number: int


@value
class Beat(Message):
    """agentctl sends it back, once it has taken up this lease."""

    number: int
    lease: float


@attrs.frozen
class Command:
    """A message for an execution, with its number. One that is not above the last is a repeat."""

    number: int
    message: Message


def has_gap(held: Held, *, frames: int, commands: int) -> bool:
    """Whether agentctl is ahead of a backend with these counts, as it is after a power cut."""
    return held.acknowledged > frames or held.obeyed > commands


def to_resend(unconfirmed: Sequence[Command], obeyed: int) -> list[Command]:
    """The commands that have not arrived. A cancel voids the prompt and approvals before it."""
    resent: list[Command] = []
    cancelled = False
    for command in reversed(unconfirmed):
        if command.number <= obeyed:
            break
        match message := command.message:
            case link.Cancel() | link.Stop():
                cancelled = True
            case link.Prompt() if cancelled:
                message = link.Skip()
            case link.Permit() if cancelled:
                message = evolve(message, option_id=None)
        resent.append(Command(command.number, message))
    return resent[::-1]


@attrs.frozen
class Leftovers:
    """What an agentctl had not delivered when it had to exit. It leaves this in a file.

    Files of earlier link versions are read too. An upgrade stops the old agentctl, and its file is
    then the only record of what its agents said while no daemon ran.
    """

    reason: str
    frames: Sequence[Packet] = ()

    def encode(self) -> Iterator[bytes]:
        header = Packet.control(
            Greeting(version=link.VERSION, release=""), Leaving(reason=self.reason)
        )
        for packet in (header, *self.frames):
            data = packet.encode()
            yield b"%d\n%s" % (len(data), data)

    @classmethod
    def decode(cls, data: bytes) -> "Leftovers":
        """Raises ValueError if it is damaged, or of a later version."""
        header, *frames = _packets(BytesIO(data))
        match header.messages():
            case [Greeting(version=version), Leaving(reason=reason)] if version <= link.VERSION:
                return cls(reason, frames)
        raise ValueError("it is of a later version of the link")


def _packets(file: BytesIO) -> Iterable[Packet]:
    while line := file.readline():
        if len(data := file.read(int(line))) < int(line):
            raise ValueError("it is cut short")
        yield Packet.decode(data)


WINDOW_BYTES = 384 * KIB
"""No more is sent unacknowledged, so that one agent's flood cannot fill the link for all."""

ACKNOWLEDGE_BYTES = WINDOW_BYTES // 4

_LEAST_WEIGHT = WINDOW_BYTES // 16


def weight(frame: bytes) -> int:
    """Its share of the window. However small, a frame costs a commit, so few may be on their way.

    When the backend lags, lines thus gather into larger frames, and no queue grows on the link.
    """
    return max(len(frame), _LEAST_WEIGHT)


@value
class DetachedStart:
    """All that a machine's agentctl is told as it starts. None of it is secret."""

    runtime: str
    tag: str
    token_hash: str
    lease: float
    folder: str | None
    asks_login_shell: bool = False
    """It was started by no login, as under sshd, and so must ask for the user's `PATH`."""
    has_ssh_agent: bool = False


MOST_FRAMES_UNREAD = 256
"""Far more than an agentctl sends before it is acknowledged."""
