"""Adds up tokens and cost, for a turn and for its session across restarts."""

from typing import TypeVar

from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.events import Usage
from kandev_trio.protocol.link import Metered
from kandev_trio.protocol.records import CostCounter, Meter
from kandev_trio.protocol.values import evolve

N = TypeVar("N", int, float)
_MOST_PLAN_WINDOWS = 16


def after_load(counter: CostCounter, agent: Agent) -> CostCounter:
    """The counter for a new process that has loaded the conversation."""
    if agent.saves_cost == "always":
        return counter
    if agent.saves_cost == "at_exit":
        if counter.is_lost:
            reading = round(max(0, counter.reading - counter.unsaved), 10)
            return CostCounter(reading=reading, maybe_saved=counter.maybe_saved)
        # Nobody saw it end. When we are killed, it mostly has time to store its total.
        maybe_saved = counter.maybe_saved + counter.unsaved
        return CostCounter(reading=counter.reading, maybe_saved=maybe_saved)
    if counter.starts_again:
        return CostCounter(starts_again=True)
    return evolve(counter, in_doubt=counter.reading > 0)


def after_exit(counter: CostCounter, *, is_saved: bool) -> CostCounter:
    """The counter once the agent has been seen to end, with or without time to store its total."""
    return evolve(counter, unsaved=0) if is_saved else evolve(counter, is_lost=True)


def spent(report: Metered, counter: CostCounter) -> tuple[Usage, CostCounter]:
    """What a report adds, and the counter after it."""
    cost = None
    if report.cost is not None:
        cost, counter = _read(round(report.cost, 10), counter)
    tokens = Usage(input_tokens=report.input_tokens, output_tokens=report.output_tokens)
    return evolve(tokens, cost=cost, currency=report.currency), counter


def _read(now: float, counter: CostCounter) -> tuple[float, CostCounter]:
    if counter.maybe_saved:
        lost = counter.maybe_saved if now < counter.reading else 0
        counter = evolve(counter, reading=round(max(0, counter.reading - lost), 10), maybe_saved=0)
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


def estimate(report: Metered, meter: Meter, *, is_partial: bool) -> tuple[int, Meter]:
    """By how much a report changes the estimate of unreported tokens, and the meter after it.

    The context's growth stands in for a turn's tokens until the turn's own figure replaces it.
    A figure that `is_partial`, or is 0, replaces only as much as it covers.
    """
    if report.has_tokens:
        figure = (report.input_tokens or 0) + (report.output_tokens or 0)
        covered = min(figure, meter.growth) if is_partial or not figure else meter.growth
        return -covered, evolve(meter, growth=0)
    if (used := report.context_used) is None or used < 0:
        return 0, meter
    growth = 0 if meter.context is None else max(0, used - meter.context)
    return growth, evolve(meter, context=used, growth=meter.growth + growth)


def with_report(meter: Meter, report: Metered) -> Meter:
    """Note which measures the agent reports, and the latest level of each window of its plan."""
    plan = {**meter.plan, **report.plan}
    return evolve(
        meter,
        has_cost=meter.has_cost or report.cost is not None,
        has_tokens=meter.has_tokens or report.has_tokens or bool(report.context_used),
        plan=plan if len(plan) <= _MOST_PLAN_WINDOWS else report.plan,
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
