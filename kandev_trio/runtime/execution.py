"""One agent process or command, as the backend sees it: numbered frames in, commands out."""

import logging
from collections import deque
from collections.abc import Sequence
from enum import Enum, auto

import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.protocol import link
from kandev_trio.protocol import packets as a
from kandev_trio.protocol.link import Fault
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.packets import (
    ACKNOWLEDGE_BYTES,
    MOST_FRAMES_UNREAD,
    START_NUMBER,
    Command,
    Packet,
    weight,
)
from kandev_trio.remote import untrusted
from kandev_trio.runtime.runtime import Fate, Runtime
from kandev_trio.support.shutdown import AGENTS, Shutdown
from kandev_trio.support.tasks import BulkLane, Changes

log = logging.getLogger(__name__)

_LAST_FRAMES = (link.Gone.type, link.Ran.type)
_RESULTS = (link.Answered, link.Gone)


class Listener:
    """Whoever an execution reports to. An exception here ends the execution, as our own bug."""

    async def stored(self) -> None:
        """Return when all that it was told is safe. Until then this agent waits, and no other."""

    async def before_result(self) -> None:
        """On a machine, the next frame says that something has ended."""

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


class Execution:
    """Nothing of it is left when `gone` is set. If turns are kept, `run` returns without that.

    `frames` and `commands` are how many there have been, if an earlier boot started it.
    """

    def __init__(
        self,
        execution_id: str,
        runtime: Runtime,
        shutdown: Shutdown,
        lane: BulkLane,
        *,
        session_id: str = "",
        frames: int = 0,
        commands: int = 0,
        unconfirmed: Sequence[Command] = (),
    ) -> None:
        self.id = execution_id
        self.runtime = runtime
        self.gone = trio.Event()
        self.has_said_all = False
        self._session_id = session_id
        self._is_holding_result = False
        self._shutdown = shutdown
        self._lane = lane
        self._received = self._taken = self._backlog_ends = frames
        self._unacknowledged_bytes = 0
        self._commands = commands
        self._unconfirmed = list(unconfirmed)
        self._is_linked = self._is_recovered = False
        self._is_known = commands > 0
        """agentctl may have heard of it."""
        self._inbox: deque[Packet | _News | Fault] = deque()
        self._news = Changes()
        self._abort_fault: Fault | None = None
        self._listening = trio.CancelScope()
        # Shielded: it must outlive the shutdown scope, to carry the agent's last output.
        self._life = trio.CancelScope(shield=True)

    @property
    def tag(self) -> str:
        """The tag that marks its processes."""
        if self.runtime.way.is_remote:  # So that a sweep there can end all that is one session's.
            return f"{self.runtime.tag}/{self._session_id}/{self.id}"
        return f"{self.runtime.tag}/{self.id}"

    @property
    def is_behind(self) -> bool:
        """Whether things have happened to it that the listener has yet to hear of."""
        is_cut_off = self._is_known and not self._is_linked
        return is_cut_off or self._is_holding_result or self._taken < self._backlog_ends

    def send(self, message: link.Message, number: int | None = None) -> None:
        """It takes effect once, however often the link breaks. A stored one has its own number."""
        command = Command(number or self._commands + 1, message)
        self._commands = max(self._commands, command.number)
        self._unconfirmed.append(command)
        if self._is_linked:
            self._transmit(command)

    def abort(self, fault: Fault | None) -> None:
        """Hear no more from the agent, and kill it. It is then gone, with this fault."""
        self._abort_fault = self._abort_fault or fault
        self._listening.cancel()

    async def stop_for_shutdown(self) -> None:
        """Step 3 of shutdown."""
        try:
            if self._shutdown.stopping and self._is_known and self.runtime.holding:
                # The remainder is for SIGKILL, the sweep and the report.
                self.send(link.Stop(patience=0.8 * self._shutdown.seconds_until(AGENTS)))
                with self._shutdown.until(AGENTS):
                    await self.gone.wait()
        finally:
            self.abandon()

    def abandon(self) -> None:
        """In a shutdown: wait for it no longer. What is left of it shares agentctl's end."""
        self._life.cancel()

    @enable_ki_protection
    async def recover(self, listener: Listener) -> None:
        """Report how it ended before this boot. This boot's shutdown is no part of that."""
        self._is_recovered = True
        await self.run(listener)

    @enable_ki_protection
    async def run(self, listener: Listener) -> None:
        """Report all that it does, and then that it is gone."""
        ending: link.Gone | Fault | _News | None = None
        fault, shutting_down = None, True  # If `_life` is cancelled, which only a shutdown does.
        with self._life:
            ending = await self._listen(listener)
            is_from_gap = isinstance(ending, link.Gone) and self._taken < self._backlog_ends
            is_old_news = is_from_gap or self._is_recovered
            observed_in_shutdown = self._shutdown.stopping and not is_old_news
            fault = await self._clean_up(ending, in_shutdown=observed_in_shutdown)
            shutting_down = observed_in_shutdown
        if self._shutdown.keeping and shutting_down:
            return
        self.gone.set()
        try:
            if ending is _News.NEVER_BEGAN:
                listener.on_never_began()
            else:
                listener.on_gone(fault, shutting_down)
            with trio.CancelScope(shield=True):  # It is bounded by a shutdown.
                await listener.stored()
        finally:
            if not self._shutdown.keeping:  # Or its end may not be stored.
                self.runtime.remove(self.id)

    # For its runtime.

    def on_attached(self, held: a.Held | None) -> None:
        has_order = any(each.number == START_NUMBER for each in self._unconfirmed[:1])
        if held is None and not has_order:
            self._put(link.halted(Reason.BACKEND_CRASH) if self._received else _News.NEVER_BEGAN)
        elif held and a.has_gap(held, frames=self._received, commands=self._commands):
            self._put(link.halted(Reason.BACKEND_CRASH))
        else:
            if held:
                self._backlog_ends = held.last
                self.runtime.tell(a.Resume(execution=self.id, after=self._received))
                self._unacknowledged_bytes = ACKNOWLEDGE_BYTES  # One may have been lost.
            if self._is_known:
                self._put(_News.ATTACHED)
            self._is_linked = self._is_known = True
            for command in a.to_resend(self._unconfirmed, held.obeyed if held else 0):
                self._transmit(command)

    def on_detached(self) -> None:
        self._is_linked = False
        if self.runtime.way.is_remote:  # Here it is mostly agentctl's death, which is no break.
            self._put(_News.DETACHED)

    def on_frame(self, frame: Packet) -> None:
        if frame.number > self._received + 1:
            self._put(link.halted(Reason.BACKEND_CRASH))  # A gap is never skipped.
        elif self._is_linked and frame.number > self._taken + MOST_FRAMES_UNREAD:
            self.abort(untrusted.Refused("too many frames").fault)
        elif frame.number > self._received:
            self._received = frame.number
            self.has_said_all = frame.lines.startswith(_LAST_FRAMES)
            self._put(frame)
        if self._unconfirmed and self._unconfirmed[0].number <= frame.obeyed:
            self._unconfirmed = [each for each in self._unconfirmed if each.number > frame.obeyed]

    def on_fate(self, fate: Fate) -> None:
        self._is_linked = False
        if frames := [frame for frame in fate.frames if frame.execution == self.id]:
            self._put(_News.DETACHED)
        for frame in frames:
            self.on_frame(frame)
        self._put(fate.fault)

    def _put(self, news: Packet | _News | Fault) -> None:
        self._inbox.append(news)
        self._news.notify()

    def _transmit(self, command: Command) -> None:
        self.runtime.send(Packet(self.id, command.number, 0, link.to_line(command.message)))

    async def _listen(self, listener: Listener) -> link.Gone | Fault | _News | None:
        """Return how it ended, or None if we aborted."""
        with self._listening:
            try:
                if self.id not in self.runtime.members:
                    await listener.stored()
                    await self._unless_keeping()
                    self.runtime.add(self.id, self)
                while True:
                    await self._news.until(lambda: self._inbox)
                    news = self._inbox.popleft()
                    await self._lane.take_turn(len(news.lines) if isinstance(news, Packet) else 0)
                    await self._unless_keeping()
                    items = await self._read(news, listener) if isinstance(news, Packet) else ()
                    if ending := self._report(news, items, listener):
                        return ending
                    await listener.stored()
                    await self._unless_keeping()
                    self._acknowledge()
                    if self._inbox:
                        await trio.lowlevel.checkpoint()
            except untrusted.Refused as refusal:
                self.abort(refusal.fault)
            except Exception as bug:
                log.exception("internal error in execution %s", self.id)
                self.abort(link.internal_fault(bug))
        return None

    async def _unless_keeping(self) -> None:
        if self._shutdown.keeping and not self._is_recovered:
            await trio.sleep_forever()  # All else is for the next boot. `abandon` is on its way.

    async def _read(self, frame: Packet, listener: Listener) -> list[link.Message | link.Encoded]:
        if not self.runtime.way.is_remote:
            return list(link.read_frame(frame.lines))
        items = untrusted.read_frame(frame.lines)
        if any(type(item) in _RESULTS for item in items):
            self._is_holding_result = True
            try:
                await listener.before_result()
            finally:
                self._is_holding_result = False
            await self._unless_keeping()
        return items

    def _report(
        self,
        news: Packet | _News | Fault,
        items: Sequence[link.Message | link.Encoded],
        listener: Listener,
    ) -> link.Gone | Fault | _News | None:
        match news:
            case Packet():
                listener.on_frame(items, news)
                if isinstance(last := items[-1], link.Gone):
                    return last
                self._taken = news.number
                self._unacknowledged_bytes += weight(news.lines)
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
        if self._unacknowledged_bytes >= ACKNOWLEDGE_BYTES:
            self._unacknowledged_bytes = 0
            self.runtime.tell(a.Acknowledge(execution=self.id, number=self._taken))

    async def _clean_up(
        self, ending: link.Gone | Fault | _News | None, *, in_shutdown: bool
    ) -> Fault | None:
        """See to it that nothing is left, if agentctl has not, and return the cause of the end."""
        runtime = self.runtime
        if isinstance(ending, link.Gone):
            fault, way = ending.fault, runtime.way
            if fault and fault.stopped_by and (way.is_own or way.is_remote) and not in_shutdown:
                # agentctl knows only that it was signalled. Its way finds out what that meant.
                await runtime.changes.until(lambda: runtime.fate or runtime.is_dismissed)
                if runtime.fate and (way.is_own or runtime.fate.fault.stopped_by):
                    fault = runtime.fate.fault
            return self._abort_fault or fault
        if not (runtime.fate or in_shutdown or ending is _News.NEVER_BEGAN):
            runtime.tell(a.Drop(execution=self.id))
            try:
                await runtime.way.sweep(self.tag)
            except Exception:  # agentctl sweeps too.
                log.exception("internal error after execution %s", self.id)
        return self._abort_fault or (ending if isinstance(ending, Fault) else None)
