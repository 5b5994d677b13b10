"""True: every turn ends once, with its real cause. Shutdown is no failure; no failure is hidden."""

from itertools import pairwise
from math import inf

from tests.chaos.checker import chains, machines
from tests.chaos.checker.evidence import SHUTDOWNS, having, of_type, when

_CLASSIFIED = "agent failure classified for provider routing"
# agentctl is given up after 15 s of silence.
_FROZEN_SECONDS = 10
_ERRORS = {"rate_limited": "limit", "context_overflow": "overflow", "quota_exceeded": "quota"}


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
    yield from _results(evidence)
    yield from _logs(evidence)


def _lacks_its_cause(evidence, turn):
    """Every outcome needs a witness other than the journal."""
    since, until = turn.due_since, turn.ended_at
    # What an agent did after the flag was set, or because we stopped it, decides nothing.
    in_time = min(until, evidence.shutdown_certain(turn.queued_at))
    answers = [
        answer["ending"]
        for answer in evidence.done_in(turn.last_sent if turn.takes_late_answer else turn, "answer")
        if not answer["provoked"] and answer["at"] <= in_time
    ]
    was_with_agent = turn.started_at and not turn.check_started_at
    retry_for = evidence.settings(turn.session).get("retry_for")
    match turn.outcome, turn.reason:
        case _, reason if reason in machines.REASONS and evidence.machine_of(turn):
            is_failure = reason in ("machine_unreachable", "machine_lost")
            caused = machines.explain(evidence, turn.session, reason, until)
            caused = caused and turn.outcome == ("failed" if is_failure else "stopped")
        case "completed", "end_turn" if turn.end["followed_by"]:
            caused = "end_turn" in answers and not turn.check_started_at  # Chains judges why.
        case "completed", "end_turn" | "check_failed" if turn.has_check:
            is_done = turn.only_checks or "end_turn" in answers
            caused = is_done and _was_so_checked(evidence, turn, in_time)
        case "completed", reason:
            caused = reason in answers and reason not in ("cancelled", "error")
        case "cancelled", "agent":
            caused = "cancelled" in answers
        case "cancelled", _:
            caused = True  # That is for the promise Meant to judge.
        case "stopped", "budget":
            caused = chains.may_be_at_cap(evidence, turn)
        case "stopped", "retry_expired":
            caused = chains.may_have_expired(evidence, turn)
        case "stopped", "backend_shutdown":
            caused = evidence.signals("backend", SHUTDOWNS, since, until)
            caused = caused or evidence.gaps_in(turn, then="shutdown")
            caused = caused or _was_kept_until_a_restart(evidence, turn)
        case "stopped", "backend_crash":
            caused = evidence.run_at(since) < evidence.run_at(until) or _fell_in_a_gap(
                evidence, turn
            )
        case "stopped", "lease_expired":
            caused = evidence.gaps_in(turn, then="lease")
        case "stopped", "machine_shutdown":
            caused = any(
                evidence.noted("gap", run=signal["run"])
                for signal in evidence.signals("agentctl", ("SIGTERM",), since, until)
            )
        case "stopped", "earlier_turn_failed":
            caused = not turn.started_at and any(
                other.is_undone
                and (other.outcome != "stopped" or other.reason == "retry_expired")
                and turn.first_seq < other.end["seq"] < turn.end["seq"]
                for other in evidence.turns
                if other.session == turn.session
            )
        case "stopped", "agentctl_exited":
            caused = not was_with_agent and _agentctl_died(evidence, since, in_time)
        case "failed", "agentctl_exited":
            caused = was_with_agent and _agentctl_died(evidence, since, in_time)
        case "failed", "resume_failed":
            refusals = evidence.done("load", session=turn.session, refused=True)
            caused = any(since <= refusal["at"] <= in_time for refusal in refusals)
        case "failed", reason if reason in _ERRORS:
            caused = _ERRORS[reason] in answers
        case "failed", "stalled":
            caused = retry_for and _was_silent(evidence.plan["config"], turn)
        case "failed", "looping":
            caused = retry_for and evidence.done_in(turn, "loop")
        case "failed", _:
            died = _agent_died(evidence, turn.session, turn.pid, since, in_time)
            caused = died or "error" in answers
        case _:
            caused = False
    return None if caused else "has no such cause"


def _was_so_checked(evidence, turn, in_time):
    ends = of_type(turn.events, "check.ended")
    if len(ends) != 1 or not turn.check_started_at:
        return False
    status = ends[0]["exit_status"]
    if (status == 0) != (turn.reason == "end_turn"):
        return False
    if status is None:
        return turn.check_started_at + evidence.plan["config"]["check_timeout"] <= in_time
    return any(
        verdict["at"] <= in_time and ends[0]["output"] == f"check {verdict['pid']}"
        for verdict in having(evidence.checks_in(turn, "verdict"), status=status)
    )


def _was_silent(config, turn):
    """For long enough, while it neither waited for an approval nor was detached."""
    calls, waits = {}, 0
    for event, following in pairwise(turn.events):
        waits += event["type"] in ("permission.requested", "agent.detached")
        waits -= event["type"] in ("permission.resolved", "agent.attached")
        if event["type"] == "tool.updated":
            calls[event["tool_call_id"]] = event["status"] in ("pending", "in_progress")
        limit = config.get("check_timeout" if any(calls.values()) else "stall_timeout", inf)
        is_at_work = (turn.started_at or inf) <= when(event) and waits <= 0
        if is_at_work and when(following) - when(event) >= limit - chains.CLOCKS_DIFFER_SECONDS:
            return True
    return False


def _fell_in_a_gap(evidence, turn):
    """The daemon was killed and had no lease, or there was no agentctl left to keep the queue."""
    return any(
        (gap["cut"] and not gap["lease"])
        or (not turn.started_at and _agentctl_died(evidence, gap["at"], gap["back"]))
        for gap in evidence.gaps_in(turn)
    )


def _agentctl_died(evidence, since, until):
    killed = evidence.signals("agentctl", ("SIGKILL", "SIGTERM"), since, until)
    return killed or evidence.signals("agentctl", ("SIGSTOP",), since, until - _FROZEN_SECONDS)


def _agent_died(evidence, session, pid, since, until):
    """By its own doing or by ours. With no pid, it is one that never came up."""
    deaths = evidence.done("exit", session=session, provoked=False)
    deaths += evidence.noted("signal", target="agent", session=session, how="SIGKILL")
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
            and not evidence.signals("backend", SHUTDOWNS, turn.queued_at, cancel["answered"])
            and (not _was_called_off(turn) or turn.end["followed_by"])
        ):
            return "outlived an acknowledged cancel"
    for withdrawal in having(evidence.requests("turn.withdraw", turn.session), turn_id=turn.id):
        if "response" in withdrawal and (turn.started_at or turn.reason != "user"):
            return "outlived an acknowledged withdrawal"


def _was_kept_until_a_restart(evidence, turn):
    """A turn on a kept agentctl outlives the boot's own, whose end `--restart auto` answers."""
    spawns = evidence.noted("spawn", run=evidence.run_at(turn.ended_at))
    return (
        any("--restart=auto" in spawn["flags"] for spawn in spawns)
        and evidence.gaps_in(turn)
        and _agentctl_died(evidence, turn.queued_at, turn.ended_at)
    )


def _was_called_off(turn):
    """The first reason stands, and a cap is one."""
    return turn.outcome == "cancelled" or turn.reason == "budget"


def _was_left_open(evidence, turn):
    run = evidence.run_at(turn.queued_at)
    if run != evidence.run_at(turn.ended_at):
        if not evidence.was_killed(run):
            return "was left open by a supervisor that was not killed"
        # A timeout that the next boot records also stops the queue behind its check.
        if not (_was_called_off(turn) or turn.reason in ("backend_crash", "earlier_turn_failed")):
            return "was open at a crash"


def _is_untidy(evidence, turn):
    if (turn.end["error"] is not None) != (turn.outcome == "failed"):
        return f"has the error {turn.end['error']}"
    failures = len(of_type(turn.events, "agent.failed"))
    is_the_agents = turn.outcome == "failed" and not turn.check_started_at
    may_have_no_agent = turn.reason == "machine_unreachable" and not failures
    if failures != is_the_agents and not may_have_no_agent:
        return f"has {failures} agent.failed"
    checks = [event["type"] for event in turn.events if event["type"].startswith("check.")]
    if checks not in ([], ["check.started", "check.ended"]):
        return f"has {checks}"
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
                or machines.explain_failure(evidence, session, failure)
            ):
                yield f"{session}: agent.failed (seq {failure['seq']}) has no cause"
        for stopped in having(of_type(own, "agent.stopped"), reason="agent_exited"):
            ends = [e for e in of_type(events, "turn.ended") if e["at"] == stopped["at"]]
            excused = having(ends, outcome="cancelled") or having(ends, reason="budget")
            if not (failures or excused):
                yield f"{session}: the death of agent {pid} is not reported as a failure"
        for stopped in of_type(own, "agent.stopped"):
            run = evidence.run_at(since)
            if run != evidence.run_at(when(stopped)) and not evidence.was_killed(run):
                yield f"{session}: agent {pid} was left open by a supervisor that was not killed"


def _results(evidence):
    turns = {turn.id: turn for turn in evidence.turns}
    for note in evidence.noted("result"):
        if turn := turns.get(note["turn"]):
            while turn.end and turn.end.get("followed_by"):  # A handle stands for the whole chain.
                turn = turns[turn.end["followed_by"]]
            text = "".join(event["text"] for event in of_type(turn.events, "message.chunk"))
            if not note["done"] or note["result"] != [turn.outcome, turn.reason, text]:
                yield f"{turn}: the host had done={note['done']}, {str(note['result'])[:80]}"


def _logs(evidence):
    events = [e for each in (evidence.journals | evidence.work_journals).values() for e in each]
    failures = of_type(events, "agent.failed")
    failures += [
        end
        for end in having(events, type="turn.ended", outcome="failed")
        if not having(failures, turn_id=end["turn_id"])
    ]
    for run, log in evidence.logs.items():
        lost_agentctl = evidence.noted("signal", run=run, target="agentctl")
        for line in log.splitlines():
            if "Traceback" in line or (" ERROR " in line and not lost_agentctl):
                yield f"run{run}.log has: {line}"
        published = sum(evidence.run_at(when(failure)) == run for failure in failures)
        # A daemon that is started on demand writes a log of its own.
        has_holes = evidence.was_killed(run) or any(
            gap["how"] == "SIGKILL" or gap["cut"] or gap["then"] in ("on demand", "shutdown")
            for gap in evidence.noted("gap", run=run)
        )
        logged = log.count(_CLASSIFIED)
        if not has_holes and (logged < published or (logged > published and not evidence.removed)):
            yield f"run{run}.log classifies {logged} failures, of {published}"
    for note in evidence.noted("exit"):
        signals = [b["how"] for b in evidence.noted("signal", run=note["run"], target="backend")]
        # Before its handlers are in place, and while Python exits, a signal has its usual effect.
        unhandled = not evidence.noted("ready", run=note["run"]) or len(signals) > 1
        if note["status"] and not (note["status"] < 0 and (unhandled or "SIGKILL" in signals)):
            yield f"run {note['run']} exited with status {note['status']} after {signals}"
