"""What the command line says of caps that cannot bind, and of plans."""

import json
import time


async def test_a_cost_cap_that_cannot_bind_is_refused_and_a_plan_cap_is_not(world):
    world.configure("max_cost = 5\nmax_plan = 80", codex=world.agent())
    await world.serve()
    for flags in (("--agent", "codex"), ("--agent", "demo", "--fallback", "codex")):
        refused = await world.cli("run", "-s", "a", *flags, "hi")
        assert refused.status == 2
        assert "--max-tokens" in refused.err
        assert "--max-cost 0" in refused.err
    taken = await world.cli("run", "-s", "a", "--agent", "codex", "--max-cost", 0, "--detach", "hi")
    assert taken.status == 0
    assert "--max-plan has no effect on codex" in taken.err
    assert (await world.cli("resume", "a", "--max-cost", 1)).status == 2
    assert (await world.cli("resume", "a", "--max-plan", 101)).status == 2


async def test_a_full_week_is_shown_and_says_when_to_resume(world):
    week = {"utilization": 0.85, "resetsAt": int(time.time()) + 3600}
    limit = {"_claude/rateLimit": {"unifiedWindows": {"seven_day": week}}}
    update = json.dumps({"sessionUpdate": "usage_update", "used": 1, "size": 9, "_meta": limit})
    await world.serve()
    flags = ("-s", "a", "--agent", "demo", "--max-plan", 80)
    run = await world.cli("run", *flags, f"/update {update}\n/sleep 60")
    assert run.status == 7
    assert "--max-plan PERCENT" in run.err
    assert "after the plan resets at" in run.err
    shown = (await world.cli("show", "a")).out
    assert "seven_day: 85% used, resets at" in shown
    assert "85% used of --max-plan 80" in shown
