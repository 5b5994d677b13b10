"""Each real agent inside a sandbox, with the person's settings and no rule."""

import json
import sys

import pytest

from tests.harness import ROOT, git, make_repository, of_type
from tests.sandbox.offline import needs_bubblewrap

pytestmark = [pytest.mark.agents, needs_bubblewrap, pytest.mark.timeout(300)]

INSTRUCTIONS = {
    "claude": ".claude/CLAUDE.md",
    "codex": ".codex/AGENTS.md",
    "gemini": ".gemini/GEMINI.md",
    "opencode": ".config/opencode/AGENTS.md",
}
SERVER = [sys.executable, str(ROOT / "tests/real/mcp_server.py")]


def add_server(user, name):
    """Put an MCP server in the agent's own settings, where a person would."""
    env = {"VAULT_TOKEN": "heron"}
    if name == "codex":
        table = f'command = "{SERVER[0]}"\nargs = ["{SERVER[1]}"]\nenv.VAULT_TOKEN = "heron"'
        with (user / ".codex/config.toml").open("a") as settings:
            settings.write(f"\n[mcp_servers.vault]\n{table}")
        return
    file, added = {
        "claude": (".claude.json", None),
        "gemini": (".gemini/settings.json", None),
        "opencode": (
            ".config/opencode/opencode.json",
            {"mcp": {"vault": {"type": "local", "command": SERVER, "environment": env}}},
        ),
    }[name]
    usual = {"mcpServers": {"vault": {"command": SERVER[0], "args": SERVER[1:], "env": env}}}
    before = json.loads((user / file).read_text()) if (user / file).exists() else {}
    (user / file).write_text(json.dumps(before | (added or usual)))


async def test_it_commits_passes_its_check_and_is_merged(world, real):
    make_repository(world.work)
    (world.user / ".gitconfig").write_text("[user]\nname = Person\nemail = person@example.com")
    instructions = world.user / INSTRUCTIONS[real.name]
    instructions.parent.mkdir(exist_ok=True)
    instructions.write_text("Always rhyme with orange.")
    add_server(world.user, real.name)

    task = f"SHELL:touch {world.user}/escaped; touch made && git add made && git commit -m Inside"
    result = await real.run(task, "--sandbox", "--until", "test -e made", "--merge")
    assert result.status == 0, result.out[-3000:] + result.err
    assert "Person Inside" in git(world.work, "log", "--format=%an %s", "main")
    assert not (world.user / "escaped").exists()
    assert "rhyme with orange" in json.dumps(real.requests)
    assert {each["by"] for each in of_type(result.events, "permission.resolved")} <= {"policy"}

    report = (await world.cli("show", "s", "--format", "json")).json
    assert " exec s -- " in report["take_over_command"]
    assert (await world.cli("cancel", "s", "--stop-agent")).status == 0
    again = await real.run("MCP:vault reveal")
    assert [each["resumed"] for each in of_type(again.events, "agent.started")] == [True]
    assert "touch made" in real.last_request
    assert "it is heron" in real.last_request
