"""The runtime's twin: an agentctl and its agents in memory, behind the real link protocol.

It starts no process and sweeps nothing. Frames are numbered, held and resent by agentctl's real
`Spool`. A fake agent does nothing unasked but come up, heed a cancel and heed a stop; the test says
all else for it.
"""

from contextlib import asynccontextmanager, nullcontext, suppress
from math import inf

import attrs
import trio

from kandev_trio.agentctl.spool import Spool
from kandev_trio.protocol import events as e
from kandev_trio.protocol import link, packets
from kandev_trio.protocol.packets import START_NUMBER, Packet
from kandev_trio.runtime.child import Agentctl
from kandev_trio.runtime.transports import RUNTIME_STOPPED, OwnTransport
from kandev_trio.support.tasks import background
from kandev_trio.support.websocket import Closed
from tests.session.machine import DIED, request

END_TURN = link.Answered(stop_reason="end_turn")
CANCELLED = link.Answered(stop_reason="cancelled")
_REDIAL_SECONDS = 0.25


@attrs.define
class Manners:
    """How the agents behave. A test may change it at any time."""

    comes_up: bool = True
    capabilities: tuple[str, ...] = ("load",)
    on_cancel: tuple[object, ...] = (CANCELLED,)
    """What it says when its turn is cancelled."""
    heeds_stop: bool = True


class FakeProcess:
    """One execution: an agent, or a check or set-up command."""

    def __init__(self, execution_id, order, manners, flush):
        self.id = execution_id
        self.order = order
        self.spool = Spool()
        self.obeyed = START_NUMBER
        self.is_flowing = True
        self.heard = []
        """Each command that took effect, with the time at which it did."""
        self.is_alive = True
        self.is_ready = False
        self.is_prompted = False
        self.was_prompted_twice = False
        """It got a prompt before it had answered the last."""
        self.ended_at = None
        self._manners = manners
        self._flush = flush

    @property
    def is_agent(self):
        return isinstance(self.order, link.Start)

    @property
    def session_id(self):
        return self.order.tag.split("/")[-2]

    def got(self, cls):
        return [message for _, message in self.heard if isinstance(message, cls)]

    def got_at(self, cls):
        return [time for time, message in self.heard if isinstance(message, cls)]

    # What a test can make it do.

    def report(self, *items):
        for item in items if self.is_alive else ():
            self.spool.put(link.to_line(item))
            if isinstance(item, link.Answered):
                self.is_prompted = False
            elif isinstance(item, link.Gone):
                self.kill()
        self._flush()

    def come_up(self):
        self.is_ready = True
        conversation_id = self.order.conversation_id or f"c_{self.id}"
        abilities = link.Abilities(capabilities=self._manners.capabilities)
        self.report(link.Ready(pid=7, conversation_id=conversation_id, abilities=abilities))

    def say(self, text):
        self.report(e.MessageChunk(text=text))

    def answer(self, text="done"):
        self.report(e.MessageChunk(text=text), END_TURN)

    def ask(self, permission_id="p_1"):
        self.report(link.Asked(request=request(permission_id)))

    def fail(self, fault):
        self.report(link.Answered(fault=fault))

    def die(self, fault=DIED):
        self.spool.seal()  # The last frame holds nothing else.
        self.report(link.Gone(fault=fault))

    def exit(self, exit_status, output=""):
        """For a command."""
        self.report(link.Ran(exit_status=exit_status, output=output), link.Gone())

    # What agentctl does to it.

    def kill(self):
        if self.is_alive:
            self.is_alive, self.ended_at = False, trio.current_time()

    def obey(self, packet):
        if packet.number <= self.obeyed:
            return
        self.obeyed, (message,) = packet.number, packet.messages()
        self.heard.append((trio.current_time(), message))
        match message:
            case link.Prompt():
                self.was_prompted_twice |= self.is_prompted
                self.is_prompted = True
            case link.Skip():
                self.report(CANCELLED)
            case link.Cancel() if self.is_prompted:
                self.report(*self._manners.on_cancel)
            case link.Stop() if self._manners.heeds_stop:
                self.die(fault=None)


class MemorySocket:
    """One end of a connection. What is on its way when that is cut never arrives."""

    def __init__(self, sender, receiver, cut):
        self._sender, self._receiver, self._cut = sender, receiver, cut

    @classmethod
    def pair(cls):
        there, back = trio.open_memory_channel(inf), trio.open_memory_channel(inf)
        cut = trio.Event()
        return cls(there[0], back[1], cut), cls(back[0], there[1], cut)

    def send_nowait(self, message):
        if not self._cut.is_set():
            self._sender.send_nowait(message)

    async def send_message(self, message):
        await trio.lowlevel.checkpoint()
        self.send_nowait(message)

    async def get_message(self):
        with suppress(trio.EndOfChannel):
            message = await self._receiver.receive()
            if not self._cut.is_set():
                return message
        raise Closed

    def cut(self):
        self._cut.set()
        self._sender.close()


class FakeAgentctl:
    """Its processes work on while no backend is attached."""

    def __init__(self, runtime_id, manners):
        self.id = runtime_id
        self.is_alive = True
        self.processes = []
        """All that it has ever started."""
        self._manners = manners
        self._held = {}
        self._socket = None
        self._down_until = -inf

    @property
    def is_reachable(self):
        return self.is_alive and self._down_until <= trio.current_time()

    def drop_link(self, seconds=0):
        """Lose all that is on its way, and refuse connections for so long."""
        self._down_until = trio.current_time() + seconds
        if socket := self._socket:
            self._socket = None
            socket.cut()

    def die(self):
        self.is_alive = False
        for process in self.processes:
            process.kill()
        self.drop_link()

    async def serve(self, socket):
        """Serve one connection, until it is cut."""
        if not self.is_reachable:
            return socket.cut()
        self._socket = socket
        for process in self._held.values():
            process.is_flowing = False
        self._tell(packets.Greeting(version=link.VERSION, release="twin"))
        with suppress(Closed):
            while True:
                packet = Packet.decode(await socket.get_message())
                if packet.is_control:
                    self._on_control(*packet.messages())
                else:
                    self._on_command(packet)
                self._flush()

    def _on_control(self, message):
        match message:
            case packets.Attach():
                held = {
                    each.id: packets.Held(
                        acknowledged=each.spool.acknowledged,
                        last=each.spool.seal(),
                        obeyed=each.obeyed,
                    )
                    for each in self._held.values()
                }
                self._tell(packets.Holding(executions=held))
            case packets.Resume() if process := self._held.get(message.execution):
                process.spool.resume(message.after)
                process.is_flowing = True
            case packets.Acknowledge() if process := self._held.get(message.execution):
                process.spool.acknowledge(message.number)
            case packets.Drop() if process := self._held.pop(message.execution, None):
                process.kill()
            case packets.Beat():
                self._tell(message)

    def _on_command(self, packet):
        if process := self._held.get(packet.execution):
            process.obey(packet)
        elif packet.number == START_NUMBER:
            process = FakeProcess(packet.execution, *packet.messages(), self._manners, self._flush)
            self._held[process.id] = process
            self.processes.append(process)
            if process.is_agent and self._manners.comes_up:
                process.come_up()

    def _tell(self, message):
        self._socket.send_nowait(Packet.control(message).encode())

    def _flush(self):
        for process in self._held.values():
            while self._socket and process.is_flowing and (frame := process.spool.take()):
                number, lines = frame
                self._socket.send_nowait(Packet(process.id, number, process.obeyed, lines).encode())


class MemoryTransport(OwnTransport):
    """Reaches a `FakeAgentctl`: a boot's own or, with no `on_lost`, one that was kept."""

    def __init__(self, agentctl, home, shutdown, on_lost=None):
        super().__init__(Agentctl(home, agentctl.id), home, shutdown, 0, {}, on_lost)
        self.agentctl = agentctl

    @asynccontextmanager
    async def dial(self):
        ours, theirs = MemorySocket.pair()
        async with background() as nursery:
            nursery.start_soon(self.agentctl.serve, theirs)
            try:
                yield ours
            finally:
                ours.cut()

    async def run_link(self):
        await self.runtime.run()

    async def after_disconnect(self, problem):
        if self.agentctl.is_alive:
            await trio.sleep(0 if self.agentctl.is_reachable else _REDIAL_SECONDS)
            return None
        if self._on_lost and not self._shutdown.begun:
            self._on_lost()
        return RUNTIME_STOPPED

    async def on_silence(self):
        self.agentctl.die()

    async def sweep(self, tag):
        for process in self.agentctl.processes:
            if process.order.tag == tag:
                process.kill()
        await trio.lowlevel.checkpoint()

    async def stop(self):
        self.agentctl.die()

    @property
    def is_reserved(self):
        return self._on_lost is not None

    def leave_running(self):
        return self.runtime.is_linked

    # There is no child to own, nothing left by others, and no record of a lease to write.

    def held(self):
        return nullcontext()

    async def sweep_home(self, spare):
        pass

    def set_lease(self, seconds, *, store_token):
        pass
