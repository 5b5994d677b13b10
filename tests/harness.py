"""Drives the product from outside: real processes, real sockets, and the database as a file."""

import http.client
import itertools
import json
import os
import signal
import sqlite3
import subprocess
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import attrs
import psutil
import trio
from trio_websocket import open_websocket_url

from kandev_trio.testing import ScriptedAgent
from tests.fork_server import COMMAND

ROOT = Path(__file__).parent.parent
PATIENCE_SECONDS = 40
PEER_DISCONNECTED = "/error -32603 peer disconnected before response"
CLASSIFIER_LINE = "agent failure classified for provider routing"
SUPPRESSION_LINE = "error completion during shutdown, treating as cancellation"


async def eventually(look):
    """Wait for what sends no event, such as a file or the process table, and return it."""
    with trio.fail_after(PATIENCE_SECONDS):
        while not (found := look()):  # noqa: ASYNC110
            await trio.sleep(0.01)
    return found


async def first(events, kind, **fields):
    """Read events until one has this type and these fields."""
    with trio.fail_after(PATIENCE_SECONDS):
        async for event in events:
            if event.type == kind and all(getattr(event, k) == v for k, v in fields.items()):
                return event
    raise AssertionError(f"the events ended without a {kind}")


async def spawned_pid(events):
    """The pid that the scripted agent's next `/spawn` step says."""
    while not (text := (await first(events, "message.chunk")).text).startswith("pid="):
        pass
    return int(text.removeprefix("pid="))


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_agentctl(process):
    return "kandev_trio.agentctl" in _words(process)


def git(folder, *arguments):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    command = ["git", *identity, "-C", folder, *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def make_repository(folder):
    git(folder, "init", "-b", "main")
    git(folder, "commit", "--allow-empty", "-m", "Begin")


def of_type(events, kind):
    return [event for event in events if event["type"] == kind]


def ends(events):
    return [(event["outcome"], event["reason"]) for event in of_type(events, "turn.ended")]


def said(events):
    return "".join(event["text"] for event in of_type(events, "message.chunk"))


def assert_well_formed(events):
    """What holds for the journal of any session at rest, however it came to rest."""
    assert [event["seq"] for event in events] == list(range(1, len(events) + 1))
    for turn_id in {event["turn_id"] for event in events} - {None}:
        kinds = [event["type"] for event in events if event["turn_id"] == turn_id]
        assert kinds[0] == "turn.queued"
        assert kinds[-1] == "turn.ended"
        assert kinds.count("turn.ended") == 1
    for opens, closes, key in (
        ("agent.started", "agent.stopped", "execution_id"),
        ("permission.requested", "permission.resolved", "permission_id"),
    ):
        opened, closed = (sorted(e[key] for e in of_type(events, kind)) for kind in (opens, closes))
        assert opened == closed


@attrs.frozen
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def events(self):
        return [json.loads(line) for line in self.out.split("\n")[:-1]]


class Running:
    """A process in a process group of its own, whose output goes to files."""

    def __init__(self, argv, folder, *, cwd, stdin=b"", env=None):
        folder.mkdir()
        self._folder = folder
        (folder / "in").write_bytes(stdin)
        with (
            (folder / "in").open("rb") as source,
            (folder / "out").open("wb") as out,
            (folder / "err").open("wb") as err,
        ):
            self.process = subprocess.Popen(
                [str(word) for word in argv],
                stdin=source,
                stdout=out,
                stderr=err,
                cwd=cwd,
                env=os.environ | (env or {}),
                start_new_session=True,
            )
        self.pid = self.process.pid

    @property
    def out(self):
        return (self._folder / "out").read_bytes().decode(errors="replace")

    @property
    def err(self):
        return (self._folder / "err").read_bytes().decode(errors="replace")

    async def prints(self, text):
        await eventually(lambda: self.process.poll() is not None or text in self.out + self.err)
        assert text in self.out + self.err

    async def finished(self):
        await eventually(lambda: self.process.poll() is not None)
        return Result(self.process.returncode, self.out, self.err)

    async def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return await self.finished()


class Socket:
    """`/ws`, frame by frame. `seen` keeps every frame that was read."""

    def __init__(self, raw):
        self.raw = raw
        self.seen = []
        self._ids = itertools.count(1)

    async def next(self):
        with trio.fail_after(PATIENCE_SECONDS):
            self.seen.append(json.loads(await self.raw.get_message()))
        return self.seen[-1]

    async def ask(self, action, **payload):
        frame = {"id": next(self._ids), "type": "request", "action": action, "payload": payload}
        await self.raw.send_message(json.dumps(frame))
        while (answer := await self.next())["id"] != frame["id"]:
            pass
        return answer

    async def notification(self, action):
        while (frame := await self.next())["type"] != "notification" or frame["action"] != action:
            pass
        return frame["payload"]


class Api:
    """A supervisor's HTTP and WebSocket API, as its `daemon.json` describes it."""

    def __init__(self, home):
        address = json.loads((home / "daemon.json").read_text())
        self.pid, self.url, self.token = address["pid"], address["url"], address["token"]
        self.port = urlsplit(self.url).port

    @property
    def agentctl(self):
        (found,) = filter(is_agentctl, psutil.Process(self.pid).children())
        return found

    async def http(self, method, path, body=None, headers=None):
        """Return the status and the JSON. A header whose value is None is left out."""
        headers = {"Authorization": f"Bearer {self.token}"} | (headers or {})
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)

        def exchange():
            link = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)
            with closing(link):
                link.request(method, path, data, {k: v for k, v in headers.items() if v})
                response = link.getresponse()
                return response.status, json.loads(response.read())

        return await trio.to_thread.run_sync(exchange)

    async def get(self, path):
        status, body = await self.http("GET", path)
        assert status == 200, body
        return body

    async def act(self, action, **payload):
        status, body = await self.http("POST", f"/api/v1/actions/{action}", payload)
        assert status == 200, body
        return body

    @asynccontextmanager
    async def ws(self):
        async with open_websocket_url(
            f"ws://127.0.0.1:{self.port}/ws",
            extra_headers=[(b"authorization", f"Bearer {self.token}".encode())],
            max_message_size=1 << 27,
        ) as raw:
            yield Socket(raw)


class Daemon(Api):
    def __init__(self, home, running):
        super().__init__(home)
        self.running = running
        self.stop, self.finished = running.stop, running.finished

    @property
    def log(self):
        return self.running.err


class World:
    """A scratch user, and all that a test runs as that user."""

    def __init__(self, folder):
        self.folder = folder
        self.user, self.home, self.work = folder / "user", folder / "home", folder / "work"
        self.user.mkdir()
        self.work.mkdir()
        self._numbers = itertools.count()
        self._started = []

    def agent(self, **script):
        return ScriptedAgent(self.folder / f"agent{next(self._numbers)}", **script)

    def configure(self, text="", **agents):
        """Write `config.toml`, with a table for each scripted agent."""
        self.home.mkdir(exist_ok=True)
        for name, agent in agents.items():
            text += f"\n[agents.{name}]\ncommand = {json.dumps(agent.command)}\n"
        (self.home / "config.toml").write_text(text)

    def spawn(self, *argv, cwd=None, **options):
        folder = self.folder / f"process{next(self._numbers)}"
        self._started.append(Running(argv, folder, cwd=cwd or self.work, **options))
        return self._started[-1]

    def start(self, *arguments, **options):
        return self.spawn(COMMAND, *arguments, **options)

    async def cli(self, *arguments, **options):
        """Run the command to its end."""
        result = await self.start(*arguments, **options).finished()
        assert "Traceback" not in result.err
        return result

    async def serve(self, *flags, home=None, **options):
        running = self.start("serve", "--home", home or self.home, *flags, **options)
        await running.prints("serving")
        return Daemon(home or self.home, running)

    def stored(self, session=None):
        """The journal of the session with this name or id, or of the only one."""
        sql = """
            SELECT body FROM events JOIN sessions ON session = key
            WHERE ?1 IS NULL OR ?1 IN (id, name) ORDER BY key, seq
        """
        uri = f"{(self.home / 'state.db').as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, uri=True)) as database:
            return [json.loads(body) for (body,) in database.execute(sql, (session,))]

    def processes(self):
        """All that runs as this scratch user. Nothing here relies on the product's own tag."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("HOME") == str(self.user) and is_alive(process.pid):
                    found.append(process)
        return found

    def close(self):
        """Stop the test's daemons politely. Whatever outlives them is the product's fault."""
        try:
            self._stop_daemons()
        finally:  # Even if the test's time runs out meanwhile.
            left = self._kill_all()
        assert not left

    def _stop_daemons(self):
        daemons = [each for each in self.processes() if "serve" in _words(each)]
        for daemon in daemons:
            with suppress(psutil.Error):
                daemon.terminate()
        with suppress(trio.TooSlowError):
            trio.run(eventually, lambda: not any(is_alive(each.pid) for each in daemons))

    def _kill_all(self):
        """Return those that the test did not start itself, each with its command line."""
        for running in self._started:
            running.process.kill()
            running.process.wait()
        left = {process: _words(process) for process in self.processes()}
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        return left


def _words(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []
