"""Reads the work in a worktree: its summary, what a removal would lose, and its diff.

Nothing here changes a file, a ref or an object of the worktree or its repository.
"""

import base64
import os
import re
import string
import zlib
from pathlib import Path

import attrs
import orjson

from kandev_trio.protocol import limits
from kandev_trio.protocol.records import Worktree
from kandev_trio.protocol.values import evolve
from kandev_trio.protocol.work import ChangedFile, Loss, SessionDiff
from kandev_trio.workspace import links, snapshot
from kandev_trio.workspace.git import NO_HOOKS, Git, on_thread, shown
from kandev_trio.workspace.links import Links

BRANCH_PREFIX = "kandev-trio/"

_USERS_BRANCHES = (f"--exclude={BRANCH_PREFIX}*", "--branches")
_UNTRACKED = ("ls-files", "--others", "--exclude-standard", "-z")
_GITLINK = "160000 "
_SHORT_ID = 12
# The entries of HEAD's reflog that make a commit, as opposed to moving to one.
_MAKES_COMMIT = re.compile(
    r"(commit|cherry-pick|revert|am)\b|[^:]*\((pick|continue|reword|edit|squash|fixup)\)"
)
# So that git never takes a repository further up for a broken one here.
_HERE = "--git-dir=.git"

# Plumbing, which the user's settings for `git diff` do not reach, except for these two.
_PATCH_FORMAT = ("-c", "core.quotePath=true", "-c", "diff.suppressBlankEmpty=false")
_DIFF = (*_PATCH_FORMAT, "diff-tree", "-r", "--no-renames", "--ignore-submodules=none")
_STATUSES = {"A": "added", "D": "deleted"}
_BLOBS = re.compile(rb"^index (\w+)\.\.(\w+).*\n", re.MULTILINE)
# A line of a binary patch holds up to 52 bytes, and begins with a letter that says how many.
_LENGTHS = string.ascii_uppercase + string.ascii_lowercase


# Questions about history.


async def tip_of(git: Git, repository: Path, branch: str) -> str:
    """Return the branch's commit, or an empty string if there is no such branch."""
    ref = f"refs/heads/{branch}"
    return await git.text(repository, "rev-list", "-1", "--ignore-missing", ref, "--")


async def contains(git: Git, folder: Path, descendant: str, commit: str) -> bool:
    """Whether `commit` is `descendant`, or in its history."""
    return (await git.ask(folder, "merge-base", "--is-ancestor", commit, descendant))[0]


async def squashed(git: Git, folder: Path, worktree: Worktree, *branches: str) -> list[str]:
    """List the session's commits that were squashed into commits which `branches` still have."""
    tips = []
    for squash in worktree.squashes:
        # Git may have pruned either one, if nothing leads to it.
        exist = ("rev-list", "--no-walk", "--ignore-missing", squash.commit, squash.tip, "--")
        if {squash.commit, squash.tip} == set(await git.lines(folder, *exist)):
            lacking = ("rev-list", "-1", squash.commit, "--not", *branches, "--")
            if not await git.text(folder, *lacking):
                tips.append(squash.tip)
    return tips


async def has_unmerged(git: Git, worktree: Worktree, tip: str, since: str) -> bool:
    """Whether `tip` has commits after `since` that none of the user's branches stands for."""
    folder = Path(worktree.path)
    merged = await squashed(git, folder, worktree, *_USERS_BRANCHES)
    return bool(await _commits(git, folder, tip, "--not", since, *merged, *_USERS_BRANCHES))


async def submodules(git: Git, folder: Path) -> list[str]:
    """List the paths of a checkout's own submodules."""
    staged = await git.entries(folder, _HERE, "ls-files", "--stage", "-z")
    return sorted({entry.partition("\t")[2] for entry in staged if entry.startswith(_GITLINK)})


async def _commits(git: Git, folder: Path, *revisions: str) -> list[Loss]:
    """List each commit by its short id and subject. A revision that does not exist is left out."""
    log = ("log", "--no-show-signature", "--format=%H %s", "--ignore-missing", *revisions, "--")
    entries = (line.partition(" ") for line in await git.lines(folder, *log))
    return [Loss(kind="commit", name=id_[:_SHORT_ID], detail=text) for id_, _, text in entries]


# The summary.


@attrs.frozen
class WorkSummary:
    """What a session has done in its worktree."""

    branch: str
    """The branch that is checked out, or the id of the commit if none is."""
    files: tuple[str, ...]
    has_unsaved_files: bool
    to_merge: str | None
    """The branch or commit that has work which the user's branches lack."""


async def summarize(git: Git, worktree: Worktree) -> WorkSummary:
    """Sum up the session's work. Commits that came from the user's branches are no part of it."""
    folder, base = Path(worktree.path), worktree.base
    branch = await git.text(folder, "branch", "--show-current")
    own = await _own_commits(git, folder, base)
    names = ("--name-only", "--no-renames", "-z")
    each = ("diff-tree", "--stdin", "-r", "-c", "--root", "--no-commit-id", *names)
    committed = await git.entries(folder, *each, stdin="".join(f"{c}\n" for c in own).encode())
    since_base = await git.entries(folder, "diff", *names, base, "--")
    unsaved = await git.entries(folder, "diff", *names, "--ignore-submodules=none", "HEAD", "--")
    unsaved += await git.entries(folder, *_UNTRACKED)
    files = set(committed).intersection(since_base).union(unsaved)

    merged = await squashed(git, folder, worktree, *_USERS_BRANCHES)
    others = ("--not", base, *merged, f"--exclude={branch or 'HEAD'}", *_USERS_BRANCHES, "--")
    checked_out = branch or await git.text(folder, "rev-parse", f"--short={_SHORT_ID}", "HEAD")
    to_merge = None
    if own.intersection(await git.lines(folder, "rev-list", "HEAD", *others)):
        to_merge = checked_out
    elif await has_unmerged(git, worktree, f"refs/heads/{worktree.branch}", base):
        to_merge = worktree.branch
    return WorkSummary(checked_out, tuple(sorted(map(shown, files))), bool(unsaved), to_merge)


async def _own_commits(git: Git, folder: Path, base: str) -> set[str]:
    """Find HEAD's commits that no other branch has, or that were made here and shared since."""
    since_base = ("rev-list", "HEAD", "--not", base)
    remotes = (f"--exclude=*/{BRANCH_PREFIX}*", "--remotes")
    only_here = await git.lines(folder, *since_base, *_USERS_BRANCHES, *remotes, "--")
    reflog = await git.lines(folder, "log", "-g", "--no-show-signature", "--format=%H %gs", "HEAD")
    entries = (entry.partition(" ") for entry in reflog)
    made = {commit for commit, _, action in entries if _MAKES_COMMIT.match(action)}
    return made.intersection(await git.lines(folder, *since_base, "--")).union(only_here)


# What a removal would lose.


async def losses_beside_head(git: Git, folder: Path) -> list[Loss]:
    """List what a copy has that no snapshot holds: other branches, a stash, inner repositories."""
    lost = await _commits(git, folder, "--branches", "refs/stash", "--not", "HEAD")
    inner = [name for name in await git.entries(folder, *_UNTRACKED) if name.endswith("/")]
    for name in await submodules(git, folder):
        if await on_thread((folder / name / ".git").exists):
            inner.append(name)
    return lost + [_file(name, "a repository of its own") for name in inner]


async def losses(git: Git, worktree: Worktree, found: Links, into: list[Loss]) -> None:
    """Append to `into` all the work that removing the worktree would destroy.

    It is not returned, so that the caller keeps what was found if git fails part of the way.
    """
    folder, admin = Path(worktree.path), found.admin
    repositories = await on_thread(links.repositories_in, admin / "modules") if admin else []
    tips = [f"refs/heads/{worktree.branch}"]
    if head := (folder if found.has_folder else admin):
        tips.append(await git.text(head, "rev-parse", "HEAD"))
    kept = [worktree.base, *_USERS_BRANCHES]
    kept += await squashed(git, found.repository, worktree, *_USERS_BRANCHES)
    if worktree.copied_from:
        kept.append(f"refs/heads/{worktree.copied_from}")
    commits = await _commits(git, found.repository, *tips, "--not", *kept)
    if await on_thread((folder / ".git").is_dir):  # Somebody has made it a repository of its own.
        commits += await _commits(git, folder, "--all", "--not", "--remotes", worktree.base)
    into.extend(dict.fromkeys(commits))  # Both repositories may have a commit; list it once.
    if found.has_folder:
        into += await _unsaved_files(git, folder, "", repositories, found.is_unfinished)
    elif admin:
        staged = ("diff-index", "--cached", "--name-only", "--diff-filter=d", "-z", "HEAD", "--")
        into += [_file(name, "staged") for name in await git.entries(admin, *staged)]
    if repositories:
        into += await _unpushed(git, found.repository, worktree.base, repositories)


async def _unsaved_files(
    git: Git, folder: Path, prefix: str, repositories: list[Path], is_unfinished: bool
) -> list[Loss]:
    """List the uncommitted changes in a checkout and in its submodules.

    A submodule that has its own `.git` folder is added to `repositories`, for `_unpushed` to read.
    """
    status = ("status", "--porcelain", "-z", "-uall", "--no-renames", "--ignore-submodules=dirty")
    found = [
        _file(prefix + entry[3:], _change(entry[:2]))
        for entry in await git.entries(folder, _HERE, *status)
        if not (is_unfinished and entry.startswith(" D"))  # Not checked out yet.
    ]
    hidden = (_file(prefix + name, "changed") for name in await _hidden_edits(git, folder))
    found += [each for each in hidden if each not in found]
    for name in await submodules(git, folder):
        inner, inner_prefix = folder / name, f"{prefix}{name}/"
        if not await on_thread((inner / ".git").exists):  # Git never looks in here.
            files = await on_thread(links.files_in, inner)
            found += [_file(inner_prefix + each, "new, in an empty submodule") for each in files]
            continue
        if await on_thread((inner / ".git").is_dir):
            repositories.append(inner / ".git")
        found += await _unsaved_files(git, inner, inner_prefix, repositories, is_unfinished)
    return found


async def _hidden_edits(git: Git, folder: Path) -> list[str]:
    """List the changes that `--assume-unchanged` or `--skip-worktree` keeps out of a status."""
    tagged = await git.entries(folder, _HERE, "ls-files", "-v", "-z")
    marked = {entry[2:] for entry in tagged if entry[0] == "S" or entry[0].islower()}
    if not marked:
        return []
    with snapshot.scratch_folder() as scratch:
        unmarked = git.with_variables(GIT_INDEX_FILE=str(scratch / "index"))
        await unmarked.raw(folder, _HERE, *NO_HOOKS, "read-tree", "HEAD")
        changed = ("diff", "--name-only", "--diff-filter=MT", "-z")
        return sorted(marked.intersection(await unmarked.entries(folder, _HERE, *changed)))


async def _unpushed(git: Git, outer: Path, base: str, repositories: list[Path]) -> list[Loss]:
    """List submodules' new commits. They are stored with the worktree, so no merge saves them."""
    at_base = await git.entries(outer, "ls-tree", "-r", "-z", base)
    fetched = [entry.split()[2] for entry in at_base if entry.startswith(_GITLINK)]
    lost = []
    for repository in repositories:
        name = shown(repository.parent.name if repository.name == ".git" else repository.name)
        revisions = ("HEAD", "--branches", "refs/stash", "--not", "--remotes", *fetched)
        # Its own `core.worktree` may be gone, and git would insist on entering that.
        inside = git.with_variables(GIT_DIR=str(repository), GIT_WORK_TREE=".")
        for commit in await _commits(inside, Path("/"), *revisions):
            lost.append(evolve(commit, kind="submodule", name=f"{name}@{commit.name}"))
    return lost


def _change(status: str) -> str:
    if "D" in status:
        return "deleted"
    return "new" if status[0] in "?A" else "changed"


def _file(name: str, detail: str) -> Loss:
    return Loss(kind="file", name=shown(name), detail=detail)


# The diff.


async def diff_folder(git: Git, folder: Path, base: str, *, with_patch: bool) -> SessionDiff:
    """Compare `base` with the files as they are now.

    The objects that this takes go to a scratch folder, so that looking never grows the repository.
    """
    with snapshot.scratch_folder() as scratch:
        await on_thread(os.makedirs, scratch / "objects/info")
        stored = bytes(await git.path(folder, "objects"))
        await on_thread((scratch / "objects/info/alternates").write_bytes, stored + b"\n")
        git = git.with_variables(GIT_OBJECT_DIRECTORY=str(scratch / "objects"))
        tree = await snapshot.write_tree(await snapshot.stage_all(git, folder, scratch), folder)
        return await diff_trees(git, folder, base, tree, with_patch=with_patch)


async def diff_trees(
    git: Git, folder: Path, old: str, new: str, *, with_patch: bool
) -> SessionDiff:
    """Compare one commit or tree with another."""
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
    """Return git's status letter for each path that differs."""
    entries = await git.entries(folder, *_DIFF, "--name-status", "-z", old, new, "--")
    return dict(zip(entries[1::2], entries[::2], strict=True))


async def _patch(git: Git, folder: Path, old: str, new: str) -> tuple[str, bool]:
    """Return the patch, of whole files only, and whether any was left out for its size."""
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


async def _as_binary(git: Git, folder: Path, section: bytes) -> str:
    """Restate a change to a file that is not UTF-8, which JSON cannot carry, as a binary patch.

    That holds the whole of the new file and then of the old. It is empty if either is too large.
    """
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
