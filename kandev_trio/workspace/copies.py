"""On a machine: the sessions' copies of a repository that lives elsewhere.

Each copy is a repository of its own, so that one agent's branches and stash are nobody else's. It
borrows its first objects from an object store, a bare repository that all copies of the same
repository share.
"""

import os
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from kandev_trio.protocol import operations as ops
from kandev_trio.workspace import links, snapshot, work
from kandev_trio.workspace.git import NO_HOOKS, Git, GitFailed, PathLocks, on_thread

_MOST_LOSSES = 100
_MOST_COMMITS_OFFERED = 100


class Copies:
    """Performs the operations on copies. Each can be repeated, and may raise GitFailed."""

    def __init__(self, folder: Path, transfer_path: Callable[[str], Path]) -> None:
        self._folder = folder
        self._transfer_path = transfer_path
        self._locks = PathLocks()

    def path(self, copy: str) -> Path:
        return self._folder / "worktrees" / copy

    async def inspect(self, git: Git, operation: ops.InspectCopy) -> ops.CopyStatus:
        store, folder = self._object_store(operation.store), self.path(operation.copy)
        async with self._locks[folder]:
            if await on_thread(folder.exists):
                return ops.CopyStatus(has_copy=True, commits=())
        if not await on_thread(store.exists):
            return ops.CopyStatus(has_copy=False, commits=())
        newest = ("--sort=-committerdate", f"--count={_MOST_COMMITS_OFFERED}")
        commits = await git.lines(store, "for-each-ref", *newest, "--format=%(objectname)")
        return ops.CopyStatus(has_copy=False, commits=tuple(commits))

    async def make(self, git: Git, operation: ops.MakeCopy) -> None:
        """Build the copy under another name, so that it appears whole or not at all."""
        config, wanted = operation.repository_config, operation.snapshot
        folder, store = self.path(operation.copy), self._object_store(operation.store)
        draft = folder.with_name(f"{folder.name}.new")
        async with self._locks[folder]:
            if await on_thread(folder.exists):
                return
            await self._add_to_object_store(git, store, operation)
            await on_thread(links.delete, draft)
            await _init(git, draft, config, f"--initial-branch={config.branch}")
            await on_thread(_write_git_files, draft / ".git", store, config)
            for key, text in config.identity.items():
                await git.raw(draft, "config", key, text)
            await git.raw(draft, *NO_HOOKS, "reset", "--hard", "--quiet", wanted.tip)
            await snapshot.change_files(git, draft, wanted.tip, wanted.tree)
            await on_thread(_extract, self._transfer_path(operation.included), draft)
            await on_thread(draft.rename, folder)

    async def update(self, git: Git, operation: ops.UpdateCopy) -> None:
        folder, old, new = self.path(operation.copy), operation.old, operation.new
        async with self._locks[folder]:
            git = _confined(git, folder)
            await snapshot.unpack(git, folder, self._transfer_path(operation.pack))
            await snapshot.change_files(git, folder, old.tree, new.tree)
            if new.tip not in (old.tip, await git.text(folder, "rev-parse", "HEAD")):
                await snapshot.move_branch(git, folder, "HEAD", old.tip, new.tip)

    async def pack(self, git: Git, operation: ops.PackCopy) -> ops.Packed:
        folder, since = self.path(operation.copy), operation.since
        file = self._transfer_path(operation.pack)
        async with self._locks[folder]:
            if not await on_thread(folder.exists):
                return ops.Packed(snapshot=since, only_there=(), has_copy=False)
            git = _confined(git, folder)
            now = await snapshot.take(git, folder)
            if now != since:
                await on_thread(partial(file.parent.mkdir, 0o700, parents=True, exist_ok=True))
                await snapshot.pack(git, folder, now, (since.tip, since.tree), file)
            lost = await work.losses_beside_head(git, folder)
            return ops.Packed(snapshot=now, only_there=tuple(lost[:_MOST_LOSSES]))

    async def remove(self, operation: ops.RemoveCopy) -> None:
        folder = self.path(operation.copy)
        async with self._locks[folder]:
            await on_thread(links.delete, folder.with_name(f"{folder.name}.new"))
            await on_thread(links.delete, folder)

    async def _add_to_object_store(self, git: Git, store: Path, operation: ops.MakeCopy) -> None:
        """Unpack the objects that were sent, making the object store if there is none.

        Our lock does not reach other Slurm jobs, which may be making it at this moment. So it too
        is built under another name, and the first rename wins.
        """
        async with self._locks[store]:
            if not await on_thread(store.exists):
                draft = store.with_name(f"{operation.copy}.new")
                await _init(git, draft, operation.repository_config, "--bare")
                await on_thread(
                    _publish_object_store, draft, store, operation.repository_config.shallow
                )
            await snapshot.unpack(git, store, self._transfer_path(operation.pack))
            tip = operation.snapshot.tip
            await git.raw(store, "update-ref", f"refs/sent/{operation.copy}", tip)

    def _object_store(self, name: str) -> Path:
        return self._folder / "repositories" / f"{name}.git"


def _confined(git: Git, folder: Path) -> Git:
    """Keep git in `folder`: if an agent has deleted `.git`, it would use one further up."""
    return git.with_variables(GIT_CEILING_DIRECTORIES=str(folder.parent))


async def _init(git: Git, folder: Path, config: ops.RepositoryConfig, *options: str) -> None:
    object_format = f"--object-format={config.object_format}"
    await git.raw("/", "init", "--quiet", "--template=", object_format, *options, str(folder))


def _publish_object_store(draft: Path, store: Path, shallow: str) -> None:
    if shallow:
        (draft / "shallow").write_text(shallow)
    try:
        draft.rename(store)
    except OSError:
        links.delete(draft)
        if not store.exists():
            raise


def _write_git_files(git_dir: Path, store: Path, config: ops.RepositoryConfig) -> None:
    # Relative, so that no character of the machine's folder needs quoting.
    borrowed = os.path.relpath(store / "objects", git_dir / "objects")
    (git_dir / "objects/info/alternates").write_text(f"{borrowed}\n")
    (git_dir / "info").mkdir(exist_ok=True)
    (git_dir / "info/exclude").write_text(config.exclude)
    if config.shallow:
        (git_dir / "shallow").write_text(config.shallow)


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
