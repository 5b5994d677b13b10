"""Lends a sandbox the history of its target, and no other object of the user's repository.

Packing a whole history for each session would be slow and large. So a cache holds one pack for each
commit that has been lent, with just what its ancestors' packs lack. A sandbox gets hard links to
the packs of its commit's ancestors. Unlike a shared object store, these show it nothing that
another sandbox was given, and they outlast the cache.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import attrs

from kandev_trio.workspace import links, preview, snapshot
from kandev_trio.workspace.git import OBJECT_ID, Git, as_lines, on_thread

_MOST_PACKS = 50  # Where git itself would repack.


@attrs.frozen
class HistoryCache:
    """The cache, below `_folder`, of one repository. Only one task may use it at a time."""

    _folder: Path
    _git_dir: Path

    async def lend(self, git: Git, commit: str, objects: Path) -> None:
        """Make sure that the object folder `objects` has the history of `commit`."""
        git, repository = git.in_git_folders(), self._git_dir
        cache = await on_thread(self._own_folder)
        if len(packs := await on_thread(_oldest_first, cache)) >= _MOST_PACKS:
            await on_thread(_delete, packs[1:])
            packs = packs[:1]  # It needs no other, and has most of the history.
        ancestors = await snapshot.existing(git, repository, (each.name for each in packs))
        if set(ancestors) - {commit}:
            others = await git.lines(repository, "rev-list", *ancestors, "--not", commit, "--")
            ancestors = list(set(ancestors).difference(others))
        if commit not in ancestors:
            await self._pack(git, commit, ancestors, cache)
        await on_thread(_link, [cache / name for name in {*ancestors, commit}], objects / "pack")

    def drop_unused(self) -> None:
        """Delete the packs that no sandbox has any more. It blocks."""
        cache = self._own_folder()
        packs = _oldest_first(cache)
        _delete([it for it in packs if all(file.stat().st_nlink == 1 for file in _files(it))])
        with suppress(OSError):
            cache.rmdir()

    async def _pack(self, git: Git, commit: str, ancestors: list[str], cache: Path) -> None:
        draft = cache / "draft"
        await on_thread(links.delete, draft)
        # As its object folder, because git cannot move a new pack to another file system.
        await on_thread(preview.borrow, draft, self._git_dir / "objects")
        writing = git.with_variables(GIT_OBJECT_DIRECTORY=str(draft))
        options = ("--quiet", "--revs", "--delta-base-offset")
        revisions = as_lines([commit, "--not", *ancestors])
        await writing.raw(self._git_dir, "pack-objects", *options, f"{draft}/pack", stdin=revisions)
        await on_thread(draft.rename, cache / commit)

    def _own_folder(self) -> Path:
        """It changes when a shallow repository is deepened, as its commits get more history."""
        shallow = self._git_dir / "shallow"
        identity = bytes(self._git_dir) + (shallow.read_bytes() if shallow.exists() else b"")
        return self._folder / hashlib.sha256(identity).hexdigest()[:16]


def _oldest_first(cache: Path) -> list[Path]:
    packs = (each for each in cache.glob("*") if OBJECT_ID.fullmatch(each.name))
    return sorted(packs, key=lambda each: each.stat().st_mtime_ns)


def _files(pack: Path) -> list[Path]:
    """The index comes last, since git takes it to mean that the pack is there."""
    return sorted(pack.glob("pack-*"), key=lambda file: file.suffix == ".idx")


def _link(packs: list[Path], folder: Path) -> None:
    for file in (file for pack in packs for file in _files(pack)):
        with suppress(FileExistsError):
            os.link(file, folder / file.name)


def _delete(packs: list[Path]) -> None:
    """Each goes whole and before its ancestors, so what a crash leaves is still complete."""
    for pack in reversed(packs):
        links.delete(draft := pack.with_name("draft"))
        links.delete(pack.rename(draft))
