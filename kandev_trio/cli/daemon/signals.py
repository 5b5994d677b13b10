"""Signals as a shutdown, for the commands that are the supervisor themselves."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from kandev_trio.support.shutdown import Shutdown

_STOPS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


class StopSignals:
    """Sets the shutdown flag in the handler itself, before any task can observe an agent's end."""

    def __init__(self) -> None:
        self.keep_turns = False
        """Whether SIGTERM and SIGHUP leave the agents at work."""
        self._first: int | None = None
        self._shutdown: Shutdown | None = None
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGINT, self._on_signal)
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # As `nohup` asks.
            signal.signal(signal.SIGHUP, self._on_signal)

    @property
    def received(self) -> bool:
        return self._first is not None

    @property
    def stops_turns(self) -> bool:
        """Whether one has come that asks for the turns to be stopped."""
        return self.received and (self._first == signal.SIGINT or not self.keep_turns)

    def new_shutdown(self, grace: float) -> Shutdown:
        self._shutdown = Shutdown(grace)
        if self.received:
            self._begin(self._shutdown)
        return self._shutdown

    @contextmanager
    def held_back(self) -> Iterator[int]:
        """For an exec. Gives the pipe for `let_through`, on the other side.

        Only this thread can block signals. One that goes to another thread leaves its number there.
        """
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        trios = signal.set_wakeup_fd(writing)
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPS)
        try:
            yield reading
        finally:
            signal.set_wakeup_fd(trios, warn_on_full_buffer=False)
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            os.close(reading)
            os.close(writing)

    def let_through(self, pipe: int) -> None:
        """After an exec: act on the signals that came during it."""
        with open(pipe, "rb") as numbers:
            for number in numbers.read():
                if number in _STOPS:
                    self._on_signal(number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPS)

    def _on_signal(self, number: int, *_: object) -> None:
        again, self._first = self.received, self._first or number
        if self._shutdown and again:
            self._shutdown.hurry()
        elif self._shutdown:
            self._begin(self._shutdown)

    def _begin(self, shutdown: Shutdown) -> None:
        shutdown.begin(keep_turns=not self.stops_turns)
