"""Stalls, loops, a full context and a used-up plan: each is a true failure with a follow-up."""

from math import inf

import pytest

from kandev_trio.protocol import events as e
from kandev_trio.protocol import link
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.prompts import CONTINUATION
from kandev_trio.protocol.records import PromptRecord
from kandev_trio.protocol.values import evolve
from kandev_trio.session import recap, reports
from kandev_trio.session.draft import Notify
from tests.session import machine as m
from tests.session.test_chains import CANCELLED, prompts, retry_when_due
from tests.session.test_transitions import ASKED, END_TURN, at

NIGHT = 8 * 3600
LOOPS = link.Looping(title="make test")
OVERFLOWS = link.Answered(fault=Fault(stage=Stage.PROMPT, message="prompt is too long"))
CANNOT_LOAD = Fault(stage=Stage.LOAD, message="not found")
WORDS = e.MessageChunk(text="Half done.")


def codes(session):
    return [end.reason for end in session.events(e.TurnEnded)]


# Stalls.


def stall(session, seconds):
    session.wait(seconds - 1)
    assert not session.state.is_winding_down
    session.wait(1)
    session.report(END_TURN)
    session.agent_gone()


def test_silence_fails_the_turn_and_is_retried_until_retry_for_ends():
    session = at("started", retry_for=5000)
    stall(session, 900)
    while session.state.waiting_retry:
        retry_when_due(session)
        stall(session, 900)
    assert codes(session) == ["stalled"] * 7
    assert len(session.events(e.AgentStarted)) == 7
    assert "no output for 15m" in prompts(session)[-1]
    assert session.info.attention == "failed"


def test_an_open_tool_call_gets_check_timeout_and_three_retries_that_name_it():
    session = at("started", retry_for=NIGHT)
    for _ in range(3):
        session.report(m.tool("a", "in_progress"))
        stall(session, 1800)
        retry_when_due(session)
    session.report(m.tool("a", "in_progress"))
    stall(session, 1800)
    assert session.info.last_agent_error.code == "stalled"
    assert prompts(session)[-1].count("no output for 30m: Run") == 1


def test_output_starts_the_silence_again_but_our_own_notice_does_not():
    session = at("started", retry_for=NIGHT)
    session.wait(800)
    session.report(WORDS)
    session.wait(300)
    session.report(link.Stalled(event=e.TurnStalled(seconds=300)))
    stall(session, 600)
    assert codes(session) == ["stalled"]


def detached(session):
    session.apply(reports.detach)
    session.wait(5000)
    session.apply(reports.attach)
    session.apply(reports.caught_up)


def asking(session):
    session.report(ASKED)
    session.wait(5000)
    session.report(link.Withdrawn(permission_id="p_1"))


@pytest.mark.parametrize("excused", [detached, asking])
def test_being_detached_or_waiting_for_an_approval_is_no_silence(excused):
    session = at("started", retry_for=NIGHT)
    excused(session)
    stall(session, 900)
    assert codes(session) == ["stalled"]


@pytest.mark.parametrize("config", [{}, {"retry_for": NIGHT, "stall_timeout": 0}])
def test_without_retry_for_or_stall_timeout_silence_interrupts_nothing(config):
    assert at("started", **config).next_deadline == inf


def test_a_frozen_agent_that_cannot_load_is_killed_and_its_successor_gets_a_recap():
    session = at("started", capabilities=(), retry_for=NIGHT)
    session.wait(900)
    session.wait(3)
    assert session.sent(link.Stop)
    session.agent_gone()
    retry_when_due(session)
    assert codes(session) == ["stalled"]
    assert prompts(session)[-1].startswith("<recap>")
    assert "\n\nYour last process was ended, because " in prompts(session)[-1]


def test_a_cancel_outranks_a_stall():
    session = at("started", retry_for=NIGHT)
    session.wait(900)
    session.cancel()
    session.report(CANCELLED)
    assert session.ends == ["t1 cancelled user"]
    assert not session.state.queue


# Loops.


def test_a_loop_is_broken_three_times_by_a_retry_that_names_the_call():
    session = at("started", retry_for=NIGHT)
    for _ in range(3):
        session.report(LOOPS)
        session.report(CANCELLED)
        retry_when_due(session)
    session.report(LOOPS)
    session.report(END_TURN)
    assert codes(session) == ["looping"] * 4
    assert session.info.attention == "failed"
    assert "make test. Do not repeat it: try another approach." in prompts(session)[-1]
    assert len(session.events(e.AgentStarted)) == 1


@pytest.mark.parametrize(
    ("then", "attention"), [((), "looping"), ((link.Looping(title=None),), None)]
)
def test_without_retry_for_a_loop_only_asks_for_attention_until_it_is_past(then, attention):
    session = at("started")
    session.report(LOOPS)
    assert session.info.attention == "looping"
    assert session.did(Notify)
    assert not session.sent(link.Cancel)
    session.report(*then, END_TURN)
    assert session.info.attention == attention


# New conversations.


def overflow(session):
    session.report(OVERFLOWS)
    session.agent_gone()


def test_a_full_context_is_retried_three_times_each_in_a_new_conversation():
    session = at("started", retry_for=NIGHT)
    session.report(WORDS, END_TURN)
    session.prompt("the rest")
    session.start_turn()
    for _ in range(3):
        overflow(session)
        retry_when_due(session)
    session.report(OVERFLOWS)
    assert session.info.last_agent_error.code == "context_overflow"
    assert [each.resumed for each in session.events(e.AgentStarted)] == [False] * 4
    for part in ("oldest first\n\ngo\n", "answer\n\nHalf done.\n", "request\n\nthe rest\n"):
        assert part in prompts(session)[-1]


def test_a_conversation_that_cannot_be_loaded_is_replaced_and_only_its_first_prompt_has_a_recap():
    session = at("answered", retry_for=NIGHT)
    session.agent_gone(m.DIED)
    session.prompt("second")
    session.prompt("third")
    session.advance()
    session.agent_gone(CANNOT_LOAD)
    retry_when_due(session)
    session.report(END_TURN)
    session.start_turn()
    assert codes(session) == ["end_turn", "resume_failed", "end_turn"]
    assert prompts(session)[1].endswith("go\n</recap>\n\nsecond")
    assert prompts(session)[2] == "third"


def test_a_fresh_start_with_nothing_to_resume_has_no_recap():
    session = at("answered")
    session.resume(fresh=True)
    session.agent_gone()
    session.prompt("anew")
    session.start_turn()
    assert prompts(session) == ["go", "anew"]


@pytest.mark.parametrize("attach_whole", [False, True])
def test_a_recap_has_at_most_16_kib_and_both_ends_of_the_request(attach_whole):
    request = "FIRST" + "€" * 100_000 + "LAST"
    history = recap.History(
        prompts=("€" * 340,) * 20, last_answer="€" * 100_000, files_changed=("a/€.py",) * 10_000
    )
    prompt = PromptRecord(text=CONTINUATION + request, continues=request)
    sent = recap.with_recap(prompt, history, attach_whole=attach_whole)
    assert 14 * 1024 < len(sent.text.encode()) <= 16 * 1024
    assert "FIRST" in sent.text
    assert "LAST" in sent.text
    assert [each.data for each in sent.attachments] == [request] * attach_whole


def test_a_request_that_no_agent_has_had_is_never_cut():
    request = "x" * 100_000
    sent = recap.with_recap(PromptRecord(text=request), recap.History(), attach_whole=False)
    assert sent.text.endswith(request)


# The fallback.

CHOSEN = {"model": "large", "mode": "plan", "agent_options": {"effort": "high"}}


def used_up(fault=m.USED_UP, config=None, **settings):
    session = m.Driver(m.record_with(**{"fallback": "other", **CHOSEN, **settings}), **config or {})
    session.prompt(until="make")
    session.start_turn()
    session.report(WORDS, link.Metered(cost=2), link.Answered(fault=fault))
    session.agent_gone()
    return session


def chosen(session):
    return {name: getattr(session.info, name) for name in CHOSEN}


def test_at_a_used_up_plan_the_fallback_goes_on_at_once_and_stays():
    session = used_up()
    session.reload()
    session.start_turn()
    session.report(link.Metered(cost=1), END_TURN)
    session.run_command(0)
    assert session.ends == ["t1 failed quota_exceeded", "t2 completed end_turn"]
    assert session.info.last_turn.cause == "fallback"
    assert "Half done." in prompts(session)[1]
    assert session.info.usage.cost == 3

    session.prompt()
    session.start_turn()
    session.report(link.Answered(fault=m.LOGGED_OUT))
    assert session.info.agent == "other"
    assert chosen(session) == {"model": None, "mode": None, "agent_options": {}}


@pytest.mark.parametrize(
    ("own", "default", "agent"),
    [(None, "other", "other"), ("", "other", "mock"), ("mock", "", "mock")],
)
def test_the_default_fallback_can_be_turned_off_and_its_own_agent_is_none(own, default, agent):
    session = used_up(config={"fallback": default}, fallback=own)
    assert session.info.agent == agent
    assert bool(session.state.queue) == (agent == "other")


def cannot_start(session):
    session.advance()
    session.agent_gone(Fault(stage=Stage.START, message="it exited"))


def cannot_log_in(session):
    session.advance()
    session.report(evolve(m.ready("load"), conversation_id="c_2"))
    session.advance()
    session.report(link.Answered(fault=m.LOGGED_OUT, empty=True))
    session.agent_gone()


@pytest.mark.parametrize("fails", [cannot_start, cannot_log_in])
@pytest.mark.parametrize(("retry_for", "state"), [(0, "failed"), (NIGHT, "running")])
def test_if_the_fallback_cannot_begin_the_session_keeps_its_agent(fails, retry_for, state):
    lifts = e.timestamp(3600)
    session = used_up(evolve(m.USED_UP, retry_at=lifts), retry_for=retry_for)
    fails(session)
    assert session.info.agent == "mock"
    assert chosen(session) == CHOSEN
    assert session.info.conversation_id == "c_1"
    assert session.info.state == state
    assert session.info.retry_at == (lifts if retry_for else None)


# Deadlines in the store.


@pytest.mark.parametrize("jump", [-3600, 3600])
def test_a_jump_of_the_wall_clock_across_a_reload_moves_no_deadline(jump):
    session = m.Driver()
    session.prompt(timeout=60)
    session.start_turn()
    session.clock, session.wall_offset = 10, jump
    session.reload()
    assert session.next_deadline == 60


def test_after_a_restart_of_the_computer_the_wall_clock_says_how_much_time_is_left():
    session = m.Driver()
    session.clock = 1000
    session.prompt(timeout=60)
    session.start_turn()
    session.clock, session.wall_offset = 5, 1040
    session.reload()
    assert session.next_deadline == 5 + 15


def test_a_loop_fails_the_turn_even_if_the_answer_is_in_the_same_frame():
    session = m.Driver(retry_for=NIGHT)
    session.prompt()
    session.start_turn()
    session.report(LOOPS, link.Answered(stop_reason="end_turn"))
    assert session.ends == ["t1 failed looping"]


def test_the_error_of_a_fallback_that_cannot_begin_names_both_agents():
    session = used_up()
    cannot_log_in(session)
    assert "plan of mock is used up, and its fallback" in session.info.last_agent_error.message
