"""How many agents have started one another, down to the one that is calling us."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress

import psutil

from kandev_trio.support.sweep import TAG_VARIABLE

VARIABLE = "KANDEV_TRIO_DEPTH"
LIMIT = 3


def of_caller() -> int:
    """0 for an agent that no `mcp` has started.

    `mcp` gives each agent its depth as a variable. Some agents, such as Codex, hand their MCP
    servers only a few variables, so it is also looked for in the processes above this one.
    """
    stated = (env.get(VARIABLE, "") for env in _environments())
    return max(int(text[:9]) if text.isdecimal() else 0 for text in stated)


def _environments() -> Iterator[Mapping[str, str]]:
    yield os.environ
    for process in psutil.Process().parents():
        with suppress(psutil.Error):  # It has ended, or is another user's.
            env = process.environ()
            # Whoever happened to start the daemon has not started its every agent.
            if env.get(TAG_VARIABLE, "").endswith("/agentctl"):
                return
            yield env
