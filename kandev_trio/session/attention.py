"""What a session needs from a person. `ls`, `show` and the console all show this one judgement."""

from kandev_trio.protocol.info import SessionInfo, TurnInfo
from kandev_trio.protocol.outcome import Outcome, Reason, SessionState


def passed_its_checks(turn: TurnInfo) -> bool:
    """Whether it had an `until` or an output schema, and met all that it had."""
    return turn.check_passed or (turn.output_fits and turn.reason == "end_turn")


def all_denied(turn: TurnInfo) -> bool:
    """Whether it asked for something and was allowed nothing, unless its check passed anyway."""
    return turn.permissions_denied > 0 and not (turn.permissions_allowed or passed_its_checks(turn))


def attention(session: SessionInfo) -> str | None:
    """The code of what it needs most, or None. The first that holds wins."""
    last = session.last_turn if session.state is SessionState.IDLE else None
    if last and last.outcome is Outcome.CANCELLED and last.reason == "user":
        last = None  # The person knows.
    is_stopped = session.state is SessionState.STOPPED
    needs = {
        "approval": session.pending_permissions,
        "failed": session.state is SessionState.FAILED,
        Reason.BUDGET: is_stopped and session.at_cap,
        Reason.CHECK_FAILED: session.failed_check,
        "stopped": is_stopped,
        "missed_approval": session.missed_permissions,
        "stalled": session.stalled,
        "denied": last and all_denied(last),
        "ended_early": last and last.reason != "end_turn",
        "empty_answer": last and last.empty_answer and not passed_its_checks(last),
    }
    return next((code for code, holds in needs.items() if holds), None)
