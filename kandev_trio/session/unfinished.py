"""The turns that await a resume, and the ways in which they cease to.

A turn that ends its chain with the work undone stays in `State.interrupted`. It leaves when it is
resumed, when a later prompt does its work, or when the person gives it up. Nothing else drops it.
"""

from collections.abc import Callable, Container

from kandev_trio.protocol.outcome import BROKEN_OFF
from kandev_trio.protocol.records import Goal, TurnRecord
from kandev_trio.protocol.values import evolve
from kandev_trio.session.draft import Draft


def keep(draft: Draft, turn: TurnRecord) -> None:
    """This turn has ended its chain with the work undone."""
    kept = (*draft.state.interrupted, draft.save_turn(evolve(turn, awaits_resume=True)))
    draft.state.interrupted = tuple(sorted(kept, key=lambda each: each.place))


def resumed(draft: Draft, numbers: Container[int]) -> None:
    """Other turns are being queued to go on from these."""
    _release(draft, lambda turn: turn.number in numbers)


def take_over(draft: Draft) -> None:
    """A new prompt goes on from whatever the agent already has, and from what was cancelled."""
    cancelled_run = draft.record.cancelled_run
    _release(draft, lambda turn: turn.run == cancelled_run or not turn.is_unfinished)


def settle_checks(draft: Draft, passed: Goal) -> None:
    """A later prompt has passed its check, which outdates the checks that have failed.

    One that never ran stays, even with the same command: that may pass on work that was never done.
    An answer that merely fits its schema says nothing of a command that failed.
    """

    def is_settled(turn: TurnRecord) -> bool:
        chain = turn.chain
        if chain.goal.until and not passed.until:
            return False
        if not (turn.started or turn.has_our_words):
            return False
        return chain.has_failed_check or chain.attempts.checks > 0

    _release(draft, is_settled)


def drop_merges(draft: Draft) -> None:
    """No merge that has failed or broken off is to be tried again."""
    _release(draft, lambda turn: turn.chain.merge is not None)


def replace_merge(draft: Draft) -> None:
    """A person's merge takes the place of their last. An automatic one stays until one lands."""
    _release(draft, lambda turn: bool(turn.chain.merge and not turn.chain.merge.is_automatic))


def give_up(draft: Draft) -> None:
    """The person has cancelled. Only a run that has just broken off can still be resumed."""
    left = draft.state.left_by_last_run
    spared = left[0].run if left and left[0].info.outcome in BROKEN_OFF else None
    _release(draft, lambda turn: turn.run != spared)


def _release(draft: Draft, which: Callable[[TurnRecord], bool]) -> None:
    before = draft.state.interrupted
    for turn in filter(which, before):
        draft.save_turn(evolve(turn, awaits_resume=False))
    draft.state.interrupted = tuple(turn for turn in before if not which(turn))
