"""Triage a ticket, with a tool and a typed answer. Usage: triage_bot.py [AGENT]"""

import sys
import tempfile
from dataclasses import dataclass
from typing import Literal

import kandev_trio.sync
from kandev_trio.testing import ScriptedAgent

TICKETS = {12: "Since this morning nobody can log in."}
ANSWER = '{"severity": "high", "summary": "Logins fail for everyone."}'
SCRIPT = '/call lookup_ticket {"number": 12}\n' + rf"/say ```json\n{ANSWER}\n```"


@dataclass
class Triage:
    severity: Literal["low", "medium", "high"]
    summary: str


def lookup_ticket(number: int) -> str:
    """Return what the customer wrote in a ticket."""
    print(f"The agent looks up ticket {number}.")
    return TICKETS[number]


with tempfile.TemporaryDirectory() as home, kandev_trio.sync.open_supervisor(home) as supervisor:
    # With no AGENT, a scripted one stands in, which needs no account.
    agent = sys.argv[1] if sys.argv[1:] else None
    stand_in = None if agent else ScriptedAgent(f"{home}/agent", replies={"": SCRIPT}).command
    session = supervisor.create_session(
        agent=agent, command=stand_in, permissions="deny", tools=[lookup_ticket]
    )
    result = session.run("Triage ticket 12.", output=Triage)
    print(result.output or f"{result.outcome}: {result.error or result.reason}")
