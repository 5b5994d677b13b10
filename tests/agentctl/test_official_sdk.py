"""The official ACP package as the judge of what we send."""

import sys

from acp import schema

from tests.agentctl.helpers import finish
from tests.agentctl.test_settings import SERVERS
from tests.harness import ROOT, first, of_type

MODELS = {
    "initialize": schema.InitializeRequest,
    "session/new": schema.NewSessionRequest,
    "session/load": schema.LoadSessionRequest,
    "session/resume": schema.ResumeSessionRequest,
    "session/set_mode": schema.SetSessionModeRequest,
    "session/set_config_option": schema.SetSessionConfigOptionSelectRequest,
    "session/prompt": schema.PromptRequest,
    "session/cancel": schema.CancelNotification,
    "session/close": schema.CloseSessionRequest,
    "result": schema.RequestPermissionResponse,
    "error": schema.Error,
}


async def test_an_agent_on_the_sdk_completes_a_turn_a_permission_and_a_cancel(world, session_with):
    command = [sys.executable, ROOT / "tests/agentctl/sdk_agent.py"]
    async with session_with(command, permissions="allow") as session:
        assert (await finish(session, "hello")).text == "hello"
        assert (await finish(session, "ask")).text == "yes"
        turn = await session.prompt("wait")
        await first(turn.events(), "message.chunk")
        await session.cancel()
        assert (await turn.wait()).outcome == "cancelled"
        assert (await finish(session, "again")).reason == "end_turn"
    assert len(of_type(world.stored(), "agent.started")) == 1  # So it obeyed the cancel.


async def test_every_message_that_we_send_fits_the_schema(world, session_with):
    (world.work / "a.txt").write_text("text")
    (world.work / "b.png").write_bytes(b"\x89PNG")
    servers = SERVERS | {"events": {"type": "sse", "url": "http://localhost/sse"}}
    messages = []
    for more in ({}, {"resume": {}}):
        agent = world.agent(
            capabilities={
                "loadSession": True,
                "sessionCapabilities": {"close": {}, **more},
                "promptCapabilities": {"image": True, "embeddedContext": bool(more)},
                "mcpCapabilities": {"http": True, "sse": True},
            }
        )
        async with session_with(agent, model="large", mode="plan", mcp_servers=servers) as session:
            script = '/request {"id": 1, "method": "fs/read_text_file"}\n/exit 1'
            await finish(session, script, attachments=list(world.work.iterdir()))
            turn = await session.prompt("/ask one\n/ask two")
            events = turn.events()
            request = await first(events, "permission.requested")
            await session.respond(request.permission_id, "allow")
            await first(events, "permission.requested")
            await session.cancel()
            await turn.wait()
        messages += agent.received()

    seen = set()
    for message in messages:
        assert message.pop("jsonrpc") == "2.0"
        kind = message.pop("method", None)
        assert (message.pop("id", None) is None) == (kind == "session/cancel")
        ((key, body),) = message.items()
        seen.add(kind or key)
        # The models pass over unknown keys and mend some bad values, so compare the round trip.
        model = MODELS[kind or key].model_validate(body)
        assert model.model_dump(mode="json", by_alias=True, exclude_unset=True) == body
    assert seen == set(MODELS)
