"""The load: an ACP agent that costs next to nothing. The prompt's last command says what it sends.

chunks N      N message chunks of 40 bytes, marked "@c00000007"
tools N       N tool calls ("@a...") and the update that completes each ("@b...")
paced N US    N chunks, US microseconds apart, each with the time at which it was written
hang          one chunk ("@h..."), then nothing until it is cancelled
"""

import json
import os
import re
import sys
import time
from contextlib import suppress

SESSION = f"s{os.getpid()}"
BLOCK = 500
COMMAND = re.compile(r"\b(chunks \d+|tools \d+|paced \d+ \d+|hang)\b")


def write(data):
    view = memoryview(data)
    while view:
        view = view[os.write(1, view) :]


def line(**message):
    return json.dumps({"jsonrpc": "2.0", **message}, separators=(",", ":")).encode() + b"\n"


def update(**fields):
    return line(method="session/update", params={"sessionId": SESSION, "update": fields})


def text(words):
    return {"type": "text", "text": words}


def chunk(words):
    return update(sessionUpdate="agent_message_chunk", content=text(words))


def flood(template, count):
    template = template.replace(b"#", b"%(n)08d")
    for first in range(0, count, BLOCK):
        write(b"".join([template % {b"n": n} for n in range(first, min(first + BLOCK, count))]))


def perform(turn, verb="", count=0, microseconds=0):
    if verb == "chunks":
        flood(chunk("@c# the quick brown fox jumps ov\n"), count)
    elif verb == "tools":
        call = update(
            sessionUpdate="tool_call",
            toolCallId=f"t{turn}_#",
            title="@a# read",
            kind="other",
            status="pending",
            rawInput={"path": "src/main.py"},
        )
        done = update(
            sessionUpdate="tool_call_update",
            toolCallId=f"t{turn}_#",
            status="completed",
            content=[{"type": "content", "content": text("@b# ok")}],
            rawOutput={"output": "@b# ok"},
        )
        flood(call + done, count)
    elif verb == "paced":
        template, start = chunk("@p%08d:%d; paced\n"), time.monotonic()
        for n in range(count):
            time.sleep(max(0, start + (n + 1) * microseconds / 1e6 - time.monotonic()))
            write(template % (n, time.monotonic_ns()))
    elif verb == "hang":
        write(chunk("@h00000000\n"))


def main():
    global SESSION
    hanging = None
    for turn, message in enumerate(map(json.loads, sys.stdin.buffer)):
        method, request, result = message.get("method"), message.get("id"), {}
        if method == "initialize":
            result = {
                "protocolVersion": 1,
                "agentCapabilities": {"loadSession": True},
                "authMethods": [],
                "agentInfo": {"name": "flood", "version": "1"},
            }
        elif method == "session/new":
            result = {"sessionId": SESSION}
        elif method == "session/load":
            SESSION = message["params"]["sessionId"]
        elif method == "session/cancel":
            request, hanging, result = hanging, None, {"stopReason": "cancelled"}
        elif method == "session/prompt":
            prompt = " ".join(block.get("text", "") for block in message["params"]["prompt"])
            verb, *numbers = ["empty", *COMMAND.findall(prompt)][-1].split()
            perform(turn, verb, *map(int, numbers))
            result = {"stopReason": "end_turn"}
            if verb == "hang":
                hanging, request = request, None
        if method and request is not None:
            write(line(id=request, result=result))


with suppress(BrokenPipeError, KeyboardInterrupt):
    main()
