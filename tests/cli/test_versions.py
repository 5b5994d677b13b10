"""A command and a daemon of different versions."""

import json
import sys

import pytest

import kandev_trio
from kandev_trio.version import VERSION
from tests.harness import Api

AS_ANOTHER_VERSION = (
    "from kandev_trio import version; version.VERSION = '0.0.1'\n"
    "from kandev_trio.cli.main import main; main()"
)
WITHOUT_MODES = """
from kandev_trio.gateway import api
from kandev_trio.protocol.errors import InvalidRequest

def parse_request(action, payload, parse=api.parse_request):
    if "mode" in payload:
        raise InvalidRequest("unknown key 'mode'")
    return parse(action, payload)

api.parse_request = parse_request
"""
START_ANEW = "`kandev-trio shutdown`, and then `kandev-trio resume --all`"


def start_other(world, *arguments):
    """Run the command as version 0.0.1. If it is a daemon, a reload makes it of our version."""
    return world.spawn(sys.executable, "-c", AS_ANOTHER_VERSION, *arguments)


async def serve_other(world, *flags):
    await start_other(world, "serve", *flags).prints("serving")
    return Api(world.home)


async def test_other_commands_say_to_reload_and_change_nothing(world):
    daemon = await serve_other(world)
    boot = (await daemon.act("system.status"))["boot_id"]
    for command in ("ls", "run --agent demo hi", "resume --all", "rm a", "open --print", "restart"):
        refused = await world.cli(*command.split())
        assert refused.status == 69, command
        assert "version 0.0.1" in refused.err
        assert "`kandev-trio reload`" in refused.err
    assert (await daemon.act("session.list"))["sessions"] == []
    assert (await daemon.act("system.status"))["boot_id"] == boot


async def test_status_and_shutdown_work_and_python_connects(world):
    await serve_other(world)
    status = await world.cli("status")
    assert status.status == 0
    assert "version 0.0.1" in status.out
    async with kandev_trio.connect(world.home) as client:
        await client.create_session(agent="demo")
    assert (await world.cli("shutdown")).status == 0


async def test_python_is_refused_only_for_a_field_that_it_uses_and_the_daemon_lacks(world):
    program = WITHOUT_MODES + AS_ANOTHER_VERSION
    await world.spawn(sys.executable, "-c", program, "serve").prints("serving")
    async with kandev_trio.connect(world.home) as client:
        session = await client.create_session(agent="demo")
        await session.update(max_tokens=0)
        assert session.info.max_tokens == 0
        with pytest.raises(kandev_trio.InvalidRequest, match="unknown key 'mode'"):
            await session.update(mode="plan")


async def test_a_reload_matches_the_versions_and_a_following_command_carries_on(world):
    await serve_other(world)
    following = start_other(world, "run", "-s", "a", "--agent", "demo", "/ask make")
    await following.prints("Waiting for an answer")
    reloaded = await world.cli("reload")
    assert reloaded.status == 0
    assert f"version {VERSION}" in reloaded.err
    assert "installed elsewhere" not in reloaded.err
    assert (await world.cli("approve", "a")).status == 0
    assert (await following.finished()).status == 0


async def test_a_refused_reload_says_to_fix_the_cause_and_only_then_to_shut_down(world):
    await serve_other(world)
    world.configure("autostart = no")
    refused = await world.cli("reload")
    assert refused.status == 2
    assert "config.toml is not valid" in refused.err
    assert "Fix that and reload again." in refused.err
    assert f"If the versions cannot be reloaded, run {START_ANEW}" in refused.err


async def test_a_supervisor_of_this_version_that_cannot_reload_is_not_to_be_shut_down(world):
    async with kandev_trio.open_supervisor(world.home, serve_port=0):
        embedded = await world.cli("reload")
    await world.serve("--restart", "never")
    for refused in (embedded, await world.cli("reload")):
        assert refused.status == 1
        assert "resume --all" not in refused.err


async def test_a_daemon_of_another_version_that_never_reloads_is_to_be_shut_down(world):
    await serve_other(world, "--restart", "never")
    assert START_ANEW in (await world.cli("ls")).err
    assert START_ANEW in (await world.cli("reload")).err


async def test_a_bridge_says_to_reload_in_its_answer(world):
    await serve_other(world)
    request = {"jsonrpc": "2.0", "id": 1, "method": "session/list", "params": {}}
    bridge = await world.cli("acp", stdin=json.dumps(request).encode() + b"\n")
    error = json.loads(bridge.out)["error"]
    assert error["data"] == {"code": "unavailable"}
    assert "`kandev-trio reload`" in error["message"]
