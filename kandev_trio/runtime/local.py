"""The runtimes on this machine: this boot's own agentctl, and those that earlier boots have kept.

New agents start only on our own. A kept one ends with its last agent.
"""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

import attrs
import trio

from kandev_trio.protocol import packets as a
from kandev_trio.protocol.errors import RuntimeUnavailable, Unavailable
from kandev_trio.protocol.events import timestamp
from kandev_trio.protocol.info import RUNTIME_UNAVAILABLE, Runtime
from kandev_trio.protocol.outcome import Reason
from kandev_trio.runtime import transports
from kandev_trio.runtime.child import Agentctl
from kandev_trio.runtime.manager import OnWaiting, Runtimes
from kandev_trio.runtime.runtime import AgentRuntime
from kandev_trio.runtime.transports import OwnTransport
from kandev_trio.support.home import Home
from kandev_trio.support.shutdown import AT_ONCE, Shutdown

log = logging.getLogger(__name__)

_START_SECONDS = 30


@attrs.define(kw_only=True)
class Carryover:
    """What a daemon carries over from each of its boots to the next.

    A boot that is given one picks up the turns that it finds. Any other stops them.
    """

    lease: float = 0
    """How long a boot's agents outlive it. Above 0, the tokens for attaching are on disk."""
    tokens: dict[str, str] = attrs.field(factory=dict, repr=False)
    """For attaching to the local runtimes that were left running, by their ids."""
    environments: dict[str, Mapping[str, str]] = attrs.field(factory=dict, repr=False)
    """What clients gave for each session's agents. They may hold keys, so none is ever stored."""


class LocalMachine:
    """The `Location` of every session that names no machine.

    It is the one owner of `status`, which within a boot only goes from available to unavailable.
    """

    name = None

    def __init__(
        self,
        runtimes: Runtimes,
        home: Home,
        shutdown: Shutdown,
        carryover: Carryover | None,
        max_running_turns: int,
        agentctl: Agentctl,
        own_transport: Callable[..., OwnTransport],
    ) -> None:
        self.boot_id = agentctl.id
        self.status = Runtime(status="available")
        self.lost = trio.Event()
        self.max_running_turns = max_running_turns
        self.carryover = carryover or Carryover()
        self._picks_up = carryover is not None
        self._runtimes = runtimes
        self._shutdown = shutdown
        self._queues_stop: Reason | None = Reason.BACKEND_CRASH
        lease, environments = self.carryover.lease, self.carryover.environments
        self._own = own_transport(agentctl, home, shutdown, lease, environments, self._lose)
        self._kept = transports.find_kept(home, lease, self.carryover.tokens)
        for transport in self._kept:
            runtimes.inherit(transport.runtime)

    @property
    def own(self) -> AgentRuntime:
        return self._own.runtime

    @property
    def tokens(self) -> dict[str, str]:
        """What a reload hands to the next boot."""
        running = (each for each in (self._own, *self._kept) if each.runtime in self._runtimes.all)
        return {each.runtime.id: each.token for each in running if each.token}

    @property
    def ports(self) -> list[int]:
        running = (each for each in (self._own, *self._kept) if each.runtime in self._runtimes.all)
        return [each.port for each in running if each.port]

    async def start(self) -> None:
        """Start our own agentctl, attach to what earlier boots kept, and sweep all the rest."""
        self._runtimes.start(self.own)
        for transport in self._kept:
            if not self._picks_up:
                await transport.halt()
            self._runtimes.start(transport.runtime)
        for transport in self._kept:
            await transport.runtime.contacted()
        kept = [transport.runtime for transport in self._kept]
        attached = [runtime for runtime in kept if not runtime.exit]
        await self._own.sweep_home(spare=[runtime.tag for runtime in (self.own, *attached)])

        for holding in filter(None, (runtime.holding for runtime in attached)):
            for session_id, env in holding.environments.items():
                if env is not None:
                    self.carryover.environments.setdefault(session_id, env)
        reasons = (runtime.exit.fault.stopped_by for runtime in kept if runtime.exit)
        self._queues_stop = None if attached else next(filter(None, reasons), Reason.BACKEND_CRASH)

    async def until_ready(self) -> None:
        """Wait until agents can start, or a shutdown has begun. Raises Unavailable."""
        with self._shutdown.move_on_at(AT_ONCE):
            with trio.move_on_after(_START_SECONDS):
                await self.own.contacted()
            if not self.own.is_linked:
                slow = f"it was not ready in {_START_SECONDS} s"
                problem = self._own.start_problem if self.own.exit else slow
                raise Unavailable(f"agentctl could not start: {problem}")
            # Only now, so that if we fail first, the kept ones' lease lets another boot try.
            for transport in (self._own, *self._kept):
                transport.set_lease(self.carryover.lease, store_token=True)
            if self.own.lease:
                await self.own.confirm()  # It has the environments, so an earlier one may go.

    def check(self) -> None:
        """Raise RuntimeUnavailable if our own agentctl has died."""
        if self.is_lost:
            raise RuntimeUnavailable(RUNTIME_UNAVAILABLE)

    def set_environment(self, session_id: str, env: Mapping[str, str] | None) -> None:
        """Remember a session's environment, or with None forget it."""
        if env is None:
            self.carryover.environments.pop(session_id, None)
        else:
            self.carryover.environments[session_id] = env
        if self.own.lease:  # agentctl holds them for the boot after a crash.
            self.own.tell(a.Remember(environments={session_id: env}))

    # As a `Location`.

    @property
    def is_lost(self) -> bool:
        return self.lost.is_set()

    def reserved(self) -> AbstractContextManager[None]:
        return nullcontext()

    async def connect(
        self, agent_runtime: AgentRuntime | None, last_id: str | None, on_waiting: OnWaiting
    ) -> AgentRuntime:
        return self.own

    def at_hand(self) -> AgentRuntime | None:
        return self.own if self.own.is_linked else None

    async def connect_soon(self) -> AgentRuntime:
        return self.own

    async def sweep_earlier(self, via: AgentRuntime, last_id: str | None) -> None:
        """`start` has swept whatever no session owns."""

    def why_queue_stops(self) -> Reason | None:
        return self._queues_stop

    def may_work_until(self, runtime_id: str | None) -> float | None:
        return None

    def _lose(self) -> None:
        self.status = Runtime(
            status="unavailable",
            reason=Reason.AGENTCTL_EXITED.value,
            occurred_at=timestamp(time.time()),
        )
        self.lost.set()
