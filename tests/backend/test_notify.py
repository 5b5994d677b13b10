"""`notify_command` calls for a person."""

import json

import pytest

import kandev_trio
from kandev_trio.backend import notifier
from tests.harness import eventually, first

ADDED = ("summary", "attention", "running_sessions")


def hook(world, script):
    return f"notify_command = {json.dumps(['sh', '-c', script, str(world.folder / 'told')])}\n"


def told(world):
    file = world.folder / "told"
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


async def test_notify_command_gets_each_event_that_needs_a_person_even_at_shutdown(world):
    world.configure(hook(world, 'cat >> "$0"') + "stall_notice = 0.05")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        allowed = await supervisor.create_session(agent="demo", name="a", permissions="allow")
        await first((await allowed.prompt("/ask make\n/hang")).events(), "turn.stalled")
        asking = await supervisor.create_session(agent="demo", name="$(b)")
        await first((await asking.prompt("/ask make")).events(), "permission.requested")
    for name, kinds in (
        ("a", {"turn.stalled"}),
        ("$(b)", {"turn.stalled", "permission.requested"}),
    ):
        expected = [
            event | {"session_name": name}
            for event in world.stored(name)
            if event["type"] in {*kinds, "turn.ended"}
        ]
        got = [event for event in told(world) if event["session_name"] == name]
        got.sort(key=lambda event: event["seq"])
        added = [{key: event.pop(key) for key in ADDED} for event in got]
        assert got == expected
        assert added[-1]["attention"] == "stopped"
    assert added[[event["type"] for event in got].index("permission.requested")] == {
        "summary": "$(b) needs approval for make.",
        "attention": "approval",
        "running_sessions": 2,
    }


@pytest.mark.linux("setsid")
async def test_a_hook_that_hangs_is_bounded_and_in_no_turns_way(world, caplog, monkeypatch):
    monkeypatch.setattr(notifier, "MOST_WAITING", 2)
    world.configure(hook(world, 'echo {} >> "$0"; setsid sleep 600 & wait'))
    async with kandev_trio.open_supervisor(world.home, grace=0.3) as supervisor:
        session = await supervisor.create_session(agent="demo")
        for _ in range(notifier.MOST_AT_ONCE + 3):
            assert (await (await session.prompt("/say a")).wait()).outcome == "completed"
        await eventually(lambda: len(told(world)) == notifier.MOST_AT_ONCE)
    assert caplog.text.count("dropped one") == 1
    assert world.processes() == []


@pytest.mark.parametrize(
    ("command", "warning"),
    [
        (["no-such-hook"], "cannot be run"),
        (["sh", "-c", "exit 3"], "exited with status 3"),
        (["sleep", "600"], "was killed after"),
    ],
)
async def test_a_hook_that_fails_is_logged(world, caplog, monkeypatch, command, warning):
    if command[0] == "sleep":
        monkeypatch.setattr(notifier, "SECONDS_EACH", 0.05)
    world.configure(f"notify_command = {json.dumps(command)}")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        await (await supervisor.create_session(agent="demo")).prompt("/say a")
        await eventually(lambda: warning in caplog.text)
