"""The tracker knows an orphan that shows no tag, and no stranger. These tests do its looking."""

import os
import sys
from subprocess import PIPE

import psutil
import trio

from kandev_trio.protocol.agent import TAG_VARIABLE
from kandev_trio.support.tracker import Tracker

# Each line of input takes it one step on: the shell starts, and then it leaves a job and exits.
AGENT = """
import subprocess
input()
job = "echo up; read line; sleep 600 >/dev/null & echo $!"
subprocess.run(["/bin/sh", "-c", job], env={}, start_new_session=True)
print("exited", flush=True)
input()
"""


async def step(agent, until):
    await agent.stdin.send_all(b"\n")
    said = b""
    while until not in said:
        said += await agent.stdout.receive_some()
    return said.split()[0]


async def test_a_job_is_known_by_the_process_session_of_a_shell_that_has_exited():
    tracker, agents, jobs = Tracker(), [], []
    words = [sys.executable, "-c", AGENT]
    try:
        for spawn in (tracker.spawn, trio.lowlevel.open_process):
            options = {"stdin": PIPE, "stdout": PIPE, "start_new_session": True}
            agents.append(await spawn(words, env={TAG_VARIABLE: "ours"}, **options))
            await step(agents[-1], b"up")
            tracker.look()
            jobs.append(psutil.Process(int(await step(agents[-1], b"exited"))))
        assert tracker.look() == {psutil.Process(agents[0].pid): "ours", jobs[0]: "ours"}
    finally:
        for process in (*jobs, *agents):
            process.kill()
        for agent in agents:
            await agent.wait()
            await agent.stdin.aclose()
            await agent.stdout.aclose()


async def test_a_session_that_our_process_has_left_is_no_longer_ours(monkeypatch):
    """Its id is free again, and may come to name a stranger's session whose leader has exited."""
    tracker, getsid, words = Tracker(), os.getsid, ["sleep", "600"]
    free_pid = 2**22 + 1
    processes = [await tracker.spawn(words, env={TAG_VARIABLE: "ours"}, start_new_session=True)]
    ours = psutil.Process(processes[0].pid)
    try:
        # As if it had been seen between its fork and its `setsid`.
        tracker._ours[ours] = tracker._ours[ours]._replace(session=free_pid)
        processes.append(stranger := await trio.lowlevel.open_process(words))
        monkeypatch.setattr(
            os, "getsid", lambda pid: free_pid if pid == stranger.pid else getsid(pid)
        )
        assert tracker.look() == {ours: "ours"}
    finally:
        for process in processes:
            process.kill()
            await process.wait()
