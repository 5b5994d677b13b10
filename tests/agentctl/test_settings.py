"""Models, modes, MCP servers and attachments going in; tokens and cost coming back."""

import base64
import json

import pytest

import kandev_trio
from kandev_trio import InvalidRequest, Usage
from kandev_trio.agentctl.quirks import unreported_login
from kandev_trio.agents.presets import PRESETS
from kandev_trio.protocol.mcp import parse_mcp_servers
from tests.agentctl.helpers import finish, text_content, update
from tests.harness import of_type

SECRET = "opensesame-8f3a91c2"
REPORTS_LOGIN = {"_meta": {"authStatus": {}}}
SERVERS = {
    "local": {"command": "vault", "args": ["-v"], "env": {"VAULT_TOKEN": SECRET}},
    "remote": {"url": "http://localhost/mcp", "headers": {"Authorization": f"Bearer x{SECRET}"}},
}
WITH_HTTP = {"loadSession": True, "mcpCapabilities": {"http": True}}


async def test_model_mode_and_mcp_servers_survive_a_restart(world, session_with):
    agent = world.agent(capabilities=WITH_HTTP, on={"session/set_mode": "/say [MODE_UPDATE]"})
    async with session_with(agent, model="large", mode="plan", mcp_servers=SERVERS) as session:
        assert (await finish(session, "/say one")).text == "one"
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        await finish(await supervisor.session(session.id), "/say two")

    def sent(method, key):
        return [each["params"][key] for each in agent.received(method)]

    assert sent("session/set_config_option", "value") == ["large"] * 2
    assert sent("session/set_mode", "modeId") == ["plan"] * 2
    assert sent("session/new", "mcpServers") == sent("session/load", "mcpServers")
    local, remote = sent("session/load", "mcpServers")[0]
    assert local["env"] == [{"name": "VAULT_TOKEN", "value": SECRET}]
    assert remote["headers"] == [{"name": "Authorization", "value": f"Bearer x{SECRET}"}]


async def test_what_the_agent_does_not_offer_fails_the_turn_unsent(world):
    agent, image = world.agent(capabilities={}), world.work / "a.png"
    image.write_bytes(b"\x89PNG")
    cases = [
        ({"model": "huge"}, [], "no model 'huge'; it offers small, large"),
        ({"mode": "yolo"}, [], "no mode 'yolo'; it offers default, plan"),
        ({"mcp_servers": SERVERS}, [], "cannot use 'remote'"),
        ({}, [image], "takes no images"),
    ]
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        for options, files, cause in cases:
            session = await supervisor.create_session(command=agent.command, **options)
            assert cause in (await finish(session, "hello", attachments=files)).error.message
    assert agent.prompts() == []


async def test_an_agent_with_only_the_older_model_list_gets_set_model(world, session_with):
    models = {"currentModelId": "a", "availableModels": [{"modelId": "b"}]}
    opened = f"/result {json.dumps({'sessionId': 's', 'models': models})}"
    agent = world.agent(on={"session/new": opened, "session/set_model": "/result {}"})
    async with session_with(agent, model="b") as session:
        assert (await finish(session, "/say hello")).outcome == "completed"
    assert agent.received("session/set_model")[0]["params"] == {"sessionId": "s", "modelId": "b"}


async def test_mcp_secrets_stay_out_of_events_and_logs(world):
    echo = update("tool_call", toolCallId="t", content=text_content(f"401 for {SECRET}"))
    script = f"{echo}\n/say {SECRET}\n/stdout {SECRET}\\n\n/stderr {SECRET}\n/exit 1"
    world.configure(leaky=world.agent(capabilities=WITH_HTTP, replies={"leak": script}))
    (world.work / "mcp.json").write_text(json.dumps({"mcpServers": SERVERS}))
    result = await world.cli(
        "run", "--standalone", "--agent", "leaky", "--mcp-config", "mcp.json", "leak"
    )
    assert SECRET not in result.out + result.err + json.dumps(world.stored())
    assert of_type(world.stored(), "tool.updated")[0]["payload"]["output"] == "401 for ***"
    assert world.stored()[-2]["error"]["message"].endswith("***")


@pytest.mark.parametrize(
    ("servers", "cause"),
    [
        ([], "expected"),
        ({"a": {}}, "needs a command"),
        ({"a": {"type": "sse"}}, "needs a url"),
        ({"a": {"type": "pigeon", "url": "x"}}, "stdio, http or sse"),
        ({"a": {"command": "x", "args": "-v"}}, "args must be a list"),
        ({"a": {"command": "x", "Env": {}}}, "write 'Env' as 'env'"),
        ({"a": "x"}, "must be an object"),
    ],
)
def test_a_wrong_mcp_config_names_the_mistake(servers, cause):
    with pytest.raises(InvalidRequest, match=cause):
        parse_mcp_servers({"mcpServers": servers}, "mcp.json")


def test_other_tools_mcp_settings_are_understood():
    servers = {
        "off": {"command": "x", "disabled": True},
        "cline": {"command": "x", "autoApprove": []},
        "cursor": {"type": "streamable-http", "url": "http://localhost/a"},
        "gemini": {"httpUrl": "http://localhost/b"},
    }
    parsed = parse_mcp_servers(servers, "mcp.json")
    assert {name: (server.type, server.url) for name, server in parsed.items()} == {
        "cline": ("stdio", None),
        "cursor": ("http", "http://localhost/a"),
        "gemini": ("http", "http://localhost/b"),
    }


async def test_attachments_go_in_the_form_that_the_agent_takes(world, session_with):
    text, image = world.work / "a b.txt", world.work / "c.PNG"
    text.write_text("héron")
    image.write_bytes(b"\x89PNG\0")
    able, plain = world.agent(), world.agent(capabilities={})
    for agent, files in ((able, [text, image]), (plain, [text])):
        async with session_with(agent) as session:
            await finish(session, "/say seen", attachments=files)
    _, resource, picture = able.received("session/prompt")[0]["params"]["prompt"]
    assert resource["resource"]["uri"] == text.as_uri()
    assert resource["resource"]["text"] == "héron"
    assert picture["mimeType"] == "image/png"
    assert base64.b64decode(picture["data"]) == b"\x89PNG\0"
    _, quoted = plain.received("session/prompt")[0]["params"]["prompt"]
    assert quoted["type"] == "text"
    assert quoted["text"].endswith("héron") is True


def spending(total):
    answer = {"stopReason": "end_turn", "usage": {"inputTokens": 10, "outputTokens": 1}}
    cost = update("usage_update", used=5, size=9, cost={"amount": total, "currency": "USD"})
    return f"{cost}\n/say paid\n/result {json.dumps(answer)}"


async def test_usage_adds_up_across_loads_however_the_agent_counts(world, session_with):
    async with session_with(world.agent()) as session:
        await finish(session, "/say free")
        assert session.usage == Usage()
        # After each load its total carries on, stands still, or starts again.
        for total, spent in ((0.5, 0.5), (0.75, 0.25), (0.75, 0), (0.125, 0.125)):
            assert (await finish(session, spending(total))).usage.cost == spent
            await finish(session, "/exit 1")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        usage = (await supervisor.session(session.id)).usage
    assert usage == Usage(input_tokens=40, output_tokens=4, cost=0.875, currency="USD")


async def test_check_reports_an_agent_or_says_what_to_do(world):
    good, locked = world.agent(), world.agent(on={"session/new": "/error -32000 No"})
    world.configure(good=good, codex=locked)
    await world.serve()
    result = await world.cli("agents", "--check", "good")
    assert result.status == 0
    assert all(fact in result.out for fact in ("scripted", "default, plan", "small, large", "load"))
    result = await world.cli("agents", "--check", "codex")
    assert result.status == 1
    assert "codex login" in result.err
    assert good.prompts() == []
    assert (await world.cli("ls", "--format", "json")).json == []


async def test_check_waits_for_a_log_in_report_that_comes_after_the_conversation(world):
    report = {"method": "_auth/status_update", "params": {"authStatus": {"kind": "none"}}}
    late = f'/result {{"sessionId": "s"}}\n/sleep 0.5\n/stdout {json.dumps(report)}\\n'
    world.configure(
        late=world.agent(capabilities=REPORTS_LOGIN, on={"session/new": late}),
        silent=world.agent(capabilities=REPORTS_LOGIN),
    )
    await world.serve()
    result = await world.cli("agents", "--check", "late")
    assert result.status == 1
    assert "not logged in" in result.out
    result = await world.cli("agents", "--check", "silent")
    assert result.status == 0
    assert "only a prompt can prove it" in result.out


@pytest.mark.parametrize(("preset", "counts"), [(PRESETS[0], True), (PRESETS[1], False)])
def test_claudes_token_is_a_login_only_for_claude(preset, counts):
    assert bool(unreported_login(preset.known_as, {"CLAUDE_CODE_OAUTH_TOKEN": "made-up"})) is counts


async def test_agents_lists_what_is_installed_and_how_to_install_the_rest(world):
    (world.work / "gemini").touch(mode=0o755)
    await world.serve()
    result = await world.cli("agents", env={"PATH": str(world.work)})
    rows = {line.split()[0]: line for line in result.out.splitlines()}
    assert "installed" in rows["gemini"]
    assert "installed" in rows["demo"]
    assert "missing" in rows["opencode"]
    assert "npm install -g opencode-ai" in rows["opencode"]


async def test_attachments_past_the_limit_are_refused_by_name(world, session_with):
    large = world.work / "large.txt"
    large.write_text("x" * (11 << 20))
    async with session_with(world.agent()) as session:
        with pytest.raises(InvalidRequest, match="20 MiB"):
            await session.prompt("hello", attachments=[large, large])
        assert session.last_seq == 0
