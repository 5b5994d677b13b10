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
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

import trio

import kandev_trio as core
from kandev_trio.api import callbacks, views
from kandev_trio.api.threaded import TrioThread
from kandev_trio.protocol.info import Output
from kandev_trio.support.home import StrPath

__all__ = ["Client", "Session", "Supervisor", "Turn", "connect", "open_supervisor"]

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")

_CALLBACK_CLEAN_UP_SECONDS = 1


def _awaiting_as(
    method: Callable[Concatenate[Any, P], Awaitable[T]], wrap: Callable[[TrioThread[Any], T], U]
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, U]]:
    async def awaiting(self: views.View, /, *args: P.args, **kwargs: P.kwargs) -> U:
        named = callbacks.for_trio(kwargs, functools.partial(_await_on, asyncio.get_running_loop()))
        call = self._thread.call(functools.partial(method, self._handle, *args, **named))
        try:
            await _settled(call.future)
        finally:
            call.cancel()
        return wrap(self._thread, call.future.result())

    return functools.wraps(method)(awaiting)


def _awaiting(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    return _awaiting_as(method, lambda _, result: result)


async def _settled(future: Future[Any]) -> None:
    """Wait for another thread's future. A cancel leaves it as it is."""
    loop, settled = asyncio.get_running_loop(), asyncio.Event()
    future.add_done_callback(lambda _: _soon(loop, settled.set))
    await settled.wait()


def _soon(loop: asyncio.AbstractEventLoop, function: Callable[[], object]) -> None:
    with suppress(RuntimeError):  # The loop has closed, so nobody waits.
        loop.call_soon_threadsafe(function)


async def _await_on(
    loop: asyncio.AbstractEventLoop, answer: Awaitable[T], context: contextvars.Context
) -> T:
    """In Trio: await it as a task on `loop`, which a cancel here cancels and waits for."""
    token, ended = trio.lowlevel.current_trio_token(), trio.Event()
    tasks: list[asyncio.Task[T]] = []

    def on_end(task: asyncio.Task[T]) -> None:
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(ended.set)

    def start() -> None:
        tasks.append(loop.create_task(_contained(answer), context=context))
        tasks[0].add_done_callback(on_end)

    loop.call_soon_threadsafe(start)
    try:
        await ended.wait()
    finally:
        _soon(loop, lambda: tasks[0].cancel())
        with trio.move_on_after(_CALLBACK_CLEAN_UP_SECONDS, shield=True):
            await ended.wait()
    if tasks[0].cancelled():
        raise RuntimeError("its asyncio task was cancelled")
    return tasks[0].result()


async def _contained(answer: Awaitable[T]) -> T:
    try:
        return await answer
    except SystemExit as error:  # asyncio would end the whole loop.
        raise RuntimeError(f"it called exit({error.code!r})") from error


def run_on_a_new_loop(answer: Awaitable[T]) -> T:
    """For `kandev_trio.sync`, whose caller has no loop."""
    return asyncio.run(_contained(answer))


class _Events(views.EventsView):
    def __aiter__(self) -> "_Events":
        return self

    async def __anext__(self) -> core.Event:
        if fetching := self._to_wait_for():
            await _settled(fetching)
        return self._take(StopAsyncIteration)


class Turn(views.TurnView[Output]):
    """A `kandev_trio.Turn` for asyncio."""

    def __init__(self, thread: TrioThread[Any], turn: core.Turn[Output]) -> None:
        super().__init__(thread, turn)
        self._done = asyncio.Event()
        self._when_done(functools.partial(_soon, asyncio.get_running_loop(), self._done.set))

    @property
    def done(self) -> asyncio.Event:
        """Set once `wait` would return or raise at once: at the latest, when the block is left."""
        if self._handle.done.is_set():
            self._done.set()
        return self._done

    async def wait(self) -> core.TurnResult[Output]:
        """Wait for the turn to end, and return its result. See `kandev_trio.Turn.wait`."""
        await self.done.wait()
        future: Future[core.TurnResult[Output]] = self._thread.call(self._handle.wait).future
        await _settled(future)
        return future.result()

    withdraw = _awaiting(core.Turn.withdraw)

    def events(self) -> AsyncIterator[core.Event]:
        """Iterate over this turn's events, from `TurnQueued` to `TurnEnded`."""
        return _Events(self._thread, self._handle.events)


def _turns(thread: TrioThread[Any], turns: list[core.Turn]) -> list[Turn]:
    return [Turn(thread, each) for each in turns]


class Session(views.SessionView):
    """A `kandev_trio.Session` for asyncio."""

    prompt = _awaiting_as(core.Session.prompt, Turn)
    resume = _awaiting_as(core.Session.resume, _turns)
    run = _awaiting(core.Session.run)
    update = _awaiting(core.Session.update)
    wait = _awaiting(core.Session.wait)
    report = _awaiting(core.Session.report)
    cancel = _awaiting(core.Session.cancel)
    respond = _awaiting(core.Session.respond)
    diff = _awaiting(core.Session.diff)
    merge = _awaiting(core.Session.merge)
    archive = _awaiting(core.Session.archive)
    remove = _awaiting(core.Session.remove)

    def events(self, after: int = 0) -> AsyncIterator[core.Event]:
        """Iterate over the events after that `seq`: the stored ones, then each as it happens."""
        return _Events(self._thread, functools.partial(self._handle.events, after))


def _sessions(thread: TrioThread[Any], sessions: list[core.Session]) -> list[Session]:
    return [Session(thread, each) for each in sessions]


class Client(views.ClientView):
    """A `kandev_trio.Client` for asyncio. Get one from `connect`."""

    create_session = _awaiting_as(core.Client.create_session, Session)
    session = _awaiting_as(core.Client.session, Session)
    sessions = _awaiting_as(core.Client.sessions, _sessions)
    agents = _awaiting(core.Client.agents)
    check_agent = _awaiting(core.Client.check_agent)
    machines = _awaiting(core.Client.machines)
    check_machine = _awaiting(core.Client.check_machine)
    status = _awaiting(core.Client.status)
    reload = _awaiting(core.Client.reload)
    restart = _awaiting(core.Client.restart)
    shutdown = _awaiting(core.Client.shutdown)
    wait_runtime_unavailable = _awaiting(core.Client.wait_runtime_unavailable)


class Supervisor(Client, views.SupervisorView):
    """A `kandev_trio.Supervisor` for asyncio. Get one from `open_supervisor`."""


@asynccontextmanager
async def _inside(
    block: AbstractAsyncContextManager[T], wrap: Callable[[TrioThread[Any], T], U]
) -> AsyncIterator[U]:
    thread = TrioThread(block)
    thread.start()
    try:
        await _settled(thread.entered)
        yield wrap(thread, thread.entered.result())
    finally:
        await _leave(thread)
    thread.left.result()


async def _leave(thread: TrioThread[Any]) -> None:
    """A shutdown has its own deadline, so another cancel waits for it."""
    thread.leave()
    cancelled, has_left = None, False
    while not has_left:
        try:
            await _settled(thread.left)
            has_left = True
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled


def open_supervisor(
    home: StrPath | None = None, *, grace: float = 5, serve_port: int | None = None
) -> AbstractAsyncContextManager[Supervisor]:
    """Run a supervisor for an `async with` block. See `kandev_trio.open_supervisor`.

    Leaving the block, by its end, an exception, a cancel or Ctrl-C, is a shutdown: turns in flight
    are recorded `stopped`, and no process that an agent started is left running.
    """
    return _inside(core.open_supervisor(home, grace=grace, serve_port=serve_port), Supervisor)


def connect(home: StrPath | None = None) -> AbstractAsyncContextManager[Client]:
    """Connect to a running daemon for an `async with` block. See `kandev_trio.connect`."""
    return _inside(core.connect(home), Client)
