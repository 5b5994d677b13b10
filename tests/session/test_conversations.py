"""Which conversation a prompt goes to, and what of the agent's own changes outlives its process."""

import pytest

from kandev_trio.protocol import events as e
from kandev_trio.protocol import link
from kandev_trio.protocol.payloads import QuestionPayload
from kandev_trio.protocol.records import ConversationRecord
from kandev_trio.protocol.settings import Policy
from kandev_trio.protocol.values import evolve
from kandev_trio.session import advice
from tests.session import machine as m
from tests.session.test_transitions import END_TURN, IMAGE, answers, at

CLAUDE = "@agentclientprotocol/claude-agent-acp"
WORDS = e.MessageChunk(text="words")
REFUSED = link.Answered(fault=m.LOGGED_OUT, empty=True)


def start_as(session, name=None):
    session.advance()
    abilities = link.Abilities(name=name, capabilities=("load",))
    session.report(link.Ready(pid=7, conversation_id="c_1", abilities=abilities))
    session.advance()


def last_prompt(session):
    return session.sent(link.Prompt)[-1].text


@pytest.mark.parametrize(
    ("reports", "is_empty"),
    [
        ([], True),
        ([WORDS, REFUSED], True),
        ([WORDS], False),
        ([m.tool("a", "pending")], False),
        ([WORDS, link.Answered(fault=m.LOGGED_OUT)], False),
        ([link.Answered(stop_reason="end_turn", empty=True)], False),
    ],
)
def test_a_conversation_is_empty_until_the_agent_answers_something(reports, is_empty):
    session = at("started")
    for each in reports:
        session.report(each)
    session.reboot()
    assert session.state.record.conversation.is_empty is is_empty


def test_a_later_refusal_does_not_make_a_conversation_empty():
    session = at("answered", turns=2)
    session.start_turn()
    session.report(REFUSED)
    assert not session.state.record.conversation.is_empty


def test_a_conversation_that_replaces_an_empty_one_gets_the_whole_prompt():
    session = at("started")
    session.reboot()
    session.resume()
    session.advance()
    session.agent_gone(link.Fault(stage=link.Stage.LOAD, message="not found"))
    session.advance()
    session.report(evolve(m.ready("load"), conversation_id="c_2"))
    session.advance()
    assert last_prompt(session) == "go"
    assert session.info.conversation_id == "c_2"
    assert session.notices == ["new_conversation"]
    assert not session.events(e.AgentStarted)[-1].resumed


@pytest.mark.parametrize(
    ("name", "prompt", "kept"),
    [(CLAUDE, " /clear", None), (CLAUDE, "/clearly", "c_1"), ("another", "/clear", "c_1")],
)
def test_a_cleared_conversation_is_never_loaded_again(name, prompt, kept):
    session = m.Driver()
    session.prompt(prompt)
    start_as(session, name)
    session.report(END_TURN)
    assert session.info.conversation_id == kept
    assert session.state.agent.stop_sent == (kept is None)


def test_a_fresh_start_needs_no_interrupted_turn_but_leaves_a_running_one_alone():
    session = at("started")
    session.resume(fresh=True)
    assert session.info.conversation_id == "c_1"
    session.report(link.Answered(stop_reason="refusal"))
    assert session.resume(fresh=True) == []
    assert session.info.conversation_id is None
    assert session.state.agent.stop_sent


def test_what_the_agent_changes_stays_current_among_the_settings_that_were_chosen():
    session = at("queued")
    session.change_settings(mode="plan", agent_options={"effort": "low"})
    session.start_turn()
    options = {"effort": "high", "other": "on"}
    session.report(link.Configured(mode="default", model="large", agent_options=options))
    info = session.info
    assert info.mode == "default"
    assert info.model is None
    assert info.agent_options == {"effort": "high"}
    session.change_settings(mode="plan")
    session.report(link.Configured(mode="other"))
    assert session.info.mode == "plan"


QUESTION = evolve(m.request(kinds=("allow_once",)), payload=QuestionPayload(question="Which?"))


@pytest.mark.parametrize("permissions", [Policy.ALLOW, Policy.DENY])
@pytest.mark.parametrize("asked", [QUESTION, m.request(kinds=("allow_always", "reject_always"))])
def test_a_policy_declines_at_once_what_only_a_person_can_answer(permissions, asked):
    session = at("started")
    session.change_settings(permissions=permissions)
    session.report(link.Asked(request=asked))
    assert answers(session) == [(None, "policy")]
    assert session.notices == ["request_declined"]


def test_the_command_to_take_over_is_known_by_the_agents_own_name():
    def command(**changes):
        conversation = evolve(ConversationRecord(id="c 1", known_as="gemini-cli"), **changes)
        record = evolve(m.RECORD, cwd="/my project", conversation=conversation)
        return advice.take_over_command(record)

    assert command() == "cd '/my project' && gemini --resume 'c 1'"
    assert command(known_as="another") is None
    assert command(id=None) is None
    assert command(is_empty=True) is None


def test_attachments_go_again_if_a_crash_may_have_kept_them_from_the_agent():
    session = m.Driver()
    session.prompt(attachments=(IMAGE,))
    for _ in range(2):
        session.start_turn(("load", "images"))
        session.reboot()
        session.resume()
    assert [each.attachments for each in session.sent(link.Prompt)] == [(IMAGE,)] * 2
