"""Turns a worktree's files into a git tree and back, through an index that is not its own."""

import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from kandev_trio.protocol.records import Snapshot
from kandev_trio.workspace.git import NO_HOOKS, Git, GitFailed, on_thread

OBJECT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
# A split index would write into the repository, and `safecrlf` would refuse the agent's files.
_QUIETLY = (*NO_HOOKS, "-c", "core.splitIndex=false", "-c", "core.safecrlf=false")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Make a private folder, and delete it when the block ends."""
    try:
        folder = tempfile.TemporaryDirectory(prefix="kandev-trio-", ignore_cleanup_errors=True)
    except OSError as error:
        raise GitFailed(f"cannot make a temporary folder: {error}") from None
    with folder as path:
        yield Path(path)


async def stage_all(git: Git, folder: Path, scratch: Path, tracking: str | None = None) -> Git:
    """Stage all but the ignored files in an index in `scratch`, and return a git that uses it.

    The files of the tree `tracking` count as tracked, in place of those in the folder's own index.
    """
    index = scratch / "index"
    # `copy2` keeps the file's time, by which git knows which of its entries it cannot trust.
    await on_thread(shutil.copy2, await git.path(folder, "index"), index)
    staged = git.with_variables(GIT_INDEX_FILE=str(index))
    if tracking:
        await staged.raw(folder, *_QUIETLY, "read-tree", "--reset", "-i", tracking)
    await staged.raw(folder, *_QUIETLY, "add", "--all", "--sparse")
    return staged


async def write_tree(staged: Git, folder: Path) -> str:
    """Write the tree that is staged, and return its id."""
    return await staged.text(folder, *_QUIETLY, "write-tree")


async def take(git: Git, folder: Path, tracking: str | None = None) -> Snapshot:
    """Record the checkout's commit and its present files. See `stage_all` for `tracking`."""
    with scratch_folder() as scratch:
        tree = await write_tree(await stage_all(git, folder, scratch, tracking), folder)
    return Snapshot(tip=await git.text(folder, "rev-parse", "--verify", "HEAD"), tree=tree)


async def existing(git: Git, folder: Path, ids: Iterable[str]) -> list[str]:
    """Return those of `ids` that the repository has. No ref keeps a snapshot from being pruned."""
    asked = "".join(f"{each}\n" for each in ids if OBJECT_ID.fullmatch(each)).encode()
    said = await git.raw(folder, "cat-file", "--batch-check=%(objectname)", stdin=asked)
    return list(filter(OBJECT_ID.fullmatch, said.decode().splitlines()))


async def pack(git: Git, folder: Path, wanted: Snapshot, known: Iterable[str], file: Path) -> None:
    """Write a pack of the objects that a repository with `known` needs to have `wanted`."""
    known = await existing(git, folder, known)
    revisions = "".join(f"{each}\n" for each in (wanted.tip, wanted.tree, "--not", *known))
    packing = ("pack-objects", "--quiet", "--revs", "--thin", "--delta-base-offset", "--stdout")
    await git.into_file(file, folder, *packing, stdin=revisions.encode())


async def unpack(git: Git, folder: Path, file: Path, *options: str) -> None:
    """Take in a pack's objects. Unlike a fetch, this can move no ref."""
    await git.from_file(file, folder, "index-pack", "--stdin", "--fix-thin", *options)


async def change_files(git: Git, folder: Path, old: str, new: str) -> None:
    """Make the changes between two trees, and keep the folder's others. It can be repeated.

    Raises GitFailed, having changed nothing, if they would overwrite one of those.
    """
    with scratch_folder() as scratch:
        staged = await stage_all(git, folder, scratch, old)
        merge = ("read-tree", "-m", "-u", "--no-recurse-submodules", old, new)
        await staged.raw(folder, *_QUIETLY, *merge)


async def move_branch(git: Git, folder: Path, ref: str, old: str, new: str) -> None:
    """Move the ref that is checked out, and the index with it, but no file."""
    await git.raw(folder, *NO_HOOKS, "update-ref", "-m", "commit: by kandev-trio", ref, new, old)
    await git.raw(folder, *NO_HOOKS, "reset", "--quiet")
