"""stdout and stderr for the commands that stream. A reader that stalls never blocks the loop."""

import itertools
import os
import select
import shutil
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import trio

from kandev_trio.cli.render import advice, text
from kandev_trio.protocol.requests import Status
from kandev_trio.protocol.validation import spell_duration
from kandev_trio.support.tasks import Outbox, plain_nursery

STDOUT, STDERR = 1, 2

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_SPIN_SECONDS = 0.1
_QUIET_BEFORE_SPINNER_SECONDS = 0.3
_ERASE_TO_END_OF_LINE = "\x1b[K"
_SAVE_CURSOR, _RESTORE_CURSOR = "\x1b7", "\x1b8"


class OutputClosed(Exception):
    """The pipe or terminal is gone."""


class Screen:
    def __init__(self) -> None:
        self.paint_out, self.paint_err = text.Palette(STDOUT), text.Palette(STDERR)
        self.is_asking = False
        self._pieces: Outbox[tuple[int, str]] = Outbox()
        self.shared = os.path.sameopenfile(STDOUT, STDERR)
        self._columns = dict.fromkeys((STDOUT, STDERR), 0)
        self._spinning = False
        self._last_write = trio.current_time()

    def write(self, piece: str, fd: int = STDOUT) -> None:
        if not piece:
            return
        self._erase_spinner()
        _, newline, rest = piece.rpartition("\n")
        column = text.width(text.unstyled(rest)) + (0 if newline else self._columns[fd])
        for each in self._columns if self.shared else (fd,):
            self._columns[each] = column
        self._last_write = trio.current_time()
        self._pieces.put((fd, piece))

    def end_line(self, fd: int = STDOUT) -> None:
        if self._columns[fd]:
            self.write("\n", fd)

    def line(self, line: str, fd: int = STDOUT) -> None:
        self.end_line(fd)
        self.write(line + "\n", fd)

    def tell(self, message: str, style: str | None = None) -> None:
        """A message to the person."""
        self.line(self.paint_err(text.safe(message), style), STDERR)

    def echoed_newline(self) -> None:
        """The person pressed Enter, which the terminal has shown."""
        for each in self._columns if self.shared else (STDERR,):
            self._columns[each] = 0

    async def drained(self) -> None:
        await self._pieces.taken()

    async def spin(self, label: Callable[[], str]) -> None:
        """Show the elapsed time, behind the cursor, while nothing arrives."""
        began = trio.current_time()
        try:
            for frame in itertools.cycle(_SPINNER):
                await trio.sleep(_SPIN_SECONDS)
                now, columns = trio.current_time(), shutil.get_terminal_size().columns
                used = self._columns[STDERR]
                room = columns - 2 - ((used - 1) % columns + 1 if used else 0)
                quiet = now - self._last_write > _QUIET_BEFORE_SPINNER_SECONDS
                if quiet and room > 10 and not self.is_asking:
                    shown = text.one_line(f"{frame} {int(now - began)}s {label()}", room)
                    drawn = self.paint_err(f" {shown}" if used else shown, "dim")
                    self._spinning = True
                    self._pieces.put(
                        (STDERR, f"{_SAVE_CURSOR}{drawn}{_ERASE_TO_END_OF_LINE}{_RESTORE_CURSOR}")
                    )
                    await self.drained()
        finally:
            self._erase_spinner()

    def _erase_spinner(self) -> None:
        if self._spinning:
            self._spinning = False
            self._pieces.put((STDERR, _ERASE_TO_END_OF_LINE))

    async def _write_all(self) -> None:
        async for pieces in self._pieces:
            await trio.to_thread.run_sync(_write, pieces, abandon_on_cancel=True)


def _write(pieces: list[tuple[int, str]]) -> None:
    for fd, run in itertools.groupby(pieces, lambda piece: piece[0]):
        data = memoryview("".join(piece for _, piece in run).encode(errors="replace"))
        try:
            while data:
                select.select([], [fd], [])  # Whoever shares the terminal may have unblocked it.
                data = data[os.write(fd, data) :]
        except OSError as error:
            raise OutputClosed from error


@asynccontextmanager
async def open_screen() -> AsyncIterator[Screen]:
    """What was written before the block ended, or failed, is still printed."""
    screen, failure = Screen(), None
    async with plain_nursery() as nursery:
        nursery.start_soon(screen._write_all)
        try:
            yield screen
        except Exception as error:
            failure = error
            screen.end_line()
        screen._pieces.close()
    if failure:
        raise failure


def report(screen: Screen, output_format: str, data: object, message: str) -> None:
    """Print a verb's result: `data` for programs, `message` for people."""
    if output_format == "json":
        screen.write(text.json_line(data))
    elif output_format == "text":
        screen.tell(message)


def warn_of_full_disk(screen: Screen, status: Status) -> None:
    """Every verb says so, and names the way out."""
    if status.disk_full:
        way_out = f"Free some space, or remove a session: {advice.command('rm', 'SESSION')}"
        screen.tell(f"Warning: the disk is full, so no turn can start. {way_out}", "yellow")


def tell_of_gap(screen: Screen, seconds: float | None) -> None:
    """The command goes on by itself, so a question that is being asked stays open."""
    if seconds is None:
        reminder = " The question above still waits for your answer." * screen.is_asking
        screen.tell(f"The daemon is back.{reminder}", "dim")
    else:
        longest = spell_duration(seconds)
        screen.tell(f"Waiting for the daemon, up to {longest}. Its turns keep running.", "dim")
