"""Puts a session's waiting permission requests to someone who can answer them."""

import inspect
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.api.callbacks import only_exceptions
from kandev_trio.api.port import Port
from kandev_trio.protocol.errors import KandevError
from kandev_trio.protocol.events import PermissionRequested
from kandev_trio.protocol.outcome import By
from kandev_trio.protocol.requests import Respond

log = logging.getLogger(__name__)

Answer = Callable[[PermissionRequested], Awaitable[str | None]]
OnPermission = Callable[[PermissionRequested], Awaitable[str | None] | str | None]


class NobodyToAsk(Exception):
    """An `Answer` raises this to have the request denied, and recorded as denied by nobody."""


class PermissionCallbacks:
    """One client's `on_permission` callbacks, with one watcher task for each session."""

    def __init__(self, port: Port) -> None:
        self._port = port
        self._callbacks: dict[str, OnPermission] = {}

    def set(self, session_id: str, callback: OnPermission) -> None:
        """Put the session's requests to `callback`, except those that an earlier one has got."""
        if session_id not in self._callbacks:
            self._port.start_soon(partial(self._watch, session_id))
        self._callbacks[session_id] = callback

    @enable_ki_protection
    async def _watch(self, session_id: str) -> None:
        try:
            await watch_permissions(self._port, session_id, self._answer)
        finally:
            del self._callbacks[session_id]

    async def _answer(self, request: PermissionRequested) -> str | None:
        """Ask the session's current callback. If it fails in any way, the request is denied."""
        try:
            with only_exceptions():
                answer = self._callbacks[request.session_id](request)
                option_id = await answer if inspect.isawaitable(answer) else answer
            if option_id is None or option_id in (option.option_id for option in request.options):
                return option_id
            log.error("on_permission returned %r, which is not on offer; denying", option_id)
        except Exception:
            log.exception("on_permission failed; denying")
        raise NobodyToAsk


@enable_ki_protection
async def watch_permissions(
    port: Port, session_id: str, answer: Answer, turn_ids: frozenset[str] | None = None
) -> None:
    """Call `answer` once for each request, until the session is removed or the port closes.

    Each call has a task of its own, which is cancelled if its request is settled in another way.
    With `turn_ids`, the requests of other turns are left alone.

    Nothing is awaited between reading the session and waiting for its next change, so no change is
    missed. A request stays in `asking` until it is settled, so it is never put twice.
    """
    asking: dict[str, trio.CancelScope] = {}
    async with trio.open_nursery() as nursery:
        while not port.is_closed and (session := port.latest(session_id)):
            waiting = {
                request.permission_id: request
                for request in session.pending_permissions
                if turn_ids is None or request.turn_id is None or request.turn_id in turn_ids
            }
            for permission_id in asking.keys() - waiting.keys():
                asking.pop(permission_id).cancel()
            for permission_id, request in waiting.items():
                if permission_id not in asking:
                    asking[permission_id] = trio.CancelScope()
                    nursery.start_soon(_ask, port, request, answer, asking[permission_id])
            await port.session_changed(session_id)
        nursery.cancel_scope.cancel()


@enable_ki_protection
async def _ask(
    port: Port, request: PermissionRequested, answer: Answer, scope: trio.CancelScope
) -> None:
    with scope:
        try:
            option_id, by = await answer(request), By.USER
        except NobodyToAsk:
            option_id, by = request.option("reject_once"), By.NOBODY
        response = Respond(
            session_id=request.session_id,
            permission_id=request.permission_id,
            option_id=option_id,
            by=by,
        )
        with suppress(KandevError):  # Someone else was quicker, or the supervisor is going.
            await port.call(response)
