"""Policies, people and programs answer an agent's permission requests."""

import json

import pytest
import trio

import kandev_trio
from kandev_trio.permissions.matching import Place
from kandev_trio.permissions.policy import reads_are_confined
from kandev_trio.workspace.paths import resolve_paths
from tests.harness import assert_well_formed, first, of_type


def resolutions(world):
    return [
        (each["option_id"], each["by"]) for each in of_type(world.stored(), "permission.resolved")
    ]


async def answer_to(world, prompt, **settings):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(agent="demo", cwd=world.work, **settings)
        return (await (await session.prompt(prompt)).wait()).text


@pytest.mark.parametrize(("policy", "option"), [("allow", "allow"), ("deny", "reject")])
async def test_a_policy_answers_at_once_and_never_with_always(world, policy, option):
    assert await answer_to(world, "/ask make", permissions=policy) == f"permission: {option}\n"
    assert resolutions(world) == [(option, "policy")]


async def test_reads_allows_reading_under_cwd_and_asks_about_the_rest(world):
    async def refuse(request):
        return request.option("reject_once")

    calls = [
        {"kind": "read", "rawInput": {"path": "src/a.py"}},
        {"kind": "search", "rawInput": {"pattern": "TODO"}},
        {"kind": "read", "locations": [{"path": str(world.home / "daemon.json")}]},
        {"kind": "edit", "rawInput": {"path": "src/a.py"}},
        {"kind": "execute", "rawInput": {"command": "cat a"}},
    ]
    prompt = "\n".join(f"/ask {json.dumps(call)}" for call in calls)
    await answer_to(world, prompt, permissions="reads", on_permission=refuse)
    assert resolutions(world) == [("allow", "policy")] * 2 + [("reject", "user")] * 3


@pytest.mark.parametrize(
    ("paths", "confined"),
    [
        (["a", "sub/../b"], True),
        ([], False),
        (["a", "../a"], False),
        (["/etc/passwd"], False),
        (["~/.ssh/id"], False),
        (["way-out/passwd"], False),
        (["data/home/daemon.json"], False),
        (["data"], False),
        (["a\0"], False),
    ],
)
async def test_what_counts_as_a_read_under_cwd(tmp_path, paths, confined):
    (tmp_path / "way-out").symlink_to("/etc")
    resolved = await resolve_paths(paths, str(tmp_path))
    assert reads_are_confined(resolved, Place(tmp_path, tmp_path / "data/home")) is confined


async def test_a_callback_that_fails_or_invents_an_option_denies(world, caplog):
    async def unreliable(request):
        return {"invent": "sure"}[request.title]

    await answer_to(world, "/ask invent\n/ask raise", on_permission=unreliable)
    assert resolutions(world) == [("reject", "nobody")] * 2
    assert "not on offer" in caplog.text and "KeyError" in caplog.text


async def test_a_request_is_answered_once_and_a_callback_that_was_too_slow_is_cancelled(world):
    asked_callback, left_callback = trio.Event(), trio.Event()

    async def ponder(request):
        asked_callback.set()
        try:
            await trio.sleep_forever()
        finally:
            left_callback.set()

    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(agent="demo", on_permission=ponder)
        turn = await session.prompt("/ask make test")
        await asked_callback.wait()
        (request,) = session.pending_permissions
        assert request == await first(turn.events(), "permission.requested")
        with pytest.raises(kandev_trio.InvalidRequest, match="offered: always, allow, reject"):
            await session.respond(request.permission_id, "perhaps")
        await session.respond(request.permission_id, "always")
        with pytest.raises(kandev_trio.InvalidRequest, match="no permission request"):
            await session.respond(request.permission_id, "reject")
        await left_callback.wait()
        assert (await turn.wait()).text == "permission: always\n"


async def test_an_unanswered_request_is_denied_after_permission_timeout(world):
    world.configure("permission_timeout = 0.05")
    assert await answer_to(world, "/ask make") == "permission: reject\n"
    assert resolutions(world) == [("reject", "timeout")]
    assert_well_formed(world.stored())
