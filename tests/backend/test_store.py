"""A store that cannot be used gets a clear error, and is left as it was."""

import resource
import shutil
import sqlite3
import sys
from contextlib import closing

import psutil
import pytest

import kandev_trio
from tests.harness import ROOT, assert_well_formed, ends, said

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
    assert (refused.status, cause in refused.err, str(database) in refused.err) == (1, True, True)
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
    assert result.out.startswith("[True, True] cannot write") and "disk is full" in result.out
    assert world.processes() == []
    async with kandev_trio.open_supervisor(world.home):
        assert ends(world.stored()) == [("stopped", "backend_crash")] * 2
        assert_well_formed(world.stored())


async def test_a_daemon_that_cannot_commit_shuts_down_and_nobody_saw_what_was_lost(world):
    world.configure(flood=world.agent(replies={"go": FLOOD}))
    daemon = await world.serve()
    psutil.Process(daemon.pid).rlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    client = await world.cli("run", "--agent", "flood", "go", "--format", "json")
    ended = await daemon.finished()
    assert (ended.status, client.status) == (1, 1)
    assert "disk full" in ended.err and "disk full" in client.err and "Traceback" not in ended.err
    assert world.processes() == []
    async with kandev_trio.open_supervisor(world.home):
        assert world.stored()[: len(client.events)] == client.events
        assert ends(world.stored()) == [("stopped", "backend_crash")]


async def test_a_store_of_format_1_opens_whole(world):
    """The dump is as that format's first release wrote it. Never regenerate it."""
    world.home.mkdir()
    with closing(sqlite3.connect(world.home / "state.db")) as database:
        database.executescript((ROOT / "tests/formats/1.sql").read_text())
    before = world.stored("kept")
    for error in filter(None, (event.get("error") for event in before)):
        error["retry_at"] = None  # The field is newer, and reads as its default.
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.session("kept")
        events = session.events()
        for stored in before:  # Fields that came later are added, with their defaults.
            assert kandev_trio.to_json(await anext(events)).items() >= stored.items()
        assert (session.state, session.info.model) == ("stopped", "large")
        assert (session.usage.cost, session.info.branch) == (0.25, "kandev-trio/kept")
        assert [turn.id for turn in await session.resume()] == list(session.info.open_turns)
    prompts = [event["prompt"] for event in world.stored("kept") if event["type"] == "turn.queued"]
    assert "/hang" in prompts[-2] and prompts[-1] == "never sent"
    assert said(before).startswith("Hello")


async def test_a_store_of_format_2_opens_whole(world):
    """The dump is as that format's first release wrote it. Never regenerate it."""
    world.home.mkdir()
    with closing(sqlite3.connect(world.home / "state.db")) as database:
        database.executescript((ROOT / "tests/formats/2.sql").read_text())
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        kept, archived = (session.info for session in await supervisor.sessions(all=True))
        assert (archived.name, archived.archived, kept.name) == ("kept", True, "kept")
        assert (kept.retry_for, kept.max_cost, kept.attention) == (3600, 5, "check_failed")
        assert (kept.allow, kept.deny) == (("shell(make *)",), ("edit(.env)",))
        assert [turn.prompt for turn in kept.unsent] == ["never sent"]
        events = (await supervisor.session(kept.id)).events()
        read = [await anext(events) for _ in range(kept.last_seq)]
    assert [each.attempt for each in read if each.type == "check.started"] == [1, 2]
