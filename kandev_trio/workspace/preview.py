"""Works out what a merge would do, and changes no file, index or ref.

`diff`, `work` and `merge` all start from this one answer. That is why what is shown is what is
merged: there is no second computation that could disagree.
"""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import attrs

from kandev_trio.protocol.records import Worktree
from kandev_trio.workspace import work
from kandev_trio.workspace.diffs import Change
from kandev_trio.workspace.git import Git, GitFailed, joined, on_thread, scratch_folder
from kandev_trio.workspace.targets import Head

OUR_IDENTITY = {"NAME": "kandev-trio", "EMAIL": "kandev-trio@localhost"}

_MARKER_SIZE = 7
_BYTES_THAT_GIT_SNIFFS = 8000
_ANY_MARKER = "^(<{7,}|>{7,})([ \r]|$)"
_MERGE_TREE = ("merge-tree", "--write-tree", "--name-only", "--no-messages", "-z")


@attrs.frozen(kw_only=True)
class Preview:
    """The merge of a session's files into the commit `onto`."""

    onto: str
    to_bring_in: str
    """`onto`, or a commit with its tree that also descends from what was squashed into it."""
    base: str
    """The merge base."""
    tips: tuple[str, ...]
    """The session's commit, and the one that an open merge is bringing in."""
    files: str
    """The tree of the session's files."""
    tree: str
    """The merged tree. Where it has conflicts, it has their markers."""
    conflicts: tuple[str, ...]
    has_unresolved: bool
    """Some of `conflicts` are in the session's files already, from an earlier merge."""
    nested: tuple[str, ...] = ()
    """For a reader: the folders that are repositories of their own, at which a merge refuses."""

    @property
    def compared(self) -> tuple[str, str]:
        """What a reader is shown: the target's change, or with conflicts the session's own."""
        return (self.base, self.files) if self.conflicts else (self.onto, self.tree)


@asynccontextmanager
async def looking(git: Git, folder: Path) -> AsyncIterator[tuple[Git, Path]]:
    """Yield a scratch folder, and a git that writes objects there: a look grows no repository."""
    async with scratch_folder() as scratch:
        stored = await git.path(folder, "objects")
        await on_thread(borrow, scratch / "objects", stored)
        yield git.with_variables(GIT_OBJECT_DIRECTORY=str(scratch / "objects")), scratch


async def of_files(
    git: Git, folder: Path, worktree: Worktree, head: Head, files: str, onto: str
) -> Preview:
    """Preview the tree `files` as the next commit after `head`. That concludes an open merge."""
    commit, unstaged = head.commit, list[str]()
    if head.merging:
        commit = await commit_tree(git, folder, files, head.commit, head.merging)
        unstaged = await _unmarkable_conflicts(git, folder, head.commit, head.merging)
    elif files != head.tree:
        commit = await commit_tree(git, folder, files, head.commit)
    seen = await of_commit(git, folder, worktree, commit, files, onto, unstaged)
    return attrs.evolve(seen, tips=(head.commit, head.merging) if head.merging else (head.commit,))


async def of_commit(
    git: Git,
    folder: Path,
    worktree: Worktree,
    commit: str,
    files: str,
    onto: str,
    unstaged: Sequence[str] = (),
) -> Preview:
    """Preview a commit, whose tree is `files`."""
    theirs = onto
    # Or work that went on after such a squash would conflict with its own earlier half.
    if tips := await work.squashed(git, folder, worktree, onto):
        message = "Record the commits that were squashed"
        theirs = await commit_tree(git, folder, f"{onto}^{{tree}}", onto, *tips, message=message)
    are_related, said = await git.ask(folder, "merge-base", theirs, commit)
    if not are_related:
        raise GitFailed("the session's work and its target have no commit in common")
    base = said[0].strip()
    is_clean, tree, conflicts = True, files, list[str]()
    if base != theirs:
        is_clean, tree, conflicts = await _merge(git, folder, theirs, commit)
    old, new = (onto, tree) if is_clean else (base, files)
    unresolved = [*unstaged, *await _with_new_markers(git, folder, old, new)]
    return Preview(
        onto=onto,
        to_bring_in=theirs,
        base=base,
        tips=(commit,),
        files=files,
        tree=tree,
        conflicts=tuple(sorted({*conflicts, *unresolved})),
        has_unresolved=bool(unresolved),
    )


async def commit_tree(
    git: Git, folder: Path, tree: str, *parents: str, message: str = "Uncommitted work"
) -> str:
    """Make a commit of our own, which runs no hook and moves no branch."""
    for role in ("AUTHOR", "COMMITTER"):
        git = git.with_variables(**{f"GIT_{role}_{part}": it for part, it in OUR_IDENTITY.items()})
    links = [word for parent in dict.fromkeys(parents) for word in ("-p", parent)]
    return await git.text(folder, "commit-tree", tree, *links, "-m", message)


async def _merge(git: Git, folder: Path, ours: str, theirs: str) -> tuple[bool, str, list[str]]:
    """Return whether two commits merge cleanly, the tree that they give, and the conflicts."""
    try:
        is_clean, (tree, *conflicts) = await git.ask(folder, *_MERGE_TREE, ours, theirs)
    except GitFailed:
        await check_version(git)
        raise
    # Git names no path for some conflicts, as when a folder was renamed to two places.
    return is_clean, tree, conflicts if conflicts or is_clean else ["."]


async def check_version(git: Git) -> None:
    """Explain a failure that is due to an old git."""
    if (version := await git.version()) < (2, 38):
        raise GitFailed("merging needs git 2.38 or newer, and this is {}.{}".format(*version))


async def _unmarkable_conflicts(git: Git, folder: Path, ours: str, theirs: str) -> list[str]:
    """List an open merge's conflicts that have no markers, such as in a binary or deleted file.

    Their files look the same whether or not anybody has decided, so only `git add` settles them.
    """
    entries = await git.entries(folder, "ls-files", "--unmerged", "-z")
    unmerged = {entry.partition("\t")[2] for entry in entries}
    if not unmerged:
        return []
    _, as_opened, _ = await _merge(git, folder, ours, theirs)
    return sorted(unmerged.difference(await _with_new_markers(git, folder, ours, as_opened)))


async def _with_new_markers(git: Git, folder: Path, old: str, new: str) -> list[str]:
    """List the text files that have more conflict markers in `new` than they had in `old`."""
    # Without `--text` it would skip files with the attribute `-diff`, which do get markers.
    search = ("diff-tree", "-r", "-z", "-M", "--text", "--diff-filter=d", f"-G{_ANY_MARKER}")
    entries, suspects = iter(await git.entries(folder, *search, old, new, "--")), {}
    for change in map(Change.parse, entries):
        if change.status.startswith("R"):
            next(entries)  # Its old name.
        suspects[next(entries)] = change
    if not suspects:
        return []
    # This attribute is git's way to say that a file may hold what looks like markers.
    attribute = ("check-attr", "-z", "--stdin", "conflict-marker-size")
    sizes = (await git.entries(folder, *attribute, stdin=joined(suspects)))[2::3]
    ids = {it for each in suspects.values() for it in (each.old_id, each.new_id) if it.strip("0")}
    blobs = await git.blobs(folder, ids)

    def has_more(change: Change, size: str) -> bool:
        width = int(size) if size.isdecimal() else _MARKER_SIZE
        marker = re.compile(rb"^(?:<{%d}|>{%d})(?:[ \r]|$)" % (width, width), re.MULTILINE)
        before, after = blobs.get(change.old_id, b""), blobs[change.new_id]
        is_text = b"\0" not in after[:_BYTES_THAT_GIT_SNIFFS]
        return is_text and len(marker.findall(after)) > len(marker.findall(before))

    pairs = list(zip(suspects, sizes, strict=True))
    return await on_thread(lambda: [path for path, size in pairs if has_more(suspects[path], size)])


def borrow(objects: Path, stored: Path) -> None:
    """Make an object folder through which git also reads those in `stored`. It blocks."""
    (objects / "info").mkdir(parents=True)
    (objects / "info/alternates").write_bytes(bytes(stored) + b"\n")
