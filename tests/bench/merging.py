"""`python -m tests.bench.merging`: a merge against `git merge`, and how often the check runs."""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import trio

import kandev_trio
from tests.harness import git, make_repository
from tests.workspace.repositories import commit, write


def fill(folder, count):
    folder.mkdir()
    make_repository(folder)
    for setting in ("user.name=Bench", "user.email=bench@example.com", "gc.auto=0"):
        git(folder, "config", *setting.split("="))
    commit(folder, {f"d{number // 100}/f{number}": f"{number}\n" for number in range(count)})


async def time_merges(supervisor, folder, files, rounds):
    """Each side merges one commit into a branch that has moved, in the same checkout."""
    fill(folder, files)
    session = await supervisor.create_session(agent="demo", cwd=folder, worktree=True)
    await trio.sleep(1.1)  # Git reads every file that is as new as its index, until a commit.
    ours, theirs = [], []
    for number in range(rounds):
        for times in (ours, theirs):
            commit(session.cwd, {f"d1/f{100 + number}": f"{len(ours)} {len(theirs)}\n"})
            commit(folder, {f"d2/f{200 + number}": f"{len(ours)} {len(theirs)}\n"})
            began = time.perf_counter()
            if times is ours:
                await session.merge()
            else:
                git(folder, "merge", "--no-edit", session.info.branch)
            times.append(time.perf_counter() - began)
        git(session.cwd, "merge", "main")
    return statistics.median(ours), statistics.median(theirs)


async def count_checks(supervisor, folder, count):
    fill(folder, 10)
    runs = folder.with_name("runs")
    sessions = [
        await supervisor.create_session(agent="demo", cwd=folder, worktree=True)
        for _ in range(count)
    ]

    async def land(session):
        write(session.cwd, {session.name: ""})
        await session.merge(check=f"echo >> {runs}")

    async with trio.open_nursery() as nursery:
        for session in sessions:
            nursery.start_soon(land, session)
    return len(runs.read_text())


async def main(scratch, options):
    async with kandev_trio.open_supervisor(scratch / "home") as supervisor:
        ours, theirs = await time_merges(supervisor, scratch / "big", options.files, options.rounds)
        print(
            f"merge {ours:.3f} s, git merge {theirs:.3f} s: {ours / theirs:.1f} times", flush=True
        )
        runs = await count_checks(supervisor, scratch / "small", options.sessions)
        print(f"{options.sessions} sessions landed with {runs} runs of the check")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"files": 20_000, "processes": 500, "sessions": 20, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    others = [subprocess.Popen(["sleep", "3600"]) for _ in range(options.processes)]
    try:
        with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
            os.environ["HOME"] = scratch
            trio.run(main, Path(scratch), options)
    finally:
        for process in others:
            process.kill()
            process.wait()
