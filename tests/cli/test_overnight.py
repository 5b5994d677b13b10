"""Five agents at six in the evening, a deploy at two, a crash later, and the morning after."""

import json
import os
import signal

from kandev_trio.testing import ScriptedAgent
from tests.harness import assert_well_formed, eventually, make_repository, of_type

NAMES = [f"job{number}" for number in range(5)]
FLAGS = ("--resume-stopped", "--restart", "auto", "--grace", 1)
# The first attempts at two of the prompts never end, so that they fill both slots at the deploy.
STUCK = ("job1", "job3")
SCRIPTS = {
    "interrupted": "/say finished after all",
    "job1 step1": "/spawn setsid\n/hang",
    "job3 step0": "/spawn setsid\n/hang",
    "job4 step2": "/ask make deploy",
    "step": "/say finished",
}


async def test_every_prompt_is_carried_out_once_and_in_order(world):
    make_repository(world.work)

    def rescript(name, replies):
        return ScriptedAgent(world.folder / name, replies=replies)

    agents = {name: rescript(name, SCRIPTS) for name in NAMES}
    hook = ["sh", "-c", f"cat >> {world.folder}/told"]
    settings = "autostart = false\nmax_running_turns = 2\npermission_timeout = 0.2\n"
    world.configure(f"{settings}notify_command = {json.dumps(hook)}", **agents)

    async def queue(name):
        for step in range(3):
            flags = ("-s", name, "--agent", name, "--worktree", "--detach")
            assert (await world.cli("run", *flags, f"{name} step{step}")).status == 0

    daemon = await world.serve(*FLAGS)
    for name in NAMES:
        await queue(name)
    await eventually(lambda: [len(agents[name].prompts()) for name in STUCK] == [2, 1])
    assert (await world.cli("ls")).out.count("waiting") == 1
    assert (await daemon.stop()).status == 0

    for name in STUCK:
        rescript(name, {"interrupted": "/spawn setsid\n/hang"})
    daemon = await world.serve(*FLAGS)
    await eventually(lambda: all("interrupted" in agents[name].prompts()[-1] for name in STUCK))
    for name in STUCK:
        rescript(name, SCRIPTS)
    os.kill(daemon.agentctl.pid, signal.SIGKILL)
    await eventually(lambda: daemon.log.count("serving") == 2)
    for name in NAMES:
        await daemon.act("session.wait", session_id=name)
    listed = (await world.cli("ls", "--format", "json")).json
    await daemon.stop()

    assert {each["state"] for each in listed} == {"idle"}
    assert len({each["cwd"] for each in listed}) == 5
    for name, agent in agents.items():
        originals = [prompt for prompt in agent.prompts() if "interrupted" not in prompt]
        assert originals == [f"{name} step{step}" for step in range(3)]
        events = world.stored(name)
        assert [end["outcome"] for end in of_type(events, "turn.ended")].count("completed") == 3
        assert_well_formed(events)
    assert {each["name"] for each in listed if each["missed_permissions"]} == {"job4"}
    told = [json.loads(line) for line in (world.folder / "told").read_text().splitlines()]
    assert {event["type"] for event in told} == {
        *("turn.ended", "permission.requested", "system.agent_runtime.status_changed")
    }
    assert of_type(world.stored("job4"), "permission.resolved")[-1]["by"] == "timeout"
    assert world.processes() == []
