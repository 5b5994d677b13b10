"""Resumable: the next prompt continues the same conversation, or says plainly why it cannot."""

from itertools import pairwise
from math import inf

from tests.chaos.checker.evidence import having, of_type, unfinished

_RESUMED_AT_BOOT = (
    "backend_shutdown",
    "backend_crash",
    "agentctl_exited",
    "lease_expired",
    "machine_shutdown",
)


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
    turns = [turn for turn in evidence.turns if turn.session == session]
    for turn in turns:  # Only a conversation with no answer in it may be replaced.
        if turn.replaced_conversation:
            afresh.append(turn.started_at or inf)
            since = max([0, *(at for at in afresh if at < turn.queued_at)])
            until = turn.started_at or turn.ended_at
            for before in turns:  # Not in the order of the queue, since a follow-up goes first.
                was_in_it = since <= (before.started_at or inf) < until
                if was_in_it and of_type(before.events, "message.chunk"):
                    yield f"{turn} left a conversation in which {before} had an answer"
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
    """`resume` takes up all that the run before it left unfinished, and nothing else."""
    for before, run in pairwise([[], *runs]):
        again = [turn for turn in run if turn.cause == "resume"]
        if again and [turn.follows for turn in again] != unfinished(before):
            left = [*map(str, unfinished(before))]
            yield f"{session} resumed {[*map(str, again)]}, but {left} were unfinished"
        for turn in run:
            goes_on = turn.follows and turn.cause in ("resume", "retry")
            if problem := goes_on and _takes_up_wrongly(evidence, turn.follows, turn):
                yield f"{turn} {problem}"


def _takes_up_wrongly(evidence, old, new):
    if new.only_checks:
        answers = having(evidence.done_in(old, "answer"), ending="end_turn")
        if not (old.only_checks or answers):
            return "only checks what the agent had not finished"
    elif old.check_started_at or old.only_checks:
        return "prompts the agent, though only the check was left"
    elif old.started_at and (new.words != old.words or new.prompt == old.words):
        return "does not quote the prompt that the agent may have acted on"
    elif not old.started_at and new.prompt != old.prompt:
        return "is not word for word what never reached the agent"


def _nothing_forgotten(evidence, session, runs):
    requests = evidence.requests("session.resume", session)
    for run, following in pairwise([*runs, []]):
        broken = unfinished(run)
        if not broken:
            continue
        since = max(turn.ended_at for turn in run)
        until = following[0].queued_at if following else inf
        for request in requests:
            if "response" in request and since < request["at"] < request["answered"] < until:
                yield f"resume found nothing to take up after {broken[0]}"
        yield from _resumed_unasked(evidence, session, run, following)


def _resumed_unasked(evidence, session, run, following):
    """`--resume-stopped` takes up what a stop interrupted, unless it has been cancelled since."""
    first = unfinished(run)[0]
    until = following[0].queued_at if following else inf
    cancels = [
        cancel
        for action in ("session.cancel", "session.remove")
        for cancel in evidence.heeded(action, session)
        if cancel["at"] < until and cancel.get("answered", inf) > run[0].queued_at
    ]
    wanted = first.reason in _RESUMED_AT_BOOT
    boots = [(ready["run"], ready["at"]) for ready in evidence.noted("ready")]
    for gap in evidence.gaps_in(first, then="lease"):
        boots.append((gap["run"], gap["back"]))
    for number, ready in boots:
        flags = evidence.noted("spawn", run=number)[0]["flags"]
        due = wanted and "--resume-stopped" in flags and not cancels
        if due and max(turn.ended_at for turn in run) < ready < until:
            yield f"--resume-stopped did not take up {first}"
    asked = any(
        request["at"] <= until <= request.get("answered", inf)
        for request in evidence.requests("session.resume", session)
    )
    if following and following[0].follows is first and not asked:
        called_off = any(
            "response" in cancel and run[-1].queued_at < cancel["at"] < cancel["answered"] < until
            for cancel in having(cancels, action="session.cancel")
        )
        flags = evidence.noted("spawn", run=evidence.run_at(until))[0]["flags"]
        if called_off or not (wanted and "--resume-stopped" in flags):
            yield f"{first} was resumed though nobody wanted that"
