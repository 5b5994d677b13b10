"""A session's private copy of the repository, in which its agent works.

Each *copy* is a repository of its own, so that one agent's branches and stash are nobody else's. It
borrows its first objects from an object store, a bare repository that all copies of the same
repository share. Its agent may have put any link or setting in a copy, so these operations
must run with no more rights than that agent has.
"""

import base64
import os
import tarfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

import attrs

from kandev_trio.protocol import operations as ops
from kandev_trio.protocol.records import CopyState, Snapshot
from kandev_trio.protocol.values import evolve
from kandev_trio.workspace import (
    diffs,
    lfs,
    links,
    preview,
    protected,
    snapshot,
    submodules,
    swap,
    targets,
    work,
)
from kandev_trio.workspace.git import Git, GitFailed, PathLocks, on_thread, scratch_folder, shown
from kandev_trio.workspace.targets import HEADS
from kandev_trio.workspace.work import SENT

_MADE = ".git/kandev-trio-made"
_UPDATED = ".git/kandev-trio-updated"
_TARGET = f"{SENT}target"
_MOST_LISTED = 100
_MOST_COMMITS_OFFERED = 100

_Delivery = ops.MakeCopy | ops.UpdateCopy


@attrs.frozen
class Copies:
    """Performs the operations on copies. Each can be repeated, and may raise GitFailed."""

    _folder: Path
    _transfer_path: Callable[[str], Path]
    _lists_ignored: bool = True
    """False if a removal keeps the ignored files, which are then no loss."""
    _locks: PathLocks = attrs.Factory(PathLocks)

    def path(self, copy: str) -> Path:
        return self._folder / "worktrees" / copy

    async def perform(self, git: Git, operation: ops.CopyOperation) -> object:
        """Run an operation with its copy locked, and return its result."""
        folder = self.path(operation.copy)
        # A copy is built under another name, so that it appears whole or not at all.
        draft = folder.with_name(f"{folder.name}.new")
        git = git.without_hooks()
        confined = submodules.confined_to(git, folder)
        async with self._locks[folder]:
            has_copy = await on_thread(folder.exists)
            match operation:
                case ops.InspectCopy() if has_copy:
                    target = None
                    with suppress(GitFailed):  # The agent can still be asked to mend it.
                        (target,) = await confined.ids(folder, _TARGET)
                    return ops.CopyStatus(has_copy=True, commits=(), target=target)
                case ops.InspectCopy():
                    commits = await self._stored_commits(git, operation.store)
                    return ops.CopyStatus(has_copy=False, commits=commits)
                case ops.MakeCopy() if has_copy:
                    return ops.Made()
                case ops.MakeCopy():
                    made = await self._build(git, draft, operation)
                    await on_thread(draft.rename, folder)
                    return made
                case ops.UpdateCopy():
                    await self._update(confined, folder, operation)
                case ops.RestoreCopy() if has_copy:
                    await _restore(confined, folder, operation.snapshot, operation.branch)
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
        listing = ("for-each-ref", *newest, "--format=%(objectname)")
        return tuple(await git.in_git_folders().lines(store, *listing))

    async def _build(self, git: Git, draft: Path, operation: ops.MakeCopy) -> ops.Made:
        config, wanted = operation.repository_config, operation.snapshot
        store = self._object_store(operation.store)
        await self._add_to_object_store(git.in_git_folders(), store, operation)
        await on_thread(links.delete, draft)
        branch = f"--initial-branch={config.branch}"
        await snapshot.init(git, draft, wanted.tip, config.settings, branch)
        await on_thread(_write_git_files, draft / ".git", store, config)
        has_lfs = await self._unpack_lfs(git, draft, operation)
        await git.raw(draft, "reset", "--hard", "--quiet", wanted.tip)
        clean = Snapshot(tip=wanted.tip, tree=await git.text(draft, "rev-parse", "HEAD^{tree}"))
        if wanted != clean:
            await snapshot.change(git, draft, clean, wanted, None)
        await _follow_target(git, draft, operation.target)
        await self._unpack_submodules(git, draft, operation)
        await on_thread(_extract, self._transfer_path(operation.included), draft)
        await on_thread((draft / _MADE).touch)
        return ops.Made(lacks_lfs=not has_lfs)

    async def _update(self, git: Git, folder: Path, operation: ops.UpdateCopy) -> None:
        old, new = operation.old, operation.new
        await snapshot.unpack(git, folder, self._transfer_path(operation.pack))
        await self._unpack_lfs(git, folder, operation)
        await _follow_target(git, folder, operation.target)
        if new != old:
            await on_thread((folder / _UPDATED).touch)
            moves = new.tip not in (old.tip, await git.text(folder, "rev-parse", "HEAD"))
            await snapshot.change(git, folder, old, new, old.tip if moves else None)
            await snapshot.track(git, folder, new, operation.added)
            await self._unpack_submodules(git, folder, operation)

    async def _unpack_lfs(self, git: Git, folder: Path, operation: _Delivery) -> bool:
        """Return False if LFS files have come that git cannot check out."""
        part = ops.Part(has_lfs=True)
        file = Path(part.lfs_in(self._transfer_path(operation.pack)))
        return part not in operation.parts or await lfs.unpack_in_copy(git, folder, file)

    async def _unpack_submodules(self, git: Git, folder: Path, operation: _Delivery) -> None:
        for part in operation.parts:
            if part.commit:
                pack = self._transfer_path(operation.pack)
                await submodules.unpack_in_copy(git, folder, part, pack)

    async def _pack(self, git: Git, folder: Path, operation: ops.PackCopy) -> ops.Packed:
        since, file = operation.since, self._transfer_path(operation.pack)
        now, nested = await snapshot.take_with_nested(git, folder)
        parts: list[ops.Part] = []
        if now != since:
            await on_thread(partial(file.parent.mkdir, 0o700, parents=True, exist_ok=True))
            known = (*since.objects, *filter(None, await git.ids(folder, _TARGET)))
            await snapshot.pack(git, folder, now.objects, known, file)
            parts = await submodules.pack_in_copy(git, folder, file)
            own = ops.Part(has_lfs=True)
            if await lfs.pack_in_copy(git, folder, now.objects, known, Path(own.lfs_in(file))):
                parts.append(own)
        made_at = await on_thread(_changed_at, folder / _MADE) if self._lists_ignored else None
        lost = await work.losses_beside_head(git, folder, made_at)
        return ops.Packed(
            snapshot=now,
            only_there=tuple(lost[:_MOST_LISTED]),
            state=await _read_state(git, folder, nested),
            parts=tuple(parts),
            added=await snapshot.added(git, folder),
        )

    async def _add_to_object_store(self, git: Git, store: Path, operation: ops.MakeCopy) -> None:
        async with self._locks[store]:
            await self.make_object_store(git, operation)
            await snapshot.unpack(git, store, self._transfer_path(operation.pack))
            await git.raw(store, "update-ref", SENT + operation.copy, operation.snapshot.tip)

    async def make_object_store(self, git: Git, operation: ops.MakeCopy) -> Path:
        """Make the copy's object store if there is none, and return it.

        Our lock does not reach other Slurm jobs, which may be making it at this moment. So it too
        is built under another name, and the first rename wins.
        """
        config, store = operation.repository_config, self._object_store(operation.store)
        if not await on_thread(store.exists):
            draft = store.with_name(f"{operation.copy}.new")
            await snapshot.init(git, draft, operation.snapshot.tip, {}, "--bare")
            await on_thread(_publish_object_store, draft, store, config.shallow)
        return store

    def _object_store(self, name: str) -> Path:
        return self._folder / "repositories" / f"{name}.git"


def write_piece(file: Path, piece: ops.WritePiece) -> None:
    """Write to a transfer file, but not through a link. It blocks."""
    file.parent.mkdir(0o700, parents=True, exist_ok=True)
    if not piece.offset:
        links.delete(file)
    with open(file, "ab", opener=_open_plain_file) as stream:
        stream.truncate(piece.offset)  # The piece may be a repeat.
        stream.write(base64.b64decode(piece.data))


def read_piece(file: Path, piece: ops.ReadPiece) -> ops.Piece:
    """Read from a transfer file, but not through a link. It blocks."""
    with suppress(FileNotFoundError), open(file, "rb", opener=_open_plain_file) as stream:
        stream.seek(piece.offset)
        return ops.Piece(data=base64.b64encode(stream.read(ops.PIECE_BYTES)).decode())
    return ops.Piece(data="")


def _open_plain_file(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)  # A FIFO would hang.


async def _read_state(git: Git, folder: Path, nested: Iterable[str]) -> CopyState:
    return evolve(
        (await targets.read_head(git, folder)).state,
        nested=tuple(map(shown, nested))[:_MOST_LISTED],
        overlooked=tuple(await protected.overlooked(git, folder))[:_MOST_LISTED],
    )


async def _follow_target(git: Git, folder: Path, target: ops.Branch | None) -> None:
    """Move the copy's branch of the target's name, unless the agent has made that its own."""
    if target:
        sent, there = await git.ids(folder, _TARGET, HEADS + target.name)
        if there in (None, sent):
            with suppress(GitFailed):  # It is checked out, or another branch is in its name's way.
                await git.raw(folder, "branch", "--force", "--", target.name, target.commit)
        await git.raw(folder, "update-ref", _TARGET, target.commit)


async def _restore(git: Git, folder: Path, wanted: Snapshot, branch: str) -> None:
    """Undo a check's writes. A person may have worked here since, so `refs/undone` keeps them."""
    now, nested = await snapshot.take_with_nested(git, folder)
    await git.raw(folder, "symbolic-ref", "HEAD", HEADS + branch)
    if now != wanted or nested:
        undone = await preview.commit_tree(git, folder, now.tree, now.tip)
        await git.raw(folder, "update-ref", "--create-reflog", "refs/undone", undone)
        async with scratch_folder() as scratch:
            aside = await snapshot.with_index_copy(git, folder, scratch)
            resetting = ("read-tree", "--reset", "-u", "--no-recurse-submodules", wanted.tree)
            await aside.raw(folder, *snapshot.QUIETLY, *resetting)
            await on_thread(_delete_new, folder, await aside.entries(folder, *snapshot.UNTRACKED))
        for path, change in (await diffs.changes(git, folder, now.tree, wanted.tree)).items():
            is_moved = change.old_mode == change.new_mode == diffs.SUBMODULE
            if is_moved and await on_thread((folder / path / ".git").exists):
                await submodules.move(git, folder / path, change.new_id)
    await git.raw(folder, "reset", "--quiet", wanted.tip, "--")
    await snapshot.change_open_merge(git, folder, wanted, wanted)


def _delete_new(folder: Path, untracked: Iterable[str]) -> None:
    """Spare what is older than the last update: it was ignored, or a submodule, until then."""
    began = _changed_at(folder / _UPDATED)
    for path in (each.removesuffix("/") for each in untracked):
        if _changed_at(folder / path) >= began:
            links.delete(folder / path)
            swap.prune(folder, path)


def _changed_at(path: Path) -> int:
    """When it last changed, by its own file system's clock. 0 if it is not there."""
    return path.lstat().st_ctime_ns if os.path.lexists(path) else 0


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
