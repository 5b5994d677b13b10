"""A store of an earlier format is brought up to date, or else left whole."""

import shutil
import sqlite3
from contextlib import closing

import pytest

import kandev_trio
from kandev_trio.storage.formats import FORMAT_VERSION
from tests.backend.disks import SmallDisk, kill_a_host_at
from tests.formats import homes

KIB = 1024


def read(home, sql):
    with closing(sqlite3.connect(home / "state.db")) as database:
        return database.execute(sql).fetchall()


def contents(home):
    with closing(sqlite3.connect(home / "state.db")) as database:
        return database.execute("PRAGMA user_version").fetchone(), list(database.iterdump())


def add_turns(home, count):
    """Copy the first turn, with a long check. That moves to the turn's record, which so grows."""
    turn = "INSERT INTO turns SELECT ?1, ?1, session, run, outcome, record, NULL, NULL FROM turns"
    edited = "json_set(CAST(record AS TEXT), '$.until', hex(zeroblob(750)))"
    prompt = f"INSERT INTO prompts SELECT ?1, CAST({edited} AS BLOB) FROM prompts"
    numbers = [(1000 + number,) for number in range(count)]
    with closing(sqlite3.connect(home / "state.db")) as database, database:
        database.executemany(f"{turn} WHERE number = 1", numbers)
        database.executemany(f"{prompt} WHERE turn = 1", numbers)


@pytest.mark.parametrize("dump", ["1", "2"])
async def test_a_migrated_store_has_the_schema_of_a_new_one(world, dump):
    both = [world.home, world.folder / "new"]
    homes.restore(world, dump)
    for home in both:
        async with kandev_trio.open_supervisor(home):
            assert read(home, "PRAGMA user_version") == [(FORMAT_VERSION,)]
    migrated, new = (read(home, "SELECT sql FROM sqlite_schema ORDER BY name") for home in both)
    assert migrated == new


@pytest.mark.parametrize("dump", ["1", "2"])
async def test_a_migration_that_is_killed_leaves_the_old_format_whole(world, dump):
    homes.restore(world, dump)
    before = contents(world.home)
    await kill_a_host_at(world, "PRAGMA user_version =")  # The migration's last write.
    assert contents(world.home) == before
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        assert (await supervisor.session("stopped")).state == "stopped"


@pytest.mark.parametrize("room", [100 * KIB, 5300 * KIB], ids=["no_wal", "only_wal"])
async def test_a_migration_without_room_says_so_and_leaves_the_old_format_whole(world, room):
    homes.restore(world, "2")
    add_turns(world.home, 1000)  # These take 4 MiB in the WAL, and 2.6 MiB more in the file.
    before = contents(world.home)
    disk = await SmallDisk.mount(world, megabytes=24)
    shutil.copy(world.home / "state.db", disk.home)
    filler = disk.fill(leaving=room)

    refused = await disk.cli("serve")
    assert refused.status == 1
    assert "from format 2: the disk is full" in refused.err
    assert disk.free > room - 64 * KIB  # The earlier release needs that room, to remove a session.
    shutil.copytree(disk.home, world.folder / "copy")
    assert contents(world.folder / "copy") == before

    filler.unlink()
    assert "stopped" in (await disk.cli("ls")).out
