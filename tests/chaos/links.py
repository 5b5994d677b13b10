"""The driver's connection to a supervisor: a daemon's `/ws`, or a host app's stdin and stdout."""

import itertools
import json
from contextlib import suppress

import trio
from trio_websocket import ConnectionClosed, HandshakeError, connect_websocket_url


class Closed(Exception):
    """The supervisor has hung up."""


class Link:
    def __init__(self, on_notification):
        self.closed = trio.Event()
        self.replaced = None  # From the start of a gap: an event, set when there is a new link.
        self._on_notification = on_notification
        self._ids = itertools.count(1)
        self._answers = {}
        self._news = trio.Event()
        self._sending = trio.StrictFIFOLock()

    async def ask(self, action, **payload):
        """Return the answering frame, whether a response or an error."""
        frame = {"id": next(self._ids), "type": "request", "action": action, "payload": payload}
        async with self._sending:
            with suppress(ConnectionClosed, trio.BrokenResourceError, trio.ClosedResourceError):
                await self._send(json.dumps(frame))
        await self.until(lambda: frame["id"] in self._answers)
        return self._answers.pop(frame["id"])

    async def until(self, holds):
        while not holds():
            if self.closed.is_set():
                raise Closed
            await self._news.wait()

    async def pump(self):
        async for text in self._receive():
            frame = json.loads(text)
            if frame["id"] is not None:
                self._answers[frame["id"]] = frame
            elif frame["type"] == "notification":  # An error ends a removed session's readers.
                self._on_notification(frame["action"], frame["payload"])
            self._wake()
        self.closed.set()
        self._wake()

    def _wake(self):
        self._news.set()
        self._news = trio.Event()


class SocketLink(Link):
    """After each notification it pauses, until `released` is set."""

    close_code = None
    pause = 0

    async def connect(self, nursery, address, released):
        self._released = released
        try:
            self._socket = await connect_websocket_url(
                nursery,
                address["url"].replace("http", "ws", 1) + "/ws",
                extra_headers=[(b"authorization", f"Bearer {address['token']}".encode())],
                max_message_size=1 << 26,
            )
        except (OSError, HandshakeError, ConnectionClosed) as error:
            raise Closed from error
        nursery.start_soon(self.pump)
        return self

    async def close(self):
        await self._socket.aclose()

    async def _send(self, text):
        await self._socket.send_message(text)

    async def _receive(self):
        try:
            while True:
                yield await self._socket.get_message()
                if self.pause:
                    await _wait_at_most(self.pause, self._released)
        except ConnectionClosed as closed:
            self.close_code = closed.reason.code


class PipeLink(Link):
    def __init__(self, on_notification, process):
        super().__init__(on_notification)
        self._process = process

    async def _send(self, text):
        await self._process.stdin.send_all(text.encode() + b"\n")

    async def _receive(self):
        unread = b""
        async for data in self._process.stdout:
            *lines, unread = (unread + data).split(b"\n")
            for line in lines:
                yield line


async def _wait_at_most(seconds, event):
    with trio.move_on_after(seconds):
        await event.wait()
