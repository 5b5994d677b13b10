"""A runtime: one agentctl, and the link to it, which is dialled again whenever it breaks.

There is one kind of runtime, and several `Way`s to reach one.
"""

import itertools
import logging
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, suppress
from typing import Protocol, TypeVar

import attrs
import trio
from trio.lowlevel import enable_ki_protection
from trio_websocket import ConnectionClosed, WebSocketConnection

from kandev_trio.protocol import codec, link
from kandev_trio.protocol import packets as a
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.link import Fault
from kandev_trio.protocol.operations import Operation
from kandev_trio.protocol.outcome import HALTS, Reason
from kandev_trio.protocol.packets import BEAT_SECONDS, Packet
from kandev_trio.support.tasks import Changes, Outbox, background
from kandev_trio.version import VERSION

log = logging.getLogger(__name__)
agentctl_log = logging.getLogger("kandev_trio.agentctl")

R = TypeVar("R")

MISSED_BEATS = 15
# Beyond what git is given, for a machine that still beats while its disk hangs.
_OPERATION_MINUTES = 30


@attrs.frozen
class Fate:
    """How a runtime ended. `fault` is for each execution whose own end is not among `frames`."""

    fault: Fault
    frames: Sequence[Packet] = ()


class OtherVersion(OSError):
    """The two ends cannot understand one another."""


class LinkDown(Exception):
    """An operation was not answered. It may or may not have been run."""


class Way(Protocol):
    """How one agentctl is reached, and how its end is found out."""

    is_own: bool
    """This boot's local child, whose end is an outage whatever its cause."""
    is_remote: bool

    @property
    def patience(self) -> int:
        """How many beats it may miss."""

    def dial(self) -> AbstractAsyncContextManager[WebSocketConnection]:
        """Open a connection, or raise OSError."""

    async def fate(self, problem: Exception | None, leaving: str | None) -> Fate | None:
        """The link is down. Return once it is worth another try, or else how agentctl ended.

        `leaving` is the reason that it gave, if it said that it would exit.
        """

    async def on_silence(self) -> None:
        """It has missed too many beats."""

    async def sweep(self, tag: str) -> None:
        """End all that is left of an execution whose end agentctl did not report."""


class Member(Protocol):
    """An execution, as its runtime sees it."""

    @property
    def has_said_all(self) -> bool:
        """Whether its last frame has arrived."""

    def on_attached(self, held: a.Held | None) -> None:
        """From now on packets get through. `held` is None if agentctl does not know it."""

    def on_detached(self) -> None: ...

    def on_frame(self, frame: Packet) -> None: ...

    def on_fate(self, fate: Fate) -> None: ...


class Runtime:
    """Its reader never waits for an execution, since none is sent more than its window."""

    def __init__(self, runtime_id: str, tag: str, way: Way, lease: float) -> None:
        self.id = runtime_id
        self.tag = tag
        self.way = way
        self.lease = lease
        self.members: dict[str, Member] = {}
        self.holding: a.Holding | None = None
        """What agentctl had when the link came up. None while that is down."""
        self.fate: Fate | None = None
        self.changes = Changes()
        self.was_attached = False
        self.is_dismissed = False
        """Nothing needs it any more, and it is told to exit at the next contact."""
        self.leaving: str | None = None
        """The reason that it gave, if it has said that it will exit."""
        self.packets_heard = 0
        self.silent_beats = 0
        """How many we have sent, or tried to, since it was last heard."""
        self._asks = itertools.count(1)
        self._replies: dict[int, a.Reply | None] = {}
        self._is_open = False
        self._packets: Outbox[Packet] | None = None
        self._beats_sent = self._beats_answered = self._missed_beats = 0
        self._trying = trio.CancelScope()

    def add(self, execution_id: str, member: Member) -> None:
        self.members[execution_id] = member
        if self.fate:
            member.on_fate(self.fate)
        elif self.holding and self._is_open:
            member.on_attached(None)

    def remove(self, execution_id: str) -> None:
        """agentctl kills and forgets it: now, or at the next contact."""
        if self.members.pop(execution_id, None):
            self.tell(a.Drop(execution=execution_id))
            self.changes.notify()

    def open(self) -> None:
        """Let the executions' packets flow. Until then the link only holds the lease."""
        if not self._is_open:
            self._is_open = True
            self._introduce()

    def send(self, packet: Packet) -> None:
        """It is lost if the link is down, or goes down."""
        if self._packets:
            self._packets.put(packet)

    def tell(self, message: link.Message) -> None:
        self.send(Packet.control(message))

    def beat(self) -> int:
        """Show that we live, and state the lease. Return the number that the answer will have."""
        self._beats_sent += 1
        self.tell(a.Beat(number=self._beats_sent, lease=self.lease))
        return self._beats_sent

    async def contacted(self) -> None:
        """Wait until the link is up, or never will be again."""
        await self.changes.until(lambda: self.holding or self.fate)

    async def confirm(self) -> None:
        """Wait until agentctl has had all that was sent so far, and `lease`; or has ended."""
        number = self.beat()
        await self.changes.until(lambda: self._beats_answered >= number or self.fate)

    async def stop_all(self, reason: str) -> None:
        """Tell agentctl to end everything, and exit. This works in every version of the link."""
        with suppress(OSError, ConnectionClosed):
            async with self.way.dial() as socket:
                await socket.get_message()
                await _say_stop_all(socket, reason)

    async def ask(self, operation: Operation[R]) -> R:
        """Have a machine run an operation. Raises InvalidRequest with its problem, or LinkDown."""
        number, connection = next(self._asks), self.holding
        self._replies[number] = None
        try:
            if connection:
                name = type(operation).__name__
                self.tell(a.Perform(number=number, operation=name, fields=codec.to_json(operation)))
                with trio.move_on_after(60 * _OPERATION_MINUTES):
                    await self.changes.until(
                        lambda: self._replies[number] or self.holding is not connection
                    )
        finally:
            reply = self._replies.pop(number)
            if is_unanswered := not reply and connection and self.holding is connection:
                self.tell(a.CancelOperation(number=number))
        if is_unanswered:
            raise InvalidRequest(f"it has not answered in {_OPERATION_MINUTES} minutes")
        if reply is None:
            raise LinkDown
        if reply.problem is not None:
            raise InvalidRequest(reply.problem)
        return codec.validate(
            reply.result, operation.result_type(), "its reply", allow_extra_keys=True
        )

    def dismiss(self) -> None:
        self.is_dismissed = True
        if self.holding:
            self.tell(a.StopAll(reason=Reason.BACKEND_SHUTDOWN))

    def hang_up(self) -> None:
        """Drop this connection. Another is dialled."""
        self._trying.cancel()

    def disown(self, fate: Fate) -> None:
        """Its executions wait for it no longer."""
        for member in self.members.values():
            member.on_fate(fate)

    def end(self, fate: Fate) -> None:
        """agentctl is gone, and nothing of it runs any more."""
        if self.fate is None:
            self.fate = fate
            self._trying.cancel()
            self.disown(fate)
            self.changes.notify()

    @enable_ki_protection
    async def run(self) -> None:
        """Keep the link up until agentctl has ended."""
        async with background() as nursery:
            nursery.start_soon(self._count_beats)
            while not self.fate:
                problem = await self._try_once()
                if not self.fate and (fate := await self.way.fate(problem, self.leaving)):
                    self.end(fate)

    async def _try_once(self) -> Exception | None:
        if self.way.is_remote:
            self._missed_beats = 0
        with trio.CancelScope() as self._trying:
            try:
                async with self.way.dial() as socket:
                    await self._converse(socket)
            except (OSError, ConnectionClosed) as problem:
                return problem
            except Exception as bug:  # Nothing is lost with a connection, so try another.
                log.exception("internal error on the link to runtime %s", self.id)
                return bug
        return None

    async def _converse(self, socket: WebSocketConnection) -> None:
        (greeting,) = Packet.decode(await socket.get_message()).messages()
        assert isinstance(greeting, a.Greeting)
        if greeting.version != link.VERSION:
            if self.way.is_remote:  # No sweep of ours would reach it.
                await _say_stop_all(socket, Reason.BACKEND_SHUTDOWN)
            raise OtherVersion(
                f"kandev-trio {greeting.release} there speaks link version {greeting.version}, "
                f"and {VERSION} here speaks version {link.VERSION}"
            )
        proves_life = not (self.way.is_own or self.way.is_remote)
        self._packets = packets = Outbox[Packet]()
        self.tell(a.Attach(lease=self.lease, proves_life=proves_life))
        try:
            async with background() as nursery:
                nursery.start_soon(_write, socket, packets)
                while True:
                    self._on_packet(Packet.decode(await socket.get_message()))
        finally:
            self._packets, was_up, self.holding = None, self.holding, None
            if was_up:
                for member in self.members.values():
                    member.on_detached()
                self.changes.notify()

    def _on_packet(self, packet: Packet) -> None:
        self._missed_beats = self.silent_beats = 0
        self.packets_heard += 1
        if not packet.is_control:
            if member := self.members.get(packet.execution):
                member.on_frame(packet)
            return
        for message in packet.messages():
            match message:
                case a.Holding():
                    self.holding, self.was_attached = message, True
                    self._introduce()
                    if self.is_dismissed:
                        self.dismiss()
                case a.Reply() if message.number in self._replies:
                    self._replies[message.number] = message
                case a.Beat():
                    self._beats_answered = message.number
                case a.Leaving():
                    self.leaving = (
                        message.reason if message.reason in HALTS else Reason.MACHINE_SHUTDOWN
                    )
                case a.Logged():
                    agentctl_log.log(message.level, "%s", message.text)
        self.changes.notify()

    def _introduce(self) -> None:
        if self.holding and self._is_open:
            held = self.holding.executions
            for unowned in held.keys() - self.members.keys():
                self.tell(a.Drop(execution=unowned))
            for execution_id, member in self.members.items():
                member.on_attached(held.get(execution_id))

    @enable_ki_protection
    async def _count_beats(self) -> None:
        """Count beats, not seconds: a laptop's sleep, or a stall of our own, misses only one."""
        while True:
            await trio.sleep(BEAT_SECONDS)
            self.beat()
            self._missed_beats += 1
            self.silent_beats += 1
            if self._missed_beats > self.way.patience:
                self._missed_beats = 0
                await self.way.on_silence()
                self._trying.cancel()


async def _say_stop_all(socket: WebSocketConnection, reason: str) -> None:
    with suppress(ConnectionClosed):
        await socket.send_message(Packet.control(a.StopAll(reason=reason)).encode())
        await socket.get_message()  # It hangs up.


@enable_ki_protection
async def _write(socket: WebSocketConnection, packets: Outbox[Packet]) -> None:
    with suppress(ConnectionClosed):
        async for batch in packets:
            for packet in batch:
                await socket.send_message(packet.encode())
