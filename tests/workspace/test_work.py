"""From a worktree to the person's branch: base, set-up, included files, diff, merge and archive."""

import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import trio

import kandev_trio
from kandev_trio import InvalidRequest, Unavailable
from kandev_trio.protocol import limits
from tests.harness import COMMAND, eventually, first, git, make_repository, of_type
from tests.workspace.repositories import commit, files_of, hook, state_of, write


@pytest.fixture(autouse=True)
def repository(world):
    make_repository(world.work)
    commit(world.work, {"a.txt": "one\n", "z.txt": "last\n"})


async def create(supervisor, world, name="s", **more):
    settings = {"agent": "demo", "cwd": world.work, "worktree": True}
    return await supervisor.create_session(name=name, **settings, **more)


async def test_a_worktree_starts_from_its_base_and_a_bad_one_is_named(world):
    git(world.work, "tag", "-a", "v1", "-m", "First")
    commit(world.work, {"later.txt": ""})
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        for bad in ("nowhere", "--all", "", "HEAD:a.txt", "^HEAD", "v1..main"):
            with pytest.raises(InvalidRequest) as refusal:
                await create(supervisor, world, base=bad)
            assert f"base {bad!r}" in str(refusal.value)
        for setting in ("base", "setup"):
            with pytest.raises(InvalidRequest, match=f"{setting} needs worktree"):
                await supervisor.create_session(agent="demo", **{setting: "true"})
        assert await supervisor.sessions(all=True) == []
        session = await create(supervisor, world, base="v1")
        assert sorted(files_of(session.cwd)) == ["a.txt", "z.txt"]
        assert (await session.diff()).files == ()


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
async def test_included_files_and_the_set_up_come_with_every_checkout(world, line_end):
    commit(world.work, {".gitignore": "*.env\ncache/\n"})
    write(world.folder, {"outside/secret.env": "no"})
    (world.work / "out.env").symlink_to("../outside/secret.env")
    (world.work / "folder.env").symlink_to(world.folder / "outside")
    (world.work / "in.env").symlink_to("a.env")
    patterns = line_end.join(["\ufeff*.env", "!not.env", "# all", "plain", "*.key", ""])
    names = ("a.env", ":deep/b.env", "not.env", "cache/big", "plain", "my.key")
    write(world.work, dict.fromkeys(names, "x") | {".worktreeinclude": patterns})
    write(world.work, {".gitignore": "*.env\ncache/\n*.key\n"})  # The worktree's lacks this.
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world, setup=f"cat a.env >> {world.folder}/ran")
        for ran in ("x", "xx"):
            await session.run("/say a")
            await session.run("/say b")
            found = files_of(session.cwd)
            assert set(found) == {".gitignore", "a.txt", "z.txt", "a.env", ":deep/b.env", "in.env"}
            assert found["in.env"] == Path("a.env")
            assert (world.folder / "ran").read_text() == ran
            shutil.rmtree(session.cwd)
    said = " ".join(each["message"] for each in of_type(world.stored(), "agent.notice"))
    assert all(f"{name}, which" in said for name in ("out.env", "folder.env", "my.key"))


@pytest.mark.parametrize("content", ["a.env\n".encode("utf-16"), b"a.env\rb.env\r"])
async def test_a_list_of_included_files_that_git_cannot_read_is_not_silent(world, content):
    write(world.work, {".worktreeinclude": content})
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        await (await create(supervisor, world)).run("/say a")
    (notice,) = of_type(world.stored(), "agent.notice")
    assert "save it as UTF-8 with LF" in notice["message"]


@pytest.mark.linux("file names that are not UTF-8")
async def test_the_piped_patch_remakes_the_worktree_and_diff_changes_nothing(world):
    old = {"latin": b"caf\xe9\n", "crlf": "a\r\n\r\nb\r\n", "blob": b"\0\1", "gone": b"\xff\n"}
    commit(world.work, old | {"kind": "file", "run": "", "gap": "a\n\nb\n"})
    shutil.copytree(world.work, copy := world.folder / "copy")
    settings = "diff.noprefix diff.suppressBlankEmpty diff.mnemonicPrefix core.splitIndex"
    for setting in settings.split():
        git(world.work, "config", setting, "true")
    for setting in ("color.ui=always", "core.quotePath=false", "diff.external=false"):
        git(world.work, "config", *setting.split("="))
    daemon = await world.serve(env={"GIT_DIFF_OPTS": "-u0"})
    made = {"agent": "demo", "cwd": str(world.work), "name": "s", "worktree": True}
    await daemon.act("session.create", **made)
    folder = world.home / "worktrees/s"
    commit(folder, {"a.txt": "two\n"})
    odd = ("new\nline", 'a "b"\tc', "café", os.fsdecode(b"\xff"), "-x", "d/diff --git a")
    write(folder, dict.fromkeys(odd, "no newline") | {"empty": "", "loud": "\x1b[2J\r\n"})
    write(folder, {"latin": b"th\xe9\n" * 99, "crlf": "a\r\n\r\nc\r\n", "blob": b"\0\2"})
    write(folder, {"gap": "a\n\nc\n", "utf16": "é".encode("utf-16"), "new-latin": b"\xe9"})
    for name in ("gone", "kind"):
        (folder / name).unlink()
    (folder / "kind").symlink_to("a.txt")
    (folder / "run").chmod(0o755)

    checkout_before = files_of(world.work, with_git=True)
    worktree_before = files_of(folder)
    patch = (await world.cli("diff", "s")).out.encode()
    assert files_of(world.work, with_git=True) == checkout_before
    assert files_of(folder) == worktree_before
    subprocess.run(["git", "apply"], input=patch, cwd=copy, check=True, capture_output=True)
    assert files_of(copy) == files_of(folder)
    stat = [line.split() for line in (await world.cli("diff", "s", "--stat")).out.splitlines()]
    assert ["modified", "binary", "blob"] in stat
    assert ["deleted", "+0", "-1", "gone"] in stat
    assert ["added", "+1", "-0", "new\\nline"] in stat

    on_terminal = f"import pty; pty.spawn([{str(COMMAND)!r}, 'diff', 's'])"
    seen = (await world.spawn(sys.executable, "-c", on_terminal).finished()).out
    assert "+\\x1b[2J\\r" in seen
    assert "\x1b[2J" not in seen

    assert (await world.cli("merge", "s")).err.startswith("Merged s into main")
    assert files_of(world.work) == files_of(copy)
    write(folder, {"a.txt": "three\n"})
    git(world.work, "switch", "-c", "other")
    assert (await world.cli("merge", "s")).status == 2


async def test_a_patch_that_is_too_large_leaves_out_whole_files(world, monkeypatch):
    monkeypatch.setattr(limits, "PATCH_BYTES", 1000)
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world)
        write(session.cwd, {"big": "line\n" * 1000, "small": "fits\n"})
        found = await session.diff()
    assert found.truncated is True
    assert [file.path for file in found.files] == ["big", "small"]
    assert "+fits" in found.patch
    assert "big" not in found.patch


def begin_a_merge(world):
    git(world.work, "switch", "-c", "side")
    commit(world.work, {"side.txt": ""})
    git(world.work, "switch", "main")
    git(world.work, "merge", "--no-ff", "--no-commit", "side")


def fail_to_write_the_last_file(world):
    write(world.work, {".git/info/attributes": "zz filter=broken"})
    for setting in ("smudge=false", "clean=cat", "required=true"):
        git(world.work, "config", *f"filter.broken.{setting}".split("="))


OBSTACLES = {
    "target is main.*other checked out": lambda world: git(world.work, "switch", "-c", "other"),
    "in the way.*\n  a.txt": lambda world: write(world.work, {"a.txt": "mine"}),
    "in the way.*\n  new.txt": lambda world: write(world.work, {"new.txt": "mine"}),
    "conflict with main.*\n  a.txt": lambda world: commit(world.work, {"a.txt": "mine\n"}),
    "a merge is in progress": begin_a_merge,
    "pre-commit hook failed: no": lambda world: hook(world.work, "pre-commit", "echo no; false"),
    "commit-msg hook failed": lambda world: hook(world.work, "commit-msg", "false"),
    "aborted by": lambda world: hook(world.work, "reference-transaction", "! grep -q heads/main"),
    "index.lock": lambda world: write(world.work, {".git/index.lock": ""}),
    "smudge filter": fail_to_write_the_last_file,
}


@pytest.mark.parametrize("cause", OBSTACLES)
async def test_a_merge_that_is_refused_says_why_and_has_changed_nothing(world, cause):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world)
        write(session.cwd, {"a.txt": "two\n", "new.txt": "", "zz": "x"})
        git(session.cwd, "rm", "z.txt")
        OBSTACLES[cause](world)
        before = state_of(world.work, session.cwd)
        with pytest.raises(InvalidRequest, match=cause):
            await session.merge()
        assert state_of(world.work, session.cwd) == before


async def test_files_and_folders_trade_places_but_none_is_lost_on_either_side(world):
    commit(world.work, {"d/inner": "x", ".gitignore": "*.env\n"})
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world)
        git(session.cwd, "rm", "-r", "d", "a.txt")
        write(session.cwd, {"d": "a file", "a.txt/inner": "in a folder"})
        make_repository(f"{session.cwd}/a.txt")
        with pytest.raises(InvalidRequest, match=r"repositories of their own.*\n  a.txt"):
            await session.merge()
        shutil.rmtree(f"{session.cwd}/a.txt/.git")
        write(world.work, {"d/my.env": "ignored"})
        before = state_of(world.work, session.cwd)
        with pytest.raises(InvalidRequest, match=r"in the way.*\n  d/my.env"):
            await session.merge()
        assert state_of(world.work, session.cwd) == before
        (world.work / "d/my.env").unlink()
        await session.merge()
        assert files_of(world.work) == files_of(session.cwd)


async def test_a_link_can_become_a_folder_and_a_refusal_by_git_puts_nothing_back(world):
    (world.work / "link").symlink_to("near")
    commit(world.work, {"near/x": "same", "far/y": "old"})
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world)
        folder = world.home / "worktrees/s"
        (folder / "link").unlink()
        write(folder, {"link/x": "same", "far/y": "new"})
        git(world.work, "sparse-checkout", "set", "--no-cone", "/*", "!/far/")
        (lock := world.work / ".git/index.lock").touch()
        before = state_of(world.work, folder)
        with pytest.raises(InvalidRequest, match=r"index\.lock"):
            await session.merge()
        assert state_of(world.work, folder) == before
        lock.unlink()
        await session.merge()
    assert not (world.work / "link").is_symlink()
    assert (world.work / "link/x").read_text() == "same"
    assert (world.work / "near/x").read_text() == "same"


async def test_a_turn_and_a_merge_never_overlap(world):
    hook(
        world.work,
        "pre-commit",
        f"cd {world.folder}; touch busy; until [ -e go ]; do sleep .02; done",
    )
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world)
        write(session.cwd, {"new.txt": ""})
        turn = await session.prompt("/hang")
        with pytest.raises(InvalidRequest, match="is running"):
            await session.merge()
        await session.cancel()
        await turn.wait()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(session.merge)
            await eventually((world.folder / "busy").exists)
            turn = await session.prompt("/say a")
            with pytest.raises(InvalidRequest, match="is running"):
                await session.remove()
            (world.folder / "go").touch()
        assert (await turn.wait()).text == "a"


async def test_twelve_merges_at_once_all_land_with_no_identity_and_keep_local_changes(world):
    git(world.work, "config", "user.useConfigOnly", "true")
    hook(world.work, "post-merge", "false")
    write(world.work, {"a.txt": "staged"})
    git(world.work, "add", ".")
    write(world.work, {"z.txt": "edited"})
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        sessions = [await create(supervisor, world, f"s{number}") for number in range(12)]
        async with trio.open_nursery() as nursery:
            for session in sessions:
                write(session.cwd, {session.name: ""})
                nursery.start_soon(session.merge)
        again = await sessions[0].merge()
        assert again.into == "main"
        assert again.checkout == str(world.work)
        assert again.commit is None
        for session in sessions:
            await session.remove()
    assert len(files_of(world.work)) == 14
    assert git(world.work, "status", "--porcelain") == "M  a.txt\n M z.txt"
    assert git(world.work, "log", "-1", "--format=%an") == "kandev-trio"


async def test_squashed_work_is_merged_for_as_long_as_the_branch_has_it(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world)
        commit(session.cwd, {"a.txt": "two\n"})
        for text in ("three\n", "four\n"):  # The second must not conflict with the first.
            write(session.cwd, {"a.txt": text})
            merged = await session.merge(squash=True, message=text)
        assert git(world.work, "log", "--format=%s").split() == ["four", "three", "Change", "Begin"]
        assert (await session.merge()).commit is None
        git(world.work, "reset", "--hard", "HEAD^")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.session("s")
        with pytest.raises(InvalidRequest, match="1 unmerged commit"):
            await session.remove()
        git(world.work, "reset", "--hard", merged.commit)
        await session.remove()


@pytest.mark.parametrize(
    ("name", "when", "lands"),
    [
        ("pre-commit", "true", False),
        ("reference-transaction", "[ $1 = prepared ] && grep -q heads/main", False),
        ("post-merge", "true", True),
    ],
)
async def test_a_shutdown_in_a_merge_leaves_all_of_it_or_none(world, name, when, lands):
    async def merge():
        with nullcontext() if lands else pytest.raises(Unavailable):
            await session.merge()

    async with (
        kandev_trio.open_supervisor(world.home) as supervisor,
        trio.open_nursery() as nursery,
    ):
        session = await create(supervisor, world)
        write(session.cwd, {"a.txt": "two\n", "new.txt": ""})
        before = state_of(world.work, session.cwd)
        hook(world.work, name, f"if {when}; then touch {world.folder}/busy; sleep 600; fi")
        nursery.start_soon(merge)
        await eventually((world.folder / "busy").exists)
        supervisor.begin_shutdown()
    ours, theirs = state_of(world.work, session.cwd)
    assert (ours == theirs) if lands else ([ours, theirs] == before)
    assert list(world.work.glob(".git/**/*.lock")) == []


async def test_an_archived_session_keeps_its_record_and_nothing_else(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        old = await create(supervisor, world)
        await first((await old.prompt("/say kept\n/hang")).events(), "message.chunk")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        old = await supervisor.session("s")
        write(old.cwd, {"new.txt": ""})
        with pytest.raises(InvalidRequest, match="unsaved changes"):
            await old.archive()
        await old.archive(force=True)
        assert old.info.archived is True
        assert old.info.attention is None
        assert not Path(old.cwd).exists()
    await world.serve("--resume-stopped")
    async with kandev_trio.connect(world.home) as client:
        old = await client.session("s")
        assert old.state == "stopped"
        assert await client.sessions() == []
        for refused in (old.resume, old.diff, old.merge, lambda: old.prompt("a")):
            with pytest.raises(InvalidRequest, match="is archived"):
                await refused()
        new = await create(client, world)
        assert (await client.session("s")).id == new.id
        assert new.cwd == old.cwd
        assert [each.name for each in await client.sessions(all=True)] == ["s", "s"]
        assert (await first(old.events(), "message.chunk")).text == "kept"
        await old.remove()
        assert git(new.cwd, "branch", "--show-current") == "kandev-trio/s"


@pytest.mark.parametrize("mark", ["--assume-unchanged", "--skip-worktree"])
async def test_an_edit_that_git_is_told_to_overlook_is_not_deleted_in_silence(world, mark):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world)
        git(session.cwd, "update-index", mark, "a.txt", "z.txt")
        write(session.cwd, {"a.txt": "mine\n"})
        with pytest.raises(InvalidRequest, match=r"a\.txt") as refusal:
            await session.remove()
        assert "z.txt" not in str(refusal.value)
        write(session.cwd, {"a.txt": "one\n"})
        await session.remove()
