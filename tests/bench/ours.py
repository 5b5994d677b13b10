"""kandev-trio, over its whole path: agent, agentctl, journal, WebSocket."""

import json
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from types import MappingProxyType
from urllib.parse import urlsplit

from tests.bench.contender import AGENT, AGENT_LINE, HERE, Contender, wait_for
from tests.bench.wire import Recording, WebSocket, request

COMMAND = Path(sys.executable).with_name("kandev-trio")
ENDED = b'"turn.ended"'


class Ours(Contender):
    name = "kandev-trio"
    tree = HERE.parent.parent
    repeats = MappingProxyType({"a": 2, "b": 1, "c": 1, "p": 1})  # Both updates have the title.

    def __enter__(self):
        super().__enter__()
        self.home = self.folder / "home"
        self.home.mkdir()
        (self.home / "config.toml").write_text("max_running_turns = 64\n")
        self.env["KANDEV_TRIO_HOME"] = str(self.home)
        self.env["PYTHONPATH"] = str(self.tree)
        return self

    def start(self, *flags):
        self.daemon = self.spawn(COMMAND, "serve", "--port", 0, *flags)
        address = wait_for(self._address, "the daemon")
        self.port, self.token = urlsplit(address["url"]).port, address["token"]
        self.health()

    def _address(self):
        address = json.loads((self.home / "daemon.json").read_text())
        return address["pid"] == self.daemon.pid and address

    def stop(self):
        self.daemon.terminate()
        if status := self.daemon.wait():
            raise RuntimeError(f"the daemon exited with status {status}")

    def health(self):
        request(self.port, "/health")

    def act(self, action, **payload):
        return request(self.port, f"/api/v1/actions/{action}", payload, self.token)

    def session(self, name=None):
        """A new session, or the one of that name, with a connection that follows it."""
        socket = self.closing.enter_context(closing(WebSocket(self.port, "/ws", self.token)))
        if name:
            info = socket.ask("session.get", session_id=name)
        else:
            info = socket.ask("session.create", command=AGENT, cwd=str(self.work))
        socket.ask("session.subscribe", session_id=info["id"], after=info["last_seq"])
        return info["id"], socket

    def turn(self, session, prompt, stall=0, until=ENDED):
        session_id, socket = session
        recording = Recording()
        socket.send("session.prompt", session_id=session_id, prompt=prompt)
        return recording.fill(socket.read, until, stall)

    def command(self, prompt):
        words = ("run", "-s", "bench", "--agent-command", AGENT_LINE, "--format", "json", prompt)
        return self.output_of(COMMAND, *words)

    def first_answer(self):
        return self.command("chunks 1")

    def stored(self, kind, *, last_turn_only=False):
        """One at a time: a flood leaves millions."""
        uri = f"{(self.home / 'state.db').as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, uri=True)) as database:
            sql = "SELECT body FROM events WHERE type = ?"
            if last_turn_only:
                sql += " AND turn = (SELECT max(number) FROM turns)"
            for (body,) in database.execute(sql, (kind,)):
                yield body


def at_commit(commit):
    """The contender that another commit of this repository makes, with today's dependencies."""
    tree = tempfile.mkdtemp(prefix="commit-")
    files = subprocess.check_output(["git", "-C", Ours.tree, "archive", commit, "kandev_trio"])
    subprocess.run(["tar", "-x", "-C", tree], input=files, check=True)
    return type("Earlier", (Ours,), {"name": f"{Ours.name} at {commit}", "tree": tree})
