"""One session: it runs its turns in order, and holds at most one execution."""

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from math import inf

import trio

from kandev_trio.backend.agents import Agent
from kandev_trio.backend.classifier import CODES, classify
from kandev_trio.backend.runtime.execution import Execution
from kandev_trio.backend.services import Services
from kandev_trio.backend.sessions.permissions import Permissions
from kandev_trio.backend.sessions.recorder import Recorder
from kandev_trio.backend.sessions.turn import Turn
from kandev_trio.backend.storage.repository import Ledger
from kandev_trio.model.errors import InvalidRequest, StoreError
from kandev_trio.model.events import AgentFailed, Event, Failure
from kandev_trio.model.info import SessionInfo
from kandev_trio.model.link import Fault, Phase
from kandev_trio.model.outcome import (
    AGENTCTL_EXITED,
    BACKEND_SHUTDOWN,
    EARLIER_TURN_FAILED,
    Facts,
    Outcome,
    decide,
    session_state,
)
from kandev_trio.model.records import PromptRecord
from kandev_trio.support.tasks import Changes

log = logging.getLogger(__name__)

# Faults that we infer, because agentctl was not there to report them.
_UNREPORTED = (Phase.LINK, Phase.RUNTIME)


class Session:
    """Its methods are synchronous, so each change is whole before any other task looks."""

    def __init__(self, services: Services, ledger: Ledger) -> None:
        self.id = ledger.record.id
        self.services = services
        self.ledger = ledger
        self.permissions = Permissions(ledger, services.home.path)
        self.queue: list[Turn] = []
        self.execution: Execution | None = None
        self.stalled = False
        self.being_removed = False
        self.changes = Changes()
        self._has_task = False
        self._nursery: trio.Nursery | None = None

    @property
    def info(self) -> SessionInfo:
        record, last = self.ledger.record, self.ledger.last_turn
        broke = None if self.queue or not self.ledger.broken else self.ledger.broken[0].info
        return SessionInfo(
            id=record.id,
            name=record.name,
            agent=record.agent,
            cwd=record.cwd,
            state=session_state(busy=bool(self.queue), broke_off=broke.outcome if broke else None),
            last_agent_error=broke.error if broke else None,
            last_turn=last.info if last else None,
            pending_permissions=self.permissions.pending,
            last_seq=self.ledger.journal.last_seq,
            usage=record.usage,
            permissions=record.permissions,
            created_at=record.created_at,
            updated_at=self.ledger.journal.last_at or record.updated_at,
            command=record.command,
            model=record.model,
            mode=record.mode,
            title=record.title,
            open_turns=tuple(turn.record.info.id for turn in self.queue),
            stalled=self.stalled,
            missed_permissions=record.missed_permissions,
            waiting=self.services.slots.is_waiting(self.id),
            branch=record.worktree.branch if record.worktree else None,
            origin=record.worktree.origin if record.worktree else None,
        )

    @property
    def current_turn(self) -> Turn | None:
        """The turn to which the agent's output belongs."""
        return self.queue[0] if self.queue and self.queue[0].execution else None

    def commit(self) -> None:
        self.services.store.commit()
        head = self.queue[0].record.number if self.queue else None
        self.services.slots.claim(self.id, head, self._changed)
        self._changed()

    def _changed(self) -> None:
        self.changes.notify()
        self.services.announce(self.id)

    def notify(self, event: Event) -> None:
        """Call for a person, once the event is stored."""
        store, notifier, name = self.services.store, self.services.notifier, self.ledger.record.name
        store.after_commit(
            lambda: None if store.failure else notifier.post(event, session_name=name)
        )

    def log_fields(self, turn: Turn | None) -> dict[str, str | None]:
        return {"session_id": self.id, "turn_id": turn.record.info.id if turn else None}

    def check_kept(self) -> None:
        if self.being_removed:
            raise InvalidRequest(f"{self.ledger.record.name} is being removed")

    def keep_environment(self, env: Mapping[str, str] | None) -> None:
        if env is not None:
            self.services.environments[self.id] = env

    def start_soon(self, task: Callable[[], Awaitable[None]]) -> None:
        """Run a task beside the session's own, which must be running."""
        assert self._nursery is not None
        self.services.shutdown.start_soon(self._nursery, task)

    def enqueue(self, prompts: Sequence[PromptRecord], nursery: trio.Nursery) -> list[Turn]:
        for prompt in prompts:
            number = next(self.services.turn_numbers)
            record = self.ledger.queue_turn(number, prompt, new_run=not self.queue)
            self.queue.append(Turn(self, record))
        self.commit()
        if not self._has_task:
            self._has_task = True
            self.services.shutdown.start_soon(nursery, self._run)
        return self.queue[-len(prompts) :]

    def cancel(self, turn_id: str | None) -> None:
        named = [turn for turn in self.queue if turn.record.info.id == turn_id]
        whole_queue = turn_id is None or named == self.queue[:1]
        for turn in list(self.queue) if whole_queue else named:
            turn.cancel("user")
        if turn_id is None:
            self.permissions.cancel_all("cancel")
        self.commit()

    def cancel_resumption(self) -> None:
        """A cancel came too late to end its turns. They still must not come back unasked."""
        if self.ledger.last_turn and (self.queue or self.ledger.broken):
            self.ledger.record.cancelled_run = self.ledger.last_turn.run
            self.ledger.save()
            self.commit()

    def retire_execution(self, reason: str) -> None:
        """The next turn gets a new agent process."""
        if self.execution:
            self.execution.retire(reason)
            self.changes.notify()

    async def stop_agent(self, reason: str) -> None:
        self.retire_execution(reason)
        await self.changes.until(lambda: not (self.queue or self.execution))

    async def _run(self) -> None:
        """The session's task. It exists only while there is a turn or an agent to look after."""
        shutdown = self.services.shutdown
        async with trio.open_nursery() as self._nursery:
            try:
                while self.queue or self.execution:
                    await self._step()
                self._has_task = False
            except Exception as bug:
                shutdown.fail(bug)
                await self._wind_down()
            except trio.Cancelled:
                await self._wind_down()
                raise

    async def _step(self) -> None:
        if self.services.shutdown.begun:
            await trio.sleep_forever()  # The flag is set, so the scope's cancel is on its way.
        elif self.execution and self.execution.stop_reason:
            await self.execution.stop()
        elif self.queue and not self.services.availability.runtime.available:
            self._end_queue(Facts(left_unsent_by=AGENTCTL_EXITED))
            self.commit()
        elif self.queue and not self.services.slots.is_waiting(self.id):
            await self.queue[0].run()
        else:
            await self._rest()

    async def _rest(self) -> None:
        """Wait for a change. An agent that stays idle is stopped, if it can be brought back."""
        ready = self.execution.ready if self.execution else None
        may_stop = ready and ready.abilities.can_continue and not self.permissions.pending
        seq = self.ledger.journal.next_seq
        with trio.move_on_after((may_stop and self.services.config.idle_agent_timeout) or inf):
            await self.changes.wait()
            return
        if seq == self.ledger.journal.next_seq:  # Or it is still at work, outside a turn.
            self.retire_execution("idle")

    async def _wind_down(self) -> None:
        """Queued turns end too, so that no waiter hangs. Then step 3 of shutdown."""
        try:
            while self.queue:
                self.end_turn(self.queue[0])
            self.permissions.cancel_all(BACKEND_SHUTDOWN)
            self.commit()
        finally:
            if self.execution:
                await self.execution.stop_for_shutdown()

    def execution_for(self, turn: Turn) -> Execution | None:
        """The live execution, or a new one. None if the turn has failed for want of an agent."""
        if self.execution is None:
            try:
                agent = self._agent()
            except InvalidRequest as unknown:
                self.end_turn(turn, fault=Fault(phase=Phase.SPAWN, message=str(unknown)))
                self.commit()
                return None
            env = self.services.environments.get(self.id)
            self.execution = Execution(
                self.services, agent, self.ledger.record, env, Recorder(self)
            )
            self.start_soon(self.execution.run)
        return self.execution

    def _agent(self) -> Agent:
        record = self.ledger.record
        if record.command:
            return Agent(name=record.agent, command=record.command)
        return self.services.agents.named(record.agent)

    def end_turn(
        self,
        turn: Turn,
        *,
        answer: str | None = None,
        fault: Fault | None = None,
        shutting_down: bool | None = None,
    ) -> None:
        """The gate: every route to a turn's end comes through here. The caller commits."""
        if turn.ended:
            return
        runtime_lost = fault is not None and fault.phase is Phase.RUNTIME
        facts = Facts(
            answer=answer,
            cancel=turn.record.cancel,
            shutting_down=self.services.shutdown.begun if shutting_down is None else shutting_down,
            left_unsent_by=AGENTCTL_EXITED if runtime_lost and not turn.started else None,
        )
        outcome, reason = decide(facts)
        if turn.started and not answer and (not fault or fault.phase in _UNREPORTED):
            self.ledger.close_tool_calls(turn.record)
        self.permissions.cancel_those_of(turn.record, "turn_ended")
        if turn.execution and not turn.execution.ready and not fault:
            turn.execution.retire(reason or "")
        if reason is not None:
            if fault and reason == BACKEND_SHUTDOWN:
                log.warning(
                    "error completion during shutdown, treating as cancellation",
                    extra=self.log_fields(turn),
                )
            self._record_end(turn, outcome, reason)
            return
        assert fault is not None, "a turn cannot fail without a cause"
        error = self.report_failure(fault, turn)
        self._record_end(turn, outcome, error.code, error)
        self._end_queue(
            Facts(left_unsent_by=AGENTCTL_EXITED if runtime_lost else EARLIER_TURN_FAILED)
        )

    def report_failure(self, fault: Fault, turn: Turn | None) -> Failure:
        """Only a real failure comes here: it runs the classifier and publishes `agent.failed`."""
        execution, record = self.execution, self.ledger.record
        agent = execution.agent if execution else Agent(name=record.agent, command=())
        error = classify(fault, agent, record.name, self.log_fields(turn))
        if execution:
            failed = AgentFailed(execution_id=execution.id, error=error)
            self.ledger.emit(failed, turn.record if turn else None)
            if not CODES[error.code].keeps_agent:
                execution.retire(error.code)
        return error

    def _end_queue(self, facts: Facts) -> None:
        outcome, reason = decide(facts)
        assert reason is not None
        while self.queue:
            self._record_end(self.queue[0], outcome, reason)

    def _record_end(
        self, turn: Turn, outcome: Outcome, reason: str, error: Failure | None = None
    ) -> None:
        if turn is self.current_turn:
            self.stalled = False
        self.queue.remove(turn)
        self.notify(self.ledger.end_turn(turn.record, outcome, reason, error))
        self.services.store.after_commit(partial(self._release_waiters, turn))
        log.info("turn ended: outcome=%s reason=%s", outcome, reason, extra=self.log_fields(turn))

    def _release_waiters(self, turn: Turn) -> None:
        try:
            self.services.store.check()
            if turn.keeps_text:
                turn.ending.text = self.ledger.text_of(turn.record)
            turn.ending.turn = turn.record.info
        except StoreError as error:
            turn.ending.error = error
        turn.ending.done.set()
