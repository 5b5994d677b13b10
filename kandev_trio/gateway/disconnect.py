"""Ends the work of an HTTP request when its client goes."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio
from starlette.requests import ClientDisconnect, Request
from trio.lowlevel import enable_ki_protection

from kandev_trio.support.tasks import background

T = TypeVar("T")


@enable_ki_protection
async def while_connected(request: Request, work: Callable[[], Awaitable[T]]) -> T:
    """Return what `work` returns, or cancel it and raise ClientDisconnect if the client goes.

    Call it once the body has been read. Hypercorn cancels nothing itself: it queues a message,
    and keeps the socket until the application returns. `work` starts before that message is
    looked for, so what needs no wait is done even for a client that sent it and left.
    """
    async with background() as nursery:
        with trio.CancelScope() as scope:
            nursery.start_soon(_cancel_on_disconnect, request, scope)
            return await work()
    raise ClientDisconnect


@enable_ki_protection
async def _cancel_on_disconnect(request: Request, scope: trio.CancelScope) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
