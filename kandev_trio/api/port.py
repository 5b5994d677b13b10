"""What the public handles and the commands need of a supervisor, in this process or another."""

from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from kandev_trio.protocol.info import Runtime, SessionInfo, TurnInfo
from kandev_trio.protocol.requests import Request
from kandev_trio.protocol.values import Json
from kandev_trio.support.ending import Ending
from kandev_trio.support.tasks import Changes

R = TypeVar("R")


class Feed(Protocol):
    """A cursor in one session's journal. It needs no closing."""

    async def next_page(self) -> list[Json]:
        """Wait for more events. An empty page means that the supervisor has stopped."""


class Port(Protocol):
    """A supervisor as its clients use it: `LocalPort` calls one, and `RemotePort` dials one."""

    @property
    def changes(self) -> Changes:
        """Notified when the runtime or the connection changes, and when the port closes."""

    async def session_changed(self, session_id: str) -> None:
        """Wait until `latest` may have changed for this session, or the port has closed."""

    @property
    def runtime(self) -> Runtime:
        """Whether agents can run, as last heard."""

    @property
    def is_shutting_down(self) -> bool:
        """New prompts are refused."""

    @property
    def is_away(self) -> bool:
        """The daemon has left and kept its turns. Requests wait for the next one."""

    @property
    def is_closed(self) -> bool:
        """The supervisor has stopped or is out of reach for good, so nothing more will change."""

    async def call(self, request: Request[R]) -> R:
        """Have a request performed, and return its answer or raise its `KandevError`."""

    def latest(self, session_id: str) -> SessionInfo | None:
        """A session that an answer has described, as it stands now. None once it is removed."""

    def follow(self, turn: TurnInfo, *, text: bool) -> Ending:
        """Watch for a turn's end, and with `text` collect what the agent says in it.

        Call it straight after the request that queued the turn, before any of that can be missed.
        """

    async def follow_chain(self, turn: TurnInfo) -> Ending:
        """Watch for the end of the turn's last follow-up, and for the chain's answer."""

    def feed(self, session_id: str, after: int) -> Feed:
        """Read the session's events whose `seq` is above `after`: stored ones, then live."""

    def start_soon(self, task: Callable[[], Awaitable[None]]) -> None:
        """Run a task until the port closes."""
