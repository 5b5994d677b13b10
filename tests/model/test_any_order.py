"""The promises hold in any order of happenings that the backend and agentctl can produce."""

import itertools
from collections import Counter
from contextlib import suppress
from math import inf

import attrs
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kandev_trio.model import events as e
from kandev_trio.model import link
from kandev_trio.model.errors import InvalidRequest, Unavailable
from kandev_trio.model.session import transitions
from kandev_trio.model.session.effects import Abort, Classified, Ended, Send
from kandev_trio.model.settings import Policy
from tests.model import machine as m

REFUSALS = (InvalidRequest, Unavailable)
MAX_TURN_BYTES = 5000


def snapshot(state):
    """A state's values are frozen, but for its dicts."""
    fields = attrs.asdict(state, recurse=False)
    return {name: dict(each) if isinstance(each, dict) else each for name, each in fields.items()}


def ids(events, field="turn_id"):
    return [getattr(event, field) for event in events]


class CheckedMachine(m.Machine):
    """It checks each step, and remembers what the world around the session would."""

    abort = None
    """The first `Abort` for the present agent, after which nothing more is heard from it."""
    prompted = False
    """The present agent has a prompt that it has not answered."""

    def apply(self, transition, *args, **kwargs):
        before, values = self.state, snapshot(self.state)
        try:
            return super().apply(transition, *args, **kwargs)
        finally:
            assert snapshot(before) == values, "a step, or a refusal, changed the earlier state"

    def commit(self, step):
        events = m.events_of(step)
        kinds = Counter(map(type, events))
        commands = [each.command for each in step.effects if isinstance(each, Send)]
        prompts = sum(isinstance(command, link.Prompt) for command in commands)
        aborts = [each for each in step.effects if isinstance(each, Abort)]
        assert prompts == kinds[e.TurnStarted], "a prompt goes with its turn.started"
        assert not (prompts and self.prompted), "an agent has one prompt at a time"
        assert step.before.agent or not (commands or aborts), "there is no agent to tell"
        if step.state.head_is_active and not step.before.head_is_active:
            assert not step.state.agent.stop_reason, "a retired agent got a turn"
        if self.shutting_down:
            failures = [
                f for f in events + step.effects if isinstance(f, e.AgentFailed | Classified)
            ]
            assert not failures
            assert not kinds[e.TurnQueued]
        for event in events:
            self._check_cause(event, step)
        super().commit(step)
        self.prompted = self.prompted or bool(prompts)
        self.abort = self.abort or next(iter(aborts), None)
        if not self.state.agent:
            self.abort, self.prompted = None, False

    def _check_cause(self, event, step):
        match event:
            case e.TurnEnded():
                turn = step.before.open_turn(event.turn_id)
                if turn.cancel:
                    assert (event.outcome, event.reason) == ("cancelled", turn.cancel)
                else:
                    assert (event.reason == "backend_shutdown") == self.shutting_down
                assert (event.outcome == "failed") == (event.error is not None)
                if event.outcome == "failed":
                    assert not step.state.queue, "a prompt would be sent after a failure"
            case e.PermissionRequested() if self.shutting_down:
                assert event.permission_id not in step.state.requests, "nobody can answer it"
            case e.PermissionResolved(by="turn_ended") if step.before.agent is None:
                raise AssertionError("a crash is the cause, not the turn's end")
            case e.PermissionResolved(option_id="allow_once" | "allow_always", by=by):
                assert not self.shutting_down, "approved in a shutdown"
                allowed = step.state.record.permissions is Policy.ALLOW
                assert by == "user" or (allowed and event.option_id == "allow_once")


class AnyOrder(RuleBasedStateMachine):
    """`advance` plays the session's task. All else happens to it, between any two of its steps."""

    def __init__(self):
        super().__init__()
        self.session = CheckedMachine(
            idle_agent_timeout=10, permission_timeout=5, max_turn_bytes=MAX_TURN_BYTES
        )
        self.runtime_is_up = True
        self.shutdown_steps = []
        self.names = itertools.count(1)

    @property
    def state(self):
        return self.session.state

    def agent_is_heard(self):
        return self.state.agent and self.runtime_is_up and not self.session.abort

    def agent_is_up(self):
        return self.agent_is_heard() and self.state.agent.ready

    @initialize(
        turns=st.integers(1, 3),
        timeout=st.sampled_from([None, 4]),
        permissions=st.sampled_from([Policy.ASK, Policy.ALLOW]),
        kinds=st.sampled_from([["call", "ask"], []]),
    )
    def begin(self, turns, timeout, permissions, kinds):
        """Begin in mid-turn, where there is most to lose."""
        self.session.change_settings(permissions=permissions)
        for _ in range(turns):
            self.session.prompt(timeout=timeout)
        self.session.start_turn()
        self.frame(kinds)

    # The session's task.

    @rule(steps=st.integers(1, 4), can_load=st.booleans())
    def advance(self, steps, can_load):
        for _ in range(steps):
            self._next_step(can_load)

    def _next_step(self, can_load=True):
        """Take the step that needs nobody's say, if there is one."""
        session, state = self.session, self.state
        if self.shutdown_steps:
            session.apply(self.shutdown_steps.pop(0))
        elif state.agent and not self.agent_is_heard():
            session.agent_gone(session.abort.fault if session.abort else m.RUNTIME_DIED)
        elif session.shutting_down:
            return False
        elif state.can_begin_turn and not self.runtime_is_up:
            session.apply(transitions.runtime_lost)
        elif state.can_begin_turn:
            session.begin_turn()
        elif state.can_send_prompt:
            session.send_prompt()
        elif state.agent and not state.agent.ready and not state.agent.stop_sent:
            session.report(m.ready("load") if can_load else m.ready())
        else:
            return False
        return True

    @precondition(lambda self: not self.session.shutting_down)
    @rule(seconds=st.sampled_from([1, 3, 5, 10]))
    def time_passes(self, seconds):
        self.session.wait(seconds)
        assert self.session.next_deadline > self.session.clock, "the task would spin"

    # People.

    @rule(timeout=st.sampled_from([None, 4]), steps=st.sampled_from([3, 0]))
    def prompt(self, timeout, steps):
        with suppress(*REFUSALS):
            self.session.prompt(timeout=timeout)
        self.advance(steps, can_load=True)

    @precondition(lambda self: self.state.interrupted)
    @rule(fresh=st.booleans())
    def resume(self, fresh):
        with suppress(*REFUSALS):
            self.session.resume(fresh=fresh)

    @rule(back=st.sampled_from([None, 0, 1, 2]))
    def cancel(self, back):
        turn_id = None if back is None else f"t{self.state.last_turn.number - back}"
        self.session.apply(transitions.cancel, turn_id)

    @precondition(lambda self: self.state.requests)
    @rule(option=st.sampled_from(["allow_once", "reject_once", None, "not_offered"]))
    def respond(self, option):
        with suppress(*REFUSALS):
            self.session.apply(transitions.respond, list(self.state.requests)[-1], option)

    @rule(change=st.sampled_from([*Policy, "model", "removal"]))
    def reconfigure(self, change):
        session = self.session
        with suppress(*REFUSALS):
            if change == "model":
                session.change_settings(model=f"m{next(self.names)}")
            elif change == "removal":
                session.apply(transitions.begin_removal)
                session.apply(transitions.stop_for_removal)
                session.apply(transitions.abandon_removal)
            else:
                session.change_settings(permissions=change)

    # The agent.

    @precondition(agent_is_up)
    @rule(
        kinds=st.lists(st.sampled_from(["ask", "call", "finish", "withdraw", "other"]), max_size=4)
    )
    def frame(self, kinds):
        items = [e.MessageChunk(text="hello")]
        for kind in kinds:
            items += self._items(kind)
        self.session.report(*items)

    def _items(self, kind):
        number = next(self.names)
        if kind == "ask":
            return [link.Asked(request=m.request(f"p{number}"))]
        if kind == "withdraw":  # It may have been answered meanwhile.
            asked = self.session.events(e.PermissionRequested)[-1:]
            return [link.Withdrawn(permission_id=each.permission_id) for each in asked]
        if kind == "other":
            stalled = link.Stalled(event=e.TurnStalled(seconds=1))
            return [link.Titled(title="Fix"), link.Metered(cost=float(number)), stalled]
        status = "in_progress" if kind == "call" else "completed"
        return [m.tool(f"c{number % 2}", status)] if self.session.prompted else []

    @precondition(lambda self: self.agent_is_up() and self.session.prompted)
    @rule(answer=st.sampled_from(["end_turn", "cancelled", m.RATE_LIMITED, m.LOGGED_OUT]))
    def answer(self, answer):
        self.session.prompted = False
        field = "stop_reason" if isinstance(answer, str) else "fault"
        self.session.report(link.Answered(**{field: answer}))

    # Mishaps. Most share one rule, so that a run has time to get somewhere first.

    @rule(what=st.sampled_from(["death", "bug", "flood", "runtime"]))
    def trouble(self, what):
        session = self.session
        if what == "death" and self.agent_is_heard():
            session.agent_gone(None if self.state.agent.stop_sent else m.DIED)
        elif what == "bug" and self.state.agent:
            session.abort = session.abort or Abort(m.BUG)
        elif what == "bug":
            session.apply(transitions.fail_turn, m.BUG)
        elif what == "flood" and self.agent_is_heard():
            session.report(e.MessageChunk(text="x" * MAX_TURN_BYTES))
            assert session.abort
        elif what == "runtime":
            self.runtime_is_up = False

    @precondition(lambda self: not self.session.shutting_down)
    @rule(last_words=st.sampled_from([["ask"], []]))
    def shut_down(self, last_words):
        self.session.shutting_down = True
        self.shutdown_steps = [transitions.interrupt_for_shutdown, transitions.stop_for_shutdown]
        if self.agent_is_up():
            self.frame(last_words)

    @rule()
    def crash_and_recover(self):
        self.runtime_is_up, self.shutdown_steps = True, []
        self.session.reboot()

    # The promises.

    @invariant()
    def seq_has_no_gaps(self):
        assert ids(self.session.journal, "seq") == list(range(1, self.state.last_seq + 1))

    @invariant()
    def each_turn_is_open_or_has_ended_once(self):
        session = self.session
        ended = ids(session.events(e.TurnEnded))
        queued = ids(session.events(e.TurnQueued))
        assert sorted(ended + ids(self.state.queue, "id")) == sorted(queued)
        assert [effect.turn.id for effect in session.did(Ended)] == ended
        assert self.state.queue == tuple(t for t in session.turns.values() if t.id not in ended)

    @invariant()
    def prompts_are_sent_in_order_and_at_most_once(self):
        started = ids(self.session.events(e.TurnStarted))
        assert started == [turn.id for turn in self.session.turns.values() if turn.started]

    @invariant()
    def each_request_waits_or_is_resolved_once(self):
        resolved = ids(self.session.events(e.PermissionResolved), "permission_id")
        asked = ids(self.session.events(e.PermissionRequested), "permission_id")
        assert sorted([*resolved, *self.state.requests]) == sorted(asked)
        assert self.state.agent or not self.state.requests

    @invariant()
    def a_turn_leaves_nothing_open_and_nothing_follows_its_end(self):
        calls, ended = {}, set()
        for event in self.session.journal:
            assert event.turn_id not in ended
            if isinstance(event, e.ToolUpdated):
                calls.setdefault(event.turn_id, {})[event.tool_call_id] = event.status
            elif isinstance(event, e.TurnEnded):
                ended.add(event.turn_id)
                assert set(calls.get(event.turn_id, {}).values()) <= e.FINAL_TOOL_STATUSES
        assert ended.isdisjoint(each.request.turn_id for each in self.state.requests.values())

    @invariant()
    def there_are_never_two_agents(self):
        started = ids(self.session.events(e.AgentStarted), "execution_id")
        stopped = ids(self.session.events(e.AgentStopped), "execution_id")
        up = [agent.execution_id] if (agent := self.state.agent) and agent.ready else []
        assert started == stopped + up

    def teardown(self):
        """Left alone it comes to rest, with an agent that heeds no cancel and no stop."""
        session = self.session
        for _ in range(500):
            if self._next_step():
                continue
            if session.shutting_down and self.state.agent:
                session.agent_gone()
            elif session.next_deadline < inf:
                self.time_passes(max(0, session.next_deadline - session.clock))
            elif (turn := self.state.active_turn) and turn.started and not turn.cancel:
                self.answer("end_turn")
            else:
                break
        assert not self.state.queue
        assert not self.state.requests
        if agent := self.state.agent:  # Only one that could not be brought back is kept.
            assert not agent.stop_reason
            assert not agent.ready.abilities.can_continue
        self.each_turn_is_open_or_has_ended_once()
        self.a_turn_leaves_nothing_open_and_nothing_follows_its_end()


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=200, stateful_step_count=30)
