"""Slurm's client programs. One `squeue` serves all jobs, and only runs when somebody waits."""

import logging
import secrets
from collections.abc import Callable, Collection, Sequence
from math import inf

import trio

from kandev_trio.remote import commands
from kandev_trio.remote.commands import Job
from kandev_trio.remote.relay import client_environment
from kandev_trio.support.processes import run_command
from kandev_trio.support.tasks import Changes

log = logging.getLogger(__name__)

_PROGRAM_SECONDS = 30
_SHORTEST_PAUSE_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 15.0
# A controller that was frozen may yet make a job of an `sbatch` that has failed.
_LATE_JOB_SECONDS = 600


class SlurmFailed(OSError):
    """One of its programs has failed. The message is its own."""

    def __init__(self, message: str, *, lasts: bool = False) -> None:
        super().__init__(message)
        self.lasts = lasts
        """It would fail again, until a person acts."""


class UnreadableRow(SlurmFailed):
    """`squeue` lists a job of ours in a form that we do not know. It may be in any state."""

    def __init__(self, row: str) -> None:
        super().__init__(f"cannot read this line of squeue's: {row[:200]!r}", lasts=True)


class Slurm:
    """Each look also cancels *strays*: this home's jobs whose names are not among `owned`."""

    def __init__(self, home_tag: str, owned: Callable[[], Collection[str]]) -> None:
        self._prefix = f"kandev-trio-{home_tag[:10]}-"
        self._tag = f"{home_tag}/slurm"
        self._owned = owned
        self._jobs: list[Job] = []
        self._unreadable: list[str] = []
        self._failure: SlurmFailed | None = None
        self._to_cancel: set[str] = set()
        self._cancelling = trio.Lock()
        self._looks_begun = self._looks_ended = self._look_wanted = 0
        self._changed_at = self._expects_strays_until = -inf
        self._changes = Changes()

    def job_name(self, session: str | None, runtime: str = "") -> str:
        """Without `runtime`, what the names of all that session's jobs begin with."""
        return f"{self._prefix}{session}-{runtime}"

    async def submit(self, command: Sequence[str], script: str) -> str:
        """Return the job's id. Raises SlurmFailed."""
        try:
            said = await self._run(command, script)
        except BaseException:
            self.look_for_strays(_LATE_JOB_SECONDS)
            raise
        self.hurry()
        job_id = said.strip().rpartition("\n")[2].partition(";")[0]
        if not job_id.isdigit():
            raise SlurmFailed(f"sbatch has named no job: {said.strip()[-200:]}")
        return job_id

    async def cancel(self, name: str) -> None:
        """Jobs that are given up together share one `scancel`. Raises SlurmFailed."""
        if ids := {job.id for job in self._jobs if job.name == name}:
            self._to_cancel |= ids
            async with self._cancelling:
                if self._to_cancel & ids:
                    await self._run(["scancel", *(batch := sorted(self._to_cancel))])
                    self._to_cancel.difference_update(batch)
        else:
            await self._run(["scancel", "--me", f"--name={name}"])
        self.hurry()

    async def look(self, name: str) -> list[Job]:
        """The jobs whose names begin so, as they stand after this call. Raises SlurmFailed."""
        self._look_wanted = wanted = self._looks_begun + 1
        self._changes.notify()
        await self._changes.until(lambda: self._looks_ended >= wanted)
        if self._failure:
            raise SlurmFailed(*self._failure.args)
        if row := next((row for row in self._unreadable if name in row), None):
            raise UnreadableRow(row)
        return [job for job in self._jobs if job.name.startswith(name)]

    def hurry(self) -> None:
        """Something has changed, so more changes are likely soon."""
        self._changed_at = trio.current_time()
        self._changes.notify()

    def look_for_strays(self, seconds: float = 0) -> None:
        """Look at the queue once, although nobody waits, and go on looking for so long."""
        self._expects_strays_until = max(self._expects_strays_until, trio.current_time() + seconds)
        self._look_wanted = self._looks_begun + 1
        self._changes.notify()

    async def run(self) -> None:
        """Look whenever that is wanted. The longer nothing changes, the less often."""
        self.hurry()  # What an earlier boot has left may be about to start or end.
        while True:
            await self._changes.until(
                lambda: (
                    self._look_wanted > self._looks_begun
                    or trio.current_time() < self._expects_strays_until
                )
            )
            await self._look()
            looked_at = trio.current_time()
            while (left := looked_at + self._pause(looked_at) - trio.current_time()) > 0:
                with trio.move_on_after(left):
                    await self._changes.wait()

    def _pause(self, looked_at: float) -> float:
        quiet = looked_at - self._changed_at
        return min(max(quiet / 5, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)

    async def _look(self) -> None:
        self._looks_begun += 1
        try:
            listing, self._failure = await self._run(commands.SQUEUE), None
        except SlurmFailed as failure:
            listing, self._failure = "", failure
        jobs, self._unreadable = commands.read_jobs(listing, self._prefix)
        self._jobs = jobs
        self._looks_ended += 1
        self._changes.notify()
        owned = self._owned()
        if strays := [job.id for job in jobs if job.can_be_cancelled and job.name not in owned]:
            log.info("cancelling Slurm jobs that nothing owns: %s", " ".join(strays))
            try:
                await self._run(["scancel", *strays])
            except SlurmFailed:
                self.look_for_strays()

    async def _run(self, words: Sequence[str], stdin: str = "") -> str:
        try:
            finished = await run_command(
                words,
                tag=f"{self._tag}/{secrets.token_hex(4)}",
                env=client_environment(),
                seconds=_PROGRAM_SECONDS,
                stdin=stdin.encode(),
            )
        except OSError as error:
            lasts = isinstance(error, FileNotFoundError | PermissionError)
            raise SlurmFailed(f"cannot run {words[0]}: {error.strerror}", lasts=lasts) from None
        if finished.status is None:
            raise SlurmFailed(f"{words[0]} has not answered in {_PROGRAM_SECONDS} s")
        if finished.status:
            said = " ".join(finished.stderr.decode(errors="replace").split())[-1000:]
            lasts = bool(said) and commands.is_refusal(said)
            raise SlurmFailed(
                said or f"{words[0]} exited with status {finished.status}", lasts=lasts
            )
        return finished.stdout.decode(errors="replace")
