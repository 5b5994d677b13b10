"""One boot of the backend, and the root of the nursery tree.

    boot                      shielded from the host's cancel scopes; one boot_id
    |- launcher               agentctl: its log, its health, its exit
    |- notifier               `notify_command`; it outlives the sessions, to tell of their ends
    `- shutdown scope
       `- session             runs its turns in order; a turn runs in its session's task
          `- execution        one agent = one WebSocket; shielded, and stopped by its session

The gateway, if there is one, runs beside it. The store is opened before both, and closed after.
"""

import itertools
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.backend.agents import Agents
from kandev_trio.backend.notifier import Notifier
from kandev_trio.backend.runtime.availability import Availability
from kandev_trio.backend.runtime.launcher import Launcher
from kandev_trio.backend.services import Environments, Services
from kandev_trio.backend.sessions import recovery
from kandev_trio.backend.sessions.session import Session
from kandev_trio.backend.sessions.slots import Slots
from kandev_trio.backend.shutdown import Shutdown
from kandev_trio.backend.storage.repository import Ledger
from kandev_trio.backend.storage.store import Store
from kandev_trio.model import codec
from kandev_trio.model.config import Config
from kandev_trio.model.errors import NoSuchSession, Unavailable
from kandev_trio.model.events import now
from kandev_trio.model.records import SessionRecord
from kandev_trio.model.requests import RUNTIME_CHANGED
from kandev_trio.support.home import Home
from kandev_trio.support.sweep import sweep
from kandev_trio.support.tasks import BulkLane, Changes, plain_nursery
from kandev_trio.workspace.worktrees import Worktrees

T = TypeVar("T")


class Boot:
    nursery: trio.Nursery
    """The sessions' nursery, inside the shutdown scope."""

    def __init__(
        self, home: Home, config: Config, shutdown: Shutdown, store: Store, envs: Environments
    ) -> None:
        self.id = secrets.token_hex(8)
        self.started_at = now()
        self.shutdown = shutdown
        self.changes = Changes()
        self.watchers: set[Callable[[str], None]] = set()
        """Each is told the id of every session whose state changes, or that is removed."""
        self.sessions: dict[str, Session] = {}
        """Those that this boot has looked at. The others stay in the store."""
        self.finished = trio.Event()
        self.ready = trio.Event()
        """Set when agentctl is up, or when it never will be."""
        self.clients = 0
        self.last_used = trio.current_time()
        """When a request last came, a client left or a session changed."""
        tag = f"{home.tag}/{self.id}"
        availability = Availability(self.changes)
        ((last_turn,),) = store.query("SELECT max(number) FROM turns")
        self.services = Services(
            home=home,
            config=config,
            boot_tag=tag,
            shutdown=shutdown,
            store=store,
            launcher=Launcher(tag, shutdown, availability),
            availability=availability,
            agents=Agents(home, config),
            slots=Slots(config.max_running_turns),
            bulk_lane=BulkLane(),
            notifier=Notifier(config.notify_command, home, shutdown),
            worktrees=Worktrees(home),
            environments=envs,
            turn_numbers=itertools.count((last_turn or 0) + 1),
            announce=self._announce,
        )

    @enable_ki_protection
    async def run(self, resume_stopped: bool) -> None:
        # A host's cancel would reach every task at once, before the flag is set.
        with trio.CancelScope(shield=True):
            try:
                await self._recover()
                async with plain_nursery() as nursery:
                    on_ready = partial(self._on_ready, resume_stopped)
                    self.shutdown.start_soon(nursery, partial(self.services.launcher.run, on_ready))
                    self.shutdown.start_soon(nursery, self.services.notifier.run)
                    self.shutdown.start_soon(nursery, self._run_sessions)
            except Exception as error:
                self.shutdown.fail(error)
            finally:
                self.ready.set()
                self.finished.set()
                self.changes.notify()
                for session in self.sessions.values():
                    session.ledger.journal.grew.notify()
        if self.shutdown.failure:
            raise self.shutdown.failure

    async def _run_sessions(self) -> None:
        try:
            with self.shutdown.scope:
                async with trio.open_nursery() as self.nursery:
                    await self.services.availability.lost()
                    self._on_outage()
                    await trio.sleep_forever()
        finally:
            self.services.launcher.release()
            self.services.notifier.close()

    def _on_ready(self, resume_stopped: bool) -> None:
        """In one step with `ready`, so that no client sees a session as stopped in between."""
        if resume_stopped and not self.shutdown.begun:
            for (session_id,) in self.services.store.query(recovery.BROKEN_OFF):
                session = self.session(session_id)
                if prompts := recovery.prompts_to_resume_unasked(session.ledger):
                    session.enqueue(prompts, self.nursery)
        self.started_at, self.last_used = now(), trio.current_time()
        self.ready.set()

    def _on_outage(self) -> None:
        runtime = self.services.availability.runtime
        self.services.notifier.post(runtime, type=RUNTIME_CHANGED, at=runtime.occurred_at)
        for session in self.sessions.values():
            session.changes.notify()  # Turns that wait for a slot must end too.

    async def _recover(self) -> None:
        """We hold the lock, so whatever bears this home's tag belongs to a boot that died."""
        await sweep(self.services.home.tag)
        for (session_id,) in self.services.store.query(recovery.LEFT_OPEN):
            session = self.session(session_id)
            for end in recovery.close_what_was_left_open(session.ledger):
                session.notify(end)
        self.services.store.commit()

    async def until_ready(self) -> None:
        await self.ready.wait()
        if self.shutdown.failure:
            await trio.sleep_forever()  # `run` raises the failure once it has cleaned up.

    def start_soon(self, task: Callable[[], Awaitable[None]]) -> None:
        """Run a task inside the shutdown scope."""
        self.check_running()
        self.shutdown.start_soon(self.nursery, task)

    async def see_through(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do work that its caller's cancel must not leave half done. Only shutdown ends it."""
        sender, receiver = trio.open_memory_channel[T | Exception](1)

        async def run() -> None:
            with sender:
                try:
                    sender.send_nowait(await work())
                except Exception as error:  # One request's failure, not the tree's.
                    sender.send_nowait(error)

        self.start_soon(run)
        async for outcome in receiver:
            if isinstance(outcome, Exception):
                raise outcome
            return outcome
        raise Unavailable("the supervisor is shutting down")

    @property
    def running_sessions(self) -> int:
        return sum(bool(session.queue) for session in self.sessions.values())

    def check_running(self) -> None:
        self.services.store.check()
        if self.shutdown.begun:
            raise Unavailable("the supervisor is shutting down")

    def session(self, id_or_name: str) -> Session:
        if session := self.sessions.get(id_or_name):
            return session
        sql = "SELECT id, key, record FROM sessions WHERE id = ?1 OR name = ?1"
        for row in self.services.store.query(sql, id_or_name):
            return self._load(*row)
        raise NoSuchSession(f"no session {id_or_name!r}; `kandev-trio ls` lists them")

    def all_sessions(self) -> list[Session]:
        rows = self.services.store.query("SELECT id, key, record FROM sessions")
        return [self._load(*row) for row in rows]

    def add_session(self, record: SessionRecord) -> Session:
        store = self.services.store
        ledger = Ledger.create(store, record)
        store.commit()
        store.check()
        session = self.sessions[record.id] = Session(self.services, ledger)
        self._announce(session.id)
        return session

    def forget_session(self, session: Session) -> None:
        session.ledger.delete()
        self.services.store.commit()
        self.services.store.check()
        del self.sessions[session.id]
        self.services.environments.pop(session.id, None)
        self._announce(session.id)

    def _load(self, session_id: str, key: int, record: bytes) -> Session:
        if session_id not in self.sessions:
            ledger = Ledger(self.services.store, key, codec.decode(record, SessionRecord))
            self.sessions[session_id] = Session(self.services, ledger)
        return self.sessions[session_id]

    def _announce(self, session_id: str) -> None:
        self.last_used = trio.current_time()
        self.changes.notify()
        for watcher in self.watchers:
            watcher(session_id)


@asynccontextmanager
@enable_ki_protection
async def open_boot(
    home: Home,
    config: Config,
    shutdown: Shutdown,
    environments: Environments,
    serve: Callable[[Boot], Awaitable[None]] | None = None,
    *,
    resume_stopped: bool = False,
) -> AsyncIterator[Boot]:
    """Boot in a home that the caller holds. Leaving the block, in any way, is a shutdown."""
    with closing(Store(home.database, shutdown.fail)) as store:
        boot = Boot(home, config, shutdown, store, environments)
        async with plain_nursery() as nursery:
            nursery.start_soon(boot.run, resume_stopped)
            if serve:
                shutdown.start_soon(nursery, partial(serve, boot))
            try:
                await boot.until_ready()
                yield boot
            finally:
                shutdown.begin()
