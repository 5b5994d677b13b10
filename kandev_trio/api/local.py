"""The port of a supervisor that runs in this process."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import orjson
import trio

from kandev_trio.api.port import Ending
from kandev_trio.backend.actions.dispatch import perform
from kandev_trio.backend.boot import Boot
from kandev_trio.backend.storage.journal import Body
from kandev_trio.model import codec
from kandev_trio.model.info import Runtime, SessionInfo, TurnInfo
from kandev_trio.model.requests import Request
from kandev_trio.model.values import Json

R = TypeVar("R")


class Cursor:
    """Replay and live are one code path: read a page, or wait for the next commit."""

    def __init__(self, boot: Boot, session_id: str, after: int) -> None:
        self._boot = boot
        self._journal = boot.session(session_id).ledger.journal
        self._after = after

    async def next_encoded(self) -> Sequence[Body]:
        await trio.lowlevel.checkpoint()
        while not (page := self._journal.page(self._after)):
            self._boot.services.store.check()
            if self._boot.finished.is_set():
                break
            await self._journal.grew.wait()
        self._after += len(page)
        return page

    async def next_page(self) -> list[Json]:
        return [orjson.loads(body) for body in await self.next_encoded()]


class LocalPort:
    def __init__(self, boot: Boot) -> None:
        self.boot = boot
        self.changes = boot.changes

    @property
    def runtime(self) -> Runtime:
        return self.boot.services.availability.runtime

    @property
    def is_shutting_down(self) -> bool:
        return self.boot.shutdown.begun

    @property
    def is_closed(self) -> bool:
        return self.boot.finished.is_set()

    async def call(self, request: Request[R]) -> R:
        await trio.lowlevel.checkpoint()
        codec.encode_request(request)  # The same checks as a request that travels.
        return await perform(self.boot, request)

    def latest(self, session_id: str) -> SessionInfo | None:
        session = self.boot.sessions.get(session_id)
        return session.info if session else None

    def follow(self, turn: TurnInfo, *, text: bool) -> Ending:
        queue = self.boot.session(turn.session_id).queue
        (live,) = (each for each in queue if each.record.info.id == turn.id)
        live.keeps_text |= text
        return live.ending

    def feed(self, session_id: str, after: int) -> Cursor:
        return Cursor(self.boot, session_id, after)

    def start_soon(self, task: Callable[[], Awaitable[None]]) -> None:
        self.boot.start_soon(task)
