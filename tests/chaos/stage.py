"""A round's folder, its processes, and the notes that the checker will read."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import trio

from tests.chaos.checker.census import census

HERE = Path(__file__).parent
PATIENCE_SECONDS = 45


class Stuck(Exception):
    """Something that had to happen did not. The notes say what."""


def _heed_signals():
    """A background job, or `nohup`, would hand these down ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


class Stage:
    def __init__(self, folder, config):
        self.folder = folder
        self.home = folder / "home"
        self.notes = []
        self.process = None
        self.run = 0  # Counts the supervisor's processes, but for those that follow a gap.
        self.lease = 0
        self.patience = PATIENCE_SECONDS
        self.crew = folder / "crew"
        """Where the workers keep their notes. A sandbox may not be given the home's folder."""
        for path in (self.home, folder / "work", folder / "counts", self.crew / "counts"):
            path.mkdir(parents=True)
        self.wake_agents()
        self.configure(config)
        # The product beside these tests is the one that runs, also in a copy of the tree.
        self.env = {"PATH": os.defpath, "HOME": str(folder), "PYTHONPATH": str(HERE.parent.parent)}

    def configure(self, config):
        with (self.home / "config.toml").open("a") as file:
            file.writelines(f"{key} = {json.dumps(value)}\n" for key, value in config.items())

    def note(self, what, **fields):
        self.notes.append({"what": what, "at": time.time(), "run": self.run, **fields})
        return self.notes[-1]

    @contextmanager
    def expecting(self, promise, what):
        with trio.move_on_after(self.patience) as patience:
            yield
        if patience.cancelled_caught:
            self.give_up(promise, f"waited {self.patience} s for {what}")

    def give_up(self, promise, why):
        self.note("stuck", promise=promise, why=why, processes=census(self.folder))
        raise Stuck

    def agent_command(self, session, traits):
        folder = self.crew if "worker" in traits else self.folder
        return [sys.executable, "-I", "-S", str(HERE / "agent.py"), str(folder), session, *traits]

    def check_command(self, session, prompt, attempts):
        token, act, _ = prompt.split(" ", 2)
        return "exec " + shlex.join(self.agent_command(session, ["check", token, act, *attempts]))

    def begin_act(self, number):
        for folder in (self.folder, self.crew):
            (folder / "act.new").write_text(str(number))
            (folder / "act.new").replace(folder / "act")

    def wake_agents(self):
        """Those that nap until a gap."""
        with (self.folder / "gaps").open("a") as gaps:
            gaps.write(".")

    async def spawn(self, kind, grace, flags=(), lease=0):
        """Begin a run."""
        self.run += 1
        spawned = self.note("spawn", kind=kind, flags=list(flags) if kind == "daemon" else [])
        await self.start(kind, grace, flags, lease)
        spawned["pid"] = self.process.pid

    async def start(self, kind, grace, flags, lease):
        self.lease = lease
        argv = [str(HERE / "host.py"), str(self.home), str(grace)]
        if kind == "daemon":
            argv = ["-m", "kandev_trio", "serve", f"--home={self.home}", "--port=0", *flags]
            argv += [f"--grace={grace}"] + [f"--keep-turns={lease}s"] * bool(lease)
        with (self.folder / f"run{self.run}.log").open("ab") as log:
            self.process = await trio.lowlevel.open_process(
                [sys.executable, "-P", *argv],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self.folder,
                env=self.env,
                start_new_session=True,
                preexec_fn=_heed_signals,
            )

    async def command(self, verb, *words):
        argv = [sys.executable, "-P", "-m", "kandev_trio", verb, f"--home={self.home}", *words]
        with self.expecting("true", f"the command {verb}"):
            done = await trio.run_process(
                argv,
                capture_stdout=True,
                capture_stderr=True,
                check=False,
                cwd=self.folder,
                env=self.env,
            )
        return {"status": done.returncode, "err": done.stderr.decode()}

    async def published(self):
        """The daemon's address, or None if it exits without one."""
        while self.process.poll() is None:
            with suppress(FileNotFoundError):
                address = json.loads((self.home / "daemon.json").read_text())
                if address["pid"] == self.process.pid:
                    return address
            await trio.sleep(0.02)

    async def address(self):
        if address := await self.published():
            return address
        self.give_up("resumable", f"the daemon did not boot: status {self.process.returncode}")

    async def exited(self):
        with self.expecting("clean", "the supervisor to exit"):
            self.note("exit", status=await self.process.wait())

    def look(self, when, **fields):
        self.note("census", when=when, processes=census(self.folder), **fields)

    async def until_empty(self, what):
        with self.expecting("clean", what):
            while self.victims("agentctl"):  # noqa: ASYNC110
                await trio.sleep(0.1)

    def victims(self, target):
        if target == "backend":
            return [{"pid": self.process.pid}] if self.process.poll() is None else []
        return [each for each in census(self.folder) if each["role"] == target.removesuffix("s")]

    def strike(self, target, victim, how):
        note = self.note("signal", target=target, how=how, pid=victim["pid"])
        note["session"] = victim.get("session")
        self.send(victim.get("pid_here", victim["pid"]), how)
        note["landed"] = time.time()

    def send(self, pid, how):
        # Ctrl-C reaches the terminal's whole group.
        kill = os.killpg if how == "SIGINT" else os.kill
        with suppress(ProcessLookupError):
            kill(pid, signal.Signals[how])

    @contextmanager
    def bystander(self):
        """A process of another home, which no sweep may touch."""
        env = {"KANDEV_TRIO_EXECUTION": "0123456789abcdef/boot/x_1"}
        with subprocess.Popen(["sleep", "600"], env=env, cwd="/") as process:
            try:
                yield
            finally:
                self.note("bystander", alive=process.poll() is None)
                process.kill()

    def close(self):
        (self.folder / "notes.jsonl").write_text("\n".join(map(json.dumps, self.notes)))
        while left := census(self.folder):
            for each in left:
                with suppress(psutil.Error):
                    psutil.Process(each.get("pid_here", each["pid"])).kill()
            time.sleep(0.01)
