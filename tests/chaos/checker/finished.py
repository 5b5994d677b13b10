"""Finished: no prompt is dropped or hidden, and a session that asks for no attention is done."""

from itertools import groupby

from tests.chaos.checker.evidence import SHUTDOWNS, having, undone

_OF_WORK_LEFT = ("failed", "budget", "check_failed", "stopped", "unfinished")
_LESSER = ("missed_approval", "looping", "stalled", "denied", "ended_early", "empty_answer")
_LESSER += ("no_changes",)


def check(evidence):
    for session in evidence.journals:
        yield from _resumes(evidence, session)
        for request in evidence.requests("session.get", session):
            if info := request.get("response"):
                now = Moment(
                    evidence, session, info["last_seq"], request["at"], request["answered"]
                )
                for rule in (_state, _lists, _attention, _only_looks_done):
                    for problem in rule(now, info):
                        yield f"{session} at seq {now.seq} {problem}"


class Moment:
    """Which turns await a resume after the event `seq`, at some time from `since` to `until`.

    A cancel at rest leaves no event, so one that overlaps that time makes some turns uncertain.
    """

    def __init__(self, evidence, session, seq, since, until):
        self.evidence, self.session = evidence, session
        self.seq, self.since, self.until = seq, since, until
        runs = evidence.runs_of_turns(session)
        begun = ([turn for turn in run if turn.first_seq <= seq] for run in runs)
        self.runs = [run for run in begun if run]
        self.turns = [turn for run in self.runs for turn in run]
        self.last_run = self.runs[-1] if self.runs else []
        self.is_running = any(turn.end["seq"] > seq for turn in self.last_run)
        left = [turn for turn in undone(self.turns) if turn.end["seq"] <= seq]
        self.possibly = [turn for turn in left if not self._has_surely_gone(turn)]
        self.surely = [turn for turn in self.possibly if not self.may_be_excused(turn)]

    def may_be_excused(self, turn):
        """The person may have given it up, or a later check may have settled it."""
        if self._passed_after(turn) and _any_failed_check(turn.lineage):
            return True
        requests = self.evidence.heeded("session.cancel", self.session)
        requests += self.evidence.requests("session.remove", self.session)
        until = self.until
        if self._has_just_broken_off(turn):  # Only while the rest of its run was still open.
            later = [each.ended_at for each in self.last_run if each.ended_at > turn.ended_at]
            until = min(until, max(later, default=0))
        return any(
            each["at"] <= until and turn.chain[0].queued_at <= self.evidence.over_at(each)
            for each in requests
        )

    def _has_surely_gone(self, turn):
        later = [each for each in self.turns if each.first_seq > turn.end["seq"]]
        is_resumed = any(each.follows is turn for each in later)
        is_taken_over = not turn.is_unfinished and any(not each.follows for each in later)
        is_settled = self._passed_after(turn) and _any_failed_check(turn.chain)
        is_given_up = not self._has_just_broken_off(turn) and any(
            "response" in cancel
            and turn.ended_at < cancel["at"] < cancel["answered"] < self.since
            and not self.evidence.signals("backend", SHUTDOWNS, cancel["at"], cancel["answered"])
            for cancel in self.evidence.requests("session.cancel", self.session)
        )
        return is_resumed or is_taken_over or is_settled or is_given_up

    def _passed_after(self, turn):
        return any(t.passed and turn.end["seq"] < t.end["seq"] <= self.seq for t in self.turns)

    def _has_just_broken_off(self, turn):
        """Such a run can be resumed even after a cancel, until the next prompt."""
        left = undone(self.last_run)
        return turn in left and left[0].broke_off


def _any_failed_check(turns):
    return any(turn.reason == "check_failed" for turn in turns)


def _resumes(evidence, session):
    """A person's takes up all that is left. `--resume-stopped` takes up only the last run."""
    requests = evidence.heeded("session.resume", session)
    resumed = [t for t in evidence.turns if t.session == session and t.cause == "resume"]
    for at, (*again,) in groupby(resumed, key=lambda turn: turn.queued_at):
        now = Moment(evidence, session, again[0].first_seq - 1, at, at)
        asking = [each for each in requests if each["at"] <= at <= evidence.over_at(each)]
        told = [turn for each in asking for turn in each.get("response", {}).get("turns", ())]
        least = [t for t in now.surely if having(told, id=again[0].id) or t in now.last_run]
        most = [t for t in now.possibly if asking or t in now.last_run]
        taken = [turn.follows for turn in again]
        if not set(least) <= set(taken) or taken != [turn for turn in most if turn in taken]:
            yield f"{session} resumed {[*map(str, taken)]}, but {[*map(str, most)]} were left"
    for request in requests:
        if "response" in request and not request["response"]["turns"]:
            seq, since = request["response"]["session"]["last_seq"], request["at"]
            for turn in Moment(evidence, session, seq, since, request["answered"]).surely:
                if turn.ended_at < since:
                    yield f"resume found nothing to take up after {turn}"


def _state(now, info):
    states = {
        next((t.outcome for t in left if t in now.last_run and t.broke_off), "idle")
        for left in (now.surely, now.possibly)
    }
    if info["state"] not in ({"running"} if now.is_running else states):
        yield f"was shown as {info['state']}"
    if (info["last_agent_error"] is not None) != (info["state"] == "failed"):
        yield f"was {info['state']}, with the error {info['last_agent_error']}"


def _lists(now, info):
    kinds = {"unsent": lambda turn: not turn.started_at, "unfinished": lambda t: t.is_unfinished}
    for name, belongs in kinds.items():
        listed = {turn["id"] for turn in info[name]}
        for turn in filter(belongs, now.surely):
            if turn.id not in listed:
                yield f"did not list {turn} as {name}"
        if others := listed - {turn.id for turn in filter(belongs, now.possibly)}:
            yield f"listed {sorted(others)} as {name}"


def _attention(now, info):
    """The state and the lists have been judged, so this may build on them."""
    listed = [turn for turn in now.last_run if having(info["unfinished"], id=turn.id)]
    applies = {
        "approval": info["pending_permissions"],
        "failed": info["state"] == "failed",
        "budget": info["at_cap"] and (info["state"] == "stopped" or info["attention"] == "budget"),
        "check_failed": not now.is_running and _any_failed_check(listed),
        "stopped": info["state"] == "stopped",
        "unfinished": not now.is_running and info["unfinished"],
    }
    due = next((name for name, holds in applies.items() if holds), None)
    if info["attention"] not in ([due] if due else [None, *_LESSER]):
        yield f"had the attention {info['attention']}, where {due} was due"
    if info["attention"] == "looping" and not now.evidence.done("loop", session=now.session):
        yield "was shown as looping, with no loop"


def _only_looks_done(now, info):
    """By each prompt's last turn alone, so that it holds whatever the lists may say."""
    if now.is_running or info["attention"] in ("approval", *_OF_WORK_LEFT):
        return
    for turn in {each.origin: each for each in now.turns}.values():
        if turn.reason != "user" and not now.may_be_excused(turn):
            if not turn.was_sent:
                yield f"looked done, but {turn} was never sent"
            elif turn.has_check and not turn.passed:
                yield f"looked done, but {turn} had not passed its check"
