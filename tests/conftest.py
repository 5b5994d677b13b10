import compileall
import gc
import os
import signal
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite(
    "tests.harness", "tests.cli.keeping", "tests.backend.machines", "tests.cluster.lab"
)

from tests.fork_server import open_fork_server  # noqa: E402
from tests.harness import ROOT, World  # noqa: E402

# The variables through which the developer's own settings would reach a test.
PERSONAL = ("XDG_", "KANDEV_TRIO_", "GIT_")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    config.pluginmanager.import_plugin("tests.timeouts")
    # Keep bytecode, or each of some thousands of processes would compile all that it imports.
    sys.dont_write_bytecode = False
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.pop("PYTHONUNBUFFERED", None)  # It would hide a missing flush.
    if not hasattr(config, "workerinput"):  # xdist starts its workers after this.
        compileall.compile_dir(ROOT / "kandev_trio", quiet=2)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collection imports lives to the end, so the garbage collector need never walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if sys.platform != "linux" and (mark := item.get_closest_marker("linux")):
        pytest.skip(f"needs Linux, for {mark.args[0]}")


@pytest.fixture(scope="session", autouse=True)
def default_signals():
    """Give every child the default signals, however the suite was started.

    `nohup` and a script's `&` start us with signals ignored, and children would inherit that.
    They inherit no handler, so one that does nothing still protects us, and only us.
    """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # Python's own two.
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


@pytest.fixture(scope="session")
def fork_exec():
    env = {name: value for name, value in os.environ.items() if not name.startswith(PERSONAL)}
    with open_fork_server(env) as fork_exec:
        yield fork_exec


@pytest.fixture
def world(request, tmp_path, monkeypatch, fork_exec):
    """A scratch user with a home and a work folder. The test fails if it leaves a process."""
    if not request.node.get_closest_marker("spawned"):
        monkeypatch.setattr(subprocess, "_fork_exec", fork_exec)
    world = World(tmp_path)
    for name in list(os.environ):
        if name.startswith(PERSONAL):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(world.user))
    monkeypatch.setenv("KANDEV_TRIO_HOME", str(world.home))
    yield world
    world.close()
