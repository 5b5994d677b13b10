"""What was released keeps working: its examples, and the way up from its running daemon.

The last release comes from git, so these tests skip in a shallow clone. The releases' homes are
tested in `formats/`, which never skips.
"""

import signal
import subprocess
import sys

import pytest

from tests.formats import homes
from tests.harness import (
    COMMAND,
    Daemon,
    assert_well_formed,
    ends,
    eventually,
    is_alive,
    of_type,
    said,
)

RELEASE = "e2763be"
# The first five are also those of the release before, cbf580b, byte for byte.
EXAMPLES = {
    "one_turn": "completed: end_turn\n",
    "cancelled_host": "done is set: True\nstopped (backend_shutdown) after saying: 1 2 3",
    "daemon_client": "permission: allow\npermission: reject\n",
    "parallel_agents": "tests is stopped after 1",
    "stop_and_continue": "Of the 2 processes that the daemon had started, 0 are left",
    "fan_out": "tests: merged tests.txt into main",
    "triage_bot": "Triage(severity='high', summary='Logins fail for everyone.')",
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    try:
        return homes.Release(RELEASE, tmp_path_factory.mktemp("release"))
    except (subprocess.CalledProcessError, FileNotFoundError):
        pytest.skip(f"this needs a clone with the commit {RELEASE}")


@pytest.mark.parametrize("name", EXAMPLES)
async def test_its_examples_run_on_todays_library(world, release, name):
    program = release.folder / "examples" / f"{name}.py"
    if name == "daemon_client":
        await world.serve()
    running = world.spawn(sys.executable, program, env={"TMPDIR": str(world.folder)})
    if name == "parallel_agents":
        await running.prints("tests: 1")
        running.process.send_signal(signal.SIGINT)
    result = await running.finished()
    assert result.status == 0, result.err
    assert EXAMPLES[name] in result.out


async def serve_in_mid_turn(world, release, *flags, **session):
    """Start that release's daemon, with the session `s` in a turn that waits for `go_on`."""
    homes.configure(world, release.command)
    running = world.spawn(release.command, "serve", *flags)
    await running.prints("serving")
    daemon = Daemon(world.home, running)
    agent = world.agent(replies={"interrupted": "/recall"})
    await daemon.act(
        "session.create", name="s", cwd=str(world.work), command=agent.command, **session
    )
    turn = f"/say Before\n/await {world.folder}/gate\n/say After\n/touch has-said\n/hang"
    for prompt in (turn, "/say Queued"):
        await daemon.act("session.prompt", session_id="s", prompt=prompt)
    await eventually(lambda: said(world.stored()))
    return daemon


async def go_on(world):
    """Let the agent say its second word."""
    (world.folder / "gate").touch()
    await eventually((world.work / "has-said").exists)


async def assert_is_stopped_and_resumes(world, daemon, reason):
    await daemon.act("session.wait", session_id="s")
    stopped = world.stored()
    assert ends(stopped) == [("stopped", reason)] * 2
    await eventually(lambda: not is_alive(of_type(stopped, "agent.started")[0]["pid"]))

    await daemon.act("session.resume", session_id="s")
    await daemon.act("session.wait", session_id="s")
    resumed = world.stored()[len(stopped) :]
    assert ends(resumed) == [("completed", "end_turn")] * 2
    assert "Before" in said(resumed)  # It has its conversation.
    assert "Traceback" not in (await daemon.stop()).err
    assert world.processes() == []
    assert_well_formed(world.stored())


async def test_turns_that_it_kept_are_stopped_with_all_their_output(world, release):
    old = await serve_in_mid_turn(world, release, "--keep-turns", "1m")
    await old.stop()
    await go_on(world)
    await assert_is_stopped_and_resumes(world, await world.serve(), "backend_shutdown")
    assert said(world.stored()).startswith("BeforeAfter")


async def test_what_its_agentctl_left_when_the_lease_ran_out_is_stored(world, release):
    old = await serve_in_mid_turn(world, release, "--keep-turns", "2s")
    await old.stop()
    await go_on(world)
    await eventually(lambda: not world.processes())
    await assert_is_stopped_and_resumes(world, await world.serve(), "lease_expired")
    assert said(world.stored()).startswith("BeforeAfter")


async def test_turns_of_its_killed_daemon_are_stopped(world, release):
    old = await serve_in_mid_turn(world, release)
    await old.stop(signal.SIGKILL)
    await assert_is_stopped_and_resumes(world, await world.serve(), "backend_crash")


async def test_a_machine_that_still_has_it_stops_its_kept_turns_and_says_why(world, release):
    old = await serve_in_mid_turn(world, release, "--keep-turns", "1m", machine="far")
    await old.stop()
    daemon = await world.serve()
    await daemon.act("session.wait", session_id="s")
    assert [outcome for outcome, _ in ends(world.stored())] == ["stopped"] * 2
    await eventually(lambda: not is_alive(of_type(world.stored(), "agent.started")[0]["pid"]))
    refused = await world.cli("resume", "s")
    assert refused.status == 75
    assert "kandev-trio 0.1.0 there" in refused.err


async def test_turns_that_it_kept_on_a_machine_that_is_upgraded_too_lose_no_output(world, release):
    old = await serve_in_mid_turn(world, release, "--keep-turns", "1m", machine="far")
    await old.stop()
    await go_on(world)
    homes.install_on_machine(world, COMMAND)
    daemon = await world.serve()
    await daemon.act("session.wait", session_id="s")
    assert ends(world.stored()) == [("stopped", "backend_shutdown")] * 2
    assert said(world.stored()) == "BeforeAfter"


async def test_it_refuses_a_home_that_we_have_opened_and_leaves_it_untouched(world, release):
    homes.restore(world, "2")
    await (await world.serve()).stop()
    before = (world.home / "state.db").read_bytes()
    refused = await world.spawn(release.command, "serve").finished()
    assert refused.status == 1
    assert "Upgrade kandev-trio" in refused.err
    assert (world.home / "state.db").read_bytes() == before
