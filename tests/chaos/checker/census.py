"""The process table. A round's processes are known by their folder, not by the product's tag."""

from contextlib import suppress
from pathlib import Path

import psutil


def census(folder):
    found = {}
    for pid in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            cwd = Path(process.cwd())
            if cwd.is_relative_to(folder) and process.status() != psutil.STATUS_ZOMBIE:
                place, words = cwd.relative_to(folder).parts, process.cmdline()
                found[pid] = {"pid": pid, "parent": process.ppid(), **_describe(place, words)}
    for each in found.values():
        # Between fork and exec, a child looks like its parent.
        parent = found.get(each["parent"], {})
        each["twin"] = each["role"] != "child" and parent.get("role") == each["role"]
    return [each | {"role": "fork"} if each.pop("twin") else each for each in found.values()]


def _describe(place, words):
    if place[:1] == ("children",):
        return {"role": "child", "kind": place[1], "agent": int(place[2])}
    if len(words) > 5 and words[3].endswith("agent.py"):
        return {"role": "check" if words[6:7] == ["check"] else "agent", "session": words[5]}
    if place or not words:
        return {"role": "fork"}
    return {"role": "agentctl" if "agentctl" in words[-1] else "backend"}
