"""Adds up tokens and cost, for a turn and for its session across restarts."""

from typing import TypeVar

from kandev_trio.backend.storage.repository import Ledger
from kandev_trio.model import codec
from kandev_trio.model.events import Usage, UsageUpdated
from kandev_trio.model.link import Metered
from kandev_trio.model.records import TurnRecord
from kandev_trio.model.values import evolve

N = TypeVar("N", int, float)


def record_usage(ledger: Ledger, turn: TurnRecord | None, report: Metered) -> None:
    session = ledger.record
    spent = None
    if report.cost is not None:
        # The agent's total carries on after a load. If it has fallen, it started again from zero.
        before = session.cost_counter
        spent = report.cost if report.cost < before else report.cost - before
        session.cost_counter = report.cost
    more = Usage(
        input_tokens=report.input_tokens,
        output_tokens=report.output_tokens,
        cost=spent,
        currency=report.currency,
    )
    session.usage = _sum(session.usage, more)
    event = UsageUpdated(
        **codec.to_json(session.usage),
        context_used=report.context_used,
        context_size=report.context_size,
    )
    ledger.emit(event, turn)
    ledger.save()
    if turn:
        turn.info = evolve(turn.info, usage=_sum(turn.info.usage, more))
        ledger.save_turn(turn)


def _sum(total: Usage, more: Usage) -> Usage:
    return Usage(
        input_tokens=_add(total.input_tokens, more.input_tokens),
        output_tokens=_add(total.output_tokens, more.output_tokens),
        cost=_add(total.cost, more.cost),
        currency=more.currency or total.currency,
    )


def _add(total: N | None, more: N | None) -> N | None:
    return total if more is None else round((total or 0) + more, 10)
