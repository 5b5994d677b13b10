"""The exit statuses."""

from kandev_trio.protocol.errors import (
    HomeLocked,
    InvalidRequest,
    KandevError,
    NoSuchSession,
    Unavailable,
)
from kandev_trio.protocol.info import SessionInfo, TurnInfo
from kandev_trio.protocol.outcome import (
    FAILED_CHECKS,
    Outcome,
    Reason,
)
from kandev_trio.session.attention import all_denied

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
        case Outcome.COMPLETED if turn.reason in FAILED_CHECKS:
            return CHECK_STILL_FAILS
        case Outcome.COMPLETED:
            return DONE if turn.reason == "end_turn" and not all_denied(turn) else ENDED_EARLY
        case Outcome.CANCELLED:
            return {"user": CANCELLED, "timeout": TIMED_OUT}.get(turn.reason or "", ENDED_EARLY)
        case Outcome.STOPPED:
            return AT_CAP if turn.reason == Reason.BUDGET else STOPPED
    return UNAVAILABLE if turn.reason == Reason.AGENTCTL_EXITED else FAILED


def for_session(session: SessionInfo) -> int:
    """For a session at rest. Its last turn may only have been stopped behind the one at fault."""
    needs = {Reason.CHECK_FAILED: CHECK_STILL_FAILS, Reason.BUDGET: AT_CAP}
    return needs.get(session.attention or "") or for_turn(session.last_turn)  # type: ignore  # FIXME
