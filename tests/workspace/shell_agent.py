"""An agent that runs its prompt's `$ ` lines, and its own argument when it is told of a fault."""

import json
import subprocess
import sys

FAULTS = ("Your work could not be merged", "The work is not done yet")


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def work(prompt):
    text = "\n".join(block["text"] for block in prompt)
    is_fix = any(fault in text for fault in FAULTS)
    commands = [line[2:] for line in text.split("\n") if line.startswith("$ ")]
    for command in sys.argv[1:] if is_fix else commands:
        subprocess.run(command, shell=True, check=False, stdout=sys.stderr)
    said = {"type": "text", "text": "fixed" if is_fix else "done"}
    update = {"sessionUpdate": "agent_message_chunk", "content": said}
    send(method="session/update", params={"sessionId": "one", "update": update})
    return {"stopReason": "end_turn"}


if __name__ == "__main__":
    hello = {"protocolVersion": 1, "agentCapabilities": {"loadSession": True}}
    for request in map(json.loads, sys.stdin):
        if request.get("method") == "session/prompt":
            send(id=request["id"], result=work(request["params"]["prompt"]))
        elif "id" in request:
            send(id=request["id"], result=hello | {"sessionId": "one"})
