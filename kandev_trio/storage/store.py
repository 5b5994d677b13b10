"""`state.db`: transactions that commit inline, and wait their turn while the file is locked.

Only one connection of ours ever writes at a time. The home's lock keeps other supervisors out,
readers open the file read-only and so cannot checkpoint, and the reclaimer's connection exists only
within `Store.lent`.
"""

import errno
import logging
import os
import sqlite3
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import trio

from kandev_trio.protocol.errors import StoreError, Unavailable
from kandev_trio.protocol.info import DISK_FULL
from kandev_trio.storage import formats
from kandev_trio.storage.reserve import Reserve
from kandev_trio.support import system
from kandev_trio.support.home import Home
from kandev_trio.support.shutdown import AGENTS, Shutdown
from kandev_trio.support.tasks import Changes, background

log = logging.getLogger(__name__)

LOCK_PATIENCE_SECONDS = 300
PAGE_BYTES = 4096
_RETRY_SECONDS = 0.02
_NOTEWORTHY_LOCK_SECONDS = 1
_WATCH_SECONDS = 1
_LAST_SYNC_SECONDS = 0.25
# These say that a statement was wrong, not that the store is.
_BUGS = (sqlite3.IntegrityError, sqlite3.ProgrammingError, sqlite3.DataError)

Row = Sequence[Any]


class Transaction:
    """Writes that are committed together, and what must wait until they are."""

    def __init__(self) -> None:
        self.writes: list[tuple[str, Sequence[Row]]] = []
        self.callbacks: list[Callable[[bool], None]] = []

    def write(self, sql: str, *rows: Row) -> None:
        """Run the statement once for each row."""
        self.writes.append((sql, rows))

    def afterwards(self, callback: Callable[[bool], None]) -> None:
        """Call this with True once it is committed, or with False once it never will be."""
        self.callbacks.append(callback)


class Store:
    """The one connection that writes. It never waits for a lock on Trio's thread.

    After one commit has failed, nothing more is written, so the journal has no holes. The failure
    begins a shutdown and is kept in `failure`. Code that winds down can therefore run as it always
    does; code that acknowledges anything awaits `committed` first.
    """

    def __init__(self, home: Home, shutdown: Shutdown) -> None:
        self.path = home.database
        self.failure: StoreError | None = None
        self._home = home
        self._shutdown = shutdown
        self._backlog: deque[Transaction] = deque()
        self._backlog_changed = Changes()
        self._locked_since: float | None = None
        self._seconds_locked = 0.0
        self._sync_waiters: list[Callable[[], None]] = []
        self._sync_wanted = Changes()
        self._is_syncing = True
        self._is_lent = False
        with self.translating("open"):
            self.reserve = Reserve(home.path)
            self._connection: sqlite3.Connection | None = self._open()
            self._identity = self.path.stat()

    @property
    def is_closed(self) -> bool:
        return self._connection is None

    @property
    def has_backlog(self) -> bool:
        return bool(self._backlog)

    @contextmanager
    def transaction(self) -> Iterator[Transaction]:
        """Commit on leaving, and only then run the callbacks. An exception discards it all.

        While the store is locked, the transaction joins a backlog, which is committed in order.
        """
        if self.is_closed:
            raise Unavailable("kandev-trio has stopped")
        transaction = Transaction()
        yield transaction
        if self._backlog or not self._try_to_commit(transaction):
            if not self._backlog:
                self._locked_since = trio.current_time()
            self._backlog.append(transaction)
            self._backlog_changed.notify()
        else:
            self._call_back(transaction)

    async def caught_up(self) -> None:
        """Wait until there is no backlog, so that a query sees every write so far.

        If there is none, this is no checkpoint.
        """
        await self._backlog_changed.until(lambda: not self._backlog)

    async def committed(self) -> None:
        """Like `caught_up`, but raise StoreError if anything could not be written."""
        if self._backlog and self._shutdown.begun:  # `committing` may be over.
            await self.flush()
        await self.caught_up()
        if not self.is_closed:
            self._check_in_place()
        self.check()

    def after_sync(self, callback: Callable[[], None]) -> None:
        """Call back once all that is committed is on the disk, or `failure` says why it is not."""
        if not self._is_syncing:  # The boot is over, and takes nothing that would need it.
            return callback()
        self._sync_waiters.append(callback)
        self._sync_wanted.notify()

    async def synced(self) -> None:
        """Like `committed`, but wait until not even a power cut would undo the writes so far."""
        await self.committed()
        done = trio.Event()
        self.after_sync(done.set)
        await done.wait()
        self.check()

    def check(self) -> None:
        """Raise StoreError if a commit has failed."""
        if self.failure:
            raise StoreError(*self.failure.args)

    def clock(self) -> float:
        """The clock for deadlines. It stops during a backlog, when agents cannot be heard."""
        now = trio.current_time() if self._locked_since is None else self._locked_since
        return now - self._seconds_locked

    def disk_is_full(self) -> bool:
        """Whether there is only room to remove sessions. This takes or gives up the reserve."""
        if self.is_closed:
            return False
        with self.translating("write"):
            is_full = self.reserve.adjust()
        reusable = is_full and self.query("PRAGMA freelist_count")[0][0] * PAGE_BYTES
        return is_full and reusable < self.reserve.size

    def check_room(self) -> None:
        """Raise StoreError if the disk is too full for new work."""
        if self.disk_is_full():
            raise StoreError(DISK_FULL)

    @contextmanager
    def cursor(self, sql: str, *params: Any) -> Iterator[sqlite3.Cursor]:
        """Read what is committed, row by row."""
        with self.translating("read"):
            if self._connection:
                with closing(self._connection.execute(sql, params)) as cursor:
                    yield cursor
            else:  # Closing waits for no reader, so a slow one finishes by itself.
                with closing(open_read_only(self.path)) as connection:
                    yield connection.execute(sql, params)

    def query(self, sql: str, *params: Any) -> list[Row]:
        """Read what is committed."""
        with self.cursor(sql, *params) as cursor:
            return cursor.fetchall()

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Commit nothing during the block, so that another connection of ours can write.

        SQLite's own lock is not enough. Before 3.51.3 it can lose pages if one connection
        checkpoints while another commits, and any commit may checkpoint. Transactions join the
        backlog meanwhile, so the block must be short, and must end soon once it is cancelled.
        """
        self._is_lent = True
        try:
            yield
        finally:
            self._is_lent = False
            self._backlog_changed.notify()
            self._commit_backlog()

    @asynccontextmanager
    async def committing(self) -> AsyncIterator[None]:
        """Retry the backlog and sync during the block. After it, all have had their answers."""
        async with background() as nursery:
            self._shutdown.start_soon(nursery, self._watch)
            self._shutdown.start_soon(nursery, self._sync_when_wanted)
            yield
            await self.flush()
            with self._shutdown.shield_until(AGENTS):
                await self._sync_wanted.until(lambda: not self._sync_waiters)
            with trio.move_on_after(_LAST_SYNC_SECONDS, shield=True):  # The grace may be 0.
                await self._sync_wanted.until(lambda: not self._sync_waiters)
            # With no checkpoint since that wait, so that no prompt comes in between.
            self._is_syncing = False
            if self._sync_waiters:
                self._fail(StoreError(f"cannot write {self.path}: the disk does not answer"))
                self._wake_sync_waiters(len(self._sync_waiters))
            if self._shutdown.keeps_turns:  # They, and any later request, are the next boot's.
                self.close()

    async def flush(self) -> None:
        """Commit the backlog or, if a shutdown can wait for the lock no longer, fail."""
        with self._shutdown.shield_until(AGENTS):
            await self.caught_up()
        # Our own connection is no reason to fail. The shutdown has cancelled its work, and must
        # wait for its thread in any case.
        with trio.CancelScope(shield=True):
            await self._backlog_changed.until(lambda: not (self._backlog and self._is_lent))
        self._give_up_waiting()

    async def _watch(self) -> None:
        """Retry the backlog, and fail if the home is deleted, moved or replaced."""
        while True:
            with trio.move_on_after(_WATCH_SECONDS):
                await self._backlog_changed.until(lambda: self._backlog)
            self._check_in_place()
            await self._ride_out_lock()

    async def _sync_when_wanted(self) -> None:
        """One sync serves all who wait. It runs in a thread, so commits go on meanwhile."""
        while True:
            await self._sync_wanted.until(lambda: self._sync_waiters)
            count = len(self._sync_waiters)
            try:
                with self.translating("write"):
                    await trio.to_thread.run_sync(_sync_log, self.path, abandon_on_cancel=True)
            except StoreError as error:
                self._fail(error)
            self._wake_sync_waiters(count)

    def _wake_sync_waiters(self, count: int) -> None:
        served, self._sync_waiters = self._sync_waiters[:count], self._sync_waiters[count:]
        for callback in served:
            callback()
        self._sync_wanted.notify()

    def _give_up_waiting(self) -> None:
        """Try the backlog once more. If the store is still locked, that is its failure."""
        self._commit_backlog()
        if self._backlog:
            self._fail(StoreError(f"cannot write {self.path}: it is locked. {_LOCKED_ADVICE}"))
            self._commit_backlog()

    def close(self) -> None:
        self._give_up_waiting()
        connection, self._connection = self._connection, None
        if connection:
            with suppress(sqlite3.Error):  # What is not checkpointed stays in the WAL.
                connection.close()

    @contextmanager
    def translating(self, verb: str) -> Iterator[None]:
        """Turn the errors of SQLite and of the disk into a StoreError that says what to do."""
        try:
            yield
        except _BUGS:
            raise
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot {verb} {self.path}: {error}. {_advice(error)}") from error

    async def _ride_out_lock(self) -> None:
        tries = 0
        while self._backlog:
            tries += 1
            if tries == round(_NOTEWORTHY_LOCK_SECONDS / _RETRY_SECONDS):
                log.warning("%s is locked; the agents' output is paused", self.path)
            await trio.sleep(_RETRY_SECONDS)
            await self._backlog_changed.until(lambda: not self._is_lent)
            # Tries are counted, not seconds, so that a laptop's sleep does not use them up.
            if tries * _RETRY_SECONDS < LOCK_PATIENCE_SECONDS:
                self._commit_backlog()
            else:
                self._give_up_waiting()

    def _commit_backlog(self) -> None:
        while self._backlog:
            try:
                if not self._try_to_commit(self._backlog[0]):
                    return
            except Exception as bug:  # Its session has gone on from it, so it cannot be left out.
                self._fail(StoreError(f"cannot write {self.path}: {bug!r}"))
            self._call_back(self._backlog.popleft())
        if self._locked_since is not None:
            self._seconds_locked += trio.current_time() - self._locked_since
            self._locked_since = None
            self._backlog_changed.notify()

    def _try_to_commit(self, transaction: Transaction) -> bool:
        """False if the store is locked. Otherwise it is committed, or `failure` says why not."""
        if self.failure or not transaction.writes:
            return True
        if self._is_lent:
            return False
        assert self._connection is not None
        try:
            with self.translating("write"), self._connection as connection:
                for sql, rows in transaction.writes:
                    connection.executemany(sql, rows)
        except StoreError as error:
            if is_lock(error.__cause__):
                return False
            self._fail(error)
        return True

    def _call_back(self, transaction: Transaction) -> None:
        for callback in transaction.callbacks:
            callback(self.failure is None)

    def _check_in_place(self) -> None:
        """SQLite goes on writing to a file that has been deleted, and nobody would ever read it."""
        try:
            in_place = os.path.samestat(self._identity, self.path.stat())
        except OSError:
            in_place = False
        if not (in_place and self._home.is_still_held()):
            self._fail(StoreError(f"{self._home.path} has been deleted, moved or replaced"))

    def _fail(self, error: StoreError) -> None:
        if self.failure is None:
            self.failure = error
            self._shutdown.fail(error)

    def _open(self) -> sqlite3.Connection:
        self.reserve.adjust()
        # SQLite gives the WAL the mode of this file.
        if not self.path.exists():
            os.close(os.open(self.path, os.O_CREAT, 0o600))
        version = 0
        if self.path.stat().st_size:
            with closing(open_read_only(self.path)) as reader:
                version = formats.format_of(reader, self.path)
        connection = sqlite3.connect(self.path, timeout=1)
        try:
            if not version:
                connection.execute("PRAGMA auto_vacuum = INCREMENTAL")  # So that it can shrink.
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = NORMAL")
            connection.execute("PRAGMA fullfsync = ON")  # For macOS, as in `sync_to_disk`.
            # On a full disk, the reserve must be enough to move the WAL into the file.
            connection.execute(
                f"PRAGMA wal_autocheckpoint = {self.reserve.size // 2 // PAGE_BYTES}"
            )
            if version < formats.FORMAT_VERSION:
                self._migrate(connection, version)
            connection.execute("PRAGMA busy_timeout = 0")
        except BaseException:
            connection.close()
            raise
        return connection

    def _migrate(self, connection: sqlite3.Connection, version: int) -> None:
        """Raises StoreError if there is no room, and leaves the format as it was."""
        self.reserve.release()
        try:
            formats.migrate(connection, version, self.path)
        except (sqlite3.OperationalError, OSError) as error:
            if not (version and _is_out_of_room(error)):
                raise
            raise StoreError(
                f"cannot upgrade {self.path} from format {version}: the disk is full. Nothing was "
                "changed. Free some space, or remove sessions with the kandev-trio that you had "
                "before, then start again."
            ) from error
        self.reserve.adjust()


def _sync_log(path: Path) -> None:
    """Commits go to the write-ahead log. What has moved on from there, SQLite has synced itself.

    Its locks are on the other two files, so closing this one does not release them.
    """
    with Path(f"{path}-wal").open("rb") as log_file:
        system.sync_to_disk(log_file)


def open_read_only(path: Path) -> sqlite3.Connection:
    """A connection that needs no hold on the home."""
    return sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=1)


def check_format(path: Path) -> None:
    """Raise StoreError unless this release could open the store. It changes nothing."""
    try:
        with closing(open_read_only(path)) as reader:
            formats.format_of(reader, path)
    except sqlite3.Error as error:
        raise StoreError(f"cannot read {path}: {error}. {_advice(error)}") from error


def is_lock(error: BaseException | None) -> bool:
    """Whether the error only means that another connection is writing."""
    return _error_name(error).startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))


def _is_out_of_room(error: Exception) -> bool:
    return _error_name(error) == "SQLITE_FULL" or getattr(error, "errno", None) == errno.ENOSPC


_LOCKED_ADVICE = "Another program is writing to it. Close that, then start again."


def _advice(error: Exception) -> str:
    if _error_name(error).startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return "The file is corrupt and was left as it is: restore a backup, or move it away."
    if is_lock(error):
        return _LOCKED_ADVICE
    return "Is the disk full, or the file not writable? Fix that, then start again."


def _error_name(error: BaseException | None) -> str:
    return getattr(error, "sqlite_errorname", None) or ""
