"""The agents that can be named: our presets, and the user's own from `config.toml`."""

import logging
import sys
from collections.abc import Mapping
from pathlib import Path

import attrs

from kandev_trio.home import Home
from kandev_trio.model.config import Config
from kandev_trio.model.errors import InvalidRequest
from kandev_trio.model.values import evolve, value

log = logging.getLogger(__name__)

# Claude Code refuses to start if it inherits this from another Claude Code.
_NEVER_INHERITED = ("CLAUDECODE",)
_SCRIPTED_AGENT = Path(__file__).parent.parent / "testing" / "agent.py"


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
        login="Log in with `claude /login`, or set ANTHROPIC_API_KEY.",
    ),
    Agent(
        name="codex",
        command=("codex-acp",),
        asking_mode="read-only",
        install="npm install -g @agentclientprotocol/codex-acp",
        login="Log in with `codex login`, or set OPENAI_API_KEY.",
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
        default_env={"OPENCODE_PERMISSION": '{"bash":"ask","edit":"ask"}'},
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
            agents[name] = agent
        return agents

    def named(self, name: str | None) -> Agent:
        agents = self.all()
        wanted = self.default if name is None else name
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
