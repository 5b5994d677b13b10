"""A scriptable ACP agent, for the tests of programs that use kandev-trio."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

__all__ = ["ScriptedAgent"]


class ScriptedAgent:
    """Speaks real ACP from its own process, does what its scripts say, and keeps a record.

    A script is text with one step a line, such as "/say Hello\\n/hang". The agent runs the first
    of `replies` whose key occurs in the prompt; failing that, a prompt that starts with "/" is
    its own script. `on` holds scripts for other moments: a method's name, such as "session/new"
    or "session/cancel", or "eof". docs/testing.md lists the steps.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        replies: Mapping[str, str] | None = None,
        on: Mapping[str, str] | None = None,
        capabilities: Mapping[str, Any] | None = None,
    ) -> None:
        self._folder = Path(folder).absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        script = {
            "replies": dict(replies or {}),
            "on": dict(on or {}),
            "capabilities": capabilities,
        }
        (self._folder / "script.json").write_text(json.dumps(script))

    @property
    def command(self) -> list[str]:
        """For `create_session(command=...)`."""
        return [sys.executable, "-IS", str(Path(__file__).with_name("agent.py")), str(self._folder)]

    def received(self, method: str | None = None) -> list[dict[str, Any]]:
        """The JSON-RPC messages that its processes have read, in order: all, or one method's."""
        record = self._folder / "received.jsonl"
        lines = record.read_bytes().split(b"\n")[:-1] if record.exists() else []
        return [each for each in map(json.loads, lines) if method in (None, each.get("method"))]

    def prompts(self) -> list[str]:
        return [each["params"]["prompt"][0]["text"] for each in self.received("session/prompt")]
