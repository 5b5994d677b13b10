"""One session's stored record: its row, its turns and its journal. The caller commits."""

import secrets
from collections.abc import Sequence
from typing import TypeVar

from kandev_trio.backend.storage.journal import Encoded, Journal, encoded
from kandev_trio.backend.storage.store import Store
from kandev_trio.model import codec
from kandev_trio.model.events import (
    FINAL_TOOL_STATUSES,
    AgentStarted,
    AgentStopped,
    Event,
    Failure,
    MessageChunk,
    ToolUpdated,
    TurnEnded,
    TurnQueued,
    TurnStarted,
    now,
)
from kandev_trio.model.info import TurnInfo
from kandev_trio.model.outcome import Outcome
from kandev_trio.model.prompts import PROMPT_PREVIEW_CHARACTERS
from kandev_trio.model.records import PromptRecord, SessionRecord, TurnRecord
from kandev_trio.model.values import evolve

E = TypeVar("E", bound=Event)

_BROKEN = (Outcome.FAILED, Outcome.STOPPED)


class Ledger:
    def __init__(self, store: Store, key: int, record: SessionRecord) -> None:
        self.key = key
        self.record = record
        self.journal = Journal(store, key, record.id)
        self._store = store
        self.last_turn = next(iter(self.latest_turns(1)), None)
        run = self.last_turn.run if self.last_turn else 0
        self.broken = self._turns(
            "AND run = ? AND outcome IN ('failed', 'stopped') ORDER BY +number", run
        )
        """The turns of the last run that failed or were stopped, in order."""

    @classmethod
    def create(cls, store: Store, record: SessionRecord) -> "Ledger":
        ((last_key,),) = store.query("SELECT max(key) FROM sessions")
        key = (last_key or 0) + 1
        row = (key, record.id, record.name, codec.encode(record))
        store.write("INSERT INTO sessions VALUES (?, ?, ?, NULL, ?)", row)
        return cls(store, key, record)

    def save(self) -> None:
        self.record.updated_at = self.journal.last_at or self.record.updated_at
        row = (self.record.execution_id, codec.encode(self.record), self.key)
        self._store.write("UPDATE sessions SET execution_id = ?, record = ? WHERE key = ?", row)

    def delete(self) -> None:
        self.journal.delete()
        for sql in (
            "DELETE FROM prompts WHERE turn IN (SELECT number FROM turns WHERE session = ?)",
            "DELETE FROM turns WHERE session = ?",
            "DELETE FROM sessions WHERE key = ?",
        ):
            self._store.write(sql, (self.key,))

    def append(self, events: Sequence[Encoded], turn: TurnRecord | None) -> str:
        if turn is None:
            return self.journal.append(events, None, None)
        return self.journal.append(events, turn.number, turn.info.id)

    def emit(self, event: E, turn: TurnRecord | None) -> E:
        """Return the event as its readers will see it."""
        seq, at = self.journal.next_seq, self.append([encoded(event)], turn)
        turn_id = turn.info.id if turn else None
        return evolve(event, seq=seq, session_id=self.record.id, turn_id=turn_id, at=at)

    def queue_turn(self, number: int, prompt: PromptRecord, *, new_run: bool) -> TurnRecord:
        run = self.last_turn.run if self.last_turn else 0
        if new_run:
            run, self.broken = run + 1, []
        info = TurnInfo(
            id=f"t_{secrets.token_hex(8)}",
            session_id=self.record.id,
            prompt=prompt.text[:PROMPT_PREVIEW_CHARACTERS],
            first_seq=self.journal.next_seq,
            queued_at=now(),
            continuation=prompt.continues is not None,
        )
        turn = self.last_turn = TurnRecord(number=number, run=run, info=info)
        row = (number, info.id, self.key, run, codec.encode(turn))
        self._store.write("INSERT INTO turns VALUES (?, ?, ?, ?, NULL, ?)", row)
        self._store.write("INSERT INTO prompts VALUES (?, ?)", (number, codec.encode(prompt)))
        names = tuple(attachment.uri for attachment in prompt.attachments)
        self.emit(TurnQueued(prompt=prompt.text, attachments=names), turn)
        return turn

    def start_turn(self, turn: TurnRecord, conversation_id: str) -> None:
        self.record.conversation_id = conversation_id
        turn.info = evolve(turn.info, started_at=self.emit(TurnStarted(), turn).at)
        self.save_turn(turn)
        self.save()

    def end_turn(
        self, turn: TurnRecord, outcome: Outcome, reason: str, error: Failure | None = None
    ) -> TurnEnded:
        end = self.emit(TurnEnded(outcome=outcome, reason=reason, error=error), turn)
        turn.info = evolve(turn.info, ended_at=end.at, outcome=outcome, reason=reason, error=error)
        if self.last_turn and self.last_turn.number == turn.number:
            self.last_turn = turn
        if outcome in _BROKEN:
            self.broken.append(turn)
        self.save_turn(turn)
        self.save()
        return end

    def save_turn(self, turn: TurnRecord) -> None:
        row = (turn.info.outcome, codec.encode(turn), turn.number)
        self._store.write("UPDATE turns SET outcome = ?, record = ? WHERE number = ?", row)

    def start_agent(self, event: AgentStarted, turn: TurnRecord | None) -> None:
        self.record.execution_id = event.execution_id
        self.record.execution_seq = self.journal.next_seq
        self.emit(event, turn)
        self.save()

    def stop_agent(self, reason: str) -> None:
        if execution_id := self.record.execution_id:
            self.record.execution_id = None
            self.emit(AgentStopped(execution_id=execution_id, reason=reason), None)
            self.save()

    def close_tool_calls(self, turn: TurnRecord) -> None:
        """For a turn whose end agentctl did not report, and whose calls it so did not close."""
        updates = self.journal.find(ToolUpdated, turn.info.first_seq, turn.number)
        for call_id, last in {update["tool_call_id"]: update for update in updates}.items():
            if last["status"] not in FINAL_TOOL_STATUSES:
                closing = ToolUpdated(tool_call_id=call_id, title=last["title"], status="cancelled")
                self.emit(closing, turn)

    def text_of(self, turn: TurnRecord) -> str:
        chunks = self.journal.find(MessageChunk, turn.info.first_seq, turn.number)
        return "".join([chunk["text"] for chunk in chunks])

    def prompt_of(self, turn: TurnRecord) -> PromptRecord:
        ((record,),) = self._store.query("SELECT record FROM prompts WHERE turn = ?", turn.number)
        return codec.decode(record, PromptRecord)

    def find_turn(self, turn_id: str) -> TurnRecord | None:
        return next(iter(self._turns("AND id = ?", turn_id)), None)

    def latest_turns(self, count: int) -> list[TurnRecord]:
        return self._turns("ORDER BY number DESC LIMIT ?", count)[::-1]

    def count_turns(self) -> int:
        ((count,),) = self._store.query("SELECT count(*) FROM turns WHERE session = ?", self.key)
        return int(count)

    def open_turns(self) -> list[TurnRecord]:
        return self._turns("AND outcome IS NULL ORDER BY +number")

    def _turns(self, clause: str, *params: object) -> list[TurnRecord]:
        # `ORDER BY +number` keeps SQLite on the small partial indexes, and off the whole history.
        sql = f"SELECT record FROM turns WHERE session = ? {clause}"
        rows = self._store.query(sql, self.key, *params)
        return [codec.decode(record, TurnRecord) for (record,) in rows]
