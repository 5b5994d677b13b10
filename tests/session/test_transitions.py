"""Each transition of a session, from each place where it can happen."""

from math import inf

import pytest

from kandev_trio.protocol import events as e
from kandev_trio.protocol import limits, link
from kandev_trio.protocol.errors import InvalidRequest, Unavailable
from kandev_trio.protocol.prompts import Attachment
from kandev_trio.protocol.settings import Policy
from kandev_trio.session import folder, reports
from kandev_trio.session import transitions as t
from kandev_trio.session.draft import Abort, FinishTurn, Notify, Send
from kandev_trio.session.state import FolderUse
from tests.session import machine as m

END_TURN = link.Answered(stop_reason="end_turn")
ASKED = link.Asked(request=m.request())
IMAGE = Attachment(uri="file:///a.png", media_type="image/png", data="")
UNSENT = "t2 stopped earlier_turn_failed"


def at(stage, turns=1, capabilities=("load",), **config):
    """A session whose first turn is `queued`, `starting`, `started` or `answered`."""
    session = m.Driver(**config)
    for _ in range(turns):
        session.prompt()
    if stage == "starting":
        session.advance()
    elif stage != "queued":
        session.start_turn(capabilities)
    if stage == "answered":
        session.report(END_TURN)
    return session


def answers(session):
    return [(each.option_id, each.by) for each in session.events(e.PermissionResolved)]


def test_a_turn_takes_its_path_and_the_next_gets_the_same_agent():
    session = at("started", turns=2)
    session.report(e.MessageChunk(text="hi"), END_TURN, e.MessageChunk(text="late"))
    session.start_turn()
    assert [(event.type, event.turn_id) for event in session.journal] == [
        ("turn.queued", "t1"),
        ("turn.queued", "t2"),
        ("agent.started", "t1"),
        ("turn.started", "t1"),
        ("message.chunk", "t1"),
        ("turn.ended", "t1"),
        ("message.chunk", None),
        ("turn.started", "t2"),
    ]


def test_the_queue_has_a_limit_behind_its_head():
    session = at("queued", turns=limits.QUEUED_TURNS + 1)
    with pytest.raises(InvalidRequest, match="the limit"):
        session.prompt()


@pytest.mark.parametrize(
    "ask",
    [
        m.Driver.prompt,
        m.Driver.resume,
        m.Driver.change_settings,
        lambda session: session.apply(t.respond, "p_1", "allow_once"),
        lambda session: session.apply(t.stop_agent),
        lambda session: session.apply(t.withdraw, "t1"),
        lambda session: session.apply(t.tools_given),
    ],
)
def test_no_work_is_admitted_in_a_shutdown(ask):
    session = at("started")
    session.report(ASKED)
    session.shutting_down = True
    with pytest.raises(Unavailable):
        ask(session)


@pytest.mark.parametrize(
    ("answer", "ends", "stops"),
    [
        (END_TURN, ["t1 completed end_turn"], 0),
        (link.Answered(stop_reason="cancelled"), ["t1 cancelled agent"], 0),
        (link.Answered(fault=m.RATE_LIMITED), ["t1 failed rate_limited", UNSENT], 0),
        (link.Answered(fault=m.LOGGED_OUT), ["t1 failed auth_required", UNSENT], 1),
    ],
)
def test_an_answer_ends_the_turn(answer, ends, stops):
    session = at("started", turns=2)
    session.report(answer)
    assert session.ends == ends
    assert len(session.sent(link.Stop)) == stops


@pytest.mark.parametrize(
    ("stage", "fault", "ends", "failures"),
    [
        ("started", m.DIED, ["t1 failed agent_exited", UNSENT], 1),
        ("started", None, ["t1 failed agent_exited", UNSENT], 1),
        ("started", m.BUG, ["t1 failed internal_error", UNSENT], 1),
        ("started", m.RUNTIME_DIED, ["t1 failed agentctl_exited", "t2 stopped agentctl_exited"], 1),
        ("starting", m.RUNTIME_DIED, [f"t{n} stopped agentctl_exited" for n in (1, 2)], 0),
        ("answered", m.DIED, ["t1 completed end_turn"], 1),
        ("answered", m.BUG, ["t1 completed end_turn", "t2 failed internal_error"], 1),
    ],
)
def test_an_agents_end_is_put_down_to_its_cause(stage, fault, ends, failures):
    session = at(stage, turns=2)
    session.agent_gone(fault)
    assert session.ends == ends
    assert len(session.events(e.AgentFailed)) == failures
    assert session.state.agent is None


def test_a_shutdown_does_not_hide_a_death_that_was_observed_before_it():
    session = at("started")
    session.shutting_down = True
    session.apply(reports.agent_gone, m.DIED, shutting_down=False)
    assert session.ends == ["t1 failed agent_exited"]


@pytest.mark.parametrize(
    ("stage", "named", "ended_at_once", "cancels"),
    [
        ("queued", None, "t1 t2 t3", 0),
        ("starting", None, "t1 t2 t3", 0),
        ("started", None, "t2 t3", 1),
        ("started", "t1", "t2 t3", 1),
        ("started", "t2", "t2", 0),
        ("started", "t9", "", 0),
    ],
)
def test_a_cancel_ends_unsent_turns_and_tells_the_agent_once(stage, named, ended_at_once, cancels):
    session = at(stage, turns=3)
    session.cancel(named)
    session.cancel(named)
    assert session.ends == [f"{turn} cancelled user" for turn in ended_at_once.split()]
    assert len(session.sent(link.Cancel)) == cancels


def test_a_cancel_in_a_shutdown_only_keeps_the_run_from_coming_back():
    session = at("started")
    session.shutting_down = True
    session.cancel()
    session.report(END_TURN)
    assert session.ends == ["t1 stopped backend_shutdown"]
    assert session.state.record.cancelled_run == session.state.last_turn.run


def test_a_timeout_goes_from_cancel_to_stop_to_kill():
    session = m.Driver()
    session.prompt(timeout=10)
    session.start_turn()
    steps = []
    for _ in range(3):
        session.wait(session.next_deadline - session.clock)
        last = session.effects[-1]
        steps.append(
            (session.clock, type(last.command.message if isinstance(last, Send) else last))
        )
    assert steps == [(10, link.Cancel), (13, link.Stop), (17, Abort)]
    session.agent_gone()
    assert session.ends == ["t1 cancelled timeout"]
    assert session.journal[-1].reason == "cancel_ignored"


@pytest.mark.parametrize(
    ("stage", "capabilities", "timeout", "deadline"),
    [
        ("answered", ("load",), 60, 60),
        ("answered", ("resume",), 60, 60),
        ("answered", (), 60, inf),
        ("answered", ("load",), 0, inf),
        ("started", ("load",), 60, inf),
    ],
)
def test_only_an_idle_agent_that_can_come_back_is_stopped(stage, capabilities, timeout, deadline):
    session = at(stage, capabilities=capabilities, idle_agent_timeout=timeout)
    assert session.next_deadline == deadline
    session.wait(60)
    assert bool(session.sent(link.Stop)) == (deadline == 60)


@pytest.mark.parametrize(
    ("happening", "answer"),
    [
        (lambda s: s.apply(t.respond, "p_1", "allow_always"), ("allow_always", "user")),
        (lambda s: s.apply(t.respond, "p_1", None), (None, "user")),
        (lambda s: s.change_settings(permissions=Policy.ALLOW), ("allow_once", "policy")),
        (lambda s: s.change_settings(permissions=Policy.DENY), ("reject_once", "policy")),
        (lambda s: s.wait(5), ("reject_once", "timeout")),
        (lambda s: s.cancel(), (None, "cancel")),
        (lambda s: s.report(link.Withdrawn(permission_id="p_1")), (None, "agent")),
        (lambda s: s.report(END_TURN), (None, "turn_ended")),
        (lambda s: s.agent_gone(m.DIED), (None, "agent_stopped")),
        (lambda s: s.apply(t.interrupt_for_shutdown), (None, "backend_shutdown")),
    ],
)
def test_a_request_is_resolved_and_the_agent_is_told(happening, answer):
    session = at("started", permission_timeout=5)
    session.report(ASKED)
    assert session.did(Notify) == [Notify(*session.info.pending_permissions)]
    happening(session)
    assert answers(session) == [answer]
    assert session.sent(link.Permit) == [link.Permit(permission_id="p_1", option_id=answer[0])]


@pytest.mark.parametrize(
    ("permission_id", "option", "why"),
    [("p_2", None, "no permission request 'p_2'"), ("p_1", "maybe", "offered: allow_always")],
)
def test_an_answer_that_fits_no_request_is_refused(permission_id, option, why):
    session = at("started")
    session.report(ASKED)
    with pytest.raises(InvalidRequest, match=why):
        session.apply(t.respond, permission_id, option)


def test_no_policy_approves_for_a_cancelled_turn():
    session = at("started")
    session.change_settings(permissions=Policy.ALLOW)
    session.cancel()
    session.report(ASKED)
    assert answers(session) == [(None, "cancel")]


def test_no_policy_approves_in_a_shutdown():
    session = at("started")
    session.change_settings(permissions=Policy.ALLOW)
    session.shutting_down = True
    session.report(ASKED)
    assert answers(session) == [(None, "backend_shutdown")]


def test_a_turn_counts_its_answers():
    session = at("started", permission_timeout=5)
    session.report(*(link.Asked(request=m.request(name)) for name in "abc"))
    session.apply(t.respond, "a", "allow_once")
    session.apply(t.respond, "b", "reject_once")
    session.wait(5)
    turn = session.info.last_turn
    assert turn.permissions_allowed == 1
    assert turn.permissions_denied == 2
    assert turn.permissions_timed_out == 1
    assert session.info.missed_permissions == 1


def test_new_settings_replace_the_agent_between_turns():
    session = at("started", turns=2)
    session.change_settings(model="large")
    assert not session.sent(link.Stop)
    session.report(END_TURN)
    assert session.sent(link.Stop)
    assert not session.can_begin_turn
    session.agent_gone()
    session.start_turn()
    assert [agent.resumed for agent in session.events(e.AgentStarted)] == [False, True]


def test_new_settings_are_refused_if_they_would_lose_the_conversation():
    with pytest.raises(InvalidRequest, match="cannot load"):
        at("answered", capabilities=()).change_settings(mode="plan")


def test_a_session_that_is_being_removed_admits_no_turn():
    session = at("started")
    session.apply(folder.occupy, FolderUse.REMOVED)
    with pytest.raises(InvalidRequest, match="being removed"):
        session.prompt()
    session.apply(t.stop_for_removal)
    session.report(END_TURN)
    session.agent_gone()
    assert session.ends == ["t1 cancelled user"]
    assert session.journal[-1].reason == "session_removed"
    session.apply(folder.vacate)
    assert session.prompt().id == "t2"


def test_an_image_is_not_sent_to_an_agent_that_takes_none():
    session = m.Driver()
    session.prompt(attachments=(IMAGE,))
    session.start_turn()
    assert session.info.state == "failed"
    assert session.sent(link.Prompt) == []


@pytest.mark.parametrize(("fresh", "attachments"), [(False, ()), (True, (IMAGE,))])
def test_a_conversation_gets_its_attachments_once(fresh, attachments):
    session = m.Driver()
    session.prompt(attachments=(IMAGE,))
    session.start_turn(("load", "images"))
    session.report(e.MessageChunk(text="seen"))
    session.agent_gone(m.DIED)
    session.resume(fresh=fresh)
    session.start_turn(("load", "images"))
    assert session.events(e.AgentStarted)[-1].resumed is not fresh
    assert session.sent(link.Prompt)[-1].attachments == attachments


@pytest.mark.parametrize(
    ("stage", "ends"),
    [("started", ["t1 failed output_limit", UNSENT]), ("answered", ["t1 completed end_turn"])],
)
def test_a_flood_ends_its_agent_and_fails_only_a_turn_that_made_it(stage, ends):
    session = at(stage, turns=2, max_turn_bytes=1000)
    session.report(e.MessageChunk(text="x" * 1000))
    (abort,) = session.did(Abort)
    session.agent_gone(abort.fault)
    assert session.ends == ends
    assert [each.error.code for each in session.events(e.AgentFailed)] == ["output_limit"]


def test_a_flood_between_turns_is_no_failure_in_a_shutdown():
    session = at("answered", max_turn_bytes=1000)
    session.shutting_down = True
    session.report(e.MessageChunk(text="x" * 1000))
    assert session.did(Abort)
    assert not session.events(e.AgentFailed)


def test_a_stall_lasts_until_the_next_frame():
    session = at("started")
    session.report(link.Stalled(event=e.TurnStalled(seconds=300)))
    assert session.info.stalled
    session.report(e.MessageChunk(text="back"))
    assert not session.info.stalled


def test_cost_is_shared_out_among_turns():
    session = at("started", turns=2)
    session.report(link.Metered(cost=1.0), END_TURN)
    session.start_turn()
    session.report(link.Metered(cost=1.5), END_TURN)
    assert [session.turn(name).info.usage.cost for name in ("t1", "t2")] == [1.0, 0.5]
    assert session.info.usage.cost == 1.5


@pytest.mark.parametrize(("stage", "cancels"), [("queued", 0), ("starting", 0), ("started", 1)])
def test_a_shutdown_stops_every_turn(stage, cancels):
    session = at(stage, turns=2)
    session.shutting_down = True
    session.apply(t.interrupt_for_shutdown)
    session.apply(t.record_all_stopped)
    assert session.ends == ["t1 stopped backend_shutdown", "t2 stopped backend_shutdown"]
    assert session.sent(link.Cancel) == [link.Cancel(await_commands=False)] * cancels
    assert not session.sent(link.Stop)


def test_an_error_in_a_shutdown_is_no_failure():
    session = at("started")
    session.shutting_down = True
    session.report(link.Answered(fault=m.LOGGED_OUT))
    assert session.info.state == "stopped"
    assert session.info.last_agent_error is None
    assert [end.suppressed_error for end in session.did(FinishTurn)] == [True]


def test_a_lost_runtime_leaves_waiting_turns_unsent():
    session = at("queued", turns=2)
    session.apply(t.runtime_lost)
    assert session.ends == ["t1 stopped agentctl_exited", "t2 stopped agentctl_exited"]


def test_recovery_closes_all_that_was_left_open():
    session = at("started")
    session.report(m.tool("a", "in_progress"), m.tool("b", "completed"), ASKED)
    crashed_at = len(session.journal)
    session.reboot()
    request, call, end, agent = session.journal[crashed_at:]
    assert call.tool_call_id == "a"
    assert call.status == "cancelled"
    assert request.by == "backend_crash"
    assert end.reason == "backend_crash"
    assert agent.reason == "backend_crash"


def test_a_crash_does_not_revive_a_cancelled_turn():
    session = at("started")
    session.cancel()
    session.reboot()
    assert session.ends == ["t1 cancelled user"]
    assert session.info.state == "idle"
