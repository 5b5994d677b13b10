"""Finds the protected files that a session has changed, and the changes that git overlooks.

The agent can set all that git would consult for this: the index and its flags, filters, attributes
and lists of ignored files. So git only matches the patterns against the base commit. We read the
files ourselves, and hash them as git would have hashed the bytes on disk.
"""

import hashlib
import os
import re
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kandev_trio.workspace import diffs, strays, swap, work
from kandev_trio.workspace.git import Git, on_thread, scratch_folder, shown

_NEUTRAL_SETTINGS = {
    "core.ignoreCase": "false",
    "core.sparseCheckout": "false",
    "core.splitIndex": "false",
    "core.excludesFile": os.devnull,
}
_WILDCARD = re.compile(r"(?<!\\)[*?[]")
_LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize {}\n"
_LARGEST_CONVERTED_BYTES = 1 << 24


class _Entry(NamedTuple):
    mode: str
    id: str


async def breaches(
    git: Git, folder: Path, patterns: Sequence[str], base: str, tree: str
) -> list[str]:
    """List the protected paths that differ from the commit `base`, on disk or in `tree`.

    The files on disk are what a check sees, and `tree` is what would be merged.
    """
    git = git.without_hooks().with_settings(_NEUTRAL_SETTINGS)
    names = _literal_names(patterns)
    matching = ("ls-files", "-z", "--ignored", *(f"--exclude={each}" for each in patterns))
    changed = await diffs.changes(git, folder, base, tree)
    async with scratch_folder() as scratch:
        git = git.with_variables(GIT_INDEX_FILE=str(scratch / "index"))
        await git.raw(folder, "read-tree", base)
        guarded = _parse(await git.entries(folder, *matching, "--cached", "--stage"))
        found = {path for path in guarded if path in changed}
        found.update(await on_thread(_changed_on_disk, folder, guarded))
        if names:
            on_disk = await git.entries(folder, *matching, "--others")
            named = [path for path in on_disk if Path(path).name in names]
            found.update(await _not_installed(git, folder, scratch, named))
            await git.raw(folder, "read-tree", tree)
            in_tree = await git.entries(folder, *matching, "--cached")
            found.update(path for path in in_tree if path in changed and Path(path).name in names)
    return sorted(map(shown, found))


async def overlooked(git: Git, folder: Path) -> list[str]:
    """List the edited files that no commit would hold: marked ones, and those in submodules."""
    tagged = await git.entries(folder, "ls-files", "-z", "-v", "--stage")
    assumed = _parse([each[2:] for each in tagged if each[0] == "h"])
    skipped = _parse([each[2:] for each in tagged if each[0] in "Ss"])

    def compare() -> list[str]:
        # A sparse checkout leaves files out with the same mark.
        present = {path: it for path, it in skipped.items() if swap.stamp(folder, path)}
        return _changed_on_disk(folder, assumed | present)

    found = await on_thread(compare)
    status = ("status", "--porcelain", "-z", "-uno", "--no-renames")
    for name in await work.submodules(git, folder):
        if await on_thread((folder / name / ".git").exists):
            found += (f"{name}/{each[3:]}" for each in await git.entries(folder / name, *status))
    return sorted(map(shown, found))


def _literal_names(patterns: Sequence[str]) -> set[str]:
    """The file names that are spelled out, as in `conftest.py` or `**/pytest.ini`."""
    last_parts = (each.rstrip(" ").rpartition("/")[2] for each in patterns if each[:1] != "!")
    return {re.sub(r"\\(.)", r"\1", it) for it in last_parts if it and not _WILDCARD.search(it)}


def _parse(staged: Sequence[str]) -> dict[str, _Entry]:
    parts = (entry.partition("\t") for entry in staged)
    return {path: _Entry(*about.split()[:2]) for about, _, path in parts}


async def _not_installed(git: Git, folder: Path, scratch: Path, new: list[str]) -> list[str]:
    """Leave out what the base commit ignores, and what is in a cache: numpy has a `conftest.py`."""
    if not new:
        return []
    tracked = _parse(await git.entries(folder, "ls-files", "-z", "--stage"))
    lists = {path: it.id for path, it in tracked.items() if Path(path).name == ".gitignore"}
    blobs = await git.blobs(folder, set(lists.values()))
    # In a repository of its own, which has no `info/exclude` and none of the agent's lists.
    await git.raw(scratch, "init", "--quiet", "--template=", "rules")
    await on_thread(_write, scratch / "rules", {path: blobs[it] for path, it in lists.items()})
    ignored = await git.ignored(scratch / "rules", new)
    others = strays.folders_of(new) - strays.folders_of(tracked)
    caches = await on_thread(lambda: [it for it in others if strays.is_cache(folder / it)])
    return strays.without([*caches, *ignored], new)


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)


def _changed_on_disk(folder: Path, guarded: Mapping[str, _Entry]) -> list[str]:
    return [path for path, entry in guarded.items() if not _is_intact(folder, path, entry)]


def _is_intact(folder: Path, path: str, entry: _Entry) -> bool:
    if entry.mode == diffs.SUBMODULE:
        return True  # Only the commit that it is at is compared, in the tree.
    found, file = swap.stamp(folder, path), folder / path
    if found is None:
        return False
    algorithm = "sha1" if len(entry.id) == 40 else "sha256"

    def is_the_blob(content: bytes) -> bool:
        return hashlib.new(algorithm, b"blob %d\0" % len(content) + content).hexdigest() == entry.id

    if entry.mode == diffs.LINK:
        read = os.readlink  # Unlike a Path, it keeps the target exactly as it is spelled.
        return stat.S_ISLNK(found.mode) and is_the_blob(read(bytes(file)))
    if not stat.S_ISREG(found.mode) or (found.mode ^ int(entry.mode, 8)) & stat.S_IXUSR:
        return False
    with file.open("rb") as stream:
        header = hashlib.new(algorithm, b"blob %d\0" % found.size)
        if hashlib.file_digest(stream, lambda: header).hexdigest() == entry.id:
            return True
        # Two conversions of a checkout can be undone without asking git: LFS, and line ends.
        stream.seek(0)
        pointer = _LFS_POINTER.format(hashlib.file_digest(stream, "sha256").hexdigest(), found.size)
    if is_the_blob(pointer.encode()):
        return True
    is_small = found.size <= _LARGEST_CONVERTED_BYTES
    return is_small and is_the_blob(file.read_bytes().replace(b"\r\n", b"\n"))
