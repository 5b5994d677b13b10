"""What an agent said and did during a cut that outlasted the lease.

Its turn has ended by then, and stays so. Its agentctl has kept the frames, and they are read at the
next contact. If they hold its answer, the retry or resume takes that, and prompts no agent.
"""

from collections.abc import Sequence

from kandev_trio.protocol import link
from kandev_trio.protocol.outcome import AGENT_CANCELLED
from kandev_trio.protocol.records import LateAnswer, TurnRecord, Unheard
from kandev_trio.protocol.values import evolve
from kandev_trio.session import metering
from kandev_trio.session.draft import Draft
from kandev_trio.session.state import Prompted

Items = Sequence[link.Message | link.Encoded]


def expect(draft: Draft) -> None:
    """The active turn is breaking off. If its agent cannot know that, it may yet finish."""
    state, agent = draft.state, draft.state.agent
    is_at_work = isinstance(state.phase, Prompted) and not state.is_winding_down
    if is_at_work and agent and agent.is_cut_off:
        unheard = Unheard(
            runtime=agent.placement.runtime,
            execution_id=agent.execution_id,
            frames_stored=state.frames_stored,
            turn_id=draft.head.id,
            after_seq=state.last_seq,
        )
        draft.record = evolve(draft.record, unheard=unheard)


def pass_on(draft: Draft, turn: TurnRecord) -> None:
    """This turn has been queued. If it takes up the one that was given up, the answer is for it."""
    if (unheard := draft.record.unheard) and unheard.turn_id == turn.info.follows:
        draft.record = evolve(draft.record, unheard=evolve(unheard, turn_id=turn.id))


def stop_reason_in(items: Items) -> str | None:
    """The agent's stop reason, if it has completed its turn in this frame."""
    reasons = (item.stop_reason for item in items if isinstance(item, link.Answered))
    return next((reason for reason in reasons if reason != AGENT_CANCELLED), None)


def heard(draft: Draft, items: Items, number: int, *, is_answered: bool) -> None:
    """Store the next frame. `is_answered` says that it, or one to come, completes the turn."""
    unheard, state = draft.record.unheard, draft.state
    if unheard is None:
        return
    turns = (*state.queue, *state.interrupted)
    turn = next((each for each in turns if each.id == unheard.turn_id), None)
    # Half a message must not run into the next answer, and an ended turn takes no more events.
    owner = state.open_turn(unheard.turn_id) if is_answered else None
    if events := [item for item in items if isinstance(item, tuple)]:
        draft.append(events, owner)
    for report in (item for item in items if isinstance(item, link.Metered)):
        metering.count(draft, report, owner)
    draft.record = evolve(draft.record, unheard=evolve(unheard, frames_stored=number))
    if stop_reason := stop_reason_in(items):
        draft.conversation = evolve(draft.conversation, is_empty=False)
        if turn:
            answer = LateAnswer(
                stop_reason=stop_reason, after_seq=unheard.after_seq, last_seq=state.last_seq
            )
            turn = draft.latest(turn)
            draft.save_turn(evolve(turn, chain=evolve(turn.chain, late_answer=answer)))
        all_heard(draft)


def all_heard(draft: Draft) -> None:
    """There is no more to read, or no more hope of that."""
    if draft.record.unheard:
        draft.record = evolve(draft.record, unheard=None)
