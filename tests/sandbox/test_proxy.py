"""The proxy in this process. Its names are made up, and every server is on the loopback."""

import socket
from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio
import trio.testing

from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.sandbox import HostRules, Sandbox
from kandev_trio.sandbox import proxy
from kandev_trio.support.tasks import background
from tests.sandbox.offline import needs_no_network

pytestmark = needs_no_network


class Names(trio.abc.HostnameResolver):
    """`*.near.test` is this machine. No other name is known."""

    def __init__(self):
        self.asked = []

    async def getaddrinfo(self, host, port, *_):
        self.asked.append(host.decode())
        if not host.endswith(b"near.test"):
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port or 0))]

    async def getnameinfo(self, sockaddr, flags):
        raise NotImplementedError


async def read_all(stream):
    with trio.fail_after(30):
        return b"".join([bytes(data) async for data in stream])


async def listen(nursery, handler):
    (listener,) = await nursery.start(partial(trio.serve_tcp, handler, 0, host="127.0.0.1"))
    return listener.socket.getsockname()[1]


async def repeat(stream):
    """Answer as a server, or as a proxy, with all that was sent."""
    await stream.send_all(b"HTTP/1.1 200 OK\r\n\r\n")
    heard = b""
    async for data in stream:
        heard += data
        if heard.endswith(b"END"):
            break
    await stream.send_all(heard)


class Lab:
    def __init__(self):
        self.blocked, self.names, self.rules = [], Names(), None

    async def connect(self):
        return await trio.open_tcp_stream("127.0.0.1", self.port)

    async def ask(self, request):
        async with await self.connect() as stream:
            await stream.send_all(request.encode())
            return (await read_all(stream)).decode()

    async def tunnel(self, host, port=None):
        return await self.ask(f"CONNECT {host}:{port or self.server} HTTP/1.1\r\n\r\nEND")


@asynccontextmanager
async def open_lab(*allow, upstream=None, **fields):
    lab = Lab()
    trio.socket.set_custom_hostname_resolver(lab.names)
    async with background() as nursery:
        lab.server = await listen(nursery, repeat)
        env = {"HTTPS_PROXY": f"{upstream}127.0.0.1:{lab.server}"} if upstream else {}
        paths = {"folder": "/", "work": "/", "our_home": "/"}
        agent, rules = Agent(name="a", command=()), HostRules(allow=allow)
        box = Sandbox(**paths, agent=agent, env=env, rules=rules, **fields)
        (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
        lab.port = listener.socket.getsockname()[1]
        served = proxy.Proxy(box, (), lab.blocked.append, lambda: lab.rules)
        nursery.start_soon(served.serve, listener)
        yield lab


async def test_a_host_is_refused_unseen_and_told_once_until_a_rule_names_it():
    async with open_lab() as lab:
        for _ in range(2):
            assert " 403 " in await lab.tunnel("near.test")
        assert lab.names.asked == []
        assert [each.rule for each in lab.blocked] == ["fetch(near.test)"]
        lab.rules = HostRules(allow=("near.test",))
        assert (await lab.tunnel("near.test")).endswith("END")
        assert lab.names.asked == ["near.test"]


@pytest.mark.parametrize("host", ["a.near.test", "127.0.0.1", "127.1", "[::ffff:127.0.0.1]"])
async def test_neither_a_wildcard_nor_set_up_reaches_this_machine(host):
    async with open_lab("*", reaches_any_public_host=True) as lab:
        assert " 403 " in await lab.tunnel(host)


async def test_no_rule_reaches_the_daemons_port():
    async with open_lab() as lab:
        lab.rules = HostRules(allow=("near.test",), own_ports=(lab.server,))
        assert " 403 " in await lab.tunnel("near.test")
        assert [each.rule for each in lab.blocked] == [None]


async def test_a_denied_address_is_closed_under_any_name():
    async with open_lab() as lab:
        lab.rules = HostRules(allow=("near.test",), deny=("127.0.0.*",))
        assert " 403 " in await lab.tunnel("near.test")


async def test_the_persons_proxy_gets_the_name_and_the_login():
    async with open_lab("*.test", upstream="http://me:p%40ss@") as lab:
        heard = await lab.tunnel("far.test", 443)
    assert "CONNECT far.test:443 HTTP/1.1" in heard
    assert "Proxy-Authorization: Basic bWU6cEBzcw==" in heard


async def test_only_one_plain_request_goes_on_and_it_names_the_judged_host():
    first = "POST http://far.test/x HTTP/1.1\r\nHost: other.test\r\nContent-Length: 3\r\n\r\nEND"
    second = "POST http://other.test/ HTTP/1.1\r\nHost: other.test\r\nContent-Length: 3\r\n\r\nEND"
    async with open_lab("far.test", upstream="http://") as lab:
        heard = await lab.ask(first + second)
    assert "POST http://far.test/x HTTP/1.1\r\nHost: far.test\r\n" in heard
    assert "other.test" not in heard


@pytest.mark.parametrize(
    "request_",
    [
        "\0\0\0\r\n\r\n",
        "GET / HTTP/1.0\r\n\r\n",
        "GET http://near.test/ HTTP/1.0\r\nX: " + "x" * 3 * proxy.HEAD_BYTES,
        "PUT http://near.test/ HTTP/1.0\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
    ],
    ids=["noise", "no host", "endless", "two lengths"],
)
async def test_a_malformed_request_ends_only_its_connection(request_, caplog):
    async with open_lab("near.test") as lab:
        assert " 400 " in await lab.ask(request_)
        assert (await lab.tunnel("near.test")).endswith("END")
    assert not caplog.records


async def test_idle_connections_are_few_and_make_way_in_time(monkeypatch):
    monkeypatch.setattr(proxy, "MOST_CONNECTIONS", 2)
    monkeypatch.setattr(proxy, "OPENING_SECONDS", 0.5)
    async with open_lab("near.test") as lab:
        began = trio.current_time()
        async with await lab.connect() as one, await lab.connect():
            assert (await lab.tunnel("near.test")).endswith("END")
            assert trio.current_time() - began >= 0.5
            assert await read_all(one) == b""
