"""Every transition of a session.

A session has a queue of turns and at most one agent process. Each turn takes this path, and can
leave it for its end at any point:

    queued --begin_turn--> active --send_prompt--> started --agent_reported--> ended

While a turn is *active* it has the agent, which may still be starting. Once it is *started* its
prompt may have reached the agent, so it is never sent again. Every end goes through `_end_turn`,
which asks `decide` for the outcome and `after_turn` what becomes of the queue.

An agent is *retired* when it should get no further turn. `settle`, which ends every step, stops a
retired agent as soon as it has no turn, and the next turn begins when `agent_gone` has said so.

Each public function here is one thing that can happen. It takes a `Step`, changes the state in it,
and leaves there what to store and what to do. It refuses by raising, which changes nothing.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from math import inf
from typing import cast

from kandev_trio.model import advice, codec, limits, link, policy, resuming, usage
from kandev_trio.model import events as e
from kandev_trio.model.agents import Agent, recognise
from kandev_trio.model.checks import shorten
from kandev_trio.model.classifier import CODES, classify
from kandev_trio.model.errors import InvalidRequest, Unavailable
from kandev_trio.model.info import TurnInfo
from kandev_trio.model.link import Fault, Phase
from kandev_trio.model.outcome import (
    AGENTCTL_EXITED,
    BACKEND_CRASH,
    BACKEND_SHUTDOWN,
    Facts,
    Outcome,
    after_turn,
    decide,
)
from kandev_trio.model.policy import Answer
from kandev_trio.model.prompts import CONTINUATION, PROMPT_PREVIEW_CHARACTERS
from kandev_trio.model.records import PromptRecord, TurnRecord
from kandev_trio.model.session import folder
from kandev_trio.model.session.effects import Abort, Classified, Ended, Notify, Send, Started
from kandev_trio.model.session.state import AgentState, Pending, still_open
from kandev_trio.model.session.step import Step
from kandev_trio.model.settings import McpServer, Policy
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
    turn = _enqueue(step, new)
    return step.save_turn(evolve(turn, request_id=request_id, superseded=superseded))


def resume(step: Step, prompts: Sequence[PromptRecord], *, fresh: bool) -> list[TurnRecord]:
    """Queue the prompts that take up the interrupted turns.

    With `fresh`, a session at rest goes on in a new conversation, also if there are none.
    """
    _admit_turns(step)
    if fresh and not step.state.queue:
        _leave_conversation(step)
    return [_enqueue(step, each) for each in prompts]


def cancel(step: Step, turn_id: str | None) -> None:
    """Cancel every open turn. But if a turn is named that has not started, cancel only that."""
    state = step.state
    too_late = step.context.shutting_down or not state.queue
    if too_late and state.last_turn and (state.queue or state.interrupted):
        # Its turns end `stopped` all the same, but they must not come back unasked.
        step.update_record(cancelled_run=state.last_turn.run)
    if step.context.shutting_down:
        return
    named = [turn for turn in state.queue if turn.id == turn_id]
    for turn in state.queue if turn_id is None or (named and named[0].started) else named:
        _cancel_turn(step, turn, "user")
    if turn_id is None:
        _cancel_requests(step, "cancel")


def withdraw(step: Step, turn_id: str) -> None:
    """Cancel one turn that has not started, and never anything else."""
    _admit(step)
    turn = step.state.open_turn(turn_id)
    if turn is None or turn.started:
        why = "has started already" if turn else "is not queued"
        raise InvalidRequest(f"turn {shorten(turn_id)!r} {why}, so it cannot be withdrawn")
    _cancel_turn(step, turn, "user")


def respond(step: Step, permission_id: str, option_id: str | None, by: str = "user") -> None:
    """A client answers a permission request: for a person, or because there is nobody to ask."""
    _admit(step)
    pending = step.state.requests.get(permission_id)
    if pending is None:
        raise InvalidRequest(f"no permission request {permission_id!r} is waiting")
    offered = [option.option_id for option in pending.request.options]
    if option_id is not None and option_id not in offered:
        raise InvalidRequest(f"no option {shorten(option_id)!r}; offered: {', '.join(offered)}")
    if by == "nobody" and policy.allows(pending.request, option_id):
        raise InvalidRequest("an answer by nobody can only deny")
    _resolve(step, permission_id, Answer(option_id=option_id, by=by))


def change_settings(
    step: Step,
    *,
    permissions: Policy | None,
    model: str | None,
    mode: str | None,
    mcp_servers: Mapping[str, McpServer] | None,
    agent_options: Mapping[str, str] | None = None,
) -> None:
    """Change those that are not None. An empty string goes back to the agent's default."""
    _admit(step)
    before, agent = step.state.record, step.state.agent
    for_agent = {
        "model": before.model if model is None else model or None,
        "mode": before.mode if mode is None else mode or None,
        "mcp_servers": before.mcp_servers if mcp_servers is None else mcp_servers,
        "agent_options": before.agent_options if agent_options is None else agent_options,
    }
    if evolve(before, **for_agent) != before:
        if agent and not agent.is_replaceable:
            raise InvalidRequest(
                "new settings need a new agent process, and this agent cannot load its "
                "conversation into one; start a new session"
            )
        _retire_agent(step, "settings_changed")
    step.update_record(permissions=permissions or before.permissions, **for_agent)
    for pending in step.state.requests.values():
        if answer := _judge(step, pending):
            _resolve(step, pending.request.permission_id, answer)


def environment_given(step: Step) -> None:
    """A client has given the session an environment. An agent must not go on with the daemon's."""
    agent = step.state.agent
    if not step.state.record.has_own_environment:
        step.update_record(has_own_environment=True)
    if agent and agent.environment == "daemon" and agent.is_replaceable:
        _retire_agent(step, "settings_changed")


def begin_removal(step: Step) -> None:
    """From here on it takes no turn, so that what is checked stays true until it is deleted."""
    _admit_turns(step)
    step.state.removing = True


def stop_for_removal(step: Step) -> None:
    """Nothing would be lost that the person has not given up, so its turns and its agent go."""
    if step.state.queue:
        cancel(step, None)
    _retire_agent(step, "session_removed")


def abandon_removal(step: Step) -> None:
    """The session stays after all."""
    step.state.removing = False


# A turn runs.


def agent_starting(step: Step, execution_id: str, agent: Agent, environment: str) -> None:
    """An agent process is being started for the head of the queue."""
    step.state.agent = AgentState(execution_id=execution_id, agent=agent, environment=environment)
    begin_turn(step)
    if environment == "daemon" and step.state.record.has_own_environment:
        step.emit(_ENVIRONMENT_LOST, step.state.active_turn)


def begin_turn(step: Step) -> None:
    """The head of the queue gets the agent."""
    step.state.head_is_active, step.state.stored_bytes = True, 0
    folder.tell_warnings(step)


def send_prompt(step: Step, sent: PromptRecord) -> None:
    """The agent is ready for the active turn. `turn.started` is stored before the prompt goes."""
    state, turn = step.state, step.state.queue[0]
    assert state.agent is not None and state.agent.ready is not None
    ready = state.agent.ready
    is_same = ready.conversation_id == state.record.conversation_id
    sent = resuming.as_sent(sent, state.record, is_same=is_same)
    if sent.has_images and "images" not in ready.abilities.capabilities:
        fail_turn(step, Fault(phase=Phase.SETTINGS, message="the agent takes no images"))
        return
    step.update_turn(turn, started_at=step.emit(e.TurnStarted(), turn).at)
    state.first_in_conversation = state.record.conversation_is_empty or not is_same
    step.update_record(
        conversation_id=ready.conversation_id,
        conversation_is_empty=state.first_in_conversation,
        known_as=ready.abilities.name,
    )
    command = sent.text.split(maxsplit=1)[0]
    state.clears_conversation = command in recognise(ready.abilities.name).clearing_prompts
    state.turn_deadline = step.context.clock + (sent.timeout or inf)
    notice = step.context.config.stall_notice
    step.do(Send(link.Prompt(text=sent.text, attachments=sent.attachments, stall_notice=notice)))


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
        if not (state.head_is_active or step.context.shutting_down):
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
    if cannot_load and state.head_is_active and state.record.conversation_is_empty:
        step.update_record(conversation_id=None)  # The turn goes on, with another process.
        step.emit(_CONVERSATION_REPLACED, state.active_turn)
    elif state.head_is_active or (state.queue and phase is Phase.INTERNAL):
        turn = state.queue[0]
        unsent_by = AGENTCTL_EXITED if phase is Phase.RUNTIME and not turn.started else None
        _end_turn(step, turn, Facts(shutting_down=shutting_down, left_unsent_by=unsent_by), fault)
    elif fault and not state.agent.stop_reason:
        _report_failure(step, fault, None)
    cause = AGENTCTL_EXITED if phase is Phase.RUNTIME else "agent_exited"
    _forget_agent(step, state.agent.stop_reason or cause)


def time_passed(step: Step) -> None:
    """Act on the deadlines that are due. `State.next_deadline` says when that is needed."""
    state, clock = step.state, step.context.clock
    for permission_id, pending in state.requests.items():
        if pending.deny_at <= clock:
            refusal = Answer(option_id=pending.request.option("reject_once"), by="timeout")
            _resolve(step, permission_id, refusal)
    if (turn := state.active_turn) and state.turn_deadline <= clock:
        state.turn_deadline = inf
        if turn.cancel:
            _retire_agent(step, "cancel_ignored")
            _stop_agent(step, _STUBBORN_PATIENCE_SECONDS)
        else:
            _cancel_turn(step, turn, "timeout")
    if state.idle_deadline(step.context.config.idle_agent_timeout) <= clock:
        _retire_agent(step, "idle")
    if state.agent and state.agent.abort_at <= clock:
        step.update_agent(abort_at=inf)
        step.do(Abort(None))


def settle(step: Step) -> None:
    """The last part of every step. In a shutdown, agents are stopped by its clock instead."""
    agent = step.state.agent
    is_done = agent and agent.stop_reason and not (agent.stop_sent or step.state.head_is_active)
    if is_done and not step.context.shutting_down:
        _stop_agent(step, STOP_PATIENCE_SECONDS)


# The supervisor stops, or has stopped.


def interrupt_for_shutdown(step: Step) -> None:
    """Ask the agent to wind the active turn down, or end the turn if it has not started."""
    if turn := step.state.active_turn:
        if turn.started:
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


def _end_turn(step: Step, turn: TurnRecord, facts: Facts, fault: Fault | None = None) -> None:
    """Every route to a turn's end comes through here."""
    state = step.state
    outcome, reason = decide(evolve(facts, cancel=turn.cancel))
    for permission_id, pending in state.requests.items():
        if pending.request.turn_id == turn.id:
            _resolve(step, permission_id, Answer(option_id=None, by="turn_ended"))
    error = None
    if reason is None:
        unexplained = Fault(phase=Phase.EXIT, message="the agent stopped")
        error = _report_failure(step, fault or unexplained, turn)
        reason = error.code
    if state.active_turn and state.active_turn.id == turn.id:
        _release_agent(step, turn, reason)
    end = step.emit(e.TurnEnded(outcome=outcome, reason=reason, error=error), turn)
    turn = step.update_turn(turn, ended_at=end.at, outcome=outcome, reason=reason, error=error)
    step.update_record()
    state.queue = tuple(each for each in state.queue if each.id != turn.id)
    if outcome in (Outcome.FAILED, Outcome.STOPPED):
        state.interrupted += (turn,)
    step.do(Ended(turn.info, suppressed_error=fault is not None and reason == BACKEND_SHUTDOWN))
    step.do(Notify(end))
    if stop := after_turn(outcome, reason):
        _end_queue(step, Facts(left_unsent_by=stop.left_unsent_by))


def _end_queue(step: Step, facts: Facts) -> None:
    while step.state.queue:
        _end_turn(step, step.state.queue[0], facts)


def _facts(step: Step, *, answer: str | None = None, left_unsent_by: str | None = None) -> Facts:
    """For an end that is observed now."""
    shutting_down = step.context.shutting_down
    return Facts(answer=answer, shutting_down=shutting_down, left_unsent_by=left_unsent_by)


def _report_failure(step: Step, fault: Fault, turn: TurnRecord | None) -> e.Failure:
    """Only a real failure comes here: it runs the classifier and publishes `agent.failed`."""
    agent = step.state.agent
    error = classify(fault, agent.agent if agent else None)
    error = evolve(error, hint=advice.hint(error, step.state.record.name))
    step.do(Classified(error, turn.id if turn else None))
    if agent:
        step.emit(e.AgentFailed(execution_id=agent.execution_id, error=error), turn)
        if not CODES[error.code].keeps_agent:
            _retire_agent(step, error.code)
    return error


# Turns.


def _admit(step: Step) -> None:
    if step.context.shutting_down:
        raise Unavailable("the supervisor is shutting down")


def _admit_turns(step: Step) -> None:
    if step.state.removing:
        raise InvalidRequest(f"{step.state.record.name} is being removed")
    _admit(step)


def _enqueue(step: Step, new: PromptRecord) -> TurnRecord:
    state = step.state
    run = state.last_turn.run if state.last_turn else 0
    if not state.queue:
        run, state.interrupted = run + 1, ()
    number, turn_id = step.context.name_turn()
    info = TurnInfo(
        id=turn_id,
        session_id=state.record.id,
        prompt=new.text[:PROMPT_PREVIEW_CHARACTERS],
        prompt_truncated=len(new.text) > PROMPT_PREVIEW_CHARACTERS,
        first_seq=state.last_seq + 1,
        queued_at=step.context.at,
        continuation=new.continues is not None,
    )
    turn = step.save_turn(TurnRecord(number=number, run=run, info=info))
    state.queue += (turn,)
    step.prompts[number] = new
    names = tuple(attachment.uri for attachment in new.attachments)
    step.emit(e.TurnQueued(prompt=new.text, attachments=names), turn)
    return turn


def _cancel_turn(step: Step, turn: TurnRecord, reason: str) -> None:
    if turn.cancel:
        return
    turn = step.save_turn(evolve(step.turns.get(turn.number, turn), cancel=reason))
    if turn.started:
        step.state.turn_deadline = step.context.clock + CANCEL_SECONDS
        _interrupt_agent(step, "cancel", await_commands=True)
    else:
        _end_turn(step, turn, _facts(step))


def _release_agent(step: Step, turn: TurnRecord, reason: str) -> None:
    """The active turn is ending. Its calls are still open only if agentctl did not report that."""
    state = step.state
    for call_id, title in state.open_calls.items():
        step.emit(e.ToolUpdated(tool_call_id=call_id, title=title, status="cancelled"), turn)
    if state.agent and not state.agent.ready:
        _retire_agent(step, reason)  # Nobody waits for it to come up any more.
    state.head_is_active, state.turn_deadline, state.stalled = False, inf, False
    state.open_calls, state.stored_bytes = {}, 0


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
    if updates and state.head_is_active:
        state.open_calls = still_open(state.open_calls, updates)


def _on_message(step: Step, message: object) -> None:
    agent, turn = step.state.agent, step.state.active_turn
    match message:
        case link.Ready():
            _on_ready(step, message)
        case link.Answered() if turn and turn.started:
            _on_answered(step, turn, message)
        case link.Asked():
            _on_asked(step, message)
        case link.Withdrawn() if message.permission_id in step.state.requests:
            _resolve(step, message.permission_id, Answer(option_id=None, by="agent"))
        case link.Stalled() if turn:
            step.state.stalled = True
            step.do(Notify(step.emit(message.event, turn)))
        # Some agents take a title from the latest prompt, which may be our own.
        case link.Titled() if not message.title.startswith(CONTINUATION[:30]):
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
    state = step.state
    if answer.fault and answer.empty:  # Its only words, if any, were the error.
        step.update_record(conversation_is_empty=state.first_in_conversation)
    elif answer.stop_reason not in (None, "cancelled"):
        step.update_record(conversation_is_empty=False)
        step.update_turn(turn, empty_answer=answer.empty)
        if state.clears_conversation:
            _leave_conversation(step)
    _end_turn(step, turn, _facts(step, answer=answer.stop_reason), answer.fault)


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
    state, turn = step.state, step.state.active_turn
    pending = Pending(
        request=step.emit(asked.request, turn),
        reads_only=asked.reads_only,
        deny_at=step.context.clock + (step.context.config.permission_timeout or inf),
    )
    state.requests = {**state.requests, asked.request.permission_id: pending}
    if answer := _judge(step, pending):
        _resolve(step, asked.request.permission_id, answer)
    else:
        step.do(Notify(pending.request))


def _judge(step: Step, pending: Pending) -> Answer | None:
    turn = step.state.active_turn
    if step.context.shutting_down:
        return Answer(option_id=None, by=BACKEND_SHUTDOWN)
    if turn and turn.cancel:
        return Answer(option_id=None, by="cancel")
    return policy.judge(pending.request, pending.reads_only, step.state.record, step.context.home)


def _cancel_requests(step: Step, by: str) -> None:
    for permission_id in step.state.requests:
        _resolve(step, permission_id, Answer(option_id=None, by=by))


def _resolve(step: Step, permission_id: str, answer: Answer) -> None:
    state, option_id, by = step.state, answer.option_id, answer.by
    state.requests = remaining = dict(state.requests)
    request = remaining.pop(permission_id).request
    turn = state.open_turn(request.turn_id)
    step.emit(e.PermissionResolved(permission_id=permission_id, option_id=option_id, by=by), turn)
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
