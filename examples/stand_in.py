"""Lets the examples run with no account. In your own program, write `agent="claude"` instead."""

import sys
from pathlib import Path

from kandev_trio.testing import ScriptedAgent

REPLIES = {
    "Triage ticket 12": '/call lookup_ticket {"number": 12}\n'
    '/say {"severity": "high", "summary": "Logins fail for everyone."}',
    "Review": "/count 1000 0.3",
    "deploy": "/ask make test\n/ask make deploy",
    **{f"{name}.txt": f"/write {name}.txt Done\n/say Done" for name in ("docs", "lint", "tests")},
}


def agent_command(folder: str | Path) -> list[str]:
    """The example's arguments, such as `claude-agent-acp`, or else a scripted agent in `folder`."""
    return sys.argv[1:] or ScriptedAgent(Path(folder, "agent"), replies=REPLIES).command
