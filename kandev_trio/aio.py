"""kandev-trio for asyncio programs: the same sessions and turns, awaited on your loop.

    async with kandev_trio.aio.open_supervisor() as supervisor:
        session = await supervisor.create_session(agent="demo")
        print((await session.run("Hello")).final_text)

The supervisor runs in a thread of its own. Cancelling a call cancels it there. Your async tools and
`on_permission` run on your loop, and plain ones in worker threads.
"""

import asyncio
import contextvars
import functools
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from typing import Any, Literal

import trio

import kandev_trio as core
from kandev_trio.api import threaded
from kandev_trio.api.callbacks import as_exception
from kandev_trio.api.threaded import Method, P, T, TrioThread, U, Wrap, each
from kandev_trio.protocol.info import Output
from kandev_trio.support.home import StrPath

__all__ = ["Client", "Session", "Supervisor", "Turn", "connect", "open_supervisor"]


_CALLBACK_CLEAN_UP_SECONDS = 1


def _awaiting_as(
    method: Method[P, Awaitable[T]], wrap: Wrap[T, U]
) -> Method[P, Coroutine[Any, Any, U]]:
    """Make an asyncio method from a Trio handle's, with `wrap` applied to what it returns."""

    async def awaiting(self: threaded.View, /, *args: P.args, **kwargs: P.kwargs) -> U:
        self._thread.refuse_if_forked()  # First, because asyncio has no running loop in a fork.
        awaiter = functools.partial(_await_on, asyncio.get_running_loop())
        call = self._call(method, awaiter, args, kwargs)
        try:
            await _settled(call.future)
        finally:
            call.cancel()
        return wrap(self._thread, call.future.result())

    return functools.wraps(method)(awaiting)


def _awaiting(method: Method[P, Awaitable[T]]) -> Method[P, Coroutine[Any, Any, T]]:
    return _awaiting_as(method, lambda _, result: result)


async def _settled(future: Future[Any]) -> None:
    """Wait for another thread's future. A cancel leaves it as it is."""
    await _event_for(future).wait()


def _event_for(future: Future[Any]) -> asyncio.Event:
    loop, settled = asyncio.get_running_loop(), asyncio.Event()
    future.add_done_callback(lambda _: _soon(loop, settled.set))
    return settled


def _soon(loop: asyncio.AbstractEventLoop, function: Callable[[], object]) -> None:
    with suppress(RuntimeError):  # The loop has closed, so nobody waits.
        loop.call_soon_threadsafe(function)


async def _await_on(
    loop: asyncio.AbstractEventLoop, answer: Awaitable[T], context: contextvars.Context
) -> T:
    """From Trio, run `answer` as a task on `loop`. A cancel here cancels that, and waits for it.

    The loop runs its callbacks in order, so the task exists by the time it is cancelled.
    """
    token, ended = trio.lowlevel.current_trio_token(), trio.Event()
    tasks: list[asyncio.Task[T]] = []

    def start() -> None:
        tasks.append(loop.create_task(_without_exit(answer), context=context))
        tasks[0].add_done_callback(lambda _: threaded.soon_in_trio(token, ended.set))

    loop.call_soon_threadsafe(start)
    try:
        await ended.wait()
    finally:
        _soon(loop, lambda: tasks[0].cancel())
        with trio.move_on_after(_CALLBACK_CLEAN_UP_SECONDS, shield=True):
            await ended.wait()
    if tasks[0].cancelled():
        raise RuntimeError("its asyncio task was cancelled")
    error = tasks[0].exception()
    if error and not isinstance(error, Exception):  # A Ctrl-C too: the loop has raised that itself.
        raise as_exception(error) from error
    return tasks[0].result()


async def _without_exit(answer: Awaitable[T]) -> T:
    try:
        return await answer
    except SystemExit as error:  # asyncio would end the whole loop.
        raise RuntimeError(f"it called exit({error.code!r})") from error


class LoopThread(threading.Thread):
    """A loop for the async functions of `kandev_trio.sync`, whose caller has none.

    It lasts as long as the process, as do the connections that those functions may keep on it.
    """

    def __init__(self) -> None:
        super().__init__(name="kandev-trio-asyncio", daemon=True)
        self._loop = asyncio.new_event_loop()
        self.await_ = functools.partial(_await_on, self._loop)

    def run(self) -> None:
        while True:
            # No signal reaches this thread. A task has raised it, and so has failed its own call.
            with suppress(KeyboardInterrupt, SystemExit):
                self._loop.run_forever()


class _Events(threaded.EventsView):
    def __aiter__(self) -> "_Events":
        return self

    async def __anext__(self) -> core.Event:
        if fetching := self._to_wait_for():
            await _settled(fetching)
        return self._take(StopAsyncIteration)


class _Done(asyncio.Event):
    """In a forked child nothing would ever set it, so there a wait raises Unavailable."""

    def __init__(self, thread: TrioThread) -> None:
        super().__init__()
        self._thread = thread

    async def wait(self) -> Literal[True]:
        if not self.is_set():
            self._thread.refuse_if_forked()
        return await super().wait()


class Turn(threaded.TurnView[asyncio.Event, Output]):
    """A `kandev_trio.Turn` for asyncio."""

    def __init__(self, thread: TrioThread, turn: core.Turn[Output]) -> None:
        super().__init__(thread, turn)
        self._done = _Done(thread)
        self._when_done(functools.partial(_soon, asyncio.get_running_loop(), self._done.set))

    async def wait(self) -> core.TurnResult[Output]:
        """Wait for the chain to end, and return its result. See `kandev_trio.Turn.wait`."""
        await self.done.wait()
        future = self._result_soon()
        await _settled(future)
        return future.result()

    withdraw = _awaiting(core.Turn.withdraw)

    def events(self) -> AsyncIterator[core.Event]:
        """Iterate over the chain's events, from its first `TurnQueued` to its last `TurnEnded`."""
        return _Events(self._thread, self._handle.events)


class Session(threaded.SessionView):
    """A `kandev_trio.Session` for asyncio."""

    prompt = _awaiting_as(core.Session.prompt, Turn)
    resume = _awaiting_as(core.Session.resume, each(Turn))
    run = _awaiting(core.Session.run)
    result = _awaiting(core.Session.result)
    update = _awaiting(core.Session.update)
    wait = _awaiting(core.Session.wait)
    report = _awaiting(core.Session.report)
    cancel = _awaiting(core.Session.cancel)
    respond = _awaiting(core.Session.respond)
    diff = _awaiting(core.Session.diff)
    merge = _awaiting(core.Session.merge)
    archive = _awaiting(core.Session.archive)
    remove = _awaiting(core.Session.remove)

    def events(self, after: int = 0, *, follow: bool = True) -> AsyncIterator[core.Event]:
        """Iterate over the stored events after that `seq`, and with `follow` each new one."""
        return _Events(self._thread, functools.partial(self._handle.events, after, follow=follow))


class Client(threaded.ClientView):
    """A `kandev_trio.Client` for asyncio. Get one from `connect`."""

    create_session = _awaiting_as(core.Client.create_session, Session)
    session = _awaiting_as(core.Client.session, Session)
    sessions = _awaiting_as(core.Client.sessions, each(Session))
    agents = _awaiting(core.Client.agents)
    check_agent = _awaiting(core.Client.check_agent)
    machines = _awaiting(core.Client.machines)
    check_machine = _awaiting(core.Client.check_machine)
    status = _awaiting(core.Client.status)
    reload = _awaiting(core.Client.reload)
    restart = _awaiting(core.Client.restart)
    shutdown = _awaiting(core.Client.shutdown)
    wait_runtime_unavailable = _awaiting(core.Client.wait_runtime_unavailable)


class Supervisor(Client, threaded.SupervisorView):
    """A `kandev_trio.Supervisor` for asyncio. Get one from `open_supervisor`."""


@asynccontextmanager
async def _inside(block: AbstractAsyncContextManager[T], wrap: Wrap[T, U]) -> AsyncIterator[U]:
    thread = TrioThread(block)
    thread.start()
    try:
        await _settled(thread.entered)
        yield wrap(thread, thread.entered.result())
    finally:
        left = await _leave(thread)
    left.result()


async def _leave(thread: TrioThread) -> Future[None]:
    """Wait until the block has been left. A shutdown has a deadline, so a second cancel waits."""
    left = thread.leave()
    if thread.is_forked:
        return left
    # The loop sets this after each turn's `done`, so wait for it even if the block has been left.
    over, cancelled = _event_for(left), None
    with _shielded_from_anyio():
        while not over.is_set():
            try:
                await over.wait()
            except asyncio.CancelledError as error:
                cancelled = error
    if cancelled:
        raise cancelled
    return left


def _shielded_from_anyio() -> AbstractContextManager[object]:
    """An anyio scope, as in Starlette, would cancel the wait anew on each pass of the loop."""
    anyio = sys.modules.get("anyio")
    return anyio.CancelScope(shield=True) if anyio else nullcontext()


def open_supervisor(
    home: StrPath | None = None,
    *,
    grace: float = 5,
    serve_port: int | None = None,
    resume_stopped: bool = False,
) -> AbstractAsyncContextManager[Supervisor]:
    """Run a supervisor for an `async with` block. See `kandev_trio.open_supervisor`.

    Leaving the block, by its end, an exception, a cancel or Ctrl-C, is a shutdown: turns in flight
    are recorded `stopped`, and no process that an agent started is left running.
    """
    block = core.open_supervisor(
        home, grace=grace, serve_port=serve_port, resume_stopped=resume_stopped
    )
    return _inside(block, Supervisor)


def connect(home: StrPath | None = None) -> AbstractAsyncContextManager[Client]:
    """Connect to a running daemon for an `async with` block. See `kandev_trio.connect`."""
    return _inside(core.connect(home), Client)
