"""A user's subclass of a public class changes nothing that the library decodes."""

import pytest
import trio

import kandev_trio
from kandev_trio.protocol import errors
from kandev_trio.protocol.events import EVENT_TYPES
from kandev_trio.protocol.payloads import PAYLOAD_KINDS
from tests.harness import make_repository


def children(base, module=kandev_trio):
    found = (getattr(module, name) for name in dir(module))
    return [cls for cls in found if isinstance(cls, type) and cls.__base__ is base]


@pytest.mark.parametrize(
    ("base", "tag", "decoders"),
    [(kandev_trio.Event, "type", EVENT_TYPES), (kandev_trio.Payload, "kind", PAYLOAD_KINDS)],
)
def test_every_public_event_and_payload_stays_its_own_decoder(base, tag, decoders):
    ours = {getattr(cls, tag): cls for cls in children(base)}
    for name, cls in ours.items():
        type("Inherits", (cls,), {})
        type("Collides", (base,), {tag: name})
    type("Untagged", (base,), {})
    type("New", (base,), {tag: "mine"})
    assert decoders == ours


@pytest.mark.parametrize("ours", [errors.KandevError, *children(errors.KandevError, errors)])
def test_an_error_from_a_daemon_is_never_a_users_class(ours):
    class Mine(kandev_trio.KandevError):
        code = ours.code

    error = errors.error_from_wire({"code": Mine.code, "message": "why"})
    assert type(error) is ours
    assert str(error) == "why"


async def test_a_program_with_subclasses_reads_the_librarys_own_events(world):
    class MyRequest(kandev_trio.PermissionRequested):
        pass

    class MyShell(kandev_trio.ShellPayload):
        pass

    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(agent="demo", permissions="allow")
        turn = await session.prompt("/ask make")
        (request,) = [each async for each in turn.events() if each.type == MyRequest.type]
    assert type(request) is kandev_trio.PermissionRequested
    assert type(request.payload) is kandev_trio.ShellPayload
    assert kandev_trio.to_json(MyShell(command="make")) == kandev_trio.to_json(request.payload)


async def test_a_program_catches_the_documented_classes_themselves(world):
    with pytest.raises(kandev_trio.Unavailable) as no_daemon:
        async with kandev_trio.connect(world.home):
            pass
    assert no_daemon.type is kandev_trio.Unavailable
    make_repository(world.work)
    async with (
        kandev_trio.open_supervisor(world.home, serve_port=0) as supervisor,
        kandev_trio.connect(world.home) as connected,
    ):
        for client in (supervisor, connected):
            with pytest.raises(kandev_trio.InvalidRequest, match="no such folder") as missing:
                await client.create_session(agent="demo", cwd=world.work / "missing")
            assert missing.type is kandev_trio.InvalidRequest
            session = await client.create_session(agent="demo", cwd=world.work, worktree=True)
            await trio.Path(session.cwd, "unsaved").write_text("work")
            with pytest.raises(kandev_trio.InvalidRequest) as refused:
                await session.remove()
            assert refused.type is kandev_trio.InvalidRequest
            assert refused.value.reason == "would_lose_work"
