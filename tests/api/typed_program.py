"""A user's program, which test_sync.py gives to `mypy --strict`. It is never run.

Under `--strict`, a `type: ignore` on a line that has no error is an error.
"""

from dataclasses import dataclass
from typing import assert_type

import kandev_trio
from kandev_trio import aio, sync


@dataclass
class Triage:
    severity: int


def decide(request: kandev_trio.PermissionRequested) -> str | None:
    return request.option("allow_once")


def plain() -> None:
    with kandev_trio.sync.open_supervisor(grace=1) as supervisor:
        session = supervisor.create_session(permissions="reads", on_permission=decide)
        assert_type(supervisor.sessions(), list[sync.Session])
        assert_type(session.state, kandev_trio.SessionState)
        assert_type(session.run("Go", output=Triage).output, Triage | None)
        turn = session.prompt("Go", output=Triage)
        assert_type(turn.wait().output, Triage | None)
        assert_type(session.resume(output=Triage), list[sync.Turn[Triage]])
        assert_type(session.result(Triage), kandev_trio.TurnResult[Triage] | None)
        assert_type(turn.done.wait(1), bool)
        assert_type(next(turn.events()), kandev_trio.Event)
        supervisor.create_session(permissions="always")  # type: ignore[arg-type]
        supervisor.create_session(max_cots=1)  # type: ignore[call-arg]
        session.update(max_cost="", allow=["read"])
        session.update(max_tokens="many")  # type: ignore[arg-type]
        session.update(machine="far")  # type: ignore[call-arg]
        session.merge(sqash=True)  # type: ignore[call-arg]


async def on_asyncio() -> None:
    async with aio.connect() as client:
        session = await client.session("triage", on_permission=decide)
        assert_type((await session.run("Go", output=Triage)).output, Triage | None)
        assert_type(await session.prompt("Go", output=Triage), aio.Turn[Triage])
        assert_type(await session.diff(), kandev_trio.SessionDiff)
        await client.create_session(model=1)  # type: ignore[arg-type]


def names(error: kandev_trio.InvalidRequest, payload: kandev_trio.ShellPayload) -> None:
    assert_type(error.reason, str | None)
    assert_type(payload.command, str)
    print(kandev_trio.EVENT_TYPES)  # type: ignore[attr-defined]


async def on_trio() -> None:
    async with kandev_trio.open_supervisor() as supervisor:
        session = await supervisor.create_session(permissions=kandev_trio.Policy.DENY)
        assert_type((await session.run("Go", output=Triage)).output, Triage | None)
        await session.update(permissions="always")  # type: ignore[arg-type]
