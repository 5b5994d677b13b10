"""Triage a ticket, with a tool and a typed answer. Usage: triage_bot.py [AGENT_COMMAND...]"""

import tempfile
from dataclasses import dataclass
from typing import Literal

import kandev_trio.sync

from stand_in import agent_command

TICKETS = {12: "Since this morning nobody can log in."}


@dataclass
class Triage:
    severity: Literal["low", "medium", "high"]
    summary: str


def lookup_ticket(number: int) -> str:
    """Return what the customer wrote in a ticket."""
    print(f"The agent looks up ticket {number}.")
    return TICKETS[number]


with tempfile.TemporaryDirectory() as home, kandev_trio.sync.open_supervisor(home) as supervisor:
    session = supervisor.create_session(
        command=agent_command(home), permissions="deny", tools=[lookup_ticket]
    )
    result = session.run("Triage ticket 12.", output=Triage)
    print(result.output or f"{result.outcome}: {result.error or result.reason}")
