"""Removes or archives a session, with its worktree; and of its work, only what was given up."""

from functools import partial

from kandev_trio.backend.environments import Environments
from kandev_trio.backend.jobs import Jobs
from kandev_trio.backend.sessions.registry import Sessions
from kandev_trio.backend.sessions.session import Session
from kandev_trio.backend.sessions.visits import Visits
from kandev_trio.protocol import work
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.requests import ArchiveSession, ListLosses, Losses, Removed, RemoveSession
from kandev_trio.protocol.work import Loss
from kandev_trio.session import folder, transitions
from kandev_trio.storage.reclaim import Reclaimer
from kandev_trio.workspace.worktrees import Worktrees

Removing = RemoveSession | ArchiveSession


class Removal:
    """Performs `session.losses`, `session.remove` and `session.archive`."""

    def __init__(
        self,
        sessions: Sessions,
        worktrees: Worktrees,
        visits: Visits,
        environments: Environments,
        reclaimer: Reclaimer,
        jobs: Jobs,
    ) -> None:
        self._sessions = sessions
        self._worktrees = worktrees
        self._visits = visits
        self._environments = environments
        self._reclaimer = reclaimer
        self._jobs = jobs

    async def list_losses(self, request: ListLosses) -> Losses:
        session = self._sessions.find(request.session_id)
        return await self._losses(session, (await self._visits.catch_up(session)).warning)

    async def remove(self, request: Removing) -> Removed:
        removed = await self._jobs.run_to_completion(partial(self._remove, request))
        await self._reclaimer.finished()
        return removed

    async def _remove(self, request: Removing) -> Removed:
        session = self._sessions.find(request.session_id)
        self._reclaimer.make_room()
        session.apply(transitions.begin_removal)
        try:
            with self._visits.staying(session):
                removed = await self._stop_and_delete_work(session, request)
            if isinstance(request, ArchiveSession):
                await session.change(folder.archive)
            else:
                await self._sessions.remove(session)
        except BaseException:
            session.apply(transitions.abandon_removal)
            raise
        self._environments.forget(session.id)
        self._reclaimer.wake()
        return removed

    async def _stop_and_delete_work(self, session: Session, request: Removing) -> Removed:
        gives_up_all = request.force and request.expect is None
        visit = await self._visits.catch_up(session, insist=True, hurry=gives_up_all)
        await self._given_up(session, request, visit.warning)
        turns, was_at_rest = work.of_turns(session.state.queue), session.is_at_rest
        await session.change(transitions.stop_for_removal)
        await session.changes.until(lambda: not (session.state.queue or session.state.agent))
        if not (worktree := session.state.record.worktree):
            return Removed(losses=turns)
        await self._worktrees.interrupt(worktree)
        # The agent may have written as it went.
        if not (was_at_rest or visit.problem or visit.warning):
            visit = await self._visits.catch_up(session, insist=True, hurry=gives_up_all)
        lost = await self._given_up(session, request, visit.warning)
        left = await self._visits.clear_out(session, visit)
        await self._worktrees.remove(worktree, self._environments.of(session.id))
        return Removed(losses=turns + lost, left=left)

    async def _given_up(
        self, session: Session, request: Removing, unfetched: str | None
    ) -> tuple[Loss, ...]:
        """What would be lost now. Raises InvalidRequest unless the request gives all of it up."""
        found, name = await self._losses(session, unfetched), session.state.record.name
        if found.refusal:
            raise InvalidRequest(found.refusal)
        work.check(name, found.losses, force=request.force, expect=request.expect)
        return found.losses

    async def _losses(self, session: Session, unfetched: str | None) -> Losses:
        """`unfetched` says why the session's machine may have work that we have not seen."""
        lost: tuple[Loss, ...] = ()
        record, refusal = session.state.record, None
        if worktree := record.worktree:
            lost = await self._worktrees.losses(worktree, self._environments.of(session.id))
            lost += worktree.only_there
            if unfetched and record.machine:
                lost += (Loss(kind="unfetched", name=record.machine, detail=unfetched),)
            refusal = work.occupied(worktree.path, self._sessions.guests_of(session))
        return Losses(losses=work.of_turns(session.state.queue) + lost, refusal=refusal)
