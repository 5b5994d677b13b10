"""Carries submodules to and from a private copy, which has no way to their remotes.

A submodule goes there as its one commit, from the user's own checkout of it. Commits that are made
on top come back to that repository, under refs of our own. The user's checkout alone says which
repositories there are, so no path or URL in the copy's `.gitmodules` is ever followed here.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from kandev_trio.protocol.operations import Part
from kandev_trio.workspace import diffs, lfs, snapshot, work
from kandev_trio.workspace.diffs import SUBMODULE
from kandev_trio.workspace.git import OBJECT_ID, Git, GitFailed, on_thread, shown
from kandev_trio.workspace.work import SENT

_RETURNED = "refs/kandev-trio/"
_INHERITED = r"^(user\.(name|email)|lfs\.skipdownloaderrors)$"


async def checked_out(git: Git, checkout: Path) -> dict[str, Path]:
    """Find a checkout's submodules that have files, at any depth, by their paths."""
    found: dict[str, Path] = {}
    if await on_thread((checkout / ".gitmodules").exists):
        for name in await work.submodules(git, checkout):
            if name == shown(name) and await on_thread((checkout / name / ".git").exists):
                inner = await checked_out(git, checkout / name)
                found |= {name: checkout / name} | {f"{name}/{p}": it for p, it in inner.items()}
    return found


# Here, in the backend.


async def moved(
    git: Git,
    folder: Path,
    old: str | None,
    new: str,
    sources: Mapping[str, Path],
    may_download: lfs.MayDownload,
    prefix: str = "",
) -> dict[str, str | None]:
    """Give the commit of each submodule that is new or has moved in `new`, outer ones first.

    It is None if none of `sources` has it. Raises GitFailed if that would leave one behind, which
    would pass for a change of the session's.
    """
    found: dict[str, str | None] = {}
    old = old or await git.text(folder, "hash-object", "-t", "tree", os.devnull)
    for name, change in (await diffs.changes(git, folder, old, new)).items():
        if change.new_mode != SUBMODULE:
            continue
        found[path := prefix + name], source = None, sources.get(prefix + name)
        if source and await _obtain(git, source, change.new_id, may_download):
            (before,) = await git.ids(source, f"{change.old_id}^{{commit}}")
            found[path] = change.new_id
            below = f"{path}/"
            found |= await moved(git, source, before, change.new_id, sources, may_download, below)
        elif source and change.old_mode == SUBMODULE:
            raise GitFailed(f"the submodule {source} lacks the commit {change.new_id}; fetch it")
    return found


async def take_in(git: Git, source: Path, part: Part, pack: Path) -> None:
    """Add a copy's commits to the user's repository, with a ref so that git does not prune them."""
    if not OBJECT_ID.fullmatch(commit := part.commit or ""):
        raise GitFailed(f"the copy has named no commit for the submodule {source}")
    await snapshot.unpack(git, source, Path(part.objects_in(pack)), "--strict")
    # This fails unless the pack has brought every object that the commit needs.
    await git.raw(source, "rev-list", "--quiet", "--objects", f"{commit}^0", "--not", "--all", "--")
    await git.raw(source, "update-ref", _RETURNED + commit, commit)


async def _obtain(git: Git, source: Path, commit: str, may_download: lfs.MayDownload) -> bool:
    """Return whether the repository has the commit, after asking its own remote if need be."""
    if await git.ids(source, f"{commit}^{{commit}}") != [commit] and await may_download([commit]):
        quietly = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules")
        with suppress(GitFailed):
            await git.raw(source, "fetch", *quietly, "origin", commit)
    return await git.ids(source, f"{commit}^{{commit}}") == [commit]


# There, in the copy.


async def unpack_in_copy(git: Git, top: Path, part: Part, pack: Path) -> None:
    """Check a submodule out at the commit that was sent, making its repository if there is none."""
    assert part.commit is not None
    folder, commit = top / part.path, part.commit
    if not await on_thread((folder / ".git").exists):
        with suppress(GitFailed):  # So that `git submodule` knows it. It may have no URL.
            await git.raw(folder.parent, "--literal-pathspecs", "submodule", "init", folder.name)
        await snapshot.init(git, folder, commit, await git.settings(top, _INHERITED))
    git = confined_to(git, folder)
    if await git.ids(folder, commit) == [None]:
        await on_thread(_append_line, await git.path(folder, "shallow"), commit)
    await snapshot.unpack(git, folder, Path(part.objects_in(pack)))
    if part.has_lfs:
        await lfs.unpack_in_copy(git, folder, Path(part.lfs_in(pack)))
    await git.raw(folder, "update-ref", SENT + commit, commit)
    await move(git, folder, commit)


def _append_line(file: Path, line: str) -> None:
    with file.open("a") as stream:
        stream.write(f"{line}\n")


async def move(git: Git, folder: Path, commit: str) -> None:
    moving = ("checkout", "--quiet", "--no-recurse-submodules", "--detach", commit)
    await confined_to(git, folder).raw(folder, *moving)


async def pack_in_copy(git: Git, top: Path, pack: Path) -> list[Part]:
    """Pack the commits that have been made in the submodules which were sent."""
    parts = []
    for path, folder in (await checked_out(git, top)).items():
        sent = await git.lines(folder, "for-each-ref", "--format=%(objectname)", SENT)
        if sent and (commit := await git.text(folder, "rev-parse", "HEAD")) not in sent:
            part = Part(path=path, commit=commit)
            await snapshot.pack(git, folder, [commit], sent, Path(part.objects_in(pack)))
            has_lfs = await lfs.pack_in_copy(git, folder, [commit], sent, Path(part.lfs_in(pack)))
            parts.append(Part(path=path, commit=commit, has_lfs=has_lfs))
    return parts


def confined_to(git: Git, folder: Path) -> Git:
    """If an agent has deleted the folder's `.git`, git would otherwise use one further up."""
    return git.with_variables(GIT_CEILING_DIRECTORIES=str(folder.parent))
