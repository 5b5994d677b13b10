"""Lists the machines of `config.toml`, and finds out whether one can run agents."""

import secrets

import trio

from kandev_trio.agents.classifier import classify
from kandev_trio.backend.agents import Agents
from kandev_trio.backend.jobs import Jobs
from kandev_trio.backend.sessions.registry import Sessions
from kandev_trio.backend.settings import Settings
from kandev_trio.protocol import operations
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.config import MachineConfig
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.values import evolve
from kandev_trio.remote import commands
from kandev_trio.remote.host import HostAgentctl, Unreached
from kandev_trio.remote.machines import Machines, Need
from kandev_trio.runtime.executions import passed_on
from kandev_trio.runtime.runtime import LinkDown
from kandev_trio.session import advice

_REACH_SECONDS = 120
_RETURN_SECONDS = 20


class MachineActions:
    """Performs `machine.list` and `machine.check`."""

    def __init__(
        self, settings: Settings, machines: Machines, agents: Agents, sessions: Sessions, jobs: Jobs
    ) -> None:
        self._settings = settings
        self._machines = machines
        self._agents = agents
        self._sessions = sessions
        self._jobs = jobs

    def list(self, _: r.ListMachines) -> r.MachineList:
        machines = self._settings.latest().machines
        if self._settings.problem:
            raise InvalidRequest(self._settings.problem.removeprefix(". "))
        return r.MachineList(machines=tuple(self._describe(*each) for each in machines.items()))

    async def check(self, request: r.CheckMachine) -> r.MachineReport:
        """On a runtime of its own, because it hangs up to see what survives."""
        name = request.machine
        described = self._describe(name, self._settings.machine(name))
        need = Need(name, f"check{secrets.token_hex(4)}")
        try:
            with self._machines.needing(need):
                way = await self._machines.reach_soon(need, _REACH_SECONDS)
                return await self._examine(way, described, request)
        except Unreached as unreached:
            fault = unreached.fault
        except (LinkDown, InvalidRequest) as problem:
            fault = commands.unreachable(name, str(problem) or "the link broke")
        self._jobs.admit()  # Or the shutdown may be why.
        if fault.stopped_by:
            fault = commands.unreachable(name, "its job was ended from outside")
        error = classify(fault, None)
        hint = advice.hint_after_machine_check(error, name)
        return r.MachineReport(machine=described, error=evolve(error, hint=hint))

    async def _examine(
        self, way: HostAgentctl, described: r.MachineInfo, request: r.CheckMachine
    ) -> r.MachineReport:
        agents, config = tuple(self._agents.all().values()), way.record.config
        env = passed_on(config.pass_env, request.env)
        found = await way.runtime.ask(operations.Describe(agents=agents, env=env))
        return r.MachineReport(
            machine=described,
            host=way.record.host,
            version=found.release,
            folder=found.folder,
            agents=tuple(
                self._agents.describe(each, found.paths.get(each.name)) for each in agents
            ),
            outlives_logout=None if config.kind == "slurm" else await _outlives_logout(way),
        )

    def _describe(self, name: str, config: MachineConfig) -> r.MachineInfo:
        return r.MachineInfo(
            name=name,
            kind=config.kind,
            target=(config.ssh,) if config.ssh else config.command or config.slurm or (),
            max_running_turns=config.slots,
            keep_turns=config.keep_turns,
            connected=self._machines.is_connected(name),
            running_sessions=self._sessions.running_on(name),
            link_down=self._machines.has_broken_link(name),
        )


async def _outlives_logout(way: HostAgentctl) -> bool:
    runtime, before = way.runtime, way.runtime.holding
    runtime.lease = _RETURN_SECONDS
    with trio.move_on_after(_RETURN_SECONDS):
        await runtime.confirm()
        runtime.hang_up()
        await runtime.changes.until(
            lambda: not way.is_usable or (runtime.holding and runtime.holding is not before)
        )
        return way.is_usable
    return False
