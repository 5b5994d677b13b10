"""How a turn or a chain has ended, and what its agent answered.

A chain's last turn says how it ended, but need not hold the answer: it may be a merge, a fix, or
only a check. What is past is read from the journal. What is still to come is collected in memory,
because the session may be removed as soon as the chain has ended.
"""

from kandev_trio.backend.boot import Boot
from kandev_trio.backend.live_session import LiveSession, OpenTurn
from kandev_trio.protocol.answer import Said
from kandev_trio.protocol.errors import InvalidRequest, KandevError
from kandev_trio.protocol.info import TurnInfo
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.records import TurnKind, TurnRecord
from kandev_trio.support.ending import Ending


class ChainEnding(Ending):
    """Moves from each turn to its follow-up in the commit that ends the turn.

    So it needs no task, and its `done` is set as early as the last turn's, also in a shutdown.
    """

    def __init__(self, session: LiveSession, *, text: bool, chain: bool) -> None:
        super().__init__()
        self._session = session
        self._wants_text = text
        self._wants_chain = chain
        self._watched: OpenTurn | None = None

    async def begin(self, turn: TurnRecord) -> None:
        """Read what has been said so far, and watch for the rest."""
        session, journal = self._session, self._session.repository.journal
        while True:
            turn = last_of_chain(session, turn) if self._wants_chain else turn
            open_turn = session.ending(turn.id, text=self._wants_text)
            collected_after = (open_turn and open_turn.text_after) or journal.last_seq
            if self._wants_text:
                self.said = await journal.said_in(turn, collected_after)
                await self._read_answer_before(turn)
            ended = open_turn.turn if open_turn else None
            if not (ended and ended.followed_by and self._wants_chain):
                break
            turn = find_turn(session, ended.followed_by)  # It has ended while we were reading.
        self._watch(turn, open_turn)

    def abandon(self) -> None:
        """Nobody waits for it any more."""
        if self._watched:
            self._watched.on_end.discard(self._on_end)

    async def _read_answer_before(self, turn: TurnRecord) -> None:
        """A merge and a check have no answer of their own. They go on from an earlier turn's."""
        earlier, journal = [], self._session.repository.journal
        while before := _turn_with_answer_for(turn):
            earlier.append(turn := find_turn(self._session, before))
        for each in reversed(earlier):
            self._take_answer(each.info, await journal.said_in(each, journal.last_seq))

    def _take_answer(self, turn: TurnInfo, said: Said) -> None:
        if self._wants_text and not turn.answer_in:
            self.answered, self.text = turn, said.text
            if not turn.only_checked:
                self.final_text = said.last_message

    def _watch(self, turn: TurnRecord, open_turn: OpenTurn | None) -> None:
        self._watched = open_turn
        if open_turn is None:
            self._go_on_from(turn.info)
        elif open_turn.done.is_set():
            self._on_end(open_turn)
        else:
            open_turn.on_end.add(self._on_end)

    def _on_end(self, ended: OpenTurn) -> None:
        try:
            self.said.extend(ended.said)
            self._go_on_from(ended.outcome())
        except KandevError as error:
            self.fail(error)

    def _go_on_from(self, turn: TurnInfo) -> None:
        self._take_answer(turn, self.said)
        self.said = Said()
        if turn.followed_by and self._wants_chain:
            follow_up = find_turn(self._session, turn.followed_by)
            self._watch(follow_up, self._session.ending(follow_up.id, text=self._wants_text))
        else:
            self.turn = turn
            self.done.set()


async def follow_chain(boot: Boot, turn: TurnInfo) -> Ending:
    """For a host program: the end of this turn's last follow-up."""
    session = boot.sessions.find(turn.session_id)
    boot.store.check()
    ending = ChainEnding(session, text=True, chain=True)
    await ending.begin(find_turn(session, turn.id))
    return ending


def find_turn(session: LiveSession, turn_id: str) -> TurnRecord:
    if turn := session.repository.find_turn(turn_id):
        return turn
    raise InvalidRequest(f"the session has no turn {turn_id!r}")


def last_of_chain(session: LiveSession, turn: TurnRecord) -> TurnRecord:
    """The turn's latest follow-up so far, or itself."""
    while turn.info.followed_by:
        turn = find_turn(session, turn.info.followed_by)
    return turn


def last_resumption(session: LiveSession, turn: TurnRecord) -> TurnRecord | None:
    """The turn by which this one's chain was last resumed, if it ever was."""
    found = None
    while (last := last_of_chain(session, found or turn)).info.outcome:
        was_done = last.info.reason == Reason.END_TURN
        if was_done or (resumption := session.repository.resumption_of(last)) is None:
            break
        found = resumption
    return found


def _turn_with_answer_for(turn: TurnRecord) -> str | None:
    return turn.info.answer_in or (turn.info.follows if turn.kind is TurnKind.CHECK else None)
