"""A verb's stdout and stderr.

Writing only queues text. One task hands it to a thread, in order, so a reader that stalls never
blocks Trio's loop, and a Ctrl-C or a shutdown is still seen. A verb that prints without end calls
`drained`, so that such a reader costs no memory either.
"""

import itertools
import os
import select
import shutil
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager

import trio

from kandev_trio.cli.render import text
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
    """Knows the cursor's column, so that messages and the spinner never split a line of text."""

    def __init__(self, output_format: str = "text") -> None:
        self.format = output_format
        """What `--format` asks for: `text`, `json`, `quiet` or `result`."""
        self.paint_out, self.paint_err = text.Palette(STDOUT), text.Palette(STDERR)
        self.is_asking = False
        self._pieces: Outbox[tuple[int, str]] = Outbox()
        self.shared = os.path.sameopenfile(STDOUT, STDERR)
        """Whether both go to one terminal or file, and so have one cursor."""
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

    def lines(self, lines: Iterable[text.Line]) -> None:
        """Print on stdout, made safe and painted."""
        for line, style in lines:
            self.line(self.paint_out(text.safe(line), style))

    def tell(self, message: str, style: str | None = None) -> None:
        """Print a message for the person, on stderr."""
        self.line(self.paint_err(text.safe(message), style), STDERR)

    def note(self, message: str, style: str | None = None) -> None:
        """Tell something that is only a courtesy, so only in the text format."""
        if self.format == "text":
            self.tell(message, style)

    def tell_lines(self, lines: Iterable[text.Line]) -> None:
        for line, style in lines:
            self.tell(line, style)

    def warn(self, message: str) -> None:
        self.tell(f"Warning: {message}", "yellow")

    def json(self, item: object) -> None:
        self.write(text.json_line(item))

    def table(self, rows: Sequence[Sequence[text.Line]]) -> None:
        """Lay out cells, each a text and its style, in columns."""
        widths = [max(text.width(cell) for cell, _ in column) for column in zip(*rows, strict=True)]
        for row in rows:
            padded = (
                self.paint_out(cell, style) + " " * (room - text.width(cell))
                for (cell, style), room in zip(row, widths, strict=True)
            )
            self.write("  ".join(padded).rstrip() + "\n")

    def facts(self, facts: Iterable[tuple[str, str, str | None]]) -> None:
        """Print a table of labels, each with a text and its style."""
        self.table([[(text.safe(key), "dim"), (text.safe(it), style)] for key, it, style in facts])

    def report(self, data: object, message: str) -> None:
        """Print a verb's result: `data` for programs, or `message` for people."""
        if self.format == "json":
            self.json(data)
        self.note(message)

    def echoed_newline(self) -> None:
        """Note that the person pressed Enter, which has moved the cursor to a new line."""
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
async def open_screen(output_format: str = "text") -> AsyncIterator[Screen]:
    """Give a screen, and on leaving wait until all that was written to it has been printed.

    An error is held back until then, because inside the nursery it would cancel the writer.
    """
    screen, failure = Screen(output_format), None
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
