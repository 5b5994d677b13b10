"""A session's changes as a patch. Nothing is written to the worktree or its repository.

It comes from git's plumbing, which the person's settings for `git diff` do not reach. JSON can
carry only UTF-8, so a text file in another encoding is given in git's binary form.
"""

import base64
import os
import re
import string
import zlib
from pathlib import Path

import orjson

from kandev_trio.protocol import limits
from kandev_trio.protocol.work import ChangedFile, SessionDiff
from kandev_trio.workspace import snapshot
from kandev_trio.workspace.git import Git, on_thread, shown

_DIFF = (
    *("-c", "core.quotePath=true", "-c", "diff.suppressBlankEmpty=false"),
    *("diff-tree", "-r", "--no-renames", "--ignore-submodules=none"),
)
_STATUSES = {"A": "added", "D": "deleted"}
_BLOBS = re.compile(rb"^index (\w+)\.\.(\w+).*\n", re.MULTILINE)
# A line of a binary patch holds up to 52 bytes, and begins with a letter that says how many.
_LENGTHS = string.ascii_uppercase + string.ascii_lowercase


async def of_folder(git: Git, folder: Path, base: str, *, with_patch: bool) -> SessionDiff:
    """From `base` to the files as they are now."""
    with snapshot.scratch_folder() as scratch:
        await on_thread((scratch / "objects").mkdir)
        await on_thread((scratch / "objects/info").mkdir)
        stored = bytes(await git.path(folder, "objects"))
        await on_thread((scratch / "objects/info/alternates").write_bytes, stored + b"\n")
        git = git.with_variables(GIT_OBJECT_DIRECTORY=str(scratch / "objects"))
        tree = await snapshot.write_tree(await snapshot.stage_all(git, folder, scratch), folder)
        return await between(git, folder, base, tree, with_patch=with_patch)


async def between(git: Git, folder: Path, old: str, new: str, *, with_patch: bool) -> SessionDiff:
    """From one commit or tree to another."""
    statuses = await changed_paths(git, folder, old, new)
    counts = await git.entries(folder, *_DIFF, "--numstat", "-z", old, new, "--")
    files = tuple(
        ChangedFile(
            path=shown(path),
            status=_STATUSES.get(statuses[path], "modified"),
            added=None if added == "-" else int(added),
            removed=None if removed == "-" else int(removed),
        )
        for added, removed, path in (entry.split("\t", 2) for entry in counts)
    )
    patch, truncated = await _patch(git, folder, old, new) if with_patch else ("", False)
    return SessionDiff(patch=patch, files=files, truncated=truncated)


async def changed_paths(git: Git, folder: Path, old: str, new: str) -> dict[str, str]:
    """Git's letter for each path that differs."""
    entries = await git.entries(folder, *_DIFF, "--name-status", "-z", old, new, "--")
    return dict(zip(entries[1::2], entries[::2], strict=True))


async def _patch(git: Git, folder: Path, old: str, new: str) -> tuple[str, bool]:
    with snapshot.scratch_folder() as scratch:
        options = ("--patch", "--binary", "--full-index", f"--output={scratch / 'patch'}")
        await git.raw(folder, *_DIFF, *options, old, new, "--")
        sections, truncated = await on_thread(_read_sections, scratch / "patch")
    kept, room = [], limits.PATCH_BYTES
    for section in sections:
        try:
            text = section.decode()
        except UnicodeDecodeError:
            text = await _as_binary(git, folder, section)
        if text and (size := len(orjson.dumps(text))) <= room:
            kept.append(text)
            room -= size
        else:
            truncated = True
    return "".join(kept), truncated


def _read_sections(path: Path) -> tuple[list[bytes], bool]:
    """Each file's part of a patch, as far as there is room; and whether any was left out."""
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
                file.seek(start, os.SEEK_SET)
                sections.append(file.read(end - start))
                room -= end - start
    return sections, len(sections) < len(spans)


async def _as_binary(git: Git, folder: Path, section: bytes) -> str:
    """The same change, as the whole of the new file and then of the old. Empty if too large."""
    blobs = _BLOBS.search(section)
    assert blobs is not None
    text = section[: blobs.end()].decode() + "GIT binary patch\n"
    for blob in (blobs[2].decode(), blobs[1].decode()):
        content = b""
        if blob.strip("0"):
            if int(await git.text(folder, "cat-file", "-s", blob)) > limits.PATCH_BYTES:
                return ""
            content = await git.raw(folder, "cat-file", "blob", blob)
        text += await on_thread(_literal, content)
    return text


def _literal(content: bytes) -> str:
    packed, width = zlib.compress(content), len(_LENGTHS)
    rows = (packed[start : start + width] for start in range(0, len(packed), width))
    lines = (_LENGTHS[len(row) - 1] + base64.b85encode(row, pad=True).decode() for row in rows)
    return "\n".join([f"literal {len(content)}", *lines, "", ""])
