"""A shutdown takes at most its grace and one second, whatever the agents and agentctl do."""

import time

import pytest
import trio

import kandev_trio
from tests.harness import assert_well_formed, ends, first

pytestmark = pytest.mark.spawned

GRACE = 1
STUBBORN = "/ignore-sigterm\n/spawn setsid\n/spawn setsid orphan\n/think ready"
LAST_STEPS = ("/freeze", "/ask make", "/count 100000 0.001")


async def start_stubborn_agents(world, client):
    for number, step in enumerate(LAST_STEPS):
        agent = world.agent(on={"session/cancel": "/freeze", "eof": "/freeze"})
        world.configure(**{f"stubborn{number}": agent})
        session = await client.create_session(agent=f"stubborn{number}", name=f"s{number}")
        await first((await session.prompt(f"{STUBBORN}\n{step}")).events(), "thought.chunk")


def assert_stopped_in_time(world, began):
    assert time.monotonic() - began < GRACE + 1
    assert world.processes() == []
    for number in range(len(LAST_STEPS)):
        journal = world.stored(f"s{number}")
        assert ends(journal) == [("stopped", "backend_shutdown")]
        assert_well_formed(journal)


@pytest.mark.parametrize("agentctl", ["answering", "frozen"])
async def test_sigterm_ends_the_daemon_in_time(world, agentctl):
    daemon = await world.serve("--grace", GRACE)
    async with kandev_trio.connect(world.home) as client:
        await start_stubborn_agents(world, client)
    if agentctl == "frozen":
        daemon.agentctl.suspend()
    began = time.monotonic()
    assert (await daemon.stop()).status == 0
    assert_stopped_in_time(world, began)


async def test_a_hosts_cancel_leaves_the_block_in_time(world):
    with trio.CancelScope() as scope:
        async with kandev_trio.open_supervisor(world.home, grace=GRACE) as supervisor:
            await start_stubborn_agents(world, supervisor)
            began = time.monotonic()
            scope.cancel()
            await trio.sleep_forever()
    assert_stopped_in_time(world, began)
