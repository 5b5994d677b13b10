"""A slow disk, a slow agent or a stalled daemon costs no other session anything."""

import json
from contextlib import contextmanager
from math import inf
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from kandev_trio.gateway.api import Caller
from kandev_trio.gateway.connection import Connection
from kandev_trio.gateway.drain import Drain
from kandev_trio.protocol import events as e
from kandev_trio.protocol import link
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.settings import Policy
from kandev_trio.storage import store
from kandev_trio.support.tasks import background
from tests.session.machine import DIED, RATE_LIMITED, tool
from tests.supervisor.memory import MemoryTransport
from tests.supervisor.rig import on_mock_clock


@contextmanager
def slow_disk():
    """No sync ends before the block does."""
    run_sync, is_over = trio.to_thread.run_sync, trio.Event()

    async def run(function, *args, **options):
        if function is store._sync_log:
            await is_over.wait()
        return await run_sync(function, *args, **options)

    try:
        with patch.object(trio.to_thread, "run_sync", run):
            yield
    finally:
        is_over.set()


@on_mock_clock
async def test_no_prompt_goes_before_the_sync_and_no_later_command_overtakes_it(rig):
    async with rig.booted():
        await rig.prompt(text="first")
        await rig.prompt(text="second")
        agent = rig.process()
        with slow_disk():
            agent.answer()
            await wait_all_tasks_blocked()
            await rig.perform(r.CancelTurns(session_id="fix"))
            assert len(rig.events(e.TurnStarted)) == 2
            assert len(agent.heard) == 1
        await wait_all_tasks_blocked()
        assert [type(each) for _, each in agent.heard] == [link.Prompt, link.Prompt, link.Cancel]


@pytest.mark.parametrize(("permissions", "at_once"), [(Policy.ALLOW, 0), (Policy.DENY, 1)])
@on_mock_clock
async def test_no_approval_goes_before_the_sync_even_over_a_new_link(rig, permissions, at_once):
    async with rig.booted():
        await rig.create(permissions=permissions)
        await rig.prompt()
        with slow_disk():
            rig.process().ask()
            await wait_all_tasks_blocked()
            rig.agentctl.drop_link()
            await trio.sleep(2)
            assert len(rig.process().got(link.Permit)) == at_once
        await wait_all_tasks_blocked()
        assert len(rig.process().got(link.Permit)) == 1


@on_mock_clock
async def test_a_process_that_would_outlast_a_power_cut_starts_only_after_the_sync(rig):
    async with rig.booted():
        await rig.prompt(until="make")
        with slow_disk(), patch.object(MemoryTransport, "is_independent", True):
            rig.process().answer()
            await trio.sleep(2)
            assert len(rig.processes) == 1
        await wait_all_tasks_blocked()
        assert rig.process().order.command == "make"


class Socket:
    """A client's end of `/ws`."""

    def __init__(self):
        self.answered = []
        self._sender, self._receiver = trio.open_memory_channel(inf)

    def ask(self, frame_id, action, **payload):
        frame = {"id": frame_id, "action": action, "payload": payload}
        self._sender.send_nowait({"type": "websocket.receive", "text": json.dumps(frame)})

    async def receive(self):
        return await self._receiver.receive()

    async def send_text(self, text):
        if (frame := json.loads(text))["type"] == "response":
            self.answered.append(frame["id"])


@on_mock_clock
async def test_a_prompt_is_acknowledged_after_the_sync_and_holds_up_nothing_meanwhile(rig):
    async with rig.booted() as boot, background() as nursery:
        await rig.create("slow")
        other, socket = await rig.prompt("other"), Socket()
        caller = Caller(boot, SimpleNamespace(control=None), Drain(), lambda: None, False)
        nursery.start_soon(Connection(socket, caller).run)
        with slow_disk():
            for text in ("one", "two"):
                socket.ask(text, "session.prompt", session_id="slow", prompt=text)
            socket.ask("cancel", "session.cancel", session_id="other")
            await wait_all_tasks_blocked()
            assert other.done.is_set()
            assert socket.answered == ["cancel"]
        await wait_all_tasks_blocked()
        assert sorted(socket.answered) == ["cancel", "one", "two"]
        assert [each.prompt for each in rig.events(e.TurnQueued, "slow")] == ["one", "two"]


@on_mock_clock
async def test_an_answer_that_came_while_the_daemon_stalled_beats_the_timeout(rig):
    async with rig.booted():
        turn = await rig.prompt(timeout=5)
        trio.lowlevel.current_clock().jump(10)
        rig.process().answer()
        assert (await turn.wait()).outcome == "completed"


@on_mock_clock
async def test_an_agent_that_hangs_at_its_start_uses_up_no_other_sessions_retry(rig):
    async with rig.booted(retry_for=10):
        for name in "ab":
            await rig.prompt(name)
        rig.manners.comes_up = False
        rig.process("a").die(DIED)
        await trio.sleep(3)
        assert not rig.process("a").is_ready

        rig.process("b").fail(RATE_LIMITED)
        await trio.sleep(3)
        assert len(rig.process("b").got(link.Prompt)) == 2


@on_mock_clock
async def test_a_stall_is_timed_from_the_end_of_a_tool_call_that_woke_nobody(rig):
    async with rig.booted(retry_for=600, stall_timeout=10, check_timeout=100):
        turn = await rig.prompt()
        rig.process().report(tool("a", "in_progress"))
        await trio.sleep(15)
        rig.process().report(tool("a", "completed"))
        assert (await turn.wait()).reason == "stalled"
        assert trio.current_time() == 25
