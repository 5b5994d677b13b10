"""Finds and ends the processes that our agents started, and no others.

Real agents put their commands in sessions of their own, beyond `killpg`. So each execution has a
tag in its environment, `HOME/BOOT/EXECUTION`, and a process is ours by tag, by descent from one
of ours, or by being in a process session that one of ours leads. Where the system hides those, a
`Tracker` supplies the tag.
"""

import logging
import os
import signal
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

import psutil
import trio
from trio.lowlevel import RunVar, enable_ki_protection

from kandev_trio.protocol.agent import TAG_VARIABLE
from kandev_trio.support.descriptors import is_shortage
from kandev_trio.support.tasks import background
from kandev_trio.support.tracker import Tracker

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.005
_KILL_SECONDS = 0.4
_RETRY_SECONDS = 0.02
# Reading a process that is stuck in the kernel can block for ever.
_LOOK_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 0.02
_LISTINGS = 2
EXEC_SECONDS = 0.1


def covers(tag: str, found: str) -> bool:
    """Whether `found` is `tag`, or lies under it.

    A home's tag covers its boots, and a boot's its executions. An empty tag covers nothing.
    """
    return bool(tag) and (found == tag or found.startswith(tag + "/"))


@contextmanager
def _passing_over(pid: int) -> Iterator[None]:
    """Ignore trouble with one process, which is no reason to miss the rest.

    A shortage of descriptors or memory is raised, because it would hide them all.
    """
    try:
        yield
    except psutil.Error:
        pass  # It has ended, or is another user's.
    except Exception as error:  # On macOS psutil can even raise SystemError.
        if is_shortage(error):
            raise
        log.debug("cannot read process %d: %r", pid, error)


class Table:
    """One look at every live process. Making one blocks, and raises OSError if it cannot look.

    With `failure`, it stands for a look that failed for that reason, and is empty. Half a table
    would be unsafe: it could lack the ancestors that must be spared.
    """

    def __init__(self, failure: str | None = None) -> None:
        self.failure = failure
        self._processes: dict[int, psutil.Process] = {}
        self._parents: dict[int, int] = {}
        self._tags: dict[int, str] = {}
        self._dependants: dict[int, list[int]] = defaultdict(list)
        self._in_exec: list[psutil.Process] = []
        self._unread: set[int] = set()
        if failure is None:
            self._read_all()

    def _read_all(self) -> None:
        listed: set[int] = set()
        for _ in range(_LISTINGS):  # One that forks and exits as we read leaves a new pid.
            new = set(psutil.pids()) - listed
            listed |= new
            for pid in new:
                self._unread.add(pid)
                with _passing_over(pid):
                    with suppress(psutil.NoSuchProcess, ProcessLookupError):
                        self._read(pid)
                    self._unread.remove(pid)
        deadline = time.monotonic() + EXEC_SECONDS
        while not self._settle() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)  # Nothing reports the end of an exec.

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
        """Note a process's tag. False if it is too early: during an `exec` it shows nothing."""
        with _passing_over(process.pid):
            if not (environment := process.environ()):
                words, environment = process.cmdline(), process.environ()
                if not environment:
                    return bool(words) and words == process.cmdline()
            if tag := environment.get(TAG_VARIABLE):
                self._tags[process.pid] = tag
        return True

    def _settle(self) -> bool:
        """Look again at those that were in `exec`. Return whether every tag is known now."""
        self._in_exec = [process for process in self._in_exec if not self._read_tag(process)]
        return not self._in_exec

    def add_tags(self, tags: Mapping[psutil.Process, str]) -> None:
        """Give these tags to the processes that show none."""
        for process, tag in tags.items():
            if self._processes.get(process.pid) == process:
                self._tags.setdefault(process.pid, tag)

    def find(
        self,
        tag: str,
        known: Iterable[psutil.Process] = (),
        leader: psutil.Process | None = None,
        spare: Collection[str] = (),
    ) -> set[psutil.Process]:
        """The processes with this tag or among `known`, and all that belong to them.

        `leader` led a process session and may have ended; that session's members count too.
        A process with one of the tags in `spare` is left out, and with it all that are only its.
        psutil compares processes by pid and start time, so a reused pid is never taken for ours.
        """
        known = {*known, leader} if leader else set(known)
        todo = [pid for pid, found in self._tags.items() if covers(tag, found)]
        todo += [process.pid for process in known if self._processes.get(process.pid) == process]
        if leader and leader.pid not in self._processes and leader.pid not in self._unread:
            # The kernel reuses no pid that still names a session, so these are the leader's.
            todo += self._dependants[leader.pid]

        # A supervisor that an agent of this home's last boot started carries that boot's tag.
        spared, ours = self._lineage(os.getpid()), set()
        spared |= {pid for pid, found in self._tags.items() if any(covers(s, found) for s in spare)}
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
        self._lock = trio.Lock()
        self._looks_begun = 0
        self._latest: tuple[int, Table] | None = None

    @enable_ki_protection
    async def look(self) -> Table:
        """Return a table that was read wholly after this call. It is shielded, and bounded."""
        too_old = self._looks_begun
        with trio.move_on_after(_LOOK_SECONDS, shield=True):
            async with self._lock:
                if self._latest is None or self._latest[0] <= too_old:
                    self._looks_begun += 1
                    self._latest = self._looks_begun, await _read_in_thread()
                return self._latest[1]
        return Table(failure=f"no answer within {_LOOK_SECONDS} s")


_scanner: RunVar[Scanner | None] = RunVar("scanner", default=None)
active_tracker: RunVar[Tracker | None] = RunVar("tracker", default=None)


async def read_process_table() -> Table:
    """Take one look, which may be shared with the sweeps that run at the same time."""
    if (scanner := _scanner.get()) is None:
        _scanner.set(scanner := Scanner())
    table = await scanner.look()
    if tracker := active_tracker.get():
        table.add_tags(tracker.look())
    return table


async def _read_in_thread() -> Table:
    async with background() as nursery:
        nursery.start_soon(_share_the_interpreter)
        # A limiter of its own, because a host program may have filled Trio's.
        limiter = trio.CapacityLimiter(1)
        try:
            table = await trio.to_thread.run_sync(_read, abandon_on_cancel=True, limiter=limiter)
        except RuntimeError:  # No thread can start. An agent that forks without end does that.
            table = _read()
    return table


def _read() -> Table:
    try:
        return Table()
    except OSError as error:
        return Table(failure=error.strerror or repr(error))


@enable_ki_protection
async def _share_the_interpreter() -> None:
    """Pause Trio's thread for as long as it has just worked, which is no time if it is idle.

    A look makes thousands of system calls, and after each must win the GIL back. Against a thread
    that is busy with a flood, that would stretch it from milliseconds to many seconds.
    """
    while True:
        before = time.thread_time()
        await trio.sleep(_POLL_SECONDS)
        time.sleep(min(time.thread_time() - before, _LONGEST_PAUSE_SECONDS))


@enable_ki_protection
async def sweep(
    tag: str,
    known: Iterable[psutil.Process] = (),
    leader: psutil.Process | None = None,
    patience: float = 0,
    spare: Collection[str] = (),
) -> None:
    """End what `Table.find` finds: SIGTERM first if there is any patience, then SIGKILL.

    It looks again after each round, for what was forked meanwhile, and after a look that failed.
    It is shielded, and bounded. What it cannot do in that time it logs as a warning.
    """
    suspects = set(known)

    async def search() -> tuple[set[psutil.Process], str | None]:
        table = await read_process_table()
        found = table.find(tag, suspects, leader, spare)
        suspects.update(found)  # A later look may fail, or no longer show whose they are.
        return found, table.failure

    found, failure = await search()
    if found and patience > 0:
        with trio.move_on_after(patience, shield=True):
            await _end(found, signal.SIGTERM)
        found, failure = await search()
    with trio.move_on_after(_KILL_SECONDS, shield=True):
        while found or failure:
            if failure:
                await trio.sleep(_RETRY_SECONDS)
            else:
                await _end(found, signal.SIGKILL)
            found, failure = await search()
    if found:  # A slow look may have used up the time. What it found still gets its signal.
        with trio.move_on_after(_RETRY_SECONDS, shield=True):
            await _end(found, signal.SIGKILL)
    if failure:
        log.warning("cannot look for processes to end, so some may be left: %s", failure)
    elif survivors := sorted(process.pid for process in found if _is_alive(process)):
        log.warning("these processes have not ended after SIGKILL: %s", survivors)


async def _end(processes: set[psutil.Process], how: signal.Signals) -> None:
    """Signal the processes and wait for their end. The caller's cancel scope is the deadline."""
    signalled = [process for process in processes if _send(process, how)]
    await trio.sleep(0 if len(signalled) == len(processes) else _RETRY_SECONDS)
    for process in signalled:
        while _is_alive(process):  # noqa: ASYNC110 (only a parent can wait for a process)
            await trio.sleep(_POLL_SECONDS)


def _send(process: psutil.Process, how: signal.Signals) -> bool:
    """Signal a process. Return False if that failed in a way that is worth another try."""
    with suppress(OSError), _passing_over(process.pid):
        with suppress(psutil.Error):
            process.send_signal(how)  # psutil checks first that the pid is still this process
        return True
    return False


def _is_alive(process: psutil.Process) -> bool:
    """Whether a process still runs. One that cannot be read just now counts as alive."""
    with suppress(OSError), _passing_over(process.pid):
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False
    return True
