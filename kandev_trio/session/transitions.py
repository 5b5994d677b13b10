"""The transitions for what people ask, for the steps of a turn, and for the supervisor's end.

Each public function is one thing that can happen. It takes a `Draft`, changes the state in it, and
leaves there what to store and what to do. It refuses by raising, which changes nothing.
"""

from collections.abc import Mapping, Sequence
from math import inf

from kandev_trio.agents.presets import recognise
from kandev_trio.permissions import answers
from kandev_trio.permissions.policy import Answer
from kandev_trio.protocol import events as e
from kandev_trio.protocol import limits, link, outputs
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.errors import InvalidRequest, TooLate, Unavailable
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.mcp import check_name_is_free
from kandev_trio.protocol.outcome import BROKEN_OFF, By, Cause, Reason
from kandev_trio.protocol.packets import START_NUMBER
from kandev_trio.protocol.prompts import PROMPT_PREVIEW_CHARACTERS, with_instructions
from kandev_trio.protocol.records import Chain, Feedback, Goal, Placement, PromptRecord, TurnRecord
from kandev_trio.protocol.settings import Settings
from kandev_trio.protocol.validation import shorten, spell_duration
from kandev_trio.protocol.values import evolve
from kandev_trio.session import (
    agent_process,
    approvals,
    caps,
    chains,
    folder,
    late,
    recap,
    turns,
    unfinished,
    work,
)
from kandev_trio.session.chains import NextTurn
from kandev_trio.session.draft import Abort, Draft
from kandev_trio.session.state import (
    Active,
    AgentState,
    AtCommand,
    Checking,
    CheckingMerge,
    CommandProcess,
    FolderUse,
    Guarding,
    Judging,
    Merging,
    Preparing,
    Prompted,
    Starting,
)
from kandev_trio.session.turns import Facts

_STUBBORN_PATIENCE_SECONDS = 1.0
_ENVIRONMENT_LOST = (
    "the environment that this session was given is never stored, and was lost when "
    "kandev-trio stopped; this agent gets "
)
_TOOLS_LOST = e.AgentNotice(
    code="tools_lost",
    message="the tools that a program gave this session are never stored, and ended with it; "
    "give them again with session(name, tools=...)",
)


# What people and programs ask for.


def prompt(
    draft: Draft, new: PromptRecord, goal: Goal, request_id: str | None = None
) -> TurnRecord:
    """Queue a prompt, and return its turn. The prompts that are unfinished stay so."""
    admit_turns(draft)
    if len(draft.state.queue) > limits.QUEUED_TURNS:
        raise InvalidRequest(
            f"the session has {limits.QUEUED_TURNS} turns queued, which is the limit"
        )
    if not draft.state.queue:
        draft.record = evolve(draft.record, missed_permissions=0)
    draft.record = evolve(draft.record, check=goal.until or draft.record.check)
    if draft.record.settings.auto_merge and not draft.record.check:
        problem = "auto_merge needs a check, and the session has none; give until"
        raise InvalidRequest(problem).about("auto_merge", "until")
    draft.record = evolve(draft.record, task=new.text[:PROMPT_PREVIEW_CHARACTERS])
    unfinished.take_over(draft)
    return turns.enqueue(draft, NextTurn(prompt=new, chain=Chain(goal=goal), request_id=request_id))


def interrupt(draft: Draft, feedback: Feedback, goal: Goal | None = None) -> TurnRecord | None:
    """End the running turn, so that its follow-up tells the agent this. Return that turn, if any.

    The chain keeps its goal, except for what `goal` sets.
    """
    _admit(draft)
    turn = draft.state.active_turn
    if not (turn and turn.started and turn.cancel in (None, Reason.FEEDBACK)):
        return None
    if draft.state.is_merging:  # There is no agent to interrupt.
        return None
    if goal and goal.until:
        draft.record = evolve(draft.record, check=goal.until)
    if earlier := turn.feedback:  # The agent has yet to stop for the last one.
        if set(feedback.request_ids) & set(earlier.request_ids):
            return turn
        text, files = (
            f"{earlier.text}\n\n{feedback.text}",
            earlier.attachments + feedback.attachments,
        )
        feedback = Feedback(
            text=text, attachments=files, request_ids=earlier.request_ids + feedback.request_ids
        )
    chain = evolve(turn.chain, goal=turn.chain.goal.updated(goal)) if goal else turn.chain
    turn = draft.save_turn(evolve(turn, feedback=feedback, chain=chain))
    turns.interrupt(draft, turn, Reason.FEEDBACK)
    return turn


def resume(
    draft: Draft, again: Sequence[NextTurn], *, fresh: bool, setup: str | None = None
) -> list[TurnRecord]:
    """Queue the turns that take up interrupted ones, and start a waiting retry now.

    With `fresh`, a session in which no turn runs goes on in a new conversation in any case.
    """
    state, hurried = draft.state, list[TurnRecord]()
    admit_turns(draft)
    if setup is not None:
        folder.replace_setup(draft, setup)
    if fresh and (state.waiting_retry or not state.queue):
        agent_process.leave_conversation(draft, with_recap=bool(again or state.queue))
    if state.waiting_retry:
        # If it fails again, the back-off and `retry_for` begin anew.
        chain = evolve(draft.head.chain, attempts=draft.head.chain.attempts.without_failures())
        draft.save_turn(evolve(draft.head, retry=None, chain=chain))
        state.retry_waits, hurried = False, list(state.queue)
    unfinished.resumed(draft, {each.follows.number for each in again if each.follows})
    return hurried + [turns.enqueue(draft, each) for each in again]


def cancel(draft: Draft, place: int | None = None, *, keep_unfinished: bool = False) -> None:
    """Cancel every open turn. If a chain is named, and its open turn has not started, only that.

    If none is named, the person has also given up the prompts that are unfinished.
    """
    state = draft.state
    if place is None and not keep_unfinished:
        unfinished.give_up(draft)
    is_too_late = draft.context.shutting_down or not state.queue
    left = state.queue or state.left_by_last_run
    if is_too_late and left and left[0].info.outcome in (None, *BROKEN_OFF):
        # Its turns end `stopped` all the same, but they must not come back unasked.
        draft.record = evolve(draft.record, cancelled_run=left[0].run)
    if draft.context.shutting_down:
        return
    named = [turn for turn in state.queue if turn.place == place]
    cancels_all = place is None or any(turn.started for turn in named)
    for turn in state.queue if cancels_all else named:
        turns.interrupt(draft, turn, Reason.USER)
    if place is None:
        approvals.cancel_all(draft, By.CANCEL)


def stop_agent(draft: Draft) -> None:
    """Cancel every open turn and stop the agent, so that another program can take its place."""
    _admit(draft)
    if draft.state.agent and not draft.agent.is_replaceable:
        raise InvalidRequest("this agent cannot load its conversation, so a stop would lose it")
    cancel(draft)
    agent_process.retire(draft, Reason.USER)


def withdraw(draft: Draft, turn_id: str) -> None:
    """Cancel one turn that has not started, and never anything else."""
    _admit(draft)
    turn = draft.state.open_turn(turn_id)
    if turn is None or turn.started:
        why = "has started already" if turn else "is not queued"
        raise TooLate(f"turn {shorten(turn_id)!r} {why}, so it cannot be withdrawn")
    turns.interrupt(draft, turn, Reason.USER)


def respond(
    draft: Draft,
    permission_id: str,
    option_id: str | None,
    by: By = By.USER,
    message: str | None = None,
    rule: str | None = None,
    request_id: str | None = None,
) -> None:
    """A client answers a permission request: for a person, or because there is nobody to ask.

    A denial with a `message` interrupts the turn, and a follow-up gives the agent that text.
    A `rule` is kept for the session: as an allow rule with an approval, else as a deny rule.
    """
    _admit(draft)
    turn = draft.state.active_turn
    if turn and turn.feedback and request_id in turn.feedback.request_ids:
        return
    pending = draft.state.requests.get(permission_id)
    if pending is None:
        raise TooLate(f"no permission request {permission_id!r} is waiting")
    offered = [option.option_id for option in pending.request.options]
    if option_id is not None and option_id not in offered:
        raise InvalidRequest(f"no option {shorten(option_id)!r}; offered: {', '.join(offered)}")
    allows = answers.allows(pending.request, option_id)
    if allows and (message or by is By.NOBODY):
        what = "with a message" if message else "by nobody"
        raise InvalidRequest(f"an answer {what} can only deny")
    approvals.resolve(draft, permission_id, Answer(option_id=option_id, by=by))
    if rule is not None:
        approvals.keep_rule(draft, rule, allows=allows)
    ids = (request_id,) if request_id else ()
    if message and not interrupt(draft, Feedback(text=message, request_ids=ids)):
        admit_turns(draft)  # It asked outside a turn.
        unfinished.take_over(draft)
        said = PromptRecord(text=message)
        turns.enqueue(draft, NextTurn(prompt=said, cause=Cause.FEEDBACK, request_id=request_id))


def change_settings(draft: Draft, settings: Settings) -> None:
    """Replace the settings. The agent's own hold from the next turn, and the others at once."""
    _admit(draft)
    before = draft.record.settings
    draft.record = evolve(draft.record, settings=settings)
    _check_name_of_tools(draft)
    if before.auto_merge and not settings.auto_merge:
        unfinished.drop_merges(draft)
    if settings.need_another_agent_than(before):
        if draft.state.agent and not draft.agent.is_replaceable:
            raise InvalidRequest(
                "new settings need a new agent process, and this agent cannot load its "
                "conversation into one; start a new session"
            )
        agent_process.retire(draft, Reason.SETTINGS_CHANGED)
    approvals.judge_again(draft)


def environment_given(draft: Draft) -> None:
    """A client has given the session an environment. An agent must not go on with the daemon's."""
    agent = draft.state.agent
    if not draft.record.has_own_environment:
        draft.record = evolve(draft.record, has_own_environment=True)
    if agent and agent.placement.environment == "daemon" and agent.is_replaceable:
        agent_process.retire(draft, Reason.SETTINGS_CHANGED)


def tools_given(draft: Draft) -> None:
    """Its host program has given it tools. An agent learns of its tools only as it starts."""
    _admit(draft)
    if draft.state.agent and not draft.agent.is_replaceable:
        raise InvalidRequest("new tools need a new agent, which could not load the conversation")
    draft.record = evolve(draft.record, has_tools=True)
    _check_name_of_tools(draft)
    agent_process.retire(draft, Reason.SETTINGS_CHANGED)


def stop_for_removal(draft: Draft) -> None:
    """Nothing would be lost that the person has not given up, so its turns and its agent go."""
    if draft.state.queue:
        cancel(draft, keep_unfinished=True)  # The removal may yet be refused.
    agent_process.retire(draft, Reason.SESSION_REMOVED)


# The steps of a turn, in the order in which `next_step` asks for them.


def let_retry_go(draft: Draft) -> None:
    """The retry at the head of the queue is due."""
    draft.state.retry_waits = False


def begin_turn(draft: Draft, its_prompt: PromptRecord) -> None:
    """The head of the queue has a slot."""
    draft.active = Active(prompt=its_prompt, phase=Preparing())
    draft.state.stored_bytes = 0
    if draft.state.is_merging:  # It needs a runtime only if it comes to a check.
        draft.enter(Merging())
        turns.start(draft)
    folder.tell_warnings(draft)


def connected(draft: Draft, runtime_id: str) -> None:
    """The session has a runtime, and nothing of it is left on the one that it had before."""
    draft.record = evolve(draft.record, last_runtime=runtime_id, left_working=False)


def prepared(draft: Draft) -> None:
    """The active turn's runtime and folder are ready: at last, or again after a broken link."""
    folder.tell_warnings(draft)
    needs_setup = isinstance(draft.active.phase, CheckingMerge) and draft.record.pending_setup
    if needs_setup or not draft.head.started:
        turns.begin_work(draft)


def agent_starting(
    draft: Draft, execution_id: str, agent: Agent, placement: Placement, *, has_tools: bool = False
) -> None:
    """An agent process is being started for the active turn."""
    max_cost = caps.limits(draft.record, draft.context.config).max_cost
    draft.agent = AgentState(
        execution_id=execution_id, agent=agent, placement=placement, max_cost=max_cost
    )
    draft.state.frames_stored, draft.state.commands_sent = 0, START_NUMBER
    late.all_heard(draft)
    folder.copy_may_change(draft)
    if placement.environment == "daemon" and draft.record.has_own_environment:
        gets = "kandev-trio's whole environment"
        if placement.host:
            gets = "the machine's pass_env from kandev-trio's own"
        notice = e.AgentNotice(code="environment_lost", message=_ENVIRONMENT_LOST + gets)
        draft.emit(notice, draft.head)
    if draft.record.has_tools and not has_tools:
        draft.emit(_TOOLS_LOST, draft.head)


def send_prompt(draft: Draft, history: recap.History | None = None) -> None:
    """The agent is ready for the active turn. `turn.started` is on disk before the prompt goes.

    `history` is given if the conversation needs a recap.
    """
    ready, conversation, prompt = draft.agent.ready, draft.conversation, draft.active.prompt
    assert ready is not None
    if history:
        # A full context may be the request's own doing. A used-up plan is not.
        sent = recap.with_recap(prompt, history, attach_whole=draft.record.former is not None)
    else:
        sent = chains.as_sent(
            prompt, conversation, is_same=ready.conversation_id == conversation.id
        )
    if sent.has_images and "images" not in ready.abilities.capabilities:
        fail_turn(draft, Fault(stage=Stage.SETTINGS, message="the agent takes no images"))
        return
    turns.start(draft)
    folder.copy_may_change(draft)
    draft.record = evolve(work.outdated(draft.record), was_prompted=True)
    is_first, text = draft.state.begins_conversation, sent.text
    clears = text.split(maxsplit=1)[0] in recognise(ready.abilities.name).clearing_prompts
    conversation = evolve(
        conversation, id=ready.conversation_id, is_empty=is_first, known_as=ready.abilities.name
    )
    instructions = draft.record.settings.instructions
    are_due = is_first or instructions != conversation.instructions_given
    if instructions and are_due and "system-prompt" not in ready.abilities.capabilities:
        text = with_instructions(instructions, text)
        conversation = evolve(conversation, instructions_given=instructions)
    draft.conversation = evolve(conversation, meter=evolve(conversation.meter, growth=0))
    draft.record = evolve(draft.record, stopped_at_cap=False)
    draft.enter(
        Prompted(
            is_first_in_conversation=is_first,
            clears_conversation=clears,
            has_instructions=text != sent.text,
        )
    )
    if (schema := draft.head.chain.goal.output) is not None:
        text += outputs.request_for(schema)
    stall_notice = draft.context.config.stall_notice
    cause = None if draft.head.info.cause == Cause.PROMPT else draft.head.info.cause
    order = link.Prompt(
        text=text, attachments=sent.attachments, stall_notice=stall_notice, cause=cause
    )
    draft.send(order, once_synced=True)


def output_judged(draft: Draft, problem: str | None) -> None:
    """The last message has been compared with its schema, unless its turn has ended meanwhile."""
    # A verdict can come between the flag and the cancel. Like any end then, it must not count.
    if isinstance(draft.state.phase, Judging) and not draft.context.shutting_down:
        turns.on_judged(draft, problem)


def guarded(draft: Draft, problem: str | None) -> None:
    """The protected files have been compared, unless the turn has ended meanwhile."""
    if isinstance(draft.state.phase, Guarding) and not draft.context.shutting_down:
        turns.on_guarded(draft, problem)


def command_starting(draft: Draft, execution_id: str, placement: Placement) -> None:
    """The active turn's setup command or check is being started."""
    phase, turn = draft.active.phase, draft.head
    assert isinstance(phase, AtCommand)
    process = CommandProcess(execution_id=execution_id, runtime=placement.runtime)
    draft.enter(evolve(phase, process=process, is_announced=True))
    folder.copy_may_change(draft)
    if phase.is_announced:
        return
    if isinstance(phase, Checking):
        attempts = turn.chain.attempts
        attempt = (attempts.fixes if isinstance(phase, CheckingMerge) else attempts.checks) + 1
        draft.emit(e.CheckStarted(command=phase.command, attempt=attempt), turn)
    else:
        message = f"setting up: {phase.command}"
        draft.emit(e.AgentNotice(code="setup", message=message, detail=phase.command), turn)


def fail_turn(draft: Draft, fault: Fault) -> None:
    """The head of the queue cannot go on, for a cause that is not the agent's answer."""
    if draft.state.queue:
        turns.end(draft, draft.head, turns.facts_now(draft), fault)


def time_passed(draft: Draft) -> None:
    """Act on the deadlines that are due. `State.seconds_until_due` says when that is needed."""
    state, clock, config = draft.state, draft.context.clock, draft.context.config
    for permission_id, pending in state.requests.items():
        if pending.deny_at <= clock:
            refusal = Answer(option_id=pending.request.option("reject_once"), by=By.TIMEOUT)
            approvals.resolve(draft, permission_id, refusal)
    if isinstance(state.phase, Prompted) and state.phase.cap_deadline <= clock:
        draft.enter(evolve(state.phase, cap_deadline=inf))
        turns.interrupt(draft, draft.head, Reason.BUDGET)
    if state.active and state.active.deadline <= clock:
        draft.active = evolve(state.active, deadline=inf)
        if state.is_winding_down:
            agent_process.retire(draft, Reason.CANCEL_IGNORED)
            agent_process.stop(draft, _STUBBORN_PATIENCE_SECONDS)
        else:
            turns.interrupt(draft, draft.head, Reason.TIMEOUT)
    if state.stall_deadline(config) <= clock:
        turns.give_up_on_agent(draft, _stall(state.open_calls, config))
    if state.retry_expiry(config) <= draft.context.wall:
        turns.end(draft, draft.head, turns.facts_now(draft, stopped_by=Reason.RETRY_EXPIRED))
    if state.idle_deadline(config) <= clock:
        agent_process.retire(draft, Reason.IDLE)
    if state.agent and state.agent.abort_at <= clock:
        draft.agent = evolve(state.agent, abort_at=inf)
        draft.do(Abort(None))


def settle(draft: Draft) -> None:
    """The last part of every transition: the rules that hold whatever has happened."""
    state = draft.state
    if draft.context.shutting_down:
        return  # Its own steps end the turns and stop the agent.
    turns.enforce_caps(draft)
    if state.agent is None:
        return
    turns.break_loop(draft)  # `retry_for` may have been set just now.
    if state.agent.is_cut_off:
        _give_up_if_asked_to(draft)
    if draft.agent.kept and draft.agent.is_replaceable and not (state.active or state.requests):
        agent_process.retire(draft, Reason.RUNTIME_REPLACED)
    has_turn = isinstance(state.phase, Starting | Prompted)
    if draft.agent.stop_reason and not (draft.agent.stop_sent or has_turn):
        agent_process.stop(draft)


# The supervisor stops, or has stopped.


def interrupt_for_shutdown(draft: Draft) -> None:
    """Ask the agent to wind the active turn down. If it is not at work on that, end the turn."""
    if isinstance(draft.state.phase, Prompted):
        agent_process.interrupt(draft, Reason.BACKEND_SHUTDOWN, await_commands=False)
    elif draft.state.active:
        turns.end(draft, draft.head, Facts(shutting_down=True))


def record_all_stopped(draft: Draft) -> None:
    """Record every turn that is still open as stopped, so that no waiter hangs."""
    turns.end_all(draft, Facts(shutting_down=True))
    approvals.cancel_all(draft, Reason.BACKEND_SHUTDOWN)
    agent_process.retire(draft, Reason.BACKEND_SHUTDOWN)


def runtime_lost(draft: Draft) -> None:
    """agentctl has died, so the turns that wait cannot run. `agent_gone` ends an active one."""
    turns.end_all(draft, turns.facts_now(draft, stopped_by=Reason.AGENTCTL_EXITED))


def recover(draft: Draft, reason: Reason = Reason.BACKEND_CRASH) -> None:
    """Close what an earlier boot left open, and nothing keeps. This boot's shutdown is no cause."""
    if (retry := draft.state.waiting_retry) and retry.code == reason:
        return  # It is the retry after this very end.
    approvals.cancel_all(draft, reason)
    if draft.state.active and draft.record.worktree and not draft.state.has_landed:
        folder.measured(draft, None)
    turns.end_all(draft, Facts(stopped_by=reason))
    agent_process.forget(draft, reason)


# Parts of the above.


def _admit(draft: Draft) -> None:
    if draft.context.shutting_down:
        raise Unavailable("kandev-trio is shutting down")


def admit_turns(draft: Draft) -> None:
    if draft.record.archived:
        raise InvalidRequest(f"{draft.record.name} is archived, and takes no prompts")
    folder.check_is_free(draft)
    _admit(draft)


def _check_name_of_tools(draft: Draft) -> None:
    """Calls to the server of the host's tools need no approval, so no other may have its name."""
    if draft.record.has_tools:
        check_name_is_free(draft.record.settings.mcp_servers)


def _stall(open_calls: Mapping[str, str], config: Config) -> Fault:
    if not open_calls:
        silence = f"there was no output for {spell_duration(config.stall_timeout)}"
        return Fault(stage=Stage.SILENT, message=silence)
    title, limit = [*open_calls.values()][-1], spell_duration(config.check_timeout)
    return Fault(stage=Stage.HUNG, message=f"this tool call gave no output for {limit}: {title}")


def _give_up_if_asked_to(draft: Draft) -> None:
    """A person's cancel or removal does not wait for a link. The next contact stops the agent."""
    state, reason = draft.state, draft.agent.stop_reason
    is_being_removed = reason and state.folder_use is FolderUse.REMOVED
    if state.depends_on_agent and draft.head.cancel is Reason.USER:
        agent_process.retire(draft, Reason.USER)
        turns.end(draft, draft.head, turns.facts_now(draft))
        draft.do(Abort(None))
    elif reason in (Reason.USER, Reason.SESSION_REMOVED) or is_being_removed:
        draft.do(Abort(None))
