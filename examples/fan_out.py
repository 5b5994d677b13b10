"""An asyncio service that gives each job a worktree, and merges what passes its check."""

import asyncio
import subprocess
import tempfile
from pathlib import Path

import kandev_trio.aio
from kandev_trio.testing import ScriptedAgent

# Prompts for a scripted agent, which needs no account. Tell a real one what you want done.
JOBS = {name: f"/touch {name}.txt\n/say Done" for name in ("docs", "lint", "tests")}


async def work(supervisor: kandev_trio.aio.Supervisor, repository: Path, name: str) -> None:
    agent = ScriptedAgent(repository.with_name(name))
    session = await supervisor.create_session(
        command=agent.command, name=name, cwd=repository, worktree=True, permissions="allow"
    )
    result = await session.run(JOBS[name], until=f"test -e {name}.txt")
    if result.reason != "end_turn":
        print(f"{name}: {result.outcome} ({result.reason})")
        return
    changed = [file.path for file in (await session.diff()).files]
    merged = await session.merge(squash=True, message=f"Finish {name}")
    await session.archive()
    print(f"{name}: merged {', '.join(changed)} into {merged.into}")


async def serve(home: Path, repository: Path) -> None:
    # However this block is left, turns in flight are recorded as stopped, and their agents end.
    async with kandev_trio.aio.open_supervisor(home) as supervisor, asyncio.TaskGroup() as tasks:
        for name in JOBS:
            tasks.create_task(work(supervisor, repository, name))


def new_repository(path: Path) -> Path:
    path.mkdir()
    for command in (
        "init --quiet --initial-branch main",
        "config user.name Example",
        "config user.email example@example.com",
        "commit --quiet --allow-empty --message Begin",
    ):
        subprocess.run(["git", *command.split()], cwd=path, check=True)
    return path


with tempfile.TemporaryDirectory() as folder:
    asyncio.run(serve(Path(folder, "home"), new_repository(Path(folder, "repository"))))
