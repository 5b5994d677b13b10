"""What a session needs from a person. `ls`, `show` and the console all show this one judgement."""

from collections.abc import Callable

from kandev_trio.model.info import SessionInfo, TurnInfo
from kandev_trio.model.outcome import Outcome, SessionState


def all_denied(turn: TurnInfo) -> bool:
    """Whether it asked for something, and was allowed nothing."""
    return turn.permissions_denied > 0 and turn.permissions_allowed == 0


def _last_turn(holds: Callable[[TurnInfo], bool]) -> Callable[[SessionInfo], bool]:
    def judge(session: SessionInfo) -> bool:
        turn = session.last_turn
        if turn is None or session.state is not SessionState.IDLE:
            return False
        by_a_person = turn.outcome is Outcome.CANCELLED and turn.reason == "user"
        return not by_a_person and holds(turn)

    return judge


# The first that holds wins.
_NEEDS: dict[str, Callable[[SessionInfo], object]] = {
    "approval": lambda session: session.pending_permissions,
    "failed": lambda session: session.state is SessionState.FAILED,
    "stopped": lambda session: session.state is SessionState.STOPPED,
    "missed_approval": lambda session: session.missed_permissions,
    "stalled": lambda session: session.stalled,
    "denied": _last_turn(all_denied),
    "ended_early": _last_turn(lambda turn: turn.reason != "end_turn"),
    "empty_answer": _last_turn(lambda turn: turn.empty_answer),
}


def attention(session: SessionInfo) -> str | None:
    """The code of what it needs most, or None."""
    return next((code for code, holds in _NEEDS.items() if holds(session)), None)
