"""The backends' connections to agentctl. The newest that attaches closes the one before."""

import itertools
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

import trio
from trio_websocket import ConnectionClosed, WebSocketConnection

from kandev_trio.agentctl.executions import Executions
from kandev_trio.agentctl.lease import Lease
from kandev_trio.protocol import link
from kandev_trio.protocol import packets as a
from kandev_trio.protocol.packets import Packet
from kandev_trio.support.tasks import background
from kandev_trio.version import VERSION

log = logging.getLogger(__name__)

_LOG_LINES_HELD = 200
# After this long, the agents no longer keep step with a backend that may be out of reach.
_SILENT_SECONDS = 15

Operations = Callable[[a.Perform], Awaitable[a.Reply]]


class Connections:
    """Only the attached connection commands the executions, and gets their frames."""

    def __init__(self, executions: Executions, lease: Lease, operations: Operations | None) -> None:
        self._operations = operations
        self._executions = executions
        self._lease = lease
        self._running_operations: dict[int, trio.CancelScope] = {}
        self._numbers = itertools.count(1)
        self._newest = 0
        self._has_said_goodbye = False
        self._attached: trio.CancelScope | None = None
        self._replies: deque[link.Message] = deque()
        self._log: deque[a.Logged] = deque(maxlen=_LOG_LINES_HELD)
        self._environments: dict[str, Mapping[str, str] | None] = {}

    @property
    def has_news_to_deliver(self) -> bool:
        """While leaving: whether a backend listens that has yet to hear it all."""
        is_all_said = self._has_said_goodbye and not self._executions.channels
        return self._attached is not None and not is_all_said

    def tell(self, message: link.Message) -> None:
        """Send a control message. It is lost if the connection is."""
        self._replies.append(message)
        self._executions.changes.notify()

    def log(self, level: int, text: str) -> None:
        """Pass a line to the log of the backend that is attached, or else of the next."""
        self._log.append(a.Logged(level=level, text=text))
        self._executions.changes.notify()

    async def serve(self, socket: WebSocketConnection) -> None:
        """Serve a backend that has shown the token."""
        number = next(self._numbers)
        with suppress(ConnectionClosed):
            greeting = a.Greeting(version=link.VERSION, release=VERSION)
            await socket.send_message(Packet.control(greeting).encode())
            match Packet.decode(await socket.get_message()).messages():
                case [a.StopAll(reason=reason)]:
                    self._lease.end(reason)
                # An older one was slow on its way, and has been given up.
                case [a.Attach() as attach] if number > self._newest:
                    self._newest = number
                    await self._serve_attached(socket, attach)

    async def _serve_attached(self, socket: WebSocketConnection, attach: a.Attach) -> None:
        if self._attached:
            self._attached.cancel()
        with trio.CancelScope() as ours:
            self._attached = ours
            self._lease.attach(attach)
            holding = a.Holding(
                executions=self._executions.pause(), environments=self._environments
            )
            self._replies = deque([holding])
            try:
                async with background() as nursery:
                    nursery.start_soon(self._write, socket, ours)
                    await self._read(socket, attach, ours, nursery)
            finally:
                if self._attached is ours:
                    self._attached = None
                    self._executions.pause()
                    self._lease.detach()
                    self._executions.changes.notify()

    async def _read(
        self,
        socket: WebSocketConnection,
        attach: a.Attach,
        ours: trio.CancelScope,
        nursery: trio.Nursery,
    ) -> None:
        while True:
            if not (attach.proves_life or self._lease.has_lifeline):
                ours.relative_deadline = _SILENT_SECONDS
            packet = Packet.decode(await socket.get_message())
            if self._attached is not ours:  # It was read just before the cancel.
                return
            self._lease.renew()
            if packet.is_control:
                for message in packet.messages():
                    self._on_control(message, nursery)
            else:
                self._executions.obey(packet)

    def _on_control(self, message: link.Message, nursery: trio.Nursery) -> None:
        channels = self._executions.channels
        match message:
            case a.Acknowledge() if message.execution in channels:
                channels[message.execution].acknowledge(message.number)
            case a.Resume() if message.execution in channels:
                channels[message.execution].resume(message.after)
            case a.Drop():
                self._executions.drop(message.execution)
            case a.Beat():
                self._lease.renew(message.lease)
                self.tell(message)
            case a.Remember():
                merged = {**self._environments, **message.environments}
                self._environments = {key: env for key, env in merged.items() if env is not None}
            case a.StopAll():
                self._lease.end(message.reason)
            case a.Perform() if self._operations:
                scope = self._running_operations[message.number] = trio.CancelScope()
                nursery.start_soon(self._run_operation, self._operations, message, scope)
            case a.CancelOperation() if message.number in self._running_operations:
                self._running_operations[message.number].cancel()

    async def _run_operation(
        self, operations: Operations, ask: a.Perform, scope: trio.CancelScope
    ) -> None:
        try:
            with scope:
                self.tell(await operations(ask))
        except Exception as bug:
            log.exception("internal error in the operation %s", ask.operation)
            self.tell(a.Reply(number=ask.number, problem=link.internal_fault(bug).message))
        finally:
            if self._running_operations.get(ask.number) is scope:  # A new boot counts from 1 again.
                del self._running_operations[ask.number]

    async def _write(self, socket: WebSocketConnection, ours: trio.CancelScope) -> None:
        while self._attached is ours:
            if waiting := self._replies or self._log:
                await socket.send_message(Packet.control(message := waiting.popleft()).encode())
                if isinstance(message, a.Leaving):
                    self._has_said_goodbye = True
                    self._executions.changes.notify()
            elif frame := self._executions.next_frame():
                await socket.send_message(frame.encode())
            else:
                await self._executions.changes.wait()
