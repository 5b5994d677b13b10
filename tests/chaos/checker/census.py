"""The process table. A round's processes are known by their folder, not by the product's tag."""

import os
import re
from contextlib import suppress
from pathlib import Path

import psutil


def census(folder):
    """One on a host of the lab has that `box`, its `pid` there, and `pid_here`."""
    networks = Path("/run/netns").iterdir() if "LAB" in os.environ else ()
    boxes = {network.stat().st_ino: network.name for network in networks}
    found = {}
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            box = boxes and boxes.get(Path(f"/proc/{pid}/ns/net").stat().st_ino)
            what = _recognise(process, folder, box)
            if what and process.status() != psutil.STATUS_ZOMBIE:
                where = _where(pid, box) if box else {"pid": pid}
                found[pid] = {**where, "parent": process.ppid(), **what}
    for each in found.values():
        # Between fork and exec, a child looks like its parent.
        parent = found.get(each["parent"], {})
        each["twin"] = each["role"] != "child" and parent.get("role") == each["role"]
    return [each | {"role": "fork"} if each.pop("twin") else each for each in found.values()]


def _where(pid, box):
    (there,) = re.findall(r"NSpid:.*\t(\d+)", Path(f"/proc/{pid}/status").read_text())
    return {"box": box, "pid": int(there), "pid_here": pid}


def _recognise(process, folder, box):
    cwd = process.cwd()
    if f"{cwd}/".startswith(f"{folder}/"):
        return _describe(Path(cwd).relative_to(folder).parts, process.cmdline())
    words = process.cmdline() if box else []
    if "kandev_trio.agentctl" in words and f"{folder}/" in words[-1]:
        return {"role": "agentctl", "start": words[-1]}


def _describe(place, words):
    if place[:1] == ("children",):
        return {"role": "child", "kind": place[1], "agent": int(place[2])}
    if len(words) > 5 and words[3].endswith("agent.py"):
        return {"role": "check" if words[6:7] == ["check"] else "agent", "session": words[5]}
    if words and Path(words[0]).name.startswith("git"):
        return {"role": "git"}
    if place or not words:
        return {"role": "fork"}
    if "python" not in words[0]:
        return {"role": "client", "program": words[0]}
    return {"role": "agentctl" if "agentctl" in words[-1] else "backend"}
