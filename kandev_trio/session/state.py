"""What a session knows, and what can be told from that alone.

A session has a queue of turns, and at most one agent process. The head of the queue is *active*
once it has a slot, and then goes through these phases. It can end in any of them.

    Preparing -> [SettingUp] -> Starting -> Prompted -> [Judging] -> [Guarding] -> [Checking]

A merge has phases of its own: see `session.merges`.

Phases are data, not places in a coroutine, because a kept turn goes on from the store in another
process. All deadlines here are on `Context.clock`.
"""

from collections.abc import Iterable, Mapping
from enum import StrEnum, auto
from math import inf
from operator import attrgetter

import attrs

from kandev_trio.agents.presets import recognise
from kandev_trio.protocol import link
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.events import (
    FINAL_TOOL_STATUSES,
    CheckEnded,
    PermissionRequested,
    timestamp,
)
from kandev_trio.protocol.info import SessionInfo, TurnInfo
from kandev_trio.protocol.merges import MergePlan
from kandev_trio.protocol.outcome import BROKEN_OFF, Reason, SessionState
from kandev_trio.protocol.packets import Command
from kandev_trio.protocol.records import (
    Placement,
    PromptRecord,
    Retry,
    SessionRecord,
    TurnKind,
    TurnRecord,
)
from kandev_trio.protocol.values import Json, evolve, value
from kandev_trio.session import advice, caps, chains, work
from kandev_trio.session.attention import attention, is_ready_to_merge, merge_warning

# An idle agent in a Slurm job holds CPUs that other jobs wait for.
_IDLE_JOB_SECONDS = 5.0


@value
class Preparing:
    """Its runtime is being reached, and its folder made ready."""


@value
class CommandProcess:
    """The execution that runs a setup command or a check."""

    execution_id: str
    runtime: str


@value
class AtCommand:
    """The base of the phases in which a shell command runs, and the turn needs no agent."""

    command: str
    process: CommandProcess | None = None
    is_announced: bool = False
    """The journal has its start. If a reload lost the order, it is started again in silence."""


@value
class SettingUp(AtCommand):
    """The setup command of a new worktree runs."""


@value
class Starting:
    """It waits for an agent that is ready for the prompt."""


@value
class Prompted:
    """The prompt may have reached the agent, so it is never sent again."""

    is_first_in_conversation: bool = False
    clears_conversation: bool = False
    """It is a prompt such as `/clear`, after which the conversation's id loads the wrong one."""
    cap_deadline: float = inf
    """At a cap: until when the agent may still answer."""
    reports_past_cap: int = 0
    """How often it has since reported more spending."""
    has_instructions: bool = False
    """The session's instructions went with the prompt."""
    stuck: link.Fault | None = None
    """We have given up on the agent. Whatever it answers now, the turn fails with this."""


@value
class Judging:
    """The agent has answered, and its last message is being compared with the output schema."""


@value
class Checking(AtCommand):
    """The agent's part is done, and the `until` command runs."""


@value
class Guarding:
    """The protected files are being compared, before the `until` command may run."""


@value
class Merging:
    """The target is being brought into the session's folder, and its next commit made."""


@value
class CheckingMerge(Checking):
    """The session's check runs on the merged files."""

    plan: MergePlan


@value
class Landing:
    """What the check has written is undone, and unless it has failed, the target is moved."""

    plan: MergePlan
    failed_check: CheckEnded | None = None


Phase = (
    Preparing
    | SettingUp
    | Starting
    | Prompted
    | Judging
    | Guarding
    | Checking
    | Merging
    | CheckingMerge
    | Landing
)


@value
class Active:
    """How far the head of the queue has come."""

    prompt: PromptRecord
    phase: Phase
    deadline: float = inf
    """When it times out or, once it is interrupted, when its agent has ignored that."""


class Contact(StrEnum):
    """Whether we hear an agent."""

    LIVE = auto()
    DETACHED = auto()
    CATCHING_UP = auto()
    """It is attached again, and more of what it did meanwhile is still to come."""


@value
class AgentState:
    """The session's one agent process."""

    execution_id: str
    agent: Agent
    placement: Placement
    ready: link.Ready | None = None
    contact: Contact = Contact.LIVE
    kept: bool = False
    """Its runtime was started by an earlier boot, and ends with its last agent."""
    stop_reason: str | None = None
    """Set once it is *retired*: it gets no further turn, and is stopped as soon as it has none."""
    stop_sent: bool = False
    abort_at: float = inf
    """When to stop waiting for it to exit by itself."""
    max_cost: float = 0
    """The session's cap as it started."""

    @property
    def own_cap(self) -> float | None:
        """The `max_cost` that it keeps to by itself, or 0. None if it is no agent that does."""
        takes_budget = self.ready and recognise(self.ready.abilities.name).takes_budget
        return self.max_cost if takes_budget and self.is_replaceable else None

    @property
    def is_replaceable(self) -> bool:
        """Whether another process could take up its conversation, if it has begun one."""
        return self.ready is None or self.ready.abilities.can_continue

    @property
    def is_cut_off(self) -> bool:
        """Whether its link is down in a way that may last, while it works on."""
        return self.placement.is_independent and self.contact is Contact.DETACHED


@value
class Pending:
    """A permission request that has no answer yet."""

    asked: link.Asked
    deny_at: float = inf
    is_held_back: bool = False
    """It was made while we were away, and may be over already, so nobody has been notified."""

    @property
    def request(self) -> PermissionRequested:
        return self.asked.request


@value
class LastDenial:
    """A request of the active turn that was denied with no person's word."""

    tool_call_id: str | None
    subject: str
    """Its command, path or title."""


class FolderUse(StrEnum):
    """What a request is doing to a session, for which it needs the folder to itself."""

    REMOVED = auto()


@attrs.define(kw_only=True)
class State:
    """A session. Only a transition assigns to one, and only to its draft's copy.

    No field's value is ever changed in place, so a shallow copy is a snapshot.
    """

    record: SessionRecord
    queue: tuple[TurnRecord, ...] = ()
    """The open turns, in the order in which they run."""
    retry_waits: bool = False
    """The head of the queue is a retry whose time has not come, so it wants no slot."""
    active: Active | None = None
    last_turn: TurnRecord | None = None
    last_prompted: TurnRecord | None = None
    """The last turn that is neither a merge nor its fix. Its answer and its outcome still stand."""
    interrupted: tuple[TurnRecord, ...] = ()
    """The turns that `awaits_resume` marks, in order. Those of earlier runs are all unfinished."""
    agent: AgentState | None = None
    requests: Mapping[str, Pending] = attrs.field(factory=dict)
    folder_use: FolderUse | None = None
    stalled: bool = False

    # These move with every frame of a flood. `eq=False` keeps that from waking anybody.
    last_seq: int = attrs.field(default=0, eq=False)
    last_event_at: str | None = attrs.field(default=None, eq=False)
    quiet_since: float = attrs.field(default=0, eq=False)
    frames_stored: int = attrs.field(default=0, eq=False)
    commands_sent: int = attrs.field(default=0, eq=False)
    unconfirmed: tuple[Command, ...] = attrs.field(default=(), eq=False)
    """The commands that agentctl may not have had yet."""
    open_calls: Mapping[str, str] = attrs.field(factory=dict, eq=False)
    """The title of each of this turn's tool calls that has no final status yet, by its id."""
    calls_completed: int = attrs.field(default=0, eq=False)
    """How many of this turn's tool calls have succeeded."""
    last_denial: LastDenial | None = attrs.field(default=None, eq=False)
    """Set until the agent says or tries anything more."""
    stored_bytes: int = attrs.field(default=0, eq=False)

    @property
    def active_turn(self) -> TurnRecord | None:
        """The turn that runs, and to which the agent's output belongs."""
        return self.queue[0] if self.active else None

    @property
    def phase(self) -> Phase | None:
        return self.active.phase if self.active else None

    @property
    def command_process(self) -> CommandProcess | None:
        """The setup command or check that is running, if one is."""
        return self.phase.process if isinstance(self.phase, AtCommand) else None

    @property
    def waiting_retry(self) -> Retry | None:
        """The retry at the head of the queue, until it runs."""
        return self.queue[0].retry if self.queue and not self.active else None

    @property
    def wants_slot(self) -> bool:
        return bool(self.queue) and not (self.retry_waits or self.is_merge_next)

    @property
    def is_merge_next(self) -> bool:
        """Whether the head of the queue is a merge, active or not."""
        return bool(self.queue) and self.queue[0].kind is TurnKind.MERGE

    @property
    def is_merging(self) -> bool:
        return self.active is not None and self.is_merge_next

    @property
    def has_landed(self) -> bool:
        """Whether the active turn is a merge that has happened, whatever may end the turn now."""
        report = self.queue[0].info.merge if self.active else None
        return report is not None and report.has_landed

    @property
    def depends_on_agent(self) -> bool:
        """Whether the agent's end would be the active turn's end too."""
        if isinstance(self.phase, Starting):
            # One that has been told to stop is only in the way. The turn will get another.
            return not (self.agent and self.agent.stop_sent)
        return isinstance(self.phase, Prompted)

    @property
    def unsent(self) -> tuple[TurnInfo, ...]:
        """The prompts that `resume` would send as they are."""
        return tuple(
            turn.info for turn in self.interrupted if not (turn.started or turn.chain.merge)
        )

    @property
    def left_by_last_run(self) -> tuple[TurnRecord, ...]:
        """The interrupted turns that decide the state of a session at rest."""
        run = self.last_turn.run if self.last_turn and not self.queue else None
        return tuple(turn for turn in self.interrupted if turn.run == run)

    @property
    def is_winding_down(self) -> bool:
        """Whether the active turn's agent has been asked to give it up."""
        turn, phase = self.active_turn, self.phase
        return bool(turn and (turn.cancel or (isinstance(phase, Prompted) and phase.stuck)))

    @property
    def begins_conversation(self) -> bool:
        """Whether the agent that is ready has yet to answer anything in its conversation."""
        stored, ready = self.record.conversation, self.agent and self.agent.ready
        return stored.is_empty or not (ready and ready.conversation_id == stored.id)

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
        if agent.placement.job_id:
            seconds = min(seconds, _IDLE_JOB_SECONDS)
        return self.quiet_since + seconds

    def stall_deadline(self, config: Config) -> float:
        """When the agent's silence fails its turn. Never, unless a retry would help it on."""
        agent, is_at_work = self.agent, isinstance(self.phase, Prompted) and not self.requests
        if not (is_at_work and agent and agent.contact is Contact.LIVE) or self.is_winding_down:
            return inf
        if not (config.stall_timeout and chains.retry_window(self.record, config)):
            return inf
        return self.quiet_since + (
            config.check_timeout if self.open_calls else config.stall_timeout
        )

    def retry_expiry(self, config: Config) -> float:
        """When, by the wall clock, it is too late for the retry that waits."""
        retry = self.waiting_retry
        return chains.expires_at(retry, chains.retry_window(self.record, config)) if retry else inf

    def seconds_until_due(self, config: Config, *, clock: float, wall: float) -> float:
        """How long until `transitions.time_passed` may have something to do."""
        oldest_request = next(iter(self.requests.values()), None)
        deadline = min(
            self.active.deadline if self.active else inf,
            self.phase.cap_deadline if isinstance(self.phase, Prompted) else inf,
            oldest_request.deny_at if oldest_request else inf,
            self.agent.abort_at if self.agent else inf,
            self.idle_deadline(config),
        )
        if (stalls_at := self.stall_deadline(config)) < inf:
            # A tool call that opens or ends can bring that forward, and wakes nobody.
            deadline = min(
                deadline, stalls_at, clock + min(config.stall_timeout, config.check_timeout)
            )
        return min(deadline - clock, self.retry_expiry(config) - wall)

    def differs_beyond_output(self, other: "State") -> bool:
        """As `!=`, but tuples skip the fields that are the same object, which most are."""
        return bool(_COMPARED(self) != _COMPARED(other))

    def describe(self, config: Config, *, wall: float, waiting: bool = False) -> SessionInfo:
        """The session as its readers see it. `waiting` says that it waits for a slot."""
        record, retry = self.record, self.waiting_retry
        left = self.left_by_last_run
        first = next((t.info for t in left if t.info.outcome in BROKEN_OFF), None)
        state = SessionState.RUNNING if self.queue else SessionState.IDLE
        outlasted = None if self.queue or left else record.outlasted
        is_held_up = any(turn.info.reason == Reason.EARLIER_TURN_FAILED for turn in left)
        held_up_by = left[0] if is_held_up and left[0].chain.goal.has_check else None
        reached = caps.reached(record, config, wall)
        cancel = self.queue[0].cancel if self.queue else None
        before_merge = self.last_prompted if self.last_turn and self.last_turn.chain.merge else None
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
            created_at=record.created_at,
            updated_at=self.last_event_at or record.updated_at,
            command=record.command,
            title=record.title,
            open_turns=tuple(turn.id for turn in self.queue),
            stalled=self.stalled,
            looping=self.queue[0].info.looping if self.queue else None,
            missed_permissions=record.missed_permissions,
            waiting=waiting,
            branch=record.worktree.branch if record.worktree else None,
            origin=record.worktree.origin if record.worktree else record.former_origin,
            archived=record.archived,
            link_down=bool(self.queue and self.agent and self.agent.is_cut_off),
            created_by=record.created_by,
            conversation_id=record.conversation.id,
            retry_at=timestamp(retry.at) if retry else None,
            at_cap=bool(reached),
            caps_reached=reached,
            estimated_tokens=record.estimated_tokens,
            plan=record.conversation.meter.plan or None,
            cancelled=bool(left) and left[0].run == record.cancelled_run,
            cancelling=cancel.value if cancel else None,
            unsent=self.unsent,
            unfinished=tuple(turn.info for turn in self.interrupted if turn.is_unfinished),
            held_up_by=held_up_by.info if held_up_by else outlasted,
            failed_check=next((t.info.reason for t in left if t.chain.has_failed_check), None),
            task=record.task,
            target=record.worktree.target if record.worktree else None,
            repository=record.worktree.git_dir if record.worktree else None,
            check=record.check,
            work=work.describe(record),
            before_merge=before_merge.info if before_merge else None,
            merge_failed=any(t.chain.merge and t.info.outcome not in BROKEN_OFF for t in left),
            pending_setup=record.pending_setup,
            **record.settings.visible(),
        )
        need = attention(info, stopped_at_cap=record.stopped_at_cap)
        if need and not record.archived:
            info = evolve(info, attention=need)
        if record.worktree:
            is_ready = is_ready_to_merge(info)
            info = evolve(info, ready_to_merge=is_ready, merge_warning=merge_warning(need))
        step = advice.urgent_step(info)
        return evolve(info, next_step=str(step)) if step else info


_COMPARED = attrgetter(*(field.name for field in attrs.fields(State) if field.eq))


def still_open(calls: Mapping[str, str], updates: Iterable[Json]) -> dict[str, str]:
    """`State.open_calls` after these `tool.updated` events."""
    after = dict(calls)
    for update in updates:
        if update["status"] in FINAL_TOOL_STATUSES:
            after.pop(update["tool_call_id"], None)
        else:
            after[update["tool_call_id"]] = update["title"]
    return after
