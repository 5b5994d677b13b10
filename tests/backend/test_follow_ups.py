"""Retries and checks, with real processes and a real store."""

import itertools
import os
from datetime import datetime

import pytest
import trio

import kandev_trio
from kandev_trio.backend import scheduling
from kandev_trio.session import chains
from tests.harness import assert_well_formed, ends, eventually, first, is_alive, of_type

RECOVERS = {"was interrupted": "/say done", "its check": "/say fixed"}
LIMITED = "/error 429 Too many requests"
LEAVES_A_CHILD = "(setsid sleep 600 & echo $! > child); "


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(chains, "_FIRST_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(scheduling, "RETRY_SPACING_SECONDS", 0.3)


async def child_of_check(world):
    file = world.work / "child"
    return int(await eventually(lambda: file.exists() and file.read_text().strip()))


async def test_the_retries_of_one_agent_start_apart(world, quick_retries):
    world.configure("retry_for = 60", one=world.agent(replies=RECOVERS))
    async with (
        kandev_trio.open_supervisor(world.home) as supervisor,
        trio.open_nursery() as nursery,
    ):
        for _ in range(3):
            nursery.start_soon((await supervisor.create_session(agent="one")).run, LIMITED)
    events = world.stored()
    assert ends(events) == [("failed", "rate_limited"), ("completed", "end_turn")] * 3
    retries = {event["turn_id"] for event in of_type(events, "retry.scheduled")}
    starts = sorted(
        datetime.fromisoformat(event["at"]).timestamp()
        for event in of_type(events, "turn.started")
        if event["turn_id"] in retries
    )
    assert min(later - earlier for earlier, later in itertools.pairwise(starts)) >= 0.3


async def test_a_waiting_retry_holds_no_slot_and_keeps_its_place_and_files_over_a_restart(
    world, monkeypatch
):
    monkeypatch.setattr(chains, "_FIRST_DELAY_SECONDS", 100)
    (brief := world.work / "brief.md").write_text("the brief")
    agent = world.agent(replies=RECOVERS)
    world.configure("max_running_turns = 1", one=agent)
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(agent="one", name="a", retry_for=1000)
        failed = await session.prompt(LIMITED, attachments=[brief])
        behind = await session.prompt("/say behind")
        await first(failed.events(), "turn.ended")
        assert (await (await supervisor.create_session(agent="demo")).run("/say b")).text == "b"
        assert session.info.retry_at and session.last_turn.id == behind.id
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.session("a")
        assert (session.state, session.last_turn.id) == ("stopped", behind.id)
        assert [(await turn.wait()).text for turn in await session.resume(fresh=True)] == [
            "done",
            "behind",
        ]
    assert "the brief" in str(agent.received("session/prompt")[1])
    assert_well_formed(world.stored("a"))


@pytest.mark.linux("setsid")
async def test_a_check_runs_as_the_agent_would_and_leaves_nothing(world):
    agent = world.agent(replies=RECOVERS)
    check = LEAVES_A_CHILD + 'seq 99999; echo "$WHO" >&2; test -e seen || ! touch seen'
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        env = os.environ | {"WHO": "the client"}
        session = await supervisor.create_session(command=agent.command, cwd=world.work, env=env)
        result = await session.run("/say first", until=check)
        assert (result.reason, result.text) == ("end_turn", "fixed")
        assert not is_alive(await child_of_check(world))
    failed, passed = of_type(world.stored(), "check.ended")
    assert (failed["exit_status"], passed["exit_status"], len(failed["output"])) == (1, 0, 65536)
    assert failed["output"].endswith("99999\nthe client\n")
    assert failed["output"] in agent.prompts()[1]


@pytest.mark.parametrize(
    ("how", "end"),
    [
        ("cancel", ("cancelled", "user")),
        ("shutdown", ("stopped", "backend_shutdown")),
        ("check_timeout", ("completed", "check_failed")),
    ],
)
@pytest.mark.linux("setsid")
async def test_a_check_is_supervised_like_an_agent(world, how, end):
    world.configure("check_timeout = 0.2" if how == "check_timeout" else "")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(agent="demo", cwd=world.work)
        until = "trap '' TERM; sleep 600"
        if how != "check_timeout":
            until = LEAVES_A_CHILD + until
        turn = await session.prompt("/say a", until=until, max_attempts=1)
        await first(turn.events(), "check.started")
        child = await child_of_check(world) if how != "check_timeout" else None
        if how == "cancel":
            await session.cancel()
        if how != "shutdown":
            await turn.wait()
            assert not (child and is_alive(child))
    assert (ends(world.stored()), world.processes()) == ([end], [])
    assert of_type(world.stored(), "check.ended")[0]["exit_status"] is None
    assert_well_formed(world.stored())


async def test_a_check_that_never_passed_is_still_that_after_a_restart(world):
    agent = world.agent(replies=RECOVERS)
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(command=agent.command, cwd=world.work, name="a")
        await session.run("/say a", until="test -e fixed", max_attempts=2)
        last = session.last_turn
    (world.work / "fixed").touch()
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.session("a")
        assert (session.info.attention, session.last_turn) == ("check_failed", last)
        assert [(await turn.wait()).reason for turn in await session.resume()] == ["end_turn"]
        assert (session.info.attention, len(agent.prompts())) == (None, 2)
