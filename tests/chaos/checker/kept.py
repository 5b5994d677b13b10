"""Kept: agents outlive a gap between two daemons, and no longer than their lease."""

from math import inf

from tests.chaos.checker import machines
from tests.chaos.checker.clean import is_beyond_reach
from tests.chaos.checker.evidence import having, of_type, when

_GOING_AWAY = 1001
_MARKS = ("agent.detached", "agent.attached")


def check(evidence):
    for gap in evidence.noted("gap"):
        for rule in (_handover, _nothing_left_running, _same_agents, _real_outcomes):
            for problem in rule(evidence, gap):
                yield f"in the gap of {gap['how']}, then {gap['then']}, at {gap['at']}: {problem}"
    for session, events in evidence.journals.items():
        for started in of_type(events, "agent.started"):
            own = having(events, execution_id=started["execution_id"])
            if problem := _marks(evidence, session, own):
                yield f"{session}: agent {started['pid']} {problem}"


def _handover(evidence, gap):
    if gap.get("close_code") == _GOING_AWAY:
        yield "a client was told that the turns had been stopped"
    if "refused" in gap:
        yield f"a connection was refused: {gap['refused']}"
    if gap["then"] == "exec" and gap["before"]["pid"] != gap["after"]["pid"]:
        yield "the daemon has another pid"
    if gap["before"]["boot_id"] == gap["after"]["boot_id"]:
        yield "the boot has the same id"
    if gap["how"] == "SIGTERM" and gap["status"] not in (0, -9 if gap["cut"] else 0):
        yield f"the daemon exited with status {gap['status']}"
    if gap["then"] == "race" and gap["loser"] <= 0:
        yield f"the daemon that lost exited with status {gap['loser']}"
    if (command := gap.get("command")) and (command["status"] or "Traceback" in command["err"]):
        yield f"the command ended with {command}"


def _nothing_left_running(evidence, gap):
    """Nothing outlives the lease or `shutdown`. Nobody can see to that for a killed agentctl."""
    orphans = evidence.signals("agentctl", ("SIGKILL",), gap["at"], gap["back"])
    if gap["then"] == "shutdown" or (gap["then"] == "lease" and not orphans):
        left = [
            process
            for process in gap["still_running"]
            if process["role"] in ("agentctl", "agent", "check", "child")
            and not is_beyond_reach(evidence, process)
        ]
        if left and (gap["lease"] or not gap["cut"]):
            yield f"these still ran: {left}"


def _open_across(evidence, gap):
    return [
        turn
        for turn in evidence.turns
        if turn.number
        and not machines.troubles(evidence, turn.session, turn.ended_at)
        and turn.started_at < gap["at"]
        and gap.get("left", gap["at"]) < turn.ended_at
    ]


def _same_agents(evidence, gap):
    """Only a cancel, a signal or its own exit parts a running turn from its process."""
    alive = {process["pid"] for process in gap["processes"]}
    for turn in _open_across(evidence, gap):
        if turn.reason == "lease_expired" and evidence.machine_of(turn):
            continue  # That is the machine's own lease.
        if turn.reason == "lease_expired" and turn.ended_at < gap["back"]:
            if gap["ended"] < evidence.safe_until(gap):
                yield f"{turn} was stopped after {gap['ended'] - gap['at']:.2f} s of its lease"
        elif turn.outcome == "completed" and turn.pid not in alive:
            answers = evidence.done_in(turn, "answer")
            if not any(answer["at"] < gap["seen"] for answer in answers):
                yield f"{turn} was completed without agent {turn.pid}"


def _real_outcomes(evidence, gap):
    """What an agent did while it was kept is stored, and a turn that it ended is not cut short."""
    if "left" not in gap or evidence.signals("agentctl", ("SIGKILL", "SIGTERM"), gap["at"], inf):
        return
    safe = evidence.safe_until(gap)
    for turn in _open_across(evidence, gap):
        if turn.reason == "backend_crash":
            continue
        until = safe
        if turn.reason == "timeout":
            deadline = turn.started_at + evidence.timeout_of(turn)
            until = min(safe, deadline) if deadline > gap["left"] else 0
        elif turn.reason not in ("lease_expired", "backend_shutdown"):
            continue
        for answer in having(evidence.done_in(turn, "answered"), provoked=False):
            needs_check = answer["ending"] == "end_turn" and evidence.asked_for(turn, "until")
            if answer["at"] < until and turn.ended_at < gap["back"] and not needs_check:
                yield f"{turn} had ended with {answer['ending']}"
        said = [note["chunks"] for note in evidence.done_in(turn, "said") if note["at"] < until]
        stored = len(of_type(turn.events, "message.chunk"))
        if stored < max(said, default=0) and turn.ended_at < gap["back"]:
            yield f"{turn} has {stored} of the {max(said)} chunks that it had written"


def _marks(evidence, session, own):
    """Once each for a break, in turn, and within the agent's life."""
    kinds = [event["type"] for event in own if event["type"] != "agent.failed"]
    marks = [kind for kind in kinds if kind in _MARKS]
    if marks != [_MARKS[n % 2] for n in range(len(marks))] or kinds[-1] in _MARKS:
        return f"has {kinds}"
    born, gone = when(own[0]), when(own[-1])
    gaps = [gap for gap in evidence.noted("gap") if born < gap["back"] and gap["at"] < gone]
    # A daemon that is killed or replaced as it comes may have attached, or not yet.
    most = sum(1 + bool(gap["cut"]) + (gap["then"] == "on demand") for gap in gaps)
    least = sum(born < gap["at"] and gap["back"] < gone for gap in gaps)
    if evidence.settings(session).get("machine"):  # A link can break at any time, and stay so.
        least, most = min(least, 1), inf
    if not least <= marks.count("agent.detached") <= most:
        return f"has {marks} for {len(gaps)} gaps"
    # One that was still starting in a gap has its `agent.started` afterwards.
    kept = any(having(gap["processes"], pid=own[0]["pid"]) for gap in evidence.noted("gap"))
    if having(own, type="agent.stopped", reason="runtime_replaced") and not (gaps or kept):
        return "was replaced without a gap"
