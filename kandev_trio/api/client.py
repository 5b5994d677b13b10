"""The client from which a Python program gets its sessions, in process or over a connection."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import trio

from kandev_trio.api.callbacks import OnPermission, serve_callback
from kandev_trio.api.connect import reach
from kandev_trio.api.port import Port
from kandev_trio.api.session import Session, make_request
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest, Unavailable, as_documented
from kandev_trio.protocol.info import Runtime, SessionInfo
from kandev_trio.protocol.mcp import check_name_is_free
from kandev_trio.protocol.settings import Permissions
from kandev_trio.support.home import Home, NoDaemon, StrPath

Tools = Sequence[Callable[..., Any]]

_POLL_SECONDS = 0.02


def require_trio(name: str) -> None:
    """Raise RuntimeError outside Trio, naming what to use in place of `kandev_trio.<name>`."""
    if not trio.lowlevel.in_trio_run():
        raise RuntimeError(
            f"kandev_trio.{name} is for Trio programs; use kandev_trio.aio.{name} on asyncio, "
            f"or kandev_trio.sync.{name} in a plain one"
        )


class Client:
    """Creates and finds the sessions of one home.

    `connect` gives you one; do not construct it. A `Supervisor` is a `Client` too, so the same
    code works with a daemon and in process.

    Every method raises `Unavailable` if the connection to the daemon is lost, and those that
    use the store raise `StoreError` if it fails.
    """

    def __init__(self, port: Port) -> None:
        self._port = port
        self._callbacks: dict[str, OnPermission] = {}
        """Each session's `on_permission`. While it has an entry, one task serves it."""

    @property
    def runtime(self) -> Runtime:
        """Whether agents can run: the state of agentctl, the process that runs them all."""
        return self._port.runtime

    @property
    def is_shutting_down(self) -> bool:
        """Whether shutdown has begun, so that new prompts are refused.

        A client of a daemon learns this only when its connection closes.
        """
        return self._port.is_shutting_down

    async def wait_runtime_unavailable(self) -> Runtime:
        """Wait until agentctl has died, and return the `Runtime` that says when and why.

        No agent can run after that. To recover, restart the daemon, or leave the `open_supervisor`
        block and open a new one.

        Raises:
            Unavailable: The supervisor stopped, or the connection ended, first.
        """
        await trio.lowlevel.checkpoint()
        await self._port.changes.until(lambda: not self.runtime.available or self._port.is_closed)
        if self.runtime.available:
            raise Unavailable("kandev-trio has stopped")
        return self.runtime

    async def create_session(
        self,
        *,
        agent: str | None = None,
        command: Sequence[StrPath] | None = None,
        cwd: StrPath = ".",
        name: str | None = None,
        on_permission: OnPermission | None = None,
        env: Mapping[str, str] | None = None,
        worktree: bool = False,
        base: str | None = None,
        into: str | None = None,
        setup: str | None = None,
        tools: Tools | None = None,
        machine: str | None = None,
        sandbox: bool = False,
        request_id: str | None = None,
        permissions: Permissions | None = None,
        model: str | None = None,
        mode: str | None = None,
        agent_options: Mapping[str, str] | None = None,
        mcp_servers: Mapping[str, Any] | None = None,
        instructions: str | None = None,
        retry_for: float | None = None,
        fallback: str | None = None,
        max_cost: float | None = None,
        max_tokens: int | None = None,
        max_plan: float | None = None,
        allow: Sequence[str] | None = None,
        deny: Sequence[str] | None = None,
        auto_merge: bool | None = None,
        squash: bool | None = None,
        protect: Sequence[str] | None = None,
    ) -> Session:
        """Create and store a session. Its first turn starts the agent.

        The keywords from `permissions` on are settings that can be changed later. `Session.update`
        explains each.

        Args:
            agent: The name of a preset such as `"claude"`, or of an agent in `config.toml`.
                With neither this nor `command`, the default agent is used.
            command: In place of `agent`, any ACP program, such as `["my-agent", "--acp"]`.
            cwd: The folder in which the agent works. It must exist. With `machine` and no
                `worktree` it is a folder there, which may begin with `~`, and which each turn
                looks for; a relative one means the same path as here.
            name: A name that no other session has. By default one is generated.
            on_permission: A function that gets each `PermissionRequested` that the policy leaves
                open, and returns an option's id, or None to cancel the request. If it raises or
                returns anything else, that is logged and the request is denied. It is cancelled
                if the request is settled in another way, or the supervisor stops. In a Trio
                program, one that waits must be async.
            env: The agent's whole environment, which is never stored. To add to yours, pass
                `os.environ | {...}`. The default is the supervisor's.
            worktree: Work in a new Git worktree and branch of the repository that holds `cwd`.
            base: The branch, tag or commit that the worktree starts from. The default is `HEAD`.
            into: The branch that the work is for, which is made if there is none. Without `base`,
                the worktree starts from it. The default is `base` if that is a local branch, and
                else the branch that is checked out.
            setup: A shell command to run in the new worktree before the agent starts. If it fails,
                so does the first turn, and `Session.resume` runs it again.
            tools: Your functions, sync or async, for this session's agent to call. Each needs
                type annotations, and a docstring that tells the agent when to use it. A sync one
                runs in a worker thread. An exception goes to the agent as an error. Their calls
                need no approval. They are never stored, and need a `Supervisor` and no `machine`.
            machine: The name of a machine in `config.toml`, where the agent then always runs. With
                `worktree`, the repository is sent there. The agent gets that machine's environment,
                and of `env` only what `pass_env` names. If it cannot be reached, the turn fails.
            sandbox: Confine the agent, `setup`, checks and git hooks, on Linux with bubblewrap. It
                implies `worktree`, and the default `permissions` is then `"allow"`, not `"ask"`.
            request_id: Your own name for this call. A repeat, also after a restart, gives the
                session that exists, with the `env`, `tools` and `on_permission` of the repeat.

        Raises:
            InvalidRequest: An argument is bad, the name is taken, or the worktree cannot be made.
            Unavailable: The supervisor is shutting down.
        """
        if isinstance(command, (str, bytes)):
            raise InvalidRequest("command must be a list, such as ['my-agent', '--acp']")
        if tools and machine is not None:
            raise InvalidRequest("tools need a local agent, so they do not go with machine")
        if tools:
            check_name_is_free(mcp_servers or ())
        is_in_remote_home = machine is not None and not worktree and str(cwd).startswith("~")
        request = make_request(
            r.CreateSession,
            "create_session",
            agent=agent,
            command=None if command is None else [os.fspath(word) for word in command],
            cwd=str(cwd if is_in_remote_home else Path(cwd).absolute()),
            name=name,
            env=env,
            worktree=worktree,
            base=base,
            into=into,
            setup=setup,
            machine=machine,
            sandbox=sandbox,
            request_id=request_id,
            permissions=permissions,
            model=model,
            mode=mode,
            agent_options=agent_options,
            mcp_servers=mcp_servers,
            instructions=instructions,
            retry_for=retry_for,
            fallback=fallback,
            max_cost=max_cost,
            max_tokens=max_tokens,
            max_plan=max_plan,
            allow=allow,
            deny=deny,
            auto_merge=auto_merge,
            squash=squash,
            protect=protect,
        )
        return await self._session(request, on_permission, tools)

    async def session(
        self,
        id_or_name: str,
        *,
        on_permission: OnPermission | None = None,
        env: Mapping[str, str] | None = None,
        tools: Tools | None = None,
    ) -> Session:
        """Return an existing session.

        Args:
            id_or_name: Its id or its name.
            on_permission: As for `create_session`; it also gets requests that wait already.
                It replaces this client's earlier callback for the session, which keeps only the
                requests that it has been given. With None, the earlier callback stays.
            env: As for `create_session`. An environment is never stored, so give it again after
                reopening; otherwise the agent gets the supervisor's, with an `AgentNotice`.
            tools: As for `create_session`. Give them again after reopening, too. They replace the
                earlier ones, from the next turn.

        Raises:
            NoSuchSession: No session has that id or name.
            Unavailable: `on_permission` or `env` was given while the supervisor is shutting down.
        """
        request: r.Request[SessionInfo]
        if env is None:
            request = make_request(r.GetSession, "session", session_id=id_or_name)
        else:
            request = make_request(r.UpdateSession, "session", session_id=id_or_name, env=env)
        return await self._session(request, on_permission, tools)

    async def sessions(self, *, all: bool = False, since: float | None = None) -> list[Session]:
        """Return the home's sessions, most recently active first.

        Args:
            all: Include archived ones.
            since: Only those that were active in the last so many seconds, archived or not.
        """
        request = make_request(r.ListSessions, "sessions", all=all, since=since)
        listed = await self._port.call(request)
        return [Session(self._port, info) for info in listed.sessions]

    async def agents(self) -> tuple[r.AgentInfo, ...]:
        """Return the presets and the agents of `config.toml`, and where each is installed."""
        return (await self._port.call(r.ListAgents())).agents

    async def check_agent(
        self, name: str, *, cwd: StrPath = ".", sandbox: bool = False
    ) -> r.AgentReport:
        """Start an agent as far as a new conversation, and return what it offers or its error.

        With `sandbox`, it starts inside one, in an empty folder.

        Raises:
            InvalidRequest: There is no such agent or folder.
        """
        folder = str(Path(cwd).absolute())
        request = make_request(r.CheckAgent, "check_agent", agent=name, cwd=folder, sandbox=sandbox)
        return await self._port.call(request)

    async def machines(self) -> tuple[r.MachineInfo, ...]:
        """Return the machines of `config.toml`, without reaching any."""
        return (await self._port.call(r.ListMachines())).machines

    async def check_machine(self, name: str) -> r.MachineReport:
        """Reach a machine, and return its version and its agents, or why it cannot be used.

        Raises:
            InvalidRequest: There is no such machine.
        """
        return await self._port.call(make_request(r.CheckMachine, "check_machine", machine=name))

    async def status(self) -> r.Status:
        """Return what `kandev-trio status` shows."""
        return await self._port.call(r.GetStatus())

    async def reload(self) -> r.Status:
        """Have the daemon load the installed code and `config.toml`, without stopping a turn.

        This client stays usable. It returns the new boot's status.

        Raises:
            InvalidRequest: The installed code or the configuration is refused.
            Unsupported: The supervisor is embedded, or runs with `--restart never`.
        """
        replaced = (await self._port.call(r.Reload())).replaces
        while (status := await self.status()).boot_id == replaced:  # noqa: ASYNC110
            await trio.sleep(_POLL_SECONDS)
        return status

    async def restart(self) -> None:
        """Have the daemon stop every turn and boot again. That ends this connection.

        Raises:
            InvalidRequest: `config.toml` is bad.
            Unsupported: The supervisor is embedded, or runs with `--restart never`.
        """
        await self._port.call(r.Restart())
        await self._port.changes.until(lambda: self._port.is_closed)

    async def shutdown(self) -> None:
        """Stop the supervisor, and return when its turns have been recorded as `stopped`."""
        await self._ask_to_shut_down()
        await self._port.changes.until(lambda: self._port.is_closed)

    async def _ask_to_shut_down(self) -> None:
        await self._port.call(r.ShutDown())

    async def _prepare_tools(self, tools: Tools) -> Callable[[str], Awaitable[None]]:
        """Check tools before anything is stored. Return a function that gives them to a session."""
        raise InvalidRequest(
            "tools need open_supervisor: a daemon's turns outlive this program and its functions"
        )

    def _on_equipped(self, session_id: str) -> None:
        """The session now has all that this call has given it."""

    async def _session(
        self,
        request: r.Request[SessionInfo],
        on_permission: OnPermission | None,
        tools: Tools | None,
    ) -> Session:
        """Get a session by `request`, and give it the program's functions, checking those first."""
        if on_permission is not None and not callable(on_permission):
            raise InvalidRequest("on_permission must be a function; for a policy, use permissions")
        give_tools = await self._prepare_tools(tools) if tools else None
        info = await self._port.call(request)
        if on_permission:
            if info.id not in self._callbacks:
                self._port.start_soon(partial(serve_callback, self._port, info.id, self._callbacks))
            self._callbacks[info.id] = on_permission
        if give_tools:
            await give_tools(info.id)
        if give_tools or getattr(request, "env", None) is not None:
            self._on_equipped(info.id)
        return Session(self._port, info)


@asynccontextmanager
async def connect(home: StrPath | None = None) -> AsyncIterator[Client]:
    """Connect to a running daemon, and give a `Client` for an `async with` block.

    It starts no daemon, but waits up to 30 seconds for one that is starting or restarting.
    Leaving the block closes the connection and cancels `on_permission` callbacks; turns go on.

    While a daemon reloads, or is away and keeps its turns, calls and waits pause and then continue
    with the next one. If it stops its turns, or none comes in time, they raise `Unavailable`.

    The daemon may be of another version. A call that needs what it lacks raises `InvalidRequest`.

    Args:
        home: The daemon's home folder. The default is `$KANDEV_TRIO_HOME`, or else
            `kandev-trio` in the user's data folder.

    Raises:
        Unavailable: No daemon runs there, it does not answer, or the supervisor that holds the
            home serves no API.
    """
    require_trio("connect")
    try:
        async with reach(Home(home), on_gap=lambda _: None) as daemon:
            yield Client(daemon.port)
    except NoDaemon as error:
        raise as_documented(error) from None
