"""The `progress` table: all that the next boot needs to go on in the middle of a turn.

A state is stored as named parts, so that a frame rewrites only what it has changed: mostly the
counts. A boot's own clock ends with it, so a deadline is stored as the seconds that were left, with
the time at which they were.
"""

from collections.abc import Callable, Iterable, Iterator
from math import inf
from typing import get_args

import attrs
import orjson

from kandev_trio.protocol import codec, link
from kandev_trio.protocol.packets import Command
from kandev_trio.protocol.records import PromptRecord, TurnRecord
from kandev_trio.protocol.values import Json, evolve
from kandev_trio.session.draft import Context, Draft
from kandev_trio.session.state import Active, AgentState, LastDenial, Pending, Phase, State
from kandev_trio.storage.store import Row, Transaction

_COUNTS = ("frames_stored", "commands_sent", "stored_bytes", "calls_completed", "stalled")
_DEADLINES = ("deadline", "cap_deadline", "abort_at", "deny_at")
_PHASES = {phase.__name__: phase for phase in get_args(Phase)}
_NEVER = 1e18  # JSON has no infinity.
_PUT = "INSERT INTO progress VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET record = excluded.record"
_DELETE = "DELETE FROM progress WHERE session = ? AND part = ?"


def save(transaction: Transaction, key: int, draft: Draft) -> None:
    """Write the parts that the draft has changed. A session at rest has no rows."""
    before, after = draft.before, draft.state
    if not _is_under_way(after):
        if _is_under_way(before):
            transaction.write("DELETE FROM progress WHERE session = ?", (key,))
        return
    with_requests = after.requests is not before.requests
    old = dict(_parts(before, with_requests)) if _is_under_way(before) else {}
    new = dict(_parts(after, with_requests))
    # Most parts are the same object as before, and that is much quicker to tell than equality.
    changed = [
        name for name in new if old.get(name) is not new[name] and old.get(name) != new[name]
    ]
    if changed:
        rows = [(key, name, _encode(new[name], draft.context)) for name in changed]
        transaction.write(_PUT, *rows)
    if gone := old.keys() - new.keys():
        transaction.write(_DELETE, *[(key, name) for name in gone])


def restore(
    state: State, rows: Iterable[Row], prompt_of: Callable[[TurnRecord], PromptRecord], now: Context
) -> State:
    """The state with its stored parts."""
    state, requests = attrs.evolve(state, quiet_since=now.clock), {}
    for name, record in rows:
        match name.split(" ", 1):
            case ["counts"]:
                state = attrs.evolve(state, **orjson.loads(record))
            case ["calls"]:
                state.open_calls = orjson.loads(record)
            case ["denial"]:
                state.last_denial = codec.decode(record, LastDenial)
            case ["agent"]:
                state.agent = codec.structure(_decode(record, now), AgentState)
            case ["active"]:
                fields = _decode(record, now)
                phase_class, deadline = _PHASES[fields.pop("phase")], fields.pop("deadline")
                phase = codec.structure(fields, phase_class)
                state.active = Active(
                    prompt=prompt_of(state.queue[0]), phase=phase, deadline=deadline
                )
            case ["request", permission_id]:
                requests[permission_id] = codec.structure(_decode(record, now), Pending)
            case ["command", number]:
                (message,) = link.read_frame(record)
                assert isinstance(message, link.Message)
                state.unconfirmed += (Command(int(number), message),)
    return attrs.evolve(state, requests=requests, retry_waits=state.waiting_retry is not None)


def _is_under_way(state: State) -> bool:
    return bool(state.queue or state.agent or state.requests)


def _parts(state: State, with_requests: bool) -> Iterator[tuple[str, object]]:
    yield "counts", {name: getattr(state, name) for name in _COUNTS}
    if state.open_calls:
        yield "calls", state.open_calls
    if state.last_denial:
        yield "denial", state.last_denial
    if state.agent:
        yield "agent", state.agent
    if state.active:
        yield "active", state.active
    for command in state.unconfirmed:
        yield f"command {command.number}", command.message
    if with_requests:
        for permission_id, pending in state.requests.items():
            yield f"request {permission_id}", pending


def _encode(part: object, now: Context) -> bytes:
    match part:
        case link.Message():
            return link.to_line(part)
        case AgentState():  # Its table in `config.toml` may hold keys.
            fields = codec.to_json(evolve(part, agent=evolve(part.agent, env={}, default_env={})))
        case Active(phase=phase):  # The prompt has a table of its own.
            fields = {
                "phase": type(phase).__name__,
                "deadline": part.deadline,
                **codec.to_json(phase),
            }
        case Pending():
            fields = codec.to_json(part)
        case _:
            return codec.encode(part)
    for name in fields.keys() & _DEADLINES:
        is_set = fields[name] not in (None, inf)
        fields[name] = fields[name] - now.clock if is_set else _NEVER
    return orjson.dumps(fields | {"saved_at": (now.uptime, now.wall)})


def _decode(record: bytes, now: Context) -> Json:
    fields = orjson.loads(record)
    uptime, wall = fields.pop("saved_at")
    # The wall clock may have been set meanwhile, so it counts only if the computer has restarted.
    elapsed = now.uptime - uptime if now.uptime >= uptime else max(0, now.wall - wall)
    for name in fields.keys() & _DEADLINES:
        fields[name] = fields[name] + now.clock - elapsed if fields[name] < _NEVER else inf
    return fields
