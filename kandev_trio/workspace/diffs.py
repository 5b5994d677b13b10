"""Compares two trees: the paths that differ, by how much, and the patch."""

import base64
import re
import string
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import orjson

from kandev_trio.protocol import limits
from kandev_trio.protocol.merges import Size
from kandev_trio.protocol.work import ChangedFile, SessionDiff
from kandev_trio.workspace.git import Git, on_thread, scratch_folder, shown

ABSENT, LINK, SUBMODULE = "000000", "120000", "160000"
"""Modes of a tree's entries."""

# Plumbing, which the user's settings for `git diff` do not reach, except for these two.
_PATCH_FORMAT = ("-c", "core.quotePath=true", "-c", "diff.suppressBlankEmpty=false")
_DIFF = (*_PATCH_FORMAT, "diff-tree", "-r", "--no-renames", "--ignore-submodules=none")
_STATUSES = {"A": "added", "D": "deleted"}
_BLOBS = re.compile(rb"^index (\w+)\.\.(\w+).*\n", re.MULTILINE)
# A line of a binary patch holds up to 52 bytes, and begins with a letter that says how many.
_LENGTHS = string.ascii_uppercase + string.ascii_lowercase


class Change(NamedTuple):
    """How one path differs between two trees."""

    old_mode: str
    new_mode: str
    old_id: str
    new_id: str
    status: str

    @classmethod
    def parse(cls, line: str) -> "Change":
        return cls(*line.removeprefix(":").split())


Changes = Mapping[str, Change]


async def changes(git: Git, folder: Path, old: str, new: str) -> Changes:
    """Return each path that differs between two commits or trees."""
    if old == new:
        return {}
    return await on_thread(_parse, await git.entries(folder, *_DIFF, "-z", old, new, "--"))


async def measure(git: Git, folder: Path, old: str, new: str) -> tuple[Changes, Size]:
    """As `changes`, and also say how large they are."""
    changed, files = await _with_counts(git, folder, old, new)
    added, removed = sum(it.added or 0 for it in files), sum(it.removed or 0 for it in files)
    return changed, Size(files=len(files), added=added, removed=removed)


async def compare(git: Git, folder: Path, old: str, new: str, *, with_patch: bool) -> SessionDiff:
    """Compare one commit or tree with another, for a reader."""
    _, files = await _with_counts(git, folder, old, new)
    patch, truncated = await _patch(git, folder, old, new) if with_patch else ("", False)
    return SessionDiff(patch=patch, files=files, truncated=truncated)


def _parse(entries: Sequence[str]) -> Changes:
    return dict(zip(entries[1::2], map(Change.parse, entries[::2]), strict=True))


async def _with_counts(
    git: Git, folder: Path, old: str, new: str
) -> tuple[Changes, tuple[ChangedFile, ...]]:
    entries = await git.entries(folder, *_DIFF, "--raw", "--numstat", "-z", old, new, "--")
    return await on_thread(_parse_with_counts, entries)


def _parse_with_counts(entries: Sequence[str]) -> tuple[Changes, tuple[ChangedFile, ...]]:
    """Git gives two raw entries for each path, and after all of those one with its counts."""
    first_count = len(entries) // 3 * 2
    changed = _parse(entries[:first_count])
    return changed, tuple(
        ChangedFile(
            path=shown(path),
            status=_STATUSES.get(changed[path].status, "modified"),
            added=None if added == "-" else int(added),
            removed=None if removed == "-" else int(removed),
        )
        for added, removed, path in (entry.split("\t", 2) for entry in entries[first_count:])
    )


async def _patch(git: Git, folder: Path, old: str, new: str) -> tuple[str, bool]:
    """Return the patch, of whole files only, and whether any was left out for its size."""
    async with scratch_folder() as scratch:
        options = ("--patch", "--binary", "--full-index", f"--output={scratch / 'patch'}")
        await git.raw(folder, *_DIFF, *options, old, new, "--")
        sections, truncated = await on_thread(_read_sections, scratch / "patch")
    contents: dict[str, bytes] = {}
    if needed := await on_thread(_blobs_of_other_encodings, sections):
        fitting, room = [], 2 * limits.PATCH_BYTES  # They will be compressed.
        for blob, size in (await git.sizes(folder, needed)).items():
            if size <= room:
                fitting.append(blob)
                room -= size
        contents = await git.blobs(folder, fitting)
    patch, is_whole = await on_thread(_join, sections, contents)
    return patch, truncated or not is_whole


def _read_sections(path: Path) -> tuple[list[bytes], bool]:
    """Read each file's part of a patch, as far as there is room. Also say if any was left out."""
    spans: list[int] = []
    with path.open("rb") as file:
        offset, at_start = 0, True
        while piece := file.readline(limits.MIB):
            if at_start and piece.startswith(b"diff --git "):
                spans.append(offset)
            offset, at_start = offset + len(piece), piece.endswith(b"\n")
        sections, room = [], limits.PATCH_BYTES
        for start, end in zip(spans, [*spans[1:], offset], strict=False):
            if end - start <= room:
                file.seek(start)
                sections.append(file.read(end - start))
                room -= end - start
    return sections, len(sections) < len(spans)


def _blobs_of_other_encodings(sections: Sequence[bytes]) -> list[str]:
    """List the old and new versions of the files that `_as_binary` will have to restate."""
    found: list[str] = []
    for section in sections:
        if _as_text(section) is None and (blobs := _BLOBS.search(section)):
            found += (blob.decode() for blob in blobs.groups() if blob.strip(b"0"))
    return list(dict.fromkeys(found))


def _join(sections: Sequence[bytes], contents: Mapping[str, bytes]) -> tuple[str, bool]:
    """Return the sections that fit in one answer, and whether that is all of them."""
    kept, room = [], limits.PATCH_BYTES
    for section in sections:
        text = _as_text(section) or _as_binary(section, contents)
        if text and (size := len(orjson.dumps(text))) <= room:
            kept.append(text)
            room -= size
    return "".join(kept), len(kept) == len(sections)


def _as_text(section: bytes) -> str | None:
    try:
        return section.decode()
    except UnicodeDecodeError:
        return None


def _as_binary(section: bytes, contents: Mapping[str, bytes]) -> str | None:
    """Restate a change to a file that is not UTF-8, which JSON cannot carry, as a binary patch.

    That holds the whole of the new file and then of the old. None if either was too large to read.
    """
    blobs = _BLOBS.search(section)
    assert blobs is not None
    text = section[: blobs.end()].decode() + "GIT binary patch\n"
    for blob in (blobs[2].decode(), blobs[1].decode()):
        if blob.strip("0") and blob not in contents:
            return None
        text += _literal(contents.get(blob, b""))
    return text


def _literal(content: bytes) -> str:
    packed, width = zlib.compress(content), len(_LENGTHS)
    rows = (packed[start : start + width] for start in range(0, len(packed), width))
    lines = (_LENGTHS[len(row) - 1] + base64.b85encode(row, pad=True).decode() for row in rows)
    return "\n".join([f"literal {len(content)}", *lines, "", ""])
