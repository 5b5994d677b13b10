"""The pure rules of merges: what follows one, and what `work` says."""

import pytest

from kandev_trio.protocol.info import TurnInfo
from kandev_trio.protocol.merges import Measurement, MergeOrder, MergeReport, Refusal, Size
from kandev_trio.protocol.outcome import Outcome
from kandev_trio.protocol.records import (
    Attempts,
    Chain,
    Checked,
    PromptRecord,
    SessionRecord,
    TurnKind,
    TurnRecord,
    WorkRecord,
)
from kandev_trio.session import chains, work

FIXING = MergeOrder(fix=True, max_attempts=2)
CHANGED = Measurement(tree="t", size=Size(files=1))


def cause_after(reason, chain, report=None, due=None, outcome=Outcome.COMPLETED):
    info = TurnInfo(id="t", session_id="s", prompt="", first_seq=1, queued_at="", merge=report)
    kind = TurnKind.MERGE if report else TurnKind.PROMPT
    turn = TurnRecord(number=1, run=1, info=info, chain=chain, kind=kind)
    end = chains.End(turn=turn, outcome=outcome, reason=reason, prompt=PromptRecord(text="x"))
    return getattr(chains.after_turn(end, chains.Remedies(merge=due)), "cause", None)


@pytest.mark.parametrize("refusal", Refusal)
@pytest.mark.parametrize("fixes", [0, 1, 2])
def test_only_what_an_agent_can_fix_goes_back_to_it_and_not_for_ever(refusal, fixes):
    chain = Chain(merge=FIXING, attempts=Attempts(fixes=fixes))
    is_due = fixes < 2 and refusal in ("conflict", "hook", "check_failed", "protected")
    cause = cause_after("merge_failed", chain, MergeReport(refusal=refusal))
    assert cause == ("fix" if is_due else None)


def test_a_merge_follows_only_finished_work_or_a_fix():
    assert cause_after("end_turn", Chain(), due=FIXING) == "merge"
    assert cause_after("end_turn", Chain(merge=FIXING)) == "merge"
    assert cause_after("end_turn", Chain()) is None
    assert cause_after("max_tokens", Chain(), due=FIXING) is None
    assert cause_after("timeout", Chain(), due=FIXING, outcome=Outcome.CANCELLED) is None
    assert cause_after("end_turn", Chain(merge=FIXING), MergeReport(), due=FIXING) is None


@pytest.mark.parametrize(
    ("measured", "checked", "status"),
    [
        (Measurement(tree="t", has_changed=False), [("make", "t", True)], "none"),
        (Measurement(tree="t"), [], "merged"),
        (None, [("make", "t", True)], "unchecked"),
        (CHANGED, [("make", "other", True), ("true", "t", True)], "unchecked"),
        (CHANGED, [("make", "t", True), ("make", "other", False)], "passed"),
        (CHANGED, [("make", "t", True), ("make", "t", False)], "failed"),
    ],
)
def test_a_verdict_counts_only_for_its_command_and_its_files(measured, checked, status):
    verdicts = [Checked(command=command, tree=tree, passed=ok) for command, tree, ok in checked]
    known = WorkRecord(measured=measured, checked=verdicts)
    names = dict.fromkeys(("id", "name", "agent", "cwd", "created_at", "updated_at"), "s")
    assert work.describe(SessionRecord(**names, check="make", work=known)).status == status
