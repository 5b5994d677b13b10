"""Signals as a shutdown, for the commands that are the supervisor themselves."""

import signal

from kandev_trio.backend.shutdown import Shutdown


class StopSignals:
    """Sets the shutdown flag in the handler itself, before any task can observe an agent's end."""

    def __init__(self) -> None:
        self.received = False
        self._shutdown: Shutdown | None = None
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGINT, self._on_signal)
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # As `nohup` asks.
            signal.signal(signal.SIGHUP, self._on_signal)

    def new_shutdown(self, grace: float) -> Shutdown:
        self._shutdown = Shutdown(grace)
        if self.received:
            self._shutdown.begin()
        return self._shutdown

    def _on_signal(self, *_: object) -> None:
        again, self.received = self.received, True
        if self._shutdown and again:
            self._shutdown.hurry()
        elif self._shutdown:
            self._shutdown.begin()
