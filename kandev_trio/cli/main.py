"""The entry point, and the list of verbs.

Start-up time is felt, so this module imports little but click. A verb's module is imported once
that verb has been typed.
"""

import gc
import os
import re
import signal
import sys
from contextlib import suppress
from importlib import import_module
from itertools import pairwise
from typing import Any, NoReturn

import click

from kandev_trio.cli.launch import head_start
from kandev_trio.cli.options import home_option
from kandev_trio.version import VERSION

_RELAY = "kandev_trio.agentctl.relay"
_FORWARDED = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_DASH_HINT = "A prompt that begins with a dash needs `--` before it. Or give `-`, and use stdin."

# Each verb's help, by its module in `commands` and its name.
_VERBS = {
    "run.run": "Send a prompt and stream the answer. A PROMPT of - is read from stdin.",
    "listings.ls": "List the sessions, most recently active first.",
    "listings.agents": "List the agents, and which are installed.",
    "listings.machines": "List the other machines that agents can run on.",
    "review.show": "Say what a session did and cost, and what to type next.",
    "review.logs": "Print a session's transcript.",
    "review.diff": "Print a worktree session's changes, as a patch.",
    "merge.merge": "Check worktree sessions' work, and merge it into their targets.",
    "inside.exec": "Run a command, or a shell, in a session's folder, and inside its sandbox.",
    "sessions.resume": "Continue the turns that were stopped or failed.",
    "sessions.wait": "Wait until nothing is queued or running. Exits with the last turn's status.",
    "sessions.cancel": "Cancel the running turn and the queued ones.",
    "sessions.rm": "Remove a session, its events and its worktree.",
    "sessions.archive": "Remove a session's worktree, and keep its history.\n\n"
    "`ls --all`, `show` and `logs` still show it.",
    "permissions.approve": "Allow what a session's agent asks to do.",
    "permissions.deny": "Deny what a session's agent asks to do.",
    "bridges.acp": "Serve ACP on stdio, for an editor. "
    "Without --cwd, the editor chooses the folder.",
    "bridges.mcp": "Serve MCP on stdio, so that an agent can start other agents.",
    "control.serve": "Run the daemon in the foreground.",
    "control.open": "Open the web console.",
    "control.status": "Say whether the daemon and its agent runtime are up.",
    "control.restart": "Stop every turn and restart the daemon. "
    "It keeps its old code; see `reload`.",
    "control.reload": "Load new code and config.toml without stopping a turn.",
    "control.shutdown": "Stop the daemon. "
    "Running turns are recorded as stopped, and can be resumed.",
}


class _LazyVerb(click.Command):
    """Stands for a verb in the list of commands, and imports it when its arguments are parsed."""

    def __init__(self, place: str, summary: str) -> None:
        self._module, name = place.split(".")
        super().__init__(name, help=summary)

    def make_context(
        self,
        info_name: str | None,
        args: list[str],
        parent: click.Context | None = None,
        **extra: Any,
    ) -> click.Context:
        needs_daemon = self.name == "run" and "--standalone" not in args
        if needs_daemon and parent and not parent.resilient_parsing:
            # Only a guess at the home, since the flags are not parsed yet. A wrong one is harmless.
            named = (path for flag, path in pairwise(args) if flag == "--home")
            parent.with_resource(head_start(next(named, parent.obj)))
        try:
            module = import_module(f"kandev_trio.cli.commands.{self._module}")
            verb: click.Command = getattr(module, str(self.name))
            verb.help = self.help
            return verb.make_context(info_name, args, parent, **extra)
        except KeyboardInterrupt:  # click would exit 1, which says that a turn has failed.
            sys.exit(128 + signal.SIGINT)
        except click.NoSuchOption as error:
            if self.name != "run" or re.fullmatch(r"--?\w[\w-]*", error.option_name):
                raise
            raise click.UsageError(_DASH_HINT, error.ctx) from None


@click.group(
    commands=[_LazyVerb(*verb) for verb in _VERBS.items()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@home_option
@click.version_option(VERSION, prog_name="kandev-trio")
@click.pass_context
def cli(context: click.Context, home: str | None) -> None:
    """Leave coding agents working unattended, through rate limits, deploys and crashes.

    Try it without an account: kandev-trio run --agent demo hello
    """
    context.obj = home


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If left ignored, every child seems to exit 0.
    if sys.argv[1:2] == ["agentctl"]:  # A daemon on another machine is calling.
        os.execv(sys.executable, [sys.executable, "-P", "-m", _RELAY, *sys.argv[2:]])
    # If stdin, stdout or stderr is closed, the next file that we opened would take its place.
    while (lowest := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(lowest, True)
    os.close(lowest)
    if os.getpid() == 1:
        _continue_below_an_init()
    gc.disable()  # Until a verb begins.
    gc.set_threshold(50_000)  # Batches of events make many objects and no cycles.
    try:
        cli(prog_name="kandev-trio")
    finally:
        gc.freeze()  # Spares the exit a walk through every module.


def _continue_below_an_init() -> None:
    """As PID 1 of a container we inherit every orphan, and must reap them.

    Reaping in this process would steal Trio's exit statuses. So fork, and return in the child.
    """
    awaited = {signal.SIGCHLD, *_FORWARDED}
    # Blocked, they also queue for PID 1, which otherwise drops a signal that has no handler.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTOU, *awaited})
    if child := os.fork():
        _be_init(child, awaited)
    # In a group of its own, or it would get a terminal's Ctrl-C twice: directly, and forwarded.
    inherited_group = os.getpgrp()
    os.setpgid(0, 0)
    with suppress(OSError):
        if os.tcgetpgrp(0) == inherited_group:
            os.tcsetpgrp(0, os.getpid())
    signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _be_init(child: int, awaited: set[signal.Signals]) -> NoReturn:
    while True:
        if (received := signal.sigwait(awaited)) in _FORWARDED:
            os.kill(child, received)  # Not reaped yet, so the pid is still the child's.
        while (exited := os.waitpid(-1, os.WNOHANG))[0]:
            if exited[0] == child:
                status = os.waitstatus_to_exitcode(exited[1])
                os._exit(status if status >= 0 else 128 - status)
