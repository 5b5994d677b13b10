"""The `progress` table: all that the next boot needs to go on in the middle of a turn.

A state is stored as parts, so that a frame rewrites only what it has changed: mostly the counts.
Deadlines are stored as wall-clock times, since a boot's own clock ends with it.
"""

from collections.abc import Iterable, Iterator
from math import inf
from typing import Any

import attrs
import orjson

from kandev_trio.protocol import codec, link
from kandev_trio.protocol.packets import Command
from kandev_trio.protocol.records import PromptRecord
from kandev_trio.protocol.values import evolve
from kandev_trio.session.state import Active, AgentState, Pending, State
from kandev_trio.session.step import Context, Step
from kandev_trio.storage.store import Row, Transaction

_COUNTS = ("frames_stored", "commands_sent", "stored_bytes", "made_progress", "stalled")
_DEADLINES = {
    AgentState: ("abort_at",),
    Active: ("deadline", "cap_deadline"),
    Pending: ("deny_at",),
}
_NEVER = 1e18  # JSON has no infinity.
_PUT = "INSERT INTO progress VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET record = excluded.record"
_DELETE = "DELETE FROM progress WHERE session = ? AND part = ?"


def save(transaction: Transaction, key: int, step: Step) -> None:
    """Write the parts that the step has changed."""
    before, after = step.before, step.state
    if not _is_under_way(after):
        if _is_under_way(before):
            transaction.write("DELETE FROM progress WHERE session = ?", (key,))
        return
    with_requests = after.requests is not before.requests
    old = dict(_parts(before, with_requests)) if _is_under_way(before) else {}
    new = dict(_parts(after, with_requests))
    changed = [name for name, part in new.items() if old.get(name) is not part != old.get(name)]
    if changed:
        transaction.write(
            _PUT, *[(key, name, _encode(new[name], step.context)) for name in changed]
        )
    if gone := old.keys() - new.keys():
        transaction.write(_DELETE, *[(key, name) for name in gone])


def restore(state: State, rows: Iterable[Row], prompt: PromptRecord | None, now: Context) -> State:
    """The state with its stored parts. `prompt` is that of the head of its queue."""
    state, requests, shift = attrs.evolve(state, quiet_since=now.clock), {}, now.clock - now.wall
    for name, record in rows:
        match name.split(" ", 1):
            case ["counts"]:
                state = attrs.evolve(state, **orjson.loads(record))
            case ["calls"]:
                state.open_calls = orjson.loads(record)
            case ["agent"]:
                state.agent = _shifted(codec.decode(record, AgentState), shift)
            case ["active"]:
                active = _shifted(codec.decode(record, Active), shift)
                state.active = attrs.evolve(active, prompt=prompt)
            case ["request", permission_id]:
                requests[permission_id] = _shifted(codec.decode(record, Pending), shift)
            case ["command", number]:
                (message,) = link.read_frame(record)
                assert isinstance(message, link.Message)
                state.unconfirmed += (Command(int(number), message),)
    retry_waits = state.waiting_retry is not None
    return attrs.evolve(state, requests=requests, retry_waits=retry_waits)


def _is_under_way(state: State) -> bool:
    return bool(state.queue or state.agent)


def _parts(state: State, with_requests: bool) -> Iterator[tuple[str, object]]:
    yield "counts", {name: getattr(state, name) for name in _COUNTS}
    if state.open_calls:
        yield "calls", state.open_calls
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
            part = attrs.evolve(part, agent=evolve(part.agent, env={}, default_env={}))
        case Active():  # The prompt has a table of its own.
            part = attrs.evolve(part, prompt=PromptRecord(text=""))
    if type(part) in _DEADLINES:
        part = _shifted(part, now.wall - now.clock, never=_NEVER)
    return codec.encode(part)


def _shifted(part: Any, seconds: float, never: float = inf) -> Any:
    times = {name: getattr(part, name) for name in _DEADLINES[type(part)]}
    return attrs.evolve(
        part, **{name: at + seconds if at < _NEVER else never for name, at in times.items()}
    )
