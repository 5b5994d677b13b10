"""`kandev_trio.aio`: the same objects and promises for asyncio programs."""

import asyncio
import contextvars
import functools
import signal
import sys

import anyio
import pytest

import kandev_trio
from kandev_trio import aio, sync
from tests.harness import ends

STOPPED = [("stopped", "backend_shutdown")]
who = contextvars.ContextVar("who")


def on_asyncio(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


@on_asyncio
async def test_async_callbacks_run_on_the_callers_loop_and_their_errors_go_no_further(world):
    loop = asyncio.get_running_loop()

    async def on_the_loop() -> str:
        state = (await session.report()).session.state
        return f"{who.get()} {asyncio.get_running_loop() is loop} {state}"

    def in_a_thread() -> str:
        with pytest.raises(RuntimeError):
            asyncio.get_running_loop()
        return who.get()

    async def leave() -> None:
        sys.exit(3)

    async def decide(request, kind):
        await asyncio.sleep(0)
        return request.option(kind)

    who.set("me")
    async with aio.open_supervisor() as supervisor:
        session = await supervisor.create_session(
            command=world.agent().command,
            tools=[on_the_loop, in_a_thread, leave],
            on_permission=lambda request: decide(request, "allow_once"),
        )
        turn = await session.prompt("/call on_the_loop\n/call in_a_thread\n/call leave\n/ask make")
        await turn.done.wait()
        assert turn.result.text.splitlines() == [
            "on_the_loop: me True running",
            "in_a_thread: me",
            "error: RuntimeError: it called exit(3)",
            "permission: allow",
        ]


@on_asyncio
async def test_a_cancelled_call_leaves_its_turn_running_and_its_events_whole(world):
    async with aio.open_supervisor() as supervisor:
        session = await supervisor.create_session(command=world.agent().command)
        events, seen = session.events(), []
        waiting = asyncio.create_task(anext(session_events := session.events(session.last_seq)))
        running = asyncio.create_task(session.run("/say one\n/hang"))
        await asyncio.sleep(0)
        waiting.cancel()
        async for event in events:
            seen.append(event)
            if isinstance(event, kandev_trio.MessageChunk):
                break
        running.cancel()
        await asyncio.wait([waiting, running])
        assert running.cancelled()
        assert session.state == "running"
        assert (await anext(session_events)).type == "turn.queued"
        assert [event.seq for event in seen] == list(range(1, len(seen) + 1))


@on_asyncio
async def test_a_cancel_is_a_shutdown_that_cancels_callbacks_and_outlasts_another_cancel(world):
    called, cleaning_up, seen = asyncio.Event(), asyncio.Event(), {}

    async def slow() -> None:
        called.set()
        try:
            await asyncio.Event().wait()
        finally:
            cleaning_up.set()

    async def service():
        async with aio.open_supervisor() as supervisor:
            session = await supervisor.create_session(command=world.agent().command, tools=[slow])
            seen["turn"] = turn = await session.prompt("/spawn\n/call slow")
            seen["done"] = turn.done
            await turn.wait()

    task = asyncio.create_task(service())
    await called.wait()
    task.cancel()
    await cleaning_up.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert seen["done"].is_set()
    assert (await seen["turn"].wait()).outcome == "stopped"
    assert ends(world.stored()) == STOPPED
    assert world.processes() == []


@on_asyncio
async def test_a_cancel_while_it_opens_leaves_the_home_free_even_for_a_notebook(world):
    async def service():
        async with aio.open_supervisor():
            raise AssertionError("it was cancelled before it could open")

    task = asyncio.create_task(service())
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    assert world.processes() == []
    with sync.open_supervisor() as supervisor:  # As in a notebook, a loop is running here.
        assert (
            supervisor.create_session(command=world.agent().command).run("/say hi").final_text
            == "hi"
        )


PROGRAM = """
import asyncio, sys, kandev_trio

async def main():
    async with kandev_trio.aio.open_supervisor() as supervisor:
        session = await supervisor.create_session(command=sys.argv[1:])
        async for event in (await session.prompt("/spawn\\n/hang")).events():
            print(event, flush=True)

asyncio.run(main())
"""


async def test_ctrl_c_is_a_shutdown(world):
    running = world.spawn(sys.executable, "-c", PROGRAM, *world.agent().command)
    await running.prints("text='pid=")
    assert (await running.stop(signal.SIGINT)).err.endswith("KeyboardInterrupt\n")
    assert ends(world.stored()) == STOPPED
    assert world.processes() == []


@pytest.mark.parametrize("name", ["open_supervisor", "connect"])
@on_asyncio
async def test_trios_block_names_the_one_for_asyncio(world, name):
    with pytest.raises(RuntimeError, match=f"kandev_trio.aio.{name}"):
        async with getattr(kandev_trio, name)():
            pass


class Failed(BaseException):
    """As `pytest.fail` raises."""


@pytest.mark.parametrize(
    "error", [Failed(), BaseExceptionGroup("", [Failed()]), asyncio.CancelledError()], ids=repr
)
@on_asyncio
async def test_a_function_that_raises_a_base_exception_fails_only_its_own_call(world, error):
    async def tool() -> None:
        raise error

    async def decide(request):
        raise error

    async with aio.open_supervisor() as supervisor:
        session = await supervisor.create_session(
            command=world.agent().command, tools=[tool], on_permission=decide
        )
        called, asked = (await session.run("/call tool\n/ask make")).text.splitlines()
        assert called.startswith("error: RuntimeError")
        assert asked == "permission: reject"
        assert not supervisor.is_shutting_down


FORKING = """
import asyncio, os, kandev_trio

async def main():
    async with kandev_trio.aio.open_supervisor() as supervisor:
        turn = await (await supervisor.create_session(agent="demo")).prompt("/hang")
        if is_child := os.fork() == 0:
            for call in (supervisor.sessions, turn.wait, turn.done.wait):
                try:
                    await call()
                except kandev_trio.Unavailable:
                    print("refused", turn.done.is_set(), flush=True)
        else:
            os.wait()
            print("parent", len(await supervisor.sessions()))
    if is_child:
        print("left", flush=True)
        os._exit(0)

asyncio.run(main())
"""


async def test_a_forked_child_is_refused_and_leaves_the_block_to_its_parent(world):
    result = await world.spawn(sys.executable, "-c", FORKING).finished()
    assert result.out.splitlines() == [*["refused False"] * 3, "left", "parent 1"]


@on_asyncio
async def test_a_block_that_an_anyio_scope_cancels_is_left(world):
    with anyio.CancelScope() as scope:
        async with aio.open_supervisor():
            scope.cancel()
            await asyncio.Event().wait()
    assert scope.cancelled_caught
    assert world.processes() == []
