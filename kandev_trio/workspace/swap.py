"""Exchanges some of a checkout's files for ones that were made ready elsewhere, and back again.

Git changes a checkout file by file, and runs filters in between. If it is stopped, half is done,
and undoing that needs the slow filters again. Here, both directions are nothing but renames. A
manifest says which files are ours, so that an undo, however late, spares what has been edited.

All of this blocks, so call it on a thread.
"""

import json
import os
import shutil
import stat
import time
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import attrs

from kandev_trio.support.files import make_folders, replace_privately
from kandev_trio.workspace import links, strays
from kandev_trio.workspace.diffs import ABSENT, SUBMODULE, Changes

# An editor's `git status` holds the index for a moment.
_LOCK_PATIENCE_SECONDS = 0.5
_POLL_SECONDS = 0.02


class Stamp(NamedTuple):
    """Tells one version of a file from any other, and survives a rename."""

    inode: int
    size: int
    modified: int
    mode: int


Stamps = Mapping[str, Stamp | None]


class Outdated(Exception):
    """The checkout has changed since its new files were made ready. Nothing was touched."""


class Locked(Exception):
    """Another git has the checkout's index. Nothing was touched."""


def stamp(top: Path, path: str) -> Stamp | None:
    """Stamp the file or link at `path`, or return None. No link on the way there is followed."""
    if _non_folder_above(top, path):
        return None
    try:
        found = (top / path).lstat()
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(found.st_mode):
        return None
    return Stamp(found.st_ino, found.st_size, found.st_mtime_ns, found.st_mode)


def stamps(top: Path, changes: Changes) -> Stamps:
    """Stamp the tracked files that `changes` would replace or delete."""
    return {
        path: None if change.old_mode in (ABSENT, SUBMODULE) else stamp(top, path)
        for path, change in changes.items()
    }


def untracked_in_the_way(top: Path, changes: Changes) -> list[str]:
    """List the files that `changes` would overwrite although git has no copy, ignored ones too."""
    # By stamp and not by name, because on a Mac `readme` may be the `README` that is to go.
    going, found = set(stamps(top, changes).values()), set[str]()
    for path, change in changes.items():
        if change.new_mode != ABSENT:
            there = [_non_folder_above(top, path) or path]
            if change.new_mode != SUBMODULE and stamp(top, there[0]) is None:
                there = [f"{path}/{name}" for name in links.files_in(top / path)]
            found.update(it for it in there if (seen := stamp(top, it)) and seen not in going)
    return sorted(found)


def is_free(top: Path, path: str) -> bool:
    """Whether a file can be put at `path` without taking the place of any other."""
    return not (stamp(top, path) or _non_folder_above(top, path) or links.files_in(top / path))


def delete_files(top: Path, paths: Iterable[str]) -> None:
    """Delete files, and the folders that this leaves empty."""
    for path in paths:
        if stamp(top, path):
            (top / path).unlink()
            prune(top, path)


def prune(top: Path, path: str) -> None:
    """Delete the folders above `path` that are empty."""
    with suppress(OSError):
        for parent in strays.parents(path):
            (top / parent).rmdir()


@attrs.frozen
class Swap:
    """One exchange, known by its `name`. `begin` it, fill `new_files` and `new_index`, `apply`."""

    checkout: Path
    git_dir: Path
    name: str
    umask: int | None = None
    """For the folders that it makes in the checkout."""

    @property
    def new_files(self) -> Path:
        return self._place / "new"

    @property
    def new_index(self) -> Path:
        return self.git_dir / f"index.{self.name}"

    def begin(self) -> Stamp | None:
        """Make room, and copy the index to `new_index`. Return the stamp of the original."""
        self.discard()
        self.new_files.mkdir(parents=True)
        (self._place / "old").mkdir()
        (self._place / ".gitignore").write_text("*\n")
        original = stamp(self.git_dir, "index")
        shutil.copy2(self.git_dir / "index", self.new_index)
        return original

    def apply(self, changes: Changes, old: Stamps, index: Stamp | None) -> None:
        """Exchange the files and the index, if they still have these stamps."""
        top, new = self.checkout, {path: stamp(self.new_files, path) for path in changes}
        replace_privately(self._place / "manifest", [json.dumps(new).encode()])
        with self._index_locked():
            is_same = stamp(self.git_dir, "index") == index and stamps(top, changes) == old
            if index is None or not is_same or untracked_in_the_way(top, changes):
                raise Outdated
            # What is deleted goes first, since a file may take the place of its folder.
            for number, path in sorted(enumerate(changes), key=lambda it: new[it[1]] is not None):
                if old[path]:
                    (top / path).rename(self._place / f"old/{number}")
                if new[path]:
                    self._put(self.new_files / path, path)
                elif changes[path].new_mode == SUBMODULE:
                    make_folders(top / path, self.umask)
                elif old[path] or changes[path].old_mode == SUBMODULE:
                    prune(top, path if old[path] else f"{path}/.git")
            # Git distrusts entries that are as new as their index, and has not seen their files.
            os.utime(self.new_index, ns=(index.modified, index.modified))
            self.new_index.replace(self.git_dir / "index")

    def undo(self, spare: Container[str]) -> list[str]:
        """Put back the old files, but not over an edit. Return the paths that were considered."""
        self._unlock()
        if not (self._place / "manifest").exists():
            return []
        top, manifest = self.checkout, json.loads((self._place / "manifest").read_bytes())
        ours = {path: number for number, path in enumerate(manifest) if path not in spare}
        delete_files(top, (it for it in ours if manifest[it] == list(stamp(top, it) or ())))
        for path, number in ours.items():
            kept = self._place / f"old/{number}"
            if os.path.lexists(kept) and is_free(top, path):
                self._put(kept, path)
        return list(ours)

    def discard(self) -> None:
        """Delete all that this has made. After that there is no undo."""
        self._unlock()
        links.delete(self._place / "manifest")
        for path in (self.new_index, Path(f"{self.new_index}.lock"), self._place):
            links.delete(path)

    @property
    def _place(self) -> Path:
        """A rename cannot cross file systems, and a linked worktree's git folder may be far off."""
        is_inside = self.git_dir == self.checkout / ".git"
        return self.git_dir / self.name if is_inside else self.checkout / f".{self.name}"

    def _put(self, file: Path, path: str) -> None:
        place = self.checkout / path
        make_folders(place.parent, self.umask)
        for folder, _, _ in os.walk(place, topdown=False):  # Empty ones may be left in its place.
            Path(folder).rmdir()
        file.rename(place)

    @contextmanager
    def _index_locked(self) -> Iterator[None]:
        """Take git's own lock. It holds our name, so that a later boot can tell whose it is."""
        deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS
        while not self._try_to_lock():
            if time.monotonic() > deadline:
                raise Locked
            time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            self._unlock()

    def _try_to_lock(self) -> bool:
        try:
            with (self.git_dir / "index.lock").open("xb", buffering=0) as lock:
                lock.write(self.name.encode())
        except FileExistsError:
            return False
        return True

    def _unlock(self) -> None:
        with suppress(FileNotFoundError):
            if (self.git_dir / "index.lock").read_bytes() == self.name.encode():
                (self.git_dir / "index.lock").unlink()


def _non_folder_above(top: Path, path: str) -> str | None:
    """Return the file or link that stands where one of the folders above `path` should be."""
    for parent in reversed(list(strays.parents(path))):
        try:
            if not stat.S_ISDIR((top / parent).lstat().st_mode):
                return parent
        except FileNotFoundError:
            break
    return None
