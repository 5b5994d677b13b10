"""What keeps work going, and the machine in shape, while nobody watches."""

import psutil

import kandev_trio
from kandev_trio.api.local import LocalPort
from kandev_trio.backend.boot import BootOptions
from kandev_trio.supervisor import open_boot
from kandev_trio.support.home import Home
from kandev_trio.support.shutdown import Shutdown
from tests.harness import eventually, first, is_alive, of_type


async def test_turns_beyond_the_cap_wait_and_the_oldest_prompt_goes_first(world):
    world.configure("max_running_turns = 1")
    agent = world.agent()
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        a, b, c = [await supervisor.create_session(command=agent.command) for _ in range(3)]
        prompts = ["/ask gate", "/say 1", "/say 2", "/say 3", "/say 4"]
        turns = [
            await each.prompt(text) for each, text in zip((a, b, a, c, b), prompts, strict=True)
        ]
        asked = await first(turns[0].events(), "permission.requested")
        assert [each.info.waiting for each in (a, b, c)] == [False, True, True]
        assert b.state == "running"
        assert len(agent.received("initialize")) == 1
        await a.respond(asked.permission_id, "allow")
        await turns[-1].wait()
    assert agent.prompts() == prompts


async def test_a_waiting_turn_can_be_cancelled_or_timed_without_taking_a_slot(world):
    world.configure("max_running_turns = 1")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        a, b, c = [await supervisor.create_session(agent="demo") for _ in range(3)]
        _, cancelled, last = [await each.prompt("/hang") for each in (a, b, c)]
        await b.cancel()
        assert (await cancelled.wait()).outcome == "cancelled"
        assert c.info.waiting
        await a.cancel()
        await first(last.events(), "turn.started")


async def test_an_idle_agent_is_stopped_and_the_next_prompt_brings_it_back(world):
    world.configure("idle_agent_timeout = 0.05")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        forgetful = await supervisor.create_session(
            command=world.agent(capabilities={}).command, name="forgetful"
        )
        await (await forgetful.prompt("/say a")).wait()
        session = await supervisor.create_session(command=world.agent().command)
        started = await first((await session.prompt("/say a")).events(), "agent.started")
        await first(session.events(), "agent.stopped", reason="idle")
        assert session.state == "idle"
        assert not (is_alive(started.pid))
        # One that cannot load its conversation again is kept, since stopping it would lose that.
        assert of_type(world.stored("forgetful"), "agent.stopped") == []
        for each in (session, forgetful):
            assert (await (await each.prompt("/recall")).wait()).text == '["/say a"]'


async def boot_resuming(home, work):
    """A boot as `serve --resume-stopped` makes it, without the cost of a daemon."""
    folder = Home(home)
    async with (
        folder.hold(serves_api=False),
        open_boot(
            BootOptions(folder, folder.read_config(), resume_stopped=True), Shutdown(1)
        ) as boot,
    ):
        return await work(kandev_trio.Supervisor(LocalPort(boot)))


async def test_only_what_the_supervisors_own_end_interrupted_resumes_by_itself(world):
    agent = world.agent()
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        sessions = {}
        for name in ("stopped", "failed", "cancelled", "cancelled late", "cancelled later"):
            sessions[name] = await supervisor.create_session(command=agent.command, name=name)
            turn = await sessions[name].prompt("/error -1 no" if name == "failed" else "/hang")
            await sessions[name].prompt(f"/say behind {name}")
            await first(turn.events(), "turn.ended" if name == "failed" else "turn.started")
        await sessions["cancelled"].cancel()
        supervisor.begin_shutdown()
        await sessions["cancelled late"].cancel()
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        await (await supervisor.session("cancelled later")).cancel()

    async def look(supervisor):
        running = [each for each in await supervisor.sessions() if each.state == "running"]
        await first(running[0].events(), "message.chunk", text="behind stopped")
        return [each.name for each in running]

    assert await boot_resuming(world.home, look) == ["stopped"]


async def test_a_turn_that_brings_the_runtime_down_each_time_is_given_up(world, monkeypatch):
    monkeypatch.setattr("kandev_trio.session.chains.MOST_RESUMES_AFTER_CRASHES", 2)
    agent = world.agent(replies={"poison": "/hang"})

    async def crash_if_running(supervisor):
        session = next(iter(await supervisor.sessions()), None)
        if session is None:
            session = await supervisor.create_session(command=agent.command)
            for prompt in ("poison", "/say behind"):
                await session.prompt(prompt)
        if session.state != "running":
            return False
        delivered = len(agent.prompts())
        started = await first(session.events(session.last_seq), "agent.started")
        await eventually(lambda: len(agent.prompts()) > delivered)
        psutil.Process(started.pid).parent().kill()
        await supervisor.wait_runtime_unavailable()
        await first(session.events(started.seq), "agent.stopped")
        return True

    assert [await boot_resuming(world.home, crash_if_running) for _ in range(4)] == [True] * 3 + [
        False
    ]
    original, *continuations = agent.prompts()
    assert original == "poison"
    assert len(set(continuations)) == 1
