"""The one way in for a request, from the library and from the gateway alike."""

import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import KandevError, Unsupported
from kandev_trio.storage.store import Store

log = logging.getLogger(__name__)

R = TypeVar("R")
Action = Callable[[Any], Any]
"""Takes a request, and returns its answer or something to await for it."""


class Actions:
    """Performs each kind of request with the function that `table` has for it."""

    def __init__(self, table: Mapping[type, Action], store: Store) -> None:
        self.last_used = trio.current_time()
        self._table = table
        self._store = store

    async def committed(self) -> None:
        """Wait until all that was done is stored. If it is, this is no checkpoint."""
        await self._store.committed()

    @enable_ki_protection
    async def perform(self, request: r.Request[R]) -> R:
        """Raises only KandevError: a bug in one request is that request's failure."""
        self.last_used = trio.current_time()
        action = self._table.get(type(request))
        if action is None:
            raise Unsupported(f"{request.action} is not available here: it needs a daemon")
        try:
            if r.Nature.WRITES_NOTHING not in request.nature:
                # A change begins from all that is stored, and a lock piles up no more of them.
                await self._store.committed()
            outcome = action(request)
            answer: R = await outcome if inspect.isawaitable(outcome) else outcome
        except KandevError:
            raise
        except Exception as bug:
            log.exception("internal error in %s", request.action)
            raise KandevError(f"internal error: {bug!r}") from bug
        return answer
