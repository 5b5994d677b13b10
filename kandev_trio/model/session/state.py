"""What a session knows, and what can be told from that alone."""

from collections.abc import Iterable, Mapping
from math import inf

import attrs

from kandev_trio.model import link
from kandev_trio.model.agents import Agent
from kandev_trio.model.attention import attention
from kandev_trio.model.events import FINAL_TOOL_STATUSES, PermissionRequested
from kandev_trio.model.info import SessionInfo, TurnInfo
from kandev_trio.model.outcome import SessionState
from kandev_trio.model.records import SessionRecord, TurnRecord
from kandev_trio.model.values import Json, evolve


@attrs.frozen(kw_only=True)
class AgentState:
    """The session's execution: its one agent process."""

    execution_id: str
    agent: Agent
    environment: str
    """Whose environment it got: `client` or `daemon`."""
    ready: link.Ready | None = None
    stop_reason: str | None = None
    """Set once it is retired: it gets no further turn, and is stopped as soon as it has none."""
    stop_sent: bool = False
    abort_at: float = inf
    """When to stop waiting for it to go by itself."""

    @property
    def is_replaceable(self) -> bool:
        """Whether another process could take its conversation up. None has begun if not ready."""
        return self.ready is None or self.ready.abilities.can_continue


@attrs.frozen(kw_only=True)
class Pending:
    """A permission request that has no answer yet."""

    request: PermissionRequested
    reads_only: tuple[str, ...] | None = None
    deny_at: float = inf


@attrs.define(kw_only=True)
class State:
    """A session. Only a `Step` assigns to one, and only to its own copy.

    The fields' values are never changed in place, so that a shallow copy is a snapshot.
    Deadlines are on the clock of `Context`.
    """

    record: SessionRecord
    last_seq: int = 0
    last_event_at: str | None = None
    queue: tuple[TurnRecord, ...] = ()
    """The open turns, in the order in which they run."""
    last_turn: TurnRecord | None = None
    interrupted: tuple[TurnRecord, ...] = ()
    """The turns of the last run that failed or were stopped, in order."""
    agent: AgentState | None = None
    requests: Mapping[str, Pending] = attrs.field(factory=dict)
    removing: bool = False

    # These describe the head of the queue, and start again with each turn.
    head_is_active: bool = False
    turn_deadline: float = inf
    """When the turn times out or, once it is cancelled, when its agent has ignored that."""
    open_calls: Mapping[str, str] = attrs.field(factory=dict)
    """The title of each tool call that has no final status yet, by its id."""
    stored_bytes: int = 0
    stalled: bool = False
    first_in_conversation: bool = False
    """The conversation was empty when its prompt was sent."""
    clears_conversation: bool = False

    quiet_since: float = 0
    """When its latest event came."""

    @property
    def active_turn(self) -> TurnRecord | None:
        """The turn that has the agent, and to which the agent's output belongs."""
        return self.queue[0] if self.head_is_active else None

    @property
    def can_begin_turn(self) -> bool:
        """A retired agent must be gone first: a session never has two."""
        retiring = self.agent is not None and self.agent.stop_reason is not None
        return bool(self.queue) and not self.head_is_active and not retiring

    @property
    def can_send_prompt(self) -> bool:
        turn = self.active_turn
        return bool(turn and not turn.started and self.agent and self.agent.ready)

    @property
    def unsent(self) -> tuple[TurnInfo, ...]:
        """The prompts that `resume` would send, and that a new prompt would supersede."""
        return () if self.queue else tuple(t.info for t in self.interrupted if not t.started)

    def open_turn(self, turn_id: str | None) -> TurnRecord | None:
        return next((turn for turn in self.queue if turn.id == turn_id), None)

    def idle_deadline(self, idle_agent_timeout: float) -> float:
        """When an agent that has nothing to do is stopped. Never, if it cannot be brought back."""
        agent = self.agent
        if self.head_is_active or self.requests or not agent or agent.stop_reason:
            return inf
        replaceable = agent.ready and agent.ready.abilities.can_continue
        return self.quiet_since + idle_agent_timeout if replaceable and idle_agent_timeout else inf

    def next_deadline(self, idle_agent_timeout: float) -> float:
        """When `time_passed` next has something to do."""
        oldest = next(iter(self.requests.values()), None)
        return min(
            self.turn_deadline,
            oldest.deny_at if oldest else inf,
            self.agent.abort_at if self.agent else inf,
            self.idle_deadline(idle_agent_timeout),
        )

    def differs_beyond_output(self, other: "State") -> bool:
        """Whether anything but the journal has changed. Output alone wakes only its readers."""
        return (self.record, self.queue, self.agent, self.requests, self.stalled) != (
            (other.record, other.queue, other.agent, other.requests, other.stalled)
        )

    def describe(self, *, waiting: bool) -> SessionInfo:
        """The session as its readers see it."""
        record = self.record
        first = self.interrupted[0].info if self.interrupted and not self.queue else None
        state = SessionState.RUNNING if self.queue else SessionState.IDLE
        info = SessionInfo(
            id=record.id,
            name=record.name,
            agent=record.agent,
            cwd=record.cwd,
            state=SessionState(str(first.outcome)) if first else state,
            last_agent_error=first.error if first else None,
            last_turn=self.last_turn.info if self.last_turn else None,
            pending_permissions=tuple(pending.request for pending in self.requests.values()),
            last_seq=self.last_seq,
            usage=record.usage,
            permissions=record.permissions,
            created_at=record.created_at,
            updated_at=self.last_event_at or record.updated_at,
            command=record.command,
            model=record.model,
            mode=record.mode,
            title=record.title,
            open_turns=tuple(turn.id for turn in self.queue),
            stalled=self.stalled,
            missed_permissions=record.missed_permissions,
            waiting=waiting,
            branch=record.worktree.branch if record.worktree else None,
            origin=record.worktree.origin if record.worktree else None,
            conversation_id=record.conversation_id,
            agent_options=record.agent_options,
            unsent=self.unsent,
        )
        need = attention(info)
        return evolve(info, attention=need) if need else info


def still_open(calls: Mapping[str, str], updates: Iterable[Json]) -> dict[str, str]:
    """`State.open_calls` after these `tool.updated` events."""
    after = dict(calls)
    for update in updates:
        if update["status"] in FINAL_TOOL_STATUSES:
            after.pop(update["tool_call_id"], None)
        else:
            after[update["tool_call_id"]] = update["title"]
    return after
