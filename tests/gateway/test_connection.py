"""How far one `/ws` connection reads ahead of what it has written."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import trio
from trio.testing import wait_all_tasks_blocked

from kandev_trio.gateway.connection import Connection
from kandev_trio.gateway.drain import Drain


class StalledSocket:
    """It subscribes for ever, and reads nothing."""

    requests = 0

    async def receive(self):
        await trio.lowlevel.checkpoint()
        self.requests += 1
        assert self.requests < 1000
        payload = {"session_id": "work", "subscription_id": str(self.requests)}
        frame = {"id": self.requests, "action": "session.subscribe", "payload": payload}
        return {"type": "websocket.receive", "text": json.dumps(frame)}

    async def send_text(self, _):
        await trio.sleep_forever()


class Floods:
    """Every cursor always has another page."""

    runtime = None
    pages = 0

    def __init__(self):
        self.closed, self.changes = trio.Event(), trio.Event()

    def client(self, _):
        return nullcontext()

    def id_of(self, name):
        return name

    def cursor(self, *_):
        return self

    async def next_encoded(self):
        await trio.lowlevel.checkpoint()
        self.pages += 1
        return [b"{}"]


async def test_requests_do_not_wait_for_a_flood_and_a_stalled_client_is_read_only_so_far(nursery):
    socket, floods = StalledSocket(), Floods()
    caller = SimpleNamespace(boot=SimpleNamespace(subscriptions=floods), drain=Drain())
    nursery.start_soon(Connection(socket, caller).run)
    await wait_all_tasks_blocked()
    assert 50 < socket.requests < 300
    assert floods.pages < 5
