"""Runs the real supervisor, with its real store, on the runtime's twin and Trio's mock clock."""

import functools
import os
import sqlite3
from contextlib import asynccontextmanager, closing
from unittest.mock import patch

import orjson
import trio
from trio.testing import MockClock, wait_all_tasks_blocked

from kandev_trio.backend import actions
from kandev_trio.backend.boot import BootOptions
from kandev_trio.protocol import codec, outputs
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.config import Config
from kandev_trio.runtime import transports
from kandev_trio.runtime.local import Carryover
from kandev_trio.storage import catalog
from kandev_trio.storage.store import open_read_only
from kandev_trio.supervisor import open_boot
from kandev_trio.support.home import Home
from kandev_trio.support.shutdown import Shutdown
from tests.supervisor.memory import FakeAgentctl, Manners, MemoryTransport

GRACE = 10
EPOCH = 1_800_000_000
# The link beats every second, so a test that hangs is never idle: it only runs out of mock time.
_MOST_SECONDS = 6 * 3600


def on_mock_clock(test):
    """Run an async test on a clock that jumps whenever every task waits.

    It would also jump while a worker thread runs, by as much as the machine is slow. So here that
    work is done in line, which also lets a seed decide the whole order of events.
    """

    async def in_line(function, *args, **options):
        await trio.lowlevel.checkpoint()
        return function(*args)

    async def main(args, kwargs):
        with trio.fail_after(_MOST_SECONDS):
            await test(*args, **kwargs)

    @functools.wraps(test)
    def run(*args, **kwargs):
        with (
            patch.object(trio.to_thread, "run_sync", in_line),
            patch.object(os, "fsync", lambda file: None),
            patch.object(trio.from_thread, "check_cancelled", lambda: None),
        ):
            trio.run(main, args, kwargs, clock=MockClock(autojump_threshold=0))

    return run


def wall_clock():
    return EPOCH + trio.current_time()


async def judge(message, schema):
    await trio.lowlevel.checkpoint()
    return outputs.problem_with(message, schema)


@functools.lru_cache(maxsize=2000)
def _decode(body):
    return codec.structure_event(orjson.loads(body))


class Rig:
    """One home, and the boots that follow one another in it."""

    def __init__(self, path):
        self.home = Home(path)
        self.manners = Manners()
        self.judge = judge
        self.agentctls = []
        self.boot = None
        self._transports = []

    @asynccontextmanager
    async def booted(self, *, resume_stopped=False, **config):
        """Leaving the block is a shutdown. The boot picks up every agentctl that still lives."""
        shutdown, self._transports = Shutdown(GRACE), []
        kept = [self._transport(each, shutdown) for each in self.agentctls if each.is_alive]
        options = BootOptions(
            self.home,
            Config(**config),
            carryover=Carryover(),
            resume_stopped=resume_stopped,
            wall_clock=wall_clock,
            uptime=trio.current_time,
            own_transport=self._own_transport,
            judge=lambda message, schema, tag: self.judge(message, schema),
        )
        with patch.object(transports, "find_kept", return_value=kept):
            async with self.home.hold(serves_api=False), open_boot(options, shutdown) as self.boot:
                yield self.boot

    def _own_transport(self, process, home, shutdown, lease, environments, on_lost):
        self.agentctls.append(FakeAgentctl(process.id, self.manners))
        return self._transport(self.agentctl, shutdown, on_lost)

    def _transport(self, agentctl, shutdown, on_lost=None):
        self._transports.append(MemoryTransport(agentctl, self.home, shutdown, on_lost))
        return self._transports[-1]

    def crash(self, *, agents_survive=False):
        """Cut this boot off from the world. Return a function that undoes all it stores hereafter.

        A boot in our own process cannot be killed. So leave its block, and then call that function.
        """
        copy = sqlite3.connect(":memory:")
        with closing(open_read_only(self.home.database)) as database:
            database.backup(copy)
        for transport in self._transports:
            real, transport.agentctl = transport.agentctl, FakeAgentctl("dead", self.manners)
            transport.agentctl.die()
            if agents_survive:
                real.drop_link()
            else:
                real.die()
        self.boot.shutdown.hurry()

        def restore():
            with closing(copy), closing(sqlite3.connect(self.home.database)) as database:
                copy.backup(database)

        return restore

    # What a client does. Each returns when all that follows from it at once has happened.

    async def perform(self, request):
        answer = await actions.perform(self.boot, request)
        await wait_all_tasks_blocked()
        return answer

    async def create(self, name="fix", **settings):
        request = r.CreateSession(name=name, cwd="/", command=("fake",), **settings)
        return await self.perform(request)

    async def prompt(self, name="fix", text="go", **fields):
        """Return the turn's `Ending`. The session is created if need be."""
        if not self.boot.sessions.is_taken(name):
            await self.create(name)
        request = r.SendPrompt(session_id=name, prompt=text, **fields)
        queued = await actions.perform(self.boot, request)
        ending = self.boot.subscriptions.ending(queued.turn, text=True)
        await wait_all_tasks_blocked()
        return ending

    # What can be seen.

    @property
    def agentctl(self):
        """The latest boot's own."""
        return self.agentctls[-1]

    @property
    def processes(self):
        return [process for agentctl in self.agentctls for process in agentctl.processes]

    def session(self, name="fix"):
        return self.boot.sessions.find(name)

    def process(self, name="fix"):
        """The session's latest agent or command."""
        session_id = self.session(name).id
        return [each for each in self.processes if each.session_id == session_id][-1]

    def events(self, cls=object, name="fix"):
        """As the store has them, also after the boot."""
        sql = "SELECT body FROM events WHERE session = ? ORDER BY place"
        bodies = self.boot.store.query(sql, catalog.find(self.boot.store, name).key)
        events = (_decode(body) for (body,) in bodies)
        return [event for event in events if isinstance(event, cls)]
