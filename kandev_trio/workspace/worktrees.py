"""The sessions' own git worktrees and branches, who may change them when, and their moves."""

import os
import re
import secrets
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import attrs
import trio

from kandev_trio.protocol.errors import InvalidRequest, MergeRefused
from kandev_trio.protocol.merges import Measurement, listed
from kandev_trio.protocol.records import Merged, SessionRecord, Worktree
from kandev_trio.protocol.validation import shorten
from kandev_trio.protocol.values import evolve
from kandev_trio.protocol.work import Loss, SessionDiff
from kandev_trio.support.home import Home
from kandev_trio.support.sweep import sweep
from kandev_trio.workspace import (
    checkout,
    diffs,
    links,
    merging,
    preview,
    protected,
    snapshot,
    targets,
    trash,
    work,
)
from kandev_trio.workspace.git import Git, GitFailed, PathLocks, on_thread, scratch_folder, shown
from kandev_trio.workspace.links import Links
from kandev_trio.workspace.merging import Merge
from kandev_trio.workspace.mirror import distrusting
from kandev_trio.workspace.preview import Preview
from kandev_trio.workspace.work import BRANCH_PREFIX, WorkSummary

Env = Mapping[str, str] | None

_TERMINATE_SECONDS = 1
_NESTED = "these folders are repositories of their own, which git can neither show nor merge:"


@attrs.frozen
class Source:
    """The user's checkout, from which a worktree is to be made."""

    folder: str
    repository: str
    inside: str
    """The way from the top of a checkout to the folder in which the agent is to work."""
    git_dir: str
    base: str
    branches: frozenset[str]
    base_branch: str | None
    """The session's branch that `base` was named by, if it was."""
    target: str | None


@attrs.frozen
class Prepared:
    """What it took to make a worktree ready."""

    was_missing: bool
    was_filled: bool
    warnings: tuple[str, ...]


class Worktrees:
    """Makes, reads, merges and removes worktrees. Git gets a method's `env`, or else our own.

    There is no lock for the whole home. A worktree is locked while it is filled, merged or removed.
    A repository is locked only while a worktree is added to it or removed, because git trips over
    one that is half made. The worktree's lock is always taken first.
    """

    def __init__(self, home: Home) -> None:
        self._folder = home.worktrees
        self._trash = home.trash
        self._tag = f"{home.tag}/git"
        self._locks = PathLocks()
        self._preparing: dict[str, trio.CancelScope] = {}

    async def inspect_source(
        self, cwd: str, base: str | None, into: str | None, env: Env
    ) -> Source:
        """Read the checkout at `cwd`. Raises InvalidRequest if no worktree can be made from it."""
        git = Git(self._tag, env)
        try:
            repository, inside = await targets.checkout_at(git, cwd)
        except GitFailed as error:
            raise InvalidRequest(f"a worktree needs a git repository at {cwd}: {error}") from None
        if into is not None:
            await targets.check_name(git, into)
            if base is None and await work.tip_of(git, Path(repository), into):
                base = targets.HEADS + into
        try:
            verify = ("rev-parse", "--verify", "--end-of-options")
            # In two steps, as a ref such as `:/text` would take the suffix for part of itself.
            named = await git.text(cwd, *verify, "HEAD" if base is None else base)
            commit = await git.text(cwd, *verify, f"{named}^{{commit}}")
        except GitFailed:
            problem = f"{repository} has no commit yet; a worktree needs one"
            if base is not None:
                problem = f"base {shorten(base)!r} is not a commit in {repository}"
            raise InvalidRequest(problem) from None
        if commit.startswith("^"):
            raise InvalidRequest(f"base {base!r} excludes a commit; it must name one")
        git_dir = Path(repository, await git.text(repository, "rev-parse", "--git-common-dir"))
        listing = ("for-each-ref", "--format=%(refname:lstrip=2)", f"refs/heads/{BRANCH_PREFIX}")
        branches = frozenset(await git.lines(cwd, *listing))
        real_git_dir = await on_thread(lambda: os.path.realpath(git_dir))
        target = into or await targets.default_target(git, Path(repository), base)
        named_branch = (base or "").removeprefix(targets.HEADS)
        base_branch = named_branch if named_branch in branches else None
        return Source(cwd, repository, inside, real_git_dir, commit, branches, base_branch, target)

    async def make_target(self, worktree: Worktree, into: str, env: Env) -> None:
        """Make the branch that a new session names as its target, if there is none."""
        git, repository = self.git_for(worktree, env), Path(worktree.repository)
        async with self._locks[Path(worktree.git_dir)]:
            if not await work.tip_of(git, repository, into):
                await git.raw(repository, "branch", "--no-track", into, worktree.base)

    async def commit_all(self, worktree: Worktree, env: Env, message: str) -> str | None:
        """Commit what is uncommitted, so that another session can start from it. Return the commit.

        None if the folder is not simply on its branch. Hooks will see this work when it is merged.
        """
        git, folder = self.git_for(worktree, env), Path(worktree.path)
        async with self._locks[folder], scratch_folder() as scratch:
            head = await targets.read_head(git, folder)
            if head.under_way or head.branch != worktree.branch:
                return None
            if (files := (await snapshot.stage(git, folder, scratch)).tree) == head.tree:
                return head.commit
            commit = await preview.commit_tree(git, folder, files, head.commit, message=message)
            await snapshot.move_branch(git, folder, "HEAD", head.commit, commit)
            return commit

    def plan(self, source: Source, name: str, taken: Collection[str]) -> tuple[Worktree, str]:
        """Name a new worktree and its branch, avoiding the paths in `taken`. Nothing is made yet.

        Also return the folder in it that corresponds to the one that the user was in.
        """
        leaf = re.sub(r"[^\w-]+", "-", name).strip("-")[:48] or "session"
        path = str(self._folder / leaf)
        if BRANCH_PREFIX + leaf in source.branches or path in taken or os.path.lexists(path):
            leaf += f"-{secrets.token_hex(3)}"
        worktree = Worktree(
            path=str(self._folder / leaf),
            branch=BRANCH_PREFIX + leaf,
            repository=source.repository,
            origin=source.folder,
            base=source.base,
            git_dir=source.git_dir,
            target=source.target,
        )
        if os.pardir in Path(source.inside).parts:
            raise InvalidRequest(f"{source.folder} is outside its checkout, {source.repository}")
        return worktree, str(self._folder / leaf / source.inside)

    async def prepare(self, worktree: Worktree, cwd: str, env: Env) -> Prepared:
        """Make a worktree ready for an agent, from whatever is left. Raises InvalidRequest."""
        async with self._locks[Path(worktree.path)]:
            with trio.CancelScope() as self._preparing[worktree.path]:
                try:
                    return await self._prepare(self.git_for(worktree, env), worktree, Path(cwd))
                finally:
                    del self._preparing[worktree.path]
        raise InvalidRequest("the session was removed while its worktree was being made")

    async def interrupt(self, worktree: Worktree) -> None:
        """End a `prepare` that is under way, and return when its hook has gone."""
        if scope := self._preparing.get(worktree.path):
            scope.cancel()
            async with self._locks[Path(worktree.path)]:
                pass

    async def losses(self, worktree: Worktree, env: Env) -> tuple[Loss, ...]:
        """List the work that exists only in this worktree or on its branch."""
        git = self.git_for(worktree, env).in_git_folders()
        lost: list[Loss] = []
        try:
            await work.losses(git, worktree, await self._read_links(git, worktree), lost)
        except GitFailed as error:
            lost.append(Loss(kind="unknown", name=worktree.path, detail=str(error)))
        return tuple(lost)

    async def summarize(self, worktree: Worktree, env: Env) -> WorkSummary:
        """Sum up the session's work. Raises GitFailed, as when the folder is gone."""
        git = self.git_for(worktree, env)
        found = await self._read_links(git, worktree)
        if not found.has_folder or found.is_unfinished:
            raise GitFailed(f"{worktree.path} is not checked out")
        return await work.summarize(git, worktree)

    async def diff(self, worktree: Worktree, env: Env, *, with_patch: bool) -> SessionDiff:
        """Show what a merge would change. If the worktree's folder is gone, go by its branch."""
        async with self._previewing(worktree, env) as (git, folder, into, seen):
            found = await diffs.compare(git, folder, *seen.compared, with_patch=with_patch)
            commits = await work.subjects(git, folder, seen.to_bring_in, *seen.tips)
        tree, conflicts = None if seen.conflicts else seen.tree, tuple(map(shown, seen.conflicts))
        found = evolve(found, warning=_NESTED + listed(seen.nested) if seen.nested else None)
        return evolve(found, into=into, tree=tree, commits=commits, conflicts=conflicts)

    async def diff_merged(self, merged: Merged, env: Env, *, with_patch: bool) -> SessionDiff:
        """Show what a merge has changed. That needs no worktree."""
        git = Git(self._tag, env).in_git_folders().without_hooks()
        folder, plan = Path(merged.git_dir), merged.plan
        found = await diffs.compare(git, folder, plan.onto, plan.commit, with_patch=with_patch)
        commits = await work.subjects(git, folder, plan.onto, plan.commit)
        return evolve(found, into=plan.into, tree=plan.tree, commits=commits)

    async def measure(self, worktree: Worktree, env: Env) -> Measurement:
        """Say how the session's files stand against its target. Raises InvalidRequest."""
        async with self._previewing(worktree, env) as (git, folder, _, seen):
            _, size = await diffs.measure(git, folder, *seen.compared)
            has_changed = bool(size.files or seen.conflicts)
            if not has_changed:  # It may have been merged by hand, or only have caught up.
                ours, first = await git.ids(
                    folder, f"{seen.tips[0]}^{{tree}}", f"{worktree.base}^{{tree}}"
                )
                has_changed = seen.files != first and (
                    seen.files != ours or bool(await work.own_commits(git, folder, worktree.base))
                )
        return Measurement(
            tree=seen.files,
            size=size,
            has_conflicts=bool(seen.conflicts),
            has_nested=bool(seen.nested),
            has_changed=has_changed,
        )

    async def breaches(
        self, worktree: Worktree, env: Env, patterns: Sequence[str]
    ) -> tuple[str, list[str]]:
        """Return the merge base with the target, and the protected files that differ from it."""
        async with self._previewing(worktree, env) as (git, folder, _, seen):
            return seen.base, await protected.breaches(git, folder, patterns, seen.base, seen.files)

    async def choose_target(self, worktree: Worktree, env: Env, into: str | None) -> str:
        """Return the branch for a merge that a person asks for. Raises InvalidRequest."""
        git = Git(self._tag, env).in_git_folders()
        if into is not None:
            await targets.check_name(git, into)
            if not await work.tip_of(git, Path(worktree.git_dir), into):
                raise MergeRefused(f"there is no branch {shorten(into)} in {worktree.repository}")
            return into
        if worktree.target and worktree.is_target_named:
            return worktree.target
        users = await targets.users_checkout(git, worktree)
        current = await targets.checked_out(git, users)
        if current and worktree.target not in (None, current):
            raise MergeRefused(
                f"the session's target is {worktree.target}, but {users} has {current} checked "
                "out; say with --into which one you mean"
            )
        if target := worktree.target or current:
            return target
        raise MergeRefused(f"HEAD is detached in {users}; name a branch with --into")

    async def current_target(self, worktree: Worktree, env: Env) -> str | None:
        """Return its target, or the branch that stands for one. None if `HEAD` is detached."""
        if worktree.target:
            return worktree.target
        git = Git(self._tag, env).in_git_folders()
        return await targets.checked_out(git, await targets.users_checkout(git, worktree))

    def merge(self, worktree: Worktree, env: Env, inside: merging.InSandbox | None = None) -> Merge:
        """Return the steps of a merge. The caller must have the session's folder to itself."""
        return Merge(distrusting(Git(self._tag, env), worktree), worktree, inside)

    async def end_earlier_gits(self) -> None:
        """For a boot, before its own sweep kills them: a git that gets SIGTERM frees its locks."""
        if self.unsettled():
            await sweep(self._tag, patience=_TERMINATE_SECONDS)

    def unsettled(self) -> list[str]:
        """For a boot: list the paths of the worktrees whose merges have broken off."""
        intents = self._folder.glob(f"*{merging.SUFFIX}")
        return [str(each).removesuffix(merging.SUFFIX) for each in intents]

    async def move_unkept_to_trash(self, worktree: Worktree, env: Env) -> Path | None:
        """Save from a removal the files that no commit holds. Return where they are, if any."""
        git, folder = self.git_for(worktree, env), Path(worktree.path)
        found = await on_thread(links.read, worktree)
        if not (found.has_folder and found.is_attached):
            return None
        try:
            paths = await work.unkept_files(git, folder)
        except GitFailed:  # Then its losses were unknown, and have been given up.
            return None
        return await on_thread(trash.put, self._trash, folder, paths)

    async def remove(self, worktree: Worktree, env: Env) -> None:
        """Remove whatever is left of a worktree and its branch, saved or not."""
        async with self._locks[Path(worktree.path)]:
            found = await on_thread(links.read, worktree)
            async with self._locks[found.repository]:
                await on_thread(links.delete, Path(worktree.path))
                await on_thread(links.delete, Path(worktree.path + merging.SUFFIX))
                if found.admin:
                    await on_thread(links.delete, found.admin)
                with suppress(GitFailed):  # Gone already, or checked out and so still wanted.
                    delete = ("branch", "-D", worktree.branch)
                    git = self.git_for(worktree, env).in_git_folders()
                    await git.text(found.repository, *delete)

    async def _prepare(self, git: Git, worktree: Worktree, cwd: Path) -> Prepared:
        before = await on_thread(links.read, worktree)
        warnings = []
        try:
            found = await self._attach(git, worktree, before, restore=True)
        except GitFailed as error:
            if before.named or not before.has_folder:
                raise
            # Its repository has gone. The files are there, and git can harm no other worktree.
            found, warnings = before, [f"git cannot be used in the worktree; {error}"]
        if found.admin and found.is_unfinished:
            warnings = await checkout.fill(git, worktree, found.admin)
        was_missing = not (before.has_folder and await on_thread(cwd.is_dir))
        try:
            await on_thread(partial(cwd.mkdir, parents=True, exist_ok=True))  # It may be untracked.
        except GitFailed as error:
            raise InvalidRequest(f"{worktree.origin} is not a folder at HEAD: {error}") from None
        return Prepared(was_missing, found.is_unfinished, tuple(warnings))

    @asynccontextmanager
    async def _previewing(
        self, worktree: Worktree, env: Env
    ) -> AsyncIterator[tuple[Git, Path, str | None, Preview]]:
        """Yield a git with the preview's objects, where to run it, the target, and the preview.

        With no target to be found, the work is compared with its base.
        """
        git = self.git_for(worktree, env)
        found = await self._read_links(git, worktree)
        has_files = found.has_folder and not found.is_unfinished
        folder = Path(worktree.path)
        if not has_files:
            git, folder = git.in_git_folders(), found.repository
        into = await self.current_target(worktree, env)
        onto = into and await work.tip_of(git, folder, into)
        into, onto = (into, onto) if onto else (None, worktree.base)
        async with preview.looking(git, folder) as (git, scratch):
            if has_files:
                head = await targets.read_head(git, folder)
                staged = await snapshot.stage(git, folder, scratch)
                seen = await preview.of_files(git, folder, worktree, head, staged.tree, onto)
                nested = (*map(shown, staged.nested), *worktree.copy_state.nested)
                seen = attrs.evolve(seen, nested=nested)
            else:
                branch = targets.HEADS + worktree.branch
                tip, tree = await git.ids(folder, branch, f"{branch}^{{tree}}")
                if not (tip and tree):
                    raise InvalidRequest(
                        f"{worktree.path} and the branch {worktree.branch} are both gone"
                    )
                seen = await preview.of_commit(git, folder, worktree, tip, tree, onto)
            yield git, folder, into, seen

    async def _read_links(self, git: Git, worktree: Worktree) -> Links:
        """Make git safe to run in the folder, but never bring back one that has been removed."""
        found = await on_thread(links.read, worktree)
        return await self._attach(git, worktree, found, restore=False)

    async def _attach(self, git: Git, worktree: Worktree, found: Links, *, restore: bool) -> Links:
        def is_due(found: Links) -> bool:
            return not found.is_attached and (found.has_folder or restore)

        if not is_due(found):
            return found
        async with self._locks[found.repository]:
            found = await on_thread(links.read, worktree)  # Another task may have been first.
            if is_due(found):
                await targets.check_is_there(worktree, found.repository)
                await checkout.attach(git.in_git_folders(), worktree, found)
            return await on_thread(links.read, worktree)

    def git_for(self, worktree: Worktree, env: Env) -> Git:
        """Make the git for a worktree. In a mirror it runs no hooks: a copy has sent the files."""
        git = distrusting(Git(self._tag, env), worktree)
        return git.without_hooks() if worktree.synced else git


# A home that has been moved or copied.


def relocate(records: Sequence[SessionRecord], home: Home) -> list[SessionRecord]:
    """Return the records with no path left in the worktrees of the home's former place.

    Only records change here. `checkout.attach` sees to git when a worktree is next used.
    """
    every = (record.worktree for record in records if record.worktree)
    moved = {it.path: _move_into(it, home) for it in every if is_in_another_home(it.path, home)}

    def new_path(path: str) -> str:
        for folder in (Path(path), *Path(path).parents):
            if worktree := moved.get(str(folder)):
                return str(worktree.path / Path(path).relative_to(folder))
        return path

    def relocated(record: SessionRecord) -> SessionRecord:
        if worktree := record.worktree and moved.get(record.worktree.path, record.worktree):
            repository, origin = new_path(worktree.repository), new_path(worktree.origin)
            record = evolve(record, worktree=evolve(worktree, repository=repository, origin=origin))
        if record.settings.sandbox and (there := record.there):
            cwd = home.path / Path(there.cwd).relative_to(there.home)
            record = evolve(record, there=evolve(there, cwd=str(cwd), home=str(home.path)))
        return evolve(record, cwd=new_path(record.cwd))

    return [relocated(record) for record in records]


def is_in_another_home(worktree_path: str, home: Home) -> bool:
    return Path(worktree_path).parent != home.worktrees


def _move_into(worktree: Worktree, home: Home) -> Worktree:
    """Return the worktree as `home` has it. In a copied home it needs a branch of its own."""
    former = Path(worktree.path)
    path, database = home.worktrees / former.name, former.parent.parent / home.database.name
    if not (_is_another(database, home.database) or _is_another(former, path)):
        return evolve(worktree, path=str(path), former_paths=(*worktree.former_paths, str(former)))
    # The original is still there, and keeps its branch and its folder.
    suffix = f"-{home.tag[:6]}"
    if os.path.realpath(path) == os.path.realpath(former):  # `worktrees` is a link in both homes.
        path = path.with_name(path.name + suffix)
    copied = evolve(worktree, path=str(path), former_paths=())
    return evolve(copied, branch=worktree.branch + suffix, copied_from=worktree.branch)


def _is_another(theirs: Path, ours: Path) -> bool:
    """Whether `theirs` exists, and is not just `ours` by another name."""
    try:
        their_file = theirs.stat()
    except OSError as error:
        return isinstance(error, PermissionError)
    return not (ours.exists() and os.path.samestat(their_file, ours.stat()))
