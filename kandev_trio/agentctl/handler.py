"""The life of one agent process, from its start to the end of all that it started.

`run_agent` is that life as nested blocks. They are left from the inside out:

    the process           nothing that it started survives this block
      held failures       a failed answer waits a moment, in case the machine is shutting down
        services          stdin, the backend's commands, the lease, the exit, the stall notice
          the handshake   it ends when the agent has answered, or can no longer
            the readers   stdout and stderr, which are read until the agent has been stopped

Any task may find a reason to end the agent, and tells `_end`. Only `_converse` acts on it, so the
agent is stopped once, in one place, and the first reason stands.
"""

import logging
import signal
import time
from datetime import tzinfo
from functools import partial
from math import inf

import attrs
import trio

from kandev_trio.acp.rpc import LineSplitter, LineTooLong
from kandev_trio.agentctl import children
from kandev_trio.agentctl.asking import complete
from kandev_trio.agentctl.conversation import Conversation
from kandev_trio.agentctl.faults import StartFailed, local_zone
from kandev_trio.agentctl.lease import Lease
from kandev_trio.agentctl.mcp_servers import fill_mcp_servers
from kandev_trio.agentctl.spool import Channel
from kandev_trio.protocol import link
from kandev_trio.protocol.events import BlockedHost, Event, TurnStalled
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.values import evolve
from kandev_trio.support.processes import Spawn
from kandev_trio.support.tasks import BulkLane, Changes, Outbox, background, plain_nursery

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 0.25
_EXIT_AFTER_EOF_SECONDS = 1
_SLICE_SECONDS = 0.05
_WIND_DOWN_SECONDS = 0.75
_HALT_PATIENCE_SECONDS = 1.25
# The silence that ends a replay: if it came before the load's answer, as it should, and if not.
_AFTER_REPLAY_SECONDS = 0.02
_AFTER_LATE_REPLAY_SECONDS = 0.2
_LONGEST_REPLAY_SECONDS = 5
_LOGIN_REPORT_SECONDS = 6  # Claude gives up after 5.
_STDERR_SHOWN_CHARACTERS = 2000
_SKIPPED_LINES_LOGGED = 20


async def run_agent(
    start: link.Start, channel: Channel, spawn: Spawn, lane: BulkLane, lease: Lease
) -> link.Gone:
    """Run an agent until it is gone. If this is cancelled or raises, the agent is killed.

    Raises StartFailed if there never was a process.
    """
    in_thread = partial(trio.to_thread.run_sync, abandon_on_cancel=True)  # A mount can hang.
    with trio.move_on_after(start.timeout) as looking:
        start, notices = await in_thread(fill_mcp_servers, start)
        zone = await in_thread(local_zone, start.env)
    if looking.cancelled_caught:
        late = f"could not look up MCP commands and the time zone within {start.timeout:g} s"
        raise StartFailed.at(Stage.START, f"{late} (start_timeout)")

    def on_blocked(blocked: BlockedHost) -> None:
        channel.put(link.to_line(link.Blocked(what=blocked)))

    async with children.open_agent(start, spawn, on_blocked, lambda: channel.host_rules) as agent:
        for notice in notices:
            channel.put(link.to_line(notice))
        fault = await _AgentHandler(start, zone, agent, channel, lane, lease).run()
    return link.Gone(fault=fault, exited_cleanly=not fault and agent.process.returncode == 0)


@attrs.define(eq=False, repr=False)
class _AgentHandler:
    """Passes the backend's commands to one agent, and reports what the agent does."""

    _start: link.Start
    _zone: tzinfo
    _agent: children.AgentProcess
    _channel: Channel
    _lane: BulkLane
    _lease: Lease
    _conversation: Conversation = attrs.field(init=False)
    _ending: link.Stop | Fault | None = None
    """The first reason to end the agent. `_must_end` is set with it."""
    _must_end: trio.Event = attrs.Factory(trio.Event)
    _refusal: Fault | None = None
    """Why the handshake failed, if the agent said so."""
    _is_ready: bool = False
    _held_failures: Outbox[link.Answered] = attrs.Factory(Outbox)
    _wound_down: trio.Event = attrs.Factory(trio.Event)
    """Set when the agent answers the cancel that the lease's end has caused."""
    _incomplete: link.Asked | None = None
    """A permission request that must be completed before the next line is handled."""
    _activity: Changes = attrs.Factory(Changes)
    _stall_notice: float = 0
    _silent_since: float = inf
    _skipped_lines: int = 0

    def __attrs_post_init__(self) -> None:
        write = self._agent.stdin.put
        self._conversation = Conversation(self._start, self._zone, write, self._emit)

    async def run(self) -> Fault | None:
        """Return once the agent is stopped: with what went wrong, or None if we were asked to."""
        async with plain_nursery() as nursery:
            nursery.start_soon(self._report_held_failures)
            await self._converse()
            self._held_failures.close()
            self._conversation.updates.tools.close_all()
            if not isinstance(self._ending, Fault):
                return None
            await self._lease.wait_for_pending_signal()
        # An agent may refuse and exit at once. Whichever we saw first, the refusal says more.
        return self._explain(self._refusal or self._ending)

    async def _converse(self) -> None:
        async with background() as services:
            services.start_soon(self._agent.write_stdin)
            services.start_soon(self._obey_commands)
            services.start_soon(self._watch_lease)
            services.start_soon(self._watch_exit)
            services.start_soon(self._watch_silence)
            async with trio.open_nursery() as handshake:
                handshake.start_soon(self._shake_hands)
                async with trio.open_nursery() as readers:
                    readers.start_soon(self._read_stdout)
                    readers.start_soon(self._agent.read_stderr)
                    await self._must_end.wait()
                    patience = self._ending.patience if isinstance(self._ending, link.Stop) else 0
                    await self._agent.stop(patience, self._conversation.close, self._report_killed)
                    # What the agent wrote last is still in its pipes, and bounded by them. The
                    # deadline is for a process that escaped the sweep and holds one open.
                    self._channel.lift_back_pressure()
                    readers.cancel_scope.relative_deadline = _DRAIN_SECONDS
                # The handshake is not cancelled, because those last lines may hold a refusal.
                self._conversation.handshake.hang_up()

    # Reasons to end.

    def _end(self, ending: link.Stop | Fault) -> None:
        self._ending = self._ending or ending
        self._must_end.set()
        self._activity.notify()

    async def _watch_exit(self) -> None:
        await self._agent.process.wait()
        if (status := self._status) >= 0:
            message = f"the agent exited with status {status}"
        else:
            message = f"the agent was killed by signal {-status} ({signal.strsignal(-status)})"
        self._end(Fault(stage=Stage.EXIT, message=message))

    @property
    def _status(self) -> int:
        """Negative for a signal. bubblewrap reports one as a shell does."""
        status = self._agent.process.returncode or 0
        is_signal = self._start.sandbox and status - 128 in signal.valid_signals()
        return 128 - status if is_signal else status

    async def _watch_lease(self) -> None:
        """When the lease ends, do as a shutdown does: cancel the turn, and then stop the agent."""
        await self._lease.ended()
        self._channel.lift_back_pressure()
        if self._conversation.in_turn:
            self._conversation.cancel(link.Cancel(await_commands=False))
            with trio.move_on_after(_WIND_DOWN_SECONDS):
                await self._wound_down.wait()
        self._end(link.Stop(patience=_HALT_PATIENCE_SECONDS))

    # Starting.

    async def _shake_hands(self) -> None:
        handshake, timeout = self._conversation.handshake, self._start.timeout
        try:
            with trio.fail_after(timeout):
                await handshake.run()
        except StartFailed as failure:
            self._refusal = failure.fault
            self._end(failure.fault)
        except trio.EndOfChannel:
            pass  # The agent is gone, for a reason that is known already.
        except trio.TooSlowError:
            late = f"the agent did not answer {handshake.step} within {timeout:g} s (start_timeout)"
            self._end(Fault(stage=Stage.START, message=late))
        else:
            continued = handshake.conversation_id == self._start.conversation_id
            if continued and "resume" not in handshake.abilities.capabilities:
                await self._wait_for_replay()
            if self._start.awaits_login:
                with trio.move_on_after(_LOGIN_REPORT_SECONDS):
                    await self._activity.until(
                        lambda: self._ending or not self._conversation.login_report_is_due
                    )
            self._is_ready = True
            self._emit(self._conversation.ready(self._agent.pid))

    async def _wait_for_replay(self) -> None:
        """Some agents replay after they answer a load, which would pass for the next answer."""
        updates = self._conversation.updates
        silence = _AFTER_REPLAY_SECONDS if updates.replayed else _AFTER_LATE_REPLAY_SECONDS
        with trio.move_on_after(_LONGEST_REPLAY_SECONDS):
            before = None
            while updates.replayed != before and not self._ending:
                before = updates.replayed
                with trio.move_on_after(silence):
                    await self._must_end.wait()
                silence = _AFTER_LATE_REPLAY_SECONDS

    # From the backend to the agent.

    async def _obey_commands(self) -> None:
        async for commands in self._channel.commands:
            for command in commands:
                match command:
                    case _ if self._lease.reason:
                        pass
                    case link.Skip():
                        self._emit(link.Answered(stop_reason="cancelled"))
                    case link.Prompt():
                        self._stall_notice = command.stall_notice
                        self._conversation.prompt(command)
                    case link.Cancel():
                        self._conversation.cancel(command)
                    case link.Permit():
                        self._conversation.permit(command)
                    case link.Landmarks():
                        self._start = evolve(self._start, landmarks=command.paths)
                    case link.Stop():
                        self._end(command)
            self._note_activity()

    # From the agent to the backend. This is the hot path.

    async def _read_stdout(self) -> None:
        splitter = LineSplitter()
        try:
            async for data in self._agent.stdout:
                if not self._ending:  # Its last output has a deadline to meet.
                    await self._lane.take_turn(len(data))
                await self._handle(splitter.feed(bytes(data)))
                # Back-pressure reaches this agent alone, through its pipe. That is not a stall.
                self._silent_since = inf
                await self._channel.wait_for_room()
                self._note_activity()
            await self._handle(splitter.feed(b"\n"))
        except LineTooLong:
            self._end(Fault(stage=Stage.PROTOCOL, message="a line exceeds the limit of 32 MiB"))
        except Exception as bug:
            log.exception("internal error while handling an agent's message")
            self._end(link.internal_fault(bug))
        else:
            # The pipe of an agent that exits closes first, but its exit status says more.
            with trio.move_on_after(_EXIT_AFTER_EOF_SECONDS):
                await self._must_end.wait()
            self._end(Fault(stage=Stage.PROTOCOL, message="the agent closed its stdout"))

    async def _handle(self, lines: list[bytes]) -> None:
        receive, began = self._conversation.receive, time.monotonic()
        for line in lines:
            if time.monotonic() - began > _SLICE_SECONDS:
                # Let other agents and the beats run. A cancel here would lose lines already read.
                await trio.lowlevel.cancel_shielded_checkpoint()
                began = time.monotonic()
            if not receive(line) and line.strip():
                self._skipped_lines += 1
                if self._skipped_lines <= _SKIPPED_LINES_LOGGED:
                    shown = self._conversation.mask(line[:4000].decode(errors="replace"))[:200]
                    log.warning("agent %d: skipped a line on stdout: %r", self._agent.pid, shown)
            elif asked := self._incomplete:
                self._incomplete = None
                self._channel.put(link.to_line(await complete(asked, self._start)))

    def _emit(self, item: Event | link.Message) -> None:
        if type(item) is link.Answered:
            self._on_answered(item)
        elif type(item) is link.Asked:
            # Completing it takes a thread. `_handle` waits for that before it takes the next
            # line, so the request keeps its place among the agent's messages.
            self._incomplete = item
        else:
            self._channel.put(link.to_line(item))

    def _on_answered(self, answer: link.Answered) -> None:
        if answer.empty and not answer.fault:
            ends = self._stderr()
            log.warning("agent %d: empty answer; its stderr ends: %r", self._agent.pid, ends)
        if self._lease.reason:  # The answer says only that the agent is being stopped.
            self._wound_down.set()
        elif answer.fault and self._lease.must_report:
            self._held_failures.put(answer)
        else:
            self._channel.put(link.to_line(answer))

    async def _report_held_failures(self) -> None:
        """Pass each failed answer on, unless it proves to come from the machine's shutdown."""
        async for answers in self._held_failures:
            await self._lease.wait_for_pending_signal()
            if not self._lease.reason:
                for answer in answers:
                    self._channel.put(link.to_line(answer))

    # Stalls.

    def _note_activity(self) -> None:
        self._silent_since = trio.current_time()
        self._activity.notify()

    async def _watch_silence(self) -> None:
        """Report a stall once for each silence of `stall_notice` seconds in a turn."""
        while True:
            due = self._silent_since + self._stall_notice
            if due == inf or not (self._stall_notice and self._conversation.should_be_working):
                await self._activity.wait()
            elif due > trio.current_time():
                # Output does not move this deadline, which would cost a little at every read.
                await trio.sleep_until(due)
            else:
                call = self._conversation.updates.tools.newest_open
                stall = TurnStalled(
                    seconds=self._stall_notice,
                    tool_call_id=call.id if call else None,
                    title=call.title if call else None,
                )
                self._emit(link.Stalled(event=stall))
                self._silent_since = inf

    # Stopping.

    def _report_killed(self, processes: list[children.ProcessInfo]) -> None:
        if not self._is_ready or self._conversation.in_turn or self._wound_down.is_set():
            return  # The turn's end says that work was cut short.
        servers = self._start.mcp_servers.values()
        if commands := children.background_commands(self._agent.pid, processes, servers):
            self._emit(children.killed_notice(commands, self._conversation.mask))

    def _explain(self, fault: Fault) -> Fault:
        """Add the step that the agent died in and the end of its stderr, and mask secrets."""
        if fault.stage is Stage.EXIT and not self._is_ready:
            handshake = self._conversation.handshake
            # A kill from outside says nothing against the conversation that it was loading.
            was_killed = self._status < 0
            fault = Fault(
                stage=Stage.START if was_killed else handshake.stage,
                message=f"{fault.message} before it answered {handshake.step}",
            )
        fault = self._conversation.masked(fault)
        return fault if fault.stage is Stage.SETTINGS else evolve(fault, stderr=self._stderr())

    def _stderr(self) -> str:
        return self._conversation.mask(self._agent.stderr_tail())[-_STDERR_SHOWN_CHARACTERS:]
