"""A real agent's shell command runs once, whatever happens to the daemon meanwhile."""

import shutil
import signal

import pytest

from kandev_trio import __version__
from tests.harness import ROOT, assert_well_formed, ends, eventually, of_type, said

pytestmark = [
    pytest.mark.agents,
    pytest.mark.parametrize("real", ["claude", "codex"], indirect=True),
]

# The shell's pid is in both lines, and the test says when the command may end.
COMMAND = (
    "SHELL:echo began $$ >>log; until [ -e go ]; do sleep 0.1; done; echo ended $$ | tee -a log"
)


def install(folder, version):
    """As pip does: the old files go, and others take their place."""
    package = folder / "kandev_trio"
    shutil.rmtree(package, ignore_errors=True)
    shutil.copytree(ROOT / "kandev_trio", package)
    source = package / "version.py"
    source.write_text(source.read_text().replace(f'"{__version__}"', f'"{version}"'))


async def begin_the_command(world, real):
    running = real.start(COMMAND, "--permissions", "allow")
    await eventually((world.work / "log").exists)
    return running


async def assert_it_ran_once(world, real, running):
    result = await running.finished()
    assert (result.status, ends(result.events)) == (0, [("completed", "end_turn")])
    began, ended = (world.work / "log").read_text().splitlines()
    assert ended == began.replace("began", "ended")
    assert ended in real.last_request
    lives = [e["type"] for e in result.events if "execution_id" in e]
    assert lives[:3] == ["agent.started", "agent.detached", "agent.attached"]
    assert lives[3:] in ([], ["agent.stopped"])
    stored = world.stored()
    first = result.events[0]["seq"] - 1
    assert result.events == stored[first : first + len(result.events)]

    # The next turn is on the new boot's own runtime, in the same conversation.
    assert said((await real.run("SAY:next")).events) == "next"
    assert ended in real.last_request
    await world.cli("shutdown")
    await eventually(lambda: not world.processes())
    stored = world.stored()
    assert_well_formed(stored)
    assert of_type(stored, "agent.stopped")[0]["reason"] == "runtime_replaced"
    assert not of_type(stored, "agent.failed")


async def test_a_command_comes_through_a_reload_onto_a_newer_build(world, real, monkeypatch):
    install(world.folder / "site", __version__)
    monkeypatch.setenv("PYTHONPATH", str(world.folder / "site"))
    daemon = await world.serve()
    running = await begin_the_command(world, real)

    install(world.folder / "site", f"{__version__}.post1")
    assert (await world.cli("reload")).status == 0
    status = await daemon.act("system.status")
    assert (status["version"], status["pid"]) == (f"{__version__}.post1", daemon.pid)
    (world.work / "go").touch()
    await assert_it_ran_once(world, real, running)


async def test_a_command_comes_through_kill_9_and_ends_with_no_daemon(world, real):
    daemon = await world.serve("--keep-turns", "2m")
    running = await begin_the_command(world, real)

    await daemon.stop(signal.SIGKILL)
    (world.work / "go").touch()
    await eventually(
        lambda: "ended " + (world.work / "log").read_text().split()[1] in real.last_request
    )
    await world.serve("--keep-turns", "2m")
    await assert_it_ran_once(world, real, running)
