"""A service that gives each job to an agent, and merges the work once it passes a check.

Usage: service.py HOME REPOSITORY QUEUE CHECK AGENT_COMMAND...

A job is a file `NAME.job` in the folder QUEUE, and its outcome takes its place as `NAME.json`.
The same NAME with the same text is the same job, and is done only once.
The service may be stopped or killed at any moment. It keeps no state of its own: each start simply
asks for every job again, and `request_id` turns that into the session and the turn that exist.
"""

import json
import signal
import sys
from dataclasses import asdict, dataclass
from hashlib import sha256
from typing import Literal

import trio

import kandev_trio


@dataclass
class Report:
    """What you have done."""

    summary: str
    risk: Literal["low", "high"]


@dataclass
class Service:
    supervisor: kandev_trio.Supervisor
    repository: str
    check: str
    agent: list[str]

    async def watch(self, queue: trio.Path) -> None:
        """Start a task for each job. The supervisor limits how many agents work at once."""
        taken: set[trio.Path] = set()
        async with trio.open_nursery() as jobs:
            while True:
                waiting = set(await queue.glob("*.job"))
                for job in sorted(waiting - taken):
                    jobs.start_soon(self.do, job)
                taken = waiting
                await trio.sleep(0.5)

    async def do(self, job: trio.Path) -> None:
        try:
            outcome = await self.work(job.stem, await job.read_text())
        except (kandev_trio.InvalidRequest, UnicodeError) as error:  # A bad job. The others go on.
            outcome = {"reason": "refused", "error": str(error)}
        await job.with_suffix(".json").write_text(json.dumps(outcome))
        await job.unlink()  # Last, so that whatever comes before is done again after a kill.

    async def work(self, name: str, task: str) -> dict[str, object]:
        job_id = f"{name} {sha256(task.encode()).hexdigest()}"
        session = await self.supervisor.create_session(
            request_id=job_id,
            name=name,
            command=self.agent,
            cwd=self.repository,
            worktree=True,
            auto_merge=True,
            permissions="allow",
            retry_for=8 * 3600,
        )
        turn = await session.prompt(task, request_id=job_id, until=self.check, output=Report)
        async for event in turn.events():  # Through retries, failed checks and the merge.
            match event:
                case kandev_trio.TurnQueued(cause=cause):
                    print(f"{name}: {cause}", flush=True)
                case kandev_trio.ToolUpdated(title=title, status="completed"):
                    print(f"{name}: {title}", flush=True)
        result = await turn.wait()
        if result.output is None or session.info.attention:  # It stays, for a person to look at.
            return {"reason": result.reason, "attention": session.info.attention}
        await session.archive()
        return {"reason": result.reason, **asdict(result.output)}


async def main(home: str, repository: str, queue: str, check: str, agent: list[str]) -> None:
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        # Leaving this block records the turns in flight as stopped. The next start resumes them.
        async with (
            kandev_trio.open_supervisor(home, resume_stopped=True) as supervisor,
            trio.open_nursery() as nursery,
        ):
            service = Service(supervisor, repository, check, agent)
            nursery.start_soon(service.watch, trio.Path(queue))
            await anext(signals)
            nursery.cancel_scope.cancel()


if __name__ == "__main__":
    home, repository, queue, check, *agent = sys.argv[1:]
    trio.run(main, home, repository, queue, check, agent)
