"""A user's subclass of a public class changes nothing that the library decodes."""

import pytest

import kandev_trio
from kandev_trio.protocol import errors
from kandev_trio.protocol.events import EVENT_TYPES
from kandev_trio.protocol.payloads import PAYLOAD_KINDS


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
