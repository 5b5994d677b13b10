"""One session's work costs the others nothing. These tests count, and do not time."""

from collections import Counter

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from kandev_trio.backend.folders import Folder
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.records import Worktree
from kandev_trio.protocol.values import evolve
from kandev_trio.storage.catalog import Entry
from kandev_trio.support.tasks import background
from tests.supervisor.phases import SlowIO
from tests.supervisor.rig import on_mock_clock

MANY = 200


@pytest.fixture
def decoded(monkeypatch):
    """The id of each session whose record has been decoded."""
    ids, record = [], Entry.record

    def counting(entry):
        ids.append(entry.id)
        return record(entry)

    monkeypatch.setattr(Entry, "record", counting)
    return ids


async def count_wakes(boot, session, wakes):
    while True:
        await boot.subscriptions.session_changed(session.id)
        wakes[session.name] += 1


async def fill_home(rig):
    async with rig.booted():
        return [await rig.create(f"session {number}") for number in range(MANY)]


@on_mock_clock
async def test_one_sessions_change_wakes_no_watcher_of_another(rig):
    async with rig.booted() as boot, background() as watchers:
        wakes = Counter()
        for name in ("busy", "quiet"):
            watchers.start_soon(count_wakes, boot, await rig.create(name), wakes)

        turn = await rig.prompt("busy")
        rig.process("busy").answer()
        await turn.wait()
        await rig.perform(r.RemoveSession(session_id="busy"))

        assert wakes["busy"]
        assert not wakes["quiet"]


@on_mock_clock
async def test_an_agents_output_wakes_no_watcher_even_of_its_own_session(rig):
    async with rig.booted() as boot, background() as watchers:
        await rig.prompt()
        rig.process().say("The first words make the conversation worth loading.")
        await wait_all_tasks_blocked()
        watchers.start_soon(count_wakes, boot, rig.session().info, wakes := Counter())

        for _ in range(10):
            await wait_all_tasks_blocked()
            rig.process().say("more")

        assert not wakes


@on_mock_clock
async def test_the_start_of_a_removal_wakes_the_sessions_own_watchers(rig, monkeypatch):
    monkeypatch.setattr(Folder, "bring_back", SlowIO())
    async with rig.booted() as boot, background() as nursery:
        nursery.start_soon(count_wakes, boot, await rig.create(), wakes := Counter())
        await wait_all_tasks_blocked()

        nursery.start_soon(rig.perform, r.RemoveSession(session_id="fix"))
        await wait_all_tasks_blocked()

        assert wakes["fix"]


@on_mock_clock
async def test_the_first_listing_of_many_sessions_lets_other_tasks_run(rig, decoded):
    await fill_home(rig)
    decoded_between_turns = []

    async def bystander():
        while len(decoded) < MANY:
            before = len(decoded)
            await trio.lowlevel.checkpoint()
            decoded_between_turns.append(len(decoded) - before)

    async with rig.booted(), trio.open_nursery() as nursery:
        assert not decoded, "a boot needs only the sessions that were left open"
        nursery.start_soon(bystander)

        listed = await rig.perform(r.ListSessions())

    assert len(listed.sessions) == MANY
    assert max(decoded_between_turns) <= MANY // 4


@pytest.mark.parametrize("removal", [r.ArchiveSession, r.RemoveSession])
@on_mock_clock
async def test_archiving_one_session_decodes_no_other(rig, decoded, removal):
    one, *_ = await fill_home(rig)
    async with rig.booted():
        await rig.perform(removal(session_id=one.name))

    assert set(decoded) == {one.id}


@on_mock_clock
async def test_looking_for_the_guests_of_a_worktree_decodes_no_stranger(rig, decoded, tmp_path):
    """Archiving a session with a worktree does this. The rest of that needs git."""
    owner, *_ = await fill_home(rig)
    path = str(tmp_path.resolve())
    worktree = Worktree(
        path=path, branch="b", repository="/r", origin="/r", base="c", git_dir="/r/.git"
    )

    def give_worktree(draft):
        draft.record = evolve(draft.record, worktree=worktree)

    async with rig.booted() as boot:
        guest = await rig.perform(r.CreateSession(name="guest", cwd=path, command=("fake",)))
        rig.session(owner.id).apply(give_worktree)

        assert boot.sessions.guests_of(rig.session(owner.id)) == ["guest"]
        assert set(decoded) == {owner.id, guest.id}
