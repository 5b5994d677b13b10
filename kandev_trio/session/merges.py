"""The transitions of a merge, which is a turn of its own kind.

    Merging -> [CheckingMerge] -> Landing

It goes back to `Merging` whenever somebody else has moved the target. A merge that does not happen
has still *completed*, as a turn whose check fails has, and `chains.after_turn` says whether the
agent is asked to fix it. `backend/merges.py` does the work between these transitions.
"""

from collections.abc import Sequence

from kandev_trio.protocol import events as e
from kandev_trio.protocol.errors import MergeRefused
from kandev_trio.protocol.merges import Measurement, MergeOrder, MergePlan, MergeReport, Refusal
from kandev_trio.protocol.outcome import Cause, Reason
from kandev_trio.protocol.prompts import MERGE, Purpose
from kandev_trio.protocol.records import (
    Chain,
    Merged,
    PromptRecord,
    TurnKind,
    TurnRecord,
    WorkRecord,
)
from kandev_trio.protocol.values import evolve
from kandev_trio.session import chains, folder, transitions, turns, unfinished, work
from kandev_trio.session.draft import Draft
from kandev_trio.session.state import CheckingMerge, Landing, Merging, State


def check_is_at_rest(state: State) -> None:
    if state.queue:
        message = f"{state.record.name} is running; wait for it, or cancel it"
        raise MergeRefused(message, Refusal.RUNNING)


def queue(
    draft: Draft,
    order: MergeOrder,
    *,
    names_target: bool = False,
    check: str | None = None,
    request_id: str | None = None,
) -> TurnRecord:
    """A person asks for a merge. The session remembers a `check`, and a target that was named."""
    worktree = folder.worktree_of(draft.record)
    transitions.admit_turns(draft)
    check_is_at_rest(draft.state)
    if names_target:
        worktree = evolve(worktree, target=order.into, is_target_named=True)
    draft.record = evolve(draft.record, worktree=worktree, check=check or draft.record.check)
    unfinished.replace_merge(draft)
    merge = chains.NextTurn(
        prompt=PromptRecord(text=MERGE, request=draft.record.task, purpose=Purpose.MERGE.value),
        chain=Chain(merge=order),
        kind=TurnKind.MERGE,
        cause=Cause.MERGE,
        request_id=request_id,
    )
    return turns.enqueue(draft, merge)


def needs_check(state: State, plan: MergePlan) -> bool:
    """Whether the target may move only after the session's check has run on this plan."""
    order = state.queue[0].chain.merge
    is_wanted = order and order.checks and state.record.check and plan.commit != plan.onto
    return bool(is_wanted) and not work.verdict_on(state.record, plan.tree)


def planned(draft: Draft, plan: MergePlan, warning: str | None) -> None:
    """The session's folder holds the merged files."""
    order = draft.head.chain.merge
    told = "\n".join(filter(None, (order.warning if order else None, warning, *plan.warnings)))
    _report(draft, MergeReport(into=plan.into, warning=told or None))
    if (command := draft.record.check) and needs_check(draft.state, plan):
        draft.enter(CheckingMerge(command=command, plan=plan))
    else:
        draft.enter(Landing(plan=plan))


def on_checked(draft: Draft, phase: CheckingMerge, check: e.CheckEnded) -> None:
    """The check has ended. What it wrote is still to be undone, so the turn goes on in any case."""
    draft.emit(check, draft.head)
    passed = check.exit_status == 0
    if not check.interrupted:
        draft.record = work.with_verdict(
            draft.record, phase.command, passed=passed, tree=phase.plan.tree
        )
    draft.enter(Landing(plan=phase.plan, failed_check=None if passed else check))


def start_over(draft: Draft) -> None:
    """The folder has been put back, so the plan, if there was one, no longer holds."""
    if isinstance(draft.state.phase, CheckingMerge | Landing):
        draft.enter(Merging())


def landed(draft: Draft, plan: MergePlan, checkout: str | None) -> None:
    """The target has all of the work. That is known late if the merge's turn has broken off."""
    worktree, before = folder.worktree_of(draft.record), draft.record.work or WorkRecord()
    has_moved, merged = plan.commit != plan.onto, before.merged
    if has_moved:
        merged = Merged(git_dir=worktree.git_dir, plan=evolve(plan, warnings=()))
    has_changed = has_moved or not before.measured or before.measured.has_changed
    measured = Measurement(
        tree=plan.tree, has_changed=has_changed or work.has_changes(draft.record)
    )
    known = None if worktree.unfetched else measured  # The copy may have more than has landed.
    now = evolve(before, measured=known, merged=merged, met_conflict=False)
    # The session's branch has the target's history now, so no record of a squash is needed.
    draft.record = evolve(draft.record, work=now, worktree=evolve(worktree, squashes=()))
    unfinished.drop_merges(draft)
    if isinstance(draft.state.phase, Landing):
        report = evolve(draft.head.info.merge or MergeReport(), into=plan.into, checkout=checkout)
        _report(draft, evolve(report, has_landed=True, commit=plan.commit if has_moved else None))
        has_passed = has_moved and bool(work.verdict_on(draft.record, plan.tree))
        draft.save_info(draft.head, evolve(draft.head.info, check_passed=has_passed))


def refused(draft: Draft, refusal: MergeRefused, check: e.CheckEnded | None = None) -> None:
    """The merge is not going to happen, at this try."""
    if not draft.state.is_merging:
        return
    report = evolve(draft.head.info.merge or MergeReport(), refusal=refusal.reason)
    can_fix = chains.can_fix(refusal.reason)
    _report(draft, evolve(report, message=str(refusal), paths=refusal.paths, can_fix=can_fix))
    met_conflict = refusal.reason == Refusal.CONFLICT
    now = evolve(draft.record.work or WorkRecord(), met_conflict=met_conflict)
    draft.record = evolve(draft.record, work=now)
    draft.emit(e.AgentNotice(code="merge", message=f"not merged: {refusal}"), draft.head)
    turns.end(draft, draft.head, turns.facts_now(draft, answer=Reason.MERGE_FAILED), check=check)


def breached(draft: Draft, plan: MergePlan, paths: Sequence[str]) -> None:
    """Protected files have changed, which counts as a failed check of this tree."""
    if command := draft.record.check:
        draft.record = work.with_verdict(draft.record, command, passed=False, tree=plan.tree)
    refused(draft, MergeRefused(chains.breach(paths), Refusal.PROTECTED, paths))


def finish(draft: Draft) -> None:
    """End a merge that has landed, or has been cancelled and undone."""
    if draft.state.is_merging:
        if (report := draft.head.info.merge) and report.commit:
            message = f"merged into {report.into}, which is now at {report.commit[:12]}"
            draft.emit(e.AgentNotice(code="merge", message=message), draft.head)
        turns.end(draft, draft.head, turns.facts_now(draft))


def _report(draft: Draft, report: MergeReport) -> None:
    draft.save_info(draft.head, evolve(draft.head.info, merge=report))
