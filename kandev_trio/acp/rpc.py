"""JSON-RPC 2.0 with one peer. Messages are handled synchronously, in the order of arrival."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

import attrs
import orjson

from kandev_trio.acp.untrusted import count_at
from kandev_trio.protocol import codec, limits
from kandev_trio.protocol.values import TOO_DEEP, Json

PARSE_ERROR = -32700
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
RESOURCE_NOT_FOUND = -32002
REQUEST_CANCELLED = -32800

Message = dict[str, Json]


@attrs.define(eq=False, repr=False)
class Rpc:
    """One JSON-RPC peer, with no I/O of its own: lines come through `receive` and go to `write`.

    `on_notification` gets a method and its params. `on_request` gets the id first, and must see
    to it that `respond` or `refuse` is called.
    """

    _write: Callable[[bytes], None]
    _on_notification: Callable[[str, Json], None]
    _on_request: Callable[[Json, str, Json], None]
    _ids: Iterator[int] = attrs.Factory(lambda: itertools.count(1))
    _awaited: dict[int, Callable[[Message], None]] = attrs.Factory(dict)
    _last_sent_a_notification: bool = False

    def receive(self, line: bytes) -> bool:
        """Handle one line. Return whether it was a message."""
        message = parse(line)
        if message is None:
            return False
        method = message.get("method")
        if type(method) is not str:
            answered = self._answered_by(message)
            if type(answered) not in (int, float) or answered not in self._awaited:
                return False
            if "result" not in message and "error" not in message:
                return False  # A log line that happens to have an id.
            self._awaited.pop(answered)(message)
        elif "id" in message:
            self._on_request(_exact_id(message["id"], line), method, message.get("params"))
        else:
            self._on_notification(method, message.get("params"))
        return True

    def request(self, method: str, params: Json, on_response: Callable[[Message], None]) -> int:
        """Send a request, and return its id. `on_response` gets the whole result or error."""
        request_id = next(self._ids)
        self._awaited[request_id] = on_response
        self._send({"id": request_id, "method": method, "params": params})
        return request_id

    def notify(self, method: str, params: Json) -> None:
        self._send({"method": method, "params": params})

    def respond(self, request_id: Json, result: Json) -> None:
        self._answer(request_id, result=result)

    def refuse(self, request_id: Json, code: int, message: str, data: Json = None) -> None:
        """Answer the peer's request with an error."""
        error = {"code": code, "message": message}
        self._answer(request_id, error=error if data is None else error | {"data": data})

    def _answered_by(self, response: Message) -> Json:
        """The id of the request that a response ends.

        An error with a null id says that the agent could not read a line of ours. No other answer
        will come, so it ends the newest open request, unless that line was only a notification.
        """
        unread = response.get("id", 0) is None and count_at(response, "error", "code") is not None
        if unread and not self._last_sent_a_notification:
            return max(self._awaited, default=None)
        return response.get("id")

    def _send(self, message: Message) -> None:
        self._last_sent_a_notification = "id" not in message
        self._write(codec.encode({"jsonrpc": "2.0", **message}) + b"\n")

    def _answer(self, request_id: Json, **outcome: Json) -> None:
        # The id goes back exactly as it came, and orjson writes no integer beyond 64 bits.
        self._write(json.dumps({"jsonrpc": "2.0", "id": request_id, **outcome}).encode() + b"\n")


def _exact_id(parsed: Json, line: bytes) -> Json:
    """Return a request's id as the peer wrote it, so that it will recognise the response."""
    if type(parsed) is float:  # orjson reads an integer beyond 64 bits as a float.
        with suppress(ValueError, RecursionError):
            return json.loads(repair(line)).get("id", parsed)
    return parsed if type(parsed) in (str, int, float) else None


# Lines: finding messages in a stream, and repairing those that are not quite JSON.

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
