"""The files that tie a worktree to its repository, as gitrepository-layout(5) describes them.

The worktree's `.git` file names its *admin* folder, `worktrees/ID` in the repository's git folder,
which holds its HEAD, its index and its submodules' repositories. The `gitdir` file there points
back. Git follows only the first link, so a copy of a worktree acts on the original's branch. We
take an admin folder for ours only if it points back at us.

All of this blocks, so call it `on_thread`.
"""

import os
import secrets
import stat
from pathlib import Path

import attrs

from kandev_trio.protocol.records import Worktree

UNFINISHED = "kandev-trio-unfinished"
"""This file is in the admin folder until the checkout, its submodules and its hook are done."""

_DEEPEST = 100


@attrs.frozen
class Links:
    """How a worktree's folder and its admin folder stand now."""

    repository: Path
    """Where to run the git commands that are about the whole repository."""
    has_folder: bool
    named: Path | None
    """The admin folder that the worktree's `.git` names, which may be another worktree's."""
    admin: Path | None
    """The admin folder that is this worktree's own."""
    is_attached: bool
    """Git may be run in the folder."""
    is_unfinished: bool


def read(worktree: Worktree) -> Links:
    """Find out how a worktree stands, without running git."""
    folder = Path(worktree.path)
    named = follow(folder / ".git")
    if named and not (named / "commondir").is_file():
        named = None
    repository = named.parent.parent if named else Path(worktree.git_dir)
    owner = folder_of(named) if named else None
    points_back = owner is not None and owner.exists() and owner.samefile(folder)
    admin = named if points_back else _find_admin(worktree, repository)
    has_index = admin is not None and (admin / "index").exists()
    return Links(
        repository=repository,
        has_folder=os.path.lexists(folder),
        named=named,
        admin=admin,
        is_attached=(points_back and has_index) or (folder / ".git").is_dir(),
        is_unfinished=admin is not None and (not has_index or (admin / UNFINISHED).exists()),
    )


def follow(link: Path) -> Path | None:
    """Return where a `.git` or `gitdir` file points, or None if there is no such file."""
    if not link.is_file():
        return None
    target = os.fsdecode(link.read_bytes()).removeprefix("gitdir: ").rstrip("\n")
    return Path(os.path.realpath(link.parent / target))


def git_dir_of(checkout: Path) -> Path:
    """Return a checkout's own git folder, whether its `.git` is that or only names it."""
    return follow(checkout / ".git") or checkout / ".git"


def folder_of(admin: Path) -> Path | None:
    """Return the worktree that an admin folder points back at."""
    dot_git = follow(admin / "gitdir")
    return dot_git.parent if dot_git else None


def tie(folder: Path, admin: Path) -> None:
    """Point a folder and an admin folder at each other."""
    folder.mkdir(parents=True, exist_ok=True)
    point(folder, admin)
    (admin / "gitdir").write_bytes(bytes(folder.resolve() / ".git") + b"\n")


def point(folder: Path, git_dir: Path) -> None:
    (folder / ".git").write_bytes(b"gitdir: " + bytes(git_dir) + b"\n")


def staging(worktree: Worktree) -> Path:
    """Return where to register a worktree that has files: git takes only an empty folder."""
    return Path(worktree.path + ".new")


def repositories_in(folder: Path) -> list[Path]:
    """List the submodules' git folders below `modules`, at any depth, checked out or not."""
    found = []
    for each in sorted(folder.glob("*/")):
        if (each / "HEAD").is_file():
            found.append(each)
            each /= "modules"
        found += repositories_in(each)
    return found


def files_in(folder: Path) -> list[str]:
    """List the files and links below `folder`, relative to it."""
    found = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(str(path.relative_to(folder)) for path in found)


def delete(path: Path) -> None:
    """Delete a folder, or whatever stands in its place. A link is not followed."""
    if path.is_dir() and not path.is_symlink():
        while _empty(str(path), None, path, 0):
            pass
        path.rmdir()
    else:
        path.unlink(missing_ok=True)


def _empty(name: str, parent: int | None, top: Path, depth: int) -> bool:
    """Empty a folder, and return whether that has moved anything up to `top`, for another pass.

    `shutil.rmtree` fails at read-only folders, such as Go's, and runs out of stack in deep ones.
    """
    if not os.access(name, os.R_OK | os.W_OK | os.X_OK, dir_fd=parent):
        os.chmod(name, 0o700, dir_fd=parent)
    if depth == _DEEPEST:
        os.rename(name, top / secrets.token_hex(8), src_dir_fd=parent)
        return True
    folder, has_moved = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent), False
    try:
        for each in os.listdir(folder):  # noqa: PTH208 (it is a descriptor)
            if stat.S_ISDIR(os.lstat(each, dir_fd=folder).st_mode):
                has_moved |= _empty(each, folder, top, depth + 1)
                if depth + 1 < _DEEPEST:
                    os.rmdir(each, dir_fd=folder)
            else:
                os.unlink(each, dir_fd=folder)
    finally:
        os.close(folder)
    return has_moved


def _find_admin(worktree: Worktree, repository: Path) -> Path | None:
    """Search the repository for the admin folder of a worktree whose `.git` does not name it."""
    vacated = [path for path in worktree.former_paths if not os.path.lexists(path)]
    ours = {Path(path).resolve() for path in (worktree.path, str(staging(worktree)), *vacated)}
    git_dir = git_dir_of(repository)
    if (git_dir / "commondir").is_file():
        git_dir = git_dir.parent.parent
    admins = (git_dir if git_dir.is_dir() else repository).glob("worktrees/*")
    return next((admin for admin in admins if folder_of(admin) in ours), None)
