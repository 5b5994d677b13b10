"""Calls a program's own functions, its tools and its `on_permission`, from Trio."""

import contextvars
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import trio

Awaiter = Callable[[Awaitable[Any], contextvars.Context], Awaitable[Any]]
"""Awaits, where it belongs and in that context, what a function has returned."""


async def begin(call: Callable[[], Any]) -> Any:
    """What it returns, which may be an awaitable. A plain function gets a worker thread.

    A thread cannot be cancelled, so a shutdown does not wait for it.
    """
    if inspect.iscoroutinefunction(call):
        return call()
    limiter = trio.CapacityLimiter(1)  # Not the shared one: the supervisor needs threads too.
    (answer,) = await trio.to_thread.run_sync(
        _in_a_thread, call, abandon_on_cancel=True, limiter=limiter
    )
    return answer


def _in_a_thread(call: Callable[[], Any]) -> tuple[Any]:
    try:
        return (call(),)  # Trio refuses a bare coroutine.
    except Exception:
        raise
    except BaseException as error:  # Such as SystemExit. In Trio it would end the supervisor.
        raise RuntimeError(f"it raised {error!r}") from error


def for_trio(arguments: dict[str, Any], awaiter: Awaiter) -> dict[str, Any]:
    """The keyword arguments of a method, with the functions among them made Trio's.

    What could not be called, or named as a tool, stays, for the method to refuse.
    """
    adapted = dict(arguments)
    if "on_permission" in adapted:
        adapted["on_permission"] = _for_trio(adapted["on_permission"], awaiter)
    if isinstance(adapted.get("tools"), Iterable):
        adapted["tools"] = [
            _for_trio(each, awaiter) if hasattr(each, "__name__") else each
            for each in adapted["tools"]
        ]
    return adapted


def _for_trio(function: Any, awaiter: Awaiter) -> Any:
    given_in = contextvars.copy_context()

    async def call(*args: Any, **kwargs: Any) -> Any:
        context = given_in.copy()
        bound = functools.partial(function, *args, **kwargs)
        is_async = inspect.iscoroutinefunction(function)
        answer = await begin(bound if is_async else functools.partial(context.run, bound))
        return await awaiter(answer, context) if inspect.isawaitable(answer) else answer

    return functools.wraps(function)(call) if callable(function) else function
