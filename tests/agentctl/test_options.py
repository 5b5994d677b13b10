"""An agent's own options, the settings that it changes itself, and `auth_method`."""

import json

import pytest

import kandev_trio
from kandev_trio.protocol import link
from tests.agentctl.helpers import Wire, finish, notification, update


def select(name, *values):
    return {"id": name, "currentValue": values[0], "options": [{"value": v} for v in values]}


def result(**fields):
    return f"/result {json.dumps(fields)}"


OPTIONS = [select("effort", "low", "high"), select("fast", "off", "on")]
OFFERS = {"session/new": result(sessionId="s", configOptions=OPTIONS), "session/load": result()}


def options_set(agent):
    calls = agent.received("session/set_config_option")
    return [f"{each['params']['configId']}={each['params']['value']}" for each in calls]


async def test_options_add_up_and_a_wrong_one_lists_the_right_ones_and_can_be_mended(world):
    agent = world.agent(on=OFFERS)
    world.configure(mine=agent)
    await world.serve()
    assert "option effort  low, high" in (await world.cli("agents", "--check", "mine")).out
    run = ("run", "-s", "s", "--agent", "mine", "/say hi", "--agent-option")
    assert "is not ID=VALUE" in (await world.cli(*run, "effort")).err
    wrong = await world.cli(*run, "efort=high", "--agent-option", "fast=on")
    assert "no option 'efort'" in wrong.err
    assert "it offers effort, fast" in wrong.err
    resume = ("resume", "s", "--agent-option")
    wrong = await world.cli(*resume, "efort=", "--agent-option", "effort=huge")
    assert "no effort 'huge'; it offers low, high" in wrong.err
    assert not agent.prompts()
    assert (await world.cli(*resume, "effort=high")).status == 0
    assert options_set(agent)[-2:] == ["fast=on", "effort=high"]


async def test_options_are_those_of_the_chosen_model(world, session_with):
    opened = result(sessionId="s", configOptions=[select("model", "small", "large")])
    on = {"session/new": opened, "session/set_config_option": result(configOptions=OPTIONS)}
    agent = world.agent(on=on)
    async with session_with(agent, model="large", agent_options={"effort": "high"}) as session:
        assert (await finish(session, "/say hi")).text == "hi"
    assert options_set(agent) == ["model=large", "effort=high"]


async def test_a_new_process_gets_the_option_as_the_agent_last_had_it(world, session_with):
    agent = world.agent(on=OFFERS)
    async with session_with(agent, agent_options={"effort": "high"}) as session:
        await finish(session, update("config_option_update", configOptions=OPTIONS))
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        await finish(await supervisor.session(session.id), "/say two")
    assert options_set(agent) == ["effort=high", "effort=low"]


async def test_a_new_process_is_not_put_back_in_plan_mode(world, session_with):
    leave = update("current_mode_update", currentModeId="default")
    agent = world.agent()
    async with session_with(agent, mode="plan") as session:
        assert (await finish(session, f"{leave}\n/say done")).text == "done"
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        await finish(await supervisor.session(session.id), "/say two")
    modes = [each["params"]["modeId"] for each in agent.received("session/set_mode")]
    assert modes == ["plan", "default"]


async def test_auth_method_is_sent_and_a_wrong_one_lists_the_right_ones(world):
    hello = result(protocolVersion=1, authMethods=[{"id": "key"}, {"id": "sso"}])
    agent = world.agent(on={"initialize": hello, "authenticate": result()})
    table = f"[agents.mine]\ncommand = {json.dumps(list(map(str, agent.command)))}\n"
    run = ("run", "--standalone", "--agent", "mine", "/say hi")
    world.configure(table + 'auth_method = "pin"')
    assert "no auth_method 'pin'; it offers key, sso" in (await world.cli(*run)).err
    world.configure(table + 'auth_method = "sso"')
    assert (await world.cli(*run)).status == 0
    assert [each["params"] for each in agent.received("authenticate")] == [{"methodId": "sso"}]


@pytest.mark.parametrize(
    ("otherwise", "honoured"),
    [
        ({}, True),
        ({"name": "another"}, False),
        ({"modes": ("default",)}, False),
        ({"title": "Fetch a page"}, False),
        ({"answer": None}, False),
        ({"between": "agent_message_chunk"}, False),
        ({"between": "agent_thought_chunk"}, False),
        ({"between": "tool_call"}, False),
    ],
)
def test_text_sets_the_mode_only_as_gemini_starts_on_an_approved_plan(otherwise, honoured):
    case = {
        "name": "gemini-cli",
        "modes": ("default", "yolo"),
        "title": "Requesting plan approval for: /plan.md",
        "answer": "yes",
        "between": "tool_call_update",
    } | otherwise
    wire = Wire(name=case["name"], modes=case["modes"])
    asked = wire.ask(kind="other", title=case["title"]).request
    wire.conversation.permit(
        link.Permit(permission_id=asked.permission_id, option_id=case["answer"])
    )
    for kind, text in ((case["between"], "So"), ("agent_message_chunk", "[MODE_UPDATE] yolo")):
        content = {"type": "text", "text": text}
        wire.send(notification(sessionUpdate=kind, toolCallId="t", content=content))
    assert (link.Configured(mode="yolo") in wire.emitted) == honoured
    assert (getattr(wire.emitted[-1], "text", None) == "[MODE_UPDATE] yolo") != honoured


@pytest.mark.parametrize("what", ["model", "mode"])
async def test_a_setting_that_is_also_given_as_an_option_fails_the_turn(world, session_with, what):
    agent = world.agent()
    async with session_with(agent, agent_options={what: "b"}, **{what: "a"}) as session:
        error = (await finish(session, "/say hi")).error
    assert f"--{what} a and by --agent-option {what}=b" in error.message
    assert not agent.prompts()


@pytest.mark.parametrize(
    ("error", "code"), [("503 Down", "provider_unavailable"), ("-32000 No", "auth_required")]
)
async def test_a_failed_authenticate_gets_the_code_of_its_cause(world, error, code):
    hello = result(protocolVersion=1, authMethods=[{"id": "key"}])
    agent = world.agent(on={"initialize": hello, "authenticate": f"/error {error}"})
    command = json.dumps(list(map(str, agent.command)))
    world.configure(f'[agents.mine]\ncommand = {command}\nauth_method = "key"')
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(agent="mine")
        assert (await finish(session, "/say hi")).error.code == code
