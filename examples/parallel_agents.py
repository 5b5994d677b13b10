"""Three agents at once. Press Ctrl-C: each turn is recorded as stopped, with what it had said."""

import tempfile

import trio

import kandev_trio

from stand_in import agent_command

turns: dict[str, kandev_trio.Turn] = {}


async def print_answer(name: str, turn: kandev_trio.Turn) -> None:
    async for event in turn.events():
        if isinstance(event, kandev_trio.MessageChunk):
            print(f"{name}: {event.text}", flush=True)


async def main(home: str) -> None:
    command = agent_command(home)
    async with kandev_trio.open_supervisor(home=home) as supervisor, trio.open_nursery() as nursery:
        for name in ("docs", "lint", "tests"):
            session = await supervisor.create_session(command=command, name=name)
            turns[name] = await session.prompt(f"Review the {name}.")
            nursery.start_soon(print_answer, name, turns[name])


with tempfile.TemporaryDirectory() as folder:
    try:
        trio.run(main, folder)
    except* KeyboardInterrupt:
        print()
for name, turn in turns.items():
    print(f"{name} is {turn.result.outcome} after {turn.result.text}")
