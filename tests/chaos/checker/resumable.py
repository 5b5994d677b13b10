"""Resumable: the next prompt continues the same conversation, or says plainly why it cannot."""

from itertools import pairwise
from math import inf

from tests.chaos.checker import machines
from tests.chaos.checker.evidence import NEED_NEW_CONVERSATION, RECAP_END, having, of_type, undone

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
        yield from _fallback(evidence, session)
        for run, following in pairwise([*runs, []]):
            if undone(run):
                yield from _resumed_unasked(evidence, session, run, following)
            for turn in run:
                if problem := turn.takes_up and _takes_up_wrongly(evidence, turn.follows, turn):
                    yield f"{turn} {problem}"
        if not runs or runs[-1][-1].outcome != "completed":
            yield f"{session} could not be continued: {runs[-1][-1] if runs else 'no turn'}"


def _one_conversation(evidence, session):
    turns = [turn for turn in evidence.turns if turn.session == session]
    afresh = [
        note["at"] for note in having(evidence.requests("session.resume", session), fresh=True)
    ]
    afresh += [
        turn.ended_at
        for turn in turns
        if turn.reason in (*NEED_NEW_CONVERSATION, "quota_exceeded") and turn.end["followed_by"]
    ]
    replaced = [turn.conversation_replaced_at for turn in turns if turn.conversation_replaced_at]
    replaced += _fallbacks_undone(turns)
    for turn in turns:  # Only a conversation with no answer in it may be replaced.
        if until := turn.conversation_replaced_at:
            since = max([0, *(at for at in afresh + replaced if at < until)])
            for before in turns:  # Not in the order of the queue, since a follow-up goes first.
                was_in_it = since <= (before.started_at or inf) < until
                if was_in_it and of_type(before.events, "message.chunk"):
                    yield f"{turn} left a conversation in which {before} had an answer"
    for earlier, later in pairwise(evidence.done("prompt", session=session)):
        is_due, is_replaced = (
            any(earlier["at"] < at < later["at"] for at in times) for times in (afresh, replaced)
        )
        if earlier["conversation"] == later["conversation"]:
            if is_due and not is_replaced:
                yield f"{session} went on in {later['conversation']}, which it had to leave"
        elif not (is_due or is_replaced):
            yield f"{session} silently left its conversation for {later['conversation']}"
        elif not (is_replaced or RECAP_END in later["text"]):
            yield f"{session} began {later['conversation']} with no recap"
    # A crash between `turn.started` and the prompt's arrival leaves an id that had no prompt.
    started = {f"{session}-{turn.pid}" for turn in evidence.turns if turn.number}
    for load in evidence.done("load", session=session):
        if load["conversation"] not in started:
            yield f"{session} loaded {load['conversation']}, in which no turn had started"


def _fallbacks_undone(turns):
    """When a session may have gone back to its own agent, because the fallback did not start."""
    since = min((turn.queued_at for turn in turns if turn.cause == "fallback"), default=inf)
    return [t.ended_at for t in turns if t.reason == "start_failed" and since < t.ended_at]


def _fallback(evidence, session):
    """From the change on, all prompts go to the fallback, and none before."""
    turns = [turn for turn in evidence.turns if turn.session == session]
    changes = [(turn.queued_at, True) for turn in turns if turn.cause == "fallback"]
    changes += [(0, False), *((at, False) for at in _fallbacks_undone(turns))]
    for heard in evidence.done("prompt", session=session):
        _, is_due = max(change for change in changes if change[0] < heard["at"])
        if heard["spare"] != is_due:
            yield f"{session}: the wrong agent got {heard['text']!r}"


def _takes_up_wrongly(evidence, old, new):
    if new.number and machines.was_finished_in_a_cut(evidence, old.last_sent, new.started_at):
        return "prompts the agent, which had finished during the cut"
    if new.only_checks:
        answers = having(evidence.done_in(old.last_sent, "answer"), ending="end_turn")
        if not (old.only_checks or answers):
            return "only checks what the agent had not finished"
    elif old.check_started_at or old.only_checks:
        return "prompts the agent, though only the check was left"
    elif old.reason == "refusal":
        return new.prompt != old.prompt and "does not send again what the agent has refused"
    elif old.started_at and (new.words != old.words or new.prompt == old.words):
        return "does not quote the prompt that the agent may have acted on"
    elif not old.started_at and new.prompt != old.prompt:
        return "is not word for word what never reached the agent"


def _resumed_unasked(evidence, session, run, following):
    """`--resume-stopped` takes up what a stop interrupted, unless it has been cancelled since."""
    first = undone(run)[0]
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
    if following and following[0].cause == "resume" and not asked:
        called_off = any(
            "response" in cancel and run[-1].queued_at < cancel["at"] < cancel["answered"] < until
            for cancel in having(cancels, action="session.cancel")
        )
        flags = evidence.noted("spawn", run=evidence.run_at(until))[0]["flags"]
        if called_off or not (wanted and "--resume-stopped" in flags):
            yield f"{first} was resumed though nobody wanted that"
