"""In the lab: the round's machines, and what goes wrong with them."""

import json
import os
import shutil
import sys
import time

import psutil
import trio

from tests.chaos.checker.census import census
from tests.chaos.checker.evidence import having
from tests.chaos.plan import BOXES
from tests.chaos.stage import HERE
from tests.cluster import lab

# If a cut hits a job's launch, Slurm keeps the node for two minutes: it pings every 100 s.
_PATIENCE_SECONDS = 240
_PIDS_FOR_EACH_BOOT = 4000


class Hosts:
    def __init__(self, stage, leases):
        self.stage = stage
        self.boots = 0
        self.still_cut = []
        self.killed_runtimes = set()
        stage.patience = _PATIENCE_SECONDS
        stage.env["SLURM_CONF"] = os.environ["SLURM_CONF"]
        program = ["env", f"PYTHONPATH={HERE.parents[1]}", sys.executable, "-Pm", "kandev_trio"]
        ways = {"ssh": BOXES["ssh"], "slurm": [f"--nodelist={BOXES['slurm']}"]}
        with (stage.home / "config.toml").open("a") as config:
            for name, lease in leases.items():
                table = {name: ways[name], "program": program, "keep_turns": lease}
                config.write(lab.toml_table(name, table | {"folder": str(stage.folder / name)}))
                self.set_pids_apart(BOXES[name])

    def set_pids_apart(self, box):
        """The checker knows an agent by its pid, and each boot of a host would count from 1."""
        self.boots += 1
        (init,) = psutil.Process(int((lab.LAB / f"{box}.pid").read_text())).children()
        script = f"echo {(self.boots + 1) * _PIDS_FOR_EACH_BOOT} >/proc/sys/kernel/ns_last_pid"
        lab.run("nsenter", f"--target={init.pid}", "--pid", "--mount", "sh", "-c", script)

    def processes_on(self, box, *roles):
        everything = census(self.stage.folder)
        return [each for each in everything if each.get("box") == box and each["role"] in roles]

    async def play(self, trouble):
        stage, box = self.stage, lab.Box(BOXES[trouble.machine])
        agentctls = self.processes_on(box.name, "agentctl")
        note = stage.note("trouble", machine=trouble.machine, box=box.name, how=trouble.how)
        if trouble.how in ("dead host", "SIGKILL"):
            self.killed_runtimes |= {json.loads(each["start"])["runtime"] for each in agentctls}
        match trouble.how:
            case "cut":
                return await self.cut(box, trouble, note)
            case "dead host":
                await box.kill()
                # Slurm itself would take five minutes to notice.
                lab.run("scontrol", "update", f"NodeName={box.name}", "State=DOWN", "Reason=dead")
                await trio.sleep(trouble.seconds)
                self.mend()
                await box.boot()
                self.set_pids_apart(box.name)
            case "scancel":
                lab.run("scancel", "--me")
            case signal:
                for each in agentctls:
                    stage.send(each["pid_here"], signal)
        stage.wake_agents()
        note["over"] = time.time()

    async def cut(self, box, trouble, note):
        box.cut()
        self.still_cut.append((box, note))
        self.stage.wake_agents()
        if trouble.until == "lease":
            with self.stage.expecting("clean", "the lease to end the agents behind a cut cable"):
                await self.until(lambda: not self.processes_on(box.name, "agent", "check", "child"))
        await trio.sleep(trouble.seconds)
        if trouble.until != "end":
            self.mend()

    def mend(self):
        while self.still_cut:
            box, note = self.still_cut.pop()
            box.mend()
            note["over"] = time.time()

    async def until_left(self):
        """After the last shutdown. It need not wait for a machine to do as it was told."""

        def is_left():
            return not (any(map(self.must_go, census(self.stage.folder))) or lab.jobs())

        with self.stage.expecting("clean", "the machines to be left, and the jobs to end"):
            await self.until(is_left)
        for runtime in self.killed_runtimes:  # The hosts share this computer's /tmp.
            shutil.rmtree(f"/tmp/kandev-trio-{runtime}", ignore_errors=True)

    def must_go(self, process):
        """An agentctl whose start was cut off has no agents, and waits for its lease to end."""
        notes = self.stage.notes
        if process["role"] == "agentctl":
            seen = (each for note in notes for each in note.get("processes", ()))
            return any(
                e["role"] == "agent" and e["parent"] == process.get("pid_here") for e in seen
            )
        lost_its_reaper = having(notes, what="trouble", box=process.get("box"), how="SIGKILL")
        return not (lost_its_reaper and "scrubbed" in process.get("kind", ""))

    async def until(self, holds):
        while not holds():  # noqa: ASYNC110
            await trio.sleep(0.3)
