"""`ls`, `agents` and `machines`, and the `--check` of the last two."""

import os
import shlex
from collections.abc import Sequence
from functools import partial

import click
import trio

from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.options import Duration, choice, complete_machine, format_option
from kandev_trio.cli.render import advice, describe, text
from kandev_trio.cli.render.screen import Screen
from kandev_trio.cli.render.text import Line
from kandev_trio.cli.runner import as_client, client_verb, verb
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.agent import Abilities
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.events import Usage
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.support.home import Home

_NAME_COLUMNS = 24
_NO_MACHINES = (
    'No machines yet. To add one, put this in config.toml:\n[machines.NAME]\nssh = "me@host"'
)
_KILLED_AT_LOGOUT = (
    "{name} kills our processes when the connection ends, so its turns will not outlive "
    "a broken link or a reload. With systemd, set KillUserProcesses=no in logind.conf there."
)


@client_verb
@click.option(
    "--state",
    "states",
    type=choice("idle", "running", "waiting", "stopped", "failed"),
    multiple=True,
    help="Only sessions in this state. Repeatable.",
)
@click.option("--all", "archived_too", is_flag=True, help="Include archived sessions.")
@click.option("--since", type=Duration(0), help="Only those active in this time, archived or not.")
async def ls(
    port: Port, screen: Screen, states: Sequence[str], archived_too: bool, since: float | None
) -> None:
    sessions = (await port.call(r.ListSessions(all=archived_too, since=since))).sessions
    if states:  # One that is waiting is running too.
        sessions = tuple(it for it in sessions if {it.state, describe.state(it)[0]} & {*states})
    if screen.format != "text":
        _list_for_programs(screen, sessions, [session.name for session in sessions])
    elif sessions:
        screen.table(_session_rows(sessions))
        if total := _total_cost(sessions):
            screen.line(f"Total cost: {total}")
    elif states:
        screen.tell(f"No session is {' or '.join(states)}.")
    elif since is not None:
        screen.tell("No session was active in that time.")
    else:
        screen.tell(f"No sessions yet. Try: {advice.command('run', '--agent', 'demo', 'hello')}")
    if not port.runtime.available:
        screen.warn(advice.runtime_unavailable())


def _list_for_programs(screen: Screen, found: Sequence[object], names: Sequence[str]) -> None:
    """Print all that was found as JSON, or in the quiet format only the names."""
    lines = "".join(f"{name}\n" for name in names)
    screen.write(text.json_line(found) if screen.format == "json" else lines)


def _total_cost(sessions: Sequence[SessionInfo]) -> str:
    totals: dict[str | None, float] = {}
    for usage in (session.usage for session in sessions):
        if usage.cost is not None:
            totals[usage.currency] = totals.get(usage.currency, 0) + usage.cost
    sums = (text.cost(Usage(cost=cost, currency=currency)) for currency, cost in totals.items())
    return " + ".join(filter(None, sums))


def _session_rows(sessions: Sequence[SessionInfo]) -> list[list[Line]]:
    rows = [_header("NAME", "ID", "STATE", "AGENT", "MACHINE", "AGE", "COST", "WORK", "ATTENTION")]
    for session in sessions:
        note, style = describe.attention(session)
        # A name that is cut cannot be typed, but the id can.
        fits = text.width(session.name) <= _NAME_COLUMNS
        short = f"{text.one_line(session.name, _NAME_COLUMNS - len(session.id) - 1)} {session.id}"
        rows.append(
            [
                (session.name if fits else short, None),
                (session.id, "dim"),
                describe.state(session),
                (text.one_line(session.agent, 8), None),
                (text.one_line(session.machine or "-", 16), None),
                (text.age(session.updated_at), None),
                (text.one_line(text.cost(session.usage) or "-", 8), None),
                describe.work(session),
                (text.one_line(note, 20), style),
            ]
        )
    if not any(session.machine for session in sessions):
        _drop_column(rows, "MACHINE")
    if not any(session.work for session in sessions):
        _drop_column(rows, "WORK")
    if not any(session.archived for session in sessions):  # Only such a one can lose its name.
        _drop_column(rows, "ID")
    return rows


def _drop_column(rows: list[list[Line]], title: str) -> None:
    column = rows[0].index((title, "dim"))
    for row in rows:
        del row[column]


def _header(*titles: str) -> list[Line]:
    return [(title, "dim") for title in titles]


@format_option
@verb
@click.option("--check", "name", metavar="NAME", help="Start this agent and report what it offers.")
@click.option("--sandbox", is_flag=True, help="With --check: start it inside a sandbox.")
@click.option("--login", metavar="NAME", help="Log this agent in for sandboxes.")
def agents(
    home: Home, output_format: str, name: str | None, sandbox: bool, login: str | None
) -> int | None:
    if login is not None:
        if name is not None:
            raise InvalidRequest("--check and --login cannot be used together")
        from kandev_trio.cli.commands.inside import log_in

        return log_in(home, login)
    if name is not None:
        return trio.run(as_client, home, output_format, partial(_check_agent, name, sandbox))
    if sandbox:
        raise InvalidRequest("--sandbox needs --check, which is not given")
    return trio.run(as_client, home, output_format, _list_agents)


async def _list_agents(port: Port, screen: Screen) -> int:
    found = (await port.call(r.ListAgents(env=r.sendable_environment(os.environ)))).agents
    if screen.format != "text":
        _list_for_programs(screen, found, [text.safe(agent.name) for agent in found if agent.path])
    else:
        screen.table([_agent_row(agent) for agent in found])
    return exits.DONE


def _agent_row(agent: r.AgentInfo) -> list[Line]:
    name = (text.safe(f"{agent.name} (default)" if agent.default else agent.name), None)
    if agent.path:
        is_demo = agent.name == "demo" and "-IS" in agent.command
        where = "built in, scripted" if is_demo else agent.path
        return [name, ("installed", "green"), (text.safe(where), "dim")]
    remedy = agent.install or f"not on PATH: {shlex.join(agent.command)}"
    return [name, ("missing", "yellow"), (text.safe(remedy), None)]


async def _check_agent(name: str, sandbox: bool, port: Port, screen: Screen) -> int:
    from kandev_trio.cli.commands.session_flags import folder_here

    cwd, env = folder_here(None), r.sendable_environment(os.environ)
    report = await port.call(r.CheckAgent(agent=name, cwd=cwd, env=env, sandbox=sandbox))
    if screen.format == "json":
        screen.json(report)
    elif screen.format == "text" and report.abilities:
        screen.facts((*fact, None) for fact in _agent_facts(report.agent, report.abilities))
    flags = ("--sandbox",) if sandbox else ()
    if report.error:
        hint = advice.hint_after_check(report.error, name, *flags)
        screen.tell(f"{name} does not start ({report.error.code})", "red")
        screen.tell(f"{report.error.message}\n{hint}")
        return exits.FAILED
    if report.abilities and report.abilities.logged_in is False:
        screen.tell(report.agent.login or "Log in with the agent's own command.", "yellow")
        return exits.FAILED
    screen.note(f"Next: {advice.command('run', '--agent', name, *flags, 'your prompt')}")
    return exits.DONE


def _agent_facts(agent: r.AgentInfo, abilities: Abilities) -> list[tuple[str, str]]:
    login = {
        True: f"logged in ({abilities.account or 'no details'})",
        False: "not logged in",
        None: "none asked for at start; only a prompt can prove it",
    }
    return [
        ("agent", abilities.name or agent.name),
        ("version", abilities.version or "not reported"),
        ("program", agent.path or agent.command[0]),
        ("capabilities", ", ".join(abilities.capabilities) or "none"),
        ("modes", ", ".join(abilities.modes) or "no choice"),
        ("models", ", ".join(abilities.models) or "no choice"),
        *((f"option {name}", ", ".join(each)) for name, each in abilities.agent_options.items()),
        ("login", login[abilities.logged_in]),
    ]


@client_verb
@click.option(
    "--check",
    "name",
    metavar="NAME",
    shell_complete=complete_machine,
    help="Connect to this machine, and report its version and agents.",
)
async def machines(port: Port, screen: Screen, name: str | None) -> int:
    found = (await port.call(r.ListMachines())).machines
    if name is not None:
        is_slurm = any(machine.name == name and machine.kind == "slurm" for machine in found)
        return await _check_machine(port, screen, name, is_slurm=is_slurm)
    if screen.format != "text":
        _list_for_programs(screen, found, [text.safe(machine.name) for machine in found])
    elif found:
        header = _header("NAME", "KIND", "LINK", "RUNNING", "SLOTS", "TARGET")
        screen.table([header, *map(_machine_row, found)])
    else:
        screen.tell(_NO_MACHINES)
    return exits.DONE


def _machine_row(machine: r.MachineInfo) -> list[Line]:
    return [
        (text.safe(machine.name), None),
        (machine.kind, None),
        _link(machine),
        (str(machine.running_sessions), None),
        (str(machine.max_running_turns or "any"), None),
        (text.one_line(shlex.join(machine.target), 60), "dim"),
    ]


def _link(machine: r.MachineInfo) -> Line:
    if machine.link_down:  # Under Slurm, each job has a link of its own.
        return "partly down" if machine.connected else "down", "yellow"
    return ("up", "green") if machine.connected else ("-", "dim")


async def _check_machine(port: Port, screen: Screen, name: str, *, is_slurm: bool) -> int:
    if is_slurm:
        screen.tell(f"Waiting for a job on {name} to start. On a full cluster that takes a while.")
    report = await port.call(r.CheckMachine(machine=name, env=r.sendable_environment(os.environ)))
    if screen.format == "json":
        screen.json(report)
    if report.error:
        screen.tell(f"{name} cannot run agents ({report.error.code})", "red")
        hint = advice.hint_after_machine_check(report.error, name)
        screen.tell(f"{report.error.message}\n{hint}")
        return exits.FAILED
    if screen.format == "text":
        facts = _machine_facts(report)
        screen.facts((label, text.one_line(fact, 1000), style) for label, fact, style in facts)
    if report.outlives_logout is False:
        screen.warn(_KILLED_AT_LOGOUT.format(name=name))
    screen.note(f"Next: {_first_run(report)}")
    return exits.DONE


def _machine_facts(report: r.MachineReport) -> list[tuple[str, str, str | None]]:
    return [
        ("machine", f"{report.machine.name} ({report.machine.kind})", "bold"),
        ("host", report.host or "not reported", None),
        ("version", report.version or "not reported", None),
        ("folder", report.folder or "not reported", None),
        *((f"agent {agent.name}", *_presence(agent)) for agent in report.agents),
    ]


def _presence(agent: r.AgentInfo) -> Line:
    if agent.path:
        return f"installed: {'built in' if agent.name == 'demo' else agent.path}", "green"
    return f"missing: {agent.install or f'{agent.command[0]} is not on PATH'}", "yellow"


def _first_run(report: r.MachineReport) -> str:
    """A `run` that will work on the machine: with an agent that it has, in its home folder."""
    installed = [agent for agent in report.agents if agent.path]
    installed.sort(key=lambda agent: (not agent.default, agent.name == "demo"))
    agent = ("--agent", installed[0].name) if installed and not installed[0].default else ()
    return advice.command("run", "--machine", report.machine.name, *agent, "--cwd", "~", "hello")
