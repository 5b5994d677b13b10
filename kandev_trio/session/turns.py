"""A turn's way through the queue, and the gate that every end goes through."""

from math import inf
from typing import Any

import attrs

from kandev_trio.permissions.policy import Answer
from kandev_trio.protocol import events as e
from kandev_trio.protocol.info import TurnInfo
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.outcome import (
    FAILED_CHECKS,
    Facts,
    Outcome,
    Reason,
    decide,
)
from kandev_trio.protocol.prompts import PROMPT_PREVIEW_CHARACTERS
from kandev_trio.protocol.records import TurnRecord
from kandev_trio.protocol.values import evolve
from kandev_trio.session import caps, chains, execution, permissions
from kandev_trio.session.chains import End, NextTurn
from kandev_trio.session.effects import Ended, KillCommand, Notify
from kandev_trio.session.step import Step

CANCEL_SECONDS = 3.0
_JOB_CANCELLED = e.AgentNotice(code="job_cancelled", message="somebody cancelled its Slurm job")


def enqueue(step: Step, new: NextTurn, follow_up: tuple[int, str] | None = None) -> TurnRecord:
    """Put a turn at the tail. A follow-up, whose number and id are given, goes to the head."""
    state, text = step.state, new.prompt.text
    run = state.last_turn.run if state.last_turn else 0
    if not (state.queue or follow_up):
        run, state.interrupted = run + 1, ()
        step.update_record(failed_check=None)
    number, turn_id = follow_up or step.context.name_turn()
    follows = new.follows.id if new.follows else None
    info = TurnInfo(
        id=turn_id,
        session_id=state.record.id,
        prompt=text[:PROMPT_PREVIEW_CHARACTERS],
        prompt_truncated=len(text) > PROMPT_PREVIEW_CHARACTERS,
        first_seq=state.last_seq + 1,
        queued_at=step.context.at,
        continuation=new.prompt.continues is not None,
        cause=new.cause,
        follows=follows,
    )
    chain = new.follows.place if new.follows and follow_up else None
    turn = TurnRecord(number=number, run=run, info=info, chain=chain, retry=new.retry)
    step.save_turn(turn)
    state.queue = (turn, *state.queue) if follow_up else (*state.queue, turn)
    step.prompts[number] = new.prompt
    names = tuple(attachment.uri for attachment in new.prompt.attachments)
    step.emit(e.TurnQueued(prompt=text, attachments=names, cause=new.cause, follows=follows), turn)
    if retry := new.retry:
        state.retry_waits = True
        at = e.timestamp(retry.at)
        step.emit(e.RetryScheduled(retry_at=at, attempt=retry.attempt, code=retry.code), turn)
    return turn


def begin_work(step: Step) -> None:
    """Take the active turn to its next part: the set-up, a check alone, or else the agent."""
    assert step.state.active is not None
    if setup := step.state.record.pending_setup:
        step.update_active(command=setup)
    elif step.state.active.prompt.check_only:
        fits = step.state.active.prompt.output is not None  # That was checked first.
        step.update_turn(step.state.queue[0], only_checked=True, output_fits=fits)
        start(step)
        begin_check(step)


def start(step: Step) -> None:
    """From here on the active turn is never sent again, and its timeout runs."""
    active, turn = step.state.active, step.state.queue[0]
    assert active is not None
    step.update_turn(turn, started_at=step.emit(e.TurnStarted(), turn).at)
    step.update_active(deadline=step.context.clock + (active.prompt.timeout or inf))


def begin_check(step: Step) -> None:
    """The agent's part of the active turn is done, and the check comes next."""
    assert step.state.active is not None
    step.save_turn(evolve(step.state.queue[0], checking=True))
    step.update_active(command=step.state.active.prompt.until, cap_deadline=inf)


def on_judged(step: Step, problem: str | None) -> None:
    """The output is the first check. `until` comes only if it fits."""
    active, turn = step.state.active, step.state.queue[0]
    assert active is not None
    step.update_active(judging=False)
    if problem:
        step.emit(
            e.AgentNotice(code=Reason.INVALID_OUTPUT, message=f"the last message: {problem}"), turn
        )
        step.save_turn(evolve(turn, output_problem=problem))
        end(step, turn, Facts(answer=Reason.INVALID_OUTPUT))
        return
    step.update_turn(turn, output_fits=True)
    if active.prompt.until:
        begin_check(step)
    else:
        step.update_record(missed_permissions=0)  # As after a command that passes.
        end(step, turn, Facts(answer="end_turn"))


def on_checked(step: Step, turn: TurnRecord, check: e.CheckEnded) -> None:
    """The check has run to its end, and decides how the turn ends."""
    step.emit(check, turn)
    step.update_active(command_runs=False, command_told=False)
    passed = check.exit_status == 0
    if passed:
        step.update_turn(turn, check_passed=True)
        step.update_record(missed_permissions=0)  # The work is done, whatever was denied.
    end(step, turn, Facts(answer="end_turn" if passed else Reason.CHECK_FAILED), check=check)


def interrupt(step: Step, turn: TurnRecord, reason: str) -> None:
    """The first reason stands, except that a person's cancel calls off a follow-up too."""
    turn, active = step.latest(turn), step.state.active
    if turn.cancel:
        if (turn.cancel, reason) == (Reason.FEEDBACK, "user"):
            step.save_turn(evolve(turn, cancel=reason))
        return
    turn = step.save_turn(evolve(turn, cancel=reason))
    if active and active.command_runs and turn.id == step.state.queue[0].id:
        step.update_active(deadline=inf)
        step.do(KillCommand())
    elif turn.started and step.state.is_with_agent:
        step.update_active(deadline=step.context.clock + CANCEL_SECONDS)
        execution.interrupt(step, "cancel", await_commands=True)
    else:
        end(step, turn, facts_now(step))


def enforce_caps(step: Step) -> None:
    """At a cap no turn starts, and one that runs gets a moment to answer."""
    state = step.state
    if not state.queue:
        return
    if not caps.is_reached(state.record, step.context.config):
        if state.active and state.active.cap_deadline < inf:  # The cap has been raised in time.
            step.update_active(cap_deadline=inf)
    elif state.active is None:
        end_all(step, Facts(left_unsent_by=Reason.BUDGET))
    elif not state.queue[0].started:
        interrupt(step, state.queue[0], Reason.BUDGET)
    elif state.is_with_agent and not state.queue[0].cancel and state.active.cap_deadline == inf:
        step.update_active(cap_deadline=step.context.clock + caps.SECONDS_TO_ANSWER)


def facts_now(step: Step, *, answer: str | None = None, left_unsent_by: str | None = None) -> Facts:
    """For an end that is observed now."""
    shutting_down = step.context.shutting_down
    return Facts(answer=answer, shutting_down=shutting_down, left_unsent_by=left_unsent_by)


def end(
    step: Step,
    turn: TurnRecord,
    facts: Facts,
    fault: Fault | None = None,
    check: e.CheckEnded | None = None,
) -> None:
    """Every route to a turn's end comes through here."""
    state, context, turn = step.state, step.context, step.latest(turn)
    halted_by = fault.stopped_by if fault else None
    facts = evolve(facts, cancel=turn.cancel, left_unsent_by=facts.left_unsent_by or halted_by)
    outcome, reason = decide(facts)
    for permission_id, pending in state.requests.items():
        if pending.request.turn_id == turn.id:
            permissions.resolve(step, permission_id, Answer(option_id=None, by="turn_ended"))
    error = None
    if reason is None:
        unexplained = Fault(stage=Stage.EXIT, message="the agent stopped")
        error = execution.report_failure(step, fault or unexplained, turn)
        reason = error.code
    ended = End(
        turn=turn,
        outcome=outcome,
        reason=reason,
        error=error,
        check=check,
        halted=reason == halted_by,
        for_good=bool(fault and fault.for_good),
    )
    if ended.halted and ended.for_good:
        step.emit(_JOB_CANCELLED, turn)
    if state.active and state.queue[0].id == turn.id:
        ended = attrs.evolve(ended, prompt=state.active.prompt, made_progress=state.made_progress)
        _deactivate(step, turn, reason)
    retry_for = chains.retry_window(state.record, context.config)
    then = chains.after_turn(ended, retry_for=retry_for, now=context.wall, jitter=context.random())
    name = context.name_turn() if isinstance(then, NextTurn) else None
    _record_end(step, ended, followed_by=name[1] if name else None)
    step.do(
        Ended(
            step.latest(turn).info,
            bool(fault and not halted_by) and reason == Reason.BACKEND_SHUTDOWN,
        )
    )
    if isinstance(then, NextTurn):
        enqueue(step, then, follow_up=name)
    elif then:
        end_all(step, Facts(left_unsent_by=then.reason))


def end_all(step: Step, facts: Facts) -> None:
    """End every open turn, and any follow-up that this queues."""
    while step.state.queue:
        end(step, step.state.queue[0], facts)


def _deactivate(step: Step, turn: TurnRecord, reason: str) -> None:
    """The active turn is ending. Whatever of it is still open was cut short."""
    state = step.state
    for call_id, title in state.open_calls.items():
        step.emit(e.ToolUpdated(tool_call_id=call_id, title=title, status="cancelled"), turn)
    if state.active and state.active.command_runs:
        step.do(KillCommand())
    if state.active and state.active.command_told and turn.checking:
        step.emit(e.CheckEnded(exit_status=None), turn)
    if state.agent and not state.agent.ready:
        execution.retire(step, reason)  # Nobody waits for it to come up any more.
    state.active, state.stalled, state.made_progress = None, False, False
    state.open_calls, state.stored_bytes = {}, 0


def _record_end(step: Step, ended: End, followed_by: str | None) -> None:
    state = step.state
    how: dict[str, Any] = {"outcome": ended.outcome, "reason": ended.reason, "error": ended.error}
    event = step.emit(e.TurnEnded(**how, followed_by=followed_by), ended.turn)
    turn = step.update_turn(ended.turn, **how, followed_by=followed_by, ended_at=event.at)
    step.update_record()
    if state.queue[0].id == turn.id:
        state.retry_waits = False
    state.queue = tuple(each for each in state.queue if each.id != turn.id)
    if followed_by:
        return  # It is history: it does not count for the session's state, and rings no bell.
    if (ended.check or turn.output_problem) and ended.reason in FAILED_CHECKS:
        step.update_record(failed_check=turn.id)
    if ended.outcome in (Outcome.FAILED, Outcome.STOPPED) or state.record.failed_check == turn.id:
        state.interrupted += (turn,)
    step.do(Notify(event))
