"""Agents as jobs of a real Slurm, which has four CPUs."""

import json
import os
import shutil
import signal
import time

import psutil
import pytest

from tests.backend.machines import DONE
from tests.cluster import lab
from tests.cluster.lab import LAB, Box, jobs, patiently
from tests.harness import ends, git, make_repository, of_type, said

pytestmark = pytest.mark.cluster

HALTED = ("stopped", "machine_shutdown")
CANCELLED = ("cancelled", "user")
WHOLE_NODE = ["--nodelist=box1", "--cpus-per-task=2"]
"""So that a second job has to wait."""


def watch(world, program, then):
    """An environment in which the real program runs, and then this line of shell."""
    (folder := world.folder / "bin").mkdir()
    (folder / program).write_text(f'#!/bin/sh\n{shutil.which(program)} "$@" || exit\n{then}\n')
    (folder / program).chmod(0o755)
    return {"PATH": f"{folder}:{os.environ['PATH']}"}


async def one_running_and_one_pending(slurm, **options):
    slurm.configure(slurm=WHOLE_NODE)
    await slurm.begin(**options)
    await slurm.start("second")
    await slurm.queued(1)
    return jobs("RUNNING"), jobs("PENDING")


async def test_more_sessions_than_cpus_queue_and_one_squeue_serves_all(world, slurm):
    names, looks = [f"s{n}" for n in range(6)], world.folder / "looks"
    slurm.configure("start_timeout = 12\n")
    began = time.monotonic()
    slurm.daemon = await world.serve(env=watch(world, "squeue", f"echo >>{looks}"))
    for name in names:
        await slurm.start(name)
    outlasts_start_timeout = time.monotonic() + 14
    await patiently(lambda: len(slurm.agents()) == 4)
    await patiently(lambda: time.monotonic() > outlasts_start_timeout)
    assert "Resources" in await slurm.queued(2)
    slurm.gate.touch()
    for name in names:
        await slurm.act("session.wait", name)
    assert [ends(world.stored(name)) for name in names] == [[DONE]] * 6
    assert len(looks.read_text()) <= time.monotonic() - began + 1
    starts = [of_type(world.stored(name), "agent.started")[0] for name in names]
    assert len({each["job_id"] for each in starts}) == 6
    assert {each["host"] for each in starts} == {"box1", "box2"}
    await slurm.finish("s0")


async def test_a_cancel_leaves_no_job_whether_it_is_pending_or_running(world, slurm):
    running, _ = await one_running_and_one_pending(slurm)
    await slurm.act("session.cancel", "second")
    await patiently(lambda: jobs() == running)
    await slurm.act("session.cancel")
    await patiently(lambda: not jobs())
    assert ends(await slurm.finish()) == ends(world.stored("second")) == [CANCELLED]


async def test_rm_on_a_full_cluster_says_what_it_leaves_and_why(world, slurm):
    make_repository(world.work)
    slurm.configure(slurm=WHOLE_NODE)
    await slurm.serve()
    await slurm.create("done", worktree=True)
    await slurm.run("/say a", "done")
    await slurm.start("s")
    await slurm.stores("message.chunk")
    (copy,), left = (
        slurm.folder.glob("worktrees/*"),
        (await slurm.act("session.remove", "done"))["left"],
    )
    assert str(copy) in left and "still in Slurm's queue" in left and "cannot reach" not in left
    slurm.gate.touch()
    await slurm.finish()


async def test_rm_leaves_no_job(slurm):
    running, _ = await one_running_and_one_pending(slurm)
    await slurm.act("session.remove", "second", force=True)
    await patiently(lambda: jobs() == running)
    await slurm.act("session.remove", force=True)
    await patiently(lambda: not jobs())
    await slurm.finish(None)


@pytest.mark.parametrize("is_frozen", [False, True])
async def test_a_shutdown_leaves_no_job_and_takes_few_scancels(world, slurm, is_frozen):
    names, calls = ["s", *(f"s{n}" for n in range(8))], world.folder / "calls"
    slurm.configure(slurm=WHOLE_NODE)
    slurm.daemon = await world.serve(env=watch(world, "scancel", f"echo >>{calls}"))
    await slurm.start("s")
    await slurm.stores("message.chunk")
    for name in names[1:]:
        await slurm.start(name)
    await slurm.queued(8)
    if is_frozen:
        slurm.signal_agentctl(signal.SIGSTOP)
    assert (await slurm.daemon.stop()).status == 0
    assert jobs("PENDING") == [] and len(calls.read_text()) <= 5
    await patiently(lambda: not (jobs() or slurm.processes()))
    assert [ends(world.stored(name)) for name in names] == [[("stopped", "backend_shutdown")]] * 9


async def test_a_worktree_task_gives_its_job_back_when_idle_and_is_merged(world, slurm):
    make_repository(world.work)
    await slurm.serve()
    await slurm.create(worktree=True)
    ended = await slurm.run("/touch made", until='test -e made && echo "$SLURM_JOB_ID" >job')
    assert ended["turn"]["check_passed"]
    await patiently(lambda: not jobs())
    assert [each["path"] for each in (await slurm.act("session.diff"))["files"]] == ["job", "made"]
    await slurm.act("session.merge")
    assert git(world.work, "show", "main:job") == (await slurm.stores("agent.started"))["job_id"]
    assert "/touch made" in (await slurm.run("/recall"))["text"]
    assert await slurm.act("session.remove") == {"losses": [], "left": None, "trash": None}
    assert list(slurm.folder.glob("worktrees/*")) == []
    await patiently(lambda: not jobs())
    await slurm.finish(None)


async def test_the_next_daemon_finds_the_job_of_one_killed_just_after_sbatch(world, slurm):
    answered = world.folder / "answered"
    kill = f"until [ -e {answered} ]; do sleep 0.05; done; kill -9 $PPID"
    slurm.daemon = await world.serve(env=watch(world, "sbatch", kill))
    await slurm.start("s")
    answered.touch()
    assert (await slurm.daemon.finished()).status == -signal.SIGKILL
    (job,) = jobs()
    await slurm.serve()
    assert (await slurm.stores("agent.started"))["job_id"] == job and jobs() == [job]
    slurm.gate.touch()
    assert ends(await slurm.finish()) == [DONE]


async def test_a_reload_keeps_running_and_pending_jobs(world, slurm):
    running, pending = await one_running_and_one_pending(slurm)
    assert (await world.cli("reload")).status == 0
    await slurm.stores("agent.attached")
    slurm.gate.touch()
    await slurm.act("session.wait", "second")
    await slurm.finish()
    for name, ids in (("s", running), ("second", pending)):
        events = world.stored(name)
        assert [each["job_id"] for each in of_type(events, "agent.started")] == ids
        assert (ends(events), said(events)) == ([DONE], "a")


async def test_a_job_that_somebody_cancels_is_not_retried(world, slurm):
    await one_running_and_one_pending(slurm, retry_for=60)
    lab.run("scancel", "--me")
    await slurm.act("session.wait", "second")
    await slurm.act("session.wait")
    assert ends(world.stored("s")) == ends(world.stored("second")) == [HALTED]
    for name in ("s", "second"):
        assert "somebody cancelled its Slurm job" in "".join(
            each["message"] for each in of_type(world.stored(name), "agent.notice")
        )
    await slurm.run("/say again")
    events = await slurm.finish()
    assert ends(events) == [HALTED, DONE] and not of_type(events, "retry.scheduled")


@pytest.mark.parametrize("cause", ["time limit", "SIGTERM", "requeue"])
async def test_a_job_that_is_ended_otherwise_is_retried_in_a_new_one(world, slurm, cause):
    slurm.configure(slurm=["--time=10"])
    await slurm.begin(retry_for=120)
    (job,) = jobs()
    if cause == "SIGTERM":
        slurm.signal_agentctl(signal.SIGTERM)
    elif cause == "requeue":
        lab.run("scontrol", "update", f"JobId={job}", "Requeue=1")
        lab.run("scontrol", "requeuehold", job)
    else:
        lab.run("scontrol", "update", f"JobId={job}", "EndTime=now+1")
    await patiently(lambda: ends(world.stored()), 70)  # Slurm looks at its limits every 30 s.
    assert (await slurm.stores("agent.started", 2))["job_id"] != job and job not in jobs()
    assert ends(await slurm.finish()) == [HALTED, DONE]


async def test_the_turn_of_a_dead_node_is_retried_on_another(world, slurm):
    await slurm.begin(retry_for=120)
    box = Box((await slurm.stores("agent.started"))["host"])
    # Or Slurm 24.11 may return the node to service, on the strength of its last answer.
    lab.run("scontrol", "update", f"NodeName={box.name}", "State=DRAIN", "Reason=dead")
    await box.kill()
    # Slurm itself would take five minutes to notice.
    lab.run("scontrol", "update", f"NodeName={box.name}", "State=DOWN", "Reason=dead")
    assert (await slurm.stores("agent.started", 2))["host"] != box.name
    await slurm.act("session.wait")
    assert ends(world.stored()) == [("failed", "machine_lost"), DONE]
    await patiently(lambda: not (jobs() or slurm.processes()))
    lab.run("scontrol", "update", f"NodeName={box.name}", "State=UNDRAIN")


async def test_a_turn_that_finishes_on_a_node_that_is_cut_off_is_not_sent_again(world, slurm):
    slurm.configure(keep_turns=5)
    await slurm.begin("/say b", retry_for=120)
    box = Box((await slurm.stores("agent.started"))["host"])
    slurm.configure(slurm=[f"--exclude={box.name}"])
    box.cut()
    slurm.gate.touch()
    await patiently(lambda: ends(world.stored()), 90)
    await box.kill()
    lab.run("scontrol", "update", f"NodeName={box.name}", "State=DOWN", "Reason=dead")
    await slurm.act("session.wait")
    events = world.stored()
    assert (ends(events), said(events)) == ([("failed", "machine_lost"), DONE], "ab")
    assert len(of_type(events, "agent.started")) == 1


async def test_a_job_whose_row_cannot_be_read_fails_its_turn_and_is_cancelled(world, slurm):
    slurm.configure(slurm=["--hold"])
    env = watch(world, "squeue", "")
    (world.folder / "bin/squeue").write_text(
        f'#!/bin/sh\n{shutil.which("squeue")} "$@" | tr "|" " "\n'
    )
    slurm.daemon = await world.serve(env=env)
    code, message = await slurm.failure("s", retry_for=600)
    assert (code, "cannot read this line" in message) == ("machine_unreachable", True), message
    await slurm.finish()


@pytest.mark.parametrize(("finishes", "end"), [(True, DONE), (False, ("stopped", "lease_expired"))])
async def test_a_daemon_that_comes_after_the_lease_learns_how_it_went(slurm, finishes, end):
    slurm.configure(keep_turns=5)
    await slurm.begin("/say b")
    await slurm.daemon.stop(signal.SIGKILL)
    if finishes:
        slurm.gate.touch()
    await patiently(lambda: not jobs())
    await slurm.serve()
    events = await slurm.finish()
    assert (ends(events), said(events)) == ([end], "a" + "b" * finishes)


async def test_faults_of_the_set_up_are_told_plainly(slurm):
    await slurm.serve()
    cases = [
        ({"slurm": ["--partition=nope"]}, "invalid partition specified: nope"),
        ({"program": "no-trio"}, "no-trio was not found there"),
    ]
    for number, (table, words) in enumerate(cases):
        slurm.configure(**table)
        code, message = await slurm.failure(f"s{number}", retry_for=600)
        assert (code, words in message) == ("machine_unreachable", True), message
    slurm.configure()
    checked = await slurm.world.cli("machines", "--check", "far")
    assert checked.status == 0 and "Waiting for a job on far" in checked.err
    await slurm.finish("s0")


async def test_no_key_is_shown_and_slurms_own_variables_do_no_harm(world, slurm):
    key = "made-up-key-0123456789"
    (slurm.user / ".bash_profile").write_text("echo Welcome")
    slurm.configure(pass_env=["KEY"])
    settings = {"KEY": key, "SLURM_LABELIO": "1", "SQUEUE_STATES": "PD", "SBATCH_PARTITION": "no"}
    slurm.daemon = await world.serve(env=settings | {"SBATCH_ACCOUNT": "payer"})
    await slurm.start("s", "/env KEY", env={"KEY": key})
    await slurm.stores("message.chunk")
    (job,), (record,) = jobs(), world.home.glob("machines/*.json")
    shown = [
        lab.run("scontrol", "--details", "show", "job", job),
        lab.run("scontrol", "write", "batch_script", job, "-"),
        *(" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])),
        *(path.read_text("latin-1") for path in LAB.glob(f"slurm/hash.*/job.{job}/*")),
    ]
    assert "Account=payer" in shown[0] and "agentctl serve" in shown[1]
    for secret in (key, json.loads(record.read_text())["token"], slurm.daemon.token):
        assert not [text for text in shown if secret in text]
    slurm.gate.touch()
    assert said(await slurm.finish()) == f"aKEY={key}\n"


async def test_a_job_that_is_cancelled_out_of_reach_is_warned_of_and_gets_no_twin(world, slurm):
    make_repository(world.work)
    await slurm.begin(worktree=True)
    (first,), box = jobs(), Box((await slurm.stores("agent.started"))["host"])
    other = "box2" if box.name == "box1" else "box1"
    slurm.configure(slurm=[f"--nodelist={other}"])
    box.cut()
    await slurm.stores("agent.detached")
    await slurm.act("session.cancel")
    await patiently(lambda: jobs("COMPLETING") == [first])
    assert (await slurm.act("session.report"))["agent_may_work_until"]
    looking = world.start("diff", "s")  # It takes a job, which the next turn may use too.
    await patiently(lambda: len(jobs()) == 2)
    await slurm.act("session.prompt", prompt="/say b")
    await looking.finished()
    assert f"earlier job, {first}," in (await slurm.queued(1))[0]
    await box.kill()
    lab.run("scontrol", "update", f"NodeName={box.name}", "State=DOWN", "Reason=dead")
    await slurm.act("session.wait")
    assert ends(world.stored()) == [CANCELLED, DONE]
