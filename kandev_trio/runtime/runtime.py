"""A runtime: one agentctl, and the link to it, which is dialled again whenever it breaks."""

import itertools
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from math import inf
from typing import Literal, Protocol, TypeVar

import attrs
import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.protocol import codec, link
from kandev_trio.protocol import packets as a
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.link import Fault
from kandev_trio.protocol.operations import Operation
from kandev_trio.protocol.outcome import HALTS, Reason
from kandev_trio.protocol.packets import BEAT_SECONDS, Packet
from kandev_trio.protocol.records import Placement
from kandev_trio.protocol.requests import sendable_environment
from kandev_trio.support.tasks import Changes, Outbox, background
from kandev_trio.support.websocket import Closed
from kandev_trio.version import VERSION

log = logging.getLogger(__name__)
agentctl_log = logging.getLogger("kandev_trio.agentctl")

R = TypeVar("R")

MISSED_BEATS = 15
# Beyond what git is given, for a machine that still beats while its disk hangs.
_OPERATION_MINUTES = 30


@attrs.frozen
class Exit:
    """How a runtime ended. `fault` is for each execution whose own end is not among `frames`."""

    fault: Fault
    frames: Sequence[Packet] = ()


class OtherVersion(OSError):
    """The two ends cannot understand one another."""


class LinkDown(Exception):
    """An operation was not answered. It may or may not have been run."""


class Socket(Protocol):
    """As much of a WebSocket as the link needs. Both methods raise Closed."""

    async def get_message(self) -> bytes: ...

    async def send_message(self, message: bytes) -> None: ...


class Transport(ABC):
    """How one agentctl is reached, watched and stopped. The defaults suit one on this machine."""

    proves_life = False
    """An open connection tells agentctl that we live, even if we miss beats."""
    is_independent = False
    """Its agents work on through a broken link, or a power cut here."""
    stop_seconds = inf
    """How long `stop` may take at the end of a boot, if it does not bound itself."""

    def __init__(self, runtime_id: str, tag: str, lease: float) -> None:
        self.runtime = AgentRuntime(runtime_id, tag, self, lease)

    # The link.

    @abstractmethod
    def dial(self) -> AbstractAsyncContextManager[Socket]:
        """Open a connection, or raise OSError."""

    @abstractmethod
    async def after_disconnect(self, problem: Exception | None) -> Exit | None:
        """The link is down. Return once it is worth another try, or else how agentctl ended."""

    @property
    def patience(self) -> int:
        """How many beats agentctl may miss."""
        return MISSED_BEATS

    @abstractmethod
    async def on_silence(self) -> None:
        """It has missed too many beats. The connection is dropped after this."""

    async def run_link(self) -> None:
        """Keep the link up until agentctl has ended. An exception here ends the boot."""
        await self.runtime.run()

    # Its executions.

    def environment(self, agent: Agent, given: Mapping[str, str] | None) -> Mapping[str, str]:
        """The variables to send with an order to start. `given` are the client's, if any."""
        return agent.environment(sendable_environment(os.environ) if given is None else given)

    def placement(self, *, has_client_environment: bool) -> Placement:
        whose: Literal["client", "daemon"] = "client" if has_client_environment else "daemon"
        return Placement(runtime=self.runtime.id, environment=whose)

    def read_frame(self, lines: bytes) -> list[link.Message | link.Encoded]:
        """The items of an execution's frame. Raises FaultError if it cannot be trusted."""
        return list(link.read_frame(lines))

    async def explain_halt(self, fault: Fault) -> Fault:
        """agentctl has halted an execution, and knows only that it was signalled. Say why."""
        return fault

    @property
    def is_awaited(self) -> bool:
        """Whether a session has given up an agent there, and still wants what it has said."""
        return False

    @abstractmethod
    async def sweep(self, tag: str) -> None:
        """End all that is left of an execution whose end agentctl did not report."""

    # Its life, which `manager.Runtimes` leads.

    def held(self) -> AbstractAsyncContextManager[None]:
        """A block around the runtime's whole life, for whatever the transport owns."""
        return nullcontext()

    @property
    def is_reserved(self) -> bool:
        """Whether it is to stay although nothing runs on it."""
        return False

    @property
    def linger_seconds(self) -> float:
        """How long to keep it after its last use, in case of another."""
        return 0

    @abstractmethod
    async def extend_lease(self, seconds: float, *, store_token: bool) -> None:
        """Get ready to outlive this boot by so long. Raises Unavailable or StoreError."""

    @abstractmethod
    def restore_lease(self) -> None:
        """Undo `extend_lease`."""

    def leave_running(self) -> bool:
        """Leave agentctl to the next boot. False if that cannot be done, and it must be stopped."""
        return True

    @abstractmethod
    async def stop(self) -> None:
        """End agentctl and all that it runs."""


class Member(Protocol):
    """An execution, as its runtime sees it."""

    @property
    def has_last_frame(self) -> bool:
        """Whether its last frame has arrived."""

    def on_attached(self, held: a.Held | None) -> None:
        """From now on packets get through. `held` is None if agentctl does not know it."""

    def on_detached(self) -> None: ...

    def on_frame(self, frame: Packet) -> None: ...

    def on_exit(self, how: Exit) -> None: ...


class AgentRuntime:
    """Keeps the link up, and routes its packets to and from the executions.

    Its reader never waits for an execution, since agentctl sends none more than its window. So one
    agent's flood delays no other, nor the beats.
    """

    def __init__(self, runtime_id: str, tag: str, transport: Transport, lease: float) -> None:
        self.id = runtime_id
        self.tag = tag
        self.transport = transport
        self.lease = lease
        self.members: dict[str, Member] = {}
        self.holding: a.Holding | None = None
        """What agentctl had when the link came up. None while that is down."""
        self.exit: Exit | None = None
        self.changes = Changes()
        self.was_attached = False
        self.is_dismissed = False
        """Nothing needs it any more, and it is told to exit at the next contact."""
        self.keeps_late_frames = False
        """It was dismissed with frames that are awaited, and so will write them to a file."""
        self.is_gone = False
        """It has ended, though `exit` may not say how yet."""
        self.leaving: Reason | None = None
        """The reason that it gave, if it has said that it will exit."""
        self.packets_heard = 0
        self.silent_beats = 0
        """How many we have sent, or tried to, since it was last heard."""
        self.missed_beats = 0
        """The same, but only those that count against the transport's `patience`."""
        self._operations = itertools.count(1)
        self._replies: dict[int, a.Reply | None] = {}
        self._packets: Outbox[Packet] | None = None
        self._beats_sent = self._beats_answered = 0
        self._connection = trio.CancelScope()

    @property
    def is_usable(self) -> bool:
        return not (self.exit or self.is_gone or self.is_dismissed)

    def add(self, execution_id: str, member: Member) -> None:
        """Add an execution. One that an earlier boot started must be here before `run` begins."""
        self.members[execution_id] = member
        if self.exit:
            member.on_exit(self.exit)
        elif self.holding:
            member.on_attached(None)

    def remove(self, execution_id: str) -> None:
        """agentctl kills and forgets it: now, or at the next contact."""
        if self.members.pop(execution_id, None):
            self.tell(a.Drop(execution=execution_id))
            self.changes.notify()

    def send(self, packet: Packet) -> None:
        """Queue a packet. It is lost if the link is down, or goes down."""
        if self._packets:
            self._packets.put(packet)

    def tell(self, message: link.Message) -> None:
        self.send(Packet.control(message))

    def beat(self) -> int:
        """Show that we live, and state the lease. Return the number that the answer will have."""
        self._beats_sent += 1
        self.tell(a.Beat(number=self._beats_sent, lease=self.lease))
        return self._beats_sent

    @property
    def is_linked(self) -> bool:
        """Whether its link is up now."""
        return self.holding is not None

    async def contacted(self) -> None:
        """Wait until the link is up, or never will be again."""
        await self.changes.until(lambda: self.holding or self.exit)

    async def confirm(self) -> None:
        """Wait until agentctl has had all that was sent so far, and `lease`; or has ended."""
        number = self.beat()
        await self.changes.until(lambda: self._beats_answered >= number or self.exit)

    async def call(self, operation: Operation[R]) -> R:
        """Have agentctl run an operation. Raises InvalidRequest with its problem, or LinkDown."""
        number, connection = next(self._operations), self.holding
        if connection is None:
            raise LinkDown
        name, self._replies[number] = type(operation).__name__, None
        self.tell(a.Perform(number=number, operation=name, fields=codec.to_json(operation)))
        try:
            with trio.move_on_after(60 * _OPERATION_MINUTES):
                await self.changes.until(
                    lambda: self._replies[number] or self.holding is not connection
                )
        finally:
            reply = self._replies.pop(number)
            if is_unanswered := not reply and self.holding is connection:
                self.tell(a.CancelOperation(number=number))
        if is_unanswered:
            raise InvalidRequest(f"it has not answered in {_OPERATION_MINUTES} minutes")
        if reply is None:
            raise LinkDown
        if reply.problem is not None:
            raise InvalidRequest(reply.problem)
        result_type = operation.result_type()
        return codec.validate(reply.result, result_type, "its reply", allow_extra_keys=True)

    async def stop_all(self) -> None:
        """Tell agentctl to end everything, and exit. This works in every version of the link."""
        with suppress(OSError):
            async with self.transport.dial() as socket:
                await socket.get_message()
                await _say_stop_all(socket)

    def dismiss(self) -> None:
        """As `stop_all`, over the link that `run` keeps: now, or at the next contact."""
        self.is_dismissed = True
        if self.holding:
            self.tell(a.StopAll(reason=Reason.BACKEND_SHUTDOWN))

    def hang_up(self) -> None:
        """Drop this connection. Another is dialled."""
        self._connection.cancel()

    def disown(self, how: Exit) -> None:
        """Tell its executions to wait for it no longer, whether or not it has really ended."""
        for member in self.members.values():
            member.on_exit(how)

    def end(self, how: Exit) -> None:
        """agentctl is gone, and nothing of it runs any more."""
        if self.exit is None:
            self.exit = how
            self.hang_up()
            self.disown(how)
            self.changes.notify()

    @enable_ki_protection
    async def run(self) -> None:
        """Keep the link up until agentctl has ended."""
        async with background() as nursery:
            nursery.start_soon(self._count_beats)
            while not self.exit:
                problem = await self._connect_once()
                if not self.exit and (how := await self.transport.after_disconnect(problem)):
                    self.end(how)

    async def _connect_once(self) -> Exception | None:
        with trio.CancelScope() as self._connection:
            try:
                async with self.transport.dial() as socket:
                    await self._greet(socket)
                    await self._converse(socket)
            except OSError as problem:
                return problem
            except Exception as bug:  # Nothing is lost with a connection, so try another.
                log.exception("internal error on the link to runtime %s", self.id)
                return bug
        return None

    async def _greet(self, socket: Socket) -> None:
        (greeting,) = Packet.decode(await socket.get_message()).messages()
        assert isinstance(greeting, a.Greeting)
        if greeting.version != link.VERSION:
            await _say_stop_all(socket)  # Its agents would work on with nobody to hear them.
            raise OtherVersion(
                f"kandev-trio {greeting.release} there speaks link version {greeting.version}, "
                f"and {VERSION} here speaks version {link.VERSION}"
            )

    async def _converse(self, socket: Socket) -> None:
        self._packets = packets = Outbox[Packet]()
        self.tell(a.Attach(lease=self.lease, proves_life=self.transport.proves_life))
        try:
            async with background() as nursery:
                nursery.start_soon(_write, socket, packets)
                while True:
                    message = await socket.get_message()
                    try:
                        self._on_packet(Packet.decode(message))
                    except OSError as bug:  # This does no I/O. It must not pass for a broken link.
                        raise RuntimeError("cannot act on a packet") from bug
        finally:
            self._packets, was_up, self.holding = None, self.holding, None
            if was_up:
                for member in self.members.values():
                    member.on_detached()
                self.changes.notify()

    def _on_packet(self, packet: Packet) -> None:
        self.missed_beats = self.silent_beats = 0
        self.packets_heard += 1
        if not packet.is_control:
            if member := self.members.get(packet.execution):
                member.on_frame(packet)
            return
        for message in packet.messages():
            match message:
                case a.Holding():
                    self._on_attached(message)
                case a.Reply() if message.number in self._replies:
                    self._replies[message.number] = message
                case a.Beat():
                    self._beats_answered = message.number
                case a.Leaving():
                    is_known = message.reason in HALTS
                    self.leaving = Reason(message.reason) if is_known else Reason.MACHINE_SHUTDOWN
                case a.Logged():
                    agentctl_log.log(message.level, "%s", message.text)
        self.changes.notify()

    def _on_attached(self, holding: a.Holding) -> None:
        self.holding, self.was_attached = holding, True
        # `Drop` would discard its frames. A dismissal ends every agent too, and saves them.
        self.keeps_late_frames = self.is_dismissed and self.transport.is_awaited
        if not self.keeps_late_frames:
            for unowned in holding.executions.keys() - self.members.keys():
                self.tell(a.Drop(execution=unowned))
        for execution_id, member in self.members.items():
            member.on_attached(holding.executions.get(execution_id))
        if self.is_dismissed:
            self.dismiss()

    @enable_ki_protection
    async def _count_beats(self) -> None:
        """Count beats, not seconds: a laptop's sleep, or a stall of our own, misses only one."""
        while True:
            await trio.sleep(BEAT_SECONDS)
            self.beat()
            self.missed_beats += 1
            self.silent_beats += 1
            if self.missed_beats > self.transport.patience:
                self.missed_beats = 0
                await self.transport.on_silence()
                self.hang_up()


async def _say_stop_all(socket: Socket) -> None:
    with suppress(Closed):
        await socket.send_message(
            Packet.control(a.StopAll(reason=Reason.BACKEND_SHUTDOWN)).encode()
        )
        await socket.get_message()  # It hangs up.


@enable_ki_protection
async def _write(socket: Socket, packets: Outbox[Packet]) -> None:
    with suppress(Closed):
        async for batch in packets:
            for packet in batch:
                await socket.send_message(packet.encode())
