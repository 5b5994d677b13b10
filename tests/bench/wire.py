"""The one client that every server is measured with. While the clock runs it only stores bytes."""

import http.client
import json
import re
import socket
import struct
import time
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from statistics import mode

PATIENCE_SECONDS = 120
# A peer may drop a turn's end along with its events.
SILENCE_SECONDS = 10
_MARKER = re.compile(rb"@[abcp]\d{8}")
_STAMP = re.compile(rb"@p\d{8}:(\d+);")


@dataclass
class Recording:
    """What one turn delivered, and when each piece arrived, in monotonic nanoseconds."""

    began: int = field(default_factory=time.monotonic_ns)
    pieces: list = field(default_factory=list)

    def fill(self, read, end, stall=0):
        """Read until `end` is seen, or nothing more comes."""
        time.sleep(stall)
        tail = b""
        try:
            while data := read():
                self.pieces.append((time.monotonic_ns(), data))
                if end in data or end in tail + data[: len(end)]:
                    break
                tail = (tail + data[-len(end) :])[-len(end) :]
        except TimeoutError:
            pass
        return self

    @property
    def data(self):
        return b"".join(data for _, data in self.pieces)

    @property
    def seconds(self):
        return (self.pieces[-1][0] - self.began) / 1e9

    @property
    def delivered(self):
        return len(set(_MARKER.findall(self.data)))

    def doubled(self, repeats):
        """How many markers came too often. `repeats` has the right count for each kind's letter.

        Without one, the kind's most common count is taken, since an event may repeat its text.
        """
        counts = defaultdict(list)
        for marker, count in Counter(_MARKER.findall(self.data)).items():
            counts[chr(marker[1])].append(count)
        right = {kind: repeats.get(kind) or mode(each) for kind, each in counts.items()}
        return sum(count > right[kind] for kind, each in counts.items() for count in each)

    @property
    def latencies_ms(self):
        arrivals, tail = {}, b""
        for at, data in self.pieces:
            for stamp in _STAMP.findall(tail + data):
                arrivals.setdefault(int(stamp), at)
            tail = (tail + data)[-40:]
        return [(at - written) / 1e6 for written, at in arrivals.items()]


def connect(port):
    return http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_SECONDS)


def request(port, path, body=None, token=None):
    """POST if there is a body, else GET."""
    headers = {"Content-Type": "application/json"}
    if token:
        headers["Authorization"] = f"Bearer {token}"
    with closing(connect(port)) as link:
        if body is None:
            link.request("GET", path, headers=headers)
        else:
            link.request("POST", path, json.dumps(body), headers)
        response = link.getresponse()
        data = response.read()
    if response.status >= 300:
        raise RuntimeError(f"{path} answered {response.status}: {data[:300]!r}")
    return json.loads(data or "null")


class WebSocket:
    def __init__(self, port, path, token, silence=SILENCE_SECONDS):
        self._socket = socket.create_connection(("127.0.0.1", port), PATIENCE_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.sendall(
            f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nAuthorization: Bearer {token}\r\n"
            "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
            "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n".encode()
        )
        self._file = self._socket.makefile("rb", 1 << 18)
        if b" 101" not in (status := self._file.readline()):
            raise RuntimeError(f"{path} answered {status!r}")
        while self._file.readline().strip():
            pass
        self._socket.settimeout(silence)
        self._requests = 0

    def close(self):
        self._file.close()
        self._socket.close()

    def send(self, action, **payload):
        self._requests += 1
        frame = {"id": f"r{self._requests}", "type": "request", "action": action}
        self._write(0x1, json.dumps({**frame, "payload": payload}).encode())
        return frame["id"]

    def ask(self, action, **payload):
        wanted = self.send(action, **payload)
        while (frame := json.loads(self.read())).get("id") != wanted:
            pass
        if frame["type"] == "error":
            raise RuntimeError(f"{action} failed: {frame['payload']}")
        return frame["payload"]

    def read(self):
        """The next message, or nothing once the connection has closed."""
        message = b""
        while head := self._file.read(2):
            opcode, size = head[0] & 0xF, head[1]
            if size >= 126:
                size = int.from_bytes(self._file.read(2 if size == 126 else 8))
            data = self._file.read(size)
            if opcode == 0x8:
                break
            if opcode == 0x9:
                self._write(0xA, data)
            elif opcode != 0xA:
                message += data
                if head[0] & 0x80:
                    return message
        return b""

    def _write(self, opcode, data):
        size = [0x80 | len(data)] if len(data) < 126 else b"\xfe" + struct.pack("!H", len(data))
        self._socket.sendall(bytes([0x80 | opcode, *size, 0, 0, 0, 0]) + data)  # A mask of zeros.
