"""The migration from format 2 to 3, in which settings, a chain and a phase each became one value.

It works on plain JSON, because the classes in `protocol.records` follow the newest format and this
step must never change. Format 2 rewrote a record only when it changed it, so any record here may
still be of format 1, and lack the fields that came later. Fields that format 3 has dropped can
stay where they are: readers ignore what they do not know.
"""

import sqlite3

import orjson

from kandev_trio.protocol.values import Json

_SEQ_BITS = 40
_NEVER = 1e18
_SETTINGS = (
    "permissions",
    "model",
    "mode",
    "agent_options",
    "instructions",
    "retry_for",
    "max_cost",
    "max_tokens",
    "allow",
    "deny",
    "machine",
    "mcp_servers",
)
_CONVERSATION = {
    "id": "conversation_id",
    "is_empty": "conversation_is_empty",
    "known_as": "known_as",
    "instructions_given": "instructions_given",
    "cost": "cost",
}
# Format 2's deadlines are times on the wall clock: that is, what was left when it showed 0.
_SAVED_AT = {"saved_at": [_NEVER, 0]}
_GOAL = ("until", "output", "max_attempts", "timeout")
_MOVED_FROM_PROMPT = (*_GOAL, "checks_made", "crashes", "check_only")
# The earlier formats did not record what a prompt of ours was for. Only its start tells.
_CONTINUATION = (
    "Your work on the request below was interrupted. Check what has been done already, "
    "then continue from there.\n\nThe request was:\n\n"
)
_PURPOSES = {
    "The work is not done yet: its check ": "the agent is given the failed check",
    "Your last message is not the JSON ": "the agent is told what is wrong with its output",
    "Run the check again: ": "the check runs again",
}
_KNOWN_AS = {
    "claude": "@agentclientprotocol/claude-agent-acp",
    "codex": "@agentclientprotocol/codex-acp",
    "gemini": "gemini-cli",
    "opencode": "OpenCode",
}


def migrate(connection: sqlite3.Connection) -> None:
    """Rewrite every session and turn, and the progress of those that were left open."""
    connection.execute("ALTER TABLE turns ADD COLUMN awaits_resume INTEGER NOT NULL DEFAULT 0")
    # No agentctl that these messages were for speaks our version of the link.
    connection.execute("DELETE FROM progress WHERE part LIKE 'command %'")
    for key, record in connection.execute("SELECT key, record FROM sessions").fetchall():
        session = orjson.loads(record)
        _convert_progress(connection, key, session)
        _convert_session(session)
        session["task"] = _latest_task(connection, key)
        session["check"] = _latest_check(connection, key)
        session["work"] = {} if session["worktree"] else None  # A boot measures it.
        _mark_interrupted(connection, key, session.get("failed_check"))
        update = "UPDATE sessions SET record = ? WHERE key = ?"
        connection.execute(update, (orjson.dumps(session), key))

    # A prompt may have megabytes of attachments, so SQLite picks out the few fields that move.
    paths = ", ".join(f"'$.{name}'" for name in _MOVED_FROM_PROMPT)
    select = f"""
        SELECT turns.record, awaits_resume, json_extract(CAST(prompts.record AS TEXT), {paths})
        FROM turns JOIN prompts ON turn = number WHERE number = ?
    """
    for (number,) in connection.execute("SELECT number FROM turns").fetchall():
        record, awaits_resume, moved = connection.execute(select, (number,)).fetchone()
        turn = orjson.loads(record) | {"awaits_resume": bool(awaits_resume)}
        _convert_turn(turn, dict(zip(_MOVED_FROM_PROMPT, orjson.loads(moved), strict=True)))
        _record_purpose(connection, number, turn)
        update = "UPDATE turns SET record = ? WHERE number = ?"
        connection.execute(update, (orjson.dumps(turn), number))
    connection.execute("DROP INDEX broken_turns")
    connection.execute("CREATE INDEX turns_to_resume ON turns (session) WHERE awaits_resume")


def _latest_task(connection: sqlite3.Connection, key: int) -> str | None:
    select = "SELECT record FROM turns WHERE session = ? AND chain IS NULL ORDER BY number DESC"
    for (record,) in connection.execute(select, (key,)):
        info = orjson.loads(record)["info"]
        if info.get("cause", "prompt") == "prompt" and not info.get("continuation"):
            return str(info["prompt"])[:500]
    return None


def _latest_check(connection: sqlite3.Connection, key: int) -> str | None:
    select = """
        SELECT json_extract(CAST(prompts.record AS TEXT), '$.until') AS until
        FROM turns JOIN prompts ON turn = number
        WHERE session = ? AND until IS NOT NULL ORDER BY number DESC LIMIT 1
    """
    row = connection.execute(select, (key,)).fetchone()
    return str(row[0]) if row else None


def _mark_interrupted(connection: sqlite3.Connection, key: int, failed_check: str | None) -> None:
    """Format 2 resumed only the last run's broken chains, and its failed check."""
    update = """
        UPDATE turns SET awaits_resume = 1
        WHERE session = ?1 AND outcome IN ('failed', 'stopped')
        AND run = (SELECT run FROM turns WHERE session = ?1 ORDER BY number DESC LIMIT 1)
        AND json_extract(CAST(record AS TEXT), '$.info.followed_by') IS NULL
    """
    connection.execute(update, (key,))
    connection.execute("UPDATE turns SET awaits_resume = 1 WHERE id = ?", (failed_check,))


def _convert_session(session: Json) -> None:
    session["settings"] = {name: session.pop(name) for name in _SETTINGS if name in session}
    # The rest fills in what format 1 did not record.
    session.setdefault("cost", {"reading": session.pop("cost_counter", 0)})
    if not (session.get("known_as") or session["command"]):
        session["known_as"] = _KNOWN_AS.get(session["agent"])
    if (worktree := session["worktree"]) and not worktree.get("git_dir"):
        worktree["git_dir"] = worktree["repository"]  # Git finds the real one from there.
    moved = {new: old for new, old in _CONVERSATION.items() if old in session}
    session["conversation"] = {new: session.pop(old) for new, old in moved.items()}
    usage = session.get("usage", {})
    session["conversation"]["meter"] = {
        "has_cost": usage.get("cost") is not None,
        "has_tokens": (usage.get("input_tokens"), usage.get("output_tokens")) != (None, None),
    }


def _convert_turn(turn: Json, prompt: Json) -> None:
    retry = turn.get("retry") or {}
    if feedback := turn.get("feedback"):
        turn["feedback"] = {"text": feedback}
    turn["kind"] = "check" if prompt["check_only"] else "prompt"
    turn["chain"] = {
        "goal": {name: prompt[name] for name in _GOAL if prompt[name] is not None},
        "attempts": {
            "checks": prompt["checks_made"] or 0,
            "retries": retry.get("attempt", 0),
            "unexplained": retry.get("unexplained", 0),
            "crashes": prompt["crashes"] or 0,
        },
        "verdict": _verdict(turn),
        "output_problem": turn.get("output_problem") or "",
        "first_turn": turn.get("chain"),
    }


def _record_purpose(connection: sqlite3.Connection, number: int, turn: Json) -> None:
    info = turn["info"]
    cause, continues = info.get("cause", "prompt"), info.get("continuation", False)
    if cause in ("prompt", "feedback") and not continues:
        return
    words = info["prompt"].removeprefix(_CONTINUATION)
    own = next((what for start, what in _PURPOSES.items() if words.startswith(start)), None)
    purpose = own or ("the agent is asked to continue" if continues else None)
    turn["has_our_words"] = purpose is not None
    info["purpose"] = purpose = "the agent is asked to try again" if cause == "retry" else purpose
    if continues and not own:
        info.setdefault("task", words)
    patched = "CAST(json_patch(CAST({} AS TEXT), ?) AS BLOB)"
    if own:
        update = f"UPDATE prompts SET record = {patched.format('record')} WHERE turn = ?"
        connection.execute(update, (orjson.dumps({"purpose": own}).decode(), number))
    if purpose:
        place = f"(SELECT session << {_SEQ_BITS} FROM turns WHERE number = ?) + ?"
        update = f"UPDATE events SET body = {patched.format('body')} WHERE place = {place}"
        fields = orjson.dumps({"purpose": purpose, "task": info.get("task")}).decode()
        connection.execute(update, (fields, number, info["first_seq"]))


def _verdict(turn: Json) -> str:
    info = turn["info"]
    if turn.get("output_problem"):
        return "invalid_output"
    if turn.get("checking") and not info.get("check_passed"):
        return "check_failed" if info["reason"] == "check_failed" else "unchecked"
    return "passed" if info.get("check_passed") or info.get("output_fits") else "unfinished"


def _convert_progress(connection: sqlite3.Connection, key: int, session: Json) -> None:
    """Convert enough for the next boot to replay what the agent said last, and close the turn."""
    select = """
        SELECT record FROM turns WHERE session = ? AND outcome IS NULL
        ORDER BY ifnull(chain, number)
    """
    row = connection.execute(select, (key,)).fetchone()
    head = orjson.loads(row[0]) if row else None
    rows = connection.execute("SELECT part, record FROM progress WHERE session = ?", (key,))
    parts = {name: orjson.loads(record) for name, record in rows}
    if not parts and (head or session["execution_id"]):
        parts = _parts_from_journal(connection, key, session, head)
    if agent := parts.get("agent"):
        agent["contact"] = "detached" if agent["detached"] else "live"
        placement = {name: agent[name] for name in ("runtime", "environment", "host", "job_id")}
        agent["placement"] = placement | {"is_independent": bool(session.get("machine"))}
    if active := parts.get("active"):
        parts["active"] = {"deadline": active["deadline"], **_phase(active, head)}
    if counts := parts.get("counts"):
        counts["calls_completed"] = int(counts.pop("made_progress", False))
    for name in parts.keys() - {"counts", "calls"}:
        parts[name] |= _SAVED_AT
    # Not `REPLACE`: the order of the rows is the order in which requests were made.
    put = "INSERT INTO progress VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET record = excluded.record"
    connection.executemany(put, [(key, name, orjson.dumps(part)) for name, part in parts.items()])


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
        "cap_deadline": active.get("cap_deadline", _NEVER),
    }


def _parts_from_journal(
    connection: sqlite3.Connection, key: int, session: Json, head: Json
) -> Json:
    """Format 1 stored no progress, so find the open tool calls and requests among the events."""
    parts: Json = {"calls": {}, "active": {"deadline": _NEVER}} if head else {}
    # An agent may ask for permission before `agent.started`, or between turns.
    since = session["execution_seq"] if session["execution_id"] else head["info"]["first_seq"]
    select = """
        SELECT body FROM events WHERE place > ? AND place < ?
        AND type IN ('tool.updated', 'permission.requested', 'permission.resolved') ORDER BY place
    """
    places = ((key << _SEQ_BITS) + since, (key + 1) << _SEQ_BITS)
    for (body,) in connection.execute(select, places):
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
