"""Puts a session's waiting permission requests to someone who can answer them."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.api.port import Port
from kandev_trio.model.errors import KandevError
from kandev_trio.model.events import PermissionRequested
from kandev_trio.model.requests import Respond

Answer = Callable[[PermissionRequested], Awaitable[str | None]]


@enable_ki_protection
async def watch_permissions(
    port: Port, session_id: str, answer: Answer, turn_ids: frozenset[str] | None = None
) -> None:
    """Run until cancelled. `answer` is cancelled if its request is settled in any other way."""
    asking: dict[str, trio.CancelScope] = {}
    async with trio.open_nursery() as nursery:
        while True:
            session = port.latest(session_id)
            waiting = {
                request.permission_id: request
                for request in (session.pending_permissions if session else ())
                if turn_ids is None or request.turn_id is None or request.turn_id in turn_ids
            }
            for permission_id in asking.keys() - waiting.keys():
                asking.pop(permission_id).cancel()
            for permission_id, request in waiting.items():
                if permission_id not in asking:
                    asking[permission_id] = trio.CancelScope()
                    nursery.start_soon(_ask, port, request, answer, asking[permission_id])
            await port.changes.wait()


@enable_ki_protection
async def _ask(
    port: Port, request: PermissionRequested, answer: Answer, scope: trio.CancelScope
) -> None:
    with scope:
        response = Respond(
            session_id=request.session_id,
            permission_id=request.permission_id,
            option_id=await answer(request),
        )
        with suppress(KandevError):  # Someone else was quicker, or the supervisor is going.
            await port.call(response)
