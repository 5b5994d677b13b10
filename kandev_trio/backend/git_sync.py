"""Carries a session's work, as git packs, between its mirror here and its private copy."""

from contextlib import suppress

from kandev_trio.backend.boot import Boot
from kandev_trio.backend.live_session import LiveSession
from kandev_trio.protocol import operations
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.records import SessionRecord, Worktree
from kandev_trio.runtime import transfer
from kandev_trio.runtime.runtime import AgentRuntime
from kandev_trio.session import folder
from kandev_trio.support.shutdown import FETCHES
from kandev_trio.workspace.git import scratch_folder


def copy_name(record: SessionRecord) -> str:
    """It has the branch in it, which differs in a copy of the home, so that the two never meet."""
    leaf = folder.worktree_of(record).branch.rpartition("/")[2]
    return f"{leaf}-{record.id.removeprefix('s_')}"


class GitSync:
    """Each method raises LinkDown or InvalidRequest, and can simply be called again."""

    def __init__(self, boot: Boot, session: LiveSession, runtime: AgentRuntime) -> None:
        self._shutdown = boot.shutdown
        self._session = session
        self._runtime = runtime
        self._mirror = boot.worktrees.mirror(self._worktree, boot.environment_of(session))
        self._copy = copy_name(session.state.record)
        self._pack = f"{runtime.id}/{session.id}.pack"

    async def send(self) -> None:
        """Make the copy if there is none, or else send what a merge or the person has changed."""
        store = await self._mirror.store_name()
        found = await self._runtime.call(operations.InspectCopy(copy=self._copy, store=store))
        if not found.has_copy:
            return await self._make_copy(store, found.commits)
        if self._worktree.unfetched:
            await self.fetch(is_all=True)
        old, new = self._worktree.last_synced, await self._mirror.take_snapshot()
        if new != old:
            async with scratch_folder() as scratch:
                await self._mirror.pack(new, (old.tip, old.tree), scratch / "pack")
                await transfer.send(self._runtime, scratch / "pack", self._pack)
            update = operations.UpdateCopy(copy=self._copy, old=old, new=new, pack=self._pack)
            await self._runtime.call(update)
        # Also with no change: a crash may have kept the making of the copy from being recorded.
        self._session.apply(folder.copy_updated, new)
        if new != old:
            await self._delete(self._pack)

    async def fetch(self, *, is_all: bool) -> None:
        """Bring the copy's commit and files back. `is_all` says that nothing is changing them."""
        since, was_unfetched = self._worktree.last_synced, self._worktree.unfetched
        packed = await self._runtime.call(
            operations.PackCopy(copy=self._copy, since=since, pack=self._pack)
        )
        if was_unfetched and not packed.has_copy:
            raise InvalidRequest(
                "its copy is not there; it was deleted, or the machine has changed"
            )
        async with scratch_folder() as scratch:
            if has_changed := packed.snapshot != since:
                await transfer.fetch(self._runtime, self._pack, scratch / "pack")
                await self._delete(self._pack)
            # Half of the changes would pass for the person's own, and be in the way of later ones.
            with self._shutdown.shield_until(FETCHES):
                if has_changed:
                    await self._mirror.import_work(packed.snapshot, scratch / "pack")
                self._session.apply(
                    folder.fetched, packed.snapshot, packed.only_there, is_all=is_all
                )

    @property
    def _worktree(self) -> Worktree:
        return folder.worktree_of(self._session.state.record)

    async def _make_copy(self, store: str, commits_there: tuple[str, ...]) -> None:
        mirror, included = self._mirror, f"{self._runtime.id}/{self._session.id}.tar"
        async with scratch_folder() as scratch:
            await mirror.pack(
                wanted := await mirror.take_snapshot(), commits_there, scratch / "pack"
            )
            config = await mirror.repository_config(await mirror.pack_included(scratch / "tar"))
            await transfer.send(self._runtime, scratch / "pack", self._pack)
            await transfer.send(self._runtime, scratch / "tar", included)
        make = operations.MakeCopy(
            copy=self._copy,
            store=store,
            repository_config=config,
            snapshot=wanted,
            pack=self._pack,
            included=included,
        )
        await self._runtime.call(make)
        self._session.apply(folder.copy_made, wanted, await mirror.warnings())
        await self._delete(self._pack)
        await self._delete(included)

    async def _delete(self, file: str) -> None:
        with suppress(InvalidRequest):  # agentctl deletes them all as it exits.
            await self._runtime.call(operations.DeleteFile(file=file))
