"""The local runtime: a child agentctl with a token of its own, which lives as long as its boot."""

import io
import logging
import os
import secrets
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from subprocess import PIPE

import orjson
import trio
from trio_websocket import ConnectionClosed, WebSocketConnection

from kandev_trio.backend.runtime.availability import Availability
from kandev_trio.backend.shutdown import AT_ONCE, Shutdown
from kandev_trio.model.errors import Unavailable
from kandev_trio.model.link import AGENT_PATH, HEALTH_PATH
from kandev_trio.support import wire
from kandev_trio.support.home import closed_in_forks
from kandev_trio.support.sweep import TAG_VARIABLE, sweep
from kandev_trio.support.tasks import Changes, background

log = logging.getLogger(__name__)
agentctl_log = logging.getLogger("kandev_trio.agentctl")

# -P: a `trio.py` in the current folder must not be imported in place of Trio.
COMMAND = (sys.executable, "-P", "-m", "kandev_trio.agentctl")
BEAT_SECONDS = 1.0
MISSED_BEATS = 15
_START_SECONDS = 30
_EXIT_SECONDS = 0.35
_SWEEP_PATIENCE_SECONDS = 0.25


class LocalRuntime:
    """Starts agentctl, watches it, and tells an exit that we asked for from one that we did not."""

    def __init__(self, boot_tag: str, shutdown: Shutdown, availability: Availability) -> None:
        self._boot_tag = boot_tag
        self._shutdown = shutdown
        self._availability = availability
        self._token = secrets.token_urlsafe(32)
        self._url = ""
        self._last_words = ""
        self._missed_beats = 0
        self._beats_sent = 0
        self._last_beat_answered = 0
        self._has_exited = False
        self._news = Changes()
        self._beat_wanted = Changes()
        self._released = trio.Event()

    @property
    def is_available(self) -> bool:
        return self._availability.runtime.available

    def tag_of(self, execution_id: str) -> str:
        return f"{self._boot_tag}/{execution_id}"

    def dial(self) -> AbstractAsyncContextManager[WebSocketConnection]:
        return wire.dial(self._url, AGENT_PATH, self._token)

    async def is_alive(self) -> bool:
        """Either it answers a beat that is sent from now on, or it exits, or we kill it."""
        sent_before = self._beats_sent
        self._beat_wanted.notify()
        await self._news.until(lambda: self._has_exited or self._last_beat_answered > sent_before)
        return not self._has_exited

    async def sweep(self, execution_id: str) -> None:
        await sweep(self.tag_of(execution_id), patience=_SWEEP_PATIENCE_SECONDS)

    def release(self) -> None:
        """Step 4 of shutdown: the agents have been stopped, so agentctl may go."""
        self._released.set()

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Keep agentctl from its start until `release`, and leave nothing of it behind."""
        process, lifeline = await self._spawn()
        async with background() as nursery:
            log_ended = trio.Event()
            self._shutdown.start_soon(nursery, partial(self._relay_log, process, log_ended))
            try:
                with self._shutdown.until(AT_ONCE):
                    await self._await_health(process, log_ended)
                    self._shutdown.start_soon(nursery, partial(self._watch_exit, process))
                    self._shutdown.start_soon(nursery, self._check_health)
                    log.info("agentctl is ready: pid=%d", process.pid)
                    on_ready()
                await self._released.wait()
            finally:
                lifeline.close()
                with trio.move_on_after(_EXIT_SECONDS, shield=True):
                    await process.wait()
                # If it is frozen or slow, this ends agentctl too, and all that it has adopted.
                await sweep(self._boot_tag)
                process.kill()  # In case the sweep could not read the process table.
                with trio.move_on_after(_EXIT_SECONDS, shield=True):
                    await process.wait()

    async def _spawn(self) -> tuple[trio.Process, io.FileIO]:
        theirs, ours = os.pipe()
        lifeline = closed_in_forks(io.FileIO(ours, "w"))
        try:
            lifeline.write(f"{self._token}\n".encode())
            process = await trio.lowlevel.open_process(
                COMMAND,
                stdin=theirs,
                stdout=PIPE,
                stderr=PIPE,
                env={**os.environ, TAG_VARIABLE: f"{self._boot_tag}/agentctl"},
                start_new_session=True,  # A terminal's Ctrl-C must reach the backend alone.
            )
        except OSError as error:
            lifeline.close()
            raise Unavailable(f"agentctl could not start: {error}") from error
        finally:
            os.close(theirs)
        return process, lifeline

    async def _await_health(self, process: trio.Process, log_ended: trio.Event) -> None:
        assert process.stdout is not None
        problem = f"it was not ready within {_START_SECONDS} s"
        with trio.move_on_after(_START_SECONDS):
            async with process.stdout:
                port = await _read_port(process.stdout)
            if port is None:
                status = await process.wait()
                await log_ended.wait()
                problem = f"it exited with status {status}: {self._last_words or 'no message'}"
            else:
                self._url = f"ws://127.0.0.1:{port}"
                try:
                    async with wire.dial(self._url, HEALTH_PATH, self._token) as socket:
                        await _beat(socket)
                    return
                except (OSError, ConnectionClosed) as error:
                    problem = f"its health check failed: {error!r}"
        raise Unavailable(f"agentctl could not start: {problem}")

    async def _watch_exit(self, process: trio.Process) -> None:
        status = await process.wait()
        if not self._shutdown.begun:
            log.error("agentctl exited unexpectedly: pid=%d status=%d", process.pid, status)
            # First, so that whoever hears of the outage finds the machine clean.
            await sweep(self._boot_tag)
            self._availability.lose()
        self._has_exited = True
        self._news.notify()

    async def _check_health(self) -> None:
        """Count beats, not seconds: a laptop's sleep, or a stall of our own, misses only one."""
        async with background() as nursery:
            self._shutdown.start_soon(nursery, self._exchange_beats)
            while self._missed_beats <= MISSED_BEATS:
                await trio.sleep(BEAT_SECONDS)
                self._missed_beats += 1
        if self._availability.runtime.available and not self._shutdown.begun:
            log.error("agentctl has not answered for %d s; killing it", MISSED_BEATS)
            await sweep(self._boot_tag)

    async def _exchange_beats(self) -> None:
        # On a connection of its own, which no agent's output can fill.
        while True:
            with suppress(OSError, ConnectionClosed):
                async with wire.dial(self._url, HEALTH_PATH, self._token) as socket:
                    while True:
                        self._beats_sent += 1
                        await _beat(socket)
                        self._missed_beats, self._last_beat_answered = 0, self._beats_sent
                        self._news.notify()
                        with trio.move_on_after(BEAT_SECONDS):
                            await self._beat_wanted.wait()
            await trio.sleep(BEAT_SECONDS)

    async def _relay_log(self, process: trio.Process, ended: trio.Event) -> None:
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
        ended.set()


async def _read_port(stdout: trio.abc.ReceiveStream) -> int | None:
    """The port that agentctl prints, or None if it exits first."""
    printed = b""
    async for data in stdout:
        *lines, printed = (printed + data).split(b"\n")
        if lines and lines[-1].isdigit():
            return int(lines[-1])
    return None


async def _beat(socket: WebSocketConnection) -> None:
    await socket.send_message(b"beat")
    await socket.get_message()
