"""What keeps work going, and the machine in shape, while nobody watches."""

import json
import logging
import signal
import sys

import psutil
import pytest

import kandev_trio
from kandev_trio.backend import notifier
from kandev_trio.backend.boot import open_boot
from kandev_trio.backend.local import LocalPort
from kandev_trio.backend.shutdown import Shutdown
from kandev_trio.cli import log
from kandev_trio.home import Home
from tests.support import COMMAND, Api, ends, eventually, first, is_alive, of_type


async def test_turns_beyond_the_cap_wait_and_the_oldest_prompt_goes_first(world):
    world.configure("max_running_turns = 1")
    agent = world.agent()
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        a, b, c = [await supervisor.create_session(command=agent.command) for _ in range(3)]
        prompts = ["/ask gate", "/say 1", "/say 2", "/say 3", "/say 4"]
        turns = [
            await each.prompt(text) for each, text in zip((a, b, a, c, b), prompts, strict=True)
        ]
        asked = await first(turns[0].events(), "permission.requested")
        assert [each.info.waiting for each in (a, b, c)] == [False, True, True]
        assert (b.state, len(agent.received("initialize"))) == ("running", 1)
        await a.respond(asked.permission_id, "allow")
        await turns[-1].wait()
    assert agent.prompts() == prompts


async def test_a_waiting_turn_can_be_cancelled_or_timed_without_taking_a_slot(world):
    world.configure("max_running_turns = 1")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        a, b, c = [await supervisor.create_session(agent="demo") for _ in range(3)]
        _, cancelled, last = [await each.prompt("/hang") for each in (a, b, c)]
        await b.cancel()
        assert ((await cancelled.wait()).outcome, c.info.waiting) == ("cancelled", True)
        await a.cancel()
        await first(last.events(), "turn.started")


async def test_an_idle_agent_is_stopped_and_the_next_prompt_brings_it_back(world):
    world.configure("idle_agent_timeout = 0.05")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        forgetful = await supervisor.create_session(
            command=world.agent(capabilities={}).command, name="forgetful"
        )
        await (await forgetful.prompt("/say a")).wait()
        session = await supervisor.create_session(command=world.agent().command)
        started = await first((await session.prompt("/say a")).events(), "agent.started")
        await first(session.events(), "agent.stopped", reason="idle")
        assert (session.state, is_alive(started.pid)) == ("idle", False)
        # One that cannot load its conversation again is kept, since stopping it would lose that.
        assert of_type(world.stored("forgetful"), "agent.stopped") == []
        for each in (session, forgetful):
            assert (await (await each.prompt("/recall")).wait()).text == '["/say a"]'


async def boot_resuming(home, work):
    """A boot as `serve --resume-stopped` makes it, without the cost of a daemon."""
    folder = Home(home)
    async with (
        folder.hold(serves_api=False),
        open_boot(folder, folder.read_config(), Shutdown(1), {}, resume_stopped=True) as boot,
    ):
        return await work(kandev_trio.Supervisor(LocalPort(boot)))


async def test_only_what_the_supervisors_own_end_broke_off_resumes_by_itself(world):
    agent = world.agent()
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        sessions = {}
        for name in ("stopped", "failed", "cancelled", "cancelled late", "cancelled later"):
            sessions[name] = await supervisor.create_session(command=agent.command, name=name)
            turn = await sessions[name].prompt("/error -1 no" if name == "failed" else "/hang")
            await sessions[name].prompt(f"/say behind {name}")
            await first(turn.events(), "turn.ended" if name == "failed" else "turn.started")
        await sessions["cancelled"].cancel()
        supervisor.begin_shutdown()
        await sessions["cancelled late"].cancel()
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        await (await supervisor.session("cancelled later")).cancel()

    async def look(supervisor):
        running = [each for each in await supervisor.sessions() if each.state == "running"]
        await first(running[0].events(), "message.chunk", text="behind stopped")
        return [each.name for each in running]

    assert await boot_resuming(world.home, look) == ["stopped"]


async def test_a_turn_that_brings_the_runtime_down_each_time_is_given_up(world, monkeypatch):
    monkeypatch.setattr("kandev_trio.backend.recovery.MOST_RESUMES_AFTER_CRASHES", 2)
    agent = world.agent(replies={"poison": "/hang"})

    async def crash_if_running(supervisor):
        session = next(iter(await supervisor.sessions()), None)
        if session is None:
            session = await supervisor.create_session(command=agent.command)
            for prompt in ("poison", "/say behind"):
                await session.prompt(prompt)
        if session.state != "running":
            return False
        delivered = len(agent.prompts())
        started = await first(session.events(session.last_seq), "agent.started")
        await eventually(lambda: len(agent.prompts()) > delivered)
        psutil.Process(started.pid).parent().kill()
        await supervisor.wait_runtime_unavailable()
        await first(session.events(started.seq), "agent.stopped")
        return True

    assert [await boot_resuming(world.home, crash_if_running) for _ in range(4)] == [True] * 3 + [
        False
    ]
    original, *continuations = agent.prompts()
    assert original == "poison" and len(set(continuations)) == 1  # Quotes do not nest.


def hook(world, script):
    return f"notify_command = {json.dumps(['sh', '-c', script, str(world.folder / 'told')])}\n"


def told(world):
    file = world.folder / "told"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


async def test_notify_command_gets_each_event_that_needs_a_person_even_at_shutdown(world):
    world.configure(hook(world, 'cat >> "$0"') + "stall_notice = 0.05")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        allowed = await supervisor.create_session(agent="demo", name="a", permissions="allow")
        await first((await allowed.prompt("/ask make\n/hang")).events(), "turn.stalled")
        asking = await supervisor.create_session(agent="demo", name="$(b)")
        await first((await asking.prompt("/ask make")).events(), "permission.requested")
    for name, kinds in (
        ("a", {"turn.stalled"}),
        ("$(b)", {"turn.stalled", "permission.requested"}),
    ):
        expected = [
            event | {"session_name": name}
            for event in world.stored(name)
            if event["type"] in {*kinds, "turn.ended"}
        ]
        got = [event for event in told(world) if event["session_name"] == name]
        assert sorted(got, key=lambda event: event["seq"]) == expected


async def test_a_hook_that_hangs_is_bounded_and_in_no_turns_way(world, caplog, monkeypatch):
    monkeypatch.setattr(notifier, "MOST_WAITING", 2)
    world.configure(hook(world, 'echo {} >> "$0"; setsid sleep 600 & wait'))
    async with kandev_trio.open_supervisor(world.home, grace=0.3) as supervisor:
        session = await supervisor.create_session(agent="demo")
        for _ in range(notifier.MOST_AT_ONCE + 3):
            assert (await (await session.prompt("/say a")).wait()).outcome == "completed"
        await eventually(lambda: len(told(world)) == notifier.MOST_AT_ONCE)
    assert caplog.text.count("dropped one") == 1
    assert world.processes() == []


@pytest.mark.parametrize(
    ("command", "warning"),
    [
        (["no-such-hook"], "cannot be run"),
        (["sh", "-c", "exit 3"], "exited with status 3"),
        (["sleep", "600"], "was killed after"),
    ],
)
async def test_a_hook_that_fails_is_logged(world, caplog, monkeypatch, command, warning):
    if command[0] == "sleep":
        monkeypatch.setattr(notifier, "SECONDS_EACH", 0.05)
    world.configure(f"notify_command = {json.dumps(command)}")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        await (await supervisor.create_session(agent="demo")).prompt("/say a")
        await eventually(lambda: warning in caplog.text)


async def test_a_daemon_on_demand_stays_for_turns_and_clients_and_then_leaves(world):
    running = world.start("serve", "--on-demand", 1)
    await eventually((world.home / "daemon.json").exists)
    async with kandev_trio.connect(world.home) as client:
        session = await client.create_session(agent="demo")
        await session.prompt("/sleep 1.5")
    assert (await running.finished()).status == 0
    assert ends(world.stored()) == [("completed", "end_turn")]
    assert "no turn and no client" in (world.home / "daemon.log").read_text()


async def test_a_client_that_comes_as_the_idle_daemon_leaves_gets_a_new_one(world):
    running = world.start("serve", "--on-demand", 1, "--grace", 4)
    await eventually((world.home / "daemon.json").exists)
    slow = world.agent(on={"initialize": "/ignore-sigterm", "eof": "/freeze"})
    async with kandev_trio.connect(world.home) as client:
        await (await client.create_session(command=slow.command, name="a")).prompt("/say a")
    await eventually(lambda: slow.received("session/close"))
    assert (await world.cli("run", "--agent", "demo", "/say b")).status == 0
    assert Api(world.home).pid != running.pid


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
from kandev_trio.cli.log import start_logging
start_logging({logging.INFO}, file=pathlib.Path("daemon.log"))
for _ in range(700):
    logging.info("x" * 10_000)
"""
    await world.spawn(sys.executable, "-c", script).finished()
    files = sorted(world.work.iterdir())
    assert [file.name for file in files] == ["daemon.log", "daemon.log.1"]
    assert all(file.stat().st_size <= log.FILE_BYTES for file in files)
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


async def test_a_daemon_of_another_version_works_or_says_what_to_do(world):
    older = (
        "from kandev_trio import version; version.VERSION = '0.0.1'\n"
        "from kandev_trio.model import requests; del requests.ACTIONS['session.report']\n"
        "from kandev_trio.cli.main import main; main()"
    )
    await world.spawn(sys.executable, "-c", older, "serve").prints("serving")
    assert (await world.cli("run", "-s", "a", "--agent", "demo", "/say a")).status == 0
    refused = await world.cli("show", "a")
    assert "version 0.0.1" in refused.err and "kandev-trio shutdown" in refused.err
