"""How a turn ends. `decide` is the only place that says so."""

from enum import StrEnum

from kandev_trio.model.values import value

BACKEND_SHUTDOWN = "backend_shutdown"
BACKEND_CRASH = "backend_crash"
AGENTCTL_EXITED = "agentctl_exited"
EARLIER_TURN_FAILED = "earlier_turn_failed"


class Outcome(StrEnum):
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    STOPPED = "stopped"
    FAILED = "failed"


class SessionState(StrEnum):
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


def session_state(*, busy: bool, broke_off: Outcome | None) -> SessionState:
    """`broke_off` is the outcome of the first turn of the last run that failed or was stopped."""
    if busy:
        return SessionState.RUNNING
    return SessionState(broke_off.value) if broke_off else SessionState.IDLE
