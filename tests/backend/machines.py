"""A machine of the kind `command`, which is this one with a home folder of its own."""

import json
import signal

import psutil

from tests.harness import COMMAND, assert_well_formed, eventually, is_alive, of_type

DONE = ("completed", "end_turn")
_DOOR = """
if [ -e "$0/shut" ]; then echo "no route to far" >&2; exit 255; fi
echo "Welcome to far"
exec env -i HOME="$0" PATH="$PATH" THERE=yes "$@"
"""


class Far:
    """Drives one daemon, and the session `s` on the machine `far`."""

    def __init__(self, world, **table):
        self.world, self.agent = world, world.agent()
        self.user = world.folder / "far away's $(home)"
        self.user.mkdir()
        self.folder = self.user / ".local/share/kandev-trio-machine"
        self.gate = world.folder / "gate"
        self.configure(**table)

    def configure(self, **table):
        table = {"command": ["sh", "-c", _DOOR, str(self.user)], "program": COMMAND} | table
        lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        self.world.configure(f"[machines.far]\n{lines}")

    async def serve(self, *flags):
        self.daemon = await self.world.serve(*flags)

    async def create(self, name="s", **options):
        options = {"cwd": str(self.world.work), "command": self.agent.command} | options
        return await self.daemon.act("session.create", name=name, machine="far", **options)

    async def act(self, action, session="s", **payload):
        return await self.daemon.act(action, session_id=session, **payload)

    async def run(self, prompt, session="s", **options):
        queued = await self.act("session.prompt", session, prompt=prompt, **options)
        return await self.act("turn.wait", session, turn_id=queued["turn_id"], chain=True)

    async def begin(self, *rest, flags=(), **options):
        """Start a turn that says `a`, and waits at the gate."""
        await self.serve(*flags)
        await self.create(**options)
        await self.act("session.prompt", prompt="\n".join(["/say a", f"/await {self.gate}", *rest]))
        await self.stores("message.chunk")

    async def stores(self, kind, count=1):
        await eventually(lambda: len(of_type(self.world.stored("s"), kind)) >= count)
        return of_type(self.world.stored("s"), kind)[count - 1]

    def processes(self, word=""):
        found = []
        for process in psutil.process_iter(["environ", "cmdline"]):
            is_there = (process.info["environ"] or {}).get("HOME") == str(self.user)
            if is_there and is_alive(process.pid) and word in ("", *process.info["cmdline"]):
                found.append(process)
        return found

    def cut(self, how=signal.SIGKILL):
        (self.user / "shut").touch()
        for relay in self.processes("kandev_trio.agentctl.relay"):
            relay.send_signal(how)

    def mend(self):
        (self.user / "shut").unlink()

    def signal_agentctl(self, how=signal.SIGKILL):
        (agentctl,) = self.processes("kandev_trio.agentctl")
        agentctl.send_signal(how)

    async def finish(self, session="s", hosts=1):
        """Shut down, see that nothing is left here or there, and return the journal."""
        if session:
            await self.act("session.wait", session)
        await eventually(lambda: len(list(self.world.home.glob("machines/*"))) <= hosts)
        await self.daemon.act("system.shutdown")
        assert "Traceback" not in (await self.daemon.finished()).err
        await eventually(lambda: not self.processes())
        assert [*self.world.home.glob("machines/*"), *self.folder.glob("runtimes/*")] == []
        assert_well_formed(events := self.world.stored(session))
        return events
