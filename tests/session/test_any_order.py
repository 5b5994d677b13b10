"""The promises hold in any order of happenings that the backend and agentctl can produce."""

import itertools
from collections import Counter
from contextlib import suppress
from math import inf

import attrs
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kandev_trio.protocol import events as e
from kandev_trio.protocol import link
from kandev_trio.protocol.errors import InvalidRequest, Unavailable
from kandev_trio.protocol.settings import Policy
from kandev_trio.session import caps, transitions
from kandev_trio.session.effects import Abort, Classified, Ended, KillCommand, Send
from tests.session import machine as m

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

    killed = False
    """The running command has been told to end."""

    @property
    def command_runs(self):
        return bool(self.state.active and self.state.active.command_runs)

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
        checks_only = bool(step.state.active and step.state.active.prompt.check_only)
        assert prompts == kinds[e.TurnStarted] * (not checks_only), "it goes with its turn.started"
        if kinds[e.TurnStarted]:
            self._check_may_start(step)
        assert not (prompts and self.prompted), "an agent has one prompt at a time"
        assert step.before.agent or not (commands or aborts), "there is no agent to tell"
        if step.state.is_with_agent and step.state.agent and not step.before.active:
            assert not step.state.agent.stop_reason, "a retired agent got a turn"
        if self.shutting_down:
            failures = [
                f for f in events + step.effects if isinstance(f, e.AgentFailed | Classified)
            ]
            assert not failures
            assert {each.cause for each in events if isinstance(each, e.TurnQueued)} <= {"feedback"}
        for event in events:
            self._check_cause(event, step)
        super().commit(step)
        self.prompted = self.prompted or bool(prompts)
        self.abort = self.abort or next(iter(aborts), None)
        self.killed = self.command_runs and (self.killed or KillCommand() in step.effects)
        if not self.state.agent:
            self.abort, self.prompted = None, False

    def _check_may_start(self, step):
        assert not caps.is_reached(step.before.record, self.config), "it started at a cap"
        retry = step.before.queue[0].retry
        assert not retry or retry.at <= self.clock, "a retry started early"

    def _check_cause(self, event, step):
        match event:
            case e.TurnEnded():
                turn = step.latest(
                    self.turns.get(int(event.turn_id[1:])) or step.turns[int(event.turn_id[1:])]
                )
                if turn.cancel:
                    outcome = "stopped" if turn.cancel == "budget" else "cancelled"
                    assert (event.outcome, event.reason) == (outcome, turn.cancel)
                    assert bool(event.followed_by) == (turn.cancel == "feedback")
                else:
                    assert (event.reason == "backend_shutdown") == self.shutting_down
                assert (event.outcome == "failed") == (event.error is not None)
                if event.reason == "check_failed" or event.outcome == "failed":
                    head = step.state.queue[0].id if step.state.queue else event.followed_by
                    assert head == event.followed_by, "a prompt would be sent after a failure"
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
        retry_for=st.sampled_from([30, 0]),
        until=st.sampled_from(["check", None]),
    )
    def begin(self, turns, timeout, permissions, kinds, retry_for, until):
        """Begin in mid-turn, where there is most to lose."""
        self.session.change_settings(permissions=permissions, retry_for=retry_for)
        for _ in range(turns):
            self.session.prompt(timeout=timeout, until=until)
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
        elif session.command_runs and (session.killed or not self.runtime_is_up):
            session.command_gone(fault=None if session.killed else m.RUNTIME_DIED)
        elif session.shutting_down:
            return False
        elif state.queue and not self.runtime_is_up:
            session.apply(transitions.runtime_lost)
        elif state.retry_waits and state.waiting_retry.at <= session.clock:
            session.apply(transitions.let_retry_go)
        elif state.command_to_start:
            session.apply(transitions.command_starting)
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

    @precondition(lambda self: self.session.command_runs and self.runtime_is_up)
    @rule(exit_status=st.sampled_from([1, 0, None]))
    def check_ends(self, exit_status):
        self.session.command_gone(link.Ran(exit_status=exit_status, output=""))

    # People.

    @rule(timeout=st.sampled_from([None, 4]), steps=st.sampled_from([3, 0]))
    def prompt(self, timeout, steps):
        with suppress(*REFUSALS):
            self.session.prompt(timeout=timeout)
        self.advance(steps, can_load=True)

    @precondition(lambda self: self.state.interrupted or self.state.waiting_retry)
    @rule(how=st.sampled_from(["same", "fresh", "unasked"]))
    def resume(self, how):
        with suppress(*REFUSALS):
            if how == "unasked":
                self.session.resume_unasked()
            else:
                self.session.resume(fresh=how == "fresh")

    @rule(back=st.sampled_from([None, 0, 1, 2]))
    def cancel(self, back):
        turn_id = None if back is None else f"t{self.state.last_turn.number - back}"
        self.session.cancel(turn_id)

    @precondition(lambda self: self.state.requests)
    @rule(
        option=st.sampled_from(["allow_once", "reject_once", None, "not_offered"]),
        message=st.sampled_from([None, "why"]),
    )
    def respond(self, option, message):
        with suppress(*REFUSALS):
            self.session.apply(
                transitions.respond, list(self.state.requests)[-1], option, message=message
            )

    @rule(change=st.sampled_from([*Policy, "model", "removal", "cap"]))
    def reconfigure(self, change):
        session = self.session
        with suppress(*REFUSALS):
            if change == "model":
                session.change_settings(model=f"m{next(self.names)}")
            elif change == "cap":
                session.change_settings(max_cost=0 if self.state.record.max_cost else 1)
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
        elif what == "bug" and session.command_runs:
            session.command_gone(fault=m.BUG)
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
        still_open = [turn for turn in session.turns.values() if turn.id not in ended]
        assert list(self.state.queue) == sorted(still_open, key=lambda turn: turn.place)

    @invariant()
    def prompts_are_sent_in_order_and_at_most_once(self):
        started = ids(self.session.events(e.TurnStarted))
        in_order = sorted(self.session.turns.values(), key=lambda turn: turn.place)
        assert started == [turn.id for turn in in_order if turn.started]

    @invariant()
    def a_follow_up_and_its_turn_name_each_other(self):
        ends, queued = self.session.events(e.TurnEnded), self.session.events(e.TurnQueued)
        follow_ups = [each for each in queued if each.follows and each.cause != "resume"]
        followed = [(each.turn_id, each.followed_by) for each in ends if each.followed_by]
        assert followed == [(each.follows, each.turn_id) for each in follow_ups]

    @invariant()
    def each_check_runs_or_has_ended(self):
        started, ended = (ids(self.session.events(cls)) for cls in (e.CheckStarted, e.CheckEnded))
        assert started == ended + ids(self.state.queue[:1], "id") * self.session.command_runs

    @invariant()
    def a_session_at_rest_is_the_same_after_a_restart(self):
        if not (self.state.queue or self.state.agent):
            assert self.session.stored_state().describe(self.session.config) == self.session.info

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
            elif session.command_runs:
                self.check_ends(1)
            elif self.state.retry_waits:
                self.time_passes(self.state.waiting_retry.at - session.clock)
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
