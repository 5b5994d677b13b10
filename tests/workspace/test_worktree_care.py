"""A worktree among hooks, submodules, crashes and moves; and what its removal would lose."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import trio

import kandev_trio
from kandev_trio import InvalidRequest
from kandev_trio.protocol import requests as r
from kandev_trio.workspace import links
from tests.harness import eventually, first, git, make_repository, of_type

LOCAL = ("-c", "protocol.file.allow=always")


@pytest.fixture(autouse=True)
def repository(world):
    make_repository(world.work)
    commit(world.work, "a.txt")


def commit(folder, name):
    Path(folder, name).write_text(name)
    git(folder, "add", name)
    git(folder, "commit", "-m", f"Add {name}")


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def hang_in_hook(world):
    script(world.work / ".git/hooks/post-checkout", f"touch {world.folder}/busy; sleep 600")
    return (world.folder / "busy").exists


def add_submodule(world):
    (library := world.folder / "library").mkdir()
    make_repository(library)
    commit(library, "lib.txt")
    git(world.work, *LOCAL, "submodule", "add", library)
    git(world.work, "commit", "-m", "Use the library")
    (world.user / ".gitconfig").write_text('[protocol "file"]\nallow = always\n')


def branches(world):
    return git(world.work, "branch", "--format=%(refname:short)").split()


def notices(world, name="s"):
    return [each["message"] for each in of_type(world.stored(name), "agent.notice")]


async def create(supervisor, cwd, name="s", **settings):
    settings = {"agent": "demo", "worktree": True} | settings
    return await supervisor.create_session(cwd=cwd, name=name, **settings)


async def works(session):
    return (await (await session.prompt("/say ok")).wait()).text == "ok"


async def call(session, request, **fields):
    return await session._port.call(request(session_id=session.id, **fields))


async def at_stake(session):
    return [(loss.kind, loss.name) for loss in (await call(session, r.ListLosses)).losses]


@pytest.mark.linux("file names that are not UTF-8")
async def test_a_removal_goes_ahead_only_with_what_was_shown(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world.work)
        turn = await session.prompt("/hang")
        await first(turn.events(), "turn.started")
        shown = (await call(session, r.ListLosses)).losses
        commit(session.cwd, "b.txt")
        Path(session.cwd, os.fsdecode(b"caf\xe9")).touch()
        with pytest.raises(InvalidRequest, match=r"(?s)more than was shown.*Add b\.txt"):
            await call(session, r.RemoveSession, force=True, expect=shown)
        assert session.state == "running"

        shown = (await call(session, r.ListLosses)).losses
        assert [loss.kind for loss in shown] == ["turn", "commit", "file"]
        assert (await call(session, r.RemoveSession, expect=shown)).losses == shown
    assert branches(world) == ["main"]
    assert git(world.work, "worktree", "list").count("\n") == 0


async def test_what_an_agent_writes_as_it_stops_is_not_deleted(world):
    demo = world.agent().command
    command = ["sh", "-c", 'trap : TERM; "$@"; touch late', "sh", *demo]
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world.work, agent=None, command=command)
        await (await session.prompt("/say ok")).wait()
        assert await at_stake(session) == []
        with pytest.raises(InvalidRequest, match="late"):
            await call(session, r.RemoveSession, force=True, expect=())
        assert Path(session.cwd, "late").exists()


async def test_rm_lists_it_all_and_says_what_went(world):
    await world.cli("run", "-s", "s", "--agent", "demo", "--worktree", "/say ok")
    commit(folder := world.home / "worktrees/s", "b.txt")
    (folder / "c.txt").touch()
    refused, forced = await world.cli("rm", "s"), await world.cli("rm", "s", "--force")
    assert refused.status == 2
    assert forced.status == 0
    assert "rm s --force" in refused.err
    assert all(part in run.err for run in (refused, forced) for part in ("Add b.txt", "c.txt"))


async def test_a_folder_in_which_another_session_works_is_never_removed(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world.work)
        guest = await create(supervisor, session.cwd, "guest", worktree=False)
        assert "guest" in (await call(session, r.ListLosses)).refusal
        with pytest.raises(InvalidRequest, match="guest"):
            await session.remove(force=True)
        await guest.remove()
        await session.remove()


async def test_a_session_outlives_the_worktree_that_it_was_made_from(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        parent = await create(supervisor, world.work, "parent")
        session = await create(supervisor, parent.cwd)
        await parent.remove()
        commit(session.cwd, "b.txt")
        assert (await call(session, r.ReportSession)).next_command == "kandev-trio merge s"
        shutil.rmtree(session.cwd)
        assert await works(session)
        assert (await session.merge()).checkout == str(world.work)
        await session.remove()
    assert branches(world) == ["main"]


async def test_submodules_are_checked_out_and_their_work_is_listed(world):
    add_submodule(world)
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world.work)
        library = Path(session.cwd, "library")
        assert await at_stake(session) == []
        (library / "lib.txt").write_text("changed")
        assert await at_stake(session) == [("file", "library/lib.txt")]
        git(library, "commit", "-am", "Work")
        work = git(library, "rev-parse", "--short=12", "HEAD")
        shutil.rmtree(session.cwd)
        assert await at_stake(session) == [("submodule", f"library@{work}")]


async def test_a_check_that_saw_uncommitted_changes_in_a_submodule_merges_nothing(world):
    add_submodule(world)
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world.work)
        library, check = Path(session.cwd, "library"), "grep changed library/lib.txt"
        commit(session.cwd, "b.txt")
        (library / "lib.txt").write_text("changed")
        (library / "lib.o").touch()
        with pytest.raises(InvalidRequest, match="in a submodule") as refusal:
            await session.merge(check=check)
        assert list(refusal.value.paths) == ["library/lib.txt"]
        assert not (world.work / "b.txt").exists()
        git(library, "commit", "-am", "Work")
        await session.merge(check=check)
        assert git(world.work, "rev-parse", "HEAD:library") == git(library, "rev-parse", "HEAD")


async def test_an_empty_submodule_is_told_of_and_files_in_it_are_work(world):
    add_submodule(world)
    git(world.work, "submodule", "deinit", "library")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world.work)
        assert await works(session)
        Path(session.cwd, "library/new.txt").touch()
        assert await at_stake(session) == [("file", "library/new.txt")]
    assert "submodule library is empty" in notices(world)[0]


async def test_a_hook_gets_the_clients_environment_and_its_failure_is_told_once(world):
    script(world.work / ".git/hooks/post-checkout", 'sleep 600 &\necho "$WHO $1 $3" >&2; exit 1')
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world.work, env={**os.environ, "WHO": "client"})
        assert await works(session)
        assert await works(session)
    (notice,) = notices(world)
    assert f"post-checkout hook failed: client {'0' * 40} 1" in notice


async def test_a_hook_that_hangs_holds_up_nobody_and_ends_with_its_client(world):
    in_hook = hang_in_hook(world)
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(create, supervisor, world.work, "slow")
            await eventually(in_hook)
            (world.work / ".git/hooks/post-checkout").unlink()
            await (await create(supervisor, world.work)).remove()
            nursery.cancel_scope.cancel()
        await eventually(lambda: branches(world) == ["main"])
    assert list((world.home / "worktrees").iterdir()) == []


async def test_a_checkout_cut_short_by_a_crash_is_finished_and_overwrites_nothing(world):
    in_hook = hang_in_hook(world)
    daemon = await world.serve()
    running = world.start("run", "-s", "s", "--agent", "demo", "--worktree", "/say ok")
    await eventually(in_hook)
    daemon.running.process.kill()
    await running.finished()
    (edited := world.home / "worktrees/s/a.txt").write_text("work")
    (world.folder / "busy").unlink()
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.session("s")
        turn = await session.prompt("/say ok")
        await eventually(in_hook)
        await session.cancel()
        assert (await turn.wait()).outcome == "cancelled"
        script(world.work / ".git/hooks/post-checkout", "touch hooked")
        assert await works(session)
    assert edited.read_text() == "work"
    assert edited.with_name("hooked").exists()


@pytest.mark.parametrize("pruned", [False, True])
async def test_a_deleted_worktree_is_checked_out_again_for_a_new_agent(world, pruned):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world.work)
        assert await works(session)
        commit(session.cwd, "b.txt")
        shutil.rmtree(session.cwd)
        if pruned:
            git(world.work, "worktree", "prune")
        assert await works(session)
    assert Path(session.cwd, "b.txt").exists()
    assert git(session.cwd, "status", "-s") == ""
    assert len(of_type(world.stored(), "agent.started")) == 2
    assert "checked out again" in notices(world)[0]


@pytest.mark.parametrize("put", [shutil.copytree, shutil.move])
async def test_a_home_works_wherever_it_is_put_and_touches_only_its_own(world, put):
    add_submodule(world)
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        original = Path((await create(supervisor, world.work)).cwd)
    commit(original, "b.txt")
    (original / "unsaved").touch()
    tip = git(original, "rev-parse", "HEAD")
    put(world.home, elsewhere := world.folder / "else/where")
    async with kandev_trio.open_supervisor(elsewhere) as supervisor:
        session = await supervisor.session("s")
        assert session.cwd == str(elsewhere / "worktrees/s")
        assert await works(session) is True
        assert git(session.cwd, "status", "-s") == "?? unsaved"
        assert git(session.cwd, "branch", "--show-current") == session.info.branch
        commit(f"{session.cwd}/library", "c.txt")
        git(session.cwd, "commit", "-am", "Move the pointer")
        await session.remove(force=True)
    if put is shutil.move:
        assert branches(world) == ["main"]
    else:
        assert branches(world) == ["kandev-trio/s", "main"]
        assert git(original, "rev-parse", "HEAD") == tip
        assert git(original, "status", "-s") == "?? unsaved"


@pytest.mark.parametrize("catch_up", ["merge", "rebase"])
async def test_the_report_has_the_real_branch_and_only_the_sessions_files(world, catch_up):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world.work)
        git(session.cwd, "switch", "-c", "feature")
        commit(session.cwd, "ours.txt")
        commit(world.work, "theirs.txt")
        git(session.cwd, catch_up, "main")
        report = await call(session, r.ReportSession)
        assert report.session.branch == "feature"
        assert report.files_changed == ("ours.txt",)
        assert report.next_step == "merge"
        await session.merge()
        report = await call(session, r.ReportSession)
        assert report.files_changed == ("ours.txt",)
        assert report.next_step == "prompt"


async def test_commits_in_a_repository_made_in_place_of_the_worktree_are_work(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world.work)
        Path(session.cwd, ".git").unlink()
        git(session.cwd, "init")
        commit(session.cwd, "a.txt")
        with pytest.raises(InvalidRequest, match=r"Add a\.txt"):
            await session.remove()


async def test_read_only_folders_do_not_stop_a_removal(world):
    (outside := world.folder / "outside").mkdir(mode=0o500)
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world.work)
        (inner := Path(session.cwd, "cache/module")).mkdir(parents=True)
        (inner / "link").symlink_to(outside)
        inner.chmod(0o500)
        inner.parent.chmod(0)
        await session.remove(force=True)
    assert list((world.home / "worktrees").iterdir()) == []
    assert outside.stat().st_mode & 0o777 == 0o500


@pytest.mark.parametrize("look", [r.ListLosses, r.ReportSession])
async def test_a_look_at_a_worktree_that_is_being_removed_does_not_bring_it_back(
    world, monkeypatch, look
):
    folder, read, delete = world.home / "worktrees/s", links.read, links.delete
    half_gone, has_looked, removed = trio.Event(), trio.Event(), trio.Event()

    def delete_slowly(path):
        if path == folder:
            delete(folder / ".git")
            trio.from_thread.run_sync(half_gone.set)
            trio.from_thread.run(has_looked.wait)
        delete(path)

    def read_slowly(worktree):
        found = read(worktree)
        if half_gone.is_set():
            trio.from_thread.run_sync(has_looked.set)
            trio.from_thread.run(removed.wait)
        return found

    async def remove():
        await session.remove()
        removed.set()

    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world.work)
        monkeypatch.setattr(links, "delete", delete_slowly)
        monkeypatch.setattr(links, "read", read_slowly)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(remove)
            await half_gone.wait()
            with suppress(kandev_trio.NoSuchSession):
                await call(session, look)
    assert branches(world) == ["main"]
    assert not folder.exists()
