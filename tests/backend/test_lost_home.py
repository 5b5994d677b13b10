"""A daemon whose home is taken away stops, and leaves the next daemon alone."""

import shutil

import pytest

import kandev_trio
from tests.harness import Api, ends, spawned_pid


def delete(home):
    shutil.rmtree(home)


def restore_a_copy(home):
    shutil.copytree(home.rename(home.with_name("moved")), home)


@pytest.mark.parametrize("take_away", [delete, restore_a_copy])
async def test_it_acknowledges_nothing_more_sweeps_and_exits_1(world, take_away):
    world.configure(scripted=world.agent())
    daemon = await world.serve()
    async with kandev_trio.connect(world.home) as client:
        session = await client.create_session(agent="scripted")
        await spawned_pid((await session.prompt("/spawn setsid\n/hang")).events())
        take_away(world.home)
        with pytest.raises(kandev_trio.KandevError):
            await session.prompt("stored nowhere")
    ended = await daemon.finished()
    assert (ended.status, "deleted, moved or replaced" in ended.err) == (1, True)
    assert world.processes() == []
    assert world.home.exists() is (take_away is restore_a_copy)


async def test_an_idle_daemon_notices_by_itself_and_spares_its_successor(world):
    old = await world.serve()
    process = old.agentctl.parent()
    process.suspend()  # So that it finds the successor already in place.
    delete(world.home)
    new = await world.serve()
    async with kandev_trio.connect(world.home) as client:
        session = await client.create_session(agent="demo")
        turn = await session.prompt("/hang")
        process.resume()
        assert (await old.finished()).status == 1
        await session.cancel()
        await turn.wait()
    assert Api(world.home).pid == new.pid
    assert ends(world.stored()) == [("cancelled", "user")]
