"""A session's task: it runs the turns in order, owns the execution, and observes the shutdown."""

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial

import trio

from kandev_trio.backend.runtime.execution import Executions
from kandev_trio.backend.sessions.session import Session
from kandev_trio.backend.shutdown import AT_ONCE, TURNS, Shutdown
from kandev_trio.backend.storage.store import Store
from kandev_trio.model import link
from kandev_trio.model.agents import Agent
from kandev_trio.model.errors import InvalidRequest
from kandev_trio.model.link import Fault, Phase
from kandev_trio.model.records import SessionRecord
from kandev_trio.model.session import transitions
from kandev_trio.support.tasks import background

log = logging.getLogger(__name__)

Launch = Callable[[SessionRecord], tuple[Agent, Mapping[str, str] | None]]
"""A session's agent, and its client's environment. Raises InvalidRequest for an unknown agent."""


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
        launch: Launch,
        prepare_worktree: Callable[[Session], Awaitable[None]],
        store: Store,
        shutdown: Shutdown,
        idle_agent_timeout: float,
    ) -> None:
        self._session = session
        self._executions = executions
        self._launch = launch
        self._prepare_worktree = prepare_worktree
        self._prepared_for: str | None = None
        self._store = store
        self._shutdown = shutdown
        self._idle_agent_timeout = idle_agent_timeout

    async def run(self, on_idle: Callable[[], None]) -> None:
        """Run while the session has a turn or an agent. `on_idle` is called as that ends."""
        session = self._session
        async with trio.open_nursery() as self._nursery:
            try:
                while session.state.queue or session.execution:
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
        await self._admitted()
        if not (session.state.queue or session.execution):
            return
        if not session.state.can_begin_turn:
            await self._wait()
        elif not self._executions.runtime.is_available:
            session.apply(transitions.runtime_lost)
        elif session.waiting:
            await self._wait()
        elif session.state.record.worktree and self._prepared_for != session.state.queue[0].id:
            await self._prepare_for(session.state.queue[0].id)
        else:
            await self._run_turn()

    async def _prepare_for(self, turn_id: str) -> None:
        """Check the worktree out again if it is not whole. A hook may hang, so a cancel ends it."""
        session = self._session

        async def until_turn_ends(preparing: trio.CancelScope) -> None:
            await session.changes.until(lambda: not session.state.open_turn(turn_id))
            preparing.cancel()

        async with background() as nursery:
            nursery.start_soon(until_turn_ends, nursery.cancel_scope)
            try:
                await self._prepare_worktree(session)
                self._prepared_for = turn_id
            except InvalidRequest as error:
                if session.state.open_turn(turn_id):
                    message = f"the session's worktree cannot be checked out: {error}"
                    session.apply(transitions.fail_turn, Fault(phase=Phase.START, message=message))

    async def _run_turn(self) -> None:
        """Return when the turn at the head of the queue has ended."""
        session = self._session
        try:
            self._begin_turn()
            while turn := session.state.active_turn:
                if session.execution is None:
                    self._begin_turn()
                elif session.state.can_send_prompt:
                    session.apply(transitions.send_prompt, session.repository.prompt_of(turn))
                else:
                    await self._wait()
                await self._admitted()
        except trio.Cancelled:
            await self._stop_turn_for_shutdown()
            raise

    def _begin_turn(self) -> None:
        session, record = self._session, self._session.state.record
        if session.execution:
            session.apply(transitions.begin_turn)
            return
        try:
            agent, env = self._launch(record)
        except InvalidRequest as unknown:
            session.apply(transitions.fail_turn, Fault(phase=Phase.SPAWN, message=str(unknown)))
            return
        execution = self._executions.prepare(agent, record.cwd, env, record)
        whose = "daemon" if env is None else "client"
        session.apply(transitions.agent_starting, execution.id, agent, whose)
        session.execution = execution
        self._shutdown.start_soon(self._nursery, partial(execution.run, self))

    async def _admitted(self) -> None:
        """Return when work may go on: all so far is stored, and no shutdown has begun."""
        await self._store.caught_up()
        if self._shutdown.begun:
            await trio.sleep_forever()  # The flag is set, so the scope's cancel is on its way.

    async def _wait(self) -> None:
        """Wait for a change or a deadline, or act on a deadline that is due."""
        session = self._session
        seconds = session.state.next_deadline(self._idle_agent_timeout) - self._store.clock()
        if seconds <= 0:
            session.apply(transitions.time_passed)
        else:
            with trio.move_on_after(seconds):
                await session.changes.wait()

    async def _stop_turn_for_shutdown(self) -> None:
        """Step 2 of shutdown. The execution is shielded, so the last output is still stored."""
        session = self._session
        try:
            session.apply(transitions.interrupt_for_shutdown)
        except Exception:  # It must not take the place of `Cancelled`. `_wind_down` ends the turn.
            log.exception("internal error in a shutdown", extra=session.log_fields())
            return
        with self._shutdown.until(TURNS):
            await session.changes.until(lambda: not session.state.active_turn)

    async def _wind_down(self) -> None:
        """End every turn that is still open, and then the agent: step 3 of shutdown."""
        session = self._session
        try:
            session.apply(transitions.stop_for_shutdown)
        finally:
            if session.execution:
                await session.execution.stop_for_shutdown()

    async def _contain(self, bug: Exception) -> None:
        session, fault = self._session, link.internal_fault(bug)
        log.error("internal error in a session", exc_info=bug, extra=session.log_fields())
        if execution := session.execution:
            execution.abort(fault)
            await execution.gone.wait()
        else:
            session.apply(transitions.fail_turn, fault)
            await trio.lowlevel.checkpoint()

    # The execution's `Listener`.

    async def ready_for_frame(self) -> None:
        if self._store.has_backlog:
            # Not in a shutdown: the last output must join the backlog before its turn's end does.
            with self._shutdown.until(AT_ONCE):
                await self._store.caught_up()

    def on_frame(self, items: Sequence[link.Message | link.Encoded], size: int) -> None:
        self._session.apply(transitions.agent_reported, items, size)

    def on_gone(self, fault: Fault | None, shutting_down: bool) -> None:
        session = self._session
        try:
            session.apply(transitions.agent_gone, fault, shutting_down=shutting_down)
        except Exception as bug:
            log.exception("internal error at an agent's end", extra=session.log_fields())
            fault = link.internal_fault(bug)
            session.apply(transitions.agent_gone, fault, shutting_down=shutting_down)
        finally:
            session.execution = None
