"""What a trouble in the lab can be the cause of. The other rules ask here."""

from math import inf

from tests.chaos.checker.evidence import when

REASONS = ("machine_unreachable", "machine_lost", "machine_shutdown", "lease_expired")
_CAUSES = {
    "machine_unreachable": ("cut", "dead host", "SIGKILL", "SIGTERM", "scancel"),
    "machine_lost": ("dead host", "SIGKILL"),
    "machine_shutdown": ("SIGTERM", "scancel"),
}


def troubles(evidence, session, until):
    """Those that may still bear on it: none of its turns has got through to an agent since."""
    machine = evidence.settings(session).get("machine")
    return _still_bearing(
        evidence, session, until, evidence.noted("trouble", machine=machine), "over"
    )


def gaps(evidence, session, until):
    """The same for gaps between daemons, after which the link is down for a while."""
    return _still_bearing(evidence, session, until, evidence.noted("gap"), "back")


def _still_bearing(evidence, session, until, notes, end):
    through = [
        turn.started_at
        for turn in evidence.turns
        if turn.session == session and turn.outcome == "completed" and turn.ended_at < until
    ]
    latest = max(through, default=0)
    return [note for note in notes if note["at"] <= until and latest < note.get(end, inf)]


def explain(evidence, session, reason, until):
    """Whether the session's machine can have ended something so."""
    if not (machine := evidence.settings(session).get("machine")):
        return False
    known = troubles(evidence, session, until)
    if any(trouble["how"] in _CAUSES.get(reason, ()) for trouble in known):
        return True
    # The lease runs from the last byte heard. Half of it is for a slow machine.
    silences = [trouble["at"] for trouble in known if trouble["how"] == "cut"]
    silences += [gap["at"] for gap in gaps(evidence, session, until)]
    lease = evidence.plan["machines"][machine]
    has_run_out = any(since + lease / 2 < until for since in silences)
    return has_run_out and reason in ("lease_expired", "machine_lost")


def explain_failure(evidence, session, failure):
    return explain(evidence, session, failure["error"]["code"], when(failure))
