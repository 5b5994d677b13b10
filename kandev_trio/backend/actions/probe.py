"""Finds out whether an agent is installed and, by starting it, what it can do."""

import os
import shutil
from collections.abc import Mapping, Sequence

import trio

from kandev_trio.agents.classifier import classify
from kandev_trio.backend.agents import Agents
from kandev_trio.backend.jobs import Jobs
from kandev_trio.backend.sessions.session import log_failure
from kandev_trio.protocol import link
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.packets import Packet
from kandev_trio.protocol.values import evolve
from kandev_trio.runtime.availability import Availability
from kandev_trio.runtime.execution import Execution, Listener
from kandev_trio.runtime.executions import Executions, Launch
from kandev_trio.session import advice
from kandev_trio.session.transitions import STOP_PATIENCE_SECONDS
from kandev_trio.support.tasks import plain_nursery
from kandev_trio.workspace.paths import existing_folder


def list_agents(agents: Agents, request: r.ListAgents) -> r.AgentList:
    listed = (_describe(agents, agent, request.env) for agent in agents.all().values())
    return r.AgentList(agents=tuple(listed))


async def check_agent(
    agents: Agents,
    executions: Executions,
    availability: Availability,
    jobs: Jobs,
    request: r.CheckAgent,
) -> r.AgentReport:
    agent = agents.named(request.agent)
    availability.check()
    cwd = await existing_folder(request.cwd)
    probe = _Probe(executions.prepare(Launch(agent, request.env), cwd))
    await jobs.run_to_completion(probe.run)
    jobs.admit()  # Or the shutdown may be why it did not come up.
    error = None
    if probe.fault:
        error = classify(probe.fault, agent)
        error = evolve(error, hint=advice.hint_after_check(error, agent.name))
        log_failure(error, None)
    described = _describe(agents, agent, request.env)
    return r.AgentReport(agent=described, abilities=probe.abilities, error=error)


def _describe(agents: Agents, agent: Agent, env: Mapping[str, str] | None) -> r.AgentInfo:
    search_path = agent.environment(os.environ if env is None else env).get("PATH", os.defpath)
    return agents.describe(agent, shutil.which(agent.command[0], path=search_path))


class _Probe(Listener):
    """Runs an agent as far as a new conversation, which it never prompts or stores."""

    def __init__(self, execution: Execution) -> None:
        self.abilities: link.Abilities | None = None
        self.fault: link.Fault | None = None
        self._execution = execution

    async def run(self) -> None:
        async with plain_nursery() as nursery:
            nursery.start_soon(self._execution.run, self)
            try:
                await self._execution.gone.wait()
            except trio.Cancelled:
                await self._execution.stop_for_shutdown()
                raise

    def on_frame(self, items: Sequence[link.Message | link.Encoded], frame: Packet) -> None:
        for item in items:
            if isinstance(item, link.Ready):
                self.abilities = item.abilities
                self._execution.send(link.Stop(patience=STOP_PATIENCE_SECONDS))

    def on_gone(self, fault: link.Fault | None, shutting_down: bool) -> None:
        self.fault = None if self.abilities else fault
