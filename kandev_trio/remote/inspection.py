"""`machine.list` and `machine.check`: how a machine stands, and whether it can run agents."""

import secrets
from collections.abc import Mapping

import trio

from kandev_trio.agents.classifier import classify
from kandev_trio.protocol import link, operations
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.link import FaultError
from kandev_trio.protocol.values import evolve
from kandev_trio.remote.machines import Machines, Target
from kandev_trio.runtime.runtime import AgentRuntime, LinkDown
from kandev_trio.session import advice

_REACH_SECONDS = 120
_RETURN_SECONDS = 20


def describe(machines: Machines, name: str, running_sessions: int) -> r.MachineInfo:
    """Raises InvalidRequest if there is no such machine."""
    config = machines.config.machine(name)
    runtimes = [transport.runtime for transport in machines.transports(name)]
    return r.MachineInfo(
        name=name,
        kind=config.kind,
        target=(config.ssh,) if config.ssh else config.command or config.slurm or (),
        max_running_turns=config.slots,
        keep_turns=config.keep_turns,
        connected=any(each.is_linked for each in runtimes),
        running_sessions=running_sessions,
        link_down=any(each.members and not (each.is_linked or each.exit) for each in runtimes),
    )


async def check(
    machines: Machines, machine: r.MachineInfo, env: Mapping[str, str] | None
) -> r.MachineReport:
    """It takes a runtime of its own, because it hangs up to see what survives."""
    target, config = Target(machine.name, f"check{secrets.token_hex(4)}"), machines.config
    try:
        with machines.reserved(target):
            transport = await machines.reach_soon(target, _REACH_SECONDS)
            agents, runtime = tuple(config.agents().values()), transport.runtime
            found = await runtime.call(
                operations.Describe(agents=agents, env=transport.passed_on(env))
            )
            outlives = None if machine.kind == "slurm" else await _outlives_logout(runtime)
            return r.MachineReport(
                machine=machine,
                host=transport.record.host,
                version=found.release,
                folder=found.folder,
                agents=tuple(
                    config.describe_agent(each, found.paths.get(each.name)) for each in agents
                ),
                outlives_logout=outlives,
            )
    except FaultError as unreached:
        fault = unreached.fault
    except (LinkDown, InvalidRequest) as problem:
        fault = link.unreachable(machine.name, str(problem) or "the link broke")
    machines.shutdown.admit()  # Or the shutdown may be why.
    if fault.stopped_by:
        fault = link.unreachable(machine.name, "its job was ended from outside")
    error = classify(fault, None)
    hint = advice.hint_after_machine_check(error, machine.name)
    return r.MachineReport(machine=machine, error=evolve(error, hint=hint))


async def _outlives_logout(runtime: AgentRuntime) -> bool:
    """Some hosts kill a user's processes as their last connection ends."""
    before, runtime.lease = runtime.holding, _RETURN_SECONDS
    with trio.move_on_after(_RETURN_SECONDS):
        await runtime.confirm()
        runtime.hang_up()
        await runtime.changes.until(
            lambda: not runtime.is_usable or (runtime.is_linked and runtime.holding is not before)
        )
        return runtime.is_usable
    return False
