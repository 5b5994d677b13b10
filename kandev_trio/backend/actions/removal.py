"""Removes a session, its events and its worktree; unsaved or unmerged work only by force."""

from functools import partial

from kandev_trio.backend.boot import Boot
from kandev_trio.backend.sessions.session import Session
from kandev_trio.model.errors import InvalidRequest
from kandev_trio.model.requests import Done, RemoveSession
from kandev_trio.workspace.worktrees import GitFailed


async def remove_session(boot: Boot, request: RemoveSession) -> Done:
    await boot.see_through(partial(_remove, boot, request))
    return Done()


async def _remove(boot: Boot, request: RemoveSession) -> None:
    boot.check_running()
    session = boot.session(request.session_id)
    session.check_kept()
    record, worktrees = session.ledger.record, boot.services.worktrees
    if session.queue and not request.force:
        raise InvalidRequest(f"{record.name} is running; cancel it first, or use --force")
    session.being_removed = True
    try:
        if not request.force:
            await _check_nothing_is_lost(session)
        if session.queue:
            session.cancel(None)
        await session.stop_agent("session_removed")
        if record.worktree:
            async with worktrees.lock:
                if not request.force:  # Again: the agent may have written as it went.
                    await _check_nothing_is_lost(session)
                await worktrees.remove(record.worktree)
        boot.forget_session(session)
    finally:
        session.being_removed = False


async def _check_nothing_is_lost(session: Session) -> None:
    worktrees, worktree = session.services.worktrees, session.ledger.record.worktree
    if worktree is None:
        return
    try:
        if await worktrees.has_unsaved_work(worktree):
            problem = f"{worktree.path} has unsaved changes; commit and merge them"
        elif await worktrees.has_unpushed_submodule(worktree):
            problem = f"a submodule in {worktree.path} has commits that no remote has; push them"
        elif count := await worktrees.unmerged_commits(worktree):
            commits = f"{count} unmerged commit{'s' * (count > 1)}"
            problem = f"{worktree.branch} has {commits}; merge the branch"
        else:
            return
    except GitFailed as error:
        problem = f"cannot tell if {worktree.path} holds unsaved work ({error}); look yourself"
    raise InvalidRequest(f"{problem}, or use --force to discard the work")
