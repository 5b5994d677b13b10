"""The agents that can be named: our presets, and the user's own from `config.toml`."""

import json
import logging
import sys
from collections.abc import Mapping
from pathlib import Path

import attrs

from kandev_trio.model.config import Config
from kandev_trio.model.errors import InvalidRequest
from kandev_trio.model.values import evolve, value
from kandev_trio.support.home import Home

log = logging.getLogger(__name__)

# Claude Code refuses to start if it inherits this from another Claude Code.
_NEVER_INHERITED = ("CLAUDECODE",)
_SCRIPTED_AGENT = Path(__file__).parent.parent / "testing" / "agent.py"

# OpenCode obeys the last rule that matches, and puts the keys of `tools` first. So, named there
# and by patterns that no user writes, our rules come before the user's own, which still win.
_OPENCODE_ASKS = {"bash*": "ask", "edit*": "ask"}
# It never passes a subagent's request on, and would wait for the answer for ever.
_OPENCODE_SUBAGENT = {
    "permission": dict.fromkeys((*_OPENCODE_ASKS, "external_directory", "doom_loop"), "deny")
    | {"read*": {"*.env": "deny", "*.env.*": "deny", "*.env.example": "allow"}}
}
_OPENCODE_SETTINGS = {
    "tools": dict.fromkeys(_OPENCODE_ASKS, False),
    "permission": _OPENCODE_ASKS,
    "agent": {
        "general": _OPENCODE_SUBAGENT,
        "explore": _OPENCODE_SUBAGENT,
        "plan": {"permission": {"edit*": "deny"}},  # Or our "ask" would loosen its own "deny".
    },
}


@value
class Agent:
    name: str
    command: tuple[str, ...]
    env: Mapping[str, str] = attrs.field(factory=dict)
    default_env: Mapping[str, str] = attrs.field(factory=dict)
    """Used where the user's own environment does not say otherwise."""
    unset_env: tuple[str, ...] = ()
    asking_mode: str | None = None
    """Set after every new or load, or the agent would approve its own commands."""
    install: str | None = None
    login: str | None = None

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        dropped = (*_NEVER_INHERITED, *self.unset_env)
        merged = {**self.default_env, **inherited}
        return {name: text for name, text in merged.items() if name not in dropped} | dict(self.env)


PRESETS = (
    Agent(
        name="claude",
        command=("claude-agent-acp",),
        asking_mode="default",
        install="npm install -g @agentclientprotocol/claude-agent-acp",
        login="Log in with `claude-agent-acp --cli auth login`, or set ANTHROPIC_API_KEY.",
    ),
    Agent(
        name="codex",
        command=("codex-acp",),
        asking_mode="read-only",
        install="npm install -g @agentclientprotocol/codex-acp",
        # It does not look at OPENAI_API_KEY by itself.
        login="Log in with `codex login` or `codex-acp cli login`. To use a key: "
        "`printenv OPENAI_API_KEY | codex-acp cli login --with-api-key`.",
    ),
    Agent(
        name="gemini",
        command=("gemini", "--acp"),
        install="npm install -g @google/gemini-cli",
        login="Run `gemini` once to log in, or set GEMINI_API_KEY.",
    ),
    Agent(
        name="opencode",
        command=("opencode", "acp"),
        # Both, so that it asks even if the user has set one of them.
        default_env={
            "OPENCODE_CONFIG_CONTENT": json.dumps(_OPENCODE_SETTINGS),
            "OPENCODE_PERMISSION": json.dumps(_OPENCODE_ASKS),
        },
        install="npm install -g opencode-ai",
        login="Log in with `opencode auth login`.",
    ),
)


class Agents:
    """Reads `config.toml` again for each look-up, so that a new agent needs no restart."""

    def __init__(self, home: Home, config: Config) -> None:
        self._home = home
        self._config = config
        self._problem = ""

    @property
    def default(self) -> str:
        return self._config.default_agent.strip()

    def all(self) -> dict[str, Agent]:
        self._refresh()
        state = self._home.path / "demo"
        demo = Agent(name="demo", command=(sys.executable, "-IS", str(_SCRIPTED_AGENT), str(state)))
        agents = {agent.name: agent for agent in (*PRESETS, demo)}
        for name, own in self._config.agents.items():
            preset = agents.get(name) or Agent(name=name, command=())
            agent = evolve(preset, env=own.env, unset_env=own.unset_env)
            if own.command:
                agent = evolve(agent, command=own.command, install=None)
            if agent.command:
                agents[name] = agent
        return agents

    def named(self, name: str | None) -> Agent:
        agents = self.all()
        wanted = self.default if name is None else name
        if wanted not in agents and wanted in self._config.agents:
            raise InvalidRequest(f"{self._home.config_file}: agents.{wanted}.command is missing")
        if wanted not in agents:
            origin = f" (default_agent in {self._home.config_file})" if name is None else ""
            known = ", ".join(sorted(agents))
            raise InvalidRequest(f"unknown agent {wanted!r}{origin}; known: {known}{self._problem}")
        return agents[wanted]

    def _refresh(self) -> None:
        try:
            self._config, self._problem = self._home.read_config(), ""
        except InvalidRequest as error:
            problem = f". The latest settings could not be read: {error}"
            if problem != self._problem:
                log.warning("keeping the earlier settings: %s", error)
            self._problem = problem
