"""Finds and ends the processes that our agents started, and no others.

Real agents put their commands in sessions of their own, beyond `killpg`. So each execution has a
tag in its environment, `HOME/BOOT/EXECUTION`, and a process is ours by tag, by descent from one
of ours, or by being in a process session that one of ours leads.
"""

import logging
import os
import signal
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import psutil
import trio

log = logging.getLogger(__name__)

TAG_VARIABLE = "KANDEV_TRIO_EXECUTION"
_POLL_SECONDS = 0.005
_KILL_SECONDS = 0.4
_LISTINGS = 2
EXEC_SECONDS = 0.1


def covers(tag: str, found: str) -> bool:
    """A home's tag covers its boots, and a boot's its executions. An empty tag covers nothing."""
    return bool(tag) and (found == tag or found.startswith(tag + "/"))


class Table:
    """One look at every live process."""

    def __init__(self) -> None:
        self._processes: dict[int, psutil.Process] = {}
        self._parents: dict[int, int] = {}
        self._tags: dict[int, str] = {}
        self._dependants: dict[int, list[int]] = defaultdict(list)
        self._in_exec: list[psutil.Process] = []
        listed: set[int] = set()
        for _ in range(_LISTINGS):  # One that forks and exits as we read leaves a new pid.
            new = set(psutil.pids()) - listed
            listed |= new
            for pid in new:
                with suppress(psutil.Error, OSError):
                    self._read(pid)

    def _read(self, pid: int) -> None:
        session = os.getsid(pid)
        process = psutil.Process(pid)
        with process.oneshot():
            if process.status() == psutil.STATUS_ZOMBIE:
                return
            self._parents[pid] = process.ppid()
            self._processes[pid] = process
            self._dependants[self._parents[pid]].append(pid)
            self._dependants[session].append(pid)
        if session and not self._read_tag(process):  # Kernel threads are in session 0.
            self._in_exec.append(process)

    def _read_tag(self, process: psutil.Process) -> bool:
        """False if it is too early to tell: for a moment in `exec`, a process shows nothing."""
        with suppress(psutil.Error, OSError):
            if not (environment := process.environ()):
                words, environment = process.cmdline(), process.environ()
                if not environment:
                    return bool(words) and words == process.cmdline()
            if tag := environment.get(TAG_VARIABLE):
                self._tags[process.pid] = tag
        return True

    def settle(self) -> bool:
        """Look again at those that were in `exec`. Return whether every tag is known now."""
        self._in_exec = [process for process in self._in_exec if not self._read_tag(process)]
        return not self._in_exec

    def find(
        self, tag: str, known: Iterable[psutil.Process] = (), leader: psutil.Process | None = None
    ) -> set[psutil.Process]:
        """The processes with this tag or among `known`, and all that belong to them.

        `leader` led a process session and may have ended; that session's members count too.
        psutil compares processes by pid and start time, so a reused pid is never taken for ours.
        """
        known = {*known, leader} if leader else set(known)
        todo = [pid for pid, found in self._tags.items() if covers(tag, found)]
        todo += [process.pid for process in known if self._processes.get(process.pid) == process]
        if leader and leader.pid not in self._processes:
            # The kernel reuses no pid that still names a session, so these are the leader's.
            todo += self._dependants[leader.pid]

        # A supervisor that an agent of this home's last boot started carries that boot's tag.
        spared, ours = self._lineage(os.getpid()), set()
        while todo:
            pid = todo.pop()
            if pid not in ours and pid not in spared:
                ours.add(pid)
                todo += self._dependants[pid]
        return {self._processes[pid] for pid in ours}

    def _lineage(self, pid: int) -> set[int]:
        lineage = set()
        while pid not in lineage:
            lineage.add(pid)
            pid = self._parents.get(pid, pid)
        return lineage


class Scanner:
    """Lets sweeps that run at once share a look, which costs as much as the machine is busy."""

    def __init__(self) -> None:
        self._latest: Table | None = None

    async def look(self) -> Table:
        """A table that was read after this call was made."""
        too_old = self._latest
        await trio.lowlevel.cancel_shielded_checkpoint()
        if self._latest is None or self._latest is too_old:
            self._latest = Table()
        table = self._latest
        with trio.move_on_after(EXEC_SECONDS, shield=True):
            while not table.settle():  # noqa: ASYNC110 (nothing reports the end of an exec)
                await trio.sleep(_POLL_SECONDS)
        return table


async def sweep(
    tag: str,
    known: Iterable[psutil.Process] = (),
    leader: psutil.Process | None = None,
    patience: float = 0,
    scanner: Scanner | None = None,
) -> None:
    """End what `Table.find` finds: SIGTERM first if there is any patience, then SIGKILL.

    It looks again after each round, for what was forked meanwhile. It is shielded, and bounded.
    """
    look = (scanner or Scanner()).look
    found = (await look()).find(tag, known, leader)
    if found and patience > 0:
        with trio.move_on_after(patience, shield=True):
            await _end(found, signal.SIGTERM)
        found = (await look()).find(tag, found, leader)
    with trio.move_on_after(_KILL_SECONDS, shield=True):
        while found:
            await _end(found, signal.SIGKILL)
            found = (await look()).find(tag, found, leader)
    if survivors := sorted(process.pid for process in found if _is_alive(process)):
        log.warning("these processes have not ended after SIGKILL: %s", survivors)


async def _end(processes: set[psutil.Process], how: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(how)  # psutil checks first that the pid is still this process
    await trio.lowlevel.checkpoint()
    for process in processes:
        while _is_alive(process):  # noqa: ASYNC110 (only a parent can wait for a process)
            await trio.sleep(_POLL_SECONDS)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
