"""Carries a session's work, as git packs, between its mirror here and its private copy."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from kandev_trio.backend.boot import Boot
from kandev_trio.backend.live_session import LiveSession
from kandev_trio.protocol import operations
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.records import SessionRecord, Worktree
from kandev_trio.runtime import transfer
from kandev_trio.session import folder
from kandev_trio.support.shutdown import FETCHES
from kandev_trio.workspace.git import scratch_folder
from kandev_trio.workspace.mirror import Mirror

_NO_LFS = "the machine has no git-lfs, so LFS files are only pointers there"


def copy_name(record: SessionRecord) -> str:
    """Name the folder of a session's private copy.

    On a machine the name has the branch in it, so that two copies of one home never share it.
    """
    if record.settings.sandbox:
        return Path(folder.worktree_of(record).path).name
    leaf = folder.worktree_of(record).branch.rpartition("/")[2]
    return f"{leaf}-{record.id.removeprefix('s_')}"


class GitSync:
    """Each method raises LinkDown or InvalidRequest, and can simply be called again."""

    def __init__(self, boot: Boot, session: LiveSession, performer: transfer.Performer) -> None:
        self._boot = boot
        self._session = session
        self._performer = performer
        self._git = boot.worktrees.git_for(self._worktree, boot.environment_of(session))
        self._copy = copy_name(session.state.record)
        self._pack = f"{performer.id}/{session.id}.pack"

    async def send(self) -> None:
        """Make the copy if there is none, or else send what a merge or the person has changed."""
        store = await self._mirror.store_name()
        found = await self._performer.call(operations.InspectCopy(copy=self._copy, store=store))
        if not found.has_copy:
            return await self._make_copy(store, found.commits)
        try:
            if self._worktree.unfetched or self._worktree.is_lent:
                await self.fetch(is_all=True)
            await self._update(found.target)
        except InvalidRequest as problem:
            if self._session.state.is_merging:  # Its check would see other files than are merged.
                raise
            self._session.apply(folder.update_failed, str(problem))

    async def fetch(self, *, is_all: bool) -> None:
        """Bring the copy's commit and files back. `is_all` says that nothing is changing them."""
        if self._worktree.is_lent:
            return await self._restore() if is_all else None
        since, was_unfetched = self._worktree.last_synced, self._worktree.unfetched
        async with scratch_folder() as scratch:
            try:
                packed = await self._performer.call(
                    operations.PackCopy(copy=self._copy, since=since, pack=self._pack)
                )
                if packed.snapshot != since:
                    parts = await self._mirror.repositories_for(packed.parts)
                    for suffix in _suffixes(parts):
                        file = scratch / f"pack{suffix}"
                        await transfer.fetch(self._performer, self._pack + suffix, file)
                    await self._delete_pack(parts)
            except InvalidRequest:
                if was_unfetched:
                    self._session.apply(folder.fetch_is_incomplete)
                raise
            if was_unfetched and not packed.has_copy:
                raise InvalidRequest(
                    "its copy is not there; it was deleted, or the machine has changed"
                )
            # Half of the changes would pass for the person's own, and be in the way of later ones.
            with self._boot.shutdown.shield_until(FETCHES):
                if packed.snapshot != since:
                    self._session.apply(folder.fetch_is_incomplete)
                await self._mirror.import_work(packed, scratch / "pack")
                self._session.apply(
                    folder.fetched, packed.snapshot, packed.only_there, packed.state, is_all=is_all
                )

    async def _update(self, target_there: str | None) -> None:
        old, new = self._worktree.last_synced, await self._mirror.take_snapshot()
        target = await self._mirror.target()
        if new == old and (target is None or target.commit == target_there):
            # A crash may have kept the making of the copy from being recorded.
            return self._session.apply(folder.copy_updated, new)
        async with scratch_folder() as scratch:
            known = (*old.objects, target_there or old.tip)
            await self._mirror.pack(new, target, known, scratch / "pack")
            parts, _ = await self._mirror.pack_parts(old, new, scratch / "pack")
            await self._send_pack(scratch, parts)
        if self._session.state.is_merging:  # If it ends here, the update is undone too.
            self._session.apply(folder.copy_may_change)
        await self._performer.call(
            operations.UpdateCopy(
                copy=self._copy,
                old=old,
                new=new,
                target=target,
                pack=self._pack,
                parts=parts,
                added=await self._mirror.added(),
            )
        )
        self._session.apply(folder.copy_updated, new)
        await self._delete_pack(parts)

    async def _restore(self) -> None:
        wanted, branch = self._worktree.last_synced, self._worktree.copy_state.branch
        await self._performer.call(
            operations.RestoreCopy(
                copy=self._copy, snapshot=wanted, branch=branch or self._worktree.branch
            )
        )
        self._session.apply(folder.copy_restored)

    @property
    def _mirror(self) -> Mirror:
        """Made anew, because each fetch changes what the two sides have in common."""
        return Mirror(self._git, self._worktree)

    @property
    def _worktree(self) -> Worktree:
        return folder.worktree_of(self._session.state.record)

    async def _make_copy(self, store: str, commits_there: tuple[str, ...]) -> None:
        mirror, included = self._mirror, f"{self._performer.id}/{self._session.id}.tar"
        async with scratch_folder() as scratch:
            wanted, target = await mirror.take_snapshot(), await mirror.target()
            await mirror.pack(wanted, target, commits_there, scratch / "pack")
            config = await mirror.repository_config(await mirror.pack_included(scratch / "tar"))
            parts, warnings = await mirror.pack_parts(None, wanted, scratch / "pack")
            await self._send_pack(scratch, parts)
            await transfer.send(self._performer, scratch / "tar", included)
        make = operations.MakeCopy(
            copy=self._copy,
            store=store,
            repository_config=config,
            snapshot=wanted,
            target=target,
            pack=self._pack,
            parts=parts,
            included=included,
        )
        if (await self._performer.call(make)).lacks_lfs:
            warnings.append(_NO_LFS)
        self._session.apply(folder.copy_made, wanted, warnings)
        await self._delete_pack(parts)
        await self._delete(included)

    async def _send_pack(self, scratch: Path, parts: Iterable[operations.Part]) -> None:
        for suffix in _suffixes(parts):
            await transfer.send(self._performer, scratch / f"pack{suffix}", self._pack + suffix)

    async def _delete_pack(self, parts: Iterable[operations.Part]) -> None:
        for suffix in _suffixes(parts):
            await self._delete(self._pack + suffix)

    async def _delete(self, file: str) -> None:
        with suppress(InvalidRequest):  # agentctl deletes them all as it exits.
            await self._performer.call(operations.DeleteFile(file=file))


def _suffixes(parts: Iterable[operations.Part]) -> list[str]:
    return ["", *(suffix for part in parts for suffix in part.suffixes)]
