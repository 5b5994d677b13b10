"""What each real agent's answer holds, and what it does not."""

import json
import sys
from pathlib import Path

import pytest

from tests.harness import eventually, of_type, said
from tests.real import dialects
from tests.real.test_lifecycle import ALLOW, sleepers

pytestmark = pytest.mark.agents


def notices(events, code):
    return [each["message"] for each in of_type(events, "agent.notice") if each["code"] == code]


@pytest.mark.parametrize("real", ["gemini"], indirect=True)
async def test_only_the_retry_of_a_broken_stream_is_the_last_answer(world, real, monkeypatch):
    def breaks_once(*arguments):
        chunks = list(dialects.gemini(*arguments))
        return chunks[:1] if len(real.requests) == 1 else chunks

    monkeypatch.setitem(dialects.DIALECTS, ":streamGenerateContent", breaks_once)
    path = world.user / ".gemini/settings.json"
    path.write_text(path.read_text().replace('"maxAttempts": 1', '"maxAttempts": 2'))
    await world.serve()
    result = await real.run("SAY:hello there")
    assert (result.status, said(result.events)) == (0, "hello hello there")
    assert len(notices(result.events, "provider_retry")) == 1
    assert (await world.cli("show", "s", "--format", "quiet")).out == "hello there\n"


@pytest.mark.parametrize("real", ["codex"], indirect=True)
async def test_a_warning_is_a_notice_and_no_part_of_the_answer(world, real):
    path = world.user / ".codex/config.toml"
    path.write_text(path.read_text().replace("gpt-5.5", "no-such-model"))
    await world.serve()
    result = await real.run("SAY:hello there")
    assert said(result.events) == "hello there"
    assert "no-such-model" in "".join(notices(world.stored(), "from_agent"))


@pytest.mark.parametrize("real", ["claude", "codex"], indirect=True)
async def test_a_refused_first_prompt_leaves_a_conversation_that_can_be_replaced(world, real):
    await world.serve()
    for status in (401, 429):
        assert (await real.run(f"HTTP:{status}")).status != 0
    assert (await world.cli("show", "s", "--format", "json")).json["last_answer"] == ""
    await world.cli("restart")
    for path in [*world.user.glob(".*/**/*.jsonl"), *world.user.glob(".codex/*.sqlite*")]:
        path.unlink()  # The agent loses the conversation.
    result = await real.run("SAY:hello there")
    assert (result.status, said(result.events)) == (0, "hello there")
    assert not of_type(result.events, "agent.started")[-1]["resumed"]


async def test_a_stop_names_a_background_job_and_no_part_of_the_agent(world, real):
    server = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_server.py"))]}
    config = world.folder / "mcp.json"
    config.write_text(json.dumps({"mcpServers": {"vault": server}}))
    await world.serve()
    result = await real.run("SAY:hello there", "--mcp-config", config, *ALLOW)
    (message_id,) = {chunk["message_id"] for chunk in of_type(result.events, "message.chunk")}
    await real.run("MCP:vault reveal")
    # The wait lets it leave the process group, which Codex and Gemini kill with the command.
    job = "setsid sh -c 'touch began; exec sleep 612' >/dev/null 2>&1 </dev/null &"
    result = await real.run(f"SHELL:{job} until [ -e began ]; do sleep 0.1; done")
    assert message_id != of_type(result.events, "message.chunk")[-1]["message_id"]
    (pid,) = await eventually(lambda: sleepers(world, 612))
    await world.cli("shutdown")
    (notice,) = notices(world.stored(), "jobs_killed")
    assert notice.endswith(f"running: sleep 612 (pid {pid})")
