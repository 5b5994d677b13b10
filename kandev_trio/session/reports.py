"""What each thing that an agent reports does to its session."""

from math import inf

from kandev_trio.agents import usage
from kandev_trio.agents.presets import recognise
from kandev_trio.permissions.policy import Answer
from kandev_trio.protocol import codec, link
from kandev_trio.protocol import events as e
from kandev_trio.protocol.outcome import decide
from kandev_trio.protocol.records import CostCounter, TurnRecord
from kandev_trio.protocol.values import evolve
from kandev_trio.session import caps, chains, execution, permissions, turns
from kandev_trio.session.effects import Notify, Started
from kandev_trio.session.state import still_open
from kandev_trio.session.step import Step

_TOOL_UPDATED = e.ToolUpdated.type.encode()
_SIGNS_OF_WORK = {each.type.encode() for each in (e.MessageChunk, e.ToolUpdated, e.PlanUpdated)}


def on_output(step: Step, events: list[link.Encoded]) -> None:
    """Store events as they came, and note what they show of the turn's progress."""
    state = step.state
    # The message that is judged must stay the turn's last, whatever the agent adds meanwhile.
    is_late = state.active and state.active.prompt.output is not None and not state.is_with_agent
    turn = None if is_late else state.active_turn
    step.append(events, turn)
    if state.record.conversation_is_empty and any(kind in _SIGNS_OF_WORK for kind, _ in events):
        step.update_record(conversation_is_empty=False)
    updates = [link.without_payload(fields) for kind, fields in events if kind == _TOOL_UPDATED]
    if updates and turn:
        state.open_calls = still_open(state.open_calls, updates)
        state.made_progress |= any(update["status"] == "completed" for update in updates)


def on_message(step: Step, message: object) -> None:
    """Act on one message from agentctl. One that has come too late changes nothing."""
    agent, turn = step.state.agent, step.state.active_turn
    match message:
        case link.Ready():
            _on_ready(step, message)
        case link.Answered() if turn and turn.started and step.state.is_with_agent:
            _on_answered(step, turn, message)
        case link.Asked():
            permissions.on_asked(step, message)
        case link.Withdrawn() if message.permission_id in step.state.requests:
            permissions.resolve(step, message.permission_id, Answer(option_id=None, by="agent"))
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
        host=agent.host,
        job_id=agent.job_id,
    )
    step.update_record(
        execution_id=agent.execution_id,
        execution_seq=step.emit(started, turn).seq,
        cost=cost if resumed else CostCounter(starts_again=cost.starts_again),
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
            execution.leave_conversation(step)
    facts = turns.facts_now(step, answer=answer.stop_reason)
    is_done = decide(evolve(facts, cancel=turn.cancel))[1] == "end_turn"
    if is_done and active.prompt.output is not None:
        step.update_active(judging=True, cap_deadline=inf)
    elif is_done and active.prompt.until:
        turns.begin_check(step)
    else:
        turns.end(step, turn, facts, answer.fault)


def _warn_of_blind_cap(step: Step, turn: TurnRecord) -> None:
    record = step.state.record
    if not record.told_cap_unenforced and (notice := caps.unenforced(record, step.context.config)):
        step.emit(notice, turn)
        step.update_record(told_cap_unenforced=True)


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
