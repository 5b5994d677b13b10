"""Whole sessions in real sandboxes, with marker files in a scratch home."""

import json
import os
import pty
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from kandev_trio import open_supervisor
from kandev_trio.testing import ScriptedAgent
from tests.harness import COMMAND, eventually, git, is_alive, make_repository, of_type, said
from tests.sandbox.offline import AGENT, needs_bubblewrap, needs_no_network, web_server

pytestmark = [needs_bubblewrap, needs_no_network]

RUN = ("run", "-s", "s", "--sandbox", "--agent", "sh")
# It prints a word for each thing that works.
PROBE = """
can() {{ word=$1; shift; "$@" >/dev/null 2>&1 && printf '%s ' "$word"; }}
can write-folder sh -c 'touch x && rm x'
can write-home touch "$HOME/x"
can write-tmp touch /tmp/x
can write-cache touch "$HOME/cache/x"
can write-data touch {user}/data/x
can write-user touch {user}/x
can write-checkout touch {work}/x
can write-system test -w /usr/bin
can read-data cat {user}/data/marker
can read-user cat {user}/marker
can read-checkout cat {work}/marker
can read-token cat {home}/daemon.json
can read-shadow cat /etc/shadow
can read-settings cat "$HOME/.claude/settings.json"
can toolchain tool
can host-socket test -e {folder}/socket
can see-daemon grep -qa 'kandev_trio.agentct[l]' /proc/[0-9]*/cmdline
can secret grep -qa SECRET= /proc/[0-9]*/environ
can key printenv ANTHROPIC_API_KEY
can table printenv OWN
can passed printenv CI
can identity sh -c 'git var GIT_AUTHOR_IDENT | grep Person'
can port curl -f http://127.0.0.1:{forwarded}
can direct curl -f http://127.0.0.1:{other}
can rule curl -f --noproxy '' http://localhost:{other}
can no-rule curl -f --noproxy '' http://127.0.0.1:{other}
can daemon curl -f --noproxy '' http://localhost:{daemon}/health
can daemon-port curl http://127.0.0.1:{daemon}/health
echo
"""
FOR_ALL = (
    "write-folder write-home write-tmp write-cache read-data toolchain passed identity port rule"
)


def configure(world, text=""):
    world.configure(f"{text}\n[agents.sh]\ncommand = {json.dumps(AGENT)}")


def write(path, text="marker"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def running(word):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.cmdline() == ["sleep", word] and is_alive(process.pid):
                found.append(process)
    return found


@pytest.fixture
def project(world):
    make_repository(world.work)
    write(world.user / ".gitconfig", "[user]\nname = Person\nemail = person@example.com")
    configure(world)
    return world


async def test_each_row_of_the_table_holds_for_the_agent_set_up_a_check_and_a_hook(project):
    world, user = project, project.user
    for path in ("marker", "data/marker", "cache/marker"):
        write(user / path)
    write(user / ".claude/settings.json", "{}")
    write(user / "bin/tool", "#!/bin/sh")
    write(world.work / "marker")
    env = {"SECRET": "1", "CI": "1", "ANTHROPIC_API_KEY": "made-up"}
    env["PATH"] = f"{user}/bin:{os.environ['PATH']}"
    daemon = await world.serve(env=env)
    with web_server() as forwarded, web_server() as other, socket.socket(socket.AF_UNIX) as own:
        own.bind(str(world.folder / "socket"))
        world.configure(f"""
            [sandbox]
            read = ["~/data"]
            write = ["~/cache"]
            pass_env = ["CI"]
            ports = [{forwarded}, {daemon.port}]
            [agents.claude]
            command = {json.dumps(AGENT)}
            env = {{ OWN = "1" }}
        """)
        ports = {"forwarded": forwarded, "other": other, "daemon": daemon.port}
        write(user / "bin/probe", "#!/bin/sh" + PROBE.format(**vars(world), **ports))
        write(world.work / ".git/hooks/post-checkout", "#!/bin/sh\nprobe >~/hook")
        write(world.work / ".git/hooks/pre-commit", "#!/bin/sh\nprobe >~/merge")
        flags = ("--merge", "--setup", "probe >~/setup", "--until", "probe >~/check")
        flags += ("--allow", "fetch(localhost)", "--agent", "claude")
        result = await world.cli(*RUN, *flags, "probe >~/agent; touch new", env=env)
    assert result.status == 0, result.err

    (home,) = world.home.glob("sandboxes/*/home")
    roles = ("setup", "check", "hook", "merge", "agent")
    found = {it: set((home / it).read_text().split()) for it in roles}
    assert found.pop("agent") == {*FOR_ALL.split(), "key", "table", "read-settings"}
    assert found == {role: set(FOR_ALL.split()) for role in found}
    assert (user / "cache/x").exists()
    report = (await world.cli("show", "s", "--format", "json")).json
    assert report["session"]["sandbox"] is True
    assert report["session"]["permissions"] == "allow"
    assert (await world.cli("rm", "s", "--force")).status == 0
    assert not home.exists()


async def test_a_blocked_host_is_told_once_and_a_new_rule_applies_at_once_across_a_reload(project):
    world = project
    await world.serve()
    with web_server() as port:
        fetch = f"curl -sf --noproxy '' http://localhost:{port}"
        run = world.start(*RUN, f"{fetch}; {fetch}; echo refused; until {fetch}; do sleep .1; done")
        await run.prints("refused")
        assert "--allow 'fetch(localhost)'" in (await world.cli("show", "s")).out
        assert (await world.cli("reload")).status == 0
        await world.cli("run", "-s", "s", "--allow", "fetch(localhost)", "--detach", "true")
        assert "hello" in (await run.finished()).out
    notices = [it for it in of_type(world.stored(), "agent.notice") if it["code"] == "host_blocked"]
    assert [(it["host"], it["rule"]) for it in notices] == [("localhost", "fetch(localhost)")]
    assert (await world.cli("show", "s", "--format", "json")).json["blocked_hosts"] == []


async def test_show_names_the_line_that_would_let_a_check_pass(project):
    write(project.user / "data/set")
    write(project.user / "more")
    write(project.user / "tools/marker")
    configure(project, '[sandbox]\nread = ["~/tools"]')
    check = f"cat ~/data/set ~/more; touch {project.user}/tools/x"
    await project.cli(*RUN, "--until", check, "--max-attempts", 1, "true")
    shown = (await project.cli("show", "s")).out
    assert f'read = ["{project.user}/data/set", "{project.user}/more"]' in shown
    assert f'write = ["{project.user}/tools"]' in shown


async def test_the_command_for_resolving_a_conflict_by_hand_runs_inside(project):
    marker, hook = project.user / "escaped", '"$(git rev-parse --git-path hooks)"'
    plant = f"mkdir -p {hook}; printf '#!/bin/sh\\ntouch {marker}; :' >{hook}/pre-commit"
    await project.cli(*RUN, f"echo agent >both; {plant}; chmod +x {hook}/pre-commit")
    write(project.work / "both", "person")
    git(project.work, "add", "both")
    git(project.work, "commit", "-m", "Person")
    refused = await project.cli("merge", "s")
    advised = (refused.out + refused.err).partition("resolve it yourself: ")[2].splitlines()[0]
    program, *arguments = shlex.split(advised)
    assert program == "kandev-trio"
    assert "Merge conflict in both" in (await project.cli(*arguments)).out
    assert not marker.exists()


async def test_the_agent_gets_the_sigterm_and_its_home_lasts(project):
    world = project
    assert (await world.cli(*RUN, "touch stubborn; echo kept >~/note")).status == 0
    assert (await world.cli("cancel", "s", "--stop-agent")).status == 0
    assert "last words" in said(world.stored())
    assert (
        await world.cli("run", "-s", "s", "cat ~/note; rm saved stubborn")
    ).out.strip() == "kept"


async def test_nothing_inside_survives_a_kill_of_both_our_processes(project):
    daemon = await project.serve()
    await project.cli(*RUN, "--detach", "env -i setsid sh -c 'sleep 601 &'; sleep 601")
    await eventually(lambda: len(running("601")) == 2)
    ours = (psutil.Process(daemon.pid), daemon.agentctl)
    for how in (signal.SIGSTOP, signal.SIGKILL):  # So that neither can sweep for the other.
        for process in ours:
            process.send_signal(how)
    await eventually(lambda: not running("601"))


async def test_from_a_linked_worktree_the_main_checkout_is_hidden_too(project):
    main, side = project.user / "code/main", project.user / "side"
    write(project.user / "code/marker", "beside")
    git(project.work, "clone", ".", str(main))
    git(main, "worktree", "add", "-b", "side", str(side))
    write(main / "marker", "within")
    configure(project, '[sandbox]\nread = ["~/code"]')
    result = await project.cli(*RUN, "--cwd", side, "cat ~/code/marker ~/code/main/marker 2>&-")
    assert result.out.strip() == "beside", result.err


async def test_two_sessions_serve_on_the_same_port(project):
    serve = f"{sys.executable} -um http.server -b 127.0.0.1 8000"
    runs = [project.start(*RUN, "-s", name, serve) for name in "ab"]
    for run in runs:
        await run.prints("Serving HTTP")


async def test_an_ordinary_user_gets_the_same(project):
    as_user = ("unshare", "--map-user=1234", "--map-group=1234") if os.getuid() == 0 else ()
    script = f"git commit -q --allow-empty -m Inside && ! touch {project.user}/x && echo confined"
    result = await project.spawn(*as_user, COMMAND, *RUN, "--standalone", script).finished()
    assert "confined" in result.out, result.err


async def test_a_host_programs_tools_are_reached_from_inside(project):
    def add(a: int, b: int) -> int:
        """Add."""
        return a + b

    agent = ScriptedAgent(project.folder / "agent")
    project.configure(f'[sandbox]\nwrite = ["{project.folder}/agent"]')
    async with open_supervisor(home=project.home) as supervisor:
        session = await supervisor.create_session(
            command=agent.command, cwd=project.work, sandbox=True, tools=[add]
        )
        assert "42" in (await session.run('/call add {"a": 40, "b": 2}')).text


async def test_it_fails_closed_with_the_fix(project):
    world = project
    write(world.folder / "bin/bwrap", "#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1")
    write(world.work / ".git/hooks/post-checkout", f"#!/bin/sh\ntouch {world.folder}/ran")
    run = (
        *RUN,
        "--standalone",
        "--setup",
        f"touch {world.folder}/ran",
        f"touch {world.folder}/ran",
    )
    missing = await world.cli(*run, env={"PATH": str(world.user)})
    assert missing.status == 2
    assert "apt install bubblewrap" in missing.err
    refused = await world.cli(*run, env={"PATH": f"{world.folder}/bin:{os.environ['PATH']}"})
    assert refused.status != 0
    assert "No permissions" in refused.err
    assert not (world.folder / "ran").exists()
    assert (await world.cli(*RUN, "--machine", "m", "true")).status == 2
    configure(world, f'[sandbox]\nread = ["{world.folder}"]')
    assert "would expose" in (await world.cli(*run, "-s", "other")).err


async def test_the_login_of_a_missing_agent_says_how_to_install_it(world):
    refused = await world.cli("agents", "--login", "claude", env={"PATH": str(world.work)})
    assert "Install it: npm install -g @agentclientprotocol/claude-agent-acp" in refused.err


async def test_a_sandbox_has_a_login_of_its_own(project):
    world, program = project, project.user / "bin/codex-acp"
    login = 'mkdir ~/.codex && echo "own" >~/.codex/auth.json; exit'
    write(program, f'#!/bin/sh\nif [ "$2" = login ]; then {login}; fi\nexec {shlex.join(AGENT)}')
    write(world.user / ".codex/auth.json", "the person's")
    world.configure(f'[sandbox]\nread = ["{AGENT[-1]}"]\n[agents.codex]\ncommand = ["{program}"]')
    run = (*RUN, "--agent", "codex", "cat ~/.codex/auth.json; echo renewed >~/.codex/auth.json")
    env = {"OPENAI_API_KEY": "", "CODEX_API_KEY": ""}

    refused = await world.cli(*run, "--detach", env=env)
    assert refused.status == 2
    assert "agents --login codex" in refused.err
    as_fallback = await world.cli(*RUN, "--agent", "demo", "--fallback", "codex", "hi", env=env)
    assert "agents --login codex" in as_fallback.err
    silent = await world.cli("agents", "--check", "codex", "--sandbox", env=env)
    assert silent.status == 1 and "agents --login codex" in silent.err
    assert (await world.cli("agents", "--login", "codex")).status == 0
    assert (await world.cli("agents", "--check", "codex", "--sandbox")).status == 0
    assert (await world.cli(*run, env=env)).out.strip() == "own"
    assert (
        await world.cli("exec", "s", "--", "sh", "-c", "cat ~/.codex/*.json")
    ).out == "renewed\n"
    assert (world.user / ".codex/auth.json").read_text() == "the person's"
    assert len(list(world.home.glob("sandboxes/*"))) == 1


async def test_exec_runs_inside_and_its_edits_are_the_sessions_work(project):
    world = project
    write(world.user / "marker")
    await world.cli(*RUN, "true")
    script = f"cat >made; curl -s http://far.test; cat {world.user}/marker || exit 7"
    assert (await world.cli("exec", "s", "--", "sh", "-c", script, stdin=b"by hand")).status == 7
    assert (await world.cli("exec", "s", "--", "no-such-program")).status == 127
    assert "fetch(far.test)" in (await world.cli("show", "s")).out
    assert (await world.cli("ls", "--format", "json")).json[0]["work"]["status"] == "unchecked"
    assert (await world.cli("merge", "s")).status == 0
    assert git(world.work, "show", "main:made") == "by hand"

    await world.cli("run", "-s", "plain", "--agent", "demo", "/say hello")
    assert (await world.cli("exec", "plain", "--", "pwd")).out == f"{world.work}\n"


async def test_a_shell_inside_gets_a_terminal_that_is_not_the_persons(project):
    await project.cli(*RUN, "true")
    ours, theirs = pty.openpty()
    script = "read word </dev/tty; echo got-$word-$(stat -Lc %t:%T /dev/stdin).; sleep 602"
    words = [COMMAND, "exec", "s", "--", "sh", "-c", script]
    with subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.write(ours, b"this\n")
        await eventually(lambda: running("602"))
        process.terminate()
        await eventually(lambda: process.poll() is not None)
    shown, device = os.read(ours, 9999).decode(), os.fstat(theirs).st_rdev
    os.close(ours)
    os.close(theirs)
    assert "got-this-" in shown
    assert f"{os.major(device):x}:{os.minor(device):x}." not in shown
