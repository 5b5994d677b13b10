"""Caps on what a session may spend. They count its `usage`."""

from typing import TYPE_CHECKING

from kandev_trio.protocol.config import Config
from kandev_trio.protocol.events import AgentNotice, Usage

if TYPE_CHECKING:  # Every command imports this module, and value classes are slow to make.
    from kandev_trio.protocol.records import SessionRecord

SECONDS_TO_ANSWER = 2.0
"""Agents mostly report their usage just before they answer, so a turn at its cap gets this long."""


def tokens(usage: Usage) -> int | None:
    """Input plus output, or None if neither was reported."""
    if usage.input_tokens is None and usage.output_tokens is None:
        return None
    return (usage.input_tokens or 0) + (usage.output_tokens or 0)


def is_reached(session: "SessionRecord", config: Config) -> bool:
    """Whether no further turn may start."""
    return any((used or 0) >= cap for _, cap, used in _caps(session, config))


def unenforced(session: "SessionRecord", config: Config) -> AgentNotice | None:
    """A warning if, after a turn, the agent has reported nothing that a cap could count."""
    blind = " or ".join(name for name, _, used in _caps(session, config) if used is None)
    if not blind:
        return None
    message = f"the agent reports nothing that {blind} could count, so that cap has no effect"
    return AgentNotice(code="cap_unenforced", message=message)


def _caps(session: "SessionRecord", config: Config) -> list[tuple[str, float, float | None]]:
    """The name, size and use of each cap that is on."""
    caps: list[tuple[str, float, float | None]] = []
    if cost := config.max_cost if session.settings.max_cost is None else session.settings.max_cost:
        caps.append(("max_cost", cost, session.usage.cost))
    if (
        count := config.max_tokens
        if session.settings.max_tokens is None
        else session.settings.max_tokens
    ):
        caps.append(("max_tokens", count, tokens(session.usage)))
    return caps
