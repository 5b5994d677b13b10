"""`on_permission` has one watcher for each session and client, for as long as both are there."""

from contextlib import asynccontextmanager

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

import kandev_trio
from kandev_trio.api.callbacks import watch_permissions
from kandev_trio.support.tasks import background
from tests.harness import PATIENCE_SECONDS, eventually

both_ways = pytest.mark.parametrize("connected", [False, True], ids=["in_process", "connected"])


@asynccontextmanager
async def open_client(world, connected):
    """Give the client under test, and its supervisor."""
    with trio.fail_after(PATIENCE_SECONDS):
        port = 0 if connected else None
        async with kandev_trio.open_supervisor(world.home, serve_port=port) as supervisor:
            if connected:
                async with kandev_trio.connect(world.home) as client:
                    yield client, supervisor
            else:
                yield supervisor, supervisor


def watchers():
    """How many tasks are inside `watch_permissions`."""
    count, tasks = 0, [trio.lowlevel.current_root_task()]
    while tasks:
        task = tasks.pop()
        tasks += [child for nursery in task.child_nurseries for child in nursery.child_tasks]
        count += any(f.f_code is watch_permissions.__code__ for f, _ in task.iter_await_frames())
    return count


class Callback:
    def __init__(self, option_id, *, held=False):
        self.option_id = option_id
        self.titles = []
        self.entered, self.release, self.left = trio.Event(), trio.Event(), trio.Event()
        if not held:
            self.release.set()

    async def __call__(self, request):
        self.titles.append(request.title)
        self.entered.set()
        try:
            await self.release.wait()
        finally:
            self.left.set()
        return self.option_id


@both_ways
async def test_a_later_callback_replaces_the_earlier_and_no_request_goes_to_both(world, connected):
    earlier, later = Callback("reject", held=True), Callback("allow")
    async with open_client(world, connected) as (client, _):
        session = await client.create_session(agent="demo", on_permission=earlier)
        turn = await session.prompt("/ask one\n/ask two")
        await earlier.entered.wait()

        for id_or_name in (session.id, session.name):
            await client.session(id_or_name, on_permission=later)
        await client.session(session.id)
        await wait_all_tasks_blocked()
        assert watchers() == 1

        earlier.release.set()
        assert (await turn.wait()).text == "permission: reject\npermission: allow\n"
    assert earlier.titles == ["one"]
    assert later.titles == ["two"]


@both_ways
async def test_removing_a_session_ends_its_watcher_and_no_other(world, connected):
    held = Callback("allow", held=True)
    async with open_client(world, connected) as (client, supervisor):
        kept = await client.create_session(agent="demo", on_permission=Callback("allow"))
        doomed = await client.create_session(agent="demo", on_permission=held)
        turn = await doomed.prompt("/ask one")
        await held.entered.wait()
        assert watchers() == 2

        await (await supervisor.session(doomed.id)).remove(force=True)
        assert (await turn.wait()).outcome == "cancelled"
        await eventually(lambda: watchers() == 1)
        assert held.left.is_set()
        assert (await (await kept.prompt("/ask two")).wait()).text == "permission: allow\n"

        await kept.remove()
        await eventually(lambda: watchers() == 0)
        assert kept.last_turn.outcome == "completed"


@both_ways
async def test_the_watcher_ends_with_the_supervisor_while_the_block_goes_on(world, connected):
    held = Callback("allow", held=True)
    async with open_client(world, connected) as (client, supervisor):
        await (await client.create_session(agent="demo", on_permission=held)).prompt("/ask one")
        await held.entered.wait()
        assert watchers() == 1

        supervisor.begin_shutdown()
        await eventually(lambda: watchers() == 0)
        assert held.left.is_set()


async def test_over_a_connection_a_change_wakes_only_those_who_wait_for_that_session(world):
    woken = set()

    async def note(name, wait, *args):
        await wait(*args)
        woken.add(name)

    async with open_client(world, connected=True) as (client, supervisor), background() as nursery:
        busy = await client.create_session(agent="demo")
        quiet = await client.create_session(agent="demo")
        await busy.run("/say hi")  # By now, all news of their creation has come.
        port = client._port
        nursery.start_soon(note, "busy", port.session_changed, busy.id)
        nursery.start_soon(note, "quiet", port.session_changed, quiet.id)
        nursery.start_soon(note, "connection", port.changes.wait)
        await wait_all_tasks_blocked()

        await busy.run("/say hi")
        assert woken == {"busy"}

        supervisor.begin_shutdown()
        await eventually(lambda: woken == {"busy", "quiet", "connection"})
