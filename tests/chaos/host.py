"""A host app with the supervisor embedded: `python host.py HOME GRACE`.

It speaks the frames of `/ws` on stdin and stdout, so that one driver serves it and the daemon.
"""

import json
import logging
import os
import signal
import sys
import time
from contextlib import suppress

import trio
from trio.lowlevel import enable_ki_protection

import kandev_trio
from kandev_trio import to_json


class HostError(Exception):
    pass


@enable_ki_protection
def emit(kind, action, payload, frame_id=None):
    frame = {"id": frame_id, "type": kind, "action": action, "payload": payload}
    print(json.dumps(frame), flush=True)


def tell(action, **payload):
    emit("notification", action, payload)


class Host:
    def __init__(self, readers):
        self.readers = readers
        self.scope = trio.CancelScope()
        self.must_leave = trio.Event()
        self.left = trio.Event()
        self.how = None
        self.turns = []

    async def run(self, home, grace):
        try:
            with self.scope, suppress(HostError):
                async with kandev_trio.open_supervisor(home, grace=grace) as self.supervisor:
                    await self.body()
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            self.left.set()
            for turn in self.turns:
                result = turn.result and [turn.result.outcome, turn.result.reason, turn.result.text]
                tell("host.result", turn=turn.id, done=turn.done.is_set(), result=result)

    async def body(self):
        token = trio.lowlevel.current_trio_token()

        def on_sigterm(*_):
            self.supervisor.begin_shutdown()
            token.run_sync_soon(self.leave, "SIGTERM")

        try:
            signal.signal(signal.SIGTERM, on_sigterm)
            async with trio.open_nursery() as tasks:
                tasks.start_soon(self.obey)
                tasks.start_soon(self.watch_runtime)
                tell("host.ready")
                await self.must_leave.wait()
                tasks.cancel_scope.cancel()
            if self.how == "raise":
                raise HostError
            if self.how == "SIGTERM":
                for turn in self.turns:
                    await turn.wait()
        finally:
            tell("host.leaving", at=time.time())

    def leave(self, how):
        self.how = how
        self.must_leave.set()

    async def watch_runtime(self):
        with suppress(kandev_trio.Unavailable):
            await self.supervisor.wait_runtime_unavailable()
            tell("system.agent_runtime.status_changed", status="unavailable")

    async def obey(self):
        unread = b""
        async for data in trio.lowlevel.FdStream(os.dup(0)):
            *lines, unread = (unread + data).split(b"\n")
            for frame in map(json.loads, lines):
                try:
                    kind, answer = "response", await self.act(frame["action"], **frame["payload"])
                except kandev_trio.KandevError as error:
                    kind, answer = "error", {"message": str(error)}
                emit(kind, frame["action"], answer or {}, frame["id"])

    async def act(self, action, session_id=None, **fields):
        session = session_id and await self.supervisor.session(session_id)
        match action:
            case "session.create":
                await self.supervisor.create_session(**fields)
            case "session.get":
                return to_json(session.info)
            case "session.prompt":
                self.turns.append(await session.prompt(fields.pop("prompt"), **fields))
                return {"turn_id": self.turns[-1].id}
            case "session.resume":
                turns = await session.resume(**fields)
                self.turns += turns
                ids = [{"id": turn.id} for turn in turns]
                return {"turns": ids, "session": to_json(session.info)}
            case "session.cancel":
                await session.cancel()
            case "session.update":
                await session.update(**fields)
            case "session.remove":
                await session.remove(**fields)
            case "turn.withdraw":
                handles = [turn for turn in self.turns if turn.id == fields["turn_id"]]
                if not handles:
                    raise kandev_trio.InvalidRequest("this host has no handle for that turn")
                await handles[0].withdraw()
            case "permission.respond":
                await session.respond(**fields)
            case "session.subscribe":
                events = session.events(fields["after"])
                self.readers.start_soon(
                    self.read, events, fields["subscription_id"], fields.get("pause")
                )
            case "host.cancel":
                self.scope.cancel()
            case "host.leave" | "host.raise":
                self.leave(action.removeprefix("host."))

    async def read(self, events, name, pause):
        with suppress(kandev_trio.NoSuchSession):
            async for event in events:
                tell("session.events", subscription_id=name, events=[to_json(event)])
                if pause and not self.left.is_set():
                    with trio.move_on_after(pause):
                        await self.left.wait()
            tell("host.read_all", subscription_id=name)


async def main(home, grace):
    async with trio.open_nursery() as readers:
        await Host(readers).run(home, float(grace))


logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
try:
    trio.run(main, *sys.argv[1:])
except* KeyboardInterrupt:
    pass
