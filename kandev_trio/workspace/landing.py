"""Moves the person's checkout forward to a commit: wholly, or not at all."""

import os
from pathlib import Path

import attrs
import trio

from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.support.tasks import background
from kandev_trio.workspace import patch, snapshot
from kandev_trio.workspace.git import NO_HOOKS, Git, GitFailed, on_thread, shown

_UNDER_WAY = {
    "MERGE_HEAD": "a merge",
    "CHERRY_PICK_HEAD": "a cherry-pick",
    "REVERT_HEAD": "a revert",
    "rebase-merge": "a rebase",
    "rebase-apply": "a rebase",
}
_FORWARD = (
    *("-c", "maintenance.auto=false", "merge", "--quiet", "--ff-only", "--no-squash"),
    *("--no-autostash", "--no-overwrite-ignore"),
)
_GRACE_SECONDS = 1
_LISTED = 20


@attrs.frozen
class Head:
    """What a checkout has checked out."""

    folder: Path
    branch: str
    commit: str


async def head_of(git: Git, folder: Path) -> Head:
    """Raises InvalidRequest unless it is on a branch, with nothing half done."""
    git_dir = (await git.path(folder, "HEAD")).parent
    for name, what in _UNDER_WAY.items():
        if await on_thread((git_dir / name).exists):
            raise InvalidRequest(f"{what} is in progress in {folder}; finish or abort it first")
    if await git.raw(folder, "ls-files", "--unmerged"):
        raise InvalidRequest(f"{folder} has unresolved conflicts; resolve them first")
    if not (branch := await git.text(folder, "branch", "--show-current")):
        raise InvalidRequest(f"HEAD is detached in {folder}; check out a branch there first")
    return Head(folder, branch, await git.text(folder, "rev-parse", "--verify", "HEAD"))


async def check_way_is_clear(git: Git, head: Head, tree: str) -> None:
    """Raises InvalidRequest if going to `tree` would overwrite something that is not committed."""
    changed = await patch.changed_paths(git, head.folder, head.commit, tree)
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
            + listed(in_the_way)
        )


async def go_forward(git: Git, head: Head, commit: str) -> None:
    """Once begun, it has a moment to finish after a cancel. Follow it with `settle`."""
    finishing = trio.CancelScope(shield=True)

    async def limit_after_cancel() -> None:
        try:
            await trio.sleep_forever()
        finally:
            finishing.relative_deadline = _GRACE_SECONDS

    async with background() as nursery:
        nursery.start_soon(limit_after_cancel)
        with finishing:
            await git.raw(head.folder, *_FORWARD, commit)


async def settle(git: Git, head: Head, commit: str) -> bool:
    """Whether the branch has `commit` now. If git stopped half-way, what it wrote is put back."""
    folder = head.folder
    if not await git.text(folder, "rev-list", "-1", commit, "--not", "HEAD", "--"):
        return True
    if await git.text(folder, "rev-parse", "HEAD") == head.commit:
        try:
            await _put_back(git, head, commit)
        except GitFailed as error:
            raise GitFailed(f"the merge stopped half-way; see `git status`. {error}") from None
    return False


def listed(paths: list[str]) -> str:
    """Indented lines, to follow a sentence."""
    more = [f"and {len(paths) - _LISTED} more"] if len(paths) > _LISTED else []
    return "".join(f"\n  {line}" for line in [*map(shown, paths[:_LISTED]), *more])


async def _put_back(git: Git, head: Head, commit: str) -> None:
    """Only files that are missing or exactly `commit`'s, so that no edit made meanwhile is lost."""
    folder = head.folder
    changed = await patch.changed_paths(git, folder, head.commit, commit)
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
    steps = {("reset",): written & new, ("checkout", "HEAD"): (written | missing) - new}
    for step, paths in steps.items():
        if paths:
            given = ("--quiet", "--pathspec-from-file=-", "--pathspec-file-nul")
            names = b"\0".join(map(os.fsencode, paths))
            await git.raw(folder, *NO_HOOKS, "--literal-pathspecs", *step, *given, stdin=names)
