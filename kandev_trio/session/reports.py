"""The transitions for what agentctl tells us: an agent's frames, a process's end, a broken link."""

from collections.abc import Sequence
from itertools import groupby
from typing import cast

import attrs
import orjson

from kandev_trio.permissions.policy import Answer
from kandev_trio.protocol import events as e
from kandev_trio.protocol import link
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.masking import mask
from kandev_trio.protocol.outcome import AGENT_CANCELLED, By, Code, Reason
from kandev_trio.protocol.packets import Packet
from kandev_trio.protocol.values import evolve
from kandev_trio.session import agent_process, approvals, chains, merges, metering, turns
from kandev_trio.session.draft import Abort, Draft, KillCommand, LogStart, Notify
from kandev_trio.session.state import (
    AtCommand,
    Checking,
    CheckingMerge,
    Contact,
    Prompted,
    still_open,
)
from kandev_trio.session.turns import Facts

# About what the journal adds to each event: its number, session, turn and time.
_ENVELOPE_BYTES = 120
_SETUP_OUTPUT_CHARACTERS = 4000
_TOOL_UPDATED = e.ToolUpdated.type.encode()
_CHUNK = e.MessageChunk.type.encode()
_SIGNS_OF_WORK = {each.type.encode() for each in (e.MessageChunk, e.ToolUpdated, e.PlanUpdated)}
_CONVERSATION_REPLACED = e.AgentNotice(
    code="new_conversation",
    message="the agent cannot load its conversation, in which it had not answered anything yet; "
    "this turn starts a new one, with the prompt as it was first written",
)


def agent_reported(
    draft: Draft, items: Sequence[link.Message | link.Encoded], frame: Packet
) -> None:
    """One frame has come from the agent. `items` are its lines."""
    state = draft.state
    if draft.agent.contact is Contact.CATCHING_UP:  # It happened before any shutdown of this boot.
        draft.context = attrs.evolve(draft.context, shutting_down=False)
    if not isinstance(items[-1], link.Gone):  # That counts only once `agent_gone` is stored too.
        state.frames_stored = frame.number
    if state.unconfirmed and state.unconfirmed[0].number <= frame.obeyed:
        state.unconfirmed = tuple(each for each in state.unconfirmed if each.number > frame.obeyed)
    state.stalled = False
    state.stored_bytes += len(frame.lines) + _ENVELOPE_BYTES * len(items)
    for kind, run in groupby(items, type):
        if kind is tuple:
            _on_output(draft, cast(list[link.Encoded], list(run)))
        else:
            for message in run:
                _on_message(draft, message)
    if 0 < (most := draft.context.config.max_turn_bytes) <= state.stored_bytes:
        too_much = f"the agent's output has reached max_turn_bytes ({most:,})"
        fault = Fault(stage=Stage.OUTPUT, message=too_much)
        if not (state.depends_on_agent or draft.context.shutting_down):
            # Now, so that the next turn is not the one to fail.
            agent_process.report_failure(draft, fault, None)
        draft.do(Abort(fault))


def agent_gone(draft: Draft, fault: Fault | None, *, shutting_down: bool) -> None:
    """The agent and all that it started have ended. There is no fault if we asked for that.

    `shutting_down` is the flag as it stood when the end was observed, which may be a while ago.
    """
    state, stage = draft.state, fault.stage if fault else None
    if shutting_down:
        agent_process.retire(draft, Reason.BACKEND_SHUTDOWN)
    elif fault and fault.stopped_by:
        agent_process.retire(draft, fault.stopped_by)
    approvals.cancel_all(draft, By.AGENT_STOPPED)

    cannot_load = fault is not None and stage is Stage.LOAD and not fault.auth_required
    is_our_bug = stage is Stage.INTERNAL and state.queue and not state.active
    if cannot_load and state.depends_on_agent and draft.conversation.is_empty:
        # Nothing is lost with that conversation, so the turn goes on with another process.
        draft.conversation = evolve(draft.conversation, id=None)
        draft.emit(_CONVERSATION_REPLACED, state.active_turn)
    elif state.depends_on_agent or is_our_bug:
        is_unsent = stage is Stage.RUNTIME and not draft.head.started
        stopped_by = Reason.AGENTCTL_EXITED if is_unsent else None
        turns.end(
            draft, draft.head, Facts(shutting_down=shutting_down, stopped_by=stopped_by), fault
        )
    elif fault and not draft.agent.stop_reason:
        agent_process.report_failure(draft, fault, None)
    unasked = Reason.AGENTCTL_EXITED if stage is Stage.RUNTIME else Reason.AGENT_EXITED
    agent_process.forget(draft, draft.agent.stop_reason or unasked)


def command_gone(
    draft: Draft, ran: link.Ran | None, fault: Fault | None, *, shutting_down: bool
) -> None:
    """A setup command or check, and all that it started, has ended. Cut short, it has no `ran`."""
    if not draft.state.command_process:
        return  # Its turn has ended without waiting for it, as in a shutdown.
    for blocked in ran.blocked if ran else ():
        approvals.host_blocked(draft, blocked)
    turn, facts = draft.head, Facts(shutting_down=shutting_down)
    phase = draft.active.phase
    if isinstance(phase, CheckingMerge) and not shutting_down and (ran or turn.cancel):
        ended = e.CheckEnded(exit_status=None, interrupted=True)
        if ran and not turn.cancel:
            ended = e.CheckEnded(exit_status=ran.exit_status, output=ran.output)
        merges.on_checked(draft, phase, ended)
    elif ran is None or shutting_down or turn.cancel:
        if fault and fault.stage is Stage.RUNTIME:
            facts = evolve(facts, stopped_by=Reason.AGENTCTL_EXITED)
        turns.end(draft, turn, facts, fault)
    elif isinstance(draft.active.phase, Checking):
        turns.on_checked(draft, e.CheckEnded(exit_status=ran.exit_status, output=ran.output))
    elif ran.exit_status == 0:
        draft.record = evolve(draft.record, pending_setup=None)
        turns.begin_work(draft)
    else:
        message = f"the setup command {chains.how_it_failed(ran.exit_status)}"
        if output := mask(ran.output[-_SETUP_OUTPUT_CHARACTERS:]).strip():
            message += f".\nIts output ends:\n{output}"
        turns.end(draft, turn, facts, Fault(stage=Stage.SETUP, message=message))


# The link breaks, and comes back.


def detach(draft: Draft, *, link_down: bool = False) -> None:
    """The agent is out of reach, and works on. One break is told once, however often it is seen."""
    agent = draft.state.agent
    if agent and agent.contact is not Contact.DETACHED:
        draft.agent = evolve(agent, contact=Contact.DETACHED)
        if agent.ready:
            event = e.AgentDetached(execution_id=agent.execution_id, link_down=link_down)
            draft.emit(event, draft.state.active_turn)


def attach(draft: Draft) -> None:
    """The agent is heard again. What it did meanwhile comes next."""
    agent = draft.state.agent
    if agent and agent.contact is Contact.DETACHED:
        draft.agent = evolve(agent, contact=Contact.CATCHING_UP)
        if agent.ready:
            draft.emit(e.AgentAttached(execution_id=agent.execution_id), draft.state.active_turn)


def caught_up(draft: Draft) -> None:
    """All of that has been read, so the requests that are still open do wait for an answer."""
    if draft.state.agent and draft.agent.contact is Contact.CATCHING_UP:
        draft.agent = evolve(draft.agent, contact=Contact.LIVE)
        approvals.judge_again(draft)
        approvals.notify_of_held_back(draft)


def inherit(draft: Draft) -> None:
    """A new boot has found the session's processes on a runtime that an earlier one kept."""
    detach(draft)
    if draft.state.agent:
        draft.agent = evolve(draft.agent, kept=True)
    if draft.state.command_process and draft.head.cancel:
        draft.do(KillCommand())  # The earlier boot may not have got so far.


def agent_never_began(draft: Draft) -> None:
    """The order to start it was lost with an earlier boot. A turn that needs one gets another."""
    agent_process.forget(draft, Reason.AGENT_EXITED)


def command_never_began(draft: Draft) -> None:
    """The order to run a check or a setup command was lost. It is given again."""
    if isinstance(phase := draft.state.phase, AtCommand) and phase.process:
        draft.enter(evolve(phase, process=None))
        if draft.head.cancel:
            turns.end(draft, draft.head, turns.facts_now(draft))


# The lines of a frame.


def _on_output(draft: Draft, events: list[link.Encoded]) -> None:
    """Store events as they came, and note what they show of the turn's progress."""
    state, turn = draft.state, draft.state.active_turn
    if turn and turn.chain.goal.output is not None and not state.depends_on_agent:
        turn = None  # The message that is judged must stay its last, whatever the agent adds.
    draft.append(events, turn)
    if draft.conversation.is_empty and any(kind in _SIGNS_OF_WORK for kind, _ in events):
        draft.conversation = evolve(draft.conversation, is_empty=False)
    updates = [link.without_payload(fields) for kind, fields in events if kind == _TOOL_UPDATED]
    if denial := state.last_denial:
        calls = {update["tool_call_id"] for update in updates}
        words = (orjson.loads(fields)["text"] for kind, fields in events if kind == _CHUNK)
        if calls - {denial.tool_call_id, *state.open_calls} or any(map(str.strip, words)):
            state.last_denial = None
    if updates and turn:
        state.open_calls = still_open(state.open_calls, updates)
        state.calls_completed += sum(update["status"] == "completed" for update in updates)


def _on_message(draft: Draft, message: object) -> None:
    """Act on one message from agentctl. One that has come too late changes nothing."""
    turn, phase = draft.state.active_turn, draft.state.phase
    match message:
        case link.Ready():
            _on_ready(draft, message)
        case link.Answered() if isinstance(phase, Prompted):
            _on_answered(draft, phase, message)
        case link.Asked():
            approvals.on_asked(draft, message)
        case link.Withdrawn() if message.permission_id in draft.state.requests:
            approvals.resolve(draft, message.permission_id, Answer(option_id=None, by=By.AGENT))
        case link.Stalled() if turn:
            quiet_since = draft.state.quiet_since  # Our own notice does not break its silence.
            draft.do(Notify(draft.emit(message.event, turn)))
            draft.state.stalled, draft.state.quiet_since = True, quiet_since
        case link.Looping() if turn and isinstance(phase, Prompted):
            _on_looping(draft, message.title)
        case link.Titled() if not chains.is_our_own(message.title):
            draft.emit(e.SessionUpdated(title=message.title), turn)
            draft.record = evolve(draft.record, title=message.title)
        # For a retired agent, the person may have chosen anew meanwhile.
        case link.Configured() if turn and turn.started and not draft.agent.stop_reason:
            _on_configured(draft, message)
        case link.Blocked():
            approvals.host_blocked(draft, message.what)
        case link.Metered():
            metering.on_metered(draft, message)
        case link.Gone() if draft.agent.ready:
            metering.on_exit(draft, message)


def _on_ready(draft: Draft, ready: link.Ready) -> None:
    agent, turn = draft.agent, draft.state.active_turn
    resumed = ready.conversation_id == draft.conversation.id
    draft.agent = evolve(agent, ready=ready)
    started = e.AgentStarted(
        execution_id=agent.execution_id,
        pid=ready.pid,
        resumed=resumed,
        environment=agent.placement.environment,
        host=agent.placement.host,
        job_id=agent.placement.job_id,
    )
    draft.emit(started, turn)
    metering.on_ready(draft, ready.abilities.name, resumed=resumed)
    draft.record = evolve(draft.record, execution_id=agent.execution_id)
    draft.do(LogStart(ready.pid, turn.id if turn else None))


def _on_answered(draft: Draft, phase: Prompted, answer: link.Answered) -> None:
    if answer.fault and answer.empty:  # Its only words, if any, were the error.
        draft.conversation = evolve(draft.conversation, is_empty=phase.is_first_in_conversation)
    elif answer.stop_reason not in (None, AGENT_CANCELLED):
        draft.conversation = evolve(draft.conversation, is_empty=False)
        if answer.stop_reason == Reason.REFUSAL and phase.has_instructions:
            # ACP says that the agent forgets a prompt that it has refused.
            draft.conversation = evolve(draft.conversation, instructions_given=None)
        draft.save_info(draft.head, evolve(draft.head.info, empty_answer=answer.empty))
        if not draft.state.is_winding_down:
            metering.on_completed(draft)
        if phase.clears_conversation:
            agent_process.leave_conversation(draft, with_recap=False)
    if answer.is_over_budget:
        draft.record = evolve(draft.record, least_cost=draft.agent.max_cost)
        turns.end(draft, draft.head, turns.facts_now(draft, stopped_by=Reason.BUDGET))
    else:
        turns.on_answer(draft, answer.stop_reason, answer.fault)


def _on_looping(draft: Draft, title: str | None) -> None:
    turn = draft.save_info(draft.head, evolve(draft.head.info, looping=title))
    if title and not chains.retry_window(draft.record, draft.context.config):
        message = f"the agent keeps repeating a tool call that fails: {title}"
        draft.do(Notify(draft.emit(e.AgentNotice(code=Code.LOOPING.value, message=message), turn)))
    if not draft.context.shutting_down:
        turns.break_loop(draft)  # At once: the agent's answer may be in this very frame.


def _on_configured(draft: Draft, now: link.Configured) -> None:
    """A new process must not undo what this one has changed, such as leaving plan mode.

    Only the settings that the person has chosen follow it. The others stay the agent's defaults.
    """
    chosen = draft.record.settings
    options = {name: now.agent_options.get(name, was) for name, was in chosen.agent_options.items()}
    settings = evolve(
        chosen,
        model=chosen.model and (now.model or chosen.model),
        mode=chosen.mode and (now.mode or chosen.mode),
        agent_options=options,
    )
    draft.record = evolve(draft.record, settings=settings)
