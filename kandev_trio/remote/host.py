"""The transport to an agentctl on a host that `ssh` or a command reaches.

`machines/ID.json` is written before anything is started there, so that a later boot can find it.
"""

import logging
import os
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Protocol

import attrs
import trio

from kandev_trio.protocol import link, operations
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.config import MachineConfig
from kandev_trio.protocol.errors import InvalidRequest, StoreError
from kandev_trio.protocol.limits import MIB
from kandev_trio.protocol.link import Fault, FaultError
from kandev_trio.protocol.outcome import HALTS, Reason
from kandev_trio.protocol.packets import DetachedStart, Leftovers
from kandev_trio.protocol.records import Placement
from kandev_trio.protocol.requests import sendable_environment
from kandev_trio.protocol.values import evolve, value
from kandev_trio.remote import commands, untrusted
from kandev_trio.remote.relay import BadCommand, ClientFailed, RelayOrder, open_relay
from kandev_trio.runtime.runtime import Exit, LinkDown, OtherVersion, Socket, Transport
from kandev_trio.support import websocket
from kandev_trio.support.home import Home, delete_records, read_records, write_record
from kandev_trio.support.shutdown import Shutdown
from kandev_trio.support.tasks import background

log = logging.getLogger(__name__)

DIAL_BEATS = 30
STOPPED = Exit(link.halted(Reason.BACKEND_SHUTDOWN))
_FIRST_LEASE_SECONDS = 60
_PAUSES_SECONDS = (0.1, 0.5, 1, 1, 2, 2, 3)
_SWEEP_SECONDS = 5
_CONFIRM_SECONDS = 2
_SIGN_OF_LIFE_SECONDS = 1
_STOP_WHAT_WE_FIND_SECONDS = 5
# So that the next agent on a host starts as quickly as a local one.
_LINGER_SECONDS = 30
_LEAST_LINGER_SECONDS = 0.25
_LARGEST_MESSAGE_BYTES = 128 * MIB


@value
class RemoteRecord:
    """One agentctl on another machine. It names its home, so that a copy of that ignores it."""

    id: str
    home: str
    machine: str
    config: MachineConfig
    """As it was then. An edit of `config.toml` does not move what runs already."""
    token: str = attrs.field(repr=False)
    session: str | None = None
    """The one session that it is for, if it is not shared."""
    host: str | None = None
    """Known once it has been reached."""
    job_id: str | None = None
    ends_by: float | None = None
    """Set once we have given it up: when its lease will have ended it, if we cannot."""
    has_ended: bool = False
    """Only its leftovers remain, and any processes that it did not live to sweep."""

    @property
    def may_work_until(self) -> float | None:
        """When its lease ends, if we have given it up and it may not have heard of that."""
        # `scancel` succeeds even if the job's node is out of reach.
        may_live = self.job_id or not self.has_ended
        return self.ends_by if may_live and (self.ends_by or 0) > time.time() else None

    @property
    def tag(self) -> str:
        """Not below the home's: a machine may share our process table, and a boot sweeps that."""
        return f"{self.home}-machine/{self.id}"

    def write(self, home: Home) -> None:
        """Raises StoreError."""
        write_record(home, _folder(home) / f"{self.id}.json", self)

    def delete(self, home: Home) -> None:
        if home.is_still_held():
            delete_records([_folder(home) / f"{self.id}.json"])


def remote_records(home: Home) -> list[RemoteRecord]:
    return [each for each in read_records(_folder(home), RemoteRecord) if each.home == home.tag]


def _folder(home: Home) -> Path:
    return home.path / "machines"


class Fleet(Protocol):
    """What a transport needs of `Machines`, which knows the other runtimes on its machine."""

    home: Home
    shutdown: Shutdown

    def is_current(self, transport: "HostTransport") -> bool:
        """Whether it would be given new agents."""

    def is_reserved(self, record: RemoteRecord) -> bool: ...

    def is_awaited(self, record: RemoteRecord) -> bool: ...

    async def read_leftovers(self, record: RemoteRecord) -> Leftovers | None:
        """Sweep after an agentctl that is gone, and read what it left. Raises as `reach` does."""

    def on_dismissed(self, transport: "HostTransport") -> None: ...

    async def clear_away(self, record: RemoteRecord) -> None:
        """Delete what ended runtimes have left on this record's machine, if a link to it is up."""


class _Gone(OSError):
    """The host has answered, and the agentctl is not there."""


class HostTransport(Transport):
    """The first dial starts agentctl, unless it `is_inherited` from an earlier boot.

    A link that is down says nothing of the agents. They are given up only when a dial has failed
    after the end of the lease, or when the host answers that agentctl is gone.
    """

    is_independent = True
    stop_seconds = 0.7
    waiting_reason: str | None = None

    def __init__(self, record: RemoteRecord, fleet: Fleet, *, is_inherited: bool) -> None:
        super().__init__(record.id, record.tag, record.config.keep_turns)
        self.record = record
        self.is_inherited = is_inherited
        self.failed_dials = 0
        """Since the link was last up."""
        self._fleet = fleet
        self._last_problem: Exception | None = None
        self._pause = trio.CancelScope()
        self._was_up = False

    @property
    def left_nothing(self) -> bool:
        """It never began, or has begun to exit because we told it to, with nothing to keep."""
        has_obeyed = self.runtime.leaving is Reason.BACKEND_SHUTDOWN
        return (has_obeyed and not self.runtime.keeps_late_frames) or not self.record.host

    @property
    def problem(self) -> str:
        """Why its link is down."""
        return self._explain(self._last_problem)

    @property
    def ends_by(self) -> float:
        """When its lease ends its agents, if it hears no more from us."""
        return self.record.ends_by or time.time() + self.runtime.lease - self.runtime.silent_beats

    def hurry(self) -> None:
        """Somebody waits for it. If the link is down, dial now."""
        self._pause.cancel()

    def remember(self, record: RemoteRecord) -> None:
        """Change its record. If the disk is full, the next boot finds out for itself."""
        if record != self.record:
            self.record = record
            with suppress(StoreError):
                record.write(self._fleet.home)

    # The link.

    async def run_link(self) -> None:
        try:
            await self.runtime.run()
        except Exception as bug:  # It is the trouble of this runtime's sessions alone.
            log.exception("internal error in the runtime %s", self.runtime.id)
            self.runtime.end(Exit(link.internal_fault(bug)))

    @asynccontextmanager
    async def dial(self) -> AsyncIterator[Socket]:
        record, self._was_up = self.record, False
        self.runtime.missed_beats = 0  # Each dial gets the whole patience.
        command = commands.relay_command(record.config, record.job_id)
        async with open_relay(command, f"{record.home}/relay", self._order()) as (answer, stream):
            if record.host not in (None, answer.host):
                raise OSError(f"its agents run on {record.host}, but {answer.host} has answered")
            if answer.state != "up":
                raise _Gone if answer.state == "gone" else OSError(answer.problem)
            self.remember(evolve(self.record, host=answer.host))
            socket = await websocket.greet(
                stream, "machine", link.PATH, record.token, _LARGEST_MESSAGE_BYTES
            )
            heard = self.runtime.packets_heard
            try:
                yield socket
            finally:
                self._was_up = self.runtime.packets_heard > heard

    async def after_disconnect(self, problem: Exception | None) -> Exit | None:
        leaving, self._last_problem = self.runtime.leaving, problem
        if isinstance(problem, OtherVersion):
            if not self._awaits_news():
                return self._cannot_use(problem, lasts=True)
            # It has been told to stop, and will leave its agents' last output in a file.
            return await self._try_again_within_lease(problem)
        if not (self.runtime.was_attached or self.is_inherited):
            return self._cannot_use(self.problem, lasts=_is_set_up_fault(problem))
        if leaving and not self._awaits_news():
            return Exit(link.halted(leaving))
        if isinstance(problem, _Gone):
            if how := await self._find_out_how_it_ended("its agentctl has died"):
                return how
        elif leaving and not self._was_up:
            return Exit(link.halted(leaving))
        return await self._try_again_within_lease(problem)

    @property
    def patience(self) -> int:
        if not self.runtime.is_linked:
            return DIAL_BEATS
        return round(min(max(self.runtime.lease / 3, 3), 8))

    async def on_silence(self) -> None:
        """Hanging up is all that can be done."""

    # Its executions.

    def environment(self, agent: Agent, given: Mapping[str, str] | None) -> Mapping[str, str]:
        return self.passed_on(given)

    def passed_on(self, given: Mapping[str, str] | None) -> dict[str, str]:
        """What the machine's `pass_env` lets through of a client's environment, or else of ours."""
        env = sendable_environment(os.environ) if given is None else given
        return {name: env[name] for name in self.record.config.pass_env if name in env}

    def placement(self, *, has_client_environment: bool) -> Placement:
        here, record = super().placement(has_client_environment=has_client_environment), self.record
        whose = here.environment if record.config.pass_env else "machine"
        return evolve(
            here, environment=whose, host=record.host, job_id=record.job_id, is_independent=True
        )

    def read_frame(self, lines: bytes) -> list[link.Message | link.Encoded]:
        return untrusted.read_frame(lines, self.record.machine)

    async def explain_halt(self, fault: Fault) -> Fault:
        runtime = self.runtime
        await runtime.changes.until(lambda: runtime.exit or runtime.is_dismissed)
        return runtime.exit.fault if runtime.exit and runtime.exit.fault.stopped_by else fault

    @property
    def is_awaited(self) -> bool:
        return self._fleet.is_awaited(self.record)

    async def sweep(self, tag: str) -> None:
        with suppress(LinkDown, InvalidRequest), trio.move_on_after(_SWEEP_SECONDS):
            await self.runtime.call(operations.Sweep(tag=tag))

    # Its life.

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        async with background() as nursery:
            nursery.start_soon(self._disown_if_it_delays_us)
            yield
        if self.runtime.is_dismissed:
            self._fleet.on_dismissed(self)
            await self._fleet.clear_away(self.record)

    @property
    def is_reserved(self) -> bool:
        return self._fleet.is_reserved(self.record) and self._fleet.is_current(self)

    @property
    def linger_seconds(self) -> float:
        if not self.runtime.is_usable:
            return 0
        is_shared = self.record.session is None and self._fleet.is_current(self)
        return _LINGER_SECONDS if is_shared and self.runtime.is_linked else _LEAST_LINGER_SECONDS

    async def extend_lease(self, seconds: float, *, store_token: bool) -> None:
        """A machine that is out of reach holds no reload up. Its own `keep_turns` must do."""
        self.runtime.lease = max(self.record.config.keep_turns, seconds)
        if self.runtime.is_linked:
            with trio.move_on_after(_CONFIRM_SECONDS):
                await self.runtime.confirm()

    def restore_lease(self) -> None:
        self.runtime.lease = self.record.config.keep_turns

    def leave_running(self) -> bool:
        return not (self.runtime.exit or self.runtime.is_dismissed)

    async def stop(self) -> None:
        """Tell it to exit. The stop is owed until that is done, or its lease has run out."""
        self.runtime.dismiss()
        if not self.runtime.is_linked:
            self._give_up()
            self.hurry()
        await self.runtime.changes.until(lambda: self.runtime.exit)

    def _give_up(self) -> None:
        """Note that no later boot is to pick it up."""
        self.remember(evolve(self.record, ends_by=self.ends_by))

    async def _disown_if_it_delays_us(self) -> None:
        """Neither a shutdown nor a boot that stops what it finds waits for a silent machine."""
        runtime, shutdown = self.runtime, self._fleet.shutdown
        if runtime.is_dismissed:
            await trio.sleep(_STOP_WHAT_WE_FIND_SECONDS)
        else:
            await shutdown.wait()
            if not shutdown.stops_turns:
                return
            while runtime.is_linked:
                heard = runtime.packets_heard
                runtime.beat()
                await trio.sleep(_SIGN_OF_LIFE_SECONDS)
                if runtime.packets_heard == heard:
                    runtime.hang_up()
                    # So that its sessions learn of the cut before they learn of the end.
                    await runtime.changes.until(lambda: not runtime.is_linked)
                    break
        runtime.disown(STOPPED)

    def _order(self) -> RelayOrder:
        is_first = not (self.is_inherited or self.record.host)
        return RelayOrder(runtime=self.record.id, start=self._start() if is_first else None)

    def _start(self) -> DetachedStart:
        record = self.record
        return DetachedStart(
            runtime=record.id,
            tag=record.tag,
            token_hash=websocket.hash_of(record.token.encode()),
            lease=max(self.runtime.lease, _FIRST_LEASE_SECONDS),
            folder=record.config.folder,
            asks_login_shell=record.config.kind == "ssh",
            has_ssh_agent=record.config.forward_agent,
        )

    def _awaits_news(self) -> bool:
        """Whether any of its executions has yet to send its last frame."""
        return not all(member.has_last_frame for member in self.runtime.members.values())

    def _cannot_use(self, problem: object, *, lasts: bool = False) -> Exit:
        """End it as unreachable. `lasts` says that no retry helps until a person acts."""
        if self.runtime.members:  # It has been told to stop them.
            return STOPPED
        if isinstance(problem, OtherVersion):
            problem = f"{problem}; upgrade the older of the two"
        return Exit(link.unreachable(self.record.machine, problem, lasts=lasts))

    def _explain(self, problem: Exception | None) -> str:
        if isinstance(problem, ClientFailed):
            if problem.status == commands.NOT_FOUND_STATUS:
                return f"{problem}. {commands.not_installed(self.record.config)}"
            if commands.is_too_old(str(problem)):
                return "the kandev-trio there is too old to run agents for us; upgrade it"
        if problem is None or isinstance(problem, websocket.Closed):
            return "it does not answer"
        return str(problem)

    async def _find_out_how_it_ended(self, if_unexplained: str) -> Exit | None:
        """agentctl is gone, and only its leftovers can say why. None if those are out of reach."""
        left, runtime = None, self.runtime
        runtime.is_gone = True
        runtime.changes.notify()
        if self._awaits_news():
            try:
                left = await self._fleet.read_leftovers(self.record)
            except FaultError as error:  # Such as another version there, which no wait mends.
                return STOPPED if error.fault.stage is link.Stage.MISCONFIGURED else None
            except (LinkDown, InvalidRequest):
                return None
        if left and left.reason in HALTS:
            return Exit(link.halted(Reason(left.reason)), left.frames)
        if runtime.leaving:
            return Exit(link.halted(runtime.leaving))
        return Exit(commands.lost(self.record.machine, if_unexplained))

    async def _try_again_within_lease(self, problem: Exception | None) -> Exit | None:
        """It is given up only after a failed dial: we may have been the one who was away."""
        runtime = self.runtime
        self.failed_dials = 0 if self._was_up else self.failed_dials + 1
        if self.failed_dials and runtime.silent_beats >= runtime.lease:
            why = f"no answer for {runtime.silent_beats} s: {self._explain(problem)}"
            return Exit(commands.lost(self.record.machine, why))
        runtime.changes.notify()
        with trio.CancelScope() as self._pause:
            await trio.sleep(_PAUSES_SECONDS[min(self.failed_dials, len(_PAUSES_SECONDS) - 1)])
        return None


def _is_set_up_fault(problem: Exception | None) -> bool:
    if isinstance(problem, ClientFailed):
        return commands.is_set_up_fault(problem.status, str(problem))
    return isinstance(problem, BadCommand)
