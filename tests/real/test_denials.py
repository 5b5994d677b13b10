"""Agents that give up at a denial are asked to go on."""

import pytest

from tests.harness import of_type

pytestmark = pytest.mark.agents


@pytest.mark.parametrize("real", ["codex", "opencode"], indirect=True)
@pytest.mark.parametrize("denial", [("--deny", "shell(touch *)"), ("--permissions", "deny")])
async def test_a_follow_up_quotes_the_denied_command(world, real, denial):
    await world.serve()
    result = await real.run("SHELL:touch forbidden", *denial, "--until", "touch checked")
    _, follow_up, *_ = of_type(result.events, "turn.queued")
    assert follow_up["cause"] == "feedback"
    assert "touch forbidden" in follow_up["prompt"]
    assert "Nobody is here to allow it" in real.last_request
    assert not (world.work / "forbidden").exists()
    assert (result.status, (world.work / "checked").exists()) == (0, True)
