"""The command lines that reach a machine, and what Slurm's word on a job means.

All three kinds come down to running `kandev-trio agentctl relay` there, and speaking over its
stdin and stdout. A shell there parses our words again, except behind a `command`.
"""

import re
import shlex
from collections.abc import Sequence

import attrs

from kandev_trio.protocol import codec, link
from kandev_trio.protocol.config import MachineConfig
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.packets import DetachedStart
from kandev_trio.protocol.values import evolve

NOT_FOUND_STATUS = 127
_CANNOT_RUN_STATUS = 126
_SQUEUE_FORMAT = "--Format=JobID:0|,State:0|,exit_code:0|,Name:0|,Reason:0"
SQUEUE = ("squeue", "--me", "--all", "--noheader", "--states=all", _SQUEUE_FORMAT)
_SSH_OPTIONS = (
    "BatchMode=yes",
    "ControlMaster=no",
    "ConnectTimeout=10",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=3",
    "LogLevel=ERROR",  # With QUIET, a refused key could not be told from a host that is off.
    # Meant for log-ins, these would refuse our command, or hold a port that the person needs.
    "RemoteCommand=none",
    "ClearAllForwardings=yes",
)
# Slurm 22.05 prints a wait status. Later ones print STATUS:SIGNAL, or nothing if there is none yet.
_ROW = re.compile(r"(\d+)\|([A-Z_]+)\|(?:(\d+):\d+|(\d*))\|([^|]*)\|(.*)")
_AT_WORK = ("RUNNING", "COMPLETING", "SIGNALING", "RESIZING", "STAGE_OUT")
_QUEUED = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT", "EXPEDITING")
_ENDED_BY_SLURM = ("TIMEOUT", "PREEMPTED", "DEADLINE")
# Slurm keeps adding states. One that is not listed waits, so that its job is still cancelled.
_ENDED = (
    *_ENDED_BY_SLURM,
    *("COMPLETED", "CANCELLED", "FAILED", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY", "REVOKED"),
)
# ssh has one exit status for all failures, so only its words tell these from a host that is off.
_SSH_SET_UP_FAULT = re.compile(
    r"Host key verification failed|Permission denied \(|Too many authentication failures"
    r"|[Bb]ad configuration option|Bad owner or permissions"
)
# A site may refuse a job in any words, so it is the passing troubles that are listed.
_SBATCH_MAY_YET_ACCEPT = re.compile(
    r"Unable to contact|Communication \w+ failure|Socket timed out|Zero Bytes|standby mode"
    r"|try again|temporarily|Required (node|partition) not available|Submit\w*Limit"
    r"|Connection (refused|reset|timed out)"
)


@attrs.frozen
class Job:
    """One line of `SQUEUE`."""

    id: str
    state: str
    exit_status: int
    name: str
    reason: str

    @property
    def is_waiting(self) -> bool:
        return self.is_alive and self.state not in _AT_WORK

    @property
    def is_queued(self) -> bool:
        """Whether it has no node: not yet, or no longer."""
        return self.state in _QUEUED

    @property
    def is_alive(self) -> bool:
        return self.state not in _ENDED

    @property
    def lacked_its_program(self) -> bool:
        return self.exit_status == NOT_FOUND_STATUS

    @property
    def can_be_cancelled(self) -> bool:
        return self.is_alive and self.state != "COMPLETING"


def relay_command(machine: MachineConfig, job_id: str | None) -> list[str]:
    """The client program that gives a pipe to the machine, or into one of its jobs."""
    if machine.command:
        return [*machine.command, *machine.program, "agentctl", "relay"]
    line = _for_a_shell(machine.program, "relay")
    if machine.ssh:
        forwarding = f"ForwardAgent={'yes' if machine.forward_agent else 'no'}"
        options = (word for option in (*_SSH_OPTIONS, forwarding) for word in ("-o", option))
        # The user's shell may be tcsh, which exits with 1 if a program is missing, and which
        # takes a `!` for its history even inside quotes.
        line = """exec /bin/sh -c 'exec "$@"' sh """ + line.replace("!", "'\\!'")
        return ["ssh", "-T", *options, "--", machine.ssh, line]
    step = (f"--jobid={job_id}", "--overlap", "--unbuffered", "--export=NONE", "--chdir=/")
    return ["srun", *step, "/bin/bash", "-lc", f"exec {line}"]


def sbatch_command(machine: MachineConfig, name: str) -> list[str]:
    """The command that submits a job. Our options come last, so they outrank the user's."""
    ours = ("--nodes=1", "--ntasks=1", "--no-requeue", f"--job-name={name}", "--chdir=/")
    quiet = ("--output=/dev/null", "--error=/dev/null", "--export=NONE", "--parsable")
    return ["sbatch", *(machine.slurm or ()), *ours, *quiet]


def job_script(machine: MachineConfig, start: DetachedStart) -> str:
    """With `exec`, the job ends when agentctl does, and its signals go straight there."""
    line = _for_a_shell(machine.program, "serve", codec.encode(start).decode())
    return f"#!/bin/bash -l\nexec {line}\n"


def _for_a_shell(program: Sequence[str], *arguments: str) -> str:
    """Only a leading `~/` keeps its meaning."""
    first, *rest = program
    home = "~/" if first.startswith("~/") else ""
    return home + shlex.join([first.removeprefix(home), *rest, "agentctl", *arguments])


def read_jobs(listing: str, prefix: str) -> tuple[list[Job], list[str]]:
    """The jobs whose names have this prefix, and the lines that have it but cannot be read.

    The user's other jobs may have any name at all.
    """
    jobs, unreadable = [], []
    for line in (line.strip() for line in listing.splitlines() if prefix in line):
        if row := _ROW.fullmatch(line):
            job_id, state, status, wait_status, name, reason = row.groups()
            exit_status = int(status) if status else int(wait_status or 0) >> 8
            jobs.append(Job(job_id, state, exit_status, name, reason))
        else:
            unreadable.append(line)
    return [job for job in jobs if job.name.startswith(prefix)], unreadable


def halt_by(job: Job | None) -> Fault | None:
    """How its turns stop, if it is Slurm that has ended the job."""
    if job and job.state in ("CANCELLED", *_ENDED_BY_SLURM, *_QUEUED):
        return evolve(link.halted(Reason.MACHINE_SHUTDOWN), for_good=job.state == "CANCELLED")
    return None


def describe_end(job: Job | None, machine: MachineConfig) -> str:
    """For a job that has ended without a word from its agentctl."""
    if job is None:
        return "its job has ended, and Slurm no longer knows how"
    if job.lacked_its_program:
        return f"job {job.id} could not start. {not_installed(machine)}"
    ended, status = f"job {job.id} has ended as {job.state}", job.exit_status
    return f"{ended}, with status {status}" if status else ended


def not_installed(machine: MachineConfig) -> str:
    """Advice for a `program` that is not found there."""
    return (
        f"{machine.program[0]} was not found there: install kandev-trio, or give its whole path "
        "as the machine's `program` in config.toml"
    )


def is_too_old(said: str) -> bool:
    """Whether this is what a kandev-trio without `agentctl` says."""
    return "No such command" in said


def is_set_up_fault(status: int | None, said: str) -> bool:
    """Whether a `relay_command` that has ended so would fail again, until a person acts."""
    cannot_run = status in (NOT_FOUND_STATUS, _CANNOT_RUN_STATUS)
    return cannot_run or is_too_old(said) or bool(_SSH_SET_UP_FAULT.search(said))


def is_refusal(said: str) -> bool:
    """Whether an `sbatch` that has failed with these words would do so again."""
    return not _SBATCH_MAY_YET_ACCEPT.search(said)


def still_pending(name: str, reason: str, seconds: float) -> Fault:
    """For a request that has given up waiting for its job."""
    message = f"the job to reach {name} was still in Slurm's queue after {seconds:g} s ({reason})"
    return Fault(stage=Stage.UNREACHABLE, message=message)


def lost(name: str, problem: object) -> Fault:
    """For all that ran on a machine whose agentctl is gone, or is given up."""
    return Fault(stage=Stage.LOST, message=f"the machine {name} was lost: {problem}")
