"""An asyncio service that gives each job a worktree, and merges what passes its check."""

import asyncio
import subprocess
import tempfile
from pathlib import Path

import kandev_trio.aio

from stand_in import agent_command


async def work(
    supervisor: kandev_trio.aio.Supervisor, agent: list[str], repository: Path, name: str
) -> None:
    session = await supervisor.create_session(
        command=agent, name=name, cwd=repository, worktree=True, permissions="allow"
    )
    task = f"Write {name}.txt, with advice on how to keep a project's {name} in order."
    result = await session.run(task, until=f"test -e {name}.txt")
    if not result.check_passed:
        print(f"{name}: {result.outcome} ({result.reason})")
        return
    changed = [file.path for file in (await session.diff()).files]
    merged = await session.merge(squash=True, message=f"Finish {name}")
    await session.archive()
    print(f"{name}: merged {', '.join(changed)} into {merged.into}")


async def serve(home: Path, agent: list[str], repository: Path) -> None:
    # However this block is left, turns in flight are recorded as stopped, and their agents end.
    async with kandev_trio.aio.open_supervisor(home) as supervisor, asyncio.TaskGroup() as tasks:
        for name in ("docs", "lint", "tests"):
            tasks.create_task(work(supervisor, agent, repository, name))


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
    project = new_repository(Path(folder, "repository"))
    asyncio.run(serve(Path(folder, "home"), agent_command(folder), project))
