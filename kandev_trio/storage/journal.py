"""One session's events: append, commit, then wake the readers. Each reader is only a cursor."""

from collections.abc import Sequence
from functools import partial

import orjson
import trio

from kandev_trio.protocol import limits
from kandev_trio.protocol.answer import Said
from kandev_trio.protocol.errors import NoSuchSession
from kandev_trio.protocol.events import MessageChunk, TurnEnded
from kandev_trio.protocol.records import TurnRecord
from kandev_trio.session.draft import Appended
from kandev_trio.storage.formats import SEQ_BITS
from kandev_trio.storage.store import Store, Transaction
from kandev_trio.support.tasks import Changes

_PAGE_EVENTS = 2000
_PAGE_BYTES = 256 * limits.KIB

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
        self._first, self._last = places(key)
        self._session_id = session_id
        sql = "SELECT max(place) FROM events WHERE place BETWEEN ? AND ?"
        ((last,),) = store.query(sql, self._first, self._last)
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
        if self._removed:
            raise NoSuchSession(f"session {self._session_id} has been removed")
        if after >= self.last_seq:
            return []
        if after + len(self._newest) == self.last_seq:
            return self._newest
        page: list[bytes] = []
        size = 0
        sql = "SELECT body FROM events WHERE place > ? AND place <= ? ORDER BY place LIMIT ?"
        with self._store.cursor(sql, self._first + after, self._last, _PAGE_EVENTS) as rows:
            for (body,) in rows:
                size += len(body)
                if page and size > _PAGE_BYTES:
                    break
                page.append(body)
        return page

    async def said_in(self, turn: TurnRecord, until_seq: int) -> Said:
        """What the agent said in a turn, up to an event. It is read a page at a time."""
        said, after = Said(), turn.info.first_seq
        if late := turn.chain.late_answer:  # It may have been stored before this turn was queued.
            await self._hear(said, late.after_seq, min(late.last_seq, after), None)
        await self._hear(said, after, until_seq, turn.id)
        return said

    async def _hear(self, said: Said, after: int, until_seq: int, turn_id: str | None) -> None:
        """With no `turn_id`, all that was said between the two events."""
        while after < until_seq:
            page = self.page(after)[: until_seq - after]
            after += len(page)
            decoded = map(orjson.loads, page)
            events = [event for event in decoded if turn_id in (None, event["turn_id"])]
            said.hear(event for event in events if event["type"] == MessageChunk.type)
            if turn_id and events and events[-1]["type"] == TurnEnded.type:
                break
            await trio.lowlevel.checkpoint()

    def mark_removed(self) -> None:
        """Make every reader raise NoSuchSession. The reclaimer deletes the events later."""
        self._removed = True
        self.grew.notify()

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
