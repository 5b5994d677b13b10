"""Drives the pure session rules with no process, no store and no real clock."""

import itertools
from math import inf
from pathlib import PurePath

import orjson

from kandev_trio.protocol import codec, link
from kandev_trio.protocol import events as e
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.payloads import MiscPayload
from kandev_trio.protocol.records import PromptRecord, SessionRecord
from kandev_trio.protocol.settings import Policy
from kandev_trio.protocol.values import evolve
from kandev_trio.session import transitions
from kandev_trio.session.effects import Send
from kandev_trio.session.resuming import by_a_person, unasked
from kandev_trio.session.state import Active, Pending, State, still_open
from kandev_trio.session.step import Context, Step

HOME = PurePath("/users/me/.kandev-trio")
AGENT = Agent(name="mock", command=("mock",))
RECORD = SessionRecord(
    id="s_1",
    name="fix",
    agent="mock",
    cwd="/project",
    created_at="0",
    updated_at="0",
    permissions=Policy.ASK,
)
EVERY_OPTION = ("allow_always", "allow_once", "reject_always", "reject_once")

DIED = Fault(stage=Stage.EXIT, message="the agent exited with status 1")
RUNTIME_DIED = Fault(stage=Stage.RUNTIME, message="the agent runtime stopped")
BUG = link.internal_fault(KeyError())
RATE_LIMITED = Fault(stage=Stage.PROMPT, message="no", from_provider=True, provider_status=429)
LOGGED_OUT = Fault(stage=Stage.PROMPT, message="no", auth_required=True)


def ready(*capabilities):
    return link.Ready(
        pid=7, conversation_id="c_1", abilities=link.Abilities(capabilities=capabilities)
    )


def request(permission_id="p_1", kinds=EVERY_OPTION):
    """Each option's id is its kind."""
    options = tuple(e.PermissionOption(option_id=kind, name=kind, kind=kind) for kind in kinds)
    return e.PermissionRequested(
        permission_id=permission_id, title="Run", options=options, payload=MiscPayload(details={})
    )


def tool(call_id, status):
    return e.ToolUpdated(tool_call_id=call_id, title="Run", status=status)


class Machine:
    """One session, and all that a backend would have stored and done for it.

    Set `clock` and `shutting_down` to change the world around it.
    """

    def __init__(self, **config):
        self.state = State(record=RECORD)
        self.config = Config(**config)
        self.clock = 0.0
        self.shutting_down = False
        self.journal = []
        self.effects = []
        self.turns = {}
        """Each turn as it was last stored, by number."""
        self.prompts = {}
        self._turn_numbers = itertools.count(1)
        self._executions = itertools.count(1)

    def apply(self, transition, *args, **kwargs):
        """Make one transition, as `Session.apply` does, and return what it returns."""
        context = Context(
            at=f"{self.clock:g}",
            clock=self.clock,
            wall=self.clock,
            random=lambda: 0,
            shutting_down=self.shutting_down,
            config=self.config,
            home=HOME,
            name_turn=self._name_turn,
        )
        step = Step(self.state, context)
        result = transition(step, *args, **kwargs)
        transitions.settle(step)
        self.commit(step)
        return result

    def commit(self, step):
        self.state = step.state
        self.journal += events_of(step)
        self.effects += step.effects
        self.turns |= step.turns
        self.prompts |= step.prompts

    def _name_turn(self):
        number = next(self._turn_numbers)
        return number, f"t{number}"

    # What the backend does.

    def prompt(self, text="go", **fields):
        return self.apply(transitions.prompt, PromptRecord(text=text, **fields))

    def resume(self, *, fresh=False):
        prompts = [by_a_person(t, self.prompts[t.number]) for t in self.state.interrupted]
        return self.apply(transitions.resume, prompts, fresh=fresh)

    def change_settings(self, **changes):
        self.apply(transitions.change_settings, changes)

    def cancel(self, turn_id=None):
        named = [turn.place for turn in self.turns.values() if turn.id == turn_id]
        if named or turn_id is None:
            self.apply(transitions.cancel, *named)

    def begin_turn(self):
        assert self.state.can_begin_turn
        self.apply(transitions.begin_turn, self.prompts[self.state.queue[0].number])
        if self.state.needs_agent:
            self.apply(transitions.agent_starting, f"x{next(self._executions)}", AGENT, "client")

    def send_prompt(self):
        assert self.state.can_send_prompt
        self.apply(transitions.send_prompt)

    def start_turn(self, capabilities=("load",)):
        """Take the head of the queue as far as its prompt's being sent."""
        self.begin_turn()
        if not self.state.agent.ready:
            self.report(ready(*capabilities))
        self.send_prompt()

    def report(self, *items):
        """One frame from agentctl, through the link's own encoding."""
        frame = b"\n".join(map(link.to_line, items))
        self.apply(transitions.agent_reported, list(link.read_frame(frame)), len(frame))

    def agent_gone(self, fault=None):
        self.apply(transitions.agent_gone, fault, shutting_down=self.shutting_down)

    def run_command(self, exit_status, output=""):
        """Run the check or the set-up command that the active turn is at."""
        self.apply(transitions.command_starting)
        self.command_gone(link.Ran(exit_status=exit_status, output=output))

    def command_gone(self, ran=None, fault=None):
        self.apply(transitions.command_gone, ran, fault, shutting_down=self.shutting_down)

    def resume_unasked(self):
        turns = [unasked(turn, self.prompts[turn.number]) for turn in self.state.interrupted]
        return self.apply(transitions.resume, turns, fresh=False)

    def wait(self, seconds):
        self.clock += seconds
        self.apply(transitions.time_passed)

    def reboot(self):
        """Forget all that is not stored, and recover."""
        self.state, self.shutting_down = self.stored_state(), False
        self.apply(transitions.recover)

    def stored_state(self):
        """The state as `Repository.load` finds it."""
        turns = sorted(self.turns.values(), key=lambda turn: (turn.place, turn.number))
        last = turns[-1] if turns else None
        queue = tuple(turn for turn in turns if turn.info.outcome is None)
        head = queue[0] if queue else None
        calls = [call for call in self.events(e.ToolUpdated) if head and call.turn_id == head.id]
        answered = {answer.permission_id for answer in self.events(e.PermissionResolved)}
        checked = any(head and each.turn_id == head.id for each in self.events(e.CheckStarted))
        record = self.state.record
        since = (
            record.execution_seq if record.execution_id else head.info.first_seq if head else inf
        )
        return State(
            record=record,
            last_seq=len(self.journal),
            last_turn=last,
            queue=queue,
            interrupted=tuple(
                t
                for t in turns
                if t.run == last.run
                and not t.info.followed_by
                and (t.info.outcome in ("failed", "stopped") or t.id == record.failed_check)
            ),
            requests={
                asked.permission_id: Pending(asked=link.Asked(request=asked))
                for asked in self.events(e.PermissionRequested)
                if asked.seq >= since and asked.permission_id not in answered
            },
            active=head
            and Active(
                prompt=self.prompts[head.number], command_runs=checked, command_told=checked
            ),
            open_calls=still_open({}, map(codec.to_json, calls)),
        )

    # What can be seen.

    @property
    def next_deadline(self):
        return self.state.seconds_until_due(self.config, clock=0, wall=0)

    @property
    def info(self):
        return self.state.describe(self.config)

    @property
    def ends(self):
        """Such as `["t1 completed end_turn"]`, in the journal's order."""
        return [f"{end.turn_id} {end.outcome} {end.reason}" for end in self.events(e.TurnEnded)]

    def events(self, cls):
        return [event for event in self.journal if isinstance(event, cls)]

    def did(self, cls):
        return [effect for effect in self.effects if isinstance(effect, cls)]

    def sent(self, cls):
        return [send.command for send in self.did(Send) if isinstance(send.command, cls)]


def events_of(step):
    """What a step adds to the journal, as a reader decodes it."""
    return [
        evolve(
            codec.structure_event({"type": kind.decode(), **orjson.loads(fields)}),
            seq=seq,
            session_id=step.state.record.id,
            turn_id=batch.turn.id if batch.turn else None,
            at=step.context.at,
        )
        for batch in step.appended
        for seq, (kind, fields) in enumerate(batch.events, batch.first_seq)
    ]
