"""Real programs on the near side of the bridges: acpx as an editor, and agents as callers."""

import json
import shlex
from contextlib import suppress

import psutil
import pytest
import trio

from tests.harness import COMMAND, PATIENCE_SECONDS, ends, eventually, of_type, said
from tests.real.conftest import TOOLS

pytestmark = pytest.mark.agents

ACPX = TOOLS / "peers/node_modules/acpx/dist/cli.js"


def running(world, text):
    found = []
    for process in world.processes():
        with suppress(psutil.Error):
            found += [process] * (text in " ".join(process.cmdline()))
    return found


def delegating(prompt):
    return "MCP:agents run_agent " + json.dumps({"prompt": prompt, "wait_seconds": 45})


@pytest.mark.parametrize("real", ["claude"], indirect=True)
async def test_acpx_drives_a_real_agent_and_continues_its_session(world, real):
    if not ACPX.exists():
        pytest.skip("acpx is not installed: run tests/real/install.sh tests/bench peers")
    await world.serve()

    async def acpx(*words):
        bridge = shlex.join([COMMAND, "acp", "--agent", real.name])
        options = "--agent", bridge, "--approve-all", "--format", "quiet", "--ttl", "1"
        result = await world.spawn("node", ACPX, *options, *words).finished()
        # It keeps the bridge for a second. After that, the next command must load the session.
        await eventually(lambda: not running(world, "/peers/"))
        return result

    assert (await acpx("sessions", "new")).status == 0
    assert (await acpx("prompt", "SHELL:touch made")).status == 0
    assert (world.work / "made").exists()
    assert (await acpx("prompt", "RECALL")).out.strip() == 'recall=["SHELL:touch made"]'
    failed = await acpx("prompt", "HTTP:401")
    assert failed.status != 0 and "auth_required" in failed.out + failed.err
    assert [it["by"] for it in of_type(world.stored(), "permission.resolved")] == ["user"]
    assert [outcome for outcome, _ in ends(world.stored())] == ["completed", "completed", "failed"]


@pytest.mark.parametrize("real", ["claude"], indirect=True)
async def test_claude_code_hands_a_task_to_another_agent(world, real):
    await world.serve()
    claude = min(TOOLS.glob("agents/node_modules/@anthropic-ai/claude-agent-sdk-*/claude"))
    adding = "mcp", "add", "--transport", "stdio", "agents", "--", COMMAND, "mcp", "--agent", "demo"
    assert (await world.spawn(claude, *adding).finished()).status == 0
    allowed = "--allowedTools", "mcp__agents"
    result = await world.spawn(claude, "-p", delegating("/say cormorant"), *allowed).finished()
    assert '"final_text":"cormorant"' in result.out, result
    assert said(world.stored()) == "cormorant"


@pytest.mark.parametrize("real", ["codex"], indirect=True)
async def test_codex_filters_its_servers_environment_and_is_still_stopped_at_depth_three(
    world, real, monkeypatch
):
    await world.serve()
    server = {"command": COMMAND, "args": ["mcp", "--home", str(world.home), "--agent", "demo"]}
    (config := world.folder / "mcp.json").write_text(json.dumps({"agents": server}))
    monkeypatch.setenv("KANDEV_TRIO_DEPTH", "3")
    flags, answer = ("--mcp-config", config, "--permissions", "allow"), "unsupported call"
    with trio.fail_after(PATIENCE_SECONDS):  # Codex does not wait for a server that is starting.
        while "unsupported call" in answer:
            answer = said((await real.run(delegating("/say hello"), *flags)).events)
    assert "depth of 3" in answer
    (bridge,) = running(world, "kandev-trio mcp")
    assert "KANDEV_TRIO_DEPTH" not in bridge.environ()
