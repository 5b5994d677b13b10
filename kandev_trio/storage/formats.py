"""The formats of `state.db`, and the way from each to the next.

A new store takes the same way, from an empty file, so there is one schema and it is always tested.
The step to a released format never changes, and no reader knows of any format but the newest.
"""

import errno
import os
import shutil
import sqlite3
from collections.abc import Callable
from functools import partial
from pathlib import Path

from kandev_trio.protocol.errors import StoreError
from kandev_trio.storage import format_3

SEQ_BITS = 40
_CACHED_PAGES = 16
_APPLICATION_ID = int.from_bytes(b"KndT")

_TO_FORMAT_1 = f"""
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
"""

_TO_FORMAT_2 = """
-- Sessions that are gone, but whose rows are still being deleted. Their keys are not reused.
CREATE TABLE removed_sessions (key INTEGER PRIMARY KEY);
ALTER TABLE turns ADD COLUMN request_id TEXT;
ALTER TABLE turns ADD COLUMN chain INTEGER;  -- for a follow-up, its chain's first turn
CREATE UNIQUE INDEX turns_by_request ON turns (session, request_id) WHERE request_id IS NOT NULL;
-- How far a session's turn and agent have come. A session at rest has no rows here.
CREATE TABLE progress (
    session INTEGER NOT NULL,
    part TEXT NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (session, part)
);
"""


def _run_script(script: str, connection: sqlite3.Connection) -> None:
    for statement in script.split(";"):  # `executescript` would commit first.
        connection.execute(statement)


MIGRATIONS: tuple[Callable[[sqlite3.Connection], None], ...] = (
    partial(_run_script, _TO_FORMAT_1),
    partial(_run_script, _TO_FORMAT_2),
    format_3.migrate,
)
FORMAT_VERSION = len(MIGRATIONS)


def format_of(connection: sqlite3.Connection, path: Path) -> int:
    """The file's format, or 0 if it is empty. Raises StoreError if it is not ours to write."""
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    (application,) = connection.execute("PRAGMA application_id").fetchone()
    (tables,) = connection.execute("SELECT count(*) FROM sqlite_schema").fetchone()
    if version > FORMAT_VERSION:
        raise StoreError(
            f"{path} has format {version}, newer than this kandev-trio knows "
            f"({FORMAT_VERSION}). Upgrade kandev-trio; the file is untouched."
        )
    if tables and application != _APPLICATION_ID:
        raise StoreError(f"{path} is another program's database; it is untouched.")
    return int(version) if tables else 0


def migrate(connection: sqlite3.Connection, version: int, path: Path) -> None:
    """Bring the store at `path` from this format to the newest.

    The steps and the new number are one transaction, so a migration that is killed, or that runs
    out of disk, leaves the old format whole.
    """
    (usual_cache,) = connection.execute("PRAGMA cache_size").fetchone()
    connection.execute(f"PRAGMA cache_size = {_CACHED_PAGES}")
    with connection:
        connection.execute("BEGIN IMMEDIATE")
        for step in MIGRATIONS[version:]:
            step(connection)
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        if version:
            _check_room_to_checkpoint(connection, path)
    connection.execute(f"PRAGMA cache_size = {usual_cache}")
    connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # The WAL holds all that was rewritten.


def _check_room_to_checkpoint(connection: sqlite3.Connection, path: Path) -> None:
    """Raise OSError unless the transaction fits into the file, as well as into the WAL.

    Otherwise it would commit, and leave a full disk that the earlier release refuses to open, and
    on which this one cannot write a removal. All but the cached pages are in the WAL already.
    """
    (pages,) = connection.execute("PRAGMA page_count").fetchone()
    (page_bytes,) = connection.execute("PRAGMA page_size").fetchone()
    disk = shutil.disk_usage(path)
    needed = (pages + 2 * _CACHED_PAGES) * page_bytes - path.stat().st_size
    if disk.total and disk.free < needed:  # Some file systems report no sizes.
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
