"""The scenarios of "Do not surface backend-shutdown turn aborts as agent failures"."""

import logging

import pytest
import trio

import kandev_trio
from tests.harness import CLASSIFIER_LINE, PEER_DISCONNECTED, SUPPRESSION_LINE, ends, first, of_type

pytestmark = pytest.mark.spawned

both_routes = pytest.mark.parametrize(
    "abort", [PEER_DISCONNECTED, "/exit 1"], ids=["error answer", "process exit"]
)


async def turn_in_flight(supervisor, world, abort):
    agent = world.agent(on={"session/cancel": f"/say last words\n{abort}"})
    session = await supervisor.create_session(command=agent.command, cwd=world.work, name="work")
    turn = await session.prompt("/say working. \n/hang")
    await first(turn.events(), "message.chunk")
    return turn


@both_routes
async def test_an_abort_during_shutdown_is_not_failed_published_or_classified(world, caplog, abort):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        turn = await turn_in_flight(supervisor, world, abort)

    assert (turn.result.outcome, turn.result.reason) == ("stopped", "backend_shutdown")
    assert (turn.result.error, turn.result.text) == (None, "working. last words")
    assert of_type(world.stored(), "agent.failed") == []
    assert [(each.levelno, each.message) for each in caplog.records] == [
        (logging.WARNING, SUPPRESSION_LINE)
    ]


@both_routes
async def test_after_a_shutdown_abort_the_session_has_no_error_and_is_resumable(world, abort):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        await turn_in_flight(supervisor, world, abort)

    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.session("work")
        assert (session.state, session.last_agent_error) == ("stopped", None)
        (continuation,) = await session.resume()
        assert "prompt 2 of our conversation" in (await continuation.wait()).text
        assert session.state == "idle"


@pytest.mark.parametrize(
    ("abort", "code", "rule", "confidence"),
    [
        (PEER_DISCONNECTED, "agent_runtime_error", "phase.poststart.unknown", "low"),
        ("/exit 1", "agent_exited", "phase.exit", "high"),
    ],
)
async def test_a_genuine_error_is_failed_published_and_classified_and_stays_so(
    world, caplog, abort, code, rule, confidence
):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(command=world.agent().command, name="work")
        result = await (await session.prompt(abort)).wait()

    assert (result.outcome, result.reason) == ("failed", code)
    assert (result.error.rule, result.error.confidence) == (rule, confidence)
    assert len(of_type(world.stored(), "agent.failed")) == 1
    assert f"{CLASSIFIER_LINE} routing_code={code} classifier_rule={rule}" in caplog.text
    assert SUPPRESSION_LINE not in caplog.text
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.session("work")
        assert (session.state, session.last_agent_error) == ("failed", result.error)


@both_routes
async def test_every_waiter_unblocks_on_a_shutdown_abort(world, abort):
    outcomes = []

    async def wait_for(turn):
        outcomes.append((await turn.wait()).outcome)

    async with kandev_trio.open_supervisor(world.home) as supervisor:
        running = await turn_in_flight(supervisor, world, abort)
        queued = await (await supervisor.session("work")).prompt("never sent")
        async with trio.open_nursery() as waiters:
            for turn in (running, running, queued):
                waiters.start_soon(wait_for, turn)
            supervisor.begin_shutdown()
    assert outcomes == ["stopped"] * 3


async def test_begin_shutdown_refuses_prompts_at_once_and_leaves_the_body_running(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        turn = await turn_in_flight(supervisor, world, "/end cancelled")
        session = await supervisor.session("work")
        supervisor.begin_shutdown()
        assert supervisor.is_shutting_down
        with pytest.raises(kandev_trio.Unavailable, match="shutting down"):
            await session.prompt("too late")
        read = [event.type async for event in session.events()]
        assert turn.done.is_set()
    assert read == [event["type"] for event in world.stored()]
    assert read[-2:] == ["turn.ended", "agent.stopped"]


async def test_a_cancel_that_came_before_shutdown_stays_a_cancel(world):
    async with kandev_trio.open_supervisor(world.home, grace=0.5) as supervisor:
        await turn_in_flight(supervisor, world, "/freeze")
        await (await supervisor.session("work")).cancel()
    assert ends(world.stored()) == [("cancelled", "user")]


async def test_an_idle_agent_that_dies_is_reported_and_its_session_stays_idle(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(command=world.agent().command)
        await session.prompt("/end\n/exit 9")
        failed = await first(session.events(), "agent.failed")
        assert (failed.turn_id, failed.error.code) == (None, "agent_exited")
        assert (session.state, session.last_agent_error) == ("idle", None)
