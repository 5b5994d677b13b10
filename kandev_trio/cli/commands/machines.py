"""`machines`."""

import os
import shlex

from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.render import advice, describe, text
from kandev_trio.cli.render.screen import Screen
from kandev_trio.protocol import requests as r

_NONE_YET = (
    'No machines yet. To add one, put this in config.toml:\n[machines.NAME]\nssh = "me@host"'
)
_KILLED_AT_LOGOUT = (
    "Warning: {name} kills our processes when the connection ends, so its turns will not outlive "
    "a broken link or a reload. With systemd, set KillUserProcesses=no in logind.conf there."
)


async def list_machines(port: Port, screen: Screen, output_format: str) -> int:
    machines = (await port.call(r.ListMachines())).machines
    if output_format == "json":
        screen.write(text.json_line(machines))
    elif output_format == "quiet":
        screen.write("".join(f"{text.safe(machine.name)}\n" for machine in machines))
    elif machines:
        titles = ("NAME", "KIND", "LINK", "RUNNING", "SLOTS", "TARGET")
        header: list[describe.Line] = [(title, "dim") for title in titles]
        screen.write(text.table([header, *map(_row, machines)], screen.paint_out))
    else:
        screen.tell(_NONE_YET)
    return exits.DONE


def _row(machine: r.MachineInfo) -> list[describe.Line]:
    return [
        (text.safe(machine.name), None),
        (machine.kind, None),
        _link(machine),
        (str(machine.running_sessions), None),
        (str(machine.max_running_turns or "any"), None),
        (text.one_line(shlex.join(machine.target), 60), "dim"),
    ]


def _link(machine: r.MachineInfo) -> describe.Line:
    if machine.link_down:  # Under Slurm, each job has a link of its own.
        return "partly down" if machine.connected else "down", "yellow"
    return ("up", "green") if machine.connected else ("-", "dim")


async def check_machine(port: Port, screen: Screen, output_format: str, name: str) -> int:
    machines = (await port.call(r.ListMachines())).machines
    if any(machine.name == name and machine.kind == "slurm" for machine in machines):
        screen.tell(f"Waiting for a job on {name} to start. On a full cluster that takes a while.")
    report = await port.call(r.CheckMachine(machine=name, env=r.sendable_environment(os.environ)))
    if output_format == "json":
        screen.write(text.json_line(report))
    if report.error:
        screen.tell(f"{name} cannot run agents ({report.error.code})", "red")
        screen.tell(f"{report.error.message}\n{advice.after_machine_check(report.error, name)}")
        return exits.FAILED
    if output_format == "text":
        rows = [
            [(text.safe(label), "dim"), (text.one_line(fact, 1000), style)]
            for label, (fact, style) in _facts(report)
        ]
        screen.write(text.table(rows, screen.paint_out))
    if report.outlives_logout is False:
        screen.tell(_KILLED_AT_LOGOUT.format(name=name), "yellow")
    if output_format == "text":
        screen.tell(f"Next: {_first_run(report)}")
    return exits.DONE


def _facts(report: r.MachineReport) -> list[tuple[str, describe.Line]]:
    return [
        ("machine", (f"{report.machine.name} ({report.machine.kind})", "bold")),
        ("host", (report.host or "not reported", None)),
        ("version", (report.version or "not reported", None)),
        ("folder", (report.folder or "not reported", None)),
        *((f"agent {agent.name}", _presence(agent)) for agent in report.agents),
    ]


def _presence(agent: r.AgentInfo) -> describe.Line:
    if agent.path:
        return f"installed: {'built in' if agent.name == 'demo' else agent.path}", "green"
    return f"missing: {agent.install or f'{agent.command[0]} is not on PATH'}", "yellow"


def _first_run(report: r.MachineReport) -> str:
    """With an agent that is there, in a folder that is there."""
    installed = sorted(
        (agent for agent in report.agents if agent.path),
        key=lambda agent: (not agent.default, agent.name == "demo"),
    )
    agent = ("--agent", installed[0].name) if installed and not installed[0].default else ()
    return advice.command("run", "--machine", report.machine.name, *agent, "--cwd", "~", "hello")
