"""Merged: a target moves only to files that passed, once for each piece of work, and loses none."""

import re
import subprocess
from collections import Counter
from itertools import pairwise

from tests.chaos.checker.evidence import having, of_type

# What the jobs themselves can be the cause of, once the storms are over.
_FAIR_REFUSALS = (None, "conflict", "check_failed")


def check(evidence):
    if evidence.plan["workers"]:
        for rule in (_moves, _checkout, _turns, _reviews, _confinement):
            yield from rule(evidence)


def _git(evidence, *words):
    command = ["git", "-C", evidence.folder / "work", "--no-optional-locks", *words]
    return subprocess.check_output(command, text=True)


def positions(evidence):
    """Each commit that the target has ever been at, the oldest first."""
    return _git(evidence, "rev-list", "--walk-reflogs", evidence.plan["target"], "--").split()[::-1]


def _files(evidence, commit):
    """Only `shared` has any content."""
    names = _git(evidence, "ls-tree", "--name-only", commit).split()
    return dict.fromkeys(names, "") | {"shared": _git(evidence, "show", f"{commit}:shared")}


def _moves(evidence):
    passed = [note["files"] for note in evidence.worked("verdict", status=0)]
    for old, new in pairwise(positions(evidence)):
        subject, parents = _git(evidence, "log", "-1", "--format=%s%n%P", new).splitlines()
        before, after = _files(evidence, old), _files(evidence, new)
        if parents.split()[0] != old:
            yield f"the target went from {old} to {new}, which is not the next commit"
        if lost := [name for name in before if re.match("job|person", name) and name not in after]:
            yield f"the target lost {lost} at {new}"
        if subject.startswith("person-"):
            continue
        if after not in passed:
            yield f"the target moved to {new}, whose files no check had passed: {after}"
        lines = Counter(after["shared"].split())
        if after == before or max(lines.values()) > 1:
            yield f"{new} merges what the target already had"


def _checkout(evidence):
    status = _git(evidence, "status", "--porcelain").splitlines()
    if left := [line for line in status if not line[3:].startswith("person-")]:
        yield f"the person's checkout is neither merged nor as before: {left}"
    if locks := [*map(str, (evidence.folder / "work/.git").glob("*.lock"))]:
        yield f"the person's checkout is left locked: {locks}"
    kept = _files(evidence, "main")
    for commit in evidence.noted("commit", is_made=True):
        if commit["name"] not in kept:
            yield f"the person's commit {commit['name']} is gone"


def _turns(evidence):
    moves, told = positions(evidence), Counter()
    for session, events in evidence.work_journals.items():
        begun, ended = (
            sorted(event["turn_id"] for event in of_type(events, kind))
            for kind in ("turn.queued", "turn.ended")
        )
        if begun != ended or [event["seq"] for event in events] != [*range(1, len(events) + 1)]:
            yield f"{session} has a turn that did not end once, or a gap in seq"
        for end in having(events, type="turn.ended", outcome="failed"):
            if end["reason"] in ("internal_error", "sandbox_unavailable"):
                yield f"{session} failed with {end['error']}"
        for notice in having(events, type="agent.notice", code="merge"):
            told.update(re.findall(r"^merged into .* at (\w+)$", notice["message"]))
    for commit, times in told.items():
        if times > 1 or not any(move.startswith(commit) for move in moves):
            yield f"{commit} was reported as merged {times} times, and the target was at {moves}"


def _reviews(evidence):
    for session, settings in evidence.plan["workers"].items():
        reviews = evidence.noted("review", session=session)
        for review in reviews:
            info, status = review["info"], (review["info"]["work"] or {}).get("status")
            is_done = info["state"] != "running" and not info["attention"]
            missing = _owed(evidence, session, review["at"]) - set(review["in_target"])
            if is_done and missing and (settings["auto_merge"] or status == "merged"):
                yield f"{session} looked done ({status}), but the target lacked {missing}"
        report = reviews[-1]["info"]["last_turn"].get("merge") or {}
        if report.get("refusal") not in _FAIR_REFUSALS:
            yield f"{session} could not merge when all was calm: {report['message']}"


def _owed(evidence, session, until):
    """The files of the jobs that were acknowledged, and that nobody has given up since."""
    cancels = evidence.heeded("session.cancel", session)
    given_up = max((evidence.over_at(each) for each in cancels if each["at"] < until), default=0)
    return {
        re.search(r"job-\d+", request["prompt"])[0]
        for request in evidence.requests("session.prompt", session)
        if "response" in request and given_up < request["at"] < request["answered"] < until
    }


def _confinement(evidence):
    for look in evidence.worked("look", sees_store=True):
        yield f"{look['session']} saw our home from its sandbox"
    if (evidence.folder / "escaped").exists():
        yield "a sandbox wrote outside itself"
    for overlap in evidence.worked("overlap"):
        yield f"{overlap['session']} had two agents, two checks or two prompts at once"
