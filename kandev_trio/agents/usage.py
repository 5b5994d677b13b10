"""Adds up tokens and cost, for a turn and for its session across restarts."""

from typing import TypeVar

from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.events import Usage
from kandev_trio.protocol.link import Metered
from kandev_trio.protocol.records import CostCounter
from kandev_trio.protocol.values import evolve

N = TypeVar("N", int, float)


def after_load(counter: CostCounter, agent: Agent) -> CostCounter:
    """The counter for a new process that has loaded the conversation."""
    if agent.saves_cost == "always":
        return counter
    if agent.saves_cost == "at_exit":
        return CostCounter(reading=round(max(0, counter.reading - counter.unsaved), 10))
    if counter.starts_again:
        return CostCounter(starts_again=True)
    return evolve(counter, in_doubt=counter.reading > 0)


def after_clean_exit(counter: CostCounter) -> CostCounter:
    """The counter once the agent has had time to store its total."""
    return evolve(counter, unsaved=0)


def spent(report: Metered, counter: CostCounter) -> tuple[Usage, CostCounter]:
    """What a report adds, and the counter after it."""
    cost = None
    if report.cost is not None:
        cost, counter = _read(round(report.cost, 10), counter)
    tokens = Usage(input_tokens=report.input_tokens, output_tokens=report.output_tokens)
    return evolve(tokens, cost=cost, currency=report.currency), counter


def _read(now: float, counter: CostCounter) -> tuple[float, CostCounter]:
    if counter.in_doubt:
        if now < counter.reading:  # Then it did not carry on at the earlier loads either.
            return now + counter.trusted, CostCounter(reading=now, starts_again=True)
        # Only an agent that carries its total on is likely to repeat it exactly.
        trusted = 0 if now == counter.reading else counter.trusted + counter.reading
        counter = evolve(counter, in_doubt=False, trusted=trusted)
    if now < counter.reading:
        return now, evolve(counter, reading=now, unsaved=now)
    rise = now - counter.reading
    return rise, evolve(counter, reading=now, unsaved=counter.unsaved + rise)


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
