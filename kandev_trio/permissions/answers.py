"""What an answer to a permission request amounts to."""

from kandev_trio.protocol.events import PermissionRequested
from kandev_trio.protocol.outcome import By
from kandev_trio.protocol.payloads import QuestionPayload

_DECIDERS = (By.USER, By.POLICY, By.RULE, By.TIMEOUT, By.NOBODY)


def is_question(request: PermissionRequested) -> bool:
    """Whether its options are choices, of which only a person may pick one."""
    return isinstance(request.payload, QuestionPayload)


def allows(request: PermissionRequested, option_id: str | None) -> bool:
    """Whether this option lets the agent go ahead."""
    return any(
        option.option_id == option_id and option.kind.startswith("allow")
        for option in request.options
    )


def denies(request: PermissionRequested, option_id: str | None, by: str) -> bool:
    """Whether this answer is a refusal. A request that ends with its turn was never refused."""
    return not allows(request, option_id) and (option_id is not None or by in _DECIDERS)
