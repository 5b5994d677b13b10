"""`run` on a real terminal."""

import json
import os
import pty
import sys
from contextlib import asynccontextmanager

import trio

from tests.harness import COMMAND, PATIENCE_SECONDS

RED = "\x1b[31m"
ATTACH = """
import os, sys
os.login_tty(os.open(sys.argv[1], os.O_RDWR))
os.execv(sys.argv[2], sys.argv[2:])
"""


class Terminal:
    def __init__(self, stream, running):
        self.type, self.running, self.shown = stream.send_all, running, b""
        self._stream = stream

    async def shows(self, text):
        with trio.fail_after(PATIENCE_SECONDS):
            while text.encode() not in self.shown:
                self.shown += await self._stream.receive_some()


@asynccontextmanager
async def terminal(world, *arguments, program=COMMAND):
    ours, theirs = pty.openpty()
    env = {"TERM": "xterm", "NO_COLOR": "", "COLUMNS": "80"}
    running = world.spawn(
        sys.executable, "-c", ATTACH, os.ttyname(theirs), program, *arguments, env=env
    )
    try:
        async with trio.lowlevel.FdStream(ours) as stream:
            yield Terminal(stream, running)
    finally:
        os.close(theirs)


async def test_it_asks_with_the_diff_and_ends_with_one_line(world):
    diff = {"type": "diff", "path": "a.py", "oldText": "old\n", "newText": "new\n"}
    plan = {"sessionUpdate": "plan", "entries": [{"content": "Mend it", "status": "completed"}]}
    cost = {
        "sessionUpdate": "usage_update",
        "used": 1,
        "size": 9,
        "cost": {"amount": 0.5, "currency": "USD"},
    }
    answer = {"stopReason": "end_turn", "usage": {"inputTokens": 1200, "outputTokens": 34}}
    script = [
        f"/update {json.dumps(plan)}",
        f"/ask {json.dumps({'kind': 'edit', 'content': [diff]})}",
        f"/update {json.dumps(cost)}",
        f"/result {json.dumps(answer)}",
    ]
    world.configure(mine=world.agent(replies={"go": "\n".join(script)}))
    async with terminal(world, "run", "--standalone", "--agent", "mine", "go") as screen:
        await screen.shows("Allow? [y]es / [n]o / [a]lways")
        assert all(part in screen.shown.decode() for part in ("[x] Mend it", "-old", "+new"))
        assert b'Always means "Always allow"' in screen.shown
        await screen.type(b"y\n")
        await screen.shows("tokens 1,200 in, 34 out · $0.50")
        assert "edit a.py" in screen.shown.decode()
        assert (await screen.running.finished()).status == 0


async def test_it_asks_at_the_terminal_when_stdin_was_attached(world):
    script = f"echo diff | {COMMAND} run --standalone --agent demo --attach - '/ask make'"
    async with terminal(world, "-c", script, program="/bin/sh") as screen:
        await screen.shows("Allow?")
        await screen.type(b"y\n")
        await screen.shows("permission: allow")
        assert (await screen.running.finished()).status == 0


async def test_silence_gets_a_spinner_and_stopped_is_never_red(world):
    async with terminal(
        world, "run", "--standalone", "-s", "a", "--agent", "demo", "/say \x1b[31m\n/hang"
    ) as screen:
        await screen.shows(" 1s")
        await screen.type(b"\x03")
        await screen.shows("To continue: kandev-trio resume a")
        assert (await screen.running.finished()).status == 75
    assert RED.encode() not in screen.shown
    assert b"\\x1b[31m" in screen.shown
