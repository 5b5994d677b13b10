"""One session's events: append, commit, then wake the readers. Each reader is only a cursor."""

from collections.abc import Sequence

import orjson

from kandev_trio.backend.storage.store import SEQ_BITS, Store
from kandev_trio.model import codec, limits
from kandev_trio.model.errors import NoSuchSession
from kandev_trio.model.events import Event, now
from kandev_trio.model.values import Json
from kandev_trio.support.tasks import Changes

_PAGE_EVENTS = 2000
_PAGE_BYTES = 256 * limits.KIB

Encoded = tuple[bytes, bytes]
"""An event's type, and the JSON object of its own fields."""
Body = bytes | bytearray
# sqlite3 binds a bytearray at once, but looks for an adapter for every `bytes`.
_BODY = bytearray(b'{"seq":%d,"type":"%s",%s%s%s')


class Journal:
    def __init__(self, store: Store, key: int, session_id: str) -> None:
        self._store = store
        self._first = key << SEQ_BITS
        self._last = self._first + 2**SEQ_BITS - 1
        """The range of places in the table that is this session's."""
        self._session_id = session_id
        sql = "SELECT max(place) FROM events WHERE place BETWEEN ? AND ?"
        ((last,),) = store.query(sql, self._first, self._last)
        self.last_seq: int = last - self._first if last else 0
        """The last event that is committed."""
        self.next_seq = self.last_seq + 1
        self.last_at: str | None = None
        self.grew = Changes()
        self._deleted = False
        self._newest: tuple[int, Sequence[Body]] = (0, [])
        """The last batch, after its `seq`, so that a reader who keeps up needs no query."""

    def append(
        self, events: Sequence[Encoded], turn_number: int | None, turn_id: str | None
    ) -> str:
        """Add events to the next commit, and return their time."""
        self.last_at = now()
        envelope = orjson.dumps(
            {"session_id": self._session_id, "turn_id": turn_id, "at": self.last_at}
        )[1:-1]
        first = self._first
        rows = [
            (
                first + seq,
                turn_number,
                kind.decode(),
                _BODY % (seq, kind, envelope, b"," if len(fields) > 2 else b"", fields[1:]),
            )
            for seq, (kind, fields) in enumerate(events, self.next_seq)
        ]
        bodies = [row[-1] for row in rows]
        self._newest = (self.next_seq - 1, bodies if sum(map(len, bodies)) <= _PAGE_BYTES else [])
        self.next_seq += len(rows)
        self._store.write("INSERT INTO events VALUES (?, ?, ?, ?)", *rows)
        self._store.after_commit(self._publish)
        return self.last_at

    def page(self, after: int) -> Sequence[Body]:
        """The next events, as they were encoded: a bounded amount, but at least one if any."""
        if self._deleted:  # Its key may be another session's by now.
            raise NoSuchSession(f"session {self._session_id} has been removed")
        if after >= self.last_seq:
            return []
        before, newest = self._newest
        if after == before and after + len(newest) == self.last_seq:
            return newest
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

    def find(self, event: type[Event], after: int, turn_number: int | None = None) -> list[Json]:
        """The events of one type since `after`: all, or those of one turn."""
        sql = """
            SELECT body FROM events WHERE place > ?1 AND place <= ?2
            AND type = ?3 AND (?4 IS NULL OR turn = ?4) ORDER BY place
        """
        with self._store.cursor(
            sql, self._first + after, self._last, event.type, turn_number
        ) as rows:
            return [orjson.loads(body) for (body,) in rows]

    def delete(self) -> None:
        self._store.write(
            "DELETE FROM events WHERE place BETWEEN ? AND ?", (self._first, self._last)
        )
        self._deleted = True
        self.grew.notify()

    def _publish(self) -> None:
        if not self._store.failure:
            self.last_seq = self.next_seq - 1
            self.grew.notify()


def encoded(event: Event) -> Encoded:
    return event.type.encode(), codec.encode_fields(event)
