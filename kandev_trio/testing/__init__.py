"""A scriptable ACP agent, for the tests of programs that use kandev-trio."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

__all__ = ["ScriptedAgent"]


class ScriptedAgent:
    """An agent with no model behind it, which does what its scripts say and keeps a record.

    It speaks real ACP from its own process, and needs no account or network:

        agent = ScriptedAgent(tmp_path / "agent", replies={"deploy": "/ask make\\n/say Bye"})
        session = await supervisor.create_session(command=agent.command)

    A script is text with one step a line, such as `/say TEXT`, `/write PATH TEXT`, `/ask
    COMMAND` or `/error CODE MESSAGE`; docs/testing.md lists them all. A mistake in a script becomes
    an error answer that quotes the line.

    Args:
        folder: Where it keeps its scripts, conversations and record. It is created if need be.
            Give each agent its own.
        replies: Scripts for prompts. The first whose key occurs in the prompt is run. Failing
            that, a prompt that starts with `/` is its own script, and any other gets `/introduce`.
        follow_ups: Scripts for follow-ups, by their cause, such as `check`, `retry`, `resume` or
            `fix`. They come before `replies`.
        on: Scripts for other moments: an ACP method such as `session/new` or `session/cancel`,
            or `eof` for the end of its input.
        capabilities: Its `agentCapabilities`. By default it can load and close conversations,
            and takes images and embedded text.

    Raises:
        OSError: `folder` cannot be written.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        replies: Mapping[str, str] | None = None,
        follow_ups: Mapping[str, str] | None = None,
        on: Mapping[str, str] | None = None,
        capabilities: Mapping[str, Any] | None = None,
    ) -> None:
        self._folder = Path(folder).absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        script = {
            "replies": dict(replies or {}),
            "follow_ups": dict(follow_ups or {}),
            "on": dict(on or {}),
            "capabilities": capabilities,
        }
        (self._folder / "script.json").write_text(json.dumps(script))

    @property
    def command(self) -> list[str]:
        """The command that starts the agent, for `create_session(command=...)`."""
        return [sys.executable, "-IS", str(Path(__file__).with_name("agent.py")), str(self._folder)]

    def received(self, method: str | None = None) -> list[dict[str, Any]]:
        """Return the JSON-RPC messages that the agent has read, in order and across restarts.

        Args:
            method: Only those of this method, such as `session/new`. By default all of them,
                including the answers to its own requests.
        """
        record = self._folder / "received.jsonl"
        lines = record.read_bytes().split(b"\n")[:-1] if record.exists() else []
        return [each for each in map(json.loads, lines) if method in (None, each.get("method"))]

    def prompts(self) -> list[str]:
        """Return the text of each prompt that the agent has read, in order, without attachments."""
        return [each["params"]["prompt"][0]["text"] for each in self.received("session/prompt")]
