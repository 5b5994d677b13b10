"""Reads a worktree's files into a git tree, through an index that is not the worktree's own."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kandev_trio.workspace.git import Git, GitFailed, on_thread

NO_HOOKS = ("-c", "core.hooksPath=/dev/null")
# A split index would write into the repository, and `safecrlf` would refuse the agent's files.
_QUIETLY = (*NO_HOOKS, "-c", "core.splitIndex=false", "-c", "core.safecrlf=false")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private folder, which goes with the block."""
    try:
        folder = tempfile.TemporaryDirectory(prefix="kandev-trio-", ignore_cleanup_errors=True)
    except OSError as error:
        raise GitFailed(f"cannot make a temporary folder: {error}") from None
    with folder as path:
        yield Path(path)


async def stage_all(git: Git, folder: Path, scratch: Path) -> Git:
    """A git whose index, in `scratch`, has all of the folder's files but the ignored ones."""
    index = scratch / "index"
    # With its time, by which git knows which of the entries it cannot trust.
    await on_thread(shutil.copy2, await git.path(folder, "index"), index)
    staged = git.with_variables(GIT_INDEX_FILE=str(index))
    await staged.raw(folder, *_QUIETLY, "add", "--all", "--sparse")
    return staged


async def write_tree(staged: Git, folder: Path) -> str:
    """The id of the tree that is staged."""
    return await staged.text(folder, *_QUIETLY, "write-tree")
