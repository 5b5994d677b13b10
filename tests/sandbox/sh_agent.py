"""An ACP agent that runs each prompt as a shell script, and says its output line by line."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def say(text):
    chunk = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": text}}
    send(method="session/update", params={"sessionId": "1", "update": chunk})


def last_words(*_):
    say("last words")
    Path("saved").touch()
    sys.exit()


signal.signal(signal.SIGTERM, last_words)
for request in map(json.loads, sys.stdin):
    result = {"protocolVersion": 1, "agentCapabilities": {"loadSession": True}, "sessionId": "1"}
    if request.get("method") == "session/prompt":
        script = ["sh", "-c", request["params"]["prompt"][0]["text"]]
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        with subprocess.Popen(script, text=True, **pipes) as shell:
            for line in shell.stdout:
                say(line)
        result = {"stopReason": "end_turn"}
    if "id" in request:
        send(id=request["id"], result=result)
if Path("stubborn").exists():
    time.sleep(600)
