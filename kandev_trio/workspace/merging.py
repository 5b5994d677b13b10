"""Merges a worktree's work into the user's branch.

All that can refuse comes first: `Merge.plan` makes the commits where no branch points at them, and
changes neither checkout. `Merge.apply` then only has to move the two branches forward.
"""

import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

import attrs
import trio

from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.records import Squash, Worktree
from kandev_trio.support.tasks import background
from kandev_trio.workspace import checkout, snapshot, work
from kandev_trio.workspace.git import NO_HOOKS, Git, GitFailed, on_thread, shown

_FALLBACK_IDENTITY = {"name": "kandev-trio", "email": "kandev-trio@localhost"}
_UNDER_WAY = {
    "MERGE_HEAD": "a merge",
    "CHERRY_PICK_HEAD": "a cherry-pick",
    "REVERT_HEAD": "a revert",
    "rebase-merge": "a rebase",
    "rebase-apply": "a rebase",
}
# Each of these overrides a setting of the user's that would make a fast-forward do more.
_ONLY_FORWARD = ("--ff-only", "--no-squash", "--no-autostash", "--no-overwrite-ignore")
_FAST_FORWARD = ("-c", "maintenance.auto=false", "merge", "--quiet", *_ONLY_FORWARD)
_COMMIT_TREE = ("-c", "i18n.commitEncoding=UTF-8", "commit-tree")
_GRACE_SECONDS = 1
_LISTED = 20


@attrs.frozen
class Head:
    """The branch and the commit that are checked out in a folder."""

    folder: Path
    branch: str
    commit: str


@attrs.frozen
class MergePlan:
    """Where the session's branch and the user's are, and where each is to go."""

    source: Head
    saved: str
    """The session's last commit, once all its files are committed."""
    target: Head
    commit: str | None
    """The user's new commit, or None if their branch has all the work."""
    squash: Squash | None


class Merge:
    """One merge. Its methods raise InvalidRequest, and have then changed nothing."""

    def __init__(self, git: Git, worktree: Worktree, *, squash: bool) -> None:
        self._git = git
        self._worktree = worktree
        self._folder = Path(worktree.path)
        self._squash = squash

    async def plan(self, into: Path, subject: str, message: str | None) -> MergePlan:
        """Make the commits of the merge, running the user's hooks, but move no branch.

        `subject` describes the work, for commits that the user gave no `message` for.
        """
        await self._check_version()
        target = await _read_head(self._git, into)
        source = await _read_head(self._git, self._folder)
        await self._find_identity(into)
        ours = await self._with_squashed_history(target)
        with snapshot.scratch_folder() as scratch:
            staged = await snapshot.stage_all(self._git, self._folder, scratch)
            await self._check_none_nested(staged)
            saved = await self._draft(staged, source)
            tree = await self._combine(target, ours, saved)  # Before any hook can touch a file.
            make_commit = partial(self._commit, staged, scratch / "message")
            if has_unsaved := saved != source.commit:
                await self._hook(staged, "pre-commit")
                files = await snapshot.write_tree(staged, self._folder)
                saved = await make_commit(files, message or subject, source.commit)
                tree = await self._combine(target, ours, saved)

            commit: str | None
            if await work.contains(self._git, into, ours, saved):
                return MergePlan(source, saved, target, None, None)
            if self._squash and tree == await self._tree_of(target.commit):
                commit = None
            elif self._squash:
                commit = await make_commit(tree, message or subject, target.commit)
            elif (has_unsaved or not message) and await work.contains(self._git, into, saved, ours):
                commit = saved
            else:
                await self._hook(staged, "pre-merge-commit")
                text = message or f"Merge branch '{source.branch}'"
                commit = await make_commit(tree, text, target.commit, saved)
        squash = Squash(tip=saved, commit=commit or target.commit) if self._squash else None
        return MergePlan(source, saved, target, commit, squash)

    async def apply(
        self, plan: MergePlan, shield: Callable[[], AbstractContextManager[object]]
    ) -> None:
        """Move both branches. `shield` protects the clean-up, for as long as it may take."""
        git, target = self._git, plan.target
        for head in (target, plan.source):
            if await _read_head(git, head.folder) != head:
                raise InvalidRequest(f"HEAD has moved in {head.folder} meanwhile; merge again")
        if plan.commit is None:
            with shield():
                await self._save(plan)
            return
        await _check_nothing_overwritten(git, target, plan.commit)
        failure = GitFailed("git did not move the branch")
        has_moved = False
        try:
            await _fast_forward(git, target, plan.commit)
        except GitFailed as error:  # A hook may also fail once the branch has moved.
            failure = error
        finally:
            with shield():
                if has_moved := await _finish_or_undo(git, target, plan.commit):
                    await self._save(plan)
        if not has_moved:
            raise failure

    async def _save(self, plan: MergePlan) -> None:
        """Move the session's own branch to the commit that holds its uncommitted files."""
        if plan.saved != plan.source.commit:
            move = ("update-ref", "-m", "commit: for a merge", "HEAD", plan.saved)
            # The work is merged. At worst it stays uncommitted here as well, which loses nothing.
            with suppress(GitFailed):
                await self._git.raw(self._folder, *NO_HOOKS, *move, plan.source.commit)
                await self._git.raw(self._folder, *NO_HOOKS, "reset", "--quiet")

    async def _combine(self, target: Head, ours: str, theirs: str) -> str:
        """Return the merged tree, or refuse if it has conflicts or cannot be checked out."""
        merge = ("merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", ours, theirs)
        is_clean, entries = await self._git.ask(target.folder, *merge)
        if not is_clean:
            raise InvalidRequest(
                f"the work would conflict with {target.branch}; merge {target.branch} into "
                f"{self._folder} and resolve that there, or have the agent do it:"
                + _listed(entries[1:])
            )
        await _check_nothing_overwritten(self._git, target, entries[0])
        return entries[0]

    async def _with_squashed_history(self, target: Head) -> str:
        """Return the target's commit, or a temporary one that also descends from what was squashed.

        Without that, work that goes on after a squash would conflict with its own earlier half.
        """
        tips = await work.squashed(self._git, target.folder, self._worktree, target.commit)
        if not tips:
            return target.commit
        tree = await self._tree_of(target.commit)
        return await self._commit_tree(tree, (target.commit, *tips), "-m", "Stand-in")

    async def _draft(self, staged: Git, source: Head) -> str:
        """Return a commit with all the staged files, to try the merge before any hook runs."""
        tree = await snapshot.write_tree(staged, self._folder)
        if tree == await self._tree_of(source.commit):
            return source.commit
        return await self._commit_tree(tree, (source.commit,), "-m", "Stand-in")

    async def _commit(self, staged: Git, file: Path, tree: str, text: str, *parents: str) -> str:
        """Make a commit that is to stay. Its message goes by way of `file`, for the user's hook."""
        await on_thread(file.write_bytes, text.strip().encode() + b"\n")
        await self._hook(staged, "commit-msg", str(file))
        setting = ("config", "--type=bool", "--default=false", "commit.gpgSign")
        sign = ["-S"] if await self._git.text(self._folder, *setting) == "true" else []
        return await self._commit_tree(tree, parents, *sign, "-F", str(file))

    async def _commit_tree(self, tree: str, parents: tuple[str, ...], *options: str) -> str:
        links = [word for parent in parents for word in ("-p", parent)]
        return await self._git.text(self._folder, *_COMMIT_TREE, tree, *links, *options)

    async def _hook(self, staged: Git, name: str, *arguments: str) -> None:
        if hook := await checkout.find_hook(self._git, self._worktree, name):
            await staged.hook(hook, self._folder, *arguments)

    async def _tree_of(self, commit: str) -> str:
        return await self._git.text(self._folder, "rev-parse", f"{commit}^{{tree}}")

    async def _check_none_nested(self, staged: Git) -> None:
        """Git would commit just a pointer to a repository that goes with the worktree."""
        known = await work.submodules(self._git, self._folder)
        if nested := [n for n in await work.submodules(staged, self._folder) if n not in known]:
            raise InvalidRequest(
                f"these folders in {self._folder} are repositories of their own, so their files "
                "would be left out; delete their .git, or ignore them:" + _listed(nested)
            )

    async def _check_version(self) -> None:
        version = await self._git.text("/", "version")
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < (2, 38):
            raise InvalidRequest(f"merge needs git 2.38 or newer, and this is {version}")

    async def _find_identity(self, into: Path) -> None:
        """Where git knows of nobody, as on a fresh server, the commits are in our name."""
        for role in ("AUTHOR", "COMMITTER"):
            try:
                await self._git.text(self._folder, "var", f"GIT_{role}_IDENT")
            except GitFailed:
                for part, fallback in _FALLBACK_IDENTITY.items():
                    known = await self._git.text(into, "config", "--default=", f"user.{part}")
                    variable = {f"GIT_{role}_{part.upper()}": known or fallback}
                    self._git = self._git.with_variables(**variable)


# Moving the user's checkout forward: wholly, or not at all.


async def _read_head(git: Git, folder: Path) -> Head:
    """Read what is checked out. Refuse unless it is a branch, with nothing half done."""
    git_dir = (await git.path(folder, "HEAD")).parent
    for name, what in _UNDER_WAY.items():
        if await on_thread((git_dir / name).exists):
            raise InvalidRequest(f"{what} is in progress in {folder}; finish or abort it first")
    if await git.raw(folder, "ls-files", "--unmerged"):
        raise InvalidRequest(f"{folder} has unresolved conflicts; resolve them first")
    if not (branch := await git.text(folder, "branch", "--show-current")):
        raise InvalidRequest(f"HEAD is detached in {folder}; check out a branch there first")
    return Head(folder, branch, await git.text(folder, "rev-parse", "--verify", "HEAD"))


async def _check_nothing_overwritten(git: Git, head: Head, tree: str) -> None:
    """Refuse if checking out `tree` would overwrite something that is not committed."""
    changed = await work.changed_paths(git, head.folder, head.commit, tree)
    status = ("status", "--porcelain", "-z", "-uno", "--no-renames", "--ignore-submodules=all")
    edited = {entry[3:] for entry in await git.entries(head.folder, *status)}

    def is_taken(path: str) -> bool:
        if any(str(parent) in changed for parent in Path(path).parents):
            return False  # What is seen there lies behind a link, which is to go.
        place = head.folder / path
        return place.is_symlink() or place.is_file()

    new = [path for path, letter in changed.items() if letter == "A"]
    taken = await on_thread(lambda: set(filter(is_taken, new)))
    if in_the_way := sorted(taken | edited.intersection(changed)):
        raise InvalidRequest(
            f"local changes in {head.folder} are in the way; commit, stash or move them first:"
            + _listed(in_the_way)
        )


async def _fast_forward(git: Git, head: Head, commit: str) -> None:
    """Move the checkout to `commit`. Follow this with `_finish_or_undo`, however it ends.

    Killing git in the middle leaves half a checkout, so a cancel first gives it a moment to finish.
    """
    finishing = trio.CancelScope(shield=True)

    async def limit_after_cancel() -> None:
        try:
            await trio.sleep_forever()
        finally:
            finishing.relative_deadline = _GRACE_SECONDS

    async with background() as nursery:
        nursery.start_soon(limit_after_cancel)
        with finishing:
            await git.raw(head.folder, *_FAST_FORWARD, commit)


async def _finish_or_undo(git: Git, head: Head, commit: str) -> bool:
    """Return whether the branch has `commit`. If git stopped half-way, undo what it wrote."""
    folder = head.folder
    if not await git.text(folder, "rev-list", "-1", commit, "--not", "HEAD", "--"):
        return True
    if await git.text(folder, "rev-parse", "HEAD") == head.commit:
        try:
            await _put_back(git, head, commit)
        except GitFailed as error:
            raise GitFailed(f"the merge stopped half-way; see `git status`. {error}") from None
    return False


def _listed(paths: list[str]) -> str:
    """Format paths as indented lines, to follow a sentence."""
    lines = [shown(path) for path in paths[:_LISTED]]
    if len(paths) > _LISTED:
        lines.append(f"and {len(paths) - _LISTED} more")
    return "".join(f"\n  {line}" for line in lines)


async def _put_back(git: Git, head: Head, commit: str) -> None:
    """Restore the files of an interrupted checkout to `head`.

    Only those that are missing or exactly as in `commit` are touched, so no edit that the user has
    made meanwhile is lost.
    """
    folder = head.folder
    changed = await work.changed_paths(git, folder, head.commit, commit)
    with snapshot.scratch_folder() as scratch:
        theirs = git.with_variables(GIT_INDEX_FILE=str(scratch / "index"))
        await theirs.raw(folder, *NO_HOOKS, "read-tree", commit)
        await theirs.raw(folder, *NO_HOOKS, "update-index", "-q", "--refresh")
        unlike = set(await theirs.entries(folder, "diff-files", "--name-only", "-z"))
    missing = await on_thread(lambda: {p for p in changed if not os.path.lexists(folder / p)})
    tagged = await git.entries(folder, "ls-files", "-t", "-z")
    missing -= {entry[2:] for entry in tagged if entry[0] == "S"}  # Outside a sparse checkout.
    written = {path for path, letter in changed.items() if letter != "D" and path not in unlike}
    new = {path for path, letter in changed.items() if letter == "A"}
    for path in written & new:
        if not await on_thread(os.path.isdir, folder / path):
            await on_thread((folder / path).unlink)
    await _run_on_paths(git, folder, written & new, "reset")
    await _run_on_paths(git, folder, (written | missing) - new, "checkout", "HEAD")


async def _run_on_paths(git: Git, folder: Path, paths: set[str], *command: str) -> None:
    if paths:  # Given none, git would act on the whole checkout.
        given = ("--quiet", "--pathspec-from-file=-", "--pathspec-file-nul")
        names = b"\0".join(map(os.fsencode, paths))
        await git.raw(folder, *NO_HOOKS, "--literal-pathspecs", *command, *given, stdin=names)
