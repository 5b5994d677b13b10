"""Reads the work in a worktree: what the session has changed, and what exists nowhere else."""

import re
from pathlib import Path

import attrs

from kandev_trio.protocol.records import Worktree
from kandev_trio.protocol.work import Loss
from kandev_trio.workspace import links, snapshot
from kandev_trio.workspace.git import NO_HOOKS, Git, on_thread, shown
from kandev_trio.workspace.links import Links

BRANCH_PREFIX = "kandev-trio/"

_USERS_BRANCHES = (f"--exclude={BRANCH_PREFIX}*", "--branches")
_GITLINK = "160000 "
_SHORT_ID = 12
# The entries of HEAD's reflog that make a commit, as opposed to moving to one.
_MAKES_COMMIT = re.compile(
    r"(commit|cherry-pick|revert|am)\b|[^:]*\((pick|continue|reword|edit|squash|fixup)\)"
)
# So that git never takes a repository further up for a broken one here.
_HERE = "--git-dir=.git"


@attrs.frozen
class Summary:
    """What a session has done in its worktree."""

    branch: str
    """The one that is checked out, or the id of the commit if none is."""
    files: tuple[str, ...]
    has_unsaved_files: bool
    to_merge: str | None
    """The branch or commit that has work which the person's branches lack."""


async def tip_of(git: Git, repository: Path, branch: str) -> str:
    """The branch's commit, or an empty string if there is no such branch."""
    ref = f"refs/heads/{branch}"
    return await git.text(repository, "rev-list", "-1", "--ignore-missing", ref, "--")


async def contains(git: Git, folder: Path, descendant: str, commit: str) -> bool:
    """Whether `commit` is `descendant`, or in its history."""
    return (await git.ask(folder, "merge-base", "--is-ancestor", commit, descendant))[0]


async def squashed(git: Git, folder: Path, worktree: Worktree, *branches: str) -> list[str]:
    """The session's commits whose squashes `branches` still have."""
    tips = []
    for squash in worktree.squashes:
        # Git may have pruned either one, if nothing leads to it.
        exist = ("rev-list", "--no-walk", "--ignore-missing", squash.commit, squash.tip, "--")
        if {squash.commit, squash.tip} == set(await git.lines(folder, *exist)):
            lacking = await git.text(
                folder, "rev-list", "-1", squash.commit, "--not", *branches, "--"
            )
            tips += [] if lacking else [squash.tip]
    return tips


async def unmerged(git: Git, worktree: Worktree, tip: str, since: str) -> bool:
    """Whether `tip` has commits after `since` that none of the person's branches stands for."""
    folder = Path(worktree.path)
    merged = await squashed(git, folder, worktree, *_USERS_BRANCHES)
    return bool(await _commits(git, folder, tip, "--not", since, *merged, *_USERS_BRANCHES))


async def off_the_branch(git: Git, folder: Path) -> list[Loss]:
    """What a repository of its own has beside HEAD: other branches, a stash, inner repositories."""
    commits = await _commits(git, folder, "--branches", "refs/stash", "--not", "HEAD")
    lost = [Loss(kind="commit", name=name, detail=subject) for name, subject in commits]
    untracked = await git.entries(folder, "ls-files", "--others", "--exclude-standard", "-z")
    inner = [name for name in untracked if name.endswith("/")]
    for name in await submodules(git, folder):
        inner += [name] * await on_thread((folder / name / ".git").exists)
    return lost + [_file(name, "a repository of its own") for name in inner]


async def submodules(git: Git, folder: Path) -> list[str]:
    """The paths of a checkout's own submodules."""
    staged = await git.entries(folder, _HERE, "ls-files", "--stage", "-z")
    return sorted({entry.partition("\t")[2] for entry in staged if entry.startswith(_GITLINK)})


async def losses(git: Git, worktree: Worktree, found: Links, into: list[Loss]) -> None:
    """Add all that would go with it to `into`, which so keeps what was found before a failure."""
    folder, admin = Path(worktree.path), found.admin
    repositories = await on_thread(links.submodule_repositories, admin) if admin else []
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
    into += [Loss(kind="commit", name=name, detail=text) for name, text in dict(commits).items()]
    if found.has_folder:
        into += await _unsaved(git, folder, "", repositories, found.is_unfinished)
    elif admin:
        staged = ("diff-index", "--cached", "--name-only", "--diff-filter=d", "-z", "HEAD", "--")
        into += [_file(name, "staged") for name in await git.entries(admin, *staged)]
    if repositories:
        into += await _unpushed(git, worktree, found, repositories)


async def summarize(git: Git, worktree: Worktree) -> Summary:
    """Commits that came in from the person's branches, by any means, are not the session's work."""
    folder, base = Path(worktree.path), worktree.base
    branch = await git.text(folder, "branch", "--show-current")
    own = await _own_commits(git, folder, base)
    names = ("--name-only", "--no-renames", "-z")
    each = ("diff-tree", "--stdin", "-r", "-c", "--root", "--no-commit-id", *names)
    committed = await git.entries(folder, *each, stdin="".join(f"{c}\n" for c in own).encode())
    since_base = await git.entries(folder, "diff", *names, base, "--")
    unsaved = await git.entries(folder, "diff", *names, "--ignore-submodules=none", "HEAD", "--")
    unsaved += await git.entries(folder, "ls-files", "--others", "--exclude-standard", "-z")
    files = set(committed).intersection(since_base).union(unsaved)

    merged = (base, *await squashed(git, folder, worktree, *_USERS_BRANCHES))
    others = ("--not", *merged, f"--exclude={branch or 'HEAD'}", *_USERS_BRANCHES, "--")
    checked_out = branch or await git.text(folder, "rev-parse", f"--short={_SHORT_ID}", "HEAD")
    to_merge = None
    if own.intersection(await git.lines(folder, "rev-list", "HEAD", *others)):
        to_merge = checked_out
    elif await _commits(
        git, folder, f"refs/heads/{worktree.branch}", "--not", *merged, *_USERS_BRANCHES
    ):
        to_merge = worktree.branch
    return Summary(checked_out, tuple(sorted(map(shown, files))), bool(unsaved), to_merge)


async def _own_commits(git: Git, folder: Path, base: str) -> set[str]:
    """Those of HEAD that no other branch has, or that were made here and have been shared since."""
    since_base = ("rev-list", "HEAD", "--not", base)
    remotes = (f"--exclude=*/{BRANCH_PREFIX}*", "--remotes")
    only_here = await git.lines(folder, *since_base, *_USERS_BRANCHES, *remotes, "--")
    reflog = await git.lines(folder, "log", "-g", "--no-show-signature", "--format=%H %gs", "HEAD")
    entries = (entry.partition(" ") for entry in reflog)
    made = {commit for commit, _, action in entries if _MAKES_COMMIT.match(action)}
    return made.intersection(await git.lines(folder, *since_base, "--")).union(only_here)


async def _unsaved(
    git: Git, folder: Path, prefix: str, repositories: list[Path], is_unfinished: bool
) -> list[Loss]:
    """The changed files of a checkout and its submodules, whose git folders join `repositories`."""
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
        found += await _unsaved(git, inner, inner_prefix, repositories, is_unfinished)
    return found


async def _hidden_edits(git: Git, folder: Path) -> list[str]:
    """The changed files that `--assume-unchanged` or `--skip-worktree` keeps out of a status."""
    tagged = await git.entries(folder, _HERE, "ls-files", "-v", "-z")
    marked = {entry[2:] for entry in tagged if entry[0] == "S" or entry[0].islower()}
    if not marked:
        return []
    with snapshot.scratch_folder() as scratch:
        unmarked = git.with_variables(GIT_INDEX_FILE=str(scratch / "index"))
        await unmarked.raw(folder, _HERE, *NO_HOOKS, "read-tree", "HEAD")
        changed = ("diff", "--name-only", "--diff-filter=MT", "-z")
        return sorted(marked.intersection(await unmarked.entries(folder, _HERE, *changed)))


async def _unpushed(
    git: Git, worktree: Worktree, found: Links, repositories: list[Path]
) -> list[Loss]:
    """A submodule's commits are stored with the worktree, so merging does not save them."""
    at_base = await git.entries(found.repository, "ls-tree", "-r", "-z", worktree.base)
    fetched = [entry.split()[2] for entry in at_base if entry.startswith(_GITLINK)]
    lost = []
    for repository in repositories:
        name = shown(repository.parent.name if repository.name == ".git" else repository.name)
        revisions = ("HEAD", "--branches", "refs/stash", "--not", "--remotes", *fetched)
        # Its own `core.worktree` may be gone, and git would insist on entering that.
        where = (f"--git-dir={repository}", "--work-tree=.")
        for commit, subject in await _commits(git, Path("/"), *revisions, options=where):
            lost.append(Loss(kind="submodule", name=f"{name}@{commit}", detail=subject))
    return lost


async def _commits(
    git: Git, folder: Path, *revisions: str, options: tuple[str, ...] = ()
) -> list[tuple[str, str]]:
    """The short id and the subject of each. A revision that does not exist is left out."""
    log = ("log", "--no-show-signature", "--format=%H %s", "--ignore-missing", *revisions, "--")
    lines = await git.lines(folder, *options, *log)
    return [(line[:_SHORT_ID], line.partition(" ")[2]) for line in lines]


def _change(status: str) -> str:
    return "deleted" if "D" in status else "new" if status[0] in "?A" else "changed"


def _file(name: str, detail: str) -> Loss:
    return Loss(kind="file", name=shown(name), detail=detail)
