"""Prompt an agent and print its answer as it comes. Usage: one_turn.py [AGENT [PROMPT]]"""

import sys
import tempfile

import trio

import kandev_trio


async def main(agent: str = "demo", prompt: str = "Hello") -> None:
    with tempfile.TemporaryDirectory() as home:
        async with kandev_trio.open_supervisor(home=home) as supervisor:
            session = await supervisor.create_session(agent=agent, permissions="deny")
            turn = await session.prompt(prompt)
            async for event in turn.events():
                if isinstance(event, kandev_trio.MessageChunk):
                    print(event.text, end="", flush=True)
            result = await turn.wait()
    print(f"\n{result.outcome}: {result.reason}")
    if result.error:
        sys.exit(result.error.message)


trio.run(main, *sys.argv[1:])
