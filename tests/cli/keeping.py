"""What the tests of `reload` and `--keep-turns` share."""

import pytest
from trio_websocket import ConnectionClosed

from tests.harness import assert_well_formed, ends, eventually, of_type, said


async def begin_turn(world, name="a", **options):
    """Start a turn that waits for an approval, so that it is open for as long as a test likes."""
    run = ("run", "-s", name, "--agent", "demo", "--detach", "/ask make")
    assert (await world.cli(*run, **options)).status == 0
    await eventually(lambda: of_type(world.stored(name), "permission.requested"))
    return of_type(world.stored(name), "agent.started")[0]["pid"]


async def finish_turn(world, name="a", *, gaps):
    """The turn has come through that many gaps, with its one agent and its one request."""
    assert (await world.cli("approve", name)).status == 0
    assert (await world.cli("wait", name)).status == 0
    events = world.stored(name)
    assert ends(events) == [("completed", "end_turn")]
    assert said(events).count("allow") == 1
    kinds = ("agent.started", "permission.requested", "agent.detached", "agent.attached")
    assert [len(of_type(events, kind)) for kind in kinds] == [1, 1, gaps, gaps]


async def assert_all_stopped(world, name="a"):
    await eventually(lambda: not world.processes())
    assert ends(world.stored(name)) == [("stopped", "backend_shutdown")]
    assert_well_formed(world.stored(name))
    assert not list(world.home.glob("runtimes/*"))


async def close_code(socket):
    """Read to the end. No request may be answered with an error on the way."""
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            assert (await socket.next())["type"] != "error"
    return closed.value.reason.code
