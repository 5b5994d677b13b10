"""The way to an agentctl on a host that `ssh` or a command reaches."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import trio
from trio_websocket import ConnectionClosed, WebSocketConnection

from kandev_trio.protocol import link, operations
from kandev_trio.protocol.errors import InvalidRequest, StoreError
from kandev_trio.protocol.limits import KIB
from kandev_trio.protocol.link import Fault
from kandev_trio.protocol.outcome import HALTS, Reason
from kandev_trio.protocol.packets import DetachedStart, Leftovers
from kandev_trio.protocol.values import evolve
from kandev_trio.remote import commands, records
from kandev_trio.remote.records import Record
from kandev_trio.remote.relay import BadCommand, ClientFailed, Order, open_relay
from kandev_trio.runtime.runtime import Fate, LinkDown, OtherVersion, Runtime
from kandev_trio.support import websocket
from kandev_trio.support.home import Home

DIAL_BEATS = 30
_FIRST_LEASE_SECONDS = 60
_PAUSES_SECONDS = (0.1, 0.5, 1, 1, 2, 2, 3)
_SWEEP_SECONDS = 5
_LARGEST_MESSAGE_BYTES = 128 * KIB * KIB

Inquest = Callable[[Record], Awaitable[Leftovers | None]]
"""Sweeps after an agentctl that is gone, and reads what it left. Raises LinkDown or Unreached."""


class Unreached(Exception):
    """There is no runtime to be had on a machine. `fault` is for the turn that needed one."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.message)
        self.fault = fault


class _Gone(OSError):
    """The host has answered, and the agentctl is not there."""


class HostAgentctl:
    """The first dial starts it, unless it `is_inherited` from an earlier boot."""

    is_own = False
    is_remote = True
    waiting_reason: str | None = None

    def __init__(self, record: Record, home: Home, inquest: Inquest, *, is_inherited: bool) -> None:
        self.record = record
        self.is_inherited = is_inherited
        self.runtime = Runtime(record.id, record.tag, self, record.config.keep_turns)
        self._is_gone = False
        """It has ended, though how may not be known yet."""
        self._last_problem: Exception | None = None
        self._home = home
        self._inquest = inquest
        self.failed_dials = 0
        """Since the link was last up."""
        self._pause = trio.CancelScope()
        self._was_up = False

    @property
    def patience(self) -> int:
        if not self.runtime.holding:
            return DIAL_BEATS
        return round(min(max(self.runtime.lease / 3, 3), 8))

    @property
    def is_usable(self) -> bool:
        return not (self.runtime.fate or self.runtime.is_dismissed or self._is_gone)

    @property
    def left_nothing(self) -> bool:
        """It never began, or has begun to exit because we told it to."""
        return self.runtime.leaving == Reason.BACKEND_SHUTDOWN or not self.record.host

    @property
    def problem(self) -> str:
        """Why its link is down."""
        return self._explain(self._last_problem)

    @property
    def ends_by(self) -> float:
        """When its lease ends its agents, if it hears no more from us."""
        return self.record.ends_by or time.time() + self.runtime.lease - self.runtime.silent_beats

    @asynccontextmanager
    async def dial(self) -> AsyncIterator[WebSocketConnection]:
        record, self._was_up = self.record, False
        order = self._order()
        command = commands.relay_command(record.config, record.job_id)
        async with open_relay(command, f"{record.home}/relay", order) as (answer, stream):
            if record.host not in (None, answer.host):
                raise OSError(f"its agents run on {record.host}, but {answer.host} has answered")
            if answer.state != "up":
                raise _Gone if answer.state == "gone" else OSError(answer.problem)
            self.remember(host=answer.host)
            greeting = websocket.greet(
                stream, "machine", link.PATH, record.token, _LARGEST_MESSAGE_BYTES
            )
            async with greeting as socket:
                heard = self.runtime.packets_heard
                try:
                    yield socket
                finally:
                    self._was_up = self.runtime.packets_heard > heard

    async def fate(self, problem: Exception | None, leaving: str | None) -> Fate | None:
        runtime, self._last_problem = self.runtime, problem
        if isinstance(problem, OtherVersion):
            return self._cannot_use(problem, lasts=True)
        if not (runtime.was_attached or self.is_inherited):
            return self._cannot_use(self._explain(problem), lasts=_is_set_up_fault(problem))
        if leaving and not self._awaits_news():
            return Fate(link.halted(leaving))
        if isinstance(problem, _Gone):
            if fate := await self._after_inquest(leaving, "its agentctl has died"):
                return fate
        elif leaving and not self._was_up:
            return Fate(link.halted(leaving))
        return await self._try_again_within_lease(problem)

    async def on_silence(self) -> None:
        """Hanging up is all that can be done."""

    async def sweep(self, tag: str) -> None:
        with suppress(LinkDown, InvalidRequest), trio.move_on_after(_SWEEP_SECONDS):
            await self.runtime.ask(operations.Sweep(tag=tag))

    def hurry(self) -> None:
        """Somebody waits for it. If the link is down, dial now."""
        self._pause.cancel()

    async def stop(self) -> None:
        """Tell it to exit. The stop is owed until that is done, or its lease has run out."""
        self.runtime.dismiss()
        if not self.runtime.holding:
            self.give_up()
            self.hurry()
        await self.runtime.changes.until(lambda: self.runtime.fate)

    def give_up(self) -> None:
        """No later boot is to pick it up."""
        self.remember(ends_by=self.ends_by)

    def remember(self, **changes: Any) -> None:
        """Change its record. If the disk is full, the next boot finds out for itself."""
        if (changed := evolve(self.record, **changes)) != self.record:
            self.record = changed
            with suppress(StoreError):
                records.write(self._home, changed)

    def _order(self) -> Order:
        is_first = not (self.is_inherited or self.record.host)
        return Order(runtime=self.record.id, start=self._start() if is_first else None)

    def _start(self) -> DetachedStart:
        record = self.record
        return DetachedStart(
            runtime=record.id,
            tag=record.tag,
            token_hash=websocket.hash_of(record.token.encode()),
            lease=max(self.runtime.lease, _FIRST_LEASE_SECONDS),
            folder=record.config.folder,
        )

    def _awaits_news(self) -> bool:
        return not all(member.has_said_all for member in self.runtime.members.values())

    def _cannot_use(self, problem: object, *, lasts: bool = False) -> Fate:
        if self.runtime.members:  # It has been told to stop them.
            return Fate(link.halted(Reason.BACKEND_SHUTDOWN))
        return Fate(commands.unreachable(self.record.machine, problem, lasts=lasts))

    def _explain(self, problem: Exception | None) -> str:
        if isinstance(problem, ClientFailed):
            if problem.status == commands.NOT_FOUND_STATUS:
                return f"{problem}. {commands.not_installed(self.record.config)}"
            if commands.is_too_old(str(problem)):
                return "the kandev-trio there is too old to run agents for us; upgrade it"
        if problem is None or isinstance(problem, ConnectionClosed):
            return "it does not answer"
        return str(problem)

    async def _after_inquest(self, leaving: str | None, otherwise: str) -> Fate | None:
        """It is gone. None if the machine cannot be asked how."""
        left, self._is_gone = None, True
        self.runtime.changes.notify()
        if self._awaits_news():
            try:
                left = await self._inquest(self.record)
            except (LinkDown, Unreached, InvalidRequest):
                return None
        if left and left.reason in HALTS:
            return Fate(link.halted(left.reason), left.frames)
        lost = commands.lost(self.record.machine, otherwise)
        return Fate(link.halted(leaving) if leaving else lost)

    async def _try_again_within_lease(self, problem: Exception | None) -> Fate | None:
        """It is given up only after a failed dial: we may have been the one who was away."""
        runtime = self.runtime
        self.failed_dials = 0 if self._was_up else self.failed_dials + 1
        if self.failed_dials and runtime.silent_beats >= runtime.lease:
            why = f"no answer for {runtime.silent_beats} s: {self._explain(problem)}"
            return Fate(commands.lost(self.record.machine, why))
        runtime.changes.notify()
        with trio.CancelScope() as self._pause:
            await trio.sleep(_PAUSES_SECONDS[min(self.failed_dials, len(_PAUSES_SECONDS) - 1)])
        return None


def _is_set_up_fault(problem: Exception | None) -> bool:
    if isinstance(problem, ClientFailed):
        return commands.is_set_up_fault(problem.status, str(problem))
    return isinstance(problem, BadCommand)
