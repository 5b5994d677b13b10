"""What a session's task does next: from each place, and under each condition."""

import pytest

from kandev_trio.protocol import link
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.records import Retry
from kandev_trio.protocol.values import evolve
from kandev_trio.session import next_step as s
from kandev_trio.session import state as phases
from kandev_trio.session import transitions as t
from kandev_trio.session.state import Active, AgentState, CommandProcess, State
from tests.session import machine as m
from tests.session.test_resuming import FIRST, turn

TURN = turn()
RETRY = Retry(at=2, since=0, latest=60, code="rate_limited")
RETRY_TURN = evolve(TURN, retry=RETRY)
PROCESS = CommandProcess(execution_id="x2", runtime="r_1")

COMING_UP = AgentState(execution_id="x1", agent=m.AGENT, placement=m.HERE)
READY = evolve(COMING_UP, ready=m.ready())
RETIRED = evolve(READY, stop_reason=Reason.SETTINGS_CHANGED)
LEAVING = evolve(RETIRED, stop_sent=True)

DUE = {"is_due": True}
LOST = {"runtime_is_lost": True}
NO_SLOT = {"may_begin": False}
UNPREPARED = {"is_prepared": False}


def idle(agent=None):
    return State(record=m.RECORD, agent=agent)


def queued(head=TURN, **fields):
    return State(record=m.RECORD, queue=(head,), **fields)


def active(phase, agent=None):
    return queued(active=Active(prompt=FIRST, phase=phase), agent=agent)


@pytest.mark.parametrize(
    ("state", "conditions", "step"),
    [
        # With no turn.
        (idle(), {}, s.Wait()),
        (idle(READY), LOST, s.Wait()),
        (idle(READY), DUE, s.MeetDeadline()),
        # In the queue.
        (queued(), {}, s.BeginTurn(TURN)),
        (queued(), UNPREPARED, s.BeginTurn(TURN)),
        (queued(agent=READY), {}, s.BeginTurn(TURN)),
        (queued(), NO_SLOT, s.Wait()),
        (queued(agent=RETIRED), {}, s.Wait()),
        (queued(), DUE, s.MeetDeadline()),
        (queued(), LOST | DUE | NO_SLOT, s.Apply(t.runtime_lost)),
        (queued(RETRY_TURN, retry_waits=True), {}, s.AwaitRetry(RETRY)),
        (queued(RETRY_TURN, retry_waits=True), DUE, s.MeetDeadline()),
        (queued(RETRY_TURN, retry_waits=True), LOST, s.Apply(t.runtime_lost)),
        (queued(RETRY_TURN), {}, s.BeginTurn(RETRY_TURN)),
        # A phase that has yet to set a process to work.
        (active(phases.Preparing()), {}, s.Prepare()),
        (active(phases.SettingUp(command="npm ci")), {}, s.RunCommand("npm ci")),
        (active(phases.Checking(command="make")), {}, s.RunCommand("make")),
        (active(phases.Starting()), {}, s.StartAgent()),
        (active(phases.Starting()), LOST | DUE, s.StartAgent()),
        (active(phases.Starting(), READY), {}, s.GivePrompt(is_retry=False, needs_recap=False)),
        (active(phases.Starting(), RETIRED), {}, s.GivePrompt(is_retry=False, needs_recap=False)),
        # The same in a later boot, or after a broken link.
        (active(phases.Checking(command="make")), UNPREPARED, s.Prepare()),
        (active(phases.Starting()), UNPREPARED, s.Prepare()),
        (active(phases.Starting(), READY), UNPREPARED, s.Prepare()),
        # A phase that waits for a process.
        (active(phases.Starting(), COMING_UP), UNPREPARED, s.Wait()),
        (active(phases.Starting(), LEAVING), {}, s.Wait()),
        (active(phases.Prompted(), READY), UNPREPARED | LOST, s.Wait()),
        (active(phases.Prompted(), READY), DUE, s.MeetDeadline()),
        (active(phases.Checking(command="make", process=PROCESS)), UNPREPARED, s.Wait()),
        (active(phases.SettingUp(command="npm ci", process=PROCESS)), {}, s.Wait()),
        # Judging needs no runtime.
        (active(phases.Judging()), UNPREPARED | LOST, s.JudgeOutput(TURN)),
        (active(phases.Judging()), DUE, s.MeetDeadline()),
    ],
)
def test_the_next_step(state, conditions, step):
    assert s.next_step(state, s.Conditions(**conditions)) == step


def test_a_turn_with_every_phase_goes_through_them_in_order():
    session, seen = m.Driver(evolve(m.RECORD, pending_setup="npm ci")), []
    session.prompt(until="make", output={})
    succeed = link.Ran(exit_status=0, output="")
    for happen in (
        session.step,
        session.advance,
        lambda: session.command_gone(succeed),
        session.start_turn,
        lambda: session.report(link.Answered(stop_reason="end_turn")),
        lambda: session.apply(t.output_judged, None),
        lambda: session.run_command(0),
    ):
        happen()
        seen.append(type(session.state.phase).__name__)
    assert " ".join(seen) == "Preparing SettingUp Starting Prompted Judging Checking NoneType"
    assert session.ends == ["t1 completed end_turn"]
