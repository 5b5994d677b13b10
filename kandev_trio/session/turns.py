"""A turn's way through the queue and its phases, and the one gate that every end goes through."""

from math import inf

import attrs

from kandev_trio.agents import loops
from kandev_trio.permissions.policy import Answer
from kandev_trio.protocol import events as e
from kandev_trio.protocol.info import TurnInfo
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.merges import MergeOrder, MergeReport
from kandev_trio.protocol.outcome import (
    AGENT_CANCELLED,
    BROKEN_OFF,
    By,
    Cause,
    Code,
    Outcome,
    Reason,
)
from kandev_trio.protocol.prompts import PROMPT_PREVIEW_CHARACTERS
from kandev_trio.protocol.records import TurnKind, TurnRecord, Verdict
from kandev_trio.protocol.values import evolve, value
from kandev_trio.session import (
    agent_process,
    approvals,
    caps,
    chains,
    fallback,
    late,
    metering,
    unfinished,
    work,
)
from kandev_trio.session.chains import End, NextTurn
from kandev_trio.session.draft import Draft, FinishTurn, KillCommand, Notify
from kandev_trio.session.state import (
    Checking,
    Guarding,
    Judging,
    Merging,
    Prompted,
    SettingUp,
    Starting,
)

CANCEL_SECONDS = 3.0
_JOB_CANCELLED = e.AgentNotice(code="job_cancelled", message="somebody cancelled its Slurm job")
_FINISHED_UNHEARD = e.AgentNotice(
    code="late_answer",
    message="the agent had finished while its machine was out of reach, and is not asked again",
)


@value
class Facts:
    """What was known at the moment when a turn's end was observed."""

    cancel: Reason | None = None
    """Why we had interrupted it, before any shutdown."""
    shutting_down: bool = False
    answer: str | None = None
    """The agent's stop reason. None if it sent an error, even in disguise, or nothing."""
    stopped_by: Reason | None = None
    """Why it cannot go on, by no fault of the agent's: such as a crash of ours, or a cap."""


def decide(facts: Facts) -> tuple[Outcome, str | None]:
    """Return a turn's outcome and its reason. A failure's reason is the classifier's to give.

    Our own intent outranks the agent's answer, because real agents that are being stopped
    answer `end_turn`, an error, or nothing at all.
    """
    if facts.cancel:
        return Outcome.STOPPED if facts.cancel is Reason.BUDGET else Outcome.CANCELLED, facts.cancel
    if facts.shutting_down:
        return Outcome.STOPPED, Reason.BACKEND_SHUTDOWN
    if facts.answer not in (None, AGENT_CANCELLED):
        return Outcome.COMPLETED, facts.answer
    if facts.stopped_by:
        return Outcome.STOPPED, facts.stopped_by
    if facts.answer == AGENT_CANCELLED:
        return Outcome.CANCELLED, Reason.AGENT
    return Outcome.FAILED, None


def facts_now(
    draft: Draft, *, answer: str | None = None, stopped_by: Reason | None = None
) -> Facts:
    """The facts of an end that is observed at this moment."""
    return Facts(shutting_down=draft.context.shutting_down, answer=answer, stopped_by=stopped_by)


def enqueue(draft: Draft, new: NextTurn, name: tuple[int, str] | None = None) -> TurnRecord:
    """Queue a turn: a follow-up at the head, and any other at the tail.

    `name` is its number and id, if the end of the turn before it has already told of those.
    """
    state, text, is_follow_up = draft.state, new.prompt.text, new.chain.first_turn is not None
    run = state.last_turn.run if state.last_turn else 0
    # A merge joins the last run, so that whatever that has left still decides the session's state.
    if not (state.queue or is_follow_up or (new.chain.merge and not new.follows)):
        run += 1
    number, turn_id = name or draft.context.name_turn()
    cause, follows = new.cause.value, new.follows.id if new.follows else None
    task = new.prompt.request or new.prompt.continues
    info = TurnInfo(
        id=turn_id,
        session_id=draft.record.id,
        prompt=text[:PROMPT_PREVIEW_CHARACTERS],
        prompt_truncated=len(text) > PROMPT_PREVIEW_CHARACTERS,
        first_seq=state.last_seq + 1,
        queued_at=draft.context.at,
        continuation=new.prompt.continues is not None,
        cause=cause,
        follows=follows,
        task=task and task[:PROMPT_PREVIEW_CHARACTERS],
        purpose=new.purpose(draft.record.agent),
        merge=MergeReport() if new.kind is TurnKind.MERGE else None,
        answer_in=_answer_before(draft, new) if new.chain.merge else None,
    )
    turn = TurnRecord(
        number=number,
        run=run,
        info=info,
        kind=new.kind,
        chain=new.chain,
        retry=new.retry,
        request_id=new.request_id,
        joined_request_ids=new.joined_request_ids,
        has_our_words=bool(new.prompt.purpose or new.prompt.continues),
    )
    draft.save_turn(turn)
    state.queue = (turn, *state.queue) if is_follow_up else (*state.queue, turn)
    draft.prompts[number] = new.prompt
    late.pass_on(draft, turn)
    names = tuple(attachment.uri for attachment in new.prompt.attachments)
    queued = e.TurnQueued(prompt=text, attachments=names, cause=cause, follows=follows)
    draft.emit(evolve(queued, purpose=info.purpose, task=info.task), turn)
    if retry := new.retry:
        state.retry_waits = True
        at, attempt = e.timestamp(retry.at), new.chain.attempts.retries
        draft.emit(e.RetryScheduled(retry_at=at, attempt=attempt, code=retry.code), turn)
    return turn


def _answer_before(draft: Draft, new: NextTurn) -> str | None:
    """The turn whose answer a merge or a fix leaves standing. A later prompt may be queued."""
    before = new.follows or draft.state.last_prompted
    if before is None:
        return None
    return before.info.answer_in if before.chain.merge else before.id


# From phase to phase.


def begin_work(draft: Draft) -> None:
    """The folder is ready. Go on to its setup, if that is due, and else to the turn's own work."""
    turn = draft.head
    if setup := draft.record.pending_setup:
        if not isinstance(draft.active.phase, SettingUp):
            draft.enter(SettingUp(command=setup))
    elif turn.kind is TurnKind.MERGE:
        draft.enter(Merging())
    elif turn.kind is TurnKind.CHECK:
        fits = turn.chain.goal.output is not None  # The output is judged before any check.
        draft.save_info(turn, evolve(turn.info, only_checked=True, output_fits=fits))
        start(draft)
        _after_output(draft)
    elif answer := turn.chain.late_answer:
        start(draft)
        draft.emit(_FINISHED_UNHEARD, turn)
        metering.on_completed(draft)
        on_answer(draft, answer.stop_reason, None)
    else:
        draft.enter(Starting())


def start(draft: Draft) -> None:
    """From here on the active turn is never sent again, and its timeout runs."""
    turn = draft.head
    only_checks = turn.info.only_checked or turn.chain.late_answer is not None
    started = draft.emit(
        e.TurnStarted(only_checks=only_checks, for_merge=bool(turn.chain.merge)), turn
    )
    draft.save_info(turn, evolve(turn.info, started_at=started.at))
    if not turn.chain.merge:  # A resume of an earlier merge would take this turn's work along.
        unfinished.drop_merges(draft)
    timeout = None if turn.kind is TurnKind.MERGE else turn.chain.goal.timeout
    deadline = draft.context.clock + (timeout or inf)
    draft.active = evolve(draft.active, deadline=deadline)


def on_answer(draft: Draft, stop_reason: str | None, fault: Fault | None) -> None:
    """The agent has answered. Only work that it calls finished is held against the goal."""
    turn, facts = draft.head, facts_now(draft, answer=stop_reason)
    _, reason = decide(facts)
    if draft.state.is_winding_down:
        end(draft, turn, facts, fault)
    elif reason in (Reason.END_TURN, Reason.AGENT) and (denied := _gave_up_at(draft)):
        end(draft, turn, facts, denied=denied)
    elif reason == Reason.END_TURN and turn.chain.goal.output is not None:
        draft.enter(Judging())
    elif reason == Reason.END_TURN and turn.chain.goal.until:
        _after_output(draft)
    else:
        end(draft, turn, facts, fault)


def on_judged(draft: Draft, problem: str | None) -> None:
    """The output is the first check. `until` comes only if it fits."""
    turn = draft.head
    if problem:
        code, message = Reason.INVALID_OUTPUT.value, f"the last message: {problem}"
        draft.emit(e.AgentNotice(code=code, message=message, detail=problem), turn)
        _give_verdict(draft, Verdict.INVALID_OUTPUT, problem)
        end(draft, turn, Facts(answer=Reason.INVALID_OUTPUT))
    else:
        draft.save_info(turn, evolve(turn.info, output_fits=True))
        _after_output(draft)


def on_guarded(draft: Draft, problem: str | None) -> None:
    """A protected file that has changed fails the check, before its command could vouch for it."""
    turn, until = draft.head, draft.head.chain.goal.until
    assert until is not None
    if problem:
        draft.emit(e.CheckStarted(command=until, attempt=turn.chain.attempts.checks + 1), turn)
        on_checked(draft, e.CheckEnded(exit_status=1, output=f"It was not run: {problem}"))
    else:
        draft.enter(Checking(command=until))


def on_checked(draft: Draft, check: e.CheckEnded) -> None:
    """The check has run to its end, and decides how the turn ends."""
    turn = draft.head
    draft.emit(check, turn)
    if until := turn.chain.goal.until:
        draft.record = work.with_verdict(draft.record, until, passed=check.exit_status == 0)
    if check.exit_status == 0:
        draft.save_info(turn, evolve(turn.info, check_passed=True))
        _pass(draft, check)
    else:
        _give_verdict(draft, Verdict.CHECK_FAILED)
        end(draft, turn, Facts(answer=Reason.CHECK_FAILED), check=check)


def _gave_up_at(draft: Draft) -> str | None:
    """What was denied last, if the agent has done nothing since and is meant to go on alone."""
    denial, chain = draft.state.last_denial, draft.head.chain
    is_unattended = chain.goal.has_check or chains.retry_window(draft.record, draft.context.config)
    may_ask = is_unattended and chain.attempts.denials < chains.MOST_DENIALS
    return denial.subject if denial and may_ask else None


def _after_output(draft: Draft) -> None:
    if until := draft.head.chain.goal.until:
        _give_verdict(draft, Verdict.UNCHECKED)
        draft.enter(Guarding() if draft.record.settings.protect else Checking(command=until))
    else:
        _pass(draft, None)


def _pass(draft: Draft, check: e.CheckEnded | None) -> None:
    _give_verdict(draft, Verdict.PASSED)
    draft.record = evolve(draft.record, missed_permissions=0)  # It is done, whatever was denied.
    unfinished.settle_checks(draft, draft.head.chain.goal)
    end(draft, draft.head, Facts(answer=Reason.END_TURN), check=check)


def _give_verdict(draft: Draft, verdict: Verdict, output_problem: str = "") -> None:
    chain = evolve(draft.head.chain, verdict=verdict, output_problem=output_problem)
    draft.save_turn(evolve(draft.head, chain=chain))


# Ending.


def interrupt(draft: Draft, turn: TurnRecord, reason: Reason) -> None:
    """Cancel a turn. If a process is at work on it, it ends when that process has given up.

    The first reason stands, except that a person's cancel also calls off a feedback's follow-up.
    """
    state, turn = draft.state, draft.latest(turn)
    if turn.cancel:
        if turn.cancel is Reason.FEEDBACK and reason is Reason.USER:
            draft.save_turn(evolve(turn, cancel=reason))
        return
    turn = draft.save_turn(evolve(turn, cancel=reason))
    is_head = turn.id == draft.head.id
    if is_head and state.command_process:
        draft.active = evolve(draft.active, deadline=inf)
        draft.do(KillCommand())
    elif is_head and state.is_merging:
        pass  # Git is at work on it. The session's task ends the turn when all of that is undone.
    elif is_head and isinstance(state.phase, Prompted):
        draft.active = evolve(draft.active, deadline=draft.context.clock + CANCEL_SECONDS)
        agent_process.interrupt(draft, By.CANCEL, await_commands=True)
    else:
        end(draft, turn, facts_now(draft))


def break_loop(draft: Draft) -> None:
    """Fail a turn that loops, if a retry will help it on. Otherwise it only asks for attention."""
    state = draft.state
    title = isinstance(state.phase, Prompted) and draft.head.info.looping
    if (
        title
        and chains.retry_window(draft.record, draft.context.config)
        and not state.is_winding_down
    ):
        message = f"this tool call failed {loops.FAILURES} times with no edit between: {title}"
        give_up_on_agent(draft, Fault(stage=Stage.LOOP, message=message))


def give_up_on_agent(draft: Draft, fault: Fault) -> None:
    """The agent is stuck. Ask it to stop, and let the turn fail when it has."""
    phase = draft.active.phase
    assert isinstance(phase, Prompted)
    deadline = draft.context.clock + CANCEL_SECONDS
    draft.active = evolve(draft.active, phase=evolve(phase, stuck=fault), deadline=deadline)
    agent_process.interrupt(draft, By.CANCEL, await_commands=fault.stage is Stage.LOOP)


def enforce_caps(draft: Draft) -> None:
    """At a cap no turn starts, and one that has been prompted gets a moment to answer."""
    if draft.state.agent and _has_outdated_cap(draft):
        _replace_for_new_cap(draft)
    state, phase, clock = draft.state, draft.state.phase, draft.context.clock
    if not state.queue or state.is_merge_next:
        return
    is_at_cap = _is_at_cap(draft)
    if isinstance(phase, Prompted):
        if not is_at_cap and phase.cap_deadline < inf:  # The cap has been raised in time.
            draft.enter(evolve(phase, cap_deadline=inf, reports_past_cap=0))
        elif is_at_cap and not draft.head.cancel:
            goes_on = phase.reports_past_cap > caps.REPORTS_TO_ANSWER
            deadline = clock if goes_on else clock + caps.SECONDS_TO_ANSWER
            draft.enter(evolve(phase, cap_deadline=min(phase.cap_deadline, deadline)))
    elif is_at_cap and phase is None:
        end_all(draft, Facts(stopped_by=Reason.BUDGET))
    elif is_at_cap and not draft.head.started:
        interrupt(draft, draft.head, Reason.BUDGET)


def _is_at_cap(draft: Draft) -> bool:
    return bool(caps.reached(draft.record, draft.context.config, draft.context.wall))


def _has_outdated_cap(draft: Draft) -> bool:
    """Whether the agent stops itself at a cost, and the session's cap has changed since."""
    own = draft.agent.own_cap
    return own is not None and own != caps.limits(draft.record, draft.context.config).max_cost


def _replace_for_new_cap(draft: Draft) -> None:
    """Only a new process takes another cap. A lower one cannot wait for the end of the turn."""
    agent_process.retire(draft, Reason.SETTINGS_CHANGED)
    wanted = caps.limits(draft.record, draft.context.config).max_cost or inf
    if isinstance(draft.state.phase, Prompted) and wanted < (draft.agent.own_cap or inf):
        interrupt(draft, draft.head, Reason.BUDGET)


def end(
    draft: Draft,
    turn: TurnRecord,
    facts: Facts,
    fault: Fault | None = None,
    check: e.CheckEnded | None = None,
    denied: str | None = None,
) -> None:
    """End a turn, and queue what follows it. Every route to a turn's end comes through here."""
    state, phase = draft.state, draft.state.phase
    is_active = state.active is not None and draft.head.id == turn.id
    halted_by = fault.stopped_by if fault else None
    if is_active and isinstance(phase, Prompted) and phase.stuck and not halted_by:
        facts, fault = evolve(facts, answer=None), phase.stuck
    cancel = draft.latest(turn).cancel
    if is_active and state.has_landed:  # The target has moved, so nothing can stop it any more.
        facts, cancel = Facts(answer=Reason.END_TURN), None
    outcome, reason = decide(evolve(facts, cancel=cancel, stopped_by=facts.stopped_by or halted_by))
    for permission_id, pending in state.requests.items():
        if pending.request.turn_id == turn.id:
            approvals.resolve(draft, permission_id, Answer(option_id=None, by=By.TURN_ENDED))
    error = None
    if reason is None:
        unexplained = Fault(stage=Stage.EXIT, message="the agent stopped")
        error = agent_process.report_failure(draft, fault or unexplained, turn)
        error, reason = fallback.explained(draft.record, error), Code(error.code)
    ended = End(
        turn=draft.latest(turn),
        outcome=outcome,
        reason=str(reason),
        error=error,
        prompt=draft.active.prompt if is_active else None,
        check=check,
        fault=fault,
        calls_completed=state.calls_completed if is_active else 0,
        denied=denied,
        halted=reason == halted_by,
    )
    if ended.halted_by_person:
        draft.emit(_JOB_CANCELLED, turn)
    if reason == Reason.BUDGET and state.agent and state.agent.is_replaceable:
        agent_process.retire(draft, Reason.BUDGET)  # Or it might work on in the background.
    if is_active and outcome in BROKEN_OFF:
        late.expect(draft)
    if is_active:
        _deactivate(draft, reason, check)

    then = _what_follows(draft, ended)
    name = draft.context.name_turn() if isinstance(then, NextTurn) else None
    info = _record_end(draft, ended, followed_by=name[1] if name else None)
    is_suppressed = fault is not None and not halted_by and reason == Reason.BACKEND_SHUTDOWN
    draft.do(FinishTurn(info, is_suppressed))
    if isinstance(then, NextTurn):
        enqueue(draft, then, name)
    elif then:
        end_all(draft, Facts(shutting_down=facts.shutting_down, stopped_by=then.reason))


def end_all(draft: Draft, facts: Facts) -> None:
    """End every open turn, and any follow-up that this queues."""
    while draft.state.queue:
        end(draft, draft.head, facts)


def _what_follows(draft: Draft, ended: End) -> NextTurn | chains.StopQueue | None:
    """Ask `chains.after_turn`, and give the session the agent and conversation that this needs."""
    context, agent = draft.context, draft.state.agent
    former = fallback.end_trial(draft, ended)
    other_agent = fallback.agent_for(draft.record, context.config)
    remedies = chains.Remedies(
        retry_for=chains.retry_window(draft.record, context.config),
        has_fallback=other_agent is not None,
        has_new_cap=agent is not None and _has_outdated_cap(draft) and not _is_at_cap(draft),
        merge=_automatic_merge(draft, ended.turn),
        auto_merge=draft.record.settings.auto_merge,
        check=draft.record.check,
        postponed=former.retry if former else None,
        now=context.wall,
        jitter=context.random(),
    )
    then = chains.after_turn(ended, remedies)
    if not isinstance(then, NextTurn):
        return then
    if other_agent and then.cause is Cause.FALLBACK:
        fallback.switch(draft, other_agent, then.retry)
        return attrs.evolve(then, retry=None)
    if then.starts_afresh or (ended.reason == Code.STALLED and agent and not agent.is_replaceable):
        agent_process.leave_conversation(draft, with_recap=True)
    return then


def _automatic_merge(draft: Draft, turn: TurnRecord) -> MergeOrder | None:
    """The merge that this turn's success would begin, if it is the last of the session's work."""
    state, settings = draft.state, draft.record.settings
    is_last = len(state.queue) == 1 and not any(each.is_unfinished for each in state.interrupted)
    if not (
        settings.auto_merge and draft.record.check and is_last and work.has_changes(draft.record)
    ):
        return None
    attempts = turn.chain.goal.max_attempts
    return MergeOrder(squash=settings.squash, fix=True, max_attempts=attempts, is_automatic=True)


def _deactivate(draft: Draft, reason: str, check: e.CheckEnded | None) -> None:
    """The active turn is ending. Whatever of it is still open was cut short."""
    state, turn, phase = draft.state, draft.head, draft.active.phase
    for call_id, title in state.open_calls.items():
        draft.emit(e.ToolUpdated(tool_call_id=call_id, title=title, status="cancelled"), turn)
    if state.command_process and not check:
        draft.do(KillCommand())
    if isinstance(phase, Checking) and phase.is_announced and not check:
        draft.emit(e.CheckEnded(exit_status=None, interrupted=True), turn)
    if state.agent and not state.agent.ready and isinstance(reason, Reason | Code):
        agent_process.retire(draft, reason)  # Nobody waits for it to come up any more.
    if draft.record.work and draft.record.work.is_outdated:  # Its agent's end was never heard.
        draft.record = work.with_measurement(draft.record, None)
    state.active, state.stalled, state.last_denial = None, False, None
    state.open_calls, state.calls_completed, state.stored_bytes = {}, 0, 0


def _record_end(draft: Draft, ended: End, followed_by: str | None) -> TurnInfo:
    state, outcome, reason, error = draft.state, ended.outcome, ended.reason, ended.error
    event = e.TurnEnded(outcome=outcome, reason=reason, error=error, followed_by=followed_by)
    event = draft.emit(event, ended.turn)
    info = evolve(ended.turn.info, outcome=outcome, reason=reason, error=error)
    info = evolve(info, followed_by=followed_by, ended_at=event.at)
    turn = draft.save_turn(evolve(draft.latest(ended.turn), info=info, feedback=None))
    if draft.head.id == turn.id:
        state.retry_waits = False
    state.queue = tuple(each for each in state.queue if each.id != turn.id)

    # A turn with a follow-up is history: it does not count for the state, and rings no bell.
    if not followed_by:
        # A person's merge that is resumed behind a prompt takes the place of the automatic one.
        stands_in = turn.chain.merge and info.follows and draft.record.settings.auto_merge
        if ended.leaves_work_undone or (stands_in and reason == Reason.MERGE_FAILED):
            unfinished.keep(draft, turn)
        draft.do(Notify(event))
    is_final = turn.started and not (followed_by or state.queue or ended.leaves_work_undone)
    is_outlasting = is_final and state.last_turn != turn
    standing = draft.record.outlasted if turn.chain.merge else None
    outlasted = turn.info if is_outlasting else standing
    draft.record = evolve(draft.record, updated_at=event.at, outlasted=outlasted)
    return turn.info
