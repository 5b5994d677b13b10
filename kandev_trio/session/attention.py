"""What a session needs from a person. `ls`, `show` and the console all show this one judgement."""

from enum import StrEnum, auto

from kandev_trio.protocol.info import SessionInfo, TurnInfo
from kandev_trio.protocol.merges import WorkStatus
from kandev_trio.protocol.outcome import BROKEN_OFF, FAILED_CHECKS, Outcome, Reason, SessionState


class Attention(StrEnum):
    """The values of a session's `attention`, the most urgent first."""

    APPROVAL = auto()
    FAILED = auto()
    BUDGET = auto()
    MERGE_FAILED = auto()
    CHECK_FAILED = auto()
    STOPPED = auto()
    UNFINISHED = auto()
    MISSED_APPROVAL = auto()
    LOOPING = auto()
    STALLED = auto()
    DENIED = auto()
    ENDED_EARLY = auto()
    NO_CHANGES = auto()
    EMPTY_ANSWER = auto()


_WORDS: dict[str, str] = {
    Attention.APPROVAL: "needs approval",
    Attention.DENIED: "permission denied",
    Attention.BUDGET: "cap reached",
}


def in_words(need: str) -> str:
    return _WORDS.get(need, need.replace("_", " "))


def passed_its_checks(turn: TurnInfo) -> bool:
    """Whether the turn had an `until` or an output schema, and met all that it had."""
    return turn.check_passed or (turn.output_fits and turn.reason == Reason.END_TURN)


def all_denied(turn: TurnInfo) -> bool:
    """Whether the turn asked for something and was allowed nothing, and no check vouches for it."""
    return turn.permissions_denied > 0 and not (turn.permissions_allowed or passed_its_checks(turn))


def last_prompted(session: SessionInfo) -> TurnInfo | None:
    """The last turn of its latest prompt. A later merge changes nothing about that."""
    last = session.last_turn
    return session.held_up_by or session.before_merge or (None if last and last.merge else last)


def has_changed_nothing(session: SessionInfo) -> bool:
    return session.work is not None and session.work.status == WorkStatus.NONE


def is_ready_to_merge(session: SessionInfo) -> bool:
    has_passed = session.work is not None and session.work.status == WorkStatus.PASSED
    return has_passed and not (session.open_turns or session.unfinished)


def merge_warning(need: str | None) -> str | None:
    """What to tell whoever merges a session that has this `attention`."""
    if need is None or need == Attention.MERGE_FAILED:
        return None
    why = "a prompt is not done" if need == Attention.UNFINISHED else in_words(need)
    return f"its work may be unfinished: {why}"


def was_given_up(session: SessionInfo) -> bool:
    """Whether the person has cancelled its last turn, or the work that this left undone."""
    last = last_prompted(session)
    if last is None or session.state is not SessionState.IDLE or session.failed_check:
        return False
    is_cancelled = last.outcome is Outcome.CANCELLED and last.reason == Reason.USER
    return is_cancelled or last.outcome in BROKEN_OFF or last.reason in FAILED_CHECKS


def attention(session: SessionInfo, *, stopped_at_cap: bool = False) -> str | None:
    """The most urgent `Attention` that applies, as the plain text that `SessionInfo` holds.

    `stopped_at_cap` says that a cap has stopped its agent between turns.
    """
    # Whoever gave the work up knows that it ended early.
    is_news = session.state is SessionState.IDLE and not was_given_up(session)
    last = last_prompted(session) if is_news else None
    is_stopped = session.state is SessionState.STOPPED
    applies = {
        Attention.APPROVAL: session.pending_permissions,
        Attention.FAILED: session.state is SessionState.FAILED,
        Attention.BUDGET: (is_stopped or stopped_at_cap) and session.at_cap,
        Attention.MERGE_FAILED: session.merge_failed,
        Attention.CHECK_FAILED: session.failed_check,
        Attention.STOPPED: is_stopped,
        Attention.UNFINISHED: session.unfinished and not session.open_turns,
        Attention.MISSED_APPROVAL: session.missed_permissions,
        Attention.LOOPING: session.looping or (last and last.looping and not last.check_passed),
        Attention.STALLED: session.stalled,
        Attention.DENIED: last and all_denied(last),
        Attention.ENDED_EARLY: last and last.reason != Reason.END_TURN,
        Attention.NO_CHANGES: last and last.check_passed and has_changed_nothing(session),
        Attention.EMPTY_ANSWER: last and last.empty_answer and not passed_its_checks(last),
    }
    return next((each.value for each, holds in applies.items() if holds), None)
