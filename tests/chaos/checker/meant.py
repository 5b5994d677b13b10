"""Meant: nothing is approved, cancelled, sent twice or deleted that nobody asked for."""

from collections import Counter
from math import inf

from tests.chaos.checker.evidence import having, of_type, when

# Worked out by hand, for each command that the plans have.
_FITS = {
    "shell(make *)": ("make test",),
    "shell(git push *)": ("git push origin", "make test; git push"),
    "shell(ls *)": ("ls -l",),
}


def check(evidence):
    for session, events in (evidence.journals | evidence.removed).items():
        asked = {event["permission_id"]: event for event in of_type(events, "permission.requested")}
        for answer in of_type(events, "permission.resolved"):
            request = asked[answer["permission_id"]]
            if answer["option_id"] and not _answer_has_cause(evidence, session, request, answer):
                how = f"{answer['option_id']} by {answer['by']}"
                yield f"{session}: {request['title']!r} got {how}, with no such cause"
        yield from _prompts(evidence, session)
    for turn in evidence.turns + evidence.removed_turns:
        is_ours = turn.outcome == "cancelled" and turn.reason != "agent"
        if is_ours and not _cancel_has_cause(evidence, turn):
            yield f"{turn} was cancelled, though nobody asked for that"
    yield from _removals(evidence)


def _answer_has_cause(evidence, session, request, answer):
    """A deny rule outranks an allow rule, which outranks the policy."""
    settings, config = evidence.settings(session), evidence.plan["config"]
    command = "".join(request["title"].split(" ", 2)[2:])
    responses = [
        each for each in evidence.heeded("permission.respond", session) if each["at"] < when(answer)
    ]

    def fitting(rules):
        return [rule for rule in rules if command in _FITS[rule]]

    allowing, denying = (
        fitting(settings.get(which, []) + config.get(which, [])) for which in ("allow", "deny")
    )
    kept = fitting(each["rule"] for each in responses if "rule" in each)
    # Only while an agent is away can a person be quicker than a rule.
    was_away = settings.get("machine") or any(
        gap["at"] < when(answer) for gap in evidence.noted("gap", run=evidence.run_at(when(answer)))
    )
    match answer["by"], answer["option_id"]:
        case "user", option:
            asked_for = having(responses, permission_id=answer["permission_id"], option_id=option)
            return asked_for and (was_away or not (allowing or denying))
        case "rule", "yes":
            return answer["rule"] in allowing + kept and not denying
        case "rule", "no":
            return answer["rule"] in denying
        case "policy", "yes":
            return settings["permissions"] == "allow" and not denying
        case "policy", "no":
            return settings["permissions"] == "deny" and not allowing
        case "timeout", "no":
            return when(request) + config.get("permission_timeout", inf) <= when(answer) + 0.005
    return False


def _cancel_has_cause(evidence, turn):
    session, since = turn.session, turn.queued_at
    in_time = min(turn.ended_at, evidence.shutdown_certain(since))
    ids = [event["permission_id"] for event in of_type(turn.events, "permission.requested")]
    messages = [
        each
        for each in evidence.heeded("permission.respond", session)
        if "message" in each and each["permission_id"] in ids
    ]
    interrupts = evidence.heeded("session.prompt", session, interrupt=True)
    match turn.reason:
        case "timeout":
            return turn.started_at and turn.started_at + evidence.timeout_of(turn) <= in_time
        case "feedback":
            requests = messages + interrupts
        case "user":
            requests = evidence.heeded("session.cancel", session)
            # A removal that is given up, as in a shutdown, may have cancelled turns by then.
            removals = evidence.requests("session.remove", session)
            requests += removals if messages else having(removals, force=True)
            if not turn.started_at:
                requests += evidence.heeded("turn.withdraw", session, turn_id=turn.id)
        case _:
            return False
    return any(each["at"] <= in_time and each.get("answered", inf) >= since for each in requests)


def _prompts(evidence, session):
    turns = [turn for turn in evidence.turns + evidence.removed_turns if turn.session == session]
    sent = {request["prompt"] for request in evidence.requests("session.prompt", session)}
    told = {request.get("message") for request in evidence.requests("permission.respond", session)}
    told |= {
        r["prompt"] for r in having(evidence.requests("session.prompt", session), interrupt=True)
    }
    queued = Counter()
    for turn in turns:
        if (turn.cause == "feedback" or not turn.follows) and not turn.answers_a_denial:
            texts = turn.prompt.split("\n\n")  # Feedback for one turn is sent together.
            queued.update(texts)
            if not set(texts) <= (told if turn.cause == "feedback" else sent):
                yield f"{turn} has a prompt that nobody sent"
    for prompt, count in queued.items():
        if count > 1:
            yield f"{session}: {prompt!r} was queued {count} times"
    # One that got no answer goes again if its conversation is lost. Resumable judges that.
    heard = evidence.done("prompt", session=session)
    for (text, _), count in Counter((each["text"], each["conversation"]) for each in heard).items():
        refusals = sum(turn.prompt == text and turn.reason == "refusal" for turn in turns)
        if count > 1 + refusals and text in sent | told:
            yield f"{session}: {text!r} arrived {count} times"
    for turn in turns:
        if len(evidence.checks_in(turn, "check")) > 1:
            yield f"{turn} had its check run twice"


def _removals(evidence):
    for session in evidence.removed:
        if not evidence.heeded("session.remove", session):
            yield f"{session} is gone, though nobody asked for that"
    for session in evidence.journals:
        if any("response" in each for each in evidence.requests("session.remove", session)):
            yield f"{session} outlived an acknowledged removal"
    if evidence.stray_events:
        yield f"{evidence.stray_events} events of removed sessions are stored for good"
