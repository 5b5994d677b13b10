"""Neither clients nor agents can take the descriptors that the others need."""

import json
import resource
import socket
from contextlib import ExitStack

import psutil
import pytest
import trio

from tests.harness import eventually

pytestmark = pytest.mark.spawned  # A lazy import needs a descriptor too.

SHORT = "short of file descriptors"
linux_only = pytest.mark.linux("another process's limits")


async def hanging(world):
    """A daemon whose session `busy` is in a turn that never ends, and whose `idle` is new."""
    daemon, agent = await world.serve(), world.agent()
    for name in ("busy", "idle"):
        await daemon.act("session.create", name=name, command=agent.command, cwd=str(world.work))
    await daemon.act("session.prompt", session_id="busy", prompt="/hang")
    await eventually(agent.prompts)
    return daemon


def set_limit(process, limit):
    process.rlimit(resource.RLIMIT_NOFILE, (limit, process.rlimit(resource.RLIMIT_NOFILE)[1]))


def connect(daemon):
    return socket.create_connection(("127.0.0.1", daemon.port))


def post(daemon, action, **payload):
    client, body = connect(daemon), json.dumps(payload)
    head = f"POST /api/v1/actions/{action} HTTP/1.1\r\nHost: 127.0.0.1\r\n"
    head += f"Authorization: Bearer {daemon.token}\r\nContent-Length: {len(body)}\r\n\r\n"
    client.sendall((head + body).encode())
    return client


def clients_of(daemon):
    links = psutil.Process(daemon.pid).net_connections()
    return [link for link in links if link.raddr and link.laddr.port == daemon.port]


async def run_turn(ws):
    queued = (await ws.ask("session.prompt", session_id="idle", prompt="/say hi"))["payload"]
    return (await ws.ask("turn.wait", session_id="idle", turn_id=queued["turn_id"]))["payload"]


@linux_only
async def test_a_crowd_of_clients_waits_and_agents_still_start(world):
    daemon = await hanging(world)
    set_limit(psutil.Process(daemon.pid), 64)
    async with daemon.ws() as ws:
        with ExitStack() as crowd:
            for _ in range(80):
                crowd.enter_context(post(daemon, "session.wait", session_id="busy"))
            await daemon.running.prints(SHORT)
            assert (await run_turn(ws))["text"] == "hi"
    assert (await daemon.act("session.get", session_id="busy"))["last_turn"]["outcome"] is None
    assert daemon.log.count(SHORT) == 1


@linux_only
async def test_idle_strangers_make_room_for_a_client_with_the_token(world):
    daemon = await world.serve()
    set_limit(psutil.Process(daemon.pid), 64)
    with ExitStack() as crowd:
        for _ in range(50):
            crowd.enter_context(connect(daemon))
        with trio.fail_after(9):  # After 10 s they would be dropped anyway.
            assert await daemon.act("session.list") == {"sessions": []}


@linux_only
async def test_an_agent_with_no_descriptors_to_start_fails_only_its_own_turn(world):
    daemon = await hanging(world)
    set_limit(daemon.agentctl, daemon.agentctl.num_fds() + 12)
    async with daemon.ws() as ws:
        assert "raise ulimit -n" in (await run_turn(ws))["turn"]["error"]["message"]
        set_limit(daemon.agentctl, 256)
        assert (await run_turn(ws))["text"] == "hi"
    assert (await daemon.act("session.get", session_id="busy"))["last_turn"]["outcome"] is None


async def test_a_wait_ends_when_its_client_goes(world):
    daemon = await hanging(world)
    with post(daemon, "session.wait", session_id="busy"):
        async with daemon.ws() as ws:
            frame = {"id": "w", "action": "session.wait", "payload": {"session_id": "busy"}}
            await ws.raw.send_message(json.dumps(frame))
            await ws.ask("system.status")
            assert len(clients_of(daemon)) >= 2
    await eventually(lambda: not clients_of(daemon))
    assert (await daemon.act("session.get", session_id="busy"))["last_turn"]["outcome"] is None
    assert "ERROR" not in daemon.log


async def test_an_action_is_done_for_a_client_that_sent_it_and_left(world):
    daemon = await hanging(world)
    post(daemon, "session.cancel", session_id="busy").close()
    ended = await daemon.act("session.wait", session_id="busy")
    assert ended["last_turn"]["outcome"] == "cancelled"
