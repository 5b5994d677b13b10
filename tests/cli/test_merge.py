"""The morning's commands: several merges at once, and a set-up that is corrected."""

from tests.harness import git, make_repository


async def write(world, name, *flags, file=None):
    setup = ("--setup", f"echo {name} > {file or name}")
    run = ("run", "-s", name, "--agent", "demo", "--worktree", *setup, *flags)
    await world.cli(*run, f"/say {name}")


def landed(world):
    subjects = git(world.work, "log", "--reverse", "--first-parent", "--format=%s").splitlines()
    return [subject.split()[-1] for subject in subjects[1:]]


async def test_all_takes_what_has_passed_oldest_first(world):
    make_repository(world.work)
    await world.serve()
    await write(world, "older", "--until", "true")
    await write(world, "unchecked")
    await write(world, "failed", "--until", "false", "--max-attempts", "1")
    await write(world, "newer", "--until", "true")
    assert (await world.cli("merge", "--all")).status == 0
    assert landed(world) == ["older", "newer"]


async def test_several_go_in_order_and_past_one_that_fails(world):
    make_repository(world.work)
    await world.serve()
    await write(world, "a")
    await write(world, "b", file="same")
    await write(world, "c", file="same")
    merged = await world.cli("merge", "c", "b", "a", "--format", "json")
    assert merged.status == 2
    statuses = [(each["name"], each["exit_status"]) for each in merged.json]
    assert statuses == [("c", 0), ("b", 2), ("a", 0)]
    assert landed(world) == ["c", "a"]


async def test_resume_corrects_a_setup_only_if_it_has_failed(world):
    make_repository(world.work)
    await world.serve()
    flags = ("--agent", "demo", "--worktree", "--setup", "false", "--until", "test -e made")
    failed = await world.cli("run", "-s", "s", *flags, "/say a")
    assert failed.status == 1
    assert "--setup COMMAND" in failed.err
    assert (await world.cli("resume", "s", "--setup", "touch made")).status == 0
    again = await world.cli("resume", "s", "--setup", "true")
    assert again.status == 2
    assert "no failed setup command" in again.err
