"""The figures for other machines in docs/performance.md. It fails if anything is lost or left.

tests/cluster/lab.sh .venv/bin/python -m tests.cluster.measure [MEASURE...]

The measures are crowd, jobs, queue, flood and start.
"""

import os
import re
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import trio

from tests.backend.machines import DONE
from tests.cluster import lab
from tests.cluster.lab import BOX1, BOX2, BOXES, LAB, SHARED, jobs, patiently, toml_table
from tests.harness import COMMAND, ROOT, World, ends, of_type, said

AGENT = [sys.executable, "-IS", str(ROOT / "tests/bench/flood_agent.py")]
MACHINES = {"box1": {"ssh": "box1"}, "box2": {"ssh": "box2"}, "cluster": {"slurm": []}}
FLOOD_CHUNKS = 200_000
SAMPLE_SECONDS = 10
MIB = 2**20


class Bench:
    """A daemon with all three machines. Each session works in a folder of its own."""

    def __init__(self, world, daemon):
        self.world, self.daemon = world, daemon

    def folder(self, name):
        return SHARED / self.world.folder.name / name

    async def create(self, name, machine):
        self.folder(name).mkdir(parents=True)
        options = {"cwd": str(self.folder(name)), "command": AGENT, "machine": machine}
        await self.daemon.act("session.create", name=name, **options)

    async def prompt(self, name, prompt):
        await self.daemon.act("session.prompt", session_id=name, prompt=prompt)

    async def time_turn(self, name, prompt):
        began = time.perf_counter()
        await self.prompt(name, prompt)
        await self.daemon.act("session.wait", session_id=name)
        return time.perf_counter() - began

    async def until_each_has(self, names, kind, count=1):
        for name in names:
            await patiently(lambda n=name: len(of_type(self.world.stored(n), kind)) >= count, 180)

    async def sample(self):
        """The daemon's MiB, open files and share of a core; and its client programs' MiB."""
        daemon = psutil.Process(self.daemon.pid)
        daemon.cpu_percent()
        await trio.sleep(SAMPLE_SECONDS)
        clients = [each for each in daemon.children(True) if each.name() in ("ssh", "srun")]
        return {
            "% of a core": daemon.cpu_percent(),
            "MiB": daemon.memory_info().rss / MIB,
            "open files": daemon.num_fds(),
            "clients' MiB": sum(each.memory_full_info().pss for each in clients) / MIB,
        }


def report(label, figures):
    print(f"{label}: " + ", ".join(f"{value:.3g} {unit}" for unit, value in figures.items()))


async def many(bench, machines, count):
    """Agents wait, and then write 20 chunks a second through two cuts and a reload."""
    names = [f"s{n}" for n in range(count)]
    report("no agent", empty := await bench.sample())
    for number, name in enumerate(names):
        await bench.create(name, machines[number % len(machines)])
        await bench.prompt(name, "hang")
    await bench.until_each_has(names, "message.chunk")
    samples = {"silent": await bench.sample()}
    for name in names:
        await bench.daemon.act("session.cancel", session_id=name)
        await bench.prompt(name, "stream 1")
    await bench.until_each_has(names, "message.chunk", 2)
    samples["writing"] = await bench.sample()
    for label, sample in samples.items():
        report(f"{count} {label}", sample)
        report("  for each", {unit: (sample[unit] - empty[unit]) / count for unit in sample})

    def on(box):
        starts = {name: of_type(bench.world.stored(name), "agent.started") for name in names}
        return [name for name in names if starts[name][0]["host"] == box.name]

    first, second = on(BOX1), on(BOX2)
    BOX1.cut()
    await bench.until_each_has(first, "agent.detached")
    BOX1.mend()
    await bench.until_each_has(first, "agent.attached")
    BOX2.cut()
    assert (await bench.world.cli("reload")).status == 0
    await bench.until_each_has(first, "agent.attached", 2)
    BOX2.mend()
    await bench.until_each_has(second, "agent.attached")

    for name in names:
        (bench.folder(name) / "enough").touch()
    total = 0
    for name in names:
        await bench.daemon.act("session.wait", session_id=name)
        events, (sent,) = bench.world.stored(name), bench.folder(name).glob("*.sent")
        assert (ends(events)[-1], len(of_type(events, "agent.started"))) == (DONE, 1), name
        total += count_chunks(events, int(sent.read_text()))
    print(f"{total} chunks, each once and in order; {len(first)} and {len(second)} agents a host")


def count_chunks(events, sent):
    assert list(map(int, re.findall(r"@c(\d+)", said(events)))) == list(range(sent))
    return sent


async def crowd(bench):
    await many(bench, ["box1", "box2"], 200)


async def crowd_of_jobs(bench):
    lab.run("scontrol", "update", "PartitionName=agents", "OverSubscribe=FORCE:10")
    await many(bench, ["cluster"], 40)
    lab.run("scontrol", "update", "PartitionName=agents", "OverSubscribe=NO")


async def queue(bench):
    """Far more sessions than CPUs, for the shutdown that follows."""
    for number in range(200):
        await bench.create(f"s{number}", "cluster")
        await bench.prompt(f"s{number}", "hang")
    await patiently(lambda: len(jobs()) == 200, 180)
    report(f"{len(jobs('PENDING'))} of 200 jobs pending", await bench.sample())


async def flood(bench):
    rates = {None: [], "box1": []}
    for number in range(5):
        for machine, seen in rates.items():
            await bench.create(name := f"{machine}-{number}", machine)
            await bench.time_turn(name, "warm up")
            seen.append(FLOOD_CHUNKS / await bench.time_turn(name, f"chunks {FLOOD_CHUNKS}"))
            count_chunks(bench.world.stored(name), FLOOD_CHUNKS)
    here, there = map(median, rates.values())
    print(f"chunks a second: {here:.0f} here, {there:.0f} over ssh, ratio {there / here:.2f}")
    print("  round by round:", *(f"{b / a:.2f}" for a, b in zip(*rates.values(), strict=True)))


async def start(bench):
    times = {None: [], "box1": []}
    for number in range(16):
        for machine, seen in times.items():
            await bench.create(name := f"{machine}-{number}", machine)
            seen.append(await bench.time_turn(name, "chunks 1"))
    here, there = (median(seen[1:]) for seen in times.values())
    report("a new agent's turn", {"s here": here, "s over ssh": there})
    report("  the first, which connects", {"s": times["box1"][0]})


MEASURES = {"crowd": crowd, "jobs": crowd_of_jobs, "queue": queue, "flood": flood, "start": start}


async def take(measure, world):
    common = {"program": COMMAND, "max_running_turns": 0}
    world.configure("".join(toml_table(name, way | common) for name, way in MACHINES.items()))
    daemon = await world.serve()
    await measure(Bench(world, daemon))
    began = time.monotonic()
    assert "Traceback" not in (await daemon.stop()).err, daemon.log
    await patiently(lambda: not (jobs() or any(box.processes() for box in BOXES)))
    print(f"no process or job is left, {time.monotonic() - began:.1f} s after SIGTERM")
    print(f"load average: {os.getloadavg()[0]:.1f}")


def main():
    if not lab.is_inside() or not set(sys.argv[1:]) <= MEASURES.keys():
        sys.exit(__doc__)
    for name in sys.argv[1:] or MEASURES:
        print(f"== {name}")
        world = World(Path(tempfile.mkdtemp(dir=LAB / "disk")))
        os.environ.update(HOME=str(world.user), KANDEV_TRIO_HOME=str(world.home))
        try:
            trio.run(take, MEASURES[name], world)
        finally:
            world.close()


if __name__ == "__main__":
    main()
