"""One session's events: append, commit, then wake the readers. Each reader is only a cursor."""

from collections.abc import Callable, Sequence
from functools import partial

import orjson
import trio

from kandev_trio.protocol import limits
from kandev_trio.protocol.answer import Said
from kandev_trio.protocol.errors import NoSuchSession
from kandev_trio.protocol.events import MessageChunk, TurnEnded, TurnStarted
from kandev_trio.protocol.records import TurnRecord
from kandev_trio.protocol.values import Json
from kandev_trio.session.draft import Appended
from kandev_trio.storage.format_3 import IS_MILESTONE
from kandev_trio.storage.formats import SEQ_BITS
from kandev_trio.storage.store import Store, Transaction
from kandev_trio.support.tasks import Changes

_PAGE_EVENTS = 2000
_PAGE_BYTES = 256 * limits.KIB
_ALL = "events WHERE place > ? AND place <= ?"
_MILESTONES = f"events INDEXED BY milestones WHERE {IS_MILESTONE} AND place > ? AND place <= ?"

Body = bytes | bytearray
"""An event as JSON. It is encoded once, and these bytes go into SQLite and on to clients."""
# sqlite3 binds a bytearray at once, but looks for an adapter for every `bytes`.
_BODY = bytearray(b'{"seq":%d,"type":"%s",%s%s%s')


def places(key: int) -> tuple[int, int]:
    """The first and last place in the `events` table that belong to the session with this key."""
    return key << SEQ_BITS, ((key + 1) << SEQ_BITS) - 1


class Journal:
    """The events of one session, numbered from 1. Readers see only those that are committed."""

    def __init__(self, store: Store, key: int, session_id: str) -> None:
        self._store = store
        self._first, end = places(key)
        self._session_id = session_id
        sql = "SELECT max(place) FROM events WHERE place BETWEEN ? AND ?"
        ((last,),) = store.query(sql, self._first, end)
        self.last_seq: int = last - self._first if last else 0
        self.grew = Changes()
        self._removed = False
        self._newest: Sequence[Body] = []
        """The last commit's events, so that a reader who keeps up needs no query."""

    def append(self, transaction: Transaction, batches: Sequence[Appended], at: str) -> None:
        """Add these events to the transaction. Readers are woken once it is committed."""
        rows = [row for batch in batches for row in self._rows(batch, at)]
        transaction.write("INSERT INTO events VALUES (?, ?, ?, ?)", *rows)
        transaction.afterwards(partial(self._publish, [row[-1] for row in rows]))

    def page(self, after: int) -> Sequence[Body]:
        """The next events, as they were encoded: a bounded amount, but at least one if any."""
        self._check_exists()
        if after >= self.last_seq:
            return []
        if after + len(self._newest) == self.last_seq:
            return self._newest
        return self._select(_ALL, after, self.last_seq)

    async def read(
        self, see: Callable[[list[Json]], None], after: int, until: int, *, milestones: bool = False
    ) -> None:
        """Give `see` the events between two numbers, a page at a time; or only the milestones."""
        while page := self._select(_MILESTONES if milestones else _ALL, after, until):
            see(events := [orjson.loads(body) for body in page])
            after = events[-1]["seq"]
            await trio.lowlevel.checkpoint()

    async def said_in(self, turn: TurnRecord, until_seq: int) -> Said:
        """What the agent said in a turn, up to an event."""
        said = Said()

        def hear(events: list[Json]) -> None:
            said.hear(event for event in events if event["type"] == MessageChunk.type)

        def hear_its_own(events: list[Json]) -> None:
            hear([event for event in events if event["turn_id"] == turn.id])

        if late := turn.chain.late_answer:  # It may have been stored before this turn was queued.
            await self.read(hear, late.after_seq, min(late.last_seq, turn.info.first_seq))
        await self.read(hear_its_own, *self._span_of(turn, until_seq))
        return said

    def mark_removed(self) -> None:
        """Make every reader raise NoSuchSession. The reclaimer deletes the events later."""
        self._removed = True
        self.grew.notify()

    def _span_of(self, turn: TurnRecord, until: int) -> tuple[int, int]:
        """Where its output can be: after the turns that ran while it was queued, up to its end."""
        after, running = turn.info.first_seq, None
        sql = f"SELECT seq, type, turn FROM {_MILESTONES} AND type IN (?, ?) ORDER BY place"
        kinds = TurnStarted.type, TurnEnded.type
        with self._store.cursor(sql, self._first + after, self._first + until, *kinds) as rows:
            for seq, kind, number in rows:
                if kind == TurnStarted.type:
                    running = number
                elif number == turn.number:
                    return after, seq
                elif number == running:
                    after = seq
        return after, until

    def _check_exists(self) -> None:
        if self._removed:
            raise NoSuchSession(f"session {self._session_id} has been removed")

    def _select(self, source: str, after: int, until: int) -> list[bytes]:
        self._check_exists()
        page: list[bytes] = []
        size = 0
        sql = f"SELECT body FROM {source} ORDER BY place LIMIT {_PAGE_EVENTS}"
        with self._store.cursor(sql, self._first + after, self._first + until) as rows:
            for (body,) in rows:
                size += len(body)
                if page and size > _PAGE_BYTES:
                    break
                page.append(body)
        return page

    def _rows(self, batch: Appended, at: str) -> list[tuple[int, int | None, str, bytearray]]:
        number, turn_id = (batch.turn.number, batch.turn.id) if batch.turn else (None, None)
        shared = {"session_id": self._session_id, "turn_id": turn_id, "at": at}
        envelope = orjson.dumps(shared)[1:-1]
        first = self._first
        return [
            (
                first + seq,
                number,
                kind.decode(),
                _BODY % (seq, kind, envelope, b"," if len(fields) > 2 else b"", fields[1:]),
            )
            for seq, (kind, fields) in enumerate(batch.events, batch.first_seq)
        ]

    def _publish(self, bodies: Sequence[Body], committed: bool) -> None:
        if committed:
            self.last_seq += len(bodies)
            self._newest = bodies if sum(map(len, bodies)) <= _PAGE_BYTES else []
        self.grew.notify()
