"""One live session: it applies a transition, commits the result, and only then carries it out."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Concatenate, ParamSpec, Protocol, TypeVar

import attrs
import orjson
import trio

from kandev_trio.protocol import link
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.errors import KandevError
from kandev_trio.protocol.events import Event, Failure, MessageChunk
from kandev_trio.protocol.info import SessionInfo, TurnInfo
from kandev_trio.protocol.mcp import McpServer
from kandev_trio.protocol.values import evolve
from kandev_trio.runtime.execution import Execution
from kandev_trio.session import draft as effects
from kandev_trio.session import folder, transitions
from kandev_trio.session.draft import Context, Draft, Effect
from kandev_trio.session.state import FolderUse, State
from kandev_trio.storage.repository import Repository
from kandev_trio.storage.store import Store
from kandev_trio.support.ending import Ending
from kandev_trio.support.tasks import Changes

log = logging.getLogger(__name__)

P = ParamSpec("P")
R = TypeVar("R")
_CHUNK = MessageChunk.type.encode()


@attrs.define(eq=False)
class OpenTurn(Ending):
    """What the tasks know of a turn that has not ended: its `done` event, and its cancel scope."""

    scope: trio.CancelScope = attrs.field(factory=trio.CancelScope)
    on_end: set[Callable[["OpenTurn"], None]] = attrs.field(factory=set)

    def record(self, end: TurnInfo | KandevError) -> None:
        """Put its result where waiters will find it."""
        if isinstance(end, KandevError):
            self.error = end
        else:
            self.turn, self.text, self.final_text = end, self.said.text, self.said.last_message
        while self.on_end:
            self.on_end.pop()(self)


TurnFinisher = Callable[[OpenTurn, TurnInfo | KandevError], None]


class Owner(Protocol):
    """What a session needs of whoever holds all the sessions."""

    config: Config
    finish_turn: TurnFinisher
    wall_clock: Callable[[], float]
    why_closed: KandevError | None

    def context(self) -> Context:
        """The world outside the session, as it is now."""

    def schedule(self, session: "LiveSession") -> None:
        """Its state has changed: see to its slot and its task."""

    def announce(self, session: "LiveSession") -> None:
        """What its readers see has changed: wake them."""

    def notify(self, session: "LiveSession", event: Event) -> None:
        """Call for a person."""


class LiveSession:
    """`apply` is synchronous, so each change is whole before any other task looks, with no lock.

    `state` is the newest state, from which the next transition goes on. Readers get `info`, which
    is the newest that is committed. The two differ only while the store is locked, or has failed.
    """

    def __init__(self, state: State, store: Store, repository: Repository, owner: Owner) -> None:
        self.id = state.record.id
        self.state = state
        self.committed = state
        self.repository = repository
        self.changes = Changes()
        """Notified when more than its output has changed, and again when that is committed."""
        self.has_task = False
        self.execution: Execution | None = None
        """The execution of its agent, from the order to start until it is gone."""
        self.command: Execution | None = None
        """The execution of its check or setup command, while one runs."""
        self.tool_servers: Mapping[str, McpServer] = {}
        """The MCP servers through which its agents call a host program's tools."""
        self.merge_environment: Mapping[str, str] | None = None
        """What the client gave for the merge that it has asked for. It is never stored."""
        self.waiting = False
        """Its next turn waits for a slot."""
        self.waiting_reason: str | None = None
        """Why the active turn's runtime has not started, such as Slurm's `Resources`."""
        self._store = store
        self._owner = owner
        self._open_turns: dict[str, OpenTurn] = {}

    @property
    def info(self) -> SessionInfo:
        wall = self._owner.wall_clock()
        info = self.committed.describe(self._owner.config, wall=wall, waiting=self.waiting)
        reason = self.waiting_reason
        return evolve(info, waiting=True, waiting_reason=reason) if reason else info

    @property
    def executions(self) -> list[Execution]:
        return [each for each in (self.execution, self.command) if each]

    @property
    def is_at_rest(self) -> bool:
        """Whether it has no turn and no process, so that it needs no task."""
        return not (self.state.queue or self.execution or self.command)

    @property
    def is_behind(self) -> bool:
        """Whether its processes have done things that it has yet to hear of."""
        return any(each.is_behind for each in self.executions)

    @property
    def is_catching_up(self) -> bool:
        """Whether it is behind, and what it has missed is on its way."""
        return any(each.is_behind and each.runtime.is_linked for each in self.executions)

    def apply(
        self, transition: Callable[Concatenate[Draft, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Make one transition, and return what it returns. If this raises, nothing has changed."""
        draft = Draft(self.state, self._owner.context())
        result = transition(draft, *args, **kwargs)
        transitions.settle(draft)
        is_news = draft.state.differs_beyond_output(draft.before)
        self.state = draft.state
        try:
            with self._store.transaction() as transaction:
                self.repository.save(transaction, draft)
                transaction.afterwards(partial(self._publish, draft, self.execution, is_news))
        except BaseException:
            self.state = draft.before
            raise
        if is_news:
            self._owner.schedule(self)
            self.changes.notify()
        return result

    async def change(
        self, transition: Callable[Concatenate[Draft, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """`apply` for a request: return once it is committed, or raise StoreError."""
        result = self.apply(transition, *args, **kwargs)
        await self._store.committed()
        return result

    async def until(self, condition: Callable[[], object]) -> None:
        """For a request, which no shutdown cancels: wait, or raise if the boot ends first."""
        await self.changes.until(lambda: condition() or self._owner.why_closed)
        if (error := self._owner.why_closed) and not condition():
            raise type(error)(*error.args)

    @contextmanager
    def occupied(self, use: FolderUse) -> Iterator[None]:
        """Have the session's folder for the block. Raises InvalidRequest if it is not free."""
        self.apply(folder.occupy, use)
        try:
            yield
        finally:
            self.apply(folder.vacate)

    def set_waiting_reason(self, reason: str | None) -> None:
        if reason != self.waiting_reason:
            self.waiting_reason = reason
            self._owner.announce(self)

    def open_turn(self, turn_id: str) -> OpenTurn:
        """For a turn whose end has not been committed. It is made when it is first needed."""
        if turn_id not in self._open_turns:
            self._open_turns[turn_id] = OpenTurn()
        return self._open_turns[turn_id]

    def ending(self, turn_id: str, *, text: bool) -> OpenTurn | None:
        """The end of a turn, if that is open. With `text`, it collects what is said from now on."""
        if self.committed.open_turn(turn_id) is None:
            return None
        turn = self.open_turn(turn_id)
        if text and turn.text_after is None:
            turn.text_after = self.committed.last_seq
        if error := self._owner.why_closed:  # Nobody is left to end it.
            self.close(error)
        return turn

    def close(self, error: KandevError) -> None:
        """The boot is over. Whoever still waits gets the error, and readers see the end."""
        while self._open_turns:
            self._owner.finish_turn(self._open_turns.popitem()[1], error)
        self.changes.notify()
        self.repository.journal.grew.notify()

    def log_fields(self, turn_id: str | None = None) -> dict[str, str | None]:
        return {"session_id": self.id, "turn_id": turn_id}

    def _publish(
        self, draft: Draft, execution: Execution | None, is_news: bool, committed: bool
    ) -> None:
        """Carry out a draft's effects, for the agent that the session had when it was made.

        It must not raise: the store may be calling it for a whole backlog of sessions.
        """
        tasks = [partial(self._carry_out, each, execution, committed) for each in draft.effects]
        if committed:
            self.committed = draft.state
            if self._open_turns:
                tasks.insert(0, partial(self._collect_text, draft))
        if is_news:
            tasks.append(partial(self._owner.announce, self))
        for task in tasks:
            try:
                task()
            except Exception as bug:
                log.exception("internal error after a commit", extra=self.log_fields())
                if execution:
                    execution.abort(link.internal_fault(bug))

    def _collect_text(self, draft: Draft) -> None:
        for batch in draft.appended:
            turn = self._open_turns.get(batch.turn.id) if batch.turn else None
            if turn and turn.text_after is not None:
                chunks = [fields for kind, fields in batch.events if kind == _CHUNK]
                turn.said.hear(map(orjson.loads, chunks))

    def _carry_out(self, effect: Effect, execution: Execution | None, committed: bool) -> None:
        match effect:
            # An agent must never act unrecorded. But it can always be told to stop.
            case effects.Send(command, once_synced=True) if execution and committed:
                execution.send(command.message, command.number, hold=True)
                self._store.after_sync(partial(self._release, execution))
            case effects.Send(command) if execution:
                if committed or isinstance(command.message, link.Cancel | link.Stop):
                    execution.send(command.message, command.number)
            case effects.Abort(fault) if execution:
                execution.abort(fault)
            case effects.KillCommand() if self.command:
                self.command.abort(None)
            case effects.Notify(event) if committed:
                self._owner.notify(self, event)
            case effects.LogStart(pid, turn_id):
                log.info("agent started: pid=%d", pid, extra=self.log_fields(turn_id))
            case effects.LogFailure(error, turn_id):
                log_failure(error, self.state.record.name, self.log_fields(turn_id))
            case effects.FinishTurn(info, suppressed_error):
                if turn := self._open_turns.pop(info.id, None):
                    self._owner.finish_turn(turn, self._store.failure or info)
                about = self.log_fields(info.id)
                if suppressed_error:
                    log.warning(
                        "error completion during shutdown, treating as cancellation", extra=about
                    )
                log.info("turn ended: outcome=%s reason=%s", info.outcome, info.reason, extra=about)

    def _release(self, execution: Execution) -> None:
        if self._store.failure:
            execution.abort(None)
        else:
            execution.release()


def log_failure(
    error: Failure, session_name: str | None, about: Mapping[str, str | None] | None = None
) -> None:
    """Write the line that marks a real failure, and never a shutdown."""
    log.warning(
        "agent failure classified for provider routing "
        "routing_code=%s classifier_rule=%s confidence=%s session=%s",
        error.code,
        error.rule,
        error.confidence,
        session_name,
        extra=about,
    )
