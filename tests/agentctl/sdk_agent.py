"""An agent on the official ACP package: a peer that shares no code with ours."""

import asyncio

import acp
from acp import schema

OPTIONS = [
    schema.PermissionOption(option_id="no", name="No", kind="reject_once"),
    schema.PermissionOption(option_id="yes", name="Yes", kind="allow_once"),
]


class SdkAgent:
    def on_connect(self, client):
        self.client = client

    async def initialize(self, **_):
        return acp.InitializeResponse(protocol_version=acp.PROTOCOL_VERSION)

    async def new_session(self, **_):
        return acp.NewSessionResponse(session_id="sdk")

    async def cancel(self, **_):
        self.cancelled.set()

    async def prompt(self, session_id, prompt, **_):
        self.cancelled = asyncio.Event()
        words = prompt[0].text
        if words == "ask":
            call = schema.ToolCallUpdate(
                tool_call_id="1", title="Build", kind="execute", raw_input={"command": "make"}
            )
            answer = await self.client.request_permission(
                session_id=session_id, tool_call=call, options=OPTIONS
            )
            words = answer.outcome.option_id
        content = schema.TextContentBlock(type="text", text=words)
        chunk = schema.AgentMessageChunk(session_update="agent_message_chunk", content=content)
        await self.client.session_update(session_id=session_id, update=chunk)
        if words == "wait":
            await self.cancelled.wait()
            return acp.PromptResponse(stop_reason="cancelled")
        return acp.PromptResponse(stop_reason="end_turn")


asyncio.run(acp.run_agent(SdkAgent()))
