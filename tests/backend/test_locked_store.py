"""While another connection writes to `state.db`, everything waits and nothing is lost."""

import sqlite3
import threading
import time
from contextlib import asynccontextmanager, closing, contextmanager

import psutil
import trio
import trio.testing

import kandev_trio
from kandev_trio.storage.reclaim import Reclaimer
from kandev_trio.storage.store import Store
from kandev_trio.support.home import Home
from kandev_trio.support.shutdown import Shutdown
from tests.harness import (
    assert_well_formed,
    ends,
    eventually,
    first,
    is_alive,
    of_type,
    said,
    spawned_pid,
)


@contextmanager
def write_lock(world):
    with closing(sqlite3.connect(world.home / "state.db")) as database:
        database.execute("BEGIN IMMEDIATE")
        yield


async def test_output_and_ends_wait_for_the_lock_and_no_turn_times_out(world, caplog):
    counting = "/count 50 0.001"
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        sessions = [await supervisor.create_session(agent="demo") for _ in range(2)]
        agents = []
        for session in sessions:
            await (await session.prompt("/think warm")).wait()
            agents.append(psutil.Process((await first(session.events(), "agent.started")).pid))
            agents[-1].suspend()  # So that all it says and does falls within the lock.
        finishing = await sessions[0].prompt(counting, timeout=1.5)
        dying = await sessions[1].prompt(f"{counting}\n/exit 3")
        for turn in (finishing, dying):
            await first(turn.events(), "turn.started")
        with write_lock(world):
            seen = [session.last_seq for session in sessions]
            for agent in agents:
                agent.resume()
            await eventually(lambda: not is_alive(agents[1].pid))
            await trio.sleep(1.6)  # Longer than the timeout.
            await eventually(lambda: "output is paused" in caplog.text)
            assert [session.last_seq for session in sessions] == seen
            assert not finishing.done.is_set()
            assert not dying.done.is_set()
        results = [await finishing.wait(), await dying.wait()]
    assert [result.reason for result in results] == ["end_turn", "agent_exited"]
    for session, result in zip(sessions, results, strict=True):
        assert result.text.split() == [str(number) for number in range(1, 51)]
        assert said(world.stored(session.id)) == result.text
        assert_well_formed(world.stored(session.id))


async def test_under_a_lock_questions_are_answered_and_changes_wait_for_their_commit(world):
    agent, acknowledged = world.agent(), []
    world.configure(scripted=agent)
    daemon = await world.serve()

    async def ask(action, **fields):
        await daemon.act(action, **fields)
        acknowledged.append(action)

    async with kandev_trio.connect(world.home) as client, trio.open_nursery() as nursery:
        hanging = await client.create_session(agent="demo", name="hanging")
        await client.create_session(agent="scripted", name="idle")
        await first((await hanging.prompt("/say a\n/hang")).events(), "message.chunk")
        with write_lock(world):
            nursery.start_soon(lambda: ask("session.prompt", session_id="idle", prompt="hello"))
            nursery.start_soon(lambda: ask("session.cancel", session_id="hanging"))
            listing, status = world.start("ls"), world.start("status")
            assert "hanging" in (await listing.finished()).out
            assert (await status.finished()).status == 0
            await daemon.get("/health")
            assert (await daemon.act("session.get", session_id="idle"))["state"] == "idle"
            assert acknowledged == []
            assert agent.received() == []
    for name, end in (("idle", ("completed", "end_turn")), ("hanging", ("cancelled", "user"))):
        await daemon.act("session.wait", session_id=name)
        assert ends(world.stored(name)) == [end]


async def test_sigterm_under_a_lock_sweeps_and_exits_1_within_the_bound(world):
    world.configure(scripted=world.agent(on={"session/cancel": "/freeze"}))
    daemon = await world.serve("--grace", "1")
    async with kandev_trio.connect(world.home) as client:
        session = await client.create_session(agent="scripted")
        events = (await session.prompt("/ignore-sigterm\n/spawn setsid\n/count 9999 0.01")).events()
        child = await spawned_pid(events)
    with write_lock(world):
        began = time.monotonic()
        ended = await daemon.stop()
        assert time.monotonic() - began < 1 + 1
    assert ended.status == 1
    assert "locked" in ended.err
    assert "Traceback" not in ended.err
    assert not is_alive(child)
    assert world.processes() == []
    async with kandev_trio.open_supervisor(world.home):
        assert [end["outcome"] for end in of_type(world.stored(), "turn.ended")] == ["stopped"]
        assert_well_formed(world.stored())


class PausedReclaimer(Reclaimer):
    """Its first step waits with its connection open, but holds none of SQLite's locks."""

    def __init__(self, store):
        super().__init__(store)
        self.is_in_step, self.may_go_on = threading.Event(), threading.Event()

    def _delete_rows(self, connection):
        self.is_in_step.set()
        self.may_go_on.wait()
        return False


@asynccontextmanager
async def during_a_reclaim(world, shutdown):
    """Yield a store, and the function that lets the reclaimer's step end."""
    world.home.mkdir()
    home = Home(world.home)
    async with home.hold(serves_api=False):
        with closing(Store(home, shutdown)) as store:
            reclaimer = PausedReclaimer(store)
            async with store.committing(), trio.open_nursery() as nursery:
                nursery.start_soon(reclaimer.run)
                reclaimer.wake()
                try:
                    await eventually(reclaimer.is_in_step.is_set)
                    yield store, reclaimer.may_go_on.set
                finally:
                    reclaimer.may_go_on.set()
                    nursery.cancel_scope.cancel()


def write_prompt(store, number, answers):
    with store.transaction() as transaction:
        transaction.write("INSERT INTO prompts VALUES (?, '')", (number,))
        transaction.afterwards(lambda is_committed: answers.append((number, is_committed)))


async def test_the_store_commits_nothing_during_a_step_of_the_reclaimer(world):
    answers = []
    async with during_a_reclaim(world, Shutdown(grace=5)) as (store, end_step):
        for number in (2, 1):
            write_prompt(store, number, answers)
        await trio.sleep(0.1)  # A backlog is retried several times in this.
        assert store.query("SELECT turn FROM prompts") == []
        assert answers == []
        end_step()
        await store.committed()
        assert store.query("SELECT turn FROM prompts") == [(1,), (2,)]
        assert answers == [(2, True), (1, True)]


async def test_a_step_that_outlasts_a_shutdowns_grace_does_not_fail_the_store(world):
    shutdown, answers = Shutdown(grace=0), []
    async with during_a_reclaim(world, shutdown) as (store, end_step):
        write_prompt(store, 1, answers)
        shutdown.begin()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(store.flush)
            await trio.testing.wait_all_tasks_blocked()
            end_step()
        assert store.failure is None
        assert answers == [(1, True)]


async def test_a_step_does_not_wait_for_a_thread_that_others_use(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(agent="demo")
        limiter = trio.to_thread.current_default_thread_limiter()
        limiter.total_tokens = 1
        await limiter.acquire_on_behalf_of("a slow file")
        with trio.move_on_after(10) as patience:
            await session.remove()
        limiter.release_on_behalf_of("a slow file")
        assert not patience.cancelled_caught
