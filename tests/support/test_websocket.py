"""Our WebSockets against trio-websocket's, over streams in memory."""

import pytest
import trio
from trio.testing import memory_stream_pair
from trio_websocket import wrap_client_stream, wrap_server_stream
from wsproto import events

from kandev_trio.support import websocket

HASH = websocket.hash_of(b"token")
BEARER = (b"authorization", b"Bearer token")


async def answering(stream, path="/link"):
    with pytest.raises(websocket.Closed):
        socket = await websocket.answer(stream, path, HASH)
        while True:
            await socket.send_message(await socket.get_message())


async def test_messages_come_whole_and_a_ping_is_answered(nursery):
    ours, theirs = memory_stream_pair()
    nursery.start_soon(answering, ours)
    peer = await wrap_client_stream(
        nursery, theirs, "host", "/link", extra_headers=[BEARER], max_message_size=1 << 22
    )
    async with trio.open_nursery() as pinging:
        pinging.start_soon(peer.ping)
        await trio.testing.wait_all_tasks_blocked()
        for message in (b"", b"a", "é" * 500_000):
            await peer.send_message(message)
            expected = message.encode() if isinstance(message, str) else message
            assert await peer.get_message() == expected


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/link", [], 401),
        ("/link", [(b"authorization", b"Bearer other")], 401),
        ("/link", [BEARER, (b"origin", b"http://page")], 403),
        ("/other", [BEARER], 404),
    ],
)
async def test_only_a_program_with_the_token_is_answered(nursery, path, headers, status):
    ours, theirs = memory_stream_pair()
    nursery.start_soon(answering, ours)
    peer = websocket.WebSocket(theirs, websocket.ConnectionType.CLIENT, 0)
    await peer.send_event(events.Request("host", path, extra_headers=headers))
    assert (await peer.receive_event()).status_code == status


@pytest.mark.parametrize("reply", [b"", b"\xff\x00\r\n\r\n", b"HTTP/1.1 401 No\r\n\r\n"])
async def test_a_server_that_hangs_up_garbles_or_refuses_is_an_os_error(reply):
    ours, theirs = memory_stream_pair()
    await theirs.send_all(reply)
    await theirs.send_eof()
    with pytest.raises(OSError):
        await websocket.greet(ours, "host", "/link", "token")


@pytest.mark.parametrize(("last", "code"), [(b"x" * 11, None), (b"x" * 10, 1012)])
async def test_a_connection_ends_at_a_large_message_or_with_the_peers_code(nursery, last, code):
    ours, theirs = memory_stream_pair()

    async def serve():
        peer = await (await wrap_server_stream(nursery, theirs)).accept()
        await peer.send_message(b"first")
        await peer.send_message(last)
        await peer.aclose(1012)

    nursery.start_soon(serve)
    socket = await websocket.greet(ours, "host", "/link", "token", largest_message=10)
    assert await socket.get_message() == b"first"
    with pytest.raises(websocket.Closed) as closed:
        assert await socket.get_message() == b"x" * 10
        await socket.get_message()
    assert closed.value.code == code
