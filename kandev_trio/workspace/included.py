"""Copies into a worktree the ignored files that the person's `.worktreeinclude` names."""

import os
import re
import shutil
from pathlib import Path

from kandev_trio.workspace.git import Git, GitFailed, on_thread, shown

_LIST = ".worktreeinclude"
_WARNINGS = 10
# In UTF-16, or with CR alone between its lines, it would silently match nothing.
_UNREADABLE = re.compile(rb"\0|\r[^\r\n]")


async def copy(git: Git, source: Path, folder: Path) -> list[str]:
    """Copy those that `folder` lacks. Returns warnings for the person."""
    try:
        left_out = await _copy(git, source, folder)
    except GitFailed as error:
        return [f"the files that {_LIST} names were not copied; {error}"]
    said = [f"{shown(name)}, which {_LIST} names, was not copied: {why}" for name, why in left_out]
    if len(said) > _WARNINGS:
        said[_WARNINGS:] = [f"{len(said) - _WARNINGS} more of those files were not copied"]
    return said


async def found_in(git: Git, source: Path, folder: Path) -> list[str]:
    """The ignored files in `folder` that the list in `source` names."""
    if not await on_thread((source / _LIST).is_file):
        return []
    matching = ("ls-files", "-z", "--others", "--ignored", f"--exclude-from={source / _LIST}")
    return await _ignored(git, folder, await git.entries(folder, *matching))


async def _copy(git: Git, source: Path, folder: Path) -> list[tuple[str, str]]:
    if not await on_thread((source / _LIST).is_file):
        return []
    if _UNREADABLE.search(await on_thread((source / _LIST).read_bytes)):
        raise GitFailed("git cannot read it, so save it as UTF-8 with LF or CRLF line ends")
    names = await found_in(git, source, source)
    obstacles = await on_thread(lambda: {name: _obstacle(source, folder, name) for name in names})
    clear = [name for name in names if not obstacles[name]]
    # Its `.gitignore` may be an older one, and a secret must not become part of the work.
    ignored = set(await _ignored(git, folder, clear))
    obstacles |= {name: "the worktree does not ignore it" for name in clear if name not in ignored}
    obstacles |= await on_thread(_copy_files, source, folder, sorted(ignored))
    return [(name, why) for name, why in obstacles.items() if why]


async def _ignored(git: Git, folder: Path, names: list[str]) -> list[str]:
    asked = b"".join(b"./" + os.fsencode(name) + b"\0" for name in names)  # ":" would be magic.
    check = ("check-ignore", "--no-index", "-z", "--stdin")
    _, found = await git.ask(folder, *check, stdin=asked)
    return [entry.removeprefix("./") for entry in found]


def _obstacle(source: Path, folder: Path, name: str) -> str | None:
    original = source / name
    if any((folder / parent).is_symlink() for parent in Path(name).parents[:-1]):
        return "its folder is a link in the worktree"
    if original.is_symlink():
        target = original.readlink()
        leaves = Path(os.path.normpath(Path(name).parent / target)).parts[:1] == (os.pardir,)
        is_inside = Path(os.path.realpath(original)).is_relative_to(source.resolve())
        if target.is_absolute() or leaves or not is_inside:
            return "it is a link that would lead out of the worktree"
    elif not original.is_file():
        return "it is a repository of its own"
    return None


def _copy_files(source: Path, folder: Path, names: list[str]) -> dict[str, str]:
    """Returns why each one failed that did. A crash leaves no half of a file under its name."""
    failed, partial = {}, folder.with_name(folder.name + ".copying")
    for name in names:
        if not os.path.lexists(folder / name):
            try:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                partial.unlink(missing_ok=True)
                shutil.copy2(source / name, partial, follow_symlinks=False)
                partial.rename(folder / name)
            except OSError as error:
                failed[name] = error.strerror or str(error)
    partial.unlink(missing_ok=True)
    return failed
