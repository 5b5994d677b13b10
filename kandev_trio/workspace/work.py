"""Reads the work in a worktree: its summary, and what a removal would lose.

Nothing here changes a file, a ref or an object of the worktree or its repository.
"""

import re
from pathlib import Path

import attrs

from kandev_trio.protocol.records import Worktree
from kandev_trio.protocol.values import evolve
from kandev_trio.protocol.work import Loss
from kandev_trio.workspace import diffs, links, strays
from kandev_trio.workspace.git import Git, on_thread, scratch_folder, shown
from kandev_trio.workspace.links import Links
from kandev_trio.workspace.snapshot import UNTRACKED

BRANCH_PREFIX = "kandev-trio/"

SENT = "refs/sent/"
"""In a copy, the refs below this mark what it was sent, and so what is not its own work."""

_USERS_BRANCHES = (f"--exclude={BRANCH_PREFIX}*", "--branches")
_IGNORED = (*UNTRACKED, "--ignored", "--directory")
_GITLINK = "160000 "
_SHORT_ID = 12
# The entries of HEAD's reflog that make a commit, as opposed to moving to one.
_MAKES_COMMIT = re.compile(
    r"(commit|cherry-pick|revert|am)\b|[^:]*\((pick|continue|reword|edit|squash|fixup)\)"
)
# So that git never takes a repository further up for a broken one here.
_HERE = "--git-dir=.git"


# Questions about history.


async def tip_of(git: Git, repository: Path, branch: str) -> str:
    """Return the branch's commit, or an empty string if there is no such branch."""
    ref = f"refs/heads/{branch}"
    return await git.text(repository, "rev-list", "-1", "--ignore-missing", ref, "--")


async def contains(git: Git, folder: Path, descendant: str, commit: str) -> bool:
    """Whether `commit` is `descendant`, or in its history."""
    return (await git.ask(folder, "merge-base", "--is-ancestor", commit, descendant))[0]


async def subjects(git: Git, folder: Path, since: str, *tips: str) -> tuple[str, ...]:
    """List the subjects of the commits that `tips` have and `since` lacks, oldest first."""
    log = ("log", "--no-show-signature", "--encoding=UTF-8", "--reverse", "--format=%s")
    return tuple(await git.lines(folder, *log, *tips, "--not", since, "--"))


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


async def is_users(git: Git, folder: Path, commit: str) -> bool:
    """Whether one of the user's branches or tags has the commit, or a remote does."""
    theirs = (*_USERS_BRANCHES, "--tags", "--remotes")
    return not await git.text(folder, "rev-list", "-1", commit, "--not", *theirs, "--")


async def submodules(git: Git, folder: Path) -> list[str]:
    """List the paths of a checkout's own submodules, but for those that a link has replaced."""
    staged = await git.entries(folder, _HERE, "ls-files", "--stage", "-z")
    names = sorted({entry.partition("\t")[2] for entry in staged if entry.startswith(_GITLINK)})
    return await on_thread(lambda: [name for name in names if not _has_link(folder, name)])


def _has_link(folder: Path, name: str) -> bool:
    return any((folder / each).is_symlink() for each in (name, *strays.parents(name)))


async def _status(git: Git, folder: Path, option: str) -> dict[str, str]:
    """Return git's two letters for each path that is not committed, except for the strays."""
    status = ("status", "--porcelain", "-z", "-uall", "--no-renames", option)
    found = {entry[3:]: entry[:2] for entry in await git.entries(folder, _HERE, *status)}
    left_out = await strays.among(git, folder, [path for path in found if found[path] == "??"])
    return {path: found[path] for path in await on_thread(strays.without, left_out, found)}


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
    own = await own_commits(git, folder, base)
    names = ("--name-only", "--no-renames", "-z")
    each = ("diff-tree", "--stdin", "-r", "-c", "--root", "--no-commit-id", *names)
    committed = await git.entries(folder, *each, stdin="".join(f"{c}\n" for c in own).encode())
    since_base = await diffs.changes(git, folder, base, "HEAD")
    # Not `git diff`, which rewrites the index even when it is told to take no optional locks.
    unsaved = list(await _status(git, folder, "--ignore-submodules=none"))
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


async def own_commits(git: Git, folder: Path, base: str) -> set[str]:
    """Find HEAD's commits that no other branch has, or that were made here and shared since."""
    since_base = ("rev-list", "HEAD", "--not", base)
    remotes = (f"--exclude=*/{BRANCH_PREFIX}*", "--remotes")
    only_here = await git.lines(folder, *since_base, *_USERS_BRANCHES, *remotes, "--")
    reflog = await git.lines(folder, "log", "-g", "--no-show-signature", "--format=%H %gs", "HEAD")
    entries = (entry.partition(" ") for entry in reflog)
    made = {commit for commit, _, action in entries if _MAKES_COMMIT.match(action)}
    return made.intersection(await git.lines(folder, *since_base, "--")).union(only_here)


# What a removal would lose.


async def unkept_files(git: Git, folder: Path) -> list[str]:
    """List the files and folders that no commit would hold: the ignored ones, and the strays."""
    ignored = [path.removesuffix("/") for path in await git.entries(folder, _HERE, *_IGNORED)]
    found = await strays.among(git, folder, await git.entries(folder, _HERE, *UNTRACKED))
    for name in await submodules(git, folder):
        if await on_thread((folder / name / ".git").exists):
            found += (f"{name}/{path}" for path in await unkept_files(git, folder / name))
    return await on_thread(strays.outermost, ignored + found)


async def losses_beside_head(git: Git, folder: Path, made_at: int | None) -> list[Loss]:
    """List what a copy has that no snapshot holds: other branches, a stash, ignored files.

    Ignored files that have not changed since `made_at` were sent along, so we have them too. With
    None, no ignored file is listed.
    """
    kept = ("--not", "--remotes", f"--glob={SENT}*")
    lost = await _commits(git, folder, "--branches", "refs/stash", *kept, "HEAD")
    inner = [name for name in await git.entries(folder, *UNTRACKED) if name.endswith("/")]
    lost += [_file(name, "a repository of its own") for name in inner]
    repositories: list[Path] = []
    lost += await _unseen_files(git, folder, "", repositories, is_unfinished=False)
    for each in repositories:
        for commit in await _commits(git, each.parent, "HEAD", "--branches", "refs/stash", *kept):
            name = f"{shown(each.parent.name)}@{commit.name}"
            lost.append(evolve(commit, kind="submodule", name=name))
    if made_at is None:
        return lost
    ignored = strays.outermost(it.removesuffix("/") for it in await git.entries(folder, *_IGNORED))
    ignored = await on_thread(
        lambda: [it for it in ignored if strays.has_work(folder / it, made_at)]
    )
    return lost + [_file(name, "ignored") for name in ignored]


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
    found = [
        _file(prefix + path, _change(status))
        for path, status in (await _status(git, folder, "--ignore-submodules=dirty")).items()
        if not (is_unfinished and status == " D")  # Not checked out yet.
    ]
    unseen = await _unseen_files(git, folder, prefix, repositories, is_unfinished)
    return list(dict.fromkeys(found + unseen))


async def _unseen_files(
    git: Git, folder: Path, prefix: str, repositories: list[Path], is_unfinished: bool
) -> list[Loss]:
    """List those of `_unsaved_files` that `git add` would not see."""
    found = [_file(prefix + name, "changed") for name in await _hidden_edits(git, folder)]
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
    async with scratch_folder() as scratch:
        unmarked = git.without_hooks().with_variables(GIT_INDEX_FILE=str(scratch / "index"))
        await unmarked.raw(folder, _HERE, "read-tree", "HEAD")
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
