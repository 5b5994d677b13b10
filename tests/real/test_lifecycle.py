"""One script, the same outcomes with each real agent. Starting one is slow, so tests are long."""

import json
import signal
from contextlib import suppress

import psutil
import pytest

from tests.harness import (
    CLASSIFIER_LINE,
    assert_well_formed,
    ends,
    eventually,
    is_alive,
    of_type,
    said,
)
from tests.real.setups import KEY

pytestmark = pytest.mark.agents

ALLOW = ("--permissions", "allow")


def sleepers(world, seconds):
    found = []
    for process in world.processes():
        with suppress(psutil.Error):
            if process.cmdline() == ["sleep", str(seconds)]:
                found.append(process.pid)
    return found


async def test_a_turn_completes_and_only_an_approved_command_runs(world, real):
    await world.serve()
    answer = await real.run("SAY:hello there")
    assert (answer.status, said(answer.events)) == (0, "hello there")
    # Claude Code's figure also has its request for a title, if that has been answered by then.
    assert of_type(answer.events, "usage.updated")[-1]["output_tokens"] in (5, 10)

    for verb, status in (("approve", 0), ("deny", 5)):
        running = real.start(f"SHELL:touch {verb}")
        await running.prints("permission.requested")
        assert not (world.work / verb).exists()
        assert (await world.cli(verb, "s")).status == 0
        result = await running.finished()
        (asked,) = of_type(result.events, "permission.requested")
        assert (asked["payload"]["command"], result.status) == (f"touch {verb}", status)
    await world.cli("shutdown")
    assert {path.name for path in world.work.iterdir()} == {"notes.txt", "approve"}
    assert_well_formed(world.stored())


async def test_a_cancel_ends_the_running_command_and_the_conversation_goes_on(world, real):
    await world.serve()
    running = real.start("SHELL:touch began; sleep 611", *ALLOW)
    (pid,) = await eventually(lambda: sleepers(world, 611))
    await world.cli("cancel", "s")
    result = await running.finished()
    assert (result.status, ends(result.events)) == (130, [("cancelled", "user")])
    await eventually(lambda: not is_alive(pid))
    assert said((await real.run("SAY:again")).events) == "again"


async def test_sigterm_during_a_command_leaves_nothing_and_the_next_boot_remembers(world, real):
    daemon = await world.serve()
    await real.run("SAY:pelican", *ALLOW)
    running = real.start("SHELL:nohup sleep 612 >/dev/null 2>&1 & sleep 613")
    await eventually(lambda: sleepers(world, 612) and sleepers(world, 613))
    assert (await daemon.stop()).status == 0
    result = await running.finished()
    assert (result.status, ends(result.events)) == (75, [("stopped", "backend_shutdown")])
    assert world.processes() == []
    assert not of_type(world.stored(), "agent.failed")
    assert CLASSIFIER_LINE not in daemon.log and "ERROR" not in daemon.log

    await world.serve()
    assert said((await real.run("SAY:back")).events) == "back"
    assert "SAY:pelican" in real.last_request
    assert said(world.stored()).count("pelican") == 1


async def test_after_kill_9_the_conversation_remembers_and_the_agent_still_asks(world, real):
    daemon = await world.serve()
    await real.run("SAY:pelican", *ALLOW)
    running = real.start("SHELL:touch began; sleep 614")
    await eventually(lambda: sleepers(world, 614))
    await daemon.stop(signal.SIGKILL)
    assert (await running.finished()).status == 69
    await eventually(lambda: not world.processes())

    await world.serve()
    recalled = await real.run("RECALL", "--permissions", "deny")
    assert json.loads(said(recalled.events).removeprefix("recall="))[0] == "SAY:pelican"
    assert of_type(recalled.events, "agent.started")[0]["resumed"]
    assert ends(world.stored())[1] == ("stopped", "backend_crash")
    for prompt in ("SHELL:touch denied", f"WRITE:{world.work}/denied text"):
        result = await real.run(prompt)
        assert (result.status, len(of_type(result.events, "permission.requested"))) == (5, 1)
    assert not (world.work / "denied").exists()


async def test_provider_errors_fail_the_turn_with_the_right_code(world, real):
    daemon = await world.serve()
    codes = {429: "rate_limited", 529: "provider_unavailable", 401: "auth_required"}
    for status, code in codes.items():
        result = await real.run(f"HTTP:{status}")
        assert (result.status, ends(result.events)) == (1, [("failed", code)])
        assert "kandev-trio resume s" in result.events[-1]["error"]["hint"]
    assert KEY not in daemon.log + json.dumps(world.stored())
