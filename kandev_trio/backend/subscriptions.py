"""What a client can watch: a session's events, every session's state, and the runtime's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import orjson
import trio

from kandev_trio.backend.registry import Registry
from kandev_trio.protocol.info import Runtime, SessionInfo, TurnInfo
from kandev_trio.protocol.values import Json
from kandev_trio.runtime.local import LocalMachine
from kandev_trio.storage.journal import Body, Journal
from kandev_trio.storage.store import Store
from kandev_trio.support.ending import Ending
from kandev_trio.support.tasks import Changes


class Cursor:
    """Replay and live are one code path: read a page, or wait for the next commit."""

    def __init__(self, journal: Journal, after: int, store: Store, closed: trio.Event) -> None:
        self._journal = journal
        self._after = after
        self._store = store
        self._closed = closed

    async def next_encoded(self) -> Sequence[Body]:
        """Wait for more events. An empty page means that the boot is over."""
        await trio.lowlevel.checkpoint()
        while not (page := self._journal.page(self._after)):
            self._store.check()
            if self._closed.is_set():
                break
            await self._journal.grew.wait()
        self._after += len(page)
        return page

    async def next_page(self) -> list[Json]:
        return [orjson.loads(body) for body in await self.next_encoded()]


class Subscriptions:
    """The read-only side of a boot. It shows only what is committed."""

    def __init__(self, sessions: Registry, here: LocalMachine, store: Store) -> None:
        self.changes = Changes()
        """Notified when the runtime changes, and when the boot is over."""
        self.closed = trio.Event()
        """Set when the boot is over, and no more events will come."""
        self.clients = 0
        self.last_used = trio.current_time()
        """When a client last left."""
        self._sessions = sessions
        self._here = here
        self._store = store

    @property
    def runtime(self) -> Runtime:
        return self._here.status

    def latest(self, session_id: str) -> SessionInfo | None:
        """A session that has been looked at in this boot, unless it has been removed."""
        session = self._sessions.loaded.get(session_id)
        return session.info if session else None

    async def session_changed(self, session_id: str) -> None:
        """Wait until `latest` may have changed for this session, or the boot is over."""
        session = self._sessions.loaded.get(session_id)
        await (session.changes if session else self.changes).wait()

    def id_of(self, id_or_name: str) -> str:
        """Raises NoSuchSession."""
        return self._sessions.find(id_or_name).id

    def page(self, id_or_name: str, after: int) -> Sequence[Body]:
        """The next page of a session's events, without waiting for one."""
        return self._sessions.find(id_or_name).repository.journal.page(after)

    def cursor(self, id_or_name: str, after: int) -> Cursor:
        """A reader of the events whose `seq` is above `after`."""
        journal = self._sessions.find(id_or_name).repository.journal
        return Cursor(journal, after, self._store, self.closed)

    def ending(self, turn: TurnInfo, *, text: bool) -> Ending:
        """The end of a turn that has only just been queued."""
        session = self._sessions.find(turn.session_id)
        if open_turn := session.ending(turn.id, text=text):
            return open_turn
        # It ended, unsent, in the same backlog in which it was queued.
        ending, stored = Ending(), session.repository.find_turn(turn.id)
        assert stored is not None
        ending.finish(stored.info)
        return ending

    @contextmanager
    def client(self, on_session_changed: Callable[[str], None]) -> Iterator[None]:
        """Count a client for the block, and tell it of each session that changes or is removed."""
        self.clients += 1
        self._sessions.watchers.add(on_session_changed)
        try:
            yield
        finally:
            self._sessions.watchers.discard(on_session_changed)
            self.clients -= 1
            self.last_used = trio.current_time()

    def close(self) -> None:
        self.closed.set()
        self.changes.notify()
