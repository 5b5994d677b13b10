"""On a machine: the sessions' copies of a repository that lives elsewhere.

Each copy is a repository of its own, so that one agent's branches and stash are nobody else's. It
borrows its first objects from a store that the repository's other copies share.
"""

import os
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import trio

from kandev_trio.protocol import operations as e
from kandev_trio.workspace import links, snapshot, work
from kandev_trio.workspace.git import NO_HOOKS, Git, GitFailed, on_thread

_MOST_LOSSES = 100
_MOST_COMMITS_OFFERED = 100


class Copies:
    """One method for each operation. They raise GitFailed."""

    def __init__(self, folder: Path, parcel: Callable[[str], Path]) -> None:
        self._folder = folder
        self._parcel = parcel
        self._locks: WeakValueDictionary[Path, trio.Lock] = WeakValueDictionary()

    def path(self, copy: str) -> Path:
        return self._folder / "worktrees" / copy

    async def inspect(self, git: Git, operation: e.InspectCopy) -> e.CopyStatus:
        store, folder = self._store(operation.store), self.path(operation.copy)
        async with self._lock(folder):
            if await on_thread(folder.exists):
                return e.CopyStatus(has_copy=True, commits=())
        if not await on_thread(store.exists):
            return e.CopyStatus(has_copy=False, commits=())
        newest = ("--sort=-committerdate", f"--count={_MOST_COMMITS_OFFERED}")
        commits = await git.lines(store, "for-each-ref", *newest, "--format=%(objectname)")
        return e.CopyStatus(has_copy=False, commits=tuple(commits))

    async def make(self, git: Git, operation: e.MakeCopy) -> None:
        """It appears whole, or not at all."""
        folder, plan, wanted = (
            self.path(operation.copy),
            operation.repository_config,
            operation.snapshot,
        )
        store, draft = self._store(operation.store), folder.with_name(f"{folder.name}.new")
        async with self._lock(folder):
            if await on_thread(folder.exists):
                return
            await self._stock_up(git, store, operation)
            await on_thread(links.delete, draft)
            await _init(git, draft, plan, f"--initial-branch={plan.branch}")
            await on_thread(_furnish, draft / ".git", store, plan)
            for key, text in plan.identity.items():
                await git.raw(draft, "config", key, text)
            await git.raw(draft, *NO_HOOKS, "reset", "--hard", "--quiet", wanted.tip)
            await snapshot.change_files(git, draft, wanted.tip, wanted.tree)
            await on_thread(_extract, self._parcel(operation.included), draft)
            await on_thread(draft.rename, folder)

    async def update(self, git: Git, operation: e.UpdateCopy) -> None:
        folder, old, new = self.path(operation.copy), operation.old, operation.new
        async with self._lock(folder):
            git = _confined(git, folder)
            await snapshot.unpack(git, folder, self._parcel(operation.pack))
            await snapshot.change_files(git, folder, old.tree, new.tree)
            if new.tip not in (old.tip, await git.text(folder, "rev-parse", "HEAD")):
                await snapshot.move_branch(git, folder, "HEAD", old.tip, new.tip)

    async def pack(self, git: Git, operation: e.PackCopy) -> e.Packed:
        folder, since, file = (
            self.path(operation.copy),
            operation.since,
            self._parcel(operation.pack),
        )
        async with self._lock(folder):
            if not await on_thread(folder.exists):
                return e.Packed(snapshot=since, only_there=(), has_copy=False)
            git = _confined(git, folder)
            now = await snapshot.take(git, folder)
            if now != since:
                await on_thread(partial(file.parent.mkdir, 0o700, parents=True, exist_ok=True))
                await snapshot.pack(git, folder, now, (since.tip, since.tree), file)
            lost = await work.off_the_branch(git, folder)
            return e.Packed(snapshot=now, only_there=tuple(lost[:_MOST_LOSSES]))

    async def remove(self, operation: e.RemoveCopy) -> None:
        folder = self.path(operation.copy)
        async with self._lock(folder):
            await on_thread(links.delete, folder.with_name(f"{folder.name}.new"))
            await on_thread(links.delete, folder)

    async def _stock_up(self, git: Git, store: Path, operation: e.MakeCopy) -> None:
        """Under Slurm, other jobs may be doing the same at this moment."""
        async with self._lock(store):
            if not await on_thread(store.exists):
                draft = store.with_name(f"{operation.copy}.new")
                await _init(git, draft, operation.repository_config, "--bare")
                await on_thread(_finish_store, draft, store, operation.repository_config.shallow)
            await snapshot.unpack(git, store, self._parcel(operation.pack))
            tip = operation.snapshot.tip
            await git.raw(store, "update-ref", f"refs/sent/{operation.copy}", tip)

    def _store(self, name: str) -> Path:
        return self._folder / "repositories" / f"{name}.git"

    def _lock(self, path: Path) -> trio.Lock:
        return self._locks.setdefault(path, trio.Lock())


def _confined(git: Git, folder: Path) -> Git:
    """If an agent has deleted `.git`, a repository further up must not be taken for ours."""
    return git.with_variables(GIT_CEILING_DIRECTORIES=str(folder.parent))


async def _init(git: Git, folder: Path, plan: e.RepositoryConfig, *options: str) -> None:
    object_format = f"--object-format={plan.object_format}"
    await git.raw("/", "init", "--quiet", "--template=", object_format, *options, str(folder))


def _finish_store(draft: Path, store: Path, shallow: str) -> None:
    if shallow:
        (draft / "shallow").write_text(shallow)
    try:
        draft.rename(store)
    except OSError:
        links.delete(draft)
        if not store.exists():
            raise


def _furnish(git_dir: Path, store: Path, plan: e.RepositoryConfig) -> None:
    # Relative, so that no character of the machine's folder needs quoting.
    borrowed = os.path.relpath(store / "objects", git_dir / "objects")
    (git_dir / "objects/info/alternates").write_text(f"{borrowed}\n")
    (git_dir / "info").mkdir(exist_ok=True)
    (git_dir / "info/exclude").write_text(plan.exclude)
    if plan.shallow:
        (git_dir / "shallow").write_text(plan.shallow)


def _extract(file: Path, folder: Path) -> None:
    try:
        with tarfile.open(file) as archive:
            for member in archive:  # They are to be this user's, whoever owns them at home.
                member.uid, member.gid = os.getuid(), os.getgid()
                member.uname = member.gname = ""
            archive.extraction_filter = lambda member, _: member  # Our own backend made it.
            archive.extractall(folder)
    except tarfile.TarError as error:
        raise GitFailed(f"the included files cannot be unpacked: {error}") from None
