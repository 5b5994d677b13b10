"""agentctl's task tree, its executions, and its end of the link.

`serve` is the tree. It lasts as long as the lease, and is left from the inside out: agentctl
stops listening, closes its connections, kills its executions, and sweeps its orphans.
"""

import itertools
import logging
import os
import signal
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import attrs
import orjson
import trio

from kandev_trio.agentctl.children import open_reaper, run_shell
from kandev_trio.agentctl.faults import StartFailed
from kandev_trio.agentctl.handler import run_agent
from kandev_trio.agentctl.lease import Lease
from kandev_trio.agentctl.spool import Channel
from kandev_trio.protocol import link, packets
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.packets import START_NUMBER, Held, Packet
from kandev_trio.support import websocket
from kandev_trio.support.acceptor import Acceptor
from kandev_trio.support.files import replace_privately
from kandev_trio.support.processes import Spawn
from kandev_trio.support.tasks import BulkLane, Changes, background
from kandev_trio.support.websocket import Closed, WebSocket
from kandev_trio.version import VERSION

log = logging.getLogger(__name__)

# For the sweep. A spawn needs more than this, so a link is still taken, and told why it fails.
_RESERVED_DESCRIPTORS = 8
_DELIVERY_SECONDS = 1.0
_LOG_LINES_HELD = 200
# After this long, the agents no longer keep step with a backend that may be out of reach.
_SILENT_SECONDS = 15
# Slurm and systemd send SIGKILL some seconds after SIGTERM.
_HALT_SECONDS = 2.5

Order = link.Start | link.Run
"""The command with which an execution begins."""

_Perform = Callable[[packets.Perform, Spawn], Awaitable[packets.Reply]]


async def serve_parent(token: str, leftovers: Path) -> None:
    """Serve the backend that holds the other end of our stdin. The port goes to stdout."""
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    lease = Lease(0, has_lifeline=True)
    async with background() as nursery:
        nursery.start_soon(_watch_lifeline, lease)
        with suppress(BrokenPipeError):  # The backend may be shutting down already.
            os.write(sys.stdout.fileno(), b"%d\n" % listener.socket.getsockname()[1])
        await serve(listener, websocket.hash_of(token.encode()), lease, leftovers)


async def _watch_lifeline(lease: Lease) -> None:
    """The kernel closes our stdin when the backend dies, even by SIGKILL."""
    async with trio.lowlevel.FdStream(os.dup(sys.stdin.fileno())) as lifeline:
        while await lifeline.receive_some():
            pass
    lease.lose_lifeline()


async def serve(
    listener: trio.SocketListener,
    token_hash: str,
    lease: Lease,
    leftovers: Path,
    adapt: Callable[[Order], Order] = lambda order: order,
    perform: _Perform | None = None,
) -> None:
    """Run until the lease ends. What could not be delivered by then is written to `leftovers`.

    `adapt` and `perform` are given only on another machine than the backend's. See `ThisMachine`.
    """
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        # Not a signal receiver: the reason must be set before any task sees an agent die of it.
        signal.signal(number, lambda *_: lease.end(Reason.MACHINE_SHUTDOWN))
    async with open_reaper() as spawn, background() as running, background() as connections:
        executions = _ExecutionTable(running, spawn, lease, adapt)
        server = _LinkServer(token_hash, executions, lease, spawn, perform)
        logging.basicConfig(
            level=logging.INFO, format="%(message)s", handlers=[_LogToBackend(server, lease)]
        )
        acceptor = Acceptor(listener, server.serve, reserve=_RESERVED_DESCRIPTORS)
        async with listener, background() as accepting:
            accepting.start_soon(acceptor.accept_into, connections)
            reason = await lease.run()
        if lease.must_report:
            server.send(packets.Leaving(reason=reason))
            await executions.halt()
            with trio.move_on_after(_DELIVERY_SECONDS):
                await executions.changes.until(lambda: not server.is_delivering)
            # At home the file is written even with no frames: it tells the next boot why we left.
            is_local = perform is None
            if executions.channels or is_local:
                _write_leftovers(packets.Leftovers(reason, executions.undelivered()), leftovers)


def _write_leftovers(leftovers: packets.Leftovers, path: Path) -> None:
    """This blocks, which delays nobody now, and works even where no thread can start."""
    with suppress(OSError):  # The next boot then knows only that we are gone.
        path.parent.parent.mkdir(exist_ok=True)
        replace_privately(path, leftovers.encode())


# Executions.


@attrs.define(eq=False, repr=False)
class _ExecutionTable:
    """Starts executions, routes commands to them, and picks the next frame to send.

    An execution is one agent or one shell command, and one task. No connection owns those tasks,
    which is why agents work on while the backend is away.

    A channel outlives its task: it stays until the backend has stored its last frame and drops it.
    """

    _nursery: trio.Nursery
    _spawn: Spawn
    _lease: Lease
    _adapt: Callable[[Order], Order]
    channels: dict[str, Channel] = attrs.Factory(dict)
    changes: Changes = attrs.Factory(Changes)
    """Notified when a frame may be ready to send, and when an execution ends."""
    _lane: BulkLane = attrs.Factory(BulkLane)
    _running: dict[Channel, link.Message] = attrs.Factory(dict)
    """Each execution whose task still runs, with the order that started it."""
    _with_unsent: dict[Channel, None] = attrs.Factory(dict)

    def obey(self, packet: Packet) -> None:
        """Pass a command to its execution, or start one. A command for a dropped one is ignored."""
        if channel := self.channels.get(packet.execution):
            channel.obey(packet)
        elif packet.number == START_NUMBER:
            (order,) = packet.messages()
            channel = self.channels[packet.execution] = Channel(packet.execution, self._on_unsent)
            self._running[channel] = order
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
        for channel, order in self._running.items():
            if isinstance(order, link.Start):
                channel.cancel_scope.relative_deadline = _HALT_SECONDS
            else:
                channel.cancel_scope.cancel()
        with trio.move_on_after(2 * _HALT_SECONDS):
            await self.changes.until(lambda: not self._running)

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
        del self._running[channel]
        self.changes.notify()

    async def _carry_out(self, channel: Channel, order: link.Message) -> list[link.Message]:
        assert isinstance(order, Order)
        order = self._adapt(order)
        if isinstance(order, link.Start):
            return [await run_agent(order, channel, self._spawn, self._lane, self._lease)]
        ran = await run_shell(order, self._spawn, lambda: channel.host_rules)
        if ran.exit_status:
            await self._lease.wait_for_pending_signal()
        return [ran, link.Gone()]


# The link.


@attrs.define(eq=False, repr=False)
class _AttachedBackend:
    """What belongs to one attached connection, and is lost with it."""

    socket: WebSocket
    scope: trio.CancelScope = attrs.field(factory=trio.CancelScope)
    outgoing: deque[link.Message] = attrs.field(factory=deque)
    """Control messages. Each stays here until it has been sent."""
    operations: dict[int, trio.CancelScope] = attrs.field(factory=dict)


@attrs.define(eq=False, repr=False)
class _LinkServer:
    """Serves the backends' connections. At most one is attached, and only it moves executions.

    A broken connection can look alive for minutes, so a newer one that attaches cancels it.
    """

    _token_hash: str
    _executions: _ExecutionTable
    _lease: Lease
    _spawn: Spawn
    _perform: _Perform | None
    _numbers: Iterator[int] = attrs.Factory(lambda: itertools.count(1))
    _newest: int = 0
    """The number of the newest connection that has attached."""
    _attached: _AttachedBackend | None = None
    _log: deque[packets.Logged] = attrs.Factory(lambda: deque(maxlen=_LOG_LINES_HELD))
    _environments: dict[str, Mapping[str, str] | None] = attrs.Factory(dict)

    @property
    def is_delivering(self) -> bool:
        """Whether a backend is attached that has yet to get a message or to drop an execution."""
        if self._attached is None:
            return False
        return bool(self._attached.outgoing or self._executions.channels)

    def send(self, message: link.Message) -> None:
        """Queue a control message for the attached backend. It is lost if the connection is."""
        if self._attached:
            self._attached.outgoing.append(message)
            self._executions.changes.notify()

    def log(self, level: int, text: str) -> None:
        """Queue a line for the log of the backend that is attached, or else of the next."""
        self._log.append(packets.Logged(level=level, text=text))
        self._executions.changes.notify()

    async def serve(self, stream: trio.SocketStream, admit: Callable[[], None]) -> None:
        """Serve one connection, if it bears the token."""
        with suppress(Closed):
            socket = await websocket.answer(stream, link.PATH, self._token_hash)
            admit()
            await self._greet(socket)

    async def _greet(self, socket: WebSocket) -> None:
        number = next(self._numbers)
        greeting = packets.Greeting(version=link.VERSION, release=VERSION)
        await socket.send_message(Packet.control(greeting).encode())
        match Packet.decode(await socket.get_message()).messages():
            case [packets.StopAll(reason=reason)]:
                self._lease.end(reason)
            # An older connection's `Attach` may arrive late, after the backend has given it up.
            case [packets.Attach() as attach] if number > self._newest:
                self._newest = number
                await self._serve_attached(_AttachedBackend(socket), attach)

    async def _serve_attached(self, backend: _AttachedBackend, attach: packets.Attach) -> None:
        # There is no checkpoint until the tasks start, so the old connection never runs between.
        if self._attached:
            self._attached.scope.cancel()
        self._attached = backend
        self._lease.attach(attach)
        held = self._executions.pause()
        self.send(packets.Holding(executions=held, environments=self._environments))
        try:
            with backend.scope:
                async with background() as nursery:
                    nursery.start_soon(self._write, backend)
                    await self._read(backend, attach, nursery)
        finally:
            if self._attached is backend:
                self._attached = None
                self._executions.pause()
                self._lease.detach()
                self._executions.changes.notify()

    async def _write(self, backend: _AttachedBackend) -> None:
        """Be the only task that sends on the socket. Control messages go before frames."""
        socket, changes = backend.socket, self._executions.changes
        # A task that was woken just before its cancel runs once more, and must take no frame.
        while self._attached is backend:
            if backend.outgoing:
                await socket.send_message(Packet.control(backend.outgoing[0]).encode())
                backend.outgoing.popleft()
                changes.notify()
            elif self._log:
                await socket.send_message(Packet.control(self._log.popleft()).encode())
            elif frame := self._executions.next_frame():
                await socket.send_message(frame.encode())
            else:
                await changes.wait()

    async def _read(
        self, backend: _AttachedBackend, attach: packets.Attach, nursery: trio.Nursery
    ) -> None:
        while True:
            if not (attach.proves_life or self._lease.has_lifeline):
                backend.scope.relative_deadline = _SILENT_SECONDS
            packet = Packet.decode(await backend.socket.get_message())
            if self._attached is not backend:  # It was read just before the cancel.
                return
            self._lease.renew()
            if packet.is_control:
                for message in packet.messages():
                    self._on_control(backend, message, nursery)
            else:
                self._executions.obey(packet)

    def _on_control(
        self, backend: _AttachedBackend, message: link.Message, nursery: trio.Nursery
    ) -> None:
        channels = self._executions.channels
        match message:
            case packets.Acknowledge() if message.execution in channels:
                channels[message.execution].acknowledge(message.number)
            case packets.Resume() if message.execution in channels:
                channels[message.execution].resume(message.after)
            case packets.SetHostRules() if message.execution in channels:
                channels[message.execution].host_rules = message.rules
            case packets.Drop():
                self._executions.drop(message.execution)
            case packets.Beat():
                self._lease.renew(message.lease)
                self.send(message)
            case packets.Remember():
                merged = {**self._environments, **message.environments}
                self._environments = {key: env for key, env in merged.items() if env is not None}
            case packets.StopAll():
                self._lease.end(message.reason)
            case packets.Perform() if self._perform:
                # Made here, since its `CancelOperation` may be read before the task has started.
                backend.operations[message.number] = trio.CancelScope()
                nursery.start_soon(self._run_operation, backend, self._perform, message)
            case packets.CancelOperation() if message.number in backend.operations:
                backend.operations[message.number].cancel()

    async def _run_operation(
        self, backend: _AttachedBackend, perform: _Perform, request: packets.Perform
    ) -> None:
        """Reply on the connection that asked: a later backend numbers its requests anew."""
        try:
            with backend.operations[request.number]:
                backend.outgoing.append(await perform(request, self._spawn))
        except Exception as bug:
            log.exception("internal error in the operation %s", request.operation)
            problem = link.internal_fault(bug).message
            backend.outgoing.append(packets.Reply(number=request.number, problem=problem))
        finally:
            del backend.operations[request.number]
            self._executions.changes.notify()


class _LogToBackend(logging.Handler):
    """A parent reads our stderr, a line for each record. Any other backend has only the link."""

    def __init__(self, server: _LinkServer, lease: Lease) -> None:
        super().__init__()
        self._server = server
        self._lease = lease
        self._token = trio.lowlevel.current_trio_token()

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record).encode(errors="replace").decode()
        with suppress(OSError, trio.RunFinishedError):
            if self._lease.has_lifeline:
                sys.stderr.buffer.write(orjson.dumps([record.levelno, text]) + b"\n")
                sys.stderr.buffer.flush()
            else:  # Through the token, because the sweep logs from its thread.
                self._token.run_sync_soon(self._server.log, record.levelno, text)
