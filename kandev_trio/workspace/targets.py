"""Finds the branch that a session's work is for, and how the checkouts of a repository stand."""

import os
from pathlib import Path

import attrs

from kandev_trio.protocol.errors import InvalidRequest, MergeRefused
from kandev_trio.protocol.merges import Refusal
from kandev_trio.protocol.records import CopyState, Worktree
from kandev_trio.protocol.validation import shorten
from kandev_trio.workspace import links
from kandev_trio.workspace.git import Git, GitFailed, on_thread, shown
from kandev_trio.workspace.work import BRANCH_PREFIX

HEADS = "refs/heads/"

# A rebase has no ref that lasts exactly as long as it does. Under every ref format it has a folder.
_REBASES = ("rebase-merge", "rebase-apply")


@attrs.frozen
class Head:
    """What is checked out in a folder."""

    git_dir: Path
    branch: str | None
    commit: str
    tree: str
    parents: tuple[str, ...]
    """The first three, at most."""
    merging: str | None
    """The commit that is being merged in, if a merge is open."""
    under_way: str | None
    """Such as "a rebase": what has been begun here, and neither finished nor aborted."""

    @property
    def state(self) -> CopyState:
        return CopyState(
            branch=self.branch and shown(self.branch),
            is_detached=self.branch is None,
            under_way=None if self.merging and self.branch else self.under_way,
        )


async def read_head(git: Git, folder: Path) -> Head:
    """Ask git, because with reftable neither HEAD nor REVERT_HEAD is a file that can be read."""
    said = await git.raw(folder, "rev-parse", "--absolute-git-dir", "--symbolic-full-name", "HEAD")
    git_dir, _, ref = os.fsdecode(said).removesuffix("\n").rpartition("\n")
    names = ("HEAD", "HEAD^{tree}", "MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD")
    ids = await git.ids(folder, *names, "HEAD^1", "HEAD^2", "HEAD^3")
    commit, tree, merging, picking, reverting, *parents = ids
    assert commit and tree, "rev-parse has found HEAD"
    begun = {
        "a rebase": await on_thread(lambda: any(Path(git_dir, it).exists() for it in _REBASES)),
        "a cherry-pick": picking,
        "a revert": reverting,
        "a merge": merging,
    }
    return Head(
        git_dir=Path(git_dir),
        branch=ref.removeprefix(HEADS) if ref.startswith(HEADS) else None,
        commit=commit,
        tree=tree,
        parents=tuple(filter(None, parents)),
        merging=merging,
        under_way=next((what for what, holds in begun.items() if holds), None),
    )


async def checkout_at(git: Git, cwd: str) -> tuple[str, str]:
    """Return the top of the checkout at `cwd`, and the way from there to `cwd`.

    A bare repository stands for the checkout that has its `HEAD`'s branch, or else for itself.
    """
    try:
        top = await git.text(cwd, "rev-parse", "--show-toplevel")
        return top, os.path.relpath(cwd, top)
    except GitFailed:
        if await git.text(cwd, "rev-parse", "--is-bare-repository") != "true":
            raise
    branch = await git.text(cwd, "branch", "--show-current")
    having = next((path for path, its in await _checkouts(git, Path(cwd)) if its == branch), None)
    if having is not None and await on_thread(having.exists):
        return str(having), os.curdir
    return cwd, os.curdir


async def check_name(git: Git, branch: str) -> None:
    """Raise InvalidRequest if no target could have this name."""
    if branch.startswith(BRANCH_PREFIX):
        raise InvalidRequest(f"{shorten(branch)!r} is a session's branch, which is never a target")
    is_valid, _ = await git.ask("/", "check-ref-format", HEADS + branch)
    if not is_valid or branch.startswith(("-", "refs/")) or branch in ("HEAD", "@"):
        raise InvalidRequest(f"{shorten(branch)!r} cannot be the name of a branch")


async def default_target(git: Git, checkout: Path, base: str | None) -> str | None:
    """Return `base` if that is one of the user's local branches, and else the one checked out."""
    if base is not None:
        naming = ("rev-parse", "--verify", "--quiet", "--symbolic-full-name", "--end-of-options")
        ref = await git.text(checkout, *naming, base)
        if ref.startswith(HEADS) and not ref.startswith(HEADS + BRANCH_PREFIX):
            return ref.removeprefix(HEADS)
    return await checked_out(git, checkout)


async def checked_out(git: Git, checkout: Path) -> str | None:
    """Return the user's branch. A session's worktree stands for the main checkout in this."""
    branch = await git.text(checkout, "branch", "--show-current")
    if branch.startswith(BRANCH_PREFIX):
        branch = (await _checkouts(git, checkout))[0][1] or ""
    return branch if branch and not branch.startswith(BRANCH_PREFIX) else None


async def users_checkout(git: Git, worktree: Worktree) -> Path:
    """Return the checkout that a worktree was made from, or the main one if that is gone."""
    if await on_thread(Path(worktree.repository, ".git").exists):
        return Path(worktree.repository)
    await check_is_there(worktree, Path(worktree.git_dir))
    return (await _checkouts(git, Path(worktree.git_dir)))[0][0]


async def check_is_there(worktree: Worktree, git_dir: Path) -> None:
    """Raise GitFailed if the repository that a worktree belongs to has gone."""
    if not await on_thread(git_dir.exists):
        raise GitFailed(
            f"the repository {worktree.repository} is gone; if you have moved it, "
            "put a symbolic link to it at the old path"
        )


async def checkout_with(git: Git, folder: Path, branch: str) -> Path | None:
    """Return the checkout whose files must move with `branch`, if there is one.

    Raises MergeRefused if one is rebasing it: that would end by overwriting the branch.
    """
    having = []
    for checkout, its_branch in await _checkouts(git, folder):
        if its_branch == branch and await on_thread((checkout / ".git").exists):
            having.append(checkout)
        elif its_branch is None and await on_thread(_is_rebasing, checkout, branch):
            raise busy(
                f"a rebase of {branch} is in progress in {checkout}; finish or abort it first"
            )
    if len(having) > 1:
        raise busy(f"{branch} is checked out both in {having[0]} and in {having[1]}")
    return having[0] if having else None


def busy(message: str, paths: tuple[str, ...] = ()) -> MergeRefused:
    return MergeRefused(message, Refusal.CHECKOUT_BUSY, paths)


async def _checkouts(git: Git, folder: Path) -> list[tuple[Path, str | None]]:
    """List a repository's checkouts with their branches, the main one first."""
    found: list[tuple[Path, str | None]] = []
    listing = await git.in_git_folders().raw(folder, "worktree", "list", "--porcelain")
    for line in os.fsdecode(listing).split("\n"):
        key, _, text = line.partition(" ")
        if key == "worktree":
            found.append((Path(text), None))
        elif key == "branch":
            found[-1] = (found[-1][0], text.removeprefix(HEADS))
    if not found:
        raise GitFailed(f"git lists no checkout for {folder}")
    # Git takes the main one to be where its git folder is. For a submodule, or after
    # `--separate-git-dir`, that is wrong. A bare one has no branch.
    main, branch = found[0]
    if branch is not None and await on_thread(_stands_in_for, main, folder):
        found[0] = (folder, branch)
    return found


def _stands_in_for(git_dir: Path, checkout: Path) -> bool:
    return links.follow(checkout / ".git") == git_dir.resolve()


def _is_rebasing(checkout: Path, branch: str) -> bool:
    git_dir = links.git_dir_of(checkout)
    names = (git_dir / rebase / "head-name" for rebase in _REBASES)
    wanted = os.fsencode(HEADS + branch)
    return any(name.is_file() and name.read_bytes().strip() == wanted for name in names)
