"""Repositories as people keep them: bare, encrypted, with an environment, or moved."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

import kandev_trio
from tests.harness import git, make_repository, of_type
from tests.workspace.repositories import commit, write


@pytest.fixture(autouse=True)
def repository(world):
    make_repository(world.work)
    commit(world.work, {"a.txt": "a\n", ".gitignore": "venv/\n.env\n"})


async def create(supervisor, cwd, name="s"):
    return await supervisor.create_session(agent="demo", cwd=cwd, name=name, worktree=True)


@pytest.mark.parametrize("start", ["main", "."])
async def test_a_bare_clone_with_checkouts_beside_it_works_where_git_distrusts_bare_ones(
    world, start
):
    project, branch = world.folder / "project", git(world.work, "branch", "--show-current").strip()
    git(world.folder, "clone", "--bare", world.work, project / ".bare")
    write(project, {".git": "gitdir: ./.bare\n"})
    git(project, "worktree", "add", "main", branch)
    settings = "[safe]\nbareRepository = explicit\n[user]\nname = t\nemail = t@localhost\n"
    write(world.user, {".gitconfig": settings})
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, project / start)
        write(session.cwd, {"b.txt": "b\n"})
        await session.merge()
        assert (project / "main/b.txt").read_text() == "b\n"
        assert "+b" in (await session.diff(merged=True)).patch

        # Then with neither the session's folder nor the checkout that it came from.
        write(session.cwd, {"c.txt": "c\n"})
        git(session.cwd, "add", ".")
        git(session.cwd, "commit", "-m", "More")
        git(project, "worktree", "remove", "main")
        shutil.rmtree(session.cwd)
        assert "+c" in (await session.diff()).patch
        await session.merge()
        assert git(project, "show", f"{branch}:c.txt").strip() == "c"
        await session.remove()
    assert git(project, "branch", "--format=%(refname:short)").split() == [branch]


@pytest.mark.skipif(not shutil.which("git-crypt"), reason="git-crypt is not installed")
async def test_git_crypt_files_are_readable_in_a_worktree_and_stay_encrypted_in_git(world):
    subprocess.run(["git-crypt", "init"], cwd=world.work, check=True)
    commit(world.work, {".gitattributes": "secret filter=git-crypt\n", "secret": "one\n"})
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world.work)
        assert Path(session.cwd, "secret").read_text() == "one\n"
        write(session.cwd, {"secret": "two\n"})
        await session.merge()
        await session.remove()
    assert (world.work / "secret").read_text() == "two\n"
    assert git(world.work, "grep", "-c", "GITCRYPT", "HEAD", "--", "secret")
    assert (world.work / ".git/git-crypt/keys/default").exists()


async def test_an_included_virtual_environment_is_left_out_with_one_warning(world):
    files = dict.fromkeys(["venv/pyvenv.cfg", "venv/bin/pytest", "venv/lib/app.pth", ".env"], "")
    write(world.work, files | {".worktreeinclude": "venv/\n.env\n"})
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world.work)
        await (await session.prompt("/say ok")).wait()
        assert [Path(session.cwd, name).exists() for name in (".env", "venv")] == [True, False]
    [notice] = of_type(world.stored("s"), "agent.notice")
    assert notice["message"].startswith("venv, ") and "--setup" in notice["message"]


@pytest.mark.parametrize(("project", "warnings"), [("", 1), ("/src", 1), ("-other", 0)])
async def test_an_active_environment_that_runs_the_checkout_is_warned_of(
    world, monkeypatch, project, warnings
):
    record = json.dumps({"dir_info": {"editable": True}, "url": world.work.as_uri() + project})
    write(world.folder, {"env/lib/python3.11/site-packages/a.dist-info/direct_url.json": record})
    monkeypatch.setenv("VIRTUAL_ENV", str(world.folder / "env"))
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        await (await (await create(supervisor, world.work)).prompt("/say ok")).wait()
    assert len(of_type(world.stored("s"), "agent.notice")) == warnings


async def test_a_project_that_has_moved_is_told_to_leave_a_link(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world.work)
        write(session.cwd, {"b.txt": "b\n"})
        world.work.rename(moved := world.folder / "moved")
        for action in (session.diff, session.merge):
            with pytest.raises(kandev_trio.InvalidRequest, match="put a symbolic link"):
                await action()
        world.work.symlink_to(moved)
        await session.merge()
    assert (moved / "b.txt").exists()


async def test_sessions_follow_a_project_that_has_moved_behind_a_link(world):
    await world.cli("run", "-s", "w", "--worktree", "--agent", "demo", "--until", "true", "/say hi")
    await world.cli("run", "-s", "plain", "--agent", "demo", "/say one")
    write(world.home / "worktrees/w", {"b.txt": "b\n"})
    await world.cli("run", "-s", "w", "--until", "true", "/say done")
    world.work.rename(moved := world.folder / "moved")
    world.work.symlink_to(moved)
    assert (await world.cli("run", "-s", "plain", "--cwd", ".", "/say two")).status == 0
    await world.cli("merge", "--all")
    assert (moved / "b.txt").exists()
    assert (await world.cli("run", "-c", "/say three")).status == 0
    listed = (await world.cli("ls", "--format", "json")).json
    assert {each["origin"] or each["cwd"] for each in listed} == {str(moved)}
