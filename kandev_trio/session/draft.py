"""What a transition writes into: the new state, what to store, and the effects that follow."""

from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import TypeVar

import attrs

from kandev_trio.protocol import link
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.events import Event, Failure
from kandev_trio.protocol.info import TurnInfo
from kandev_trio.protocol.packets import Command
from kandev_trio.protocol.records import ConversationRecord, PromptRecord, SessionRecord, TurnRecord
from kandev_trio.protocol.values import evolve
from kandev_trio.session.state import Active, AgentState, Phase, State

E = TypeVar("E", bound=Event)


# Effects. None of them happens before its draft's commit. If that fails, only those happen that
# stop something or release a waiter.


@attrs.frozen
class Send:
    """Send this command to the agent."""

    command: Command
    once_synced: bool = False
    """It sets the agent to work, so not even a power cut may make us forget that it was sent."""


@attrs.frozen
class Abort:
    """Hear no more from the agent, and kill it. It is then gone, with this fault."""

    fault: link.Fault | None


@attrs.frozen
class KillCommand:
    """End the check or the setup command that is running."""


@attrs.frozen
class Notify:
    """Call for a person, through `notify_command`."""

    event: Event


@attrs.frozen
class LogStart:
    """Log that the agent is up."""

    pid: int
    turn_id: str | None


@attrs.frozen
class LogFailure:
    """Log a real failure."""

    error: Failure
    turn_id: str | None


@attrs.frozen
class FinishTurn:
    """Cancel the turn's scope, and set its `done` event."""

    turn: TurnInfo
    suppressed_error: bool
    """Its agent answered a shutdown with an error, which is no failure."""


Effect = Send | Abort | KillCommand | Notify | LogStart | LogFailure | FinishTurn


@attrs.frozen(kw_only=True)
class Context:
    """All that a transition may know of the world outside its session."""

    at: str
    """The time, as events state it."""
    wall: float
    """The same in seconds since the epoch, for what must outlast a restart or a sleep."""
    clock: float
    """Seconds, for all other deadlines."""
    uptime: float
    """Seconds on a clock that all this computer's processes share, and that nobody sets."""
    shutting_down: bool
    """The flag of a shutdown that stops the turns."""
    config: Config
    home: PurePath
    name_turn: Callable[[], tuple[int, str]]
    """Gives the number and the id of a new turn."""
    random: Callable[[], float]


@attrs.frozen
class Appended:
    """Events that follow one another in the journal, and belong to one turn or to none."""

    first_seq: int
    events: Sequence[link.Encoded]
    turn: TurnRecord | None


class Draft:
    """A transition writes here, and nowhere else. If it raises, the draft is thrown away whole."""

    def __init__(self, before: State, context: Context) -> None:
        self.before = before
        self.state = attrs.evolve(before)
        self.context = context
        self.appended: list[Appended] = []
        self.turns: dict[int, TurnRecord] = {}
        """The turns that are new or changed, by number."""
        self.prompts: dict[int, PromptRecord] = {}
        """The prompts of the new turns."""
        self.effects: list[Effect] = []

    @property
    def record(self) -> SessionRecord:
        return self.state.record

    @record.setter
    def record(self, record: SessionRecord) -> None:
        # The time of the last event is not stored with each frame, only with other changes.
        self.state.record = evolve(record, updated_at=self.state.last_event_at or record.updated_at)

    @property
    def conversation(self) -> ConversationRecord:
        return self.state.record.conversation

    @conversation.setter
    def conversation(self, conversation: ConversationRecord) -> None:
        self.record = evolve(self.record, conversation=conversation)

    @property
    def agent(self) -> AgentState:
        """The agent, for code that runs only while there is one."""
        assert self.state.agent is not None
        return self.state.agent

    @agent.setter
    def agent(self, agent: AgentState) -> None:
        self.state.agent = agent

    @property
    def active(self) -> Active:
        """The active turn's progress, for code that runs only while there is such a turn."""
        assert self.state.active is not None
        return self.state.active

    @active.setter
    def active(self, active: Active) -> None:
        self.state.active = active

    @property
    def head(self) -> TurnRecord:
        """The first turn of the queue, with all that this draft has changed in it."""
        return self.state.queue[0]

    def enter(self, phase: Phase) -> None:
        """Put the active turn in this phase."""
        self.active = evolve(self.active, phase=phase)

    def append(self, events: Sequence[link.Encoded], turn: TurnRecord | None) -> None:
        """Add an agent's events to the journal."""
        state = self.state
        self.appended.append(Appended(state.last_seq + 1, events, turn))
        state.last_seq += len(events)
        state.quiet_since = self.context.clock
        if turn:  # Stopping an idle agent, say, is no activity of the session's.
            state.last_event_at = self.context.at

    def emit(self, event: E, turn: TurnRecord | None) -> E:
        """Add an event of our own to the journal, and return it as its readers will see it."""
        self.append([link.encoded(event)], turn)
        return evolve(
            event,
            seq=self.state.last_seq,
            session_id=self.record.id,
            turn_id=turn.id if turn else None,
            at=self.context.at,
        )

    def do(self, effect: Effect) -> None:
        self.effects.append(effect)

    def send(self, message: link.Message, *, once_synced: bool = False) -> None:
        """Give the agent a command. It is stored first, so that it takes effect exactly once."""
        self.state.commands_sent += 1
        command = Command(self.state.commands_sent, message)
        self.state.unconfirmed += (command,)
        self.do(Send(command, once_synced))

    def latest(self, turn: TurnRecord) -> TurnRecord:
        """The turn with all that this draft has changed in it so far."""
        return self.turns.get(turn.number, turn)

    def save_info(self, turn: TurnRecord, info: TurnInfo) -> TurnRecord:
        """Replace a turn's `info`, and return the turn as it then is."""
        return self.save_turn(evolve(self.latest(turn), info=info))

    def save_turn(self, turn: TurnRecord) -> TurnRecord:
        """Put this in the place of the turn with its number."""
        state, last = self.state, self.state.last_turn
        self.turns[turn.number] = turn
        state.queue = tuple(turn if each.number == turn.number else each for each in state.queue)
        state.interrupted = tuple(
            turn if each.number == turn.number else each for each in state.interrupted
        )
        if last is None or (last.place, last.number) <= (turn.place, turn.number):
            state.last_turn = turn
        last = state.last_prompted
        is_later = last is None or (last.place, last.number) <= (turn.place, turn.number)
        if is_later and not turn.chain.merge:
            state.last_prompted = turn
        return turn
