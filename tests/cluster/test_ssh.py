"""A host that a real `ssh` reaches."""

import shutil
import subprocess
import time

import pytest
import trio

from kandev_trio.protocol import link
from tests.backend.machines import DONE
from tests.cluster import lab
from tests.cluster.lab import AWKWARD, BOX1, BOX2, LAB, SHARED, Box, patiently, toml_table
from tests.harness import COMMAND, ROOT, ends, eventually, git, make_repository, of_type, said

pytestmark = pytest.mark.cluster

LOST = ("failed", "machine_lost")


def configure_ssh(text):
    (folder := SHARED / "home/.ssh").mkdir(exist_ok=True)
    (folder / "config").write_text(text)


async def test_a_worktree_task_with_nothing_shared_is_merged_with_the_host_off(world, ssh):
    make_repository(world.work)
    await ssh.serve()
    await ssh.create(worktree=True, setup="hostname >set-up")
    ended = await ssh.run("/touch made", until=f"test -e made && ! test -e {world.work}")
    assert ended["turn"]["check_passed"]
    assert of_type(world.stored(), "agent.started")[0]["host"] == "box1"
    await BOX1.kill()
    assert [each["path"] for each in (await ssh.act("session.diff"))["files"]] == ["made", "set-up"]
    await ssh.act("session.merge")
    assert git(world.work, "show", "main:set-up") == "box1"
    await BOX1.boot()
    assert await ssh.act("session.remove") == {"losses": [], "left": None, "trash": None}
    assert list(ssh.folder.glob("worktrees/*")) == []
    await ssh.finish(None)


@pytest.mark.parametrize("way", ["ssh", "slurm"])
async def test_a_cut_cable_costs_nothing_within_the_lease(request, way):
    far = request.getfixturevalue(way)
    await far.begin("/repeat 2000 /say {n},")
    box = Box((await far.stores("agent.started"))["host"])
    box.cut()
    far.gate.touch()
    await far.stores("agent.detached")
    box.mend()
    events = await far.finish()
    assert (ends(events), len(of_type(events, "agent.started"))) == ([DONE], 1)
    assert said(events) == "a" + "".join(f"{n}," for n in range(2000))


async def test_past_the_lease_the_agent_ends_and_its_work_is_not_lost(world, ssh):
    make_repository(world.work)
    ssh.configure(keep_turns=5)
    await ssh.begin("/touch made", "/hang", worktree=True)
    BOX1.cut()
    ssh.gate.touch()
    assert (await ssh.stores("turn.ended"))["reason"] == "machine_lost"
    await patiently(lambda: not ssh.agents())
    BOX1.mend()
    assert [each["path"] for each in (await ssh.act("session.diff"))["files"]] == ["made"]
    assert ends(await ssh.finish()) == [LOST]


async def test_a_dead_host_fails_its_own_turns_only_and_they_are_retried(world, ssh):
    ssh.configure(
        toml_table("other", {"ssh": "box1", "program": COMMAND}), ssh="box2", keep_turns=5
    )
    await ssh.begin(retry_for=120)
    options = {"cwd": "/", "agent": "demo", "machine": "other"}
    await ssh.daemon.act("session.create", name="spared", **options)
    await ssh.act("session.prompt", "spared", prompt="/say a\n/hang")
    await eventually(lambda: said(world.stored("spared")))
    await BOX2.kill()
    assert (await ssh.stores("turn.ended"))["reason"] == "machine_lost"
    assert (await ssh.daemon.act("system.status"))["runtime"]["status"] == "available"
    await BOX2.boot()
    await ssh.stores("agent.started", 2)
    assert len(ssh.agents()) == 1
    await ssh.act("session.wait")
    await ssh.act("session.cancel", "spared")
    await ssh.act("session.wait", "spared")
    await ssh.act("session.remove", "spared")
    assert ends(await ssh.finish(hosts=2))[-1] == DONE


async def test_a_shutdown_does_not_wait_for_a_cut_cable_and_the_stop_is_owed(world, ssh):
    await ssh.begin(flags=["--grace", "100"])
    BOX1.cut()
    began = time.monotonic()
    assert (await ssh.daemon.stop()).status == 0
    assert time.monotonic() - began < 14  # Sooner than even `ssh` would give up.
    assert (world.processes(), len(ssh.agents())) == ([], 1)
    BOX1.mend()
    await ssh.serve()
    await patiently(lambda: not ssh.agents())
    # What the agent said in the cut waits there until the machine is next used.
    await ssh.act("session.prompt", prompt="/say b")
    assert ends(await ssh.finish()) == [("stopped", "backend_shutdown"), DONE]


async def test_faults_of_the_set_up_are_told_plainly_and_at_once(world, ssh):
    configure_ssh(
        "LogLevel QUIET\n"
        "Host stranger\n HostName box1\n HostKeyAlias stranger\n"
        "Host password\n HostName box1\n PreferredAuthentications password\n"
    )
    newer = ssh.shared / "newer/kandev_trio"
    shutil.copytree(ROOT / "kandev_trio", newer)
    with (newer / "protocol/link.py").open("a") as file:
        file.write("VERSION = 999\n")
    cases = [
        ({"ssh": "box3"}, "Could not resolve hostname box3"),
        ({"ssh": "stranger"}, "Host key verification failed"),
        ({"ssh": "password"}, "Permission denied"),
        ({"program": "no-trio"}, "no-trio was not found there"),
        (
            {"program": ["env", f"PYTHONPATH={newer.parent}", COMMAND]},
            f"link version 999, and {lab.run(COMMAND, '--version').split()[-1]} "
            f"here speaks version {link.VERSION}",
        ),
    ]
    await ssh.serve()
    for number, (table, words) in enumerate(cases):
        ssh.configure(**table)
        with trio.fail_after(15):
            # Only a name that does not resolve may pass by itself.
            retry_for = 0 if "resolve" in words else 600
            code, message = await ssh.failure(f"s{number}", retry_for=retry_for)
        assert (code, words in message) == ("machine_unreachable", True), message
    assert "stranger" not in (LAB / "known_hosts").read_text()
    ssh.configure()
    assert "no such folder" in (await ssh.failure("s", cwd=str(world.work)))[1]
    assert "no-agent" in (await ssh.failure("lacks", command=["no-agent"]))[1]
    await ssh.finish()


async def test_the_login_path_is_used_and_keys_are_forwarded_only_if_asked(world, ssh):
    configure_ssh("ForwardAgent yes\n")
    (BOX1.home / ".profile").write_text("PATH=$HOME/bin:$PATH")
    (BOX1.home / "bin").mkdir()
    (BOX1.home / "bin/my-agent").symlink_to(shutil.which("env"))
    keys = {"SSH_AUTH_SOCK": str(world.folder / "keys")}
    with subprocess.Popen(["ssh-agent", "-D", "-a", keys["SSH_AUTH_SOCK"]]) as agent:
        try:
            ssh.daemon = await world.serve(env=keys)
            await ssh.create("plain", command=["my-agent", *ssh.agent.command])
            assert (await ssh.run("/env SSH_AUTH_SOCK", "plain"))["text"] == "SSH_AUTH_SOCK=None\n"
            ssh.configure(forward_agent=True)
            await ssh.create()
            await ssh.run("/say a")
            for relay in ssh.processes("kandev_trio.agentctl.relay"):
                relay.kill()  # The forwarded socket ends with its connection.
            await ssh.stores("agent.attached")
            ended = await ssh.run("/say b", until="ssh-add -l | grep 'no identities'")
            assert ended["turn"]["check_passed"]
            await ssh.finish(hosts=2)
        finally:
            agent.kill()


async def test_a_banner_and_settings_meant_for_log_ins_do_no_harm(ssh):
    configure_ssh("RequestTTY force\nRemoteCommand tmux attach\nControlMaster auto\n")
    (BOX1.home / ".bashrc").write_text("printf 'Welcome {\\377}'; echo Mind >&2; export GREETED=1")
    await ssh.serve()
    report = await ssh.daemon.act("machine.check", machine="far")
    assert (report["error"], report["outlives_logout"]) == (None, True)
    await ssh.create()
    assert (await ssh.run("/env GREETED"))["text"] == "GREETED=1\n"
    await ssh.finish()


@pytest.mark.parametrize("way", ["ssh", "slurm"])
async def test_awkward_names_stay_text(world, request, way):
    far = request.getfixturevalue(way)
    (folder := far.shared / AWKWARD).mkdir()
    (program := folder / AWKWARD).symlink_to(COMMAND)
    (repository := world.work / AWKWARD).mkdir()
    make_repository(repository)
    far.configure(program=str(program), folder=str(folder), pass_env=["WORDS"])
    await far.serve()
    await far.create(worktree=True, cwd=str(repository), env={"WORDS": AWKWARD})
    ended = await far.run(f"/env WORDS\n/touch {AWKWARD}")
    assert ended["text"] == f"WORDS={AWKWARD}\n"
    assert ended["session"]["cwd"].startswith(f"{folder}/worktrees/")
    await far.act("session.merge")
    assert (repository / AWKWARD).exists()
    assert not [*LAB.rglob("pwned")] and not await trio.Path("/pwned").exists()
    await far.finish()
