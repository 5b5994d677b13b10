"""What the library costs through Trio, `aio` and `sync`. It prints the medians in ms, as JSON."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median

import trio

import kandev_trio
from kandev_trio import aio, sync
from kandev_trio.testing import ScriptedAgent

TURNS, ANSWERS, CALLS = 200, 7, 500
# It stands for an agent that keeps its MCP server, as real ones do, so it is a process of its own.
CALLER = """
import json, statistics, subprocess, sys, time
server, times = json.loads(sys.argv[1]), []
env = {each["name"]: each["value"] for each in server["env"]}
pipe = subprocess.Popen([server["command"], *server["args"]], env=env, stdin=-1, stdout=-1)
params = {"name": sys.argv[2], "arguments": {"a": 1, "b": 2}}
for number in range(int(sys.argv[3])):
    began = time.perf_counter()
    pipe.stdin.write(json.dumps({"id": number, "method": "tools/call", "params": params}).encode())
    pipe.stdin.write(b"\\n")
    pipe.stdin.flush()
    assert json.loads(pipe.stdout.readline())["result"]["content"][0]["text"] == "3"
    times.append(time.perf_counter() - began)
pipe.communicate()
print(statistics.median(times))
"""
seconds = defaultdict(list)


@dataclass
class Answer:
    score: int


PROMPTS = [
    *[("turn", "/say .", None)] * TURNS,
    *[("answer", '/say {"score": 1}', Answer)] * ANSWERS,
]


def add(a: int, b: int) -> int:
    return a + b


async def add_async(a: int, b: int) -> int:
    return a + b


@contextmanager
def timed(key):
    began = time.perf_counter()
    yield
    seconds[key].append(time.perf_counter() - began)


def call_tools(way, agent):
    (server,) = agent.received("session/new")[0]["params"]["mcpServers"]
    for what, tool in (("tool", "add"), ("async tool", "add_async")):
        command = [sys.executable, "-c", CALLER, json.dumps(server), tool, str(CALLS)]
        seconds[f"{way} {what}"].append(float(subprocess.check_output(command)))


async def awaiting(way, module, in_thread, folder):
    agent = ScriptedAgent(f"{folder}/{way}-agent")
    async with module.open_supervisor(f"{folder}/{way}") as supervisor:
        session = await supervisor.create_session(command=agent.command, tools=[add, add_async])
        for what, prompt, output in PROMPTS:
            with timed(f"{way} {what}"):
                result = await session.run(prompt, output=output)
            assert result.reason == "end_turn", result
        await in_thread(call_tools, way, agent)


def blocking(folder):
    agent = ScriptedAgent(f"{folder}/sync-agent")
    with sync.open_supervisor(f"{folder}/sync") as supervisor:
        session = supervisor.create_session(command=agent.command, tools=[add, add_async])
        for what, prompt, output in PROMPTS:
            with timed(f"sync {what}"):
                result = session.run(prompt, output=output)
            assert result.reason == "end_turn", result
        call_tools("sync", agent)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        trio.run(awaiting, "Trio", kandev_trio, trio.to_thread.run_sync, scratch)
        asyncio.run(awaiting("aio", aio, asyncio.to_thread, scratch))
        blocking(scratch)
    print(json.dumps({key: 1000 * median(times) for key, times in seconds.items()}))
