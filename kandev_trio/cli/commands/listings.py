"""`ls` and `agents`."""

import os
import shlex
from collections.abc import Sequence

from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.render import advice, describe, text
from kandev_trio.cli.render.screen import Screen
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.agent import Abilities
from kandev_trio.protocol.events import Usage
from kandev_trio.protocol.info import SessionInfo

_NAME_COLUMNS = 24


async def list_sessions(
    port: Port, screen: Screen, output_format: str, *, states: Sequence[str], archived_too: bool
) -> int:
    sessions = (await port.call(r.ListSessions(all=archived_too))).sessions
    if states:  # One that is waiting is running too.
        sessions = tuple(it for it in sessions if {it.state, describe.state(it)[0]} & {*states})
    if output_format == "json":
        screen.write(text.json_line(sessions))
    elif output_format == "quiet":
        screen.write("".join(f"{session.name}\n" for session in sessions))
    elif sessions:
        screen.write(_sessions_table(sessions, screen.paint_out))
        if total := _total_cost(sessions):
            screen.line(f"Total cost: {total}")
    elif states:
        screen.tell(f"No session is {' or '.join(states)}.")
    else:
        screen.tell(f"No sessions yet. Try: {advice.command('run', '--agent', 'demo', 'hello')}")
    if not port.runtime.available:
        screen.tell(f"Warning: {advice.runtime_unavailable()}", "yellow")
    return exits.DONE


def _total_cost(sessions: Sequence[SessionInfo]) -> str:
    totals: dict[str | None, float] = {}
    for usage in (session.usage for session in sessions):
        if usage.cost is not None:
            totals[usage.currency] = totals.get(usage.currency, 0) + usage.cost
    sums = (text.cost(Usage(cost=cost, currency=currency)) for currency, cost in totals.items())
    return " + ".join(filter(None, sums))


def _sessions_table(sessions: tuple[SessionInfo, ...], paint: text.Palette) -> str:
    has_machines = any(session.machine for session in sessions)
    header = ("NAME", "STATE", "AGENT", *["MACHINE"] * has_machines, "AGE", "COST", "ATTENTION")
    rows: list[list[describe.Line]] = [[(title, "dim") for title in header]]
    for session in sessions:
        note, style = describe.attention(session)
        if session.archived:  # Another session may have its name by now.
            note, style = session.id, "dim"
        # A name that is cut cannot be typed, but the id can.
        fits = text.width(session.name) <= _NAME_COLUMNS
        short = f"{text.one_line(session.name, _NAME_COLUMNS - len(session.id) - 1)} {session.id}"
        rows.append(
            [
                (session.name if fits else short, None),
                describe.state(session),
                (text.one_line(session.agent, 8), None),
                *[(text.one_line(session.machine or "-", 16), None)] * has_machines,
                (text.age(session.updated_at), None),
                (text.one_line(text.cost(session.usage) or "-", 8), None),
                (text.one_line(note, 20), style),
            ]
        )
    return text.table(rows, paint)


async def list_agents(port: Port, screen: Screen, output_format: str) -> int:
    agents = (await port.call(r.ListAgents(env=r.sendable_environment(os.environ)))).agents
    if output_format == "json":
        screen.write(text.json_line(agents))
    elif output_format == "quiet":
        screen.write("".join(f"{text.safe(agent.name)}\n" for agent in agents if agent.path))
    else:
        screen.write(text.table([_agent_row(agent) for agent in agents], screen.paint_out))
    return exits.DONE


def _agent_row(agent: r.AgentInfo) -> list[describe.Line]:
    name = (text.safe(agent.name) + " (default)" * agent.default, None)
    if agent.path:
        where = (
            "built in, scripted" if agent.name == "demo" and "-IS" in agent.command else agent.path
        )
        return [name, ("installed", "green"), (text.safe(where), "dim")]
    remedy = agent.install or f"not on PATH: {shlex.join(agent.command)}"
    return [name, ("missing", "yellow"), (text.safe(remedy), None)]


async def check_agent(port: Port, screen: Screen, output_format: str, name: str, cwd: str) -> int:
    env = r.sendable_environment(os.environ)
    report = await port.call(r.CheckAgent(agent=name, cwd=cwd, env=env))
    if output_format == "json":
        screen.write(text.json_line(report))
    elif output_format == "text" and report.abilities:
        rows = [
            [(text.safe(label), "dim"), (text.safe(fact), None)]
            for label, fact in _facts(report.agent, report.abilities)
        ]
        screen.write(text.table(rows, screen.paint_out))
    if report.error:
        screen.tell(f"{name} does not start ({report.error.code})", "red")
        screen.tell(f"{report.error.message}\n{advice.hint_after_check(report.error, name)}")
        return exits.FAILED
    if report.abilities and report.abilities.logged_in is False:
        screen.tell(report.agent.login or "Log in with the agent's own command.", "yellow")
        return exits.FAILED
    if output_format == "text":
        screen.tell(f"Next: {advice.command('run', '--agent', name, 'your prompt')}")
    return exits.DONE


def _facts(agent: r.AgentInfo, abilities: Abilities) -> list[tuple[str, str]]:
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
