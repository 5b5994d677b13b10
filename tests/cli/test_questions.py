"""Questions and plans are shown for what they are, and only a person picks a choice."""

import json

import pytest

from tests.agentctl.helpers import Wire, text_content
from tests.cli.test_terminal import terminal


def offer(kind, *names):
    return [{"optionId": name.lower(), "name": name, "kind": kind} for name in names]


CHOICES = offer("allow_once", "Production", "Staging")
QUESTION = "/ask " + json.dumps({"title": "Which database?", "kind": "other", "options": CHOICES})
PLAN = "/ask " + json.dumps(
    {"title": "Ready?", "kind": "switch_mode", "rawInput": {"plan": "1. Drop\n2. Migrate\x1b[2J"}}
)
PROFILE = offer("allow_once", "allow_permissions_turn", "allow_permissions_turn_strict_auto_review")


@pytest.mark.parametrize(
    ("call", "options", "kind"),
    [
        ({}, CHOICES, "question"),
        ({"kind": "other"}, CHOICES + offer("reject_once", "Skip"), "question"),
        ({}, offer("allow_always", "Red", "Blue"), "question"),
        ({}, offer("allow_once", "Yes") + offer("allow_always", "Tool", "Server"), "generic"),
        ({"kind": "other"}, PROFILE, "generic"),
        ({"kind": "execute", "rawInput": {"command": "make"}}, CHOICES, "shell"),
        ({"kind": "switch_mode", "rawInput": {"plan": "Do it"}}, CHOICES, "plan"),
        ({"kind": "switch_mode", "content": text_content("Do it")}, CHOICES, "plan"),
        ({"kind": "switch_mode"}, CHOICES, "misc"),
    ],
)
def test_several_ways_to_allow_are_a_question_unless_the_call_acts(call, options, kind):
    wire = Wire()
    params = {"toolCall": {"toolCallId": "t", **call}, "options": options}
    wire.send({"id": 0, "method": "session/request_permission", "params": params})
    assert wire.emitted[-1].request.payload.kind == kind


async def waiting_at(world, prompt):
    """What `run`, `wait`, `show` and `logs` say of the request that this prompt leads to."""
    await world.serve()
    run = world.start("run", "-s", "s", "--agent", "demo", prompt)
    await run.prints("Waiting for an answer")
    wait = world.start("wait", "s")
    await wait.prints("Waiting for an answer")
    return run, [run.err, wait.err, *[(await world.cli(v, "s")).out for v in ("show", "logs")]]


async def test_a_question_shows_its_choices_and_approve_picks_none_unasked(world):
    run, shown = await waiting_at(world, QUESTION)
    for flags in ((), ("--always",)):
        refused = await world.cli("approve", "s", *flags)
        assert refused.status == 2
        shown.append(refused.err)
    for text in shown:
        assert "Which database?" in text
        assert 'staging: "Staging"' in text
    assert "--option" in shown[0]
    assert "--option" in shown[2]
    assert (await world.cli("approve", "s", "--option", "staging")).status == 0
    assert "permission: staging" in (await run.finished()).out
    assert "Answered (user): Staging" in (await world.cli("logs", "s")).out


async def test_at_a_terminal_only_a_choice_s_number_answers(world):
    async with terminal(world, "run", "--standalone", "--agent", "demo", QUESTION) as screen:
        await screen.shows("Which? [1-2]")
        assert b'2. "Staging"' in screen.shown
        await screen.type(b"\ny\n3\n2\n")
        await screen.shows("permission: staging")
        assert (await screen.running.finished()).status == 0


async def test_a_plan_is_shown_as_text_wherever_it_waits(world):
    run, shown = await waiting_at(world, PLAN)
    for text in shown:
        assert "  1. Drop\n  2. Migrate\\x1b[2J\n" in text
    await world.cli("approve", "s")
    assert "permission: allow" in (await run.finished()).out
