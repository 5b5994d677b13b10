"""What real agents send back, and what reaches our policy."""

import json
import sys
from pathlib import Path

import pytest

from tests.harness import eventually, of_type, said

pytestmark = pytest.mark.agents


def last_payload(result, kind):
    payloads = [event.get("payload") for event in of_type(result.events, "tool.updated")]
    return [payload for payload in payloads if payload and payload["kind"] == kind][-1]


def asked(result):
    return [event["payload"] for event in of_type(result.events, "permission.requested")]


async def test_tool_calls_arrive_as_the_same_typed_payloads(world, real):
    await world.serve()
    result = await real.run("SHELL:touch x; echo out; exit 3", "--permissions", "allow")
    shell = last_payload(result, "shell")
    assert (shell["command"], "out" in shell["output"]) == ("touch x; echo out; exit 3", True)
    assert shell["exit_status"] == (None if real.name == "gemini" else 3)
    assert "".join(e["text"] for e in of_type(result.events, "tool.output")) == shell["output"]

    read = last_payload(await real.run(f"READ:{real.notes}"), "read")
    assert read["path"] == str(real.notes)
    assert "needle" in read["output"] or real.name == "gemini"

    (edit,) = asked(await real.run(f"EDIT:{real.notes} three four"))
    (diff,) = edit["diffs"]
    assert (edit["kind"], diff["path"]) == ("edit", str(real.notes))
    assert "three" in diff["old_text"] and "four" in diff["new_text"]
    assert real.notes.read_text() == "one\nneedle\nfour\n"

    (write,) = asked(await real.run(f"WRITE:{world.work}/new hello"))
    assert write["diffs"] == [
        {"path": f"{world.work}/new", "old_text": None, "new_text": "hello\n"}
    ]

    result = await real.run(f"SEARCH:needle {world.work}")
    assert "notes.txt" in said(result.events)
    if real.name != "claude":
        assert last_payload(result, "search")["query"] == "needle"

    if real.name != "gemini":
        plan = of_type((await real.run("PLAN:think")).events, "plan.updated")[-1]
        assert [(step["content"], step["status"]) for step in plan["entries"]] == [
            ("think", "pending")
        ]

    subagent = last_payload(await real.run("SUBAGENT:SAY:done"), "subagent")
    assert subagent["prompt"] == (None if real.name == "gemini" else "SAY:done")


@pytest.mark.parametrize("real", ["codex", "opencode"], indirect=True)
async def test_a_commands_output_arrives_while_it_runs(world, real):
    await world.serve()
    # Codex drops what a command prints in its first instant, so this one keeps printing.
    command = "until [ -e seen ]; do echo waiting; sleep 0.1; done"
    running = real.start(f"SHELL:{command}", "--permissions", "allow")
    await running.prints('"tool.output"')
    (world.work / "seen").touch()
    assert (await running.finished()).status == 0


async def test_reads_lets_reading_pass_and_asks_before_a_change(world, real):
    # With stock settings no agent asks before it reads its own folder. Two can be told to.
    (world.user / ".claude").mkdir()
    (world.user / ".claude/settings.json").write_text('{"permissions": {"ask": ["Read"]}}')
    (world.work / "opencode.json").write_text('{"permission": {"read": "ask", "grep": "ask"}}')
    await world.serve()
    for prompt in (f"READ:{real.notes}", f"SEARCH:needle {world.work}"):
        result = await real.run(prompt, "--permissions", "reads")
        assert (result.status, "needle" in said(result.events)) == (0, True)
    answers = [event["by"] for event in of_type(world.stored(), "permission.resolved")]
    assert answers == ["policy"] * {"claude": 1, "opencode": 2}.get(real.name, 0)

    prompts = {f"WRITE:{world.work}/new text": "edit"}
    if real.name in ("claude", "opencode"):  # Codex reads anywhere, and Gemini only its folder.
        (world.folder / "outside").write_text("cormorant\n")
        prompts[f"READ:{world.folder}/outside"] = "read"
    for prompt, kind in prompts.items():
        running = real.start(prompt)
        await running.prints("permission.requested")
        assert (await world.cli("deny", "s")).status == 0
        result = await running.finished()
        assert [payload["kind"] for payload in asked(result)] == [kind]
    assert not (world.work / "new").exists() and "cormorant" not in real.last_request


@pytest.mark.parametrize("real", ["claude", "codex", "opencode"], indirect=True)
async def test_neither_a_sandbox_nor_a_subagent_gets_round_a_denial(world, real):
    await world.serve()
    for prompt in ("SANDBOXED:touch x", "SUBAGENT:SHELL:touch x"):
        result = await real.run(prompt, "--permissions", "deny")
        assert result.status in (0, 5)
    # Codex's sandbox refuses by itself, and its subagent asks when it likes, even after the turn.
    # OpenCode's subagents cannot ask, so they get no shell.
    expected = 2 if real.name == "claude" else 1
    await eventually(lambda: len(of_type(world.stored(), "permission.resolved")) == expected)
    await world.cli("shutdown")
    assert not (world.work / "x").exists()


@pytest.mark.parametrize("real", ["opencode"], indirect=True)
async def test_the_users_own_rules_in_opencode_still_apply(world, real):
    rules = {"bash": {"touch mine": "allow", "touch never": "deny"}}
    settings = world.user / ".config/opencode/opencode.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"permission": rules}))
    await world.serve()
    questions = {}
    for name in ("mine", "never", "other"):
        questions[name] = len(asked(await real.run(f"SHELL:touch {name}", "--permissions", "deny")))
    assert questions == {"mine": 0, "never": 0, "other": 1}
    assert {path.name for path in world.work.iterdir()} == {"notes.txt", "mine"}


@pytest.mark.parametrize("real", ["opencode"], indirect=True)
async def test_opencode_asks_about_mcp_tools_and_fetches(world, real):
    program = str(Path(__file__).with_name("mcp_server.py"))
    server = {"command": sys.executable, "args": [program], "env": {"VAULT_TOKEN": "heron"}}
    (config := world.folder / "mcp.json").write_text(json.dumps({"mcpServers": {"vault": server}}))
    await world.serve()
    result = await real.run("MCP:vault reveal", "--mcp-config", config, "--permissions", "deny")
    assert [payload["kind"] for payload in asked(result)] == ["generic"]
    # A subagent cannot ask. It must neither wait for an answer nor go ahead.
    for prompt in ("SUBAGENT:MCP:vault reveal", f"SUBAGENT:FETCH:{real.stub.url}/page"):
        assert (await real.run(prompt, "--timeout", "30")).status == 0
    assert "heron" not in json.dumps(real.requests)
    await real.run("MCP:vault reveal", "--allow", "generic")
    assert "it is heron" in real.last_request

    result = await real.run(f"FETCH:{real.stub.url}/page", "--allow", "fetch(127.0.0.1)")
    assert [payload["url"] for payload in asked(result)] == [f"{real.stub.url}/page"]
    assert of_type(result.events, "permission.resolved")[0]["rule"] == "fetch(127.0.0.1)"


async def test_rules_fit_a_command_whatever_quotes_it_has(world, real):
    await world.serve()
    rules = ("--permissions", "deny", "--allow", "shell(touch *)", "--deny", "shell(touch no *)")
    for name in ("yes", "no"):
        result = await real.run(f"SHELL:touch {name} 'costs $5!'", *rules)
        assert [event["by"] for event in of_type(result.events, "permission.resolved")] == ["rule"]
        assert (world.work / name).exists() == (name == "yes")
