"""The supervisor: its nursery tree, one turn, and how a shutdown stops that turn. Read this first.

An agent that is being shut down says anything: `end_turn`, an error, or nothing at all. So what it
says cannot tell an interrupted turn from a failed one. Only we know, and a cancel scope carries
that knowledge to every turn:

1. `Shutdown.begin` sets a **flag**, in the signal handler itself if a signal is the cause. A turn
   that was still running at that instant is Stopped, whatever its agent says afterwards. (One that
   had been cancelled keeps that outcome, and so does one that ended while its link was down.)
2. It then cancels the **shutdown scope**, in which every session's task runs.
3. Each turn in flight gets `trio.Cancelled` (`_run_turn`). Under a shield with a deadline, it
   asks its agent to give up, stores the last output and **records Stopped** (`_stop_turn`).
4. That commit sets the turn's **`done` event** (`_finish_turn`), and `Cancelled` goes on its way.
   The turns that were queued behind it are recorded Stopped too.

The rest of a shutdown is no more than leaving the blocks of the tree, from the inside out:

    store                       closed last
    `- clients                  get their last events
       `- notifier              runs `notify_command` for the turns that were stopped
          `- commits            a backlog behind another program's lock is committed, or fails
             `- runtimes        each agentctl is stopped, and all that it ran is swept
                |- executions   one task for each agent or check, which hears its frames
                `- shutdown scope
                   |- session   one task for each session that has work, and in it
                   |  `- turn   a cancel scope for each turn
                   `- task      a creation, a removal, a host program's callback

A shutdown that *keeps* the turns, as for a reload, has the same flag and scope. It only leaves out
what stops things: nothing more is said to the agents, and the next boot goes on from the store.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from functools import partial

import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.backend import recovery
from kandev_trio.backend.boot import Boot, BootOptions
from kandev_trio.backend.live_session import LiveSession, OpenTurn
from kandev_trio.backend.notifier import Notifier, open_notifier
from kandev_trio.backend.steps import Steps
from kandev_trio.protocol.errors import KandevError
from kandev_trio.protocol.info import TurnInfo
from kandev_trio.runtime.manager import Runtimes, open_runtimes
from kandev_trio.session import reports, transitions
from kandev_trio.storage.store import Store
from kandev_trio.support.shutdown import TURNS, Shutdown
from kandev_trio.support.tasks import Eventual, background, plain_nursery

log = logging.getLogger(__name__)

Serve = Callable[[Eventual[Boot]], Awaitable[None]]
"""Serves clients, from before the boot is ready until they have heard of its end."""


# The tree.


@asynccontextmanager
@enable_ki_protection
async def open_boot(
    options: BootOptions, shutdown: Shutdown, serve: Serve | None = None
) -> AsyncIterator[Boot]:
    """Run the tree, in a home that the caller holds. Leaving the block, in any way, is a shutdown.

    The tree is a task beside the block, not blocks around it. So a shutdown can begin and end while
    the block goes on, and the block can still await a turn and see it stopped.
    """
    ready = Eventual[Boot]()
    # The store lasts as long as the block, so that a cancel after the shutdown is still stored.
    with closing(Store(options.home, shutdown)) as store:
        async with plain_nursery() as nursery:
            nursery.start_soon(_run_tree, options, shutdown, store, serve, ready)
            try:
                yield await ready.wait()
            finally:
                shutdown.begin()


@enable_ki_protection
async def _run_tree(
    options: BootOptions,
    shutdown: Shutdown,
    store: Store,
    serve: Serve | None,
    ready: Eventual[Boot],
) -> None:
    """Return when the shutdown is complete. Raise the failure that caused it, if one did."""
    # A host's cancel would reach every task at once, before the flag is set: agentctl would die
    # while the turns still ran, and they would fail. So it reaches only `open_boot`, which then
    # begins the shutdown. Once recovery is over, every step of that has a deadline.
    with trio.CancelScope(shield=True):
        async with (
            _serving_clients(serve, ready, shutdown),
            open_notifier(options.config.notify_command, options.home, shutdown) as notifier,
            store.committing(),
            open_runtimes(shutdown) as runtimes,
        ):
            # For the same reason no exception may unwind these blocks. `guard` makes it a shutdown.
            run = partial(_run_sessions, options, shutdown, store, notifier, runtimes, ready)
            await shutdown.guard(run)
    if shutdown.failure:
        raise shutdown.failure


@asynccontextmanager
async def _serving_clients(
    serve: Serve | None, ready: Eventual[Boot], shutdown: Shutdown
) -> AsyncIterator[None]:
    async with plain_nursery() as clients:
        if serve:
            shutdown.start_soon(clients, partial(serve, ready))
        yield
        if ready.is_set():
            (await ready.wait()).close()
        else:  # The boot has failed, and there is nobody to say goodbye to.
            clients.cancel_scope.cancel()


async def _run_sessions(
    options: BootOptions,
    shutdown: Shutdown,
    store: Store,
    notifier: Notifier,
    runtimes: Runtimes,
    ready: Eventual[Boot],
) -> None:
    """The shutdown scope. Return when it has been cancelled, and all within has wound down."""
    # The executions are outside it, because a turn that is stopping must still hear its agent.
    async with background() as executions:
        with shutdown.scope:
            async with plain_nursery() as tasks:
                boot = Boot(
                    options, shutdown, store, notifier, runtimes, executions, tasks, _finish_turn
                )
                # Even if a shutdown has begun: only a turn that has been found can be stopped.
                with trio.CancelScope(shield=True):
                    await recovery.recover(boot)
                try:
                    boot.sessions.start(partial(_start_session, boot, tasks))
                    recovery.open_for_requests(boot)
                except Exception as error:  # Raised, it would cancel the turns with no flag set.
                    shutdown.fail(error)
                if not shutdown.failure:
                    ready.set(boot)
                await trio.sleep_forever()
        runtimes.at_exit(leave_running=shutdown.keeps_turns and not boot.sessions.all_at_rest)


# A session.


def _start_session(boot: Boot, tasks: trio.Nursery, session: LiveSession) -> None:
    boot.shutdown.start_soon(
        tasks, partial(_run_session, session, Steps(boot, session), boot.shutdown)
    )


async def _run_session(session: LiveSession, steps: Steps, shutdown: Shutdown) -> None:
    """Run a session's turns in order, for as long as it has a turn or an agent."""
    try:
        while not session.is_at_rest:
            try:
                if session.state.active:
                    await _run_turn(session, steps, shutdown)
                else:
                    await steps.take_next()  # Such as waiting for a slot, or beginning a turn.
            except Exception as bug:  # It costs this session's turn and agent, and no other's.
                await steps.contain(bug)
    except BaseException as error:
        if not isinstance(error, trio.Cancelled):  # Not even that bug could be recorded.
            shutdown.fail(error)
        if shutdown.keeps_turns:
            session.apply(reports.detach)  # The journal says that the agent works on, unheard.
        else:
            await _stop_session(session)
        raise
    # With no checkpoint since the loop's last look, so no prompt can have come in between.
    session.has_task = False


async def _stop_session(session: LiveSession) -> None:
    """Record any turn that is still open as Stopped, and end the agent. All sessions do at once."""
    try:
        session.apply(transitions.record_all_stopped)
    finally:
        if session.execution:
            await session.execution.stop_for_shutdown()
        for execution in session.executions:
            execution.abandon()


# A turn.


async def _run_turn(session: LiveSession, steps: Steps, shutdown: Shutdown) -> None:
    """Take the active turn from step to step, until it has ended.

    Two things can cut a step short. If the turn ends meanwhile, as when a person cancels it, that
    cancels its own scope, and this returns. A shutdown cancels the scope around all the sessions,
    so that `Cancelled` comes out of the turn's scope, and is observed here.
    """
    turn = session.open_turn(session.state.queue[0].id)
    try:
        with turn.scope, steps.location.reserved():
            async with steps.merger.turn():  # A merge that is cut short is undone on the way out.
                while session.state.active:
                    await steps.take_next()
    except trio.Cancelled:
        if not shutdown.keeps_turns:
            await _stop_turn(session, turn, shutdown)
        raise


async def _stop_turn(session: LiveSession, turn: OpenTurn, shutdown: Shutdown) -> None:
    """Record the turn as Stopped, after giving its agent a moment to finish what it is saying.

    The agent's answer may come first, and end the turn. That makes no difference: each end is
    judged by `session.turns.decide`, for which the flag outranks any answer.
    """
    # This task has been cancelled, so without a shield its first wait would raise again. Without
    # a deadline, an agent that ignores us would hold the shutdown up for ever. `TURNS` is the share
    # of the shutdown's grace by which all turns are to have ended.
    with shutdown.shield_until(TURNS):
        # If frames from a broken link are still coming in, they may show that it had ended before.
        await session.changes.until(lambda: not session.is_catching_up)
    try:
        session.apply(transitions.interrupt_for_shutdown)
        if session.execution and session.execution.runtime.is_linked:
            with shutdown.shield_until(TURNS):
                await turn.done.wait()
        session.apply(transitions.record_all_stopped)
    except Exception:  # It must not take the place of `Cancelled`. `_stop_session` tries again.
        log.exception("internal error in a shutdown", extra=session.log_fields())


def _finish_turn(turn: OpenTurn, end: TurnInfo | KandevError) -> None:
    """Release whoever waits for a turn. Each that ran or was awaited comes here exactly once.

    The session calls this right after the commit that stores the end, with no checkpoint between.
    So whoever sees `done` finds the outcome in the store, and whoever reads the outcome finds
    `done` set. If the end could not be stored, or the turn is kept for the next boot, the waiters
    get an error in its place.
    """
    turn.record(end)
    turn.scope.cancel()
    turn.done.set()
