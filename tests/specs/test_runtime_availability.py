"""The decision "Publish Immutable Agent Events and Explicit Runtime Failure State", points 2-3.

Point 1 is in tests/agentctl/, and point 4 in tests/gateway/console/.
"""

import os
import signal
from contextlib import suppress

import psutil
import pytest
import trio
from trio_websocket import ConnectionClosed

import kandev_trio
from kandev_trio.cli.daemon.options import RestartBudget
from tests.harness import Api, ends, eventually, first, is_alive, of_type

pytestmark = pytest.mark.spawned

CHANGED = "system.agent_runtime.status_changed"
AVAILABLE = {"status": "available"}


async def runtime(api):
    return (await api.get("/api/v1/app-state"))["initialState"]["agentRuntime"]


async def boot_id(api):
    return (await api.get("/api/v1/system/info"))["boot_id"]


async def read_to_the_end(client):
    with suppress(ConnectionClosed):
        while True:
            await client.next()
    return [frame["payload"] for frame in client.seen if frame["action"] == CHANGED]


async def test_an_outage_reaches_app_state_every_client_and_late_subscribers_alike(world):
    daemon = await world.serve()
    assert await runtime(daemon) == AVAILABLE
    async with daemon.ws() as subscribed, daemon.ws() as unsubscribed:
        await subscribed.ask("user.subscribe")
        assert await subscribed.notification(CHANGED) == AVAILABLE
        agentctl = daemon.agentctl
        agentctl.kill()
        outage = await subscribed.notification(CHANGED)
        assert await unsubscribed.notification(CHANGED) == outage

    assert outage == {
        "status": "unavailable",
        "reason": "agentctl_exited",
        "occurred_at": outage["occurred_at"],
    }
    assert f"pid={agentctl.pid} status=-9" in daemon.log
    async with daemon.ws() as late:
        assert (await late.ask("user.subscribe"))["payload"] == {}
        assert await late.notification(CHANGED) == outage
    assert await runtime(daemon) == outage
    assert daemon.running.process.poll() is None
    assert await daemon.get("/health") == {"status": "ok"}


async def test_subscribers_that_race_the_outage_all_end_on_it(world):
    daemon = await world.serve()
    histories = []

    async def subscribe_over_and_over(client):
        while not any(frame["payload"].get("reason") for frame in client.seen):
            await client.ask("user.subscribe")
        await client.ask("user.subscribe")
        await client.ask("system.status")
        histories.append(
            [each["payload"]["status"] for each in client.seen if each["action"] == CHANGED]
        )

    async with daemon.ws() as one, daemon.ws() as other, trio.open_nursery() as nursery:
        for client in (one, other):
            nursery.start_soon(subscribe_over_and_over, client)
        daemon.agentctl.kill()
    assert [history[-1] for history in histories] == ["unavailable"] * 2
    assert histories == [sorted(history) for history in histories]


async def test_life_during_an_outage_and_the_restart_that_ends_it(world):
    world.configure("max_running_turns = 1")
    daemon = await world.serve()
    async with kandev_trio.connect(world.home) as client:
        busy, waiting = [
            await client.create_session(agent="demo", name=name) for name in ("busy", "waiting")
        ]
        await first((await busy.prompt("/say so far\n/hang")).events(), "message.chunk")
        unsent = await waiting.prompt("/say hello")
        daemon.agentctl.kill()
        assert (await client.wait_runtime_unavailable()).reason == "agentctl_exited"
        assert (await unsent.wait()).outcome == "stopped"

    refused = await world.cli("run", "-s", "busy", "more")
    assert (refused.status, "kandev-trio restart" in refused.err) == (69, True)
    status = await world.cli("status")
    assert (status.status, "unavailable" in status.out) == (69, True)
    listed = await world.cli("ls")
    assert (listed.status, "unavailable" in listed.err) == (0, True)
    assert "so far" in (await world.cli("logs", "busy")).out
    assert ends(world.stored("busy")) == [("failed", "agentctl_exited")]

    assert (await world.cli("restart")).status == 0
    assert await runtime(daemon) == AVAILABLE
    resumed = await world.cli("resume", "busy")
    assert (resumed.status, "prompt 2 of our conversation" in resumed.out) == (0, True)


async def test_a_restart_is_a_whole_new_boot_and_publishes_no_outage(world):
    daemon = await world.serve()
    before, agentctl = await boot_id(daemon), daemon.agentctl
    assert await daemon.get("/api/v1/system/restart-capability") == {"supported": True}
    await daemon.act("session.create", agent="demo", cwd="/", name="work")
    await daemon.act("session.prompt", session_id="work", prompt="/hang")
    async with daemon.ws() as client:
        assert (await daemon.http("POST", "/api/v1/system/restart"))[0] == 202
        assert await read_to_the_end(client) == []
        assert client.raw.closed.code == 1001

    assert await boot_id(daemon) != before
    assert not is_alive(agentctl.pid) and daemon.agentctl != agentctl
    assert (Api(world.home).url, Api(world.home).token) == (daemon.url, daemon.token)
    assert ends(world.stored()) == [("stopped", "backend_shutdown")]
    async with daemon.ws() as client:
        os.kill(daemon.pid, signal.SIGTERM)
        assert await read_to_the_end(client) == []
    assert (await daemon.finished()).status == 0
    assert "ERROR" not in daemon.log


async def slow_to_stop(world, grace=2):
    daemon = await world.serve("--grace", grace)
    async with kandev_trio.connect(world.home) as client:
        session = await client.create_session(command=world.agent().command)
        await first((await session.prompt("/say a\n/freeze")).events(), "message.chunk")
    return daemon


async def test_two_requests_at_once_make_one_restart(world):
    daemon = await slow_to_stop(world)
    async with daemon.ws() as one, daemon.ws() as other:
        answers = [(await client.ask("system.restart"))["payload"] for client in (one, other)]
        await read_to_the_end(one)
    assert answers[0] == answers[1] != {"replaces": await boot_id(daemon)}
    await daemon.stop()
    assert daemon.log.count("agentctl is ready") == 2


async def test_a_restart_command_joins_a_restart_that_is_under_way(world):
    daemon = await slow_to_stop(world, grace=600)
    await daemon.act("system.restart")
    command = world.start("restart")
    await eventually(psutil.Process(command.pid).net_connections)
    psutil.Process(of_type(world.stored(), "agent.started")[0]["pid"]).kill()
    assert (await command.finished()).status == 0
    assert daemon.log.count("agentctl is ready") == 2


async def test_sigterm_during_a_restart_wins(world):
    daemon = await slow_to_stop(world)
    await daemon.act("system.restart")
    assert (await daemon.stop()).status == 0
    assert daemon.log.count("agentctl is ready") == 1


async def test_a_broken_config_refuses_the_restart_and_the_daemon_lives_on(world):
    daemon = await world.serve()
    before = await boot_id(daemon)
    world.configure("stall_notise = 3")
    refused = await world.cli("restart")
    assert (refused.status, "stall_notise" in refused.err) == (2, True)
    assert await boot_id(daemon) == before


async def assert_restart_is_unsupported(api, guidance):
    capability = await api.get("/api/v1/system/restart-capability")
    assert (capability["supported"], guidance in capability["reason"]) == (False, True)
    assert (await api.http("POST", "/api/v1/system/restart"))[0] == 501


async def test_restart_never_reports_it_as_unsupported(world):
    await assert_restart_is_unsupported(await world.serve("--restart", "never"), "start it again")


async def test_an_embedded_supervisor_reports_restart_as_unsupported(world):
    async with kandev_trio.open_supervisor(world.home, serve_port=0):
        await assert_restart_is_unsupported(Api(world.home), "restart that program")


async def test_restart_auto_publishes_the_outage_and_then_boots_anew(world):
    daemon = await world.serve("--restart", "auto")
    before = await boot_id(daemon)
    world.configure("broken = ")
    async with daemon.ws() as client:
        daemon.agentctl.kill()
        assert [each["status"] for each in await read_to_the_end(client)] == ["unavailable"]
    await eventually(lambda: daemon.log.count("serving") == 2)
    assert (await boot_id(daemon) != before, await runtime(daemon)) == (True, AVAILABLE)


@pytest.mark.parametrize(
    ("outages", "delays"),
    [
        ([0, 1, 2, 3, 4, 5, 599], [0.5, 1, 2, 4, 8, None, None]),
        ([0, 1, 2, 3, 4, 600.5], [0.5, 1, 2, 4, 8, 8]),
        ([0, 700, 1400], [0.5, 0.5, 0.5]),
    ],
)
def test_automatic_restarts_back_off_and_stop_at_five_in_ten_minutes(outages, delays):
    budget = RestartBudget()
    assert [budget.delay(at) for at in outages] == delays
