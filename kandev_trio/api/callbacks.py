"""Calls a program's own functions, its tools and its `on_permission`, from Trio.

They run in the supervisor's task tree, so one that blocked would stop every task, and one whose
exception escaped would end every session. The first half of this module guards against both. The
second puts each of a session's permission requests to a function, for the commands and `acp` too.
"""

import inspect
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.api.port import Port
from kandev_trio.protocol.errors import KandevError
from kandev_trio.protocol.events import PermissionRequested
from kandev_trio.protocol.outcome import By
from kandev_trio.protocol.requests import Respond

log = logging.getLogger(__name__)

T = TypeVar("T")
Answer = Callable[[PermissionRequested], Awaitable[str | None]]
"""Gets a permission request, and gives the id of an option, or None to cancel the request."""
OnPermission = Callable[[PermissionRequested], Awaitable[str | None] | str | None]
"""An `Answer` as a program may write it: plain or async."""

_INTERRUPTIONS = (trio.Cancelled, KeyboardInterrupt)


@contextmanager
def only_exceptions() -> Iterator[None]:
    """Turn a `BaseException`, such as `pytest.fail` raises, into one that `except Exception` takes.

    A cancel and a Ctrl-C pass, alone or in a group: they are not the function's failures.
    """
    try:
        yield
    except (Exception, *_INTERRUPTIONS):
        raise
    except BaseException as error:
        if isinstance(error, BaseExceptionGroup) and (passing := error.subgroup(_INTERRUPTIONS)):
            raise passing from None
        raise as_exception(error) from error


def as_exception(error: BaseException) -> Exception:
    """What stands for a function's `BaseException`, so that only its own call fails."""
    return RuntimeError(f"it raised {error!r}")


async def in_worker_thread(function: Callable[[], T]) -> T:
    """Call a function that may block for any length of time, and raise only an `Exception`.

    A thread cannot be cancelled, so a cancel or a shutdown leaves it to finish alone. It does not
    count against Trio's shared limit, or stuck calls would starve the supervisor of threads.
    """

    def call() -> tuple[T]:
        try:
            return (function(),)  # Trio refuses a bare coroutine as a thread's result.
        except Exception:
            raise
        except BaseException as error:  # No real cancel or Ctrl-C reaches a worker thread.
            raise as_exception(error) from error

    limiter = trio.CapacityLimiter(1)
    (answer,) = await trio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=limiter)
    return answer


async def call_without_blocking(function: Callable[[], Any]) -> Any:
    """Call a plain function in a worker thread, or an async one here. Await nothing it returns."""
    if inspect.iscoroutinefunction(function):
        return function()
    return await in_worker_thread(function)


class NobodyToAsk(Exception):
    """An `Answer` raises this to have the request denied, and recorded as denied by nobody."""


@enable_ki_protection
async def serve_callback(port: Port, session_id: str, callbacks: dict[str, OnPermission]) -> None:
    """Put each request to whichever callback `callbacks` then has for the session.

    A callback that fails in any way has denied its request. When the watch ends, its entry goes.
    """

    async def answer(request: PermissionRequested) -> str | None:
        try:
            with only_exceptions():
                given = callbacks[session_id](request)
                option_id = await given if inspect.isawaitable(given) else given
            if option_id is None or option_id in (option.option_id for option in request.options):
                return option_id
            log.error("on_permission returned %r, which is not on offer; denying", option_id)
        except Exception:
            log.exception("on_permission failed; denying")
        raise NobodyToAsk

    try:
        await watch_permissions(port, session_id, answer)
    finally:
        del callbacks[session_id]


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
