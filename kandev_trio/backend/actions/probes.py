"""The requests that find out how things stand: the supervisor, its agents and its machines."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import trio

from kandev_trio.agents.classifier import classify
from kandev_trio.backend import sandboxes
from kandev_trio.backend.boot import Boot
from kandev_trio.backend.live_session import log_failure
from kandev_trio.protocol import link
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.agent import Abilities, Agent
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.packets import Packet
from kandev_trio.protocol.values import evolve
from kandev_trio.remote import inspection
from kandev_trio.runtime.execution import Execution, Listener
from kandev_trio.sandbox.confine import can_log_in
from kandev_trio.session import advice
from kandev_trio.session.agent_process import STOP_PATIENCE_SECONDS
from kandev_trio.version import VERSION
from kandev_trio.workspace import links
from kandev_trio.workspace.git import on_thread
from kandev_trio.workspace.paths import existing_folder


def status(boot: Boot, _: r.GetStatus) -> r.Status:
    home = boot.options.home
    return r.Status(
        version=VERSION,
        boot_id=boot.id,
        started_at=boot.started_at,
        pid=os.getpid(),
        runtime=boot.here.status,
        running_sessions=len(boot.sessions.running),
        shutting_down=boot.shutdown.begun,
        python=sys.executable,
        home=None if home.is_default else str(home.path),
        disk_full=boot.store.disk_is_full(),
        keep_turns=boot.here.carryover.lease,
    )


def list_machines(boot: Boot, _: r.ListMachines) -> r.MachineList:
    names = boot.config_file.latest().machines
    if boot.config_file.problem:
        raise InvalidRequest(boot.config_file.problem)
    return r.MachineList(machines=tuple(_describe_machine(boot, name) for name in names))


async def check_machine(boot: Boot, request: r.CheckMachine) -> r.MachineReport:
    return await inspection.check(
        boot.machines, _describe_machine(boot, request.machine), request.env
    )


def list_agents(boot: Boot, request: r.ListAgents) -> r.AgentList:
    agents = boot.config_file.agents().values()
    return r.AgentList(agents=tuple(_describe_agent(boot, each, request.env) for each in agents))


async def check_agent(boot: Boot, request: r.CheckAgent) -> r.AgentReport:
    """Start the agent as far as a new conversation, which is never prompted or stored."""
    agent = boot.config_file.agent(request.agent)
    boot.here.check()
    cwd, timeout = await existing_folder(request.cwd), boot.options.config.start_timeout
    execution = boot.new_execution(boot.here.own, "check")
    execution.listener = probe = _Probe(execution)
    order = evolve(execution.start_order(agent, cwd, request.env, timeout), awaits_login=True)
    box = sandboxes.for_trial(boot, agent, request.env, execution.id) if request.sandbox else None
    if box:
        agent = box.agent
        order = evolve(order, sandbox=box, cwd=box.work, command=agent.command)
    execution.send(order)

    async def run() -> None:
        boot.start_execution(execution)
        try:
            await execution.gone.wait()
        except trio.Cancelled:
            if boot.shutdown.stops_turns:  # Otherwise no frame is read, so waiting is of no use.
                await execution.stop_for_shutdown()
            execution.abandon()
            raise
        if box:
            await on_thread(links.delete, Path(box.folder))

    await boot.tasks.run_to_completion(run)
    boot.shutdown.admit()  # Or the shutdown may be why it did not come up.
    error = None
    if probe.fault:
        error = classify(probe.fault, agent)
        arguments = (agent.name, "--sandbox") if box else (agent.name,)
        error = evolve(error, hint=advice.hint_after_check(error, arguments))
        log_failure(error, None)
    abilities = probe.abilities
    # On a busy machine Claude Code gives up on its own look, and then reports nothing.
    if box and abilities and abilities.logged_in is None and not await on_thread(can_log_in, box):
        abilities = evolve(abilities, logged_in=False)
    described = _describe_agent(boot, agent, request.env)
    return r.AgentReport(agent=described, abilities=abilities, error=error)


def _describe_machine(boot: Boot, name: str) -> r.MachineInfo:
    running = boot.sessions.running.values()
    at_work = (each for each in running if each.state.active and not each.waiting_reason)
    count = sum(each.state.record.settings.machine == name for each in at_work)
    return inspection.describe(boot.machines, name, count)


def _describe_agent(boot: Boot, agent: Agent, env: Mapping[str, str] | None) -> r.AgentInfo:
    search_path = agent.environment(os.environ if env is None else env).get("PATH", os.defpath)
    return boot.config_file.describe_agent(agent, shutil.which(agent.command[0], path=search_path))


class _Probe(Listener):
    """Stops its agent as soon as that is ready."""

    def __init__(self, execution: Execution) -> None:
        self.abilities: Abilities | None = None
        self.fault: link.Fault | None = None
        self._execution = execution

    def on_frame(self, items: Sequence[link.Message | link.Encoded], frame: Packet) -> None:
        for item in items:
            if isinstance(item, link.Ready):
                self.abilities = item.abilities
                self._execution.send(link.Stop(patience=STOP_PATIENCE_SECONDS))

    def on_gone(self, fault: link.Fault | None, shutting_down: bool) -> None:
        self.fault = None if self.abilities else fault
