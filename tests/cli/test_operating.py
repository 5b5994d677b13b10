"""The daemon as operators meet it: on demand, in logs, and as PID 1."""

import json
import logging
import signal
import sys

import psutil
import pytest
import trio
import trio.testing

import kandev_trio
from kandev_trio.cli.daemon import hosting
from kandev_trio.cli.daemon.options import ServeOptions
from kandev_trio.cli.daemon.serve import Daemon
from kandev_trio.support.home import Home
from kandev_trio.support.shutdown import Shutdown
from tests.harness import COMMAND, Api, ends, eventually, first


class NoSignals:
    received = stops_turns = False
    new_shutdown = Shutdown


@pytest.fixture
async def on_demand(world, mock_clock, nursery):
    """A daemon as a client verb starts it, but in this process, where time can jump."""
    mock_clock.rate, left = 1, trio.Event()
    where = {"host": "127.0.0.1", "port": 0, "allow_insecure_host": False}
    options = ServeOptions(**where, grace=4, restart="manual", resume_stopped=False, on_demand=600)

    async def serve():
        home = Home(world.home)
        await Daemon(home, options, NoSignals(), home.read_config()).run()
        left.set()

    nursery.start_soon(serve)
    await eventually((world.home / "daemon.json").exists)
    return left


async def let_idle_time_pass(clock):
    await trio.testing.wait_all_tasks_blocked(0.05)
    clock.jump(601)
    await trio.testing.wait_all_tasks_blocked()


async def test_a_daemon_on_demand_stays_for_clients_and_turns_and_then_leaves(
    world, mock_clock, on_demand
):
    async with kandev_trio.connect(world.home) as client:
        await let_idle_time_pass(mock_clock)
        session = await client.create_session(agent="demo", name="a")
        await first((await session.prompt("/hang")).events(), "turn.started")
    await let_idle_time_pass(mock_clock)
    api = Api(world.home)
    await api.act("session.cancel", session_id="a")
    await api.act("session.wait", session_id="a")
    await let_idle_time_pass(mock_clock)
    await on_demand.wait()
    assert ends(world.stored()) == [("cancelled", "user")]


async def test_a_client_that_comes_as_the_idle_daemon_leaves_gets_a_new_one(
    world, mock_clock, caplog, on_demand
):
    caplog.set_level(logging.INFO)
    slow = world.agent(on={"initialize": "/ignore-sigterm", "eof": "/freeze"})
    api = Api(world.home)
    await api.act("session.create", command=slow.command, cwd="/", name="a")
    await api.act("session.prompt", session_id="a", prompt="/say a")
    await api.act("session.wait", session_id="a")
    await let_idle_time_pass(mock_clock)
    assert "no turn and no client" in caplog.text
    assert (await world.cli("run", "--agent", "demo", "/say b")).status == 0
    assert Api(world.home).pid != api.pid


async def test_json_logs_name_the_session_and_the_turn(world):
    daemon = await world.serve("--log-format", "json")
    await daemon.act("session.create", agent="demo", cwd="/", name="a")
    turn = (await daemon.act("session.prompt", session_id="a", prompt="/error -1 no"))["turn"]
    await daemon.act("session.wait", session_id="a")
    await daemon.stop()
    lines = [json.loads(line) for line in daemon.log.splitlines()]
    about_it = [line["message"] for line in lines if line.get("turn_id") == turn["id"]]
    assert [message.split()[1] for message in about_it] == ["started:", "failure", "ended:"]
    assert {line.get("session_id") for line in lines} == {None, turn["session_id"]}


async def test_daemon_log_is_bounded_and_private(world):
    script = f"""
import logging, pathlib
from kandev_trio.cli.daemon.hosting import start_logging
start_logging({logging.INFO}, file=pathlib.Path("daemon.log"))
for _ in range(700):
    logging.info("x" * 10_000)
"""
    await world.spawn(sys.executable, "-c", script).finished()
    files = sorted(world.work.iterdir())
    assert [file.name for file in files] == ["daemon.log", "daemon.log.1"]
    assert all(file.stat().st_size <= hosting.LOG_FILE_BYTES for file in files)
    assert all(file.stat().st_mode & 0o777 == 0o600 for file in files)


async def test_as_pid_1_it_reaps_orphans_and_handles_signals(world):
    container = ("unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child")
    if (await world.spawn("env", *container, "true").finished()).status:
        pytest.skip("no PID namespace can be made here")
    world.configure(mine=world.agent())
    running = world.spawn(*container, COMMAND, "serve")
    await running.prints("serving")
    (init,) = psutil.Process(running.pid).children()
    async with kandev_trio.connect(world.home) as client:
        session = await client.create_session(agent="mine")
        await first((await session.prompt("/spawn setsid\n/hang")).events(), "message.chunk")
        (backend,) = init.children()
        backend.children()[0].kill()  # Its agents become orphans, and are then swept.
        await client.wait_runtime_unavailable()
    await eventually(lambda: init.children(recursive=True) == [backend])
    init.send_signal(signal.SIGTERM)
    assert (await running.finished()).status == 0


async def test_a_daemon_on_demand_says_why_it_cannot_open_its_log(world):
    (world.home / "daemon.log").mkdir(parents=True)
    result = await world.cli("serve", "--on-demand", "5")
    assert result.status == 1
    assert result.err == f"kandev-trio: cannot write in {world.home}: Is a directory\n"
