"""A VS Code file, all the way to the agent."""

import json

from tests.harness import of_type

FILE = """{"inputs": [], "servers": {
  // Notes.
  "notes": {"command": "sh", "args": ["${input:key}"], "env": {"API_TOKEN": "${env:MINE}"},},
}}"""


async def test_each_start_fills_anew_and_no_value_is_stored_or_shown(world):
    first, second = "opensesame-8f3a91c2", "swordfish-77b0d4e1"
    agent = world.agent(replies={"one": f"/say {first}", "two": f"/say {second}"})
    world.configure(leaky=agent)
    (world.work / "mcp.json").write_text(FILE)
    run = ("run", "--standalone", "-s", "s", "--agent", "leaky")
    for secret, words in ((first, ("--mcp-config", "mcp.json", "one")), (second, ("two",))):
        result = await world.cli(*run, *words, env={"MINE": secret})
        assert "***" in result.out
        assert "${input:key}" in result.err
    opened = agent.received("session/new") + agent.received("session/load")
    sent = [each["params"]["mcpServers"][0] for each in opened]
    assert [server["env"][0]["value"] for server in sent] == [first, second]
    assert sent[0]["command"].endswith("/sh")
    notices = of_type(world.stored("s"), "agent.notice")
    assert [(each["code"], bool(each["turn_id"])) for each in notices] == [("mcp_config", True)] * 2
    assert first not in json.dumps(world.stored("s"))
    assert not any(first.encode() in file.read_bytes() for file in world.home.glob("state.db*"))
