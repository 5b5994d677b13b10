"""One agent process or command, as the backend sees it: one link to a runtime."""

import logging
import os
import secrets
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Protocol, TypeVar

import trio
from trio.lowlevel import enable_ki_protection
from trio_websocket import ConnectionClosed, WebSocketConnection

from kandev_trio.backend.runtime.runtime import AgentRuntime
from kandev_trio.backend.shutdown import AGENTS, Shutdown
from kandev_trio.model import link
from kandev_trio.model.agents import Agent
from kandev_trio.model.link import Fault, Phase
from kandev_trio.model.records import SessionRecord
from kandev_trio.model.requests import sendable_environment
from kandev_trio.model.values import evolve
from kandev_trio.support import wire
from kandev_trio.support.tasks import BulkLane, Outbox, background

log = logging.getLogger(__name__)

T = TypeVar("T")


class Listener(Protocol):
    """Whoever an execution reports to."""

    async def ready_for_frame(self) -> None:
        """Return when it can take more. Until then the agent waits, and no other does."""

    def on_frame(self, items: Sequence[link.Message | link.Encoded], size: int) -> None:
        """An exception here ends the execution, with an internal fault."""

    def on_gone(self, fault: Fault | None, shutting_down: bool) -> None:
        """Called once. `shutting_down` is the flag as it stood when the end was observed."""


class _LinkLost(Exception):
    """So that an OSError from anywhere else is not taken for the link's."""


class Execution:
    """The agent lives as long as `run`, and nothing of it is left when `gone` is set."""

    def __init__(
        self, execution_id: str, runtime: AgentRuntime, shutdown: Shutdown, lane: BulkLane
    ) -> None:
        self.id = execution_id
        self.gone = trio.Event()
        self._runtime = runtime
        self._shutdown = shutdown
        self._lane = lane
        self._commands: Outbox[bytes] = Outbox()
        self._abort_fault: Fault | None = None
        self._listening = trio.CancelScope()
        # Shielded: it must outlive the shutdown scope, to carry the agent's last output.
        self._life = trio.CancelScope(shield=True)

    def send(self, command: link.Message) -> None:
        self._commands.put(link.to_line(command))

    def abort(self, fault: Fault | None) -> None:
        """Hear no more from the agent, and kill it. It is then gone, with this fault."""
        self._abort_fault = self._abort_fault or fault
        self._listening.cancel()

    async def stop_for_shutdown(self) -> None:
        """Step 3 of shutdown."""
        # The remainder is for SIGKILL, the sweep and the report.
        self.send(link.Stop(patience=0.8 * self._shutdown.seconds_until(AGENTS)))
        try:
            with self._shutdown.until(AGENTS):
                await self.gone.wait()
        finally:
            self.abandon()

    def abandon(self) -> None:
        """In a shutdown: wait for it no longer. What is left of it goes with agentctl."""
        self._life.cancel()

    @enable_ki_protection
    async def run(self, listener: Listener) -> None:
        """Report all that the agent does, and then that it is gone."""
        fault, shutting_down = None, True  # If `_life` is cancelled, which only a shutdown does.
        with self._life:
            report, lost = await self._listen(listener)
            observed_in_shutdown = self._shutdown.begun
            fault = self._abort_fault or (report.fault if report else None)
            if not (report or observed_in_shutdown):
                fault = await self._clean_up(fault, lost)
            shutting_down = observed_in_shutdown
        self.gone.set()
        listener.on_gone(fault, shutting_down)

    async def _listen(self, listener: Listener) -> tuple[link.Gone | None, _LinkLost | None]:
        """Return agentctl's last message, or why the link was lost, or neither if we aborted."""
        with self._listening:
            try:
                async with AsyncExitStack() as stack:
                    socket = await _on_link(stack.enter_async_context(self._runtime.dial()))
                    return await self._converse(socket, listener), None
            except _LinkLost as lost:
                return None, lost
            except Exception as bug:
                log.exception("internal error in execution %s", self.id)
                self.abort(link.internal_fault(bug))
        return None, None

    async def _converse(self, socket: WebSocketConnection, listener: Listener) -> link.Gone:
        async with background() as nursery:
            nursery.start_soon(wire.send_lines, socket, self._commands)
            while True:
                await listener.ready_for_frame()
                frame = await _on_link(socket.get_message())
                assert isinstance(frame, bytes)
                await self._lane.take_turn(len(frame))
                items = list(link.read_frame(frame))
                listener.on_frame(items, len(frame))
                if isinstance(last := items[-1], link.Gone):
                    return last

    async def _clean_up(self, fault: Fault | None, lost: _LinkLost | None) -> Fault | None:
        """agentctl did not report the end. Sweep in its place, and return the cause."""
        try:
            if lost and not fault:
                fault = Fault(phase=Phase.LINK, message=str(lost))
                if not await self._runtime.is_alive():
                    fault = Fault(phase=Phase.RUNTIME, message="the agent runtime stopped")
            await self._runtime.sweep(self.id)
        except Exception:  # agentctl sweeps too, when its link closes.
            log.exception("internal error after execution %s", self.id)
        return fault


async def _on_link(operation: Awaitable[T]) -> T:
    try:
        return await operation
    except ConnectionClosed:
        raise _LinkLost("the connection to the agent was lost") from None
    except OSError as error:
        raise _LinkLost(f"cannot connect to the agent runtime: {error}") from None


class Executions:
    """Makes the executions of one runtime."""

    def __init__(self, runtime: AgentRuntime, shutdown: Shutdown, start_timeout: float) -> None:
        self.runtime = runtime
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
        """An execution that starts the agent once it is run. Without `env`, it gets our own."""
        execution = self._new()
        start = link.Start(
            command=agent.command,
            cwd=cwd,
            env=_environment(agent, env),
            tag=self.runtime.tag_of(execution.id),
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
        execution = self._new()
        tag, env = self.runtime.tag_of(execution.id), _environment(agent, env)
        execution.send(link.Run(command=command, cwd=cwd, env=env, tag=tag, timeout=seconds))
        return execution

    def _new(self) -> Execution:
        return Execution(f"x_{secrets.token_hex(6)}", self.runtime, self._shutdown, self._lane)


def _environment(agent: Agent, env: Mapping[str, str] | None) -> dict[str, str]:
    return agent.environment(sendable_environment(os.environ) if env is None else env)
