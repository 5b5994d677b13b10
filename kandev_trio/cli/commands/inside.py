"""`exec`, which runs a command where a session works, and the login that sandboxes use."""

import os
import signal
import subprocess
import tempfile
import termios
import tty
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path, PurePath
from typing import TypeVar

import click
import trio

from kandev_trio.agents.needs import needs_of
from kandev_trio.cli.options import session_argument
from kandev_trio.cli.render import text
from kandev_trio.cli.runner import reach_same_version, start_daemon, verb
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest, KandevError
from kandev_trio.protocol.events import BlockedHost
from kandev_trio.protocol.sandbox import Sandbox, login_folder
from kandev_trio.protocol.values import evolve
from kandev_trio.sandbox.confine import open_sandbox
from kandev_trio.sandbox.policy import login_file
from kandev_trio.support.config_file import ConfigFile
from kandev_trio.support.home import Home
from kandev_trio.support.tasks import background, plain_nursery

R = TypeVar("R")
_DRAIN_SECONDS = 0.25
_CHUNK_BYTES = 65536


@verb
@session_argument
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
def exec(home: Home, session: str, command: tuple[str, ...]) -> int:
    entry = trio.run(_ask, home, r.EnterSession(session_id=session))
    shell = os.environ.get("SHELL") or "/bin/sh"
    words, blocked = command or (shell,), list[BlockedHost]()
    try:
        if entry.sandbox is None:
            status = _run_plainly(words, entry.cwd, dict(os.environ))
        else:
            box = _with_keys(home, evolve(entry.sandbox, commands=((shell,),)))
            status = trio.run(_run_inside, box, words, entry.cwd, blocked)
    except OSError as error:
        click.echo(text.safe(f"kandev-trio: cannot run {words[0]}: {error.strerror}"), err=True)
        return 127 if isinstance(error, FileNotFoundError) else 126
    for host in blocked:
        click.echo(f"Note: {host.message}", err=True)
    with suppress(KandevError):  # The status is the command's. `diff` and `merge` look anew.
        hosts = tuple(each.host for each in blocked)
        trio.run(_ask, home, r.LeaveSession(session_id=session, blocked=hosts))
    return status if status >= 0 else 128 - status


async def _ask(home: Home, request: r.Request[R]) -> R:
    """No connection is kept: a shell may be open for longer than the daemon runs."""
    async with reach_same_version(home, start_daemon) as daemon:
        return await daemon.port.call(request)


def _with_keys(home: Home, box: Sandbox) -> Sandbox:
    """The API gives out neither an environment nor an agent's table."""
    table = home.read_config().agents.get(box.agent.name)
    agent = evolve(box.agent, env=table.env) if table else box.agent
    return evolve(box, agent=agent, env=r.sendable_environment(os.environ))


def _run_plainly(words: Sequence[str], cwd: str, env: dict[str, str]) -> int:
    """It shares our terminal, so Ctrl-C is its own to handle. Other signals are passed on."""
    with subprocess.Popen(words, cwd=cwd, env=env | {"PWD": cwd}) as process:
        for number in (signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, signal.SIG_IGN)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _: process.send_signal(received))
        return process.wait()


async def _run_inside(
    box: Sandbox, words: Sequence[str], cwd: str, blocked: list[BlockedHost]
) -> int:
    env = {name: os.environ[name] for name in ("TERM", "COLORTERM") if name in os.environ}
    async with open_sandbox(box, on_blocked=blocked.append) as inside, AsyncExitStack() as stack:
        terminal = await stack.enter_async_context(_own_terminal()) if os.isatty(0) else None
        stdin, stdout, stderr = (terminal if os.isatty(each) else None for each in range(3))
        process = await inside.spawn(
            words,
            env=env | {"PWD": cwd},
            cwd=cwd,
            has_terminal=terminal is not None,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
        )
        # However we end, so does the sandbox. This only lets the command end gently.
        async with background() as nursery:
            # With a terminal it has left bubblewrap's group, where only a kill has any effect.
            how = signal.SIGTERM if terminal is None else signal.SIGKILL
            nursery.start_soon(_pass_signals_on, process, how)
            return await process.wait()


async def _pass_signals_on(process: trio.Process, how: signal.Signals) -> None:
    with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as received:
        async for _ in received:
            if process.poll() is None:
                os.killpg(process.pid, how)
            how = signal.SIGKILL


@asynccontextmanager
async def _own_terminal() -> AsyncIterator[int]:
    """Yield a new terminal, joined to ours. With ours, a program could type for the next shell."""
    outer, inner = os.openpty()
    before = termios.tcgetattr(0)
    termios.tcsetattr(inner, termios.TCSANOW, before)
    termios.tcsetwinsize(inner, termios.tcgetwinsize(0))

    async def pass_keys(stream: trio.lowlevel.FdStream) -> None:
        with suppress(OSError, trio.BrokenResourceError):
            while True:
                await trio.lowlevel.wait_readable(0)
                if not (keys := os.read(0, _CHUNK_BYTES)):
                    return
                await stream.send_all(keys)

    async def pass_output(stream: trio.lowlevel.FdStream) -> None:
        screen = next((each for each in (1, 2) if os.isatty(each)), 0)
        with suppress(OSError, trio.BrokenResourceError), open(screen, "wb", closefd=False) as out:
            async for data in stream:
                out.write(data)
                out.flush()

    async def pass_size() -> None:
        with trio.open_signal_receiver(signal.SIGWINCH) as changes:
            async for _ in changes:
                termios.tcsetwinsize(outer, termios.tcgetwinsize(0))

    tty.setraw(0, termios.TCSADRAIN)
    try:
        async with trio.lowlevel.FdStream(outer) as stream, background() as nursery:
            nursery.start_soon(pass_keys, stream)
            nursery.start_soon(pass_size)
            async with plain_nursery() as output:
                output.start_soon(pass_output, stream)
                try:
                    yield inner
                finally:
                    os.close(inner)  # Now the output ends with the last of what was written.
                    output.cancel_scope.relative_deadline = _DRAIN_SECONDS
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


def log_in(home: Home, name: str) -> int:
    """Run the agent's own login in an empty home, and keep what it writes for the sandboxes.

    It runs outside, where a browser can reach it. So it must never see the sandboxes' folder,
    where an agent may have left settings that run a program.
    """
    agent = ConfigFile(home, home.read_config()).agent(name)
    needs = needs_of(agent)
    if needs.login_file is None:
        raise InvalidRequest(f"no login is known for {name}; give its key in its table's env")
    programs = [PurePath(word).name for word in agent.command]
    end = programs.index(needs.program) + 1 if needs.program in programs else None
    words = (*agent.command[:end], *needs.login_arguments)
    moving = (*needs.moved_by, needs.login_variable, "XDG_DATA_HOME", "XDG_STATE_HOME")
    env = {key: it for key, it in agent.environment(os.environ).items() if key not in moving}
    kept = Path(login_file(login_folder(str(home.path), name), needs))
    home.create()
    with home.writing(), tempfile.TemporaryDirectory(prefix="login-", dir=home.path) as fresh:
        try:
            status = _run_plainly(words, fresh, env | {"HOME": fresh})
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError) and agent.install
            step = f". Install it: {agent.install}" if is_missing else ""
            raise InvalidRequest(f"cannot run {words[0]}: {error.strerror}{step}") from None
        made = Path(fresh, needs.login_file)
        if status or not made.is_file():
            raise KandevError(f"{name} has not logged in, so nothing is changed")
        kept.parent.mkdir(0o700, parents=True, exist_ok=True)
        made.replace(kept)
    click.echo(f"Sandboxes now have a login of their own for {name}.", err=True)
    return 0
