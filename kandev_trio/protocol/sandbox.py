"""One session's sandbox, as a plain value. `sandbox.policy` makes mounts and variables of it."""

from collections.abc import Mapping
from urllib.parse import quote

import attrs

from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.config import SandboxConfig
from kandev_trio.protocol.values import value


@value
class HostRules:
    """What the proxy goes by. Unlike the rest of a sandbox, it can change while that runs."""

    allow: tuple[str, ...] = ()
    """The patterns of the `fetch` allow rules."""
    deny: tuple[str, ...] = ()
    own_ports: tuple[int, ...] = ()
    """Where the daemon and its agentctls listen."""


@value
class Sandbox:
    """Every path in it is the same inside and outside. It may hold keys, so it is never stored."""

    folder: str
    """Holds all that is the session's own. Only some of its subfolders are mounted."""
    work: str
    our_home: str
    checkout: tuple[str, ...] = ()
    """The person's checkout and its git folder, which are hidden wherever they are."""
    agent: Agent
    env: Mapping[str, str] = attrs.field(repr=False)
    """The person's whole environment, of which little gets inside."""
    config: SandboxConfig = attrs.field(factory=SandboxConfig)
    rules: HostRules = HostRules()
    is_for_agent: bool = False
    """It has the agent's keys, login, settings and state. Setup, checks and hooks get none."""
    reaches_any_public_host: bool = False
    commands: tuple[tuple[str, ...], ...] = ()
    """Further commands that must be able to run, such as those of MCP servers."""
    readable: tuple[str, ...] = ()
    shared: tuple[str, ...] = ()
    """Further folders to write in."""

    @property
    def home(self) -> str:
        """`HOME` inside. It lasts as long as the session."""
        return f"{self.folder}/home"

    @property
    def agent_state(self) -> str:
        """Where its folders in `home` lead. It holds keys, so no check or other agent has it."""
        return f"{self.folder}/agents/{_file_name(self.agent.name)}"

    @property
    def passwd(self) -> str:
        return f"{self.folder}/passwd"

    @property
    def login(self) -> str:
        return login_folder(self.our_home, self.agent.name)


def login_folder(our_home: str, agent: str) -> str:
    """The login that all the sandboxes of this agent share, and nothing outside uses."""
    return f"{our_home}/logins/{_file_name(agent)}"


def _file_name(agent: str) -> str:
    return quote(agent, safe="").replace(".", "%2E")
