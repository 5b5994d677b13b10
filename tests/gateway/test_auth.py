"""Who gets in, on both servers, and what a stranger or a broken client can cost the others."""

import json
import os
import socket
import stat
import sys
import time
from contextlib import asynccontextmanager, suppress

import pytest
import trio
import trio.testing
from trio_websocket import open_websocket_url

import kandev_trio
from kandev_trio.gateway import endpoint, peers
from kandev_trio.gateway.endpoint import listen
from kandev_trio.protocol import limits
from kandev_trio.support import acceptor
from tests.harness import PATIENCE_SECONDS, Api

INFO = "/api/v1/system/info"
CREDENTIAL = "/api/v1/console/credential"
HANDSHAKE = (
    b"GET %s HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n%s\r\n"
)
BAD_OPENINGS = [
    b"",
    b"\x16\x03\x01\x02\x00 a client that expects TLS\r\n\r\n",
    b"GET / HTTP/1.1\r\nHost: caf\xc3\xa9\r\n\r\n",
    b"GET /health HTTP/1.1\r\nHost: 127.0.0.1\r\nX: " + b"x" * 200_000,
    b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\nnot a frame at all",
    HANDSHAKE.replace(b"127.0.0.1", b"caf\xc3\xa9") % (b"/ws", b""),
    HANDSHAKE.replace(b"13", b"7") % (b"/ws", b""),
    HANDSHAKE % (b"/ws", b"Authorization: Bearer \xff\xfe\r\n"),
    HANDSHAKE % (b"/ws", b"Sec-WebSocket-Protocol: \xff\r\n"),
    HANDSHAKE % (b"/ws", b"") + b"\x81\x02hi",
]


@asynccontextmanager
async def serving(world):
    """The gateway in this process, which starts faster than a daemon."""
    async with kandev_trio.open_supervisor(world.home, serve_port=0) as supervisor:
        yield Api(world.home), supervisor


def agentctl_address(supervisor):
    # Its token is written down nowhere.
    transport = supervisor._port._boot.here.own.transport
    return transport.record.port, transport.token


async def exchange(port, data):
    """Send these bytes, hang up, and return all that comes back."""
    answer = b""
    with trio.fail_after(PATIENCE_SECONDS), suppress(trio.BrokenResourceError):
        async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
            await stream.send_all(data)
            await stream.send_eof()
            async for part in stream:
                answer += part
    return answer


async def handshake(port, path, headers=None, subprotocols=None):
    """The status of a WebSocket handshake."""
    extra = [(name.encode(), text.encode()) for name, text in (headers or {}).items()]
    async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
        if subprotocols:
            extra.append((b"Sec-WebSocket-Protocol", ", ".join(subprotocols).encode()))
        lines = b"".join(b"%s: %s\r\n" % pair for pair in extra)
        await stream.send_all(HANDSHAKE % (path.encode(), lines))
        return int((await stream.receive_some()).split()[1])


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


async def test_only_health_and_the_consoles_files_are_open_without_the_token(world):
    async with serving(world) as (api, _):
        closed = [
            ("GET", "/api/v1/app-state"),
            ("GET", INFO),
            ("GET", f"{INFO}?token={api.token}"),
            ("GET", "/api/v1/system/restart-capability"),
            ("GET", "/api/v1/sessions/any/events"),
            ("GET", "/console/../api/v1/app-state"),
            ("GET", "/console/../auth.py"),
            ("GET", "/no/such/route"),
            ("POST", "/api/v1/system/restart"),
            ("POST", "/api/v1/actions/console.open"),
            ("POST", CREDENTIAL),
        ]
        wrong = [None, "Bearer", f"Bearer {api.token[:-1]}", f"Bearer {api.token}x", api.token]
        for method, path in closed:
            for offered in wrong:
                status, body = await api.http(method, path, headers={"Authorization": offered})
                assert status == 401, (path, offered)
                assert body["code"] == "unauthorized", (path, offered)
        assert (await api.http("GET", "/health", headers={"Authorization": None}))[0] == 200


async def test_the_console_is_served_under_a_strict_policy_and_holds_no_secret(world):
    async with serving(world) as (api, _):
        request = b"GET / HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
        async with await trio.open_tcp_stream("127.0.0.1", api.port) as stream:
            await stream.send_all(request)
            page = b"".join([part async for part in stream]).decode()
    assert page.startswith("HTTP/1.1 200")
    for promised in ("default-src 'none'", "script-src 'self';", "frame-ancestors 'none'"):
        assert promised in page
    for absent in ("unsafe-", "set-cookie", "access-control-allow", api.token):
        assert absent not in page


async def test_a_websocket_needs_the_token_as_a_header_or_a_subprotocol(world):
    async with serving(world) as (api, _):
        assert await handshake(api.port, "/ws") == 401
        assert await handshake(api.port, "/health") == 401
        assert await handshake(api.port, f"/ws?token={api.token}") == 401
        assert await handshake(api.port, "/ws", None, ["kandev-trio", "bearer.wrong"]) == 401
        assert await handshake(api.port, "/ws", bearer(api.token)) == 101
        offered = ["kandev-trio", f"bearer.{api.token}"]
        async with open_websocket_url(f"ws://127.0.0.1:{api.port}/ws", subprotocols=offered) as ws:
            assert ws.subprotocol == "kandev-trio"


async def test_a_foreign_host_or_origin_is_refused_even_with_the_token(world):
    async with serving(world) as (api, _):
        for host in ("localhost:9", "LOCALHOST", "127.0.0.1:2222", "[::1]:8080"):
            tunnelled = {"Host": host, "Origin": f"http://{host}"}
            assert (await api.http("GET", INFO, headers=tunnelled))[0] == 200, host
        hosts = ["example.com", "localhost.example.com", "127.0.0.1.example.com", "0.0.0.0"]
        hosts += ["example.com@localhost", "localhost:example.com", "localhost/x", "[::1"]
        origins = ["http://example.com", "null", "http://127.0.0.1:1", f"ftp{api.url[4:]}"]
        for headers in [{"Host": each} for each in hosts] + [{"Origin": each} for each in origins]:
            for path in (INFO, "/health", "/"):
                assert (await api.http("GET", path, headers=headers))[0] == 403, headers
        foreign = bearer(api.token) | {"Origin": "http://example.com"}
        assert await handshake(api.port, "/ws", foreign) == 403


async def test_a_ticket_buys_the_token_once_and_nothing_else(world):
    async with serving(world) as (api, supervisor):
        url, _, ticket = supervisor.console_url().partition("/#ticket=")
        assert url == api.url
        assert (await api.http("GET", INFO, headers=bearer(ticket)))[0] == 401
        assert await handshake(api.port, "/ws", None, [f"bearer.{ticket}"]) == 401
        answers = [await api.http("POST", CREDENTIAL, headers=bearer(ticket)) for _ in range(2)]
    assert answers[0] == (200, {"token": api.token})
    assert answers[1][0] == 401


REDEEM_AS = """
import http.client, json, os, sys, encodings.idna
user, port, ticket = sys.argv[1:]
os.setuid(int(user))
connection = http.client.HTTPConnection("127.0.0.1", int(port))
connection.request("GET", "/api/v1/console/home")
knows_home = "home" in json.load(connection.getresponse())
connection.request("POST", "/api/v1/console/credential", headers={"Authorization": ticket})
print(connection.getresponse().status, knows_home)
"""


@pytest.mark.skipif(os.getuid() != 0, reason="only root can be two users")
async def test_another_user_can_neither_redeem_nor_spoil_the_link_that_a_browser_is_given(world):
    async with serving(world) as (api, _):

        async def redeem(user, ticket):
            words = [str(user), str(api.port), f"Bearer {ticket}"]
            command = [sys.executable, "-c", REDEEM_AS, *words]
            return (await trio.run_process(command, capture_stdout=True)).stdout.decode().strip()

        ticket = (await api.act("console.open", same_user=True))["url"].partition("#ticket=")[2]
        assert await redeem(65534, ticket) == "403 False"
        assert await redeem(65534, ticket.removeprefix(endpoint.SAME_USER)) == "401 False"
        assert await redeem(0, ticket) == "200 True"


async def test_our_own_proxy_does_not_make_its_clients_ours(world):
    async with serving(world) as (api, _):
        ticket = (await api.act("console.open", same_user=True))["url"].partition("#ticket=")[2]
        for proxied in ({"X-Forwarded-For": "127.0.0.1"}, {"Forwarded": "for=127.0.0.1"}):
            assert await api.http("GET", "/api/v1/console/home", headers=proxied) == (200, {})
            assert (await api.http("POST", CREDENTIAL, headers=bearer(ticket) | proxied))[0] == 403
        assert (await api.http("POST", CREDENTIAL, headers=bearer(ticket)))[0] == 200


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_a_connection_is_ours_only_while_we_hold_it(platform, monkeypatch):
    monkeypatch.setattr(peers, "sys", type("System", (), {"platform": platform}))
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as client:
            ends = client.getsockname(), server.getsockname()
            assert peers.is_own_user(*ends)
        assert not peers.is_own_user(*ends)


def test_a_ticket_expires(monkeypatch):
    office = endpoint.Tickets()
    early, late, issued = office.issue(), office.issue(), time.time()
    monkeypatch.setattr(time, "time", lambda: issued + endpoint.TICKET_SECONDS - 10)
    assert office.redeem(early)
    monkeypatch.setattr(time, "time", lambda: issued + endpoint.TICKET_SECONDS + 1)
    assert not office.redeem(late)


async def test_agentctl_admits_only_its_own_token_and_no_browser(world):
    async with serving(world) as (api, supervisor):
        port, token = agentctl_address(supervisor)
        for path in ("/link", "/other"):
            for headers in ({}, bearer(api.token), bearer(token[:-1])):
                assert await handshake(port, path, headers) == 401
            assert await handshake(port, path, bearer(token) | {"Origin": api.url}) == 403
        assert await handshake(port, "/link", bearer(token)) == 101
        assert (await api.http("GET", INFO, headers=bearer(token)))[0] == 401
        listening = [each for each in api.agentctl.net_connections() if each.status == "LISTEN"]
        assert [each.laddr.ip for each in listening] == ["127.0.0.1"]


async def test_a_bad_handshake_or_frame_ends_only_its_own_connection(world, caplog):
    async with serving(world) as (api, supervisor), api.ws() as bystander:
        session = await supervisor.create_session(command=world.agent().command, cwd=world.work)
        turn = await session.prompt("/hang")
        servers = [(api.port, api.token, b"/ws"), (*agentctl_address(supervisor), b"/link")]
        for port, token, path in servers:
            for opening in BAD_OPENINGS:
                assert b" 101 " not in await exchange(port, opening), opening
            # Unmasked, an unknown opcode, invalid UTF-8, and a text that is no message.
            for frame in (b"\x81\x01x", b"\x83\x80aaaa", b"\x81\x81\0\0\0\0\xff", b"\x81\x80aaaa"):
                async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
                    authorized = f"Authorization: Bearer {token}\r\n".encode()
                    await stream.send_all(HANDSHAKE % (path, authorized))
                    assert b" 101 " in await stream.receive_some()
                    await stream.send_all(frame)
                    await stream.receive_some()
        assert (await bystander.ask("system.status"))["payload"]["runtime"]["status"] == "available"
        await session.cancel()
        assert (await turn.wait()).outcome == "cancelled"
    # Only the backend has agentctl's token, so there a text that is no message means a bug of ours.
    errors = [each for each in caplog.records if each.levelname == "ERROR"]
    assert {each.name for each in errors} == {"kandev_trio.agentctl"}
    assert [each.getMessage().split("\n")[0] for each in errors] == ["a connection failed"]


async def test_a_frame_or_body_over_the_limit_is_refused_by_name(world):
    async with serving(world) as (api, _), api.ws() as socket:
        await socket.raw.send_message("é" * (limits.FRAME_BYTES // 2 + 1))
        assert "32 MiB" in (await socket.next())["payload"]["message"]
        assert (await socket.ask("session.list"))["type"] == "response"
        for size in (limits.FRAME_BYTES + 1, limits.FRAME_BYTES + 8 * limits.MIB):
            status, body = await api.http("POST", "/api/v1/actions/session.list", b" " * size)
            assert status == 413
            assert "32 MiB" in body["message"]


async def test_a_frame_that_never_ends_costs_its_connection_and_no_more_memory(world, monkeypatch):
    monkeypatch.setattr(limits, "FRAME_BYTES", limits.MIB)
    async with serving(world) as (api, _):
        async with await trio.open_tcp_stream("127.0.0.1", api.port) as stream:
            authorized = f"Authorization: Bearer {api.token}\r\n".encode()
            await stream.send_all(HANDSHAKE % (b"/ws", authorized))
            assert b" 101 " in await stream.receive_some()
            await stream.send_all(b"\x81\xff" + (1 << 40).to_bytes(8) + b"\0\0\0\0")
            with pytest.raises(trio.BrokenResourceError):
                for _ in range(64):
                    await stream.send_all(b" " * limits.MIB)
        await api.get(INFO)


@asynccontextmanager
async def echoing_acceptor():
    """Both servers' accept loop, before a handler that admits whoever speaks."""

    async def echo(stream, admit):
        await stream.send_all(b"?")
        async for data in stream:
            admit()
            await stream.send_all(data)

    async def connect():
        stream = await trio.testing.open_stream_to_socket_listener(listener)
        streams.append(stream)
        assert await stream.receive_some() == b"?"
        return stream

    (listener,), streams = await trio.open_tcp_listeners(0, host="127.0.0.1"), []
    async with listener, trio.open_nursery() as nursery:
        nursery.start_soon(acceptor.Acceptor(listener, echo).accept_into, nursery)
        yield connect
        nursery.cancel_scope.cancel()
    for stream in streams:
        stream.socket.close()


async def is_echoed(stream):
    await stream.send_all(b"!")
    return await stream.receive_some() == b"!"


async def test_an_idle_stranger_is_dropped_and_an_idle_member_is_not(mock_clock):
    async with echoing_acceptor() as connect:
        member, stranger = await connect(), await connect()
        assert await is_echoed(member)
        mock_clock.jump(acceptor.SECONDS_TO_AUTHENTICATE)
        assert await stranger.receive_some() == b""
        assert await is_echoed(member)


async def test_a_crowd_of_strangers_cannot_lock_out_a_client_with_the_token(mock_clock):
    async with echoing_acceptor() as connect:
        member = await connect()
        assert await is_echoed(member)
        crowd = [await connect() for _ in range(acceptor.MOST_UNAUTHENTICATED)]
        assert await is_echoed(await connect())
        assert await crowd[0].receive_some() == b""
        assert await is_echoed(member)


@pytest.mark.parametrize(
    ("admitted", "error", "level"),
    [
        (False, ValueError, "INFO"),
        (True, trio.BrokenResourceError, "INFO"),
        (True, ConnectionResetError, "INFO"),
        (True, ValueError, "ERROR"),
    ],
)
async def test_a_failed_connection_spares_a_stopping_server_and_only_a_bug_gets_a_traceback(
    caplog, admitted, error, level
):
    async def fail(stream, admit):
        if admitted:
            admit()
        nursery.cancel_scope.cancel()
        raise error("the cause")

    caplog.set_level("INFO")
    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
    client = await trio.testing.open_stream_to_socket_listener(listener)
    async with listener, client, trio.open_nursery() as nursery:
        nursery.start_soon(acceptor.Acceptor(listener, fail).accept_into, nursery)
    assert [each.levelname for each in caplog.records] == [level]
    assert "the cause" in caplog.text
    assert ("in fail\n" in caplog.text) == (level == "ERROR")


def test_another_address_than_loopback_needs_the_insecure_flag():
    with pytest.raises(kandev_trio.InvalidRequest, match="--allow-insecure-host"):
        listen("0.0.0.0", 0)


async def test_the_insecure_flag_lifts_the_host_check_and_no_other(world):
    daemon = await world.serve("--allow-insecure-host")
    named = {"Host": "box.example.com"}
    for headers, expected in (
        (named | {"Origin": "http://box.example.com"}, 200),
        (named | {"Origin": "http://example.com"}, 403),
        (named | {"Authorization": None}, 401),
    ):
        assert (await daemon.http("GET", INFO, headers=headers))[0] == expected


async def test_the_home_and_its_files_are_private_whatever_the_umask(world):
    world.home.mkdir(mode=0o755)
    words = ("kandev_trio", "run", "--agent", "demo", "/say hi")
    await world.spawn(
        "sh", "-c", 'umask 0; exec "$@"', "-", sys.executable, "-m", *words
    ).finished()
    modes = {each.name: stat.S_IMODE(each.stat().st_mode) for each in world.home.iterdir()}
    assert stat.S_IMODE(world.home.stat().st_mode) == 0o700
    for name in ("daemon.json", "daemon.log", "state.db", "state.db-wal", "state.db-shm", "lock"):
        assert modes[name] == 0o600, name


async def test_agents_inherit_neither_token_and_no_record_holds_one(world, caplog):
    caplog.set_level("DEBUG")
    async with serving(world) as (api, supervisor):
        session = await supervisor.create_session(command=world.agent().command, cwd=world.work)
        await (await session.prompt("/say hi")).wait()
        (agent,) = api.agentctl.children()
        inherited = [(each.environ(), each.cmdline()) for each in (agent, api.agentctl)]
        written = json.dumps([inherited, world.stored(), caplog.text])
        assert api.token not in written
        assert agentctl_address(supervisor)[1] not in written
        # Its three pipes and its own record: no socket and no lifeline.
        assert agent.num_fds() == 4
        assert agent.net_connections("all") == []
