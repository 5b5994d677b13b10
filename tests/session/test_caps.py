"""Caps inside a turn and between turns, plans, and caps that have nothing to count."""

import pytest

from kandev_trio.agents.presets import PRESETS
from kandev_trio.protocol import events as e
from kandev_trio.protocol import link
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.info import Cap
from kandev_trio.protocol.link import Metered
from kandev_trio.protocol.values import evolve
from kandev_trio.session import advice, caps
from tests.session import machine as m

AGENTS = {each.name: each for each in PRESETS}
CLAUDE = AGENTS["claude"].known_as
END_TURN = link.Answered(stop_reason="end_turn")
CANCELLED = link.Answered(stop_reason="cancelled")
OVER_BUDGET = link.Answered(is_over_budget=True)
USED_UP = link.Answered(fault=evolve(m.RATE_LIMITED, plan_used_up=True))


def start(session, name=None):
    """Take the next turn as far as its prompt, with a new process that gives this name."""
    session.advance()
    ready = m.ready("load")
    session.report(evolve(ready, abilities=evolve(ready.abilities, name=name)))
    session.advance()


def working(name=None, until=None, **settings):
    session = m.Driver(m.record_with(**settings))
    session.prompt(until=until)
    start(session, name)
    return session


def plan(**windows):
    resets_at = e.timestamp(1000)
    levels = {name: e.PlanWindow(used=used, resets_at=resets_at) for name, used in windows.items()}
    return Metered(plan=levels)


def context(*sizes):
    return [Metered(context_used=size) for size in sizes]


# Inside a turn.


def test_the_growth_of_the_context_stops_a_turn_within_a_few_requests():
    session = working(max_tokens=250)
    session.report(*context(100, 200, 300, 400))
    session.advance()
    assert not session.sent(link.Cancel)
    session.report(*context(500))
    session.advance()
    assert session.sent(link.Cancel)
    session.report(CANCELLED)
    assert (session.ends, session.info.attention) == (["t1 stopped budget"], "budget")
    assert session.sent(link.Stop)
    session.reload()
    assert session.info.caps_reached == (Cap(name="max_tokens", limit=250, used=500),)


@pytest.mark.parametrize(
    ("name", "figure", "unreported"), [(None, 40, 0), (None, 0, 350), ("OpenCode", 40, 310)]
)
def test_a_turns_own_figure_replaces_the_estimate_as_far_as_it_goes(name, figure, unreported):
    session = working(name)
    session.report(*context(100, 300, 50, 100))  # It was compacted on the way.
    assert session.info.estimated_tokens == 350
    session.report(Metered(input_tokens=figure), END_TURN)
    assert (session.info.usage.input_tokens, session.info.estimated_tokens) == (figure, unreported)


def test_the_estimate_of_a_turn_with_no_figure_outlasts_the_next_figure():
    session = working()
    session.report(*context(100), CANCELLED)
    session.prompt()
    session.advance()
    session.report(*context(130), Metered(input_tokens=35), END_TURN)
    assert session.info.estimated_tokens == 100


def test_a_turn_that_a_cap_has_cut_short_stays_at_that_cap():
    session = working(max_tokens=100)
    session.report(*context(120))
    session.wait(caps.SECONDS_TO_ANSWER)
    session.report(Metered(input_tokens=60), CANCELLED)
    assert session.info.attention == "budget"


def test_an_agent_that_stops_itself_is_given_what_is_left_and_does_not_fail():
    session = working(CLAUDE, max_cost=2, retry_for=60)
    session.report(Metered(cost=0.5))
    assert caps.cost_left(session.state.record, session.config) == 1.5
    session.report(OVER_BUDGET)
    assert (session.ends, session.info.attention) == (["t1 stopped budget"], "budget")
    assert not session.events(e.AgentFailed)


@pytest.mark.parametrize(("cap", "answer"), [(9, OVER_BUDGET), (0, OVER_BUDGET), (3, CANCELLED)])
def test_its_turn_goes_on_in_a_new_process_if_the_cap_has_changed(cap, answer):
    session = working(CLAUDE, max_cost=5)
    session.change_settings(max_cost=cap)
    assert bool(session.sent(link.Cancel)) == (cap == 3)
    session.report(Metered(cost=1), answer)
    session.agent_gone()
    start(session, CLAUDE)
    assert session.state.agent.own_cap == cap
    session.report(Metered(cost=2), END_TURN)
    assert session.ends == ["t1 stopped budget", "t2 completed end_turn"]
    assert session.info.attention is None


@pytest.mark.parametrize(("name", "is_replaced"), [(CLAUDE, True), (None, False)])
def test_only_such_an_agent_is_replaced_for_a_new_cap(name, is_replaced):
    session = working(name)
    session.report(END_TURN)
    session.change_settings(max_cost=1)
    assert bool(session.sent(link.Stop)) == is_replaced


# Between turns.


@pytest.mark.parametrize(
    ("cap", "report"),
    [
        ("max_cost", Metered(cost=60)),
        ("max_tokens", Metered(context_used=60)),
        ("max_plan", plan(seven_day=60)),
    ],
)
def test_an_agent_that_spends_past_a_cap_between_turns_is_stopped(cap, report):
    session = working(**{cap: 50})
    session.report(Metered(cost=1, context_used=1), END_TURN)
    session.report(Metered(cost=2, context_used=2))
    assert (session.sent(link.Stop), session.info.attention) == ([], None)
    session.report(report)
    assert session.sent(link.Stop)
    session.agent_gone()
    session.reload()
    assert session.info.attention == "budget"
    session.change_settings(**{cap: 0})
    assert session.info.attention is None


def test_a_turn_that_is_done_at_its_cap_needs_no_attention():
    session = working(max_cost=1)
    session.report(Metered(cost=2), END_TURN, Metered(cost=2))
    assert (session.info.at_cap, session.info.attention) == (True, None)


# Plans.


def test_max_plan_binds_the_weekly_windows_until_they_reset():
    session = working(max_plan=80)
    assert session.info.plan is None
    session.report(plan(five_hour=99, seven_day=79))
    assert not session.info.at_cap
    session.report(plan(seven_day_opus=80))
    assert list(session.info.plan) == ["five_hour", "seven_day", "seven_day_opus"]
    session.wait(caps.SECONDS_TO_ANSWER)
    session.report(CANCELLED)
    session.agent_gone()
    assert session.info.attention == "budget"
    assert advice.step_command("raise_cap", session.info).endswith("--max-plan PERCENT")
    session.clock = 1000
    assert session.info.attention == "stopped"
    session.resume()
    assert session.can_begin_turn


def test_a_plan_and_a_total_belong_to_the_agent_that_reported_them():
    session = working(CLAUDE, max_plan=80, fallback="codex")
    session.report(plan(seven_day=100), Metered(cost=3), USED_UP)
    session.report(plan(seven_day=100), Metered(cost=3))  # As it is being stopped.
    info = session.info
    assert (info.agent, info.plan, info.at_cap, info.usage.cost) == ("codex", None, False, 3)


@pytest.mark.parametrize(("name", "warns"), [("claude", False), ("codex", True)])
def test_max_plan_warns_where_it_is_known_not_to_bind(name, warns):
    assert bool(caps.plan_warning(m.RECORD, Config(max_plan=80), AGENTS[name])) == warns
    assert caps.plan_warning(m.RECORD, Config(), AGENTS[name]) is None


def test_max_plan_never_stops_an_agent_that_reports_no_plan():
    session = working(CLAUDE, max_plan=80)
    session.report(END_TURN)
    assert (session.notices, session.info.at_cap) == (["cap_unenforced"], False)


# Caps with nothing to count.


def test_a_turn_that_no_cap_could_count_finishes_with_its_check_and_is_the_last():
    session = working(until="make test", max_cost=1)
    session.report(Metered(input_tokens=5), END_TURN)
    session.run_command(1)
    assert session.ends == ["t1 completed check_failed", "t2 stopped budget"]
    assert advice.step_command("raise_cap", session.info).endswith("--max-cost 0")
    session.change_settings(max_cost=99)
    assert session.info.at_cap
    session.change_settings(max_tokens=99)
    assert not session.info.at_cap


@pytest.mark.parametrize(
    ("name", "reports", "at_cap"),
    [
        (None, [END_TURN], True),
        (None, [CANCELLED], False),
        (None, [Metered(cost=0), END_TURN], False),
        (None, [Metered(context_used=5), END_TURN], False),
        ("scripted", [END_TURN], False),
    ],
)
def test_one_measure_that_is_reported_is_enough(name, reports, at_cap):
    session = working(name, max_cost=1, max_tokens=99)
    session.report(*reports)
    assert session.info.at_cap == at_cap


def test_a_fallback_is_not_vouched_for_by_the_cost_of_the_agent_before_it():
    session = working(max_cost=9, fallback="other")
    session.report(Metered(cost=1), USED_UP)
    session.agent_gone()
    start(session)
    session.report(END_TURN)
    assert session.info.caps_reached == (Cap(name="max_cost", limit=9, used=None),)


@pytest.mark.parametrize(
    "agent", [AGENTS["codex"], AGENTS["gemini"], Agent(name="x", command=("/bin/codex-acp",))]
)
def test_max_cost_alone_is_refused_for_an_agent_that_reports_no_cost(agent):
    with pytest.raises(InvalidRequest, match=r"config\.toml.*--max-tokens.*--max-cost 0"):
        caps.check_can_count(m.RECORD, Config(max_cost=5), agent, "agent")
    for way_out in ({"max_tokens": 9}, {"max_cost": 0}):
        caps.check_can_count(m.record_with(**way_out), Config(max_cost=5), agent, "agent")
