"""Runs a supervisor's block, or a connection's, in a thread, for programs that are not Trio's."""

import atexit
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Any, Generic, TypeVar

import trio

from kandev_trio.protocol.errors import Unavailable

T = TypeVar("T")

_LAST_CALLS_SECONDS = 1


def new_future() -> Future[Any]:
    """One that only its task can settle: a waiter that gives up does not cancel it."""
    future = Future[Any]()
    future.set_running_or_notify_cancel()
    return future


class Call(Generic[T]):
    """One Trio task, as another thread sees it."""

    def __init__(self, function: Callable[[], Awaitable[T]]) -> None:
        self.future: Future[T] = new_future()
        self.token: Future[trio.lowlevel.TrioToken] = new_future()
        self._function = function
        self._scope = trio.CancelScope()

    async def run(self) -> None:
        self.token.set_result(trio.lowlevel.current_trio_token())
        try:
            with self._scope:
                self.future.set_result(await self._function())
        except Exception as error:
            self.future.set_exception(error)
        finally:
            if not self.future.done():
                self.future.set_exception(Unavailable("the block has been left"))

    def cancel(self) -> None:
        """Cancel it now, or as soon as it has started. It is no error if it has ended."""
        if not self.future.done():
            self.token.add_done_callback(self._cancel)

    def _cancel(self, token: Future[trio.lowlevel.TrioToken]) -> None:
        with suppress(trio.RunFinishedError):
            token.result().run_sync_soon(self._scope.cancel)


class TrioThread(Generic[T]):
    """Enters `block` in a Trio run of its own, and stays inside until `leave`."""

    def __init__(self, block: AbstractAsyncContextManager[T]) -> None:
        self.entered: Future[T] = new_future()
        """What the block gave, or why it could not be entered."""
        self.left: Future[None] = new_future()
        """Settled when the run is over, with the error that ended the block if one did."""
        self._block = block
        self._token: Future[trio.lowlevel.TrioToken] = new_future()
        self._entering = trio.CancelScope()
        self._leaving = trio.Event()
        self._calls: trio.Nursery | None = None
        self._thread = threading.Thread(target=self._run, name="kandev-trio", daemon=True)

    def start(self) -> None:
        atexit.register(self._leave_and_wait)  # A notebook may never leave its block.
        self._thread.start()

    def leave(self) -> None:
        """Begin to leave the block, or give up entering it. Wait for `left`."""
        self._token.add_done_callback(lambda _: self._soon(self._leave))

    def call(self, function: Callable[[], Awaitable[Any]]) -> Call[Any]:
        """Start `function` as a task beside the block."""
        call = Call(function)
        if not self._soon(partial(self._start, call)):
            _run_alone(call)
        return call

    def read(self, function: Callable[[], Any]) -> Any:
        """Return what `function` returns between two steps of the run, which takes a moment."""
        answer = new_future()

        def read() -> None:
            try:
                answer.set_result(function())
            except Exception as error:
                answer.set_exception(error)

        is_elsewhere = threading.current_thread() is not self._thread
        return answer.result() if is_elsewhere and self._soon(read) else function()

    def _soon(self, function: Callable[[], None]) -> bool:
        """Whether the run was still there, to call it."""
        try:
            self._token.result().run_sync_soon(function)
        except trio.RunFinishedError:
            return False
        return True

    def _run(self) -> None:
        try:
            trio.run(self._main)
        except BaseException as error:  # Its owner is another thread, which raises it.
            if self.entered.done():
                self.left.set_exception(error)
            else:
                self.entered.set_exception(error)
        finally:
            atexit.unregister(self._leave_and_wait)
            if not self.left.done():
                self.left.set_result(None)

    async def _main(self) -> None:
        self._token.set_result(trio.lowlevel.current_trio_token())
        failure = None
        # The calls are outside the block, so that those which wait for a turn see it stopped.
        async with trio.open_nursery() as self._calls:
            try:
                with self._entering:
                    async with self._block as given:
                        self.entered.set_result(given)
                        await self._leaving.wait()
            except Exception as error:
                failure = error
            self._calls.cancel_scope.relative_deadline = _LAST_CALLS_SECONDS
        self._calls = None
        if failure:
            raise failure

    def _start(self, call: Call[Any]) -> None:
        with suppress(RuntimeError):  # The nursery has just closed.
            if self._calls:
                return self._calls.start_soon(call.run)
        return _run_alone(call)

    def _leave(self) -> None:
        self._leaving.set()
        if not self.entered.done():
            self._entering.cancel()

    def _leave_and_wait(self) -> None:
        self.leave()
        self._thread.join()


def _run_alone(call: Call[Any]) -> None:
    """After the block, sessions and turns still answer: with a result, or with `Unavailable`."""
    threading.Thread(target=trio.run, args=(call.run,), daemon=True).start()
