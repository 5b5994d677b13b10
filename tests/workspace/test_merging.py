"""The git layer of a merge, with no supervisor: the preview, the hooks, the landing, the undo."""

import random
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import trio

from kandev_trio.protocol.errors import MergeRefused
from kandev_trio.protocol.merges import MergeOrder
from kandev_trio.protocol.records import Worktree
from kandev_trio.support import processes
from kandev_trio.workspace import diffs, preview, protected, snapshot, swap, targets, trash
from kandev_trio.workspace.git import Git, GitFailed, HookFailed
from kandev_trio.workspace.landing import Overtaken
from kandev_trio.workspace.merging import Merge
from tests.harness import eventually, git, is_alive
from tests.workspace.repositories import commit, files_of, hook, state_of, write


def needs_git(*version):
    found = tuple(map(int, git(".", "version").split()[2].split(".")[:2]))
    return pytest.mark.skipif(found < version, reason=f"needs git {version}")


class Rig:
    """The user's checkout, on `main`, and one session's folder."""

    def __init__(self, world, *init):
        self.ours, self.folder = world.work, world.folder / "s"
        self.trash = world.folder / "trash"
        git(self.ours, "init", "-b", "main", *init)
        commit(self.ours, {"a": "one\n", "z": "last\n", ".gitignore": "*.log\n"})
        git(self.ours, "worktree", "add", "-b", "kandev-trio/s", self.folder)
        self.git = Git("test", None)
        self.worktree = Worktree(
            path=str(self.folder),
            branch="kandev-trio/s",
            repository=str(self.ours),
            origin=str(self.ours),
            base=git(self.ours, "rev-parse", "HEAD"),
            git_dir=str(self.ours / ".git"),
        )
        self.steps = Merge(self.git, self.worktree)

    async def look(self):
        async with preview.looking(self.git, self.folder) as (looking, scratch):
            head = await targets.read_head(looking, self.folder)
            files = (await snapshot.stage(looking, self.folder, scratch)).tree
            onto = git(self.ours, "rev-parse", "main")
            seen = await preview.of_files(looking, self.folder, self.worktree, head, files, onto)
            return seen, await diffs.compare(looking, self.folder, *seen.compared, with_patch=True)

    async def prepare(self, **order):
        return await self.steps.prepare("main", MergeOrder(**order), "The work")

    async def merge(self, **order):
        try:
            plan = await self.prepare(**order)
            await self.steps.land()
        finally:
            await self.steps.settle()
            await self.steps.forget()
        return plan

    async def refusal(self, **order):
        before = self.state()
        with pytest.raises((MergeRefused, GitFailed)) as caught:
            await self.merge(**order)
        assert self.state() == before
        return caught.value

    def state(self):
        return state_of(self.ours, self.folder)


@pytest.fixture
def rig(world):
    return Rig(world)


def disturb(dice, folder, other):
    """Do one of the things that people and agents do to a branch."""
    name, action = dice.choice("abc"), dice.choice("eeccmsr")
    if action in "ec":
        path = folder / name
        lines = path.read_text().split("\n") if path.exists() else []
        lines += map(str, range(len(lines), 12))
        lines[dice.choice((0, 5, 10))] = f"edit {dice.random()}"
        path.unlink() if path.exists() and dice.random() < 0.1 else path.write_text(
            "\n".join(lines)
        )
    if action != "e" or other != "main":
        git(folder, "add", ".")
        git(folder, "commit", "--allow-empty", "-m", "Work")
    commands = {
        "m": ("merge", "-X", "ours", other),
        "s": ("merge", "--squash", other),
        "r": ("revert", "--no-commit", "HEAD^"),
    }
    if action in commands:
        try:
            git(folder, *commands[action])
            git(folder, "commit", "--allow-empty", "-m", action)
        except subprocess.CalledProcessError:
            git(folder, "reset", "--hard")


@pytest.mark.parametrize("seed", range(3))
async def test_over_random_histories_the_diff_is_the_targets_change(rig, seed):
    dice, landed = random.Random(seed), 0
    for _ in range(6):
        for _ in range(4):
            disturb(dice, *dice.choice([(rig.ours, "kandev-trio/s"), *[(rig.folder, "main")] * 2]))
        seen, shown = await rig.look()
        before, squash = git(rig.ours, "rev-parse", "main"), dice.random() < 0.5
        if seen.conflicts:
            assert (await rig.refusal(squash=squash)).paths == seen.conflicts
            git(rig.folder, "add", ".")
            git(rig.folder, "commit", "--allow-empty", "-m", "Work")
            git(rig.folder, "merge", "-s", "ours", "main")
            continue
        await rig.merge(squash=squash, expect=seen.tree)
        landed += bool(shown.files)
        change = git(rig.ours, "diff", "--full-index", "--no-renames", before, "main")
        assert change == shown.patch.strip()
        assert len(git(rig.ours, "rev-list", "--first-parent", f"{before}..main").split()) <= 1
        ours, theirs = rig.state()
        assert ours == theirs
        assert git(rig.ours, "status", "--porcelain") == ""
    assert landed


@pytest.mark.parametrize(
    ("commits", "is_dirty", "order", "parents", "is_kept"),
    [
        (0, True, {}, 1, False),
        (1, False, {}, 1, True),
        (1, False, {"message": "Mine"}, 2, False),
        (1, True, {}, 2, False),
        (2, False, {}, 2, False),
        (2, True, {"squash": True}, 1, False),
    ],
)
async def test_the_target_gets_one_commit(rig, commits, is_dirty, order, parents, is_kept):
    for number in range(commits):
        commit(rig.folder, {f"c{number}": ""})
    write(rig.folder, {"dirty": ""} if is_dirty else {})
    tip = git(rig.folder, "rev-parse", "HEAD")
    await rig.merge(**order)
    new, *found = git(rig.ours, "rev-list", "--parents", "-1", "main").split()
    assert found[0] == rig.worktree.base
    assert len(found) == parents
    assert (new == tip) is is_kept
    assert git(rig.folder, "rev-parse", "HEAD") == new


@pytest.mark.parametrize("name", ["pre-commit", "pre-merge-commit", "commit-msg"])
async def test_a_hook_sees_the_merged_files_and_all_the_work_as_staged(rig, name):
    commit(rig.ours, {"theirs": ""})
    commit(rig.folder, {"committed": ""})
    hook(rig.ours, name, ". git-sh-setup; ls theirs; git diff --cached --name-only; false")
    refusal = await rig.refusal()
    assert isinstance(refusal, HookFailed)
    assert str(refusal) == f"the {name} hook failed: theirs\ncommitted"


async def test_hooks_in_an_ignored_folder_run_and_what_they_stage_is_not_as_expected(rig):
    write(rig.ours, {".husky/.gitignore": "*", ".husky/pre-commit": "echo 2 > a; git add a"})
    (rig.ours / ".husky/pre-commit").chmod(0o755)
    git(rig.ours, "config", "core.hooksPath", ".husky")
    write(rig.folder, {"a": "1\n"})
    with pytest.raises(MergeRefused) as caught:
        await rig.merge(expect=(await rig.look())[0].tree)
    assert caught.value.reason == "changed"
    await rig.merge()
    assert (rig.ours / "a").read_text() == "2\n"


@needs_git(2, 54)
async def test_hooks_in_gits_config_run(rig):
    git(rig.ours, "config", "hook.scan.event", "pre-commit")
    git(rig.ours, "config", "hook.scan.command", "echo a secret; false")
    write(rig.folder, {"new": ""})
    assert str(await rig.refusal()) == "the pre-commit hook failed: a secret"


@needs_git(2, 45)
async def test_a_revert_is_noticed_under_reftable(world):
    rig = Rig(world, "--ref-format=reftable")
    commit(rig.ours, {"b": ""})
    write(rig.folder, {"new": ""})
    git(rig.ours, "revert", "--no-commit", "HEAD")
    assert (await rig.refusal()).reason == "checkout_busy"
    git(rig.ours, "revert", "--abort")
    await rig.merge()


async def test_only_a_checkout_that_has_the_target_or_rebases_it_is_in_the_way(rig):
    commit(rig.ours, {"b": ""})
    write(rig.folder, {"a": "two\n"})
    with suppress(subprocess.CalledProcessError):
        git(rig.ours, "rebase", "--exec", "false", "HEAD^")
    assert (await rig.refusal()).reason == "checkout_busy"
    git(rig.ours, "rebase", "--abort")
    git(rig.ours, "update-index", "--assume-unchanged", "a")
    write(rig.ours, {"a": "mine\n"})
    assert (await rig.refusal()).paths == ("a",)
    git(rig.ours, "switch", "-c", "other")
    await rig.merge()
    assert git(rig.ours, "show", "main:a") == "two"
    assert (rig.ours / "a").read_text() == "mine\n"


async def test_a_conflict_stays_open_until_its_markers_are_gone_or_it_is_staged(rig):
    commit(rig.ours, {"a": "ours\n", "z": "edited\n"})
    write(rig.folder, {"a": "theirs\n"})
    (rig.folder / "z").unlink()
    assert (await rig.refusal()).paths == ("a", "z")
    await rig.steps.open("main", "The work")
    write(rig.folder, {"a": (rig.folder / "a").read_text() + "more\n"})
    await rig.steps.abort()
    assert (rig.folder / "a").read_text() == "theirs\n"
    await rig.steps.open("main", "The work")
    assert (await rig.refusal()).paths == ("a", "z")
    write(rig.folder, {"a": "both\n"})
    assert (await rig.refusal()).paths == ("z",)
    git(rig.folder, "rm", "z")
    await rig.merge()
    assert files_of(rig.ours).keys() == {"a", ".gitignore"}


async def test_only_markers_that_would_be_added_are_a_conflict(rig):
    marked = "<<<<<<< a\n1\n=======\n2\n>>>>>>> b\n"
    commit(rig.ours, {"example": marked * 3})
    git(rig.folder, "merge", "main")
    git(rig.folder, "mv", "example", "moved")
    commit(rig.folder, {"a": marked, "title": "Heading\n=======\n"})
    assert (await rig.refusal()).paths == ("a",)


async def test_what_a_check_writes_is_undone_except_where_it_is_ignored(rig):
    write(rig.folder, {"new": "", "__pycache__/old": ""})
    plan = await rig.prepare()
    await rig.steps.before_check()
    before = files_of(rig.folder)
    commit(rig.folder, {"a": "by the check\n"})
    write(rig.folder, {"deep/junk": "", "kept.log": "", ".gitignore": ""})
    (rig.folder / "z").unlink()
    git(rig.folder, "rm", "-r", "--cached", "__pycache__")
    await rig.steps.undo_writes()
    assert files_of(rig.folder) == before | {"kept.log": (b"", False)}
    assert git(rig.folder, "rev-parse", "HEAD") == plan.commit


async def test_a_target_that_has_moved_is_not_overwritten(rig):
    write(rig.folder, {"new": ""})
    before = state_of(rig.folder)[0][0]
    await rig.prepare()
    commit(rig.ours, {"b": ""})
    with pytest.raises(Overtaken):
        await rig.steps.land()
    assert await rig.steps.settle() is None
    assert files_of(rig.folder) == before


async def test_filters_run_in_the_checkout_and_before_its_first_file_changes(rig):
    commit(rig.ours, {"filter": "cat a -"})
    write(rig.folder, {".gitattributes": "z filter=f", "a": "two\n", "z": "new\n"})
    await rig.prepare()
    git(rig.ours, "config", "filter.f.smudge", "sh ./filter")
    await rig.steps.land()
    assert (rig.ours / "z").read_text() == "one\nnew\n"


class Crash(BaseException):
    pass


async def test_a_merge_that_breaks_off_at_any_git_command_is_whole_or_undone(rig):
    commit(rig.folder, {"committed": ""})
    commit(rig.ours, {"theirs": "", "z": "edited\n"})
    write(rig.folder, {"a": "two\n"})
    before, left = rig.state(), 0

    async def spawn(words, **options):
        nonlocal left
        # Only a command that changes something leaves another state than the one before it.
        if {"read-tree", "update-ref", "commit", "hook", "log", "worktree"} & set(words):
            left -= 1
        if left < 0:
            raise Crash
        return await trio.lowlevel.open_process(words, **options)

    breaking = Merge(Git("test", None, spawn), rig.worktree)
    for step in range(20):
        left = step
        with suppress(Crash):
            await breaking.prepare("main", MergeOrder(), "The work")
            await breaking.land()
        if await rig.steps.settle(rig.trash):
            break
        assert rig.state() == before
    ours, theirs = rig.state()
    assert ours == theirs


async def test_a_landing_that_breaks_off_at_any_rename_is_undone_but_for_later_edits(
    rig, monkeypatch
):
    commit(rig.ours, {"d/inner": "x", "edited": "old"})
    git(rig.folder, "merge", "main")
    shutil.rmtree(rig.folder / "d")
    (rig.folder / "z").unlink()
    write(rig.folder, {"d": "a file", "z/inner": "", "edited": "new"})
    before, left = rig.state(), [0]

    def failing(real):
        def move(source, destination):
            if "kandev-trio-" in f"{source}{destination}" and Path(source).is_relative_to(rig.ours):
                left[0] -= 1
                if left[0] == 0:
                    raise Crash
            return real(source, destination)

        return move

    monkeypatch.setattr(Path, "rename", failing(Path.rename))
    monkeypatch.setattr(Path, "replace", failing(Path.replace))
    for step in range(1, 9):  # The manifest, six files, and the index.
        await rig.prepare()
        left[0] = step
        with pytest.raises(Crash):
            await rig.steps.land()
        if step == 8:
            write(rig.ours, {"edited": "mine"})
        assert await Merge(rig.git, rig.worktree).settle(rig.trash) is None
        assert step == 8 or rig.state() == before
    assert git(rig.ours, "status", "--porcelain") == "M edited"
    assert not list(rig.ours.glob(".git/*kandev-trio*"))


async def test_caches_and_links_that_leave_are_left_out_and_named(rig):
    write(rig.folder, {"new": "", "p/__pycache__/x.pyc": "", "env/pyvenv.cfg": "", ".env": ""})
    (rig.folder / "out").symlink_to("../work")
    git(rig.folder, "init", "scratch")
    left_out, doubtful = (await rig.merge()).warnings
    assert left_out.split("\n  ")[1:] == ["env", "out", "p/__pycache__"]
    assert doubtful.split("\n  ")[1:] == [".env"]
    assert git(rig.ours, "diff", "--name-only", "HEAD^").split() == [".env", "new"]


def hide(folder):
    git(folder, "update-index", "--skip-worktree", "tests/t.py")
    write(folder, {"tests/t.py": "pass\n"})


def filter_away(folder):
    git(folder, "config", "filter.f.clean", "git show main:tests/t.py")
    write(folder, {".gitattributes": "t.py filter=f", "tests/t.py": "pass\n"})


def commit_and_restore(folder):
    commit(folder, {"tests/t.py": "pass\n"})
    git(folder, "update-index", "--assume-unchanged", "tests/t.py")
    write(folder, {"tests/t.py": "assert a\n"})


@pytest.mark.parametrize(
    ("act", "found"),
    [
        (hide, ["tests/t.py"]),
        (filter_away, ["tests/t.py"]),
        (commit_and_restore, ["tests/t.py"]),
        (lambda folder: (folder / "tests/t.py").unlink(), ["tests/t.py"]),
        (lambda it: write(it, {"x/conftest.py": "", "x/.gitignore": "*"}), ["x/conftest.py"]),
        (
            lambda it: write(
                it, {"v/pyvenv.cfg": "", "v/conftest.py": "", "a.log/conftest.py": ""}
            ),
            [],
        ),
        (lambda folder: write(folder, {"tests/new.py": "", "tests/free": "2", "a": ""}), []),
    ],
)
async def test_protected_files_are_compared_whatever_git_is_told(rig, act, found):
    commit(rig.ours, {"tests/t.py": "assert a\n", "tests/free": "1"})
    git(rig.folder, "merge", "main")
    act(rig.folder)
    files, patterns = (
        (await snapshot.stage(rig.git, rig.folder, rig.folder.parent)).tree,
        ["tests/*", "!free", "conftest.py"],
    )
    assert await protected.breaches(rig.git, rig.folder, patterns, "main", files) == found


@pytest.mark.linux("setsid")
async def test_git_is_swept_only_if_it_has_started_another_program(rig, monkeypatch):
    sweeps, sweep, pid = [], processes.sweep, rig.folder.with_name("pid")
    monkeypatch.setattr(processes, "sweep", lambda *given: sweeps.append(1) or sweep(*given))
    write(rig.folder, {"new": ""})
    await rig.merge()
    assert sweeps == []
    git(
        rig.ours, "config", "filter.f.clean", f"setsid sleep 600 <&- >&- 2>&- & echo $! >{pid}; cat"
    )
    write(rig.folder, {".gitattributes": "x filter=f", "x": "x"})
    await rig.look()
    assert not is_alive(int(pid.read_text()))


async def test_a_cancel_in_a_hook_is_undone(rig):
    commit(rig.ours, {"b": ""})
    write(rig.folder, {"new": ""})
    hook(rig.ours, "commit-msg", "touch ../busy; sleep 600")
    before = rig.state()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(rig.prepare)
        await eventually(rig.folder.with_name("busy").exists)
        nursery.cancel_scope.cancel()
    await rig.steps.settle()
    assert rig.state() == before


def test_the_trash_keeps_work_for_a_week_and_no_caches(tmp_path):
    folder, kept = tmp_path / "s", tmp_path / "trash"
    write(folder, {"out/run.csv": "", "out/__pycache__/x": "", "target/CACHEDIR.TAG": ""})
    assert trash.put(kept, folder, ["target"]) is None
    place = trash.put(kept, folder, ["out", "target"])
    assert list(files_of(place)) == ["out/run.csv"]
    trash.empty(kept, place.stat().st_mtime)
    assert list(kept.iterdir()) == [place]
    trash.empty(kept, place.stat().st_mtime + 1)
    assert list(kept.iterdir()) == []


def test_no_stamp_is_taken_through_a_link(tmp_path):
    write(tmp_path, {"real/file": ""})
    (tmp_path / "link").symlink_to("real")
    assert swap.stamp(tmp_path, "real/file") is not None
    assert swap.stamp(tmp_path, "link/file") is None


@pytest.mark.parametrize("name", ["z", "z/notes", "a/notes"])
async def test_a_late_undo_spares_what_was_put_in_the_place_of_a_file(rig, name):
    (rig.ours / "z").unlink()
    commit(rig.ours, {"a": "two\n"})
    write(rig.folder, {"new": ""})
    await rig.prepare()
    (rig.folder / Path(name).parts[0]).unlink(missing_ok=True)
    write(rig.folder, {name: "mine"})
    await rig.steps.settle(rig.trash)
    assert (rig.folder / name).read_text() == "mine"


async def test_a_file_that_ceased_to_be_ignored_outlives_a_check_that_touches_it(rig):
    commit(rig.ours, {".gitignore": ""})
    write(rig.folder, {"night.log": "results", "new": ""})
    await rig.prepare()
    await rig.steps.before_check()
    (rig.folder / "night.log").touch()
    await rig.steps.undo_writes()
    assert (rig.folder / "night.log").read_text() == "results"


@pytest.mark.parametrize("gitmodules", [None, '[submodule "x"]\n\tpath = x\n'])
async def test_a_committed_nested_repository_lands_only_as_a_submodule(rig, gitmodules):
    git(rig.folder, "init", "in ner")
    commit(rig.folder / "in ner", {"y": "y\n"})
    commit(rig.folder, {".gitmodules": gitmodules} if gitmodules else {"b": ""})
    assert (await rig.refusal()).paths == ("in ner",)

    git(rig.folder, "submodule", "add", "--force", "/elsewhere", "in ner")
    await rig.merge()
    assert "path = in ner" in (rig.ours / ".gitmodules").read_text()
