"""`kandev_trio.sync`: the same objects and promises for plain programs."""

import asyncio
import contextvars
import functools
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trio

import kandev_trio
from kandev_trio import aio, sync
from tests.harness import ROOT, ends

STOPPED = [("stopped", "backend_shutdown")]
who = contextvars.ContextVar("who")


@pytest.mark.parametrize("adapter", [sync, aio])
@pytest.mark.parametrize("name", ["Client", "Supervisor", "Session", "Turn"])
def test_an_adapter_has_each_member_of_trios_class_with_a_docstring(adapter, name):
    def members(module):
        cls = getattr(module, name)
        return {it: bool(getattr(cls, it).__doc__) for it in dir(cls) if not it.startswith("_")}

    assert members(adapter) == dict.fromkeys(members(kandev_trio), True)


def test_a_users_program_passes_mypy_strict():
    programs = [
        "tests/api/typed_program.py",
        "examples/triage_bot.py",
        "examples/fan_out.py",
        "examples/service.py",
    ]
    command = [sys.executable, "-m", "mypy", "--strict", *programs]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_callbacks_run_in_worker_threads_and_may_use_the_library(world):
    def name_of_the_session() -> str:
        return f"{who.get()} {session.report().session.name}"

    async def awaited() -> str:
        return who.get()

    def decide(request):
        assert session.pending_permissions == (request,)
        return request.option("allow_once")

    who.set("me")
    with sync.open_supervisor() as supervisor:
        session = supervisor.create_session(
            command=world.agent().command,
            name="s",
            tools=[name_of_the_session, awaited],
            on_permission=decide,
        )
        turn = session.prompt("/call name_of_the_session\n/call awaited\n/ask make")
        said = [it.text for it in turn.events() if isinstance(it, kandev_trio.MessageChunk)]
        assert said == ["name_of_the_session: me s\n", "awaited: me\n", "permission: allow\n"]
        assert turn.wait() == turn.result
        assert turn.done.is_set()
        assert [repr(each) for each in supervisor.sessions()] == ["<Session 's' idle>"]
        with pytest.raises(kandev_trio.NoSuchSession):
            supervisor.session("other")
        with pytest.raises(kandev_trio.HomeLocked), sync.open_supervisor():
            pass


def test_async_tools_share_a_loop_and_one_may_wait_for_a_turn_that_needs_another(world):
    async def note(loops: list) -> None:
        loops.append(asyncio.get_running_loop())

    async def delegate() -> str:
        return inner.run("/call note").text

    loops = []
    with sync.open_supervisor() as supervisor:
        tools = [functools.partial(note, loops), delegate]
        inner, outer = (
            supervisor.create_session(command=world.agent().command, tools=tools) for _ in "io"
        )
        assert "delegate: note: null" in outer.run("/call note\n/call delegate\n/call note").text
    assert loops[0] is loops[2]


def test_a_callback_that_exits_has_only_denied(world):
    with sync.open_supervisor() as supervisor:
        session = supervisor.create_session(agent="demo", on_permission=lambda _: sys.exit(3))
        assert session.run("/ask make").text == "permission: reject\n"


def test_an_exception_is_a_shutdown_which_other_threads_see(world):
    stuck, threads = threading.Event(), set(threading.enumerate())

    def never_answers(request):
        stuck.set()
        may_answer.wait()

    may_answer = threading.Event()
    with (
        ThreadPoolExecutor() as pool,
        pytest.raises(LookupError, match="mine"),
        sync.open_supervisor() as supervisor,
    ):
        session = supervisor.create_session(
            command=world.agent().command, on_permission=never_answers
        )
        running = pool.submit(session.run, "/spawn\n/ask make")
        reading = pool.submit(list, session.events())
        stuck.wait()
        done = (turn := session.prompt("/say never")).done
        raise LookupError("mine")
    may_answer.set()
    assert done.is_set()
    assert turn.wait().outcome == running.result().outcome == "stopped"
    assert "turn.started" in {event.type for event in reading.result()}
    assert session.state == "stopped"
    assert ends(world.stored()) == STOPPED * 2
    assert world.processes() == []
    assert "kandev-trio" not in {each.name for each in set(threading.enumerate()) - threads}
    with pytest.raises(kandev_trio.Unavailable):
        session.prompt("/say late")


BLOCKS = {
    "ctrl-c": "with sync.open_supervisor() as supervisor:\n    work(supervisor).wait()",
    "never left": "block = sync.open_supervisor()\nwork(block.__enter__())\nsignal.pause()",
}
PROGRAM = """
import signal, sys
from kandev_trio import MessageChunk, sync

def work(supervisor):
    turn = supervisor.create_session(command=sys.argv[1:]).prompt("/spawn\\n/hang")
    print(next(it for it in turn.events() if isinstance(it, MessageChunk)).text, flush=True)
    return turn
"""


@pytest.mark.parametrize("how", BLOCKS)
async def test_ctrl_c_is_a_shutdown(world, how):
    running = world.spawn(sys.executable, "-c", PROGRAM + BLOCKS[how], *world.agent().command)
    await running.prints("pid=")
    result = await running.stop(signal.SIGINT)
    assert result.err.count("Traceback") == 1
    assert result.err.endswith("KeyboardInterrupt\n")
    assert ends(world.stored()) == STOPPED
    assert world.processes() == []


async def test_a_client_leaves_its_turns_running(world):
    def program():
        with sync.connect() as client:
            turn = client.create_session(agent="demo", name="s").prompt("/hang")
            with pytest.raises(kandev_trio.InvalidRequest, match="tools need open_supervisor"):
                client.create_session(agent="demo", tools=[program])
        with pytest.raises(kandev_trio.Unavailable):
            turn.wait()
        with sync.connect() as client:
            return client.session("s").state

    with pytest.raises(kandev_trio.Unavailable), sync.connect():
        pass
    await world.serve()
    assert await trio.to_thread.run_sync(program) == "running"


FORKING = """
import os, sys
from kandev_trio import Unavailable, sync

def ping() -> str:
    return "pong"

with sync.open_supervisor() as supervisor:
    session = supervisor.create_session(command=sys.argv[1:], tools=[ping])
    busy = supervisor.create_session(agent="demo", name="busy")
    turn = busy.prompt("/hang")
    events = turn.events()
    if os.fork() == 0:
        for call in (supervisor.sessions, turn.wait, turn.done.wait, events.__next__):
            try:
                call()
            except Unavailable:
                print("refused")
        supervisor.begin_shutdown()
        print(busy.name, busy.state, turn.done.is_set())
        sys.exit()
    os.wait()
    print(session.run("/call ping").final_text, busy.state)
"""


async def test_a_forked_child_is_refused_and_exits_without_harm_to_its_parent(world):
    result = await world.spawn(sys.executable, "-c", FORKING, *world.agent().command).finished()
    *calls, seen_by_child, seen_by_parent = result.out.splitlines()
    assert calls == ["refused"] * 4
    assert seen_by_child == "busy running False"
    assert seen_by_parent == "ping: pong running"
