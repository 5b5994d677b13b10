"""One agent process or command, as the backend sees it: numbered frames in, numbered commands out.

Its runtime's reader puts what it hears into an inbox, without waiting. The execution's own task,
`run`, takes it from there to a `Listener`, and acknowledges a frame only once that has stored it.
"""

import logging
import secrets
from collections import deque
from collections.abc import Mapping, Sequence
from enum import Enum, auto

import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.protocol import link
from kandev_trio.protocol import packets as a
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.link import Fault, FaultError
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.packets import START_NUMBER, Command, Packet
from kandev_trio.protocol.sandbox import HostRules
from kandev_trio.runtime.runtime import AgentRuntime, Exit
from kandev_trio.support.shutdown import AGENTS, Shutdown
from kandev_trio.support.tasks import BulkLane, Changes

log = logging.getLogger(__name__)

_LAST_FRAMES = (link.Gone.type, link.Ran.type)
_RESULTS = {link.Answered, link.Gone}
_FRAMES_LOST = link.halted(Reason.BACKEND_CRASH)


class Listener:
    """Whoever an execution reports to. An exception here ends the execution, as our own bug."""

    async def stored(self) -> None:
        """Return when all that it was told is safe. Until then this agent waits, and no other."""

    async def before_start(self) -> None:
        """The process is about to be started."""

    async def before_result(self) -> None:
        """The next frame says that a prompt or a process has ended."""

    def on_frame(self, items: Sequence[link.Message | link.Encoded], frame: Packet) -> None:
        """Each frame comes once, in order."""

    def on_detached(self) -> None:
        """The link has broken. It may be told so twice."""

    def on_attached(self) -> None:
        """The link is up again."""

    def on_caught_up(self) -> None:
        """It has had all that happened while the link was down."""

    def on_gone(self, fault: Fault | None, shutting_down: bool) -> None:
        """The last call. `shutting_down` is the flag as it stood when the end was observed."""

    def on_never_began(self) -> None:
        """In place of `on_gone`: an earlier boot's order to start it never arrived."""


class _News(Enum):
    DETACHED = auto()
    ATTACHED = auto()
    NEVER_BEGAN = auto()


_Last = link.Gone | Fault | _News | None
"""The last thing that is heard of an execution. None if we stopped listening."""


class Execution:
    """An agent process or a command on a runtime. Nothing of it is left when `gone` is set.

    A new one starts when it is run, and not before its listener has stored that it will.
    """

    listener: Listener

    def __init__(
        self,
        runtime: AgentRuntime,
        owner: str,
        shutdown: Shutdown,
        lane: BulkLane,
        execution_id: str | None = None,
    ) -> None:
        self.id = execution_id or f"x_{secrets.token_hex(6)}"
        self.runtime = runtime
        self.tag = f"{runtime.tag}/{owner}/{self.id}"
        """Marks its processes. With its owner in it, one sweep can end all that is a session's."""
        self.gone = trio.Event()
        self.has_last_frame = False
        self._shutdown = shutdown
        self._lane = lane
        # Frames: the last in the inbox, the last reported, and the last from a break in the link.
        self._received = self._taken = self._backlog_ends = 0
        self._unacknowledged_bytes = 0
        self._commands = 0
        self._unconfirmed: list[Command] = []
        self._held: deque[int] = deque()
        """The numbers of the commands that await `release`. Those behind them wait too."""
        self._is_linked = False
        self._is_known = False
        """agentctl may have heard of it."""
        self._is_holding_result = False
        self._is_replayed = False
        self._inbox: deque[Packet | _News | Fault] = deque()
        self._news = Changes()
        self._reported = Changes()
        self._abort_fault: Fault | None = None
        self._listening = trio.CancelScope()
        self._host_rules: a.SetHostRules | None = None

    def adopt(self, frames: int, commands: int, unconfirmed: Sequence[Command]) -> None:
        """Go on with one that an earlier boot started, from the counts that it stored."""
        self._received = self._taken = self._backlog_ends = frames
        self._commands, self._unconfirmed, self._is_known = commands, list(unconfirmed), True
        self.runtime.add(self.id, self)

    def start_order(
        self, agent: Agent, cwd: str, env: Mapping[str, str] | None, timeout: float
    ) -> link.Start:
        """The order that starts this agent, with a new conversation and its default settings."""
        return link.Start(
            command=agent.command,
            cwd=cwd,
            env=self.runtime.transport.environment(agent, env),
            agent=agent,
            tag=self.tag,
            timeout=timeout,
            auth_method=agent.auth_method,
            asking_mode=agent.asking_mode,
        )

    @property
    def is_behind(self) -> bool:
        """Whether things have happened to it that the listener has yet to hear of."""
        is_cut_off = self._is_known and not self._is_linked
        return is_cut_off or self._is_holding_result or self._taken < self._backlog_ends

    def send(self, message: link.Message, number: int | None = None, *, hold: bool = False) -> None:
        """It takes effect once, however often the link breaks. A stored one has its own number."""
        command = Command(number or self._commands + 1, message)
        self._commands = max(self._commands, command.number)
        self._unconfirmed.append(command)
        if hold:
            self._held.append(command.number)
        if self._is_linked:
            self._transmit(command)

    def set_host_rules(self, rules: HostRules) -> None:
        """Only the latest count, so unlike a command they need no number, and are not stored."""
        self._host_rules = a.SetHostRules(execution=self.id, rules=rules)
        if self._is_linked:
            self.runtime.tell(self._host_rules)

    def release(self) -> None:
        """Let the oldest command that is held go, with those that only waited behind it."""
        first = self._held.popleft()
        for command in self._unconfirmed if self._is_linked else ():
            if command.number >= first:
                self._transmit(command)

    async def catch_up(self) -> None:
        """Wait until the listener has had all that agentctl had sent when this was called."""
        await self.runtime.confirm()
        arrived = self._received
        await self._reported.until(lambda: self._taken >= arrived or self.gone.is_set())

    def abort(self, fault: Fault | None) -> None:
        """Hear no more from the agent, and kill it. It is then gone, with this fault."""
        self._abort_fault = self._abort_fault or fault
        self._listening.cancel()

    async def stop_for_shutdown(self) -> None:
        """Ask the agent to exit, and wait for that while the grace lasts."""
        if self._is_known and self.runtime.is_linked:
            # The remainder is for SIGKILL, the sweep and the report.
            self.send(link.Stop(patience=0.8 * self._shutdown.seconds_until(AGENTS)))
            with self._shutdown.shield_until(AGENTS):
                await self.gone.wait()

    def abandon(self) -> None:
        """In a shutdown: report it as gone, if it is not. What is left shares agentctl's end."""
        self._listening.cancel()
        self._report_end(None, None, shutting_down=True)
        self.runtime.remove(self.id)

    @enable_ki_protection
    async def replay(self) -> None:
        """`run`, for one that ended before this boot. This boot's shutdown is no part of that."""
        self._is_replayed = True
        await self.run()

    @enable_ki_protection
    async def run(self) -> None:
        """Report all that it does, and then that it is gone."""
        last = await self._listen()
        is_from_backlog = isinstance(last, link.Gone) and self._taken < self._backlog_ends
        shutting_down = self._shutdown.stops_turns and not (is_from_backlog or self._is_replayed)
        fault = await self._clean_up(last, in_shutdown=shutting_down)
        try:
            self._report_end(last, fault, shutting_down=shutting_down)
        except Exception:
            self.runtime.remove(self.id)
            raise
        await self._until_stored()
        self.runtime.remove(self.id)

    # For its runtime.

    def on_attached(self, held: a.Held | None) -> None:
        has_order = any(each.number == START_NUMBER for each in self._unconfirmed[:1])
        if held is None and not has_order:
            self._put(_FRAMES_LOST if self._received else _News.NEVER_BEGAN)
        elif held and a.has_gap(held, frames=self._received, commands=self._commands):
            self._put(_FRAMES_LOST)
        else:
            if held:
                self._backlog_ends = held.last
                self.runtime.tell(a.Resume(execution=self.id, after=self._received))
                self._unacknowledged_bytes = a.ACKNOWLEDGE_BYTES  # One may have been lost.
            if self._is_known:
                self._put(_News.ATTACHED)
            self._is_linked = self._is_known = True
            for command in a.to_resend(self._unconfirmed, held.obeyed if held else 0):
                self._transmit(command)
            if self._host_rules:
                self.runtime.tell(self._host_rules)

    def on_detached(self) -> None:
        self._is_linked = False
        # A local link that ends has most likely died with its agentctl, which is no mere break.
        if self.runtime.transport.is_independent:
            self._put(_News.DETACHED)

    def on_frame(self, frame: Packet) -> None:
        if frame.number > self._received + 1:
            self._put(_FRAMES_LOST)  # A gap is never skipped.
        elif self._is_linked and frame.number > self._taken + a.MOST_FRAMES_UNREAD:
            self.abort(link.untrusted_fault("too many frames"))
        elif frame.number > self._received:
            self._received = frame.number
            self.has_last_frame = frame.lines.startswith(_LAST_FRAMES)
            self._put(frame)
        if self._unconfirmed and self._unconfirmed[0].number <= frame.obeyed:
            self._unconfirmed = [each for each in self._unconfirmed if each.number > frame.obeyed]

    def on_exit(self, how: Exit) -> None:
        self._is_linked = False
        if frames := [frame for frame in how.frames if frame.execution == self.id]:
            self._put(_News.DETACHED)
        for frame in frames:
            self.on_frame(frame)
        self._put(how.fault)

    def _put(self, news: Packet | _News | Fault) -> None:
        self._inbox.append(news)
        self._news.notify()

    def _transmit(self, command: Command) -> None:
        if not (self._held and self._held[0] <= command.number):
            self.runtime.send(Packet(self.id, command.number, 0, link.to_line(command.message)))

    # Its own task.

    async def _listen(self) -> _Last:
        with self._listening:
            try:
                if self.id not in self.runtime.members:
                    await self._until_stored()
                    await self.listener.before_start()
                    await self._unless_left_to_next_boot()
                    self.runtime.add(self.id, self)
                while True:
                    await self._news.until(lambda: self._inbox)
                    news = self._inbox.popleft()
                    items = await self._read(news) if isinstance(news, Packet) else ()
                    await self._unless_left_to_next_boot()
                    if last := self._report(news, items):
                        return last
                    await self._until_stored()
                    self._acknowledge()
                    if self._inbox:
                        await trio.lowlevel.checkpoint()
            except FaultError as refusal:
                self.abort(refusal.fault)
            except Exception as bug:
                log.exception("internal error in execution %s", self.id)
                self.abort(link.internal_fault(bug))
        return None

    async def _until_stored(self) -> None:
        await self.listener.stored()
        await self._unless_left_to_next_boot()

    async def _unless_left_to_next_boot(self) -> None:
        """Once the flag says that turns are kept, nothing more is reported or acknowledged.

        agentctl holds it all for the next boot. This task waits to be cancelled.
        """
        if self._shutdown.keeps_turns and not self._is_replayed:
            await trio.sleep_forever()
        await trio.lowlevel.checkpoint_if_cancelled()  # Nor is anything after an `abandon`.

    async def _read(self, frame: Packet) -> list[link.Message | link.Encoded]:
        await self._lane.take_turn(len(frame.lines))
        items = self.runtime.transport.read_frame(frame.lines)
        if not _RESULTS.isdisjoint(map(type, items)):
            await self._unless_left_to_next_boot()
            self._is_holding_result = True
            try:
                await self.listener.before_result()
            finally:
                self._is_holding_result = False
        return items

    def _report(
        self, news: Packet | _News | Fault, items: Sequence[link.Message | link.Encoded]
    ) -> _Last:
        """Tell the listener one thing. Return it if it is the last, and otherwise None."""
        listener = self.listener
        match news:
            case Packet():
                listener.on_frame(items, news)
                if isinstance(last := items[-1], link.Gone):
                    return last
                self._taken = news.number
                self._reported.notify()
                self._unacknowledged_bytes += a.weight(news.lines)
                if self._taken == self._backlog_ends:
                    listener.on_caught_up()
            case _News.DETACHED:
                listener.on_detached()
            case _News.ATTACHED:
                listener.on_detached()
                listener.on_attached()
                if self._taken >= self._backlog_ends:
                    listener.on_caught_up()
            case _:
                return news
        return None

    def _acknowledge(self) -> None:
        if self._unacknowledged_bytes >= a.ACKNOWLEDGE_BYTES:
            self._unacknowledged_bytes = 0
            self.runtime.tell(a.Acknowledge(execution=self.id, number=self._taken))

    async def _clean_up(self, last: _Last, *, in_shutdown: bool) -> Fault | None:
        """See to it that nothing is left, if agentctl has not, and return the cause of the end."""
        runtime = self.runtime
        if isinstance(last, link.Gone):
            fault = last.fault
            if fault and fault.stopped_by and not in_shutdown:
                fault = await runtime.transport.explain_halt(fault)
            return self._abort_fault or fault
        if not (runtime.exit or in_shutdown or last is _News.NEVER_BEGAN):
            runtime.tell(a.Drop(execution=self.id))
            try:
                await runtime.transport.sweep(self.tag)
            except Exception:  # agentctl sweeps too.
                log.exception("internal error after execution %s", self.id)
        return self._abort_fault or (last if isinstance(last, Fault) else None)

    def _report_end(self, last: _Last, fault: Fault | None, *, shutting_down: bool) -> None:
        if self.gone.is_set():
            return
        self.gone.set()
        self._reported.notify()
        if last is _News.NEVER_BEGAN:
            self.listener.on_never_began()
        else:
            self.listener.on_gone(fault, shutting_down)
