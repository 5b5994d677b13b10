"""The port of a supervisor that runs in this process."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import trio

from kandev_trio.backend import actions
from kandev_trio.backend.actions.sessions import offer_tools
from kandev_trio.backend.boot import Boot
from kandev_trio.backend.subscriptions import Cursor
from kandev_trio.protocol import codec
from kandev_trio.protocol.info import Runtime, SessionInfo, TurnInfo
from kandev_trio.protocol.requests import Request
from kandev_trio.support.ending import Ending

R = TypeVar("R")


class LocalPort:
    """A `Port` that calls the backend directly."""

    is_away = False

    def __init__(self, boot: Boot) -> None:
        self.changes = boot.subscriptions.changes
        self.shutdown = boot.shutdown
        self._boot = boot
        self._subscriptions = boot.subscriptions
        self.offer_tools = partial(offer_tools, boot)

    @property
    def runtime(self) -> Runtime:
        return self._subscriptions.runtime

    @property
    def is_shutting_down(self) -> bool:
        return self.shutdown.begun

    @property
    def is_closed(self) -> bool:
        return self._subscriptions.closed.is_set()

    async def call(self, request: Request[R]) -> R:
        await trio.lowlevel.checkpoint()
        codec.encode_request(request)  # The same checks as a request that travels.
        return await actions.perform(self._boot, request)

    async def session_changed(self, session_id: str) -> None:
        await self._subscriptions.session_changed(session_id)

    def latest(self, session_id: str) -> SessionInfo | None:
        return self._subscriptions.latest(session_id)

    def follow(self, turn: TurnInfo, *, text: bool) -> Ending:
        return self._subscriptions.ending(turn, text=text)

    def feed(self, session_id: str, after: int) -> Cursor:
        return self._subscriptions.cursor(session_id, after)

    def start_soon(self, task: Callable[[], Awaitable[None]]) -> None:
        self._boot.tasks.start_soon(task)
