"""A boot's runtimes on other machines: it starts them on demand, and ends them when idle.

A host has one runtime for all its sessions, and under Slurm each session has its own. Those that
earlier boots left are picked up. On a host they take no new agents.
"""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import inf

import attrs
import trio

from kandev_trio.backend.settings import Settings
from kandev_trio.protocol import link
from kandev_trio.protocol.errors import InvalidRequest, StoreError
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.packets import Leftovers
from kandev_trio.remote import commands, records
from kandev_trio.remote.host import DIAL_BEATS, HostAgentctl, Unreached
from kandev_trio.remote.job import JobAgentctl
from kandev_trio.remote.records import Record
from kandev_trio.remote.remains import MARGIN_SECONDS, Remains
from kandev_trio.remote.slurm import Slurm, SlurmFailed
from kandev_trio.runtime.runtime import Fate, LinkDown, Runtime
from kandev_trio.support.home import Home
from kandev_trio.support.shutdown import Shutdown
from kandev_trio.support.tasks import background, plain_nursery

log = logging.getLogger(__name__)

# So that the next agent on a host starts as quickly as a local one.
_LINGER_SECONDS = 30
_CONFIRM_SECONDS = 2
_SIGN_OF_LIFE_SECONDS = 1
_STOP_WHAT_WE_FIND_SECONDS = 5
_STOP_SECONDS = 0.7
# Longer, since no lease ends a job that is still pending.
_CANCEL_JOBS_SECONDS = 3
_LEAST_LINGER_SECONDS = 0.25
_GIVEN_UP = Fate(link.halted(Reason.BACKEND_SHUTDOWN))


@attrs.frozen
class Need:
    """A runtime on this machine: the shared one, or one for `session` alone."""

    machine: str
    session: str | None


class Machines:
    """`picks_up` is False for a boot that stops what it finds."""

    _hosts: trio.Nursery
    _jobs: trio.Nursery

    def __init__(self, home: Home, settings: Settings, shutdown: Shutdown, picks_up: bool) -> None:
        self._home = home
        self._settings = settings
        self._shutdown = shutdown
        self._picks_up = picks_up
        self._slurm = Slurm(home.tag, self._job_names)
        found = records.find(home)
        self._remains = Remains(home, [record for record in found if _is_over(record)])
        self._ways = [self._way(each, is_inherited=True) for each in found if not _is_over(each)]
        self._needs = Counter[Need]()
        self._is_open = trio.Event()
        self._released = trio.Event()
        self._keeps = False
        for way in self._ways:
            if way.record.ends_by or not picks_up:
                way.runtime.dismiss()

    def way_to(self, runtime_id: str | None) -> HostAgentctl | None:
        return next((way for way in self._ways if way.record.id == runtime_id), None)

    def why_queue_stops(self, machine: str | None, otherwise: str | None) -> str | None:
        """At a boot. A queue goes on if something on its machine has been kept for us."""
        ways = [way for way in self._ways if way.record.machine == machine]
        if any(way.is_usable for way in ways):
            return None
        return Reason.BACKEND_SHUTDOWN if ways and not self._picks_up else otherwise

    def is_connected(self, machine: str) -> bool:
        return any(way.record.machine == machine and way.runtime.holding for way in self._ways)

    def has_broken_link(self, machine: str) -> bool:
        runtimes = (way.runtime for way in self._ways if way.record.machine == machine)
        return any(each.members and not (each.holding or each.fate) for each in runtimes)

    def need_of(self, machine: str, session_id: str) -> Need:
        config = self._settings.latest().machines.get(machine)
        return Need(machine, session_id if config and config.kind == "slurm" else None)

    @contextmanager
    def needing(self, need: Need) -> Iterator[None]:
        """Keep that runtime for the block, even while nothing runs on it."""
        self._needs[need] += 1
        try:
            yield
        finally:
            self._needs[need] -= 1
            if not self._needs[need]:
                del self._needs[need]
                self._wake_all()

    def at_hand(self, need: Need) -> HostAgentctl | None:
        """One for it whose link is up now."""
        ways = (way for way in self._ways if self._serves(way, need))
        return next((way for way in ways if way.runtime.holding), None)

    async def reach(
        self,
        need: Need,
        on_waiting: Callable[[str | None], None] = lambda reason: None,
        *,
        is_patient: bool = True,
    ) -> HostAgentctl:
        """Get its link up, starting it if need be. Call it while `needing`. Raises Unreached."""
        while True:
            way = next((way for way in self._ways if self._serves(way, need)), None)
            way = way or self._start(need)
            try:
                await _attached(way, on_waiting, is_patient=is_patient)
            finally:
                on_waiting(None)
            runtime = way.runtime
            if runtime.fate and not (runtime.was_attached or way.is_inherited):
                raise Unreached(runtime.fate.fault)
            if runtime.holding and way.is_usable:
                with suppress(LinkDown):
                    await self._remains.clear(way)
                    return way

    async def reach_soon(self, need: Need, seconds: float) -> HostAgentctl:
        """As `reach`, for a person who waits."""
        reasons: list[str | None] = []
        with trio.move_on_after(seconds):
            return await self.reach(need, reasons.append, is_patient=False)
        if reason := next(filter(None, reversed(reasons)), None):
            raise Unreached(commands.still_pending(need.machine, reason, seconds))
        raise Unreached(commands.unreachable(need.machine, f"no answer after {seconds:g} s"))

    async def outlive_jobs(
        self, need: Need, last_runtime: str, on_waiting: Callable[[str | None], None]
    ) -> None:
        """Under Slurm, wait until the session's earlier jobs have ended, or must have."""
        config = self._settings.latest().machines.get(need.machine)
        last = self.way_to(last_runtime)
        if not (need.session and config) or (last and self._serves(last, need)):
            return
        seconds = self.certainly_ended_in(last_runtime)
        with trio.move_on_after(seconds or config.keep_turns + MARGIN_SECONDS):
            self._slurm.hurry()
            try:
                with suppress(SlurmFailed):  # Then `sbatch` will say what is wrong.
                    while earlier := await self._earlier_job(need.session):
                        on_waiting(f"its earlier job, {earlier.id}, has not ended")
            finally:
                on_waiting(None)

    def record_of(self, runtime_id: str | None) -> Record | None:
        """None if nothing of it can be left."""
        way = self.way_to(runtime_id)
        return way.record if way else self._remains.find(runtime_id)

    def ends_by(self, runtime_id: str | None) -> float | None:
        """When the lease ends a runtime's agents, if it is out of reach."""
        if way := self.way_to(runtime_id):
            return None if way.runtime.holding else way.ends_by
        record = self._remains.find(runtime_id)
        return record.may_work_until if record else None

    def certainly_ended_in(self, runtime_id: str) -> float:
        """The seconds to wait for a runtime that nobody can ask: its lease, and a minute."""
        record = self._remains.find(runtime_id)
        ends_by = record.ends_by if record else self.ends_by(runtime_id)
        return max(0, ends_by + MARGIN_SECONDS - time.time()) if ends_by else 0

    async def confirm_lease(self, seconds: float) -> None:
        """Get ready for a reload. A machine that is out of reach does not hold that up."""
        with trio.move_on_after(_CONFIRM_SECONDS):
            async with plain_nursery() as nursery:
                for way in self._ways:
                    way.runtime.lease = max(way.record.config.keep_turns, seconds)
                    if way.runtime.holding:
                        nursery.start_soon(way.runtime.confirm)

    def restore_lease(self) -> None:
        for way in self._ways:
            way.runtime.lease = way.record.config.keep_turns

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Run until `release`, and every runtime has been kept or told to stop."""
        async with background() as watching:
            self._shutdown.start_soon(watching, self._slurm.run)
            if any(each.kind == "slurm" for each in self._settings.latest().machines.values()):
                self._slurm.doubt()
            async with plain_nursery() as self._jobs, plain_nursery() as self._hosts:
                for way in self._ways:
                    self._start_keeping(way)
                task_status.started()
                await self._released.wait()
                self._hosts.cancel_scope.relative_deadline = _STOP_SECONDS
                for_jobs = _STOP_SECONDS if self._keeps else _CANCEL_JOBS_SECONDS
                self._jobs.cancel_scope.relative_deadline = for_jobs

    def open(self) -> None:
        """The sessions have their tasks, and have said what they need."""
        self._is_open.set()

    def release(self, *, keep: bool) -> None:
        """Step 4 of shutdown: the sessions are done with their agents."""
        self._keeps = keep
        self._is_open.set()
        self._released.set()
        self._wake_all()

    def _start(self, need: Need) -> HostAgentctl:
        if self._shutdown.begun:
            raise Unreached(link.halted(Reason.BACKEND_SHUTDOWN))
        try:
            record = Record(
                id=secrets.token_hex(8),
                home=self._home.tag,
                machine=need.machine,
                config=self._settings.machine(need.machine),
                token=secrets.token_urlsafe(32),
                session=need.session,
            )
            records.write(self._home, record)
        except (InvalidRequest, StoreError) as error:
            lasts = isinstance(error, InvalidRequest)
            raise Unreached(commands.unreachable(need.machine, error, lasts=lasts)) from None
        self._ways.append(way := self._way(record, is_inherited=False))
        self._start_keeping(way)
        return way

    def _start_keeping(self, way: HostAgentctl) -> None:
        nursery = self._jobs if isinstance(way, JobAgentctl) else self._hosts
        self._shutdown.start_soon(nursery, partial(self._keep, way))

    def _way(self, record: Record, *, is_inherited: bool) -> HostAgentctl:
        if record.config.kind == "slurm":
            slurm = self._slurm
            return JobAgentctl(record, self._home, self._inquest, slurm, is_inherited=is_inherited)
        return HostAgentctl(record, self._home, self._inquest, is_inherited=is_inherited)

    async def _inquest(self, record: Record) -> Leftovers | None:
        """Only another agentctl there can tell how one has ended."""
        with self.needing(need := Need(record.machine, record.session)):
            return await self._remains.examine(await self.reach(need), record)

    async def _earlier_job(self, session: str) -> commands.Job | None:
        """One that has not ended. A job that a `diff` has started meanwhile is no earlier one."""
        jobs = await self._slurm.look(self._slurm.job_name(session))
        in_use = {way.name for way in self._ways if isinstance(way, JobAgentctl) and way.is_usable}
        return next((job for job in jobs if job.is_alive and job.name not in in_use), None)

    def _serves(self, way: HostAgentctl, need: Need) -> bool:
        """A job is worth its place in the queue, whichever boot has submitted it."""
        config = self._settings.last_read().machines.get(need.machine)
        is_current = way.record.config == config and not way.is_inherited
        is_for_it = _need_met_by(way) == need and way.is_usable
        return is_for_it and (is_current or isinstance(way, JobAgentctl))

    def _is_needed(self, way: HostAgentctl) -> bool:
        need = _need_met_by(way)
        return bool(way.runtime.members) or (need in self._needs and self._serves(way, need))

    async def _keep(self, way: HostAgentctl) -> None:
        """One runtime's life."""
        runtime = way.runtime
        try:
            async with background() as nursery:
                nursery.start_soon(_run_link, runtime)
                nursery.start_soon(self._give_up_if_it_delays, way)
                await self._until_idle(way)
                if self._keeps and not (runtime.fate or runtime.is_dismissed):
                    return
                await way.stop()
        finally:
            if runtime.is_dismissed:
                self._ways.remove(way)
                self._remains.add(way)
        if other := self.at_hand(_need_met_by(way)):
            with suppress(LinkDown, InvalidRequest):  # The next contact tries again.
                await self._remains.clear(other)

    async def _until_idle(self, way: HostAgentctl) -> None:
        runtime, is_released = way.runtime, self._released.is_set
        if not runtime.is_dismissed:
            await self._is_open.wait()
        runtime.open()
        while not is_released():
            # Never in a shutdown, which may yet keep it.
            await runtime.changes.until(
                lambda: is_released() or not (self._is_needed(way) or self._shutdown.begun)
            )
            if not way.is_usable and not runtime.members:
                return
            lingers = runtime.holding and self._serves(way, Need(way.record.machine, None))
            with trio.move_on_after(_LINGER_SECONDS if lingers else _LEAST_LINGER_SECONDS):
                await runtime.changes.until(lambda: is_released() or self._is_needed(way))
            if not self._is_needed(way):  # A new need wakes nobody.
                return

    async def _give_up_if_it_delays(self, way: HostAgentctl) -> None:
        """Neither a shutdown nor a boot that stops what it finds waits for a silent machine."""
        runtime = way.runtime
        if runtime.is_dismissed:
            await trio.sleep(_STOP_WHAT_WE_FIND_SECONDS)
        else:
            await self._shutdown.wait()
            while self._shutdown.keeping or runtime.holding:
                heard = runtime.packets_heard
                runtime.beat()
                await trio.sleep(_SIGN_OF_LIFE_SECONDS)
                if runtime.packets_heard == heard and not self._shutdown.keeping:
                    runtime.hang_up()
                    break
        runtime.disown(_GIVEN_UP)

    def _job_names(self) -> set[str]:
        return {way.name for way in self._ways if isinstance(way, JobAgentctl)}

    def _wake_all(self) -> None:
        for way in self._ways:
            way.runtime.changes.notify()


def _is_over(record: Record) -> bool:
    return record.has_ended or (record.ends_by is not None and record.ends_by < time.time())


def _need_met_by(way: HostAgentctl) -> Need:
    return Need(way.record.machine, way.record.session)


async def _attached(
    way: HostAgentctl, on_waiting: Callable[[str | None], None], *, is_patient: bool
) -> None:
    """Return when its link is up, or it is of no more use. A broken one gets a try or a while."""
    runtime, failed_before = way.runtime, way.failed_dials
    way.hurry()
    with trio.move_on_after(DIAL_BEATS if way.record.host else inf):
        while is_patient or way.failed_dials <= failed_before:
            if runtime.holding or not way.is_usable:
                return
            on_waiting(way.waiting_reason)
            await runtime.changes.wait()
    raise Unreached(commands.unreachable(way.record.machine, way.problem))


async def _run_link(runtime: Runtime) -> None:
    try:
        await runtime.run()
    except Exception as bug:  # It is the trouble of this runtime's sessions alone.
        log.exception("internal error in the runtime %s", runtime.id)
        runtime.end(Fate(link.internal_fault(bug)))
