"""A store that cannot be used gets a clear error, and is left as it was."""

import resource
import shutil
import sqlite3
import sys
import time
from contextlib import closing

import psutil
import pytest
import trio

import kandev_trio
from kandev_trio.storage import store
from kandev_trio.support import system
from tests.harness import assert_well_formed, ends, eventually

FLOOD = f"/spawn setsid\n/repeat 100000 /say {'x' * 1000}"


def write_garbage(path):
    path.write_bytes(b"not a database at all\n" * 100)


def write_newer_format(path):
    with closing(sqlite3.connect(path)) as database:
        database.executescript("CREATE TABLE future (x); PRAGMA user_version = 99")


def write_foreign_database(path):
    with closing(sqlite3.connect(path)) as database:
        database.executescript("CREATE TABLE recipes (x)")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (write_garbage, "corrupt"),
        (write_newer_format, "Upgrade kandev-trio"),
        (write_foreign_database, "another program's database"),
    ],
)
async def test_a_file_that_we_cannot_use_is_named_and_untouched(world, spoil, cause):
    world.home.mkdir()
    spoil(database := world.home / "state.db")
    before = database.read_bytes()
    refused = await world.cli("ls")
    assert refused.status == 1
    assert cause in refused.err
    assert str(database) in refused.err
    assert database.read_bytes() == before


HOST_ON_A_FULL_DISK = f"""
import sys, trio, kandev_trio

async def main():
    try:
        async with kandev_trio.open_supervisor(sys.argv[1]) as supervisor:
            session = await supervisor.create_session(command=sys.argv[2:])
            turns = [await session.prompt(text) for text in ({FLOOD!r}, "queued")]
            await trio.sleep_forever()
    except kandev_trio.StoreError as error:
        print([turn.done.is_set() for turn in turns], error)

trio.run(main)
"""


async def test_a_really_full_disk_sets_every_done_and_raises_store_error(world):
    private_mounts = ("unshare", "--map-root-user", "--mount", "sh", "-c")
    small = world.folder / "small"
    small.mkdir()
    mount = f"mount -t tmpfs -o size=1m none {small}"
    if not shutil.which("unshare") or (await world.spawn(*private_mounts, mount).finished()).status:
        pytest.skip("no tmpfs can be mounted here; the next test uses a file-size limit")
    script = f'{mount} && "$@" && cp -a {small}/home {world.home}'
    host = (sys.executable, "-c", HOST_ON_A_FULL_DISK, small / "home", *world.agent().command)
    result = await world.spawn(*private_mounts, script, "-", *host).finished()
    assert result.out.startswith("[True, True] cannot write")
    assert "disk is full" in result.out
    assert world.processes() == []
    async with kandev_trio.open_supervisor(world.home):
        assert ends(world.stored()) == [("stopped", "backend_crash")] * 2
        assert_well_formed(world.stored())


@pytest.mark.linux("another process's limits")
async def test_a_daemon_that_cannot_commit_shuts_down_and_nobody_saw_what_was_lost(world):
    world.configure(flood=world.agent(replies={"go": FLOOD}))
    daemon = await world.serve()
    psutil.Process(daemon.pid).rlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    client = await world.cli("run", "--agent", "flood", "go", "--format", "json")
    ended = await daemon.finished()
    for result in (ended, client):
        assert result.status == 1
        assert "disk full" in result.err
        assert "Traceback" not in result.err
    assert world.processes() == []
    async with kandev_trio.open_supervisor(world.home):
        assert world.stored()[: len(client.events)] == client.events
        assert ends(world.stored()) == [("stopped", "backend_crash")]


async def test_a_sync_that_is_under_way_does_not_fail_a_shutdown_with_no_grace(world, monkeypatch):
    syncs = []
    monkeypatch.setattr(store, "_LAST_SYNC_SECONDS", 60)
    async with kandev_trio.open_supervisor(world.home, grace=0) as supervisor:
        session = await supervisor.create_session(agent="demo", cwd=world.work)
        monkeypatch.setattr(
            system, "sync_to_disk", lambda file: syncs.append(file) or time.sleep(1)
        )
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.prompt, "/hang")
            await eventually(lambda: syncs)
            nursery.cancel_scope.cancel()
    assert ends(world.stored()) == [("stopped", "backend_shutdown")]
