"""Resumable: the next prompt continues the same conversation, or says plainly why it cannot."""

from itertools import pairwise
from math import inf

from tests.chaos.checker.evidence import having

_RESUMED_AT_BOOT = ("backend_shutdown", "backend_crash", "agentctl_exited")


def check(evidence):
    for session in evidence.journals:
        runs = evidence.runs_of_turns(session)
        yield from _one_conversation(evidence, session)
        yield from _resumed_turns(evidence, session, runs)
        yield from _nothing_forgotten(evidence, session, runs)
        if not runs or runs[-1][-1].outcome != "completed":
            yield f"{session} could not be continued: {runs[-1][-1] if runs else 'no turn'}"


def _one_conversation(evidence, session):
    afresh = [
        note["at"] for note in having(evidence.requests("session.resume", session), fresh=True)
    ]
    for earlier, later in pairwise(evidence.done("prompt", session=session)):
        asked_for = any(earlier["at"] < at < later["at"] for at in afresh)
        if earlier["conversation"] != later["conversation"] and not asked_for:
            yield f"{session} silently left its conversation for {later['conversation']}"
    # A crash between `turn.started` and the prompt's arrival leaves an id that had no prompt.
    started = {f"{session}-{turn.pid}" for turn in evidence.turns if turn.number}
    for load in evidence.done("load", session=session):
        if load["conversation"] not in started:
            yield f"{session} loaded {load['conversation']}, in which no turn had started"


def _resumed_turns(evidence, session, runs):
    """A turn is a prompt that was sent, or takes up one that broke off in the run before it."""
    sent = {request["prompt"] for request in evidence.requests("session.prompt", session)}
    originals = {}
    for before, run in pairwise([[], *runs]):
        broken = [turn for turn in before if turn.broke_off]
        again = [turn for turn in run if turn.token in originals]
        if again and [turn.token for turn in again] != [turn.token for turn in broken]:
            yield f"{session} resumed {[*map(str, again)]}, but {[*map(str, broken)]} broke off"
            return
        for old, new in zip(broken, again, strict=False):
            original = originals[old.token]
            if old.started_at and (original not in new.prompt or original == new.prompt):
                yield f"{new} does not quote the prompt that the agent may have acted on"
            elif not old.started_at and new.prompt != old.prompt:
                yield f"{new} is not word for word what never reached the agent"
        for turn in run:
            if turn not in again:
                if turn.prompt not in sent or turn.token in originals:
                    yield f"{turn} has a prompt that nobody sent"
                originals[turn.token] = turn.prompt


def _nothing_forgotten(evidence, session, runs):
    requests = evidence.requests("session.resume", session)
    for run, following in pairwise([*runs, []]):
        broken = [turn for turn in run if turn.broke_off]
        if not broken:
            continue
        since = max(turn.ended_at for turn in run)
        until = following[0].queued_at if following else inf
        for request in requests:
            if "response" in request and since < request["at"] < request["answered"] < until:
                yield f"resume found nothing to take up after {broken[0]}"
        for ready in evidence.noted("ready"):
            flags = evidence.noted("spawn", run=ready["run"])[0]["flags"]
            due = "--resume-stopped" in flags and broken[0].reason in _RESUMED_AT_BOOT
            if due and since < ready["at"] < until:
                yield f"--resume-stopped did not take up {broken[0]}"
