"""Drives one session's pure rules, with no process, no task and no real clock.

Nothing of the product is copied here. `next_step` says what the session's task does, and the state
goes through `Repository.save` and `load`, on an SQLite in memory.
"""

import functools
import itertools
import sqlite3
from contextlib import closing
from pathlib import PurePath

import orjson

from kandev_trio.backend.digest import Digest
from kandev_trio.protocol import codec, link
from kandev_trio.protocol import events as e
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.answer import LastAnswer
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.packets import Packet
from kandev_trio.protocol.payloads import MiscPayload
from kandev_trio.protocol.records import Feedback, Goal, Placement, PromptRecord, SessionRecord
from kandev_trio.protocol.values import evolve
from kandev_trio.session import chains, reports, transitions
from kandev_trio.session import next_step as steps
from kandev_trio.session.draft import Context, Draft, Send
from kandev_trio.session.state import State
from kandev_trio.storage import catalog, formats
from kandev_trio.storage.repository import Repository
from kandev_trio.storage.store import Transaction

HOME = PurePath("/users/me/.kandev-trio")
AGENT = Agent(name="mock", command=("mock",))
HERE = Placement(runtime="r_1", environment="client")
FAR_AWAY = Placement(runtime="r_2", environment="machine", host="far", is_independent=True)
RECORD = SessionRecord(
    id="s_1", name="fix", agent="mock", cwd="/project", created_at="0", updated_at="0"
)
EVERY_OPTION = ("allow_always", "allow_once", "reject_always", "reject_once")

DIED = Fault(stage=Stage.EXIT, message="the agent exited with status 1")
RUNTIME_DIED = Fault(stage=Stage.RUNTIME, message="the agent runtime stopped")
BUG = link.internal_fault(KeyError())
RATE_LIMITED = Fault(stage=Stage.PROMPT, message="no", from_provider=True, provider_status=429)
USED_UP = Fault(stage=Stage.PROMPT, message="Claude AI usage limit reached", from_provider=True)
LOGGED_OUT = Fault(stage=Stage.PROMPT, message="no", auth_required=True)


def record_with(cwd=RECORD.cwd, **settings):
    return evolve(RECORD, cwd=cwd, settings=evolve(RECORD.settings, **settings))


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


@functools.cache
def _empty_database():
    with closing(sqlite3.connect(":memory:")) as connection:
        formats.migrate(connection, 0, HOME / "state.db")
        return connection.serialize()


class MemoryStore:
    """As much of a `Store` as a `Repository` needs."""

    def __init__(self):
        self._connection = sqlite3.connect(":memory:")
        self._connection.deserialize(_empty_database())

    def __del__(self):
        self._connection.close()

    def cursor(self, sql, *params):
        return closing(self._connection.execute(sql, params))

    def query(self, sql, *params):
        return self._connection.execute(sql, params).fetchall()

    def commit(self, write, what):
        write(transaction := Transaction(), what)
        for sql, rows in transaction.writes:
            self._connection.executemany(sql, rows)
        for callback in transaction.callbacks:
            callback(True)


class Driver:
    """One session, and all that a backend would have stored and done for it.

    Set `clock`, `shutting_down` and `placement` to change the world around it.
    """

    def __init__(self, record=RECORD, **config):
        self.state = State(record=record)
        self.config = Config(**config)
        self.clock = 0.0
        self.wall_offset = 0.0
        self.shutting_down = False
        self.placement = HERE
        self.effects = []
        self.last_draft = None
        self._store = MemoryStore()
        self.repository = Repository(self._store, 1, record.id)
        self._store.commit(self.repository.insert, record)
        self._turn_names = ((number, f"t{number}") for number in itertools.count(1))
        self._execution_ids = (f"x{number}" for number in itertools.count(1))

    def apply(self, transition, *args, **kwargs):
        """Make one transition, store it, and return what it returns."""
        draft = Draft(self.state, self._context())
        result = transition(draft, *args, **kwargs)
        transitions.settle(draft)
        self._store.commit(self.repository.save, draft)
        self.state, self.last_draft = draft.state, draft
        self.effects += draft.effects
        return result

    def _context(self):
        return Context(
            at=f"{self.clock:g}",
            clock=self.clock,
            wall=self.clock + self.wall_offset,
            uptime=self.clock,
            random=lambda: 0,
            shutting_down=self.shutting_down,
            config=self.config,
            home=HOME,
            name_turn=self._turn_names.__next__,
        )

    # What people do.

    def prompt(self, text="go", attachments=(), **goal):
        prompt = PromptRecord(text=text, attachments=attachments)
        return self.apply(transitions.prompt, prompt, Goal(**goal))

    def interrupt(self, text, request_id=None, **goal):
        feedback = Feedback(text=text, request_ids=(request_id,) if request_id else ())
        return self.apply(transitions.interrupt, feedback, Goal(**goal))

    def resume(self, *, fresh=False, how=chains.resume_by_person):
        again = [how(turn, self.repository.prompt_of(turn)) for turn in self.state.interrupted]
        return self.apply(transitions.resume, again, fresh=fresh)

    def resume_unasked(self):
        return self.resume(how=chains.resume_unasked)

    def change_settings(self, **changes):
        self.apply(transitions.change_settings, evolve(self.state.record.settings, **changes))

    def cancel(self, turn_id=None):
        if turn_id is None:
            self.apply(transitions.cancel)
        elif named := self.turn(turn_id):
            self.apply(transitions.cancel, named.place)

    # What the session's task does.

    @property
    def next_step(self):
        now = steps.Conditions(is_due=self.next_deadline <= self.clock)
        return steps.next_step(self.state, now)

    @property
    def can_begin_turn(self):
        return isinstance(self.next_step, steps.BeginTurn)

    def step(self):
        """Take the next step, in a world where all I/O succeeds at once. False if it must wait."""
        match self.next_step:
            case steps.Apply(transition):
                self.apply(transition)
            case steps.AwaitRetry(retry) if retry.at <= self.clock:
                self.apply(transitions.let_retry_go)
            case steps.MeetDeadline():
                self.apply(transitions.time_passed)
            case steps.GivePrompt(needs_recap=needs_recap):
                self.apply(transitions.send_prompt, self.history if needs_recap else None)
            case steps.BeginTurn(turn):
                self.apply(transitions.begin_turn, self.repository.prompt_of(turn))
            case steps.Prepare():
                self.apply(transitions.prepared)
            case steps.RunCommand():
                self.apply(transitions.command_starting, next(self._execution_ids), self.placement)
            case steps.StartAgent():
                execution_id = next(self._execution_ids)
                self.apply(transitions.agent_starting, execution_id, AGENT, self.placement)
            case _:
                return False
        return True

    def advance(self):
        """Take steps until the session waits for a process, a verdict or the clock."""
        while self.step():
            pass

    def start_turn(self, capabilities=("load",)):
        """Take the head of the queue as far as its prompt's being sent."""
        assert self.next_step != steps.Wait()
        self.advance()
        if not self.state.agent.ready:
            self.report(ready(*capabilities))
            self.advance()

    # What agentctl reports.

    def report(self, *items, obeyed=0):
        """One frame, through the link's own encoding."""
        lines = b"\n".join(map(link.to_line, items))
        frame = Packet(self.state.agent.execution_id, self.state.frames_stored + 1, obeyed, lines)
        self.apply(reports.agent_reported, list(link.read_frame(lines)), frame)

    def agent_gone(self, fault=None):
        self.apply(reports.agent_gone, fault, shutting_down=self.shutting_down)

    def run_command(self, exit_status, output=""):
        """Run the check or the set-up command that comes next."""
        self.advance()
        assert self.state.command_process
        self.command_gone(link.Ran(exit_status=exit_status, output=output))

    def command_gone(self, ran=None, fault=None):
        self.apply(reports.command_gone, ran, fault, shutting_down=self.shutting_down)

    # What befalls it.

    def wait(self, seconds):
        self.clock += seconds
        self.apply(transitions.time_passed)

    def reload(self):
        """Forget all that is not stored."""
        entry = catalog.find(self._store, self.state.record.id)
        self.repository = Repository(self._store, entry.key, entry.id)
        self.shutting_down = False
        self.state = self.repository.load(entry.record(), self._context())

    def reboot(self):
        """Crash, and recover with no process left."""
        self.reload()
        self.apply(transitions.recover)

    # What can be seen.

    @property
    def next_deadline(self):
        now = self._context()
        return now.clock + self.state.seconds_until_due(self.config, clock=now.clock, wall=now.wall)

    @property
    def info(self):
        return self.state.describe(self.config, wall=self.clock + self.wall_offset)

    @property
    def journal(self):
        rows = self._store.query("SELECT body FROM events ORDER BY place")
        return [codec.structure_event(orjson.loads(body)) for (body,) in rows]

    @property
    def history(self):
        digest, answer = Digest(self.state.record.cwd), LastAnswer()
        for (body,) in self._store.query("SELECT body FROM events ORDER BY place"):
            digest.see(orjson.loads(body))
            answer.see(orjson.loads(body))
        return evolve(digest.history, last_answer=answer.text)

    @property
    def ends(self):
        """Such as `["t1 completed end_turn"]`, in the journal's order."""
        return [f"{end.turn_id} {end.outcome} {end.reason}" for end in self.events(e.TurnEnded)]

    @property
    def notices(self):
        return [notice.code for notice in self.events(e.AgentNotice)]

    def turn(self, turn_id):
        """The turn as it is stored."""
        return self.repository.find_turn(turn_id)

    def events(self, cls):
        return [event for event in self.journal if isinstance(event, cls)]

    def did(self, cls):
        return [effect for effect in self.effects if isinstance(effect, cls)]

    def sent(self, cls):
        messages = (send.command.message for send in self.did(Send))
        return [message for message in messages if isinstance(message, cls)]
