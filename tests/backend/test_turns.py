"""Sessions and their ordered turns, through the library and through a daemon's client alike."""

import json
from contextlib import asynccontextmanager
from datetime import datetime

import pytest
import trio

import kandev_trio
from kandev_trio import InvalidRequest, NoSuchSession
from tests.harness import assert_well_formed, ends, first, of_type


@pytest.fixture(params=["embedded", "connected"])
def opened(request, world):
    @asynccontextmanager
    async def open_one():
        if request.param == "embedded":
            async with kandev_trio.open_supervisor(world.home) as supervisor:
                yield supervisor
        else:
            daemon = await world.serve()
            async with kandev_trio.connect(world.home) as client:
                yield client
            await daemon.stop()

    return open_one


async def test_a_turn_streams_its_answer_and_completes(world, opened):
    async with opened() as supervisor:
        session = await supervisor.create_session(command=world.agent().command, cwd=world.work)
        assert (session.state, session.last_turn, session.last_seq) == ("idle", None, 0)
        turn = await session.prompt("/say Hel\n/say lo")
        events = [event async for event in turn.events()]
        result = await turn.wait()
        assert (session.state, session.last_turn.id) == ("idle", turn.id)

    assert [event.type for event in events] == [
        *("turn.queued", "agent.started", "turn.started"),
        *("message.chunk", "message.chunk", "turn.ended"),
    ]
    assert (result.outcome, result.reason, result.error) == ("completed", "end_turn", None)
    assert (result.text, turn.result, turn.done.is_set()) == ("Hello", result, True)
    assert [kandev_trio.to_json(event) for event in events] == world.stored()[: len(events)]
    assert all(datetime.strptime(event.at, "%Y-%m-%dT%H:%M:%S.%fZ") for event in events)
    assert_well_formed(world.stored())


async def test_prompts_to_a_busy_session_run_in_order_in_one_agent(world, opened):
    agent, prompts = world.agent(), [f"/say {number}" for number in range(5)]
    async with opened() as supervisor:
        session = await supervisor.create_session(command=agent.command, cwd=world.work)
        turns = [await session.prompt(prompt) for prompt in prompts]
        assert [(await turn.wait()).text for turn in turns] == list("01234")
    assert agent.prompts() == prompts
    assert len(agent.received("initialize")) == 1


async def test_a_failure_stops_the_queue_and_resume_takes_it_up(world, opened):
    agent = world.agent(replies={"interrupted": "/say again", "fragile": "/ask x\n/error -1 no"})
    async with opened() as supervisor:
        session = await supervisor.create_session(command=agent.command, cwd=world.work)
        failing, behind = await session.prompt("fragile"), await session.prompt("/say behind")
        asked = await first(failing.events(), "permission.requested")
        await session.respond(asked.permission_id, "allow")
        assert (await behind.wait()).reason == "earlier_turn_failed"
        assert (session.state, session.last_agent_error) == ("failed", (await failing.wait()).error)

        assert [(await turn.wait()).text for turn in await session.resume()] == ["again", "behind"]
        assert (session.state, session.last_agent_error) == ("idle", None)
        assert await session.resume() == []
    original, continuation, unsent = agent.prompts()
    assert original in continuation and continuation != original
    assert unsent == "/say behind"


async def test_a_cancel_ends_the_running_turn_and_those_queued(world, opened):
    agent = world.agent()
    async with opened() as supervisor:
        session = await supervisor.create_session(command=agent.command, cwd=world.work)
        running, _ = await session.prompt("/say a\n/hang"), await session.prompt("never")
        await first(running.events(), "message.chunk")
        await session.cancel()
        await running.wait()
        assert (session.state, await session.resume()) == ("idle", [])
    assert ends(world.stored()) == [("cancelled", "user")] * 2
    assert "never" not in agent.prompts()


async def test_the_queue_goes_on_after_a_timeout_or_the_agents_own_cancel(world, opened):
    async with opened() as supervisor:
        session = await supervisor.create_session(command=world.agent().command, cwd=world.work)
        await session.prompt("/hang", timeout=0.05)
        await session.prompt("/end cancelled")
        await (await session.prompt("/end refusal")).wait()
    assert ends(world.stored()) == [
        ("cancelled", "timeout"),
        ("cancelled", "agent"),
        ("completed", "refusal"),
    ]


async def test_readers_may_break_off_and_start_anywhere(world, opened):
    async with opened() as supervisor:
        session = await supervisor.create_session(command=world.agent().command, cwd=world.work)
        turn = await session.prompt("/repeat 6000 /say {n},")
        async for _ in turn.events():
            break
        assert (await turn.wait()).text == "".join(f"{number}," for number in range(6000))
        late = session.events(after=4000)
        assert [(await anext(late)).seq for _ in range(2004)] == list(range(4001, 6005))


async def test_a_session_is_found_by_id_or_name_and_starts_no_agent(world, opened):
    agent = world.agent()
    async with opened() as supervisor:
        made = await supervisor.create_session(command=agent.command, cwd=world.work, name="café")
        assert (await supervisor.session("café")).id == made.id
        assert (await supervisor.session(made.id)).name == "café"
        assert [session.id for session in await supervisor.sessions()] == [made.id]
        with pytest.raises(NoSuchSession):
            await supervisor.session("other")
    assert agent.received() == []


async def test_bad_input_is_refused_by_name_and_changes_nothing(world, opened):
    async with opened() as supervisor:
        session = await supervisor.create_session(agent="demo", cwd=world.work, name="one")
        for options, cause in (
            ({"agent": "nobody"}, "known: claude, codex, demo"),
            ({"agent": "demo", "cwd": world.work / "gone"}, "no such folder"),
            ({"agent": "demo", "name": "one"}, "exists already"),
            ({"agent": "demo", "name": "a\nb"}, "cannot name a session"),
            ({"agent": "demo", "permissions": "maybe"}, "one of ask, reads, allow, deny"),
            ({"agent": "demo", "command": ["x"]}, "not both"),
            ({"command": "my-agent --acp"}, "must be a list"),
            ({"agent": "demo", "env": {"A": 1}}, "env.A must be text"),
        ):
            with pytest.raises(InvalidRequest, match=cause):
                await supervisor.create_session(**options)
        for prompt, options, cause in (
            (" \n", {}, "empty"),
            ("\ud83d", {}, "not valid UTF-8"),
            ("é" * (2 * 1024 * 1024 + 1), {}, "4 MiB"),
            ("x", {"timeout": 0}, "above 0"),
            ("x", {"attachments": [world.work / "gone"]}, "cannot read"),
        ):
            with pytest.raises(InvalidRequest, match=cause):
                await session.prompt(prompt, **options)
        assert len(await supervisor.sessions()) == 1
    assert world.stored() == []


async def test_a_session_queues_a_hundred_turns_and_no_more(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(command=world.agent().command, cwd=world.work)
        for _ in range(1 + 100):
            await session.prompt("/hang")
        with pytest.raises(InvalidRequest, match="100 turns queued"):
            await session.prompt("one more")


async def test_the_next_boot_continues_the_conversation_without_replaying_it(world):
    agent = world.agent()
    for prompt in ("/say first", "/recall"):
        async with kandev_trio.open_supervisor(world.home) as supervisor:
            session = next(iter(await supervisor.sessions()), None)
            session = session or await supervisor.create_session(command=agent.command)
            result = await (await session.prompt(prompt)).wait()
    assert json.loads(result.text) == ["/say first"]
    assert [event["resumed"] for event in of_type(world.stored(), "agent.started")] == [False, True]
    assert "replayed" not in json.dumps(world.stored())


async def test_a_fault_in_one_session_leaves_the_others_running(world, opened):
    async with opened() as supervisor:
        calm, doomed = [
            await supervisor.create_session(command=world.agent().command) for _ in range(2)
        ]
        waiting = await calm.prompt("/ask make")
        asked = await first(waiting.events(), "permission.requested")
        assert (await (await doomed.prompt("/exit 3")).wait()).outcome == "failed"
        await calm.respond(asked.permission_id, "allow")
        with trio.fail_after(30):
            assert (await waiting.wait()).outcome == "completed"


async def test_attachments_go_again_only_into_a_fresh_conversation(world):
    (note := world.work / "note.txt").write_text("a note")
    agent = world.agent(replies={"fragile": "/error -1 no"})
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(command=agent.command)
        await (await session.prompt("fragile", attachments=[note])).wait()
        for fresh in (False, True):
            await (await session.resume(fresh=fresh))[0].wait()
    assert [len(each["params"]["prompt"]) for each in agent.received("session/prompt")] == [2, 1, 2]
