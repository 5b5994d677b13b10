"""Moves a target by one commit, and with it the checkout that has it: wholly, or not at all.

Nothing else changes the user's checkout. The order is git's own, so every state on the way is one
that git could have left, but all that is slow or can refuse has been moved to the front:

1. Git checks the new files out into a folder of ours, with the user's filters. Nothing has changed.
2. A `Swap` renames them into place, with the new index.
3. The branch moves, if it is still where it was. **This alone decides whether the merge happened.**

`settle` must follow, however that ends, at the latest in the next boot. It undoes the second step
unless the third was taken.
"""

import os
from contextlib import suppress
from pathlib import Path

from kandev_trio.protocol.merges import MergePlan, listed
from kandev_trio.workspace import diffs, links, swap, targets, work
from kandev_trio.workspace.diffs import ABSENT, SUBMODULE, Changes
from kandev_trio.workspace.git import (
    Git,
    GitFailed,
    joined,
    narrowed_to,
    on_thread,
    shown,
    to_the_end,
)
from kandev_trio.workspace.swap import Swap
from kandev_trio.workspace.targets import HEADS, busy

_TRIES = 3


class Overtaken(Exception):
    """Somebody has moved the target, or checked it out elsewhere. The merge must start over."""


async def check_way_is_clear(
    git: Git, checkout: Path, branch: str, onto: str, changes: Changes
) -> None:
    """Raise MergeRefused or Overtaken if the checkout could not take these changes now."""
    await _check_head(git, checkout, branch, onto)
    await _check_files(git, checkout, changes)


async def land(git: Git, folder: Path, checkout: Path | None, plan: MergePlan, also: str) -> None:
    """Take the three steps. `also` has further lines for `update-ref`, which go with the third."""
    git = git.in_git_folders()  # With no checkout left, `folder` is a bare repository.
    if await work.tip_of(git, folder, plan.into) != plan.onto:
        raise Overtaken
    updates = f"update {HEADS}{plan.into} {plan.commit} {plan.onto}\n{also}"
    if checkout:
        await _swap_files(git, checkout, plan)
        updates += f"update ORIG_HEAD {plan.onto}\n"  # A `post-merge` hook compares with this.
    moving = ("update-ref", "-m", "merge: by kandev-trio", "--stdin")
    try:
        await git.raw(checkout or folder, *moving, stdin=os.fsencode(updates))
    except GitFailed:
        tip = await work.tip_of(git, folder, plan.into)
        if tip == plan.onto:
            raise
        if tip != plan.commit:
            raise Overtaken from None


async def settle(git: Git, folder: Path, checkout: Path | None, plan: MergePlan) -> bool:
    """Clear up after `land`, and return whether the target has moved. It can be repeated."""
    tip, commit = await git.ids(folder, HEADS + plan.into, plan.commit)
    has_landed = bool(
        tip and commit and (tip == commit or await work.contains(git, folder, tip, commit))
    )
    if not has_landed:
        await on_thread(_release_ref_locks, await git.path(folder, HEADS), checkout, plan)
    if checkout is not None and await on_thread((checkout / ".git").exists):
        exchange = await on_thread(_swap_for, checkout, plan, git.umask)
        if not has_landed:
            await _undo(git.without_hooks(), exchange, plan)
        await on_thread(exchange.discard)
    return has_landed


async def after_landing(git: Git, checkout: Path) -> None:
    """Do what `git merge` does last. Nothing here can fail the merge."""
    with suppress(GitFailed):  # A rename has changed each new file's ctime.
        await git.raw(checkout, "update-index", "-q", "--ignore-submodules", "--refresh")
    with suppress(GitFailed):
        await git.hook(checkout, "post-merge", "0")


async def _swap_files(git: Git, checkout: Path, plan: MergePlan) -> None:
    changes = await diffs.changes(git, checkout, plan.onto, plan.commit)
    exchange = await on_thread(_swap_for, checkout, plan, git.umask)
    for _ in range(_TRIES):
        # Stamped before they are examined, so that no edit can come unseen in between.
        index = await to_the_end(exchange.begin)
        old = await on_thread(swap.stamps, checkout, changes)
        await _check_files(git, checkout, changes)
        await _check_out_aside(git, exchange, plan)
        await _check_head(git, checkout, plan.into, plan.onto)
        try:
            return await to_the_end(exchange.apply, changes, old, index)
        except swap.Outdated:
            continue
        except swap.Locked:
            lock = exchange.git_dir / "index.lock"
            raise busy(f"another git is at work in {checkout}, or has left {lock} behind") from None
    raise busy(f"{checkout} keeps changing; merge again when it is at rest")


async def _check_out_aside(git: Git, exchange: Swap, plan: MergePlan) -> None:
    """Have git update a copy of the index, with an empty folder for its work tree.

    It writes just the files that change, as the user's attributes and sparse patterns have it.
    """
    checkout = exchange.checkout
    filters = await git.settings(checkout, r"^filter\..*\.(smudge|process)$")
    # A filter may be a script in the checkout, and expects to be started there.
    in_checkout = {name: f'cd "$KANDEV_TRIO_CHECKOUT"; {it}' for name, it in filters.items() if it}
    aside = git.without_hooks().with_settings(in_checkout)
    aside = aside.with_variables(
        GIT_DIR=str(exchange.git_dir),
        GIT_WORK_TREE=str(exchange.new_files),
        GIT_INDEX_FILE=str(exchange.new_index),
        KANDEV_TRIO_CHECKOUT=str(checkout),
    )
    merge = ("read-tree", "-m", "-u", "--no-recurse-submodules", plan.onto, plan.commit)
    try:
        await aside.raw(exchange.new_files, *merge)
    except GitFailed:
        if await git.raw(checkout, "ls-files", "--unmerged"):
            raise busy(f"{checkout} has unresolved conflicts; resolve them first") from None
        raise


async def _check_head(git: Git, checkout: Path, branch: str, onto: str) -> None:
    head = await targets.read_head(git, checkout)
    if head.under_way:
        raise busy(f"{head.under_way} is in progress in {checkout}; finish or abort it first")
    if head.branch != branch or head.commit != onto:
        raise Overtaken


async def _check_files(git: Git, checkout: Path, changes: Changes) -> None:
    """Refuse if the changes would overwrite anything that is not committed."""
    listing = ("ls-files", "-z", "-v", "--stage", "--cached", "--modified", "--")
    entries = await git.entries(checkout, *listing, *narrowed_to(changes))
    edited, overlooked = await on_thread(_edited_and_overlooked, checkout, changes, entries)
    for path in overlooked:
        if await git.text(checkout, "hash-object", "--", path) != changes[path].old_id:
            edited.add(path)
    edited.update(await on_thread(swap.untracked_in_the_way, checkout, changes))
    if paths := tuple(map(shown, sorted(edited))):
        advice = "commit, stash or move them first"
        raise busy(f"local changes in {checkout} are in the way; {advice}:{listed(paths)}", paths)


def _edited_and_overlooked(
    checkout: Path, changes: Changes, entries: list[str]
) -> tuple[set[str], list[str]]:
    """Of the changing paths, give the staged or edited, and those that git is told to overlook."""
    edited, overlooked, tracked = set[str](), list[str](), set[str]()
    for about, _, path in (entry.partition("\t") for entry in entries):
        if change := changes.get(path):
            tag, mode, blob, stage = about.split()
            tracked.add(path)
            if (mode, blob, stage) != (change.old_mode, change.old_id, "0") or (
                tag.upper() == "C" and mode != SUBMODULE
            ):
                edited.add(path)
            elif tag != "H" and (checkout / path).is_file() and not (checkout / path).is_symlink():
                overlooked.append(path)
    edited.update(it for it in changes if changes[it].old_mode != ABSENT and it not in tracked)
    return edited, overlooked


async def _undo(git: Git, exchange: Swap, plan: MergePlan) -> None:
    """Undo the swap, except where the user has edited, staged or committed something since."""
    checkout = exchange.checkout
    committed = await diffs.changes(git, checkout, plan.onto, "HEAD")
    if paths := await on_thread(exchange.undo, committed):
        unlike = ("diff-index", "--cached", "--name-only", "--no-renames", "-z", plan.commit, "--")
        if ours := set(paths).difference(await git.entries(checkout, *unlike)):
            given = ("--quiet", "--pathspec-from-file=-", "--pathspec-file-nul")
            await git.raw(checkout, "--literal-pathspecs", "reset", *given, stdin=joined(ours))


def _release_ref_locks(heads: Path, checkout: Path | None, plan: MergePlan) -> None:
    """Delete the locks of an `update-ref` of ours that was killed. They hold our commit's id."""
    ours = []
    for lock in heads.rglob("*.lock"):
        with suppress(FileNotFoundError):  # Another git's, which has finished.
            if lock.read_bytes().strip() == plan.commit.encode():
                ours.append(lock)
    if ours and checkout:
        git_dir = _swap_for(checkout, plan).git_dir
        ours = [git_dir / "HEAD.lock", git_dir / "ORIG_HEAD.lock", *ours]
    for lock in ours:
        lock.unlink(missing_ok=True)


def _swap_for(checkout: Path, plan: MergePlan, umask: int | None = None) -> Swap:
    git_dir = links.git_dir_of(checkout)
    return Swap(checkout, git_dir, f"kandev-trio-{plan.commit[:12]}", umask)
