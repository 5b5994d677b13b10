"""A daemon on demand starts beside the command's own imports, and does nothing until released."""

import signal
import subprocess
import sys

import click
import psutil
import pytest

from kandev_trio.cli import launch
from kandev_trio.cli.main import cli
from kandev_trio.cli.runner import as_client
from kandev_trio.support.home import Home
from tests.harness import Api

pytestmark = pytest.mark.spawned


def test_the_daemon_is_started_before_the_slow_imports():
    program = "import sys, kandev_trio.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "kandev_trio.cli.launch" in loaded
    assert {"trio", "attrs"}.isdisjoint(loaded)


async def test_a_run_leaves_only_the_daemon_that_it_needs(world):
    assert (await world.cli("run", "--agent", "demo", "")).status == 2
    assert world.processes() == []
    assert not (world.home / "daemon.log").exists()

    assert (await world.cli("run", "--agent", "demo", "/say a")).status == 0
    daemon = psutil.Process(Api(world.home).pid)
    assert [each for each in world.processes() if "serve" in each.cmdline()] == [daemon]
    assert daemon.cwd() == str(world.home)
    log = str(world.home / "daemon.log")
    assert {1, 2} <= {file.fd for file in daemon.open_files() if file.path == log}

    async def exit_status_of_spare(port, screen):
        return spare.poll()

    # Another command's daemon was quicker: the spare is gone before the work begins.
    with click.Context(cli), launch._start_process(world.home) as spare:
        launch._waiting[world.home] = spare
        assert await as_client(Home(world.home), "text", exit_status_of_spare) == -signal.SIGKILL


def test_a_daemon_whose_command_has_died_exits_and_touches_nothing(tmp_path):
    with launch._start_process(tmp_path / "home") as daemon:
        pass  # Leaving closes its stdin, and waits.
    assert daemon.returncode == 0
    assert list(tmp_path.iterdir()) == []
