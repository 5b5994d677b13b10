"""Every trigger of a shutdown, against every moment of a turn and every reply of its agent.

Each test is one trigger. Its supervisor holds a session for each pair of moment and reply.
"""

import itertools
import logging
import os
import signal

import pytest
import trio

import kandev_trio
from tests.harness import (
    CLASSIFIER_LINE,
    PEER_DISCONNECTED,
    assert_well_formed,
    ends,
    eventually,
    first,
    of_type,
)

pytestmark = pytest.mark.spawned

GRACE = 1.5
STOPPED = ("stopped", "backend_shutdown")
REPLIES = {
    "cancelled": "/end cancelled",
    "end_turn": "/end end_turn",
    "error": PEER_DISCONNECTED,
    "exit": "/exit 1",
    "silence": "/freeze",
}
# The prompts, the event that marks the moment, and how the turns must end.
MOMENTS = {
    "starting": (["never sent"], None, [STOPPED]),
    "streaming": (["/spawn setsid\n/count 100000 0.05"], "message.chunk", [STOPPED]),
    "asking": (["/ask make"], "permission.requested", [STOPPED]),
    "queued": (["/say a\n/hang", "second", "third"], "message.chunk", [STOPPED] * 3),
    "idle": (["/spawn setsid"], "turn.ended", [("completed", "end_turn")]),
}
PAIRS = list(itertools.product(MOMENTS, REPLIES))


@pytest.fixture(autouse=True)
def room_for_all(world):
    world.configure(f"max_running_turns = {len(PAIRS)}")


async def set_the_scene(world, supervisor, turns):
    async def reach(moment, reply):
        prompts, mark, _ = MOMENTS[moment]
        start = "/ignore-sigterm" * (reply == "silence") + "\n/hang" * (moment == "starting")
        script = REPLIES[reply]
        agent = world.agent(
            on={"initialize": start, "session/cancel": script, "eof": f"{script}\n/exit 0"}
        )
        session = await supervisor.create_session(command=agent.command, name=f"{moment} {reply}")
        turns.extend([await session.prompt(prompt) for prompt in prompts])
        await (first(session.events(), mark) if mark else eventually(agent.received))

    async with trio.open_nursery() as nursery:
        for pair in PAIRS:
            nursery.start_soon(reach, *pair)


def assert_true_whole_and_clean(world, turns, log):
    assert len(turns) == sum(len(MOMENTS[moment][0]) for moment, _ in PAIRS)
    assert all(turn.done.is_set() and turn.result for turn in turns)
    for moment, reply in PAIRS:
        events = world.stored(f"{moment} {reply}")
        assert ends(events) == MOMENTS[moment][2], (moment, reply)
        assert of_type(events, "agent.failed") == []
        assert_well_formed(events)
    for alarm in (CLASSIFIER_LINE, "ERROR", "Traceback"):
        assert alarm not in log
    assert world.processes() == []


async def sigterm(daemon):
    os.kill(daemon.pid, signal.SIGTERM)


async def sigint_to_the_group(daemon):
    os.killpg(daemon.pid, signal.SIGINT)


async def a_second_signal(daemon):
    os.kill(daemon.pid, signal.SIGHUP)
    while not (await daemon.act("system.status"))["shutting_down"]:
        pass
    os.kill(daemon.pid, signal.SIGINT)


@pytest.mark.parametrize("trigger", [sigterm, sigint_to_the_group, a_second_signal])
async def test_a_signal_to_the_daemon(world, trigger):
    # With this grace, the silent agents would outlast the test but for the second signal.
    daemon = await world.serve("--grace", 600 if trigger is a_second_signal else GRACE)
    turns = []
    async with kandev_trio.connect(world.home) as client:
        await set_the_scene(world, client, turns)
        await trigger(daemon)
        assert (await daemon.finished()).status == 0
        for turn in turns:
            await turn.done.wait()
    assert_true_whole_and_clean(world, turns, daemon.log)
    assert not (world.home / "daemon.json").exists()


async def test_leaving_the_block(world, caplog):
    turns = []
    async with kandev_trio.open_supervisor(world.home, grace=GRACE) as supervisor:
        await set_the_scene(world, supervisor, turns)
    assert_true_whole_and_clean(world, turns, caplog.text)


async def test_the_hosts_cancel_scope(world, caplog):
    turns = []
    with trio.CancelScope() as host:
        async with kandev_trio.open_supervisor(world.home, grace=GRACE) as supervisor:
            await set_the_scene(world, supervisor, turns)
            host.cancel()
            await trio.sleep_forever()
    assert host.cancelled_caught
    assert_true_whole_and_clean(world, turns, caplog.text)


async def test_an_exception_in_the_body_which_comes_out_as_itself(world, caplog):
    turns = []
    with pytest.raises(ZeroDivisionError):
        async with kandev_trio.open_supervisor(world.home, grace=GRACE) as supervisor:
            await set_the_scene(world, supervisor, turns)
            raise ZeroDivisionError
    assert_true_whole_and_clean(world, turns, caplog.text)


def test_keyboard_interrupt_even_inside_one_of_our_own_tasks(world, caplog):
    turns = []

    class Interrupter(logging.Handler):
        def emit(self, record):
            ours.removeHandler(self)
            signal.raise_signal(signal.SIGINT)

    async def host():
        async with kandev_trio.open_supervisor(world.home, grace=GRACE) as supervisor:
            await set_the_scene(world, supervisor, turns)
            trigger = await supervisor.create_session(command=world.agent().command)
            ours.addHandler(Interrupter())  # "agent started" is logged from the execution's task.
            await trigger.prompt("/hang")
            await trio.sleep_forever()

    ours = logging.getLogger("kandev_trio")
    caplog.set_level(logging.INFO, ours.name)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trio.run(host)
    finally:
        signal.signal(signal.SIGINT, before)
    assert_true_whole_and_clean(world, turns, caplog.text)
