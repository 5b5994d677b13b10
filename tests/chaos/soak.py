"""`python -m tests.chaos.soak`: many turns and agent starts in one boot leave nothing behind."""

import argparse
import json
import os
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil
import trio

from kandev_trio.protocol.packets import BEAT_SECONDS
from tests.chaos.links import SocketLink
from tests.chaos.stage import HERE, PATIENCE_SECONDS, Stage

SESSIONS = 4
SETTLING_SECONDS = 15
# The turns of one agent's life. The last is its death, so the next batch starts a new one.
BATCH = [
    [("say", 20)],
    [("tool", "completed"), ("tool", "in_progress")],
    [("ask", "yes")],
    [("say", 1), ("hang", None)],
    [("say", 200)],
    [("spawn", "setsid-orphan-quiet")],
    [("ask", "ignore"), ("hang", None)],
    [("end", "refusal")],
    [("say", 1)],
    [("say", 1), ("end", "exit")],
]
COUNTED = ("files", "tasks", "objects")
# By how much each may grow once it is warm.
LIMITS = {"MiB": 2} | dict.fromkeys(COUNTED, 0)


async def live_one_life(address, session):
    """On a connection of its own, so that connections come and go too."""
    events = []
    link = SocketLink(lambda _, payload: events.extend(payload["events"]))

    async def next_event(*kinds):
        while True:
            await link.until(lambda: events)
            if (event := events.pop(0))["type"] in kinds:
                return event

    async with trio.open_nursery() as nursery:
        await link.connect(nursery, address, None)
        info = (await link.ask("session.get", session_id=session))["payload"]
        await link.ask("session.subscribe", session_id=session, after=info["last_seq"])
        counts = Counter()
        for steps in BATCH:
            await link.ask("session.prompt", session_id=session, prompt=f"- 0 {json.dumps(steps)}")
            if ("hang", None) in steps:
                await next_event("message.chunk", "permission.requested")
                await link.ask("session.cancel", session_id=session)
            elif ("ask", "yes") in steps:
                asked = await next_event("permission.requested")
                answer = {"permission_id": asked["permission_id"], "option_id": "yes"}
                await link.ask("permission.respond", session_id=session, **answer)
            counts[f"turns {(await next_event('turn.ended'))['outcome']}"] += 1
        await next_event("agent.stopped")
        await link.close()
    return counts + Counter(["agent starts"])


async def look_at(stage, process):
    file = stage.folder / f"{process.pid}.probe"
    process.send_signal(signal.SIGUSR1)
    with trio.fail_after(PATIENCE_SECONDS):
        while not file.exists():  # noqa: ASYNC110
            await trio.sleep(0.01)
    inside = json.loads(file.read_text())
    file.unlink()
    return {"MiB": process.memory_info().rss / 2**20, "files": process.num_fds(), **inside}


async def sample(stage, process, earlier):
    """Its figures at rest, which it may take a moment to reach.

    A connection takes time to close, and each loop of the link holds its last message until the
    next beat. Only a leak stays.
    """
    if not earlier:  # What lingered in the first sample would hide a leak of the same size.
        await trio.sleep(1.5 * BEAT_SECONDS)
        return await look_at(stage, process)
    deadline = trio.current_time() + SETTLING_SECONDS
    while True:
        look = await look_at(stage, process)
        if all(look[key] <= earlier[0][key] for key in COUNTED) or trio.current_time() > deadline:
            return look
        await trio.sleep(0.1)


async def soak(stage, starts):
    """Return the counts of what was done, and each process's figures after each quarter."""
    stage.env["PYTHONPATH"] += os.pathsep + str(HERE / "probe")
    stage.begin_act(0)
    await stage.spawn("daemon", grace=1)
    address = await stage.address()
    backend = psutil.Process(stage.process.pid)
    processes = {"backend": backend, "agentctl": backend.children()[0]}
    names = [f"s{number}" for number in range(SESSIONS)]
    async with trio.open_nursery() as nursery:
        link = await SocketLink(None).connect(nursery, address, None)
        for name in names:
            command, cwd = stage.agent_command(name, []), str(stage.folder / "work")
            await link.ask("session.create", name=name, command=command, cwd=cwd)
        await link.close()
    counts, figures = Counter(), {name: [] for name in processes}

    async def work(session, lives):
        for _ in lives:
            with trio.fail_after(PATIENCE_SECONDS):
                counts.update(await live_one_life(address, session))

    for quarter in range(4):
        lives = iter(range(quarter, starts, 4))
        async with trio.open_nursery() as nursery:
            for name in names:
                nursery.start_soon(work, name, lives)
        for name, process in processes.items():
            figures[name].append(await sample(stage, process, figures[name]))
    stage.process.terminate()
    await stage.exited()
    return counts, figures


def growth_past_limits(figures):
    """The first quarter is the warm-up, in which caches fill."""
    return [
        f"{name} {key} grew by {last[key] - first[key]:g}; the limit is {limit}"
        for name, (first, *_, last) in figures.items()
        for key, limit in LIMITS.items()
        if last[key] - first[key] > limit
    ]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.soak", description=__doc__)
    parser.add_argument("--starts", type=int, default=200, help="each has 10 turns; default: 200")
    with tempfile.TemporaryDirectory(prefix="soak-") as folder:
        stage = Stage(Path(folder).resolve(), {})
        try:
            counts, figures = trio.run(soak, stage, parser.parse_args().starts)
        finally:
            stage.close()
    print(", ".join(f"{count:,} {what}" for what, count in sorted(counts.items())), end="\n\n")
    print("| Process | Measure | After 25% | 50% | 75% | 100% |\n|---|---|--:|--:|--:|--:|")
    for name, quarters in figures.items():
        for key in LIMITS:
            cells = " | ".join(f"{round(quarter[key], 1):,}" for quarter in quarters)
            print(f"| {name} | {key} | {cells} |")
    leaks = growth_past_limits(figures)
    print("\n" + ("\n".join(leaks) or "Flat."))
    return 1 if leaks else 0


if __name__ == "__main__":
    sys.exit(main())
