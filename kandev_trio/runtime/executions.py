"""Makes executions: new ones from an order to start, and those of an earlier boot from a count."""

import os
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from kandev_trio.protocol import link
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.mcp import McpServer
from kandev_trio.protocol.packets import START_NUMBER, Command
from kandev_trio.protocol.records import SessionRecord
from kandev_trio.protocol.requests import sendable_environment
from kandev_trio.protocol.values import evolve
from kandev_trio.runtime.execution import Execution
from kandev_trio.runtime.runtime import Runtime
from kandev_trio.support.shutdown import Shutdown
from kandev_trio.support.tasks import BulkLane


@attrs.frozen
class Launch:
    """How an agent is started, and where. Without its client's `env`, it gets our own."""

    agent: Agent
    env: Mapping[str, str] | None = attrs.field(repr=False)
    servers: Mapping[str, McpServer] = attrs.field(factory=dict)
    """Those that offer a host program's tools."""
    runtime: Runtime | None = None
    """A machine's. There it gets only the variables in `pass_env`."""
    pass_env: Sequence[str] = ()

    @property
    def whose_environment(self) -> str:
        if self.runtime and not self.pass_env:
            return "machine"
        return "daemon" if self.env is None else "client"

    def environment(self) -> dict[str, Any]:
        """The fields of a `Start` or a `Run` that say so."""
        if self.runtime:
            return {"env": passed_on(self.pass_env, self.env), "agent": self.agent}
        given = sendable_environment(os.environ) if self.env is None else self.env
        return {"env": self.agent.environment(given)}


class Executions:
    """A new one starts when it is run, and not before its session has stored that it will."""

    def __init__(self, local: Runtime, shutdown: Shutdown, start_timeout: float) -> None:
        self._local = local
        self._shutdown = shutdown
        self._start_timeout = start_timeout
        self._lane = BulkLane()

    def prepare(self, launch: Launch, cwd: str, session: SessionRecord | None = None) -> Execution:
        """An execution of the agent. Without a session, it is for a check of the agent."""
        execution, agent = self._new(launch, session), launch.agent
        start = link.Start(
            command=agent.command,
            cwd=cwd,
            **launch.environment(),
            tag=execution.tag,
            timeout=self._start_timeout,
            auth_method=agent.auth_method,
            asking_mode=agent.asking_mode,
            awaits_login=session is None,
        )
        if session:
            start = evolve(
                start,
                conversation_id=session.conversation_id,
                agent_options=session.agent_options,
                model=session.model,
                mode=session.mode,
                mcp_servers={**session.mcp_servers, **launch.servers},
                instructions=session.instructions,
            )
        execution.send(start)
        return execution

    def prepare_command(
        self, launch: Launch, command: str, seconds: float, session: SessionRecord
    ) -> Execution:
        """An execution that runs a shell command as the agent would, for at most so long."""
        execution = self._new(launch, session)
        run = link.Run(
            command=command,
            cwd=session.works_in,
            **launch.environment(),
            tag=execution.tag,
            timeout=seconds,
        )
        execution.send(run)
        return execution

    def adopt(
        self,
        execution_id: str,
        runtime: Runtime,
        session_id: str,
        frames: int = 0,
        commands: int = START_NUMBER,
        unconfirmed: Sequence[Command] = (),
    ) -> Execution:
        """One that an earlier boot started."""
        execution = Execution(
            *(execution_id, runtime, self._shutdown, self._lane),
            session_id=session_id,
            frames=frames,
            commands=commands,
            unconfirmed=unconfirmed,
        )
        runtime.add(execution_id, execution)
        return execution

    def _new(self, launch: Launch, session: SessionRecord | None) -> Execution:
        return Execution(
            *(f"x_{secrets.token_hex(6)}", launch.runtime or self._local),
            *(self._shutdown, self._lane),
            session_id=session.id if session else "",
        )


def passed_on(names: Sequence[str], env: Mapping[str, str] | None) -> dict[str, str]:
    """What a machine with this `pass_env` gets of a client's environment, or else of ours."""
    given = sendable_environment(os.environ) if env is None else env
    return {name: given[name] for name in names if name in given}
