"""kandev-trio, over its whole path: agent, agentctl, journal, WebSocket."""

import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

from tests.bench.contender import AGENT, AGENT_LINE, Contender, wait_for
from tests.bench.wire import Recording, WebSocket, request

COMMAND = Path(sys.executable).with_name("kandev-trio")
ENDED = b'"turn.ended"'


class Ours(Contender):
    name = "kandev-trio"

    def __enter__(self):
        super().__enter__()
        self.home = self.folder / "home"
        self.home.mkdir()
        (self.home / "config.toml").write_text("max_running_turns = 64\n")
        self.env["KANDEV_TRIO_HOME"] = str(self.home)
        return self

    def start(self):
        self.daemon = self.spawn(COMMAND, "serve", "--port", 0)
        address = json.loads(wait_for((self.home / "daemon.json").read_text, "the daemon"))
        self.port, self.token = urlsplit(address["url"]).port, address["token"]
        self.health()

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

    def stored(self, kind):
        uri = f"{(self.home / 'state.db').as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, uri=True)) as database:
            rows = database.execute("SELECT body FROM events WHERE type = ?", (kind,))
            return [body for (body,) in rows]
