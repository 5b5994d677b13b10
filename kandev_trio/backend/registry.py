"""All the sessions of one boot: it finds, adds and removes them, and gives them slots and tasks."""

import itertools
import os
import random
import secrets
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import trio

from kandev_trio.backend.live_session import LiveSession, TurnFinisher
from kandev_trio.backend.notifier import Notifier
from kandev_trio.backend.scheduling import Pacer, Slots
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.errors import InvalidRequest, KandevError, NoSuchSession, Unavailable
from kandev_trio.protocol.events import Event, timestamp
from kandev_trio.protocol.records import SessionRecord
from kandev_trio.runtime.manager import Location
from kandev_trio.session import advice
from kandev_trio.session.draft import Context
from kandev_trio.session.state import FolderUse, State
from kandev_trio.storage import catalog
from kandev_trio.storage.repository import Repository
from kandev_trio.storage.store import Store
from kandev_trio.support.shutdown import Shutdown


class Registry:
    """The `Owner` of every session. One is loaded from the store when it is first looked at."""

    def __init__(
        self,
        store: Store,
        config: Config,
        shutdown: Shutdown,
        notifier: Notifier,
        location_of: Callable[[SessionRecord], Location],
        wall_clock: Callable[[], float],
        uptime: Callable[[], float],
        finish_turn: TurnFinisher,
    ) -> None:
        self.config = config
        self.finish_turn = finish_turn
        self.loaded: dict[str, LiveSession] = {}
        self.running: dict[str, LiveSession] = {}
        """Those that have a turn queued or running."""
        self.last_ran = trio.current_time()
        """When a session last came to the end of its queue."""
        self.watchers: set[Callable[[str], None]] = set()
        """Each is told the id of every session whose state changes, or that is removed."""
        self.pacer = Pacer()
        self.why_closed: KandevError | None = None
        """Once the boot is over, the error for whoever waits for what it has left undone."""
        self._store = store
        self._home = store.path.parent
        self._shutdown = shutdown
        self._notifier = notifier
        self._location_of = location_of
        self.wall_clock = wall_clock
        self._uptime = uptime
        self._slots = defaultdict[str | None, Slots](Slots)
        """By the location's name."""
        self._start_task: Callable[[LiveSession], None] | None = None
        self._turn_numbers = itertools.count(catalog.next_turn_number(store))

    @property
    def all_at_rest(self) -> bool:
        return all(session.is_at_rest for session in self.loaded.values())

    def find(self, id_or_name: str) -> LiveSession:
        """Raises NoSuchSession."""
        if session := self.loaded.get(id_or_name):
            return session
        if entry := catalog.find(self._store, id_or_name):
            return self.load(entry)
        raise NoSuchSession(f"no session {id_or_name!r}")

    def is_taken(self, id_or_name: str) -> bool:
        return catalog.holder(self._store, id_or_name) is not None

    def check_name_is_free(self, name: str) -> None:
        if self.is_taken(name):
            raise InvalidRequest(f"a session named {name!r} exists already")

    async def every(self, *, archived_too: bool) -> list[LiveSession]:
        """Load them all, a few at a time, so that a large home holds no other task up."""
        found, after_key = list[LiveSession](), 0
        while page := catalog.page(self._store, after_key, archived_too=archived_too):
            # With no checkpoint since the query, or a session that was removed could come back.
            found += map(self.load, page)
            after_key = page[-1].key
            await trio.lowlevel.checkpoint()
        return [session for session in found if session.id in self.loaded]

    def guests_of(self, owner: LiveSession) -> list[str]:
        """The names of the other sessions that work in this one's worktree."""
        worktree = owner.state.record.worktree
        if worktree is None:
            return []
        folder = os.path.realpath(worktree.path)
        others = (each.record() for each in catalog.mentioning(self._store, folder))
        return [each.name for each in others if each.id != owner.id and _depends_on(each, folder)]

    def load(self, entry: catalog.Entry) -> LiveSession:
        if entry.id not in self.loaded:
            repository = Repository(self._store, entry.key, entry.id)
            state = repository.load(entry.record(), self.context())
            self.loaded[entry.id] = LiveSession(state, self._store, repository, self)
        return self.loaded[entry.id]

    async def add(self, record: SessionRecord) -> LiveSession:
        """Store a new session. Raises InvalidRequest if its name is taken."""
        await self._store.committed()
        self._store.check_room()
        self.check_name_is_free(record.name)
        for other in self.loaded.values():
            doomed = other.state.folder_use is FolderUse.REMOVED and other.state.record.worktree
            if doomed and _depends_on(record, os.path.realpath(doomed.path)):
                raise InvalidRequest(f"{record.cwd} is being removed")
        repository = Repository(self._store, catalog.next_key(self._store), record.id)
        session = LiveSession(State(record=record), self._store, repository, self)
        with self._store.transaction() as transaction:
            repository.insert(transaction, record)
            transaction.afterwards(partial(self._on_added, session))
        await self._learn_if_committed()
        return session

    async def remove(self, session: LiveSession) -> None:
        """Make a session that is at rest gone. Its rows are left for the `Reclaimer`."""
        with self._store.transaction() as transaction:
            session.repository.delete(transaction)
            transaction.afterwards(partial(self._on_removed, session))
        await self._learn_if_committed()

    def start(self, start_task: Callable[[LiveSession], None]) -> None:
        """Recovery is over. From now on, call `start_task` for each session that gets work.

        The turns that an earlier boot kept get their slots first, and those that ran before all.
        """
        self._start_task = start_task
        for session in sorted(self.loaded.values(), key=_order_at_start):
            self._claim_slot(session)
            self._give_task(session)

    def close(self) -> None:
        """The boot is over: release whoever still waits."""
        self.why_closed = self._store.failure or Unavailable("kandev-trio has stopped")
        for session in self.loaded.values():
            session.close(self.why_closed)

    async def _learn_if_committed(self) -> None:
        """A shutdown must not cut this short: the caller's clean-up depends on the answer."""
        await self._store.flush()
        self._store.check()

    def _on_added(self, session: LiveSession, committed: bool) -> None:
        if committed:
            self.loaded[session.id] = session
            self.announce(session)

    def _on_removed(self, session: LiveSession, committed: bool) -> None:
        if committed:
            del self.loaded[session.id]
            session.repository.journal.mark_removed()
            self.announce(session)

    # As the sessions' `Owner`.

    def context(self) -> Context:
        wall, shutdown = self.wall_clock(), self._shutdown
        return Context(
            at=timestamp(wall),
            wall=wall,
            uptime=self._uptime(),
            random=random.random,
            clock=self._store.clock(),
            # With no turn to keep, agentctl is not kept either, so no turn may be added.
            shutting_down=shutdown.stops_turns or (shutdown.begun and self.all_at_rest),
            config=self.config,
            home=self._home,
            name_turn=self._name_turn,
        )

    def schedule(self, session: LiveSession) -> None:
        if self._start_task is None:
            return
        try:
            self._claim_slot(session)
            # Not the flag, which a signal may have set since this session's turn was admitted.
            if not self._shutdown.scope.cancel_called:
                self._give_task(session)
        except Exception as bug:  # The slots are everybody's, so this is no one session's trouble.
            self._shutdown.fail(bug)

    def announce(self, session: LiveSession) -> None:
        session.changes.notify()
        for watcher in self.watchers:
            watcher(session.id)

    def notify(self, session: LiveSession, event: Event) -> None:
        if self._notifier.is_wanted:
            info = session.info
            self._notifier.post(
                event,
                session_name=info.name,
                summary=advice.summary(event, info),
                attention=info.attention,
                running_sessions=self.count_running(),
            )

    def count_running(self) -> int:
        """`running` lags behind a commit until its session has been scheduled."""
        return sum(bool(session.state.queue) for session in self.running.values())

    def _claim_slot(self, session: LiveSession) -> None:
        state, location = session.state, self._location_of(session.state.record)
        slots, head = self._slots[location.name], state.queue[0] if state.queue else None
        slots.limit = location.max_running_turns
        rank = (head.place, head.number) if head and state.wants_slot else None
        if rank and state.active:
            slots.occupy(session.id, rank)
        slots.claim(session.id, rank, partial(self._on_slot, session))
        session.waiting = slots.is_waiting(session.id)
        if head:
            self.running[session.id] = session
        elif self.running.pop(session.id, None):
            self.last_ran = trio.current_time()

    def _give_task(self, session: LiveSession) -> None:
        if self._start_task and not (session.is_at_rest or session.has_task):
            session.has_task = True
            self._start_task(session)

    def _on_slot(self, session: LiveSession) -> None:
        session.waiting = False
        self.announce(session)

    def _name_turn(self) -> tuple[int, str]:
        return next(self._turn_numbers), f"t_{secrets.token_hex(8)}"


def _order_at_start(session: LiveSession) -> tuple[bool, int]:
    state = session.state
    return state.active is None, state.queue[0].place if state.queue else 0


def _depends_on(session: SessionRecord, folder: str) -> bool:
    """Whether it works there, or its worktree belongs to a repository that lies there."""
    is_here = session.worktree or not session.settings.machine
    paths = (session.cwd if is_here else None, session.worktree and session.worktree.git_dir)
    return any(Path(path).is_relative_to(folder) for path in paths if path)
