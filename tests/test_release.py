"""What was released keeps working: its homes, its command and its examples, taken from git."""

import io
import json
import signal
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing

import pytest

from tests.harness import ROOT, assert_well_formed, ends, git, make_repository, of_type

RELEASE = "cbf580b"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A folder with that release's package and examples."""
    command = ["git", "-C", ROOT, "archive", RELEASE, "kandev_trio", "examples"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this needs a clone with the commit {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def start_old(world, release, *arguments):
    program = "from kandev_trio.cli.main import main; main()"
    return world.spawn(sys.executable, "-c", program, *arguments, env={"PYTHONPATH": str(release)})


async def old(world, release, *arguments, status=0):
    result = await start_old(world, release, *arguments).finished()
    assert (result.status, "Traceback" in result.err) == (status, False), result.err
    return result


def format_of(home):
    with closing(sqlite3.connect(home / "state.db")) as database:
        return database.execute("PRAGMA user_version").fetchone()[0]


def holds(new, earlier):
    """Whether all of `earlier` is in `new`, which may have gained fields."""
    if isinstance(earlier, dict):
        return all(key in new and holds(new[key], earlier[key]) for key in earlier)
    if isinstance(earlier, list):
        return len(new) == len(earlier) and all(map(holds, new, earlier))
    return new == earlier


async def test_its_home_opens_whole_and_its_work_goes_on(world, release):
    make_repository(world.work)
    agent = world.agent(replies={"interrupted": "/recall"})
    world.configure(scripted=agent)
    daemon = start_old(world, release, "serve")
    await daemon.prints("serving")
    run = ("run", "--agent", "scripted", "--permissions", "allow", "-s")
    await old(world, release, *run, "done", "--worktree", "/ask make\n/touch made\n/say Made")
    await old(world, release, *run, "failed", "/error 429 Slow down", status=1)
    stopped = start_old(world, release, *run, "stopped", "/say Begun\n/hang")
    await stopped.prints("Begun")
    await old(world, release, *run, "stopped", "--detach", "/say Queued")
    await daemon.stop()
    journals = {name: world.stored(name) for name in ("done", "failed", "stopped")}
    assert format_of(world.home) == 1

    listed = (await world.cli("ls", "--format", "json")).json
    assert {each["name"]: each["state"] for each in listed} == {
        "done": "idle",
        "failed": "failed",
        "stopped": "stopped",
    }
    for name, journal in journals.items():
        assert holds((await world.cli("logs", name, "--format", "json")).events, journal)
    assert format_of(world.home) == 2
    resumed = await world.cli("resume", "stopped")
    assert resumed.status == 0 and "Begun" in resumed.out and resumed.out.endswith("Queued\n")
    git(world.work, "config", "user.name", "Test")
    git(world.work, "config", "user.email", "test@example.com")
    assert (await world.cli("merge", "done")).status == 0 and (world.work / "made").exists()
    await world.cli("shutdown")
    assert_well_formed(world.stored("stopped"))


async def test_its_command_works_against_todays_daemon(world, release):
    daemon = await world.serve()
    asking = start_old(world, release, "run", "-s", "s", "--agent", "demo", "/ask make\n/hang")
    await asking.prints("make")
    assert "approve" in (await old(world, release, "show", "s")).out
    await old(world, release, "approve", "s")
    await asking.prints("permission: allow")
    await old(world, release, "cancel", "s")
    await asking.finished()
    assert (await old(world, release, "run", "-s", "s", "/say Again")).out == "Again\n"
    assert (await old(world, release, "ls", "--format", "json")).json[0]["name"] == "s"
    events = (await old(world, release, "logs", "s", "--format", "json")).events
    assert ends(events) == [("cancelled", "user"), ("completed", "end_turn")]
    assert of_type(events, "permission.resolved")[0]["by"] == "user"
    assert (
        json.loads((await old(world, release, "status", "--format", "json")).out)["pid"]
        == daemon.pid
    )
    for verb in (("wait", "s"), ("agents",), ("restart",), ("rm", "s"), ("shutdown",)):
        await old(world, release, *verb)


@pytest.mark.parametrize(
    ("name", "prints"),
    [
        ("one_turn", "completed: end_turn\n"),
        ("cancelled_host", "done is set: True\nstopped (backend_shutdown) after saying: 1 2 3"),
        ("daemon_client", "permission: allow\npermission: reject\n"),
        ("parallel_agents", "tests is stopped after 1"),
        ("stop_and_continue", "Of the 2 processes that the daemon had started, 0 are left"),
    ],
)
async def test_its_examples_run_on_todays_library(world, release, name, prints):
    if name == "daemon_client":
        await world.serve()
    program = release / "examples" / f"{name}.py"
    running = world.spawn(sys.executable, program, env={"TMPDIR": str(world.folder)})
    if name == "parallel_agents":
        await running.prints("tests: 1")
        running.process.send_signal(signal.SIGINT)
    result = await running.finished()
    assert result.status == 0 and prints in result.out
