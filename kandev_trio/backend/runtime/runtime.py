"""What an execution needs of a runtime, whichever way its agentctl is reached."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from trio_websocket import WebSocketConnection


class AgentRuntime(Protocol):
    """One agentctl, and the way to reach it."""

    @property
    def is_available(self) -> bool:
        """Whether it takes new agents."""

    def tag_of(self, execution_id: str) -> str:
        """The tag that marks this execution's processes."""

    def dial(self) -> AbstractAsyncContextManager[WebSocketConnection]:
        """Open a link for one agent, or raise OSError."""

    async def is_alive(self) -> bool:
        """Find out whether agentctl has outlived whatever has just happened."""

    async def sweep(self, execution_id: str) -> None:
        """End all that is left of an execution whose end agentctl did not report."""
