"""Clean: no process that an agent started is left running, and no stranger is harmed."""

from tests.chaos.checker import machines
from tests.chaos.checker.evidence import SHUTDOWNS, having


def check(evidence):
    for note in evidence.noted("census"):
        left = [
            process
            for process in _due_to_be_gone(evidence, note)
            if not (is_beyond_reach(evidence, process) or _is_cut_off(evidence, process, note))
        ]
        if left:
            yield f"at {note['when']} of run {note['run']}, these still ran: {left}"
    for overlap in evidence.done("overlap"):
        yield f"{overlap['session']} had two agents, two checks or two prompts at once"
    if evidence.noted("bystander", alive=False):
        yield "a process of another home was ended"


def _due_to_be_gone(evidence, note):
    processes, run = note["processes"], note["run"]
    # A shutdown at its deadline records an agent's end first, and sweeps afterwards.
    stopping = evidence.signals("backend", (*SHUTDOWNS, "SIGKILL"), note["at"], note["at"])
    # No shutdown waits for a machine, and a stop cannot reach one that is in trouble.
    here = [process for process in processes if "box" not in process]
    match note["when"]:
        case "exit":
            return [] if evidence.was_killed(run) else here
        case "swept" if not evidence.noted("signal", run=run, target="agentctl"):
            # The backend's own git is for the next boot to end.
            return [process for process in processes if process["role"] != "git"]
        case "ready":
            earlier = {
                process["pid"]
                for census in evidence.noted("census")
                if census["at"] < note["at"] and census["when"] in ("exit", "ready", "outage")
                for process in census["processes"]
                if process["role"] != "backend"
            }
            return [process for process in here if process["pid"] in earlier]
        case "outage" if not stopping:
            # The outage is that of this boot's own agentctl. A kept one is swept in its own time.
            kept = {p["pid"] for gap in evidence.noted("gap", run=run) for p in gap["processes"]}
            return [
                process
                for process in processes
                if process["role"] in ("agent", "check", "child", "agentctl")
                and process.get("agent", process["pid"]) not in kept
            ]
        case "agent.stopped" if not stopping:
            journals = evidence.journals | evidence.removed
            events = [event for events in journals.values() for event in events]
            if having(events, execution_id=note["execution"], reason="backend_shutdown"):
                return []  # `--restart auto` needs no signal. The census at `ready` judges it.
            started = having(events, type="agent.started", execution_id=note["execution"])
            return _families(processes, started)
        case "check.ended" if not stopping:
            turns = [turn for turn in evidence.turns if turn.id == note["turn"]]
            return _families(processes, turns and evidence.checks_in(turns[0], "check"))
        case "removed" if not stopping:
            deeds = evidence.done("prompt") + evidence.done("check")
            return _families(processes, having(deeds, session=note["session"]))
    return []


def _families(processes, heads):
    """What scrubbed its tag and lost its parent is swept only when agentctl exits."""
    pids = {head["pid"] for head in heads}
    return [
        process
        for process in processes
        if process.get("agent", process["pid"]) in pids
        and "scrubbed-setsid" not in process.get("kind", "")
    ]


def _is_cut_off(evidence, process, note):
    if "box" not in process:
        return False
    session = process.get("session") or _birth(evidence, process["agent"])["session"]
    gaps = having(machines.gaps(evidence, session, note["at"]), run=note["run"])
    return machines.troubles(evidence, session, note["at"]) or gaps


def _birth(evidence, pid):
    return (evidence.done("prompt", pid=pid) or evidence.done("check", pid=pid))[0]


def is_beyond_reach(evidence, process):
    """One that scrubs its environment and leaves its tree is found only while agentctl lives."""
    if "scrubbed" not in process.get("kind", ""):
        return False
    agent = process["agent"]
    born = _birth(evidence, agent)["at"]
    lost_parent = evidence.done("exit", pid=agent) or evidence.done("verdict", pid=agent)
    lost_parent = lost_parent or evidence.noted("signal", pid=agent, how="SIGKILL")
    left_tree = "orphan" in process["kind"] or lost_parent
    if "box" in process:  # An agent that has lost its agentctl there exits by itself, or is killed.
        return evidence.noted("trouble", box=process["box"], how="SIGKILL")
    return left_tree and evidence.signals("agentctl", ("SIGKILL",), born, float("inf"))
