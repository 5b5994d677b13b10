"""The programs in examples/ do what they say."""

import signal
import sys

from tests.harness import ROOT


def example(world, name):
    return world.spawn(sys.executable, ROOT / "examples" / name, env={"TMPDIR": str(world.folder)})


async def test_one_turn(world):
    result = await example(world, "one_turn.py").finished()
    assert "scripted" in result.out
    assert result.out.endswith("completed: end_turn\n")


async def test_a_host_that_is_cancelled(world):
    result = await example(world, "cancelled_host.py").finished()
    assert "done is set: True\nstopped (backend_shutdown) after saying: 1" in result.out


async def test_parallel_agents_and_ctrl_c(world):
    running = example(world, "parallel_agents.py")
    for name in ("docs", "lint", "tests"):
        await running.prints(f"{name}: 1")
    result = await running.stop(signal.SIGINT)
    assert result.status == 0
    assert result.err == ""
    assert result.out.count("is stopped after 1") == 3


async def test_a_client_of_a_running_daemon(world):
    await world.serve()
    result = await example(world, "daemon_client.py").finished()
    assert "permission: allow\npermission: reject\n" in result.out


async def test_the_story_that_make_run_tells(world):
    result = await example(world, "stop_and_continue.py").finished()
    assert result.status == 0
    assert "stopped (kandev-trio was shut down)" in result.out
    assert "exited with 75, and the daemon with 0" in result.out
    assert "Of the 2 processes that the daemon had started, 0 are left" in result.out
    assert "you said '/count 1000'" in result.out


async def test_the_triage_bot(world):
    result = await example(world, "triage_bot.py").finished()
    assert result.out.splitlines() == [
        "The agent looks up ticket 12.",
        "Triage(severity='high', summary='Logins fail for everyone.')",
    ]


async def test_an_asyncio_service_that_fans_out_over_worktrees(world):
    result = await example(world, "fan_out.py").finished()
    assert result.status == 0
    assert result.err == ""
    assert sorted(result.out.splitlines()) == [
        f"{name}: merged {name}.txt into main" for name in ("docs", "lint", "tests")
    ]
