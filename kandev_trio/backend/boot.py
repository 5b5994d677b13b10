"""One boot of the backend: it puts the parts together, and is the root of the nursery tree.

    boot                      shielded from the host's cancel scopes; one boot_id
    |- store                  retries commits while `state.db` is locked
    |- own runtime            agentctl: its log, its link, its exit
    |- kept runtime           the link to an earlier boot's agentctl, until its last agent ends
    |- machine's runtime      the link to an agentctl on another machine, while it is needed
    |- notifier               `notify_command`; it outlives the sessions, to tell of their ends
    `- shutdown scope
       |- job                 a removal, a new worktree, a host's callback
       `- session's runner    runs its turns in order; each turn has a `done` event
          `- execution        one agent's frames; shielded, and stopped by its runner

The gateway, if there is one, runs beside it. The store is opened before both, and closed after.
"""

import logging
import os
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, closing
from functools import partial

import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.backend.actions import probe, report, settings
from kandev_trio.backend.actions.creation import Creation
from kandev_trio.backend.actions.dispatch import Action, Actions
from kandev_trio.backend.actions.machines import MachineActions
from kandev_trio.backend.actions.removal import Removal
from kandev_trio.backend.actions.turns import TurnActions
from kandev_trio.backend.actions.work import Work
from kandev_trio.backend.agents import Agents
from kandev_trio.backend.environments import Environments
from kandev_trio.backend.jobs import Jobs
from kandev_trio.backend.notifier import Notifier
from kandev_trio.backend.sessions import folders, recovery
from kandev_trio.backend.sessions.listeners import Listeners
from kandev_trio.backend.sessions.pacer import Pacer
from kandev_trio.backend.sessions.registry import Sessions
from kandev_trio.backend.sessions.runner import Runner
from kandev_trio.backend.sessions.session import Session
from kandev_trio.backend.sessions.visits import Visits
from kandev_trio.backend.settings import Settings
from kandev_trio.backend.subscriptions import Subscriptions
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.events import now
from kandev_trio.protocol.info import DISK_FULL
from kandev_trio.protocol.mcp import McpServer
from kandev_trio.protocol.records import SessionRecord
from kandev_trio.remote.machines import Machines
from kandev_trio.runtime.availability import Availability
from kandev_trio.runtime.executions import Executions, Launch
from kandev_trio.runtime.kept import Keeping
from kandev_trio.runtime.runtime import Runtime
from kandev_trio.runtime.runtimes import Runtimes
from kandev_trio.session import transitions
from kandev_trio.storage.reclaim import Reclaimer
from kandev_trio.storage.store import Store
from kandev_trio.support.home import Home
from kandev_trio.support.shutdown import AGENTS, AT_ONCE, Shutdown
from kandev_trio.support.tasks import Changes, background, plain_nursery
from kandev_trio.version import VERSION
from kandev_trio.workspace.worktrees import Worktrees

log = logging.getLogger(__name__)


class Boot:
    """Clients get only `actions` and `subscriptions`. The rest is for whoever runs the boot."""

    def __init__(
        self,
        home: Home,
        config: Config,
        shutdown: Shutdown,
        store: Store,
        envs: Environments,
        keeping: Keeping | None,
    ) -> None:
        self.id = secrets.token_hex(8)
        self.shutdown = shutdown
        self.jobs = Jobs(shutdown)
        self._home, self._config, self._store, self._environments = home, config, store, envs
        self._started_at = now()
        self._tool_servers: dict[str, Mapping[str, McpServer]] = {}
        changes = Changes()
        self.availability = Availability(changes)
        self._settings = Settings(home, config)
        self._agents = Agents(home, self._settings)
        self.machines = Machines(home, self._settings, shutdown, picks_up=keeping is not None)
        self.runtimes = Runtimes(self.id, home, shutdown, self.availability, envs, keeping)
        self._executions = Executions(self.runtimes.own, shutdown, config.start_timeout)
        self._notifier = Notifier(config.notify_command, home, shutdown)
        self._reclaimer = Reclaimer(store)
        self._worktrees = Worktrees(home)
        self._visits = Visits(self.machines, self._worktrees, envs, shutdown)
        self._sessions = Sessions(
            store, config, self._settings, shutdown, self.jobs, self._notifier, self._make_runner
        )
        self.subscriptions = Subscriptions(self._sessions, self.availability, store, changes)
        self.actions = Actions(self._action_table(), store)

    @property
    def idle_since(self) -> float | None:
        """Since when it has had no client, no request and no turn. None if it has one now."""
        if self.subscriptions.clients or self._sessions.running_names:
            return None
        return max(self.subscriptions.last_used, self.actions.last_used, self._sessions.last_ran)

    @property
    def running_names(self) -> list[str]:
        """The names of the sessions that have a turn queued or running."""
        return self._sessions.running_names

    def offer_tools(self, session_id: str, servers: Mapping[str, McpServer]) -> None:
        """For a host program: give the session's agents these too. Raises InvalidRequest."""
        self._sessions.find(session_id).apply(transitions.tools_given)
        self._tool_servers[session_id] = servers

    @enable_ki_protection
    async def run(self, resume_stopped: bool) -> None:
        """Run until the shutdown is complete. Raise the failure that caused it, if one did."""
        start = self.shutdown.start_soon
        # A host's cancel would reach every task at once, before the flag is set.
        with trio.CancelScope(shield=True):
            try:
                async with background() as storing:
                    start(storing, self._store.run)
                    async with plain_nursery() as nursery:
                        await self._recover(nursery)
                        on_ready = partial(self._on_ready, resume_stopped)
                        start(nursery, partial(self.runtimes.run, on_ready))
                        start(nursery, self._notifier.run)
                        start(nursery, self._run_jobs)
            except Exception as error:
                self.shutdown.fail(error)
            finally:
                self.subscriptions.close()
                self._sessions.close()
        if self.shutdown.failure:
            raise self.shutdown.failure

    async def until_ready(self) -> None:
        """Return when requests can be taken. If the boot has failed, wait for `run` to raise."""
        await self.subscriptions.opened.wait()
        if self.shutdown.failure:
            await trio.sleep_forever()

    async def _recover(self, nursery: trio.Nursery) -> None:
        """We hold the lock, so whatever bears this home's tag was kept for us, or is a leftover."""
        sessions, store = self._sessions, self._store
        left_open = recovery.adopt_what_was_kept(sessions, store, self._earlier, self._executions)
        queues_stop = await self.runtimes.pick_up(nursery)
        await nursery.start(self.machines.run)  # After the sweep, which would end its clients.
        listeners = Listeners(store, self.shutdown, self._visits)
        for session in left_open:
            reason = self.machines.why_queue_stops(session.state.record.machine, queues_stop)
            await recovery.close_what_was_not_kept(session, listeners, reason)
        recovery.follow_the_home(self._sessions, self._store, self._home)
        with self.shutdown.until(AT_ONCE):
            await self._store.caught_up()

    def _earlier(self, runtime_id: str) -> Runtime | None:
        way = self.machines.way_to(runtime_id)
        return way.runtime if way else self.runtimes.earlier(runtime_id)

    async def _run_jobs(self) -> None:
        try:
            await self.jobs.run(self._sessions.start)
        finally:
            keep = self.shutdown.keeping and not self._sessions.all_at_rest
            self.runtimes.release(keep=keep)
            self.machines.release(keep=keep)
            with self.shutdown.until(AGENTS):
                await self._store.caught_up()
            self._store.give_up_waiting()
            self._notifier.close()

    def _on_ready(self, resume_stopped: bool) -> None:
        """In one step with `opened`, so that no client sees a session as stopped in between."""
        self.machines.open()
        if not self.shutdown.begun:
            self.jobs.start_vital(self._publish_outage)
            self.jobs.start_soon(self._reclaimer.run)
            if self._store.disk_is_full():
                log.error("%s", DISK_FULL)
            elif resume_stopped:
                recovery.resume_what_we_interrupted(self._sessions, self._store)
        self._started_at, self.actions.last_used = now(), trio.current_time()
        self.subscriptions.opened.set()

    async def _publish_outage(self) -> None:
        await self.availability.lost()
        runtime = self.availability.runtime
        self._notifier.post(runtime, type=r.RUNTIME_CHANGED, at=runtime.occurred_at)
        self._sessions.wake_all()  # Turns that wait for a slot must end too.

    def _make_runner(self, session: Session, pacer: Pacer) -> Runner:
        prepare = partial(folders.prepare_worktree, self._worktrees, self._environments)
        return Runner(
            session,
            self._executions,
            self.availability,
            self._launch,
            self._visits,
            prepare,
            self._store,
            self.shutdown,
            self._config,
            pacer,
        )

    def _launch(self, session: SessionRecord) -> Launch:
        agent, env = self._agents.of_session(session), self._environments.of(session.id)
        return Launch(agent, env, self._tool_servers.get(session.id, {}))

    def _status(self, _: r.GetStatus) -> r.Status:
        return r.Status(
            version=VERSION,
            boot_id=self.id,
            started_at=self._started_at,
            pid=os.getpid(),
            runtime=self.availability.runtime,
            running_sessions=len(self._sessions.running_names),
            shutting_down=self.shutdown.begun,
            home=None if self._home.is_default else str(self._home.path),
            disk_full=self._store.disk_is_full(),
            keep_turns=self.runtimes.lease,
        )

    def _action_table(self) -> dict[type, Action]:
        """Each action is given the parts that it uses, and no others."""
        sessions, agents, envs, jobs = self._sessions, self._agents, self._environments, self.jobs
        worktrees, visits = self._worktrees, self._visits
        machines = MachineActions(self._settings, self.machines, agents, sessions, jobs)
        removal = Removal(sessions, worktrees, visits, envs, self._reclaimer, jobs)
        work = Work(sessions, worktrees, visits, envs, jobs)
        turns = TurnActions(sessions, self._store, self.availability, envs)
        return {
            r.CreateSession: Creation(
                sessions, agents, self._settings, worktrees, envs, jobs
            ).create,
            r.RemoveSession: removal.remove,
            r.ArchiveSession: removal.remove,
            r.DiffSession: work.diff,
            r.MergeSession: work.merge,
            r.ListLosses: removal.list_losses,
            r.UpdateSession: partial(settings.update_session, sessions, envs, self._store),
            r.GetSession: partial(settings.get_session, sessions),
            r.ListSessions: partial(settings.list_sessions, sessions),
            r.ReportSession: partial(
                report.report_session, sessions, worktrees, visits, envs, self.availability
            ),
            r.SendPrompt: turns.prompt,
            r.ResumeSession: turns.resume,
            r.CancelTurns: turns.cancel,
            r.StopAgent: turns.stop_agent,
            r.WithdrawTurn: turns.withdraw,
            r.Respond: turns.respond,
            r.WaitForSession: turns.wait_for_session,
            r.WaitForTurn: turns.wait_for_turn,
            r.ListAgents: partial(probe.list_agents, agents),
            r.CheckAgent: partial(
                probe.check_agent, agents, self._executions, self.availability, jobs
            ),
            r.ListMachines: machines.list,
            r.CheckMachine: machines.check,
            r.GetStatus: self._status,
        }


@asynccontextmanager
@enable_ki_protection
async def open_boot(
    home: Home,
    config: Config,
    shutdown: Shutdown,
    environments: Environments | None = None,
    serve: Callable[[Boot], Awaitable[None]] | None = None,
    *,
    resume_stopped: bool = False,
    keeping: Keeping | None = None,
) -> AsyncIterator[Boot]:
    """Boot in a home that the caller holds. Leaving the block, in any way, is a shutdown."""
    with closing(Store(home, shutdown.fail)) as store:
        boot = Boot(home, config, shutdown, store, environments or Environments(), keeping)
        async with plain_nursery() as nursery:
            nursery.start_soon(boot.run, resume_stopped)
            if serve:
                shutdown.start_soon(nursery, partial(serve, boot))
            try:
                await boot.until_ready()
                yield boot
            finally:
                shutdown.begin()
