"""What sessions do on their machines, apart from running there: arrive, fetch work, clear out."""

import shlex
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from weakref import WeakValueDictionary

import attrs
import trio

from kandev_trio.backend.environments import Environments
from kandev_trio.backend.sessions import carrying
from kandev_trio.backend.sessions.folders import prepare_worktree
from kandev_trio.backend.sessions.session import Session
from kandev_trio.protocol import operations
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.remote import commands
from kandev_trio.remote.host import HostAgentctl, Unreached
from kandev_trio.remote.machines import Machines, Need
from kandev_trio.runtime.runtime import LinkDown, Runtime
from kandev_trio.session import folder, machine
from kandev_trio.session.state import State
from kandev_trio.support.shutdown import Shutdown
from kandev_trio.support.tasks import background
from kandev_trio.workspace.mirror import Mirror
from kandev_trio.workspace.worktrees import Worktrees

_REQUEST_SECONDS = 12
_LOOK_SECONDS = 1
_HURRIED_SECONDS = 5
# Each begins anew, so a link that cannot carry the repository would never let one end.
_MOST_ARRIVALS = 4


@attrs.frozen
class Visit:
    """How a request's visit went."""

    warning: str | None = None
    """Why the mirror may lack some work."""
    problem: Exception | None = None
    """Why the machine was not reached."""


class Visits:
    """One session's work is carried by one task at a time."""

    def __init__(
        self,
        machines: Machines,
        worktrees: Worktrees,
        environments: Environments,
        shutdown: Shutdown,
    ) -> None:
        self._shutdown = shutdown
        self._machines = machines
        self._worktrees = worktrees
        self._environments = environments
        self._locks: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()

    @contextmanager
    def staying(self, session: Session) -> Iterator[None]:
        """Keep the session's runtime for the block, if it is on a machine."""
        if session.state.record.machine is None:
            yield
            return
        with self._machines.needing(self._need(session)):
            yield

    async def arrive(self, session: Session) -> HostAgentctl:
        """Get ready for the active turn, while `staying`. Raises Unreached or InvalidRequest."""
        for _ in range(_MOST_ARRIVALS):
            with suppress(LinkDown):
                way = await self._reach_for_turn(session)
                if not (session.execution and session.state.queue[0].started):
                    await self._prepare_folder(session, way.runtime)
                return way
        raise Unreached(
            commands.unreachable(self._need(session).machine, "the link keeps breaking")
        )

    async def fetch_result(self, session: Session, runtime: Runtime) -> None:
        """Something has ended on that runtime. Bring its work back, if a link is up for it."""
        worktree = session.state.record.worktree
        other = self._machines.at_hand(self._need(session))
        via = runtime if runtime.holding or not other else other.runtime
        if worktree and worktree.unfetched and via.holding:
            try:
                with self.staying(session):
                    async with _hurried(session, lambda: _is_being_stopped(session.state)):
                        await self._fetch(session, via, is_all=True)
            except LinkDown:
                pass  # The journal tells of that.
            except InvalidRequest as problem:
                session.apply(machine.fetch_failed, str(problem))

    async def catch_up(
        self, session: Session, *, insist: bool = False, hurry: bool = False
    ) -> Visit:
        """Bring the mirror up to date, for a request that reads it.

        Unless it is to `insist`, it starts no runtime if nothing has run since the last fetch.
        With `hurry`, the work is being given up anyway.
        """
        record = session.state.record
        if not (record.worktree and record.last_runtime):
            return Visit()
        may_lack = f"newer work on the machine {record.machine} may be missing"
        if insist or record.worktree.unfetched or self._at_hand(session):
            try:
                async with self._visiting(session) as runtime, _hurried(session, lambda: hurry):
                    await self._fetch(session, runtime, is_all=not session.state.active)
            except Unreached as problem:
                warning = f"{may_lack}: {problem}" if record.worktree.unfetched else None
                return Visit(warning, problem)
            except InvalidRequest as problem:
                return Visit(f"{may_lack}: {problem}")
        return Visit()

    async def clear_out(self, session: Session, last: Visit) -> str | None:
        """Delete the session's copy. Return what had to be left, if anything."""
        record, problem = session.state.record, last.problem
        if not (record.worktree and record.last_runtime):
            return None
        name = carrying.copy_name(record)
        if problem is None:
            try:
                async with self._visiting(session) as runtime:
                    await self._sweep_earlier(session, runtime)
                    await runtime.ask(operations.RemoveCopy(copy=name))
                return None
            except (Unreached, InvalidRequest) as error:
                problem = error
        home = record.there.home if record.there else "FOLDER"
        path = shlex.quote(f"{home}/worktrees/{name}")
        return f"{path} is left on the machine {record.machine}, so delete it there: {problem}"

    def agent_may_work_until(self, session: Session) -> float | None:
        record = session.state.record
        return self._machines.ends_by(record.last_runtime) if record.left_working else None

    async def _reach_for_turn(self, session: Session) -> HostAgentctl:
        """That of its agent, if it has one. A session never has two, so any earlier one ends."""
        machines, need = self._machines, self._need(session)
        while execution := session.execution:
            if (way := machines.way_to(execution.runtime.id)) and way.runtime.holding:
                return way
            await session.changes.wait()
        if last := session.state.record.last_runtime:
            await machines.outlive_jobs(need, last, session.wait_for)
        way = await machines.reach(need, session.wait_for)
        if last and not need.session:
            await self._outwait_other_host(last, way)
        await self._sweep_earlier(session, way.runtime)
        session.apply(machine.reached, way.runtime.id)
        return way

    async def _outwait_other_host(self, last: str, way: HostAgentctl) -> None:
        """The machine's name may lead to another host by now, from where no sweep reaches."""
        earlier = self._machines.record_of(last)
        if earlier and earlier.host != way.record.host:
            while (seconds := self._machines.certainly_ended_in(last)) > 0:  # noqa: ASYNC110
                await trio.sleep(min(seconds, _LOOK_SECONDS))

    async def _sweep_earlier(self, session: Session, runtime: Runtime) -> None:
        if earlier := self._machines.record_of(session.state.record.last_runtime):
            await runtime.ask(operations.Sweep(tag=f"{earlier.tag}/{session.id}"))

    async def _prepare_folder(self, session: Session, runtime: Runtime) -> None:
        if session.state.record.worktree:
            async with self._lock(session):
                if not await carrying.make_copy(session, runtime, self._mirror(session)):
                    await self._send(session, runtime)
        record = session.state.record
        if (there := await runtime.ask(carrying.folder_operation(record))) != record.there:
            session.apply(machine.found, there)

    async def _send(self, session: Session, runtime: Runtime) -> None:
        if folder.worktree_of(session.state.record).unfetched:
            await carrying.fetch(
                session, runtime, self._mirror(session), self._shutdown, is_all=True
            )
        await carrying.send(session, runtime, self._mirror(session))

    async def _fetch(self, session: Session, runtime: Runtime, *, is_all: bool) -> None:
        async with self._lock(session):
            await prepare_worktree(self._worktrees, self._environments, session)  # It may be gone.
            await carrying.fetch(
                session, runtime, self._mirror(session), self._shutdown, is_all=is_all
            )

    @asynccontextmanager
    async def _visiting(self, session: Session) -> AsyncIterator[Runtime]:
        """For a person who waits, so it gives up soon. Raises Unreached."""
        need = self._need(session)
        with self._machines.needing(need):
            runtime = self._at_hand(session)
            runtime = runtime or (await self._machines.reach_soon(need, _REQUEST_SECONDS)).runtime
            try:
                yield runtime
            except LinkDown:
                raise Unreached(commands.unreachable(need.machine, "the link broke")) from None

    def _at_hand(self, session: Session) -> Runtime | None:
        if session.execution and session.execution.runtime.holding:
            return session.execution.runtime
        way = self._machines.at_hand(self._need(session))
        return way.runtime if way else None

    def _need(self, session: Session) -> Need:
        assert session.state.record.machine is not None
        return self._machines.need_of(session.state.record.machine, session.id)

    def _mirror(self, session: Session) -> Mirror:
        worktree = folder.worktree_of(session.state.record)
        return self._worktrees.mirror(worktree, self._environments.of(session.id))

    def _lock(self, session: Session) -> trio.Lock:
        return self._locks.setdefault(session.id, trio.Lock())


def _is_being_stopped(state: State) -> bool:
    return state.removing or bool(state.active_turn and state.active_turn.cancel)


@asynccontextmanager
async def _hurried(session: Session, is_in_a_hurry: Callable[[], bool]) -> AsyncIterator[None]:
    """Once that is true, the block has only a moment more. Then it raises InvalidRequest."""

    async def watch() -> None:
        await session.changes.until(is_in_a_hurry)
        scope.relative_deadline = _HURRIED_SECONDS

    async with background() as nursery:
        with trio.CancelScope() as scope:
            nursery.start_soon(watch)
            yield
    if scope.cancelled_caught:
        raise InvalidRequest(f"it has not come in {_HURRIED_SECONDS} s")
