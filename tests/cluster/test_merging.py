"""A merge whose check and fixes run in Slurm jobs."""

import shutil

import pytest

from tests.cluster.lab import jobs, patiently
from tests.harness import git, make_repository, of_type
from tests.workspace.repositories import commit
from tests.workspace.test_merge_turns import agent

pytestmark = pytest.mark.cluster

FIX = """
if test -e .git/MERGE_HEAD; then echo wrong >shared
elif ! git diff --quiet main -- tests; then git checkout main -- tests
else echo both >shared; fi
"""


async def test_a_conflict_a_breach_and_a_failed_check_are_fixed_while_others_merge(world, slurm):
    make_repository(world.work)
    commit(world.work, {"shared": "line\n", "tests/check": "touch junk; grep -q both shared"})
    *python, script, fix = agent(FIX)
    command = [*python, shutil.copy(script, slurm.shared), fix]
    slurm.configure(slurm=["--nodelist=box1", "--cpus-per-task=2"])  # One job at a time.
    await slurm.serve()
    await slurm.create(worktree=True, command=command, protect=["tests/"])
    await slurm.run("$ echo theirs >shared; echo true >tests/check")
    commit(world.work, {"shared": "mine\n"})
    assert (await world.cli("merge", "s")).status == 2
    assert (await world.cli("merge", "s", "--fix", "--check", "sh tests/check")).status == 0
    assert git(world.work, "diff", "--name-only", "HEAD^") == "shared"
    assert (world.work / "shared").read_text() == "both\n"
    assert [each["exit_status"] for each in of_type(world.stored("s"), "check.ended")] == [1, 0]

    await slurm.run("$ touch second")
    await slurm.act("session.stop_agent")
    await patiently(lambda: not jobs())
    await slurm.start("busy")
    await patiently(lambda: of_type(world.stored("busy"), "message.chunk"))
    await slurm.act("session.start_merge", check="test -e local")
    await slurm.queued(1)
    await world.cli("run", "-s", "here", "--agent", "demo", "--worktree", "hello")
    (world.home / "worktrees/here/local").touch()
    assert (await world.cli("merge", "here")).status == 0
    slurm.gate.touch()
    await slurm.finish()
    assert git(world.work, "diff", "--name-only", "HEAD^") == "second"
