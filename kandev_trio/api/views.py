"""What the handles of `kandev_trio.sync` and `kandev_trio.aio` share: all that does not wait.

Each holds a Trio handle, and reads it on Trio's thread.
"""

from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from typing import Any, Generic, Self, TypeVar, cast, overload

from kandev_trio.api.client import Client
from kandev_trio.api.session import Session
from kandev_trio.api.threaded import TrioThread
from kandev_trio.api.turn import EventStream, Turn
from kandev_trio.protocol.events import Event, Failure, PermissionRequested, Usage
from kandev_trio.protocol.info import Output, Runtime, SessionInfo, TurnInfo, TurnResult
from kandev_trio.protocol.outcome import SessionState

T = TypeVar("T")


class View:
    def __init__(self, thread: TrioThread[Any], handle: Any) -> None:
        self._thread = thread
        self._handle = handle

    def __repr__(self) -> str:
        return str(self._thread.read(self._handle.__repr__))


class Seen(Generic[T]):
    """The property of the same name of `handle_class`."""

    def __init__(self, handle_class: type) -> None:
        self._handle_class = handle_class

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name
        self.__doc__ = getattr(self._handle_class, name).__doc__

    @overload
    def __get__(self, view: None, owner: type) -> Self: ...
    @overload
    def __get__(self, view: View, owner: type) -> T: ...
    def __get__(self, view: View | None, owner: type) -> Self | T:
        if view is None:
            return self
        seen: T = view._thread.read(lambda: getattr(view._handle, self._name))
        return seen


class ClientView(View):
    runtime = Seen[Runtime](Client)
    is_shutting_down = Seen[bool](Client)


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
        self._handle.begin_shutdown()


class SessionView(View):
    info = Seen[SessionInfo](Session)
    id = Seen[str](Session)
    name = Seen[str](Session)
    agent = Seen[str](Session)
    cwd = Seen[str](Session)
    state = Seen[SessionState](Session)
    last_agent_error = Seen[Failure | None](Session)
    last_turn = Seen[TurnInfo | None](Session)
    pending_permissions = Seen[tuple[PermissionRequested, ...]](Session)
    last_seq = Seen[int](Session)
    usage = Seen[Usage](Session)


class TurnView(View, Generic[Output]):
    id = Seen[str](Turn)
    session_id = Seen[str](Turn)
    unsent = Seen[tuple[TurnInfo, ...]](Turn)

    @property
    def result(self) -> TurnResult[Output] | None:
        """How the turn ended, without waiting. None until then."""
        result: TurnResult[Output] | None = self._thread.read(lambda: self._handle.result)
        return result

    def _when_done(self, function: Callable[[], object]) -> None:
        """Have it called, in some thread, once the turn is done: before the block is left."""
        self._thread.call(self._handle.done.wait).future.add_done_callback(lambda _: function())


class EventsView:
    """Fetches a stream's events in batches. A fetch whose waiter gave up serves the next one."""

    def __init__(self, thread: TrioThread[Any], make: Callable[[], AsyncIterator[Event]]) -> None:
        self._thread = thread
        self._stream = cast("EventStream", thread.read(make))
        self._fetched: deque[Event] = deque()
        self._fetching: Future[list[Event]] | None = None

    def _to_wait_for(self) -> Future[list[Event]] | None:
        """What must be done before `_take`."""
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
