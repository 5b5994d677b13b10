"""A boot's runtimes on this machine: its own, and those that earlier boots have kept."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import trio

from kandev_trio.backend.environments import Environments
from kandev_trio.protocol import packets as a
from kandev_trio.protocol.errors import StoreError, Unavailable
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.values import evolve
from kandev_trio.runtime import kept
from kandev_trio.runtime.availability import Availability
from kandev_trio.runtime.earlier import EarlierAgentctl
from kandev_trio.runtime.kept import Keeping
from kandev_trio.runtime.local import EXIT_SECONDS, OwnAgentctl
from kandev_trio.runtime.runtime import Runtime
from kandev_trio.support.home import Home
from kandev_trio.support.shutdown import AT_ONCE, Shutdown
from kandev_trio.support.sweep import sweep
from kandev_trio.support.tasks import background

log = logging.getLogger(__name__)

_START_SECONDS = 30
_CONFIRM_SECONDS = 20
_HALT_SECONDS = 8


class Runtimes:
    """A kept runtime takes no new agents, and ends with its last one."""

    def __init__(
        self,
        boot_id: str,
        home: Home,
        shutdown: Shutdown,
        availability: Availability,
        environments: Environments,
        keeping: Keeping | None,
    ) -> None:
        self.lease = keeping.lease if keeping else 0
        self._home = home
        self._shutdown = shutdown
        self._environments = environments
        self._picks_up = keeping is not None
        self._child = OwnAgentctl(boot_id, home, shutdown, availability)
        self.own = Runtime(boot_id, self._child.tag, self._child, self.lease)
        self._earlier: dict[Runtime, EarlierAgentctl] = {}
        self._is_ready = trio.Event()
        self._released = trio.Event()
        self._keeps = False
        records = kept.find(home)
        kept.forget_others(home, records)
        for record in records:
            token = record.token or (keeping.tokens.get(record.id) if keeping else None)
            way = EarlierAgentctl(record, token, kept.leftovers_path(home, record.id))
            # Its lease stands until this boot is up: if we fail first, another boot may try.
            runtime = Runtime(record.id, record.tag, way, max(record.lease, self.lease))
            self._earlier[runtime] = way
        environments.on_change = self._share

    @property
    def tokens(self) -> Mapping[str, str]:
        """What a reload hands to the next boot."""
        return {runtime.id: way.token for runtime, way in self._ways.items() if way.token}

    def earlier(self, runtime_id: str) -> Runtime | None:
        return next((runtime for runtime in self._earlier if runtime.id == runtime_id), None)

    async def pick_up(self, nursery: trio.Nursery) -> str | None:
        """Attach to what earlier boots kept, and sweep all else that they left.

        Return None if their queues go on, or else why they stop.
        """
        for runtime, way in self._earlier.items():
            self._shutdown.start_soon(nursery, partial(self._run_earlier, runtime, way))
        for runtime in list(self._earlier):
            await runtime.contacted()
        attached = [runtime for runtime in self._earlier if not runtime.fate]
        await sweep(self._home.tag, spare=[runtime.tag for runtime in attached])
        for runtime in attached:
            self._environments.take_over(runtime.holding.environments if runtime.holding else {})
        reasons = (runtime.fate.fault.stopped_by for runtime in self._earlier if runtime.fate)
        return None if attached else next(filter(None, reasons), Reason.BACKEND_CRASH)

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Keep our own agentctl from its start until `release`."""
        try:
            async with self._child.running(), background() as nursery:
                try:
                    with self._shutdown.until(AT_ONCE):
                        await self._start(nursery)
                        on_ready()
                finally:
                    self._is_ready.set()
                await self._released.wait()
                self._child.is_kept = self._keeps and self.own.holding is not None
                if self.own.lease and self.own.holding and not self._keeps:
                    with trio.move_on_after(EXIT_SECONDS):
                        await self.own.stop_all(Reason.BACKEND_SHUTDOWN)
        finally:
            self._is_ready.set()
            if not self._child.is_kept:
                kept.forget(self._home, self.own.id)

    def release(self, *, keep: bool) -> None:
        """Step 4 of shutdown: the sessions are done with their agents."""
        self._keeps = keep
        self._released.set()
        for runtime in self._earlier:
            runtime.changes.notify()

    async def confirm_lease(self, seconds: float, *, store_tokens: bool = False) -> None:
        """Get ready to be kept for so long. Raises Unavailable or StoreError if that fails."""
        self._set_lease(seconds, store_tokens=store_tokens or self.lease > 0)
        with trio.move_on_after(_CONFIRM_SECONDS):
            for runtime in self._ways:
                await runtime.confirm()
            return
        raise Unavailable(f"agentctl has not answered in {_CONFIRM_SECONDS} s")

    def restore_lease(self) -> None:
        """Undo `confirm_lease`."""
        with suppress(StoreError):  # A record that stays only names a longer lease than there is.
            self._set_lease(self.lease, store_tokens=True)

    @property
    def _ways(self) -> Mapping[Runtime, OwnAgentctl | EarlierAgentctl]:
        return {self.own: self._child, **self._earlier}

    async def _start(self, nursery: trio.Nursery) -> None:
        with trio.move_on_after(_START_SECONDS) as starting:
            await self._child.listening()
            self.own.open()
            self._shutdown.start_soon(nursery, self.own.run)
            await self.own.contacted()
        if starting.cancelled_caught or self.own.fate:
            problem = "it exited" if self.own.fate else f"it was not ready in {_START_SECONDS} s"
            raise Unavailable(f"agentctl could not start: {problem}")
        log.info("agentctl is ready: pid=%d", self._child.record.pid)
        if self.lease or self._earlier:
            self._set_lease(self.lease, store_tokens=True)
            await self.own.confirm()  # It has the environments, so an earlier one may go.

    def _set_lease(self, seconds: float, *, store_tokens: bool) -> None:
        for runtime, way in self._ways.items():
            if runtime.fate:
                continue
            runtime.lease = seconds
            if seconds:
                token = way.token if store_tokens else None
                kept.write(self._home, evolve(way.record, lease=seconds, token=token))
            else:
                kept.forget(self._home, runtime.id)
            runtime.beat()
        self._share(self._environments.all)

    def _share(self, environments: a.Environments) -> None:
        if self.own.lease and environments:
            self.own.tell(a.Remember(environments=environments))

    async def _run_earlier(self, runtime: Runtime, way: EarlierAgentctl) -> None:
        if not self._picks_up:
            with trio.move_on_after(_HALT_SECONDS):
                await runtime.stop_all(Reason.BACKEND_SHUTDOWN)
                if way.token:
                    await way.exited()
            runtime.end(
                await way.clear_away(Reason.BACKEND_SHUTDOWN if way.record.is_alive() else None)
            )
        async with background() as nursery:
            self._shutdown.start_soon(nursery, runtime.run)
            # Its backlog would slow the start down, and nobody can read it before that anyway.
            await self._is_ready.wait()
            runtime.open()
            await runtime.changes.until(
                lambda: self._released.is_set() or not (runtime.members or self._shutdown.begun)
            )
        if self._keeps:
            return
        if not runtime.fate:
            with trio.move_on_after(EXIT_SECONDS):
                await runtime.stop_all(Reason.BACKEND_SHUTDOWN)
                await way.exited()
            runtime.end(await way.clear_away(Reason.BACKEND_SHUTDOWN))
        kept.forget(self._home, runtime.id)
        del self._earlier[runtime]
