"""The agents that can be named: our presets, and the user's own from `config.toml`."""

import logging
import sys
from pathlib import Path

from kandev_trio.model.agents import PRESETS, Agent
from kandev_trio.model.config import Config
from kandev_trio.model.errors import InvalidRequest
from kandev_trio.model.records import SessionRecord
from kandev_trio.model.values import evolve
from kandev_trio.support.home import Home

log = logging.getLogger(__name__)

_SCRIPTED_AGENT = Path(__file__).parent.parent / "testing" / "agent.py"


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
            agent = evolve(
                preset, env=own.env, unset_env=own.unset_env, auth_method=own.auth_method
            )
            if own.command:
                agent = evolve(agent, command=own.command, install=None)
            if agent.command:
                agents[name] = agent
        return agents

    def named(self, name: str | None) -> Agent:
        """The agent with this name, or the default one. Raises InvalidRequest."""
        agents = self.all()
        wanted = self.default if name is None else name
        if wanted not in agents and wanted in self._config.agents:
            raise InvalidRequest(f"{self._home.config_file}: agents.{wanted}.command is missing")
        if wanted not in agents:
            origin = f" (default_agent in {self._home.config_file})" if name is None else ""
            known = ", ".join(sorted(agents))
            raise InvalidRequest(f"unknown agent {wanted!r}{origin}; known: {known}{self._problem}")
        return agents[wanted]

    def of_session(self, session: SessionRecord) -> Agent:
        """The agent that a session is to start, as it is configured now."""
        if session.command:
            return Agent(name=session.agent, command=session.command)
        return self.named(session.agent)

    def _refresh(self) -> None:
        try:
            self._config, self._problem = self._home.read_config(), ""
        except InvalidRequest as error:
            problem = f". The latest settings could not be read: {error}"
            if problem != self._problem:
                log.warning("keeping the earlier settings: %s", error)
            self._problem = problem
