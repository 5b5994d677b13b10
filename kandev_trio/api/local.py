"""The port of a supervisor that runs in this process."""

from functools import partial
from typing import TypeVar

import trio

from kandev_trio.backend import actions
from kandev_trio.backend.actions.sessions import offer_tools
from kandev_trio.backend.boot import Boot
from kandev_trio.backend.recovery import resume_if_equipped
from kandev_trio.backend.results import follow_chain
from kandev_trio.backend.subscriptions import Cursor
from kandev_trio.protocol import codec
from kandev_trio.protocol.errors import KandevError, as_documented
from kandev_trio.protocol.info import Runtime
from kandev_trio.protocol.requests import Request

R = TypeVar("R")


class LocalPort:
    """A `Port` that calls the backend directly."""

    is_away = False

    def __init__(self, boot: Boot) -> None:
        self.changes = boot.subscriptions.changes
        self.shutdown = boot.shutdown
        self.session_changed = boot.subscriptions.session_changed
        self.latest = boot.subscriptions.latest
        self.follow = boot.subscriptions.ending
        self.follow_chain = partial(follow_chain, boot)
        self.start_soon = boot.tasks.start_soon
        self.offer_tools = partial(offer_tools, boot)
        self.resume_if_equipped = partial(resume_if_equipped, boot)
        self._boot = boot

    @property
    def runtime(self) -> Runtime:
        return self._boot.subscriptions.runtime

    @property
    def is_shutting_down(self) -> bool:
        return self.shutdown.begun

    @property
    def is_closed(self) -> bool:
        return self._boot.subscriptions.closed.is_set()

    async def call(self, request: Request[R]) -> R:
        await trio.lowlevel.checkpoint()
        codec.encode_request(request)  # The same checks as a request that travels.
        try:
            return await actions.perform(self._boot, request)
        except KandevError as error:
            raise as_documented(error) from error.__cause__

    def feed(self, session_id: str, after: int) -> Cursor:
        return self._boot.subscriptions.cursor(session_id, after)
