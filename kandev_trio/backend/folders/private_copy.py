"""A repository of the agent's own, on a machine or in a sandbox, which a worktree mirrors."""

import os
import shlex
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from kandev_trio.backend.boot import Boot
from kandev_trio.backend.folders.git_sync import GitSync, copy_name
from kandev_trio.backend.folders.sandbox_git import SandboxGit
from kandev_trio.backend.folders.worktree import WorktreeFolder
from kandev_trio.backend.live_session import LiveSession
from kandev_trio.protocol import link, operations
from kandev_trio.protocol.errors import InvalidRequest, SandboxUnavailable
from kandev_trio.protocol.link import Fault, FaultError, Stage
from kandev_trio.protocol.merges import CommitOrder, MergePlan
from kandev_trio.protocol.records import RemotePaths
from kandev_trio.runtime.runtime import AgentRuntime, LinkDown
from kandev_trio.runtime.transfer import Performer
from kandev_trio.session import folder
from kandev_trio.session.state import CheckingMerge, FolderUse
from kandev_trio.support.tasks import background
from kandev_trio.workspace.git import GitFailed
from kandev_trio.workspace.hooks import Hooks
from kandev_trio.workspace.merging import Merge
from kandev_trio.workspace.mirror import Mirror

_HURRIED_SECONDS = 5


class PrivateCopy(WorktreeFolder):
    """Brings the copy's work back to the mirror. A subclass makes, updates and deletes the copy."""

    def __init__(self, boot: Boot, session: LiveSession) -> None:
        super().__init__(boot, session)
        self._location = boot.location_of(self._record)
        self._lock = boot.lock(f"copy {session.id}")
        """Held while work is carried, either way."""
        self._unreached: FaultError | None = None
        """One request waits only once for a machine that does not answer."""

    async def bring_back_result(self, runtime: AgentRuntime) -> None:
        def is_being_stopped() -> bool:
            state = self._session.state
            turn = state.active_turn
            return state.folder_use is FolderUse.REMOVED or bool(turn and turn.cancel)

        via = runtime if runtime.is_linked else self._location.at_hand()
        if via and (self._worktree.unfetched or self._worktree.is_lent):
            try:
                with suppress(LinkDown), self._location.reserved():  # The journal tells of a break.
                    async with self._hurried_when(is_being_stopped):
                        await self._fetch(via, is_all=True)
            except InvalidRequest as problem:
                self._session.apply(folder.fetch_failed, str(problem))
        if not self._worktree.unfetched:
            await super().bring_back_result(runtime)
        elif self._session.state.active:  # The mirror is not what a check has seen.
            self._session.apply(folder.measured, None)

    async def breaches_there(self, runtime: AgentRuntime, base: str) -> list[str]:
        if not (patterns := self._record.settings.protect):
            return []
        finding = operations.FindBreaches(
            copy=copy_name(self._record), patterns=patterns, base=base
        )
        try:
            return list((await self._performer(runtime).call(finding)).paths)
        except LinkDown:
            raise self._link_broke() from None

    async def bring_back(self, *, insist: bool = False, hurry: bool = False) -> str | None:
        is_unfetched = self._worktree.unfetched
        machine = self._location.name
        where = f"on the machine {machine}" if machine else "in the sandbox"
        may_lack = f"newer work {where} may be missing"
        may_have_news = self._record.last_runtime and (insist or is_unfetched or self._at_hand())
        if may_have_news or not machine:  # A person may edit a sandbox's copy at any time.
            try:
                async with self._connected() as runtime, self._hurried_when(lambda: hurry):
                    state = self._session.state
                    may_run = self._session.command or isinstance(state.phase, CheckingMerge)
                    is_quiet = not state.active or (state.is_merging and not may_run)
                    await self._fetch(runtime, is_all=is_quiet)
            except FaultError as problem:
                return f"{may_lack}: {problem}" if is_unfetched else None
            except InvalidRequest as problem:
                return f"{may_lack}: {problem}"
        return None

    async def _fetch(self, runtime: AgentRuntime, *, is_all: bool) -> None:
        async with self._lock:
            await self.check_out()  # The mirror may be gone.
            await GitSync(self._boot, self._session, self._performer(runtime)).fetch(is_all=is_all)

    def _performer(self, runtime: AgentRuntime) -> Performer:
        """Who works on the copy for us."""
        return runtime

    def _link_broke(self) -> FaultError:
        return FaultError(link.unreachable(self._location.name, "the link broke"))

    @property
    def _subfolder(self) -> str:
        """The way from the top of the copy to the folder in which the agent works."""
        return os.path.relpath(self._record.cwd, self._worktree.path)

    async def check_is_whole(self, plan: MergePlan) -> None:
        git = self._boot.worktrees.git_for(self._worktree, self.merge_environment)
        await Mirror(git, self._worktree).check_has_contents(plan)

    @property
    def is_at_hand(self) -> bool:
        return self._at_hand() is not None

    def _at_hand(self) -> AgentRuntime | None:
        """A runtime beside the copy whose link is up now, if there is one."""
        execution = self._session.execution
        if execution and execution.runtime.is_linked:
            return execution.runtime
        return self._location.at_hand()

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[AgentRuntime]:
        """Yield a runtime beside the copy. A person waits, so it soon raises FaultError."""
        if self._unreached:
            raise self._unreached
        try:
            with self._location.reserved():
                yield self._at_hand() or await self._location.connect_soon()
        except LinkDown:
            self._unreached = self._link_broke()
            raise self._unreached from None
        except FaultError as unreached:
            self._unreached = unreached
            raise

    @asynccontextmanager
    async def _hurried_when(self, condition: Callable[[], bool]) -> AsyncIterator[None]:
        """Once that is true, the block has only a moment more. Then it raises InvalidRequest."""

        async def watch() -> None:
            await self._session.changes.until(condition)
            scope.relative_deadline = _HURRIED_SECONDS

        async with background() as nursery:
            with trio.CancelScope() as scope:
                nursery.start_soon(watch)
                yield
        if scope.cancelled_caught:
            raise InvalidRequest(f"it has not come in {_HURRIED_SECONDS} s")


class MachineCopy(PrivateCopy):
    """A private copy on another machine, which the agentctl there reads and writes for us."""

    async def prepare(self, runtime: AgentRuntime) -> None:
        await super().prepare(runtime)
        async with self._lock:
            await GitSync(self._boot, self._session, runtime).send()
        where = operations.LocateFolder(path=self._subfolder, copy=copy_name(self._record))
        await self._locate(runtime, where)

    async def release(self) -> str | None:
        record, left = self._record, None
        try:
            if record.last_runtime:
                async with self._connected() as runtime:
                    await self._location.sweep_earlier(runtime, record.last_runtime)
                    await runtime.call(operations.RemoveCopy(copy=copy_name(record)))
        except (FaultError, InvalidRequest) as problem:
            home = record.there.home if record.there else "FOLDER"
            path = shlex.quote(f"{home}/worktrees/{copy_name(record)}")
            name = self._location.name
            left = f"{path} is left on the machine {name}, so delete it there: {problem}"
        await super().release()
        return left


class SandboxedCopy(PrivateCopy):
    """A private copy in our home, which only its sandbox reads and writes.

    It is the folder that the person sees. So it is made with the session, and follows each merge.
    """

    def __init__(self, boot: Boot, session: LiveSession) -> None:
        super().__init__(boot, session)
        self._git = SandboxGit(boot, session, self.merge_environment)
        self._sync = GitSync(boot, session, self._git)

    async def prepare(self, runtime: AgentRuntime) -> None:
        await super().prepare(runtime)
        try:
            await self.send()
        except SandboxUnavailable:
            raise
        except InvalidRequest as error:
            message = f"the sandbox's copy cannot be prepared: {error}"
            raise FaultError(Fault(stage=Stage.START, message=message)) from None

    async def send(self) -> None:
        """Make the copy, or bring it up to date. Raises InvalidRequest."""
        cwd = self._git.copy / self._subfolder
        async with self._lock:
            is_new = not (self._record.there and await self._git.has_copy())
            if is_new or not await self._git.is_up_to_date():
                await self._sync.send()
            await self._git.make_folder(cwd)
            if is_new:
                try:
                    await self._git.run_post_checkout()
                except GitFailed as error:
                    self._session.apply(folder.warn, [f"the worktree is checked out, but {error}"])
        there = RemotePaths(cwd=str(cwd), home=str(self._boot.options.home.path))
        if there != self._record.there:
            self._session.apply(folder.located, there)

    def merge(self) -> Merge:
        return self._boot.worktrees.merge(self._worktree, self.merge_environment, self._commit)

    async def settle(self, *, is_late: bool = False) -> None:
        is_unsettled = await self.merge().is_unsettled()
        if is_unsettled and self._worktree.unfetched:
            await self.bring_back(hurry=True)  # What a hook has committed must be undone too.
        await super().settle(is_late=is_late)
        if is_unsettled:
            await self.show_merge()

    async def show_merge(self) -> None:
        try:
            await self.send()
            if self._session.state.is_merging:
                self._session.apply(folder.copy_followed)
        except InvalidRequest as problem:  # The next turn tries again.
            self._session.apply(folder.update_failed, str(problem))

    async def move_unkept_to_trash(self) -> Path | None:
        if await self._git.has_copy():
            return await self._git.move_unkept_to_trash()
        return await super().move_unkept_to_trash()

    async def release(self) -> str | None:
        await self._git.remove()
        return await super().release()

    async def _commit(self, hooks: Hooks, order: CommitOrder) -> None:
        async with self._lock:
            await self._sync.send()
            await self._git.commit(hooks, order)
            await self._sync.fetch(is_all=True)

    def _performer(self, runtime: AgentRuntime) -> Performer:
        return self._git
