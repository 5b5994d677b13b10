"""Sessions in git worktrees of their own, what `show` says of them, and their removal."""

import json
from pathlib import Path

import pytest
import trio

import kandev_trio
from kandev_trio import InvalidRequest, NoSuchSession
from tests.harness import eventually, first, git, make_repository


def branches(repository):
    return git(repository, "branch", "--format=%(refname:short)").split()


async def test_sessions_made_at_once_each_get_a_worktree_and_a_branch_from_head(world):
    make_repository(world.work)
    (world.work / "untracked").mkdir()
    git(world.work, "branch", "kandev-trio/taken")
    sessions = []

    async def create(name):
        settings = {"agent": "demo", "cwd": world.work / "untracked", "worktree": True}
        sessions.append(await supervisor.create_session(name=name, **settings))

    async with (
        kandev_trio.open_supervisor(world.home) as supervisor,
        trio.open_nursery() as nursery,
    ):
        for name in ("a b", "a/b", "../..", "taken", "café"):
            nursery.start_soon(create, name)
    assert len({session.info.branch for session in sessions} - {"kandev-trio/taken"}) == 5
    for session in sessions:
        assert Path(session.cwd).parent.parent == world.home / "worktrees"
        assert git(session.cwd, "branch", "--show-current") == session.info.branch
        assert git(session.cwd, "rev-parse", "HEAD") == git(world.work, "rev-parse", "HEAD")


async def test_a_worktree_that_cannot_be_made_is_explained_and_leaves_nothing(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:

        async def refused(cause):
            with pytest.raises(InvalidRequest, match=cause):
                await supervisor.create_session(agent="demo", cwd=world.work, worktree=True)

        await refused("needs a git repository")
        git(world.work, "init", "-q", "-b", "main")
        await refused("no commit yet")
        make_repository(world.work)
        (world.work / ".gitattributes").write_text("a.bin filter=big")
        (world.work / "a.bin").write_text("data")
        git(world.work, "add", ".")
        git(world.work, "commit", "-m", "Add a big file")
        git(world.work, "config", "filter.big.smudge", "echo not today >&2; false")
        git(world.work, "config", "filter.big.required", "true")
        await refused("not today")
        assert await supervisor.sessions() == []
    assert branches(world.work) == ["main"]
    assert list((world.home / "worktrees").iterdir()) == []


async def test_a_shutdown_while_git_works_leaves_nothing(world):
    make_repository(world.work)
    hook = world.work / ".git/hooks/post-checkout"
    hook.write_text(f"#!/bin/sh\ntouch {world.folder}/busy; sleep 600")
    hook.chmod(0o755)

    async def create():
        with pytest.raises(kandev_trio.Unavailable):
            await supervisor.create_session(agent="demo", cwd=world.work, worktree=True)

    async with (
        kandev_trio.open_supervisor(world.home) as supervisor,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(create)
        await eventually((world.folder / "busy").exists)
        supervisor.begin_shutdown()
    assert branches(world.work) == ["main"]
    assert world.processes() == []


async def test_removal_waits_until_the_work_is_saved_and_merged(world):
    make_repository(world.work)
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(agent="demo", cwd=world.work, worktree=True)
        await (await session.prompt("/say a")).wait()
        Path(session.cwd, "new.txt").write_text("work")
        with pytest.raises(InvalidRequest, match="unsaved changes"):
            await session.remove()
        git(session.cwd, "add", ".")
        git(session.cwd, "commit", "-m", "Work")
        with pytest.raises(InvalidRequest, match="1 unmerged commit"):
            await session.remove()
        git(world.work, "checkout", "--detach", session.info.branch)  # To look is not to merge.
        with pytest.raises(InvalidRequest, match="1 unmerged commit"):
            await session.remove()
        git(world.work, "checkout", "main")
        git(world.work, "merge", session.info.branch)
        await session.remove()
        assert await supervisor.sessions() == []
    assert branches(world.work) == ["main"]
    assert not Path(session.cwd).exists()


async def test_commits_on_a_detached_head_or_of_a_deleted_folder_count_as_unmerged(world):
    make_repository(world.work)
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        for step in (("checkout", "--detach"), ("worktree", "remove", ".")):
            session = await supervisor.create_session(agent="demo", cwd=world.work, worktree=True)
            if "checkout" in step:
                git(session.cwd, *step)
            git(session.cwd, "commit", "--allow-empty", "-m", f"Work before {step}")
            if "remove" in step:
                git(session.cwd, *step)
            with pytest.raises(InvalidRequest, match="1 unmerged commit"):
                await session.remove()
            await session.remove(force=True)
    assert branches(world.work) == ["main"]


async def test_a_submodules_commits_are_not_saved_by_merging_the_branch(world):
    (library := world.folder / "library").mkdir()
    for repository in (library, world.work):
        make_repository(repository)
    local = ("-c", "protocol.file.allow=always", "submodule")
    git(world.work, *local, "add", library)
    git(world.work, "commit", "-m", "Use the library")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(agent="demo", cwd=world.work, worktree=True)
        git(session.cwd, *local, "update", "--init")
        git(f"{session.cwd}/library", "commit", "--allow-empty", "-m", "Work")
        git(session.cwd, "commit", "-am", "Move the pointer")
        git(world.work, "merge", session.info.branch)
        with pytest.raises(InvalidRequest, match="submodule"):
            await session.remove()


async def test_a_folder_that_is_a_file_at_head_fails_that_request_alone(world):
    make_repository(world.work)
    (build := world.work / "build").touch()
    git(world.work, "add", ".")
    git(world.work, "commit", "-m", "A file")
    build.unlink()
    build.mkdir()
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        with pytest.raises(InvalidRequest, match="not a folder at HEAD"):
            await supervisor.create_session(agent="demo", cwd=build, worktree=True)
        assert not supervisor.is_shutting_down


async def test_a_running_session_goes_only_by_force_with_its_agent_events_and_readers(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(agent="demo", name="a")
        turn, reader = await session.prompt("/say secret\n/hang"), session.events()
        await first(turn.events(), "message.chunk")
        with pytest.raises(InvalidRequest, match="is running"):
            await session.remove()
        await session.remove(force=True)
        assert turn.result.outcome == "cancelled"
        assert world.stored() == []
        assert len(world.processes()) == 1

        successor = await supervisor.create_session(agent="demo", name="a")
        assert (await (await successor.prompt("/say b")).wait()).text == "b"
        with pytest.raises(NoSuchSession):
            await anext(reader)


async def test_a_home_inside_a_checkout_cannot_be_committed_by_accident(world):
    make_repository(world.work)
    async with kandev_trio.open_supervisor(world.work / ".agent"):
        assert git(world.work, "status", "--porcelain") == ""


async def test_the_morning_from_the_command_line(world):
    make_repository(world.work)
    await world.serve()
    edit = {
        "kind": "edit",
        "content": [{"type": "diff", "path": f"{world.work}/a.py", "newText": ""}],
    }
    long_name = "a very long name " * 3 + "日本語"
    plain = f"/say Looking.\n/ask {json.dumps(edit)}\n/error -32000 Authentication required"
    await world.cli("run", "-s", long_name, "--agent", "demo", "--permissions", "allow", plain)
    await world.cli("run", "-s", "tree", "--agent", "demo", "--worktree", "/say first")
    await world.cli("run", "-c", "/say All done.")
    (world.home / "worktrees/tree/new.txt").write_text("work")

    assert max(map(len, (await world.cli("ls")).out.splitlines())) <= 80
    failed = (await world.cli("show", long_name, "--format", "json")).json
    assert failed["files_changed"] == ["a.py"]
    assert failed["last_answer"] == "Looking.\n\npermission: allow"
    assert failed["next_command"] == f"kandev-trio resume '{long_name}'"
    shown = (await world.cli("show", "tree")).out
    for part in ("kandev-trio/tree", "2  completed", "new.txt", "All done.", "merge tree"):
        assert part in shown

    tab = {
        "_KANDEV_TRIO_COMPLETE": "bash_complete",
        "COMP_WORDS": "kandev-trio rm ",
        "COMP_CWORD": "2",
    }
    offered = (await world.cli(env=tab)).out.split()
    assert offered == [f"plain,{failed['session']['id']}", "plain,tree"]
    assert (await world.cli("rm", "tree")).status == 2
    assert (await world.cli("rm", "tree", "--force")).status == 0
    assert branches(world.work) == ["main"]
