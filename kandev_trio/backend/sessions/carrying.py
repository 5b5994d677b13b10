"""Carries a worktree session's work between its mirror here and its copy on the machine.

Each function raises LinkDown or InvalidRequest, and can simply be called again.
"""

import os
from contextlib import suppress

from kandev_trio.backend.sessions.session import Session
from kandev_trio.protocol import operations as e
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.records import SessionRecord
from kandev_trio.remote import parcels
from kandev_trio.runtime.runtime import Runtime
from kandev_trio.session import folder, machine
from kandev_trio.support.shutdown import FETCHES, Shutdown
from kandev_trio.workspace.mirror import Mirror
from kandev_trio.workspace.snapshot import scratch_folder


def copy_name(record: SessionRecord) -> str:
    """By the branch, which is another in a copy of the home."""
    leaf = folder.worktree_of(record).branch.rpartition("/")[2]
    return f"{leaf}-{record.id.removeprefix('s_')}"


def folder_operation(record: SessionRecord) -> e.FindFolder:
    if record.worktree is None:
        return e.FindFolder(path=record.cwd)
    inside = os.path.relpath(record.cwd, record.worktree.path)
    return e.FindFolder(path=inside, copy=copy_name(record))


async def make_copy(session: Session, runtime: Runtime, mirror: Mirror) -> bool:
    """Send the repository, as far as the machine lacks it. False if it has the copy already."""
    name, store = copy_name(session.state.record), await mirror.store_name()
    stock = await runtime.ask(e.InspectCopy(copy=name, store=store))
    if stock.has_copy:
        return False
    pack, included = _parcel(session, runtime, "pack"), _parcel(session, runtime, "tar")
    with scratch_folder() as scratch:
        await mirror.pack(wanted := await mirror.look(), stock.commits, scratch / "pack")
        repository_config = await mirror.repository_config(
            await mirror.pack_included(scratch / "tar")
        )
        await parcels.send(runtime, scratch / "pack", pack)
        await parcels.send(runtime, scratch / "tar", included)
    await runtime.ask(
        e.MakeCopy(
            copy=name,
            store=store,
            repository_config=repository_config,
            snapshot=wanted,
            pack=pack,
            included=included,
        )
    )
    session.apply(machine.copy_made, wanted, await mirror.warnings())
    await _discard(runtime, pack, included)
    return True


async def send(session: Session, runtime: Runtime, mirror: Mirror) -> None:
    """Send what has changed in the mirror, as a merge or the person does."""
    record, pack = session.state.record, _parcel(session, runtime, "pack")
    old, new = folder.worktree_of(record).last_synced, await mirror.look()
    if new != old:
        with scratch_folder() as scratch:
            await mirror.pack(new, (old.tip, old.tree), scratch / "pack")
            await parcels.send(runtime, scratch / "pack", pack)
        await runtime.ask(e.UpdateCopy(copy=copy_name(record), old=old, new=new, pack=pack))
        session.apply(machine.sent, new)
        await _discard(runtime, pack)


async def fetch(
    session: Session, runtime: Runtime, mirror: Mirror, shutdown: Shutdown, *, is_all: bool
) -> None:
    """Bring the copy's commit and files back. `is_all` says that nothing is changing them."""
    record, pack = session.state.record, _parcel(session, runtime, "pack")
    since = folder.worktree_of(record).last_synced
    packed = await runtime.ask(e.PackCopy(copy=copy_name(record), since=since, pack=pack))
    if folder.worktree_of(record).unfetched and not packed.has_copy:
        raise InvalidRequest("its copy is not there; it was deleted, or the machine has changed")
    with scratch_folder() as scratch:
        if has_changed := packed.snapshot != since:
            await parcels.fetch(runtime, pack, scratch / "pack")
            await _discard(runtime, pack)
        # Half of the changes would pass for the person's own, and be in the way of later ones.
        with shutdown.until(FETCHES):
            if has_changed:
                await mirror.take_up(packed.snapshot, scratch / "pack")
            session.apply(machine.fetched, packed.snapshot, packed.only_there, is_all=is_all)


def _parcel(session: Session, runtime: Runtime, kind: str) -> str:
    return f"{runtime.id}/{session.id}.{kind}"


async def _discard(runtime: Runtime, *names: str) -> None:
    for name in names:
        with suppress(InvalidRequest):  # agentctl deletes them all as it exits.
            await runtime.ask(e.DeleteFile(file=name))
