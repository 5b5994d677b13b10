"""A session's sandbox, as the backend describes and opens it."""

import os
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from pathlib import Path

from kandev_trio.agents.needs import needs_of
from kandev_trio.backend.boot import Boot
from kandev_trio.backend.live_session import LiveSession
from kandev_trio.permissions import policy
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.events import BlockedHost
from kandev_trio.protocol.mcp import McpServer
from kandev_trio.protocol.records import SessionRecord
from kandev_trio.protocol.requests import sendable_environment
from kandev_trio.protocol.sandbox import HostRules, Sandbox
from kandev_trio.protocol.settings import Settings
from kandev_trio.protocol.values import evolve
from kandev_trio.sandbox import hosts
from kandev_trio.sandbox.confine import OpenSandbox, can_log_in, open_sandbox
from kandev_trio.session import approvals, fallback, folder
from kandev_trio.support.demo import demo_agent
from kandev_trio.workspace.git import on_thread


def sandbox_of(boot: Boot, session: LiveSession, env: Mapping[str, str] | None = None) -> Sandbox:
    """The sandbox of the session's setup, checks and hooks. `env` replaces its client's."""
    record = session.state.record
    env = boot.environment_of(session) if env is None else env
    worktree, own = folder.worktree_of(record), folder_for(boot, record)
    agent = Agent(name=record.agent, command=())
    with suppress(InvalidRequest):  # It may have left `config.toml`. Git's work needs none.
        agent = boot.config_file.agent_of(record)
    return Sandbox(
        folder=str(own),
        work=str(own / "worktrees" / Path(worktree.path).name),
        readable=(str(own / "repositories"),),
        our_home=str(boot.options.home.path),
        # From a linked worktree, the second is the person's main checkout.
        checkout=(worktree.repository, worktree.git_dir.removesuffix("/.git")),
        agent=agent,
        env=sendable_environment(os.environ) if env is None else env,
        config=boot.config_file.latest().sandbox,
        rules=host_rules(boot, record.settings),
    )


def open_for(
    boot: Boot, session: LiveSession, box: Sandbox
) -> AbstractAsyncContextManager[OpenSandbox]:
    """Open a sandbox in this process. The session is told of each host that it refuses."""
    return open_sandbox(
        box,
        on_blocked=lambda blocked: session.apply(approvals.host_blocked, blocked),
        new_rules=lambda: host_rules(boot, session.state.record.settings),
    )


def for_agent(boot: Boot, box: Sandbox, tool_servers: Mapping[str, McpServer]) -> Sandbox:
    """The agent's own view. A host program's tools are reached through their socket."""
    agent = box.agent
    if needs_of(agent).login_file:
        login = boot.spell("agents", "--login", agent.name)
        agent = evolve(
            agent, login=f"A sandbox needs an API key, or a login of its own: `{login}`."
        )
    if agent.is_builtin:  # It keeps its conversations in our home, which it cannot see.
        agent = evolve(agent, command=demo_agent(Path(box.home)).command)
    sockets = (server.args[-1] for server in tool_servers.values())
    return evolve(box, agent=agent, is_for_agent=True, readable=(*box.readable, *sockets))


def for_trial(boot: Boot, agent: Agent, env: Mapping[str, str] | None, name: str) -> Sandbox:
    """A sandbox in which to try an agent, with no session. Whoever starts it deletes its folder."""
    own = boot.options.home.sandboxes / name
    box = Sandbox(
        folder=str(own),
        work=str(own / "work"),
        our_home=str(boot.options.home.path),
        agent=agent,
        env=sendable_environment(os.environ) if env is None else env,
        config=boot.config_file.latest().sandbox,
        rules=host_rules(boot, Settings()),
    )
    return for_agent(boot, box, {})


async def check_can_start(boot: Boot, record: SessionRecord, env: Mapping[str, str] | None) -> None:
    """Refuse now what would fail only when nobody watches. Raises InvalidRequest."""
    agents = [boot.config_file.agent_of(record)]
    if name := fallback.agent_for(record, boot.options.config):
        with suppress(InvalidRequest):  # It may have left `config.toml`.
            agents.append(boot.config_file.agent(name))
    for box in (for_trial(boot, agent, env, record.id) for agent in agents):
        if not await on_thread(can_log_in, box):
            raise InvalidRequest(f"{box.agent.name} has no key and no login. {box.agent.login}")


def host_rules(boot: Boot, settings: Settings) -> HostRules:
    return HostRules(
        allow=policy.host_patterns(settings, boot.options.config, allow=True),
        deny=policy.host_patterns(settings, boot.options.config, allow=False),
        own_ports=boot.own_ports,
    )


def tell_rules(boot: Boot, session: LiveSession) -> None:
    """The session's rules, or our ports, may have changed. Its running processes go by them now."""
    if session.state.record.settings.sandbox:
        for execution in session.executions:
            execution.set_host_rules(host_rules(boot, session.state.record.settings))


def still_blocked(boot: Boot, record: SessionRecord) -> tuple[BlockedHost, ...]:
    """The hosts that were refused, but for those that a rule has named since."""
    rules = host_rules(boot, record.settings)
    is_open = partial(hosts.reach_of, rules=rules, provider=(), any_public=False)
    still = (each for each in record.blocked_hosts if is_open(each.host) is not hosts.Reach.ANY)
    # A deny rule may have come since, which no allow rule outranks.
    return tuple(hosts.blocked(each.host, rules) if each.rule else each for each in still)


def folder_for(boot: Boot, record: SessionRecord) -> Path:
    return boot.options.home.sandboxes / record.id
