"""`serve --keep-turns`: which ends of the daemon keep its turns, and the verbs in the gap."""

import json
import signal

import pytest
import trio

from tests.cli.keeping import assert_all_stopped, begin_turn, close_code, finish_turn
from tests.harness import Api, ends, is_alive

KEEP = ("--keep-turns", "2m")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGHUP])
async def test_a_signal_keeps_the_turns_and_sends_clients_on(world, how):
    daemon = await world.serve(*KEEP)
    agent = await begin_turn(world)
    assert (await daemon.act("system.status"))["keep_turns"] == 120
    turn_id = world.stored("a")[0]["turn_id"]

    async def wait_over_http():
        status, body = await daemon.http(
            "POST", "/api/v1/actions/session.wait", {"session_id": "a"}
        )
        assert status == 503
        assert "ask again" in body["message"]

    async with trio.open_nursery() as nursery, daemon.ws() as socket:
        nursery.start_soon(wait_over_http)
        wait = {"action": "turn.wait", "payload": {"session_id": "a", "turn_id": turn_id}}
        await socket.raw.send_message(json.dumps(wait))
        assert "kept for 2m" in (await world.cli("status")).out
        assert (await daemon.stop(how)).status == 0
        assert await close_code(socket) == 1012
    assert is_alive(agent)
    assert not ends(world.stored("a"))
    assert "ERROR" not in daemon.log
    await world.serve()
    await finish_turn(world, gaps=1)


@pytest.mark.parametrize("how", ["SIGINT", "shutdown", "restart"])
async def test_an_order_to_stop_still_stops_them(world, how):
    daemon = await world.serve(*KEEP)
    agent = await begin_turn(world)
    async with daemon.ws() as socket:
        await (daemon.stop(signal.SIGINT) if how == "SIGINT" else world.cli(how))
        assert await close_code(socket) == 1001
    assert not is_alive(agent)
    if how == "restart":
        await daemon.stop()  # With nothing open, there is nothing to keep.
    await assert_all_stopped(world)


async def test_in_the_gap_status_counts_the_turns_and_shutdown_stops_them(world):
    daemon = await world.serve(*KEEP)
    await begin_turn(world)
    await daemon.act("session.prompt", session_id="a", prompt="/say queued")
    await daemon.stop(signal.SIGKILL)
    for verb in ("status", "reload"):
        gap = await world.cli(verb)
        assert gap.status == 69
        assert "2 turns are kept" in gap.err
    world.configure("not toml")
    stopped = await world.cli("shutdown")
    assert stopped.status == 0
    assert "kept have been stopped" in stopped.out + stopped.err
    assert not world.processes()
    assert ends(world.stored("a")) == [("stopped", "backend_shutdown")] * 2
    assert "kept" not in (await world.cli("status")).err


async def test_a_daemon_on_demand_picks_them_up_with_their_lease(world):
    daemon = await world.serve(*KEEP)
    await begin_turn(world)
    await daemon.stop()
    assert (await world.cli("ls", "--format", "json")).json[0]["state"] == "running"
    assert (await Api(world.home).act("system.status"))["keep_turns"] == 120
    await finish_turn(world, gaps=1)
    await world.cli("shutdown")


async def test_serve_takes_over_from_a_daemon_on_demand_and_stops_no_turn(world):
    await begin_turn(world)
    old = Api(world.home)
    assert (await old.act("system.status"))["keep_turns"] == 0
    other_link = {"hand_over": True, "keep_turns": 120, "link_version": -1}
    status, body = await old.http("POST", "/api/v1/actions/system.shutdown", other_link)
    assert status == 400
    assert "turns of a" in body["message"]
    assert not list(world.home.glob("runtimes/*"))
    new = await world.serve(*KEEP)
    assert new.pid == new.running.pid
    assert new.port == old.port
    refused = await world.cli("serve", *KEEP)
    assert refused.status == 2
    assert "held by another" in refused.err
    await finish_turn(world, gaps=1)
    await world.cli("shutdown")
