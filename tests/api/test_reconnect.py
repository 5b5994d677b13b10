"""`connect()` carries on with the next connection, and no request takes effect twice."""

import json
import signal
from contextlib import asynccontextmanager, suppress

import pytest
import trio

import kandev_trio
from kandev_trio.support.tasks import background
from tests.harness import (
    PATIENCE_SECONDS,
    ends,
    eventually,
    first,
    git,
    make_repository,
    of_type,
)


class Relay:
    """Stands between a client and its daemon, and loses a request or its answer on cue."""

    def __init__(self, port):
        self.port, self.losing, self.swallowed = port, None, trio.Event()
        self._links = []

    async def carry(self, near):
        async def copy(source, target, what):
            with suppress(trio.BrokenResourceError):
                async for data in source:
                    if self.losing != what:
                        await target.send_all(data)
                    elif what == "request" or b'"type":"response"' in data:
                        self.swallowed.set()
            nursery.cancel_scope.cancel()

        far = await trio.open_tcp_stream("127.0.0.1", self.port)
        async with far, trio.open_nursery() as nursery:
            self._links.append(nursery.cancel_scope)
            nursery.start_soon(copy, near, far, "request")
            nursery.start_soon(copy, far, near, "answer")

    async def lose(self, what, call):
        """Make the call, and cut its connection once the request or the answer has been lost."""

        async def cut():
            await self.swallowed.wait()
            self._links.pop().cancel()
            self.losing, self.swallowed = None, trio.Event()

        await self.client.sessions()  # So that nothing earlier is under way, to be lost instead.
        self.losing = what
        async with background() as nursery:
            nursery.start_soon(cut)
            return await call


@asynccontextmanager
async def relayed(world):
    daemon = await world.serve()
    relay = Relay(daemon.port)
    with trio.fail_after(PATIENCE_SECONDS):
        async with background() as nursery:
            (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
            nursery.start_soon(trio.serve_listeners, relay.carry, [listener])
            url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
            address = {"pid": daemon.pid, "url": url, "token": daemon.token}
            (world.home / "daemon.json").write_text(json.dumps(address))
            async with kandev_trio.connect() as relay.client:
                yield relay.client, relay


@pytest.mark.parametrize("lost", ["request", "answer"])
async def test_a_request_under_way_takes_effect_once(world, lost):
    make_repository(world.work)
    async with relayed(world) as (client, relay):
        creation = client.create_session(agent="demo", cwd=world.work, worktree=True)
        session = await relay.lose(lost, creation)
        assert [each.id for each in await client.sessions()] == [session.id]

        turn = await relay.lose(lost, session.prompt("/ask make\n/exit 1"))
        asked = await first(turn.events(), "permission.requested")
        await relay.lose(lost, session.respond(asked.permission_id, asked.option("allow_once")))
        assert (await turn.wait()).outcome == "failed"

        (resumed,) = await relay.lose(lost, session.resume())
        await resumed.wait()
        events = world.stored()
        assert [each["turn_id"] for each in of_type(events, "turn.queued")] == [turn.id, resumed.id]
        assert len(of_type(events, "permission.resolved")) == 1

        hanging = await session.prompt("/hang")
        await first(hanging.events(), "turn.started")
        await relay.lose(lost, session.cancel())
        assert (await hanging.wait()).outcome == "cancelled"

        git(session.cwd, "commit", "--allow-empty", "-m", "Work")
        merged = await relay.lose(lost, session.merge())
        assert merged.commit == git(world.work, "rev-parse", "HEAD")

        await relay.lose(lost, session.archive(force=True))
        assert session.info.archived
        await relay.lose(lost, session.remove())
        assert await client.sessions(all=True) == []


async def test_creations_at_once_with_one_request_id_make_one_session(world):
    daemon = await world.serve()
    make_repository(world.work)
    body = {"cwd": str(world.work), "agent": "demo", "worktree": True, "request_id": "once"}
    made = set()

    async def create():
        made.add((await daemon.act("session.create", **body))["id"])

    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(create)
    (only,) = (await daemon.act("session.list"))["sessions"]
    assert made == {only["id"]}


async def test_handles_and_a_callback_carry_on_across_a_reload(world):
    await world.serve()
    asked, answer_now = [], trio.Event()

    async def on_permission(request):
        asked.append(request.permission_id)
        await answer_now.wait()
        return request.option("allow_once")

    async with kandev_trio.connect() as client:
        session = await client.create_session(agent="demo", on_permission=on_permission)
        turn = await session.prompt("/say before\n/ask make\n/say after")
        events = turn.events()
        seen = [await first(events, "permission.requested")]
        await eventually(lambda: asked)
        assert (await world.cli("reload")).status == 0
        await session.update()
        answer_now.set()
        with trio.fail_after(PATIENCE_SECONDS):
            seen += [event async for event in events]
            result = await turn.wait()
    assert result.outcome == "completed"
    assert result.text == "beforepermission: allow\nafter"
    assert len(asked) == 1
    stored = [each for each in world.stored() if each["turn_id"] == turn.id]
    assert [it.seq for it in seen] == [it["seq"] for it in stored if it["seq"] >= seen[0].seq]


async def test_no_request_fails_or_doubles_while_the_daemon_reloads(world):
    await world.serve()
    made = []

    async def work(client):
        while reloading.process.poll() is None:
            session = await client.create_session(agent="demo")
            made.append(session.id)
            await session.prompt("/hang")
            await session.cancel()
            await eventually(lambda: session.state != "running")  # noqa: B023
            assert ends(world.stored(session.id)) == [("cancelled", "user")]

    async with kandev_trio.connect() as client:
        reloading = world.start("reload")
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(work, client)
        assert sorted(each.id for each in await client.sessions()) == sorted(made)
    assert (await reloading.finished()).status == 0


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
async def test_requests_wait_in_the_gap_unless_they_are_given_up(world, how):
    daemon = await world.serve("--keep-turns", "1m")
    async with kandev_trio.connect() as client:
        session = await client.create_session(agent="demo")
        turn = await session.prompt("/ask make")
        asked = await first(turn.events(), "permission.requested")
        await daemon.stop(how)
        with trio.move_on_after(0.05) as impatience:
            await session.prompt("/say given up")
        assert impatience.cancelled_caught
        assert not client.is_shutting_down
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.respond, asked.permission_id, asked.option("allow_once"))
            await world.serve()
        assert (await turn.wait()).text == "permission: allow\n"
    assert ends(world.stored()) == [("completed", "end_turn")]


@pytest.mark.parametrize(
    ("lease", "how", "message"),
    [
        ("1h", signal.SIGINT, "has shut down"),
        ("0", signal.SIGKILL, "was lost$"),
        ("0.2", signal.SIGKILL, "none came back in 0.2s"),
    ],
)
async def test_it_waits_no_longer_than_turns_are_kept(world, lease, how, message):
    daemon = await world.serve("--keep-turns", lease)
    async with kandev_trio.connect() as client:
        await daemon.stop(how)
        with (
            trio.fail_after(PATIENCE_SECONDS),
            pytest.raises(kandev_trio.Unavailable, match=message),
        ):
            await client.sessions()
    await eventually(lambda: not world.processes())  # Nor did it start a daemon.
