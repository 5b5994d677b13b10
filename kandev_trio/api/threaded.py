"""What `kandev_trio.sync` and `kandev_trio.aio` share: a Trio run in a thread, and views of it.

The thread holds the block of `open_supervisor` or `connect` open, and it alone touches the Trio
handles. A view stands for one handle in the program's threads. It has the members that never wait;
`sync` and `aio` add the others, each waiting for a `Future` in its own way. Only its task settles a
future: a waiter that gives up must not cancel it.
"""

import atexit
import contextvars
import functools
import inspect
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

import trio

from kandev_trio.api.callbacks import call_without_blocking
from kandev_trio.api.client import Client
from kandev_trio.api.session import Session
from kandev_trio.api.turn import EventStream, Turn
from kandev_trio.protocol.errors import Unavailable
from kandev_trio.protocol.events import Event, Failure, PermissionRequested, Usage
from kandev_trio.protocol.info import Output, Runtime, SessionInfo, TurnInfo, TurnResult
from kandev_trio.protocol.outcome import SessionState

P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
Done = TypeVar("Done")
Method = Callable[Concatenate[Any, P], T]
"""A method, of whichever class, that takes `P` and returns `T`."""
Wrap = Callable[["TrioThread", T], U]
"""Makes what the program gets from what Trio gave: usually a view of a handle."""
Awaiter = Callable[[Awaitable[Any], contextvars.Context], Awaitable[Any]]
"""From Trio, has what a program's function returned awaited on asyncio, in that context."""

_LAST_CALLS_SECONDS = 1


class Call:
    """One Trio task, as another thread sees it. However the task ends, it settles `future`."""

    def __init__(self, function: Callable[[], Awaitable[Any]]) -> None:
        self.future = Future[Any]()
        self._token = Future[trio.lowlevel.TrioToken]()
        self._function = function
        self._scope = trio.CancelScope()

    async def run(self) -> None:
        self._token.set_result(trio.lowlevel.current_trio_token())
        try:
            with self._scope:
                self.future.set_result(await self._function())
        except Exception as error:
            self.future.set_exception(error)
        finally:
            if not self.future.done():
                self.future.set_exception(Unavailable("the block has been left"))

    def run_alone(self) -> None:
        """Give it a Trio run of its own. After the block, handles still answer, or raise."""
        threading.Thread(target=trio.run, args=(self.run,), daemon=True).start()

    def cancel(self) -> None:
        """Cancel it now, or as soon as it has started. It is no error if it has ended."""
        if not self.future.done():
            self._token.add_done_callback(lambda it: soon_in_trio(it.result(), self._scope.cancel))


def soon_in_trio(token: trio.lowlevel.TrioToken, function: Callable[[], object]) -> bool:
    """Have a run call `function`, and return whether the run was still there to do so."""
    try:
        token.run_sync_soon(function)
    except trio.RunFinishedError:
        return False
    return True


class TrioThread:
    """Enters `block` in a Trio run of its own, and stays inside until `leave`.

    A forked child has a copy of this object, but not the thread, and the run's locks may be held
    for ever. So there nothing is passed to the run: calls raise, and there is no block to leave.
    """

    def __init__(self, block: AbstractAsyncContextManager[object]) -> None:
        self.entered = Future[Any]()
        """What the block gave, or why it could not be entered."""
        self._left = Future[None]()
        self._token = Future[trio.lowlevel.TrioToken]()
        self._entering = trio.CancelScope()
        self._leaving = trio.Event()
        self._new_calls, self._calls_to_start = trio.open_memory_channel[Call](float("inf"))
        self._pid = os.getpid()
        self._thread = threading.Thread(
            target=self._run, args=(block,), name="kandev-trio", daemon=True
        )

    @property
    def is_forked(self) -> bool:
        """Whether this process is a fork of the one that has the thread."""
        return os.getpid() != self._pid

    def refuse_if_forked(self) -> None:
        if self.is_forked:
            raise Unavailable(
                f"this process is a fork of pid {self._pid}, where the block was opened; "
                "use connect() here, or open_supervisor() with another home"
            )

    def start(self) -> None:
        atexit.register(self._leave_and_wait)  # A notebook may never leave its block.
        self._thread.start()

    def leave(self) -> Future[None]:
        """Begin to leave the block, or give up entering it. It is safe to repeat.

        The future is settled when the run is over, with the error that ended the block if one did.
        """
        if self.is_forked:
            nothing_to_leave = Future[None]()
            nothing_to_leave.set_result(None)
            return nothing_to_leave
        self._token.add_done_callback(lambda token: soon_in_trio(token.result(), self._leave))
        return self._left

    def call(self, function: Callable[[], Awaitable[Any]]) -> Call:
        """Start `function` as a task beside the block."""
        self.refuse_if_forked()
        call = Call(function)
        if not soon_in_trio(self._token.result(), functools.partial(self._submit, call)):
            call.run_alone()
        return call

    def read(self, function: Callable[[], T]) -> T:
        """Call `function` between two steps of the run, so that it sees nothing half changed."""
        answer = Future[T]()

        def read() -> None:
            try:
                answer.set_result(function())
            except Exception as error:
                answer.set_exception(error)

        if self.is_forked or threading.current_thread() is self._thread:
            return function()
        return answer.result() if soon_in_trio(self._token.result(), read) else function()

    def _run(self, block: AbstractAsyncContextManager[object]) -> None:
        try:
            trio.run(self._main, block)
        except BaseException as error:  # The thread that opened the block raises it.
            (self._left if self.entered.done() else self.entered).set_exception(error)
        finally:
            atexit.unregister(self._leave_and_wait)
            if not self._left.done():
                self._left.set_result(None)

    async def _main(self, block: AbstractAsyncContextManager[object]) -> None:
        """The calls' nursery is outside the block, so those that wait for a turn see it stopped."""
        self._token.set_result(trio.lowlevel.current_trio_token())
        failure = None
        async with trio.open_nursery() as calls:
            calls.start_soon(self._start_calls, calls)
            try:
                with self._new_calls, self._entering:
                    async with block as given:
                        self.entered.set_result(given)
                        await self._leaving.wait()
            except Exception as error:  # Raised here, it would cancel the calls at once.
                failure = error
            calls.cancel_scope.relative_deadline = _LAST_CALLS_SECONDS
        if failure:
            raise failure

    async def _start_calls(self, calls: trio.Nursery) -> None:
        # Trio runs a round's tasks in any order, so this starts one a round, to keep their order.
        # Shielded, because a call that was never started would leave its caller waiting. The
        # channel is closed before the nursery can be cancelled, so this ends at once then.
        with trio.CancelScope(shield=True):
            async for call in self._calls_to_start:
                calls.start_soon(call.run)

    def _submit(self, call: Call) -> None:
        try:
            self._new_calls.send_nowait(call)
        except trio.ClosedResourceError:
            call.run_alone()

    def _leave(self) -> None:
        self._leaving.set()
        if not self.entered.done():
            self._entering.cancel()

    def _leave_and_wait(self) -> None:
        self.leave().exception()


def _for_trio(function: Any, awaiter: Awaiter) -> Any:
    """Wrap a tool or an `on_permission` as a Trio function, run in the context that gave it."""
    if isinstance(function, functools.partial):  # It stays one, to show what it has bound.
        inner = _for_trio(function.func, awaiter)
        bound = functools.partial(inner, *function.args, **function.keywords)
        vars(bound).update(vars(function))
        return bound
    given_in = contextvars.copy_context()

    async def call(*args: Any, **kwargs: Any) -> Any:
        context = given_in.copy()
        ready = functools.partial(function, *args, **kwargs)
        if not inspect.iscoroutinefunction(function):
            ready = functools.partial(context.run, ready)
        answer = await call_without_blocking(ready)
        return await awaiter(answer, context) if inspect.isawaitable(answer) else answer

    return functools.wraps(function)(call) if callable(function) else function


def _has_a_name(tool: object) -> bool:
    while isinstance(tool, functools.partial):
        tool = tool.func
    return hasattr(tool, "__name__")


def each(wrap: Wrap[T, U]) -> Wrap[list[T], list[U]]:
    """Make a `Wrap` for a list of handles, which applies `wrap` to each."""
    return lambda thread, handles: [wrap(thread, handle) for handle in handles]


class View:
    """The base of the `sync` and `aio` classes: a proxy for one handle in Trio's thread."""

    def __init__(self, thread: TrioThread, handle: Any) -> None:
        self._thread = thread
        self._handle = handle

    def _call(self, method: Callable[..., Any], awaiter: Awaiter, args: Any, kwargs: Any) -> Call:
        """Start a method of the handle, with the program's functions wrapped for Trio.

        What cannot be called, or named as a tool, is passed as it is, for the method to refuse.
        """
        if "on_permission" in kwargs:
            kwargs["on_permission"] = _for_trio(kwargs["on_permission"], awaiter)
        if isinstance(kwargs.get("tools"), Iterable):
            kwargs["tools"] = [
                _for_trio(tool, awaiter) if _has_a_name(tool) else tool for tool in kwargs["tools"]
            ]
        return self._thread.call(functools.partial(method, self._handle, *args, **kwargs))

    def __repr__(self) -> str:
        return self._thread.read(lambda: repr(self._handle))


def _forwarded(of_handle: Any) -> Any:
    """Make a view's property, which reads this one of its handle in the run's thread."""

    def read(view: View) -> Any:
        return view._thread.read(functools.partial(of_handle.fget, view._handle))

    return property(read, doc=of_handle.__doc__)


class ClientView(View):
    runtime: Runtime = _forwarded(Client.runtime)
    is_shutting_down: bool = _forwarded(Client.is_shutting_down)


class SupervisorView(View):
    @property
    def url(self) -> str | None:
        """Where the API is served, if `serve_port` was given."""
        return cast("str | None", self._handle.url)

    def console_url(self) -> str:
        """A link to the web console. It works once, and needs `serve_port`."""
        return str(self._thread.read(self._handle.console_url))

    def begin_shutdown(self) -> None:
        """Start the whole shutdown, and return at once. Safe in a signal handler or any thread."""
        if not self._thread.is_forked:
            self._handle.begin_shutdown()


class SessionView(View):
    info: SessionInfo = _forwarded(Session.info)
    id: str = _forwarded(Session.id)
    name: str = _forwarded(Session.name)
    agent: str = _forwarded(Session.agent)
    cwd: str = _forwarded(Session.cwd)
    state: SessionState = _forwarded(Session.state)
    last_agent_error: Failure | None = _forwarded(Session.last_agent_error)
    last_turn: TurnInfo | None = _forwarded(Session.last_turn)
    pending_permissions: tuple[PermissionRequested, ...] = _forwarded(Session.pending_permissions)
    last_seq: int = _forwarded(Session.last_seq)
    usage: Usage = _forwarded(Session.usage)


class TurnView(View, Generic[Done, Output]):
    """`Done` is the kind of event that the program's threads wait for."""

    _done: Any

    id: str = _forwarded(Turn.id)
    session_id: str = _forwarded(Turn.session_id)
    unsent: tuple[TurnInfo, ...] = _forwarded(Turn.unsent)
    result: TurnResult[Output] | None = _forwarded(Turn.result)

    @property
    def done(self) -> Done:
        """Set once the turn has ended or is out of reach: at the latest, when the block is left."""
        if self._handle.done.is_set():  # `_when_done` is a moment later.
            self._done.set()
        return cast(Done, self._done)

    def _result_soon(self) -> Future[TurnResult[Output]]:
        """Fetch the result, or the error, of a turn that is `done`."""
        return self._thread.call(self._handle.wait).future

    def _when_done(self, function: Callable[[], object]) -> None:
        """Have `function` called, in any thread, once the turn is done and before the run ends."""
        self._thread.call(self._handle.done.wait).future.add_done_callback(lambda _: function())


class EventsView:
    """Fetches a stream's events in batches, since each hop between threads is slow.

    A fetch is never cancelled, which could lose its batch. If its waiter gives up, the next has it.
    """

    def __init__(self, thread: TrioThread, make: Callable[[], AsyncIterator[Event]]) -> None:
        self._thread = thread
        self._stream = cast("EventStream", thread.read(make))
        self._fetched: deque[Event] = deque()
        self._fetching: Future[list[Event]] | None = None

    def _to_wait_for(self) -> Future[list[Event]] | None:
        """The fetch that must end before `_take`, or None if an event is at hand."""
        self._thread.refuse_if_forked()
        if not (self._fetched or self._fetching):
            self._fetching = self._thread.call(self._stream.next_batch).future
        return self._fetching

    def _take(self, at_the_end: type[Exception]) -> Event:
        fetching, self._fetching = self._fetching, None
        if fetching:
            self._fetched.extend(fetching.result())
        if not self._fetched:
            raise at_the_end
        return self._fetched.popleft()
