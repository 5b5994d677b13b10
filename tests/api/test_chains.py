"""A `Turn` stands for its whole chain, and a program that starts over finds it again."""

import dataclasses
import os

import pytest
import trio

import kandev_trio
from tests.harness import make_repository

SAY = '/say {"summary": "s"}'


@dataclasses.dataclass
class Answer:
    summary: str


async def causes(turn):
    return [event.cause async for event in turn.events() if event.type == "turn.queued"]


async def until_it_speaks(turn):
    async for event in turn.events():
        if event.type == "message.chunk":
            return


async def test_a_turn_covers_its_follow_ups_and_its_merge_and_no_other_prompt(world):
    make_repository(world.work)
    agent = world.agent(follow_ups={"check": f"/write done yes\n{SAY}"})
    async with (
        kandev_trio.open_supervisor(serve_port=0) as supervisor,
        kandev_trio.connect() as client,
    ):
        session = await supervisor.create_session(
            command=agent.command, cwd=world.work, worktree=True, auto_merge=True
        )
        assert await session.result() is None
        asked = {"until": "test -e done", "output": Answer, "request_id": "job"}
        turn = await session.prompt('/say {"summary": "first"}', **asked)
        assert await session.result() is None
        repeat = await (await client.session(session.id)).prompt("again", **asked)
        for each in (turn, repeat):
            assert await causes(each) == ["prompt", "check", "merge"]
            assert each.result.output == Answer("s")
            assert each.result.check_passed
        assert (world.work / "done").exists()
        assert await session.result(Answer) == turn.result == repeat.result

        await session.run("/say later")
        assert await causes(turn) == ["prompt", "check", "merge"]
        assert (await session.result()).text == "later"
        history = [event.seq async for event in session.events(2, follow=False)]
        assert history == list(range(3, len(history) + 3))
        assert len(history) > 10


async def test_a_merge_that_fails_for_good_is_a_result_with_the_answer(world):
    make_repository(world.work)
    hook = world.work / ".git/hooks/pre-commit"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text("#!/bin/sh\nexit 1\n")
    hook.chmod(0o755)
    agent = world.agent(follow_ups={"fix": "/say I tried"})
    async with kandev_trio.open_supervisor() as supervisor:
        session = await supervisor.create_session(
            command=agent.command, cwd=world.work, worktree=True, auto_merge=True
        )
        result = await session.run(
            f"/write a b\n{SAY}", until="true", output=Answer, max_attempts=2
        )
        assert result.outcome == "completed"
        assert result.reason == "merge_failed"
        assert result.output == Answer("s")
        assert await session.result(Answer) == result


@pytest.mark.parametrize("lacking", ["tools", "env"])
async def test_a_program_that_starts_over_gets_its_chain_once_it_has_given_all_again(
    world, lacking
):
    def tool() -> None: ...

    agent = world.agent(follow_ups={"check": "/say up\n/hang", "resume": SAY})
    given = {"tools": [tool], "env": dict(os.environ)}
    made = {"command": agent.command, "name": "s", "request_id": "s"}
    async with kandev_trio.open_supervisor() as supervisor:
        session = await supervisor.create_session(**made, **given)
        first = await session.prompt("/end", output=Answer, request_id="job")
        await until_it_speaks(first)
    assert first.result.outcome == "stopped"

    async with kandev_trio.open_supervisor(resume_stopped=True) as supervisor:
        session = await supervisor.create_session(**made, **given | {lacking: None})
        assert await session.result() == first.result
        await supervisor.session("s", **{lacking: given[lacking]})
        turn = await session.prompt("/end", output=Answer, request_id="job")
        assert turn.id == first.id
        assert await causes(turn) == ["prompt", "check", "resume"]
        assert turn.result.output == Answer("s")
        assert await session.result(Answer) == turn.result


async def test_interruptions_that_share_a_follow_up_can_each_be_repeated(world):
    ids = []

    async def interrupt(request_id):
        own = await supervisor.session(session.id)
        ids.append((await own.prompt("/say x", interrupt=True, request_id=request_id)).id)

    async with kandev_trio.open_supervisor() as supervisor:
        session = await supervisor.create_session(command=world.agent().command)
        await until_it_speaks(await session.prompt("/say up\n/hang"))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(interrupt, "a")
            nursery.start_soon(interrupt, "b")
        await session.wait()
        await interrupt("a")
        await interrupt("b")
    assert set(ids[2:]) == set(ids[:2])
