"""One transition's result: the new state, what to store, and what to do once that is stored."""

from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import Any, TypeVar

import attrs

from kandev_trio.protocol import link
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.events import Event
from kandev_trio.protocol.packets import Command
from kandev_trio.protocol.records import PromptRecord, TurnRecord
from kandev_trio.protocol.values import evolve
from kandev_trio.session.effects import Effect, Send
from kandev_trio.session.state import State

E = TypeVar("E", bound=Event)


@attrs.frozen(kw_only=True)
class Context:
    """All that a transition may know of the world outside its session."""

    at: str
    """The time, as events state it."""
    wall: float
    """The same in seconds since the epoch, for what must outlast a restart or a sleep."""
    clock: float
    """Seconds, for all other deadlines."""
    shutting_down: bool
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


class Step:
    """A transition writes here, and nowhere else. If it raises, the step is thrown away whole."""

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
        self.is_durable = False
        """It must outlast a power cut here, because the machine that acts on it will."""

    def append(self, events: Sequence[link.Encoded], turn: TurnRecord | None) -> None:
        """Add events to the journal."""
        state = self.state
        self.appended.append(Appended(state.last_seq + 1, events, turn))
        state.last_seq += len(events)
        state.last_event_at, state.quiet_since = self.context.at, self.context.clock

    def emit(self, event: E, turn: TurnRecord | None) -> E:
        """Add an event of our own to the journal, and return it as its readers will see it."""
        self.append([link.encoded(event)], turn)
        return evolve(
            event,
            seq=self.state.last_seq,
            session_id=self.state.record.id,
            turn_id=turn.id if turn else None,
            at=self.context.at,
        )

    def do(self, effect: Effect) -> None:
        self.effects.append(effect)

    def send(self, message: link.Message) -> None:
        """Give the agent a command. It is stored first, so that it takes effect exactly once."""
        state = self.state
        state.commands_sent += 1
        state.unconfirmed += (Command(state.commands_sent, message),)
        self.do(Send(message, state.commands_sent))

    def update_record(self, **changes: Any) -> None:
        """Change the session's record, and bring its time up to date."""
        state = self.state
        updated_at = state.last_event_at or state.record.updated_at
        state.record = evolve(state.record, updated_at=updated_at, **changes)

    def update_agent(self, **changes: Any) -> None:
        assert self.state.agent is not None
        self.state.agent = attrs.evolve(self.state.agent, **changes)

    def update_active(self, **changes: Any) -> None:
        assert self.state.active is not None
        self.state.active = attrs.evolve(self.state.active, **changes)

    def latest(self, turn: TurnRecord) -> TurnRecord:
        """The turn with all that this step has changed in it so far."""
        return self.turns.get(turn.number, turn)

    def update_turn(self, turn: TurnRecord, **changes: Any) -> TurnRecord:
        """Change the `info` of an open turn, and return the turn as it then is."""
        latest = self.latest(turn)
        return self.save_turn(evolve(latest, info=evolve(latest.info, **changes)))

    def save_turn(self, turn: TurnRecord) -> TurnRecord:
        """Put this in the place of the turn with its number."""
        state = self.state
        self.turns[turn.number] = turn
        state.queue = tuple(turn if each.number == turn.number else each for each in state.queue)
        if state.last_turn is None or (state.last_turn.place, state.last_turn.number) <= (
            turn.place,
            turn.number,
        ):
            state.last_turn = turn
        return turn
