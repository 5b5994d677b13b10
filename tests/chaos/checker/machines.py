"""What a trouble in the lab can be the cause of. The other rules ask here."""

from math import inf

from tests.chaos.checker.evidence import having, when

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
    # An agentctl that was told to stop while nobody could hear it is simply gone.
    was_told = any(trouble["how"] in _CAUSES["machine_shutdown"] for trouble in known)
    if reason == "machine_lost" and was_told and silences:
        return True
    lease = evidence.plan["machines"][machine]
    has_run_out = any(since + lease / 2 < until for since in silences)
    return has_run_out and reason in ("lease_expired", "machine_lost")


def explain_failure(evidence, session, failure):
    return explain(evidence, session, failure["error"]["code"], when(failure))


def was_finished_in_a_cut(evidence, turn, until):
    """Whether a lost turn's agent had answered well within the lease, with its agentctl spared."""
    known = troubles(evidence, turn.session, until) if turn.reason == "machine_lost" else []
    if not known or any(trouble["how"] != "cut" for trouble in known):
        return False
    silences = [note["at"] for note in known + gaps(evidence, turn.session, until)]
    safe = min(silences) + evidence.plan["machines"][evidence.machine_of(turn)] / 2
    answers = having(evidence.done_in(turn, "answered"), provoked=False, ending="end_turn")
    is_called_off = evidence.heeded("session.cancel", turn.session)
    return not is_called_off and any(answer["at"] < safe for answer in answers)
