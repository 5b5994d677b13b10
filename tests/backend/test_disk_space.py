"""A full disk is named, `rm` is a way out of it, and a removal gives its space back."""

import sqlite3
from contextlib import closing

import kandev_trio
from kandev_trio.storage.formats import SEQ_BITS
from tests.backend.disks import SmallDisk, kill_a_host_at
from tests.formats import homes
from tests.harness import eventually

MEGABYTE = 1 << 20


def flood(megabytes):
    return f"/repeat {megabytes * 100} /say {'x' * 10_000}"


def size_of_store(home):
    return sum(file.stat().st_size for file in home.glob("state.db*"))


def count(home, table):
    with closing(sqlite3.connect(f"{home.as_uri()}/state.db?mode=ro", uri=True)) as database:
        return database.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


async def assert_rm_is_the_way_out(disk):
    refused = await disk.cli("run", "-s", "big", "hello")
    assert refused.status == 1
    assert "disk is full" in refused.err
    for verb in (["ls"], ["status"], ["show", "big"]):
        result = await disk.cli(*verb)
        assert "disk is full" in result.out + result.err, verb
    removed = await disk.cli("rm", "big")
    assert removed.status == 0, removed.err
    again = await disk.cli("run", "--agent", "demo", "/say again")
    assert again.status == 0
    assert again.out.strip() == "again"
    assert "full" not in again.err


async def test_rm_frees_a_disk_that_a_flood_has_filled(world):
    disk = await SmallDisk.mount(world, megabytes=12)
    daemon = disk.start("serve")
    await daemon.prints("serving")
    flooded = await disk.cli("run", "--agent", "demo", "-s", "big", flood(100))
    assert flooded.status == 1
    assert "disk is full" in flooded.err
    assert (await daemon.finished()).status == 1
    await assert_rm_is_the_way_out(disk)
    assert disk.free > 8 * MEGABYTE


async def test_rm_frees_a_disk_that_another_file_has_filled(world):
    disk = await SmallDisk.mount(world, megabytes=12)
    assert (await disk.cli("run", "--agent", "demo", "-s", "big", flood(5))).status == 0
    disk.fill()
    await assert_rm_is_the_way_out(disk)


async def test_rm_gives_the_space_back_and_spares_the_other_sessions(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        big, small = [await supervisor.create_session(agent="demo") for _ in range(2)]
        await (await big.prompt(flood(5))).wait()
        await (await small.prompt("hello")).wait()
        before = world.stored(small.id)
        assert size_of_store(world.home) > 5 * MEGABYTE
        await big.remove()
        assert size_of_store(world.home) < MEGABYTE / 2
        assert world.stored() == before
        assert count(world.home, "events") == len(before)


def old_home(world, megabytes):
    """A home of format 1, in which the first session, `settings`, has this much more output."""
    last_seq = homes.restore(world, "1")["settings"]["session"]["last_seq"]
    body = b'{"seq":%d,"type":"message.chunk","turn_id":null,"text":"%s"}'
    numbers = range(last_seq + 1, last_seq + 1 + megabytes * 1000)
    rows = [((1 << SEQ_BITS) + seq, body % (seq, b"x" * 1000)) for seq in numbers]
    with closing(sqlite3.connect(world.home / "state.db")) as database, database:
        database.executemany("INSERT INTO events VALUES (?, NULL, 'message.chunk', ?)", rows)


async def test_rm_gives_the_space_back_in_a_home_of_format_1(world):
    old_home(world, megabytes=5)
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        await (await supervisor.session("settings")).remove()
        assert size_of_store(world.home) < MEGABYTE / 2


async def test_the_next_boot_finishes_a_removal_that_was_killed(world):
    old_home(world, megabytes=4)
    await kill_a_host_at(world, "DELETE FROM events", spared=1)
    assert 1000 < count(world.home, "events") < 4000
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        assert "settings" not in [session.name for session in await supervisor.sessions()]
        session = await supervisor.create_session(agent="demo", name="settings")
        await (await session.prompt("hello")).wait()
        await eventually(lambda: not count(world.home, "removed_sessions"))
        await eventually(lambda: size_of_store(world.home) < MEGABYTE)
        assert count(world.home, "events") == len(world.stored())
