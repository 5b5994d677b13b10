"""The way to a kept runtime: an agentctl on this machine that an earlier boot started."""

import logging
import os
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path

import psutil
import trio
from trio_websocket import WebSocketConnection

from kandev_trio.protocol import link
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.packets import Leftovers
from kandev_trio.runtime.kept import Record
from kandev_trio.runtime.local import RUNTIME_STOPPED, SWEEP_PATIENCE_SECONDS
from kandev_trio.runtime.runtime import MISSED_BEATS, Fate, OtherVersion
from kandev_trio.support import websocket
from kandev_trio.support.sweep import sweep

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.02


class EarlierAgentctl:
    """`token` is None if it ended with the boot that had it. Then it can only be swept."""

    is_own = False
    is_remote = False
    patience = MISSED_BEATS

    def __init__(self, record: Record, token: str | None, leftovers: Path) -> None:
        self.record = record
        self.token = token
        self._leftovers = leftovers

    def dial(self) -> AbstractAsyncContextManager[WebSocketConnection]:
        if not (self.token and self.record.is_alive()):  # Its port may be another's by now.
            raise ConnectionRefusedError
        return websocket.dial(f"ws://127.0.0.1:{self.record.port}", link.PATH, self.token)

    async def fate(self, problem: Exception | None, leaving: str | None) -> Fate | None:
        if isinstance(problem, OtherVersion):
            log.error("stopping the kept agents: %s", problem)
            leaving = Reason.BACKEND_SHUTDOWN
        elif self.token and self.record.is_alive():
            await trio.sleep(_POLL_SECONDS)
            return None
        return await self.clear_away(leaving)

    async def on_silence(self) -> None:
        log.error("a kept agentctl does not answer; killing it: pid=%d", self.record.pid)
        await sweep(self.record.tag)

    async def sweep(self, tag: str) -> None:
        await sweep(tag, patience=SWEEP_PATIENCE_SECONDS)

    async def exited(self) -> None:
        while self.record.is_alive():  # noqa: ASYNC110 (only a parent can wait for a process)
            await trio.sleep(_POLL_SECONDS)

    async def clear_away(self, leaving: str | None) -> Fate:
        """End all that is left of it, and find out what there is to tell its turns."""
        was_alive = self.record.is_alive()
        await sweep(self.record.tag, patience=SWEEP_PATIENCE_SECONDS)
        await self._reap()
        with suppress(OSError, ValueError):
            left = Leftovers.decode(await trio.Path(self._leftovers).read_bytes())
            if was_alive and left.reason == Reason.MACHINE_SHUTDOWN:  # That SIGTERM was our own.
                misread = link.to_line(link.Gone(fault=link.halted(Reason.MACHINE_SHUTDOWN)))
                frames = [frame for frame in left.frames if frame.lines != misread]
                return Fate(link.halted(leaving or Reason.BACKEND_CRASH), frames)
            return Fate(link.halted(left.reason), left.frames)
        if leaving or not self.token or self.record.started < psutil.boot_time():
            return Fate(link.halted(leaving or Reason.BACKEND_CRASH))
        log.error("a kept agentctl exited unexpectedly: pid=%d", self.record.pid)
        return Fate(RUNTIME_STOPPED)

    async def _reap(self) -> None:
        """After a reload it is still our child. Until it is reaped, its pid is nobody else's."""
        with suppress(psutil.Error, ChildProcessError), trio.move_on_after(1, shield=True):
            process = psutil.Process(self.record.pid)
            if process.ppid() == os.getpid() and process.create_time() <= self.record.started + 2:
                while not os.waitpid(process.pid, os.WNOHANG)[0]:  # noqa: ASYNC110
                    await trio.sleep(_POLL_SECONDS)
