"""Use a running daemon (`kandev-trio serve`), and answer its agent's permission requests."""

import sys
import tempfile

import trio

import kandev_trio

from stand_in import agent_command


async def allow_only_make(request: kandev_trio.PermissionRequested) -> str | None:
    payload = request.payload
    allowed = isinstance(payload, kandev_trio.ShellPayload) and payload.command == "make test"
    print(f"{'allowing' if allowed else 'denying'}: {request.title}")
    return request.option("allow_once" if allowed else "reject_once")


async def main(folder: str) -> None:
    async with kandev_trio.connect() as client:
        session = await client.create_session(
            command=agent_command(folder), on_permission=allow_only_make
        )
        result = await session.run("Run the tests, and then deploy.")
        print(f"{result.text}{session.name}: {result.outcome}")
        await session.remove()


try:
    with tempfile.TemporaryDirectory() as scratch:
        trio.run(main, scratch)
except kandev_trio.KandevError as error:
    sys.exit(str(error))
