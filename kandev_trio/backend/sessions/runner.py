"""A session's task: it runs the turns in order, owns the execution, and observes the shutdown."""

import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from math import inf

import attrs
import trio

from kandev_trio.backend.sessions import judge
from kandev_trio.backend.sessions.listeners import Listeners
from kandev_trio.backend.sessions.pacer import Pacer
from kandev_trio.backend.sessions.session import Session
from kandev_trio.backend.sessions.visits import Visits
from kandev_trio.protocol import link
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.records import SessionRecord, TurnRecord
from kandev_trio.protocol.values import Json
from kandev_trio.remote.host import HostAgentctl, Unreached
from kandev_trio.runtime.availability import Availability
from kandev_trio.runtime.executions import Executions, Launch
from kandev_trio.session import keeping, transitions
from kandev_trio.storage.store import Store
from kandev_trio.support.shutdown import TURNS, Shutdown
from kandev_trio.support.tasks import background

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0


class Runner:
    """It decides nothing. It waits for what the state says is next, and reports what happens.

    A bug anywhere below it fails this session's turn and sweeps its agent. Only if that cannot be
    recorded either does the exception leave `run`.
    """

    _nursery: trio.Nursery

    def __init__(
        self,
        session: Session,
        executions: Executions,
        availability: Availability,
        launch: Callable[[SessionRecord], Launch],
        visits: Visits,
        prepare_worktree: Callable[[Session], Awaitable[None]],
        store: Store,
        shutdown: Shutdown,
        config: Config,
        pacer: Pacer,
    ) -> None:
        self._session = session
        self._executions = executions
        self._availability = availability
        self._launch = launch
        self._visits = visits
        self._arrived: tuple[str, HostAgentctl] | None = None
        """On a machine: the turn that has been got ready there, and where."""
        self._listeners = Listeners(store, shutdown, visits)
        self._prepare_worktree = prepare_worktree
        self._prepared_for: str | None = None
        self._store = store
        self._shutdown = shutdown
        self._config = config
        self._pacer = pacer

    async def run(self, on_idle: Callable[[], None]) -> None:
        """Run while the session has a turn or an agent. `on_idle` is called as that ends."""
        session = self._session
        async with trio.open_nursery() as self._nursery:
            for inherited, listener in self._listeners.of(session):
                self._shutdown.start_soon(self._nursery, partial(inherited.run, listener))
            try:
                while not session.is_at_rest:
                    try:
                        await self._next()
                    except Exception as bug:
                        await self._contain(bug)
            except BaseException as error:
                if not isinstance(error, trio.Cancelled):
                    self._shutdown.fail(error)
                await self._wind_down()
                raise
            on_idle()  # Here, because leaving the nursery lets other tasks run.

    async def _next(self) -> None:
        session = self._session
        if session.state.active:
            with self._visits.staying(session):
                return await self._run_turn()
        await self._admitted()
        state = session.state
        if session.is_at_rest:
            return None
        if state.queue and not (self._availability.runtime.available or state.record.machine):
            session.apply(transitions.runtime_lost)
        elif self._seconds_until_due() <= 0:
            session.apply(transitions.time_passed)
        elif state.retry_waits:
            await self._wait_for_retry()
        elif session.waiting or session.command or not state.can_begin_turn:
            await self._wait()
        elif session.state.record.worktree and self._prepared_for != session.state.queue[0].id:
            await self._prepare_for(session.state.queue[0].id)
        else:
            session.apply(transitions.begin_turn, session.repository.prompt_of(state.queue[0]))

    async def _prepare_for(self, turn_id: str) -> None:
        """Check the worktree out again if it is not whole. A hook may hang, so a cancel ends it."""
        try:
            async with self._until_end_of(turn_id):
                await self._prepare_worktree(self._session)
                self._prepared_for = turn_id
        except InvalidRequest as error:
            message = f"the session's worktree cannot be checked out: {error}"
            self._fail(turn_id, Fault(stage=Stage.START, message=message))

    async def _judge_output(self, turn: TurnRecord, schema: Json) -> None:
        session = self._session
        journal = session.repository.journal
        with trio.move_on_after(max(0, self._seconds_until_due())):
            async with self._until_end_of(turn.id):
                said = await journal.said_in(turn, journal.last_seq)
                problem = await judge.problem_with(said.last_message, schema)
                session.apply(transitions.output_judged, turn.id, problem)

    async def _arrive(self) -> None:
        """Reach the session's machine. That is part of the turn, so a failure can be retried."""
        session, turn_id = self._session, self._session.state.queue[0].id
        try:
            async with self._until_end_of(turn_id):
                self._arrived = turn_id, await self._visits.arrive(session)
        except Unreached as unreached:
            self._fail(turn_id, unreached.fault)
        except InvalidRequest as error:
            message = f"on the machine {session.state.record.machine}: {error}"
            self._fail(turn_id, Fault(stage=Stage.START, message=message))

    @asynccontextmanager
    async def _until_end_of(self, turn_id: str) -> AsyncIterator[None]:
        session = self._session

        async def watch(scope: trio.CancelScope) -> None:
            await session.changes.until(lambda: not session.state.open_turn(turn_id))
            scope.cancel()

        async with background() as nursery:
            nursery.start_soon(watch, nursery.cancel_scope)
            yield

    def _fail(self, turn_id: str, fault: Fault) -> None:
        if self._session.state.open_turn(turn_id):
            self._session.apply(transitions.fail_turn, fault)

    @property
    def _way(self) -> HostAgentctl | None:
        """To where the active turn is ready to run, if that is on a machine and still in reach."""
        turn_id, way = self._arrived or (None, None)
        is_ready = way and way.is_usable and turn_id == self._session.state.queue[0].id
        return way if is_ready else None

    async def _wait_for_retry(self) -> None:
        session = self._session
        record, turn = session.state.record, session.state.queue[0]
        assert turn.retry is not None
        seconds = turn.retry.at - time.time()
        if seconds <= 0:
            seconds = self._pacer.seconds_to_wait(session.id, turn.number, record.agent_identity)
        if seconds <= 0:
            session.apply(transitions.let_retry_go)
        else:  # Look often: Trio's clock stands still while a laptop sleeps.
            await self._wait(at_most=min(seconds, _LOOK_SECONDS))

    async def _run_turn(self) -> None:
        """Return when the active turn has ended."""
        session = self._session
        try:
            await self._admitted()
            while session.state.active:
                state = session.state
                needs_process = state.needs_agent or state.command_to_start
                if (
                    state.record.machine
                    and (needs_process or state.can_send_prompt)
                    and not self._way
                ):
                    await self._arrive()
                elif needs_process:
                    self._launch_process()
                elif state.can_send_prompt:
                    session.apply(transitions.send_prompt)
                elif self._seconds_until_due() <= 0:
                    session.apply(transitions.time_passed)
                elif state.active and state.active.judging:
                    await self._judge_output(state.queue[0], state.active.prompt.output)
                else:
                    await self._wait()
                await self._admitted()
        except trio.Cancelled:
            if not self._shutdown.keeping:
                await self._stop_turn_for_shutdown()
            raise

    def _launch_process(self) -> None:
        """Start the agent, or the command that the turn is at, in the agent's environment."""
        session, record = self._session, self._session.state.record
        try:
            launch = self._launch(record)
        except InvalidRequest as unknown:
            session.apply(transitions.fail_turn, Fault(stage=Stage.SPAWN, message=str(unknown)))
            return
        host = job_id = None
        if way := self._way:
            host, job_id = way.record.host, way.record.job_id
            launch = attrs.evolve(launch, runtime=way.runtime, pass_env=way.record.config.pass_env)
        if command := session.state.command_to_start:
            seconds = self._config.check_timeout
            execution = self._executions.prepare_command(launch, command, seconds, record)
            session.apply(transitions.command_starting, execution.id, execution.runtime.id)
            session.command = execution
        else:
            execution = self._executions.prepare(launch, record.works_in, record)
            session.apply(
                transitions.agent_starting,
                *(execution.id, launch.agent, launch.whose_environment),
                *(execution.runtime.id, host, job_id),
            )
            session.execution = execution
            if record.has_tools and not launch.servers:
                session.apply(transitions.tools_missing)
        listener = self._listeners.to(session, execution)
        self._shutdown.start_soon(self._nursery, partial(execution.run, listener))

    async def _admitted(self) -> None:
        """Return when work may go on: all so far is heard and stored, and no shutdown has begun."""
        session = self._session
        while session.is_behind or self._store.has_backlog:
            await session.changes.until(lambda: not session.is_behind)
            await self._store.caught_up()
        if self._shutdown.begun:
            await trio.sleep_forever()  # The flag is set, so the scope's cancel is on its way.

    def _seconds_until_due(self) -> float:
        clock, wall = self._store.clock(), time.time()
        return self._session.state.seconds_until_due(self._config, clock=clock, wall=wall)

    async def _wait(self, at_most: float = inf) -> None:
        """Wait for a change, or for the next deadline."""
        with trio.move_on_after(max(0, min(at_most, self._seconds_until_due()))):
            await self._session.changes.wait()

    async def _stop_turn_for_shutdown(self) -> None:
        """Step 2 of shutdown. The execution is shielded, so the last output is still stored."""
        session = self._session
        with self._shutdown.until(TURNS):  # It may have ended in a gap, before the shutdown.
            await session.changes.until(lambda: not session.has_backlog)
        try:
            session.apply(transitions.interrupt_for_shutdown)
        except Exception:  # It must not take the place of `Cancelled`. `_wind_down` ends the turn.
            log.exception("internal error in a shutdown", extra=session.log_fields())
            return
        if session.execution and session.execution.runtime.holding:
            with self._shutdown.until(TURNS):
                await session.changes.until(lambda: not session.state.active_turn)

    async def _wind_down(self) -> None:
        """End every turn that is still open, and then the agent: step 3 of shutdown."""
        session = self._session
        try:
            session.apply(
                keeping.detach if self._shutdown.keeping else transitions.stop_for_shutdown
            )
        finally:
            if session.command:
                session.command.abandon()
            if session.execution:
                await session.execution.stop_for_shutdown()

    async def _contain(self, bug: Exception) -> None:
        session, fault = self._session, link.internal_fault(bug)
        log.error("internal error in a session", exc_info=bug, extra=session.log_fields())
        if execution := session.command or session.execution:
            execution.abort(fault)
            await execution.gone.wait()
        if not execution or session.state.command_to_start:
            session.apply(transitions.fail_turn, fault)
            await trio.lowlevel.checkpoint()
