"""Agents that end their turns badly, or not at all."""

import json

import pytest

import kandev_trio
from tests.agentctl.helpers import events_of, finish, update
from tests.harness import ends, first, is_alive, of_type, spawned_pid

OPEN_SHELL = update("tool_call", toolCallId="t", title="make", kind="execute", status="in_progress")
CLAUDE = {
    "protocolVersion": 1,
    "agentInfo": {"name": "@agentclientprotocol/claude-agent-acp", "version": "1"},
    "agentCapabilities": {"loadSession": True},
}


async def test_updates_after_the_end_are_kept_outside_any_turn(world, session_with):
    async with session_with(world.agent()) as session:
        turn = await session.prompt("/say in\n/end\n/say out")
        late = await first(session.events(), "message.chunk", text="out")
        assert late.turn_id is None
        assert session.state == "idle"
        assert (await turn.wait()).text == "in"


@pytest.mark.parametrize("answer", ["/end end_turn", "/error -32603 aborted"])
async def test_a_cancel_is_a_cancel_whatever_the_agent_answers(world, session_with, answer):
    async with session_with(world.agent(on={"session/cancel": answer})) as session:
        turn = await session.prompt("/say begun\n/hang")
        await first(turn.events(), "message.chunk")
        await session.cancel()
        await turn.wait()
    assert ends(world.stored()) == [("cancelled", "user")]
    assert not of_type(world.stored(), "agent.failed")


@pytest.mark.parametrize(
    "script",
    ["/spawn setsid\n/freeze", f"{OPEN_SHELL}\n/spawn setsid\n/hang"],
    ids=["deaf", "shell"],
)
async def test_a_cancel_that_stops_nothing_costs_the_execution(world, session_with, script):
    async with session_with(world.agent()) as session:
        turn = await session.prompt(script)
        child = await spawned_pid(turn.events())
        await session.cancel()
        assert (await turn.wait()).outcome == "cancelled"
        assert is_alive(child) is False
        assert json.loads((await finish(session, "/recall")).text) == [script]
    assert of_type(world.stored(), "agent.stopped")[0]["reason"] == "cancel_ignored"


async def test_silence_is_noticed_once_and_not_while_a_person_is_asked(world, session_with):
    world.configure("stall_notice = 0.3")
    async with session_with(world.agent()) as session:
        turn = await session.prompt(f"{OPEN_SHELL}\n/hang", timeout=1.2)
        stalls = [event async for event in turn.events() if event.type == "turn.stalled"]
        assert [stall.title for stall in stalls if stall.tool_call_id] == ["make"]

        await (await session.prompt("/ask make", timeout=1.2)).wait()
    kinds = [event["type"] for event in world.stored()]
    waiting = kinds[kinds.index("permission.requested") : kinds.index("permission.resolved")]
    assert "turn.stalled" not in waiting


async def test_an_open_tool_call_is_closed_when_its_turn_ends(world, session_with):
    async with session_with(world.agent()) as session:
        for ending in ("/end", "/error 500 broken", "/exit 1"):
            events = await events_of(session, f"{OPEN_SHELL}\n{ending}")
            statuses = [event["status"] for event in of_type(events, "tool.updated")]
            assert statuses == ["in_progress", "cancelled"]


async def test_an_empty_answer_completes_and_people_are_told(world):
    world.configure(mute=world.agent(on={"initialize": "/stderr no model is set"}))
    result = await world.cli("run", "--standalone", "--agent", "mute", "/end")
    assert result.status == 0
    assert ends(world.stored()) == [("completed", "end_turn")]
    assert [notice["code"] for notice in of_type(world.stored(), "agent.notice")] == [
        "empty_answer"
    ]
    assert "answer was empty" in result.err
    assert "no model is set" in result.err


async def test_only_a_marked_error_text_fails_a_turn(world, session_with):
    marked = update(
        "session_info_update", _meta={"codex": {"threadStatus": {"type": "systemError"}}}
    )
    text = "/say unexpected status 503"
    async with session_with(world.agent()) as session:
        assert (await finish(session, f"{marked}\n{text}")).reason == "provider_unavailable"
        assert (await finish(session, text)).reason == "end_turn"


async def test_a_request_after_its_turn_is_answered_outside_any_turn(world, session_with):
    async with session_with(world.agent()) as session:
        await finish(session, "/say bye\n/end\n/ask make")
        events = session.events()
        request = await first(events, "permission.requested", turn_id=None)
        await session.respond(request.permission_id, "allow")
        assert (await first(events, "message.chunk")).text == "permission: allow\n"


async def test_a_request_that_the_agent_withdraws_stops_waiting(world, session_with):
    params = {"toolCall": {"toolCallId": "t"}, "options": [{"optionId": "y", "kind": "allow_once"}]}
    messages = (
        {"id": "q", "method": "session/request_permission", "params": params},
        {"method": "$/cancel_request", "params": {"requestId": "q"}},
    )
    script = "".join(f"/stdout {json.dumps(message)}\\n\n" for message in messages)
    async with session_with(world.agent()) as session:
        turn = await session.prompt(script + "/hang")
        resolved = await first(turn.events(), "permission.resolved")
        assert resolved.by == "agent"
        assert resolved.option_id is None
        assert session.pending_permissions == ()


async def test_the_asking_mode_is_set_after_every_new_and_load(world):
    by_name = world.agent(on={"initialize": f"/result {json.dumps(CLAUDE)}"})
    cases = [
        ("claude", world.agent(), None, "default"),
        ("codex", world.agent(), None, "read-only"),
    ]
    cases += [("by-name", by_name, None, "default"), ("gemini", world.agent(), "plan", "plan")]
    world.configure(**{name: agent for name, agent, _, _ in cases})
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        for name, agent, chosen, mode in cases:
            session = await supervisor.create_session(agent=name, cwd=world.work, mode=chosen)
            await finish(session, "/exit 1")
            await finish(session, "/say again")
            steps = [each["params"].get("modeId") or each["method"] for each in agent.received()]
            assert steps == [
                *("initialize", "session/new", mode, "session/prompt"),
                *("initialize", "session/load", mode, "session/prompt"),
            ]


@pytest.mark.parametrize(
    "on",
    [
        {"initialize": f"/result {json.dumps(CLAUDE)}", "session/set_mode": "/error -32602 No"},
        {"initialize": '/result {"protocolVersion": 1, "agentInfo": {"name": "OpenCode"}}'},
    ],
    ids=["refuses-the-mode", "opencode-without-its-preset"],
)
async def test_an_agent_that_cannot_be_made_to_ask_is_named_each_turn(world, session_with, on):
    async with session_with(world.agent(on=on), env={}) as session:
        for _ in range(2):
            events = await events_of(session, "/say hello")
            assert [e.get("code") or e["type"] for e in events[-4:-1]] == [
                *("turn.started", "may_not_ask", "message.chunk")
            ]


async def test_a_waiting_request_is_answered_cancelled_before_the_cancel(world, session_with):
    agent = world.agent()
    async with session_with(agent) as session:
        turn = await session.prompt("/ask make")
        await first(turn.events(), "permission.requested")
        await session.cancel()
        assert (await turn.wait()).outcome == "cancelled"
        assert session.pending_permissions == ()
        await first((await session.prompt("/ask again")).events(), "permission.requested")
    sent = [each.get("method") or each["result"]["outcome"]["outcome"] for each in agent.received()]
    assert sent[2:8] == ["session/prompt", "cancelled", "session/cancel"] * 2


async def test_ten_floods_lose_nothing_beside_a_reader_and_a_cancel(world):
    daemon = await world.serve()
    flood = "/repeat 3000 /say {n},"
    async with kandev_trio.connect(world.home) as client:
        waiting, *flooding = [
            await client.create_session(command=world.agent().command) for _ in range(11)
        ]
        hanging = await waiting.prompt("/say ready\n/hang")
        await first(hanging.events(), "message.chunk")
        turns = [await session.prompt(flood) for session in flooding]
        await first(flooding[0].events(), "message.chunk")
        assert await daemon.get("/health") == {"status": "ok"}
        await waiting.cancel()
        assert (await hanging.wait()).outcome == "cancelled"
        for turn in turns:
            assert (await turn.wait()).text == "".join(f"{number}," for number in range(3000))


async def test_a_denials_message_outside_a_turn_drops_no_unsent_prompt(world, session_with):
    script = "/await queued\n/say done\n/end\n/await checked\n/ask make"
    async with session_with(world.agent()) as session:
        await session.prompt(script, until="false", max_attempts=1)
        unsent = await session.prompt("/say unsent")
        (world.work / "queued").touch()
        await unsent.wait()
        (world.work / "checked").touch()
        asked = await first(session.events(), "permission.requested")
        await session.respond(asked.permission_id, "reject", message="No")
        assert [turn.id for turn in (await session.wait()).unsent] == [unsent.id]
