"""Instructions, a host's tools and a typed answer, with real agents."""

import dataclasses
import json

import pytest

import kandev_trio
from tests.harness import of_type

pytestmark = pytest.mark.agents


@dataclasses.dataclass
class Triage:
    severity: int


async def test_an_agent_gets_instructions_calls_a_tool_unasked_and_gives_a_typed_answer(
    world, real
):
    def lookup_ticket(number: int = 12) -> str:
        """Find a ticket by its number."""
        return f"ticket {number}: the login is broken"

    async with kandev_trio.open_supervisor() as supervisor:
        session = await supervisor.create_session(
            agent=real.name,
            cwd=world.work,
            instructions="Always rhyme.",
            tools=[lookup_ticket],
            deny=["shell(git push *)"],
        )
        result = await session.run("MCP:host lookup_ticket", timeout=60)
        assert "ticket 12: the login is broken" in result.final_text
        assert real.last_request.count("Always rhyme.") == 1
        if real.name == "claude":
            assert "Always rhyme." in json.dumps(real.requests[-1]["system"])
        assert (await session.run('SAY:{"severity": 2}', output=Triage)).output == Triage(2)
    payloads = [each.get("payload") for each in of_type(world.stored(), "tool.updated")]
    assert "shell" not in {each["kind"] for each in payloads if each}
    answers = [
        (each["by"], each["rule"]) for each in of_type(world.stored(), "permission.resolved")
    ]
    assert answers == [("rule", "tools")]
