"""One agent's process tree: how it starts, and the steps by which it is stopped."""

import errno
import os
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from subprocess import PIPE

import psutil
import trio

from kandev_trio.agentctl import jobs
from kandev_trio.agentctl.reaper import Reaper
from kandev_trio.protocol import limits
from kandev_trio.protocol.link import Start
from kandev_trio.support import descriptors, sweep
from kandev_trio.support.processes import close_pipes
from kandev_trio.support.tasks import Outbox

_STDERR_KEPT_BYTES = 16 * limits.KIB
_LARGEST_PIPE_BYTES = 1024 * limits.KIB
_LEFTOVER_PATIENCE_SECONDS = 0.25
# A spawn takes nine for a moment. The rest stay free for links and for the sweep.
_DESCRIPTORS_TO_SPAWN = 24


class AgentProcess:
    def __init__(self, process: trio.Process, tag: str, reaper: Reaper) -> None:
        assert process.stdout is not None
        self.pid = process.pid
        self.stdin: Outbox[bytes] = Outbox()
        self.stdout = process.stdout
        self._process = process
        self._identity = psutil.Process(process.pid)
        self._tag = tag
        self._reaper = reaper
        self._stderr_tail = b""
        self._descendants: set[psutil.Process] = set()
        self._swept = False
        reaper.agents[process.pid] = process

    @classmethod
    async def spawn(cls, start: Start, reaper: Reaper) -> "AgentProcess":
        """Start the agent. Raises OSError, and leaves nothing behind, if that cannot be done."""
        if descriptors.free() < _DESCRIPTORS_TO_SPAWN:
            advice = f"stop some agents, or raise ulimit -n from {descriptors.limit()}"
            raise OSError(errno.EMFILE, f"too many open files; {advice}")
        with reaper.spawning():
            process = await trio.lowlevel.open_process(
                start.command,
                cwd=start.cwd,
                env={**start.env, "PWD": start.cwd, sweep.TAG_VARIABLE: start.tag},
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                start_new_session=True,
            )
            try:
                return cls(process, start.tag, reaper)
            except OSError:  # Reading its identity takes a descriptor too.
                _signal_group(process, signal.SIGKILL)
                close_pipes(process)
                raise

    def drain_stderr(self) -> str:
        """Read what `read_stderr` has yet to wake for, and return the end of all that it wrote."""
        pipe = self._process.stderr
        assert isinstance(pipe, trio.lowlevel.FdStream)
        with suppress(OSError):  # Empty, or closed. Trio has made it non-blocking.
            self._keep_stderr(os.read(pipe.fileno(), _LARGEST_PIPE_BYTES))
        return self._stderr_tail.decode(errors="replace").strip()

    @property
    def was_killed(self) -> bool:
        return (self._process.returncode or 0) < 0

    @property
    def exit_description(self) -> str | None:
        status = self._process.returncode
        if status is None:
            return None
        if status >= 0:
            return f"exited with status {status}"
        return f"was killed by signal {-status} ({signal.strsignal(-status)})"

    @property
    def exited_cleanly(self) -> bool:
        return self._process.returncode == 0

    async def wait(self) -> None:
        await self._process.wait()

    async def write_stdin(self) -> None:
        assert self._process.stdin is not None
        try:
            async with self._process.stdin as pipe:
                async for lines in self.stdin:
                    await pipe.send_all(b"".join(lines))
        except trio.BrokenResourceError:
            pass  # It has exited, or is about to: its exit status says more than this does.
        finally:
            self.stdin.close()

    async def read_stderr(self) -> None:
        assert self._process.stderr is not None
        async for data in self._process.stderr:
            self._keep_stderr(data)

    def _keep_stderr(self, data: bytes | bytearray) -> None:
        self._stderr_tail = (self._stderr_tail + data)[-_STDERR_KEPT_BYTES:]

    async def stop(
        self,
        patience: float,
        say_goodbye: Callable[[], Awaitable[None]],
        on_found: Callable[[list[jobs.Seen]], None],
    ) -> None:
        """Ask, then insist. Each step gets a share of the patience, and none is waited out.

        If there is any patience, `on_found` first gets the processes that are about to end.
        """
        began = trio.current_time()
        if patience > 0:
            # Once their parent is gone, children that scrubbed their tag cannot be traced to it.
            table = await self._reaper.scanner.look()
            self._descendants = table.find("", [self._identity])
            if len(found := table.find(self._tag, [self._identity])) > 1:
                with trio.move_on_after(0.1 * patience):
                    with suppress(RuntimeError):  # No thread can start. The stop matters more.
                        seen = await trio.to_thread.run_sync(
                            jobs.read, found, abandon_on_cancel=True
                        )
                        on_found(seen)
            with trio.move_on_at(began + 0.25 * patience):
                await say_goodbye()
            self.stdin.close()
            with trio.move_on_at(began + 0.55 * patience):
                await self.wait()
            _signal_group(self._process, signal.SIGTERM)
            with trio.move_on_at(began + 0.85 * patience):
                await self.wait()
        await self._sweep(min(0.15 * patience, _LEFTOVER_PATIENCE_SECONDS))

    async def aclose(self) -> None:
        """However the handler ends, nothing of the agent outlives it."""
        if not self._swept:
            await self._sweep(_LEFTOVER_PATIENCE_SECONDS)
        close_pipes(self._process)

    async def _sweep(self, patience: float) -> None:
        scanner = self._reaper.scanner
        await sweep.sweep(self._tag, self._descendants, self._identity, patience, scanner)
        _signal_group(self._process, signal.SIGKILL)  # In case the sweep could not look.
        self._swept = True
        if self._process.poll() is not None:
            self._reaper.agents.pop(self.pid, None)


def _signal_group(process: trio.Process, how: signal.Signals) -> None:
    if process.poll() is None:  # Not reaped, so the pid is still ours.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, how)
