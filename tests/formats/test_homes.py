"""What a release stored opens whole, and its work goes on. These tests need no git history."""

import json
import sqlite3
from contextlib import closing

import pytest
import trio

import kandev_trio
from kandev_trio.storage.formats import FORMAT_VERSION
from tests.formats import homes
from tests.formats.make import ATTACHMENTS, spend
from tests.harness import assert_well_formed, ends, eventually, of_type, said

DUMPS = ("1", "1-then-2", "2")
DONE = ("completed", "end_turn")
CHECK_FAILED = ("completed", "check_failed")
# Advice is worded anew by each release, and is not stored.
_NOT_COMPARED = ("next_command", "next_step")


def differences(new, old, where=""):
    """Where `new` lacks something of `old`. It may have gained fields."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old.keys() - set(_NOT_COMPARED):
            yield from differences(new.get(key, "nothing"), old[key], f"{where}/{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(new, old, strict=True)):
            yield from differences(*pair, f"{where}/{index}")
    elif old not in (new, homes.ANY_TIME):
        yield f"{where}: {old!r} has become {new!r}"


class OldHome:
    """A restored home, served by today's daemon. Its agents now answer every prompt alike."""

    @classmethod
    async def open(cls, world, dump, *flags, reply='/say {"ok": 1}'):
        self = cls()
        self.world, self.shown = world, homes.restore(world, dump)
        self.agents = {
            name: homes.agent_named(world, name, replies={"": reply}) for name in self.shown
        }
        self.daemon = await world.serve(*flags)
        return self

    async def act(self, action, name, **fields):
        return await self.daemon.act(action, session_id=name, **fields)

    async def go_on(self, name, prompt=None):
        """Resume the session or prompt it, and return the events of that work."""
        before = len(self.world.stored(name))
        if prompt:
            await self.act("session.prompt", name, prompt=prompt)
        else:
            await self.act("session.resume", name)
        await self.act("session.wait", name)
        return self.world.stored(name)[before:]


def test_every_released_format_has_a_dump():
    assert {str(number) for number in range(1, FORMAT_VERSION)} <= set(DUMPS)


@pytest.mark.parametrize("dump", DUMPS)
async def test_it_shows_all_that_its_release_showed(world, dump):
    home = await OldHome.open(world, dump)
    shown = await homes.show(world, home.daemon)
    assert list(shown) == list(home.shown)
    assert list(differences(shown, home.shown)) == []
    for session in shown.values():
        assert_well_formed(session["events"])
        for turn in session["turns"]:
            queued = session["events"][turn["first_seq"] - 1]
            assert queued.get("purpose") == turn["purpose"]
            assert turn["purpose"] or not (turn["continuation"] or turn["cause"] == "check")
    with closing(sqlite3.connect(world.home / "state.db")) as database:
        assert database.execute("SELECT session, part FROM progress").fetchall() == []


@pytest.mark.parametrize("dump", DUMPS)
async def test_its_work_goes_on(world, dump):
    home = await OldHome.open(world, dump, reply=spend(0.75))
    interrupted = {"failed": 1, "stopped": 2, "starting": 1, "prompted": 2}

    async def resume(name):
        assert ends(await home.go_on(name)) == [DONE] * interrupted[name]

    async with trio.open_nursery() as nursery:
        for name in interrupted:
            nursery.start_soon(resume, name)
    assert home.agents["starting"].prompts() == ["/say Started"]
    assert home.agents["stopped"].received("session/new") == []
    continuation, queued = home.agents["stopped"].received("session/prompt")
    assert continuation["params"]["prompt"][0]["text"].endswith("was:\n\n/say Begun\n/hang")
    for attachment in ATTACHMENTS:
        assert json.dumps(attachment["data"]) in json.dumps(queued)

    await home.go_on("settings", "More")
    (load,) = home.agents["settings"].received("session/load")
    assert load["params"]["mcpServers"][0]["env"] == [{"name": "KEY", "value": "made-up"}]
    usage = (await home.act("session.get", "settings"))["usage"]
    assert usage["cost"] == 0.75  # The agent's total has carried on from 0.25.
    assert usage["output_tokens"] == 40

    await home.act("session.merge", "worktree")
    assert (world.work / "made").exists()
    await home.act("session.remove", "worktree")
    assert not list(world.home.glob("worktrees/worktree*"))


async def test_a_goal_of_format_2_still_holds(world):
    home = await OldHome.open(world, "2")

    # The check comes first, and then the agent gets a try.
    assert ends(await home.go_on("check-failed")) == [CHECK_FAILED] * 2
    assert len(home.agents["check-failed"].prompts()) == 1

    (world.folder / "gate").touch()
    for name in ("check-failed", "check-resumed", "checking"):
        prompts = home.agents[name].prompts()
        events = await home.go_on(name)
        assert ends(events) == [DONE]
        assert of_type(events, "check.ended")[0]["exit_status"] == 0
        assert home.agents[name].prompts() == prompts

    assert ends(await home.go_on("invalid-output")) == [DONE]
    assert "'ok' is a required property" in home.agents["invalid-output"].prompts()[0]
    assert ends(await home.go_on("judging")) == [("completed", "invalid_output")] * 3
    assert of_type(await home.go_on("feedback"), "check.ended")
    assert home.agents["feedback"].prompts()[0].endswith("Use tox")
    assert ends(await home.go_on("setting-up")) == [DONE]
    assert ends(await home.go_on("capped", "More")) == [("stopped", "budget")]


async def test_a_retry_of_format_2_keeps_its_time_and_its_attempts(world):
    home = await OldHome.open(world, "2", "--resume-stopped")
    await eventually(lambda: len(of_type(world.stored("retrying"), "retry.scheduled")) > 2)
    _, before, after, *_ = of_type(world.stored("retrying"), "retry.scheduled")
    assert after["attempt"] == 2
    assert after["retry_at"] == before["retry_at"]
    await home.daemon.act("system.shutdown")
    assert (await home.daemon.finished()).status == 0


async def test_a_machine_session_of_format_2_goes_on(world):
    home = await OldHome.open(world, "2", reply="/env HOME")
    assert said(await home.go_on("machine", "Where?")).strip() == f"HOME={world.folder / 'far'}"
    await home.act("session.merge", "machine-worktree")
    assert (world.work / "fetched").exists()


def restore_earliest(world, number):
    """A small store, from the commit that began this format. Later ones added fields to it."""
    world.home.mkdir()
    with closing(sqlite3.connect(world.home / "state.db")) as database:
        database.executescript((homes.DUMPS / f"{number}-earliest.sql").read_text())


async def test_the_earliest_store_of_format_1_opens_whole(world):
    restore_earliest(world, 1)
    before = world.stored("kept")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.session("kept")
        events = session.events()
        read = [kandev_trio.to_json(await anext(events)) for _ in before]
        assert list(differences(read, before)) == []
        assert session.state == "stopped"
        assert session.info.model == "large"
        assert session.info.branch == "kandev-trio/kept"
        assert session.usage.cost == 0.25
        await session.resume()
    *_, continuation, unsent = of_type(world.stored("kept"), "turn.queued")
    assert "/hang" in continuation["prompt"]
    assert unsent["prompt"] == "never sent"


async def test_the_earliest_store_of_format_2_opens_whole(world):
    restore_earliest(world, 2)
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        kept, archived = (session.info for session in await supervisor.sessions(all=True))
        events = (await supervisor.session(kept.id)).events()
        read = [await anext(events) for _ in range(kept.last_seq)]
    assert archived.archived
    assert archived.name == kept.name
    assert kept.retry_for == 3600
    assert kept.max_cost == 5
    assert kept.allow == ("shell(make *)",)
    assert kept.deny == ("edit(.env)",)
    assert kept.attention == "check_failed"
    assert [turn.prompt for turn in kept.unsent] == ["never sent"]
    assert [each.attempt for each in read if each.type == "check.started"] == [1, 2]
