"""Plays one gap: a daemon leaves its turns behind, and another takes them up.

The daemons on both sides of a gap count as one run, with one log. So the rules that know nothing
of gaps demand the journal that a single daemon would have written.
"""

import time
from contextlib import asynccontextmanager, suppress

import trio

from tests.chaos.checker.census import census
from tests.chaos.links import Closed, SocketLink


class Handover:
    def __init__(self, stage, plan, gap, link, address):
        self.stage, self.plan, self.gap = stage, plan, gap
        self.link, self.address = link, address

    async def run(self):
        """Return when the next boot is ready."""
        stage, gap = self.stage, self.gap
        before = (await self.link.ask("system.status"))["payload"]
        self.note = stage.note(
            "gap", how=gap.how, then=gap.then, lease=stage.lease, cut=gap.cut, before=before
        )
        with stage.expecting("resumable", f"the daemon to hand over on {gap.how}"):
            await (self.reload() if gap.how == "reload" else self.leave())
        if gap.then != "exec":
            self.note["status"] = await stage.process.wait()
            self.note["left"] = time.time()
            await self.stay_away()
            await self.come_back()
        self.note |= {"back": time.time(), "processes": census(stage.folder)}
        self.note["seen"] = time.time()

    async def reload(self):
        async with self.cutting("leaving", "coming"):
            with suppress(Closed):
                answer = await self.link.ask("system.reload")
                if answer["type"] == "error":
                    self.note["refusal"] = answer["payload"]
                    if not self.gap.cut:
                        self.stage.give_up("resumable", f"reload was refused: {answer['payload']}")
                    return
            await self.hung_up()
            if not self.gap.cut:
                self.befall()
            while self.stage.process.poll() is None and not await self.has_new_boot():  # noqa: ASYNC110
                await trio.sleep(0.01)

    async def has_new_boot(self):
        """At the old address, with the old token."""
        link, status = SocketLink(lambda *_: None), {}

        async def until_killed():
            """trio-websocket waits for ever for a handshake whose other end has gone."""
            await self.stage.process.wait()
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(until_killed)
            try:
                await link.connect(nursery, self.address, trio.Event())
                status = (await link.ask("system.status"))["payload"]
                await link.close()
            except Closed as closed:
                if isinstance(closed.__cause__, OSError) and not self.gap.cut:
                    self.note["refused"] = repr(closed.__cause__)
                return False
            finally:
                nursery.cancel_scope.cancel()
        return status.get("boot_id") not in (None, self.note["before"]["boot_id"])

    async def leave(self):
        async with self.cutting("leaving"):
            self.stage.send(self.stage.process.pid, self.gap.how)
            await self.hung_up()
            await self.stage.process.wait()

    async def hung_up(self):
        await self.link.closed.wait()
        self.note["close_code"] = self.link.close_code
        self.stage.wake_agents()

    def befall(self):
        if self.gap.mishap:
            target, how = self.gap.mishap
            for victim in self.stage.victims(target)[: 1 if target == "agent" else None]:
                self.stage.strike(target.removesuffix("s"), victim, how)

    async def stay_away(self):
        stage, gap = self.stage, self.gap
        stage.wake_agents()
        await trio.sleep(gap.pause)
        self.befall()
        if gap.how != "reload" and gap.cut and gap.cut[0] == "coming":
            (stage.folder / "fuse").touch()
            await self.start(stage.lease)
            async with self.cutting("coming"):
                with stage.expecting("resumable", "the next daemon to boot"):
                    await stage.published()
        self.note["idle_until"] = time.time()
        if gap.then == "lease":
            await stage.until_empty("agentctl to exit at the end of its lease")
        elif gap.then == "shutdown":
            self.note["command"] = await stage.command("shutdown")
        elif gap.then == "on demand":
            self.note["command"] = await stage.command("run", "--agent=demo", "/say hello")
        self.note |= {"ended": time.time(), "still_running": census(stage.folder)}

    async def come_back(self):
        stage = self.stage
        rivals = [await self.start(self.gap.lease) for _ in range(1 + (self.gap.then == "race"))]
        if len(rivals) > 1:
            with stage.expecting("clean", "one of two daemons to give way"):
                while all(rival.poll() is None for rival in rivals):  # noqa: ASYNC110
                    await trio.sleep(0.02)
            stage.process, loser = sorted(rivals, key=lambda rival: rival.poll() is not None)
            self.note["loser"] = loser.returncode
        with stage.expecting("resumable", "the next daemon to boot"):
            self.address = await stage.address()

    async def start(self, lease):
        await self.stage.start("daemon", self.plan.grace, self.plan.flags, lease)
        return self.stage.process

    @asynccontextmanager
    async def cutting(self, *sides):
        """If the gap is cut on one of these sides, the daemon is killed by the block's end."""
        stage, process = self.stage, self.stage.process
        side, unit, count = self.gap.cut or (None, None, None)
        if side not in sides:
            yield
            return

        async def kill_later():
            if side == "coming":
                await self.link.closed.wait()
            await trio.sleep(count)
            process.kill()

        async with trio.open_nursery() as nursery:
            if unit == "steps":
                (stage.folder / "fuse").write_text(f"{process.pid} {side} {count}")
            else:
                nursery.start_soon(kill_later)
            yield
            nursery.cancel_scope.cancel()
        self.note["killed"] = "in time" if process.poll() == -9 else "afterwards"
        process.kill()
        await process.wait()
        (stage.folder / "fuse").unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            self.note["killed"] = f"before a {(stage.folder / 'blown').read_text()}"
            (stage.folder / "blown").unlink()
