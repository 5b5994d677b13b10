"""A conversation is left only when nothing would be lost, or when the person says so."""

import kandev_trio
from tests.harness import ends, of_type

LOST = {"session/load": "/error -32002 Resource not found"}


async def test_a_first_prompt_that_was_refused_goes_whole_to_a_new_conversation(world):
    (brief := world.work / "brief.md").write_text("the brief")
    agent = world.agent(on=LOST)
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(command=agent.command)
        await (await session.prompt("/error -32000 log in", attachments=[brief])).wait()
        refused_in = session.info.conversation_id
        await (await session.resume())[0].wait()
        assert session.info.conversation_id != refused_in
    first, second = (each["params"]["prompt"] for each in agent.received("session/prompt"))
    assert first == second and len(first) == 2
    assert [each["code"] for each in of_type(world.stored(), "agent.notice")] == [
        "new_conversation"
    ]


async def test_resume_fresh_leaves_a_conversation_though_nothing_was_interrupted(world):
    world.configure(lost=world.agent(on={"session/load": "/result {}"}))
    await world.cli("run", "-s", "a", "--agent", "lost", "/end refusal")
    fresh = await world.cli("resume", "a", "--fresh")
    assert (fresh.status, "new conversation" in fresh.err) == (0, True)
    assert (await world.cli("run", "-s", "a", "--format", "quiet", "/recall")).out == "[]\n"
    assert ends(world.stored()) == [("completed", "refusal"), ("completed", "end_turn")]
    report = (await world.cli("show", "a", "--format", "json")).json
    assert report["session"]["conversation_id"] in (await world.cli("show", "a")).out
