"""Turns on another machine, and what becomes of them when it or the link to it fails."""

import os
import signal

import pytest
import trio.testing

from kandev_trio import open_supervisor
from tests.backend.machines import DONE, Far
from tests.harness import COMMAND, ends, eventually, is_alive, make_repository, of_type, said

GAP = ["agent.detached", "agent.attached"]


def gap_in(events):
    return [event["type"] for event in events if event["type"] in GAP]


async def test_an_agent_gets_the_machines_environment_and_rules_are_about_its_folders(world):
    far = Far(world, pass_env=["KEY"])
    (far.user / "project").mkdir()
    await far.serve()
    env = {"KEY": "k3y", "OTHER": "no"}
    await far.create(cwd="~/project", env=env, permissions="deny", allow=["edit(src/**)"])
    edit = '{"kind": "edit", "title": "e", "locations": [{"path": "src/a"}]}'
    steps = ["/env KEY", "/env OTHER", "/env THERE", "/env PWD", f"/ask {edit}"]
    ended = await far.run("\n".join(steps), until='test "$THERE$KEY" = yesk3y')
    assert ended["text"].split("\n")[:-1] == [
        *("KEY=k3y", "OTHER=None", "THERE=yes", f"PWD={far.user}/project", "permission: allow")
    ]
    assert (ended["session"]["machine"], ended["turn"]["check_passed"]) == ("far", True)
    assert not any("k3y" in " ".join(each.cmdline()) for each in far.processes())
    assert of_type(await far.finish(), "agent.started")[0]["host"]


async def test_a_broken_link_costs_nothing_within_the_lease(world):
    far = Far(world)
    await far.begin("/repeat 2000 /say {n},", f"/touch {world.folder}/mark")
    far.cut()
    await far.stores("agent.detached")
    far.gate.touch()
    await eventually((world.folder / "mark").exists)
    far.mend()
    events = await far.finish()
    assert (ends(events), gap_in(events)) == ([DONE], GAP)
    assert said(events) == "a" + "".join(f"{n}," for n in range(2000))


async def test_a_machine_that_stays_away_is_lost_and_is_retried_when_it_is_back(world):
    far = Far(world, keep_turns="1s")
    await far.begin(retry_for=60)
    first = (await far.stores("agent.started"))["pid"]
    far.cut()
    lost, unreached = await far.stores("turn.ended"), await far.stores("turn.ended", 2)
    assert (lost["reason"], unreached["reason"]) == ("machine_lost", "machine_unreachable")
    assert "no route to far" in unreached["error"]["message"] and not is_alive(first)
    far.mend()
    assert ends(await far.finish())[-1] == DONE


async def test_turns_that_finish_in_a_long_cut_keep_their_answers_and_are_not_sent_again(world):
    """The first contact is for `retried`, and must not cost `s` its answer."""
    make_repository(world.work)
    far = Far(world, keep_turns="3s")
    await far.serve()
    prompt = f"/say a\n/await {far.gate}\n/touch made\n/say b"
    for name, options in (("s", {}), ("retried", {"retry_for": 120})):
        await far.create(name, worktree=True, **options)
        queued = await far.act("session.prompt", name, prompt=prompt, until="test -e made")
    await eventually(lambda: said(world.stored("s")) and said(world.stored("retried")))
    far.cut()
    far.gate.touch()
    await far.stores("turn.ended")
    far.mend()
    retried = await far.act("turn.wait", "retried", turn_id=queued["turn_id"], chain=True)
    assert said(world.stored("s")) == "ab"
    (turn,) = (await far.act("session.resume"))["turns"]
    resumed = await far.act("turn.wait", turn_id=turn["id"], chain=True)
    await far.finish()
    for name, ended in (("s", resumed), ("retried", retried)):
        assert (ended["text"], ended["turn"]["check_passed"]) == ("b", True)
        assert ended["session"]["work"]["status"] == "passed"
        events = world.stored(name)
        assert (said(events), len(of_type(events, "agent.started"))) == ("ab", 1)
        assert (ends(events)[0], ends(events)[-1]) == (("failed", "machine_lost"), DONE)


@pytest.mark.parametrize("is_noticed", [True, False])
async def test_a_turn_that_finishes_in_a_cut_keeps_its_answer_over_a_shutdown(world, is_noticed):
    far, made = Far(world), world.work / "made"
    await far.begin("/say b", f"/touch {made}")
    if is_noticed:
        far.cut()
        await far.stores("agent.detached")
    else:
        far.cut(signal.SIGSTOP)
    far.gate.touch()
    await eventually(made.exists)
    await far.daemon.act("system.shutdown")
    await far.daemon.finished()
    far.mend()
    await far.serve()
    await eventually(lambda: not far.processes("kandev_trio.agentctl"))
    await far.act("session.resume")
    events = await far.finish()
    assert (said(events), len(of_type(events, "agent.started"))) == ("ab", 1)
    assert ends(events) == [("stopped", "backend_shutdown"), DONE]


@pytest.mark.parametrize(
    ("how", "end"),
    [
        (signal.SIGKILL, ("failed", "machine_lost")),
        (signal.SIGTERM, ("stopped", "machine_shutdown")),
    ],
)
async def test_the_end_of_its_agentctl_ends_its_turns_and_leaves_nothing(world, how, end):
    far = Far(world)
    far.gate.touch()
    await far.begin("/spawn setsid", "/hang")
    child = int((await far.stores("message.chunk", 2))["text"].removeprefix("pid="))
    far.signal_agentctl(how)
    await far.act("session.wait")
    assert not is_alive(child)
    assert (await far.daemon.act("system.status"))["runtime"]["status"] == "available"
    await far.act("session.resume")
    assert ends(await far.finish()) == [end, DONE]


async def test_a_cancel_does_not_wait_for_the_link_and_the_stop_is_owed(world):
    far = Far(world)
    await far.begin()
    agent = (await far.stores("agent.started"))["pid"]
    far.cut()
    await far.stores("agent.detached")
    await far.act("session.cancel")
    await far.stores("agent.stopped")
    assert (await far.act("session.report"))["agent_may_work_until"] and is_alive(agent)
    assert "Any agents there may work on" in (await world.cli("shutdown")).err
    await far.daemon.finished()
    far.mend()
    await far.serve()
    await eventually(lambda: not (far.processes() or list(world.home.glob("machines/*"))))
    assert (await far.act("session.report"))["agent_may_work_until"] is None
    assert ends(await far.finish()) == [("cancelled", "user")]


@pytest.mark.parametrize("gap", ["crash", "reload"])
async def test_a_turn_and_its_queue_outlive_the_daemon(world, gap):
    far = Far(world)
    await far.begin("/say b")
    await far.act("session.prompt", prompt="/say c")
    if gap == "crash":
        await far.daemon.stop(signal.SIGKILL)
        assert "2 turns are kept" in (await world.cli("status")).err
        await far.serve()
    else:
        assert (await world.cli("reload")).status == 0
    far.gate.touch()
    events = await far.finish()
    assert (ends(events), said(events), gap_in(events)) == ([DONE, DONE], "abc", GAP)


@pytest.mark.parametrize(("finishes", "end"), [(True, DONE), (False, ("stopped", "lease_expired"))])
async def test_a_daemon_that_comes_after_the_lease_learns_how_it_went(world, finishes, end):
    far = Far(world, keep_turns="2s")
    await far.begin("/say b")
    await far.daemon.stop(signal.SIGKILL)
    if finishes:
        far.gate.touch()
    await eventually(lambda: not far.processes())
    await far.serve()
    events = await far.finish()
    assert (ends(events), said(events)) == ([end], "a" + "b" * finishes)


async def test_shutdown_in_the_gap_stops_a_machines_agents(world):
    far = Far(world)
    await far.begin()
    await far.daemon.stop(signal.SIGKILL)
    told = (await world.cli("shutdown")).err
    assert "have been stopped" in told and "Warning" not in told
    await eventually(lambda: not far.processes())
    assert ends(world.stored()) == [("stopped", "backend_shutdown")]
    assert list(world.home.glob("machines/*")) == []


async def test_a_prompt_just_after_a_cancel_gets_the_runtime_that_is_still_starting(world):
    far = Far(world, program=["sh", "-c", 'sleep 0.5; exec "$@"', "slow", COMMAND])
    async with open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(
            command=far.agent.command, cwd=world.work, machine="far"
        )
        await session.prompt("/say never")
        await eventually(lambda: list(world.home.glob("machines/*")))
        runtimes = list(world.home.glob("machines/*"))
        await session.cancel()
        await trio.testing.wait_all_tasks_blocked()
        result = await session.run("/say a")
        assert (result.outcome, result.reason) == DONE
        assert list(world.home.glob("machines/*")) == runtimes


async def test_a_machine_has_slots_of_its_own(world):
    far = Far(world, max_running_turns=1)
    await far.begin()
    await far.create("second")
    queued = await far.act("session.prompt", "second", prompt="/say b")
    await far.daemon.act("session.create", name="here", agent="demo", cwd=str(world.work))
    assert queued["session"]["waiting"] and (await far.run("/say c", "here"))["text"] == "c"
    assert (await far.daemon.act("machine.list"))["machines"][0]["running_sessions"] == 1
    far.gate.touch()
    assert ends(await far.finish("second")) == [DONE]


async def test_faults_of_the_set_up_are_told_plainly(world):
    far = Far(world)
    await far.serve()
    cases = [
        ({}, {"cwd": "/no/such"}, "start_failed", "no such folder: /no/such"),
        ({}, {"command": ["no-agent"]}, "agent_not_found", "far: command not found: no-agent"),
        ({"program": "no-trio"}, {}, "machine_unreachable", "no-trio was not found there"),
        ({"command": ["no-door"]}, {}, "machine_unreachable", "cannot run no-door"),
        ({"folder": "/dev/null/x"}, {}, "start_failed", "cannot use /dev/null/x as `folder`"),
    ]
    for number, (table, options, code, words) in enumerate(cases):
        far.configure(**table)
        await far.create(f"s{number}", retry_for=600, **options)
        error = (await far.run("hello", f"s{number}"))["turn"]["error"]
        assert (error["code"], words in error["message"]) == (code, True), error
    await far.finish("s0", hosts=2)  # The runtime for the first cases lingers beside the last.


@pytest.mark.linux("unshare")
async def test_a_check_names_the_agents_there_and_sees_what_survives_a_log_out(world):
    far = Far(world)
    await far.serve()
    report = await far.daemon.act("machine.check", machine="far")
    assert [each["name"] for each in report["agents"] if each["path"]] == ["demo"]
    assert (report["outlives_logout"], report["folder"]) == (True, str(far.folder))
    far.configure(
        command=["unshare", "-rpf", "--kill-child", "--mount-proc"], folder=str(far.folder)
    )
    assert (await far.daemon.act("machine.check", machine="far"))["outlives_logout"] is False
    far.configure(program="no-trio")
    report = await far.daemon.act("machine.check", machine="far")
    assert report["error"]["code"] == "machine_unreachable"
    far.configure()
    assert (await far.daemon.act("machine.check", machine="far"))["error"] is None
    await far.finish(None)


async def test_a_cancel_just_after_a_silent_cut_warns_of_the_agent_too(world):
    far = Far(world)
    await far.begin()
    (far.user / "shut").touch()
    for relay in far.processes("kandev_trio.agentctl.relay"):
        relay.suspend()
    await far.act("session.cancel")
    await far.stores("agent.stopped")
    assert (await far.act("session.report"))["agent_may_work_until"]
    far.mend()
    await far.run("/say back")
    assert ends(await far.finish()) == [("cancelled", "user"), DONE]


async def test_a_machine_whose_sweeps_fail_does_not_end_the_daemon(world):
    far = Far(world)
    (far.user / "sitecustomize.py").write_text(
        "from kandev_trio.agentctl import machine\nmachine.sweep = None"
    )
    far.configure(program=["env", f"PYTHONPATH={far.user}", COMMAND], keep_turns=1)
    await far.begin()
    far.signal_agentctl()
    assert (await far.stores("turn.ended"))["reason"] == "machine_lost"
    assert (await far.run("/say b"))["turn"]["reason"] == "start_failed"
    assert (await far.daemon.stop()).status == 0
    await eventually(lambda: not far.processes())


async def test_a_slurm_job_that_has_failed_is_noticed(world, monkeypatch):
    """With stand-ins for Slurm's programs. The lab has the real ones."""
    programs, name = world.folder / "bin", world.folder / "job"
    programs.mkdir()
    scripts = {
        "sbatch": f"""printf '%s\\n' "$@" | sed -n 's/^--job-name=//p' >{name}; echo 7""",
        "squeue": f"""[ ! -s {name} ] || echo "7|FAILED|256|$(cat {name})|None" """,
        "scancel": "true",
        "srun": "false",
    }
    for program, script in scripts.items():
        (programs / program).write_text(f"#!/bin/sh\n{script}\n")
        (programs / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    world.configure("[machines.far]\nslurm = []\n")
    async with open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(agent="demo", machine="far", cwd="/")
        result = await session.run("hello")

    assert result.outcome == "failed"
    assert "FAILED" in result.error.message
