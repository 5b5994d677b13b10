"""`reload`: the daemon's process takes up the installed code, or refuses and runs on."""

import json
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import trio

import kandev_trio
from tests.cli.keeping import assert_all_stopped, begin_turn, close_code, finish_turn
from tests.harness import COMMAND, ROOT, Api, eventually, git, is_alive, make_repository

RELOAD = "/api/v1/actions/system.reload"


class Installed:
    """A copy of the package, which a daemon that is given `env` runs."""

    def __init__(self, folder):
        self.package = shutil.copytree(ROOT / "kandev_trio", folder / "site" / "kandev_trio")
        self.env = {"PYTHONPATH": str(folder / "site")}

    def append(self, file, code):
        with (self.package / file).open("a") as source:
            source.write(f"\n{code}\n")

    def restore(self, file):
        shutil.copy(ROOT / "kandev_trio" / file, self.package / file)

    def gate(self, word):
        """Hold up each start of a program with this word in its command, until `go` exists."""
        reached, go = self.package.with_name("reached"), self.package.with_name("go")
        self.append(
            "__init__.py",
            f"import os, sys, time\n"
            f"if any({word!r} in each for each in sys.orig_argv):\n"
            f"    open({str(reached)!r}, 'w').close()\n"
            f"    while not os.path.exists({str(go)!r}): time.sleep(0.01)",
        )
        return reached, go


@pytest.fixture
def installed(world):
    return Installed(world.folder)


async def boot_id(daemon):
    return (await daemon.act("system.status"))["boot_id"]


async def test_new_code_and_settings_run_in_the_same_process_and_stop_no_turn(world, installed):
    daemon = await world.serve("--log-format", "json", env=installed.env)
    agent = await begin_turn(world, env={"CLIENTS_KEY": "s3cret-of-the-client"})
    before, address = await boot_id(daemon), (world.home / "daemon.json").stat()
    ticket = (await daemon.act("console.open"))["url"].partition("#ticket=")[2]
    installed.append("version.py", 'VERSION = "99.0"')
    installed.append("cli/daemon/options.py", "    added_later: int = 7")
    world.configure(added=world.agent())

    reloaded = await world.cli("reload", "--format", "json")

    assert reloaded.status == 0
    assert is_alive(agent)
    assert reloaded.json["version"] == "99.0"
    assert reloaded.json["pid"] == daemon.pid
    assert before != reloaded.json["boot_id"] == await boot_id(daemon)
    assert os.path.samestat(address, (world.home / "daemon.json").stat())
    assert "added" in [each["name"] for each in (await daemon.act("agent.list"))["agents"]]
    bearer = {"Authorization": f"Bearer {ticket}"}
    signed_in = await daemon.http("POST", "/api/v1/console/credential", headers=bearer)
    assert signed_in == (200, {"token": daemon.token})

    installed.restore("cli/daemon/options.py")  # And back, to code that lacks that field.
    again = await world.cli("reload")
    assert again.status == 0
    assert "is installed elsewhere" in again.err
    installed.restore("version.py")
    assert (await world.cli("reload")).status == 0
    await finish_turn(world, gaps=3)
    await daemon.act("session.stop_agent", session_id="a")
    await daemon.act("session.prompt", session_id="a", prompt="/exit 0")
    await daemon.act("session.wait", session_id="a")
    started = [each for each in world.stored("a") if each["type"] == "agent.started"]
    assert [each["environment"] for each in started] == ["client", "client"]
    files = (each for each in world.home.rglob("*") if each.is_file())
    assert not [each for each in files if b"s3cret-of-the-client" in each.read_bytes()]
    assert (await daemon.stop()).status == 0
    assert not (world.home / "daemon.json").exists()
    assert {json.loads(line)["level"] for line in daemon.log.splitlines()} <= {"INFO", "WARNING"}


async def test_each_refusal_leaves_the_daemon_as_it_was(world, installed):
    daemon = await world.serve(env=installed.env)
    agent = await begin_turn(world)
    before = await boot_id(daemon)

    async def assert_refused(why):
        status, body = await daemon.http("POST", RELOAD)
        assert status == 400
        assert why in body["message"]
        assert await boot_id(daemon) == before

    async with daemon.ws() as socket:
        for file, code, why in (
            ("backend/boot.py", "def (", "cannot start: SyntaxError"),
            ("gateway/routes.py", "import not_installed", "No module named 'not_installed'"),
            ("agentctl/handler.py", "raise SystemExit(3)", "exited with status 3"),
            ("agentctl/__main__.py", "def (", "cannot start: SyntaxError"),
            ("protocol/link.py", "VERSION = 9999", "the installed code version 9999"),
            ("storage/formats.py", "FORMAT_VERSION = 1", "newer than this kandev-trio"),
        ):
            installed.append(file, code)
            await assert_refused(why)
            installed.restore(file)
        world.configure("no_such_setting = 1")
        refused = await world.cli("reload")
        assert refused.status == 2
        assert "not reloading" in refused.err
        assert "no_such_setting" in refused.err
        assert (await socket.ask("system.status"))["payload"]["boot_id"] == before
    assert not list(world.home.glob("runtimes/*"))
    assert is_alive(agent)
    await daemon.stop(signal.SIGKILL)
    await eventually(lambda: not world.processes())  # agentctl outlasts its agent by a moment.


async def test_status_does_not_promise_turns_whose_token_died_in_a_reload(world, installed):
    daemon = await world.serve(env=installed.env)
    await begin_turn(world)
    reached, _ = installed.gate("--inherit")
    await daemon.act("system.reload")
    await eventually(reached.exists)
    await daemon.stop(signal.SIGKILL)
    gap = await world.cli("status")
    assert gap.status == 69
    assert "1 turn is kept, but no daemon can pick it up" in gap.err
    assert "kept have been stopped" in (await world.cli("shutdown")).err
    assert not world.processes()


async def test_a_new_agentctl_that_cannot_start_stops_no_turn(world, installed):
    daemon = await world.serve("--keep-turns", "2m", env=installed.env)
    agent = await begin_turn(world)
    installed.append("runtime/child.py", 'COMMAND = (sys.executable, "-c", "exit(3)")')

    await daemon.act("system.reload")

    assert "agentctl could not start" in (await daemon.finished()).err
    assert is_alive(agent)
    await world.serve()
    await finish_turn(world, gaps=1)


async def test_it_is_unsupported_where_restart_is(world):
    assert (await world.cli("reload")).status == 69
    daemon = await world.serve("--restart", "never")
    assert (await daemon.http("POST", RELOAD))[0] == 501
    await daemon.stop()
    async with kandev_trio.open_supervisor(home=world.home, serve_port=0):
        refused = await world.cli("reload")
    assert refused.status == 1
    assert "embedded" in refused.err
    no_reload = await world.cli("serve", "--inherit", 99)
    assert no_reload.status == 2
    assert "descriptor 99" in no_reload.err


async def test_nobody_is_refused_and_waits_are_sent_on(world):
    daemon = await world.serve()
    await begin_turn(world)
    before, seen = await boot_id(daemon), set()

    async def keep_asking():
        while len(seen) < 2:
            seen.add(await boot_id(daemon))

    async def wait_over_http():
        answer = await daemon.http("POST", "/api/v1/actions/session.wait", {"session_id": "a"})
        assert answer[0] == 503
        assert "ask again" in answer[1]["message"]

    async def reload():
        assert await daemon.act("system.reload") == {"replaces": before}
        assert await boot_id(daemon) != before

    async with trio.open_nursery() as nursery, daemon.ws() as socket:
        wait = {"action": "session.wait", "payload": {"session_id": "a"}}
        await socket.raw.send_message(json.dumps(wait))
        for client in (keep_asking, keep_asking, wait_over_http, reload, reload):
            nursery.start_soon(client)
        assert await close_code(socket) == 1012
    await finish_turn(world, gaps=1)


async def test_a_merge_starts_over_after_it(world):
    make_repository(world.work)
    daemon = await world.serve()
    await world.cli("run", "-s", "w", "--worktree", "--agent", "demo", "/say done")
    folder = (await daemon.act("session.get", session_id="w"))["cwd"]
    await trio.Path(folder, "new.txt").write_text("new")
    reached, go = world.folder / "reached", world.folder / "go"
    hook = world.work / ".git/hooks/pre-commit"
    hook.write_text(f"#!/bin/sh\ntouch {reached}\nuntil [ -e {go} ]; do sleep 0.02; done\n")
    hook.chmod(0o755)
    git(world.work, "config", "user.name", "Test")
    git(world.work, "config", "user.email", "test@example.com")
    before, merging = await boot_id(daemon), world.start("merge", "w")
    await eventually(reached.exists)
    assert (await world.cli("reload")).status == 0
    go.touch()
    assert (await merging.finished()).status == 0
    assert (world.work / "new.txt").exists()
    assert await boot_id(daemon) != before


@pytest.mark.parametrize("when", ["daemon.trial", "--inherit"])
async def test_sigterm_during_it_is_an_ordinary_shutdown(world, installed, when):
    daemon = await world.serve(env=installed.env)
    await begin_turn(world)
    reached, go = installed.gate(when)
    reloading = world.start("reload")
    await eventually(reached.exists)
    daemon.running.process.terminate()
    if when == "--inherit":
        go.touch()
    assert (await daemon.finished()).status == 0
    assert (await reloading.finished()).status == 69
    await assert_all_stopped(world)


async def test_sigterm_during_the_exec_keeps_the_turns_if_it_would_have(world, installed):
    daemon = await world.serve("--keep-turns", "1m", env=installed.env)
    await begin_turn(world)
    reached, go = installed.gate("--inherit")
    await daemon.act("system.reload")
    await eventually(reached.exists)
    daemon.running.process.terminate()
    go.touch()
    assert (await daemon.finished()).status == 0
    assert "1 turn is kept" in (await world.cli("status")).err
    await world.cli("shutdown")
    await assert_all_stopped(world)


async def test_a_restart_calls_it_off_and_settings_spoilt_too_late_do_no_harm(world, installed):
    daemon = await world.serve(env=installed.env)
    reached, go = installed.gate("daemon.trial")
    reloading = world.start("reload")
    await eventually(reached.exists)
    assert (await world.cli("restart")).status == 0
    assert (await reloading.finished()).status == 69

    installed.restore("__init__.py")
    reached.unlink()
    installed.gate("--inherit")
    reloading = world.start("reload")
    await eventually(reached.exists)
    world.configure("not toml")
    go.touch()
    assert (await reloading.finished()).status == 0
    assert (await daemon.act("system.status"))["pid"] == daemon.pid


@pytest.mark.linux("/proc")
async def test_a_daemon_on_demand_stays_one_and_gathers_no_descriptors_or_zombies(world):
    await begin_turn(world)
    process = psutil.Process(Api(world.home).pid)
    for _ in range(2):
        assert (await world.cli("reload")).status == 0
    await finish_turn(world, gaps=2)
    await Api(world.home).act("session.stop_agent", session_id="a")
    await eventually(lambda: len(process.children()) == 1)
    for each in (process, *process.children()):
        held = [str(fd.resolve()) for fd in Path(f"/proc/{each.pid}/fd").iterdir()]
        assert not [name for name in held if "memfd" in name]
        assert held.count(str(world.home / "lock")) == (each is process)
    assert (world.home / "daemon.log").read_text().count("serving") == 3
    taken_over = await world.serve()
    assert taken_over.pid == taken_over.running.pid


async def test_it_works_below_the_init_of_a_container(world):
    unshare = ("unshare", "--map-root-user", "--pid", "--fork", "--mount-proc")
    if (await world.spawn("env", *unshare, "true").finished()).status:
        pytest.skip("no PID namespace can be made here")
    container = world.spawn(*unshare, "--kill-child", COMMAND, "serve")
    await container.prints("serving")
    await begin_turn(world)
    assert (await world.cli("reload")).status == 0
    await finish_turn(world, gaps=1)
    (init,) = psutil.Process(container.pid).children()
    init.terminate()
    assert (await container.finished()).status == 0
