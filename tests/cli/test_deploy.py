"""A daemon is stopped and started again, while tabs and clients go on using the home."""

import json
import socket
from urllib.parse import urlsplit


def port_of(world):
    return urlsplit(json.loads((world.home / "daemon.json").read_text())["url"]).port


async def test_the_next_daemon_uses_the_last_port_if_it_is_free(world):
    daemon = await world.serve()
    port = port_of(world)
    await daemon.stop()
    await world.cli("ls")
    assert port_of(world) == port
    await world.cli("shutdown")
    with socket.create_server(("127.0.0.1", port)):
        await world.serve()
        assert port_of(world) != port
