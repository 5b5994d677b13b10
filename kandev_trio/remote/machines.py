"""Finds or starts the runtime that a session needs on its machine, and clears up after ended ones.

A host has one runtime for all its sessions, and under Slurm each session has its own. Those that
earlier boots left are picked up. On a host they take no new agents.
"""

import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from math import inf
from typing import Protocol

import attrs
import trio

from kandev_trio.protocol import link, operations
from kandev_trio.protocol.errors import InvalidRequest, StoreError
from kandev_trio.protocol.link import FaultError
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.packets import Leftovers, Packet
from kandev_trio.protocol.values import evolve
from kandev_trio.remote import commands
from kandev_trio.remote.host import DIAL_BEATS, HostTransport, RemoteRecord, remote_records
from kandev_trio.remote.slurm import Slurm, SlurmFailed, UnreadableRow
from kandev_trio.remote.slurm_job import JobTransport
from kandev_trio.runtime import transfer
from kandev_trio.runtime.manager import Location, OnWaiting, Runtimes
from kandev_trio.runtime.runtime import AgentRuntime, LinkDown, Transport
from kandev_trio.support.config_file import ConfigFile
from kandev_trio.support.home import Home
from kandev_trio.support.shutdown import AT_ONCE, Shutdown
from kandev_trio.workspace.git import scratch_folder

_MARGIN_SECONDS = 60
"""Beyond its lease, after which an agentctl that nobody can ask has certainly ended."""
_REQUEST_SECONDS = 12
_LOOK_SECONDS = 1
_LEAVING_SECONDS = 8


@attrs.frozen
class Target:
    """Names a runtime on a machine: the shared one, or one for `session` alone."""

    machine: str
    session: str | None


class LateFrames(Protocol):
    """Takes the frames that an agentctl has kept for turns that were given up during a cut."""

    def are_awaited(self, runtime_id: str) -> bool: ...

    async def store(self, runtime_id: str, frames: Sequence[Packet], via: Transport) -> None: ...


class Machines:
    """Finds or starts the runtimes on other machines, and remembers those that have ended.

    `picks_up` is False for a boot that stops what it finds.
    """

    def __init__(
        self,
        runtimes: Runtimes,
        home: Home,
        config: ConfigFile,
        shutdown: Shutdown,
        late: LateFrames,
        *,
        picks_up: bool,
    ) -> None:
        self.home = home
        self.shutdown = shutdown
        self.config = config
        self.picks_up = picks_up
        self.slurm = Slurm(home.tag, self._job_names)
        self._runtimes = runtimes
        self._late = late
        self._fetching_late = defaultdict[str, trio.Lock](trio.Lock)
        self._reservations = Counter[Target]()
        self._ended: dict[str, RemoteRecord] = {}
        """The runtimes that we no longer dial, but of which something may be left."""
        for record in remote_records(home):
            if record.has_ended or (record.ends_by or inf) < time.time():
                self._ended[record.id] = record
                continue
            runtime = self._transport(record, is_inherited=True).runtime
            runtimes.inherit(runtime)
            if record.ends_by or not picks_up:
                runtime.dismiss()

    def start(self) -> None:
        """Dial the runtimes that earlier boots left, and begin to watch Slurm's queue."""
        self._runtimes.start_shared(self.slurm.run)
        if any(each.kind == "slurm" for each in self.config.latest().machines.values()):
            self.slurm.look_for_strays()
        for transport in self.transports():
            self._runtimes.start(transport.runtime)

    def transports(self, machine: str | None = None) -> list[HostTransport]:
        """The transports that have not been stopped, of one machine or of all."""
        every = (runtime.transport for runtime in self._runtimes.all)
        remote = (each for each in every if isinstance(each, HostTransport))
        return [each for each in remote if machine in (None, each.record.machine)]

    def transport_of(self, runtime_id: str | None) -> HostTransport | None:
        return next((each for each in self.transports() if each.record.id == runtime_id), None)

    def record_of(self, runtime_id: str | None) -> RemoteRecord | None:
        """None if nothing of that runtime can be left."""
        transport = self.transport_of(runtime_id)
        return transport.record if transport else self._ended.get(runtime_id or "")

    @contextmanager
    def reserved(self, target: Target) -> Iterator[None]:
        """Keep that runtime for the block, even while nothing runs on it."""
        self._reservations[target] += 1
        try:
            yield
        finally:
            self._reservations[target] -= 1
            if not self._reservations[target]:
                del self._reservations[target]
                for transport in self.transports(target.machine):
                    transport.runtime.changes.notify()

    def serving(self, target: Target) -> HostTransport | None:
        """The runtime that would take the target's new agents, if there is one yet."""
        ours = (each for each in self.transports() if _target_of(each.record) == target)
        return next(filter(self.is_current, ours), None)

    async def reach(
        self, target: Target, on_waiting: OnWaiting, *, is_patient: bool = True
    ) -> HostTransport:
        """Get its link up, starting it if need be. Call it while `reserved`. Raises FaultError."""
        while True:
            transport = self.serving(target) or self._start(target)
            try:
                await _until_attached(transport, on_waiting, is_patient=is_patient)
            finally:
                on_waiting(None)
            runtime = transport.runtime
            if runtime.exit and not (runtime.was_attached or transport.is_inherited):
                raise FaultError(runtime.exit.fault)
            if runtime.is_linked and runtime.is_usable:
                with suppress(LinkDown):
                    await self._clear_ended(transport)
                    return transport

    async def reach_soon(self, target: Target, seconds: float) -> HostTransport:
        """As `reach`, for a person who waits."""
        reasons: list[str | None] = []
        with trio.move_on_after(seconds):
            return await self.reach(target, reasons.append, is_patient=False)
        if reason := next(filter(None, reversed(reasons)), None):
            raise FaultError(commands.still_pending(target.machine, reason, seconds))
        raise FaultError(link.unreachable(target.machine, f"no answer after {seconds:g} s"))

    def ends_by(self, runtime_id: str | None) -> float | None:
        """When the lease ends a runtime's agents, if it is out of reach."""
        if transport := self.transport_of(runtime_id):
            return None if transport.runtime.is_linked else transport.ends_by
        record = self.record_of(runtime_id)
        return record.may_work_until if record else None

    def certainly_ended_in(self, runtime_id: str) -> float:
        """The seconds to wait for a runtime that nobody can ask: its lease, and a minute."""
        record = self._ended.get(runtime_id)
        ends_by = record.ends_by if record else self.ends_by(runtime_id)
        return max(0, ends_by + _MARGIN_SECONDS - time.time()) if ends_by else 0

    async def store_late_frames(self, record: RemoteRecord, via: HostTransport) -> None:
        """Store what a runtime that was given up has kept. Raises LinkDown or InvalidRequest."""
        transport = self.transport_of(record.id)
        if transport and transport.runtime.is_usable:
            return
        async with self._fetching_late[record.machine]:
            if self.is_awaited(record):
                # It may still be leaving, and it writes its leftovers last.
                ending = operations.Sweep(tag=f"{record.tag}/agentctl", patience=_LEAVING_SECONDS)
                await via.runtime.call(ending)
                left = await _fetch_leftovers(via.runtime, record)
                await self._late.store(record.id, left.frames if left else (), via)

    # As the transports' `Fleet`.

    def is_awaited(self, record: RemoteRecord) -> bool:
        return self._late.are_awaited(record.id)

    def is_current(self, transport: HostTransport) -> bool:
        config = self.config.last_read().machines.get(transport.record.machine)
        is_as_configured = transport.record.config == config and not transport.is_inherited
        # A job is worth its place in Slurm's queue, whichever boot has submitted it.
        return transport.runtime.is_usable and (
            is_as_configured or isinstance(transport, JobTransport)
        )

    def is_reserved(self, record: RemoteRecord) -> bool:
        return _target_of(record) in self._reservations

    async def read_leftovers(self, record: RemoteRecord) -> Leftovers | None:
        """Only another agentctl there can read them. They stay until `_clear_ended`."""
        with self.reserved(target := _target_of(record)):
            via = (await self.reach(target, lambda reason: None)).runtime
            await via.call(operations.Sweep(tag=record.tag))
            return await _fetch_leftovers(via, record)

    def on_dismissed(self, transport: HostTransport) -> None:
        """If it has not ended yet, its record tells the next boot that a stop is owed."""
        if transport.left_nothing:
            transport.record.delete(self.home)
        else:
            has_ended = transport.runtime.exit is not None
            transport.remember(
                evolve(transport.record, ends_by=transport.ends_by, has_ended=has_ended)
            )
            self._ended[transport.record.id] = transport.record

    async def clear_away(self, record: RemoteRecord) -> None:
        other = self.serving(_target_of(record))
        if other and other.runtime.is_linked:
            # The next contact tries again.
            with suppress(LinkDown, InvalidRequest), self.shutdown.move_on_at(AT_ONCE):
                await self._clear_ended(other)

    async def _clear_ended(self, via: HostTransport) -> None:
        """End and delete all that ended runtimes have left on this one's machine."""
        for record in [each for each in self._ended.values() if each.machine == via.record.machine]:
            is_elsewhere = record.host != via.record.host
            if record.id not in self._ended or (
                is_elsewhere and self.certainly_ended_in(record.id)
            ):
                continue
            await self.store_late_frames(record, via)
            await via.runtime.call(operations.Sweep(tag=record.tag))
            with suppress(InvalidRequest):
                await via.runtime.call(operations.DeleteFile(file=record.id))
            self._ended.pop(record.id, None)
            record.delete(self.home)

    def _start(self, target: Target) -> HostTransport:
        if self.shutdown.begun:
            raise FaultError(link.halted(Reason.BACKEND_SHUTDOWN))
        try:
            record = RemoteRecord(
                id=secrets.token_hex(8),
                home=self.home.tag,
                machine=target.machine,
                config=self.config.machine(target.machine),
                token=secrets.token_urlsafe(32),
                session=target.session,
            )
            record.write(self.home)
        except (InvalidRequest, StoreError) as error:
            lasts = isinstance(error, InvalidRequest)
            raise FaultError(link.unreachable(target.machine, error, lasts=lasts)) from None
        transport = self._transport(record, is_inherited=False)
        self._runtimes.start(transport.runtime)
        return transport

    def _transport(self, record: RemoteRecord, *, is_inherited: bool) -> HostTransport:
        if record.config.kind == "slurm":
            return JobTransport(record, self, self.slurm, is_inherited=is_inherited)
        return HostTransport(record, self, is_inherited=is_inherited)

    def _job_names(self) -> set[str]:
        return {each.name for each in self.transports() if isinstance(each, JobTransport)}


@attrs.frozen
class OtherMachine:
    """The `Location` of one session on a machine. `here` is this machine's."""

    _machines: Machines
    name: str
    _session_id: str
    _here: Location

    is_lost = False

    @property
    def max_running_turns(self) -> float:
        config = self._machines.config.last_read().machines.get(self.name)
        return (config and config.slots) or inf

    def reserved(self) -> AbstractContextManager[None]:
        return self._machines.reserved(self._target())

    async def connect(
        self, agent_runtime: AgentRuntime | None, last_id: str | None, on_waiting: OnWaiting
    ) -> AgentRuntime:
        if agent_runtime:
            return agent_runtime
        target = self._target()
        if last_id and target.session:
            await self._outlive_jobs(target, last_id, on_waiting)
        transport = await self._machines.reach(target, on_waiting)
        earlier = self._machines.record_of(last_id)
        if earlier and not target.session and earlier.host != transport.record.host:
            # The machine's name leads to another host by now, from where no sweep reaches.
            while seconds := self._machines.certainly_ended_in(earlier.id):  # noqa: ASYNC110
                await trio.sleep(min(seconds, _LOOK_SECONDS))
        if earlier:
            await self._machines.store_late_frames(earlier, transport)
        await self.sweep_earlier(transport.runtime, last_id)
        return transport.runtime

    def at_hand(self) -> AgentRuntime | None:
        transport = self._machines.serving(self._target())
        return transport.runtime if transport and transport.runtime.is_linked else None

    async def connect_soon(self) -> AgentRuntime:
        return (await self._machines.reach_soon(self._target(), _REQUEST_SECONDS)).runtime

    async def sweep_earlier(self, via: AgentRuntime, last_id: str | None) -> None:
        if earlier := self._machines.record_of(last_id):
            await via.call(operations.Sweep(tag=f"{earlier.tag}/{self._session_id}"))

    def why_queue_stops(self) -> Reason | None:
        """A queue goes on if something on its machine, or else on this one, was kept for us."""
        transports = self._machines.transports(self.name)
        if any(each.runtime.is_usable for each in transports):
            return None
        if transports and not self._machines.picks_up:
            return Reason.BACKEND_SHUTDOWN
        return self._here.why_queue_stops()

    def may_work_until(self, runtime_id: str | None) -> float | None:
        return self._machines.ends_by(runtime_id)

    def _target(self) -> Target:
        config = self._machines.config.latest().machines.get(self.name)
        return Target(self.name, self._session_id if config and config.kind == "slurm" else None)

    async def _outlive_jobs(self, target: Target, last_id: str, on_waiting: OnWaiting) -> None:
        """Wait until the session's earlier Slurm jobs have ended, or must have."""
        machines, serving = self._machines, self._machines.serving(target)
        if serving and serving.record.id == last_id:
            return
        lease = machines.config.machine(self.name).keep_turns
        with trio.move_on_after(machines.certainly_ended_in(last_id) or lease + _MARGIN_SECONDS):
            machines.slurm.hurry()
            try:
                while earlier := await self._earlier_job():
                    on_waiting(f"its earlier job, {earlier.id}, has not ended")
            except UnreadableRow as problem:
                raise FaultError(link.unreachable(self.name, problem, lasts=True)) from None
            except SlurmFailed:
                pass  # `sbatch` will say what is wrong.
            finally:
                on_waiting(None)

    async def _earlier_job(self) -> commands.Job | None:
        """Find a live job of the session's that is not in use, as one that a `diff` started is."""
        slurm = self._machines.slurm
        jobs = await slurm.look(slurm.job_name(self._session_id))
        usable = (each for each in self._machines.transports() if each.runtime.is_usable)
        in_use = {each.name for each in usable if isinstance(each, JobTransport)}
        return next((job for job in jobs if job.is_alive and job.name not in in_use), None)


async def _fetch_leftovers(via: AgentRuntime, record: RemoteRecord) -> Leftovers | None:
    async with scratch_folder() as scratch:
        with suppress(ValueError):
            await transfer.fetch(via, f"{record.id}/{operations.LEFTOVERS}", scratch / "left")
            return Leftovers.decode(await trio.Path(scratch / "left").read_bytes())
    return None


def _target_of(record: RemoteRecord) -> Target:
    return Target(record.machine, record.session)


async def _until_attached(
    transport: HostTransport, on_waiting: OnWaiting, *, is_patient: bool
) -> None:
    """Return when its link is up, or it is of no more use. A broken one gets a try or a while."""
    runtime, failed_before = transport.runtime, transport.failed_dials
    transport.hurry()
    with trio.move_on_after(DIAL_BEATS if transport.record.host else inf):
        while is_patient or transport.failed_dials <= failed_before:
            if runtime.is_linked or not runtime.is_usable:
                return
            on_waiting(transport.waiting_reason)
            await runtime.changes.wait()
    raise FaultError(link.unreachable(transport.record.machine, transport.problem))
