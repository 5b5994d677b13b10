"""The `demo` agent, which is the scripted agent with no script."""

import sys
from pathlib import Path

from kandev_trio.protocol.agent import Agent

_PROGRAM = Path(__file__).parent.parent / "testing" / "agent.py"


def demo_agent(folder: Path) -> Agent:
    """Describe the demo agent, which keeps its conversations below `folder`."""
    command = (sys.executable, "-IS", str(_PROGRAM), str(folder / "demo"))
    return Agent(name="demo", command=command, is_builtin=True)
