"""A daemon is stopped and started again, while tabs and clients go on using the home."""

import socket

import trio

from kandev_trio.api.connect import reach
from kandev_trio.support.home import Home
from tests.harness import Api


async def test_the_next_daemon_uses_the_last_port_if_it_is_free(world):
    daemon = await world.serve()
    port = Api(world.home).port
    await daemon.stop()
    await world.cli("ls")
    assert Api(world.home).port == port
    await world.cli("shutdown")
    with socket.create_server(("127.0.0.1", port)):
        await world.serve()
        assert Api(world.home).port != port


async def test_serve_takes_over_from_an_idle_daemon_on_demand_and_clients_follow(world):
    await world.cli("run", "-s", "a", "--agent", "demo", "/say a")
    old, reached = Api(world.home), []

    async def keep_connecting():
        while not reached or reached[-1] == old.pid:
            async with reach(Home(world.home), refuse_to_start) as daemon:
                reached.append(daemon.status.pid)

    async def refuse_to_start(home):
        assert not home.is_vacant()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(keep_connecting)
        listing = world.start("ls")
        new = await world.serve()
    assert new.pid == new.running.pid
    assert new.port == old.port
    assert reached[-1] == new.pid
    assert (await listing.finished()).status == 0
    refusal = await new.http("POST", "/api/v1/actions/system.shutdown", {"hand_over": True})
    assert refusal[0] == 400


async def test_serve_leaves_the_daemon_alone_if_it_runs_a_turn_or_serve_could_not_listen(world):
    await world.cli("run", "-s", "nightly", "--agent", "demo", "--detach", "/hang")
    old = Api(world.home)
    refused = await world.cli("serve", "--home", world.home)
    assert refused.status == 2
    assert "turns of nightly" in refused.err
    assert f"kandev-trio --home {world.home} shutdown" in refused.err
    await old.act("session.cancel", session_id="nightly")
    await old.act("session.wait", session_id="nightly")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = await world.cli("serve", "--port", taken.getsockname()[1])
    assert refused.status == 2
    assert "cannot listen" in refused.err
    assert not (await old.act("system.status"))["shutting_down"]
