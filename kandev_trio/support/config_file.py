"""`config.toml` as it is now, so that a new agent or machine needs no restart."""

import logging

from kandev_trio.agents.presets import PRESETS
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.config import Config, MachineConfig
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.records import SessionRecord
from kandev_trio.protocol.requests import AgentInfo
from kandev_trio.protocol.values import evolve
from kandev_trio.support.demo import demo_agent
from kandev_trio.support.home import Home

log = logging.getLogger(__name__)


class ConfigFile:
    """While the file is bad, its last good contents hold."""

    def __init__(self, home: Home, config: Config) -> None:
        self.problem: str | None = None
        """A sentence that says why the file is bad, if it is."""
        self._home = home
        self._config = config
        self._text: str | None = None
        home.warn_once(config, log.warning)

    def latest(self) -> Config:
        try:
            if (text := self._home.config_text()) != self._text:
                self._config, self._text = self._home.parse_config(text), text
                self._home.warn_once(self._config, log.warning)
            self.problem = None
        except InvalidRequest as error:
            problem = f"The latest settings could not be read: {error}"
            if problem != self.problem:
                log.warning("keeping the earlier settings: %s", error)
            self.problem = problem
        return self._config

    def last_read(self) -> Config:
        """The last good contents, without reading the file, for callers on a hot path."""
        return self._config

    def machine(self, name: str) -> MachineConfig:
        """The machine with this name. Raises InvalidRequest if the file has none."""
        machines = self.latest().machines
        if name in machines:
            return machines[name]
        known = f"known: {', '.join(sorted(machines))}"
        none = f"add a [machines.NAME] table to {self._home.config_file}"
        raise self._refusal(f"unknown machine {name!r}; {known if machines else none}")

    def agents(self) -> dict[str, Agent]:
        """All that can be named: our presets, as the file adapts them, and the user's own."""
        agents = {agent.name: agent for agent in (*PRESETS, demo_agent(self._home.path))}
        for name, own in self.latest().agents.items():
            preset = agents.get(name) or Agent(name=name, command=())
            agent = evolve(
                preset, env=own.env, unset_env=own.unset_env, auth_method=own.auth_method
            )
            if own.command:
                agent = evolve(agent, command=own.command, install=None, is_builtin=False)
            if agent.command:
                agents[name] = agent
        return agents

    def agent(self, name: str | None) -> Agent:
        """The agent with this name, or the default one. Raises InvalidRequest."""
        agents, file = self.agents(), self._home.config_file
        wanted = self._default_agent if name is None else name
        if wanted in agents:
            return agents[wanted]
        if wanted in self._config.agents:
            raise InvalidRequest(f"{file}: agents.{wanted}.command is missing")
        origin = f" (default_agent in {file})" if name is None else ""
        raise self._refusal(f"unknown agent {wanted!r}{origin}; known: {', '.join(sorted(agents))}")

    def agent_of(self, session: SessionRecord) -> Agent:
        """The agent that a session is to start. Raises InvalidRequest."""
        if session.command:
            return Agent(name=session.agent, command=session.command)
        return self.agent(session.agent)

    def describe_agent(self, agent: Agent, path: str | None) -> AgentInfo:
        """`path` is where its program was found."""
        return AgentInfo(
            name=agent.name,
            command=agent.command,
            path=path,
            default=agent.name == self._default_agent,
            install=agent.install,
            login=agent.login,
        )

    @property
    def _default_agent(self) -> str:
        return self._config.default_agent.strip()

    def _refusal(self, message: str) -> InvalidRequest:
        """What is missing may be in the part of the file that could not be read."""
        return InvalidRequest(f"{message}. {self.problem}" if self.problem else message)
