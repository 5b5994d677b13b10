"""Whatever happens at whichever commit, every waiter gets an answer or an error.

Three people use the public handles at once. A schedule is a seed, which orders them, their agents
and Trio's scheduler, and one fault at the Nth commit. Deadlines and shutdowns wake everybody, and
so would hide a lost wake-up. Therefore no task may ever sleep on a condition that holds, and a boot
that survives its fault must answer all before it ends.

WAKE_UP_SEEDS=13 makes a long run. Each seed then has a fault at every commit, and so many seeds
bring each kind of fault to each commit.
"""

import itertools
import logging
import os
import random
import sqlite3
from contextlib import ExitStack, suppress
from math import inf
from unittest.mock import patch

import attrs
import pytest
import trio
from trio._core import _run as scheduler
from trio.testing import wait_all_tasks_blocked

from kandev_trio.api.callbacks import watch_permissions
from kandev_trio.api.local import LocalPort
from kandev_trio.api.supervisor import Supervisor
from kandev_trio.backend import boot as boot_module
from kandev_trio.backend.live_session import LiveSession
from kandev_trio.backend.merges import Merger
from kandev_trio.backend.registry import Registry
from kandev_trio.protocol import link
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import KandevError, StoreError, Unavailable
from kandev_trio.storage import store
from kandev_trio.storage.journal import Journal
from kandev_trio.support.tasks import Changes, background
from tests.supervisor.memory_git import MemoryWorktrees
from tests.supervisor.rig import Rig, on_mock_clock

LONG_RUN = int(os.environ.get("WAKE_UP_SEEDS", 0))
TICK = 1 / 8
PATIENCE = 30
"""Seconds. The longest schedule takes less, and no deadline of a session comes so soon."""


class PlantedBug(Exception):
    pass


class Finding(AssertionError):
    pass


@attrs.frozen
class Fault:
    """`event` happens, the store is locked for so many seconds, and then so many commits raise."""

    event: str | None = None
    locked: float = 0
    error: type[Exception] = attrs.field(default=PlantedBug, repr=lambda cls: cls.__name__)
    failures: float = 0


FAULTS = [
    Fault(failures=1),
    Fault(failures=2),
    Fault(failures=inf),
    Fault(failures=1, error=OSError),
    Fault(locked=0.5),
    Fault(locked=inf),
    Fault(locked=0.5, failures=inf),
    Fault("shutdown"),
    Fault("shutdown", locked=0.5),
    Fault("reload"),
    Fault("lost runtime"),
    Fault("lost runtime", failures=1),
    Fault("broken link"),
]


class FaultyConnection:
    """The store's connection, which first asks `before_commit` whether to raise."""

    def __init__(self, real, before_commit):
        self._real, self._before_commit = real, before_commit

    def __getattr__(self, name):
        return getattr(self._real, name)

    def __enter__(self):
        self._before_commit()
        return self._real.__enter__()

    def __exit__(self, *error):
        return self._real.__exit__(*error)


class Schedule:
    def __init__(self, home, seed, fault=None, at=inf):
        self.rig = Rig(home)
        self.seed, self.fault, self.at = seed, fault, at
        self.random = random.Random(seed)
        self.commits = 0
        self.answered = set()
        """The kinds of waiter that got an answer, not an error."""
        self._failures, self._locked_until = 0, -inf
        self._conditions = {}
        self._read_up_to = {}
        self._bugs = []

    def __repr__(self):
        return f"seed {self.seed}, commit {self.at}, {self.fault}"

    def play(self):
        """Raises Finding."""
        self.rig.home.database.unlink(missing_ok=True)  # The last schedule's.
        log, handler = logging.getLogger("kandev_trio"), logging.Handler(logging.ERROR)
        handler.emit = lambda record: record.exc_info and self._bugs.append(record.exc_info[1])
        real_open, real_until = store.Store._open, Changes.until
        worktrees = MemoryWorktrees(self.rig.home)

        async def until(changes, condition):
            self._conditions[task := trio.lowlevel.current_task()] = condition
            try:
                await real_until(changes, condition)
            finally:
                del self._conditions[task]

        def open_faulty(opening):
            return FaultyConnection(real_open(opening), self._before_commit)

        with ExitStack() as stack:
            for replacement in (
                (scheduler, "_ALLOW_DETERMINISTIC_SCHEDULING", True),
                (scheduler, "_r", random.Random(self.seed)),
                (boot_module, "Worktrees", lambda home: worktrees),
                (store, "LOCK_PATIENCE_SECONDS", 1),
                (store.Store, "_open", open_faulty),
                (Changes, "until", until),
                (log, "handlers", [handler]),
                (log, "propagate", False),
            ):
                stack.enter_context(patch.object(*replacement))
            on_mock_clock(self._boots)()
        for bug in self._bugs:
            if not isinstance(bug, PlantedBug | StoreError):
                raise Finding(f"{self}: an internal error") from bug
        return self

    async def _boots(self):
        async with background() as self._agents:
            self._agents.start_soon(self._work)
            await self._boot(self.check_and_merge, self.merge_and_remove, self.change_mind)
            if self.commits > self.at:  # The next boot must finish what the fault has left.
                self._failures, self._locked_until = 0, -inf
                await self._boot(self.wait_for_all)

    async def _boot(self, *people):
        config = {"max_running_turns": 1 + self.seed % 3, "resume_stopped": True}
        self._turns, self._sessions, self._read_up_to = [], [], {}
        async with background() as self._waiters, background() as self._watchers:
            with suppress(PlantedBug, StoreError):
                async with self.rig.booted(**config) as boot:
                    self.port = LocalPort(boot)
                    self.client = Supervisor(self.port)
                    self.start(self.client.wait_runtime_unavailable, lasts=True)
                    for person in people:
                        self.start(person)
                    await self._expect(lambda: self.port.is_closed or not self._waiters.child_tasks)
                    if self.port.is_closed:  # A host's block may go on after its supervisor.
                        await self._expect_all_answered()
            await self._expect_all_answered()

    # The fault.

    def _before_commit(self):
        if self.commits == self.at:
            self._plant(self.fault)
        self.commits += 1
        if trio.current_time() < self._locked_until:
            locked = sqlite3.OperationalError("database is locked")
            locked.sqlite_errorname = "SQLITE_BUSY"
            raise locked
        if self._failures:
            self._failures -= 1
            raise self.fault.error

    def _plant(self, fault):
        self._failures, self._locked_until = fault.failures, trio.current_time() + fault.locked
        match fault.event:
            case "shutdown" | "reload":
                self.rig.boot.shutdown.begin(keep_turns=fault.event == "reload")
            case "lost runtime":
                self.rig.agentctl.die()
            case "broken link":
                self.rig.agentctl.drop_link(0.5)

    # The checks.

    async def _expect(self, is_over):
        deadline = trio.current_time() + PATIENCE
        while True:
            await wait_all_tasks_blocked()
            self._check_sleepers()
            if is_over():
                return
            if trio.current_time() > deadline:
                names = sorted(task.name for task in self._unanswered())
                raise Finding(f"{self}: no answer for {names}")
            await trio.sleep(TICK)

    async def _expect_all_answered(self):
        """The boot is over. That goes for those who only now begin to wait, too."""
        for session in self._sessions:
            self.start(session.wait)
        for turn in self._turns:
            self.start(self.wait_by_id, turn)
            self.start(self.read, turn)
        await self._expect(lambda: not self._unanswered())

    def _unanswered(self):
        return self._waiters.child_tasks | self._watchers.child_tasks

    def _check_sleepers(self):
        for task, condition in self._conditions.items():
            if condition():
                raise Finding(f"{self}: {task.name} sleeps on {condition.__qualname__}")
        for session_id, seq in self._read_up_to.items():
            if (session := self.port.latest(session_id)) and seq < session.last_seq:
                raise Finding(f"{self}: a reader sleeps before event {seq + 1}")

    # The waiters.

    def start(self, wait, *args, lasts=False):
        """One that `lasts` may wait until the boot is over."""
        nursery = self._watchers if lasts else self._waiters
        nursery.start_soon(self.attempt, wait, *args, name=wait.__qualname__)

    async def attempt(self, wait, *args, **options):
        await self._pause()
        with suppress(KandevError):
            answer = await wait(*args, **options)
            self.answered.add(wait.__qualname__)
            return answer

    async def _pause(self):
        if self.random.random() < 0.3:
            await trio.sleep(TICK)
        for _ in range(self.random.randrange(4)):
            await trio.lowlevel.checkpoint()

    async def create(self, name, **settings):
        session = await self.client.create_session(name=name, command=["fake"], cwd="/", **settings)
        self._sessions.append(session)
        self.start(self.follow, session, lasts=True)
        self.start(watch_permissions, self.port, session.id, self.allow, lasts=True)
        return session

    async def prompt(self, session, text="go", **goal):
        if turn := await self.attempt(session.prompt, text, **goal):
            self._turns.append(turn)
            self.start(turn.wait)
            self.start(self.read, turn)
            self.start(session.wait)
            return turn

    async def merge(self, session):
        self.start(self.wait_for_all)
        await self.attempt(session.merge, check="make")

    async def cancel_soon(self, session):
        await trio.sleep(self.random.randrange(1, 4) * TICK)
        await session.cancel()

    async def wait_by_id(self, turn):
        await self.port.call(r.WaitForTurn(session_id=turn.session_id, turn_id=turn.id, chain=True))

    async def wait_for_all(self):
        for session in await self.client.sessions():
            self.start(session.wait)

    async def read(self, turn):
        async for _ in turn.events():
            pass

    async def follow(self, session):
        try:
            async for event in session.events():
                self._read_up_to[session.id] = event.seq
        finally:
            self._read_up_to.pop(session.id, None)

    async def allow(self, request):
        return request.option("allow_once")

    # The people. Each goes on after an error.

    async def check_and_merge(self):
        session = await self.create("a", worktree=True)
        await self.prompt(session, "ask")
        await self.attempt(session.wait)
        for cancels in (True, False) if self.seed % 2 else (False, True):
            if cancels:
                self.start(self.cancel_soon, session)
            await self.merge(session)
        await self.attempt(session.archive)

    async def merge_and_remove(self):
        session = await self.create("b", worktree=True, auto_merge=True)
        await self.prompt(session, until="make")
        await self.attempt(session.wait)
        await self.attempt(session.remove)

    async def change_mind(self):
        session = await self.create("c")
        await self.prompt(session, "hang")
        await self.prompt(session)
        await trio.sleep(4 * TICK)
        await self.prompt(session, "hang", interrupt=True)
        await self.attempt(session.cancel, stop_agent=True)
        await self.prompt(session, "hang")
        await trio.sleep(self.random.randrange(4) * TICK)
        await self.attempt(session.remove, force=True)
        await self.attempt(session.cancel)

    # The agents.

    async def _work(self):
        asked = set()
        while True:
            await trio.sleep(TICK)
            for process in [each for each in self.rig.processes if each.is_alive]:
                await self._pause()
                if not process.is_agent:
                    process.exit(0)
                elif process.is_prompted:
                    text = process.got(link.Prompt)[-1].text
                    if text == "ask" and process not in asked:
                        asked.add(process)
                        process.ask()
                    elif "hang" not in text or self.random.random() < 0.2:
                        process.answer()


def search(home, seed, step=1):
    """Plant a fault at every `step`th commit. Return the schedule with none, and the count."""
    clean = Schedule(home, seed).play()
    commits = range(seed % step, clean.commits, step)
    for at, turn in zip(commits, itertools.count(4 * seed)):
        schedule = Schedule(home, seed, FAULTS[turn % len(FAULTS)], at).play()
        assert schedule.commits > at, "the seed does not decide the order"
    return clean, len(commits)


@pytest.mark.parametrize("seed", range(LONG_RUN or 3))
def test_every_waiter_is_answered(tmp_path, seed):
    clean, schedules = search(tmp_path, seed, step=1 if LONG_RUN else 6)
    print(f"{schedules} schedules with a fault")
    verbs = ("prompt", "wait", "merge", "cancel", "archive", "remove")
    assert clean.answered >= {"Turn.wait", *(f"Session.{verb}" for verb in verbs)}


@pytest.mark.parametrize(
    ("owner", "name", "without_wake_up"),
    [
        (Registry, "_on_slot", lambda self, session: setattr(session, "waiting", False)),
        (Journal, "mark_removed", lambda self: setattr(self, "_removed", True)),
        (LiveSession, "close", lambda self, error: None),
        (Merger, "_let_go", lambda self: None),
    ],
)
def test_the_search_finds_a_missing_wake_up(tmp_path, owner, name, without_wake_up):
    with patch.object(owner, name, without_wake_up), pytest.raises(Finding):
        search(tmp_path, seed=0, step=6)


@on_mock_clock
async def test_a_wait_for_an_agent_to_stop_ends_with_a_boot_that_keeps_it(rig):
    rig.manners.on_cancel, rig.manners.heeds_stop = (), False
    async with rig.booted() as boot, background() as nursery:
        await rig.prompt()

        async def reload():
            await wait_all_tasks_blocked()
            boot.shutdown.begin(keep_turns=True)

        nursery.start_soon(reload)
        with trio.fail_after(PATIENCE), pytest.raises(Unavailable, match="has stopped"):
            await rig.perform(r.StopAgent(session_id="fix"))
