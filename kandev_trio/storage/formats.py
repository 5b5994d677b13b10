"""The formats of `state.db`, and the way from each to the next.

A new store takes the same way, from an empty file, so there is one schema and it is always tested.
The steps of released formats never change. `model.records` is part of the format too.
"""

import sqlite3
from pathlib import Path

from kandev_trio.protocol.errors import StoreError

SEQ_BITS = 40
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

MIGRATIONS = (_TO_FORMAT_1, _TO_FORMAT_2)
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


def migrate(connection: sqlite3.Connection, version: int) -> None:
    """Bring a store of this format up to date.

    The steps and the new number are one transaction, so a migration that is killed, or that runs
    out of disk, leaves the old format whole.
    """
    if steps := "".join(MIGRATIONS[version:]):
        with connection:
            connection.executescript(
                f"BEGIN IMMEDIATE; {steps} PRAGMA user_version = {FORMAT_VERSION};"
            )
