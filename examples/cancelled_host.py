"""A host app cancels the task that holds the supervisor. The turn is stopped, not lost."""

import tempfile

import trio

import kandev_trio

from stand_in import agent_command


async def agent_service(home: str, task_status: trio.TaskStatus[kandev_trio.Turn]) -> None:
    async with kandev_trio.open_supervisor(home=home) as supervisor:
        session = await supervisor.create_session(command=agent_command(home))
        task_status.started(await session.prompt("Review this folder."))
        await trio.sleep_forever()


async def main() -> None:
    with tempfile.TemporaryDirectory() as home:
        async with trio.open_nursery() as app:
            turn = await app.start(agent_service, home)
            async for event in turn.events():
                if isinstance(event, kandev_trio.MessageChunk):
                    app.cancel_scope.cancel()
    print(f"done is set: {turn.done.is_set()}")
    print(f"{turn.result.outcome} ({turn.result.reason}) after saying: {turn.result.text}")


trio.run(main)
