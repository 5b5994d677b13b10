"""The lab's hosts and its Slurm, as seen from `head`; and a daemon that uses them."""

import json
import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import trio

from kandev_trio.testing import ScriptedAgent
from tests.backend.machines import Far
from tests.harness import COMMAND, PATIENCE_SECONDS, ROOT, is_alive

LAB = Path(os.environ.get("LAB", "/no-lab"))
SHARED = LAB / "shared"
HEAD_ADDRESS = "10.9.0.254"
AWKWARD = """it's a "$(touch pwned)" `touch pwned`; %j"""


def is_inside():
    return "LAB" in os.environ and socket.gethostname() == "head"


def run(*words):
    assert is_inside(), "run this through tests/cluster/lab.sh"
    words = [str(word) for word in words]
    return subprocess.run(words, check=True, capture_output=True, text=True).stdout


async def patiently(look, seconds=PATIENCE_SECONDS):
    """As `eventually`, for a look that costs much or a wait that is long."""
    with trio.fail_after(seconds):
        while not (found := look()):  # noqa: ASYNC110
            await trio.sleep(0.1)
    return found


def jobs(*states):
    """The ids of the jobs that have not ended, or of those in these states."""
    return run("squeue", "-h", "-o", "%i", *(f"--states={each}" for each in states)).split()


def idle_nodes():
    return run("sinfo", "-h", "-N", "-o", "%t").split().count("idle")


class Box:
    def __init__(self, name):
        self.name = name
        self.home = LAB / "disks" / name / "home"
        """The `HOME` of an ssh log-in, which the box itself calls `$LAB/disk/home`."""

    @property
    def _pid(self):
        return int((LAB / f"{self.name}.pid").read_text())

    def processes(self):
        """All that runs there, but for what a boot starts."""
        if not is_alive(self._pid):
            return []
        found = []
        for init in psutil.Process(self._pid).children():
            for process in init.children(recursive=True):
                with suppress(psutil.Error):
                    line = " ".join(process.cmdline())
                    is_service = (
                        line.startswith(("slurmd ", "sleep infinity")) or "listener" in line
                    )
                    if is_alive(process.pid) and not is_service:
                        found.append(process)
        return found

    def cut(self):
        run("ip", "link", "set", self.name, "down")

    def mend(self):
        run("ip", "link", "set", self.name, "up")

    async def kill(self):
        everything = psutil.Process(self._pid).children(recursive=True)
        psutil.Process(self._pid).kill()
        await patiently(lambda: not any(is_alive(each.pid) for each in everything))

    async def boot(self):
        if not is_alive(self._pid):
            run("env", f"HOME={SHARED}/home", ROOT / "tests/cluster/lab.sh", "--boot", self.name)
            await patiently(self._answers)

    def _answers(self):
        with suppress(OSError), socket.create_connection((self.name, 22), 1):
            return True
        return False


BOX1, BOX2 = BOXES = Box("box1"), Box("box2")


def toml_table(name, table):
    lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
    return f"[machines.{name}]\n{lines}"


class Remote(Far):
    """One daemon, whose machine `far` has the table `way`. The boxes cannot see its files."""

    def __init__(self, world, way, user):
        self.world, self._way = world, way
        self.shared = SHARED / world.folder.name
        self.agent = ScriptedAgent(self.shared / "agent")
        self.gate = self.shared / "gate"
        self.user = user
        self.folder = user / ".local/share/kandev-trio-machine"
        self.configure()

    def configure(self, above="", **table):
        self.world.configure(above + toml_table("far", self._way | {"program": COMMAND} | table))

    async def create(self, name="s", **options):
        cwd = self.world.work if options.get("worktree") else self.shared
        return await super().create(name, **{"cwd": str(cwd)} | options)

    async def start(self, name, *steps, **options):
        """Make a session, and queue a turn that says `a` and waits at the gate."""
        await self.create(name, **options)
        await self.act("session.prompt", name, prompt="\n".join(["/say a", self.wait, *steps]))

    @property
    def wait(self):
        return f"/await {self.gate}"

    async def queued(self, count):
        """Wait until so many sessions wait for their jobs, and return Slurm's reasons."""
        with trio.fail_after(PATIENCE_SECONDS):
            while True:
                listed = (await self.daemon.act("session.list"))["sessions"]
                reasons = [each["waiting_reason"] for each in listed if each["waiting"]]
                if len(reasons) == count and all(reasons):
                    return reasons
                await trio.sleep(0.1)

    async def failure(self, name, **options):
        """The error of a new session's first turn."""
        await self.create(name, **options)
        ended = await self.run("hello", name)
        return ended["turn"]["error"]["code"], ended["turn"]["error"]["message"]

    def processes(self, word=""):
        found = []
        for process in (each for box in BOXES for each in box.processes()):
            with suppress(psutil.Error):
                if word in ("", *process.cmdline()):
                    found.append(process)
        return found

    def agents(self):
        return self.processes(self.agent.command[-1])

    async def finish(self, session="s", hosts=1):
        events = await super().finish(session, hosts)
        await patiently(lambda: not jobs())
        return events
