"""A program is told what is unsent or replaced, and can repeat a request safely."""

import os

import kandev_trio
from tests.harness import Api, first, of_type


async def test_a_repeated_prompt_gets_the_first_answer_also_after_a_restart(world):
    agent = world.agent()
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(command=agent.command, name="a")
        await first((await session.prompt("/hang")).events(), "turn.started")
        unsent = await session.prompt("never sent")
    answers = []
    for _ in range(2):
        async with kandev_trio.open_supervisor(world.home, serve_port=0):
            api = Api(world.home)
            for _ in range(2):
                sent = await api.act("session.prompt", session_id="a", prompt="hi", request_id="r")
                answers.append((sent["turn_id"], [turn["id"] for turn in sent["unsent"]]))
            await api.act("session.wait", session_id="a")
    assert answers == [(answers[0][0], [unsent.id])] * 4
    assert agent.prompts().count("hi") == 1


async def test_a_new_prompt_names_the_earlier_ones_that_are_unsent_and_drops_none(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(agent="demo")
        await session.prompt("/error -1 no")
        await (await session.prompt("x" * 501)).wait()
        (named,) = session.info.unsent
        turn = await session.prompt("/say a")
        assert turn.unsent == (named,)
        assert named.prompt_truncated
        await turn.wait()
        assert session.info.attention == "unfinished"
        await session.cancel()
        assert session.info.unsent == (await session.prompt("/say b")).unsent == ()


async def test_an_interruption_gives_the_follow_up_whose_result_has_the_chains_check(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(agent="demo")
        wrong = await session.prompt("/hang", until="true")
        await first(wrong.events(), "turn.started")
        result = await session.run("/say right", interrupt=True)
        assert (await first(wrong.events(), "turn.ended")).reason == "feedback"
        assert wrong.result == result
        assert result.text == "right"
        assert result.check_passed


async def test_an_environment_is_given_again_or_its_loss_is_told(world, monkeypatch):
    monkeypatch.setenv("SECRET", "the supervisor's")
    narrow = {"HOME": os.environ["HOME"]}
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        await supervisor.create_session(command=world.agent().command, name="a", env=narrow)
    for env, notices in [(narrow, []), (None, ["environment_lost"])]:
        async with kandev_trio.open_supervisor(world.home) as supervisor:
            session = await supervisor.session("a", env=env)
            seen = (await (await session.prompt("/env SECRET")).wait()).text
            assert ("supervisor's" in seen) == (env is None)
            assert [each["code"] for each in of_type(world.stored(), "agent.notice")] == notices
            await supervisor.session("a", env=narrow)
            assert (await (await session.prompt("/env SECRET")).wait()).text == "SECRET=None\n"


async def test_remove_works_straight_after_cancel(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(agent="demo")
        turn = await session.prompt("/hang")
        await first(turn.events(), "turn.started")
        await session.cancel()
        await session.remove()
        assert turn.result.outcome == "cancelled"
        assert await supervisor.sessions() == []
