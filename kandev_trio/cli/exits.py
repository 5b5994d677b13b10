"""The exit statuses, and which one an error, a turn or a session gets. docs/cli.md lists them."""

from kandev_trio.protocol.errors import (
    HomeLocked,
    InvalidRequest,
    KandevError,
    NoSuchSession,
    Unavailable,
)
from kandev_trio.protocol.info import SessionInfo, TurnInfo
from kandev_trio.protocol.merges import Refusal
from kandev_trio.protocol.outcome import FAILED_CHECKS, Outcome, Reason, SessionState
from kandev_trio.session.attention import Attention, all_denied, has_changed_nothing, was_given_up

DONE = 0
FAILED = 1
BAD_USAGE = 2
TIMED_OUT = 3
NO_SUCH_SESSION = 4
ENDED_EARLY = 5
CHECK_STILL_FAILS = 6
AT_CAP = 7
UNAVAILABLE = 69
STOPPED = 75
CANCELLED = 130


def for_error(error: KandevError) -> int:
    if isinstance(error, (InvalidRequest, HomeLocked)):
        return BAD_USAGE
    if isinstance(error, NoSuchSession):
        return NO_SUCH_SESSION
    return UNAVAILABLE if isinstance(error, Unavailable) else FAILED


def for_turn(turn: TurnInfo | None) -> int:
    if turn is None:
        return DONE
    match turn.outcome:
        case Outcome.COMPLETED if turn.merge and turn.merge.refusal:
            has_failed = turn.merge.refusal in (Refusal.CHECK_FAILED, Refusal.PROTECTED)
            return CHECK_STILL_FAILS if has_failed else BAD_USAGE
        case Outcome.COMPLETED if turn.reason in FAILED_CHECKS:
            return CHECK_STILL_FAILS
        case Outcome.COMPLETED if turn.reason == Reason.END_TURN and not all_denied(turn):
            return DONE
        case Outcome.CANCELLED if turn.reason == Reason.USER:
            return CANCELLED
        case Outcome.CANCELLED if turn.reason == Reason.TIMEOUT:
            return TIMED_OUT
        case Outcome.COMPLETED | Outcome.CANCELLED:
            return ENDED_EARLY
        case Outcome.STOPPED:
            return AT_CAP if turn.reason == Reason.BUDGET else STOPPED
    return UNAVAILABLE if turn.reason == Reason.AGENTCTL_EXITED else FAILED


def for_session(session: SessionInfo) -> int:
    """For a session at rest. Its last turn may only have been stopped behind the one at fault."""
    if session.attention == Attention.CHECK_FAILED:
        return CHECK_STILL_FAILS
    if session.attention == Attention.BUDGET:
        return AT_CAP
    if was_given_up(session):
        return CANCELLED
    # A merge that a person has asked for leaves the last prompt's outcome standing.
    is_interrupted = session.state in (SessionState.FAILED, SessionState.STOPPED)
    earlier = for_turn(session.before_merge) if is_interrupted else DONE
    return earlier or for_turn(session.held_up_by or session.last_turn) or for_work(session)


def for_work(session: SessionInfo) -> int:
    """For a session whose turns went well: with `--merge`, changing nothing is a failure."""
    has_nothing = session.auto_merge and session.last_turn and has_changed_nothing(session)
    return CHECK_STILL_FAILS if has_nothing else DONE
