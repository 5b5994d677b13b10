"""Where a session's files are: a plain folder, a worktree, or a private copy with its mirror.

A turn or a request asks only three things of them: to be prepared, to have work brought back to
where `diff` and `merge` read it, and to be released. Every method can simply be called again.
"""

import os
import shlex
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from kandev_trio.backend.boot import Boot
from kandev_trio.backend.git_sync import GitSync, copy_name
from kandev_trio.backend.live_session import LiveSession
from kandev_trio.backend.sandbox_git import SandboxGit
from kandev_trio.protocol import link, operations
from kandev_trio.protocol.errors import InvalidRequest, SandboxUnavailable
from kandev_trio.protocol.link import Fault, FaultError, Stage
from kandev_trio.protocol.merges import CommitOrder, MergePlan
from kandev_trio.protocol.records import RemotePaths, SessionRecord
from kandev_trio.runtime.runtime import AgentRuntime, LinkDown
from kandev_trio.runtime.transfer import Performer
from kandev_trio.session import folder, merges
from kandev_trio.session.state import CheckingMerge, FolderUse
from kandev_trio.support.tasks import background
from kandev_trio.workspace.git import GitFailed
from kandev_trio.workspace.hooks import Hooks
from kandev_trio.workspace.merging import Merge
from kandev_trio.workspace.paths import resolve_each

_HURRIED_SECONDS = 5
_MEASURE_SECONDS = 30


def folder_of(boot: Boot, session: LiveSession) -> "Folder":
    record = session.state.record
    if record.settings.machine:
        return PrivateCopy(boot, session) if record.worktree else RemoteFolder(boot, session)
    if record.settings.sandbox and record.worktree:
        return SandboxedCopy(boot, session)
    return WorktreeFolder(boot, session) if record.worktree else Folder(boot, session)


class Folder:
    """A plain folder on this machine. It is the person's own, so there is little to do."""

    def __init__(self, boot: Boot, session: LiveSession) -> None:
        self._boot = boot
        self._session = session

    async def prepare(self, runtime: AgentRuntime) -> None:
        """Make it ready for a turn there. Raises FaultError, InvalidRequest or LinkDown."""
        # Rules are matched against real paths, so the session follows a project that has moved.
        real = await resolve_each(folder.projects_paths(self._record), "/") or {}
        if any(stored != now for stored, now in real.items()):
            self._session.apply(folder.followed, real)

    async def bring_back_result(self, runtime: AgentRuntime) -> None:
        """Something has ended on that runtime. Bring its work back, if a link is up for that."""

    async def bring_back(self, *, insist: bool = False, hurry: bool = False) -> str | None:
        """Bring the work back for a request. Return why some of it may be missing, if it may.

        Unless it is to `insist`, it starts no runtime if nothing has run since the last time.
        With `hurry`, the work is being given up anyway.
        """
        return None

    async def breaches(self, runtime: AgentRuntime) -> list[str]:
        """List the protected files that have changed. Raises InvalidRequest or FaultError."""
        return []

    async def move_unkept_to_trash(self) -> Path | None:
        """Save from `release` the files that no commit holds. Return where they are, if any."""
        return None

    async def release(self) -> str | None:
        """Delete all that was made for the session. Return what had to be left, if anything."""
        return None

    @property
    def _record(self) -> SessionRecord:
        return self._session.state.record


class RemoteFolder(Folder):
    """A plain folder on another machine. Each turn looks for it anew."""

    async def prepare(self, runtime: AgentRuntime) -> None:
        await _locate(self._session, runtime, operations.LocateFolder(path=self._record.cwd))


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
        worktree, env = folder.worktree_of(self._record), self._boot.environment_of(self._session)
        # No agent works in a mirror, and its machine may have made any folder in it a link.
        cwd = worktree.path if worktree.synced else self._record.cwd
        found = await self._boot.worktrees.prepare(worktree, cwd, env)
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
        session, worktree, found = self._session, folder.worktree_of(self._record), None
        was_at_rest, seq = not session.state.queue, session.state.last_seq
        try:
            with trio.move_on_after(_MEASURE_SECONDS), suppress(InvalidRequest):
                env = self._boot.environment_of(self._session)
                found = await self._boot.worktrees.measure(worktree, env)
        finally:
            is_overtaken = was_at_rest and (session.state.last_seq != seq or not found)
            is_gone = not self._record.worktree or session.id not in self._boot.sessions.loaded
            if not (is_overtaken or is_gone):
                session.apply(folder.measured, found)

    async def breaches(self, runtime: AgentRuntime) -> list[str]:
        worktree, env = folder.worktree_of(self._record), self._boot.environment_of(self._session)
        base, here = await self._boot.worktrees.breaches(
            worktree, env, self._record.settings.protect
        )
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
        return self._session.merge_environment or self._boot.environment_of(self._session)

    def merge(self) -> Merge:
        return self._boot.worktrees.merge(folder.worktree_of(self._record), self.merge_environment)

    async def settle(self, *, is_late: bool = False) -> None:
        """Record a merge that has moved its target, or undo it. Raises InvalidRequest.

        `is_late` says that it broke off some time ago, so a person may have worked here since.
        """
        session, merge = self._session, self.merge()
        if isinstance(session.state.phase, CheckingMerge):
            # First: if the undo is cut short, no check may take what is left for the planned tree.
            session.apply(merges.start_over)
        if await merge.is_unsettled():
            if not is_late and folder.worktree_of(self._record).is_lent:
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
        worktree, env = folder.worktree_of(self._record), self._boot.environment_of(self._session)
        return await self._boot.worktrees.move_unkept_to_trash(worktree, env)

    async def release(self) -> str | None:
        env = self._boot.environment_of(self._session)
        await self._boot.worktrees.remove(folder.worktree_of(self._record), env)
        return None


class PrivateCopy(WorktreeFolder):
    """The agent works in a repository beside its agentctl, which the worktree mirrors."""

    def __init__(self, boot: Boot, session: LiveSession) -> None:
        super().__init__(boot, session)
        self._location = boot.location_of(self._record)
        self._lock = boot.lock(f"copy {session.id}")
        """Held while work is carried, either way."""
        self._unreached: FaultError | None = None
        """One request waits only once for a machine that does not answer."""

    async def prepare(self, runtime: AgentRuntime) -> None:
        await super().prepare(runtime)
        await self._send(runtime)

    async def _send(self, runtime: AgentRuntime) -> None:
        async with self._lock:
            await GitSync(self._boot, self._session, runtime).send()
        inside = os.path.relpath(self._record.cwd, folder.worktree_of(self._record).path)
        await _locate(
            self._session,
            runtime,
            operations.LocateFolder(path=inside, copy=copy_name(self._record)),
        )

    async def bring_back_result(self, runtime: AgentRuntime) -> None:
        def is_being_stopped() -> bool:
            state = self._session.state
            turn = state.active_turn
            return state.folder_use is FolderUse.REMOVED or bool(turn and turn.cancel)

        via = runtime if runtime.is_linked else self._location.at_hand()
        worktree = folder.worktree_of(self._record)
        if via and (worktree.unfetched or worktree.is_lent):
            try:
                with suppress(LinkDown), self._location.reserved():  # The journal tells of a break.
                    async with self._hurried_when(is_being_stopped):
                        await self._fetch(via, is_all=True)
            except InvalidRequest as problem:
                self._session.apply(folder.fetch_failed, str(problem))
        if not folder.worktree_of(self._record).unfetched:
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
            raise FaultError(link.unreachable(self._location.name, "the link broke")) from None

    async def bring_back(self, *, insist: bool = False, hurry: bool = False) -> str | None:
        is_unfetched = folder.worktree_of(self._record).unfetched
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

    async def _fetch(self, runtime: AgentRuntime, *, is_all: bool) -> None:
        async with self._lock:
            await self.check_out()  # The mirror may be gone.
            await GitSync(self._boot, self._session, self._performer(runtime)).fetch(is_all=is_all)

    def _performer(self, runtime: AgentRuntime) -> Performer:
        return runtime

    async def check_is_whole(self, plan: MergePlan) -> None:
        mirror = self._boot.worktrees.mirror(
            folder.worktree_of(self._record), self.merge_environment
        )
        await mirror.check_has_contents(plan)

    @property
    def is_at_hand(self) -> bool:
        return self._at_hand() is not None

    def _at_hand(self) -> AgentRuntime | None:
        execution = self._session.execution
        if execution and execution.runtime.is_linked:
            return execution.runtime
        return self._location.at_hand()

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[AgentRuntime]:
        """For a person who waits, so it gives up soon. Raises FaultError."""
        if self._unreached:
            raise self._unreached
        try:
            with self._location.reserved():
                yield self._at_hand() or await self._location.connect_soon()
        except LinkDown:
            self._unreached = FaultError(link.unreachable(self._location.name, "the link broke"))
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


class SandboxedCopy(PrivateCopy):
    """A private copy in our home, which only its sandbox reads and writes.

    It is the folder that the person sees. So it is made with the session, and follows each merge.
    """

    def __init__(self, boot: Boot, session: LiveSession) -> None:
        super().__init__(boot, session)
        self._git = SandboxGit(boot, session, self.merge_environment)
        self._sync = GitSync(boot, session, self._git)

    async def send(self) -> None:
        """Make the copy, or bring it up to date. Raises InvalidRequest."""
        inside = os.path.relpath(self._record.cwd, folder.worktree_of(self._record).path)
        cwd = self._git.copy / inside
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
        worktree = folder.worktree_of(self._record)
        return self._boot.worktrees.merge(worktree, self.merge_environment, self._commit)

    async def settle(self, *, is_late: bool = False) -> None:
        is_unsettled = await self.merge().is_unsettled()
        if is_unsettled and folder.worktree_of(self._record).unfetched:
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
        return await WorktreeFolder.release(self)

    async def _commit(self, hooks: Hooks, order: CommitOrder) -> None:
        async with self._lock:
            await self._sync.send()
            await self._git.commit(hooks, order)
            await self._sync.fetch(is_all=True)

    async def _send(self, runtime: AgentRuntime) -> None:
        try:
            await self.send()
        except SandboxUnavailable:
            raise
        except InvalidRequest as error:
            message = f"the sandbox's copy cannot be prepared: {error}"
            raise FaultError(Fault(stage=Stage.START, message=message)) from None

    def _performer(self, runtime: AgentRuntime) -> Performer:
        return self._git


async def _locate(
    session: LiveSession, runtime: AgentRuntime, operation: operations.LocateFolder
) -> None:
    found = await runtime.call(operation)
    if found.paths is None:
        message = f"on the machine {session.state.record.settings.machine}: {found.problem}"
        raise FaultError(Fault(stage=Stage.FOLDER, message=message))
    if found.paths != session.state.record.there:
        session.apply(folder.located, found.paths)
