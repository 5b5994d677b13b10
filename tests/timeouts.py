"""A pytest plugin that makes a time-out fail its own test, and no other.

pytest-timeout raises from a signal handler, wherever the main thread is. A test that hangs is
nearly always inside an event loop, and the exception then abandons that loop half way. The next
`trio.run` finds its thread taken, and the old tasks' `finally` blocks run inside some later test.
So we keep pytest-timeout's settings, and deliver the failure in a way that each loop can survive.
"""

import signal
import sys
import traceback

import pytest
import trio
from pytest_timeout import is_debugging

# How long a cancelled test may take to unwind. It may have a supervisor to shut down.
UNWIND_SECONDS = 30

_REPORT = pytest.StashKey[str]()
_abandoned = []


def pytest_timeout_set_timer(item, settings):
    def on_alarm(number, frame):
        if is_debugging():
            return
        is_first = _REPORT not in item.stash
        if is_first:
            item.stash[_REPORT] = f"Timed out after {settings.timeout:g} s.\n{_stacks()}"
        error = pytest.fail.Exception(item.stash[_REPORT], pytrace=False)
        if not trio.lowlevel.in_trio_run():
            _raise_in_the_test(error)
        elif is_first:
            # When such a callback raises, Trio cancels every task and waits for them.
            trio.lowlevel.current_trio_token().run_sync_soon(_raise, error)
        else:
            # It is shielded, or it blocks Trio's thread. Keep its tasks from ever being collected.
            _abandoned.append(trio.lowlevel.current_root_task())
            raise error

    signal.signal(signal.SIGALRM, on_alarm)
    signal.setitimer(signal.ITIMER_REAL, settings.timeout, UNWIND_SECONDS)
    return True


def pytest_timeout_cancel_timer():
    signal.setitimer(signal.ITIMER_REAL, 0)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Report the time-out itself, not the `TrioInternalError` that carries it."""
    try:
        return (yield)
    except BaseException as error:
        if _REPORT not in item.stash:
            raise
        # An abandoned `trio.run` gives up this thread only when its frame is freed.
        traceback.clear_frames(error.__traceback__)
        raise pytest.fail.Exception(item.stash[_REPORT], pytrace=False) from None


def _raise(error):
    raise error


def _raise_in_the_test(error):
    """Playwright's loop runs in a greenlet that later tests need, so raise in the main one."""
    if greenlet := sys.modules.get("greenlet"):
        main = greenlet.getcurrent()
        while main.parent:
            main = main.parent
        main.throw(error)
    else:
        raise error


def _stacks():
    """Where each thread is, and each Trio task of the main thread."""
    stacks = {
        f"Thread {ident}": traceback.extract_stack(frame, limit=12)
        for ident, frame in sys._current_frames().items()
    }
    tasks = [trio.lowlevel.current_root_task()] if trio.lowlevel.in_trio_run() else []
    while tasks:
        task = tasks.pop()
        stacks[repr(task)] = traceback.StackSummary.extract(task.iter_await_frames())
        for nursery in task.child_nurseries:
            tasks.extend(nursery.child_tasks)
    return "\n".join(f"{name}\n{''.join(stack.format())}" for name, stack in stacks.items())
