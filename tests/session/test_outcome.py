"""The table "How a turn ends", row by row."""

import itertools

import pytest

from kandev_trio.protocol.outcome import Outcome, Reason
from kandev_trio.session.chains import End, Remedies, StopQueue, after_turn
from kandev_trio.session.turns import Facts, decide
from tests.session.test_resuming import turn


@pytest.mark.parametrize(
    ("facts", "outcome", "reason"),
    [
        ({"answer": "end_turn"}, "completed", "end_turn"),
        ({"answer": "refusal"}, "completed", "refusal"),
        ({"answer": "end_turn", "cancel": "user"}, "cancelled", "user"),
        ({"cancel": "timeout", "shutting_down": True}, "cancelled", "timeout"),
        ({"cancel": "user", "stopped_by": "backend_crash"}, "cancelled", "user"),
        ({"answer": "end_turn", "shutting_down": True}, "stopped", "backend_shutdown"),
        ({"answer": "cancelled", "shutting_down": True}, "stopped", "backend_shutdown"),
        ({"shutting_down": True}, "stopped", "backend_shutdown"),
        ({"stopped_by": "backend_crash"}, "stopped", "backend_crash"),
        ({"stopped_by": "earlier_turn_failed"}, "stopped", "earlier_turn_failed"),
        ({"stopped_by": "agentctl_exited"}, "stopped", "agentctl_exited"),
        ({"answer": "end_turn", "cancel": Reason.BUDGET}, "stopped", "budget"),
        ({"answer": "end_turn", "stopped_by": "lease_expired"}, "completed", "end_turn"),
        ({"answer": "cancelled", "stopped_by": "lease_expired"}, "stopped", "lease_expired"),
        ({"answer": "cancelled"}, "cancelled", "agent"),
        ({}, "failed", None),
    ],
)
def test_how_a_turn_ends(facts, outcome, reason):
    assert decide(Facts(**facts)) == (outcome, reason)


def test_a_turn_fails_only_when_nothing_else_explains_its_end():
    choices = {
        "answer": (None, "end_turn", "cancelled"),
        "cancel": (None, "user", "timeout"),
        "shutting_down": (False, True),
        "stopped_by": (None, "backend_crash", "agentctl_exited"),
    }
    every = [
        Facts(**dict(zip(choices, row, strict=True)))
        for row in itertools.product(*choices.values())
    ]
    assert [facts for facts in every if decide(facts)[0] == "failed"] == [Facts()]


@pytest.mark.parametrize(
    ("outcome", "reason", "follows"),
    [
        (Outcome.COMPLETED, "end_turn", None),
        (Outcome.CANCELLED, "timeout", None),
        (Outcome.STOPPED, "backend_shutdown", None),
        (Outcome.FAILED, "rate_limited", StopQueue("earlier_turn_failed")),
        (Outcome.FAILED, "agentctl_exited", StopQueue("agentctl_exited")),
    ],
)
def test_with_no_check_only_a_failure_stops_the_queue(outcome, reason, follows):
    assert after_turn(End(turn=turn(), outcome=outcome, reason=reason), Remedies()) == follows
