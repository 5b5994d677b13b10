"""An agent that writes the file that its prompt names, and has a bad night. Usage: FOLDER

All its processes share one provider, which numbers their requests.
"""

import itertools
import json
import os
import re
import sys
import time
from pathlib import Path

FOLDER = Path(sys.argv[1])
BURST, USED_UP, CRASH, HANG = range(4), 7, 10, 15
OPTIONS = [{"optionId": kind, "name": kind, "kind": kind} for kind in ("allow_once", "reject_once")]
spent = 0.0


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def update(kind, **fields):
    send(method="session/update", params={"update": {"sessionUpdate": kind, **fields}})


def is_allowed(**call):
    params = {"toolCall": {"toolCallId": os.urandom(4).hex(), **call}, "options": OPTIONS}
    send(id="ask", method="session/request_permission", params=params)
    answer = next(each for each in map(json.loads, sys.stdin) if each.get("id") == "ask")
    return answer["result"]["outcome"].get("optionId") == "allow_once"


def take_number(prompt):
    for number in itertools.count():
        try:
            with (FOLDER / f"{number}.prompt").open("x") as record:
                record.write(prompt)
            return number
        except FileExistsError:
            continue


def answer_prompt(prompt):
    global spent
    number = take_number(prompt)
    if number in BURST:
        return {"error": {"code": 429, "message": "Too many requests"}}
    if number == USED_UP:
        limit = {"status": "rejected", "resetsAt": int(time.time()) + 4}
        update("usage_update", used=1, size=9, _meta={"_claude/rateLimit": limit})
        words = {"message": "You've hit your 5-hour limit", "data": {"errorKind": "rate_limit"}}
        return {"error": {"code": -32603, **words}}
    if number == CRASH:
        os._exit(1)
    if number == HANG:
        (FOLDER / "hanging").touch()
        sys.stdin.readline()
        return {"result": {"stopReason": "cancelled"}}
    name = re.search(r"\w+\.txt", prompt)[0]
    if is_allowed(kind="edit", title="Write", rawInput={"path": name}):
        is_careless = name == "job3a.txt" and "its check" not in prompt
        Path(name).write_text("wrong\n" if is_careless else "right\n")
    if is_allowed(kind="execute", title="Push", rawInput={"command": "git status; git push"}):
        (FOLDER / "pushed").touch()
    spent += 9 if name.startswith("costly") else 0.25
    update("usage_update", used=1, size=9, cost={"amount": spent, "currency": "USD"})
    update("agent_message_chunk", content={"type": "text", "text": f"Wrote {name}."})
    return {"result": {"stopReason": "end_turn"}}


for request in map(json.loads, sys.stdin):
    match request.get("method") if "id" in request else None:
        case "initialize":
            hello = {"protocolVersion": 1, "agentCapabilities": {"loadSession": True}}
            send(id=request["id"], result=hello)
        case "session/new" | "session/load":
            send(id=request["id"], result={"sessionId": Path.cwd().name})
        case "session/prompt":
            send(id=request["id"], **answer_prompt(request["params"]["prompt"][0]["text"]))
