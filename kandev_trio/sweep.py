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


def covers(tag: str, found: str) -> bool:
    """A home's tag covers its boots, and a boot's its executions. An empty tag covers nothing."""
    return bool(tag) and (found == tag or found.startswith(tag + "/"))


def find(
    tag: str, known: Iterable[psutil.Process] = (), leader: psutil.Process | None = None
) -> set[psutil.Process]:
    """The live processes with this tag or among `known`, and all that belong to them.

    `leader` led a process session and may have ended; that session's members count too.
    psutil compares processes by pid and start time, so a reused pid is never taken for ours.
    """
    known = {*known, leader} if leader else set(known)
    processes: dict[int, psutil.Process] = {}
    dependants: dict[int, list[int]] = defaultdict(list)
    todo = []
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            session = os.getsid(pid)
            process = psutil.Process(pid)
            with process.oneshot():
                dependants[process.ppid()].append(pid)
                dependants[session].append(pid)
                processes[pid] = process
                if process in known or covers(tag, process.environ().get(TAG_VARIABLE, "")):
                    todo.append(pid)
    if leader and leader.pid not in processes:
        # The kernel reuses no pid that still names a session, so these members are the leader's.
        todo += dependants[leader.pid]

    # A supervisor that an agent of this home's last boot started carries that boot's tag.
    me = psutil.Process()
    spared = {process.pid for process in (me, *me.parents())} if todo else set()
    ours: set[int] = set()
    while todo:
        pid = todo.pop()
        if pid not in ours and pid not in spared:
            ours.add(pid)
            todo += dependants[pid]
    return {processes[pid] for pid in ours if _is_alive(processes[pid])}


async def sweep(
    tag: str,
    known: Iterable[psutil.Process] = (),
    leader: psutil.Process | None = None,
    patience: float = 0,
) -> None:
    """End what `find` finds: SIGTERM first if there is any patience, then SIGKILL.

    It looks again after each round, for what was forked meanwhile. It is shielded, and bounded.
    """
    found = find(tag, known, leader)
    if found and patience > 0:
        with trio.move_on_after(patience, shield=True):
            await _end(found, signal.SIGTERM)
        found = find(tag, found, leader)
    with trio.move_on_after(_KILL_SECONDS, shield=True):
        while found:
            await _end(found, signal.SIGKILL)
            found = find(tag, found, leader)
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
