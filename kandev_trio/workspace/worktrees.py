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

from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.records import SessionRecord, Worktree
from kandev_trio.protocol.validation import shorten
from kandev_trio.protocol.values import evolve
from kandev_trio.protocol.work import Loss, SessionDiff
from kandev_trio.support.home import Home
from kandev_trio.workspace import checkout, links, work
from kandev_trio.workspace.copies import Mirror
from kandev_trio.workspace.git import Git, GitFailed, PathLocks, on_thread
from kandev_trio.workspace.links import Links
from kandev_trio.workspace.merging import Merge
from kandev_trio.workspace.work import BRANCH_PREFIX, WorkSummary

Env = Mapping[str, str] | None


@attrs.frozen
class Source:
    """The user's checkout, from which a worktree is to be made."""

    folder: str
    repository: str
    git_dir: str
    base: str
    branches: frozenset[str]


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
        self._tag = f"{home.tag}/git"
        self._locks = PathLocks()
        self._preparing: dict[str, trio.CancelScope] = {}

    async def inspect_source(self, cwd: str, base: str | None, env: Env) -> Source:
        """Read the checkout at `cwd`. Raises InvalidRequest if no worktree can be made from it."""
        git = Git(self._tag, env)
        try:
            repository = await git.text(cwd, "rev-parse", "--show-toplevel")
        except GitFailed as error:
            raise InvalidRequest(f"a worktree needs a git repository at {cwd}: {error}") from None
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
        return Source(cwd, repository, real_git_dir, commit, branches)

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
        )
        inside = os.path.relpath(source.folder, source.repository)
        if os.pardir in Path(inside).parts:
            raise InvalidRequest(f"{source.folder} is outside its checkout, {source.repository}")
        return worktree, str(self._folder / leaf / inside)

    async def prepare(self, worktree: Worktree, cwd: str, env: Env) -> Prepared:
        """Make a worktree ready for an agent, from whatever is left. Raises InvalidRequest."""
        async with self._locks[Path(worktree.path)]:
            with trio.CancelScope() as self._preparing[worktree.path]:
                try:
                    return await self._prepare(self._git(worktree, env), worktree, Path(cwd))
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
        git = self._git(worktree, env)
        lost: list[Loss] = []
        try:
            await work.losses(git, worktree, await self._read_links(git, worktree), lost)
        except GitFailed as error:
            lost.append(Loss(kind="unknown", name=worktree.path, detail=str(error)))
        return tuple(lost)

    async def summarize(self, worktree: Worktree, env: Env) -> WorkSummary:
        """Sum up the session's work. Raises GitFailed, as when the folder is gone."""
        git = self._git(worktree, env)
        found = await self._read_links(git, worktree)
        if not found.has_folder or found.is_unfinished:
            raise GitFailed(f"{worktree.path} is not checked out")
        return await work.summarize(git, worktree)

    async def diff(self, worktree: Worktree, env: Env, *, with_patch: bool) -> SessionDiff:
        """Compare a worktree with its base. If its folder is gone, compare its branch."""
        git = self._git(worktree, env)
        found = await self._read_links(git, worktree)
        base = worktree.base
        if found.has_folder and not found.is_unfinished:
            return await work.diff_folder(git, Path(worktree.path), base, with_patch=with_patch)
        if not (tip := await work.tip_of(git, found.repository, worktree.branch)):
            raise InvalidRequest(f"{worktree.path} and the branch {worktree.branch} are both gone")
        return await work.diff_trees(git, found.repository, base, tip, with_patch=with_patch)

    @asynccontextmanager
    async def merging(
        self, worktree: Worktree, env: Env, *, squash: bool
    ) -> AsyncIterator[tuple[Merge, Path]]:
        """Yield a merge and the checkout to merge into. Other merges there wait for the block."""
        git = Git(self._tag, env)
        async with self._locks[Path(worktree.path)]:
            into = await _target_checkout(git, worktree)
            async with self._locks[into / "HEAD"]:
                yield Merge(git, worktree, squash=squash), into

    def mirror(self, worktree: Worktree, env: Env) -> Mirror:
        """Return the mirror for a session on a machine. Its worktree must have been prepared."""
        return Mirror(self._git(worktree, env), worktree)

    async def remove(self, worktree: Worktree, env: Env) -> None:
        """Remove whatever is left of a worktree and its branch, saved or not."""
        async with self._locks[Path(worktree.path)]:
            found = await on_thread(links.read, worktree)
            async with self._locks[found.repository]:
                await on_thread(links.delete, Path(worktree.path))
                if found.admin:
                    await on_thread(links.delete, found.admin)
                with suppress(GitFailed):  # Gone already, or checked out and so still wanted.
                    delete = ("branch", "-D", worktree.branch)
                    await Git(self._tag, env).text(found.repository, *delete)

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
                await checkout.attach(git, worktree, found)
            return await on_thread(links.read, worktree)

    def _git(self, worktree: Worktree, env: Env) -> Git:
        """Make the git for a worktree. A mirror's runs no hooks: a machine wrote its files."""
        git = Git(self._tag, env)
        return git.without_hooks() if worktree.synced else git


async def _target_checkout(git: Git, worktree: Worktree) -> Path:
    """Return the checkout that a worktree was made from, or the main one if that is gone."""
    if await on_thread(Path(worktree.repository, ".git").exists):
        return Path(worktree.repository)
    listed = await git.lines(worktree.path, "worktree", "list", "--porcelain")
    return Path(listed[0].removeprefix("worktree "))


# A home that has been moved or copied.


def relocate(records: Sequence[SessionRecord], home: Home) -> list[SessionRecord]:
    """Return the records with no path left in the worktrees of the home's former place.

    Only records change here. `checkout.attach` sees to git when a worktree is next used.
    """
    strays = [r.worktree for r in records if r.worktree and is_stray(r.worktree.path, home)]
    moved = {worktree.path: _move_into(worktree, home) for worktree in strays}

    def new_path(path: str) -> str:
        for folder in (Path(path), *Path(path).parents):
            if worktree := moved.get(str(folder)):
                return str(worktree.path / Path(path).relative_to(folder))
        return path

    def relocated(record: SessionRecord) -> SessionRecord:
        if worktree := record.worktree and moved.get(record.worktree.path, record.worktree):
            repository, origin = new_path(worktree.repository), new_path(worktree.origin)
            record = evolve(record, worktree=evolve(worktree, repository=repository, origin=origin))
        return evolve(record, cwd=new_path(record.cwd))

    return [relocated(record) for record in records]


def is_stray(path: str, home: Home) -> bool:
    """Whether a worktree's stored path is in some other home."""
    return Path(path).parent != home.worktrees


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
