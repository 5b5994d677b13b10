"""Makes executions: new ones from an order to start, and those of an earlier boot from a count."""

import os
import secrets
from collections.abc import Mapping, Sequence

from kandev_trio.backend.runtime.execution import Execution
from kandev_trio.backend.runtime.runtime import Runtime
from kandev_trio.backend.shutdown import Shutdown
from kandev_trio.model import link
from kandev_trio.model.agents import Agent
from kandev_trio.model.attaching import START_NUMBER, Command
from kandev_trio.model.records import SessionRecord
from kandev_trio.model.requests import sendable_environment
from kandev_trio.model.values import evolve
from kandev_trio.support.tasks import BulkLane


class Executions:
    """A new one starts when it is run, and not before its session has stored that it will."""

    def __init__(self, local: Runtime, shutdown: Shutdown, start_timeout: float) -> None:
        self._local = local
        self._shutdown = shutdown
        self._start_timeout = start_timeout
        self._lane = BulkLane()

    def prepare(
        self,
        agent: Agent,
        cwd: str,
        env: Mapping[str, str] | None,
        session: SessionRecord | None = None,
    ) -> Execution:
        """An execution of the agent. Without `env`, it gets our own."""
        execution = self._new()
        start = link.Start(
            command=agent.command,
            cwd=cwd,
            env=_environment(agent, env),
            tag=execution.tag,
            timeout=self._start_timeout,
            auth_method=agent.auth_method,
            asking_mode=agent.asking_mode,
        )
        if session:
            start = evolve(
                start,
                conversation_id=session.conversation_id,
                agent_options=session.agent_options,
                model=session.model,
                mode=session.mode,
                mcp_servers=session.mcp_servers,
            )
        execution.send(start)
        return execution

    def prepare_command(
        self, command: str, seconds: float, agent: Agent, cwd: str, env: Mapping[str, str] | None
    ) -> Execution:
        """An execution that runs a shell command as the agent would, for at most so long."""
        execution, env = self._new(), _environment(agent, env)
        execution.send(
            link.Run(command=command, cwd=cwd, env=env, tag=execution.tag, timeout=seconds)
        )
        return execution

    def adopt(
        self,
        execution_id: str,
        runtime: Runtime,
        frames: int = 0,
        commands: int = START_NUMBER,
        unconfirmed: Sequence[Command] = (),
    ) -> Execution:
        """One that an earlier boot started."""
        execution = Execution(
            *(execution_id, runtime, self._shutdown, self._lane),
            frames=frames,
            commands=commands,
            unconfirmed=unconfirmed,
        )
        runtime.add(execution_id, execution)
        return execution

    def _new(self) -> Execution:
        return Execution(f"x_{secrets.token_hex(6)}", self._local, self._shutdown, self._lane)


def _environment(agent: Agent, env: Mapping[str, str] | None) -> dict[str, str]:
    return agent.environment(sendable_environment(os.environ) if env is None else env)
