"""`state.db`. Writes are collected, then committed together, inline."""

import os
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from kandev_trio.model.errors import StoreError

FORMAT_VERSION = 1
SEQ_BITS = 40
_APPLICATION_ID = int.from_bytes(b"KndT")
_SCHEMA = f"""
BEGIN;
CREATE TABLE sessions (
    key INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL UNIQUE,
    execution_id TEXT,  -- set from agent.started to agent.stopped
    record BLOB NOT NULL
);
CREATE INDEX sessions_with_agent ON sessions (key) WHERE execution_id IS NOT NULL;
CREATE TABLE turns (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    session INTEGER NOT NULL,
    run INTEGER NOT NULL,
    outcome TEXT,
    record BLOB NOT NULL
);
CREATE INDEX turns_of_session ON turns (session, number);
CREATE INDEX open_turns ON turns (session) WHERE outcome IS NULL;
CREATE INDEX broken_turns ON turns (session, run) WHERE outcome IN ('failed', 'stopped');
CREATE TABLE prompts (turn INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE events (
    place INTEGER PRIMARY KEY,  -- session and seq in one, which spares every insert an index
    turn INTEGER,
    type TEXT NOT NULL,
    body BLOB NOT NULL,
    session INTEGER AS (place >> {SEQ_BITS}),
    seq INTEGER AS (place & {2**SEQ_BITS - 1})
);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""

Row = Sequence[Any]


class Store:
    """After one commit has failed, nothing more is written, so the journal has no holes.

    The failure begins a shutdown and is kept in `failure`. Code that winds down can therefore
    run as it always does; code that acknowledges anything calls `check` first.
    """

    def __init__(self, path: Path, on_failure: Callable[[StoreError], None]) -> None:
        self.failure: StoreError | None = None
        self._path = path
        self._on_failure = on_failure
        self._writes: list[tuple[str, Sequence[Row]]] = []
        self._after_commit: list[Callable[[], None]] = []
        with self._translating("open"):
            self._connection: sqlite3.Connection | None = self._open()

    def write(self, sql: str, *rows: Row) -> None:
        self._writes.append((sql, rows))

    def after_commit(self, callback: Callable[[], None]) -> None:
        """Call this after the next commit, whether that succeeds or not."""
        self._after_commit.append(callback)

    def commit(self) -> None:
        writes, self._writes = self._writes, []
        callbacks, self._after_commit = self._after_commit, []
        if writes and not self.failure:
            assert self._connection is not None
            try:
                with self._translating("write"), self._connection as connection:
                    for sql, rows in writes:
                        connection.executemany(sql, rows)
            except StoreError as error:
                self.failure = error
                self._on_failure(error)
        for callback in callbacks:
            callback()

    def check(self) -> None:
        if self.failure:
            raise StoreError(*self.failure.args)

    @contextmanager
    def cursor(self, sql: str, *params: Any) -> Iterator[sqlite3.Cursor]:
        with self._translating("read"):
            if self._connection:
                with closing(self._connection.execute(sql, params)) as cursor:
                    yield cursor
            else:  # Closing waits for no reader, so a slow one finishes by itself.
                with closing(_open_read_only(self._path)) as connection:
                    yield connection.execute(sql, params)

    def query(self, sql: str, *params: Any) -> list[Row]:
        with self.cursor(sql, *params) as cursor:
            return cursor.fetchall()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(sqlite3.Error):  # What is not checkpointed stays in the WAL.
                connection.close()

    def _open(self) -> sqlite3.Connection:
        # SQLite gives the WAL the mode of this file.
        if not self._path.exists():
            os.close(os.open(self._path, os.O_CREAT, 0o600))
        is_new = self._inspect()
        connection = sqlite3.connect(self._path, timeout=1)
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = NORMAL")
            if is_new:
                connection.executescript(_SCHEMA)
        except BaseException:
            connection.close()
            raise
        return connection

    def _inspect(self) -> bool:
        """Refuse a file that is not ours to write, without touching it. Return if it is empty."""
        if self._path.stat().st_size == 0:
            return True
        with closing(_open_read_only(self._path)) as connection:
            (version,) = connection.execute("PRAGMA user_version").fetchone()
            (application,) = connection.execute("PRAGMA application_id").fetchone()
            (tables,) = connection.execute("SELECT count(*) FROM sqlite_schema").fetchone()
        if version > FORMAT_VERSION:
            raise StoreError(
                f"{self._path} has format {version}, newer than this kandev-trio knows "
                f"({FORMAT_VERSION}). Upgrade kandev-trio; the file is untouched."
            )
        if tables and application != _APPLICATION_ID:
            raise StoreError(f"{self._path} is another program's database; it is untouched.")
        return not tables

    @contextmanager
    def _translating(self, verb: str) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"cannot {verb} {self._path}: {error}. {_advice(error)}") from error


def session_names(path: Path) -> list[Row]:
    """Each session's id and name, for a reader that holds no lock. Nothing if it cannot tell."""
    with suppress(sqlite3.Error), closing(_open_read_only(path)) as connection:
        return connection.execute("SELECT id, name FROM sessions ORDER BY name").fetchall()
    return []


def _open_read_only(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True, timeout=1)


def _advice(error: Exception) -> str:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
        return "The file is corrupt and was left as it is: restore a backup, or move it away."
    if name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
        return "Another program is writing to it. Close that, then start again."
    return "Is the disk full, or the file not writable? Mend that, then start again."
