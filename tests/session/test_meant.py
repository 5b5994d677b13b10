"""Nothing is cancelled, dropped or denied beyond what was asked, and the record says who did it."""

import pytest

from kandev_trio.protocol import events as e
from kandev_trio.protocol import link, work
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.outcome import By
from kandev_trio.protocol.settings import Policy
from kandev_trio.session import transitions as t
from tests.session import machine as m
from tests.session.test_transitions import ASKED, END_TURN, answers, at


def open_turns(session):
    return [turn.id for turn in session.state.queue if not turn.cancel]


@pytest.mark.parametrize(
    "end", [lambda session, name: session.apply(t.withdraw, name), m.Driver.cancel]
)
@pytest.mark.parametrize("stage", ["queued", "starting"])
def test_naming_the_first_turn_before_it_starts_ends_it_alone(end, stage):
    session = at(stage, turns=3)
    end(session, "t1")
    assert session.ends == ["t1 cancelled user"]
    assert open_turns(session) == ["t2", "t3"]


@pytest.mark.parametrize(
    ("turn_id", "why"), [("t1", "has started"), ("t2", "is not queued"), ("t9", "is not queued")]
)
def test_a_withdrawal_that_comes_too_late_or_twice_changes_nothing(turn_id, why):
    session = at("started", turns=3)
    session.apply(t.withdraw, "t2")
    with pytest.raises(InvalidRequest, match=why):
        session.apply(t.withdraw, turn_id)
    assert open_turns(session) == ["t1", "t3"]


def test_nobody_can_only_deny():
    session = at("started")
    session.report(ASKED)
    with pytest.raises(InvalidRequest, match="only deny"):
        session.apply(t.respond, "p_1", "allow_once", By.NOBODY)
    session.apply(t.respond, "p_1", None, By.NOBODY)
    assert answers(session) == [(None, "nobody")]
    assert session.state.last_turn.info.permissions_denied == 1


def test_a_session_whose_turns_are_all_cancelled_can_be_removed():
    session = at("started", turns=2)
    assert [loss.name for loss in work.of_turns(session.state.queue)] == ["t1", "t2"]
    session.cancel()
    assert session.state.queue
    assert not work.of_turns(session.state.queue)


def ask_and_deny(session):
    session.change_settings(permissions=Policy.DENY)
    session.report(ASKED, END_TURN)


def miss_an_approval(session):
    session.report(ASKED)
    session.wait(5)


def time_out(session):
    session.report(END_TURN)
    session.prompt(timeout=1)
    session.start_turn()
    session.wait(1)
    session.report(END_TURN)


def cancel(session):
    session.cancel()
    session.report(END_TURN)


@pytest.mark.parametrize(
    ("happen", "attention"),
    [
        (lambda session: None, None),
        (lambda session: session.report(END_TURN), None),
        (cancel, None),
        (lambda session: session.report(ASKED), "approval"),
        (lambda session: session.agent_gone(m.DIED), "failed"),
        (lambda session: session.reboot(), "stopped"),
        (miss_an_approval, "missed_approval"),
        (lambda session: session.report(link.Stalled(event=e.TurnStalled(seconds=1))), "stalled"),
        (ask_and_deny, "denied"),
        (lambda session: session.report(link.Answered(stop_reason="refusal")), "ended_early"),
        (time_out, "ended_early"),
        (lambda s: s.report(link.Answered(stop_reason="end_turn", empty=True)), "empty_answer"),
    ],
)
def test_what_a_session_needs_from_a_person(happen, attention):
    session = at("started", permission_timeout=5)
    happen(session)
    assert session.info.attention == attention
