"""The one owner of a boot's runtimes, wherever they are.

Every runtime has the same life. Its link is kept up while anything runs on it or has reserved it.
Then it is stopped; or, at the end of the boot, left to the next one. Its transport knows how.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from typing import Protocol

import trio

from kandev_trio.protocol.outcome import Reason
from kandev_trio.runtime.runtime import AgentRuntime
from kandev_trio.support.shutdown import Shutdown
from kandev_trio.support.tasks import background, plain_nursery

OnWaiting = Callable[[str | None], None]
"""Is told why a runtime cannot start yet, such as Slurm's `Resources`, and None when that ends."""


class Location(Protocol):
    """Where one session's processes run. This is all that the backend knows of that."""

    @property
    def name(self) -> str | None:
        """The machine's, or None for this one."""

    @property
    def max_running_turns(self) -> float: ...

    @property
    def is_lost(self) -> bool:
        """Whether no turn can run there until the supervisor restarts."""

    def reserved(self) -> AbstractContextManager[None]:
        """Keep its runtime for the block, even while nothing runs on it."""

    async def connect(
        self, agent_runtime: AgentRuntime | None, last_id: str | None, on_waiting: OnWaiting
    ) -> AgentRuntime:
        """Give the runtime for a turn's new processes. Raises FaultError or LinkDown.

        `agent_runtime` is where the session's agent runs. If it has none, nothing of the session
        is left on the runtime `last_id` when this returns, so that it never has two agents. What
        that agent said during a cut has been stored.
        """

    def at_hand(self) -> AgentRuntime | None:
        """A runtime there whose link is up now, if there is one."""

    async def connect_soon(self) -> AgentRuntime:
        """Give any runtime there, for a person who waits. Raises FaultError."""

    async def sweep_earlier(self, via: AgentRuntime, last_id: str | None) -> None:
        """End whatever is left of the session on the runtime `last_id`. Raises LinkDown."""

    def why_queue_stops(self) -> Reason | None:
        """At a boot: why the turns that are queued there stop, or None if they were kept."""

    def may_work_until(self, runtime_id: str | None) -> float | None:
        """When the lease ends the agents of that runtime, if it is out of reach."""


class Runtimes:
    """Get one from `open_runtimes`."""

    def __init__(
        self, nursery: trio.Nursery, shared: trio.Nursery, shutdown: Shutdown, closing: trio.Event
    ) -> None:
        self.all: list[AgentRuntime] = []
        """Those that have not been stopped."""
        self._nursery = nursery
        self._shared = shared
        self._shutdown = shutdown
        self._left_running: set[AgentRuntime] = set()
        self._may_stop_idle = trio.Event()
        self._closing = closing

    def find(self, runtime_id: str | None) -> AgentRuntime | None:
        return next((runtime for runtime in self.all if runtime.id == runtime_id), None)

    def inherit(self, runtime: AgentRuntime) -> None:
        """Note one that an earlier boot left. If this boot fails, it is left at work again."""
        self.all.append(runtime)
        self._left_running.add(runtime)

    def start(self, runtime: AgentRuntime) -> None:
        """Begin a runtime's life, in a task of its own."""
        if runtime not in self.all:
            self.all.append(runtime)
        self._shutdown.start_soon(self._nursery, partial(self._live, runtime))

    def start_shared(self, task: Callable[[], Awaitable[None]]) -> None:
        """Start a task that several runtimes rely on. It is cancelled when the last has stopped."""
        self._shutdown.start_soon(self._shared, task)

    def stop_when_idle(self) -> None:
        """The sessions have said what they need, so a runtime with no use can go from now on."""
        self._may_stop_idle.set()

    def at_exit(self, *, leave_running: bool) -> None:
        """Say whether leaving the block stops all the runtimes, or none."""
        self._left_running = set(self.all) if leave_running else set()

    async def extend_leases(self, seconds: float, *, store_tokens: bool) -> None:
        """Get ready to be kept for so long. Raises Unavailable or StoreError if that fails."""
        async with plain_nursery() as nursery:
            for runtime in self.all:
                extend = runtime.transport.extend_lease
                nursery.start_soon(partial(extend, seconds, store_token=store_tokens))

    def restore_leases(self) -> None:
        for runtime in self.all:
            runtime.transport.restore_lease()

    async def _live(self, runtime: AgentRuntime) -> None:
        transport, in_use = runtime.transport, trio.CancelScope()

        async def cut_short_at_close() -> None:
            await self._closing.wait()
            in_use.cancel()
            nursery.cancel_scope.relative_deadline = transport.stop_seconds

        async with transport.held(), background() as nursery:
            nursery.start_soon(cut_short_at_close)
            self._shutdown.start_soon(nursery, transport.run_link)
            with in_use:
                await self._until_idle(runtime)
            is_left = in_use.cancelled_caught and runtime in self._left_running
            if is_left and transport.leave_running():
                return
            await transport.stop()
        self.all.remove(runtime)

    async def _until_idle(self, runtime: AgentRuntime) -> None:
        def is_needed() -> bool:
            # In a shutdown none is idle, since it may yet be left running.
            return bool(runtime.members or runtime.transport.is_reserved or self._shutdown.begun)

        if not runtime.is_dismissed:
            await self._may_stop_idle.wait()
        while True:
            await runtime.changes.until(lambda: not is_needed())
            with trio.move_on_after(runtime.transport.linger_seconds):
                await runtime.changes.until(is_needed)
            if not is_needed():  # Looked at again, because a new reservation wakes nobody.
                return


@asynccontextmanager
async def open_runtimes(shutdown: Shutdown) -> AsyncIterator[Runtimes]:
    """Leaving the block stops every runtime at once, or leaves them all as `at_exit` has said."""
    async with background() as shared, plain_nursery() as nursery:
        closing = trio.Event()
        yield Runtimes(nursery, shared, shutdown, closing)
        closing.set()
