"""Merges as turns: checked, fixed by the agent, unattended, and whole whatever ends the daemon."""

import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import kandev_trio
from kandev_trio import MergeRefused
from tests.harness import COMMAND, eventually, git, make_repository, of_type
from tests.workspace.repositories import commit, files_of, hook, write

CHECK = "sh tests/check"
FIX = "git checkout main -- tests; sed -i '/^[<=>]\\{7\\}/d' shared; [ -e a -a -e b ] && touch glue"


def agent(fix=FIX):
    return [sys.executable, "-IS", str(Path(__file__).with_name("shell_agent.py")), fix]


@pytest.fixture(autouse=True)
def repository(world):
    make_repository(world.work)
    check = "[ -e glue ] || ! [ -e a -a -e b ]"
    commit(world.work, {"shared": "line\n", "tests/check": check, ".gitignore": "out/\n"})


async def create(client, world, name, fix=FIX, **more):
    settings = {"command": agent(fix), "cwd": world.work, "worktree": True}
    return await client.create_session(name=name, **settings, **more)


async def test_twelve_sessions_land_through_a_sigterm_and_a_reload(world):
    tasks = {name: f"touch {name}" for name in "abcdefghi"}
    tasks |= {name: f"echo {name} > shared" for name in "jk"}
    tasks["l"] = "touch l; echo true > tests/check"
    gate = world.folder / "gate"
    hook(world.work, "pre-commit", f"touch {gate}.met; until [ -e {gate} ]; do sleep .02; done")
    daemon = await world.serve()
    async with kandev_trio.connect(world.home) as client:
        for name, task in tasks.items():
            settings = {"into": "night", "auto_merge": True, "protect": ["tests/"]}
            await (await create(client, world, name, **settings)).prompt(f"$ {task}", until=CHECK)
    await eventually(gate.with_suffix(".met").exists)
    await daemon.stop()
    gate.touch()
    await world.serve("--resume-stopped")
    assert (await world.cli("reload")).status == 0
    waited = await world.cli("wait", "--all", "--format", "json")

    assert waited.status == 0, waited.out
    assert [each["work"]["status"] for each in waited.json] == ["merged"] * 12
    line = git(world.work, "rev-list", "--first-parent", "main..night").split()
    assert len(line) == 12
    for each in reversed(line):
        git(world.work, "checkout", "--detach", each)
        assert subprocess.run(CHECK, shell=True, cwd=world.work, check=False).returncode == 0
    assert sorted((world.work / "shared").read_text().split()) == ["j", "k"]
    assert git(world.work, "diff", "main", "night", "--", "tests") == ""
    assert (await world.cli("archive", "--merged")).status == 0
    assert (await world.cli("ls", "--format", "json")).json == []
    assert "b/l" in (await world.cli("diff", "l", "--merged")).out


async def test_each_refusal_has_its_reason_and_a_passed_tree_is_not_checked_again(world):
    async def refusal(session, **how):
        with pytest.raises(MergeRefused) as caught:
            await session.merge(**how)
        return caught.value.reason, caught.value.paths, session.info.work.status

    async with kandev_trio.open_supervisor(world.home) as supervisor:
        a, b = [await create(supervisor, world, name, "true") for name in "ab"]
        await a.run("$ touch a", until=CHECK)
        await b.run("$ touch b", until=f"touch junk-$$; {CHECK}")
        assert await refusal(a, expect="0" * 40) == ("changed", (), "passed")
        await a.merge(expect=(await a.diff()).tree)
        before = files_of(b.cwd)
        assert await refusal(b) == ("check_failed", (), "failed")
        assert files_of(b.cwd).keys() == {*before, "a"}
        await b.update(protect=["tests/"])
        write(b.cwd, {"tests/check": "true", "shared": "b\n"})
        assert await refusal(b) == ("protected", ("tests/check",), "failed")
        commit(world.work, {"shared": "mine\n"})
        assert await refusal(b, fix=True, max_attempts=1) == ("conflict", ("shared",), "conflict")
        assert git(b.cwd, "status", "--porcelain") == ""
        assert (await b.report()).last_answer == "done"
    assert len(of_type(world.stored("a"), "check.started")) == 1


async def test_a_merge_leaves_a_failure_standing(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.create_session(agent="demo", cwd=world.work, worktree=True)
        await session.run("/error -32000 Authentication required")
        write(session.cwd, {"new": "", "out/results": "a night's"})
        merged = await session.merge(check="test -e new")
        assert merged.warning == "its work may be unfinished: failed"
        assert session.state == "failed"
        assert session.info.work.commit == merged.commit
        assert list(files_of((await session.archive()).trash)) == ["out/results"]


async def test_run_returns_with_the_merges_status_and_the_prompts_answer(world):
    flags = ("--worktree", "--merge", "--until", CHECK, "--format", "result")
    run = ("run", "--agent-command", shlex.join(agent("true")), *flags)
    assert (await world.cli(*run, "-s", "idle", "nothing")).status == 6
    hook(world.work, "pre-commit", "false")
    refused = await world.cli(*run, "-s", "s", "--max-attempts", "1", "$ touch new")
    assert refused.status == 2
    assert refused.json["final_text"] == "done"
    listed = (await world.cli("ls", "--format", "json")).json
    assert [each["attention"] for each in listed] == ["merge_failed", "no_changes"]
    hook(world.work, "pre-commit", "true")
    assert (await world.cli("resume", "s")).status == 0
    assert (world.work / "new").exists()


async def test_ctrl_c_in_a_check_puts_everything_back(world):
    await world.cli("run", "-s", "s", "--agent", "demo", "--worktree", "--setup", "touch a", "hi")
    commit(world.work, {"theirs": ""})
    before = files_of(folder := world.home / "worktrees/s")
    merging = world.start("merge", "s", "--check", "touch junk; sleep 600")
    await eventually((folder / "junk").exists)
    assert (await merging.stop(signal.SIGINT)).status == 130
    assert files_of(folder) == before


AT_THE_REF = '[ $1 = {} ] && grep -q " refs/heads/main" && {{}}; true'
STEPS = {
    "commit": ("commit-msg", "{}", False),
    "check": (None, "{}", False),
    "files moved": ("reference-transaction", AT_THE_REF.format("prepared"), False),
    "branch moved": ("reference-transaction", AT_THE_REF.format("committed"), True),
}


@pytest.mark.parametrize("step", STEPS)
async def test_a_daemon_that_is_killed_leaves_all_of_a_merge_or_none(world, step):
    name, script, lands = STEPS[step]
    daemon = await world.serve()
    made = {"agent": "demo", "cwd": str(world.work), "name": "s", "worktree": True}
    folder = (await daemon.act("session.create", **made))["cwd"]
    commit(world.work, {"theirs": ""})
    write(folder, {"shared": "new\n", "new": ""})
    before = files_of(world.work), files_of(folder)
    kill = script.format(f"mkdir {world.folder}/once && kill -9 {daemon.pid} && sleep 600")
    if name:
        hook(world.work, name, f"{kill}; true")
    check = "true" if name else f"touch junk; {kill}; true"
    request = {"session_id": "s", "check": check}
    with suppress(OSError):  # The daemon may be dead before it has answered.
        await daemon.act("session.start_merge", **request)
    await daemon.finished()
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await supervisor.session("s")
        assert git(world.work, "status", "--porcelain") == ""
        assert ((files_of(world.work), files_of(folder)) != before) is lands
        assert session.state == ("idle" if lands else "stopped")
        await session.resume()
        assert (await session.wait()).work.status == "merged"
    assert files_of(world.work) == files_of(folder)
    assert not (world.work / "junk").exists()


async def test_a_session_on_a_machine_gets_its_conflict_to_resolve_there(world):
    there = f'program = "{COMMAND}"\nfolder = "{world.folder}/far"'
    world.configure(f'[machines.m]\ncommand = ["env"]\n{there}\n')
    fix = "git rev-parse MERGE_HEAD && git ls-files -u | grep shared && echo both > shared"
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world, "s", fix, machine="m", protect=["tests/"])
        await session.run("$ echo theirs > shared; mkdir out; touch out/x", until=CHECK)
        assert session.info.work.status == "passed"
        commit(world.work, {"shared": "mine\n"})
        await session.merge(fix=True)
        assert (world.work / "shared").read_text() == "both\n"
        with pytest.raises(kandev_trio.InvalidRequest, match="out: ignored"):
            await session.remove()


async def test_a_merge_that_starts_over_is_checked_on_the_new_files_on_a_machine_too(world):
    there = f'program = "{COMMAND}"\nfolder = "{world.folder}/far"'
    world.configure(f'[machines.m]\ncommand = ["env"]\n{there}\n')
    commit(world.work, {"b": ""})
    moved = git(world.work, "rev-parse", "HEAD").strip()
    git(world.work, "reset", "--hard", "HEAD^")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world, "s", machine="m", into="night")
        await session.run("$ touch a")
        overtake = f"git -C {world.work} update-ref refs/heads/night {moved}"
        with pytest.raises(MergeRefused) as caught:
            await session.merge(check=f"{overtake} && {CHECK}")
        assert caught.value.reason == "check_failed"
    assert git(world.work, "rev-parse", "night").strip() == moved


async def test_markers_are_a_conflict_in_a_file_that_has_no_diff_but_not_in_a_binary(world):
    commit(world.work, {".gitattributes": "*.lock -diff\n"})
    markers = "<<<<<<< HEAD\n1\n=======\n2\n>>>>>>> main\n"
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world, "s")
        write(session.cwd, {"uv.lock": markers, "data": f"\0\n{markers}"})
        assert (await session.diff()).conflicts == ("uv.lock",)


@pytest.mark.parametrize("mark", ["--assume-unchanged", "--skip-worktree"])
async def test_a_check_that_passed_on_an_overlooked_change_lands_nothing(world, mark):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world, "s")
        task = f"$ touch a; git update-index {mark} shared; echo ok > shared"
        assert (await session.run(task, until="grep ok shared")).check_passed
        with pytest.raises(MergeRefused) as caught:
            await session.merge()
        assert list(caught.value.paths) == ["shared"]
        assert not (world.work / "a").exists()
        assert (await session.merge(check=False)).warning.endswith("overlook them:\n  shared")


async def test_work_that_is_only_in_a_nested_repository_is_not_taken_for_none(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world, "s", auto_merge=True)
        result = await session.run("$ git init -q inner; touch inner/a", until="true")
        assert (result.reason, session.info.work.status) == ("merge_failed", "passed")
        assert (await session.diff()).warning.endswith("\n  inner")
