"""The load: an ACP agent that costs next to nothing. The prompt's last command says what it sends.

chunks N      N message chunks of 40 bytes, marked "@c00000007"
tools N       N tool calls ("@a...") and the update that completes each ("@b...")
paced N US    N chunks, US microseconds apart, each with the time at which it was written
hang          one chunk ("@h..."), then nothing until it is cancelled
stream N      N chunks every 50 ms, until the file `enough` exists, or for ten minutes
late N        N chunks, once that file exists

The last two leave the number of chunks that they wrote in a file, `PID.sent`.
"""

# Importing pathlib would add much to what each start costs.
# ruff: noqa: PTH110, PTH123

import json
import os
import re
import sys
import time
from contextlib import suppress

SESSION = f"s{os.getpid()}"
BLOCK = 500
COMMAND = re.compile(r"\b((?:chunks|tools|stream|late) \d+|paced \d+ \d+|hang)\b")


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


def flood(template, count, start=0):
    template = template.replace(b"#", b"%(n)08d")
    for first in range(start, count, BLOCK):
        write(b"".join([template % {b"n": n} for n in range(first, min(first + BLOCK, count))]))


def leave_word(kind, number=0):
    with open(f"{os.getpid()}.{kind}", "w") as file:
        file.write(str(number))


def perform(turn, verb="", count=0, microseconds=0):
    numbered = chunk("@c# the quick brown fox jumps ov\n")
    if verb == "chunks":
        flood(numbered, count)
    elif verb == "stream":
        sent = 0
        while sent < 12_000 * count and not os.path.exists("enough"):
            flood(numbered, sent + count, sent)
            sent += count
            time.sleep(0.05)
        leave_word("sent", sent)
    elif verb == "late":
        leave_word("waiting")
        while not os.path.exists("enough"):
            time.sleep(0.05)
        flood(numbered, count)
        leave_word("sent", count)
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
