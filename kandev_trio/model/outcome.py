"""How a turn ends. Only `decide` says so; `chains.after_turn` says what follows."""

from enum import StrEnum

from kandev_trio.model.values import value

BACKEND_SHUTDOWN = "backend_shutdown"
BACKEND_CRASH = "backend_crash"
AGENTCTL_EXITED = "agentctl_exited"
LEASE_EXPIRED = "lease_expired"
MACHINE_SHUTDOWN = "machine_shutdown"
EARLIER_TURN_FAILED = "earlier_turn_failed"
BUDGET = "budget"
CHECK_FAILED = "check_failed"
INVALID_OUTPUT = "invalid_output"
FAILED_CHECKS = (CHECK_FAILED, INVALID_OUTPUT)
FEEDBACK = "feedback"
RETRY_EXPIRED = "retry_expired"


class Outcome(StrEnum):
    """How a turn ended. Each member equals its name in lower case, such as `"stopped"`.

    Attributes:
        COMPLETED: The agent answered. The reason is its stop reason, such as `end_turn`.
        CANCELLED: A person, the turn's timeout or the agent itself cancelled it.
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
        STOPPED: Its last run of turns was interrupted, and `resume` continues it.
        FAILED: Its last run of turns ended at a failure, and `resume` continues it.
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
    """Why we interrupted it before any shutdown: `user`, `timeout`, `feedback`, `budget`."""
    shutting_down: bool = False
    found_open_at_boot: bool = False
    left_unsent_by: str | None = None
    """Why it cannot go on, by no fault of the agent's: such as `budget` or `lease_expired`."""


def decide(facts: Facts) -> tuple[Outcome, str | None]:
    """Return the outcome and its reason. A failure's reason is the classifier's to give.

    Our own intent outranks the agent's answer, because real agents that are being stopped
    answer `end_turn`, an error, or nothing at all.
    """
    if facts.cancel:
        return Outcome.STOPPED if facts.cancel == BUDGET else Outcome.CANCELLED, facts.cancel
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
