"""No prompt is dropped or hidden: it is finished, settled by a later check, or given up."""

import pytest

from kandev_trio.protocol import events as e
from kandev_trio.protocol import link
from kandev_trio.protocol.prompts import CONTINUATION
from kandev_trio.protocol.settings import Policy
from kandev_trio.session import transitions as t
from tests.session import machine as m
from tests.session.test_chains import CANCELLED, LIMITED, checked, prompts
from tests.session.test_transitions import ASKED, END_TURN, UNSENT, at

REFUSAL = link.Answered(stop_reason="refusal")


def unfinished(session):
    return [turn.id for turn in session.info.unfinished]


def run(session, text="later", **goal):
    """A prompt that the agent completes, and whose check passes."""
    session.prompt(text, **goal)
    session.start_turn()
    session.report(END_TURN)
    if "output" in goal:
        session.apply(t.output_judged, None)
    if "until" in goal:
        session.run_command(0)


def started(turns=1, record=m.RECORD, **goal):
    session = m.Driver(record, permission_timeout=5)
    session.prompt(**goal)
    for _ in range(turns - 1):
        session.prompt("behind")
    session.start_turn()
    return session


def left_behind(**goal):
    """t1 has failed, t2 was never sent, and t3 has completed since."""
    session = started(turns=2, **goal)
    session.report(LIMITED)
    run(session)
    return session


@pytest.mark.parametrize(("goal", "left"), [({}, ["t2"]), ({"until": "make"}, ["t1", "t2"])])
def test_a_new_prompt_takes_over_only_what_the_agent_has_and_no_check_guards(goal, left):
    session = left_behind(**goal)
    session.reboot()
    assert session.info.state == "idle"
    assert session.info.attention == "unfinished"
    assert unfinished(session) == left
    assert [turn.id for turn in session.info.unsent] == ["t2"]


def test_unfinished_prompts_ask_for_attention_only_once_nothing_runs():
    session = left_behind()
    session.prompt()
    assert session.info.attention is None
    assert unfinished(session) == ["t2"]


def test_resume_finishes_them_in_their_order_behind_what_runs():
    session = left_behind(until="make")
    session.prompt("running")
    session.resume()
    queued = [turn.info.prompt for turn in session.state.queue]
    assert queued == ["running", CONTINUATION + "go", "behind"]
    assert unfinished(session) == []


def test_cancel_gives_them_up():
    session = left_behind(until="make")
    session.cancel()
    session.reboot()
    assert session.info.attention is None
    assert session.resume() == []


@pytest.mark.parametrize("turns", [1, 2])
def test_cancel_gives_up_a_failed_check_and_what_it_held_up(turns):
    session = checked(turns=turns, max_attempts=1)
    session.run_command(1)
    session.cancel()
    assert session.info.state == "idle"
    assert session.info.attention is None


@pytest.mark.parametrize(
    "cancel",
    [
        lambda session: session.cancel("t4"),
        lambda session: session.apply(t.cancel, keep_unfinished=True),
        lambda session: session.apply(t.stop_for_removal),
    ],
)
def test_a_cancel_that_is_meant_for_the_open_turns_leaves_them_alone(cancel):
    session = left_behind()
    session.prompt()
    cancel(session)
    assert session.ends[-1] == "t4 cancelled user"
    assert session.info.attention == "unfinished"


def test_a_run_that_is_cancelled_after_it_broke_off_is_resumable_until_the_next_prompt():
    session = at("started", turns=2)
    session.report(LIMITED)
    session.cancel()
    assert session.info.cancelled
    assert len(session.state.interrupted) == 2
    run(session)
    assert session.info.attention is None


@pytest.mark.parametrize(
    ("later", "left"), [({"until": "other"}, []), ({}, ["t1"]), ({"output": {}}, ["t1"])]
)
def test_a_later_command_that_passes_settles_a_failed_one(later, left):
    session = checked(max_attempts=1)
    session.run_command(1)
    run(session, **later)
    assert unfinished(session) == left


@pytest.mark.parametrize("until", ["make", "other"])
def test_no_later_check_settles_one_that_never_ran(until):
    session = started(until="make")
    session.prompt("behind", until="make")
    session.report(LIMITED)
    run(session, until=until)
    assert unfinished(session) == ["t1", "t2"]


def test_no_later_check_settles_a_correction_that_was_never_sent():
    session = checked()
    session.run_command(1)
    session.start_turn()
    session.interrupt("also add docs")
    session.reboot()
    run(session, until="other")
    assert [turn.prompt for turn in session.info.unsent] == ["also add docs"]


def time_out(session):
    session.wait(9)
    session.report(CANCELLED)


@pytest.mark.parametrize(
    "end_early", [time_out, lambda it: it.report(REFUSAL), lambda it: it.report(CANCELLED)]
)
def test_a_chain_that_ends_short_of_its_check_stops_the_prompts_behind_it(end_early):
    session = started(turns=2, until="make", timeout=9)
    end_early(session)
    assert session.ends[1:] == [UNSENT]
    assert session.info.attention == "stopped"
    assert session.info.held_up_by.id == "t1"
    assert unfinished(session) == ["t1", "t2"]


def test_if_a_shutdown_has_begun_by_then_that_is_what_stops_them():
    session = started(turns=2, until="make", timeout=9)
    session.wait(9)
    session.shutting_down = True
    session.report(CANCELLED)
    assert session.ends == ["t1 cancelled timeout", "t2 stopped backend_shutdown"]


def test_with_nothing_behind_it_such_a_chain_is_unfinished():
    session = started(until="make", timeout=9)
    time_out(session)
    assert session.info.attention == "unfinished"


def test_a_refused_prompt_is_sent_again_with_its_instructions():
    session = started(record=m.record_with(instructions="Be brief."), until="make")
    session.report(REFUSAL)
    session.resume()
    session.start_turn()
    first, again = prompts(session)
    assert "Be brief." in first
    assert again == first


# An agent that gives up at a denial.

BY_POLICY = m.record_with(permissions=Policy.DENY)


def denied(session, number=1, *then):
    session.report(link.Asked(request=m.request(f"p_{number}")), *then)


@pytest.mark.parametrize("answer", [END_TURN, CANCELLED])
@pytest.mark.parametrize(
    ("record", "goal"),
    [(BY_POLICY, {"until": "make"}), (m.record_with(retry_for=60), {})],
    ids=["policy", "timeout"],
)
def test_an_agent_that_stops_at_a_denial_is_asked_to_go_on_three_times(record, goal, answer):
    session = started(record=record, **goal)
    for number in range(4):
        session.advance()
        denied(session, number)
        session.wait(5)
        session.reload()
        session.report(e.ThoughtChunk(text="Hm."), answer)
    assert [each.cause for each in session.events(e.TurnQueued)] == ["prompt", *["feedback"] * 3]
    assert "denied: Run\n" in prompts(session)[1]


@pytest.mark.parametrize("more", [e.MessageChunk(text="I cannot."), m.tool("b", "completed")])
def test_an_agent_that_goes_on_after_a_denial_is_left_alone(more):
    session = started(record=BY_POLICY, until="make")
    denied(session, 1, more, END_TURN)
    session.run_command(0)
    assert session.ends == ["t1 completed end_turn"]


def test_so_is_one_that_is_not_meant_to_go_on_by_itself():
    session = started(record=BY_POLICY)
    denied(session, 1, END_TURN)
    assert session.info.attention == "denied"


def test_so_is_one_that_a_person_has_denied():
    session = started(record=m.record_with(retry_for=60))
    session.report(ASKED)
    session.apply(t.respond, "p_1", "reject_once")
    session.report(END_TURN)
    assert session.info.attention == "denied"


# Interrupting.


def test_an_interruption_keeps_the_chains_check_and_the_queue():
    session = started(turns=2, until="make")
    session.interrupt("use tabs")
    session.report(END_TURN)
    session.start_turn()
    session.report(END_TURN)
    session.run_command(0)
    session.start_turn()
    assert session.ends == ["t1 cancelled feedback", "t3 completed end_turn"]
    assert prompts(session) == ["go", "use tabs", "behind"]
    assert [each.command for each in session.events(e.CheckStarted)] == ["make"]


def test_an_interruption_ends_a_check_too_and_can_replace_it():
    session = checked()
    session.advance()
    session.interrupt("use ninja", until="ninja")
    session.command_gone()
    assert session.ends == ["t1 cancelled feedback"]
    assert session.state.queue[0].chain.goal.until == "ninja"


def test_interruptions_in_quick_succession_are_all_told_once():
    session = started()
    for text in ("one", "one", "two", "one"):
        session.interrupt(text, request_id=text)
    session.report(CANCELLED)
    session.start_turn()
    assert prompts(session) == ["go", "one\n\ntwo"]


@pytest.mark.parametrize("stage", ["queued", "starting", "answered"])
def test_only_a_turn_that_has_started_is_interrupted(stage):
    assert at(stage).interrupt("no") is None


# What a listing shows.


def test_the_task_is_the_start_of_the_persons_latest_prompt():
    session = started(turns=1)
    session.prompt("x" * 501)
    session.interrupt("no")
    session.report(CANCELLED)
    session.reboot()
    session.resume()
    assert session.info.task == "x" * 500


def test_stopping_an_idle_agent_is_no_activity():
    session = at("answered", idle_agent_timeout=60)
    session.wait(60)
    session.agent_gone()
    assert session.journal[-1].at == "60"
    assert session.info.updated_at == "0"


def test_withdrawing_the_last_prompt_does_not_hide_how_the_running_one_ends():
    session = started(turns=2)
    session.apply(t.withdraw, "t2")
    session.report(link.Answered(stop_reason="max_tokens"))
    session.reload()
    assert (session.info.attention, session.info.held_up_by.id) == ("ended_early", "t1")
    run(session)
    assert (session.info.attention, session.info.held_up_by) == (None, None)


def test_a_recap_after_an_interruption_has_the_task_and_then_the_correction():
    session = started(turns=1)
    session.interrupt("use ninja")
    session.report(CANCELLED)
    session.start_turn()
    session.report(LIMITED)
    (resumed,) = session.resume(fresh=True)
    session.agent_gone()
    session.start_turn()
    recap, order = prompts(session)[-1].split("</recap>")
    assert resumed.info.task == "go"
    assert "The unfinished request\n\ngo" in recap
    assert "ninja" not in recap
    assert order.endswith("you have been told:\n\nuse ninja")
