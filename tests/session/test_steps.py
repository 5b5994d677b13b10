"""The transitions for a turn's steps, and for requests that concern the agent's process."""

import pytest

from kandev_trio.protocol import events as e
from kandev_trio.protocol import link
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.mcp import HOST_SERVER, McpServer
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.values import evolve
from kandev_trio.session import transitions as t
from kandev_trio.session.draft import Send
from kandev_trio.session.next_step import RunCommand
from kandev_trio.session.state import Checking, Preparing, SettingUp, Starting
from tests.session import machine as m
from tests.session.test_chains import LIMITED, checked, prompts
from tests.session.test_transitions import ASKED, END_TURN, UNSENT, at

WITH_DAEMONS_ENVIRONMENT = evolve(m.HERE, environment="daemon")
NEEDS_SETUP = evolve(m.RECORD, pending_setup="npm ci")


def prompted(record=m.RECORD, placement=m.HERE, **goal):
    session = m.Driver(record)
    session.placement = placement
    session.prompt(**goal)
    return session


# Requests.


def test_stop_agent_cancels_the_turns_and_stops_the_agent_once_it_has_answered():
    session = at("started", turns=2)
    session.apply(t.stop_agent)
    assert not session.sent(link.Stop)
    session.report(END_TURN)
    assert session.ends == ["t2 cancelled user", "t1 cancelled user"]
    assert session.sent(link.Stop)


@pytest.mark.parametrize("transition", [t.stop_agent, t.tools_given])
def test_no_request_stops_an_agent_that_could_not_load_its_conversation(transition):
    with pytest.raises(InvalidRequest, match="load"):
        at("answered", capabilities=()).apply(transition)


@pytest.mark.parametrize(
    ("placement", "capabilities", "reason"),
    [
        (WITH_DAEMONS_ENVIRONMENT, ("load",), "settings_changed"),
        (WITH_DAEMONS_ENVIRONMENT, (), None),
        (m.HERE, ("load",), None),
    ],
)
def test_environment_given_replaces_an_agent_that_has_the_daemons(placement, capabilities, reason):
    session = prompted(placement=placement)
    session.start_turn(capabilities)
    session.apply(t.environment_given)
    assert session.state.agent.stop_reason == reason
    assert session.state.record.has_own_environment


def test_tools_given_replaces_the_agent():
    session = at("answered")
    session.apply(t.tools_given)
    assert session.state.record.has_tools
    assert session.sent(link.Stop)


@pytest.mark.parametrize("order", [1, -1])
def test_tools_given_and_a_server_with_their_name_exclude_each_other(order):
    session = m.Driver()
    first, second = (
        lambda: session.apply(t.tools_given),
        lambda: session.change_settings(mcp_servers={HOST_SERVER: McpServer(command="x")}),
    )[::order]
    first()
    with pytest.raises(InvalidRequest, match=HOST_SERVER):
        second()


def test_respond_keeps_the_rule_of_a_denial_as_a_deny_rule():
    session = at("started")
    session.report(ASKED)
    session.apply(t.respond, "p_1", "reject_once", rule="shell(rm *)")
    assert session.info.deny == ("shell(rm *)",)


def test_respond_with_a_message_outside_a_turn_queues_it_as_a_prompt():
    session = at("answered")
    session.report(ASKED)
    session.apply(t.respond, "p_1", None, message="leave it")
    session.start_turn()
    assert prompts(session) == ["go", "leave it"]


def test_respond_with_a_message_never_drops_the_prompts_that_were_not_sent():
    session = at("started", turns=2)
    session.report(LIMITED)
    session.report(ASKED)
    session.apply(t.respond, "p_1", None, message="leave it")
    assert [turn.info.prompt for turn in session.state.queue] == ["leave it"]
    assert [turn.id for turn in session.info.unsent] == ["t2"]


def test_resume_of_a_waiting_retry_begins_its_back_off_anew():
    session = at("started", retry_for=60)
    session.report(LIMITED)
    (turn,) = session.resume()
    assert turn.retry is None
    assert turn.chain.attempts.retries == 0


def test_stop_for_removal_leaves_an_interrupted_run_free_to_resume():
    session = at("started")
    session.reboot()
    session.apply(t.stop_for_removal)
    assert not session.info.cancelled


# A turn's steps.


def test_let_retry_go_makes_the_retry_want_a_slot():
    session = at("started", retry_for=60)
    session.report(LIMITED)
    assert not session.state.wants_slot
    session.apply(t.let_retry_go)
    assert session.state.wants_slot


def test_begin_turn_does_not_hold_earlier_output_against_it():
    session = at("answered", turns=2)
    session.report(e.MessageChunk(text="between turns"))
    session.step()
    assert session.state.phase == Preparing()
    assert session.state.stored_bytes == 0


def test_connected_notes_the_runtime_and_that_nothing_is_left_on_the_last():
    session = m.Driver(evolve(m.RECORD, last_runtime="r_1", left_working=True))
    session.apply(t.connected, "r_2")
    assert session.state.record.last_runtime == "r_2"
    assert not session.state.record.left_working


@pytest.mark.parametrize(
    ("record", "phase"), [(m.RECORD, Starting()), (NEEDS_SETUP, SettingUp(command="npm ci"))]
)
def test_prepared_leads_to_the_set_up_if_that_is_due_and_else_to_the_agent(record, phase):
    session = prompted(record)
    session.step()
    session.apply(t.prepared)
    assert session.state.phase == phase


@pytest.mark.parametrize("session_at_command", [checked, lambda: prompted(NEEDS_SETUP)])
def test_prepared_a_second_time_takes_no_turn_back(session_at_command):
    session = session_at_command()
    session.advance()
    before = session.state.phase
    session.apply(t.prepared)
    assert session.state.phase == before


@pytest.mark.parametrize(
    ("had", "placement", "words"),
    [
        ("has_own_environment", WITH_DAEMONS_ENVIRONMENT, "whole environment"),
        ("has_own_environment", evolve(WITH_DAEMONS_ENVIRONMENT, host="far"), "pass_env"),
        ("has_tools", m.HERE, "give them again"),
    ],
)
def test_agent_starting_tells_what_was_lost_with_the_last_supervisor(had, placement, words):
    session = prompted(evolve(m.RECORD, **{had: True}), placement)
    session.advance()
    (notice,) = session.events(e.AgentNotice)
    assert words in notice.message


def test_only_what_sets_an_agent_to_work_waits_for_the_disk():
    session = at("started")
    for name, option in ("p_1", "allow_once"), ("p_2", "reject_once"):
        session.report(link.Asked(request=m.request(name)))
        session.apply(t.respond, name, option)
    session.cancel()
    sent = [(type(each.command.message), each.once_synced) for each in session.did(Send)]
    assert sent == [
        (link.Prompt, True),
        (link.Permit, True),
        (link.Permit, False),
        (link.Cancel, False),
    ]


@pytest.mark.parametrize(
    ("capabilities", "carry_them"), [((), [True, False]), (("system-prompt",), [False, False])]
)
def test_send_prompt_gives_instructions_once_unless_the_agent_has_them(capabilities, carry_them):
    session = m.Driver(m.record_with(instructions="Be brief."))
    for _ in range(2):
        session.prompt()
        session.start_turn(capabilities)
        session.report(END_TURN)
    assert ["Be brief." in text for text in prompts(session)] == carry_them


def test_send_prompt_asks_for_the_schema():
    session = prompted(output={"required": ["colour"]})
    session.start_turn()
    assert "colour" in prompts(session)[0]


def test_output_judged_to_fit_completes_the_turn():
    session = checked(until=None, output={})
    session.apply(t.output_judged, None)
    assert session.ends == ["t1 completed end_turn"]
    assert session.info.last_turn.output_fits


def test_output_judged_to_fit_leads_to_the_check():
    session = checked(output={})
    session.apply(t.output_judged, None)
    assert session.next_step == RunCommand("make test")


def test_output_judged_not_to_fit_tells_the_agent_why_and_runs_no_check():
    session = checked(output={})
    session.apply(t.output_judged, "it is not JSON")
    session.start_turn()
    assert session.ends == ["t1 completed invalid_output"]
    assert "it is not JSON" in prompts(session)[1]
    assert not session.events(e.CheckStarted)


def test_output_judged_too_late_changes_nothing():
    session = checked(output={})
    session.cancel()
    session.apply(t.output_judged, "it is not JSON")
    assert session.ends == ["t1 cancelled user"]
    assert not session.notices


def test_resume_after_invalid_output_asks_for_another_answer():
    session = checked(output={}, max_attempts=1)
    session.apply(t.output_judged, "it is not JSON")
    session.reboot()
    session.resume()
    session.start_turn()
    assert "it is not JSON" in prompts(session)[1]


def test_command_starting_announces_a_check():
    session = checked()
    session.apply(t.command_starting, "x9", m.HERE)
    assert isinstance(session.state.phase, Checking)
    assert session.state.command_process.execution_id == "x9"
    assert [each.command for each in session.events(e.CheckStarted)] == ["make test"]


def test_command_starting_announces_a_set_up():
    session = prompted(NEEDS_SETUP)
    session.advance()
    assert session.notices == ["setup"]


@pytest.mark.parametrize(("turns", "ends"), [(0, []), (2, ["t1 failed internal_error", UNSENT])])
def test_fail_turn_fails_the_head_of_the_queue_if_there_is_one(turns, ends):
    session = at("queued", turns=turns)
    session.apply(t.fail_turn, m.BUG)
    assert session.ends == ends


def test_time_passed_does_nothing_before_a_deadline():
    session = prompted(timeout=10)
    session.start_turn()
    session.wait(9.9)
    assert not session.last_draft.effects


def test_time_passed_soon_stops_an_idle_agent_that_holds_a_slurm_job():
    session = prompted(placement=evolve(m.FAR_AWAY, job_id="7"))
    session.start_turn()
    session.report(END_TURN)
    session.wait(5)
    assert session.state.agent.stop_reason == "idle"


@pytest.mark.parametrize(("shutting_down", "stops"), [(False, 1), (True, 0)])
def test_settle_stops_a_retired_agent_unless_a_shutdown_will(shutting_down, stops):
    session = at("started")
    session.change_settings(model="large")
    session.shutting_down = shutting_down
    session.report(END_TURN)
    assert len(session.sent(link.Stop)) == stops


def test_settle_keeps_a_turn_at_a_cap_from_an_agent_that_is_coming_up():
    session = at("starting", max_cost=1)
    session.report(link.Metered(cost=1))
    assert session.ends == ["t1 stopped budget"]


def test_recover_keeps_the_retry_that_follows_this_very_end():
    session = at("started", turns=2, retry_for=60)
    session.agent_gone(link.halted("lease_expired"))
    session.apply(t.recover, Reason.LEASE_EXPIRED)
    assert session.info.open_turns == ("t3", "t2")


@pytest.mark.parametrize("problem", [None, "it is not JSON"])
def test_output_judged_after_the_flag_is_set_leaves_the_turn_to_the_shutdown(problem):
    session = checked(until=None, output={})
    session.shutting_down = True
    session.apply(t.output_judged, problem)
    session.apply(t.interrupt_for_shutdown)
    assert session.ends == ["t1 stopped backend_shutdown"]
