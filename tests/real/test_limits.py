"""What each real agent makes of a used-up plan, and of its cost when its process is replaced."""

import time
from datetime import datetime

import psutil
import pytest

from tests.harness import ends, eventually, is_alive, of_type
from tests.real.setups import KEY

pytestmark = pytest.mark.agents


async def test_a_used_up_plan_says_when_it_lifts(world, real, monkeypatch):
    await world.serve()
    monkeypatch.setenv("TZ", "Asia/Kolkata")  # The agent's zone, and not the daemon's.
    if real.name == "claude":  # Only a subscription has a plan.
        monkeypatch.delenv("ANTHROPIC_API_KEY")
        monkeypatch.setenv("CLAUDE_CODE_OAUTH_TOKEN", KEY)
    await real.run("SAY:hello")
    for hours in (3, 80):
        lifts = int(time.time()) + hours * 3600
        result = await real.run(f"LIMIT:{lifts}")
        assert (result.status, ends(result.events)) == (1, [("failed", "quota_exceeded")])
        retry_at = result.events[-1]["error"]["retry_at"]
        if real.name == "opencode":  # It passes on the provider's text, and drops the time.
            assert retry_at is None
            return
        exact = (real.name, hours) == ("claude", 3)  # The model has just replied.
        assert abs(datetime.fromisoformat(retry_at).timestamp() - lifts) < (1 if exact else 60)
        assert retry_at[11:19] in (await world.cli("show", "s")).out


@pytest.mark.parametrize(
    ("real", "refusal", "code"),
    [
        ("claude", "401 authentication_error OAuth token has expired", "auth_required"),
        ("claude", "404 not_found_error model", "start_failed"),
        ("codex", "503 server_is_overloaded at capacity", "provider_unavailable"),
        ("gemini", "400 - Your project has exceeded its spending cap", "quota_exceeded"),
        ("opencode", "401 invalid_api_key Incorrect API key provided", "auth_required"),
    ],
    indirect=["real"],
)
async def test_a_refusal_gets_its_code_and_keeps_its_reason(world, real, refusal, code):
    await world.serve()
    error = (await real.run(f"ERROR:{refusal}")).events[-1]["error"]
    assert error["code"] == code and refusal.split(maxsplit=2)[2] in error["message"]


@pytest.mark.parametrize("real", ["claude", "opencode"], indirect=True)
async def test_every_turn_is_paid_for_whether_the_agent_was_stopped_or_killed(world, real):
    async def turn():
        events = (await real.run("SAY:hello")).events
        return of_type(events, "usage.updated")[-1]["cost"]

    await world.serve()
    price = await turn()
    await world.cli("shutdown")
    await world.serve()
    stopped = await turn()
    # Claude also pays for a title, after its first turn.
    assert round(stopped / price, 6) in ((2, 3) if real.name == "claude" else (2,))

    agent = psutil.Process(of_type(world.stored(), "agent.started")[-1]["pid"])
    family = [agent, *agent.children(recursive=True)]
    for process in family:
        process.kill()
    await eventually(lambda: of_type(world.stored(), "agent.failed"))
    await eventually(lambda: not any(is_alive(process.pid) for process in family))
    # That title was saved before it was reported, so after a kill it is counted again.
    assert await turn() - stopped == pytest.approx(stopped - price)
