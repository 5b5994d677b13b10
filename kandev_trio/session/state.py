"""What a session knows, and what can be told from that alone."""

from collections.abc import Iterable, Mapping
from math import inf
from operator import attrgetter

import attrs

from kandev_trio.protocol import link
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.events import FINAL_TOOL_STATUSES, PermissionRequested, timestamp
from kandev_trio.protocol.info import SessionInfo, TurnInfo
from kandev_trio.protocol.outcome import Outcome, SessionState
from kandev_trio.protocol.packets import Command
from kandev_trio.protocol.records import PromptRecord, Retry, SessionRecord, TurnRecord
from kandev_trio.protocol.values import Json, evolve
from kandev_trio.session import caps
from kandev_trio.session.attention import attention
from kandev_trio.session.chains import expires_at, retry_window

# An idle agent holds CPUs that other jobs wait for.
_IDLE_JOB_SECONDS = 5.0
_OUTLINE = attrgetter("record", "queue", "retry_waits", "active", "agent", "requests", "stalled")


@attrs.frozen(kw_only=True)
class AgentState:
    """The session's execution: its one agent process."""

    execution_id: str
    agent: Agent
    environment: str
    """Whose environment it got: `client`, `daemon`, or only the `machine`'s."""
    runtime: str = ""
    """The id of the runtime that it runs on."""
    host: str | None = None
    job_id: str | None = None
    ready: link.Ready | None = None
    detached: bool = False
    catching_up: bool = False
    """It is attached again, and more of what it did in the gap is still to come."""
    kept: bool = False
    """Its runtime was started by an earlier boot, and ends with its last agent."""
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

    asked: link.Asked
    deny_at: float = inf
    is_held_back: bool = False
    """It came from a gap, and may be over already. Nobody has been called for it yet."""

    @property
    def request(self) -> PermissionRequested:
        return self.asked.request


@attrs.frozen(kw_only=True)
class Active:
    """How far the head of the queue has come, from when it gets its slot."""

    prompt: PromptRecord
    command: str | None = None
    """The set-up or check command that it is at. Meanwhile it needs no agent."""
    judging: bool = False
    """The agent has answered, and its last message is being compared with the output schema."""
    command_runs: bool = False
    command_told: bool = False
    """The journal says that it has started."""
    command_execution: str = ""
    command_runtime: str = ""
    deadline: float = inf
    """When it times out or, once it is interrupted, when its agent has ignored that."""
    cap_deadline: float = inf
    first_in_conversation: bool = False
    """The conversation was empty when its prompt was sent."""
    clears_conversation: bool = False


@attrs.define(kw_only=True)
class State:
    """A session. Only a `Step` assigns to one, and only to its own copy.

    The fields' values are never changed in place, so that a shallow copy is a snapshot.
    Deadlines are on `Context.clock`.
    """

    record: SessionRecord
    last_seq: int = 0
    last_event_at: str | None = None
    quiet_since: float = 0
    """When its latest event came."""
    queue: tuple[TurnRecord, ...] = ()
    """The open turns, in the order in which they run."""
    retry_waits: bool = False
    """The head of the queue is a retry that has not been let go yet."""
    active: Active | None = None
    last_turn: TurnRecord | None = None
    interrupted: tuple[TurnRecord, ...] = ()
    """What `resume` takes up: the last turn of each unfinished chain of the last run, in order."""
    agent: AgentState | None = None
    requests: Mapping[str, Pending] = attrs.field(factory=dict)
    removing: bool = False
    merging: bool = False

    # Where the link to the agent stands.
    frames_stored: int = 0
    commands_sent: int = 0
    unconfirmed: tuple[Command, ...] = ()
    """The commands that agentctl may not have had yet."""

    # What the agent's output has shown. It starts again with each turn.
    open_calls: Mapping[str, str] = attrs.field(factory=dict)
    """The title of each tool call that has no final status yet, by its id."""
    made_progress: bool = False
    """A tool call has completed."""
    stored_bytes: int = 0
    stalled: bool = False

    @property
    def active_turn(self) -> TurnRecord | None:
        """The turn that runs, and to which the agent's output belongs."""
        return self.queue[0] if self.active else None

    @property
    def waiting_retry(self) -> Retry | None:
        """The retry at the head of the queue, until it runs."""
        return self.queue[0].retry if self.queue and not self.active else None

    @property
    def wants_slot(self) -> bool:
        return bool(self.queue) and not self.retry_waits

    @property
    def can_begin_turn(self) -> bool:
        """A retired agent must be gone first: a session never has two."""
        retiring = self.agent is not None and self.agent.stop_reason is not None
        return self.wants_slot and not self.active and not retiring

    @property
    def is_with_agent(self) -> bool:
        """Whether a turn runs and depends on the agent, which it does not during any check."""
        return self.active is not None and self.active.command is None and not self.active.judging

    @property
    def command_to_start(self) -> str | None:
        return self.active.command if self.active and not self.active.command_runs else None

    @property
    def needs_agent(self) -> bool:
        return self.is_with_agent and self.agent is None

    @property
    def can_send_prompt(self) -> bool:
        is_ready = self.agent is not None and self.agent.ready is not None
        return self.is_with_agent and is_ready and not self.queue[0].started

    @property
    def unsent(self) -> tuple[TurnInfo, ...]:
        """The prompts that `resume` would send, and that a new prompt would supersede."""
        return () if self.queue else tuple(t.info for t in self.interrupted if not t.started)

    def open_turn(self, turn_id: str | None) -> TurnRecord | None:
        return next((turn for turn in self.queue if turn.id == turn_id), None)

    def idle_deadline(self, config: Config) -> float:
        """When an agent that has nothing to do is stopped. Never, if it cannot be brought back."""
        agent = self.agent
        if self.active or self.requests or not agent or agent.stop_reason:
            return inf
        if not (agent.ready and agent.is_replaceable):
            return inf
        seconds = config.idle_agent_timeout or inf
        return self.quiet_since + (min(seconds, _IDLE_JOB_SECONDS) if agent.job_id else seconds)

    def retry_expiry(self, config: Config) -> float:
        """When, by the wall clock, it is too late for the retry that waits."""
        retry = self.waiting_retry
        return expires_at(retry, retry_window(self.record, config)) if retry else inf

    def seconds_until_due(self, config: Config, *, clock: float, wall: float) -> float:
        """How long until `time_passed` has something to do."""
        oldest = next(iter(self.requests.values()), None)
        deadline = min(
            min(self.active.deadline, self.active.cap_deadline) if self.active else inf,
            oldest.deny_at if oldest else inf,
            self.agent.abort_at if self.agent else inf,
            self.idle_deadline(config),
        )
        return min(deadline - clock, self.retry_expiry(config) - wall)

    def differs_beyond_output(self, other: "State") -> bool:
        """Whether anything but the journal has changed. Output alone wakes only its readers."""
        return bool(_OUTLINE(self) != _OUTLINE(other))

    def describe(self, config: Config, *, waiting: bool = False) -> SessionInfo:
        """The session as its readers see it. `waiting` says that it waits for a slot."""
        record, retry = self.record, self.waiting_retry
        unfinished = () if self.queue else self.interrupted
        first = next((t.info for t in unfinished if t.info.outcome is not Outcome.COMPLETED), None)
        state = SessionState.RUNNING if self.queue else SessionState.IDLE
        info = SessionInfo(
            id=record.id,
            name=record.name,
            agent=record.agent,
            cwd=record.works_in if record.worktree else record.cwd,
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
            origin=record.worktree.origin if record.worktree else record.former_origin,
            archived=record.archived,
            machine=record.machine,
            link_down=bool(record.machine and self.queue and self.agent and self.agent.detached),
            instructions=record.instructions,
            created_by=record.created_by,
            conversation_id=record.conversation_id,
            agent_options=record.agent_options,
            retry_for=record.retry_for,
            max_cost=record.max_cost,
            max_tokens=record.max_tokens,
            allow=record.allow,
            deny=record.deny,
            retry_at=timestamp(retry.at) if retry else None,
            at_cap=caps.is_reached(record, config),
            cancelled=bool(unfinished) and unfinished[0].run == record.cancelled_run,
            unsent=self.unsent,
            failed_check=next(
                (t.info.reason for t in self.interrupted if t.id == record.failed_check), None
            ),
        )
        need = attention(info)
        return evolve(info, attention=need) if need and not record.archived else info


def still_open(calls: Mapping[str, str], updates: Iterable[Json]) -> dict[str, str]:
    """`State.open_calls` after these `tool.updated` events."""
    after = dict(calls)
    for update in updates:
        if update["status"] in FINAL_TOOL_STATUSES:
            after.pop(update["tool_call_id"], None)
        else:
            after[update["tool_call_id"]] = update["title"]
    return after
