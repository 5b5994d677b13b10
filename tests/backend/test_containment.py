"""A bug, a flood or a lost link in one session is that session's trouble, and no other's."""

import json
import socket
from contextlib import asynccontextmanager, contextmanager

import psutil
import pytest
import trio

import kandev_trio
from kandev_trio.backend.boot import Boot
from kandev_trio.backend.registry import Registry
from kandev_trio.permissions import policy
from kandev_trio.protocol.packets import Packet
from kandev_trio.runtime.execution import Execution
from kandev_trio.runtime.transports import OwnTransport
from kandev_trio.session import agent_process, chains, folder, reports, transitions, turns
from kandev_trio.storage.journal import Journal
from kandev_trio.storage.repository import Repository
from kandev_trio.support.config_file import ConfigFile
from tests.harness import (
    PATIENCE_SECONDS,
    assert_well_formed,
    ends,
    first,
    is_alive,
    of_type,
    said,
    spawned_pid,
)

ASK = "/say a\n/ask make"
# Where the bug is, and a prompt that gets there.
WITH_AN_AGENT = [
    (transitions, "begin_turn", ASK),
    (transitions, "prepared", ASK),
    (transitions, "send_prompt", ASK),
    (reports, "agent_reported", ASK),
    (transitions, "settle", ASK),
    (turns, "decide", "/say a"),
    (chains, "after_turn", "/say a"),
    (agent_process, "classify", "/error 429 Slow down"),
    (agent_process, "classify", "/exit 1"),
    (reports, "agent_gone", "/exit 1"),
    (policy, "judge", ASK),
    (OwnTransport, "read_frame", ASK),
    (Repository, "prompt_of", ASK),
    (Repository, "save", ASK),
    (Journal, "append", ASK),
    (Execution, "send", ASK),
    (Registry, "notify", ASK),
    (Registry, "context", ASK),
    (Registry, "announce", ASK),
]
AT_A_START = [(ConfigFile, "agent_of"), (Boot, "new_execution"), (transitions, "agent_starting")]


@contextmanager
def one_bug(owner, name, error=RuntimeError, *, in_request=False):
    """The next call raises. Unless `in_request`, the calls of this task's requests are spared."""
    real, ours, bugs = getattr(owner, name), trio.lowlevel.current_task(), [error(f"in {name}")]

    def faulty(*args, **kwargs):
        if bugs and (in_request or trio.lowlevel.current_task() is not ours):
            raise bugs.pop()
        return real(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch, trio.fail_after(PATIENCE_SECONDS):
        patch.setattr(owner, name, faulty)
        yield
    assert not bugs, f"{name} was never called"


@asynccontextmanager
async def beside_a_bystander(world):
    """A supervisor in which another turn is under way throughout, and must then complete."""
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        bystander = await supervisor.create_session(agent="demo", name="bystander")
        turn = await bystander.prompt("/ask make")
        request = await first(turn.events(), "permission.requested")
        yield supervisor
        assert supervisor.runtime.available and not supervisor.is_shutting_down
        await bystander.respond(request.permission_id, "allow")
        assert (await turn.wait()).text == "permission: allow\n"
        sessions = await supervisor.sessions()
    for session in sessions:
        assert_well_formed(world.stored(session.id))


async def with_a_child(world, supervisor, **script):
    """An idle session, and the pids of its agent and of a child that ignores SIGTERM."""
    session = await supervisor.create_session(command=world.agent(**script).command)
    events = (await session.prompt("/spawn setsid")).events()
    pids = [(await first(events, "agent.started")).pid, await spawned_pid(events)]
    await first(events, "turn.ended")
    return session, pids


async def assert_failed_swept_and_resumable(session, turn, pids, code):
    result = await turn.wait()
    assert (result.outcome, result.reason) == ("failed", code)
    if pids:
        await first(session.events(), "agent.stopped")
        assert not any(map(is_alive, pids))
    (again,) = await session.resume()
    # A prompt that was never sent is sent now, so it may ask.
    async for event in again.events():
        if event.type == "permission.requested":
            await session.respond(event.permission_id, "allow")
    assert (await again.wait()).outcome == "completed"


async def test_a_bug_fails_one_turn_and_sweeps_its_agent(world, caplog):
    """An OSError, because that must not be taken for a lost link or a failed disk either."""
    async with beside_a_bystander(world) as supervisor:
        for owner, name, prompt in WITH_AN_AGENT:
            session, pids = await with_a_child(world, supervisor)
            caplog.clear()
            with one_bug(owner, name, OSError):
                turn = await session.prompt(prompt)
                await turn.wait()
            assert f"OSError: in {name}" in caplog.text
            await assert_failed_swept_and_resumable(session, turn, pids, "internal_error")


async def test_a_bug_at_a_start_or_a_deadline_fails_one_turn(world):
    async with beside_a_bystander(world) as supervisor:
        for owner, name in AT_A_START:
            session = await supervisor.create_session(agent="demo")
            with one_bug(owner, name, OSError):
                turn = await session.prompt("hello")
                await turn.wait()
            await assert_failed_swept_and_resumable(session, turn, [], "internal_error")
        session, pids = await with_a_child(world, supervisor)
        with one_bug(transitions, "time_passed"):
            turn = await session.prompt("/hang", timeout=0.01)
            await turn.wait()
        (again,) = await session.resume()
        assert turn.result.reason == "internal_error"
        assert (await again.wait()).outcome != "failed" and not any(map(is_alive, pids))


async def test_a_bug_in_a_request_fails_that_request_and_changes_nothing(world):
    async with beside_a_bystander(world) as supervisor:
        session = await supervisor.create_session(agent="demo", name="a")
        turn = await session.prompt("/ask make")
        asked = await first(turn.events(), "permission.requested")
        before = world.stored()
        for owner, name, request in [
            (transitions, "prompt", lambda: session.prompt("b")),
            (transitions, "cancel", session.cancel),
            (transitions, "resume", session.resume),
            (transitions, "respond", lambda: session.respond(asked.permission_id, "reject")),
            (Repository, "save", lambda: session.prompt("b")),
            (Journal, "append", session.cancel),
            (Repository, "insert", lambda: supervisor.create_session(agent="demo", name="b")),
            (ConfigFile, "agent", lambda: supervisor.create_session(agent="demo", name="b")),
        ]:
            with (
                one_bug(owner, name, OSError, in_request=True),
                pytest.raises(kandev_trio.KandevError, match=f"internal error.*in {name}"),
            ):
                await request()
            assert world.stored() == before
        await session.respond(asked.permission_id, "allow")
        assert (await turn.wait()).text == "permission: allow\n"
        await supervisor.create_session(agent="demo", name="b")


async def test_a_removal_that_meets_a_bug_leaves_the_session_usable(world):
    async with beside_a_bystander(world) as supervisor:
        session = await supervisor.create_session(agent="demo")
        for owner, name in [
            (folder, "occupy"),
            (transitions, "stop_for_removal"),
            (Repository, "delete"),
        ]:
            with one_bug(owner, name), pytest.raises(kandev_trio.KandevError, match="internal"):
                await session.remove()
            assert (await (await session.prompt("/say a")).wait()).text == "a"
        await session.remove()


async def test_a_read_through_1200_symlinks_waits_for_a_person(world):
    for number in range(1200):
        (world.work / f"link{number}").symlink_to(f"link{number + 1}")
    (world.work / "link1200").symlink_to(world.user)
    call = json.dumps({"kind": "read", "rawInput": {"path": "link0"}})
    async with beside_a_bystander(world) as supervisor:
        session = await supervisor.create_session(agent="demo", cwd=world.work, permissions="reads")
        turn = await session.prompt(f"/ask {call}")
        request = await first(turn.events(), "permission.requested")
        await session.respond(request.permission_id, "reject")
        assert (await turn.wait()).text == "permission: reject\n"


async def test_a_link_that_is_lost_while_agentctl_lives_costs_nothing(world, monkeypatch):
    dial, links = OwnTransport.dial, []

    @asynccontextmanager
    async def noting(transport):
        async with dial(transport) as connection:
            links.append(connection)
            yield connection

    monkeypatch.setattr(OwnTransport, "dial", noting)
    async with beside_a_bystander(world) as supervisor:
        session = await supervisor.create_session(command=world.agent().command)
        turn = await session.prompt("/repeat 20000 /say x")
        await first(turn.events(), "message.chunk")
        links[-1]._stream.socket.shutdown(socket.SHUT_RDWR)
        await first(session.events(), "agent.attached")
        assert (await turn.wait()).text.count("x") == 20000


async def test_a_bug_in_the_links_own_message_is_logged_and_costs_no_turn(world, caplog):
    async with beside_a_bystander(world) as supervisor:
        bystander = await supervisor.session("bystander")
        with one_bug(Packet, "messages", OSError):
            await first(bystander.events(), "agent.attached")
        assert "OSError: in messages" in caplog.text


KILOBYTE = f"/say {'x' * 1000}"
ENDLESS = f"/repeat 100000000 {KILOBYTE}"


async def test_a_flood_ends_its_turn_at_max_turn_bytes(world):
    world.configure("max_turn_bytes = 100_000")
    async with beside_a_bystander(world) as supervisor:
        session, pids = await with_a_child(world, supervisor)
        for _ in range(3):  # Each turn has the whole allowance.
            assert (await (await session.prompt(f"/repeat 50 {KILOBYTE}")).wait()).error is None
        turn = await session.prompt(ENDLESS)
        await assert_failed_swept_and_resumable(session, turn, pids, "output_limit")
        assert 50_000 < len(turn.result.text) < 2_000_000
        assert "max_turn_bytes" in turn.result.error.hint


async def test_a_flood_outside_a_turn_stops_the_agent_and_fails_no_turn(world):
    world.configure("max_turn_bytes = 100_000")
    async with beside_a_bystander(world) as supervisor:
        session, pids = await with_a_child(world, supervisor)
        await session.prompt(f"/end\n{ENDLESS}")
        assert (await first(session.events(), "agent.stopped")).reason == "output_limit"
        assert not any(map(is_alive, pids))
        await (await session.prompt("hello")).wait()
        journal = world.stored(session.id)
    assert ends(journal) == [("completed", "end_turn")] * 3
    assert [each["error"]["code"] for each in of_type(journal, "agent.failed")] == ["output_limit"]
    assert len(said(journal)) < 2_000_000


async def test_max_turn_bytes_of_0_is_no_limit(world):
    world.configure("max_turn_bytes = 0")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(agent="demo")
        result = await (await session.prompt(f"/repeat 200 {KILOBYTE}")).wait()
    assert (result.outcome, len(result.text)) == ("completed", 200_000)


async def test_stopping_a_frozen_agent_holds_up_no_other_request_on_its_connection(world):
    daemon = await world.serve()
    await daemon.act("session.create", name="s", agent="demo", cwd=str(world.work))
    await daemon.act("session.prompt", session_id="s", prompt="/say a")
    await daemon.act("session.wait", session_id="s")
    agent = psutil.Process(of_type(world.stored("s"), "agent.started")[0]["pid"])
    agent.suspend()
    async with daemon.ws() as client:
        stop = {"id": "stop", "action": "session.stop_agent", "payload": {"session_id": "s"}}
        await client.raw.send_message(json.dumps(stop))
        await client.ask("session.get", session_id="s")
        assert "stop" not in [frame["id"] for frame in client.seen]
        agent.resume()
        assert (await client.next())["id"] == "stop"
    assert not is_alive(agent.pid)
    await daemon.stop()
