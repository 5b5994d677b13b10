"""The command line, with a machine of the kind `command`."""

import json

import pytest

from kandev_trio.cli.render import describe
from kandev_trio.protocol import codec
from kandev_trio.protocol.info import SessionInfo
from tests.backend.machines import Far
from tests.harness import COMMAND, git, make_repository


async def serve(world, **table):
    far = Far(world, **table)
    with (world.home / "config.toml").open("a") as config:
        config.write(f"[agents.mine]\ncommand = {json.dumps(far.agent.command)}\n")
    await far.serve()
    return far


async def test_a_session_keeps_its_machine_and_its_folder_there(world):
    far = await serve(world)
    (far.user / "project").mkdir()
    there = ("--machine", "far", "--cwd", "~/project/")
    first = await world.cli("run", "-s", "s", "--agent", "mine", *there, "/env PWD")
    assert first.status == 0
    assert first.out.strip() == f"PWD={far.user}/project"
    assert "in ~/project on the machine far" in first.err
    assert "The agent runs on " in first.err
    for flags in (("-s", "s", *there), ("-c", *there), ("-s", "s")):
        again = await world.cli("run", *flags, "/say b")
        assert again.status == 0
        assert "~/project on the machine far" in again.err

    await world.cli("run", "-s", "here", "--agent", "demo", "/say c")
    for flags, status, words in (
        (("-s", "s", "--machine", "near"), 2, "runs on the machine far"),
        (("-s", "here", "--machine", "far"), 2, "runs on this machine"),
        (("-s", "s", "--machine", "far", "--cwd", "~/other"), 2, "works in "),
        (("-c", "--machine", "far"), 4, f"continue in {world.work} on the machine far"),
        (("--machine", "near"), 2, "unknown machine 'near'; known: far"),
        (("--machine", "far", "--worktree", "--cwd", "/no/such"), 2, "no such folder"),
        (("--machine", "far", "--agent", "demo", "--cwd", "/no/such"), 1, "with --worktree"),
    ):
        refused = await world.cli("run", *flags, "hello")
        assert refused.status == status, refused.err
        assert words in refused.err

    rows = [line.split() for line in (await world.cli("ls")).out.splitlines()]
    assert {"NAME": "MACHINE", "s": "far", "here": "-"}.items() <= {
        r[0]: r[3] for r in rows
    }.items()
    assert ["machine", "far"] in map(str.split, (await world.cli("show", "s")).out.splitlines())
    info = json.loads((await world.cli("show", "s", "--format", "json")).out)["session"]
    pending = codec.structure(info | {"waiting": True, "waiting_reason": "a\x1b\nb"}, SessionInfo)
    assert describe.attention(pending)[0] == "job: a\\x1b b"
    await far.finish()


@pytest.mark.linux("unshare")
async def test_machines_are_listed_checked_and_completed(world):
    far = await serve(world)
    assert (await world.cli("machines")).out.splitlines()[1].split()[:5] == [
        *("far", "command", "-", "0", "8")
    ]
    checked = await world.cli("machines", "--check", "far")
    assert checked.status == 0
    assert str(far.folder) in checked.out
    assert "Warning" not in checked.err
    assert ["agent", "mine", "installed:"] in [x.split()[:3] for x in checked.out.splitlines()]
    assert "Next: kandev-trio run --machine far --agent mine --cwd '~' hello" in checked.err

    completing = "_KANDEV_TRIO_COMPLETE=bash_complete", "COMP_CWORD=3"
    typed = "COMP_WORDS=kandev-trio run --machine f"
    assert (await world.spawn("env", *completing, typed, COMMAND).finished()).out == "plain,far\n"

    far.configure(command=["unshare", "-rpf", "--kill-child", "--mount-proc"])
    assert "far kills our processes" in (await world.cli("machines", "--check", "far")).err
    far.configure(command=["sh", "-c", r"printf 'no \033[2J way' >&2; exit 255"])
    failed = await world.cli("machines", "--check", "far")
    assert failed.status == 1
    assert "\x1b" not in failed.err
    assert "way" in failed.err
    assert (await world.cli("machines", "--check", "near")).status == 2
    world.configure()
    assert "No machines yet" in (await world.cli("machines")).err


async def test_a_broken_link_is_told_and_so_is_all_that_it_hides_or_leaves(world):
    make_repository(world.work)
    far = await serve(world)
    flags = ("-s", "s", "--agent", "mine", "--machine", "far", "--worktree")
    running = world.start("run", *flags, "/touch made\n/say a\n/hang")
    await running.prints("The agent runs on")
    await far.stores("message.chunk")
    far.cut()
    await running.prints("The link to far is down")
    assert "machine unreachable" in (await world.cli("ls")).out
    assert "the machine is not answering" in (await world.cli("show", "s")).out
    assert (await world.cli("machines")).out.splitlines()[1].split()[2:4] == ["down", "1"]
    far.mend()
    await running.prints("The link to far is back")
    assert "machine unreachable" not in (await world.cli("ls")).out
    await world.cli("reload")
    await far.stores("agent.attached", 2)
    far.cut()
    await far.stores("agent.detached", 3)
    await world.cli("cancel", "s")
    ended = await running.finished()
    assert ended.status == 130
    assert ended.err.count("is down") == 2
    assert ended.err.count("far is back") == 1
    assert "may work on until the lease ends" in (await world.cli("show", "s")).out
    for verb in ("diff", "merge"):
        assert "Warning: newer work on the machine far" in (await world.cli(verb, "s")).err
    assert "has not come back" in (await world.cli("rm", "s")).err
    removed = await world.cli("rm", "s", "--force")
    assert removed.status == 0
    assert "is left on the machine far" in removed.err
    far.mend()
    await world.cli("run", "--machine", "far", "--agent", "demo", "/say back")
    await far.finish(None)


async def test_a_daemon_on_demand_keeps_the_way_to_an_ssh_agent_but_no_key(world):
    Far(world, command=["sh", "-c", 'echo "[$SSH_AUTH_SOCK|$SOME_KEY]" >&2; exit 255'])
    typed = ("SSH_AUTH_SOCK=./none", "SOME_KEY=secret", COMMAND, "machines", "--check", "far")
    assert "[./none|]" in (await world.spawn("env", *typed).finished()).err
    await world.cli("shutdown")


async def test_show_gives_the_cause_of_a_retry_that_waits(world):
    far = await serve(world)
    far.cut()
    await far.create(retry_for=600)
    await far.act("session.prompt", prompt="/say a")
    await far.stores("retry.scheduled")
    shown = ""
    while "retry at" not in shown:  # For a moment, each retry runs.
        shown = (await world.cli("show", "s")).out
    assert "cannot reach the machine far: no route to far" in shown
    await far.act("session.cancel")
    await far.finish()


async def test_with_its_machine_off_work_is_merged_only_without_its_check(world):
    make_repository(world.work)
    far = await serve(world)
    flags = ("-s", "s", "--agent", "mine", "--machine", "far", "--worktree", "--until", "true")
    assert (await world.cli("run", *flags, "/touch made")).status == 0
    (world.work / "other").touch()  # The merged tree is then one that no check has seen.
    git(world.work, "add", "other")
    git(world.work, "commit", "-m", "Move on")
    far.cut()
    refused = await world.cli("merge", "s")
    assert refused.status == 2
    assert "--no-check" in refused.err
    assert not (world.work / "made").exists()
    assert (await world.cli("merge", "s", "--no-check")).status == 0
    assert (world.work / "made").exists()
