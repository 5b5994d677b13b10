"""Removes a session, its events and its worktree; unsaved or unmerged work only by force."""

from functools import partial

from kandev_trio.backend.environments import Environments
from kandev_trio.backend.jobs import Jobs
from kandev_trio.backend.sessions.registry import Sessions
from kandev_trio.backend.sessions.session import Session
from kandev_trio.backend.storage.reclaim import Reclaimer
from kandev_trio.model.errors import InvalidRequest
from kandev_trio.model.records import Worktree
from kandev_trio.model.requests import Done, RemoveSession
from kandev_trio.model.session import transitions
from kandev_trio.workspace.worktrees import GitFailed, Worktrees


class Removal:
    """Performs `session.remove`."""

    def __init__(
        self,
        sessions: Sessions,
        worktrees: Worktrees,
        environments: Environments,
        reclaimer: Reclaimer,
        jobs: Jobs,
    ) -> None:
        self._sessions = sessions
        self._worktrees = worktrees
        self._environments = environments
        self._reclaimer = reclaimer
        self._jobs = jobs

    async def remove(self, request: RemoveSession) -> Done:
        await self._jobs.run_to_completion(partial(self._remove, request))
        await self._reclaimer.finished()
        return Done()

    async def _remove(self, request: RemoveSession) -> None:
        session = self._sessions.find(request.session_id)
        self._reclaimer.make_room()
        session.apply(transitions.begin_removal, force=request.force)
        try:
            await self._stop_and_delete_work(session, force=request.force)
            await self._sessions.remove(session)
        except BaseException:
            session.apply(transitions.abandon_removal)
            raise
        self._environments.forget(session.id)
        self._reclaimer.wake()

    async def _stop_and_delete_work(self, session: Session, *, force: bool) -> None:
        worktrees, worktree = self._worktrees, session.state.record.worktree
        if worktree and not force:
            await _check_nothing_is_lost(worktrees, worktree)
        await session.change(transitions.stop_for_removal)
        await session.changes.until(lambda: not (session.state.queue or session.state.agent))
        if worktree:
            async with worktrees.lock:
                if not force:  # Again: the agent may have written as it went.
                    await _check_nothing_is_lost(worktrees, worktree)
                await worktrees.remove(worktree)


async def _check_nothing_is_lost(worktrees: Worktrees, worktree: Worktree) -> None:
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
