"""Kills service.py at random, and finds each job merged once. Run it with pytest."""

import json
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

from kandev_trio.testing import ScriptedAgent

JOBS = ("docs", "lint", "tests")
REPORT = '/say {"summary": "Done", "risk": "low"}'


def git(repository, *words):
    return subprocess.check_output(["git", "-C", repository, *words], text=True).splitlines()


def test_each_job_is_merged_once_however_the_service_is_stopped(tmp_path, seed=0):
    repository, queue, chance = tmp_path / "repository", tmp_path / "queue", random.Random(seed)
    git(tmp_path, "init", "--initial-branch", "main", repository)
    git(repository, "config", "user.name", "Example")
    git(repository, "config", "user.email", "example@example.com")
    git(repository, "commit", "--allow-empty", "--message", "Begin")
    queue.mkdir()
    for name in JOBS:
        (queue / f"{name}.job").write_text(f"Write {name}.txt")
    # Its first try fails the check, so that a kill can also meet a follow-up.
    agent = ScriptedAgent(
        tmp_path / "agent",
        replies={f"{name}.txt": f"/write {name}.txt Done\n{REPORT}" for name in JOBS}
        | {"": f"/write NEWS Done\n{REPORT}"},
        follow_ups={"check": f"/write NEWS Done\n{REPORT}"},
    )
    arguments = [tmp_path / "home", repository, queue, "test -e NEWS", *agent.command]
    command = [sys.executable, Path(__file__).with_name("service.py"), *arguments]

    for stop in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, None):
        if not any(queue.glob("*.job")):
            break
        with subprocess.Popen(command, stdout=subprocess.PIPE) as service:
            try:
                service.stdout.readline()  # It is at work.
                deadline = time.monotonic() + (chance.uniform(0, 1) if stop else 60)
                while any(queue.glob("*.job")) and time.monotonic() < deadline:
                    time.sleep(0.01)
            finally:
                service.send_signal(stop or signal.SIGTERM)
                service.communicate()
        assert service.returncode == (-stop if stop == signal.SIGKILL else 0)

    outcomes = {file.name: json.loads(file.read_text()) for file in queue.glob("*.json")}
    done = {"reason": "end_turn", "summary": "Done", "risk": "low"}
    assert outcomes == {f"{name}.json": done for name in JOBS}
    assert git(repository, "ls-files") == ["NEWS", *(f"{name}.txt" for name in JOBS)]
    assert len(git(repository, "log", "--first-parent", "--oneline")) == 1 + len(JOBS)
