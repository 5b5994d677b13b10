"""What a turn goes through while no daemon runs, and what the next daemon makes of it."""

import json
import shutil
import signal
import sqlite3
from contextlib import closing

import pytest
import trio

import kandev_trio
from kandev_trio.testing.agent import OPTIONS
from tests.harness import assert_well_formed, ends, eventually, is_alive, of_type, said

KEEP = ("--keep-turns", "2m")
GAP = ["agent.detached", "agent.attached"]
DONE = ("completed", "end_turn")


class Night:
    """One session, whose agent waits at `gate` and then touches `mark`."""

    def __init__(self, world, **script):
        self.world, self.agent = world, world.agent(**script)
        self.gate, self.mark = world.folder / "gate", world.folder / "mark"

    async def begin(self, *prompts, flags=KEEP, session=(), **options):
        self.daemon = await self.world.serve(*flags)
        command, cwd = self.agent.command, str(self.world.work)
        await self.daemon.act("session.create", name="s", command=command, cwd=cwd, **dict(session))
        for prompt in prompts:
            await self.act("session.prompt", prompt=prompt, **options)
        self.agentctl = self.daemon.agentctl
        await self.stores("message.chunk")

    def script(self, *rest):
        return "\n".join(["/say a", f"/await {self.gate}", *rest, f"/touch {self.mark}"])

    async def act(self, action, **payload):
        return await self.daemon.act(action, session_id="s", **payload)

    async def stores(self, kind):
        return (await eventually(lambda: of_type(self.world.stored(), kind)))[0]

    async def work_in_the_gap(self, how=signal.SIGKILL):
        await self.daemon.stop(how)
        self.gate.touch()
        await eventually(self.mark.exists)

    async def go_on(self, flags=KEEP):
        self.daemon = await self.world.serve(*flags)

    async def finish(self):
        await self.act("session.wait")
        await self.daemon.act("system.shutdown")
        assert "Traceback" not in (await self.daemon.finished()).err
        assert self.world.processes() == []
        assert list((self.world.home / "runtimes").iterdir()) == []
        assert_well_formed(events := self.world.stored())
        return events


def gap_in(events):
    return [event["type"] for event in events if event["type"] in GAP]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
async def test_a_turn_that_ends_in_the_gap_has_its_outcome_and_the_queue_goes_on(world, how):
    night = Night(world)
    first = night.script("/repeat 3000 /say {n},", "/end max_tokens")
    await night.begin(first, "/env KEY", env={"KEY": "a-made-up-key", "HOME": str(world.user)})
    await night.work_in_the_gap(how)
    assert not any(
        b"a-made-up-key" in file.read_bytes() for file in world.home.rglob("*") if file.is_file()
    )
    await night.go_on()
    await eventually(lambda: not is_alive(night.agentctl.pid))
    events = await night.finish()
    assert ends(events) == [("completed", "max_tokens"), DONE]
    assert said(events) == "a" + "".join(f"{n}," for n in range(3000)) + "KEY=a-made-up-key\n"
    assert (gap_in(events), night.agent.prompts()) == (GAP, [first, "/env KEY"])
    assert of_type(events, "agent.stopped")[0]["reason"] == "runtime_replaced"


async def test_an_agent_that_cannot_load_stays_through_two_gaps(world):
    night = Night(world, capabilities={})
    await night.begin("/say a")
    for _ in range(2):
        await night.daemon.stop(signal.SIGKILL)
        await night.go_on()
        await night.act("session.prompt", prompt="/say b")
        await night.act("session.wait")
    events = await night.finish()
    assert (said(events), gap_in(events)) == ("abb", GAP * 2)
    assert len(of_type(events, "agent.started")) == 1


async def test_a_request_waits_on_with_its_id_and_a_later_rule_can_answer_it(world):
    night = Night(world)
    await night.begin("/say a\n/ask make", session={"permissions": "ask"})
    asked = await night.stores("permission.requested")
    await night.daemon.stop(signal.SIGKILL)
    await night.go_on()
    (waiting,) = (await night.act("session.get"))["pending_permissions"]
    assert waiting == asked
    await night.act("session.update", allow=["shell(make)"])
    events = await night.finish()
    assert (said(events), ends(events)) == ("apermission: allow\n", [DONE])


async def test_an_agent_that_dies_in_the_gap_has_failed(world):
    night = Night(world)
    await night.begin(night.script("/say b") + "\n/exit 3", "/say never")
    await night.work_in_the_gap()
    await night.go_on()
    events = await night.finish()
    assert ends(events) == [("failed", "agent_exited"), ("stopped", "earlier_turn_failed")]
    assert said(events) == "ab"


@pytest.mark.parametrize(
    ("last_step", "end"), [("/end", DONE), ("/say b", ("cancelled", "timeout"))]
)
async def test_a_time_out_runs_on_but_the_backlog_is_read_first(world, last_step, end):
    night = Night(world)
    await night.begin(night.script(last_step) + "\n/hang", timeout=3600)
    await night.work_in_the_gap()
    with closing(sqlite3.connect(world.home / "state.db")) as store, store:
        store.execute("""
            UPDATE progress SET record = CAST(json_set(CAST(record AS TEXT), '$.deadline',
                json_extract(CAST(record AS TEXT), '$.deadline') - 3600) AS BLOB)
            WHERE part = 'active'
        """)
    await night.go_on()
    assert ends(await night.finish()) == [end]


async def test_a_check_runs_once_through_a_gap(world):
    night, runs = Night(world), world.work / "runs"
    wait = f"until test -e {night.gate}; do sleep 0.01; done"
    await night.begin("/say a", until=f"echo >>runs; {wait}; touch {night.mark}")
    await eventually(runs.exists)
    await night.work_in_the_gap()
    await night.go_on()
    events = await night.finish()
    assert (ends(events), runs.read_text()) == ([DONE], "\n")
    assert [event["exit_status"] for event in of_type(events, "check.ended")] == [0]


@pytest.mark.parametrize(
    ("last_steps", "end"),
    [(["/end"], DONE), (["/touch {mark}", "/ask make"], ("stopped", "lease_expired"))],
)
async def test_the_lease_ends_processes_and_not_results(world, last_steps, end):
    night = Night(world)
    steps = [step.format(mark=night.mark) for step in last_steps]
    script = "/spawn setsid\n" + night.script("/say b", *steps)
    await night.begin(
        script, "/say c", flags=("--keep-turns", "2s"), session={"permissions": "allow"}
    )
    await night.work_in_the_gap()
    await eventually(lambda: not world.processes())
    await night.go_on(())
    assert (await night.act("session.get"))["state"] == "stopped"
    events = await night.finish()
    assert (ends(events), said(events)[-2:]) == ([end, ("stopped", "lease_expired")], "ab")
    assert not any(event["option_id"] for event in of_type(events, "permission.resolved"))


@pytest.mark.parametrize(
    ("how", "end"),
    [
        (signal.SIGKILL, ("failed", "agentctl_exited")),
        (signal.SIGTERM, ("stopped", "machine_shutdown")),
    ],
)
@pytest.mark.parametrize("when", ["in the gap", "later"])
async def test_a_kept_runtimes_end_is_its_own_turns_alone(world, when, how, end):
    night = Night(world)
    await night.begin("/spawn setsid\n/hang")
    await night.daemon.stop()
    if when == "later":
        await night.go_on()
    night.agentctl.send_signal(how)
    await eventually(lambda: not is_alive(night.agentctl.pid))
    if when == "in the gap":
        await night.go_on()
    await night.act("session.wait")
    await night.act("session.prompt", prompt="/say b")
    assert ends(await night.finish()) == [end, DONE]


async def test_sigterm_to_the_daemons_own_agentctl_is_an_outage_as_ever(world):
    night = Night(world)
    await night.begin("/say a\n/hang")
    night.agentctl.terminate()
    assert ends(await night.finish()) == [("failed", "agentctl_exited")]


async def test_a_store_that_is_behind_agentctl_stops_the_turn(world):
    night = Night(world)
    await night.begin(night.script(f"/repeat 2000 /say {'x' * 200}") + "\n/hang")
    with closing(sqlite3.connect(world.home / "state.db")) as store:
        store.execute("VACUUM INTO ?", (str(world.folder / "before.db"),))
    night.gate.touch()
    await eventually(lambda: len(said(world.stored())) > 400_000)
    await night.daemon.stop()
    shutil.copy(world.folder / "before.db", world.home / "state.db")
    await night.go_on()
    events = await night.finish()
    assert (ends(events), said(events)) == ([("stopped", "backend_crash")], "a")


async def test_a_copy_of_the_home_leaves_the_agents_alone_and_a_host_program_stops_them(world):
    night = Night(world)
    await night.begin(night.script("/say b") + "\n/hang")
    await night.work_in_the_gap(signal.SIGTERM)
    copy = shutil.copytree(world.home, world.folder / "copy")
    async with kandev_trio.open_supervisor(copy) as supervisor:
        assert (await supervisor.session("s")).info.last_turn.reason == "backend_crash"
    assert is_alive(night.agentctl.pid)
    async with kandev_trio.open_supervisor(world.home):
        events = world.stored()
    assert (ends(events), said(events)) == ([("stopped", "backend_shutdown")], "ab")
    assert world.processes() == []


async def test_an_agent_waits_when_its_spool_is_full_and_loses_nothing(world):
    night, kilobyte = Night(world), "x" * 1000
    await night.begin(night.script(f"/repeat 12000 /say {kilobyte}"))
    await night.daemon.stop()
    (agent,) = night.agentctl.children()
    night.gate.touch()
    await eventually(lambda: agent.io_counters().write_chars > 8 << 20)
    written = None
    while written != (written := agent.io_counters().write_chars):  # noqa: ASYNC110
        await trio.sleep(0.2)
    assert not night.mark.exists()
    await night.go_on()
    assert said(await night.finish()) == "a" + kilobyte * 12000


async def test_a_shutdown_of_the_next_daemon_does_not_hide_an_end_in_the_gap(world):
    night = Night(world)
    await night.begin(night.script("/repeat 20000 /say b"))
    await night.work_in_the_gap()
    daemon = world.start("serve", *KEEP)
    await eventually(lambda: of_type(world.stored(), "agent.detached"))
    await daemon.stop(signal.SIGINT)
    assert ends(world.stored()) == [DONE]


async def test_a_request_that_was_withdrawn_in_the_gap_is_not_approved(world):
    night = Night(world)
    asking = {"toolCall": {"toolCallId": "c"}, "options": OPTIONS}
    ask = {"jsonrpc": "2.0", "id": "q", "method": "session/request_permission", "params": asking}
    withdraw = {"jsonrpc": "2.0", "method": "$/cancel_request", "params": {"requestId": "q"}}
    steps = (f"/stdout {json.dumps(message)}\\n" for message in (ask, withdraw))
    await night.begin(night.script(*steps), session={"permissions": "allow"})
    await night.work_in_the_gap()
    await night.go_on()
    (resolved,) = of_type(await night.finish(), "permission.resolved")
    assert (resolved["option_id"], resolved["by"]) == (None, "agent")


@pytest.mark.parametrize(
    ("change", "end"),
    [({"host": "renamed"}, DONE), ({"token": None}, ("stopped", "backend_crash"))],
    ids=["the host has a new name", "the token was only in memory"],
)
async def test_what_the_next_daemon_makes_of_a_record(world, change, end):
    night = Night(world)
    await night.begin(night.script())
    await night.daemon.stop(signal.SIGKILL)
    (record,) = world.home.glob("runtimes/*.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | change))
    await night.go_on()
    night.gate.touch()
    assert ends(await night.finish()) == [end]


async def test_a_boot_that_leaves_with_nothing_to_keep_takes_no_more_prompts(world):
    """Its agentctl goes with it, so the next boot would take such a turn for a crash's."""
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(command=world.agent().command, cwd=world.work)
        supervisor._port.shutdown.begin(keep_turns=True)  # As SIGTERM does under --keep-turns.
        with pytest.raises(kandev_trio.Unavailable):
            await session.prompt("too late")
    assert world.stored(session.name) == []
