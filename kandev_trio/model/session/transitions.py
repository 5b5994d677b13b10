"""Every transition of a session.

A session has a queue of turns and at most one agent process. Each turn takes this path, and can
leave it for its end at any point. The steps in brackets are only for those that need them.

    queued -> [let_retry_go] -> begin_turn -> [set-up] -> [agent_starting] -> send_prompt
           -> agent_reported, up to its answer -> [check] -> ended

A turn is *active* from `begin_turn`. It is *started* once its prompt may have reached the agent, so
it is never sent again. Set-up and checks are *commands*, from `command_starting` to `command_gone`.
Every end goes through `_end_turn`: `decide` gives its outcome, and `after_turn` what follows.

An agent is *retired* when it should get no further turn. `settle`, which ends every step, stops a
retired agent as soon as it has no turn, and the next turn begins when `agent_gone` has said so.

Each public function here is one thing that can happen. It takes a `Step`, changes the state in it,
and leaves there what to store and what to do. It refuses by raising, which changes nothing.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from math import inf
from operator import attrgetter
from typing import Any, cast

import attrs

from kandev_trio.model import advice, caps, chains, codec, limits, link, policy, resuming, usage
from kandev_trio.model import events as e
from kandev_trio.model.agents import Agent, recognise
from kandev_trio.model.chains import End, NextTurn
from kandev_trio.model.checks import shorten
from kandev_trio.model.classifier import CODES, classify
from kandev_trio.model.errors import InvalidRequest, Unavailable
from kandev_trio.model.info import TurnInfo
from kandev_trio.model.link import Fault, Phase
from kandev_trio.model.masking import mask
from kandev_trio.model.outcome import (
    AGENTCTL_EXITED,
    BACKEND_CRASH,
    BACKEND_SHUTDOWN,
    BUDGET,
    CHECK_FAILED,
    FEEDBACK,
    RETRY_EXPIRED,
    Facts,
    Outcome,
    decide,
)
from kandev_trio.model.policy import Answer
from kandev_trio.model.prompts import PROMPT_PREVIEW_CHARACTERS
from kandev_trio.model.records import PromptRecord, TurnRecord
from kandev_trio.model.rules.syntax import check_allow_rules, check_deny_rules
from kandev_trio.model.session import folder
from kandev_trio.model.session.effects import (
    Abort,
    Classified,
    Ended,
    KillCommand,
    Notify,
    Send,
    Started,
)
from kandev_trio.model.session.state import Active, AgentState, Pending, still_open
from kandev_trio.model.session.step import Step
from kandev_trio.model.values import evolve

CANCEL_SECONDS = 3.0
STOP_PATIENCE_SECONDS = 2.0
_STUBBORN_PATIENCE_SECONDS = 1.0
# Beyond its patience, agentctl needs time to sweep and to say so.
_REPORT_SECONDS = 3.0
# About what the journal adds to each event: its number, session, turn and time.
_ENVELOPE_BYTES = 120
_ENVIRONMENT_LOST = e.AgentNotice(
    code="environment_lost",
    message="the environment that this session was given is never stored, and ended with the last "
    "supervisor; this agent gets the supervisor's whole environment",
)
_CONVERSATION_REPLACED = e.AgentNotice(
    code="new_conversation",
    message="the agent cannot load its conversation, in which it had not answered anything yet; "
    "this turn starts a new one, with the prompt as it was first written",
)
_AGENTS_SETTINGS = attrgetter("model", "mode", "mcp_servers", "agent_options")
_SETUP_OUTPUT_CHARACTERS = 4000
_TOOL_UPDATED = e.ToolUpdated.type.encode()
_SIGNS_OF_WORK = {each.type.encode() for each in (e.MessageChunk, e.ToolUpdated, e.PlanUpdated)}


# What people and programs ask for.


def prompt(step: Step, new: PromptRecord, request_id: str | None = None) -> TurnRecord:
    """Queue a prompt, and return its turn. It supersedes the turns that were interrupted."""
    state = step.state
    _admit_turns(step)
    if len(state.queue) > limits.QUEUED_TURNS:
        raise InvalidRequest(
            f"the session has {limits.QUEUED_TURNS} turns queued, which is the limit"
        )
    superseded = tuple(turn.id for turn in state.unsent)
    if not state.queue:
        step.update_record(missed_permissions=0)
    turn = _enqueue(step, NextTurn(prompt=new))
    return step.save_turn(evolve(turn, request_id=request_id, superseded=superseded))


def resume(step: Step, turns: Sequence[NextTurn], *, fresh: bool) -> list[TurnRecord]:
    """Queue the turns that take up the interrupted ones, or start a waiting retry now.

    With `fresh`, a session in which no turn runs goes on in a new conversation in any case.
    """
    state = step.state
    _admit_turns(step)
    if fresh and (state.waiting_retry or not state.queue):
        _leave_conversation(step)
    if state.waiting_retry:
        state.retry_waits = False
        return [step.save_turn(evolve(state.queue[0], retry=None))]
    return [] if state.queue else [_enqueue(step, each) for each in turns]


def cancel(step: Step, place: int | None = None) -> None:
    """Cancel every open turn. If a chain is named, and its open turn has not started, only that."""
    state = step.state
    too_late = step.context.shutting_down or not state.queue
    if too_late and state.last_turn and (state.queue or state.interrupted):
        # Its turns end `stopped` all the same, but they must not come back unasked.
        step.update_record(cancelled_run=state.last_turn.run)
    if step.context.shutting_down:
        return
    named = [turn for turn in state.queue if turn.place == place]
    for turn in state.queue if place is None or (named and named[0].started) else named:
        _interrupt_turn(step, turn, "user")
    if place is None:
        _cancel_requests(step, "cancel")


def hand_over(step: Step) -> None:
    """Cancel every open turn and stop the agent, so that another program can take its place."""
    _admit(step)
    if step.state.agent and not step.state.agent.is_replaceable:
        raise InvalidRequest("this agent cannot load its conversation, so a stop would lose it")
    cancel(step)
    _retire_agent(step, "user")


def withdraw(step: Step, turn_id: str) -> None:
    """Cancel one turn that has not started, and never anything else."""
    _admit(step)
    turn = step.state.open_turn(turn_id)
    if turn is None or turn.started:
        why = "has started already" if turn else "is not queued"
        raise InvalidRequest(f"turn {shorten(turn_id)!r} {why}, so it cannot be withdrawn")
    _interrupt_turn(step, turn, "user")


def respond(
    step: Step,
    permission_id: str,
    option_id: str | None,
    by: str = "user",
    message: str | None = None,
    rule: str | None = None,
) -> None:
    """A client answers a permission request: for a person, or because there is nobody to ask.

    A denial with a `message` interrupts the turn, and a follow-up gives the agent that text.
    A `rule` is kept for the session: as an allow rule with an approval, else as a deny rule.
    """
    _admit(step)
    pending = step.state.requests.get(permission_id)
    if pending is None:
        raise InvalidRequest(f"no permission request {permission_id!r} is waiting")
    offered = [option.option_id for option in pending.request.options]
    if option_id is not None and option_id not in offered:
        raise InvalidRequest(f"no option {shorten(option_id)!r}; offered: {', '.join(offered)}")
    if policy.allows(pending.request, option_id) and (message or by == "nobody"):
        what = "with a message" if message else "by nobody"
        raise InvalidRequest(f"an answer {what} can only deny")
    _resolve(step, permission_id, Answer(option_id=option_id, by=by))
    if rule is not None:
        _keep_rule(step, rule, allows=policy.allows(pending.request, option_id))
    if message:
        _give_feedback(step, message)


def change_settings(step: Step, changes: Mapping[str, object]) -> None:
    """Give these fields of its record new values. The agent's own hold from the next turn."""
    _admit(step)
    before, agent = step.state.record, step.state.agent
    step.update_record(**changes)
    if _AGENTS_SETTINGS(step.state.record) != _AGENTS_SETTINGS(before):
        if agent and not agent.is_replaceable:
            raise InvalidRequest(
                "new settings need a new agent process, and this agent cannot load its "
                "conversation into one; start a new session"
            )
        _retire_agent(step, "settings_changed")
    _judge_again(step)


def environment_given(step: Step) -> None:
    """A client has given the session an environment. An agent must not go on with the daemon's."""
    agent = step.state.agent
    if not step.state.record.has_own_environment:
        step.update_record(has_own_environment=True)
    if agent and agent.environment == "daemon" and agent.is_replaceable:
        _retire_agent(step, "settings_changed")


def begin_removal(step: Step) -> None:
    """From here on it takes no turn, so that what is checked stays true until it is deleted."""
    folder.check_is_free(step)
    _admit(step)
    step.state.removing = True


def stop_for_removal(step: Step) -> None:
    """Nothing would be lost that the person has not given up, so its turns and its agent go."""
    if step.state.queue:
        cancel(step)
    _retire_agent(step, "session_removed")


def abandon_removal(step: Step) -> None:
    """The session stays after all."""
    step.state.removing = False


# A turn runs.


def let_retry_go(step: Step) -> None:
    """The retry at the head of the queue is due, and it is this session's turn to try."""
    step.state.retry_waits = False


def begin_turn(step: Step, its_prompt: PromptRecord) -> None:
    """The head of the queue has a slot."""
    state = step.state
    state.active, state.stored_bytes = Active(prompt=its_prompt), 0
    folder.tell_warnings(step)
    _begin_work(step)


def agent_starting(step: Step, execution_id: str, agent: Agent, environment: str) -> None:
    """An agent process is being started for the active turn."""
    step.state.agent = AgentState(execution_id=execution_id, agent=agent, environment=environment)
    if environment == "daemon" and step.state.record.has_own_environment:
        step.emit(_ENVIRONMENT_LOST, step.state.active_turn)


def send_prompt(step: Step) -> None:
    """The agent is ready for the active turn. `turn.started` is stored before the prompt goes."""
    state = step.state
    assert state.active is not None and state.agent is not None and state.agent.ready is not None
    ready = state.agent.ready
    is_same = ready.conversation_id == state.record.conversation_id
    sent = resuming.as_sent(state.active.prompt, state.record, is_same=is_same)
    if sent.has_images and "images" not in ready.abilities.capabilities:
        fail_turn(step, Fault(phase=Phase.SETTINGS, message="the agent takes no images"))
        return
    _start_turn(step)
    is_first = state.record.conversation_is_empty or not is_same
    clears = sent.text.split(maxsplit=1)[0] in recognise(ready.abilities.name).clearing_prompts
    step.update_active(first_in_conversation=is_first, clears_conversation=clears)
    step.update_record(
        conversation_id=ready.conversation_id,
        conversation_is_empty=is_first,
        known_as=ready.abilities.name,
    )
    notice = step.context.config.stall_notice
    step.do(Send(link.Prompt(text=sent.text, attachments=sent.attachments, stall_notice=notice)))


def command_starting(step: Step) -> None:
    """The active turn's check or set-up command is being started."""
    active, turn = step.state.active, step.state.queue[0]
    assert active is not None and active.command is not None
    step.update_active(command_runs=True)
    if turn.checking:
        attempt = active.prompt.checks_made + 1
        step.emit(e.CheckStarted(command=active.command, attempt=attempt), turn)
    else:
        step.emit(e.AgentNotice(code="setup", message=f"setting up: {active.command}"), turn)


def command_gone(
    step: Step, ran: link.Ran | None, fault: Fault | None, *, shutting_down: bool
) -> None:
    """The command and all that it started have ended. `ran` is None if it was cut short."""
    active = step.state.active
    if active is None or not active.command_runs:
        return  # A shutdown did not wait for it.
    turn, facts = step.state.queue[0], Facts(shutting_down=shutting_down)
    if ran is None or shutting_down or turn.cancel:
        lost_runtime = fault is not None and fault.phase is Phase.RUNTIME
        facts = evolve(facts, left_unsent_by=AGENTCTL_EXITED if lost_runtime else None)
        _end_turn(step, turn, facts, fault)
    elif turn.checking:
        _on_checked(step, turn, e.CheckEnded(exit_status=ran.exit_status, output=ran.output))
    elif ran.exit_status == 0:
        step.update_record(pending_setup=None)
        step.update_active(command=None, command_runs=False)
        _begin_work(step)
    else:
        how = chains.how_it_failed(ran.exit_status)
        output = mask(ran.output[-_SETUP_OUTPUT_CHARACTERS:]).strip()
        message = f"the set-up command {how}" + f". Its output ends:\n{output}" * bool(output)
        _end_turn(step, turn, facts, Fault(phase=Phase.SETUP, message=message))


def fail_turn(step: Step, fault: Fault) -> None:
    """The head of the queue cannot go on, for a cause that is not the agent's answer."""
    if step.state.queue:
        _end_turn(step, step.state.queue[0], _facts(step), fault)


def agent_reported(step: Step, items: Sequence[link.Message | link.Encoded], size: int) -> None:
    """One frame from agentctl, of `size` bytes."""
    state = step.state
    state.stalled = False
    state.stored_bytes += size + _ENVELOPE_BYTES * len(items)
    for kind, run in groupby(items, type):
        if kind is tuple:
            _on_output(step, cast(list[link.Encoded], list(run)))
        else:
            for message in run:
                _on_message(step, message)
    if 0 < (most := step.context.config.max_turn_bytes) <= state.stored_bytes:
        too_much = f"the agent's output has reached max_turn_bytes ({most:,})"
        fault = Fault(phase=Phase.OUTPUT, message=too_much)
        if not (state.is_with_agent or step.context.shutting_down):
            # Now, so that the next turn is not the one to fail.
            _report_failure(step, fault, None)
        step.do(Abort(fault))


def agent_gone(step: Step, fault: Fault | None, *, shutting_down: bool) -> None:
    """The agent and all that it started have ended. There is no fault if we asked for that.

    `shutting_down` is the flag as it stood when the end was observed, which may be a while ago.
    """
    state, phase = step.state, fault.phase if fault else None
    assert state.agent is not None
    if shutting_down:
        _retire_agent(step, BACKEND_SHUTDOWN)
    _cancel_requests(step, "agent_stopped")
    cannot_load = fault is not None and phase is Phase.LOAD and not fault.auth_required
    if cannot_load and state.is_with_agent and state.record.conversation_is_empty:
        step.update_record(conversation_id=None)  # The turn goes on, with another process.
        step.emit(_CONVERSATION_REPLACED, state.active_turn)
    elif state.is_with_agent or (state.queue and not state.active and phase is Phase.INTERNAL):
        turn = state.queue[0]
        unsent_by = AGENTCTL_EXITED if phase is Phase.RUNTIME and not turn.started else None
        _end_turn(step, turn, Facts(shutting_down=shutting_down, left_unsent_by=unsent_by), fault)
    elif fault and not state.agent.stop_reason:
        _report_failure(step, fault, None)
    cause = AGENTCTL_EXITED if phase is Phase.RUNTIME else "agent_exited"
    _forget_agent(step, state.agent.stop_reason or cause)


def time_passed(step: Step) -> None:
    """Act on the deadlines that are due. `State.seconds_until_due` says when that is needed."""
    state, clock, config = step.state, step.context.clock, step.context.config
    for permission_id, pending in state.requests.items():
        if pending.deny_at <= clock:
            refusal = Answer(option_id=pending.request.option("reject_once"), by="timeout")
            _resolve(step, permission_id, refusal)
    if state.active and state.active.cap_deadline <= clock:
        step.update_active(cap_deadline=inf)
        _interrupt_turn(step, state.queue[0], BUDGET)
    if state.active and state.active.deadline <= clock:
        step.update_active(deadline=inf)
        if state.queue[0].cancel:
            _retire_agent(step, "cancel_ignored")
            _stop_agent(step, _STUBBORN_PATIENCE_SECONDS)
        else:
            _interrupt_turn(step, state.queue[0], "timeout")
    if state.retry_expiry(config) <= step.context.wall:
        _end_turn(step, state.queue[0], _facts(step, left_unsent_by=RETRY_EXPIRED))
    if state.idle_deadline(config) <= clock:
        _retire_agent(step, "idle")
    if state.agent and state.agent.abort_at <= clock:
        step.update_agent(abort_at=inf)
        step.do(Abort(None))


def settle(step: Step) -> None:
    """The last part of every step: the rules that hold whatever has happened."""
    if step.context.shutting_down:
        return  # Its own steps end the turns and stop the agent.
    _enforce_caps(step)
    agent = step.state.agent
    if agent and agent.stop_reason and not (agent.stop_sent or step.state.is_with_agent):
        _stop_agent(step, STOP_PATIENCE_SECONDS)


# The supervisor stops, or has stopped.


def interrupt_for_shutdown(step: Step) -> None:
    """Ask the agent to wind the active turn down. If it is not at work on that, end the turn."""
    if turn := step.state.active_turn:
        if turn.started and step.state.is_with_agent:
            _interrupt_agent(step, BACKEND_SHUTDOWN, await_commands=False)
        else:
            _end_turn(step, turn, _facts(step))


def stop_for_shutdown(step: Step) -> None:
    """Every turn that is still open ends, so that no waiter hangs."""
    _end_queue(step, _facts(step))
    _cancel_requests(step, BACKEND_SHUTDOWN)
    _retire_agent(step, BACKEND_SHUTDOWN)


def runtime_lost(step: Step) -> None:
    """agentctl has died, so the turns that wait cannot run. `agent_gone` ends an active one."""
    _end_queue(step, _facts(step, left_unsent_by=AGENTCTL_EXITED))


def recover(step: Step) -> None:
    """Close what a boot that died left open. A shutdown of this boot is not the cause."""
    _cancel_requests(step, BACKEND_CRASH)
    _end_queue(step, Facts(found_open_at_boot=True))
    _forget_agent(step, BACKEND_CRASH)


# The gate.


def _end_turn(
    step: Step,
    turn: TurnRecord,
    facts: Facts,
    fault: Fault | None = None,
    check: e.CheckEnded | None = None,
) -> None:
    """Every route to a turn's end comes through here."""
    state, context, turn = step.state, step.context, step.latest(turn)
    outcome, reason = decide(evolve(facts, cancel=turn.cancel))
    for permission_id, pending in state.requests.items():
        if pending.request.turn_id == turn.id:
            _resolve(step, permission_id, Answer(option_id=None, by="turn_ended"))
    error = None
    if reason is None:
        unexplained = Fault(phase=Phase.EXIT, message="the agent stopped")
        error = _report_failure(step, fault or unexplained, turn)
        reason = error.code
    end = End(turn=turn, outcome=outcome, reason=reason, error=error, check=check)
    if state.active and state.queue[0].id == turn.id:
        end = attrs.evolve(end, prompt=state.active.prompt, made_progress=state.made_progress)
        _deactivate(step, turn, reason)
    retry_for = chains.retry_window(state.record, context.config)
    then = chains.after_turn(end, retry_for=retry_for, now=context.wall, jitter=context.random())
    name = context.name_turn() if isinstance(then, NextTurn) else None
    _record_end(step, end, followed_by=name[1] if name else None)
    step.do(Ended(step.latest(turn).info, fault is not None and reason == BACKEND_SHUTDOWN))
    if isinstance(then, NextTurn):
        _enqueue(step, then, follow_up=name)
    elif then:
        _end_queue(step, Facts(left_unsent_by=then.reason))


def _record_end(step: Step, end: End, followed_by: str | None) -> None:
    state = step.state
    how: dict[str, Any] = {"outcome": end.outcome, "reason": end.reason, "error": end.error}
    event = step.emit(e.TurnEnded(**how, followed_by=followed_by), end.turn)
    turn = step.update_turn(end.turn, **how, followed_by=followed_by, ended_at=event.at)
    step.update_record()
    if state.queue[0].id == turn.id:
        state.retry_waits = False
    state.queue = tuple(each for each in state.queue if each.id != turn.id)
    if followed_by:
        return  # It is history: it does not count for the session's state, and rings no bell.
    if end.check and end.reason == CHECK_FAILED:
        step.update_record(failed_check=turn.id)
    if end.outcome in (Outcome.FAILED, Outcome.STOPPED) or state.record.failed_check == turn.id:
        state.interrupted += (turn,)
    step.do(Notify(event))


def _end_queue(step: Step, facts: Facts) -> None:
    while step.state.queue:
        _end_turn(step, step.state.queue[0], facts)


def _facts(step: Step, *, answer: str | None = None, left_unsent_by: str | None = None) -> Facts:
    """For an end that is observed now."""
    shutting_down = step.context.shutting_down
    return Facts(answer=answer, shutting_down=shutting_down, left_unsent_by=left_unsent_by)


def _report_failure(step: Step, fault: Fault, turn: TurnRecord | None) -> e.Failure:
    """Only a real failure comes here: it runs the classifier and publishes `agent.failed`."""
    agent, active = step.state.agent, step.state.active
    error = classify(fault, agent.agent if agent else None)
    error = evolve(error, hint=advice.hint(error, step.state.record.name))
    step.do(Classified(error, turn.id if turn else None))
    if agent:
        if not (turn and active and active.command):  # A command's failure is not the agent's.
            step.emit(e.AgentFailed(execution_id=agent.execution_id, error=error), turn)
        if not CODES[error.code].keeps_agent:
            _retire_agent(step, error.code)
    return error


# Turns.


def _admit(step: Step) -> None:
    if step.context.shutting_down:
        raise Unavailable("the supervisor is shutting down")


def _admit_turns(step: Step) -> None:
    if step.state.record.archived:
        raise InvalidRequest(f"{step.state.record.name} is archived, and takes no prompts")
    folder.check_is_free(step)
    _admit(step)


def _enqueue(step: Step, new: NextTurn, follow_up: tuple[int, str] | None = None) -> TurnRecord:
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


def _begin_work(step: Step) -> None:
    """Take the active turn to its next part: the set-up, a check alone, or else the agent."""
    assert step.state.active is not None
    if setup := step.state.record.pending_setup:
        step.update_active(command=setup)
    elif step.state.active.prompt.check_only:
        _start_turn(step)
        _begin_check(step)


def _start_turn(step: Step) -> None:
    active, turn = step.state.active, step.state.queue[0]
    assert active is not None
    step.update_turn(turn, started_at=step.emit(e.TurnStarted(), turn).at)
    step.update_active(deadline=step.context.clock + (active.prompt.timeout or inf))


def _interrupt_turn(step: Step, turn: TurnRecord, reason: str) -> None:
    """The first reason stands, except that a person's cancel calls off a follow-up too."""
    turn, active = step.latest(turn), step.state.active
    if turn.cancel:
        if (turn.cancel, reason) == (FEEDBACK, "user"):
            step.save_turn(evolve(turn, cancel=reason))
        return
    turn = step.save_turn(evolve(turn, cancel=reason))
    if active and active.command_runs and turn.id == step.state.queue[0].id:
        step.update_active(deadline=inf)
        step.do(KillCommand())
    elif turn.started and step.state.is_with_agent:
        step.update_active(deadline=step.context.clock + CANCEL_SECONDS)
        _interrupt_agent(step, "cancel", await_commands=True)
    else:
        _end_turn(step, turn, _facts(step))


def _deactivate(step: Step, turn: TurnRecord, reason: str) -> None:
    """The active turn is ending. Whatever of it is still open was cut short."""
    state = step.state
    for call_id, title in state.open_calls.items():
        step.emit(e.ToolUpdated(tool_call_id=call_id, title=title, status="cancelled"), turn)
    if state.active and state.active.command_runs:
        step.do(KillCommand())
        if turn.checking:
            step.emit(e.CheckEnded(exit_status=None), turn)
    if state.agent and not state.agent.ready:
        _retire_agent(step, reason)  # Nobody waits for it to come up any more.
    state.active, state.stalled, state.made_progress = None, False, False
    state.open_calls, state.stored_bytes = {}, 0


def _give_feedback(step: Step, message: str) -> None:
    turn = step.state.active_turn
    if turn and turn.started and not turn.cancel:
        _interrupt_turn(step, step.save_turn(evolve(turn, feedback=message)), FEEDBACK)
    else:  # It asked outside a turn, so there is none to interrupt.
        _admit_turns(step)
        _enqueue(step, NextTurn(prompt=PromptRecord(text=message), cause="feedback"))


def _begin_check(step: Step) -> None:
    assert step.state.active is not None
    step.save_turn(evolve(step.state.queue[0], checking=True))
    step.update_active(command=step.state.active.prompt.until, cap_deadline=inf)


def _on_checked(step: Step, turn: TurnRecord, check: e.CheckEnded) -> None:
    step.emit(check, turn)
    step.update_active(command_runs=False)
    passed = check.exit_status == 0
    if passed:
        step.update_turn(turn, check_passed=True)
        step.update_record(missed_permissions=0)  # The work is done, whatever was denied.
    _end_turn(step, turn, Facts(answer="end_turn" if passed else CHECK_FAILED), check=check)


def _enforce_caps(step: Step) -> None:
    state = step.state
    if not state.queue:
        return
    if not caps.is_reached(state.record, step.context.config):
        if state.active and state.active.cap_deadline < inf:  # The cap has been raised in time.
            step.update_active(cap_deadline=inf)
    elif state.active is None:
        _end_queue(step, Facts(left_unsent_by=BUDGET))
    elif not state.queue[0].started:
        _interrupt_turn(step, state.queue[0], BUDGET)
    elif state.is_with_agent and not state.queue[0].cancel and state.active.cap_deadline == inf:
        step.update_active(cap_deadline=step.context.clock + caps.SECONDS_TO_ANSWER)


# The agent.


def _retire_agent(step: Step, reason: str) -> None:
    """The next turn gets a new agent process."""
    if step.state.agent and not step.state.agent.stop_reason:
        step.update_agent(stop_reason=reason)


def _interrupt_agent(step: Step, by: str, *, await_commands: bool) -> None:
    _cancel_requests(step, by)  # Gemini does not answer a cancel while it waits for a permission.
    step.do(Send(link.Cancel(await_commands=await_commands)))


def _stop_agent(step: Step, patience: float) -> None:
    step.update_agent(stop_sent=True, abort_at=step.context.clock + patience + _REPORT_SECONDS)
    step.do(Send(link.Stop(patience=patience)))


def _forget_agent(step: Step, reason: str) -> None:
    step.state.agent = None
    if execution_id := step.state.record.execution_id:
        step.emit(e.AgentStopped(execution_id=execution_id, reason=reason), None)
        step.update_record(execution_id=None)


def _on_output(step: Step, events: list[link.Encoded]) -> None:
    state = step.state
    step.append(events, state.active_turn)
    if state.record.conversation_is_empty and any(kind in _SIGNS_OF_WORK for kind, _ in events):
        step.update_record(conversation_is_empty=False)
    updates = [link.without_payload(fields) for kind, fields in events if kind == _TOOL_UPDATED]
    if updates and state.active:
        state.open_calls = still_open(state.open_calls, updates)
        state.made_progress |= any(update["status"] == "completed" for update in updates)


def _on_message(step: Step, message: object) -> None:
    agent, turn = step.state.agent, step.state.active_turn
    match message:
        case link.Ready():
            _on_ready(step, message)
        case link.Answered() if turn and turn.started and step.state.is_with_agent:
            _on_answered(step, turn, message)
        case link.Asked():
            _on_asked(step, message)
        case link.Withdrawn() if message.permission_id in step.state.requests:
            _resolve(step, message.permission_id, Answer(option_id=None, by="agent"))
        case link.Stalled() if turn:
            step.state.stalled = True
            step.do(Notify(step.emit(message.event, turn)))
        case link.Titled() if not chains.is_our_own(message.title):
            step.emit(e.SessionUpdated(title=message.title), turn)
            step.update_record(title=message.title)
        case link.Configured() if turn and turn.started:
            _on_configured(step, message)
        case link.Gone(exited_cleanly=True) if agent:
            # After an unexplained error, the engine behind an adapter may have died unsaved.
            if agent.stop_reason != "agent_runtime_error":
                step.update_record(cost=usage.after_clean_exit(step.state.record.cost))
        case link.Metered():
            _on_metered(step, message)


def _on_ready(step: Step, ready: link.Ready) -> None:
    agent, turn = step.state.agent, step.state.active_turn
    assert agent is not None
    resumed = ready.conversation_id == step.state.record.conversation_id
    cost = usage.after_load(step.state.record.cost, recognise(ready.abilities.name))
    step.update_agent(ready=ready)
    started = e.AgentStarted(
        execution_id=agent.execution_id,
        pid=ready.pid,
        resumed=resumed,
        environment=agent.environment,
    )
    step.update_record(
        execution_id=agent.execution_id,
        execution_seq=step.emit(started, turn).seq,
        cost=cost if resumed else usage.CostCounter(starts_again=cost.starts_again),
    )
    step.do(Started(ready.pid, turn.id if turn else None))


def _on_answered(step: Step, turn: TurnRecord, answer: link.Answered) -> None:
    active = step.state.active
    assert active is not None
    if answer.fault and answer.empty:  # Its only words, if any, were the error.
        step.update_record(conversation_is_empty=active.first_in_conversation)
    elif answer.stop_reason not in (None, "cancelled"):
        step.update_record(conversation_is_empty=False)
        step.update_turn(turn, empty_answer=answer.empty)
        _warn_of_blind_cap(step, turn)
        if active.clears_conversation:
            _leave_conversation(step)
    facts = _facts(step, answer=answer.stop_reason)
    if active.prompt.until and decide(evolve(facts, cancel=turn.cancel))[1] == "end_turn":
        _begin_check(step)
    else:
        _end_turn(step, turn, facts, answer.fault)


def _warn_of_blind_cap(step: Step, turn: TurnRecord) -> None:
    record = step.state.record
    if not record.told_cap_unenforced and (notice := caps.unenforced(record, step.context.config)):
        step.emit(notice, turn)
        step.update_record(told_cap_unenforced=True)


def _leave_conversation(step: Step) -> None:
    step.update_record(conversation_id=None, conversation_is_empty=False)
    _retire_agent(step, "fresh_conversation")


def _on_configured(step: Step, now: link.Configured) -> None:
    """A new process must not undo what this one has changed, such as leaving plan mode."""
    agent, record = step.state.agent, step.state.record
    if agent and not agent.stop_reason:  # Otherwise the person may have chosen anew meanwhile.
        options = record.agent_options.items()
        step.update_record(
            model=record.model and (now.model or record.model),
            mode=record.mode and (now.mode or record.mode),
            agent_options={name: now.agent_options.get(name, chosen) for name, chosen in options},
        )


def _on_metered(step: Step, report: link.Metered) -> None:
    record, turn = step.state.record, step.state.active_turn
    spent, cost = usage.spent(report, record.cost)
    total = usage.total(record.usage, spent)
    context = {"context_used": report.context_used, "context_size": report.context_size}
    step.emit(e.UsageUpdated(**codec.to_json(total) | context), turn)
    step.update_record(usage=total, cost=cost)
    if turn:
        step.update_turn(turn, usage=usage.total(turn.info.usage, spent))


# Permission requests.


def _on_asked(step: Step, asked: link.Asked) -> None:
    state, context, request = step.state, step.context, asked.request
    answer = _judge(step, asked)
    if answer is None:
        request = evolve(
            request, suggested_rule=policy.suggest_rule(asked, state.record, context.home)
        )
    request = step.emit(request, state.active_turn)
    deny_at = context.clock + (context.config.permission_timeout or inf)
    pending = Pending(asked=evolve(asked, request=request), deny_at=deny_at)
    state.requests = {**state.requests, request.permission_id: pending}
    if answer:
        _resolve(step, request.permission_id, answer)
    else:
        step.do(Notify(request))


def _judge(step: Step, asked: link.Asked) -> Answer | None:
    turn, context = step.state.active_turn, step.context
    if context.shutting_down:
        return Answer(option_id=None, by=BACKEND_SHUTDOWN)
    if turn and turn.cancel:
        return Answer(option_id=None, by="cancel")
    return policy.judge(asked, step.state.record, context.config, context.home)


def _judge_again(step: Step) -> None:
    for permission_id, pending in step.state.requests.items():
        if answer := _judge(step, pending.asked):
            _resolve(step, permission_id, answer)


def _keep_rule(step: Step, rule: str, *, allows: bool) -> None:
    (check_allow_rules if allows else check_deny_rules)([rule], "rule")
    name = "allow" if allows else "deny"
    step.update_record(**{name: tuple(dict.fromkeys((*getattr(step.state.record, name), rule)))})
    _judge_again(step)


def _cancel_requests(step: Step, by: str) -> None:
    for permission_id in step.state.requests:
        _resolve(step, permission_id, Answer(option_id=None, by=by))


def _resolve(step: Step, permission_id: str, answer: Answer) -> None:
    state, option_id, by = step.state, answer.option_id, answer.by
    state.requests = remaining = dict(state.requests)
    request = remaining.pop(permission_id).request
    turn = state.open_turn(request.turn_id)
    resolved = e.PermissionResolved(
        permission_id=permission_id, option_id=option_id, by=by, rule=answer.rule
    )
    step.emit(resolved, turn)
    if answer.notice:
        step.emit(answer.notice, turn)
    if by == "timeout":
        step.update_record(missed_permissions=state.record.missed_permissions + 1)
    if turn:
        info = turn.info
        step.update_turn(
            turn,
            permissions_allowed=info.permissions_allowed + policy.allows(request, option_id),
            permissions_denied=info.permissions_denied + policy.denies(request, option_id, by),
            permissions_timed_out=info.permissions_timed_out + (by == "timeout"),
        )
    if state.agent:
        step.do(Send(link.Permit(permission_id=permission_id, option_id=option_id)))
