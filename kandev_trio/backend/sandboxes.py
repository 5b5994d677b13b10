"""A session's sandbox, as the backend describes, opens and removes it."""

import os
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from pathlib import Path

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
from kandev_trio.protocol.values import evolve
from kandev_trio.sandbox import hosts
from kandev_trio.sandbox.confine import Inside, open_sandbox
from kandev_trio.session import approvals, folder
from kandev_trio.support.demo import demo_agent
from kandev_trio.workspace import links
from kandev_trio.workspace.git import on_thread


def sandbox_of(boot: Boot, session: LiveSession, env: Mapping[str, str] | None = None) -> Sandbox:
    """The sandbox of the session's set-up, checks and hooks. `env` replaces its client's."""
    record = session.state.record
    worktree, own = folder.worktree_of(record), folder_for(boot, record)
    agent = Agent(name=record.agent, command=())
    with suppress(InvalidRequest):  # It may have left `config.toml`. Git's work needs none.
        agent = boot.config_file.agent_of(record)
    env = boot.environment_of(session) if env is None else env
    return Sandbox(
        folder=str(own),
        work=str(own / "worktrees" / Path(worktree.path).name),
        readable=(str(own / "repositories"),),
        our_home=str(boot.options.home.path),
        checkout=(worktree.repository, worktree.git_dir),
        agent=agent,
        env=sendable_environment(os.environ) if env is None else env,
        config=boot.config_file.latest().sandbox,
        rules=host_rules(boot, record),
    )


def open_for(boot: Boot, session: LiveSession, box: Sandbox) -> AbstractAsyncContextManager[Inside]:
    """Open a sandbox in this process. The session is told of each host that it refuses."""
    return open_sandbox(
        box,
        on_blocked=lambda blocked: session.apply(approvals.host_blocked, blocked),
        new_rules=lambda: host_rules(boot, session.state.record),
    )


def for_agent(box: Sandbox, tool_servers: Mapping[str, McpServer]) -> Sandbox:
    """The agent's own view. A host program's tools are reached through their socket."""
    agent = box.agent
    if agent.is_builtin:  # It keeps its conversations in our home, which it cannot see.
        agent = evolve(agent, command=demo_agent(Path(box.home)).command)
    sockets = (server.args[-1] for server in tool_servers.values())
    return evolve(box, agent=agent, is_for_agent=True, readable=(*box.readable, *sockets))


def host_rules(boot: Boot, record: SessionRecord) -> HostRules:
    return HostRules(
        allow=policy.host_patterns(record, boot.options.config, allow=True),
        deny=policy.host_patterns(record, boot.options.config, allow=False),
        own_ports=boot.own_ports,
    )


def tell_rules(boot: Boot, session: LiveSession) -> None:
    """The session's rules, or our ports, may have changed. Its running processes go by them now."""
    if session.state.record.settings.sandbox:
        for execution in session.executions:
            execution.set_host_rules(host_rules(boot, session.state.record))


def still_blocked(boot: Boot, record: SessionRecord) -> tuple[BlockedHost, ...]:
    """The hosts that were refused, but for those that a rule has named since."""
    rules = host_rules(boot, record)
    is_open = partial(hosts.reach_of, rules=rules, provider=(), any_public=False)
    return tuple(each for each in record.blocked_hosts if is_open(each.host) is not hosts.Reach.ANY)


def folder_for(boot: Boot, record: SessionRecord) -> Path:
    return boot.options.home.sandboxes / record.id


async def remove(boot: Boot, record: SessionRecord) -> None:
    """Delete all that the session's sandbox has kept. Raises InvalidRequest."""
    await on_thread(links.delete, folder_for(boot, record))
