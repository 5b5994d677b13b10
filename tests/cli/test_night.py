"""Twelve tasks finish through a bad night with no command typed, and the two that cannot say so."""

import json
import sys
from collections import Counter
from pathlib import Path

import pytest
import trio

from tests.harness import assert_well_formed, ends, eventually, git, make_repository, of_type

JOBS = [f"job{number}" for number in range(12)]
SETTINGS = (
    *("--worktree", "--agent", "night", "--retry-for", "1h", "--max-cost", "5"),
    *("--allow", "edit(*.txt)", "--allow", "shell(git status)", "--deny", "shell(git push *)"),
)


@pytest.mark.timeout(300)
async def test_all_twelve_finish_and_one_merge_each_lands_them(world):
    make_repository(world.work)
    (provider := world.folder / "provider").mkdir()
    command = [
        sys.executable,
        "-IS",
        str(Path(__file__).with_name("night_agent.py")),
        str(provider),
    ]
    hook = ["sh", "-c", f"cat >> {world.folder}/told"]
    world.configure(
        f"notify_command = {json.dumps(hook)}\n[agents.night]\ncommand = {json.dumps(command)}"
    )

    async def queue(name):
        for file, flags in ((f"{name}a.txt", SETTINGS), (f"{name}b.txt", ())):
            check = f"grep right {file}"
            run = ("run", "-s", name, *flags, "--until", check, "--detach", f"Write {file}")
            at_cap_already = {7} if file == "costlyb.txt" else set()
            assert (await world.cli(*run)).status in {0, *at_cap_already}

    daemon = await world.serve("--resume-stopped")
    async with trio.open_nursery() as nursery:
        for name in JOBS[:6]:
            nursery.start_soon(queue, name)
    async with trio.open_nursery() as nursery:
        for name in (*JOBS[6:], "costly"):
            nursery.start_soon(queue, name)
    await eventually((provider / "hanging").exists)
    hopeless = ("--until", "grep never hopeless.txt", "--detach", "Write hopeless.txt")
    assert (await world.cli("run", "-s", "hopeless", *SETTINGS, *hopeless)).status == 0
    assert (await daemon.stop()).status == 0
    daemon = await world.serve("--resume-stopped")
    for name in (*JOBS, "hopeless", "costly"):
        await daemon.act("session.wait", session_id=name)

    sessions = (await world.cli("ls", "--format", "json")).json
    flagged = {each["name"]: each["attention"] for each in sessions if each["attention"]}
    assert flagged == {"hopeless": "check_failed", "costly": "budget"}
    assert (await world.cli("wait", "hopeless")).status == 6
    assert (await world.cli("wait", "costly")).status == 7
    reasons = {reason for _, reason in ends(world.stored())}
    assert reasons >= {"rate_limited", "quota_exceeded", "agent_exited", "backend_shutdown"}
    sent = Counter(file.read_text() for file in provider.glob("*.prompt"))
    assert {count for prompt, count in sent.items() if prompt.startswith("Write")} == {1}
    assert "Write costlyb.txt" not in sent
    assert not (provider / "pushed").exists()
    for name in JOBS:
        merged = await world.cli("merge", name)
        assert merged.status == 0
        assert "unfinished" not in merged.err
    landed = {file.name: file.read_text() for file in world.work.glob("*.txt")}
    assert landed == {f"{name}{part}.txt": "right\n" for name in JOBS for part in "ab"}
    assert git(world.work, "status", "--porcelain") == ""
    assert (
        "may be unfinished: check failed"
        in (await world.cli("merge", "hopeless", "--no-check")).err
    )
    assert (await world.cli("archive", *JOBS)).status == 0

    assert (await daemon.stop()).status == 0
    for name in (*JOBS, *flagged):
        assert_well_formed(world.stored(name))
    told = [json.loads(line) for line in (world.folder / "told").read_text().splitlines()]
    assert {each["outcome"] for each in of_type(told, "turn.ended")} == {"completed", "stopped"}
