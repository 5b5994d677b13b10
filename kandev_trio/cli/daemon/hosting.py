"""What a command needs to be the supervisor itself: a log, and signals that begin a shutdown.

`serve` builds on those two. `as_supervisor` is all of `--standalone`, after which nothing runs on.
"""

import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

import trio

from kandev_trio.api.local import LocalPort
from kandev_trio.backend.boot import BootOptions
from kandev_trio.cli import exits
from kandev_trio.cli.render import text
from kandev_trio.cli.render.screen import STDERR, open_screen
from kandev_trio.cli.runner import Work
from kandev_trio.protocol import limits
from kandev_trio.supervisor import open_boot
from kandev_trio.support import system
from kandev_trio.support.home import Home
from kandev_trio.support.shutdown import Shutdown
from kandev_trio.support.tasks import background

GRACE_SECONDS = 5
_LAST_OUTPUT_SECONDS = 0.5
_STOPS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
LOG_FILE_BYTES = 2 * limits.MIB
_IDS = ("session_id", "turn_id")


async def as_supervisor(home: Home, output_format: str, work: Work) -> int | None:
    # A CI job's log should have the warnings. At a terminal they would only repeat the outcome.
    start_logging(logging.ERROR if text.is_terminal(STDERR) else logging.WARNING)
    system.raise_descriptor_limit()
    config = home.read_config()
    shutdown = StopSignals().new_shutdown(GRACE_SECONDS)
    async with (
        home.hold(serves_api=False),
        open_boot(BootOptions(home, config), shutdown) as boot,
        background() as nursery,
    ):

        async def give_up_on_stalled_reader() -> None:
            await boot.subscriptions.closed.wait()
            nursery.cancel_scope.deadline = trio.current_time() + _LAST_OUTPUT_SECONDS

        nursery.start_soon(give_up_on_stalled_reader)
        async with open_screen(output_format) as screen:
            return await work(LocalPort(boot), screen)
    return exits.STOPPED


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
        """Whether the first signal stops the turns: SIGINT always, the others unless kept."""
        return self.received and (self._first == signal.SIGINT or not self.keep_turns)

    def new_shutdown(self, grace: float) -> Shutdown:
        self._shutdown = Shutdown(grace)
        if self.received:
            self._shutdown.begin(keep_turns=not self.stops_turns)
        return self._shutdown

    @contextmanager
    def held_back(self) -> Iterator[int]:
        """Hold stop signals back during an exec, and give the pipe that `let_through` reads after.

        Only this thread can block signals. One that goes to another thread is not kept pending
        across the exec, so its number is written to the pipe.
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
            self._shutdown.begin(keep_turns=not self.stops_turns)


def _ids(record: logging.LogRecord) -> dict[str, str]:
    return {name: found for name in _IDS if (found := getattr(record, name, None))}


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        ids = "".join(f" {name}={found}" for name, found in _ids(record).items())
        return f"{_time(record)} {record.levelname} {text.safe(record.message)}{ids}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _time(record), "level": record.levelname, "logger": record.name}
        line["message"] = super().format(record).encode(errors="replace").decode()
        return text.json_line(line | _ids(record)).rstrip()


def start_logging(level: int, log_format: str = "text", file: Path | None = None) -> None:
    """Log to stderr, or to `file`, of which one full predecessor is kept."""
    handler: logging.Handler = logging.StreamHandler()
    if file:
        handler = _PrivateLog(file, maxBytes=LOG_FILE_BYTES, backupCount=1, encoding="utf-8")
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(level=level, handlers=[handler])
    logging.raiseExceptions = False  # A full disk or a closed terminal costs log lines, no more.


class _PrivateLog(RotatingFileHandler):
    def rotate(self, source: str, dest: str) -> None:
        super().rotate(source, dest)
        Path(source).touch(0o600)
