"""Adds up tokens and cost, for a turn and for its session across restarts."""

from typing import TypeVar

from kandev_trio.model.events import Usage
from kandev_trio.model.link import Metered

N = TypeVar("N", int, float)


def spent(report: Metered, cost_counter: float) -> Usage:
    """What a report adds, given the agent's running total of cost before it."""
    cost = report.cost
    # The agent's total carries on after a load. If it has fallen, it started again from zero.
    if cost is not None and cost >= cost_counter:
        cost -= cost_counter
    return Usage(
        input_tokens=report.input_tokens,
        output_tokens=report.output_tokens,
        cost=cost,
        currency=report.currency,
    )


def total(before: Usage, more: Usage) -> Usage:
    """Their sum. What neither has reported stays None."""
    return Usage(
        input_tokens=_add(before.input_tokens, more.input_tokens),
        output_tokens=_add(before.output_tokens, more.output_tokens),
        cost=_add(before.cost, more.cost),
        currency=more.currency or before.currency,
    )


def _add(before: N | None, more: N | None) -> N | None:
    return before if more is None else round((before or 0) + more, 10)
