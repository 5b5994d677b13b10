"""Chains: a follow-up comes if it is due, and only then. A cap or undone work stops the queue."""

from datetime import datetime
from itertools import takewhile
from math import inf

from tests.chaos.checker.evidence import (
    FOLLOW_UPS,
    NEED_NEW_CONVERSATION,
    STUCK,
    having,
    of_type,
    place,
    when,
)

_CAPS = ("max_cost", "max_tokens")
_FIRST_DELAY_SECONDS = 2
CLOCKS_DIFFER_SECONDS = 0.01
_MOST_HELP = 3  # Follow-ups after denials, or retries in a row for an agent that is stuck.
_RETRIED = (
    *STUCK,
    *NEED_NEW_CONVERSATION,
    *("rate_limited", "agent_exited", "agent_runtime_error"),
    *("machine_unreachable", "machine_lost", "machine_shutdown", "lease_expired"),
)


def check(evidence):
    for turn in evidence.turns:
        if turn.outcome:
            for rule in (_has_the_wrong_sequel, _is_untimely, _starts_at_a_cap, _is_built_on):
                if problem := rule(evidence, turn):
                    yield f"{turn} {problem}"
    for session in evidence.journals:
        started = [turn for turn in evidence.turns if turn.session == session and turn.started_at]
        places = [place(turn) for turn in sorted(started, key=lambda turn: turn.started_at)]
        if places != sorted(places):
            yield f"{session}: a turn has jumped the queue"


def _is_built_on(evidence, turn):
    for other in evidence.turns if turn.is_undone else ():
        was_behind = other.first_seq < turn.end["seq"] < other.end["seq"]
        if other.session == turn.session and was_behind and other.started_at:
            return f"left its work undone, and the queue went on with {other}"


def _has_the_wrong_sequel(evidence, turn):
    sequels = [each for each in evidence.turns if each.follows is turn and each.cause in FOLLOW_UPS]
    if [each.id for each in sequels] != [*filter(None, [turn.end["followed_by"]])]:
        return f"names {turn.end['followed_by']}, and is followed by {[*map(str, sequels)]}"
    cause = sequels[0].cause if sequels else None
    if cause not in _possible_sequels(evidence, turn):
        return f"is followed by {cause}"
    if cause == "check":
        output = of_type(turn.events, "check.ended")[0]["output"]
        if not sequels[0].prompt.endswith(output):
            return "is followed by a prompt without its check's output"
    if cause == "feedback" and turn.reason != "feedback":
        title = _gave_up_at(evidence, turn)["title"]
        if title.split(" ", 2)[-1] not in sequels[0].prompt:
            return "is followed by a prompt that does not say what was denied"
    if cause == "retry" and turn.reason in STUCK:
        if sequels[0].prompt.endswith(sequels[0].words):
            return "is retried with no word of why"
        if turn.reason == "stalled" and sequels[0].number and sequels[0].pid == turn.pid:
            return "is retried in the process that hung"


def _gave_up_at(evidence, turn):
    """The request at whose denial the agent ended its turn, if it is to go on by itself."""
    is_unattended = turn.has_check or evidence.settings(turn.session).get("retry_for")
    has_ended = turn.reason in ("end_turn", "agent") or turn.check_started_at
    if not (is_unattended and has_ended):
        return None
    asked, calls, denied = {}, set(), None
    for event in takewhile(lambda event: event["type"] != "check.started", turn.events):
        match event:
            case {"type": "permission.requested"}:
                asked[event["permission_id"]] = event
                calls.add(event["tool_call_id"])
                denied = None
            case {"option_id": "no", "by": "rule" | "policy" | "timeout"}:
                denied = asked[event["permission_id"]]
            case {"type": "tool.updated"} if event["tool_call_id"] not in calls:
                calls.add(event["tool_call_id"])
                denied = None
            case {"type": "message.chunk"}:
                denied = None
    return denied


def _possible_sequels(evidence, turn):
    is_resumed = turn.chain[0].cause == "resume"
    if turn.reason == "feedback":
        return ["feedback"]
    if _gave_up_at(evidence, turn) and sum(t.answers_a_denial for t in turn.chain) < _MOST_HELP:
        return ["feedback"]
    if turn.reason == "quota_exceeded":
        is_spare = having(evidence.done_in(turn, "prompt"), spare=True)
        return [
            "fallback" if "fallback" in evidence.settings(turn.session) and not is_spare else None
        ]
    if turn.reason == "check_failed":
        failures = sum(each.reason == "check_failed" for each in turn.chain)
        most = evidence.asked_for(turn, "max_attempts") or 0
        if is_resumed:  # A person's resume starts the count again, and a boot's does not.
            return ["check", None] if failures < max(2, most) else [None]
        return ["check" if failures < most else None]
    retry_for = evidence.settings(turn.session).get("retry_for", 0)
    if turn.reason not in _RETRIED or retry_for < _FIRST_DELAY_SECONDS:
        return [None]
    in_a_row = takewhile(lambda each: each.outcome != "completed", reversed(turn.chain))
    if sum(each.reason in ("looping", *NEED_NEW_CONVERSATION) for each in in_a_row) > _MOST_HELP:
        return [None]
    is_first = turn.outcome == "failed" and not of_type(turn.events, "retry.scheduled")
    return ["retry"] if is_first else ["retry", None]


def _is_untimely(evidence, turn):
    if turn.cause != "retry" or not turn.follows:
        return None
    (scheduled,) = of_type(turn.events, "retry.scheduled")
    due = datetime.fromisoformat(scheduled["retry_at"]).timestamp()
    delay = due - turn.follows.ended_at + CLOCKS_DIFFER_SECONDS
    least = _FIRST_DELAY_SECONDS * 2 ** (scheduled["attempt"] - 1)
    most = min(1.25 * least, evidence.settings(turn.session).get("retry_for", 0))
    if not least <= delay <= most + 2 * CLOCKS_DIFFER_SECONDS:
        return f"is attempt {scheduled['attempt']}, and was to wait {delay:.2f} s"
    if turn.started_at and turn.started_at < due:
        for resume in evidence.heeded("session.resume", turn.session):
            if resume["at"] < turn.started_at and turn.queued_at < resume.get("answered", inf):
                return None
        return f"started {due - turn.started_at:.2f} s early"


def may_have_expired(evidence, turn):
    failure = turn
    while failure.follows and of_type(failure.events, "retry.scheduled"):
        failure = failure.follows
    retry_for = evidence.settings(turn.session).get("retry_for", inf)
    return not turn.started_at and failure.ended_at + retry_for < turn.ended_at


def _cap(evidence, session):
    """Its name and its size. The plans change a cap only to lift it."""
    settings = evidence.settings(session)
    return next(((cap, settings[cap]) for cap in _CAPS if cap in settings), (None, inf))


def may_be_at_cap(evidence, turn):
    cap, size = _cap(evidence, turn.session)
    for update in evidence.requests("session.update", turn.session):
        if "response" in update and update["answered"] < turn.queued_at:
            return False
    # A unit of cost is also a token, which a cap may count before the turn's answer reports it.
    spending = evidence.done("spend", session=turn.session, cap="max_cost")
    spent = sum(each["amount"] for each in spending if each["at"] < turn.ended_at)
    return spent >= size or (cap and _has_reported_nothing(evidence, turn, cap))


def _has_reported_nothing(evidence, turn, cap):
    """An agent has completed a turn with nothing for the cap to count, which is as good as reaching
    it. What the session's first agent has reported says nothing of its fallback.
    """
    is_spare = {it["pid"]: it["spare"] for it in evidence.done("prompt", session=turn.session)}
    reports = evidence.done("spend", session=turn.session, cap=cap)

    def had_reported(answer):
        own = (each for each in reports if is_spare[each["pid"]] == is_spare[answer["pid"]])
        return any(each["at"] < answer["at"] for each in own)

    return any(
        answer["at"] < turn.ended_at and not had_reported(answer)
        for answer in evidence.done("answer", session=turn.session)
        if answer["ending"] in ("end_turn", "refusal")
    )


def _starts_at_a_cap(evidence, turn):
    """By the journal's count, or by the agent's own in the turns that were heard out."""
    cap, size = _cap(evidence, turn.session)
    updates = evidence.heeded("session.update", turn.session)
    if not (cap and turn.started_at) or any(each["at"] < turn.started_at for each in updates):
        return None
    spent = sum(
        spend["amount"]
        for other in evidence.turns
        if other.session == turn.session
        and other.was_heard_out
        and other.ended_at < turn.started_at
        for spend in having(evidence.done_in(other, "spend"), cap=cap)
    )
    for usage in of_type(evidence.journals[turn.session], "usage.updated"):
        if when(usage) < turn.started_at:
            fields = ("cost",) if cap == "max_cost" else ("input_tokens", "output_tokens")
            spent = max(spent, sum(usage[field] or 0 for field in fields))
    if spent >= size:
        return f"started when {spent} was spent, and {cap} was {size}"
