"""Use a running daemon (`kandev-trio serve`), and answer its agent's permission requests."""

import sys

import trio

import kandev_trio


async def allow_only_make(request: kandev_trio.PermissionRequested) -> str | None:
    payload = request.payload
    allowed = isinstance(payload, kandev_trio.ShellPayload) and payload.command == "make test"
    print(f"{'allowing' if allowed else 'denying'}: {request.title}")
    return request.option("allow_once" if allowed else "reject_once")


async def main() -> None:
    async with kandev_trio.connect() as client:
        session = await client.create_session(agent="demo", on_permission=allow_only_make)
        turn = await session.prompt("/ask make test\n/ask make deploy")
        result = await turn.wait()
        print(f"{result.text}{session.name}: {result.outcome}")


try:
    trio.run(main)
except kandev_trio.KandevError as error:
    sys.exit(str(error))
