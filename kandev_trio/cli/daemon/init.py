"""As PID 1 of a container we inherit every orphan, and must reap them."""

import os
import signal
from contextlib import suppress
from typing import NoReturn

_FORWARDED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}


def continue_below_an_init() -> None:
    """Fork, and return in the child. Reaping in-process would steal Trio's exit statuses."""
    awaited = {signal.SIGCHLD, *_FORWARDED}
    # Blocked, they also queue for PID 1, which otherwise drops a signal that has no handler.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTOU, *awaited})
    if child := os.fork():
        _be_init(child, awaited)
    # In a group of its own, or it would get a terminal's Ctrl-C twice: directly, and forwarded.
    inherited_group = os.getpgrp()
    os.setpgid(0, 0)
    with suppress(OSError):
        if os.tcgetpgrp(0) == inherited_group:
            os.tcsetpgrp(0, os.getpid())
    signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _be_init(child: int, awaited: set[signal.Signals]) -> NoReturn:
    while True:
        if (received := signal.sigwait(awaited)) in _FORWARDED:
            os.kill(child, received)  # Not reaped yet, so the pid is still the child's.
        while (exited := os.waitpid(-1, os.WNOHANG))[0]:
            if exited[0] == child:
                status = os.waitstatus_to_exitcode(exited[1])
                os._exit(status if status >= 0 else 128 - status)
