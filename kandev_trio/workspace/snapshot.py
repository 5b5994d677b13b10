"""Turns a worktree's files into a git tree and back, through an index that is not its own."""

import shutil
from collections.abc import Iterable
from pathlib import Path

import attrs

from kandev_trio.protocol.records import Snapshot
from kandev_trio.workspace import strays
from kandev_trio.workspace.git import (
    NO_HOOKS,
    OBJECT_ID,
    Git,
    GitFailed,
    joined,
    on_thread,
    scratch_folder,
)

# A split index would write into the repository, and `safecrlf` would refuse the agent's files.
QUIETLY = (*NO_HOOKS, "-c", "core.splitIndex=false", "-c", "core.safecrlf=false")
UNTRACKED = ("ls-files", "--others", "--exclude-standard", "-z")


@attrs.frozen
class Staged:
    """A checkout's files, staged in a copy of its index."""

    index: Path
    tree: str
    nested: tuple[str, ...]
    """The folders that are repositories of their own, whose files git cannot stage."""
    left_out: tuple[str, ...]
    """What `strays.among` has found."""


async def copy_index(git: Git, index: Path, scratch: Path) -> Git:
    """Copy an index into `scratch`, and return a git that uses the copy."""
    # `copy2` keeps the file's time, by which git knows which of its entries it cannot trust.
    await on_thread(shutil.copy2, index, scratch / "index")
    return git.with_variables(GIT_INDEX_FILE=str(scratch / "index"))


async def stage(
    git: Git, folder: Path, scratch: Path, tracking: str | None = None, *, with_strays: bool = False
) -> Staged:
    """Stage all but the ignored files in an index in `scratch`.

    The files of the tree `tracking` count as tracked, in place of those in the folder's own index.
    """
    git = await copy_index(git, await git.path(folder, "index"), scratch)
    if tracking:
        await git.raw(folder, *QUIETLY, "read-tree", "--reset", "-i", tracking)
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
        nested=tuple(path[:-1] for path in untracked if path.endswith("/")),
        left_out=tuple(left_out),
    )


async def take(git: Git, folder: Path, tracking: str | None = None) -> Snapshot:
    """Record the checkout's commit and its present files. See `stage` for `tracking`."""
    async with scratch_folder() as scratch:
        staged = await stage(git, folder, scratch, tracking, with_strays=True)
    tip, merging = await git.ids(folder, "HEAD", "MERGE_HEAD")
    if tip is None:
        raise GitFailed(f"{folder} has no commit checked out")
    unmerged = await git.raw(folder, "ls-files", "--unmerged", "-z") if merging else b""
    return Snapshot(tip=tip, tree=staged.tree, merging=merging, unmerged=unmerged.decode("latin-1"))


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


async def pack(git: Git, folder: Path, wanted: Snapshot, known: Iterable[str], file: Path) -> None:
    """Write a pack of the objects that a repository with `known` needs to have `wanted`."""
    known = await existing(git, folder, known)
    needed = (wanted.tip, wanted.tree, wanted.merging or wanted.tip)
    revisions = "".join(f"{each}\n" for each in (*needed, "--not", *known))
    packing = ("pack-objects", "--quiet", "--revs", "--thin", "--delta-base-offset", "--stdout")
    await git.into_file(file, folder, *packing, stdin=revisions.encode())


async def unpack(git: Git, folder: Path, file: Path, *options: str) -> None:
    """Take in a pack's objects. Unlike a fetch, this can move no ref."""
    await git.from_file(file, folder, "index-pack", "--stdin", "--fix-thin", *options)


async def change_files(git: Git, folder: Path, old: str, new: str) -> None:
    """Make the changes between two trees, and keep the folder's others. It can be repeated.

    Raises GitFailed, having changed nothing, if they would overwrite one of those.
    """
    async with scratch_folder() as scratch:
        staged = await stage(git, folder, scratch, old, with_strays=True)
        merge = ("read-tree", "-m", "-u", "--no-recurse-submodules", old, new)
        await git.with_variables(GIT_INDEX_FILE=str(staged.index)).raw(folder, *QUIETLY, *merge)


async def move_branch(git: Git, folder: Path, ref: str, old: str, new: str) -> None:
    """Move the ref that is checked out, and the index with it, but no file."""
    await git.raw(folder, *NO_HOOKS, "update-ref", "-m", "commit: by kandev-trio", ref, new, old)
    await git.raw(folder, *NO_HOOKS, "reset", "--quiet")


async def change_open_merge(git: Git, folder: Path, old: Snapshot, new: Snapshot) -> None:
    """Open, update or close a merge as the other side has, once the files are those of `new`."""
    if not new.merging:
        if old.merging:
            await git.raw(folder, *NO_HOOKS, "reset", "--quiet")
        return
    entries = new.unmerged.encode("latin-1", errors="replace")
    paths = {entry.partition(b"\t")[2] for entry in entries.split(b"\0") if entry}
    removals = b"".join(b"0 %s\t%s\0" % (b"0" * len(new.tip), path) for path in paths)
    await git.raw(folder, *QUIETLY, "read-tree", "--reset", "-i", new.tree)
    await git.raw(folder, *QUIETLY, "update-index", "-z", "--index-info", stdin=removals + entries)
    await on_thread(set_merge_head, (await git.path(folder, "index")).parent, new.merging)
