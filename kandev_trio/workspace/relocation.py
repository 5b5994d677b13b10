"""Points the sessions of a home that has been moved or copied at its own worktrees."""

import os
from collections.abc import Sequence
from pathlib import Path

from kandev_trio.protocol.records import SessionRecord, Worktree
from kandev_trio.protocol.values import evolve
from kandev_trio.support.home import Home


def relocate(records: Sequence[SessionRecord], home: Home) -> list[SessionRecord]:
    """Return the records with no path left in the worktrees of the home's former place.

    Only records change here. `checkout.attach` sees to git when a worktree is next used.
    """
    strays = [r.worktree for r in records if r.worktree and is_stray(r.worktree.path, home)]
    moved = {worktree.path: _move_into(worktree, home) for worktree in strays}

    def new_path(path: str) -> str:
        for folder in (Path(path), *Path(path).parents):
            if worktree := moved.get(str(folder)):
                return str(worktree.path / Path(path).relative_to(folder))
        return path

    def relocated(record: SessionRecord) -> SessionRecord:
        if worktree := record.worktree and moved.get(record.worktree.path, record.worktree):
            repository, origin = new_path(worktree.repository), new_path(worktree.origin)
            record = evolve(record, worktree=evolve(worktree, repository=repository, origin=origin))
        return evolve(record, cwd=new_path(record.cwd))

    return [relocated(record) for record in records]


def is_stray(path: str, home: Home) -> bool:
    """Whether a worktree's stored path is in some other home."""
    return Path(path).parent != home.worktrees


def _move_into(worktree: Worktree, home: Home) -> Worktree:
    """Return the worktree as `home` has it. In a copied home it needs a branch of its own."""
    former = Path(worktree.path)
    path, database = home.worktrees / former.name, former.parent.parent / home.database.name
    if not (_is_another(database, home.database) or _is_another(former, path)):
        return evolve(worktree, path=str(path), former_paths=(*worktree.former_paths, str(former)))
    # The original is still there, and keeps its branch and its folder.
    suffix = f"-{home.tag[:6]}"
    if os.path.realpath(path) == os.path.realpath(former):  # `worktrees` is a link in both homes.
        path = path.with_name(path.name + suffix)
    return evolve(
        worktree,
        path=str(path),
        branch=worktree.branch + suffix,
        copied_from=worktree.branch,
        former_paths=(),
    )


def _is_another(theirs: Path, ours: Path) -> bool:
    """Whether `theirs` exists, and is not just `ours` by another name."""
    try:
        their_file = theirs.stat()
    except OSError as error:
        return isinstance(error, PermissionError)
    return not (ours.exists() and os.path.samestat(their_file, ours.stat()))
