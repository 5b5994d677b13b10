"""Writes what one execution reports into its session: one commit for each frame."""

import logging
from collections.abc import Iterable
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, cast

import trio

from kandev_trio.backend.sessions.usage import record_usage
from kandev_trio.backend.storage.journal import Encoded
from kandev_trio.model import link
from kandev_trio.model.events import AgentStarted, PermissionRequested, SessionUpdated
from kandev_trio.model.link import Fault, Phase
from kandev_trio.model.outcome import AGENTCTL_EXITED, BACKEND_SHUTDOWN
from kandev_trio.model.prompts import CONTINUATION

if TYPE_CHECKING:
    from kandev_trio.backend.sessions.session import Session

log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._ledger = session.ledger

    def on_frame(self, items: Iterable[link.Message | Encoded]) -> None:
        session = self._session
        state_changed, session.stalled = session.stalled, False
        for kind, run in groupby(items, type):
            if kind is tuple:
                turn = session.current_turn
                self._ledger.append(cast(list[Encoded], list(run)), turn.record if turn else None)
            else:
                state_changed = True
                for message in run:
                    self._on_message(message)
        if state_changed:
            session.commit()
        else:
            session.services.store.commit()

    def on_gone(self, fault: Fault | None, shutting_down: bool) -> None:
        session, execution = self._session, self._session.execution
        assert execution is not None
        if shutting_down:
            execution.retire(BACKEND_SHUTDOWN)
        session.permissions.cancel_all("agent_stopped")
        if turn := session.current_turn:
            session.end_turn(turn, fault=fault, shutting_down=shutting_down)
        elif fault and not execution.stop_reason:
            session.report_failure(fault, None)
        lost_runtime = fault is not None and fault.phase is Phase.RUNTIME
        cause = AGENTCTL_EXITED if lost_runtime else "agent_exited"
        self._ledger.stop_agent(execution.stop_reason or cause)
        session.execution = None
        session.commit()

    def _on_message(self, message: object) -> None:
        session = self._session
        execution, turn = session.execution, session.current_turn
        assert execution is not None
        record = turn.record if turn else None
        match message:
            case link.Ready():
                execution.ready = message
                if not execution.resumed:
                    self._ledger.record.cost_counter = 0
                started = AgentStarted(
                    execution_id=execution.id,
                    pid=message.pid,
                    resumed=execution.resumed,
                    environment=execution.environment,
                )
                self._ledger.start_agent(started, record)
                log.info("agent started: pid=%d", message.pid, extra=session.log_fields(turn))
            case link.Answered() if turn and turn.started:
                session.end_turn(turn, answer=message.stop_reason, fault=message.fault)
            case link.Asked():
                self._on_asked(message)
            case link.Withdrawn():
                session.permissions.resolve(message.permission_id, None, "agent")
            case link.Stalled() if turn:
                session.stalled = True
                session.notify(self._ledger.emit(message.event, record))
            # Some agents take a title from the latest prompt, which may be our own.
            case link.Titled() if not message.title.startswith(CONTINUATION[:30]):
                self._ledger.record.title = message.title
                self._ledger.emit(SessionUpdated(title=message.title), record)
                self._ledger.save()
            case link.Metered():
                record_usage(self._ledger, record, message)

    def _on_asked(self, asked: link.Asked) -> None:
        session = self._session
        execution, turn = session.execution, session.current_turn
        assert execution is not None
        store = session.services.store

        def reply(permit: link.Permit) -> None:
            # An answer that could not be stored is not sent: the agent would act unrecorded.
            store.after_commit(lambda: None if store.failure else execution.send(permit))

        request = session.permissions.ask(asked, turn.record if turn else None, reply)
        if session.services.shutdown.begun:
            session.permissions.resolve(request.permission_id, None, BACKEND_SHUTDOWN)
        elif turn and turn.record.cancel:
            session.permissions.resolve(request.permission_id, None, "cancel")
        else:
            session.permissions.apply_policy()
        if session.permissions.is_pending(request.permission_id):
            session.notify(request)
            if seconds := session.services.config.permission_timeout:
                session.start_soon(partial(self._deny_after, seconds, request))

    async def _deny_after(self, seconds: float, request: PermissionRequested) -> None:
        session, permissions = self._session, self._session.permissions
        with trio.move_on_after(seconds):
            await session.changes.until(lambda: not permissions.is_pending(request.permission_id))
            return
        if not session.services.shutdown.begun:
            permissions.resolve(request.permission_id, request.option("reject_once"), "timeout")
            session.commit()
