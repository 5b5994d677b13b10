"""Knows what is plainly no part of a repository: caches that are rebuilt, and links that leave it.

A *stray* is one of those that git neither tracks nor ignores. We treat it as if it were ignored:
`diff` and `merge` leave it out. Whoever does mean to keep one says so with `git add`.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from kandev_trio.workspace.git import Git, narrowed_to, on_thread

CACHE_NAMES = frozenset({"node_modules", "__pycache__"})


async def among(git: Git, folder: Path, untracked: Sequence[str]) -> list[str]:
    """Find the strays among a checkout's untracked files. A cache is given as its folder."""
    if not untracked:
        return []
    caches = await on_thread(_caches_above, folder, untracked)
    if caches:  # Some projects do commit their `node_modules`.
        tracked = await git.entries(folder, "ls-files", "-z", "--", *narrowed_to(caches))
        caches -= await on_thread(folders_of, tracked)
    return await on_thread(lambda: outermost([*caches, *_outward_links(folder, untracked)]))


def is_cache(folder: Path) -> bool:
    """Whether a tool would simply make this folder again. It blocks."""
    if folder.is_symlink() or not folder.is_dir():
        return False
    is_marked = folder.name in CACHE_NAMES or os.path.lexists(folder / "CACHEDIR.TAG")
    return is_marked or is_environment(folder)


def is_environment(folder: Path) -> bool:
    """Whether it is a virtual environment, of Python's or conda's. It blocks."""
    return any(os.path.lexists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))


def has_work(path: Path, since: int = 0) -> bool:
    """Whether there is a file at or below `path`, outside caches, that has changed since then."""
    if path.is_symlink() or not path.is_dir():
        return os.path.lexists(path) and path.lstat().st_ctime_ns > since
    if not os.access(path, os.R_OK | os.X_OK):
        return True  # There may be.
    return not is_cache(path) and any(has_work(each, since) for each in path.iterdir())


def leads_outside(path: str, target: str) -> bool:
    """Whether a link at `path` in a checkout would point elsewhere in another checkout."""
    leads_to = Path(os.path.normpath(Path(path).parent / target))
    return leads_to.is_absolute() or leads_to.parts[:1] == (os.pardir,)


def parents(path: str) -> Iterator[str]:
    """Give the folders above a relative path, from the inside out."""
    while path := path.rpartition("/")[0]:
        yield path


def folders_of(paths: Iterable[str]) -> set[str]:
    return {parent for path in paths for parent in parents(path)}


def without(unwanted: Collection[str], paths: Iterable[str]) -> list[str]:
    """Leave out the paths that are among `unwanted`, or below one of those."""
    tops = set(unwanted)
    return [path for path in paths if path not in tops and tops.isdisjoint(parents(path))]


def outermost(paths: Iterable[str]) -> list[str]:
    """Leave out the paths that are below another."""
    every = set(paths)
    return sorted(path for path in every if every.isdisjoint(parents(path)))


def _caches_above(folder: Path, paths: Iterable[str]) -> set[str]:
    return {parent for parent in folders_of(paths) if is_cache(folder / parent)}


def _outward_links(folder: Path, paths: Iterable[str]) -> Iterator[str]:
    for path in paths:
        if (folder / path).is_symlink() and leads_outside(path, str((folder / path).readlink())):
            yield path
