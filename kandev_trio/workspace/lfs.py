"""Carries the contents of Git LFS files to and from a private copy, as a tar archive.

Git has only a small *pointer* to each, with its SHA-256. The contents are files named by that hash,
in a folder beside git's objects. So neither side needs a server, and a name proves its content.
"""

import hashlib
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from kandev_trio.workspace import diffs, filters, snapshot
from kandev_trio.workspace.git import Git, GitFailed, as_lines, narrowed_to, on_thread, shown

MayDownload = Callable[[Collection[str]], Awaitable[Collection[str]]]
"""Given the ids of missing pointers or commits, gives those that may be downloaded."""

_POINTER = re.compile(rb"version https://\S+\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})\nsize (\d+)\n")
_POINTER_BYTES = range(100, 1024)
_MEMBER = re.compile(r"[0-9a-f]{2}/[0-9a-f]{2}/([0-9a-f]{64})")


# Here, in the backend.


async def pack_for_copy(
    git: Git,
    folder: Path,
    checkout: Path,
    trees: Iterable[str],
    known: Iterable[str],
    file: Path,
    may_download: MayDownload,
) -> list[str]:
    """Archive what `trees` need, if anything, and return the paths whose contents we lack.

    Those that are missing are downloaded first, as by a checkout in the user's own `checkout`.
    """
    storage = await _storage(git, folder)
    if not await on_thread(storage.parent.exists):
        return []
    blobs = await _blobs(git, folder, trees, known)
    places = await _places(git, folder, blobs)
    wanted = await may_download(await on_thread(_lacking, storage, places))
    lacking = {blobs[blob]: blob for blob in wanted}
    with suppress(GitFailed):
        if paths := await _in_lfs(git, checkout, lacking):
            asked = as_lines(f"{lacking[path]} {path}" for path in paths)
            smudging = ("cat-file", "--batch", "--filters")
            await git.into_file(Path(os.devnull), checkout, *smudging, stdin=asked)
    await on_thread(_write_archive, storage, places.values(), file)
    missing = await on_thread(_lacking, storage, places)
    return await _in_lfs(git, folder, [blobs[blob] for blob in missing])


async def unpack_from_copy(git: Git, folder: Path, file: Path) -> None:
    """Store the contents in an untrusted archive, each under the hash that it really has."""
    await on_thread(_read_archive, file, await _storage(git, folder))


async def without_contents(git: Git, folder: Path, old: str, new: str) -> list[str]:
    """List the LFS files that differ between two trees, and whose new contents are not here.

    To check one out, git-lfs would ask the server that the new `.lfsconfig` names. It also takes
    loosely written pointers, and deletes stored contents whose size is not the one in a pointer.
    """
    changes = await diffs.changes(git, folder, old, new)
    files = {path: it.new_id for path, it in changes.items() if it.new_mode.startswith("100")}
    files = {path: files[path] for path in await _in_lfs(git, folder, files)}
    if not files:
        return []
    search = ("grep", "--no-color", "--text", "-lzF", "oid sha256:", new, "--", *narrowed_to(files))
    _, found = await git.ask(folder, *search)
    suspects = files.keys() & {each.removeprefix(f"{new}:") for each in found}
    pointers = await _pointers(git, folder, {files[path] for path in suspects})
    storage = await _storage(git, folder)

    def is_here(pointer: re.Match[bytes] | None) -> bool:
        if pointer and (file := storage / _place(pointer[1].decode())).is_file():
            return file.stat().st_size == int(pointer[2])
        return False

    return await on_thread(
        lambda: sorted(shown(path) for path in suspects if not is_here(pointers.get(files[path])))
    )


# There, in the copy.


async def unpack_in_copy(git: Git, folder: Path, file: Path) -> bool:
    """Store the contents, and return whether git has a filter that will check them out."""
    await on_thread(_read_archive, file, await _storage(git, folder))
    if not await git.settings(folder, r"^filter\.lfs\."):
        try:
            await git.raw(folder, "lfs", "install", "--local", "--skip-repo")
        except GitFailed:
            return False
    return True


async def pack_in_copy(
    git: Git, folder: Path, wanted: Iterable[str], known: Iterable[str], file: Path
) -> bool:
    """Archive the contents that new commits and trees point to. Return whether there are any."""
    storage = await _storage(git, folder)
    if not await on_thread(storage.exists):
        return False
    places = await _places(git, folder, await _blobs(git, folder, wanted, known))
    return await on_thread(_write_archive, storage, places.values(), file)


# On both sides.


async def _storage(git: Git, folder: Path) -> Path:
    common = os.fsdecode(await git.raw(folder, "rev-parse", "--git-common-dir")).removesuffix("\n")
    setting = await git.text(folder, "config", "--default=lfs", "lfs.storage")
    return folder / common / setting / "objects"


async def _blobs(
    git: Git, folder: Path, wanted: Iterable[str], known: Iterable[str]
) -> dict[str, str]:
    """Give a path for each file and folder that `wanted` has and `known` lacks, by its id."""
    listing = await snapshot.list_objects(git, folder, wanted, known, only_present=True)
    entries = (line.partition(" ") for line in os.fsdecode(listing).split("\n"))
    return {blob: path for blob, _, path in entries if path}


async def _places(git: Git, folder: Path, ids: Collection[str]) -> dict[str, str]:
    """For each of these objects that is a pointer, say where in the storage its content belongs."""
    pointers = await _pointers(git, folder, ids)
    return {blob: _place(pointer[1].decode()) for blob, pointer in pointers.items()}


async def _pointers(git: Git, folder: Path, ids: Collection[str]) -> dict[str, re.Match[bytes]]:
    small = [it for it, size in (await git.sizes(folder, ids)).items() if size in _POINTER_BYTES]
    texts = await git.blobs(folder, small)
    return {blob: found for blob, text in texts.items() if (found := _POINTER.fullmatch(text))}


def _place(digest: str) -> str:
    return f"{digest[:2]}/{digest[2:4]}/{digest}"


async def _in_lfs(git: Git, folder: Path, paths: Collection[str]) -> list[str]:
    """Keep the paths that have the attribute. Any other file only looks like a pointer."""
    names = await filters.of_paths(git, folder, list(paths))
    return [path for path in paths if names[path] == "lfs"]


def _lacking(storage: Path, places: Mapping[str, str]) -> set[str]:
    return {blob for blob, place in places.items() if not (storage / place).is_file()}


def _write_archive(storage: Path, places: Iterable[str], file: Path) -> bool:
    """Archive those of the contents that are here. If none is, write no file and return False."""
    if present := {place for place in places if (storage / place).is_file()}:
        with tarfile.open(file, "w", dereference=True) as archive:
            for place in present:
                archive.add(storage / place, place, recursive=False)
    return bool(present)


def _read_archive(file: Path, storage: Path) -> None:
    storage.mkdir(parents=True, exist_ok=True)
    try:
        with (
            tarfile.open(file, "r:") as archive,
            tempfile.TemporaryDirectory(dir=storage.parent) as aside,
        ):
            for member in archive:
                named = _MEMBER.fullmatch(member.name)
                is_plain = member.isreg() and not member.issparse()
                if named and is_plain and (content := archive.extractfile(member)):
                    with Path(aside, "content").open("w+b") as draft:
                        shutil.copyfileobj(content, draft)
                        draft.seek(0)
                        if hashlib.file_digest(draft, "sha256").hexdigest() != named[1]:
                            raise GitFailed(f"the LFS object {named[1]} is damaged")
                    (place := storage / _place(named[1])).parent.mkdir(parents=True, exist_ok=True)
                    Path(aside, "content").replace(place)
    except (tarfile.TarError, ValueError) as error:
        raise GitFailed(f"the LFS files have arrived damaged: {error}") from None
