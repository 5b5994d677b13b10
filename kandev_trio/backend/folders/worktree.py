"""A session's own git worktree, which can be measured, guarded and merged."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import trio

from kandev_trio.backend.folders.plain import Folder
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.link import Fault, FaultError, Stage
from kandev_trio.protocol.merges import MergePlan
from kandev_trio.protocol.records import Worktree
from kandev_trio.runtime.runtime import AgentRuntime
from kandev_trio.session import folder, merges
from kandev_trio.session.state import CheckingMerge
from kandev_trio.workspace.merging import Merge

_MEASURE_SECONDS = 30


class WorktreeFolder(Folder):
    """A git worktree of the session's own. It is checked out again if it is not whole."""

    async def prepare(self, runtime: AgentRuntime) -> None:
        await super().prepare(runtime)
        try:
            await self.check_out()
            if not self._session.state.is_merging:
                await self.settle(is_late=True)
        except InvalidRequest as error:
            message = f"the session's worktree cannot be checked out: {error}"
            raise FaultError(Fault(stage=Stage.START, message=message)) from None

    async def check_out(self, *, is_new: bool = False) -> None:
        """Make the worktree whole, and keep its warnings. Raises InvalidRequest."""
        worktree = self._worktree
        # No agent works in a mirror, and its machine may have made any folder in it a link.
        cwd = worktree.path if worktree.synced else self._record.cwd
        found = await self._boot.worktrees.prepare(worktree, cwd, self._env)
        restored, filled = found.was_missing and not is_new, found.was_filled
        if restored or filled or found.warnings:
            self._session.apply(
                folder.worktree_prepared, found.warnings, restored=restored, filled=filled
            )

    async def bring_back_result(self, runtime: AgentRuntime) -> None:
        if self._session.state.active and not self._session.state.is_merging:
            await self.measure()

    async def measure(self) -> None:
        """Bring the session's `work` up to date. If that is cut short, it is unknown."""
        session, worktree, found = self._session, self._worktree, None
        was_at_rest, seq = not session.state.queue, session.state.last_seq
        try:
            with trio.move_on_after(_MEASURE_SECONDS), suppress(InvalidRequest):
                found = await self._boot.worktrees.measure(worktree, self._env)
        finally:
            is_overtaken = was_at_rest and (session.state.last_seq != seq or not found)
            is_gone = not self._record.worktree or session.id not in self._boot.sessions.loaded
            if not (is_overtaken or is_gone):
                session.apply(folder.measured, found)

    async def breaches(self, runtime: AgentRuntime) -> list[str]:
        patterns = self._record.settings.protect
        base, here = await self._boot.worktrees.breaches(self._worktree, self._env, patterns)
        return sorted({*here, *await self.breaches_there(runtime, base)})

    async def breaches_there(self, runtime: AgentRuntime, base: str) -> list[str]:
        """As `breaches`, for the files that a check sees, if those are not the worktree's own."""
        return []

    @property
    def is_at_hand(self) -> bool:
        """Whether a check could start now, with no wait for a machine or a job."""
        return True

    async def check_is_whole(self, plan: MergePlan) -> None:
        """Raise MergeRefused if the plan lacks an LFS file's contents."""

    @property
    def merge_environment(self) -> Mapping[str, str] | None:
        return self._session.merge_environment or self._env

    def merge(self) -> Merge:
        """Return the steps of a merge of this folder."""
        return self._boot.worktrees.merge(self._worktree, self.merge_environment)

    async def settle(self, *, is_late: bool = False) -> None:
        """Record a merge that has moved its target, or undo it. Raises InvalidRequest.

        `is_late` says that it broke off some time ago, so a person may have worked here since.
        """
        session, merge = self._session, self.merge()
        if isinstance(session.state.phase, CheckingMerge):
            # First: if the undo is cut short, no check may take what is left for the planned tree.
            session.apply(merges.start_over)
        if await merge.is_unsettled():
            if not is_late and self._worktree.is_lent:
                await self.bring_back(hurry=True)  # That undoes what a check has written there.
            landed = await merge.settle(self._boot.options.home.trash if is_late else None)
            if is_late:
                self._boot.trash.filled()
            if landed and landed.plan:
                session.apply(merges.landed, landed.plan, landed.checkout)
                await self._boot.store.committed()
                await merge.forget()
                return
        if session.state.is_merging and not session.state.has_landed:
            session.apply(merges.start_over)

    async def show_merge(self) -> None:
        """A merge has changed the worktree. Bring that to where a person sees the files."""

    async def move_unkept_to_trash(self) -> Path | None:
        return await self._boot.worktrees.move_unkept_to_trash(self._worktree, self._env)

    async def release(self) -> str | None:
        await self._boot.worktrees.remove(self._worktree, self._env)
        return None

    @property
    def _worktree(self) -> Worktree:
        return folder.worktree_of(self._record)

    @property
    def _env(self) -> Mapping[str, str] | None:
        return self._boot.environment_of(self._session)
