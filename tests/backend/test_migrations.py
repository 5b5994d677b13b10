"""A store of an earlier format is brought up to date, or else left whole."""

import shutil
import sqlite3
from contextlib import closing

import kandev_trio
from kandev_trio.storage.formats import FORMAT_VERSION
from tests.backend.disks import SmallDisk, kill_a_host_at, write_format_1


def read(home, sql):
    with closing(sqlite3.connect(home / "state.db")) as database:
        return database.execute(sql).fetchall()


def contents(home):
    with closing(sqlite3.connect(home / "state.db")) as database:
        return database.execute("PRAGMA user_version").fetchone(), list(database.iterdump())


def home_of_format_1(home):
    home.mkdir()
    write_format_1(home / "state.db")
    return contents(home)


async def test_a_migrated_store_has_the_schema_of_a_new_one(world):
    homes = [world.home, world.folder / "new"]
    home_of_format_1(world.home)
    for home in homes:
        async with kandev_trio.open_supervisor(home):
            assert read(home, "PRAGMA user_version") == [(FORMAT_VERSION,)]
    migrated, new = (read(home, "SELECT sql FROM sqlite_schema ORDER BY name") for home in homes)
    assert migrated == new


async def test_a_migration_that_is_killed_leaves_format_1_whole(world):
    before = home_of_format_1(world.home)
    await kill_a_host_at(world, "PRAGMA user_version =")  # The migration's last statement.
    assert contents(world.home) == before
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        assert (await supervisor.session("kept")).state == "stopped"


async def test_a_migration_that_runs_out_of_disk_leaves_format_1_whole(world):
    before = home_of_format_1(world.home)
    disk = await SmallDisk.mount(world, megabytes=4)
    shutil.copy(world.home / "state.db", disk.home)
    filler = disk.fill(leaving=40 * 1024)  # Enough to open the store, and to begin writing.
    refused = await disk.cli("serve")
    assert (refused.status, "disk is full" in refused.err) == (1, True)
    shutil.copytree(disk.home, world.folder / "copy")
    assert contents(world.folder / "copy") == before
    filler.unlink()
    assert "kept" in (await disk.cli("ls")).out
