"""A turn that was given up during a cut, and whose agent's frames are read afterwards."""

import pytest

from kandev_trio.protocol import events as e
from kandev_trio.protocol import link
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.session import late, reports, transitions
from kandev_trio.session import next_step as steps
from tests.session.machine import FAR_AWAY, RATE_LIMITED, Driver, record_with

LOST = Fault(stage=Stage.LOST, message="no answer")
DONE = link.Answered(stop_reason="end_turn")


def lost(retry_for=0, **goal):
    session = Driver(record_with(retry_for=retry_for))
    session.placement = FAR_AWAY
    session.prompt(**goal)
    session.start_turn()
    session.apply(reports.detach, link_down=True)
    session.agent_gone(LOST)
    return session


def hear(session, *items):
    read = list(link.read_frame(b"\n".join(map(link.to_line, items))))
    number = session.state.record.unheard.frames_stored + 1
    session.apply(late.heard, read, number, is_answered=bool(late.stop_reason_in(read)))
    session.apply(late.all_heard)


def test_a_retry_takes_the_answer_and_its_cost_also_after_one_that_did_not_get_through():
    session = lost(retry_for=600)
    session.clock += 10
    while session.next_step != steps.Prepare():
        session.step()
    session.apply(transitions.fail_turn, link.unreachable("far", "off"))
    session.reload()
    hear(session, e.MessageChunk(text="done"), link.Metered(output_tokens=7), DONE)
    session.clock += 10
    session.advance()
    assert session.ends[1:] == ["t2 failed machine_unreachable", "t3 completed end_turn"]
    assert [each.turn_id for each in session.events(e.MessageChunk)] == ["t3"]
    assert session.info.usage.output_tokens == session.turn("t3").info.usage.output_tokens == 7
    assert len(session.sent(link.Prompt)) == 1 and "late_answer" in session.notices


async def test_an_answer_that_comes_before_the_resume_is_kept_for_it_and_checked():
    session = lost(until="make test")
    hear(session, e.MessageChunk(text="done"), DONE)
    session.reboot()
    session.resume()
    session.run_command(1, "red")
    assert session.ends[1:] == ["t2 completed check_failed"]
    assert len(session.sent(link.Prompt)) == 1
    said = await session.repository.journal.said_in(session.turn("t2"), session.state.last_seq)
    assert said.text == "done"
    session.start_turn()
    assert "red" in session.sent(link.Prompt)[1].text


@pytest.mark.parametrize(
    "end", [link.Gone(), link.Answered(stop_reason="cancelled"), link.Answered(fault=RATE_LIMITED)]
)
def test_a_turn_that_had_not_completed_keeps_its_words_and_is_continued(end):
    session = lost()
    session.resume()
    hear(session, e.MessageChunk(text="half"), end)
    session.start_turn()
    assert [each.turn_id for each in session.events(e.MessageChunk)] == [None]
    assert len(session.sent(link.Prompt)) == 2


def test_a_late_answer_is_taken_once_and_never_by_another_prompt():
    session = lost(until="make test")
    session.prompt("other")
    hear(session, link.Answered(stop_reason="max_tokens"))
    session.start_turn()
    session.report(DONE)
    session.resume()
    session.advance()
    assert session.ends[1:] == ["t2 completed end_turn", "t3 completed max_tokens"]
    session.resume()
    session.advance()
    assert len(session.sent(link.Prompt)) == 3
