"""Which tokens count: all that the model read or wrote anew. Reads from the cache do not."""

from typing import NamedTuple

from kandev_trio.protocol.agent import Agent


class Tally(NamedTuple):
    """An agent's own figures. Agents differ in which of them are part of another."""

    input: int | None = None
    output: int | None = None
    cache_read: int = 0
    cache_write: int = 0
    thought: int = 0
    total: int | None = None


def new_tokens(tally: Tally, agent: Agent) -> tuple[int | None, int | None]:
    """The input and the output that count. An unknown agent's total shows how it counts."""
    read, written = tally.input or 0, tally.output or 0
    cached = tally.cache_read + tally.cache_write
    if agent.known_as:
        has_cache, has_thought = agent.input_includes_cache, agent.output_includes_thought
    else:
        rest = None if tally.total is None else tally.total - read - written
        has_cache = cached <= read and rest in (0, tally.thought) and rest != cached
        has_thought = tally.thought <= written and rest in (0, cached)
    read = max(0, read - tally.cache_read) if has_cache else read + tally.cache_write
    written += 0 if has_thought else tally.thought
    return (read or None) if tally.input is None else read, written or tally.output
