"""Turns an agent's stdout into JSON messages, whatever else it prints there."""

import re
from contextlib import suppress

import orjson

from kandev_trio.protocol import limits
from kandev_trio.protocol.values import TOO_DEEP, Json

_OBJECT_START = re.compile(r'\{\s*"')
_ESCAPE = re.compile(
    r"\\(?:ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?P<lone>ud[89a-f][0-9a-f]{2})|\\)", re.I
)
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]|(?P<not_json>NaN|-?Infinity)', re.DOTALL)


class LineTooLong(Exception):
    """The agent wrote a line over the limit."""


class LineSplitter:
    """Splits a stream into lines, in linear time: a byte is scanned once, copied at most twice."""

    def __init__(self, limit: int = limits.LINE_BYTES) -> None:
        self._limit = limit
        self._unfinished = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """Return the lines that `data` completes, without their newlines. Raises LineTooLong."""
        *lines, rest = data.split(b"\n")
        if len(self._unfinished) + len(lines[0] if lines else rest) > self._limit:
            self._unfinished.clear()
            raise LineTooLong
        if lines and self._unfinished:
            lines[0] = b"".join((self._unfinished, lines[0]))
            self._unfinished.clear()
        self._unfinished += rest
        return lines


def parse(line: bytes) -> dict[str, Json] | None:
    """Return the JSON object in this line, or None if it holds none."""
    try:
        message = orjson.loads(line)
    except orjson.JSONDecodeError:
        message = None
        with suppress(orjson.JSONDecodeError):
            message = orjson.loads(repair(line))
    return message if type(message) is dict else None


def repair(line: bytes) -> str:
    """Make valid JSON of a message that orjson refuses, or return "" if the line holds none.

    Real agents send invalid UTF-8, lone surrogates, NaN, deep nesting and terminal escapes.
    """
    text = line.decode(errors="replace")
    start = _OBJECT_START.search(text)
    # A terminal escape may come first, with no newline. Plain words make it a log line.
    if start is None or ((prefix := text[: start.start()].strip()) and prefix.isprintable()):
        return ""
    text = _ESCAPE.sub(lambda found: "\ufffd" if found["lone"] else found[0], text[start.start() :])
    return _first_object(text)


def _first_object(text: str) -> str:
    """Return the object that `text` begins with, or "" if it never ends.

    What is nested too deeply is cut, NaN becomes null, and a terminal escape after it is dropped.
    """
    kept, depth, keep_from = [], 0, 0
    for token in _TOKEN.finditer(text):
        if token[0] in ("[", "{"):
            depth += 1
            if depth == limits.JSON_DEPTH + 1:
                kept.append(f'{text[keep_from : token.start()]}"{TOO_DEEP}"')
        elif token[0] in ("]", "}"):
            depth -= 1
            if depth == limits.JSON_DEPTH:
                keep_from = token.end()
            elif depth == 0:
                end = token.end() if text.startswith("\x1b", token.end()) else len(text)
                return "".join(kept) + text[keep_from:end]
        elif token["not_json"] and depth <= limits.JSON_DEPTH:
            kept.append(f"{text[keep_from : token.start()]}null")
            keep_from = token.end()
    return ""
