"""The requests for a session's work: to show it, merge it, or give it up with the session."""

from functools import partial

from kandev_trio.backend.boot import Boot
from kandev_trio.backend.folders import Folder, WorktreeFolder, folder_of
from kandev_trio.backend.live_session import LiveSession
from kandev_trio.protocol import requests as r
from kandev_trio.protocol import work
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.values import evolve
from kandev_trio.protocol.work import Loss, MergeResult, SessionDiff
from kandev_trio.session import folder, transitions
from kandev_trio.session.state import FolderUse
from kandev_trio.support.shutdown import AGENTS

Removal = r.RemoveSession | r.ArchiveSession


async def diff(boot: Boot, request: r.DiffSession) -> SessionDiff:
    session = boot.sessions.find(request.session_id)
    worktree, env = folder.worktree_of(session.state.record), boot.environment_of(session)
    warning = await folder_of(boot, session).bring_back()
    found = await boot.worktrees.diff(worktree, env, with_patch=request.patch)
    return evolve(found, warning=warning)


async def merge(boot: Boot, request: r.MergeSession) -> MergeResult:
    return await boot.tasks.run_to_completion(partial(_merge, boot, request))


async def _merge(boot: Boot, request: r.MergeSession) -> MergeResult:
    session = boot.sessions.find(request.session_id)
    record = session.state.record
    worktree = folder.worktree_of(record)
    env = boot.environment_of(session) if request.env is None else request.env
    with session.occupied(FolderUse.MERGED):
        await WorktreeFolder(boot, session).check_out()  # It may be gone.
        warning = await folder_of(boot, session).bring_back()
        async with boot.worktrees.merging(worktree, env, squash=request.squash) as (merging, into):
            subject = record.title or f"Work of the session {record.name}"
            plan = await merging.plan(into, subject, request.message)
            if plan.squash:  # First, in case of a crash. It counts only once the branch has moved.
                await session.change(folder.squashing, plan.squash)
            await merging.apply(plan, partial(boot.shutdown.shield_until, AGENTS))
    return MergeResult(
        into=plan.target.branch, checkout=str(into), commit=plan.commit, warning=warning
    )


async def list_losses(boot: Boot, request: r.ListLosses) -> r.Losses:
    session = boot.sessions.find(request.session_id)
    return await _losses(boot, session, await folder_of(boot, session).bring_back())


async def remove(boot: Boot, request: Removal) -> r.Removed:
    """Remove or archive a session, with its worktree; and of its work, only what was given up."""
    removed = await boot.tasks.run_to_completion(partial(_remove, boot, request))
    await boot.reclaimer.finished()
    return removed


async def _remove(boot: Boot, request: Removal) -> r.Removed:
    boot.shutdown.admit()
    session = boot.sessions.find(request.session_id)
    boot.reclaimer.make_room()
    with session.occupied(FolderUse.REMOVED):
        with boot.location_of(session.state.record).reserved():
            removed = await _stop_and_release(boot, session, folder_of(boot, session), request)
        if isinstance(request, r.ArchiveSession):
            await session.change(folder.archive)
        else:
            await boot.sessions.remove(session)
    boot.here.set_environment(session.id, None)
    session.tool_servers = {}
    boot.reclaimer.wake()
    return removed


async def _stop_and_release(
    boot: Boot, session: LiveSession, files: Folder, request: Removal
) -> r.Removed:
    """Look twice: before the agent is stopped, so that a refusal changes nothing, and after."""
    bring_back = partial(
        files.bring_back, insist=True, hurry=request.force and request.expect is None
    )
    warning = await bring_back()
    await _given_up(boot, session, request, warning)
    turns, was_at_rest = work.of_turns(session.state.queue), session.is_at_rest
    await session.change(transitions.stop_for_removal)
    await session.changes.until(lambda: not (session.state.queue or session.state.agent))
    if not (worktree := session.state.record.worktree):
        return r.Removed(losses=turns)
    await boot.worktrees.interrupt(worktree)
    if not (was_at_rest or warning):  # The agent may have written as it went.
        warning = await bring_back()
    lost = await _given_up(boot, session, request, warning)
    return r.Removed(losses=turns + lost, left=await files.release())


async def _given_up(
    boot: Boot, session: LiveSession, request: Removal, warning: str | None
) -> tuple[Loss, ...]:
    """What would be lost now. Raises InvalidRequest unless the request gives all of it up."""
    found = await _losses(boot, session, warning)
    if found.refusal:
        raise InvalidRequest(found.refusal)
    work.check(session.state.record.name, found.losses, force=request.force, expect=request.expect)
    return found.losses


async def _losses(boot: Boot, session: LiveSession, warning: str | None) -> r.Losses:
    """`warning` says why a private copy may have work that we have not seen."""
    lost: tuple[Loss, ...] = ()
    record, refusal = session.state.record, None
    if worktree := record.worktree:
        lost = await boot.worktrees.losses(worktree, boot.environment_of(session))
        lost += worktree.only_there
        if warning:
            lost += (Loss(kind="unfetched", name=record.settings.machine or "", detail=warning),)
        refusal = work.occupied(worktree.path, boot.sessions.guests_of(session))
    return r.Losses(losses=work.of_turns(session.state.queue) + lost, refusal=refusal)
