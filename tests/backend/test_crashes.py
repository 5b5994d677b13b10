"""`kill -9` of each of our processes leaves a true record and a clean machine."""

import json
import os
import signal
import socket
import sys
from contextlib import aclosing, suppress
from pathlib import Path

import psutil
import pytest
import trio
import trio.testing
from trio_websocket import ConnectionClosed

import kandev_trio
from kandev_trio.backend.boot import BootOptions
from kandev_trio.runtime import child, runtime
from kandev_trio.supervisor import open_boot
from kandev_trio.support.home import Home
from kandev_trio.support.shutdown import Shutdown
from tests.harness import (
    assert_well_formed,
    ends,
    eventually,
    first,
    is_agentctl,
    is_alive,
    make_repository,
    of_type,
    said,
    spawned_pid,
)

STREAM = "/spawn setsid\n/count 100000 0.005"
CRASH = [("stopped", "backend_crash")] * 2
ENDS = {
    "agent": [("failed", "agent_exited"), ("stopped", "earlier_turn_failed")],
    "agentctl": [("failed", "agentctl_exited"), ("stopped", "agentctl_exited")],
    "backend": CRASH,
    "agentctl backend": CRASH,
}


async def read_events(socket, seen, until):
    with suppress(ConnectionClosed):
        while not until():
            seen += (await socket.notification("session.events"))["events"]


@pytest.mark.parametrize("victims", ENDS)
async def test_kill_9_in_mid_stream(world, victims):
    bystander = world.spawn("sleep", "600", env={"KANDEV_TRIO_EXECUTION": ""})
    stubborn = world.agent(on={"eof": "/freeze"})
    daemon, seen = await world.serve("--grace", 0.5), []
    async with kandev_trio.open_supervisor(world.folder / "second", grace=0.5) as neighbour:
        theirs = await neighbour.create_session(command=world.agent().command)
        their_turn = await theirs.prompt("/spawn setsid\n/hang")
        their_grandchild = await spawned_pid(their_turn.events())

        await daemon.act("session.create", command=stubborn.command, cwd="/", name="work")
        for prompt in (STREAM, "/say queued"):
            await daemon.act("session.prompt", session_id="work", prompt=prompt)
        async with daemon.ws() as client:
            await client.ask("session.subscribe", session_id="work")
            await read_events(client, seen, lambda: len(seen) > 20)
            grandchild = int(said(seen).split()[0].removeprefix("pid="))
            agent = of_type(seen, "agent.started")[0]["pid"]
            pids = {"agent": agent, "agentctl": daemon.agentctl.pid, "backend": daemon.pid}
            for how in (signal.SIGSTOP, signal.SIGKILL):  # So that neither sees the other die.
                for victim in victims.split():
                    os.kill(pids[victim], how)
            await read_events(client, seen, lambda: len(ends(seen)) == 2)

        if victims == "agentctl backend":
            assert is_alive(grandchild)  # Nobody is left to sweep until the next boot.
        elif victims == "backend":
            await eventually(lambda: not is_alive(pids["agentctl"]))
        if victims != "agentctl backend":
            assert not is_alive(grandchild) and not is_alive(agent)
        await daemon.stop()
        async with kandev_trio.open_supervisor(world.home, grace=0.5) as supervisor:
            assert not is_alive(grandchild) and not is_alive(agent)
            stored = world.stored("work")
            assert stored[: len(seen)] == seen
            assert ends(stored) == ENDS[victims]
            assert_well_formed(stored)
            turn = await (await supervisor.session("work")).prompt("/recall")
            assert json.loads((await turn.wait()).text) == [STREAM]

        assert is_alive(bystander.pid) and is_alive(their_grandchild)
        assert not their_turn.done.is_set()


async def test_a_crash_closes_open_permissions_and_tool_calls_and_revives_no_cancel(world):
    daemon = await world.serve()
    async with kandev_trio.connect(world.home) as client:
        asking = await client.create_session(command=world.agent().command, name="asking")
        await first((await asking.prompt("/ask make")).events(), "permission.requested")
        deaf = await client.create_session(command=world.agent().command, name="deaf")
        await first((await deaf.prompt("/say a\n/freeze")).events(), "message.chunk")
        await deaf.cancel()
        await daemon.stop(signal.SIGKILL)
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        assert (await supervisor.session("asking")).pending_permissions == ()
    assert_well_formed(world.stored("asking"))
    assert of_type(world.stored("asking"), "tool.updated")[-1]["status"] == "cancelled"
    assert ends(world.stored("deaf")) == [("cancelled", "user")]


@pytest.mark.parametrize("how", ["setsid orphan", "setsid scrub", "setsid scrub orphan"])
async def test_a_child_is_swept_however_it_left_its_parent(world, how):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(command=world.agent().command)
        child = await spawned_pid((await session.prompt(f"/spawn {how}")).events())
        assert is_alive(child)
    assert not is_alive(child)


async def test_a_frozen_agentctl_and_a_client_that_never_reads_do_not_hold_up_shutdown(world):
    daemon = await world.serve("--grace", 0.5)
    await daemon.act("session.create", command=world.agent().command, cwd="/", name="work")
    flood = f"/spawn setsid\n/repeat 300 /say {'x' * 100_000}\n/ask make"
    await daemon.act("session.prompt", session_id="work", prompt=flood)
    async with kandev_trio.connect(world.home) as client:
        await first((await client.session("work")).events(), "permission.requested")
    with socket.create_connection(("127.0.0.1", daemon.port)) as deaf:
        request = json.dumps({"action": "session.subscribe", "payload": {"session_id": "work"}})
        deaf.sendall(
            f"GET /ws HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {daemon.token}\r\n"
            "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
            "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n".encode()
        )
        assert deaf.recv(4096).startswith(b"HTTP/1.1 101")
        deaf.sendall(bytes([0x81, 0x80 + len(request), 0, 0, 0, 0]) + request.encode())
        await eventually(lambda: len(deaf.recv(20_000, socket.MSG_PEEK)) == 20_000)
        daemon.agentctl.suspend()
        assert (await daemon.stop()).status == 0
    assert ends(world.stored()) == [("stopped", "backend_shutdown")]
    assert world.processes() == []
    assert "ERROR" not in daemon.log and "Traceback" not in daemon.log


def own_agentctl():
    (found,) = filter(is_agentctl, psutil.Process().children())
    return found


async def test_an_agentctl_that_does_not_answer_is_killed_and_counts_as_exited(world, monkeypatch):
    monkeypatch.setattr(runtime, "BEAT_SECONDS", 0.1)
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(command=world.agent().command)
        turn = await session.prompt("/spawn setsid\n/hang")
        await spawned_pid(turn.events())
        own_agentctl().suspend()
        assert (await supervisor.wait_runtime_unavailable()).reason == "agentctl_exited"
        assert (await turn.wait()).reason == "agentctl_exited"
        assert world.processes() == []


async def test_a_sleep_of_the_whole_machine_is_no_outage(world):
    clock = trio.testing.MockClock(rate=1)

    async def host():
        async with kandev_trio.open_supervisor(world.home) as supervisor:
            session = await supervisor.create_session(command=world.agent().command)
            for _ in range(3):
                clock.jump(3600)
                assert (await (await session.prompt("/say a")).wait()).outcome == "completed"
            assert supervisor.runtime.available

    await trio.to_thread.run_sync(lambda: trio.run(host, clock=clock))


async def test_an_agentctl_that_cannot_start_fails_the_boot_with_its_reason(world, monkeypatch):
    monkeypatch.setattr(child, "COMMAND", (sys.executable, "-c", "exit('no room')"))
    with pytest.raises(kandev_trio.Unavailable, match="status 1: no room"):
        async with kandev_trio.open_supervisor(world.home):
            pytest.fail("the block must not run")


@pytest.mark.parametrize("is_swept", [False, True])
async def test_a_boot_takes_an_agentctl_that_was_started_early_if_it_lives(world, is_swept):
    world.home.mkdir()
    home = Home(world.home)
    async with aclosing(child.Agentctl(home)) as agentctl, home.hold(serves_api=False):
        early = (await agentctl.start()).process
        if is_swept:
            early.kill()
            await early.wait()
        options = BootOptions(home, home.read_config(), agentctl=agentctl)
        async with open_boot(options, Shutdown(1)) as boot:
            assert boot.here.own.is_linked
            assert (agentctl.child.process is early) != is_swept


async def test_a_stale_daemon_json_is_never_believed(world):
    world.home.mkdir()
    with socket.create_server(("127.0.0.1", 0)) as impostor:
        url = f"http://127.0.0.1:{impostor.getsockname()[1]}"
        stale = {"pid": os.getpid(), "url": url, "token": "old"}
        (world.home / "daemon.json").write_text(json.dumps(stale))
        assert (await world.cli("status")).status == 69
        async with kandev_trio.open_supervisor(world.home):
            assert not (world.home / "daemon.json").exists()
        impostor.setblocking(False)
        with pytest.raises(BlockingIOError):
            impostor.accept()


@pytest.mark.spawned
async def test_a_shutdown_while_agentctl_is_still_starting_is_clean(world):
    running = world.start("serve", "--grace", 1)
    await eventually(lambda: any(map(is_agentctl, psutil.Process(running.pid).children())))
    result = await running.stop()
    assert (result.status, "Traceback" in result.err, world.processes()) == (0, False, [])


async def test_an_error_with_a_reason_keeps_the_code_and_the_status_of_its_kind(world):
    make_repository(world.work)
    daemon = await world.serve("--restart", "manual")
    created = await daemon.act(
        "session.create", name="s", agent="demo", cwd=str(world.work), worktree=True
    )
    Path(created["cwd"], "unsaved").touch()

    async def refusal(action, **payload):
        path = f"/api/v1/actions/{action}"
        status, error = await daemon.http("POST", path, {"session_id": "s", **payload})
        return status, error["code"], error["reason"]

    assert await refusal("session.remove") == (400, "invalid_request", "would_lose_work")
    async with kandev_trio.connect(world.home) as client:
        daemon.agentctl.kill()
        await client.wait_runtime_unavailable()
    refused = await refusal("session.prompt", prompt="/say a")
    assert refused == (503, "unavailable", "runtime_unavailable")
    await daemon.stop()
