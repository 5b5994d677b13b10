"""How far each real agent, in a loop, gets past a cap. `-s` prints the figures of docs/caps.md."""

import json
import signal
import time

import pytest

from tests.harness import ends, of_type
from tests.real.dialects import plan_headers
from tests.real.model_stub import LOOP_STEP

pytestmark = pytest.mark.agents

LOOP = ("LOOP:40", "--permissions", "allow")
A_FEW = 4


async def shown(world):
    return json.loads((await world.cli("show", "s", "--format", "json")).out)["session"]


async def stopped(world, result):
    """The session, which a cap must have stopped."""
    session = await shown(world)
    assert (result.status, session["attention"]) == (7, "budget"), result.err
    assert ends(world.stored())[-1] == ("stopped", "budget")
    return session


@pytest.mark.parametrize("real", ["claude", "codex", "gemini"], indirect=True)
async def test_a_token_cap_stops_a_loop_within_a_few_requests(world, real):
    await world.serve()
    allowed = 5
    result = await real.run(*LOOP, "--max-tokens", allowed * LOOP_STEP.total)
    (cap,) = (await stopped(world, result))["caps_reached"]
    print(f"\n{real.name}: {cap}, in {len(real.requests)} requests")
    assert allowed <= len(real.requests) <= allowed + A_FEW
    assert cap["used"] / LOOP_STEP.total in (len(real.requests) - 1, len(real.requests))


@pytest.mark.parametrize("real", ["claude"], indirect=True)
async def test_a_cost_cap_stops_a_loop_at_the_request_that_reaches_it(world, real):
    await world.serve()
    result = await real.run(*LOOP, "--max-cost", 0.03)
    for cap in (0.03, 0.06):
        if cap > 0.03:  # A new process loads the conversation, and gets what is left.
            result = await world.cli("resume", "s", "--max-cost", cap)
        cost = (await stopped(world, result))["usage"]["cost"]
        print(f"\nclaude: {cost} of {cap}, in {len(real.requests)} requests")
        assert cap <= cost < cap + 1.5 * cost / len(real.requests)


@pytest.mark.parametrize("real", ["claude"], indirect=True)
async def test_cost_is_counted_once_after_the_daemon_is_killed(world, real):
    daemon = await world.serve()
    await real.run("SAY:one")
    first = (await shown(world))["usage"]["cost"]
    await real.run("SAY:two")
    second = (await shown(world))["usage"]["cost"]
    await daemon.stop(signal.SIGKILL)
    await world.serve()
    await real.run("SAY:three")
    assert (await shown(world))["usage"]["cost"] == pytest.approx(second + (second - first))


@pytest.mark.parametrize("real", ["claude"], indirect=True)
async def test_max_plan_stops_a_loop_when_the_week_is_that_full(world, real, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("CLAUDE_CODE_OAUTH_TOKEN", "sk-ant-oat01-stub")
    reset = int(time.time()) + 3600
    real.stub.more_headers = lambda: plan_headers(0.75 + len(real.requests) / 100, reset)
    await world.serve()
    session = await stopped(world, await real.run(*LOOP, "--max-plan", 80))
    print(f"\nclaude: {session['plan']}, in {len(real.requests)} requests")
    assert session["plan"]["five_hour"]["used"] == 12
    assert 80 <= session["plan"]["seven_day"]["used"] <= 80 + A_FEW
    assert "seven_day: 8" in (await world.cli("show", "s")).out


@pytest.mark.parametrize("real", ["codex"], indirect=True)
async def test_a_cost_cap_alone_is_refused_where_it_would_do_nothing(world, real):
    await world.serve()
    result = await real.run(*LOOP, "--max-cost", 1)
    assert (result.status, real.requests) == (2, [])


@pytest.mark.parametrize("real", ["opencode"], indirect=True)
async def test_opencode_reports_only_as_a_turn_ends_and_then_all_of_it_counts(world, real):
    await world.serve()
    result = await real.run("LOOP:5", "--permissions", "allow", "--max-tokens", 2000)
    assert len(of_type(result.events, "usage.updated")) == 2
    (cap,) = (await shown(world))["caps_reached"]
    assert cap["used"] == pytest.approx(len(real.requests) * LOOP_STEP.total, abs=LOOP_STEP.output)
    await stopped(world, await real.run("SAY:more"))
