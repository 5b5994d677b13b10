"""The parts of one boot, wired together. `supervisor.py` owns their lifetimes.

A *boot* is one life of the backend and its agentctl. A restart ends one, and begins another.
"""

import time
from collections.abc import Awaitable, Callable, Mapping
from weakref import WeakValueDictionary

import attrs
import trio

from kandev_trio.backend import judge
from kandev_trio.backend.leftovers import LateFrameRecorder
from kandev_trio.backend.live_session import LiveSession, TurnFinisher
from kandev_trio.backend.notifier import Notifier
from kandev_trio.backend.registry import Registry
from kandev_trio.backend.subscriptions import Subscriptions
from kandev_trio.backend.tasks import Tasks
from kandev_trio.backend.trash import Trash
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.events import timestamp
from kandev_trio.protocol.records import SessionRecord
from kandev_trio.protocol.values import Json
from kandev_trio.remote.machines import Machines, OtherMachine
from kandev_trio.runtime.child import Agentctl
from kandev_trio.runtime.execution import Execution
from kandev_trio.runtime.local import Carryover, LocalMachine
from kandev_trio.runtime.manager import Location, Runtimes
from kandev_trio.runtime.runtime import AgentRuntime
from kandev_trio.runtime.transports import OwnTransport
from kandev_trio.session import advice, transitions
from kandev_trio.storage.reclaim import Reclaimer
from kandev_trio.storage.store import Store
from kandev_trio.support.config_file import ConfigFile
from kandev_trio.support.home import Home
from kandev_trio.support.shutdown import Shutdown
from kandev_trio.support.tasks import BulkLane
from kandev_trio.workspace.worktrees import Worktrees


@attrs.frozen
class BootOptions:
    """How to boot. With the last four replaced, it needs no process and no real clock."""

    home: Home
    config: Config
    carryover: Carryover | None = None
    resume_stopped: bool = False
    has_host: bool = False
    """It runs inside a program, which can give a session its tools and its environment again."""
    api_port: int | None = None
    agentctl: Agentctl | None = None
    """Its own agentctl, which may have been started already."""
    wall_clock: Callable[[], float] = time.time
    uptime: Callable[[], float] = time.monotonic
    own_transport: Callable[..., OwnTransport] = OwnTransport
    judge: Callable[[str, Json, str], Awaitable[str | None]] = judge.problem_with


class Boot:
    """What requests and sessions share during one boot.

    Clients go through `actions.perform` and `subscriptions`. The rest is the backend's own.
    """

    def __init__(
        self,
        options: BootOptions,
        shutdown: Shutdown,
        store: Store,
        notifier: Notifier,
        runtimes: Runtimes,
        executions: trio.Nursery,
        tasks: trio.Nursery,
        finish_turn: TurnFinisher,
    ) -> None:
        home, config, carryover = options.home, options.config, options.carryover
        self.options = options
        self.shutdown = shutdown
        self.store = store
        self.notifier = notifier
        self.runtimes = runtimes
        self.tasks = Tasks(tasks, shutdown)
        self.config_file = ConfigFile(home, config)
        self.here = LocalMachine(
            runtimes,
            home,
            shutdown,
            carryover,
            config.max_running_turns,
            options.agentctl or Agentctl(home),
            options.own_transport,
        )
        self.sessions = Registry(
            store,
            config,
            shutdown,
            notifier,
            self.location_of,
            options.wall_clock,
            options.uptime,
            finish_turn,
        )
        late = LateFrameRecorder(store, self.sessions)
        self.machines = Machines(
            runtimes, home, self.config_file, shutdown, late, picks_up=carryover is not None
        )
        self.subscriptions = Subscriptions(self.sessions, self.here, store)
        self.worktrees = Worktrees(home)
        self.trash = Trash(home.trash, store, options.wall_clock)
        self.reclaimer = Reclaimer(store)
        self.id = self.here.boot_id
        self.started_at = self.now()
        self.last_request_at = trio.current_time()
        self.held_back: set[str] = set()
        """The sessions that `resume_stopped` resumes once their host has equipped them again."""
        self._executions = executions
        self._lane = BulkLane()
        self._locks: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()

    @property
    def idle_since(self) -> float | None:
        """Since when it has had no client, no request and no turn. None if it has one now."""
        if self.subscriptions.clients or self.sessions.running:
            return None
        return max(self.subscriptions.last_used, self.last_request_at, self.sessions.last_ran)

    @property
    def own_ports(self) -> tuple[int, ...]:
        """Where the API and the agentctls of this machine listen. No sandbox may reach them."""
        return tuple(filter(None, (self.options.api_port, *self.here.ports)))

    def now(self) -> str:
        return timestamp(self.options.wall_clock())

    def spell(self, *arguments: str) -> str:
        """A command of ours, for this home."""
        home = self.options.home
        return advice.command_line(
            *(() if home.is_default else ("--home", str(home.path))), *arguments
        )

    def lock(self, name: str) -> trio.Lock:
        """The lock with this name. It lasts as long as somebody holds it or waits for it."""
        return self._locks.setdefault(name, trio.Lock())

    def location_of(self, session: SessionRecord) -> Location:
        if machine := session.settings.machine:
            return OtherMachine(self.machines, machine, session.id, self.here)
        return self.here

    def new_execution(
        self, runtime: AgentRuntime, owner: str, execution_id: str | None = None
    ) -> Execution:
        return Execution(runtime, owner, self.shutdown, self._lane, execution_id)

    def start_execution(self, execution: Execution) -> None:
        self.shutdown.start_soon(self._executions, execution.run)

    def environment_of(self, session: LiveSession) -> Mapping[str, str] | None:
        """The environment that the session's last client gave, if any did."""
        return self.here.carryover.environments.get(session.id)

    def give_environment(self, session: LiveSession, env: Mapping[str, str] | None) -> None:
        """Remember a client's environment for the session's agents. None changes nothing."""
        if env is not None:
            self.here.set_environment(session.id, env)
            session.merge_environment = None
            session.apply(transitions.environment_given)

    async def publish_outage(self) -> None:
        """When our own agentctl dies, tell the person, the clients, and the turns that wait."""
        await self.here.lost.wait()
        status = self.here.status
        self.notifier.post(
            status,
            type=r.RUNTIME_CHANGED,
            at=status.occurred_at,
            summary="The agent runtime has stopped, so no agent can run until a restart.",
            attention=None,
            running_sessions=self.sessions.count_running(),
        )
        self.subscriptions.changes.notify()
        for session in self.sessions.running.values():
            session.changes.notify()

    def close(self) -> None:
        """The boot is over. Readers get to the end of the events, and nobody is left waiting."""
        self.subscriptions.close()
        self.sessions.close()
