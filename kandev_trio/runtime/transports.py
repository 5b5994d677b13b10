"""The transports to an agentctl on this machine: our own child, and one that an earlier boot kept.

While an agentctl has a lease, `runtimes/ID.json` in the home tells the next boot where to find it.
If it must exit with frames undelivered, it leaves them in `runtimes/ID.left`.
"""

import logging
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path

import attrs
import orjson
import psutil
import trio

from kandev_trio.protocol import link
from kandev_trio.protocol.agent import TAG_VARIABLE
from kandev_trio.protocol.errors import StoreError, Unavailable
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.packets import Environments, Leftovers, Remember
from kandev_trio.protocol.values import evolve, value
from kandev_trio.runtime.child import Agentctl
from kandev_trio.runtime.runtime import (
    MISSED_BEATS,
    Exit,
    OtherVersion,
    Socket,
    Transport,
    agentctl_log,
)
from kandev_trio.support import websocket
from kandev_trio.support.home import (
    Home,
    delete_records,
    read_records,
    write_record,
)
from kandev_trio.support.processes import Child
from kandev_trio.support.shutdown import Shutdown
from kandev_trio.support.sweep import sweep
from kandev_trio.support.tasks import background

log = logging.getLogger(__name__)

RUNTIME_STOPPED = Exit(Fault(stage=Stage.RUNTIME, message="the agent runtime stopped"))
_SWEEP_PATIENCE_SECONDS = 0.25
_EXIT_SECONDS = 0.35
_HALT_SECONDS = 8
_CONFIRM_SECONDS = 20
_REDIAL_SECONDS = 0.05
_POLL_SECONDS = 0.02


@value
class LocalRecord:
    """`runtimes/ID.json`. It names its home and host, so that a copy of the home ignores it."""

    id: str
    home: str
    host: str
    pid: int
    port: int
    started: float
    lease: float = 0
    token: str | None = attrs.field(default=None, repr=False)

    @property
    def tag(self) -> str:
        return f"{self.home}/{self.id}"

    def is_alive(self) -> bool:
        """By its tag, so that another process with its pid is never taken for it."""
        with suppress(psutil.Error):
            return psutil.Process(self.pid).environ().get(TAG_VARIABLE) == f"{self.tag}/agentctl"
        return False


def local_records(home: Home) -> list[LocalRecord]:
    """The records that were written for this home, on this host; the newest first."""
    records = read_records(_folder(home), LocalRecord)
    records.sort(key=lambda each: -each.started)
    ours = (each for each in records if each.home == home.tag)
    # A laptop's name can change with its network.
    return [each for each in ours if each.host == os.uname().nodename or each.is_alive()]


def find_kept(home: Home, lease: float, tokens: Mapping[str, str]) -> list["KeptTransport"]:
    """A transport for each record. The files that belong to none are deleted."""
    records = local_records(home)
    ids = {record.id for record in records}
    delete_records(path for path in _folder(home).glob("*") if path.name.split(".")[0] not in ids)
    return [KeptTransport(home, each, each.token or tokens.get(each.id), lease) for each in records]


def _folder(home: Home) -> Path:
    return home.path / "runtimes"


class LocalTransport(Transport):
    """A WebSocket on the loopback, to a process that our own sweep can reach."""

    record: LocalRecord

    def __init__(self, home: Home, runtime_id: str, token: str | None, lease: float) -> None:
        super().__init__(runtime_id, f"{home.tag}/{runtime_id}", lease)
        self.token = token
        self.port: int | None = None
        self._home = home
        self._usual_lease = lease
        self._leftovers = _folder(home) / f"{runtime_id}.left"

    @asynccontextmanager
    async def dial(self) -> AsyncIterator[Socket]:
        if not (self.token and self._is_listening()):
            raise ConnectionRefusedError
        async with websocket.dial(
            f"ws://127.0.0.1:{self.record.port}", link.PATH, self.token
        ) as socket:
            yield socket

    async def sweep(self, tag: str) -> None:
        await sweep(tag, patience=_SWEEP_PATIENCE_SECONDS)

    def set_lease(self, seconds: float, *, store_token: bool) -> None:
        """Tell agentctl, and the next boot. Raises StoreError."""
        if self.runtime.exit:
            return
        self.runtime.lease = seconds
        if seconds:
            record = evolve(self.record, lease=seconds, token=self.token if store_token else None)
            write_record(self._home, _folder(self._home) / f"{record.id}.json", record)
        else:
            self._delete_files()
        self.runtime.beat()

    async def extend_lease(self, seconds: float, *, store_token: bool) -> None:
        self.set_lease(seconds, store_token=store_token or self._usual_lease > 0)
        with trio.move_on_after(_CONFIRM_SECONDS):
            await self.runtime.confirm()
            return
        raise Unavailable(f"agentctl has not answered in {_CONFIRM_SECONDS} s")

    def restore_lease(self) -> None:
        with suppress(StoreError):  # A record that stays only names a longer lease than there is.
            self.set_lease(self._usual_lease, store_token=True)

    def _is_listening(self) -> bool:
        return self.record.is_alive()  # If not, its port may be another's by now.

    def _delete_files(self) -> None:
        if self._home.is_still_held():
            delete_records(_folder(self._home).glob(f"{self.runtime.id}.*"))


class OwnTransport(LocalTransport):
    """This boot's child. Any exit that we did not ask for is an outage, told to `on_lost`."""

    _child: Child

    def __init__(
        self,
        agentctl: Agentctl,
        home: Home,
        shutdown: Shutdown,
        lease: float,
        environments: Environments,
        on_lost: Callable[[], None],
    ) -> None:
        super().__init__(home, agentctl.id, secrets.token_urlsafe(32), lease)
        self.start_problem = "it exited"
        self._agentctl = agentctl
        self._shutdown = shutdown
        self._environments = environments
        self._on_lost = on_lost
        self._spawned = trio.Event()
        self._has_child = False
        self._last_words = "no message"
        self._log_ended = trio.Event()

    @property
    def is_reserved(self) -> bool:
        return True

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        async with aclosing(self._agentctl) as agentctl, background() as nursery:
            try:
                self._child = await agentctl.start()
                with suppress(BrokenPipeError):  # `run_link` finds out why it has exited.
                    order = f"{self.token} {bytes(self._leftovers).hex()}\n"
                    agentctl.lifeline.write(order.encode())
            except OSError as error:
                self.start_problem = str(error)
                self.runtime.end(RUNTIME_STOPPED)
            else:
                self._has_child = True
                self._shutdown.start_soon(nursery, self._relay_log)
            finally:
                self._spawned.set()
            yield

    async def sweep_home(self, spare: Sequence[str]) -> None:
        """End all else that bears the home's tag. We hold its lock, so those are leftovers."""
        await self._spawned.wait()  # Until its exec, our child shows our own environment and tag.
        await sweep(self._home.tag, spare=spare)

    async def run_link(self) -> None:
        if not self._has_child:
            return
        process = self._child.process
        if (port := await _read_port(process)) is None:
            status = await process.wait()
            await self._log_ended.wait()
            self.start_problem = f"it exited with status {status}: {self._last_words}"
            self.runtime.end(RUNTIME_STOPPED)
            return
        self.port = port
        self.record = LocalRecord(
            id=self.runtime.id,
            home=self._home.tag,
            host=os.uname().nodename,
            pid=process.pid,
            port=port,
            started=time.time(),
        )
        log.info("agentctl is ready: pid=%d", process.pid)
        await self.runtime.run()

    async def after_disconnect(self, problem: Exception | None) -> Exit | None:
        process = self._child.process
        if isinstance(problem, OtherVersion):  # It was upgraded after this process had started.
            self.start_problem = f"{problem}; start kandev-trio again"
            return RUNTIME_STOPPED
        with trio.move_on_after(_REDIAL_SECONDS):
            await process.wait()
        if (status := process.returncode) is None:
            return None
        if not self._shutdown.begun:
            log.error("agentctl exited unexpectedly: pid=%d status=%d", process.pid, status)
            await self._end_all()  # First, so that whoever hears of the outage finds all clean.
            self._on_lost()
        return RUNTIME_STOPPED

    async def on_silence(self) -> None:
        if not self._shutdown.begun:
            log.error("agentctl has not answered for %d s; killing it", MISSED_BEATS)
            await sweep(self.runtime.tag)

    async def explain_halt(self, fault: Fault) -> Fault:
        await self.runtime.changes.until(lambda: self.runtime.exit)
        return RUNTIME_STOPPED.fault

    def set_lease(self, seconds: float, *, store_token: bool) -> None:
        if seconds and self._environments:
            self.runtime.tell(Remember(environments=self._environments))
        super().set_lease(seconds, store_token=store_token)

    def leave_running(self) -> bool:
        if self.runtime.is_linked:
            self._child.release()
        return self.runtime.is_linked

    async def stop(self) -> None:
        """Ask it to exit. If it is frozen or slow, the sweep ends it, with all that it ran."""
        if not self._has_child:
            return
        if self.runtime.lease and self.runtime.is_linked:  # It would outlive the lifeline.
            with trio.move_on_after(_EXIT_SECONDS):
                await self.runtime.stop_all()
        self._agentctl.lifeline.close()
        with trio.move_on_after(_EXIT_SECONDS):
            await self._child.process.wait()
        await self._end_all()
        self._delete_files()

    async def _end_all(self) -> None:
        await sweep(self.runtime.tag)
        await self._child.end()

    def _is_listening(self) -> bool:
        return True

    async def _relay_log(self) -> None:
        stderr, unfinished = self._child.process.stderr, b""
        assert stderr is not None
        async for data in stderr:
            *lines, unfinished = (unfinished + data).split(b"\n")
            for line in lines:
                try:
                    level, self._last_words = orjson.loads(line)
                except (ValueError, TypeError):  # The interpreter's own last words.
                    level, self._last_words = logging.INFO, line.decode(errors="replace")
                agentctl_log.log(level, "%s", self._last_words)
        self._log_ended.set()


async def _read_port(process: trio.Process) -> int | None:
    """The port that agentctl prints, or None if it exits first."""
    assert process.stdout is not None
    printed = b""
    async with process.stdout:
        async for data in process.stdout:
            *lines, printed = (printed + data).split(b"\n")
            if lines and lines[-1].isdigit():
                return int(lines[-1])
    return None


class KeptTransport(LocalTransport):
    """Reaches a local agentctl that an earlier boot started. With no `token`, it can only sweep."""

    proves_life = True

    def __init__(self, home: Home, record: LocalRecord, token: str | None, lease: float) -> None:
        super().__init__(home, record.id, token, lease)
        self.record, self.port = record, record.port
        self.runtime.lease = max(record.lease, lease)

    async def after_disconnect(self, problem: Exception | None) -> Exit | None:
        if isinstance(problem, OtherVersion):
            log.error("stopping the kept agents: %s", problem)
            await self._until_exit(_HALT_SECONDS)
            return await self._clear_away(Reason.BACKEND_SHUTDOWN)
        if self.token and self.record.is_alive():
            await trio.sleep(_POLL_SECONDS)
            return None
        return await self._clear_away(self.runtime.leaving)

    async def on_silence(self) -> None:
        log.error("a kept agentctl does not answer; killing it: pid=%d", self.record.pid)
        await sweep(self.runtime.tag)

    async def halt(self, patience: float = _HALT_SECONDS) -> None:
        """Stop it, and give its executions all that it had left to say."""
        was_alive = self.record.is_alive()
        with trio.move_on_after(patience):
            await self.runtime.stop_all()
            await self._until_exit(patience)
        self.runtime.end(await self._clear_away(Reason.BACKEND_SHUTDOWN if was_alive else None))

    async def stop(self) -> None:
        if not self.runtime.exit:
            await self.halt(_EXIT_SECONDS)
        self._delete_files()

    async def _until_exit(self, patience: float) -> None:
        with trio.move_on_after(patience):
            while self.token and self.record.is_alive():  # noqa: ASYNC110 (it is not our child)
                await trio.sleep(_POLL_SECONDS)

    async def _clear_away(self, leaving: Reason | None) -> Exit:
        """End all that is left of it, and find out what there is to tell its turns."""
        was_alive = self.record.is_alive()
        await self.sweep(self.runtime.tag)
        await self._reap()
        with suppress(OSError, ValueError):
            left = Leftovers.decode(await trio.Path(self._leftovers).read_bytes())
            if was_alive and left.reason == Reason.MACHINE_SHUTDOWN:  # That SIGTERM was our own.
                misread = link.to_line(link.Gone(fault=link.halted(Reason.MACHINE_SHUTDOWN)))
                frames = [frame for frame in left.frames if frame.lines != misread]
                return Exit(link.halted(leaving or Reason.BACKEND_CRASH), frames)
            return Exit(link.halted(Reason(left.reason)), left.frames)
        if leaving or not self.token or self.record.started < psutil.boot_time():
            return Exit(link.halted(leaving or Reason.BACKEND_CRASH))
        log.error("a kept agentctl exited unexpectedly: pid=%d", self.record.pid)
        return RUNTIME_STOPPED

    async def _reap(self) -> None:
        """After a reload it is still our child. Until it is reaped, its pid is nobody else's."""
        with suppress(psutil.Error, ChildProcessError), trio.move_on_after(1, shield=True):
            process = psutil.Process(self.record.pid)
            if process.ppid() == os.getpid() and process.create_time() <= self.record.started + 2:
                while not os.waitpid(process.pid, os.WNOHANG)[0]:  # noqa: ASYNC110
                    await trio.sleep(_POLL_SECONDS)
