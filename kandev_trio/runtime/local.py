"""This boot's own agentctl: a child with a token of its own, on a lifeline."""

import io
import logging
import os
import secrets
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from subprocess import PIPE

import orjson
import trio
from trio_websocket import WebSocketConnection

from kandev_trio.protocol import link
from kandev_trio.protocol.errors import Unavailable
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.runtime import kept
from kandev_trio.runtime.availability import Availability
from kandev_trio.runtime.runtime import MISSED_BEATS, Fate, OtherVersion, agentctl_log
from kandev_trio.support import websocket
from kandev_trio.support.home import Home, closed_in_forks
from kandev_trio.support.shutdown import Shutdown
from kandev_trio.support.sweep import TAG_VARIABLE, sweep
from kandev_trio.support.tasks import background

log = logging.getLogger(__name__)

# -P: a `trio.py` in the current folder must not be imported in place of Trio.
COMMAND = (sys.executable, "-P", "-m", "kandev_trio.agentctl")
RUNTIME_STOPPED = Fault(stage=Stage.RUNTIME, message="the agent runtime stopped")
SWEEP_PATIENCE_SECONDS = 0.25
EXIT_SECONDS = 0.35
_REDIAL_SECONDS = 0.05


class OwnAgentctl:
    """Starts agentctl, watches it, and tells an exit that we asked for from one that we did not."""

    is_own = True
    is_remote = False
    patience = MISSED_BEATS
    record: kept.Record
    """Set by `listening`."""
    _process: trio.Process

    def __init__(
        self, boot_id: str, home: Home, shutdown: Shutdown, availability: Availability
    ) -> None:
        self.token: str | None = secrets.token_urlsafe(32)
        self.tag = f"{home.tag}/{boot_id}"
        self.is_kept = False
        """It is to outlive this boot."""
        self._boot_id = boot_id
        self._home = home
        self._shutdown = shutdown
        self._availability = availability
        self._last_words = ""
        self._log_ended = trio.Event()

    def dial(self) -> AbstractAsyncContextManager[WebSocketConnection]:
        assert self.token is not None
        return websocket.dial(f"ws://127.0.0.1:{self.record.port}", link.PATH, self.token)

    async def fate(self, problem: Exception | None, leaving: str | None) -> Fate | None:
        if isinstance(problem, OtherVersion):  # It was upgraded after this process had started.
            raise Unavailable(f"agentctl could not start: {problem}; start the supervisor again")
        with trio.move_on_after(_REDIAL_SECONDS):
            await self._process.wait()
        if (status := self._process.returncode) is None:
            return None
        if not self._shutdown.begun:
            log.error("agentctl exited unexpectedly: pid=%d status=%d", self._process.pid, status)
            # First, so that whoever hears of the outage finds the machine clean.
            await sweep(self.tag)
            self._availability.lose()
        return Fate(RUNTIME_STOPPED)

    async def on_silence(self) -> None:
        if not self._shutdown.begun:
            log.error("agentctl has not answered for %d s; killing it", MISSED_BEATS)
            await sweep(self.tag)

    async def sweep(self, tag: str) -> None:
        await sweep(tag, patience=SWEEP_PATIENCE_SECONDS)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keep agentctl for the block. Unless it `is_kept` by then, leave nothing of it behind."""
        process, lifeline = await self._spawn()
        self._process = process
        async with background() as nursery:
            self._shutdown.start_soon(nursery, partial(self._relay_log, process))
            try:
                yield
            finally:
                lifeline.close()
                if not self.is_kept:
                    with trio.move_on_after(EXIT_SECONDS, shield=True):
                        await process.wait()
                    # If it is frozen or slow, this ends agentctl too, and all that it has adopted.
                    await sweep(self.tag)
                    process.kill()  # In case the sweep could not read the process table.
                    with trio.move_on_after(EXIT_SECONDS, shield=True):
                        await process.wait()

    async def listening(self) -> None:
        """Wait until it can be dialled, or raise Unavailable."""
        process = self._process
        assert process.stdout is not None
        async with process.stdout:
            port = await _read_port(process.stdout)
        if port is None:
            status = await process.wait()
            await self._log_ended.wait()
            problem = f"it exited with status {status}: {self._last_words or 'no message'}"
            raise Unavailable(f"agentctl could not start: {problem}")
        self.record = kept.Record(
            id=self._boot_id,
            home=self._home.tag,
            host=kept.this_host(),
            pid=process.pid,
            port=port,
            started=time.time(),
        )

    async def _spawn(self) -> tuple[trio.Process, io.FileIO]:
        theirs, ours = os.pipe()
        lifeline = closed_in_forks(io.FileIO(ours, "w"))
        leftovers = bytes(kept.leftovers_path(self._home, self._boot_id))
        try:
            lifeline.write(f"{self.token} {leftovers.hex()}\n".encode())
            process = await trio.lowlevel.open_process(
                COMMAND,
                stdin=theirs,
                stdout=PIPE,
                stderr=PIPE,
                env={**os.environ, TAG_VARIABLE: f"{self.tag}/agentctl"},
                start_new_session=True,  # A terminal's Ctrl-C must reach the backend alone.
            )
        except OSError as error:
            lifeline.close()
            raise Unavailable(f"agentctl could not start: {error}") from error
        finally:
            os.close(theirs)
        return process, lifeline

    async def _relay_log(self, process: trio.Process) -> None:
        assert process.stderr is not None
        unfinished = b""
        async with process.stderr:
            async for data in process.stderr:
                *lines, unfinished = (unfinished + data).split(b"\n")
                for line in lines:
                    try:
                        level, self._last_words = orjson.loads(line)
                    except (ValueError, TypeError):  # The interpreter's own last words.
                        level, self._last_words = logging.INFO, line.decode(errors="replace")
                    agentctl_log.log(level, "%s", self._last_words)
        self._log_ended.set()


async def _read_port(stdout: trio.abc.ReceiveStream) -> int | None:
    """The port that agentctl prints, or None if it exits first."""
    printed = b""
    async for data in stdout:
        *lines, printed = (printed + data).split(b"\n")
        if lines and lines[-1].isdigit():
            return int(lines[-1])
    return None
