"""One live session: it applies a transition, commits the result, and only then carries it out."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import orjson

from kandev_trio.protocol import link
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.errors import KandevError
from kandev_trio.protocol.events import Event, Failure, MessageChunk
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.values import evolve
from kandev_trio.runtime.execution import Execution
from kandev_trio.session import effects, transitions
from kandev_trio.session.state import State
from kandev_trio.session.step import Context, Step
from kandev_trio.storage.repository import Repository
from kandev_trio.storage.store import Store
from kandev_trio.support.ending import Ending
from kandev_trio.support.tasks import Changes

log = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")

_CHUNK = MessageChunk.type.encode()


class Owner(Protocol):
    """What a session needs of whoever holds all the sessions."""

    config: Config

    def context(self) -> Context:
        """The world outside the session, as it is now."""

    def schedule(self, session: "Session") -> None:
        """Its state has changed: see to its slot and its task."""

    def announce(self, session: "Session") -> None:
        """That change is committed: tell the clients."""

    def notify(self, session: "Session", event: Event) -> None:
        """Call for a person."""


class Session:
    """`apply` is synchronous, so each change is whole before any other task looks.

    `state` is the newest state, from which the next transition goes on. Readers get `info`, which
    is the newest that is committed. The two differ only while the store is locked, or has failed.
    """

    def __init__(self, state: State, store: Store, repository: Repository, owner: Owner) -> None:
        self.id = state.record.id
        self.state = state
        self.committed = state
        self.repository = repository
        self.execution: Execution | None = None
        self.command: Execution | None = None
        """Its check or set-up command, while that runs."""
        self.waiting = False
        """Its next turn waits for a slot."""
        self.waiting_reason: str | None = None
        """Slurm's, while the active turn waits for its job."""
        self.changes = Changes()
        """Notified when more than its output has changed, and again when that is committed."""
        self._store = store
        self._owner = owner
        self._endings: dict[str, Ending] = {}

    @property
    def info(self) -> SessionInfo:
        info = self.committed.describe(self._owner.config, waiting=self.waiting)
        reason = self.waiting_reason
        return evolve(info, waiting=True, waiting_reason=reason) if reason else info

    @property
    def is_at_rest(self) -> bool:
        """Whether it has no turn and no process, so that it needs no task."""
        return not (self.state.queue or self.execution or self.command)

    @property
    def is_behind(self) -> bool:
        """Whether it has yet to hear what has happened in a gap. Until then it decides nothing."""
        return any(each and each.is_behind for each in (self.execution, self.command))

    @property
    def has_backlog(self) -> bool:
        """Whether it is behind, and what it has missed is on its way."""
        executions = filter(None, (self.execution, self.command))
        return any(each.is_behind and each.runtime.holding for each in executions)

    def apply(
        self, transition: Callable[Concatenate[Step, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Make one transition, and return what it returns. If this raises, nothing has changed."""
        step = Step(self.state, self._owner.context())
        result = transition(step, *args, **kwargs)
        transitions.settle(step)
        is_news = step.state.differs_beyond_output(step.before)
        self.state = step.state
        try:
            with self._store.transaction() as transaction:
                self.repository.save(transaction, step)
                transaction.afterwards(partial(self._publish, step, self.execution, is_news))
        except BaseException:
            self.state = step.before
            raise
        if is_news:
            self._owner.schedule(self)
            self.changes.notify()
        return result

    async def change(
        self, transition: Callable[Concatenate[Step, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """`apply` for a request: return once it is committed, or raise StoreError."""
        result = self.apply(transition, *args, **kwargs)
        await self._store.committed()
        return result

    def wait_for(self, reason: str | None) -> None:
        """Say why its job has not started, or that it no longer waits."""
        if reason != self.waiting_reason:
            self.waiting_reason = reason
            self._owner.announce(self)

    def ending(self, turn_id: str, *, text: bool) -> Ending | None:
        """The end of a turn that is open. With `text`, it collects what is said from now on."""
        if self.committed.open_turn(turn_id) is None:
            return None
        ending = self._endings.setdefault(turn_id, Ending())
        if text and ending.text_after is None:
            ending.text_after = self.committed.last_seq
        return ending

    def close(self, error: KandevError) -> None:
        """The boot is over. Whoever still waits gets the error, and readers see the end."""
        while self._endings:
            self._endings.popitem()[1].fail(error)
        self.changes.notify()
        self.repository.journal.grew.notify()

    def log_fields(self, turn_id: str | None = None) -> dict[str, str | None]:
        return {"session_id": self.id, "turn_id": turn_id}

    def _publish(
        self, step: Step, execution: Execution | None, is_news: bool, committed: bool
    ) -> None:
        """It must not raise: the store may be calling it for a whole backlog of sessions."""
        tasks = [partial(self._carry_out, each, execution, committed) for each in step.effects]
        if committed:
            self.committed = step.state
            if self._endings:
                tasks.insert(0, partial(self._collect_text, step))
        if is_news:
            self.changes.notify()
            tasks.append(partial(self._owner.announce, self))
        for task in tasks:
            try:
                task()
            except Exception as bug:
                log.exception("internal error after a commit", extra=self.log_fields())
                if execution:
                    execution.abort(link.internal_fault(bug))

    def _collect_text(self, step: Step) -> None:
        for batch in step.appended:
            ending = self._endings.get(batch.turn.id) if batch.turn else None
            if ending and ending.text_after is not None:
                chunks = [fields for kind, fields in batch.events if kind == _CHUNK]
                ending.said.hear(map(orjson.loads, chunks))

    def _carry_out(
        self, effect: effects.Effect, execution: Execution | None, committed: bool
    ) -> None:
        match effect:
            # An agent must never act unrecorded. But it can always be told to stop.
            case effects.Send(command, number) if execution:
                if committed or isinstance(command, link.Cancel | link.Stop):
                    execution.send(command, number)
            case effects.Abort(fault) if execution:
                execution.abort(fault)
            case effects.KillCommand() if self.command:
                self.command.abort(None)
            case effects.Notify(event) if committed:
                self._owner.notify(self, event)
            case effects.Started(pid, turn_id):
                log.info("agent started: pid=%d", pid, extra=self.log_fields(turn_id))
            case effects.Classified(error, turn_id):
                log_failure(error, self.state.record.name, self.log_fields(turn_id))
            case effects.Ended():
                self._release_waiters(effect)

    def _release_waiters(self, ended: effects.Ended) -> None:
        turn, about = ended.turn, self.log_fields(ended.turn.id)
        if ending := self._endings.pop(turn.id, None):
            if self._store.failure:
                ending.fail(self._store.failure)
            else:
                ending.finish(turn)
        if ended.suppressed_error:
            log.warning("error completion during shutdown, treating as cancellation", extra=about)
        log.info("turn ended: outcome=%s reason=%s", turn.outcome, turn.reason, extra=about)


def log_failure(
    error: Failure, session_name: str | None, about: Mapping[str, str | None] | None = None
) -> None:
    """Write the line that marks a real failure, and never a shutdown."""
    log.warning(
        "agent failure classified for provider routing "
        "routing_code=%s classifier_rule=%s confidence=%s session=%s",
        *(error.code, error.rule, error.confidence, session_name),
        extra=about,
    )
