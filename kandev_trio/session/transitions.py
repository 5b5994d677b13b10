"""Every transition of a session.

A session has a queue of turns and at most one agent process. Each turn takes this path, and can
leave it for its end at any point. The steps in brackets are only for those that need them.

    queued -> [let_retry_go] -> begin_turn -> [set-up] -> [agent_starting] -> send_prompt
           -> agent_reported, up to its answer -> [output_judged] -> [check] -> ended

A turn is *active* from `begin_turn`. It is *started* once its prompt may have reached the agent, so
it is never sent again. Set-up and checks are *commands*, from `command_starting` to `command_gone`.
Every end goes through `turns.end`: `decide` gives its outcome, and `after_turn` what follows.

An agent is *retired* when it should get no further turn. `settle`, which ends every step, stops a
retired agent as soon as it has no turn, and the next turn begins when `agent_gone` has said so.

Each public function here is one thing that can happen. It takes a `Step`, changes the state in it,
and leaves there what to store and what to do. It refuses by raising, which changes nothing.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from math import inf
from operator import attrgetter
from typing import cast

from kandev_trio.agents.presets import recognise
from kandev_trio.permissions import policy
from kandev_trio.permissions.policy import Answer
from kandev_trio.protocol import events as e
from kandev_trio.protocol import limits, link, outputs
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.errors import InvalidRequest, Unavailable
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.masking import mask
from kandev_trio.protocol.mcp import check_name_is_free
from kandev_trio.protocol.outcome import (
    Facts,
    Reason,
)
from kandev_trio.protocol.packets import START_NUMBER
from kandev_trio.protocol.prompts import with_instructions
from kandev_trio.protocol.records import PromptRecord, TurnRecord
from kandev_trio.protocol.validation import shorten
from kandev_trio.protocol.values import evolve
from kandev_trio.session import (
    chains,
    execution,
    folder,
    machine,
    permissions,
    reports,
    resuming,
    turns,
)
from kandev_trio.session.chains import NextTurn
from kandev_trio.session.effects import Abort
from kandev_trio.session.state import Active, AgentState
from kandev_trio.session.step import Step

STOP_PATIENCE_SECONDS = 2.0
_STUBBORN_PATIENCE_SECONDS = 1.0
# About what the journal adds to each event: its number, session, turn and time.
_ENVELOPE_BYTES = 120
_ENVIRONMENT_LOST = e.AgentNotice(
    code="environment_lost",
    message="the environment that this session was given is never stored, and ended with the last "
    "supervisor; this agent gets the supervisor's whole environment",
)
_PASS_ENV_LOST = e.AgentNotice(
    code="environment_lost",
    message="the environment that this session was given is never stored, and ended with the last "
    "supervisor; this agent gets the machine's pass_env from the supervisor's own",
)
_TOOLS_LOST = e.AgentNotice(
    code="tools_lost",
    message="the tools that a program gave this session are never stored, and ended with it; "
    "give them again with session(name, tools=...)",
)
_CONVERSATION_REPLACED = e.AgentNotice(
    code="new_conversation",
    message="the agent cannot load its conversation, in which it had not answered anything yet; "
    "this turn starts a new one, with the prompt as it was first written",
)
_AGENTS_SETTINGS = attrgetter("model", "mode", "mcp_servers", "agent_options", "instructions")
_SETUP_OUTPUT_CHARACTERS = 4000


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
    turn = turns.enqueue(step, NextTurn(prompt=new))
    return step.save_turn(evolve(turn, request_id=request_id, superseded=superseded))


def resume(step: Step, again: Sequence[NextTurn], *, fresh: bool) -> list[TurnRecord]:
    """Queue the turns that take up the interrupted ones, or start a waiting retry now.

    With `fresh`, a session in which no turn runs goes on in a new conversation in any case.
    """
    state = step.state
    _admit_turns(step)
    if fresh and (state.waiting_retry or not state.queue):
        execution.leave_conversation(step)
    if state.waiting_retry:
        state.retry_waits = False
        return [step.save_turn(evolve(state.queue[0], retry=None)), *state.queue[1:]]
    return [] if state.queue else [turns.enqueue(step, each) for each in again]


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
        turns.interrupt(step, turn, "user")
    if place is None:
        permissions.cancel_all(step, "cancel")


def hand_over(step: Step) -> None:
    """Cancel every open turn and stop the agent, so that another program can take its place."""
    _admit(step)
    if step.state.agent and not step.state.agent.is_replaceable:
        raise InvalidRequest("this agent cannot load its conversation, so a stop would lose it")
    cancel(step)
    execution.retire(step, "user")


def withdraw(step: Step, turn_id: str) -> None:
    """Cancel one turn that has not started, and never anything else."""
    _admit(step)
    turn = step.state.open_turn(turn_id)
    if turn is None or turn.started:
        why = "has started already" if turn else "is not queued"
        raise InvalidRequest(f"turn {shorten(turn_id)!r} {why}, so it cannot be withdrawn")
    turns.interrupt(step, turn, "user")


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
    permissions.resolve(step, permission_id, Answer(option_id=option_id, by=by))
    if rule is not None:
        permissions.keep_rule(step, rule, allows=policy.allows(pending.request, option_id))
    if message:
        _give_feedback(step, message)


def change_settings(step: Step, changes: Mapping[str, object]) -> None:
    """Give these fields of its record new values. The agent's own hold from the next turn."""
    _admit(step)
    before, agent = step.state.record, step.state.agent
    step.update_record(**changes)
    _check_name_of_tools(step)
    if _AGENTS_SETTINGS(step.state.record) != _AGENTS_SETTINGS(before):
        if agent and not agent.is_replaceable:
            raise InvalidRequest(
                "new settings need a new agent process, and this agent cannot load its "
                "conversation into one; start a new session"
            )
        execution.retire(step, "settings_changed")
    permissions.judge_again(step)


def environment_given(step: Step) -> None:
    """A client has given the session an environment. An agent must not go on with the daemon's."""
    agent = step.state.agent
    if not step.state.record.has_own_environment:
        step.update_record(has_own_environment=True)
    if agent and agent.environment == "daemon" and agent.is_replaceable:
        execution.retire(step, "settings_changed")


def tools_given(step: Step) -> None:
    """Its host program has given it tools. An agent learns of its tools only as it starts."""
    _admit(step)
    if step.state.record.machine:
        raise InvalidRequest("tools are for agents on this machine")
    if step.state.agent and not step.state.agent.is_replaceable:
        raise InvalidRequest("new tools need a new agent, which could not load the conversation")
    step.update_record(has_tools=True)
    _check_name_of_tools(step)
    execution.retire(step, "settings_changed")


def tools_missing(step: Step) -> None:
    """An agent is starting without the tools that it has had."""
    step.emit(_TOOLS_LOST, step.state.active_turn)


def begin_removal(step: Step) -> None:
    """From here on it takes no turn, so that what is checked stays true until it is deleted."""
    folder.check_is_free(step)
    _admit(step)
    step.state.removing = True


def stop_for_removal(step: Step) -> None:
    """Nothing would be lost that the person has not given up, so its turns and its agent go."""
    if step.state.queue:
        cancel(step)
    execution.retire(step, "session_removed")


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
    turns.begin_work(step)


def agent_starting(
    step: Step,
    execution_id: str,
    agent: Agent,
    environment: str,
    runtime: str = "",
    host: str | None = None,
    job_id: str | None = None,
) -> None:
    """An agent process is being started for the active turn."""
    record = step.state.record
    step.state.agent = AgentState(
        execution_id=execution_id,
        agent=agent,
        environment=environment,
        runtime=runtime,
        host=host,
        job_id=job_id,
    )
    step.state.frames_stored, step.state.commands_sent = 0, START_NUMBER
    machine.will_act(step)
    if environment == "daemon" and record.has_own_environment:
        step.emit(_PASS_ENV_LOST if record.machine else _ENVIRONMENT_LOST, step.state.active_turn)


def send_prompt(step: Step) -> None:
    """The agent is ready for the active turn. `turn.started` is stored before the prompt goes."""
    state = step.state
    assert state.active is not None and state.agent is not None and state.agent.ready is not None
    ready = state.agent.ready
    is_same = ready.conversation_id == state.record.conversation_id
    sent = resuming.as_sent(state.active.prompt, state.record, is_same=is_same)
    if sent.has_images and "images" not in ready.abilities.capabilities:
        fail_turn(step, Fault(stage=Stage.SETTINGS, message="the agent takes no images"))
        return
    turns.start(step)
    machine.will_act(step)
    is_first = state.record.conversation_is_empty or not is_same
    clears = sent.text.split(maxsplit=1)[0] in recognise(ready.abilities.name).clearing_prompts
    step.update_active(first_in_conversation=is_first, clears_conversation=clears)
    step.update_record(
        conversation_id=ready.conversation_id,
        conversation_is_empty=is_first,
        known_as=ready.abilities.name,
    )
    notice = step.context.config.stall_notice
    text = _completed(step, sent, ready, is_first=is_first)
    step.send(link.Prompt(text=text, attachments=sent.attachments, stall_notice=notice))


def output_judged(step: Step, turn_id: str, problem: str | None) -> None:
    """The turn's last message has been compared with its schema, unless it has ended meanwhile."""
    if (turn := step.state.active_turn) and turn.id == turn_id:
        turns.on_judged(step, problem)


def command_starting(step: Step, execution_id: str = "", runtime: str = "") -> None:
    """The active turn's check or set-up command is being started."""
    active, turn = step.state.active, step.state.queue[0]
    assert active is not None and active.command is not None
    step.update_active(
        command_runs=True,
        command_told=True,
        command_execution=execution_id,
        command_runtime=runtime,
    )
    machine.will_act(step)
    if active.command_told:
        return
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
        lost_runtime = fault is not None and fault.stage is Stage.RUNTIME
        facts = evolve(facts, left_unsent_by=Reason.AGENTCTL_EXITED if lost_runtime else None)
        turns.end(step, turn, facts, fault)
    elif turn.checking:
        turns.on_checked(step, turn, e.CheckEnded(exit_status=ran.exit_status, output=ran.output))
    elif ran.exit_status == 0:
        step.update_record(pending_setup=None)
        step.update_active(command=None, command_runs=False, command_told=False)
        turns.begin_work(step)
    else:
        how = chains.how_it_failed(ran.exit_status)
        output = mask(ran.output[-_SETUP_OUTPUT_CHARACTERS:]).strip()
        message = f"the setup command {how}" + f". Its output ends:\n{output}" * bool(output)
        turns.end(step, turn, facts, Fault(stage=Stage.SETUP, message=message))


def fail_turn(step: Step, fault: Fault) -> None:
    """The head of the queue cannot go on, for a cause that is not the agent's answer."""
    if step.state.queue:
        turns.end(step, step.state.queue[0], turns.facts_now(step), fault)


def agent_reported(
    step: Step,
    items: Sequence[link.Message | link.Encoded],
    size: int,
    number: int = 0,
    obeyed: int = 0,
) -> None:
    """One frame from agentctl, of `size` bytes. It has had the commands up to `obeyed`."""
    state = step.state
    if state.agent and state.agent.catching_up:  # It happened before any shutdown of this boot.
        step.context = evolve(step.context, shutting_down=False)  # type: ignore  # FIXME
    if not isinstance(items[-1], link.Gone):  # That counts only once `agent_gone` is stored too.
        state.frames_stored = number
    if state.unconfirmed and state.unconfirmed[0].number <= obeyed:
        state.unconfirmed = tuple(each for each in state.unconfirmed if each.number > obeyed)
    state.stalled = False
    state.stored_bytes += size + _ENVELOPE_BYTES * len(items)
    for kind, run in groupby(items, type):
        if kind is tuple:
            reports.on_output(step, cast(list[link.Encoded], list(run)))
        else:
            for message in run:
                reports.on_message(step, message)
    if 0 < (most := step.context.config.max_turn_bytes) <= state.stored_bytes:
        too_much = f"the agent's output has reached max_turn_bytes ({most:,})"
        fault = Fault(stage=Stage.OUTPUT, message=too_much)
        if not (state.is_with_agent or step.context.shutting_down):
            # Now, so that the next turn is not the one to fail.
            execution.report_failure(step, fault, None)
        step.do(Abort(fault))


def agent_gone(step: Step, fault: Fault | None, *, shutting_down: bool) -> None:
    """The agent and all that it started have ended. There is no fault if we asked for that.

    `shutting_down` is the flag as it stood when the end was observed, which may be a while ago.
    """
    state, phase = step.state, fault.stage if fault else None
    assert state.agent is not None
    if shutting_down:
        execution.retire(step, Reason.BACKEND_SHUTDOWN)
    elif fault and fault.stopped_by:
        execution.retire(step, fault.stopped_by)
    permissions.cancel_all(step, "agent_stopped")
    cannot_load = fault is not None and phase is Stage.LOAD and not fault.auth_required
    if cannot_load and state.is_with_agent and state.record.conversation_is_empty:
        step.update_record(conversation_id=None)  # The turn goes on, with another process.
        step.emit(_CONVERSATION_REPLACED, state.active_turn)
    elif state.is_with_agent or (state.queue and not state.active and phase is Stage.INTERNAL):
        turn = state.queue[0]
        unsent_by = Reason.AGENTCTL_EXITED if phase is Stage.RUNTIME and not turn.started else None
        turns.end(step, turn, Facts(shutting_down=shutting_down, left_unsent_by=unsent_by), fault)
    elif fault and not state.agent.stop_reason:
        execution.report_failure(step, fault, None)
    cause = Reason.AGENTCTL_EXITED if phase is Stage.RUNTIME else "agent_exited"
    execution.forget(step, state.agent.stop_reason or cause)


def time_passed(step: Step) -> None:
    """Act on the deadlines that are due. `State.seconds_until_due` says when that is needed."""
    state, clock, config = step.state, step.context.clock, step.context.config
    for permission_id, pending in state.requests.items():
        if pending.deny_at <= clock:
            refusal = Answer(option_id=pending.request.option("reject_once"), by="timeout")
            permissions.resolve(step, permission_id, refusal)
    if state.active and state.active.cap_deadline <= clock:
        step.update_active(cap_deadline=inf)
        turns.interrupt(step, state.queue[0], Reason.BUDGET)
    if state.active and state.active.deadline <= clock:
        step.update_active(deadline=inf)
        if state.queue[0].cancel:
            execution.retire(step, "cancel_ignored")
            execution.stop(step, _STUBBORN_PATIENCE_SECONDS)
        else:
            turns.interrupt(step, state.queue[0], "timeout")
    if state.retry_expiry(config) <= step.context.wall:
        turns.end(step, state.queue[0], turns.facts_now(step, left_unsent_by=Reason.RETRY_EXPIRED))
    if state.idle_deadline(config) <= clock:
        execution.retire(step, "idle")
    if state.agent and state.agent.abort_at <= clock:
        step.update_agent(abort_at=inf)
        step.do(Abort(None))


def settle(step: Step) -> None:
    """The last part of every step: the rules that hold whatever has happened."""
    if step.context.shutting_down:
        return  # Its own steps end the turns and stop the agent.
    turns.enforce_caps(step)
    machine.give_up_if_cut_off(step)
    agent = step.state.agent
    if (
        agent
        and agent.kept
        and agent.is_replaceable
        and not (step.state.active or step.state.requests)
    ):
        execution.retire(step, "runtime_replaced")
    agent = step.state.agent
    if agent and agent.stop_reason and not (agent.stop_sent or step.state.is_with_agent):
        execution.stop(step, STOP_PATIENCE_SECONDS)


# The supervisor stops, or has stopped.


def interrupt_for_shutdown(step: Step) -> None:
    """Ask the agent to wind the active turn down. If it is not at work on that, end the turn."""
    if turn := step.state.active_turn:
        if turn.started and step.state.is_with_agent:
            execution.interrupt(step, Reason.BACKEND_SHUTDOWN, await_commands=False)
        else:
            turns.end(step, turn, turns.facts_now(step))


def stop_for_shutdown(step: Step) -> None:
    """Every turn that is still open ends, so that no waiter hangs."""
    turns.end_all(step, turns.facts_now(step))
    permissions.cancel_all(step, Reason.BACKEND_SHUTDOWN)
    execution.retire(step, Reason.BACKEND_SHUTDOWN)


def runtime_lost(step: Step) -> None:
    """agentctl has died, so the turns that wait cannot run. `agent_gone` ends an active one."""
    turns.end_all(step, turns.facts_now(step, left_unsent_by=Reason.AGENTCTL_EXITED))


def recover(step: Step, reason: str = Reason.BACKEND_CRASH) -> None:
    """Close what an earlier boot left open, and nothing keeps. This boot's shutdown is no cause."""
    if (retry := step.state.waiting_retry) and retry.code == reason:
        return  # `retry_for` takes up just this.
    permissions.cancel_all(step, reason)
    turns.end_all(
        step, Facts(found_open_at_boot=reason == Reason.BACKEND_CRASH, left_unsent_by=reason)
    )
    execution.forget(step, reason)


# Parts of the requests.


def _admit(step: Step) -> None:
    if step.context.shutting_down:
        raise Unavailable("the supervisor is shutting down")


def _admit_turns(step: Step) -> None:
    if step.state.record.archived:
        raise InvalidRequest(f"{step.state.record.name} is archived, and takes no prompts")
    folder.check_is_free(step)
    _admit(step)


def _check_name_of_tools(step: Step) -> None:
    """Calls to the server of that name need no approval, so no other may have it."""
    if step.state.record.has_tools:
        check_name_is_free(step.state.record.mcp_servers)


def _completed(step: Step, sent: PromptRecord, ready: link.Ready, *, is_first: bool) -> str:
    """The prompt's text, with the instructions and the output schema where they are due."""
    text, record = sent.text, step.state.record
    is_due = is_first or record.instructions != record.instructions_given
    if record.instructions and is_due and "system-prompt" not in ready.abilities.capabilities:
        text = with_instructions(record.instructions, text)
        step.update_record(instructions_given=record.instructions)
    return text if sent.output is None else text + outputs.request_for(sent.output)


def _give_feedback(step: Step, message: str) -> None:
    turn = step.state.active_turn
    if turn and turn.started and not turn.cancel:
        turns.interrupt(step, step.save_turn(evolve(turn, feedback=message)), Reason.FEEDBACK)
    else:  # It asked outside a turn, so there is none to interrupt.
        _admit_turns(step)
        if step.state.unsent:
            raise InvalidRequest(
                "the message would be a new prompt, and drop those that were never sent; "
                "deny without one, or resume the session first"
            )
        turns.enqueue(step, NextTurn(prompt=PromptRecord(text=message), cause="feedback"))
