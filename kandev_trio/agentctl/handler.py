"""The life of one agent process, from its start to the end of all that it started."""

import logging
import time
from contextlib import aclosing
from functools import partial
from math import inf
from pathlib import Path

import trio

from kandev_trio.acp.lines import LineSplitter, LineTooLong
from kandev_trio.agentctl import jobs
from kandev_trio.agentctl.channel import Channel
from kandev_trio.agentctl.conversation import Conversation
from kandev_trio.agentctl.faults import StartFailed
from kandev_trio.agentctl.lease import Lease
from kandev_trio.agentctl.mcp_filling import fill_mcp_servers
from kandev_trio.agentctl.process import AgentProcess
from kandev_trio.agentctl.reaper import Reaper
from kandev_trio.agentctl.zones import local_zone
from kandev_trio.protocol import link
from kandev_trio.protocol.events import Event, TurnStalled
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.values import evolve
from kandev_trio.support.tasks import BulkLane, Changes, background
from kandev_trio.workspace.paths import resolve_paths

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


class Handler:
    """Starts the agent, passes commands to it and reports from it, and stops it."""

    _agent: AgentProcess
    _conversation: Conversation
    _nursery: trio.Nursery

    def __init__(
        self, start: link.Start, channel: Channel, reaper: Reaper, lane: BulkLane, lease: Lease
    ) -> None:
        self._start = start
        self._channel = channel
        self._reaper = reaper
        self._lane = lane
        self._lease = lease
        self._doubted: link.Answered | None = None
        self._wound_down = trio.Event()
        self._must_end = trio.Event()
        self._changes = Changes()
        self._ending: link.Stop | Fault | None = None
        self._refusal: Fault | None = None
        self._unresolved: link.Asked | None = None
        self._ready = False
        self._stall_notice = 0.0
        self._silent_since = inf
        self._alarm = trio.CancelScope()
        self._skipped_lines = 0

    async def run(self) -> link.Gone:
        """Return when the agent is gone. If this is cancelled or raises, the agent is killed."""
        if fault := await self._run_agent(self._start):
            await self._lease.doubt()
        self._pass_on_doubted()
        return link.Gone(fault=fault, exited_cleanly=not fault and self._agent.exited_cleanly)

    async def _run_agent(self, start: link.Start) -> Fault | None:
        in_thread = partial(trio.to_thread.run_sync, abandon_on_cancel=True)  # A mount can hang.
        with trio.move_on_after(start.timeout) as looking:
            start, notices = await in_thread(fill_mcp_servers, start)
            zone = await in_thread(local_zone, start.env)
        if looking.cancelled_caught:
            late = f"could not look up MCP commands and the time zone within {start.timeout:g} s"
            return Fault(stage=Stage.START, message=f"{late} (start_timeout)")
        try:
            self._agent = await AgentProcess.spawn(start, self._reaper)
        except (OSError, ValueError) as error:
            return _spawn_fault(start, error)
        async with aclosing(self._agent), background() as nursery:
            self._nursery = nursery
            for notice in notices:
                self._emit(notice)
            self._conversation = Conversation(
                start, zone, self._agent.stdin.put, self._emit, self._log_empty_answer
            )
            nursery.start_soon(self._agent.write_stdin)
            nursery.start_soon(self._obey)
            nursery.start_soon(self._halt_when_lease_ends)
            opened = trio.Event()
            nursery.start_soon(self._open, start, opened)
            nursery.start_soon(self._watch_exit)
            nursery.start_soon(self._watch_silence)
            async with trio.open_nursery() as readers:
                readers.start_soon(self._read_stdout, nursery)
                readers.start_soon(self._agent.read_stderr)
                await self._must_end.wait()
                ending = self._ending
                patience = ending.patience if isinstance(ending, link.Stop) else 0
                name_jobs = partial(self._name_jobs, start)
                await self._agent.stop(patience, self._close_conversation, name_jobs)
                # What the agent wrote last is still in its pipes, and bounded by them.
                self._channel.lift_back_pressure()
                readers.cancel_scope.relative_deadline = _DRAIN_SECONDS
            self._conversation.rpc.hang_up()
            await opened.wait()
        self._conversation.updates.tools.close_all()
        if not isinstance(ending, Fault):
            return None
        # An agent may refuse and exit at once. Whichever we saw first, the refusal says more.
        return self._explain(self._refusal or ending)

    def _end(self, ending: link.Stop | Fault) -> None:
        self._ending = self._ending or ending
        self._must_end.set()
        self._changes.notify()

    def _emit(self, item: Event | link.Message) -> None:
        if type(item) is link.Answered:
            self._on_answered(item)
        elif type(item) is link.Asked and (item.reads_only or item.request.paths):
            self._unresolved = item  # `_handle` sends it on, before it takes the next line.
        else:
            self._channel.put(link.to_line(item))

    def _on_answered(self, answer: link.Answered) -> None:
        if self._lease.reason:  # It says only that the agent is being stopped.
            self._wound_down.set()
        elif answer.fault and self._lease.is_awaited:
            self._doubted = answer
            self._nursery.start_soon(self._doubt)
        else:
            self._channel.put(link.to_line(answer))

    async def _doubt(self) -> None:
        await self._lease.doubt()
        self._pass_on_doubted()

    def _pass_on_doubted(self) -> None:
        answer, self._doubted = self._doubted, None
        if answer and not self._lease.reason:
            self._channel.put(link.to_line(answer))

    async def _halt_when_lease_ends(self) -> None:
        """As in a shutdown: the agent may wind its turn down, and is then stopped."""
        await self._lease.ended()
        self._channel.lift_back_pressure()
        if self._conversation.in_turn:
            self._conversation.cancel(link.Cancel(await_commands=False))
            with trio.move_on_after(_WIND_DOWN_SECONDS):
                await self._wound_down.wait()
        self._end(link.Stop(patience=_HALT_PATIENCE_SECONDS))

    async def _resolve_and_ask(self, asked: link.Asked) -> None:
        self._unresolved = None
        cwd, home = self._start.cwd, self._start.env.get("HOME")
        homes = await resolve_paths([home], cwd) if home else None
        resolved = evolve(
            asked,
            reads_only=asked.reads_only and await resolve_paths(asked.reads_only, cwd),
            real_paths=await resolve_paths(asked.request.paths, cwd),
            works_in=asked.works_in and await resolve_paths(asked.works_in, cwd),
            user_home=homes[0] if homes else None,
        )
        self._channel.put(link.to_line(resolved))

    async def _obey(self) -> None:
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
                    case link.Stop():
                        self._end(command)
            self._heard()

    async def _open(self, start: link.Start, opened: trio.Event) -> None:
        opening, timeout = self._conversation.opening, start.timeout
        try:
            with trio.fail_after(timeout):
                await opening.run()
        except StartFailed as failure:
            self._refusal = failure.fault
            self._end(failure.fault)
        except trio.EndOfChannel:
            pass  # The agent is gone, for a reason that is known already.
        except trio.TooSlowError:
            late = f"the agent did not answer {opening.step} within {timeout:g} s (start_timeout)"
            self._end(Fault(stage=Stage.START, message=late))
        else:
            continued = opening.conversation_id == start.conversation_id
            if continued and "resume" not in opening.abilities.capabilities:
                await self._outwait_replay()
            if start.awaits_login:
                await self._await_login_report()
            self._ready = True
            self._emit(self._conversation.ready(self._agent.pid))
        opened.set()

    async def _outwait_replay(self) -> None:
        """Some agents replay after they answer a load, which would pass for the next answer."""
        updates = self._conversation.updates
        silence = _AFTER_REPLAY_SECONDS if updates.replayed else _AFTER_LATE_REPLAY_SECONDS
        with trio.move_on_after(_LONGEST_REPLAY_SECONDS):
            before = None
            while updates.replayed != before and not self._must_end.is_set():
                before = updates.replayed
                with trio.move_on_after(silence):
                    await self._must_end.wait()
                silence = _AFTER_LATE_REPLAY_SECONDS

    async def _await_login_report(self) -> None:
        with trio.move_on_after(_LOGIN_REPORT_SECONDS):
            await self._changes.until(
                lambda: self._must_end.is_set() or not self._conversation.login_report_is_due
            )

    def _name_jobs(self, start: link.Start, seen: list[jobs.Seen]) -> None:
        if not self._ready or self._conversation.in_turn or self._wound_down.is_set():
            return  # The turn's end says that work was cut short.
        if found := jobs.background_jobs(self._agent.pid, seen, start.mcp_servers.values()):
            self._emit(jobs.killed_notice(found, self._conversation.mask))

    async def _close_conversation(self) -> None:
        closed = trio.Event()
        self._conversation.close(closed.set)
        await closed.wait()

    async def _read_stdout(self, nursery: trio.Nursery) -> None:
        splitter = LineSplitter()
        try:
            async for data in self._agent.stdout:
                if not self._must_end.is_set():  # Its last output has a deadline to meet.
                    await self._lane.take_turn(len(data))
                await self._handle(splitter.feed(bytes(data)))
                await self._await_backend()
            await self._handle(splitter.feed(b"\n"))
        except LineTooLong:
            self._end(Fault(stage=Stage.PROTOCOL, message="a line exceeds the limit of 32 MiB"))
        except Exception as bug:
            log.exception("internal error while handling an agent's message")
            self._end(link.internal_fault(bug))
        else:
            nursery.start_soon(self._end_if_it_lives_on)

    async def _handle(self, lines: list[bytes]) -> None:
        receive, began = self._conversation.receive, time.monotonic()
        for line in lines:
            if time.monotonic() - began > _SLICE_SECONDS:  # Other agents, and the health check.
                await trio.lowlevel.cancel_shielded_checkpoint()
                began = time.monotonic()
            if not receive(line) and line.strip():
                self._skipped_lines += 1
                if self._skipped_lines <= _SKIPPED_LINES_LOGGED:
                    shown = self._conversation.mask(line[:4000].decode(errors="replace"))[:200]
                    log.warning("agent %d: skipped a line on stdout: %r", self._agent.pid, shown)
            elif self._unresolved:
                await self._resolve_and_ask(self._unresolved)

    async def _await_backend(self) -> None:
        """Back-pressure reaches this agent alone, through its pipe. That wait is not silence."""
        self._silent_since = inf
        await self._channel.room()
        self._heard()

    def _heard(self) -> None:
        self._silent_since = trio.current_time()
        self._changes.notify()
        if self._alarm.deadline == inf:
            self._alarm.cancel()

    async def _end_if_it_lives_on(self) -> None:
        await trio.sleep(_EXIT_AFTER_EOF_SECONDS)
        self._end(Fault(stage=Stage.PROTOCOL, message="the agent closed its stdout"))

    async def _watch_exit(self) -> None:
        await self._agent.wait()
        self._end(Fault(stage=Stage.EXIT, message=f"the agent {self._agent.exit_description}"))

    async def _watch_silence(self) -> None:
        conversation = self._conversation
        while True:
            due = self._silent_since + self._stall_notice
            if not (conversation.should_be_working and self._stall_notice):
                due = inf
            if due > trio.current_time():
                with trio.move_on_at(due) as self._alarm:
                    await trio.sleep_forever()
                continue
            call = conversation.updates.tools.newest_open
            stall = TurnStalled(
                seconds=self._stall_notice,
                tool_call_id=call.id if call else None,
                title=call.state.title if call else None,
            )
            self._emit(link.Stalled(event=stall))
            self._silent_since = inf

    def _explain(self, fault: Fault) -> Fault:
        if fault.stage is Stage.EXIT and not self._ready:
            opening = self._conversation.opening
            message = f"{fault.message} before it answered {opening.step}"
            # A kill from outside says nothing against the conversation that it was loading.
            fault = Fault(
                stage=Stage.START if self._agent.was_killed else opening.phase, message=message
            )
        fault = self._conversation.masked(fault)
        if fault.stage is Stage.SETTINGS or not (tail := self._stderr()):
            return fault
        return evolve(fault, stderr=tail)

    def _stderr(self) -> str:
        return self._conversation.mask(self._agent.drain_stderr())[-_STDERR_SHOWN_CHARACTERS:]

    def _log_empty_answer(self) -> None:
        log.warning("agent %d: empty answer; its stderr ends: %r", self._agent.pid, self._stderr())


def _spawn_fault(start: link.Start, error: OSError | ValueError) -> Fault:
    if not Path(start.cwd).is_dir():
        return Fault(stage=Stage.START, message=f"the session's folder is gone: {start.cwd}")
    if isinstance(error, FileNotFoundError):
        return Fault(stage=Stage.SPAWN, message=f"command not found: {start.command[0]}")
    reason = error.strerror if isinstance(error, OSError) else error
    return Fault(stage=Stage.START, message=f"cannot run {start.command[0]}: {reason}")
