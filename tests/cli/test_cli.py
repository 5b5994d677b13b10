"""The command line, in a pipe: what it prints, and its exit statuses."""

import shlex
import signal
import socket
import sys

import pytest

from kandev_trio.cli import main
from kandev_trio.gateway.endpoint import SAME_USER
from tests.harness import COMMAND, Api, ends, eventually


async def test_several_first_runs_share_one_daemon_which_keeps_none_of_their_keys(world):
    world.configure(env=world.agent())
    runs = [
        world.start("run", "--agent", "env", "/env MY_KEY", env={"MY_KEY": f"k{number}"})
        for number in range(3)
    ]
    for number, run in enumerate(runs):
        result = await run.finished()
        assert result.status == 0
        assert result.out == f"MY_KEY=k{number}\n"
        assert result.err.startswith("session env-")
    (daemon,) = (each for each in world.processes() if "serve" in each.cmdline())
    assert daemon.pid == Api(world.home).pid
    assert "MY_KEY" not in daemon.environ()
    assert b"MY_KEY=k" not in (world.home / "daemon.log").read_bytes()

    assert (await world.cli("shutdown")).status == 0
    assert world.processes() == []
    assert [(await world.cli(verb)).status for verb in ("status", "shutdown")] == [69, 0]


async def test_each_way_that_a_turn_ends_has_its_exit_status(world):
    await world.serve()
    expected = {
        ("/error -1 broken",): (1, "broken"),
        ("/hang", "--timeout", "0.05"): (3, "timed out"),
        ("/end refusal",): (5, "refusal"),
        ("/end cancelled",): (5, "by the agent"),
        ("/ask rm", "--permissions", "deny"): (5, "every permission was denied"),
    }
    runs = {arguments: world.start("run", "--agent", "demo", *arguments) for arguments in expected}
    for arguments, (status, words) in expected.items():
        result = await runs[arguments].finished()
        assert result.status == status, result.err
        assert words in result.err


async def test_the_three_formats_and_continuing_a_session(world):
    await world.serve()
    script = b"\xef\xbb\xbf/say caf\xc3\xa9 \x1b[2J\r\n/ask make\r\n"
    text = await world.cli(
        "run", "-s", "a", "--agent", "demo", "--permissions", "allow", "-", stdin=script
    )
    assert text.out == "café \\x1b[2J\n✓ $ make\n\npermission: allow\n"
    quiet = await world.cli("run", "-c", "/ask make", "--format", "quiet")
    assert quiet.out == "permission: allow\n"
    assert quiet.err == ""
    lines = (await world.cli("run", "-s", "a", "/say hi", "--format", "json")).events
    stored = world.stored("a")
    assert lines == [event for event in stored if event["turn_id"] == lines[0]["turn_id"]]
    assert lines[0]["type"] == "turn.queued"
    assert lines[-1]["type"] == "turn.ended"
    assert (await world.cli("logs", "a", "--after", 3, "--format", "json")).events == stored[3:]
    (listed,) = (await world.cli("ls", "--format", "json")).json
    assert listed["name"] == "a"
    assert listed["state"] == "idle"
    assert listed["cwd"] == str(world.work)


async def test_sigterm_in_mid_turn_is_stopped_and_resume_prints_every_turn(world):
    daemon = await world.serve()
    run = world.start("run", "-s", "a", "--agent", "demo", "/count 1000")
    await run.prints("2 ")
    assert (await world.cli("run", "-s", "a", "--detach", "/say second")).status == 0
    await daemon.stop()
    stopped = await run.finished()
    assert stopped.status == 75
    assert "kandev-trio resume a" in stopped.err

    assert (await world.cli("wait", "a")).status == 75
    resumed = await world.cli("resume", "a", "--format", "json")
    assert resumed.status == 0
    assert ends(resumed.events) == [("completed", "end_turn")] * 2
    again = await world.cli("resume", "a")
    assert again.status == 0
    assert "nothing to resume" in again.err


async def test_ctrl_c_cancels_the_turn_but_a_closed_terminal_or_pipe_leaves_it_running(world):
    daemon = await world.serve()
    interrupted, hung_up = (
        world.start("run", "-s", name, "--agent", "demo", "/count 1000") for name in "ab"
    )
    piped = world.spawn("sh", "-c", f"{COMMAND} run -s c --agent demo '/count 1000' | head -c 1")
    for run in (interrupted, hung_up):
        await run.prints("1 ")
    assert (await interrupted.stop(signal.SIGINT)).status == 130
    await hung_up.stop(signal.SIGHUP)
    assert "Traceback" not in (await piped.finished()).err
    states = {
        each["name"]: each["state"] for each in (await daemon.act("session.list"))["sessions"]
    }
    assert states == {"a": "idle", "b": "running", "c": "running"}

    assert (await world.cli("cancel", "b")).status == 0
    assert (await world.cli("wait", "b")).status == 130


async def test_approve_and_deny_from_another_shell(world):
    await world.serve()
    run = world.start("run", "-s", "a", "--agent", "demo", "/ask make one\n/ask make two")
    await run.prints("kandev-trio approve a p_")
    assert "needs approval" in (await world.cli("ls")).out
    wrong = await world.cli("approve", "a", "p_other")
    assert wrong.status == 2
    assert "$ make one" in wrong.err
    await world.cli("approve", "a", "--always")
    await run.prints("$ make two")
    await world.cli("deny", "a")
    result = await run.finished()
    assert result.status == 0
    assert "permission: always" in result.out
    assert "permission: reject" in result.out


async def test_a_lost_connection_is_69(world):
    daemon = await world.serve()
    run = world.start("run", "--agent", "demo", "/count 1000")
    await run.prints("1 ")
    await daemon.stop(signal.SIGKILL)
    result = await run.finished()
    assert result.status == 69
    assert "To continue: kandev-trio resume" in result.err
    await eventually(lambda: not world.processes())


async def test_standalone_denies_what_nobody_can_answer_and_takes_a_signal_as_shutdown(world):
    world.configure(mine=world.agent())
    flags = ("--standalone", "--home", world.home, "--agent", "mine")
    run = world.start("run", *flags, "/ask rm\n/spawn setsid\n/hang")
    await run.prints("pid=")
    held = await world.cli("ls")
    assert held.status == 69
    assert f"pid {run.pid}" in held.err
    result = await run.stop(signal.SIGINT)
    assert result.status == 75
    assert "--permissions" in result.err
    assert "permission: reject" in result.out
    _, *advised = shlex.split(result.err.partition("To continue: ")[2])
    resumed = await world.cli(*advised, "--standalone", env={"KANDEV_TRIO_HOME": "elsewhere"})
    assert resumed.status == 0
    assert world.processes() == []


async def test_bad_usage_that_needs_no_daemon_starts_none(world):
    (world.work / "mcp.json").write_text('{\n"mcpServers": {,}}')
    for arguments, cause in (
        ((" ",), "the prompt is empty"),
        (("fix", "it"), "in quotes: 'fix it'"),
        (("x", "--cwd", "gone"), "no such folder: gone"),
        (("x", "-s", "a", "-c"), "-s and -c"),
        (("x", "--agent-command", "'open"), "no closing quotation"),
        (("x", "--mcp-config", "mcp.json"), "mcp.json, line 2"),
        (("x", "--timeout", "nan"), "--timeout"),
    ):
        result = await world.cli("run", *arguments)
        assert result.status == 2, result.err
        assert cause in result.err
    assert not world.home.exists()


async def test_bad_usage_that_only_the_daemon_can_see_changes_nothing(world):
    daemon = await world.serve()
    await daemon.act("session.create", agent="demo", cwd=str(world.work), name="a")
    expected = {
        ("run", "x", "--agent", "nobody"): (2, "known: claude, codex, demo, gemini, opencode"),
        ("run", "x", "-s", "a", "--agent", "claude"): (2, "uses the agent 'demo'"),
        ("run", "x", "-s", "a", "--cwd", "/"): (2, f"works in {world.work}"),
        ("run", "x", "-c", "--cwd", "/"): (4, "no session to continue"),
        ("logs", "b"): (4, "no session 'b'"),
        ("serve",): (2, f"pid {daemon.pid}"),
    }
    runs = {arguments: world.start(*arguments) for arguments in expected}
    for arguments, (status, cause) in expected.items():
        result = await runs[arguments].finished()
        assert result.status == status, result.err
        assert cause in result.err
    assert len((await daemon.act("session.list"))["sessions"]) == 1
    assert world.stored() == []


async def test_a_port_in_use_is_named(world):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = await world.cli("serve", "--port", port)
    assert result.status == 2
    assert f"port {port}: Address already in use" in result.err


@pytest.mark.parametrize(
    ("config", "status", "cause"),
    [
        ("autostart = false", 69, "kandev-trio serve"),
        ("autostart = no", 2, "config.toml is not valid"),
    ],
)
async def test_no_daemon_is_started_against_the_settings(world, config, status, cause):
    world.configure(config)
    result = await world.cli("ls")
    assert result.status == status
    assert cause in result.err
    assert world.processes() == []


async def test_open_prints_a_link_or_hands_it_to_the_browser(world):
    daemon = await world.serve()
    assert (await world.cli("open", "--print")).out.startswith(f"{daemon.url}/#ticket=")
    opened = await world.cli("open", env={"BROWSER": "echo browser got %s"})
    assert opened.out.startswith(f"browser got {daemon.url}/#ticket={SAME_USER}")
    assert daemon.token not in opened.out


async def test_resume_waits_for_running_turns_and_a_new_policy_answers_what_waits(world):
    daemon = await world.serve()
    await daemon.act("session.create", agent="demo", cwd="/", name="a")
    await daemon.act("session.prompt", session_id="a", prompt="/ask make\n/end refusal")
    resume = world.start("resume", "a")
    await resume.prints("kandev-trio approve a")
    await daemon.act("session.update", session_id="a", permissions="allow")
    assert (await resume.finished()).status == 5


async def test_a_closed_stdout_or_an_impossible_home_is_no_hang_and_no_traceback(world):
    closed = await world.spawn("sh", "-c", f"{COMMAND} shutdown --format json >&-").finished()
    refused = await world.cli("ls", "--home", "~no-such-user/home")
    assert closed.status == 0
    assert refused.status == 2
    assert "as the home" in refused.err


async def test_ls_imports_nothing_that_only_other_verbs_need(world):
    await world.serve()
    program = (
        "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
        "from kandev_trio.cli.main import main; main()"
    )
    result = await world.spawn(sys.executable, "-c", program, "ls").finished()
    ours = {name.removeprefix("kandev_trio.") for name in result.out.split()}
    assert {name for name in ours if name.startswith("cli.commands.")} == {"cli.commands.listings"}
    assert not ours & {"cli.render.transcript", "permissions", "agents", "protocol.shell"}


def test_a_ctrl_c_while_a_verb_is_imported_is_no_failure(monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(main, "import_module", interrupted)
    with pytest.raises(SystemExit) as exited:
        main.cli(["ls"])
    assert exited.value.code == 130
