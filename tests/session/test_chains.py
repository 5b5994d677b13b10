"""Retries, checks, feedback, set-up and caps: what follows a turn, and what then counts."""

import pytest

from kandev_trio.protocol import events as e
from kandev_trio.protocol import link
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.outcome import Outcome
from kandev_trio.protocol.prompts import CONTINUATION
from kandev_trio.protocol.settings import Policy
from kandev_trio.protocol.values import evolve
from kandev_trio.session import chains
from kandev_trio.session import transitions as t
from kandev_trio.session.draft import KillCommand, Notify
from kandev_trio.session.next_step import RunCommand, StartAgent
from tests.session import machine as m
from tests.session.test_resuming import FIRST, turn
from tests.session.test_transitions import ASKED, END_TURN, at

LIMITED = link.Answered(fault=m.RATE_LIMITED)
CANCELLED = link.Answered(stop_reason="cancelled")


def prompts(session):
    return [each.text for each in session.sent(link.Prompt)]


def retry_when_due(session):
    """Let the waiting retry start, and return how long it had to wait."""
    seconds = session.state.waiting_retry.at - session.clock
    session.wait(seconds)
    session.start_turn()
    return seconds


def need_setup(draft, command):
    draft.record = evolve(draft.record, pending_setup=command)


def checked(until="make test", turns=1, **fields):
    """A session whose first turn has been answered, and is at its check."""
    session = m.Driver()
    session.prompt(until=until, **fields)
    for _ in range(turns - 1):
        session.prompt("behind")
    session.start_turn()
    session.report(END_TURN)
    return session


# Retries.


def test_a_failure_stays_one_and_its_retry_takes_its_place_without_a_slot_or_a_bell():
    session = at("started", turns=2, retry_for=60)
    session.report(LIMITED)
    (end,), info = session.events(e.TurnEnded), session.info
    assert end.outcome == "failed"
    assert end.reason == "rate_limited"
    assert end.followed_by == "t3"
    queued, scheduled = session.journal[-2:]
    assert queued.cause == "retry"
    assert queued.follows == "t1"
    assert queued.prompt == CONTINUATION + "go"
    assert scheduled.turn_id == "t3"
    assert scheduled.attempt == 1
    assert scheduled.code == "rate_limited"
    assert info.state == "running"
    assert info.attention is None
    assert info.last_agent_error is None
    assert info.open_turns == ("t3", "t2")
    assert info.last_turn.id == "t2"
    assert info.retry_at == scheduled.retry_at == "1970-01-01T00:00:02.000000Z"
    assert not session.state.wants_slot
    assert not session.did(Notify)
    retry_when_due(session)
    session.report(END_TURN)
    session.start_turn()
    session.report(END_TURN)
    session.reboot()
    assert session.info.state == "idle"
    assert session.info.last_turn.id == "t2"
    assert session.resume() == []


def test_the_wait_doubles_until_retry_for_is_used_up():
    session, waits = at("started", turns=2, retry_for=1000), []
    session.report(LIMITED)
    while session.state.waiting_retry:
        waits.append(retry_when_due(session))
        session.report(LIMITED)
    assert waits == [2, 4, 8, 16, 32, 64, 128, 240, 240, 240]
    assert session.info.attention == "failed"
    assert session.ends[-1] == "t2 stopped earlier_turn_failed"
    assert prompts(session)[-1] == CONTINUATION + "go"


def test_real_work_starts_the_doubling_and_retry_for_again():
    session = at("started", retry_for=5)
    for _ in range(12):
        session.report(*(m.tool(name, "completed") for name in "abcde"), LIMITED)
        assert retry_when_due(session) == 2


def test_a_provider_that_fails_after_each_tool_call_is_not_retried_for_ever():
    session, waits = at("started", retry_for=600), []
    for _ in range(20):
        session.report(m.tool("a", "completed"), LIMITED)
        if not session.state.waiting_retry:
            break
        waits.append(retry_when_due(session))
    assert waits == [2, 4, 8, 16, 32, 64, 128, 240, 240, 240, 240]
    assert session.info.state == "failed"


@pytest.mark.parametrize(
    ("code", "retryable", "lifts_in", "jitter", "starts_in"),
    [
        ("rate_limited", True, None, 1, 2.5),
        ("provider_unavailable", True, None, 0, 2),
        ("quota_exceeded", False, None, 0, None),
        ("quota_exceeded", False, 90, 0, 90),
        ("quota_exceeded", False, -90, 0, 2),
        ("quota_exceeded", False, 101, 0, None),
        ("agent_exited", True, None, 0, 2),
        ("agentctl_exited", True, None, 0, None),
        ("auth_required", False, None, 0, None),
    ],
)
def test_when_a_retry_starts(code, retryable, lifts_in, jitter, starts_in):
    error = e.Failure(code=code, message="", confidence="", rule="", retryable=retryable, hint="")
    error = evolve(error, retry_at=lifts_in and e.timestamp(1000 + lifts_in))
    end = chains.End(turn=turn(), outcome=Outcome.FAILED, reason=code, error=error, prompt=FIRST)
    then = chains.after_turn(end, chains.Remedies(retry_for=100, now=1000, jitter=jitter))
    assert (then.retry.at - 1000 if isinstance(then, chains.NextTurn) else None) == starts_in


def test_a_crash_is_retried_three_times_however_much_work_comes_between():
    session = at("started", retry_for=1000)
    for _ in range(3):
        session.report(m.tool("a", "completed"))
        session.agent_gone(m.DIED)
        retry_when_due(session)
    session.agent_gone(m.DIED)
    assert session.info.state == "failed"
    assert len(prompts(session)) == 4


def test_a_shorter_retry_for_does_not_drop_the_work_that_waits():
    session = at("started", turns=2, retry_for=60)
    session.report(LIMITED)
    session.change_settings(retry_for=0)
    session.wait(0)
    retry_when_due(session)
    assert session.ends[1:] == []
    assert len(prompts(session)) == 2


def test_a_retry_that_has_missed_its_window_never_starts():
    session = at("started", turns=2, retry_for=60)
    session.report(LIMITED)
    session.wait(61)
    session.wait(0)
    assert session.ends[1:] == ["t3 stopped retry_expired", "t2 stopped earlier_turn_failed"]


def test_a_retry_keeps_its_time_and_its_place_across_a_crash_and_resume_starts_it_now():
    session = at("started", turns=2, retry_for=60)
    session.report(LIMITED)
    retry_at = session.info.retry_at
    session.reboot()
    assert session.info.state == "stopped"
    assert session.info.last_agent_error is None
    assert [each.info.follows for each in session.resume_unasked()] == ["t3", "t2"]
    assert session.info.retry_at == retry_at
    assert not session.can_begin_turn
    assert [each.id for each in session.resume()] == ["t4", "t5"]
    assert session.info.retry_at is None
    assert session.can_begin_turn


@pytest.mark.parametrize(("then", "crashes"), [(lambda _: None, 0), (retry_when_due, 1)])
def test_a_crash_is_not_blamed_on_a_retry_that_only_waited(then, crashes):
    session = at("started", retry_for=60)
    session.report(LIMITED)
    then(session)
    session.reboot()
    assert chains.crashes_so_far(session.state.interrupted[0]) == crashes


def test_a_cancel_that_names_the_first_turn_reaches_its_chain():
    session = at("started", turns=2, retry_for=60)
    session.report(LIMITED)
    session.cancel("t1")
    assert session.ends[1:] == ["t3 cancelled user"]
    assert session.can_begin_turn
    session.start_turn()
    session.prompt()
    session.report(LIMITED)
    retry_when_due(session)
    session.cancel("t2")
    session.report(LIMITED)
    assert session.ends[3:] == ["t4 cancelled user", "t5 cancelled user"]
    assert session.info.state == "idle"


# Checks.


def test_a_failed_check_is_followed_up_until_the_attempts_are_used():
    session = checked(turns=2, max_attempts=2, timeout=9)
    session.run_command(1, "3 failed")
    session.start_turn()
    assert all(part in prompts(session)[1] for part in ("make test", "3 failed", "status 1"))
    assert session.next_deadline == 9
    session.report(END_TURN)
    session.run_command(None)
    assert [each.attempt for each in session.events(e.CheckStarted)] == [1, 2]
    assert session.ends == [
        *("t1 completed check_failed", "t3 completed check_failed"),
        "t2 stopped earlier_turn_failed",
    ]
    session.reboot()
    assert session.info.attention == "check_failed"


@pytest.mark.parametrize("passes", [True, False])
def test_resume_begins_with_the_check_and_prompts_only_if_that_fails(passes):
    session = checked(max_attempts=1)
    session.run_command(1)
    session.reboot()
    session.resume()
    session.advance()
    assert session.state.agent is None
    session.run_command(0 if passes else 1)
    assert [each.info.cause for each in session.state.queue] == ([] if passes else ["check"])
    assert session.info.attention is None
    assert len(prompts(session)) == 1


def test_resume_begins_with_the_check_also_if_the_folder_must_be_set_up_again():
    session = checked(max_attempts=1)
    session.run_command(1)
    session.apply(need_setup, "npm ci")
    session.resume()
    session.advance()
    session.run_command(0)
    assert session.next_step == RunCommand("make test")


def test_no_prompt_of_ours_becomes_the_title():
    session = checked(max_attempts=2)
    session.run_command(1)
    session.start_turn()
    session.report(link.Titled(title="Fix it"))
    for ours in (prompts(session)[-1], CONTINUATION):
        session.report(link.Titled(title=ours[:27] + "..."))
    assert session.info.title == "Fix it"


def test_a_check_that_cannot_be_run_is_no_failure_of_the_agent():
    session = checked()
    session.advance()
    session.command_gone(fault=link.Fault(stage=link.Stage.START, message="cannot run sh"))
    assert session.ends == ["t1 failed start_failed"]
    assert not session.events(e.AgentFailed)


def test_a_check_that_passes_outweighs_what_was_denied():
    session = m.Driver(permission_timeout=1)
    session.prompt(until="true")
    session.start_turn()
    session.report(ASKED)
    session.wait(1)
    session.report(e.MessageChunk(text="I did without."), END_TURN)
    session.run_command(0)
    assert session.ends == ["t1 completed end_turn"]
    assert session.info.attention is None


@pytest.mark.parametrize("answer", [link.Answered(stop_reason="refusal"), CANCELLED])
def test_another_stop_reason_ends_the_chain_unchecked(answer):
    session = m.Driver()
    session.prompt(until="true")
    session.start_turn()
    session.report(answer)
    assert session.state.queue == ()
    assert session.events(e.CheckStarted) == []


def shut_down(session):
    session.shutting_down = True
    session.apply(t.interrupt_for_shutdown)


@pytest.mark.parametrize(
    ("interrupt", "end"),
    [
        (m.Driver.cancel, "cancelled user"),
        (lambda session: session.wait(9), "cancelled timeout"),
        (shut_down, "stopped backend_shutdown"),
        (m.Driver.reboot, "stopped backend_crash"),
        (lambda session: session.command_gone(fault=m.RUNTIME_DIED), "stopped agentctl_exited"),
    ],
)
def test_an_interrupted_check_is_killed_and_only_it_is_resumed(interrupt, end):
    session = checked(timeout=9)
    session.advance()
    interrupt(session)
    session.command_gone()
    assert session.ends == [f"t1 {end}"]
    assert session.did(KillCommand)
    (check,) = session.events(e.CheckEnded)
    assert check.exit_status is None
    assert check.interrupted
    session.reboot()
    resumed = [(each.kind, each.chain.attempts.checks) for each in session.resume_unasked()]
    assert resumed == ([] if end == "cancelled user" else [("check", 0)])


def test_a_check_does_not_need_the_agent():
    session = checked()
    session.agent_gone(m.DIED)
    session.run_command(0)
    assert session.ends == ["t1 completed end_turn"]


def test_a_new_conversation_is_told_what_the_work_was():
    session = checked()
    session.run_command(1)
    session.reboot()
    session.resume(fresh=True)
    session.start_turn()
    assert "## The unfinished request\n\ngo\n</recap>" in prompts(session)[-1]


def test_so_is_an_agent_that_cannot_load_the_old_one():
    session = checked()
    session.agent_gone(m.DIED)
    session.run_command(1)
    session.advance()
    session.report(evolve(m.ready(), conversation_id="c_2"))
    session.advance()
    assert prompts(session)[-1].endswith("this request:\n\ngo")


# Feedback and set-up.


def test_a_denial_with_a_message_interrupts_the_turn_and_the_queue_goes_on():
    session = at("started", turns=2)
    session.report(ASKED)
    with pytest.raises(InvalidRequest, match="only deny"):
        session.apply(t.respond, "p_1", "allow_once", message="no")
    session.apply(t.respond, "p_1", "reject_once", message="use make")
    session.report(END_TURN)
    session.start_turn()
    assert session.ends == ["t1 cancelled feedback"]
    assert prompts(session) == ["go", "use make"]
    assert session.info.open_turns == ("t3", "t2")


@pytest.mark.parametrize(("then", "unsent"), [(m.Driver.cancel, []), (lambda _: None, ["why"])])
def test_feedback_outlives_a_crash_but_not_a_cancel(then, unsent):
    session = at("started")
    session.report(ASKED)
    session.apply(t.respond, "p_1", None, message="why")
    then(session)
    session.reboot()
    assert [each.prompt for each in session.info.unsent] == unsent


def test_set_up_runs_before_the_agent_until_it_has_succeeded_once():
    session = at("queued", turns=2, retry_for=60)
    session.apply(need_setup, "npm ci")
    session.advance()
    session.run_command(1, "no lock file")
    assert session.ends == ["t1 failed setup_failed", "t2 stopped earlier_turn_failed"]
    assert "no lock file" in session.info.last_agent_error.message
    session.resume()
    session.advance()
    assert session.state.agent is None
    session.run_command(0)
    assert session.next_step == StartAgent()
    assert session.state.record.pending_setup is None


# Caps.


@pytest.mark.parametrize(
    ("cap", "report"),
    [
        ({"max_cost": 1.0}, link.Metered(cost=1.0)),
        ({"max_tokens": 10}, link.Metered(input_tokens=6, output_tokens=4)),
    ],
)
def test_a_turn_that_answers_in_time_completes_and_no_other_starts(cap, report):
    session = at("started", turns=2, **cap)
    session.report(report)
    session.wait(1.9)
    session.report(END_TURN)
    session.prompt()
    assert session.ends == ["t1 completed end_turn", "t2 stopped budget", "t3 stopped budget"]
    assert session.info.attention == "budget"
    assert len(prompts(session)) == 1
    session.change_settings(**dict.fromkeys(cap, 0))
    assert session.info.attention == "stopped"
    session.agent_gone()
    session.resume()
    assert session.can_begin_turn


@pytest.mark.parametrize(
    ("cap", "ends"), [(1, ["t1 stopped budget"]), (5, ["t1 completed end_turn"])]
)
def test_a_turn_that_goes_on_past_its_cap_is_interrupted(cap, ends):
    session = at("started", max_cost=1)
    session.report(link.Metered(cost=2))
    session.change_settings(max_cost=cap)
    session.wait(2)
    assert bool(session.sent(link.Cancel)) == (cap == 1)
    session.report(END_TURN)
    assert session.ends == ends


def test_a_cap_stops_follow_ups_too():
    session = checked()
    session.change_settings(max_cost=1, permissions=Policy.ALLOW)
    session.report(link.Metered(cost=1))
    session.run_command(1)
    assert session.ends == ["t1 completed check_failed", "t2 stopped budget"]


def test_a_cap_that_nothing_counts_for_is_told_once():
    session = at("started", turns=2, max_cost=1, max_tokens=99)
    session.report(link.Metered(input_tokens=1), END_TURN)
    session.start_turn()
    session.report(END_TURN)
    assert session.notices == ["cap_unenforced"]


def test_the_queue_does_not_overtake_a_turn_that_a_cap_has_interrupted():
    session = at("started", turns=2, max_cost=1)
    session.report(link.Metered(cost=2))
    session.wait(2)
    session.change_settings(max_cost=5)
    session.report(CANCELLED)
    assert session.ends == ["t1 stopped budget", "t2 stopped budget"]
    assert [each.info.follows for each in session.resume()] == ["t1", "t2"]
