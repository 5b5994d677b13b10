"""What people pass to real agents, and what `agents --check` finds out."""

import base64
import json
import re
import sys
from pathlib import Path

import pytest

from kandev_trio.agentctl.quirks import why_it_may_not_ask
from tests.harness import ends, of_type, said
from tests.real.setups import KEY

pytestmark = pytest.mark.agents

# The model to ask for, the name by which the provider then knows it, and a mode that edits unasked.
CHOICES = {
    "claude": ("haiku", "haiku", "acceptEdits"),
    "codex": ("gpt-5.5", "gpt-5.5", "agent-full-access"),
    "gemini": ("gemini-2.5-pro", "gemini-2.5-pro", "autoEdit"),
    "opencode": ("stub/other", "other", "plan"),
}
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="  # noqa: E501
SECRET = "opensesame-8f3a91c2"


async def test_check_reports_what_the_agent_offers(world, real):
    result = await world.cli("agents", "--check", real.name, "--format", "json")
    pinned = json.loads(Path(__file__).with_name("package.json").read_text())["dependencies"]
    abilities = result.json["abilities"]
    model, _, mode = CHOICES[real.name]
    assert (result.status, result.json["error"]) == (0, None)
    assert [abilities["version"]] == [v for package, v in pinned.items() if real.name in package]
    assert model in abilities["models"] and mode in abilities["modes"]
    # Without its preset's variables, OpenCode is known by this name as one that does not ask.
    assert bool(why_it_may_not_ask(abilities["name"], {})) == (real.name == "opencode")
    assert {"load", "images"} <= set(abilities["capabilities"])


@pytest.mark.parametrize("real", ["claude", "codex", "gemini"], indirect=True)
async def test_check_gives_log_in_advice_that_works(world, real, monkeypatch):
    for name in ("ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "GEMINI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    (world.user / ".codex/config.toml").unlink(missing_ok=True)
    result = await world.cli("agents", "--check", real.name)
    assert result.status == 1

    monkeypatch.setenv(re.search(r"[A-Z]+_API_KEY", result.err)[0], KEY)
    for command in re.findall(r"`(printenv .*?)`", result.err):
        assert (await world.spawn("sh", "-c", command).finished()).status == 0
    assert (await world.cli("agents", "--check", real.name)).status == 0


async def test_what_people_pass_reaches_the_model_and_survives_a_restart(world, real):
    model, known_as, mode = CHOICES[real.name]
    server = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_server.py"))]}
    config = world.folder / "mcp.json"
    config.write_text(
        json.dumps({"mcpServers": {"vault": server | {"env": {"VAULT_TOKEN": SECRET}}}})
    )
    text, image = world.folder / "brief.md", world.folder / "pixel.png"
    text.write_text("the heron flies at noon\n")
    image.write_bytes(base64.b64decode(PIXEL))
    daemon = await world.serve()
    flags = ("--model", model, "--mode", mode, "--mcp-config", config, "--permissions", "allow")
    result = await real.run("SAY:first\n", *flags, "--attach", text, "--attach", image)
    assert said(result.events) == "first"
    assert "the heron flies at noon" in real.last_request and "iVBORw0KGgo" in real.last_request
    assert known_as in real.requests[-1]["model"]
    await world.cli("restart")

    result = await real.run(f"WRITE:{world.work}/new text")
    assert known_as in real.requests[-1]["model"]
    assert not of_type(result.events, "permission.requested")
    assert (world.work / "new").exists() == (mode != "plan")

    result = await real.run("MCP:vault reveal")
    assert f"it is {SECRET}" in real.last_request
    assert SECRET not in json.dumps(of_type(world.stored(), "tool.updated")) + daemon.log
    assert "it is ***" in said(result.events)


@pytest.mark.parametrize("real", ["codex"], indirect=True)
async def test_a_wrong_model_lists_the_right_ones(world, real):
    result = await real.run("SAY:x", "--model", "no-such")
    assert ends(result.events) == [("failed", "start_failed")]
    assert CHOICES[real.name][0] in result.events[-1]["error"]["message"]
    assert real.requests == []


@pytest.mark.parametrize("real", ["claude", "opencode"], indirect=True)
async def test_cost_is_counted_once_across_a_load(world, real):
    async def cost_after(prompt):
        await real.run(prompt)
        return (await world.cli("ls", "--format", "json")).json[0]["usage"]["cost"]

    wire = real.tap()
    await world.serve()
    first = await cost_after("SAY:one")
    await world.cli("restart")
    assert await cost_after("HTTP:429") == first > 0
    total = await cost_after("SAY:two")
    agents_own = float(re.findall(r'"cost":{"amount":([^,]+)', wire.read_text())[-1])
    assert first < total == pytest.approx(agents_own)
