"""True: every turn ends once, with its real cause. Shutdown is no failure; no failure is hidden."""

from math import inf

from tests.chaos.checker.evidence import SHUTDOWNS, having, of_type, when

_CLASSIFIED = "agent failure classified for provider routing"
# agentctl is given up after 15 s of silence.
_FROZEN_SECONDS = 10


def check(evidence):
    for turn in evidence.turns:
        kinds = [event["type"] for event in turn.events]
        shape = (kinds[0], kinds[-1], kinds.count("turn.queued"), kinds.count("turn.ended"))
        if shape != ("turn.queued", "turn.ended", 1, 1) or kinds.count("turn.started") > 1:
            yield f"{turn} is malformed: {[kind for kind in kinds if kind.startswith('turn')]}"
            continue
        for rule in (_lacks_its_cause, _ignores_a_cancel, _was_left_open, _is_untidy):
            if problem := rule(evidence, turn):
                yield f"{turn} {problem}"
    for session, events in evidence.journals.items():
        yield from _pairs(session, events)
        yield from _agent_failures(evidence, session, events)
        yield from _states(evidence, session)
    yield from _results(evidence)
    yield from _logs(evidence)


def _lacks_its_cause(evidence, turn):
    """Every outcome needs a witness other than the journal."""
    since, until = turn.queued_at, turn.ended_at
    # What an agent did after the flag was set, or because we stopped it, decides nothing.
    in_time = min(until, evidence.shutdown_certain(since))
    answers = [
        answer["ending"]
        for answer in evidence.done_in(turn, "answer")
        if not answer["provoked"] and answer["at"] <= in_time
    ]
    match turn.outcome, turn.reason:
        case "completed", reason:
            caused = reason in answers and reason not in ("cancelled", "error")
        case "cancelled", "agent":
            caused = "cancelled" in answers
        case "cancelled", "user":
            caused = any(
                cancel["at"] <= in_time and cancel.get("answered", inf) >= since
                for cancel in evidence.requests("session.cancel", turn.session)
            )
        case "cancelled", "timeout":
            caused = turn.started_at and turn.started_at + evidence.timeout_of(turn) <= in_time
        case "stopped", "backend_shutdown":
            caused = evidence.blows("backend", SHUTDOWNS, since, until)
            caused = caused or evidence.gaps_in(turn, then="shutdown")
        case "stopped", "backend_crash":
            caused = evidence.run_at(since) < evidence.run_at(until) or _fell_in_a_gap(
                evidence, turn
            )
        case "stopped", "lease_expired":
            caused = evidence.gaps_in(turn, then="lease")
        case "stopped", "machine_shutdown":
            caused = any(
                evidence.noted("gap", run=blow["run"])
                for blow in evidence.blows("agentctl", ("SIGTERM",), since, until)
            )
        case "stopped", "earlier_turn_failed":
            caused = not turn.started_at and any(
                other.outcome == "failed"
                and turn.events[0]["seq"] < other.end["seq"] < turn.end["seq"]
                for other in evidence.turns
                if other.session == turn.session
            )
        case "stopped", "agentctl_exited":
            caused = not turn.started_at and _agentctl_died(evidence, since, in_time)
        case "failed", "agentctl_exited":
            caused = turn.started_at and _agentctl_died(evidence, since, in_time)
        case "failed", "resume_failed":
            refusals = evidence.done("load", session=turn.session, refused=True)
            caused = any(since <= refusal["at"] <= in_time for refusal in refusals)
        case "failed", _:
            died = _agent_died(evidence, turn.session, turn.pid, since, in_time)
            caused = died or "error" in answers
        case _:
            caused = False
    return None if caused else "has no such cause"


def _fell_in_a_gap(evidence, turn):
    """The daemon was killed and had no lease, or there was no agentctl left to keep the queue."""
    return any(
        (gap["cut"] and not gap["lease"])
        or (not turn.started_at and _agentctl_died(evidence, gap["at"], gap["back"]))
        for gap in evidence.gaps_in(turn)
    )


def _agentctl_died(evidence, since, until):
    killed = evidence.blows("agentctl", ("SIGKILL", "SIGTERM"), since, until)
    return killed or evidence.blows("agentctl", ("SIGSTOP",), since, until - _FROZEN_SECONDS)


def _agent_died(evidence, session, pid, since, until):
    """By its own doing or by ours. With no pid, it is one that never came up."""
    deaths = evidence.done("exit", session=session, provoked=False)
    deaths += evidence.noted("blow", target="agent", session=session, how="SIGKILL")
    if pid:
        return any(death["pid"] == pid and death["at"] <= until for death in deaths)
    return any(since <= death["at"] <= until for death in deaths)


def _ignores_a_cancel(evidence, turn):
    """A cancel that was acknowledged before any shutdown holds, even through a crash."""
    for cancel in evidence.requests("session.cancel", turn.session):
        if (
            "response" in cancel
            and turn.queued_at < cancel["at"] < cancel["answered"] < turn.ended_at
            and cancel["run"] == evidence.run_at(turn.queued_at)
            and not evidence.blows("backend", SHUTDOWNS, turn.queued_at, cancel["answered"])
            and turn.outcome != "cancelled"
        ):
            return "outlived an acknowledged cancel"


def _was_left_open(evidence, turn):
    run = evidence.run_at(turn.queued_at)
    if run != evidence.run_at(turn.ended_at):
        if not evidence.was_killed(run):
            return "was left open by a supervisor that was not killed"
        if turn.outcome != "cancelled" and turn.reason != "backend_crash":
            return "was open at a crash"


def _is_untidy(evidence, turn):
    if (turn.end["error"] is not None) != (turn.outcome == "failed"):
        return f"has the error {turn.end['error']}"
    if len(of_type(turn.events, "agent.failed")) != (turn.outcome == "failed"):
        return f"has {len(of_type(turn.events, 'agent.failed'))} agent.failed"
    calls = {e["tool_call_id"]: e["status"] for e in of_type(turn.events, "tool.updated")}
    if set(calls.values()) - {"completed", "failed", "cancelled"}:
        return f"leaves a tool call open: {calls}"


def _pairs(session, events):
    lives = [e for e in events if e["type"] in ("agent.started", "agent.stopped")]
    expected = [
        (kind, started["execution_id"])
        for started in of_type(events, "agent.started")
        for kind in ("agent.started", "agent.stopped")
    ]
    if [(event["type"], event["execution_id"]) for event in lives] != expected:
        yield f"{session}: executions do not start and stop in pairs"
    asked, resolved = (
        sorted(event["permission_id"] for event in of_type(events, f"permission.{kind}"))
        for kind in ("requested", "resolved")
    )
    if asked != resolved:
        yield f"{session}: permissions {asked} were requested, and {resolved} resolved"


def _agent_failures(evidence, session, events):
    """Outside turns: an idle agent's death is reported, and nothing else is."""
    for started in of_type(events, "agent.started"):
        own = having(events, execution_id=started["execution_id"])
        since, pid = when(started), started["pid"]
        failures = of_type(own, "agent.failed")
        for failure in having(failures, turn_id=None):
            until = min(when(failure), evidence.shutdown_certain(since))
            if not (
                _agent_died(evidence, session, pid, since, until)
                or _agentctl_died(evidence, since, until)
            ):
                yield f"{session}: agent.failed (seq {failure['seq']}) has no cause"
        for stopped in having(of_type(own, "agent.stopped"), reason="agent_exited"):
            turn = having(events, seq=stopped["seq"] - 1)[0]
            if not failures and turn.get("outcome") != "cancelled":
                yield f"{session}: the death of agent {pid} is not reported as a failure"
        for stopped in of_type(own, "agent.stopped"):
            run = evidence.run_at(since)
            if run != evidence.run_at(when(stopped)) and not evidence.was_killed(run):
                yield f"{session}: agent {pid} was left open by a supervisor that was not killed"


def _states(evidence, session):
    runs = evidence.runs_of_turns(session)
    for request in evidence.requests("session.get", session):
        if not (info := request.get("response")):
            continue
        seq = info["last_seq"]
        begun = [[turn for turn in run if turn.events[0]["seq"] <= seq] for run in runs]
        last = next((run for run in reversed(begun) if run), [])
        state = next((turn.outcome for turn in last if turn.broke_off), "idle")
        if any(turn.end["seq"] > seq for turn in last):
            state = "running"
        if (info["state"], info["last_agent_error"] is not None) != (state, state == "failed"):
            yield f"{session} was {state} at seq {seq}, but was shown as {info['state']}"


def _results(evidence):
    turns = {turn.id: turn for turn in evidence.turns}
    for note in evidence.noted("result"):
        if turn := turns.get(note["turn"]):
            text = "".join(event["text"] for event in of_type(turn.events, "message.chunk"))
            if not note["done"] or note["result"] != [turn.outcome, turn.reason, text]:
                yield f"{turn}: the host had done={note['done']}, {str(note['result'])[:80]}"


def _logs(evidence):
    failures = [e for events in evidence.journals.values() for e in of_type(events, "agent.failed")]
    for run, log in evidence.logs.items():
        lost_agentctl = evidence.noted("blow", run=run, target="agentctl")
        for line in log.splitlines():
            if "Traceback" in line or (" ERROR " in line and not lost_agentctl):
                yield f"run{run}.log has: {line}"
        published = sum(evidence.run_at(when(failure)) == run for failure in failures)
        # A daemon that is started on demand writes a log of its own.
        has_holes = evidence.was_killed(run) or any(
            gap["how"] == "SIGKILL" or gap["cut"] or gap["then"] in ("on demand", "shutdown")
            for gap in evidence.noted("gap", run=run)
        )
        if log.count(_CLASSIFIED) != published and not has_holes:
            yield f"run{run}.log classifies {log.count(_CLASSIFIED)} failures, of {published}"
    for note in evidence.noted("exit"):
        signals = [b["how"] for b in evidence.noted("blow", run=note["run"], target="backend")]
        # Before its handlers are in place, and while Python exits, a signal has its usual effect.
        unhandled = not evidence.noted("ready", run=note["run"]) or len(signals) > 1
        if note["status"] and not (note["status"] < 0 and (unhandled or "SIGKILL" in signals)):
            yield f"run {note['run']} exited with status {note['status']} after {signals}"
