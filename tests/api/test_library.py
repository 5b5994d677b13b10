"""The library is a good guest in another program."""

import logging
import os
import signal
import sys
from functools import partial

import attrs
import pytest
import trio
import trio.testing

import kandev_trio
from kandev_trio.backend.boot import Boot
from kandev_trio.support.home import Home
from tests.harness import ends, eventually, first, is_alive, spawned_pid


async def test_it_installs_no_signal_handler_and_sets_up_no_logging(world):
    def settings():
        loggers = (logging.root, logging.getLogger("kandev_trio"))
        return [signal.getsignal(number) for number in signal.Signals], [
            (list(each.handlers), each.level) for each in loggers
        ]

    before = settings()
    async with kandev_trio.open_supervisor(world.home, serve_port=0) as supervisor:
        await (await (await supervisor.create_session(agent="demo")).prompt("/say a")).wait()
        assert settings() == before


async def test_two_homes_share_a_process_and_one_home_has_one_holder(world):
    async with kandev_trio.open_supervisor(world.home) as one:
        turn = await (await one.create_session(command=world.agent().command)).prompt(
            "/spawn\n/hang"
        )
        child = await spawned_pid(turn.events())
        async with kandev_trio.open_supervisor(world.folder / "other") as other:
            assert await other.sessions() == []
        assert is_alive(child)
        assert not turn.done.is_set()

        with pytest.raises(kandev_trio.HomeLocked, match=f"pid {os.getpid()}"):
            async with kandev_trio.open_supervisor(world.home):
                pytest.fail("the block must not run")
        with pytest.raises(
            kandev_trio.Unavailable, match=f"pid {os.getpid()}, which serves no API"
        ):
            async with kandev_trio.connect(world.home):
                pytest.fail("the block must not run")


async def test_a_bug_in_the_boot_itself_is_an_orderly_shutdown_and_is_raised(world, monkeypatch):
    running = trio.Event()

    async def bug(_):
        await running.wait()
        raise ZeroDivisionError

    monkeypatch.setattr(Boot, "publish_outage", bug)
    with pytest.raises(ZeroDivisionError):
        async with kandev_trio.open_supervisor(world.home) as supervisor:
            sound = await supervisor.create_session(agent="demo", name="sound")
            turn = await sound.prompt("/say a\n/hang")
            await first(turn.events(), "message.chunk")
            running.set()
            await trio.sleep_forever()
    assert turn.result.outcome == "stopped"


FORKING_HOST = """
import os, signal, sys, trio, kandev_trio

async def main():
    async with kandev_trio.open_supervisor() as supervisor:
        turn = await (await supervisor.create_session(agent="demo")).prompt("/say a\\n/hang")
        async for event in turn.events():
            if event.type == "message.chunk":
                if not (child := os.fork()):
                    signal.pause()
                print(child, flush=True)
                os.kill(os.getpid(), signal.SIGKILL)

trio.run(main)
"""


async def test_a_fork_of_the_host_keeps_neither_the_lifeline_nor_the_lock_alive(world):
    fork = int((await world.spawn(sys.executable, "-c", FORKING_HOST).finished()).out)
    await eventually(lambda: [process.pid for process in world.processes()] == [fork])
    async with kandev_trio.open_supervisor(world.home):
        assert ends(world.stored()) == [("stopped", "backend_crash")]
    os.kill(fork, signal.SIGKILL)
    await eventually(lambda: not is_alive(fork))


def test_every_public_name_resolves():
    assert [
        getattr(kandev_trio, name).__name__ for name in kandev_trio.__all__
    ] == kandev_trio.__all__


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        (
            "cli.main cli.runner cli.commands.run",
            {"sqlite3", "starlette", "psutil", "asyncio"},
        ),
        ("agentctl.server", {"sqlite3", "starlette", "click", "asyncio"}),
    ],
)
async def test_client_verbs_and_agentctl_import_only_what_they_use(world, modules, unwanted):
    imports = ", ".join(f"kandev_trio.{name}" for name in modules.split())
    loaded = await world.spawn(
        sys.executable, "-c", f"import sys, {imports}; print(*sys.modules)"
    ).finished()
    assert "trio" in loaded.out.split()
    assert not unwanted & set(loaded.out.split())


def test_a_ctrl_c_that_lands_inside_to_json_stays_a_keyboard_interrupt():
    @attrs.define
    class Interrupted:
        field: int

        def __getattribute__(self, name):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        kandev_trio.to_json([Interrupted.__new__(Interrupted)])


async def test_after_begin_shutdown_clients_are_told_that_no_api_is_served(world):
    async with kandev_trio.open_supervisor(world.home, serve_port=0) as supervisor:
        supervisor.begin_shutdown()
        await eventually(lambda: not Home(world.home).holder().serves_api)
        with pytest.raises(kandev_trio.Unavailable, match="serves no API"):
            async with kandev_trio.connect(world.home):
                pytest.fail("the block must not run")


async def test_a_file_that_is_slow_to_attach_holds_up_no_other_task(world):
    os.mkfifo(slow := world.folder / "slow.txt")
    agent = world.agent()
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(command=agent.command)
        other_handle = await supervisor.session(session.id)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(session.run, "/say read", attachments=[slow]))
            # Opening a pipe returns only once its reader has opened it too.
            async with await trio.open_file(slow, "w") as writer:
                assert (await other_handle.run("/say meanwhile")).text == "meanwhile"
                await writer.write("at last")
    assert "at last" in str(agent.received("session/prompt")[-1])


async def test_a_prompt_whose_file_is_slow_is_not_overtaken_on_its_handle(world):
    os.mkfifo(slow := world.folder / "slow.txt")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(command=world.agent().command)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(session.prompt, "/say first", attachments=[slow]))
            async with await trio.open_file(slow, "w"):
                nursery.start_soon(session.prompt, "/say second")
                await trio.testing.wait_all_tasks_blocked()
        turns = (await session.report()).turns
    assert [turn.prompt for turn in turns] == ["/say first", "/say second"]
