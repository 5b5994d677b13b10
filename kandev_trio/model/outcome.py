"""How a turn ends, and what follows. Only `decide` and `after_turn` say so."""

from enum import StrEnum

from kandev_trio.model.values import value

BACKEND_SHUTDOWN = "backend_shutdown"
BACKEND_CRASH = "backend_crash"
AGENTCTL_EXITED = "agentctl_exited"
EARLIER_TURN_FAILED = "earlier_turn_failed"


class Outcome(StrEnum):
    """How a turn ended. Each member equals its name in lower case, such as `"stopped"`.

    Attributes:
        COMPLETED: The agent answered. The reason is its stop reason, such as `end_turn`.
        CANCELLED: A person, the turn's timeout or the agent itself called it off.
        STOPPED: It was interrupted by something that is not its fault, and can be resumed.
        FAILED: The agent, its provider or the supervisor had an error.
    """

    COMPLETED = "completed"
    CANCELLED = "cancelled"
    STOPPED = "stopped"
    FAILED = "failed"


class SessionState(StrEnum):
    """Where a session stands. Each member equals its name in lower case, such as `"idle"`.

    Attributes:
        IDLE: Nothing is queued, and nothing waits to be resumed.
        RUNNING: A turn is queued or running.
        STOPPED: Its last run of turns was interrupted, and `resume` takes it up.
        FAILED: Its last run of turns ended at a failure, and `resume` takes it up.
    """

    IDLE = "idle"
    RUNNING = "running"
    STOPPED = "stopped"
    FAILED = "failed"


@value
class Facts:
    """What was known at the moment when a turn's end was observed."""

    answer: str | None = None
    """The agent's stop reason. None if it sent an error, even in disguise, or nothing."""
    cancel: str | None = None
    """`user` or `timeout`, if one came before shutdown."""
    shutting_down: bool = False
    found_open_at_boot: bool = False
    left_unsent_by: str | None = None
    """For a turn that never reached the agent: `earlier_turn_failed` or `agentctl_exited`."""


def decide(facts: Facts) -> tuple[Outcome, str | None]:
    """Return the outcome and its reason. A failure's reason is the classifier's to give.

    Our own intent outranks the agent's answer, because real agents that are being stopped
    answer `end_turn`, an error, or nothing at all.
    """
    if facts.cancel:
        return Outcome.CANCELLED, facts.cancel
    if facts.shutting_down:
        return Outcome.STOPPED, BACKEND_SHUTDOWN
    if facts.answer not in (None, "cancelled"):
        return Outcome.COMPLETED, facts.answer
    if facts.found_open_at_boot:
        return Outcome.STOPPED, BACKEND_CRASH
    if facts.left_unsent_by:
        return Outcome.STOPPED, facts.left_unsent_by
    if facts.answer == "cancelled":
        return Outcome.CANCELLED, "agent"
    return Outcome.FAILED, None


@value
class StopQueue:
    """The turns that wait behind an ended one end too, unsent."""

    left_unsent_by: str


def after_turn(outcome: Outcome, reason: str) -> StopQueue | None:
    """What becomes of the queue once a turn has ended. None: it goes on.

    A queued prompt builds on the one before it, so it must not be sent after a failure.
    """
    if outcome is Outcome.FAILED:
        return StopQueue(
            left_unsent_by=reason if reason == AGENTCTL_EXITED else EARLIER_TURN_FAILED
        )
    return None
