"""One agent process, as the backend sees it: one WebSocket to agentctl."""

import os
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Protocol

import trio
from trio_websocket import ConnectionClosed, WebSocketConnection

from kandev_trio.backend.agents import Agent
from kandev_trio.backend.services import Services
from kandev_trio.backend.shutdown import AGENTS
from kandev_trio.backend.storage.journal import Encoded
from kandev_trio.model import link
from kandev_trio.model.link import Fault, Phase
from kandev_trio.model.outcome import BACKEND_SHUTDOWN
from kandev_trio.model.records import SessionRecord
from kandev_trio.model.requests import sendable_environment
from kandev_trio.support import wire
from kandev_trio.support.sweep import sweep
from kandev_trio.support.tasks import Outbox, background

STOP_PATIENCE_SECONDS = 2.0
_SWEEP_SECONDS = 1.0
# How long the launcher may take to confirm that a lost link was agentctl's death.
_OUTAGE_SECONDS = 2.0


class Listener(Protocol):
    def on_frame(self, items: Iterable[link.Message | Encoded]) -> None: ...

    def on_gone(self, fault: Fault | None, shutting_down: bool) -> None:
        """Called once. `shutting_down` is the flag as it stood when the end was observed."""


class Execution:
    def __init__(
        self,
        services: Services,
        agent: Agent,
        session: SessionRecord,
        env: Mapping[str, str] | None,
        listener: Listener,
    ) -> None:
        self.id = f"x_{secrets.token_hex(6)}"
        self.agent = agent
        self.environment = "daemon" if env is None else "client"
        self.resumed = session.conversation_id is not None
        self.ready: link.Ready | None = None
        self.stop_reason: str | None = None
        """Set once we want it stopped. It gets no further turn."""
        self.gone = trio.Event()
        self._services = services
        self._listener = listener
        self._tag = f"{services.boot_tag}/{self.id}"
        self._commands: Outbox[bytes] = Outbox()
        # Shielded: it must outlive the shutdown scope, to carry the agent's last output.
        self._life = trio.CancelScope(shield=True)
        start = link.Start(
            command=agent.command,
            cwd=session.cwd,
            env=agent.environment(sendable_environment(os.environ) if env is None else env),
            tag=self._tag,
            timeout=services.config.start_timeout,
            conversation_id=session.conversation_id,
            model=session.model,
            mode=session.mode,
            asking_mode=agent.asking_mode,
            mcp_servers=session.mcp_servers,
        )
        self.send(start)

    def send(self, command: link.Message) -> None:
        self._commands.put(link.to_line(command))

    def retire(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason

    async def stop(self, patience: float = STOP_PATIENCE_SECONDS) -> None:
        self.send(link.Stop(patience=patience))
        with trio.move_on_after(patience + _SWEEP_SECONDS + _OUTAGE_SECONDS):
            await self.gone.wait()
        self._life.cancel()
        await self.gone.wait()

    async def stop_for_shutdown(self) -> None:
        shutdown = self._services.shutdown
        self.retire(BACKEND_SHUTDOWN)
        # The remainder is for SIGKILL, the sweep and the report.
        self.send(link.Stop(patience=0.8 * shutdown.seconds_until(AGENTS)))
        with shutdown.until(AGENTS):
            await self.gone.wait()
        self._life.cancel()

    async def run(self) -> None:
        shutdown = self._services.shutdown
        report = None
        try:
            with self._life:
                with suppress(OSError, ConnectionClosed):
                    async with self._services.launcher.dial_agent() as socket:
                        report = await self._converse(socket)
                if report is None and not shutdown.begun:
                    self._end(await self._explain_lost_link(), shutting_down=False)
            if not self.gone.is_set() and not shutdown.begun:
                await sweep(self._tag)
        except Exception as bug:
            shutdown.fail(bug)
        finally:
            self._end(None, shutdown.begun)

    async def _converse(self, socket: WebSocketConnection) -> link.Gone:
        async with background() as nursery:
            nursery.start_soon(wire.send_lines, socket, self._commands)
            while True:
                frame = await socket.get_message()
                assert isinstance(frame, bytes)
                await self._services.bulk_lane.take_turn(len(frame))
                items = list(link.read_frame(frame))
                self._listener.on_frame(items)
                if isinstance(last := items[-1], link.Gone):
                    self._end(last.fault, self._services.shutdown.begun)
                    return last

    async def _explain_lost_link(self) -> Fault:
        with trio.move_on_after(_OUTAGE_SECONDS):
            await self._services.availability.lost()
            return Fault(phase=Phase.RUNTIME, message="the agent runtime stopped")
        await sweep(self._tag)
        return Fault(phase=Phase.LINK, message="the connection to the agent was lost")

    def _end(self, fault: Fault | None, shutting_down: bool) -> None:
        if not self.gone.is_set():
            self.gone.set()
            self._listener.on_gone(fault, shutting_down)
