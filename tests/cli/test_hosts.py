"""What a process inherits, where it is installed, and imitations of what macOS does."""

import os
import pwd
import resource
import shlex
import shutil
import site
import socket
import stat
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest
import trio

from kandev_trio.agentctl.machine import serve_detached
from kandev_trio.protocol.agent import UMASK_VARIABLE
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.packets import DetachedStart
from kandev_trio.protocol.validation import check_environment
from kandev_trio.support.home import Home
from tests.harness import COMMAND, ROOT, Api, eventually, is_alive, make_repository

SHELL_AGENT = shlex.join([sys.executable, str(ROOT / "tests/workspace/shell_agent.py")])
AS_ON_A_MAC = """
import psutil
from kandev_trio.support import system

def environ(process, real=psutil.Process.environ):
    return {} if process.name() in ("sh", "sleep") else real(process)

psutil.Process.environ = environ
system.adopt_orphans = lambda: False
"""
IGNORING_SIGCHLD = """
import signal, trio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from kandev_trio.support.processes import run_command

run = partial(run_command, ["/bin/sh", "-c", "exit 3"], tag="ignoring", env={}, seconds=60)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print(trio.run(run).status)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
print(ThreadPoolExecutor().submit(trio.run, run).result().status)
"""
RELAY = """
import os, socket, sys
from kandev_trio.agentctl import relay

relay._FLUSH_SECONDS = 0
relay._copy_until_hang_up(socket.socket(fileno=int(sys.argv[1])))
os._exit(0)
"""


async def in_shell(world, preamble, *arguments):
    result = await world.spawn(
        "sh", "-c", f'{preamble}; exec "$@"', "-", COMMAND, *arguments
    ).finished()
    assert result.status == 0, result.err


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


async def test_an_agent_and_a_merge_write_with_their_own_shells_umask(world):
    make_repository(world.work)
    (world.user / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
    await in_shell(world, "umask 077", "ls")
    work = f"$ mkdir -p a/b; echo ${UMASK_VARIABLE} >a/b/file"
    run = ("run", "-s", "s", "--worktree", "--agent-command", SHELL_AGENT, work)
    await in_shell(world, "umask 027", *run)
    assert mode(world.home / "worktrees/s/a/b/file") == 0o640
    await in_shell(world, "umask 002", "merge", "s")
    assert [mode(world.work / path) for path in ("a", "a/b", "a/b/file")] == [0o775, 0o775, 0o664]
    assert (world.work / "a/b/file").read_text() == "\n"


@pytest.mark.parametrize("text", ["", "8", "-1", "1000", "u=rwx"])
def test_a_umask_that_is_not_one_is_refused(text):
    with pytest.raises(InvalidRequest, match="must be an octal number"):
        check_environment({UMASK_VARIABLE: text}, "env")


async def test_a_host_that_ignores_sigchld_still_sees_failures_on_any_thread(world):
    assert (await world.spawn(sys.executable, "-c", IGNORING_SIGCHLD).finished()).out == "3\n3\n"


@pytest.mark.linux("setsid, and another process's limits")
async def test_as_on_a_mac_the_limit_is_raised_and_a_hidden_job_ends_with_its_agent(world):
    (world.folder / "sitecustomize.py").write_text(AS_ON_A_MAC)
    # The shell stays until agentctl has surely looked, as it does to start another agent.
    (world.work / "job").write_text("read line <go; sleep 600 >/dev/null 2>&1 & echo $! >pid")
    os.mkfifo(world.work / "go")
    mac = f"ulimit -S -n 256; export PYTHONPATH={world.folder}"
    work = "$ setsid -w sh job"
    await in_shell(world, mac, "run", "-s", "a", "--detach", "--agent-command", SHELL_AGENT, work)
    other = ("run", "--agent", "demo", "hello")
    with await trio.to_thread.run_sync((world.work / "go").open, "w"):
        assert (await world.cli(*other)).status == 0
    assert (await world.cli("wait", "a")).status == 0
    job, daemon = int((world.work / "pid").read_text()), Api(world.home)
    assert is_alive(job)
    soft, hard = psutil.Process(daemon.pid).rlimit(resource.RLIMIT_NOFILE)
    assert soft == min(10240, hard)
    await daemon.act("session.stop_agent", session_id="a")
    await eventually(lambda: not is_alive(job))


def test_the_sessions_in_a_macs_former_home_are_not_hidden(world, monkeypatch):
    monkeypatch.delenv("KANDEV_TRIO_HOME")
    former = world.user / "Library/Application Support/kandev-trio"
    former.mkdir(parents=True)
    (former / "state.db").touch()
    with pytest.raises(InvalidRequest, match="your sessions are in") as refusal:
        Home()
    assert not Home(former).is_default
    _, move = str(refusal.value).split(" && ", 1)
    subprocess.run(move, shell=True, check=True)
    assert Home().database == world.user.resolve() / ".local/share/kandev-trio/state.db"
    assert Home().database.exists()


def test_a_user_with_no_home_folder_is_told_what_to_set(world, monkeypatch):
    monkeypatch.delenv("HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert not Home().is_default
    monkeypatch.delenv("KANDEV_TRIO_HOME")
    with pytest.raises(InvalidRequest, match="set HOME or KANDEV_TRIO_HOME"):
        Home()


async def test_a_machine_with_no_home_folder_is_told_what_to_set(monkeypatch):
    monkeypatch.delenv("HOME")
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    start = DetachedStart(runtime="r", tag="t", token_hash="", lease=1, folder="~/copies")
    with pytest.raises(SystemExit, match="an absolute `folder`"):
        await serve_detached(start)


def install(folder):
    """Make another environment with our packages, and return its command."""
    venv.create(folder, symlinks=True)
    added = "".join(f"import site; site.addsitedir({it!r})\n" for it in site.getsitepackages())
    Path(*folder.glob("lib/*/site-packages"), "ours.pth").write_text(added)
    return folder / "bin/python", "-m", "kandev_trio"


async def test_after_an_upgrade_into_another_folder_restart_is_refused_and_reload_follows(world):
    run = ("run", "-s", "a", "--agent", "demo", "/ask make")
    running = world.spawn(*install(world.folder / "old"), *run)
    await running.prints("Waiting for an answer")
    shutil.rmtree(world.folder / "old")
    refused = await world.cli("restart")
    assert refused.status == 2
    assert "reload` loads the new one" in refused.err
    reloaded = await world.cli("reload")
    assert reloaded.status == 0
    assert "elsewhere" not in reloaded.err
    assert psutil.Process(Api(world.home).pid).cmdline()[0] == sys.executable
    assert (await world.cli("approve", "a")).status == 0
    assert (await running.finished()).status == 0


@pytest.mark.linux("a socket that holds more than a pipe")
@pytest.mark.parametrize("is_read", [True, False])
async def test_a_relay_exits_when_agentctl_hangs_up_even_if_its_output_is_stuck(world, is_read):
    ours, theirs = socket.socketpair()
    reading, writing = os.pipe()
    with ours, theirs, os.fdopen(reading, "rb"), os.fdopen(writing, "wb") as pipe:
        relay = await trio.lowlevel.open_process(
            [sys.executable, "-c", RELAY, str(theirs.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL if is_read else pipe,
            pass_fds=[theirs.fileno()],
        )
        try:
            await trio.to_thread.run_sync(ours.sendall, bytes(70_000))  # More than a pipe holds.
            ours.close()
            await eventually(lambda: relay.poll() is not None)
            assert relay.returncode == 0
        finally:
            relay.kill()
            await relay.stdin.aclose()
