"""The agents that can be named: our presets, and the user's own from `config.toml`."""

from kandev_trio.agents.presets import PRESETS
from kandev_trio.backend.settings import Settings
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.records import SessionRecord
from kandev_trio.protocol.requests import AgentInfo
from kandev_trio.protocol.values import evolve
from kandev_trio.support.demo import demo_agent
from kandev_trio.support.home import Home


class Agents:
    """Each look-up has the latest settings."""

    def __init__(self, home: Home, settings: Settings) -> None:
        self._home = home
        self._settings = settings

    @property
    def default(self) -> str:
        return self._settings.last_read().default_agent.strip()

    def all(self) -> dict[str, Agent]:
        agents = {agent.name: agent for agent in (*PRESETS, demo_agent(self._home.path))}
        for name, own in self._settings.latest().agents.items():
            preset = agents.get(name) or Agent(name=name, command=())
            agent = evolve(
                preset, env=own.env, unset_env=own.unset_env, auth_method=own.auth_method
            )
            if own.command:
                agent = evolve(agent, command=own.command, install=None, is_builtin=False)
            if agent.command:
                agents[name] = agent
        return agents

    def named(self, name: str | None) -> Agent:
        """The agent with this name, or the default one. Raises InvalidRequest."""
        agents = self.all()
        wanted = self.default if name is None else name
        if wanted not in agents and wanted in self._settings.last_read().agents:
            raise InvalidRequest(f"{self._home.config_file}: agents.{wanted}.command is missing")
        if wanted not in agents:
            origin = f" (default_agent in {self._home.config_file})" if name is None else ""
            known = ", ".join(sorted(agents))
            problem = self._settings.problem
            raise InvalidRequest(f"unknown agent {wanted!r}{origin}; known: {known}{problem}")
        return agents[wanted]

    def of_session(self, session: SessionRecord) -> Agent:
        """The agent that a session is to start, as it is configured now."""
        if session.command:
            return Agent(name=session.agent, command=session.command)
        return self.named(session.agent)

    def describe(self, agent: Agent, path: str | None) -> AgentInfo:
        """`path` is where its program was found."""
        return AgentInfo(
            name=agent.name,
            command=agent.command,
            path=path,
            default=agent.name == self.default,
            install=agent.install,
            login=agent.login,
        )
