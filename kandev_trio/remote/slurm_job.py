"""The transport to an agentctl that is a Slurm job, and serves one session."""

import time
from contextlib import suppress

import trio

from kandev_trio.protocol import link
from kandev_trio.protocol.values import evolve
from kandev_trio.remote import commands
from kandev_trio.remote.commands import Job
from kandev_trio.remote.host import DIAL_BEATS, STOPPED, Fleet, HostTransport, RemoteRecord
from kandev_trio.remote.relay import RelayOrder
from kandev_trio.remote.slurm import Slurm, SlurmFailed, UnreadableRow
from kandev_trio.runtime.runtime import Exit, OtherVersion

_EXIT_SECONDS = 1
_JOB_START_SECONDS = 10
_RETRY_SECONDS = 5
# If it was heard so lately, it has finished nothing that we have missed.
_JUST_HEARD_BEATS = 15


class JobTransport(HostTransport):
    """When the link is down, the job's state decides, and never `srun`'s exit status."""

    stop_seconds = 3  # Longer than a host's, since no lease ends a job that is still pending.

    def __init__(
        self, record: RemoteRecord, fleet: Fleet, slurm: Slurm, *, is_inherited: bool
    ) -> None:
        super().__init__(record, fleet, is_inherited=is_inherited)
        self.name = slurm.job_name(record.session, record.id)
        self._slurm = slurm
        self._submitting = trio.Lock()
        self._may_exist = is_inherited
        self._is_running = record.host is not None
        self._ended_at: float | None = None

    @property
    def ends_by(self) -> float:
        return self._ended_at or super().ends_by

    @property
    def left_nothing(self) -> bool:
        return super().left_nothing and bool(self.record.host or not self._may_exist)

    async def after_disconnect(self, problem: Exception | None) -> Exit | None:
        leaving = self.runtime.leaving
        if isinstance(problem, OtherVersion):
            return self._cannot_use(problem, lasts=True)
        if leaving and self.runtime.is_dismissed:
            return Exit(link.halted(leaving))
        try:
            await self._submit_once()
        except SlurmFailed as failure:
            return self._cannot_use(failure, lasts=failure.lasts)
        if self._is_running:
            self._last_problem = problem
        if self._was_up:
            self._slurm.hurry()
        try:
            job = await self._until_it_waits_no_more()
        except SlurmFailed as failure:
            if not self.record.host:
                return self._cannot_use(failure, lasts=failure.lasts)
            return await self._try_again_within_lease(failure)
        if job is None or not job.is_alive or job.is_queued:
            return await self._after_its_end(job)
        was_running, self._is_running = self._is_running, job.state == "RUNNING" and not leaving
        if self.runtime.silent_beats < DIAL_BEATS and not (was_running and self.record.host):
            return None  # It is starting or ending, which says nothing of the lease.
        if not self.record.host:
            return self._cannot_use(self.problem)
        return await self._try_again_within_lease(problem)

    async def stop(self) -> None:
        """The job ends whether or not its agentctl can be told."""
        runtime = self.runtime
        runtime.dismiss()
        if runtime.is_linked:
            with trio.move_on_after(_EXIT_SECONDS):
                await runtime.changes.until(lambda: runtime.exit)
        async with self._submitting:
            while self._may_exist and not runtime.leaving:
                try:
                    await self._slurm.cancel(self.name)
                    self._may_exist = False
                except SlurmFailed:
                    self._give_up()
                    await trio.sleep(_RETRY_SECONDS)
        runtime.end(STOPPED)

    def _order(self) -> RelayOrder:
        if not self._is_running:
            raise ConnectionRefusedError("its job is not running")
        return RelayOrder(
            runtime=self.record.id, wait=0 if self.record.host else _JOB_START_SECONDS
        )

    async def _submit_once(self) -> None:
        async with self._submitting:
            if not (self._may_exist or self.runtime.is_dismissed):
                self._may_exist, config = True, self.record.config
                script = commands.job_script(config, self._start())
                command = commands.sbatch_command(config, self.name)
                job_id = await self._slurm.submit(command, script)
                self.remember(evolve(self.record, job_id=job_id))

    async def _until_it_waits_no_more(self) -> Job | None:
        """A job that is pending outwaits a controller that is down.

        One that has run and is back in the queue is not waited for, since its agentctl has ended.
        """
        while True:
            try:
                job = next(iter(await self._slurm.look(self.name)), None)
            except SlurmFailed as failure:
                if self.record.host or isinstance(failure, UnreadableRow):
                    raise
                self._wait_for("the controller does not answer")
                continue
            if job:
                # An earlier boot may have died before it could.
                self.remember(evolve(self.record, job_id=job.id))
            if job and job.is_waiting and not (job.is_queued and self.record.host):
                self._wait_for(job.reason if job.reason != "None" else job.state.capitalize())
            else:
                self._wait_for(None)
                return job

    def _wait_for(self, reason: str | None) -> None:
        if self.waiting_reason:
            self.runtime.silent_beats = 0
        self.waiting_reason = reason
        self.runtime.changes.notify()

    async def _after_its_end(self, job: Job | None) -> Exit:
        self._may_exist, self._ended_at, runtime = False, time.time(), self.runtime
        if job and job.is_queued:
            with suppress(SlurmFailed):  # Then it is cancelled later, as a stray.
                await self._slurm.cancel(self.name)
        halt, how = commands.halt_by(job), commands.describe_end(job, self.record.config)
        if not self.record.host:
            lasts = job is not None and job.lacked_its_program
            return Exit(halt) if halt else self._cannot_use(how, lasts=lasts)
        ended = None
        # Its leftovers cost another job, so only if they may hold the end of a turn.
        was_away = not runtime.was_attached or runtime.silent_beats > _JUST_HEARD_BEATS
        if was_away or (job and job.state == "COMPLETED"):
            ended = await self._find_out_how_it_ended(how)
        if ended:
            return Exit(halt or ended.fault, ended.frames)
        lost = commands.lost(self.record.machine, how)
        return Exit(halt or (link.halted(runtime.leaving) if runtime.leaving else lost))
