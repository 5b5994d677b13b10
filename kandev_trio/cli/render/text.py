"""Makes text from agents and users safe and tidy for a terminal."""

import os
import re
import unicodedata
from datetime import UTC, datetime

import click

from kandev_trio.protocol import codec
from kandev_trio.protocol.events import Usage

Line = tuple[str, str | None]
"""A text and its style, which is a colour, `dim`, `bold` or None."""

# Control characters but newline and tab, and those that reorder text to disguise a command.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    """Spell out control characters, so that a terminal shows them and does not obey them."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def json_line(item: object) -> str:
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", codec.encode(item).decode()) + "\n"


def width(text: str) -> int:
    """How many columns of a terminal the text takes."""
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(letter) else 1 + (unicodedata.east_asian_width(letter) in "WF")
        for letter in text
    )


def one_line(text: str, columns: int) -> str:
    """The text made safe, with its white space collapsed, and cut to fit the columns."""
    text = " ".join(safe(text[: 20 * columns]).split())
    if width(text) <= columns:
        return text
    text = text[: columns - 1]
    while width(text) >= columns:
        text = text[:-1]
    return text + "…"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def is_terminal(fd: int) -> bool:
    return os.isatty(fd) and os.environ.get("TERM") != "dumb"


class Palette:
    """Colours for one output, or none if it is no terminal or `NO_COLOR` is set."""

    def __init__(self, fd: int) -> None:
        self._enabled = is_terminal(fd) and not os.environ.get("NO_COLOR")

    def __call__(self, text: str, style: str | None) -> str:
        if not (self._enabled and style and text):
            return text
        if style in ("dim", "bold"):
            return click.style(text, dim=style == "dim" or None, bold=style == "bold" or None)
        return click.style(text, fg=style)


def seconds_between(start: str, end: str | None = None) -> float:
    until = datetime.fromisoformat(end) if end else datetime.now(UTC)
    return max(0, (until - datetime.fromisoformat(start)).total_seconds())


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def age(at: str) -> str:
    seconds = int(seconds_between(at))
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{seconds // length}{unit}"
    return f"{seconds}s"


def clock_time(at: str) -> str:
    """A time on the reader's own clock, with as much of its date as they need."""
    then, now = datetime.fromisoformat(at).astimezone(), datetime.now().astimezone()
    if then.date() == now.date():
        return f"{then:%H:%M:%S}"
    return f"{then:%a %H:%M}" if 0 <= (then - now).days < 6 else f"{then:%Y-%m-%d %H:%M}"


def cost(usage: Usage) -> str | None:
    if usage.cost is None:
        return None
    amount = f"{usage.cost:.4f}" if 0 < usage.cost < 0.01 else f"{usage.cost:.2f}"
    currency = one_line(usage.currency or "", 4)
    return f"${amount}" if usage.currency == "USD" else f"{amount} {currency}"


def tokens(usage: Usage) -> str | None:
    counts = ((usage.input_tokens, "in"), (usage.output_tokens, "out"))
    known = ", ".join(f"{count:,} {way}" for count, way in counts if count is not None)
    return f"tokens {known}" if known else None


def unstyled(text: str) -> str:
    return click.unstyle(text) if "\x1b" in text else text
