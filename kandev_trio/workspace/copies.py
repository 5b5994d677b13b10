"""A session on another machine: its copy of the repository there, and its mirror here.

Each *copy* is a repository of its own, so that one agent's branches and stash are nobody else's. It
borrows its first objects from an object store, a bare repository that all copies of the same
repository share.

The *mirror* is the session's local worktree. `diff`, `merge` and `rm` read it as they read any
worktree, also while the machine is off. What comes from the machine is untrusted: git checks each
object, and only the session's branch moves.
"""

import hashlib
import os
import re
import tarfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import attrs

from kandev_trio.protocol import operations as ops
from kandev_trio.protocol.operations import RepositoryConfig
from kandev_trio.protocol.records import Snapshot, Worktree
from kandev_trio.workspace import checkout, links, protected, snapshot, work
from kandev_trio.workspace.git import NO_HOOKS, OBJECT_ID, Git, GitFailed, PathLocks, on_thread

_MADE = ".git/kandev-trio-made"
_MOST_LOSSES = 100
_MOST_COMMITS_OFFERED = 100
_NO_SUBMODULES = "submodules are not sent to a machine, so their folders are empty there"


# There, in agentctl.


@attrs.frozen
class Copies:
    """Performs the operations on copies. Each can be repeated, and may raise GitFailed."""

    _folder: Path
    _transfer_path: Callable[[str], Path]
    _locks: PathLocks = attrs.Factory(PathLocks)

    def path(self, copy: str) -> Path:
        return self._folder / "worktrees" / copy

    async def perform(self, git: Git, operation: ops.CopyOperation) -> object:
        """Run an operation with its copy locked, and return its result."""
        folder = self.path(operation.copy)
        # A copy is built under another name, so that it appears whole or not at all.
        draft = folder.with_name(f"{folder.name}.new")
        # If an agent has deleted `.git`, git would otherwise use one further up.
        confined = git.with_variables(GIT_CEILING_DIRECTORIES=str(folder.parent))
        async with self._locks[folder]:
            has_copy = await on_thread(folder.exists)
            match operation:
                case ops.InspectCopy():
                    commits = () if has_copy else await self._stored_commits(git, operation.store)
                    return ops.CopyStatus(has_copy=has_copy, commits=commits)
                case ops.MakeCopy() if not has_copy:
                    await self._build(git, draft, operation)
                    await on_thread(draft.rename, folder)
                case ops.UpdateCopy():
                    await self._update(confined, folder, operation)
                case ops.PackCopy() if has_copy:
                    return await self._pack(confined, folder, operation)
                case ops.PackCopy():
                    return ops.Packed(snapshot=operation.since, only_there=(), has_copy=False)
                case ops.FindBreaches(patterns=patterns, base=base):
                    found = await protected.breaches(confined, folder, patterns, base, base)
                    return ops.Breaches(paths=tuple(found))
                case ops.RemoveCopy():
                    await on_thread(links.delete, draft)
                    await on_thread(links.delete, folder)
        return ops.NoResult()

    async def _stored_commits(self, git: Git, store_name: str) -> tuple[str, ...]:
        store = self._object_store(store_name)
        if not await on_thread(store.exists):
            return ()
        newest = ("--sort=-committerdate", f"--count={_MOST_COMMITS_OFFERED}")
        return tuple(await git.lines(store, "for-each-ref", *newest, "--format=%(objectname)"))

    async def _build(self, git: Git, draft: Path, operation: ops.MakeCopy) -> None:
        config, wanted = operation.repository_config, operation.snapshot
        store = self._object_store(operation.store)
        await self._add_to_object_store(git, store, operation)
        await on_thread(links.delete, draft)
        await _init(git, draft, config, f"--initial-branch={config.branch}")
        await on_thread(_write_git_files, draft / ".git", store, config)
        for key, text in config.identity.items():
            await git.raw(draft, "config", key, text)
        await git.raw(draft, *NO_HOOKS, "reset", "--hard", "--quiet", wanted.tip)
        await snapshot.change_files(git, draft, wanted.tip, wanted.tree)
        await snapshot.change_open_merge(git, draft, wanted, wanted)
        await on_thread(_extract, self._transfer_path(operation.included), draft)
        await on_thread((draft / _MADE).touch)

    async def _update(self, git: Git, folder: Path, operation: ops.UpdateCopy) -> None:
        old, new = operation.old, operation.new
        await snapshot.unpack(git, folder, self._transfer_path(operation.pack))
        await snapshot.change_files(git, folder, old.tree, new.tree)
        if new.tip not in (old.tip, await git.text(folder, "rev-parse", "HEAD")):
            await snapshot.move_branch(git, folder, "HEAD", old.tip, new.tip)
        await snapshot.change_open_merge(git, folder, old, new)

    async def _pack(self, git: Git, folder: Path, operation: ops.PackCopy) -> ops.Packed:
        since, file = operation.since, self._transfer_path(operation.pack)
        now = await snapshot.take(git, folder)
        if now != since:
            await on_thread(partial(file.parent.mkdir, 0o700, parents=True, exist_ok=True))
            await snapshot.pack(git, folder, now, (since.tip, since.tree), file)
        lost = await work.losses_beside_head(git, folder, await on_thread(_made_at, folder))
        return ops.Packed(snapshot=now, only_there=tuple(lost[:_MOST_LOSSES]))

    async def _add_to_object_store(self, git: Git, store: Path, operation: ops.MakeCopy) -> None:
        """Unpack the objects that were sent, making the object store if there is none.

        Our lock does not reach other Slurm jobs, which may be making it at this moment. So it too
        is built under another name, and the first rename wins.
        """
        config = operation.repository_config
        async with self._locks[store]:
            if not await on_thread(store.exists):
                draft = store.with_name(f"{operation.copy}.new")
                await _init(git, draft, config, "--bare")
                await on_thread(_publish_object_store, draft, store, config.shallow)
            await snapshot.unpack(git, store, self._transfer_path(operation.pack))
            tip = operation.snapshot.tip
            await git.raw(store, "update-ref", f"refs/sent/{operation.copy}", tip)

    def _object_store(self, name: str) -> Path:
        return self._folder / "repositories" / f"{name}.git"


async def _init(git: Git, folder: Path, config: ops.RepositoryConfig, *options: str) -> None:
    object_format = f"--object-format={config.object_format}"
    await git.raw("/", "init", "--quiet", "--template=", object_format, *options, str(folder))


def _made_at(copy: Path) -> int:
    """When the copy was whole, by its own file system's clock. 0 if that has been forgotten."""
    return (copy / _MADE).stat().st_mtime_ns if (copy / _MADE).exists() else 0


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


# Here, in the backend.


class Mirror:
    """Packs a worktree for its copy, and takes the copy's work in. Its methods raise GitFailed."""

    def __init__(self, git: Git, worktree: Worktree) -> None:
        self._git = git
        self._worktree = worktree
        self._folder = Path(worktree.path)
        self._synced = worktree.last_synced

    async def store_name(self) -> str:
        """Name the object store that this copy shares with others on its machine.

        The name is the same for all sessions of one repository, until a shallow one is deepened.
        """
        identity = f"{os.uname().nodename} {self._worktree.git_dir} {await self._read('shallow')}"
        return hashlib.sha256(os.fsencode(identity)).hexdigest()[:16]

    async def take_snapshot(self) -> Snapshot:
        """Take a snapshot of the mirror, with whatever the user has done in it."""
        if not await snapshot.existing(self._git, self._folder, [self._synced.tree]):
            # Git has pruned that tree. If the files are unchanged, this writes it again.
            await snapshot.take(self._git, self._folder)
        return await snapshot.take(self._git, self._folder, self._synced.tree)

    async def pack(self, wanted: Snapshot, known: Iterable[str], file: Path) -> None:
        await snapshot.pack(self._git, self._folder, wanted, known, file)

    async def pack_included(self, file: Path) -> list[str]:
        """Write a tar file of what `.worktreeinclude` names, and return the names."""
        source = Path(self._worktree.repository)
        names = await checkout.included_files(self._git, source, self._folder)
        await on_thread(_write_tar, file, self._folder, names)
        return names

    async def repository_config(self, ignored: Iterable[str]) -> RepositoryConfig:
        """Gather what a copy needs of the repository, beside its objects.

        The files in `ignored` are excluded by name, because the user's global list of ignored files
        is not on the machine.
        """
        git, folder = self._git, self._folder
        patterns = ("/" + re.sub(r"([^\w./-])", r"\\\1", _as_text(name)) for name in ignored)
        identity = {
            key: await git.text(folder, "config", "--default=", key)
            for key in ("user.name", "user.email")
        }
        return RepositoryConfig(
            branch=self._worktree.branch,
            object_format="sha1" if len(self._worktree.base) == 40 else "sha256",
            shallow=await self._read("shallow"),
            exclude="\n".join([await self._read("info/exclude"), *patterns, ""]),
            identity={key: text for key, text in identity.items() if text},
        )

    async def warnings(self) -> list[str]:
        """Tell the user what the copy will lack."""
        return [_NO_SUBMODULES] if await work.submodules(self._git, self._folder) else []

    async def import_work(self, theirs: Snapshot, pack: Path) -> None:
        """Bring the copy's work in. This is refused if it would undo what the user did here."""
        git, folder, branch = self._git, self._folder, f"refs/heads/{self._worktree.branch}"
        commits = (theirs.tip, theirs.merging or theirs.tip)
        if not all(map(OBJECT_ID.fullmatch, (*commits, theirs.tree))):
            raise GitFailed("the machine has named no commit")
        if await git.text(folder, "rev-parse", "--symbolic-full-name", "HEAD") != branch:
            raise GitFailed(f"{folder} must have {self._worktree.branch} checked out")
        ours = await self.take_snapshot()
        await snapshot.unpack(git, folder, pack, "--strict")
        # This fails unless the pack has brought every object that the snapshot needs.
        whole = (*(f"{each}^{{commit}}" for each in commits), f"{theirs.tree}^{{tree}}")
        await git.raw(
            folder, "rev-list", "--quiet", "--objects", *whole, "--not", self._synced.tip, "--"
        )
        moves = theirs.tip not in (self._synced.tip, ours.tip)
        if moves and await work.has_unmerged(git, self._worktree, ours.tip, self._synced.tip):
            raise GitFailed(
                f"there are new commits both there and in {folder}; drop or merge these"
            )
        await snapshot.change_files(git, folder, self._synced.tree, theirs.tree)
        if moves:
            await snapshot.move_branch(git, folder, branch, ours.tip, theirs.tip)
        await snapshot.change_open_merge(git, folder, self._synced, theirs)

    async def _read(self, name: str) -> str:
        file = await self._git.path(self._folder, name)
        return await on_thread(lambda: file.read_text(errors="replace") if file.exists() else "")


def _as_text(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def _write_tar(file: Path, folder: Path, names: Iterable[str]) -> None:
    with tarfile.open(file, "w") as archive:
        for name in names:
            archive.add(folder / name, name, recursive=False)
