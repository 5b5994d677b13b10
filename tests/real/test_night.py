"""A short night with each real agent: rules, a check, a limit and a deploy, then a merge."""

import pytest

from tests.harness import ends, eventually, git, make_repository, of_type

pytestmark = pytest.mark.agents

# Its output is the stub's next instruction, as a failing test's is a model's.
CHECK = "test -e second || { echo 'SHELL:touch second'; exit 1; }"


@pytest.mark.timeout(300)
async def test_the_work_is_finished_unaided_and_merged(world, real):
    make_repository(world.work)
    daemon = await world.serve("--resume-stopped")
    real.stub.refuses_with = 429
    rules = ("--allow", "shell(touch *)", "--deny", "shell(rm *)")
    night = ("--worktree", "--retry-for", "10m", "--max-tokens", 100000, *rules, "--detach")
    assert (await real.run("SHELL:touch first", *night, "--until", CHECK)).status == 0
    assert (await real.run("SHELL:touch third; rm first", "--detach")).status == 0
    await eventually(lambda: of_type(world.stored(), "retry.scheduled"))
    assert (await daemon.stop()).status == 0
    real.stub.refuses_with = None

    await world.serve("--resume-stopped")
    status, events = (await world.cli("wait", "s")).status, world.stored()
    # The last prompt is denied. An agent that gives up there is asked on, and then completes.
    was_asked_on = of_type(events, "turn.queued")[-1]["cause"] == "feedback"
    assert status == (0 if was_asked_on else 5)
    assert ends(events)[0] == ("failed", "rate_limited")
    assert [each["exit_status"] for each in of_type(events, "check.ended")] == [1, 0]
    answered_by = [each["rule"] for each in of_type(events, "permission.resolved")]
    assert answered_by == ["shell(touch *)", "shell(touch *)", "shell(rm *)"]
    assert (await world.cli("merge", "s")).status == 0
    assert git(world.work, "ls-files").split() == ["first", "second"]


@pytest.mark.timeout(300)
async def test_two_sessions_that_break_together_are_fixed_and_merged_unaided(world, real):
    make_repository(world.work)
    check = "test -e glue || ! test -e a -a -e b || { echo 'SHELL:touch glue'; exit 1; }"
    night = ("--agent", real.name, "--worktree", "--allow", "shell(touch *)", "--until", check)
    for name in "ab":  # Each starts from main, so neither sees the other's file before its merge.
        flags = ("-s", name, *night, "--merge", "--base", "main", "--into", "night", "--detach")
        assert (await world.cli("run", *flags, f"SHELL:touch {name}")).status == 0
    assert (await world.cli("wait", "--all")).status == 0
    assert git(world.work, "ls-tree", "--name-only", "night").split() == ["a", "b", "glue"]
    assert git(world.work, "rev-list", "--count", "--first-parent", "main..night") == "2"
