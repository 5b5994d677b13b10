"""One session's rows: it turns them into a `State`, and a `Draft` into writes."""

from collections.abc import Iterable

from kandev_trio.protocol import codec
from kandev_trio.protocol.records import PromptRecord, SessionRecord, TurnRecord
from kandev_trio.protocol.values import evolve
from kandev_trio.session.draft import Context, Draft
from kandev_trio.session.state import State
from kandev_trio.storage import progress
from kandev_trio.storage.journal import Journal
from kandev_trio.storage.store import Store, Transaction

_FOLLOWS = "json_extract(CAST(record AS TEXT), '$.info.follows')"
_MERGE = "json_extract(CAST(record AS TEXT), '$.chain.merge')"


class Repository:
    """Reads and writes one session. Queries see only commits: see `Store.caught_up`."""

    def __init__(self, store: Store, key: int, session_id: str) -> None:
        self.journal = Journal(store, key, session_id)
        self._store = store
        self._key = key

    def load(self, record: SessionRecord, now: Context) -> State:
        """The session as it is stored. Anything that is open was left so by an earlier boot."""
        state = State(
            record=record,
            last_seq=self.journal.last_seq,
            last_turn=self._last_turn(),
            queue=_in_place_order(self._turns("AND outcome IS NULL")),
            interrupted=_in_place_order(self._turns("AND awaits_resume")),
        )
        state.last_prompted = state.last_turn
        if state.last_turn and state.last_turn.chain.merge:
            latest = "ORDER BY ifnull(chain, number) DESC, number DESC LIMIT 1"
            state.last_prompted = next(iter(self._turns(f"AND {_MERGE} IS NULL {latest}")), None)
        sql = "SELECT part, record FROM progress WHERE session = ? ORDER BY rowid"
        return progress.restore(state, self._store.query(sql, self._key), self.prompt_of, now)

    def insert(self, transaction: Transaction, record: SessionRecord) -> None:
        row = (self._key, record.id, record.name, codec.encode(record))
        transaction.write("INSERT INTO sessions VALUES (?, ?, ?, NULL, ?)", row)

    def save(self, transaction: Transaction, draft: Draft) -> None:
        """Write all that the draft has changed."""
        if (record := draft.state.record) is not draft.before.record:
            sql = "UPDATE sessions SET name = ?, execution_id = ?, record = ? WHERE key = ?"
            name = record.id if record.archived else record.name
            transaction.write(sql, (name, record.execution_id, codec.encode(record), self._key))
        for turn in draft.turns.values():
            if prompt := draft.prompts.get(turn.number):
                self._insert_turn(transaction, turn, prompt)
            sql = "UPDATE turns SET outcome = ?, awaits_resume = ?, record = ? WHERE number = ?"
            row = (turn.info.outcome, turn.awaits_resume, codec.encode(turn), turn.number)
            transaction.write(sql, row)
        progress.save(transaction, self._key, draft)
        if draft.appended:
            self.journal.append(transaction, draft.appended, draft.context.at)

    def delete(self, transaction: Transaction) -> None:
        """Make the session gone, in a write of constant size. The rest is left to `Reclaimer`."""
        transaction.write("INSERT INTO removed_sessions VALUES (?)", (self._key,))
        transaction.write("DELETE FROM sessions WHERE key = ?", (self._key,))

    def prompt_of(self, turn: TurnRecord) -> PromptRecord:
        """The turn's whole prompt, with its attachments."""
        prompt = self._prompt(turn.number)
        if prompt.attachments_from is None:
            return prompt
        return evolve(prompt, attachments=self._prompt(prompt.attachments_from).attachments)

    def find_turn(self, turn_id: str) -> TurnRecord | None:
        return next(iter(self._turns("AND id = ?", turn_id)), None)

    def turn_of_request(self, request_id: str) -> TurnRecord | None:
        return next(iter(self._turns("AND request_id = ?", request_id)), None)

    def turn_joined_by(self, request_id: str) -> TurnRecord | None:
        """The follow-up that sends this interruption's words behind an earlier one's."""
        ids = "SELECT value FROM json_each(CAST(record AS TEXT), '$.joined_request_ids')"
        return next(iter(self._turns(f"AND chain NOT NULL AND ? IN ({ids})", request_id)), None)

    def resumption_of(self, turn: TurnRecord) -> TurnRecord | None:
        """The turn that a resume has queued to go on from this one."""
        clause = f"AND chain IS NULL AND number > ? AND {_FOLLOWS} = ? LIMIT 1"
        return next(iter(self._turns(clause, turn.number, turn.id)), None)

    def latest_prompt(self) -> TurnRecord | None:
        """The first turn of the latest prompt. Neither a resume nor a merge is a prompt."""
        clause = f"AND chain IS NULL AND {_FOLLOWS} IS NULL AND {_MERGE} IS NULL"
        return next(iter(self._turns(f"{clause} ORDER BY number DESC LIMIT 1")), None)

    def latest_turns(self, count: int) -> tuple[TurnRecord, ...]:
        """The latest turns, oldest first."""
        return self._turns("ORDER BY number DESC LIMIT ?", count)[::-1]

    def count_turns(self) -> int:
        ((count,),) = self._store.query("SELECT count(*) FROM turns WHERE session = ?", self._key)
        return int(count)

    def _insert_turn(
        self, transaction: Transaction, turn: TurnRecord, prompt: PromptRecord
    ) -> None:
        row = (turn.number, turn.id, self._key, turn.run, turn.request_id, turn.chain.first_turn)
        transaction.write("INSERT INTO turns VALUES (?, ?, ?, ?, NULL, '', ?, ?, 0)", row)
        if prompt.attachments_from:
            prompt = evolve(prompt, attachments=())
        transaction.write("INSERT INTO prompts VALUES (?, ?)", (turn.number, codec.encode(prompt)))

    def _prompt(self, number: int) -> PromptRecord:
        ((record,),) = self._store.query("SELECT record FROM prompts WHERE turn = ?", number)
        return codec.decode(record, PromptRecord)

    def _last_turn(self) -> TurnRecord | None:
        """The last turn of the last chain, which need not be the one that was queued last."""
        first = next(iter(self._turns("AND chain IS NULL ORDER BY number DESC LIMIT 1")), None)
        if first is None or not first.info.followed_by:
            return first
        return self._turns("AND chain = ? ORDER BY number DESC LIMIT 1", first.number)[0]

    def _turns(self, clause: str, *params: object) -> tuple[TurnRecord, ...]:
        sql = f"SELECT record FROM turns WHERE session = ? {clause}"
        rows = self._store.query(sql, self._key, *params)
        return tuple(codec.decode(record, TurnRecord) for (record,) in rows)


def _in_place_order(turns: Iterable[TurnRecord]) -> tuple[TurnRecord, ...]:
    # Not in SQL, where an order would draw SQLite off its small partial indexes.
    return tuple(sorted(turns, key=lambda turn: turn.place))
