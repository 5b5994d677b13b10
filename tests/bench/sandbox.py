"""What a sandbox costs. Run it as `tests/real/offline.sh python -m tests.bench.sandbox`."""

import argparse
import os
import socketserver
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil
import trio

import kandev_trio
from tests.harness import make_repository
from tests.real.conftest import has_routes

MIB = 2**20


class Download(socketserver.StreamRequestHandler):
    """Answers `GET /N` with N MiB."""

    def handle(self):
        size = int(self.rfile.readline().split()[1][1:])
        while self.rfile.readline().strip():
            pass
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n" % (size * MIB))
        block = bytes(MIB)
        for _ in range(size):
            self.wfile.write(block)


async def start_and_memory(session):
    """From the prompt to `agent.started`, and the resident MiB of the agent's whole tree."""
    began = time.perf_counter()
    turn = await session.prompt("/say hello")
    async for event in turn.events():
        if isinstance(event, kandev_trio.AgentStarted):
            seconds, root = time.perf_counter() - began, psutil.Process(event.pid)
    resident = sum(each.memory_info().rss for each in (root, *root.children(recursive=True)))
    await session.cancel(stop_agent=True)
    return seconds, resident / MIB


async def rate(session, url):
    """MB/s of a download that the session's check makes."""
    curl = f"curl -sSf --noproxy '' -o /dev/null -w '%{{speed_download}}' {url}"
    turn = await session.prompt("/say hello", until=curl, max_attempts=1)
    (check,) = [it async for it in turn.events() if isinstance(it, kandev_trio.CheckEnded)]
    return float(check.output) / 1e6


async def main(scratch, url, rounds):
    (scratch / "work").mkdir()
    make_repository(scratch / "work")
    async with kandev_trio.open_supervisor(scratch / "home") as supervisor:
        usual = {"agent": "demo", "cwd": scratch / "work", "allow": ["fetch(localhost)"]}
        sessions = {
            "worktree": await supervisor.create_session(**usual, worktree=True),
            "sandbox": await supervisor.create_session(**usual, sandbox=True),
        }
        figures = {name: [] for name in sessions}
        for _ in range(rounds):  # In turn, so that a busy moment falls on both.
            for name, session in sessions.items():
                figures[name].append((*await start_and_memory(session), await rate(session, url)))
                await session.cancel(stop_agent=True)
    for name, rows in figures.items():
        start, memory, speed = map(statistics.median, zip(*rows, strict=True))
        print(f"{name}: start {start:.3f} s, {memory:.1f} MiB, download {speed:.0f} MB/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--mib", type=int, default=512)
    options = parser.parse_args()
    if has_routes():
        sys.exit(__doc__)
    with (
        tempfile.TemporaryDirectory(prefix="bench-") as scratch,
        socketserver.TCPServer(("127.0.0.1", 0), Download) as server,
    ):
        os.environ["HOME"] = scratch
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://localhost:{server.server_address[1]}/{options.mib}"
        trio.run(main, Path(scratch), url, options.rounds)
