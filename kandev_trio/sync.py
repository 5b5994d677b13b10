"""kandev-trio for plain programs: the same sessions and turns, with methods that block.

    with kandev_trio.sync.open_supervisor() as supervisor:
        session = supervisor.create_session(agent="demo")
        print(session.run("Hello").final_text)

The supervisor runs in a thread of its own, so turns go on between your calls, and any thread may
call. Your tools and `on_permission` run in worker threads, or if async on one asyncio loop.
"""

import contextvars
import functools
import threading
from collections.abc import Awaitable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import kandev_trio as core
from kandev_trio.api import threaded
from kandev_trio.api.threaded import Method, P, T, TrioThread, U, Wrap, each
from kandev_trio.protocol.info import Output
from kandev_trio.support.home import StrPath

if TYPE_CHECKING:
    from kandev_trio.aio import LoopThread

__all__ = ["Client", "Session", "Supervisor", "Turn", "connect", "open_supervisor"]

_loops: "list[LoopThread]" = []
_choosing_a_loop = threading.Lock()
_waiting_for_turns: set[threading.Thread] = set()


def _blocking_as(method: Method[P, Awaitable[T]], wrap: Wrap[T, U]) -> Method[P, U]:
    """Make a blocking method from a Trio handle's, with `wrap` applied to what it returns."""

    def blocking(self: threaded.View, /, *args: P.args, **kwargs: P.kwargs) -> U:
        call = self._call(method, _await_on_our_loop, args, kwargs)
        try:
            return wrap(self._thread, call.future.result())
        finally:
            call.cancel()  # After Ctrl-C.

    return functools.wraps(method)(blocking)


def _blocking(method: Method[P, Awaitable[T]]) -> Method[P, T]:
    return _blocking_as(method, lambda _, result: result)


async def _await_on_our_loop(answer: Awaitable[Any], context: contextvars.Context) -> Any:
    """Await what a plain program's `async def` returned.

    All calls share one asyncio loop, so that they can share a connection. Only while a function
    blocks that loop to wait for a turn do they get another, since that turn may need one of them.
    """
    from kandev_trio.aio import LoopThread

    with _choosing_a_loop:
        usable = (each for each in _loops if each.is_alive() and each not in _waiting_for_turns)
        if (loop := next(usable, None)) is None:
            _loops.append(loop := LoopThread())
            loop.start()
    return await loop.await_(answer, context)


@contextmanager
def _waiting_for_a_turn() -> Iterator[None]:
    _waiting_for_turns.add(threading.current_thread())
    try:
        yield
    finally:
        _waiting_for_turns.discard(threading.current_thread())


class _Events(threaded.EventsView):
    def __iter__(self) -> "_Events":
        return self

    def __next__(self) -> core.Event:
        if fetching := self._to_wait_for():
            with _waiting_for_a_turn():
                fetching.exception()
        return self._take(StopIteration)


class _Done(threading.Event):
    """In a forked child nothing would ever set it, so there a wait raises Unavailable."""

    def __init__(self, thread: TrioThread) -> None:
        super().__init__()
        self._thread = thread

    @_waiting_for_a_turn()
    def wait(self, timeout: float | None = None) -> bool:
        if not self.is_set():
            self._thread.refuse_if_forked()
        return super().wait(timeout)


class Turn(threaded.TurnView[threading.Event, Output]):
    """A `kandev_trio.Turn` whose methods block."""

    def __init__(self, thread: TrioThread, turn: core.Turn[Output]) -> None:
        super().__init__(thread, turn)
        self._done = _Done(thread)
        self._when_done(self._done.set)

    def wait(self) -> core.TurnResult[Output]:
        """Wait for the chain to end, and return its result. See `kandev_trio.Turn.wait`."""
        self.done.wait()
        return self._result_soon().result()

    withdraw = _blocking(core.Turn.withdraw)

    def events(self) -> Iterator[core.Event]:
        """Iterate over the chain's events, from its first `TurnQueued` to its last `TurnEnded`."""
        return _Events(self._thread, self._handle.events)


class Session(threaded.SessionView):
    """A `kandev_trio.Session` whose methods block."""

    prompt = _blocking_as(core.Session.prompt, Turn)
    resume = _blocking_as(core.Session.resume, each(Turn))
    run = _waiting_for_a_turn()(_blocking(core.Session.run))
    result = _blocking(core.Session.result)
    update = _blocking(core.Session.update)
    wait = _waiting_for_a_turn()(_blocking(core.Session.wait))
    report = _blocking(core.Session.report)
    cancel = _blocking(core.Session.cancel)
    respond = _blocking(core.Session.respond)
    diff = _blocking(core.Session.diff)
    merge = _blocking(core.Session.merge)
    archive = _blocking(core.Session.archive)
    remove = _blocking(core.Session.remove)

    def events(self, after: int = 0, *, follow: bool = True) -> Iterator[core.Event]:
        """Iterate over the stored events after that `seq`, and with `follow` each new one."""
        return _Events(self._thread, functools.partial(self._handle.events, after, follow=follow))


class Client(threaded.ClientView):
    """A `kandev_trio.Client` whose methods block. Get one from `connect`."""

    create_session = _blocking_as(core.Client.create_session, Session)
    session = _blocking_as(core.Client.session, Session)
    sessions = _blocking_as(core.Client.sessions, each(Session))
    agents = _blocking(core.Client.agents)
    check_agent = _blocking(core.Client.check_agent)
    machines = _blocking(core.Client.machines)
    check_machine = _blocking(core.Client.check_machine)
    status = _blocking(core.Client.status)
    reload = _blocking(core.Client.reload)
    restart = _blocking(core.Client.restart)
    shutdown = _blocking(core.Client.shutdown)
    wait_runtime_unavailable = _blocking(core.Client.wait_runtime_unavailable)


class Supervisor(Client, threaded.SupervisorView):
    """A `kandev_trio.Supervisor` whose methods block. Get one from `open_supervisor`."""


@contextmanager
def _inside(block: AbstractAsyncContextManager[T], wrap: Wrap[T, U]) -> Iterator[U]:
    thread = TrioThread(block)
    thread.start()
    try:
        yield wrap(thread, thread.entered.result())
    finally:
        left = _leave(thread)
    left.result()


def _leave(thread: TrioThread) -> Future[None]:
    """Wait until the block has been left. A shutdown has a deadline, so a second Ctrl-C waits."""
    interrupt = None
    while True:
        try:
            left = thread.leave()
            left.exception()
            break
        except KeyboardInterrupt as error:
            interrupt = error
    if interrupt:
        raise interrupt
    return left


def open_supervisor(
    home: StrPath | None = None,
    *,
    grace: float = 5,
    serve_port: int | None = None,
    resume_stopped: bool = False,
) -> AbstractContextManager[Supervisor]:
    """Run a supervisor for a `with` block. See `kandev_trio.open_supervisor`.

    Leaving the block, by its end, an exception or Ctrl-C, is a shutdown: turns in flight are
    recorded `stopped`, and no process that an agent started is left running.
    """
    block = core.open_supervisor(
        home, grace=grace, serve_port=serve_port, resume_stopped=resume_stopped
    )
    return _inside(block, Supervisor)


def connect(home: StrPath | None = None) -> AbstractContextManager[Client]:
    """Connect to a running daemon for a `with` block. See `kandev_trio.connect`."""
    return _inside(core.connect(home), Client)
