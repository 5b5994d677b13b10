"""Counts what an agent reports of its spending, for the session's `usage` and its caps."""

from collections.abc import Callable

from kandev_trio.agents import usage
from kandev_trio.agents.presets import recognise
from kandev_trio.protocol import codec, link
from kandev_trio.protocol.events import UsageUpdated
from kandev_trio.protocol.outcome import Code, Reason
from kandev_trio.protocol.records import ConversationRecord, CostCounter, TurnRecord
from kandev_trio.protocol.values import evolve
from kandev_trio.session import agent_process, caps
from kandev_trio.session.draft import Draft
from kandev_trio.session.state import Prompted


def on_ready(draft: Draft, known_as: str | None, *, resumed: bool) -> None:
    """A new process has loaded the conversation, or begun another."""
    cost, meter = draft.conversation.cost, draft.conversation.meter
    cost = usage.after_load(cost, recognise(known_as))
    if not resumed:
        cost, meter = CostCounter(starts_again=cost.starts_again), evolve(meter, context=0)
    draft.conversation = evolve(draft.conversation, cost=cost, meter=meter)


def on_metered(draft: Draft, report: link.Metered) -> None:
    """Count a report. An agent that spends on past a cap has used up its time to answer."""
    config, now, phase = draft.context.config, draft.context.wall, draft.state.phase
    before, estimate = caps.reached(draft.record, config, now), draft.record.estimated_tokens
    count(draft, report, draft.state.active_turn)
    after = caps.reached(draft.record, config, now)
    if not after or (after == before and draft.record.estimated_tokens <= estimate):
        return
    if not isinstance(phase, Prompted):  # It works outside any turn, so no cancel would reach it.
        draft.record = evolve(draft.record, stopped_at_cap=True)
        agent_process.retire(draft, Reason.BUDGET)
    elif before and not report.has_tokens:  # Tokens come with the answer itself.
        draft.enter(evolve(phase, reports_past_cap=phase.reports_past_cap + 1))


def on_completed(draft: Draft) -> None:
    """The agent has done a whole turn, so by now it has shown what it reports."""
    record, config, meter = draft.record, draft.context.config, draft.conversation.meter
    is_blind = bool(caps.blind_caps(record, config))
    if (is_blind or not record.told_cap_unenforced) and (notice := caps.unenforced(record, config)):
        draft.emit(notice, draft.head)
        draft.record = evolve(record, told_cap_unenforced=True)
    meter = evolve(meter, has_worked_uncounted=is_blind)
    draft.conversation = evolve(draft.conversation, meter=meter)


def on_exit(draft: Draft, gone: link.Gone) -> None:
    """Note whether the agent has stored its total of cost, where its end shows that."""
    # After an unexplained error, the engine behind an adapter may have died unsaved.
    is_saved = gone.exited_cleanly and draft.agent.stop_reason != Code.AGENT_RUNTIME_ERROR
    if is_saved or not (gone.fault and gone.fault.stopped_by):
        conversation, replace = _own_conversation(draft)
        replace(evolve(conversation, cost=usage.after_exit(conversation.cost, is_saved=is_saved)))


def count(draft: Draft, report: link.Metered, turn: TurnRecord | None) -> None:
    """Add a report to the session's usage, and to this turn's."""
    turn, (conversation, replace) = turn and draft.latest(turn), _own_conversation(draft)
    spent, cost = usage.spent(report, conversation.cost)
    is_cut_short = turn is not None and turn.cancel is Reason.BUDGET
    is_partial = is_cut_short or recognise(conversation.known_as).counts_last_request_only
    change, meter = usage.estimate(report, conversation.meter, is_partial=is_partial)
    replace(evolve(conversation, cost=cost, meter=usage.with_report(meter, report)))

    total, estimated = usage.total(draft.record.usage, spent), draft.record.estimated_tokens
    draft.record = evolve(draft.record, usage=total, estimated_tokens=estimated + change)
    used, size = report.context_used, report.context_size
    draft.emit(UsageUpdated(**codec.to_json(total), context_used=used, context_size=size), turn)
    if turn:
        draft.save_info(turn, evolve(turn.info, usage=usage.total(turn.info.usage, spent)))


def _own_conversation(
    draft: Draft,
) -> tuple[ConversationRecord, Callable[[ConversationRecord], None]]:
    """The running agent's conversation, and how to replace it. A fallback may have displaced it."""
    agent = draft.state.agent
    former = draft.record.former if agent and agent.stop_reason == Code.QUOTA_EXCEEDED else None

    def replace(conversation: ConversationRecord) -> None:
        if former:
            draft.record = evolve(draft.record, former=evolve(former, conversation=conversation))
        else:
            draft.conversation = conversation

    return former.conversation if former else draft.conversation, replace
