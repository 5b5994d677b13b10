"""The transitions for what agentctl tells us. `test_transitions` has those of an ordinary turn."""

import pytest

from kandev_trio.protocol import events as e
from kandev_trio.protocol import link
from kandev_trio.protocol.settings import Policy
from kandev_trio.protocol.values import evolve
from kandev_trio.session import folder, reports
from kandev_trio.session import transitions as t
from kandev_trio.session.draft import Abort, KillCommand, Notify
from kandev_trio.session.next_step import RunCommand, StartAgent
from kandev_trio.session.state import FolderUse
from tests.session import machine as m
from tests.session.test_chains import checked
from tests.session.test_transitions import ASKED, END_TURN, answers, at

WORDS = e.MessageChunk(text="words")


def catching_up(**config):
    session = at("started", **config)
    session.apply(reports.detach)
    session.apply(reports.attach)
    return session


def cut_off(turns=1):
    """A session whose agent works on a machine to which the link is down."""
    session = m.Driver()
    session.placement = m.FAR_AWAY
    for _ in range(turns):
        session.prompt()
    session.start_turn()
    session.apply(reports.detach, link_down=True)
    return session


# Frames and ends.


def test_agent_reported_stores_the_frames_number_and_forgets_the_commands_it_confirms():
    session = at("started")
    session.cancel()
    prompt, cancel = session.state.unconfirmed
    session.report(WORDS, obeyed=prompt.number)
    session.reload()
    assert session.state.unconfirmed == (cancel,)
    assert session.state.frames_stored == 2


def test_agent_reported_does_not_count_the_last_frame_so_that_a_crash_cannot_lose_the_end():
    session = at("started")
    session.report(link.Gone(fault=m.DIED))
    assert session.state.frames_stored == 1


def test_agent_reported_takes_an_answer_from_before_the_shutdown_for_what_it_is():
    session = catching_up()
    session.shutting_down = True
    session.report(END_TURN)
    assert session.ends == ["t1 completed end_turn"]


def test_agent_reported_keeps_late_words_out_of_a_turn_that_is_being_judged():
    session = checked(until=None, output={})
    session.report(WORDS)
    assert session.journal[-1].turn_id is None


@pytest.mark.parametrize(("exited_cleanly", "unsaved"), [(True, 0), (False, 2)])
def test_agent_reported_counts_a_cost_as_saved_only_after_a_clean_exit(exited_cleanly, unsaved):
    session = at("started")
    session.report(link.Metered(cost=2), END_TURN)
    session.report(link.Gone(exited_cleanly=exited_cleanly))
    assert session.state.record.conversation.cost.unsaved == unsaved


def test_agent_gone_in_a_shutdown_is_no_failure():
    session = at("started")
    session.shutting_down = True
    session.agent_gone(m.DIED)
    assert session.ends == ["t1 stopped backend_shutdown"]
    assert not session.events(e.AgentFailed)
    assert session.journal[-1].reason == "backend_shutdown"


def test_agent_gone_at_the_end_of_its_lease_stops_the_turn_and_the_queue():
    session = at("started", turns=2)
    session.agent_gone(link.halted("lease_expired"))
    assert session.ends == ["t1 stopped lease_expired", "t2 stopped lease_expired"]


@pytest.mark.parametrize(("for_good", "notices"), [(False, []), (True, ["job_cancelled"])])
def test_agent_gone_with_its_machine_is_retried_unless_a_person_did_that(for_good, notices):
    session = at("started", retry_for=60)
    session.agent_gone(evolve(link.halted("machine_shutdown"), for_good=for_good))
    assert bool(session.state.waiting_retry) is not for_good
    assert session.notices == notices


def test_command_gone_with_a_pass_in_a_shutdown_still_stops_the_turn():
    session = checked()
    session.advance()
    session.shutting_down = True
    session.command_gone(link.Ran(exit_status=0, output=""))
    assert session.ends == ["t1 stopped backend_shutdown"]


def test_command_gone_masks_keys_in_the_output_of_a_failed_set_up():
    session = m.Driver(evolve(m.RECORD, pending_setup="npm ci"))
    session.prompt()
    session.run_command(1, "bad key ghp_0123456789abcdefghij")
    assert session.info.last_agent_error.message.endswith("bad key ghp_***")


# A broken link.


@pytest.mark.parametrize(("stage", "told"), [("queued", 0), ("starting", 0), ("started", 1)])
def test_detach_and_attach_are_each_told_once_and_only_of_an_agent_that_was_up(stage, told):
    session = at(stage)
    for transition in (reports.detach, reports.detach, reports.attach, reports.attach):
        session.apply(transition)
    assert len(session.events(e.AgentDetached)) == told
    assert len(session.events(e.AgentAttached)) == told


def test_detach_shows_a_link_as_down_until_attach():
    session = cut_off()
    assert session.info.link_down
    session.apply(reports.attach)
    assert not session.info.link_down


def test_caught_up_calls_a_person_only_for_the_requests_that_still_wait():
    session = catching_up()
    session.report(ASKED, link.Asked(request=m.request("p_2")))
    session.report(link.Withdrawn(permission_id="p_1"))
    assert not session.did(Notify)
    session.apply(reports.caught_up)
    session.apply(reports.caught_up)
    assert [each.event.permission_id for each in session.did(Notify)] == ["p_2"]


def test_caught_up_lets_the_policy_answer_and_no_sooner():
    session = catching_up()
    session.change_settings(permissions=Policy.ALLOW)
    session.report(ASKED)
    assert not answers(session)
    session.apply(reports.caught_up)
    assert answers(session) == [("allow_once", "policy")]


def test_a_persons_cancel_does_not_wait_for_a_link_that_is_down():
    session = cut_off()
    session.cancel()
    assert session.ends == ["t1 cancelled user"]
    assert session.did(Abort)
    session.agent_gone()
    assert session.state.record.left_working


def test_a_removal_does_not_wait_for_a_link_that_is_down():
    session = cut_off()
    session.report(END_TURN)
    session.apply(folder.occupy, FolderUse.REMOVED)
    assert not session.did(Abort)
    session.apply(t.stop_for_removal)
    assert session.did(Abort)


# A new boot.


@pytest.mark.parametrize(("capabilities", "reason"), [(("load",), "runtime_replaced"), ((), None)])
def test_inherit_lets_an_agent_finish_its_turn_and_then_replaces_it(capabilities, reason):
    session = at("started", capabilities=capabilities)
    session.reload()
    session.apply(reports.inherit)
    assert session.events(e.AgentDetached)
    assert session.state.agent.stop_reason is None
    session.report(END_TURN)
    assert session.state.agent.stop_reason == reason


@pytest.mark.parametrize(("before", "kills"), [(m.Driver.cancel, 1), (lambda _: None, 0)])
def test_inherit_kills_a_check_only_if_its_turn_was_cancelled(before, kills):
    session = checked()
    session.advance()
    before(session)
    session.reload()
    session.apply(reports.inherit)
    assert session.last_draft.effects.count(KillCommand()) == kills


def test_agent_never_began_costs_the_turn_nothing():
    session = at("starting")
    session.reload()
    session.apply(reports.agent_never_began)
    assert session.next_step == StartAgent()
    assert [event.type for event in session.journal] == ["turn.queued"]


def test_command_never_began_starts_it_again_in_silence():
    session = checked()
    session.advance()
    session.reload()
    session.apply(reports.command_never_began)
    assert session.next_step == RunCommand("make test")
    session.run_command(0)
    assert len(session.events(e.CheckStarted)) == 1


def test_command_never_began_ends_a_turn_that_was_cancelled():
    session = checked()
    session.advance()
    session.cancel()
    session.apply(reports.command_never_began)
    assert session.ends == ["t1 cancelled user"]
