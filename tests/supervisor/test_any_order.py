"""The promises hold in any order of happenings, for the real supervisor, runner and loader.

An example is a few boots of one home with two sessions. In each, things happen with a few rounds of
Trio's scheduler between them, or none, and the example seeds that scheduler too. `promises` has
what is checked. ANY_ORDER_EXAMPLES=5000 makes a long run of it.
"""

import itertools
import logging
import os
from collections import defaultdict
from contextlib import contextmanager, suppress
from unittest.mock import patch

import attrs
import pytest
import trio
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from trio.testing import wait_all_tasks_blocked

from kandev_trio.backend import actions
from kandev_trio.backend.live_session import LiveSession
from kandev_trio.protocol import events as e
from kandev_trio.protocol import link
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest, RuntimeUnavailable, Unavailable
from kandev_trio.protocol.settings import Policy
from kandev_trio.session import transitions
from kandev_trio.support.tasks import plain_nursery
from tests.session import machine as m
from tests.supervisor import promises
from tests.supervisor.memory import CANCELLED, END_TURN
from tests.supervisor.rig import GRACE, Rig, judge, on_mock_clock

LONG_RUN = int(os.environ.get("ANY_ORDER_EXAMPLES", 0))
NAMES = ("a", "b")
REFUSALS = (InvalidRequest, RuntimeUnavailable, Unavailable)
CONFIG = {
    "idle_agent_timeout": 10,
    "permission_timeout": 5,
    "max_turn_bytes": 8000,
    "stall_timeout": 7,
    "check_timeout": 9,
}
GOALS = {
    "plain": {},
    "timeout": {"timeout": 4},
    "check": {"until": "make", "max_attempts": 2},
    "schema": {"output_schema": {"type": "object"}, "max_attempts": 2},
    "all": {"timeout": 4, "until": "make", "output_schema": {"type": "object"}},
}
ANSWERS = {
    "end_turn": END_TURN,
    "cancelled": CANCELLED,
    "limited": link.Answered(fault=m.RATE_LIMITED),
    "logged out": link.Answered(fault=m.LOGGED_OUT),
    "used up": link.Answered(fault=m.USED_UP),
    "refusal": link.Answered(stop_reason="refusal"),
}
VICES = ("deaf", "slow judge", "no load", "slow start")

# Each is a method of `Run` with its argument. Those that move a turn on are the most likely.
HAPPENINGS = [
    *[("work", how) for how in ("well", "badly") * 6],
    *[("prompt", goal) for goal in GOALS],
    *[("answer", answer) for answer in (*ANSWERS, "limited", "used up")],
    *[("interrupt", goal) for goal in ("plain", "check")],
    *[("get_stuck", how) for how in ("denial", "denial", "loop", "silence")],
    *[("report", what) for what in ("ask", "ask", "ask", "call", "finish", "withdraw", "other")],
    *[("respond", how) for how in ("allow_once", "reject_once", None, "unknown", "why", "why")],
    *[("cancel", which) for which in (None, 0, -1)],
    *[("withdraw", which) for which in (0, -1)],
    *[("resume", fresh) for fresh in (False, False, True)],
    *[("change", what) for what in (*Policy, "model", "cap", "cap")],
    *[("end", what) for what in ("agent", "session")],
    *[("trouble", what) for what in ("death", "bug", "flood", "runtime")],
    *[("misbehave", how) for how in VICES],
    *[("drop_link", seconds) for seconds in (0, 2)],
    *[("wait", seconds) for seconds in (1, 3, 5, 10)],
]
SETTLE = None
happenings = st.tuples(
    st.sampled_from(HAPPENINGS),
    st.sampled_from("aaab"),
    st.sampled_from([SETTLE, SETTLE, SETTLE, SETTLE, 0, 1, 2, 4]),
)


@attrs.frozen
class Life:
    """One boot."""

    resume_stopped: bool
    before_end: list
    end: str
    after_end: list


lives = st.builds(
    Life,
    resume_stopped=st.booleans(),
    before_end=st.lists(happenings, min_size=6, max_size=25),
    end=st.sampled_from(["shutdown", "crash", "reload", "crash with a lease"]),
    after_end=st.lists(happenings, max_size=3),
)


class PlantedBug(Exception):
    pass


class Run:
    """Plays the people and the agents, and checks the promises as it goes."""

    def __init__(self, rig, slots):
        self.rig = rig
        self.config = CONFIG | {"max_running_turns": slots}
        self.numbers = itertools.count(1)
        self.broken = []
        """The backend would contain an AssertionError in a transition, so it is kept for later."""
        self.checked = {}
        self.endings = {}
        self.thoughts = defaultdict(set)
        self.clients = None

    async def live(self, life, first=None):
        rig, restore = self.rig, None
        async with plain_nursery() as self.clients:
            async with rig.booted(resume_stopped=life.resume_stopped, **self.config) as boot:
                if first:
                    await first()
                await self.play(life.before_end)
                if life.end.startswith("crash"):
                    restore = rig.crash(agents_survive=life.end != "crash")
                else:
                    boot.shutdown.begin(keep_turns=life.end == "reload")
                ended_at = trio.current_time()
                await self.play([] if restore else life.after_end, may_wait=False)
            assert trio.current_time() - ended_at <= GRACE
            await wait_all_tasks_blocked()
            if life.end == "reload":  # Their turns go on. The gateway sends them to the next boot.
                self.clients.cancel_scope.cancel()
            else:
                assert not self.clients.child_tasks, "a wait hangs"
        assert all(ending.done.is_set() for ending in self.endings.values())
        self.endings.clear()
        self.check()
        if life.end == "shutdown":
            assert not any(rig.session(name).state.queue for name in NAMES)
            assert not any(process.is_alive for process in rig.processes)
        if restore:
            restore()

    async def play(self, script, *, may_wait=True):
        for (verb, argument), name, rounds in script:
            if may_wait or verb != "wait":
                with suppress(*REFUSALS):
                    await getattr(self, verb)(name, argument)
            if rounds is SETTLE:
                await wait_all_tasks_blocked()
                self.check()
            for _ in range(rounds or 0):
                await trio.lowlevel.checkpoint()

    async def come_to_rest(self):
        """Left alone, with agents that heed no cancel and no stop, every turn ends."""
        rig = self.rig
        rig.manners.on_cancel, rig.manners.heeds_stop, rig.judge = (), False, judge
        async with plain_nursery() as self.clients, rig.booted(**self.config):
            sessions = [rig.session(name) for name in NAMES]
            for _ in range(200):
                await wait_all_tasks_blocked()
                if all(map(is_settled, sessions)):
                    break
                for name, session in zip(NAMES, sessions, strict=True):
                    if session.state.active and not session.state.queue[0].cancel:
                        await self.work(name, "well")
                await trio.sleep(2)
            assert all(map(is_settled, sessions))
            self.check()

    # The checks.

    def check(self):
        if self.broken:
            raise self.broken[0]
        for name in NAMES:
            session = self.rig.session(name)
            journal = self.rig.events(name=name)
            promises.check_processes(journal, self.processes_of(name))
            self.check_thoughts(session, journal)
            if self.checked.get(name) is not session.state:
                self.checked[name] = session.state
                promises.check_journal(session, journal)
                promises.check_loader(self.rig.boot, session)
        active = [name for name in NAMES if self.rig.session(name).state.active]
        assert len(active) <= self.config["max_running_turns"]

    def check_thoughts(self, session, journal):
        """Each is a number of its own, and so shows whether the link loses or doubles anything."""
        stored = [int(each.text) for each in promises.only(e.ThoughtChunk, journal)]
        assert stored == sorted(set(stored)), "output was doubled, or changed places"
        if session.execution and not (session.is_behind or self.rig.boot.shutdown.begun):
            assert self.thoughts[session.execution.id] <= set(stored), "output was lost"

    @contextmanager
    def watching(self):
        """Check every transition that the supervisor makes, and every error that it logs."""
        real_apply, log = LiveSession.apply, logging.getLogger("kandev_trio")

        def apply(session, transition, *args, **kwargs):
            drafts, before, values = [], session.state, promises.snapshot(session.state)

            def spy(draft, *args, **kwargs):
                drafts.append(draft)
                return transition(draft, *args, **kwargs)

            try:
                result = real_apply(session, spy, *args, **kwargs)
            finally:
                with self.keeping_failures():
                    assert promises.snapshot(before) == values, "the earlier state was changed"
            with self.keeping_failures():
                (draft,) = drafts
                in_shutdown = kwargs.get("shutting_down", draft.context.shutting_down)
                is_cancel = transition in (transitions.cancel, transitions.stop_agent)
                promises.check_draft(draft, in_shutdown=in_shutdown, is_cancel=is_cancel)
                self.check_done_events(session)
            return result

        def on_error(record):
            bug = record.exc_info[1] if record.exc_info else AssertionError(record.getMessage())
            if not isinstance(bug, PlantedBug):
                self.broken.append(bug)

        handler = logging.Handler(logging.ERROR)
        handler.emit = on_error
        log.addHandler(handler)
        try:
            with patch.object(LiveSession, "apply", apply):
                yield
        finally:
            log.removeHandler(handler)

    @contextmanager
    def keeping_failures(self):
        try:
            yield
        except AssertionError as failure:
            self.broken.append(failure)

    def check_done_events(self, session):
        """`done` is set in the very step that stores the turn's end, and never before."""
        for turn in session.committed.queue:
            self.endings[session.id, turn.id] = session.ending(turn.id, text=False)
        for (session_id, turn_id), ending in self.endings.items():
            if session_id == session.id:
                assert ending.done.is_set() == (session.committed.open_turn(turn_id) is None)

    # People.

    async def perform(self, request):
        return await actions.perform(self.rig.boot, request)

    def start_waiting(self, request):
        """It must return, or be refused, by the end of the boot."""

        async def wait(boot):
            with suppress(*REFUSALS):
                await actions.perform(boot, request)

        self.clients.start_soon(wait, self.rig.boot, name=request)

    async def prompt(self, name, goal):
        queued = await self.perform(r.SendPrompt(session_id=name, prompt="go", **GOALS[goal]))
        self.start_waiting(r.WaitForTurn(session_id=name, turn_id=queued.turn_id, chain=True))
        self.start_waiting(r.WaitForSession(session_id=name))

    async def interrupt(self, name, goal):
        request = r.SendPrompt(session_id=name, prompt="not so", interrupt=True, **GOALS[goal])
        self.start_waiting(request)

    async def resume(self, name, fresh):
        await self.perform(r.ResumeSession(session_id=name, fresh=fresh))

    async def cancel(self, name, which):
        turn_id = None if which is None else self.turn_id(name, which)
        await self.perform(r.CancelTurns(session_id=name, turn_id=turn_id))

    async def withdraw(self, name, which):
        await self.perform(r.WithdrawTurn(session_id=name, turn_id=self.turn_id(name, which)))

    async def respond(self, name, how):
        if not self.rig.session(name).state.requests:
            await self.report(name, "ask")
            await wait_all_tasks_blocked()
        asked = next(iter(self.rig.session(name).state.requests), "none")
        answer = {"option_id": None, "message": how} if how == "why" else {"option_id": how}
        await self.perform(r.Respond(session_id=name, permission_id=asked, **answer))

    async def change(self, name, what):
        if what == "model":
            changes = {"model": f"m{next(self.numbers)}"}
        elif what == "cap":
            changes = {"max_cost": 0 if self.rig.session(name).info.max_cost else 1}
            await self.report(name, "other")
        else:
            changes = {"permissions": what}
        await self.perform(r.UpdateSession(session_id=name, **changes))

    async def end(self, name, what):
        if what == "agent":
            self.start_waiting(r.StopAgent(session_id=name))
        else:  # Only `b` is forced, so that one session is always left.
            self.start_waiting(r.ArchiveSession(session_id="b", force=name == "b"))

    def turn_id(self, name, which):
        queue = self.rig.session(name).state.queue
        return queue[which].id if queue else "t_none"

    # Their processes.

    def processes_of(self, name):
        session_id = self.rig.session(name).id
        return [each for each in self.rig.processes if each.session_id == session_id]

    def alive(self, name):
        return [each for each in self.processes_of(name) if each.is_alive]

    async def work(self, name, how):
        """Do whatever the session is waiting for."""
        if not self.rig.session(name).state.queue:
            await self.prompt(name, "check" if how == "badly" else "plain")
        for process in self.alive(name):
            if not process.is_agent:
                process.exit(0 if how == "well" else 1)
            elif not process.is_ready:
                process.come_up()
            elif process.is_prompted:
                process.answer("{}" if how == "well" else "no JSON")

    async def answer(self, name, answer):
        for process in self.alive(name):
            if process.is_prompted:
                process.report(ANSWERS[answer])

    async def report(self, name, what):
        number = next(self.numbers)
        for agent in (each for each in self.alive(name) if each.is_ready):
            agent.report(e.ThoughtChunk(text=str(number)))
            self.thoughts[agent.id].add(number)
            if what == "ask":
                agent.ask(f"p_{number}")
            elif what == "withdraw":  # It may have been answered meanwhile.
                for asked in self.rig.events(e.PermissionRequested, name)[-1:]:
                    agent.report(link.Withdrawn(permission_id=asked.permission_id))
            elif what == "other":
                stalled = link.Stalled(event=e.TurnStalled(seconds=1))
                agent.report(link.Titled(title="Fix"), link.Metered(cost=number), stalled)
            elif agent.is_prompted:
                status = "in_progress" if what == "call" else "completed"
                agent.report(m.tool(f"c{number % 2}", status))

    async def get_stuck(self, name, how):
        if how == "denial":
            await self.change(name, Policy.DENY)
            await self.report(name, "ask")
            await self.answer(name, "cancelled")
        for agent in (each for each in self.alive(name) if each.is_prompted):
            if how == "loop":
                agent.report(link.Looping(title="make"))
            elif how == "silence" and not self.rig.boot.shutdown.begun:
                await trio.sleep(CONFIG["stall_timeout"] + 1)

    async def misbehave(self, name, how):
        manners = self.rig.manners
        if how == "slow start":
            manners.comes_up = not manners.comes_up
        elif how == "no load":
            manners.capabilities = () if manners.capabilities else ("load",)
        elif how == "deaf":
            manners.on_cancel, manners.heeds_stop = (), False
        else:
            self.rig.judge = slow_judge

    # Mishaps.

    async def trouble(self, name, what):
        if what == "runtime":
            for oldest in [each for each in self.rig.agentctls if each.is_alive][:1]:
                oldest.die()
        elif what == "judge":
            self.rig.judge = broken_judge
        for process in self.alive(name)[-1:]:
            if what == "bug":
                process.die(m.BUG)
            elif what == "death" and process.is_agent:
                process.die()
            elif what == "flood" and process.is_ready:
                process.say("x" * CONFIG["max_turn_bytes"])

    async def drop_link(self, name, seconds):
        for agentctl in self.rig.agentctls:
            agentctl.drop_link(seconds)

    async def wait(self, name, seconds):
        await trio.sleep(seconds)


def is_settled(session):
    """Only an agent that could not be brought back is kept."""
    state, agent = session.state, session.state.agent
    is_kept = agent and not agent.stop_reason and not agent.is_replaceable
    return not (state.queue or state.requests) and (is_kept or session.is_at_rest)


async def slow_judge(message, schema):
    await trio.sleep(5)
    return await judge(message, schema)


async def broken_judge(message, schema):
    raise PlantedBug


# It computes for 15 s, beside workers that start many processes.
@pytest.mark.timeout(0 if LONG_RUN else 600)
# Shrinking a failure takes minutes, so only a long run does it.
@settings(max_examples=LONG_RUN or 130, phases=list(Phase) if LONG_RUN else [Phase.generate])
@given(
    seed=st.random_module(),  # Trio has registered its scheduler with Hypothesis.
    slots=st.sampled_from([2, 1]),
    retry_for=st.sampled_from([30, 0]),
    fallback=st.sampled_from(["demo", ""]),
    vices=st.lists(st.sampled_from(VICES), max_size=2, unique=True),
    goals=st.lists(st.sampled_from(list(GOALS)), min_size=1, max_size=3),
    lives=st.lists(lives, min_size=1, max_size=3),
)
@on_mock_clock
async def test_the_promises_hold_in_any_order(
    tmp_path, seed, slots, retry_for, fallback, vices, goals, lives
):
    rig = Rig(tmp_path)
    rig.home.database.unlink(missing_ok=True)  # The last example's.
    run = Run(rig, slots)

    async def begin_in_mid_turn():
        """That is where there is most to lose."""
        for name in NAMES:
            await rig.create(name, retry_for=retry_for, fallback=fallback)
        for vice in vices:
            await run.misbehave("a", vice)
        for goal in goals:
            await run.prompt("a", goal)
        await wait_all_tasks_blocked()

    with run.watching():
        await run.live(lives[0], begin_in_mid_turn)
        for life in lives[1:]:
            await run.live(life)
        await run.come_to_rest()
