"""On Linux, agentctl adopts its agents' orphans, so that none gets beyond the sweep."""

import ctypes
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import trio

from kandev_trio.support.sweep import Scanner

_PR_SET_CHILD_SUBREAPER = 36


class Reaper:
    def __init__(self) -> None:
        self.agents: dict[int, trio.Process] = {}
        self.scanner = Scanner()
        self._spawns_in_flight = 0

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        with trio.open_signal_receiver(signal.SIGCHLD) as exits:
            task_status.started()
            async for _ in exits:
                self.reap()

    @contextmanager
    def spawning(self) -> Iterator[None]:
        """Until a new agent is in `agents`, its exit would look like an orphan's."""
        self._spawns_in_flight += 1
        try:
            yield
        finally:
            self._spawns_in_flight -= 1
            self.reap()

    @contextmanager
    def owning(self) -> Iterator[Callable[..., Awaitable[trio.Process]]]:
        """Give an `open_process` whose children keep their exit status for the block."""
        pids = []

        async def spawn(*args: Any, **options: Any) -> trio.Process:
            with self.spawning():
                process = await trio.lowlevel.open_process(*args, **options)
                pids.append(process.pid)
                self.agents[process.pid] = process
                return process

        try:
            yield spawn
        finally:
            for pid in pids:
                self.agents.pop(pid, None)

    def reap(self) -> None:
        if sys.platform != "linux" or self._spawns_in_flight:
            return
        with suppress(ChildProcessError):
            # Only a look (WNOWAIT): an agent's exit status belongs to its handler.
            while exited := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if agent := self.agents.pop(exited.si_pid, None):
                    agent.poll()
                else:
                    os.waitpid(exited.si_pid, 0)
