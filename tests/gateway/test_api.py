"""The HTTP and WebSocket API, as a program in any language meets it."""

import itertools
import json
import re
from contextlib import asynccontextmanager
from urllib.parse import quote

import attrs
import pytest
from trio_websocket import ConnectionClosed

import kandev_trio
from kandev_trio.protocol import requests
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.settings import Settings
from kandev_trio.protocol.values import evolve
from tests.harness import ROOT, Api, ends, said

DEEP = "[" * 1020 + "]" * 1020  # Within the JSON parser's limit, and beyond Python's stack.
BAD_FRAMES = [
    (b"binary", "text"),
    ("", "not JSON"),
    ("{", "not JSON"),
    ('"\\ud83d"', "not JSON"),
    ("[" * 5000 + "]" * 5000, "not JSON"),
    ("[]", "object"),
    ("{}", "unknown action"),
    ('{"action": ["session.list"]}', "unknown action"),
    (f'{{"id": {DEEP}, "action": {DEEP}}}', "unknown action"),
    ('{"type": "response", "action": "session.list"}', "request"),
    ('{"action": "session.list", "payload": 3}', "must be an object"),
    ('{"action": "session.list", "payload": {"cdw": "/"}}', "unknown key 'cdw'"),
    ('{"action": "session.prompt", "payload": {"session_id": "work"}}', "prompt is missing"),
    ('{"action": "session.get", "payload": {"session_id": 7}}', "must be text"),
    ('{"action": "session.subscribe", "payload": {"session_id": "work", "after": -1}}', "0 or"),
]


@asynccontextmanager
async def serving(world):
    """An API with one session, `work`."""
    async with kandev_trio.open_supervisor(world.home, serve_port=0):
        api = Api(world.home)
        command, cwd = world.agent().command, str(world.work)
        await api.act("session.create", name="work", command=command, cwd=cwd)
        yield api


async def events_until(socket, kind):
    events = []
    while kind not in [event["type"] for event in events]:
        events += (await socket.notification("session.events"))["events"]
    return events


async def test_the_system_routes_answer_as_documented(world):
    async with serving(world) as api:
        assert await api.get("/health") == {"status": "ok"}
        info, state = await api.get("/api/v1/system/info"), await api.get("/api/v1/app-state")
        assert set(info) == {"version", "boot_id", "started_at"}
        session = await api.act("session.get", session_id="work")
        initial = {"agentRuntime": {"status": "available"}, "sessions": [session]}
        assert state == {"boot_id": info["boot_id"], "initialState": initial}
        capability = await api.get("/api/v1/system/restart-capability")
        status, body = await api.http("POST", "/api/v1/system/restart")
    assert capability == {"supported": False, "reason": body["message"]}
    assert status == 501
    assert body["code"] == "unsupported"


async def test_a_restart_keeps_the_port_the_token_and_the_tickets(world):
    daemon = await world.serve()
    assert await daemon.get("/api/v1/system/restart-capability") == {"supported": True}
    before = (await daemon.get("/api/v1/system/info"))["boot_id"]
    ticket = (await daemon.act("console.open"))["url"].partition("#ticket=")[2]
    async with daemon.ws() as socket:
        assert await daemon.http("POST", "/api/v1/system/restart") == (202, {"replaces": before})
        with pytest.raises(ConnectionClosed) as closed:
            await socket.next()
    assert closed.value.reason.code == 1001
    assert (await daemon.get("/api/v1/system/info"))["boot_id"] != before
    headers = {"Authorization": f"Bearer {ticket}"}
    answer = await daemon.http("POST", "/api/v1/console/credential", headers=headers)
    assert answer == (200, {"token": daemon.token})


async def test_a_client_that_reconnected_during_a_restart_can_ask_for_the_next(world):
    daemon = await world.serve()
    boots = []
    for _ in range(2):
        async with daemon.ws() as socket:
            boots.append((await socket.ask("system.status"))["payload"]["boot_id"])
            assert (await socket.ask("system.restart"))["payload"] == {"replaces": boots[-1]}
            with pytest.raises(ConnectionClosed):
                await socket.next()
    boots.append((await daemon.get("/api/v1/system/info"))["boot_id"])
    assert len(set(boots)) == 3


async def test_a_turn_is_run_over_http_and_read_in_bounded_pages(world):
    async with serving(world) as api:
        queued = await api.act("session.prompt", session_id="work", prompt="/repeat 2500 /say .")
        ended = await api.act("turn.wait", session_id="work", turn_id=queued["turn_id"])
        assert ended["turn"]["outcome"] == "completed"
        assert ended["text"] == "." * 2500
        events, route = [], "/api/v1/sessions/work/events"
        while page := (await api.get(f"{route}?after={len(events)}"))["events"]:
            assert len(page) <= 2000
            events += page
        assert events == world.stored()
        assert (await api.get(route))["events"][0] == events[0]
        assert await api.get(f"{route}?after={10**17}") == {"events": []}


async def test_any_session_name_works_in_the_events_route(world):
    async with serving(world) as api:
        for name in ("a/b", "ü ?#%", "x/events"):
            await api.act("session.create", name=name, agent="demo", cwd=str(world.work))
            assert await api.get(f"/api/v1/sessions/{quote(name, '')}/events") == {"events": []}


def test_an_edited_list_keeps_what_others_have_added_and_removed_since():
    latest = Settings(protect=("kept", "we remove", "they add"), deny=("shell",))
    base = {"protect": ("kept", "we remove", "they remove")}
    ours = ("we add", "kept", "they remove")
    edit = requests.UpdateSession(session_id="s", protect=ours, deny=())
    changed = latest.changed_by(evolve(edit, edited_from=base).rebased(latest))
    assert (changed.protect, changed.deny) == (("we add", "kept", "they add"), ())
    for name in ("allow", "model", "rebased"):
        with pytest.raises(InvalidRequest, match="not a list in this request"):
            evolve(edit, edited_from={name: ()}).rebased(latest)


async def test_a_bad_http_request_gets_a_status_and_an_error_that_names_the_cause(world):
    act, events = "/api/v1/actions", "/api/v1/sessions/work/events"
    cases = [
        ("GET", "/api/v1/nothing", None, 404, "not found"),
        ("GET", f"{act}/session.list", None, 405, "method not allowed"),
        ("GET", f"{events}?after=-1", None, 400, "after"),
        ("GET", f"{events}?after=x", None, 400, "after"),
        ("GET", f"{events}?after={10**30}", None, 400, "after"),
        ("GET", "/api/v1/sessions/%ff%00/events", None, 404, "no session"),
        ("POST", f"{act}/session.nothing", {}, 400, "session.create"),
        ("POST", f"{act}/session.list", b"{", 400, "not JSON"),
        ("POST", f"{act}/session.list", b"\xff", 400, "not JSON"),
        ("POST", f"{act}/session.list", [], 400, "must be an object"),
        ("POST", f"{act}/session.get", {"session_id": "other"}, 404, "no session 'other'"),
        ("POST", f"{act}/session.create", {"cwd": "here", "agent": "demo"}, 400, "absolute"),
        ("POST", f"{act}/session.prompt", {"session_id": "work", "prompt": " "}, 400, "empty"),
        ("POST", f"{act}/session.subscribe", {"session_id": "work"}, 400, "/ws"),
        ("POST", f"{act}/user.subscribe", None, 400, "/ws"),
    ]
    async with serving(world) as api:
        for method, path, payload, expected, cause in cases:
            status, body = await api.http(method, path, payload)
            assert status == expected, path
            assert set(body) - {"fields"} == {"code", "message"}, path
            assert cause in body["message"]
    assert world.stored() == []


async def test_no_odd_value_in_any_field_of_any_action_is_an_internal_error(world):
    deep = json.loads("[" * 400 + "]" * 400)
    odd = [None, True, -1, 2**64 - 1, 1e308, "", "\0", "/" * 5000, [], ["\0"], {"=": "\0"}, deep]
    odd += ["DEEP", {"a": "DEEP"}, {"a": {"type": "DEEP"}}, {"a": {"command": "a", "x": "DEEP"}}]
    usual = {"session_id": "work", "cwd": str(world.work), "agent": "absent", "turn_id": "t"}
    usual |= {"permission_id": "p", "option_id": "o", "prompt": ""}
    world.configure('[agents.absent]\ncommand = ["no-such-program"]')
    async with serving(world) as api, api.ws() as socket:
        # Removal last, so that the others have a session to work on.
        for action in sorted(requests.ACTIONS, key="session.remove".__eq__):
            names = [field.name for field in attrs.fields(requests.ACTIONS[action])]
            payload = {name: usual[name] for name in names if name in usual}
            for name, value in itertools.product(names, odd):
                frame = {"id": "odd", "action": action, "payload": payload | {name: value}}
                await socket.raw.send_message(json.dumps(frame).replace('"DEEP"', DEEP))
                while (answer := await socket.next())["id"] != "odd":
                    pass
                if answer["type"] == "error":
                    refusals = ("invalid_request", "no_such_session", "unsupported")
                    assert answer["payload"]["code"] in refusals, (action, name, answer)


async def test_a_bad_frame_gets_an_error_and_the_connection_lives_on(world):
    async with serving(world) as api, api.ws() as socket:
        for frame, cause in BAD_FRAMES:
            await socket.raw.send_message(frame)
            answer = await socket.next()
            assert answer["type"] == "error"
            assert answer["payload"]["code"] == "invalid_request"
            assert cause in answer["payload"]["message"], frame[:80]
        answer = await socket.ask("session.cancel", session_id="work")
    assert answer == {"id": 1, "type": "response", "action": "session.cancel", "payload": {}}


async def test_a_subscription_is_answered_then_gives_history_then_what_is_live(world):
    async with serving(world) as api, api.ws() as socket:
        await socket.ask("session.prompt", session_id="work", prompt="/say old")
        await socket.ask("session.wait", session_id="work")
        assert (await socket.ask("session.subscribe", session_id="work", after=1))["payload"] == {}
        events = await events_until(socket, "turn.ended")
        await api.act("session.prompt", session_id="work", prompt="/ask make")
        events += await events_until(socket, "permission.requested")
        asked = {"session_id": "work", "permission_id": events[-1]["permission_id"]}
        assert await api.act("permission.respond", option_id="allow", **asked) == {}
        events += await events_until(socket, "turn.ended")
        assert events == world.stored()[1:]
    assert said(events) == "oldpermission: allow\n"
    assert len(ends(events)) == 2


async def test_readers_on_one_connection_are_told_apart_and_end_apart(world):
    async with serving(world) as api, api.ws() as socket:
        for reader in ("kept", "dropped"):
            await socket.ask("session.subscribe", session_id="work", subscription_id=reader)
        await socket.ask("session.unsubscribe", session_id="work", subscription_id="dropped")
        await api.act("session.prompt", session_id="work", prompt="/say hi")
        await events_until(socket, "turn.ended")
    pages = [frame["payload"] for frame in socket.seen if frame["type"] == "notification"]
    assert {page["subscription_id"] for page in pages} == {"kept"}


async def test_a_user_subscriber_hears_the_runtime_then_each_sessions_changes(world):
    async with serving(world) as api, api.ws() as socket:
        assert (await socket.ask("user.subscribe"))["payload"] == {}
        assert await socket.next() == {
            "id": None,
            "type": "notification",
            "action": "system.agent_runtime.status_changed",
            "payload": {"status": "available"},
        }
        session = await api.act("session.create", agent="demo", cwd=str(world.work))
        about = {"session_id": session["id"]}
        assert await socket.notification("session.state_changed") == session | about
        await api.act("session.remove", **about)
        assert await socket.notification("session.removed") == about


async def test_a_request_that_waits_does_not_hold_up_the_next(world):
    async with serving(world) as api, api.ws() as socket:
        await socket.ask("session.prompt", session_id="work", prompt="/hang")
        waiting = {"id": "wait", "action": "session.wait", "payload": {"session_id": "work"}}
        await socket.raw.send_message(json.dumps(waiting))
        await socket.ask("session.cancel", session_id="work")
        while not (answers := [frame for frame in socket.seen if frame["id"] == "wait"]):
            await socket.next()
    assert answers[0]["payload"]["last_turn"]["outcome"] == "cancelled"


def test_the_manual_names_every_action_with_all_its_fields():
    rows = re.findall(r"^\| `([a-z_.]+)` \|(.*)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    for action, request in requests.ACTIONS.items():
        for field in attrs.fields(request):
            assert f"`{field.name}`" in dict(rows)[action], action
    notifications = {requests.EVENTS, requests.STATE_CHANGED, requests.RUNTIME_CHANGED}
    assert {*requests.ACTIONS, *notifications, requests.REMOVED} <= set(dict(rows))
