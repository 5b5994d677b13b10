"""An editor on the official ACP package. Usage: sdk_editor.py PROMPT COMMAND..."""

import asyncio
import json
import os
import sys
from pathlib import Path

import acp
from acp import schema


class Client:
    def __init__(self):
        self.updates = []

    async def session_update(self, session_id, update, **_):
        self.updates.append(update.session_update)

    async def request_permission(self, options, **_):
        (allow,) = (each for each in options if each.kind == "allow_once")
        outcome = schema.AllowedOutcome(outcome="selected", option_id=allow.option_id)
        return schema.RequestPermissionResponse(outcome=outcome)


async def main(prompt, *command):
    cwd, live, later = str(Path.cwd()), Client(), Client()
    async with acp.spawn_agent_process(live, *command, env=os.environ) as (agent, _):
        await agent.initialize(protocol_version=acp.PROTOCOL_VERSION)
        session = (await agent.new_session(cwd=cwd, mcp_servers=[])).session_id
        blocks = [schema.TextContentBlock(type="text", text=prompt)]
        answer = await agent.prompt(session_id=session, prompt=blocks)
    async with acp.spawn_agent_process(later, *command, env=os.environ) as (agent, _):
        await agent.initialize(protocol_version=acp.PROTOCOL_VERSION)
        (listed,) = (await agent.list_sessions(cwd=cwd)).sessions
        await agent.load_session(session_id=listed.session_id, cwd=cwd, mcp_servers=[])
    print(json.dumps({"stop": answer.stop_reason, "live": live.updates, "replay": later.updates}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
