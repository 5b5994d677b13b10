"""The official ACP SDK as a peer. It reads `STALL PROMPT` lines, and reports after each turn."""

import asyncio  # noqa: TID251 (the SDK runs on it)
import json
import sys
import time
from pathlib import Path

import acp
from acp.schema import TextContentBlock


class Client:
    def begin(self, stall):
        self.began, self.pieces = time.monotonic_ns(), []
        self.awake = asyncio.ensure_future(asyncio.sleep(stall))

    async def session_update(self, session_id, update, **_):
        await self.awake
        if update.session_update == "agent_message_chunk":
            text = update.content.text
        else:
            text = update.title or update.raw_output["output"]
        self.pieces.append((time.monotonic_ns(), text))


async def main():
    client = Client()
    async with acp.spawn_agent_process(client, *sys.argv[1:]) as (agent, _):
        await agent.initialize(protocol_version=1)
        session = await agent.new_session(cwd=str(Path.cwd()), mcp_servers=[])
        idle_tasks = len(asyncio.all_tasks())
        for line in sys.stdin:
            stall, prompt = line.split(" ", 1)
            client.begin(float(stall))
            blocks = [TextContentBlock(type="text", text=prompt)]
            await agent.prompt(session_id=session.session_id, prompt=blocks)
            # Each update is handled in a task of its own, which the answer can overtake.
            while len(asyncio.all_tasks()) > idle_tasks:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            sys.stdout.write(f"{client.began}\n")
            sys.stdout.writelines(json.dumps(piece) + "\n" for piece in client.pieces)
            print(flush=True)


asyncio.run(main())
