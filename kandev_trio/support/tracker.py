"""Remembers which agent each process belongs to, where the sweep could not tell later.

On macOS an orphan goes to launchd, and Apple's own programs, such as `sh` and `sleep`, hide their
environment. So once its shell has exited, a background job shows neither our tag nor its descent.
The mark that it keeps is its process session, which no outsider can join. The tracker notes each
session while a member can still be traced to us. It misses one whose shell has started a job and
exited between two looks.

No inherited mark would do better. Node and Python close all other descriptors in their children,
and macOS lets no process read another's resource limits.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import psutil
import trio

from kandev_trio.protocol.agent import TAG_VARIABLE
from kandev_trio.support.system import ForkWatch

# Between two looks, so that a build, which forks all the time, cannot keep us busy.
_REST_SECONDS = 0.003
_UNREADABLE = (psutil.Error, OSError, SystemError)  # psutil raises the last on macOS.


class _Mark(NamedTuple):
    tag: str
    session: int


class Tracker:
    """Follows the descendants of the children that it spawns, for as long as `run` runs."""

    def __init__(self) -> None:
        self._ours: dict[psutil.Process, _Mark] = {}
        self._listed = frozenset(psutil.pids())
        self._forks = ForkWatch()

    async def run(self) -> None:
        while True:
            await self._forks.wait()
            if self._ours:
                self.look()
            await trio.sleep(_REST_SECONDS)

    async def spawn(self, words: Sequence[str], **options: Any) -> trio.Process:
        """Start a child that has a tag and a process session of its own."""
        self.look()
        before = self._listed
        child = await trio.lowlevel.open_process(words, **options)
        self._listed &= before  # A look in the meantime took its children for strangers.
        with suppress(*_UNREADABLE):
            self._add(psutil.Process(child.pid), _Mark(options["env"][TAG_VARIABLE], child.pid))
        return child

    def look(self) -> dict[psutil.Process, str]:
        """Return the tag of each of our processes. Only new pids are read, so this is quick."""
        with suppress(*_UNREADABLE):
            listed = frozenset(psutil.pids())
            if self._ours:
                self._claim(listed - self._listed)
            self._listed = listed
            # Only now, because a shell that has just exited still vouches for its session.
            self._ours = {it: mark for it, mark in self._ours.items() if it.pid in listed}
        return {process: mark.tag for process, mark in self._ours.items()}

    def _claim(self, pids: frozenset[int]) -> None:
        """Add those of these processes whose parent or session is ours."""
        new: dict[psutil.Process, tuple[int, int]] = {}
        for pid in pids:
            with suppress(*_UNREADABLE):
                process = psutil.Process(pid)
                new[process] = process.ppid(), os.getsid(pid)
        while new:  # Once for each generation.
            strangers = {}
            for process, (parent, session) in new.items():
                if tag := self._tag_for(parent, session):
                    self._add(process, _Mark(tag, session))
                else:
                    strangers[process] = parent, session
            new = strangers if len(strangers) < len(new) else {}

    def _tag_for(self, parent: int, session: int) -> str | None:
        for process, mark in self._ours.items():
            if process.pid in (parent, session) and not self._is_reused(process.pid):
                return mark.tag
            if mark.session == session and not _has_left(process.pid, session):
                return mark.tag
        return None

    def _is_reused(self, pid: int) -> bool:
        """psutil compares processes by pid and start time."""
        try:
            return psutil.Process(pid) not in self._ours
        except psutil.NoSuchProcess:
            return False

    def _add(self, process: psutil.Process, mark: _Mark) -> None:
        self._ours[process] = mark
        self._forks.watch(process.pid)


def _has_left(pid: int, session: int) -> bool:
    """After its `setsid`, the id of its former session may be given to a stranger."""
    try:
        return os.getsid(pid) != session
    except ProcessLookupError:  # It has exited since the last look.
        return False
