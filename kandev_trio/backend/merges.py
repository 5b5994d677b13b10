"""The I/O of a merge's turn. `session.merges` has its rules, and `workspace.merging` its git.

One session at a time holds a target, from bringing it in until moving it, so nobody's check is
outdated by another's merge. The hold ends with the turn. A fix is the next turn, so an agent that
repairs its work keeps nobody waiting. Nor does a merge whose check has yet to reach its machine.
"""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from kandev_trio.backend.boot import Boot
from kandev_trio.backend.folders import WorktreeFolder, folder_of
from kandev_trio.backend.live_session import LiveSession
from kandev_trio.protocol.errors import InvalidRequest, MergeRefused
from kandev_trio.protocol.events import CheckEnded
from kandev_trio.protocol.merges import MergeOrder, MergePlan, Refusal, listed
from kandev_trio.protocol.values import evolve
from kandev_trio.runtime.runtime import AgentRuntime
from kandev_trio.session import chains, folder, merges, work
from kandev_trio.session.state import CheckingMerge, Landing
from kandev_trio.support.shutdown import TURNS
from kandev_trio.support.tasks import background
from kandev_trio.workspace.git import HookFailed
from kandev_trio.workspace.landing import Overtaken
from kandev_trio.workspace.merging import Merge

log = logging.getLogger(__name__)

# A check or a hook that moves the target itself would otherwise go on for ever.
_MOST_STARTS = 10
_SETTLE_SECONDS = 60
_OVERLOOKED = "they are in a submodule or git is told to overlook them"
_UNCHECKED = "merge with no check (--no-check)"
_LEFT_OUT = f"these changes are left out, as {_OVERLOOKED}:"
_CHECK_SEES_MORE = (
    f"the check sees changes that would not be merged, as {_OVERLOOKED}; commit them in the "
    f"submodule, clear the mark with `git update-index`, undo them, or {_UNCHECKED}:"
)


class Merger:
    """Takes a session's merges from step to step. Only the session's task uses it."""

    def __init__(self, boot: Boot, session: LiveSession) -> None:
        self._boot = boot
        self._session = session
        self._held: trio.Lock | None = None
        self._starts = 0

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """However a merge's turn is left, it has happened or is undone, and its target is free."""
        is_merge, self._starts = self._session.state.is_merging, 0
        try:
            yield
        finally:
            try:
                if is_merge:
                    await self._leave()
            finally:
                self._let_go()

    @asynccontextmanager
    async def until_cancelled(self) -> AsyncIterator[trio.CancelScope]:
        """A person's cancel of a merge cuts the block short, and `finish` follows."""
        session = self._session

        async def watch() -> None:
            await session.changes.until(
                lambda: not session.state.queue or session.state.queue[0].cancel
            )
            scope.cancel()

        async with background() as nursery:
            with trio.CancelScope() as scope:
                if session.state.is_merging:
                    nursery.start_soon(watch)
                yield scope

    async def take_step(self) -> None:
        """Plan the merge, or land it."""
        async with self.until_cancelled():
            try:
                try:
                    await self._plan_or_land()
                except Overtaken:
                    await self._files.settle()
            except InvalidRequest as problem:
                await self.refuse(problem)

    async def finish(self) -> None:
        """End a turn that was cancelled or has landed, but only once nothing is half done."""
        await self._settle_in_time()
        self._session.apply(merges.finish)

    async def refuse(self, problem: InvalidRequest) -> None:
        """Put the folder back, make it ready for a fix if one is due, and end the turn."""
        refusal = _as_refusal(problem)
        try:
            await self._files.settle()
            if self._session.state.has_landed:  # A hook may also fail once the target has moved.
                return
            await self._open_or_abort(problem, refusal)
        except InvalidRequest as later:
            refusal = _as_refusal(later)
            await self._settle_in_time()
        await self._files.measure()
        self._session.apply(merges.refused, refusal)

    async def may_check(self, runtime: AgentRuntime) -> bool:
        """The check is about to run. End the merge if a protected file differs where it does."""
        phase = self._session.state.phase
        if isinstance(phase, CheckingMerge):
            try:
                if not self._held and not await self._hold_again(phase.plan):
                    return False
                paths = await self._files.breaches_there(runtime, phase.plan.onto)
            except InvalidRequest as problem:
                await self.refuse(problem)
                return False
            if paths:
                await self._breached(phase.plan, paths)
                return False
        state = self._session.state
        return state.phase == phase and not (state.queue[0].cancel or self._boot.shutdown.begun)

    async def _plan_or_land(self) -> None:
        phase = self._session.state.phase
        if isinstance(phase, Landing):
            await self._hold(phase.plan.into)
            await self._land(phase.plan, phase.failed_check)
        else:
            await self._plan()

    async def _plan(self) -> None:
        session, files, order = self._session, self._files, self._order
        await files.check_out()  # It may be gone.
        await files.settle(is_late=True)
        warning = await files.bring_back()
        into = await self._target()
        folder.check_copy_can_merge(session.state.record, into, warning)
        is_checked = order.checks and session.state.record.check
        if is_checked and warning and folder.worktree_of(session.state.record).unfetched:
            raise cannot_check(warning)  # A verdict on the mirror would be for older files.
        await self._hold(into)
        self._starts += 1
        if self._starts > _MOST_STARTS:
            raise MergeRefused(f"{into} keeps moving; merge again later", Refusal.CHECKOUT_BUSY)
        plan = await self._steps.prepare(into, order, work.subject(session.state.record))
        await files.check_is_whole(plan)
        patterns = session.state.record.settings.protect if order.checks else ()
        if patterns and (paths := await self._steps.breaches(patterns, plan)):
            return await self._breached(plan, paths)
        if paths := await self._steps.overlooked():
            if is_checked and plan.commit != plan.onto:  # It would speak for other files than land.
                raise MergeRefused(_CHECK_SEES_MORE + listed(paths), paths=paths)
            plan = evolve(plan, warnings=(*plan.warnings, _LEFT_OUT + listed(paths)))
        if merges.needs_check(session.state, plan):
            if self._boot.location_of(session.state.record).is_lost:
                raise cannot_check("the agent runtime is down")
            await self._steps.before_check()
            if not files.is_at_hand:  # A Slurm job may be pending for hours.
                self._let_go()
        session.apply(merges.planned, plan, warning)

    async def _land(self, plan: MergePlan, failed: CheckEnded | None) -> None:
        session, steps = self._session, self._steps
        await steps.undo_writes()
        if failed:
            await self._keep_target_merged_in()
            how = chains.how_it_failed(failed.exit_status)
            message = f"with {plan.into} merged in, the check {how}"
            session.apply(merges.refused, MergeRefused(message, Refusal.CHECK_FAILED), failed)
            return
        checkout = await steps.land()
        await self._files.settle()
        if checkout and session.state.has_landed and plan.commit != plan.onto:
            await steps.after_landing(checkout)

    async def _breached(self, plan: MergePlan, paths: list[str]) -> None:
        await self._keep_target_merged_in()
        self._session.apply(merges.breached, plan, paths)

    async def _keep_target_merged_in(self) -> None:
        """So that whoever repairs the work sees what the check has seen."""
        await self._steps.forget()
        await self._files.show_merge()
        await self._files.measure()

    async def _open_or_abort(self, problem: InvalidRequest, refusal: MergeRefused) -> None:
        state, order = self._session.state, self._order
        if chains.wants_fix(state.queue[0].chain, refusal.reason):
            is_about_both = isinstance(problem, HookFailed) and problem.hook == "pre-merge-commit"
            if is_about_both or refusal.reason == Refusal.CONFLICT:
                message = order.message or work.subject(state.record)
                await self._steps.open(await self._target(), message)
        elif order.fix and state.queue[0].chain.attempts.fixes:
            await self._steps.abort()
            await self._files.show_merge()

    async def _leave(self) -> None:
        session, shutdown = self._session, self._boot.shutdown
        if shutdown.keeps_turns and session.state.command_process:
            return  # Its check goes on, and the next boot hears the result.
        # Whatever is left after this deadline, the next boot or turn finds in the intent.
        with shutdown.shield_until(TURNS):
            if check := session.command:
                check.abort(None)
                await check.gone.wait()
            await self._settle_in_time()

    async def _settle_in_time(self) -> None:
        with trio.move_on_after(_SETTLE_SECONDS):
            try:
                await self._files.settle()
            except InvalidRequest as problem:
                about = self._session.log_fields()
                log.warning("a merge has yet to be undone: %s", problem, extra=about)

    async def _hold(self, into: str) -> None:
        if self._held is None:
            git_dir = folder.worktree_of(self._session.state.record).git_dir
            lock = self._boot.lock(f"target {into} {git_dir}")
            await lock.acquire()
            self._held = lock

    async def _hold_again(self, plan: MergePlan) -> bool:
        """Return whether the plan still stands. If the target has moved, the merge starts over."""
        async with self.until_cancelled():
            await self._hold(plan.into)
        if self._held and await self._steps.is_outdated(plan):
            await self._files.settle()
            return False
        return self._held is not None

    def _let_go(self) -> None:
        if self._held:
            self._held.release()
        self._held = None

    async def _target(self) -> str:
        worktree, env = (
            folder.worktree_of(self._session.state.record),
            self._files.merge_environment,
        )
        if into := self._order.into or await self._boot.worktrees.current_target(worktree, env):
            return into
        raise MergeRefused(f"HEAD is detached in {worktree.repository}, so there is no target")

    @property
    def _order(self) -> MergeOrder:
        order = self._session.state.queue[0].chain.merge
        assert order is not None
        return order

    @property
    def _files(self) -> WorktreeFolder:
        files = folder_of(self._boot, self._session)
        assert isinstance(files, WorktreeFolder)
        return files

    @property
    def _steps(self) -> Merge:
        return self._files.merge()


def cannot_check(why: object) -> MergeRefused:
    return MergeRefused(f"the check cannot run, so try later, or {_UNCHECKED}: {why}")


def _as_refusal(problem: InvalidRequest) -> MergeRefused:
    if isinstance(problem, MergeRefused):
        return problem
    reason = Refusal.HOOK if isinstance(problem, HookFailed) else Refusal.OTHER
    return MergeRefused(str(problem), reason)
