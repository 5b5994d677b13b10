"""The words in which the ends of turns and agents are stored, and sent to clients."""

from enum import StrEnum, auto


class Reason(StrEnum):
    """Our own reasons for which a turn ends, or an agent is stopped.

    The public `reason` fields are plain text, because an agent may give any stop reason.
    """

    # The turn completed.
    END_TURN = auto()
    REFUSAL = auto()
    CHECK_FAILED = auto()
    INVALID_OUTPUT = auto()
    MERGE_FAILED = auto()
    # Somebody cancelled it.
    USER = auto()
    AGENT = auto()
    TIMEOUT = auto()
    FEEDBACK = auto()
    # It was stopped, and can be resumed.
    BACKEND_SHUTDOWN = auto()
    BACKEND_CRASH = auto()
    AGENTCTL_EXITED = auto()
    LEASE_EXPIRED = auto()
    MACHINE_SHUTDOWN = auto()
    EARLIER_TURN_FAILED = auto()
    RETRY_EXPIRED = auto()
    BUDGET = auto()
    # Only an agent's process ends for these.
    AGENT_EXITED = auto()
    CANCEL_IGNORED = auto()
    FOLDER_RESTORED = auto()
    FRESH_CONVERSATION = auto()
    IDLE = auto()
    RUNTIME_REPLACED = auto()
    SESSION_REMOVED = auto()
    SETTINGS_CHANGED = auto()


AGENT_CANCELLED = "cancelled"
"""ACP's stop reason for a turn that the agent gave up, whether or not we asked."""
FAILED_CHECKS = (Reason.CHECK_FAILED, Reason.INVALID_OUTPUT)
HALTS = (Reason.BACKEND_SHUTDOWN, Reason.LEASE_EXPIRED, Reason.MACHINE_SHUTDOWN)
"""The reasons for which an agentctl ends all its executions, and exits."""


class Cause(StrEnum):
    """Why a turn was queued. All make it a follow-up but the first two, and a person's merge."""

    PROMPT = auto()
    RESUME = auto()
    RETRY = auto()
    CHECK = auto()
    FEEDBACK = auto()
    FALLBACK = auto()
    MERGE = auto()
    FIX = auto()


class By(StrEnum):
    """Who or what answered a permission request. A stop that cancels one gives its `Reason`."""

    USER = auto()
    RULE = auto()
    POLICY = auto()
    TIMEOUT = auto()
    NOBODY = auto()
    # These cancel it, and pick no option.
    CANCEL = auto()
    AGENT = auto()
    AGENT_STOPPED = auto()
    TURN_ENDED = auto()


class Code(StrEnum):
    """The kinds of failure. docs/failures.md explains each."""

    AUTH_REQUIRED = auto()
    RATE_LIMITED = auto()
    QUOTA_EXCEEDED = auto()
    PROVIDER_UNAVAILABLE = auto()
    CONTEXT_OVERFLOW = auto()
    AGENT_NOT_FOUND = auto()
    START_FAILED = auto()
    AGENT_EXITED = auto()
    PROTOCOL_ERROR = auto()
    RESUME_FAILED = auto()
    AGENTCTL_EXITED = auto()
    AGENT_RUNTIME_ERROR = auto()
    MACHINE_UNREACHABLE = auto()
    MACHINE_LOST = auto()
    SETUP_FAILED = auto()
    SANDBOX_UNAVAILABLE = auto()
    OUTPUT_LIMIT = auto()
    STALLED = auto()
    LOOPING = auto()
    INTERNAL_ERROR = auto()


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


BROKEN_OFF = (Outcome.STOPPED, Outcome.FAILED)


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
