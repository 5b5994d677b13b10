"""The commands that wait carry on with the next daemon."""

import signal

import pytest

from tests.cli.keeping import begin_turn, finish_turn
from tests.cli.test_terminal import terminal
from tests.harness import ends, eventually, of_type, said

WAITING, BACK = "Waiting for the daemon", "The daemon is back."


async def test_run_wait_and_logs_carry_on_across_a_reload(world):
    daemon = await world.serve()
    script = "/say before\n/ask make\n/say after\n/end refusal"
    run = world.start("run", "-s", "a", "--agent", "demo", "--format", "json", script)
    await run.prints("Waiting for an answer")
    wait, logs = world.start("wait", "a"), world.start("logs", "a", "--follow")
    await wait.prints("Waiting for an answer")
    await logs.prints("\nbefore")
    assert (await world.cli("reload")).status == 0
    assert (await world.cli("approve", "a")).status == 0
    ran, waited = await run.finished(), await wait.finished()
    assert ran.status == 5
    assert waited.status == 5
    assert ran.events == [each for each in world.stored() if each["turn_id"]]
    assert said(ran.events) == "beforepermission: allow\nafter"
    whole = (await world.cli("logs", "a")).out
    assert whole.count("permission: allow") == 1
    await logs.prints("[completed: refusal]")
    await daemon.stop()
    logged = await logs.finished()
    assert logged.status == 0
    assert logged.out == whole
    for words in (WAITING, BACK):
        assert [each.err.count(words) for each in (ran, waited, logged)] == [1, 1, 1]
    assert [each.err.count("Waiting for an answer") for each in (ran, waited)] == [1, 1]


async def test_a_reader_that_sleeps_through_a_reload_misses_nothing(world):
    await world.serve()
    script = "/ask make\n/repeat 3000 /say {n}" + "x" * 4000
    run = world.start("run", "-s", "a", "--agent", "demo", "--format", "json", script)
    await run.prints("Waiting for an answer")
    run.process.send_signal(signal.SIGSTOP)
    for command in (("approve", "a"), ("wait", "a"), ("reload",)):
        assert (await world.cli(*command)).status == 0
    ran = await run.stop(signal.SIGCONT)
    assert ran.status == 0
    assert ran.events == [each for each in world.stored() if each["turn_id"]]


async def test_a_question_is_asked_once_and_can_be_answered_in_the_gap(world):
    daemon = await world.serve("--keep-turns", "1m")
    async with terminal(world, "run", "--agent", "demo", "/ask make") as run:
        await run.shows("Allow?")
        await daemon.stop(signal.SIGKILL)
        await run.shows(WAITING)
        await run.type(b"y\n")
        await world.serve()
        await run.shows("completed")
        assert (await run.running.finished()).status == 0
    assert run.shown.count(b"Allow?") == 1
    assert [each["by"] for each in of_type(world.stored(), "permission.resolved")] == ["user"]


async def test_an_open_question_is_pointed_to_after_a_reload(world):
    await world.serve()
    async with terminal(world, "run", "--agent", "demo", "/ask make") as run:
        await run.shows("Allow?")
        assert (await world.cli("reload")).status == 0
        await run.shows(f"{BACK} The question above still waits")
        await run.type(b"y\n")
        assert (await run.running.finished()).status == 0


async def test_run_exits_with_the_status_of_a_turn_that_ended_in_the_gap(world):
    world.configure(scripted=world.agent())
    daemon = await world.serve("--keep-turns", "1m")
    gap, ended = world.folder / "gap", world.folder / "ended"
    script = f"/say begun\n/await {gap}\n/say unseen\n/end max_tokens\n/touch {ended}"
    run = world.start("run", "-s", "a", "--agent", "scripted", "--format", "quiet", script)
    await run.prints("begun")
    await daemon.stop(signal.SIGKILL)
    gap.touch()
    await eventually(ended.exists)
    for verb in ("status", "reload", "restart"):
        refused = await world.cli(verb)
        assert refused.status == 69
        assert "1 turn is kept" in refused.err
    await world.serve("--port", "0")
    ran = await run.finished()
    assert ran.status == 5
    assert ran.out == "begununseen\n"


@pytest.mark.parametrize("leaves", [False, True], ids=["once", "twice"])
async def test_ctrl_c_in_the_gap_cancels_later_or_says_how(world, leaves):
    daemon = await world.serve("--keep-turns", "1m")
    run = world.start("run", "-s", "a", "--agent", "demo", "/say begun\n/hang")
    await run.prints("begun")
    await daemon.stop()
    await run.prints(WAITING)
    run.process.send_signal(signal.SIGINT)
    await run.prints("nothing is cancelled until it is back")
    if leaves:
        left = await run.stop(signal.SIGINT)
        assert "The turn is still running. To cancel it: kandev-trio cancel a" in left.err
        assert "Cancelled 1 turn" in (await world.cli("cancel", "a")).err
        await world.cli("shutdown")
    else:
        await world.serve()
    assert (await run.finished()).status == 130
    assert ends(world.stored()) == [("cancelled", "user")]


async def test_ctrl_c_in_the_gap_only_ends_a_command_that_watches(world):
    daemon = await world.serve("--keep-turns", "1m")
    await begin_turn(world)
    wait, logs = world.start("wait", "a"), world.start("logs", "a", "--follow")
    await wait.prints("Waiting for an answer")
    await logs.prints("/ask make")
    await daemon.stop(signal.SIGKILL)
    for watcher in (wait, logs):
        await watcher.prints(WAITING)
        left = await watcher.stop(signal.SIGINT)
        assert left.status == 130
        assert "Traceback" not in left.err
    await world.serve()
    await finish_turn(world, gaps=1)


async def test_resume_carries_on_across_a_gap(world):
    daemon = await world.serve("--keep-turns", "1m")
    await begin_turn(world)
    await world.cli("run", "-s", "a", "--detach", "/say queued\n/ask deploy\n/end refusal")
    assert (await world.cli("restart")).status == 0
    resume = world.start("resume", "a")
    await resume.prints("$ deploy")
    await daemon.stop()
    await resume.prints(WAITING)
    await world.serve()
    assert (await world.cli("approve", "a")).status == 0
    resumed = await resume.finished()
    assert resumed.status == 5
    assert resumed.out.count("queued") == 1


async def test_run_gives_up_with_the_lease_and_the_reason_is_told_in_words(world):
    daemon = await world.serve("--keep-turns", "0.3")
    run = world.start("run", "-s", "a", "--agent", "demo", "/say begun\n/hang")
    await run.prints("begun")
    await daemon.stop()
    ran = await run.finished()
    assert ran.status == 69
    assert "none came back in 0.3s" in ran.err
    await eventually(lambda: not world.processes())
    assert (await world.cli("shutdown")).err == "No daemon is running.\n"
    assert "1  stopped (no daemon came back in time)" in (await world.cli("show", "a")).out


async def test_a_verb_that_starts_no_daemon_in_the_gap_says_how_to_keep_the_lease(world):
    world.configure("autostart = false")
    daemon = await world.serve("--keep-turns", "90")
    await begin_turn(world)
    await daemon.stop()
    for command in (("status",), ("approve", "a")):
        refused = await world.cli(*command)
        assert refused.status == 69
        assert "1 turn is kept; `kandev-trio serve --keep-turns 1m30s` picks it up" in refused.err
    await world.serve("--keep-turns", "1m30s")
    await finish_turn(world, gaps=1)
