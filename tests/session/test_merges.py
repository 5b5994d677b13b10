"""The pure rules of merges: what follows one, and what `work` says."""

from unittest.mock import AsyncMock, Mock

import pytest

from kandev_trio.backend.folders import WorktreeFolder
from kandev_trio.protocol import link
from kandev_trio.protocol.errors import MergeRefused
from kandev_trio.protocol.info import TurnInfo
from kandev_trio.protocol.merges import (
    Measurement,
    MergeOrder,
    MergePlan,
    MergeReport,
    Refusal,
    Size,
)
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
    Worktree,
)
from kandev_trio.protocol.values import evolve
from kandev_trio.session import chains, folder, merges, transitions, work
from kandev_trio.session.attention import merge_warning
from kandev_trio.session.next_step import AdvanceMerge
from kandev_trio.workspace.git import GitFailed
from tests.session.machine import DIED, RUNTIME_DIED, Driver, record_with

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


def at_work(**settings):
    """A worktree session whose agent has its first prompt."""
    names = dict.fromkeys(("path", "branch", "repository", "origin", "base", "git_dir"), "/w")
    record = record_with(retry_for=0, **settings)
    session = Driver(evolve(record, worktree=Worktree(**names), work=WorkRecord(), check="make"))
    session.prompt()
    session.start_turn()
    return session


def answer(session, stop_reason="end_turn"):
    session.apply(folder.measured, CHANGED)
    session.report(link.Answered(stop_reason=stop_reason))
    session.advance()


def refuse(session, reason=Refusal.CHECKOUT_BUSY):
    session.advance()
    assert session.state.is_merging
    session.apply(merges.refused, MergeRefused("no", reason))
    session.advance()


@pytest.mark.parametrize("end", ["shutdown", "agentctl"])
def test_work_that_was_cut_off_unmeasured_is_not_shown_as_passed(end):
    session = at_work()
    answer(session)
    session.prompt(until="make")
    session.start_turn()
    answer(session)
    session.run_command(0)
    session.prompt("change more")
    session.start_turn()
    session.reload()
    assert session.info.work.status == "passed"
    if end == "shutdown":
        session.apply(transitions.record_all_stopped)
    else:
        session.agent_gone(RUNTIME_DIED)
    assert session.info.work.status == "unchecked"


def test_a_resume_does_not_merge_the_half_done_work_of_a_later_prompt():
    session = at_work(auto_merge=True)
    answer(session)
    session.prompt("more", until="make")
    refuse(session)
    session.agent_gone(DIED)
    assert [turn.kind for turn in session.resume()] == [TurnKind.PROMPT]


def test_no_automatic_merge_follows_a_fix_once_it_is_turned_off():
    session = at_work(auto_merge=True)
    answer(session)
    refuse(session, Refusal.CONFLICT)
    session.change_settings(auto_merge=False)
    answer(session)
    assert not session.state.queue


def test_a_refused_merge_leaves_the_failure_of_an_automatic_one_standing():
    session = at_work(auto_merge=True)
    answer(session)
    refuse(session)
    session.apply(merges.queue, MergeOrder())
    refuse(session)
    assert session.info.attention == "merge_failed"


def test_a_fix_keeps_the_answer_of_its_own_prompt_and_not_of_one_that_is_queued():
    session = at_work(auto_merge=True)
    answer(session)
    session.prompt("more")
    refuse(session, Refusal.CONFLICT)
    assert session.state.active_turn.info.answer_in == "t1"


def test_a_merge_leaves_standing_an_early_end_that_came_after_a_withdrawal():
    session = at_work()
    session.apply(transitions.withdraw, session.prompt("more").id)
    answer(session, "max_tokens")
    assert session.info.attention == "ended_early"
    session.apply(merges.queue, MergeOrder())
    refuse(session)
    assert session.info.attention == "ended_early"


def test_a_merge_that_was_stopped_no_longer_speaks_for_the_session_once_it_is_resumed():
    session = at_work(auto_merge=True)
    answer(session)
    assert session.state.active_turn.started
    session.shutting_down = True
    session.apply(transitions.record_all_stopped)
    session.reboot()
    session.resume()
    session.advance()
    plan = MergePlan(into="m", onto="a", commit="a", tree="t", head="a")
    session.apply(merges.planned, plan, "")
    session.apply(merges.landed, plan, None)
    session.apply(merges.finish)
    assert (session.info.state, session.info.held_up_by) == ("idle", None)


async def test_no_check_runs_on_what_an_undo_that_was_cut_short_has_left():
    session = at_work(auto_merge=True)
    answer(session)
    session.apply(merges.planned, MergePlan(into="m", onto="a", commit="b", tree="t", head="b"), "")
    session.merge_environment = None
    boot = Mock(
        **{"worktrees.merge.return_value": AsyncMock(**{"settle.side_effect": GitFailed("")})}
    )
    with pytest.raises(GitFailed):
        await WorktreeFolder(boot, session).settle(is_late=True)
    assert session.next_step == AdvanceMerge()


def test_the_warning_says_in_words_what_the_session_needs():
    reasons = [merge_warning(need).partition(": ")[2] for need in ("budget", "unfinished")]
    assert reasons == ["cap reached", "a prompt is not done"]


@pytest.mark.parametrize(("auto_merge", "attention"), [(True, "merge_failed"), (False, None)])
def test_a_resumed_merge_that_stands_in_for_the_automatic_one_asks_for_attention(
    auto_merge, attention
):
    session = at_work(auto_merge=auto_merge)
    session.shutting_down = True
    session.apply(transitions.record_all_stopped)
    session.reboot()
    session.apply(merges.queue, MergeOrder())
    session.advance()
    session.shutting_down = True
    session.apply(transitions.record_all_stopped)
    session.reboot()
    assert [turn.kind for turn in session.resume()] == [TurnKind.PROMPT, TurnKind.MERGE]
    session.start_turn()
    answer(session)
    refuse(session, Refusal.CONFLICT)
    assert session.info.attention == attention
