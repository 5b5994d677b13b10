"""Finds out whether an agent is installed and, by starting it, what it can do."""

import os
import shutil
from collections.abc import Iterable, Mapping

import trio

from kandev_trio.backend.agents import Agent, Agents
from kandev_trio.backend.boot import Boot
from kandev_trio.backend.classifier import classify
from kandev_trio.backend.runtime.execution import Execution
from kandev_trio.backend.storage.journal import Encoded
from kandev_trio.model import link
from kandev_trio.model.records import SessionRecord
from kandev_trio.model.requests import AgentInfo, AgentReport
from kandev_trio.model.settings import Policy


def describe_agent(agents: Agents, agent: Agent, env: Mapping[str, str] | None) -> AgentInfo:
    search_path = agent.environment(os.environ if env is None else env).get("PATH", os.defpath)
    return AgentInfo(
        name=agent.name,
        command=agent.command,
        path=shutil.which(agent.command[0], path=search_path),
        default=agent.name == agents.default,
        install=agent.install,
        login=agent.login,
    )


class _Probe:
    """Runs an agent as far as a new conversation, which it never prompts or stores."""

    def __init__(self, boot: Boot, agent: Agent, cwd: str, env: Mapping[str, str] | None) -> None:
        self.abilities: link.Abilities | None = None
        self.fault: link.Fault | None = None
        self._shutdown = boot.shutdown
        self._settled = trio.Event()
        blank = SessionRecord(
            id="", name="", agent="", cwd=cwd, created_at="", updated_at="", permissions=Policy.DENY
        )
        self.execution = Execution(boot.services, agent, blank, env, self)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            self._shutdown.start_soon(nursery, self.execution.run)
            try:
                await self._settled.wait()
                await self.execution.stop()
            except trio.Cancelled:
                await self.execution.stop_for_shutdown()
                raise

    def on_frame(self, items: Iterable[link.Message | Encoded]) -> None:
        for item in items:
            if isinstance(item, link.Ready):
                self.abilities = item.abilities
                self._settled.set()

    def on_gone(self, fault: link.Fault | None, shutting_down: bool) -> None:
        self.fault = None if self.abilities else fault
        self._settled.set()


async def probe_agent(
    boot: Boot, agent: Agent, cwd: str, env: Mapping[str, str] | None
) -> AgentReport:
    probe = _Probe(boot, agent, cwd, env)
    boot.start_soon(probe.run)
    await probe.execution.gone.wait()
    boot.check_running()
    return AgentReport(
        agent=describe_agent(boot.services.agents, agent, env),
        abilities=probe.abilities,
        error=classify(probe.fault, agent, None) if probe.fault else None,
    )
