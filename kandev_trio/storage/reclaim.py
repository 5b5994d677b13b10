"""Deletes the events and turns of removed sessions, and gives their disk space back.

A journal can be gigabytes long, and one transaction needs as much room as it changes. So the work
is done in small steps, each on a worker thread with a connection of its own. Meanwhile the store
holds its own transactions back: see `Store.lent`.
"""

import logging
import sqlite3
from collections.abc import Callable
from contextlib import closing
from shutil import disk_usage

import trio

from kandev_trio.protocol import limits
from kandev_trio.protocol.errors import StoreError
from kandev_trio.storage.journal import places
from kandev_trio.storage.store import LOCK_PATIENCE_SECONDS, PAGE_BYTES, Store, is_lock
from kandev_trio.support.tasks import Changes

log = logging.getLogger(__name__)

_MOST_ROWS_A_STEP = 10_000
_MOST_TURNS_A_STEP = 100
_ROW_OVERHEAD_BYTES = 40
_LOCK_WAIT_SECONDS = 0.1
_INSTRUCTIONS_BETWEEN_LOOKS = 10_000
# Rewriting a store pauses every agent, so only a small one is rewritten.
_MOST_BYTES_REWRITTEN = 256 * limits.MIB
_INCREMENTAL = 2

Batch = Callable[[sqlite3.Connection], bool]
"""Does one step of a long deletion, and returns whether there is more to do."""


class Reclaimer:
    """The task that does the deleting. If it is stopped, the next boot goes on with it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._step_bytes = store.reserve.size // 8
        self._wanted = bool(store.query("SELECT 1 FROM removed_sessions"))
        self._busy = False
        self._stopped = False
        self._changes = Changes()
        # With Trio's shared limiter, the store would stay lent while a step waits for a thread.
        self._thread = trio.CapacityLimiter(1)

    def make_room(self) -> None:
        """On a full disk, give up the reserve: even a removal has to be written first."""
        self._store.disk_is_full()

    def wake(self) -> None:
        """Start on the rows of a session that has just been removed."""
        self._wanted = True
        self._changes.notify()

    async def finished(self) -> None:
        """Return when the space is back, or when a shutdown has left that to the next boot."""
        await self._changes.until(lambda: self._stopped or not (self._wanted or self._busy))

    async def run(self) -> None:
        """Do the work whenever there is some, until cancelled."""
        try:
            while True:
                await self._changes.until(lambda: self._wanted)
                self._wanted, self._busy = False, True
                await self._reclaim()
                self._busy = False
                self._changes.notify()
        finally:
            self._stopped = True
            self._changes.notify()

    async def _reclaim(self) -> None:
        try:
            for batch in (self._delete_rows, self._shrink_file, self._empty_log):
                await self._repeat(batch)
            self._store.disk_is_full()  # Takes the reserve back, if there is room now.
        except StoreError as error:  # Only logged: the sessions are gone anyway.
            log.warning("could not give a removed session's space back: %s", error)

    async def _repeat(self, batch: Batch) -> None:
        more, seconds_locked = True, 0.0
        while more:
            await self._store.committed()
            began = trio.current_time()
            try:
                with self._store.lent():
                    more = await trio.to_thread.run_sync(
                        self._run_batch, batch, limiter=self._thread
                    )
            except StoreError as error:
                await trio.lowlevel.checkpoint()  # A cancel comes out of SQLite as an error.
                seconds_locked += _LOCK_WAIT_SECONDS
                if not is_lock(error.__cause__) or seconds_locked > LOCK_PATIENCE_SECONDS:
                    raise
            if more:  # The agents get at least half of the time.
                await trio.sleep(min(trio.current_time() - began, _LOCK_WAIT_SECONDS))

    def _run_batch(self, batch: Batch) -> bool:
        uri = f"{self._store.path.as_uri()}?mode=rw"
        with (
            self._store.translating("write"),
            closing(sqlite3.connect(uri, uri=True, timeout=_LOCK_WAIT_SECONDS)) as connection,
        ):
            connection.set_progress_handler(
                trio.from_thread.check_cancelled, _INSTRUCTIONS_BETWEEN_LOOKS
            )
            connection.execute("PRAGMA synchronous = NORMAL")
            connection.execute("PRAGMA fullfsync = ON")
            # Some builds overwrite each freed page, which would send all of them through the WAL.
            connection.execute("PRAGMA secure_delete = FAST")
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)")  # So that the WAL starts over.
            with connection:
                return batch(connection)

    def _delete_rows(self, connection: sqlite3.Connection) -> bool:
        removed = connection.execute("SELECT key FROM removed_sessions").fetchall()
        if not removed:
            return False
        (key,) = removed[0]
        first, last = places(key)
        sizes = "SELECT place, length(body) FROM events WHERE place BETWEEN ? AND ? LIMIT ?"
        room, end = self._step_bytes, None
        for place, size in connection.execute(sizes, (first, last, _MOST_ROWS_A_STEP)).fetchall():
            if room > 0:
                room, end = room - size - _ROW_OVERHEAD_BYTES, place
        if end is not None:
            connection.execute("DELETE FROM events WHERE place BETWEEN ? AND ?", (first, end))
        elif not _delete_some_turns(connection, key):
            connection.execute("DELETE FROM removed_sessions WHERE key = ?", (key,))
        return True

    def _shrink_file(self, connection: sqlite3.Connection) -> bool:
        mode, free, pages = (
            connection.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("auto_vacuum", "freelist_count", "page_count")
        )
        if mode == _INCREMENTAL:
            step_pages = max(1, self._step_bytes // PAGE_BYTES)
            connection.executescript(f"PRAGMA incremental_vacuum({step_pages})")
            return bool(free > step_pages)
        # A file that was made without `auto_vacuum` must be rewritten once. No migration does that,
        # since it takes as much time and room as the file is large.
        used = (pages - free) * PAGE_BYTES
        room = min(_MOST_BYTES_REWRITTEN, disk_usage(self._store.path).free // 2)
        if free > pages // 4 and used < room:
            connection.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")
        return False

    def _empty_log(self, connection: sqlite3.Connection) -> bool:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return False


def _delete_some_turns(connection: sqlite3.Connection, key: int) -> bool:
    sql = "SELECT number FROM turns WHERE session = ? LIMIT ?"
    numbers = connection.execute(sql, (key, _MOST_TURNS_A_STEP)).fetchall()
    connection.executemany("DELETE FROM prompts WHERE turn = ?", numbers)
    connection.executemany("DELETE FROM turns WHERE number = ?", numbers)
    return bool(numbers)
