"""Plays and judges one round. In a lab that is `python -m tests.chaos.round SEED FOLDER`."""

import json
import shutil
import sys
from collections import Counter
from pathlib import Path

from tests.chaos.checker import merged, violations
from tests.chaos.checker.evidence import FOLLOW_UPS, SHUTDOWNS, Evidence, of_type
from tests.chaos.driver import play
from tests.chaos.plan import make_plan


def run_round(plan, folder):
    """Return its violations, what it covered, and its slowest shutdown."""
    play(plan, folder)
    evidence = Evidence(folder)
    found = [f"{promise}: {text}" for promise, text in violations(evidence)]
    covered = _stops(evidence) + _features(evidence) + _merges(evidence)
    if not found:
        shutil.rmtree(folder)
    return found, covered, _past_grace(evidence)


def _stops(evidence):
    covered = Counter(f"turns {turn.outcome} ({turn.reason})" for turn in evidence.turns)
    covered["turns"] = len(evidence.turns)
    for signal in evidence.noted("signal"):
        kind = evidence.noted("spawn", run=signal["run"])[0]["kind"]
        target = kind if signal["target"] == "backend" else signal["target"]
        covered[f"signals to {target}: {signal['how']}"] += 1
    for gap in evidence.noted("gap"):
        covered[f"gaps: {gap['how']}, then {gap['then']}"] += 1
        if gap["cut"]:
            covered[f"kills in a handover: {gap['cut'][0]}, {gap.get('killed')}"] += 1
    for trouble in evidence.noted("trouble"):
        covered[f"troubles with {trouble['machine']}: {trouble['how']}"] += 1
    for turn in evidence.turns:
        if turn.number and evidence.gaps_in(turn):
            covered[f"turns across a gap: {turn.outcome}"] += 1
        if machine := evidence.machine_of(turn):
            covered[f"turns over {machine}"] += 1
            if of_type(turn.events, "agent.detached") and not evidence.gaps_in(turn):
                covered[f"turns across a broken link: {turn.outcome}"] += 1
    children = {
        process["pid"]
        for census in evidence.noted("census")
        for process in census["processes"]
        if process["role"] == "child"
    }
    covered["children seen alive"] = len(children)
    covered["events stored"] = sum(map(len, evidence.journals.values()))
    return covered


def _features(evidence):
    covered = Counter({"removed sessions": len(evidence.removed)})
    for turn in evidence.turns:
        if turn.cause in FOLLOW_UPS:
            cause = "denial" if turn.answers_a_denial else turn.cause
            covered[f"follow-ups: {cause}, {'' if turn.started_at else 'never '}started"] += 1
        for check in of_type(turn.events, "check.ended"):
            how = {0: "passed", None: "timed out"}.get(check["exit_status"], "failed")
            covered[f"checks: {how if turn.outcome == 'completed' else 'interrupted'}"] += 1
        for answer in of_type(turn.events, "permission.resolved"):
            if answer["option_id"]:
                covered[f"permissions: {answer['option_id']}, by {answer['by']}"] += 1
    names = {"turn.withdraw": "withdrawals", "session.remove": "removals"}
    names["session.update"] = "caps lifted"
    request_ids = set()
    for request in evidence.noted("request"):
        answer = "done" if "response" in request else "refused" if "error" in request else "cut off"
        if request.get("interrupt"):
            covered[f"interrupts: {answer}"] += 1
        if attention := request.get("response", {}).get("attention"):
            covered[f"attention seen: {attention}"] += 1
        if request["action"] in names:
            covered[f"{names[request['action']]}: {answer}"] += 1
        if request_id := request.get("request_id"):
            covered[f"repeated sends: {answer}"] += request_id in request_ids
            request_ids.add(request_id)
    return covered


def _merges(evidence):
    covered = Counter()
    for session, events in evidence.work_journals.items():
        settings = evidence.plan["workers"][session]
        where = "sandbox" if settings.get("sandbox") else settings.get("machine", "worktree")
        causes = {event["turn_id"]: event["cause"] for event in of_type(events, "turn.queued")}
        for end in of_type(events, "turn.ended"):
            covered[f"workers' turns: {where}"] += 1
            if (cause := causes[end["turn_id"]]) in ("merge", "fix"):
                covered[f"{cause} turns {end['outcome']} ({end['reason']})"] += 1
    if evidence.work_journals and not evidence.noted("stuck"):
        covered["moves of a target"] = len(merged.positions(evidence)) - 1
    return covered


def _past_grace(evidence):
    """Reported and not judged: on a busy machine, time says little about the product."""
    longest = 0
    for note in evidence.noted("exit", status=0):
        signals = evidence.noted("signal", run=note["run"], target="backend")
        stops = [signal["at"] for signal in signals if signal["how"] in (*SHUTDOWNS, "SIGCONT")]
        longest = max(longest, note["at"] - max(stops) - evidence.plan["grace"])
    return longest


if __name__ == "__main__":
    print(json.dumps(run_round(make_plan(int(sys.argv[1]), lab=True), Path(sys.argv[2]))))
