"""Queries across all the sessions of a store."""

import sqlite3
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path

import attrs

from kandev_trio.protocol import codec
from kandev_trio.protocol.records import SessionRecord
from kandev_trio.storage.store import Row, Store, open_read_only

_PAGE_SESSIONS = 20
# An archived session gives up its name, and holds its id in that column.
_NOT_ARCHIVED = "name != id"


@attrs.frozen
class Entry:
    """One row of `sessions`. Its record is decoded only if somebody wants it."""

    id: str
    key: int
    _encoded: bytes

    def record(self) -> SessionRecord:
        return codec.decode(self._encoded, SessionRecord)


def find(store: Store, id_or_name: str) -> Entry | None:
    """The session with this id or name; or else the newest archived one that had the name."""
    archived = """
        WHERE name = id AND json_extract(CAST(record AS TEXT), '$.name') = ? ORDER BY key DESC
    """
    return holder(store, id_or_name) or next(iter(_entries(store, archived, id_or_name)), None)


def holder(store: Store, id_or_name: str) -> Entry | None:
    """The session that keeps a new one from having this name. An archived one holds only its id."""
    return next(iter(_entries(store, "WHERE id = ?1 OR name = ?1", id_or_name)), None)


def page(store: Store, after_key: int, *, archived_too: bool) -> list[Entry]:
    """The next few sessions, in the order of their keys."""
    clause = f"WHERE key > ? AND (? OR {_NOT_ARCHIVED}) ORDER BY key LIMIT {_PAGE_SESSIONS}"
    return _entries(store, clause, after_key, archived_too)


def mentioning(store: Store, path: str) -> list[Entry]:
    """The unarchived sessions whose records contain this path, and so may work in or below it."""
    as_stored = codec.encode(path)[:-1]  # Without its closing quote.
    return _entries(store, f"WHERE {_NOT_ARCHIVED} AND instr(record, ?)", as_stored)


def unheard_on(store: Store, runtime_id: str) -> list[Entry]:
    """The sessions that have yet to read what their agent said on this runtime during a cut."""
    column = "json_extract(CAST(record AS TEXT), '$.unheard.runtime')"
    return _entries(store, f"WHERE {_NOT_ARCHIVED} AND {column} = ?", runtime_id)


def left_open(store: Store) -> list[Entry]:
    """The sessions that have an open turn or an agent."""
    clause = """
        WHERE key IN (
            SELECT session FROM turns WHERE outcome IS NULL
            UNION ALL SELECT key FROM sessions WHERE execution_id IS NOT NULL
            UNION ALL SELECT session FROM progress
        )
    """
    return _entries(store, clause)


def interrupted(store: Store) -> list[Entry]:
    """The sessions that have turns to resume, the oldest first."""
    clause = """
        JOIN (
            SELECT session, min(number) AS oldest FROM turns WHERE awaits_resume GROUP BY session
        ) ON key = session ORDER BY oldest
    """
    return _entries(store, clause)


def unmeasured(store: Store) -> list[Entry]:
    """The sessions that have a worktree, and do not know how its work stands."""
    clause = """
        WHERE json_extract(CAST(record AS TEXT), '$.worktree.path') IS NOT NULL
        AND json_extract(CAST(record AS TEXT), '$.work.measured') IS NULL
    """
    return _entries(store, clause)


def worktree_paths(store: Store) -> set[str]:
    """Where the sessions' worktrees are, or will be."""
    column = "json_extract(CAST(record AS TEXT), '$.worktree.path')"
    rows = store.query(f"SELECT {column} FROM sessions WHERE {_NOT_ARCHIVED}")
    return {path for (path,) in rows if path}


def next_key(store: Store) -> int:
    """A key that no session has, and that no rows of a removed one still bear."""
    sql = "SELECT max(key) FROM sessions UNION ALL SELECT max(key) FROM removed_sessions"
    return 1 + max(int(key or 0) for (key,) in store.query(sql))


def next_turn_number(store: Store) -> int:
    """The number after that of the store's latest turn."""
    ((last,),) = store.query("SELECT max(number) FROM turns")
    return 1 + int(last or 0)


def session_names(path: Path) -> list[Row]:
    """Read each session's id and name, without holding the home. Nothing if that fails."""
    with suppress(sqlite3.Error), closing(open_read_only(path)) as connection:
        return connection.execute("SELECT id, name FROM sessions ORDER BY name").fetchall()
    return []


def open_turns(path: Path, machines: Collection[str | None]) -> int:
    """Count the open turns on these machines, without holding the home. 0 if that fails."""
    sql = """
        SELECT json_extract(CAST(sessions.record AS TEXT), '$.settings.machine')
        FROM turns JOIN sessions ON session = key WHERE outcome IS NULL
    """
    with suppress(sqlite3.Error), closing(open_read_only(path)) as connection:
        return sum(machine in machines for (machine,) in connection.execute(sql))
    return 0


def _entries(store: Store, clause: str, *params: object) -> list[Entry]:
    rows = store.query(f"SELECT id, key, record FROM sessions {clause}", *params)
    return [Entry(*row) for row in rows]
