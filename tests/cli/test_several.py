"""One verb on several sessions."""

import signal
from unittest.mock import AsyncMock, Mock

import pytest
import trio

from kandev_trio.cli.commands.permissions import Audience
from kandev_trio.cli.commands.session_flags import change_settings
from kandev_trio.cli.commands.sessions import resume_sessions, wait_for_all
from kandev_trio.cli.render.screen import Screen
from kandev_trio.protocol.events import Usage
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.outcome import SessionState
from kandev_trio.protocol.requests import GetSession, ListSessions, SessionList
from kandev_trio.protocol.settings import SettingChanges, Settings
from tests.cli.test_chains import LIMITED, costing
from tests.harness import eventually, git, make_repository


async def start(daemon, world, name, *prompts, agent="demo", **settings):
    await daemon.act("session.create", agent=agent, cwd=str(world.work), name=name, **settings)
    for prompt in prompts:
        await daemon.act("session.prompt", session_id=name, prompt=prompt)


def statuses(result):
    return [(each["name"], each["exit_status"]) for each in result.json]


async def test_each_gets_an_outcome_and_the_first_bad_status_is_the_verbs(world):
    daemon = await world.serve()
    for name, prompt in (("a", "/say hi"), ("b", LIMITED), ("c", "/hang"), ("d", "/hang")):
        await start(daemon, world, name, prompt)
    waited = await world.cli("wait", "a", "gone", "b", "--format", "json")
    assert waited.status == 4
    assert statuses(waited) == [("a", 0), ("gone", 4), ("b", 1)]
    states = ("--state", "running", "--state", "failed")
    assert sorted((await world.cli("ls", *states, "--format", "quiet")).out.split()) == [*"bcd"]
    cancelled = await world.cli("cancel", "--all")
    assert cancelled.err == "c: Cancelled 1 turn.\nd: Cancelled 1 turn.\n"
    waited = await world.cli("wait", "--all", "--format", "json")
    assert waited.status == 1
    assert statuses(waited) == [("a", 0), ("b", 1), ("c", 130), ("d", 130)]
    removed = await world.cli("rm", "a", "gone", "b", "c")
    assert removed.status == 4 and removed.err.startswith("Removed a.\ngone: ")
    assert (await world.cli("cancel", "--all", "--format", "json")).json == []
    assert [each["name"] for each in (await daemon.act("session.list"))["sessions"]] == ["d"]


async def test_resume_all_starts_them_at_once_but_none_that_is_cancelled_or_at_a_cap(world):
    world.configure(mine=world.agent(replies={"was interrupted": "/ask make"}))
    daemon = await world.serve()
    for name in ("a", "b", "cancelled"):
        await start(daemon, world, name, LIMITED, agent="mine")
    await start(daemon, world, "capped", costing(2), "/say never", max_cost=1)
    await world.cli("wait", "--all")
    await daemon.act("session.cancel", session_id="cancelled")

    running = world.start("resume", "--all", "--format", "json")
    await eventually(lambda: running.err.count("Waiting for an answer") == 2)
    await world.cli("approve", "a")
    await daemon.act("session.wait", session_id="a")
    resumed = await running.stop(signal.SIGINT)
    assert resumed.status == 130
    assert statuses(resumed) == [("a", 0), ("b", 130)]
    assert "resumed only by name: capped" in resumed.err


async def test_an_archived_session_is_listed_on_request_and_gives_up_its_name(world):
    make_repository(world.work)
    git(world.work, "tag", "old")
    git(world.work, "commit", "--allow-empty", "-m", "newer")
    await world.serve()
    run = ("run", "--agent", "demo", "--worktree", "/say hi")
    await world.cli(*run, "-s", "a")
    await world.cli(*run, "-s", "b", "--base", "old", "--setup", "git log --oneline > made")

    archived = await world.cli("archive", "b", "a", "--format", "json")
    assert archived.status == 2
    assert statuses(archived) == [("b", 2), ("a", 0)]
    assert "kandev-trio archive b --force" in archived.err
    assert archived.json[1]["archived"]
    patch = (await world.cli("diff", "b")).out
    assert "made" in patch
    assert "newer" not in patch
    assert (await world.cli("ls", "--format", "quiet")).out == "b\n"
    assert "archived" in (await world.cli("ls", "--all")).out
    assert (await world.cli("run", "-s", archived.json[1]["id"], "hi")).status == 2
    assert (await world.cli(*run, "-s", "a")).status == 0
    assert len((await world.cli("ls", "--all", "--format", "json")).json) == 3


async def test_resume_all_asks_for_the_list_once():
    asked = []

    class EmptyHome:
        async def call(self, request):
            asked.append(request)
            return SessionList(sessions=())

    audience = Audience(EmptyHome(), Screen(), standalone=True)
    assert await resume_sessions([], fresh=False, settings=None, audience=audience) == 0
    assert asked == [ListSessions()]


def idle_session(name):
    return SessionInfo(
        id=name,
        name=name,
        agent="demo",
        cwd="/",
        state=SessionState.IDLE,
        last_agent_error=None,
        last_turn=None,
        pending_permissions=(),
        last_seq=0,
        usage=Usage(),
        created_at="",
        updated_at="",
    )


@pytest.mark.parametrize("output_format", ["text", "json", "result"])
async def test_wait_all_asks_once_about_each_session_at_rest_and_watches_none(output_format):
    sessions = {name: idle_session(name) for name in "abc"}
    asked = []

    class IdleHome:
        """It has nothing but `call`, so starting a watcher would raise."""

        async def call(self, request):
            asked.append(type(request))
            await trio.lowlevel.checkpoint()
            if isinstance(request, ListSessions):
                return SessionList(sessions=tuple(sessions.values()))
            return sessions[request.session_id]

    assert await wait_for_all(IdleHome(), Screen(output_format), []) == 0
    assert asked == [ListSessions, GetSession, GetSession, GetSession]


async def test_a_flag_adds_its_rule_to_those_that_came_since_the_session_was_read():
    port, read = AsyncMock(), Mock(id="s", archived=False, deny=("shell(a)",))
    await change_settings(port, read, SettingChanges(deny=("shell(typed)",)))
    latest = Settings(deny=("shell(a)", "shell(since)"))
    assert port.call.call_args.args[0].rebased(latest).deny == (
        "shell(a)",
        "shell(typed)",
        "shell(since)",
    )
