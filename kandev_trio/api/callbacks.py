"""Calls a program's own functions, its tools and its `on_permission`, from Trio.

They run in the supervisor's task tree, so one that blocked would stop every task, and one whose
exception escaped would end every session.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import trio

T = TypeVar("T")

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
