"""Shows a worktree session's work, and merges it into the person's branch."""

from functools import partial

from kandev_trio.backend.environments import Environments
from kandev_trio.backend.jobs import Jobs
from kandev_trio.backend.sessions.folders import prepare_worktree
from kandev_trio.backend.sessions.registry import Sessions
from kandev_trio.backend.sessions.visits import Visits
from kandev_trio.protocol.requests import DiffSession, MergeSession
from kandev_trio.protocol.values import evolve
from kandev_trio.protocol.work import MergeResult, SessionDiff
from kandev_trio.session import folder
from kandev_trio.workspace.worktrees import Worktrees


class Work:
    """Performs `session.diff` and `session.merge`."""

    def __init__(
        self,
        sessions: Sessions,
        worktrees: Worktrees,
        visits: Visits,
        environments: Environments,
        jobs: Jobs,
    ) -> None:
        self._visits = visits
        self._sessions = sessions
        self._worktrees = worktrees
        self._environments = environments
        self._jobs = jobs

    async def diff(self, request: DiffSession) -> SessionDiff:
        session = self._sessions.find(request.session_id)
        worktree, env = folder.worktree_of(session.state.record), self._environments.of(session.id)
        warning = (await self._visits.catch_up(session)).warning
        diff = await self._worktrees.diff(worktree, env, with_patch=request.patch)
        return evolve(diff, warning=warning)

    async def merge(self, request: MergeSession) -> MergeResult:
        return await self._jobs.run_to_completion(partial(self._merge, request))

    async def _merge(self, request: MergeSession) -> MergeResult:
        session = self._sessions.find(request.session_id)
        record = session.state.record
        env = self._environments.of(session.id) if request.env is None else request.env
        worktree = session.apply(folder.begin_merge)
        try:
            await prepare_worktree(self._worktrees, self._environments, session)  # It may be gone.
            warning = (await self._visits.catch_up(session)).warning
            async with self._worktrees.merging(worktree, env, squash=request.squash) as (merge, to):
                subject = record.title or f"Work of the session {record.name}"
                plan = await merge.plan(to, subject, request.message)
                if plan.squash:  # First, in case of a crash. It counts only once it has landed.
                    await session.change(folder.squashing, plan.squash)
                await merge.land(plan, self._jobs.cleaning_up)
        finally:
            session.apply(folder.end_merge)
        return MergeResult(
            into=plan.target.branch, checkout=str(to), commit=plan.commit, warning=warning
        )
