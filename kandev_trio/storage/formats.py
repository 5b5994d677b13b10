"""The formats of `state.db`, and the way from each to the next.

A new store takes the same way, from an empty file, so there is one schema and it is always tested.
The steps of released formats never change. So they work on plain JSON, and use none of the
classes in `protocol.records`, which are today's format. No reader knows of an earlier one.
"""

import sqlite3
from collections.abc import Callable
from functools import partial
from pathlib import Path

import orjson

from kandev_trio.protocol.errors import StoreError
from kandev_trio.protocol.values import Json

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

_SETTINGS = (
    "permissions model mode agent_options instructions retry_for max_cost max_tokens allow deny "
    "machine mcp_servers"
)
_KNOWN_AS = {
    "claude": "@agentclientprotocol/claude-agent-acp",
    "codex": "@agentclientprotocol/codex-acp",
    "gemini": "gemini-cli",
    "opencode": "OpenCode",
}
_PROMPTS_FIELDS = (
    "until",
    "output",
    "max_attempts",
    "timeout",
    "checks_made",
    "crashes",
    "check_only",
)


def _to_format_3(connection: sqlite3.Connection) -> None:
    """Settings, a chain and a phase each become one value."""
    for key, record in connection.execute("SELECT key, record FROM sessions").fetchall():
        session = orjson.loads(record)
        _convert_progress(connection, key, session)
        _convert_session(session)
        sql = "UPDATE sessions SET record = ? WHERE key = ?"
        connection.execute(sql, (orjson.dumps(session), key))
    # A prompt may have megabytes of attachments, so SQLite picks out the few fields that move.
    paths = ", ".join(f"'$.{name}'" for name in _PROMPTS_FIELDS)
    sql = f"""
        SELECT turns.record, json_extract(CAST(prompts.record AS TEXT), {paths})
        FROM turns JOIN prompts ON turn = number WHERE number = ?
    """
    for (number,) in connection.execute("SELECT number FROM turns").fetchall():
        record, moved = connection.execute(sql, (number,)).fetchone()
        turn = orjson.loads(record)
        _convert_turn(turn, dict(zip(_PROMPTS_FIELDS, orjson.loads(moved), strict=True)))
        update = "UPDATE turns SET record = ? WHERE number = ?"
        connection.execute(update, (orjson.dumps(turn), number))


def _convert_session(session: Json) -> None:
    session["settings"] = {name: session.pop(name) for name in _SETTINGS.split() if name in session}
    # Format 1 had only the cost's last reading, and no name for the conversation's agent.
    session.setdefault("cost", {"reading": session.pop("cost_counter", 0)})
    if not (session.get("known_as") or session.get("command")):
        session["known_as"] = _KNOWN_AS.get(session["agent"])


def _convert_turn(turn: Json, prompt: Json) -> None:
    info, retry, problem = turn["info"], turn.get("retry") or {}, turn.pop("output_problem", None)
    is_checking = turn.pop("checking", False)
    if problem:
        verdict = "invalid_output"
    elif info.get("check_passed") or (info.get("output_fits") and not is_checking):
        verdict = "passed"
    elif is_checking:
        verdict = "check_failed" if info["reason"] == "check_failed" else "unchecked"
    else:
        verdict = "unfinished"
    goal = {name: prompt[name] for name in ("until", "output", "max_attempts", "timeout")}
    turn["kind"] = "check" if prompt["check_only"] else "prompt"
    turn["chain"] = {
        "goal": {name: given for name, given in goal.items() if given is not None},
        "attempts": {
            "checks": prompt["checks_made"] or 0,
            "retries": retry.pop("attempt", 0),
            "unexplained": retry.pop("unexplained", 0),
            "crashes": prompt["crashes"] or 0,
        },
        "verdict": verdict,
        "output_problem": problem or "",
        "first_turn": turn.get("chain"),
    }


def _convert_progress(connection: sqlite3.Connection, key: int, session: Json) -> None:
    sql = """
        SELECT record FROM turns WHERE session = ? AND outcome IS NULL
        ORDER BY ifnull(chain, number)
    """
    row = connection.execute(sql, (key,)).fetchone()
    head = orjson.loads(row[0]) if row else None
    sql = """
        SELECT part, record FROM progress
        WHERE session = ? AND part IN ('counts', 'agent', 'active')
    """
    parts = {name: orjson.loads(record) for name, record in connection.execute(sql, (key,))}
    if not parts and (head or session.get("execution_id")):
        parts = _progress_from_journal(connection, key, session, head)
    if agent := parts.get("agent"):
        agent["contact"] = "detached" if agent["detached"] else "live"
        agent["placement"] = {
            name: agent[name] for name in ("runtime", "environment", "host", "job_id")
        }
        agent["placement"]["is_independent"] = session["machine"] is not None
    if active := parts.get("active"):
        parts["active"] = {"deadline": active["deadline"], **_phase(active, head)}
    sql = "INSERT INTO progress VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET record = excluded.record"
    connection.executemany(sql, [(key, name, orjson.dumps(part)) for name, part in parts.items()])


def _phase(active: Json, turn: Json) -> Json:
    if active.get("command"):
        process = {
            "execution_id": active["command_execution"],
            "runtime": active["command_runtime"],
        }
        return {
            "phase": "Checking" if turn["checking"] else "SettingUp",
            "command": active["command"],
            "process": process if active["command_runs"] else None,
            "is_announced": active["command_told"],
        }
    if active.get("judging"):
        return {"phase": "Judging"}
    if not turn["info"]["started_at"]:
        return {"phase": "Starting"}
    return {
        "phase": "Prompted",
        "is_first_in_conversation": active.get("first_in_conversation", False),
        "clears_conversation": active.get("clears_conversation", False),
    }


def _progress_from_journal(
    connection: sqlite3.Connection, key: int, session: Json, head: Json
) -> Json:
    """Format 1 stored no progress. Its journal tells enough to close what a crash left open."""
    parts: Json = {"calls": {}, "active": {"deadline": 1e18}} if head else {}
    since = session["execution_seq"] if session["execution_id"] else head["info"]["first_seq"]
    sql = """
        SELECT body FROM events WHERE place > ? AND place < ?
        AND type IN ('tool.updated', 'permission.requested', 'permission.resolved') ORDER BY place
    """
    for (body,) in connection.execute(sql, ((key << SEQ_BITS) + since, (key + 1) << SEQ_BITS)):
        event = orjson.loads(body)
        if event["type"] == "permission.requested":
            parts[f"request {event['permission_id']}"] = {"asked": {"request": event}}
        elif event["type"] == "permission.resolved":
            parts.pop(f"request {event['permission_id']}", None)
        elif head and event["turn_id"] == head["info"]["id"]:
            parts["calls"][event["tool_call_id"]] = event["title"]
            if event["status"] in ("completed", "failed", "cancelled"):
                del parts["calls"][event["tool_call_id"]]
    return parts


def _run_script(script: str, connection: sqlite3.Connection) -> None:
    for statement in script.split(";"):  # `executescript` would commit first.
        connection.execute(statement)


MIGRATIONS: tuple[Callable[[sqlite3.Connection], None], ...] = (
    partial(_run_script, _TO_FORMAT_1),
    partial(_run_script, _TO_FORMAT_2),
    _to_format_3,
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


def migrate(connection: sqlite3.Connection, version: int) -> None:
    """Bring a store of this format up to date.

    The steps and the new number are one transaction, so a migration that is killed, or that runs
    out of disk, leaves the old format whole.
    """
    if version < FORMAT_VERSION:
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            for step in MIGRATIONS[version:]:
                step(connection)
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
