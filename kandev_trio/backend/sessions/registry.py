"""All the sessions of one boot: it finds, adds and removes them, and starts their tasks."""

import itertools
import os
import random
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from math import inf
from pathlib import Path

import trio

from kandev_trio.backend.jobs import Jobs
from kandev_trio.backend.notifier import Notifier
from kandev_trio.backend.sessions.pacer import Pacer
from kandev_trio.backend.sessions.runner import Runner
from kandev_trio.backend.sessions.session import Session
from kandev_trio.backend.sessions.slots import Slots
from kandev_trio.backend.settings import Settings
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.errors import InvalidRequest, NoSuchSession, Unavailable
from kandev_trio.protocol.events import Event, timestamp
from kandev_trio.protocol.records import SessionRecord
from kandev_trio.session.state import State
from kandev_trio.session.step import Context
from kandev_trio.storage import catalog
from kandev_trio.storage.repository import Repository
from kandev_trio.storage.store import Store
from kandev_trio.support.shutdown import AGENTS, Shutdown


class Sessions:
    """The `Owner` of every session. One is loaded from the store when it is first looked at."""

    def __init__(
        self,
        store: Store,
        config: Config,
        settings: Settings,
        shutdown: Shutdown,
        jobs: Jobs,
        notifier: Notifier,
        make_runner: Callable[[Session, Pacer], Runner],
    ) -> None:
        self.loaded: dict[str, Session] = {}
        self.watchers: set[Callable[[str], None]] = set()
        """Each is told the id of every session whose state changes, or that is removed."""
        self._store = store
        self.config = config
        self._shutdown = shutdown
        self._jobs = jobs
        self._notifier = notifier
        self._make_runner = make_runner
        self._home = store.path.parent
        self._settings = settings
        self._slots = defaultdict[str | None, Slots](Slots)
        """Each machine has its own."""
        self._pacer = Pacer()
        self.last_ran = trio.current_time()
        """When a session last came to the end of its queue."""
        self._running: dict[str, str] = {}
        self._with_task: set[str] = set()
        self._has_started = False
        self._turn_numbers = itertools.count(catalog.next_turn_number(store))

    @property
    def all_at_rest(self) -> bool:
        return all(session.is_at_rest for session in self.loaded.values())

    @property
    def running_names(self) -> list[str]:
        """The names of those that have a turn queued or running."""
        return sorted(self._running.values())

    def running_on(self, machine: str) -> int:
        """How many have a turn under way there, and wait for no slot, job or retry."""
        sessions = (self.loaded[each] for each in self._running)
        under_way = (each for each in sessions if each.state.active and not each.waiting_reason)
        return sum(each.state.record.machine == machine for each in under_way)

    def find(self, id_or_name: str) -> Session:
        """Raises NoSuchSession."""
        if session := self.loaded.get(id_or_name):
            return session
        if entry := catalog.find(self._store, id_or_name):
            return self.load(entry)
        raise NoSuchSession(f"no session {id_or_name!r}")

    def exists(self, id_or_name: str) -> bool:
        return catalog.find(self._store, id_or_name) is not None

    def check_name_is_free(self, name: str) -> None:
        if catalog.holder(self._store, name):
            raise InvalidRequest(f"a session named {name!r} exists already")

    def every(self) -> list[Session]:
        return [self.load(entry) for entry in catalog.every(self._store)]

    def worktree_paths(self) -> set[str]:
        return catalog.worktree_paths(self._store)

    def guests_of(self, owner: Session) -> list[str]:
        """The names of the other sessions that work in this one's worktree."""
        worktree = owner.state.record.worktree
        if worktree is None:
            return []
        folder = os.path.realpath(worktree.path)
        others = (entry.record() for entry in catalog.every(self._store) if entry.id != owner.id)
        return [other.name for other in others if _depends_on(other, folder)]

    def load(self, entry: catalog.Entry) -> Session:
        if entry.id not in self.loaded:
            repository = Repository(self._store, entry.key, entry.id)
            state = repository.load(entry.record(), self.context())
            self.loaded[entry.id] = Session(state, self._store, repository, self)
        return self.loaded[entry.id]

    async def add(self, record: SessionRecord) -> Session:
        """Store a new session. Raises InvalidRequest if its name is taken."""
        await self._store.committed()
        self._store.check_room()
        self.check_name_is_free(record.name)
        for other in self.loaded.values():
            doomed = other.state.record.worktree if other.state.removing else None
            if doomed and _depends_on(record, os.path.realpath(doomed.path)):
                raise InvalidRequest(f"{record.cwd} is being removed")
        repository = Repository(self._store, catalog.next_key(self._store), record.id)
        session = Session(State(record=record), self._store, repository, self)
        with self._store.transaction() as transaction:
            repository.insert(transaction, record)
            transaction.afterwards(partial(self._on_added, session))
        await self._learn_if_committed()
        return session

    async def remove(self, session: Session) -> None:
        """Make a session that is at rest gone. Its rows are left for the `Reclaimer`."""
        with self._store.transaction() as transaction:
            session.repository.delete(transaction)
            transaction.afterwards(partial(self._on_removed, session))
        await self._learn_if_committed()

    def start(self) -> None:
        """Recovery is over. Turns that an earlier boot kept go on, those that ran first."""
        self._has_started = True
        for session in sorted(self.loaded.values(), key=_order_at_start):
            self.schedule(session)

    def wake_all(self) -> None:
        """Make each session's task look again at what is outside its session."""
        for session_id in self._with_task:
            self.loaded[session_id].changes.notify()

    def close(self) -> None:
        """The boot is over: release whoever still waits."""
        for session in self.loaded.values():
            session.close(self._store.failure or Unavailable("the supervisor has stopped"))

    async def _learn_if_committed(self) -> None:
        """A shutdown must not cut this short: the caller's clean-up depends on the answer."""
        with self._shutdown.until(AGENTS):
            await self._store.caught_up()
        self._store.give_up_waiting()
        self._store.check()

    def _on_added(self, session: Session, committed: bool) -> None:
        if committed:
            self.loaded[session.id] = session
            self.announce(session)

    def _on_removed(self, session: Session, committed: bool) -> None:
        if committed:
            del self.loaded[session.id]
            self._with_task.discard(session.id)
            session.repository.journal.mark_removed()
            self.announce(session)

    # The sessions' `Owner`.

    def context(self) -> Context:
        wall = time.time()
        return Context(
            at=timestamp(wall),
            wall=wall,
            random=random.random,
            clock=self._store.clock(),
            # With nothing to keep, agentctl is not kept either, so no turn may be added.
            shutting_down=self._shutdown.stopping or (self._shutdown.begun and self.all_at_rest),
            config=self.config,
            home=self._home,
            name_turn=self._name_turn,
        )

    def schedule(self, session: Session) -> None:
        try:
            if self._has_started and not self._shutdown.keeping:
                self._schedule(session)
        except Exception as bug:  # The slots are everybody's, so this is no one session's trouble.
            self._shutdown.fail(bug)

    def _schedule(self, session: Session) -> None:
        queue, slots = session.state.queue, self._slots_of(session.state.record.machine)
        head = queue[0] if session.state.wants_slot else None
        rank = (head.place, head.number) if head else None
        if rank and session.state.active:
            slots.occupy(session.id, rank)
        slots.claim(session.id, rank, partial(self._on_slot, session))
        is_unstarted_retry = queue and queue[0].retry and not queue[0].started
        self._pacer.update(session.id, queue[0].number if is_unstarted_retry else None)
        if queue:
            self._running[session.id] = session.state.record.name
        elif self._running.pop(session.id, None):
            self.last_ran = trio.current_time()
        session.waiting = slots.is_waiting(session.id)
        if not session.is_at_rest and session.id not in self._with_task:
            self._with_task.add(session.id)
            on_idle = partial(self._with_task.discard, session.id)
            self._jobs.start_vital(partial(self._make_runner(session, self._pacer).run, on_idle))

    def _slots_of(self, machine: str | None) -> Slots:
        slots = self._slots[machine]
        if machine is None:
            slots.limit = self.config.max_running_turns
        elif config := self._settings.last_read().machines.get(machine):
            slots.limit = config.slots or inf
        return slots

    def announce(self, session: Session) -> None:
        for watcher in self.watchers:
            watcher(session.id)

    def notify(self, session: Session, event: Event) -> None:
        self._notifier.post(event, session_name=session.state.record.name)

    def _on_slot(self, session: Session) -> None:
        session.waiting = False
        session.changes.notify()
        self.announce(session)

    def _name_turn(self) -> tuple[int, str]:
        return next(self._turn_numbers), f"t_{secrets.token_hex(8)}"


def _order_at_start(session: Session) -> tuple[bool, int]:
    state = session.state
    return state.active is None, state.queue[0].place if state.queue else 0


def _depends_on(session: SessionRecord, folder: str) -> bool:
    """Whether it works there, or its worktree belongs to a repository that lies there."""
    is_here = session.worktree or not session.machine
    paths = (session.cwd if is_here else None, session.worktree and session.worktree.git_dir)
    return not session.archived and any(Path(path).is_relative_to(folder) for path in paths if path)
