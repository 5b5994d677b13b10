"""Turns a worktree's files into a git tree and back, through an index that is not its own."""

import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import attrs

from kandev_trio.protocol.records import Snapshot
from kandev_trio.workspace import diffs, strays
from kandev_trio.workspace.diffs import SUBMODULE, Change
from kandev_trio.workspace.git import (
    OBJECT_ID,
    Git,
    GitFailed,
    as_lines,
    joined,
    on_thread,
    scratch_folder,
)

# A split index would write into the repository, and `safecrlf` would refuse the agent's files.
QUIETLY = ("-c", "core.splitIndex=false", "-c", "core.safecrlf=false")
UNTRACKED = ("ls-files", "--others", "--exclude-standard", "-z")


@attrs.frozen
class Staged:
    """A checkout's files, staged in a copy of its index."""

    index: Path
    tree: str
    nested: tuple[str, ...]
    """The folders that are repositories of their own, and have files, which git cannot stage."""
    left_out: tuple[str, ...]
    """What `strays.among` has found."""


async def with_index_copy(git: Git, folder: Path, scratch: Path) -> Git:
    """Copy a checkout's index into `scratch`, and return a git without hooks that uses the copy."""
    # `copy2` keeps the file's time, by which git knows which of its entries it cannot trust.
    await on_thread(shutil.copy2, await git.path(folder, "index"), scratch / "index")
    return git.without_hooks().with_variables(GIT_INDEX_FILE=str(scratch / "index"))


async def stage(
    git: Git, folder: Path, scratch: Path, tracking: str | None = None, *, with_strays: bool = False
) -> Staged:
    """Stage all but the ignored files in an index in `scratch`.

    The files of the tree `tracking` count as tracked, in place of those in the folder's own index.
    """
    git = await with_index_copy(git, folder, scratch)
    if tracking:
        # Of a submodule that is not checked out, only the index says which commit it is at.
        comparing = ("diff-index", "--cached", "--ignore-submodules=none", "-z", tracking, "--")
        unlike = await git.entries(folder, *comparing)
        changes = dict(zip(unlike[1::2], map(Change.parse, unlike[::2]), strict=True))
        await git.raw(folder, *QUIETLY, "read-tree", "--reset", "-i", tracking)
        submodules = {path: it for path, it in changes.items() if it.new_mode == SUBMODULE}
        await _put_in_index(git, folder, submodules)
    # Not `add --all`, which fails at a repository that has no commit yet.
    await git.raw(folder, *QUIETLY, "add", "--update", "--sparse")
    untracked = await git.entries(folder, *UNTRACKED)
    left_out = [] if with_strays else await strays.among(git, folder, untracked)
    untracked = await on_thread(strays.without, left_out, untracked)
    if new := [path for path in untracked if not path.endswith("/")]:
        adding = ("update-index", "--add", "--remove", "--replace", "-z", "--stdin")
        await git.raw(folder, *QUIETLY, *adding, stdin=joined(new))
    return Staged(
        index=scratch / "index",
        tree=await git.text(folder, *QUIETLY, "write-tree"),
        nested=await on_thread(_nested, folder, untracked),
        left_out=tuple(left_out),
    )


def _nested(folder: Path, untracked: Iterable[str]) -> tuple[str, ...]:
    repositories = (path[:-1] for path in untracked if path.endswith("/"))
    return tuple(path for path in repositories if len([*(folder / path).iterdir()]) > 1)


async def take(git: Git, folder: Path, tracking: str | None = None) -> Snapshot:
    """Record the checkout's commit and its present files. See `stage` for `tracking`."""
    return (await take_with_nested(git, folder, tracking))[0]


async def take_with_nested(
    git: Git, folder: Path, tracking: str | None = None
) -> tuple[Snapshot, tuple[str, ...]]:
    """As `take`, and also list the nested repositories, which no snapshot can hold."""
    async with scratch_folder() as scratch:
        staged = await stage(git, folder, scratch, tracking, with_strays=True)
    tip, merging = await git.ids(folder, "HEAD", "MERGE_HEAD")
    if tip is None:
        raise GitFailed(f"{folder} has no commit checked out")
    unmerged = await git.raw(folder, "ls-files", "--unmerged", "-z") if merging else b""
    now = Snapshot(tip=tip, tree=staged.tree, merging=merging, unmerged=unmerged.decode("latin-1"))
    return now, staged.nested


def set_merge_head(git_dir: Path, commit: str | None) -> None:
    """Say what the next commit's second parent is. Git has no command for just that. It blocks."""
    for name, text in (("MERGE_MODE", "no-ff"), ("MERGE_HEAD", f"{commit}\n")):
        if commit:
            (git_dir / name).write_text(text)
        else:
            (git_dir / name).unlink(missing_ok=True)


async def existing(git: Git, folder: Path, ids: Iterable[str]) -> list[str]:
    """Return those of `ids` that the repository has. No ref keeps a snapshot from being pruned."""
    return list(filter(None, await git.ids(folder, *filter(OBJECT_ID.fullmatch, ids))))


async def pack(
    git: Git, folder: Path, wanted: Iterable[str], known: Iterable[str], file: Path
) -> None:
    """Write a pack of the objects that a repository with `known` needs to have `wanted`."""
    revisions = as_lines([*wanted, "--not", *await existing(git, folder, known)])
    packing = ("pack-objects", "--quiet", "--revs", "--thin", "--delta-base-offset", "--stdout")
    await git.into_file(file, folder, *packing, stdin=revisions)


async def list_objects(
    git: Git, folder: Path, wanted: Iterable[str], known: Iterable[str], *, only_present: bool
) -> bytes:
    """List what `pack` would write. Without `only_present`, a partial clone downloads the rest."""
    excluded = (f"^{each}" for each in await existing(git, folder, known))
    revisions = as_lines([*wanted, *excluded])
    missing = ["--missing=allow-any"] if only_present else []
    return await git.raw(folder, "rev-list", "--objects", *missing, "--stdin", stdin=revisions)


async def pack_listed(git: Git, folder: Path, objects: bytes, file: Path) -> None:
    """Write a pack of just these objects, whether or not it is whole without others."""
    packing = ("pack-objects", "--quiet", "--delta-base-offset", "--stdout")
    await git.into_file(file, folder, *packing, stdin=objects)


async def init(
    git: Git, folder: Path, commit: str, settings: Mapping[str, str], *options: str
) -> None:
    """Make an empty repository, whose ids are of the same kind as `commit`."""
    kind = f"--object-format={'sha1' if len(commit) == 40 else 'sha256'}"
    await git.raw("/", "init", "--quiet", "--template=", kind, *options, str(folder))
    for name, text in settings.items():
        await git.raw(folder, "config", name, text)


async def unpack(git: Git, folder: Path, file: Path, *options: str) -> None:
    """Take in a pack's objects. Unlike a fetch, this can move no ref."""
    await git.from_file(file, folder, "index-pack", "--stdin", "--fix-thin", *options)


async def change(git: Git, folder: Path, old: Snapshot, new: Snapshot, tip: str | None) -> None:
    """Make the changes between two snapshots. If `tip` is given, HEAD moves from there."""
    await change_files(git, folder, old.tree, new.tree)
    if tip:
        await move_branch(git, folder, "HEAD", tip, new.tip)
    await change_open_merge(git, folder, old, new)
    for before in (old.tree, new.tip):  # `move_branch` forgets what was not committed.
        changes = (await diffs.changes(git, folder, before, new.tree)).items()
        await _put_in_index(git, folder, {p: it for p, it in changes if SUBMODULE in it[:2]})


async def change_files(git: Git, folder: Path, old: str, new: str) -> None:
    """Make the changes between two trees, and keep the folder's others. It can be repeated.

    Raises GitFailed, having changed nothing, if they would overwrite one of those.
    """
    async with scratch_folder() as scratch:
        staged = await stage(git, folder, scratch, old, with_strays=True)
        git = git.without_hooks().with_variables(GIT_INDEX_FILE=str(staged.index))
        reading = (*QUIETLY, "read-tree", "--no-recurse-submodules")
        await git.raw(folder, *reading, "-m", "-u", "--dry-run", old, new)
        try:
            await git.raw(folder, *reading, "-m", "-u", old, new)
        except GitFailed:
            # As on a full disk. Half a file would pass for an edit, and be in the next try's way.
            with suppress(GitFailed):
                await git.raw(folder, *reading, "-m", "-i", old, new)
                await git.raw(folder, *reading, "--reset", "-u", staged.tree)
            raise


async def added(git: Git, folder: Path) -> str:
    """List the new files in the index, for `track` on the other side."""
    new = ("diff-index", "--cached", "--name-only", "--diff-filter=A", "-z", "HEAD", "--")
    return (await git.raw(folder, *new)).decode("latin-1")


async def track(git: Git, folder: Path, now: Snapshot, added: str) -> None:
    """Stage the files that are new in the other side's index, even ignored ones, as in `now`."""
    if paths := os.fsdecode(added.encode("latin-1", errors="replace")).split("\0")[:-1]:
        changes = await diffs.changes(git, folder, now.tip, now.tree)
        await _put_in_index(git, folder, {path: changes[path] for path in paths if path in changes})


async def _put_in_index(git: Git, folder: Path, changes: diffs.Changes) -> None:
    if entries := joined(f"{it.new_mode} {it.new_id}\t{path}" for path, it in changes.items()):
        await git.raw(folder, *QUIETLY, "update-index", "-z", "--index-info", stdin=entries)


async def move_branch(git: Git, folder: Path, ref: str, old: str, new: str) -> None:
    """Move the ref that is checked out, and the index with it, but no file."""
    git = git.without_hooks()
    await git.raw(folder, "update-ref", "-m", "commit: by kandev-trio", ref, new, old)
    await git.raw(folder, "reset", "--quiet")


async def change_open_merge(git: Git, folder: Path, old: Snapshot, new: Snapshot) -> None:
    """Open, update or close a merge as the other side has, once the files are those of `new`."""
    if not new.merging:
        if old.merging:
            await git.raw(folder, "reset", "--quiet")
        return
    entries = new.unmerged.encode("latin-1", errors="replace")
    paths = {entry.partition(b"\t")[2] for entry in entries.split(b"\0") if entry}
    removals = b"".join(b"0 %s\t%s\0" % (b"0" * len(new.tip), path) for path in paths)
    await git.raw(folder, *QUIETLY, "read-tree", "--reset", "-i", new.tree)
    await git.raw(folder, *QUIETLY, "update-index", "-z", "--index-info", stdin=removals + entries)
    message = await git.path(folder, "MERGE_MSG")
    await on_thread(set_merge_head, message.parent, new.merging)
    if not await on_thread(message.exists):  # `git commit --no-edit` needs one.
        await on_thread(message.write_text, f"Merge commit '{new.merging}'\n")
