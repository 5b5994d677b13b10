"""The entry point, and the list of verbs.

Start-up time is felt, so this module imports only click. A verb's module is imported once that verb
has been typed.
"""

import gc
import os
import sys
from importlib import import_module
from typing import Any

import click

from kandev_trio.cli.options import home_option
from kandev_trio.version import VERSION

_RELAY = "kandev_trio.agentctl.relay"

# Each verb's name, its place in `commands`, and its help.
_VERBS = (
    (
        "run",
        "run.run",
        "Send a prompt and stream the answer. A PROMPT of - is read from stdin.",
    ),
    ("resume", "resume.resume", "Continue the turns that were stopped or failed."),
    ("ls", "listings.ls", "List the sessions, most recently active first."),
    ("agents", "listings.agents", "List the agents, and which are installed."),
    ("machines", "listings.machines", "List the other machines that agents can run on."),
    ("show", "show.show", "Say what a session did and cost, and what to type next."),
    ("logs", "sessions.logs", "Print a session's transcript."),
    (
        "wait",
        "sessions.wait",
        "Wait until nothing is queued or running. Exits with the last turn's status.",
    ),
    ("cancel", "sessions.cancel", "Cancel the running turn and the queued ones."),
    ("rm", "sessions.rm", "Remove a session, its events and its worktree."),
    (
        "archive",
        "sessions.archive",
        "Remove a session's worktree, and keep its history.\n\n"
        "`ls --all`, `show` and `logs` still show it.",
    ),
    ("diff", "work.diff", "Print a worktree session's changes, as a patch."),
    ("merge", "work.merge", "Merge a worktree session's work into your branch."),
    ("approve", "permissions.approve", "Allow what a session's agent asks to do."),
    ("deny", "permissions.deny", "Deny what a session's agent asks to do."),
    (
        "acp",
        "bridges.acp",
        "Serve ACP on stdio, for an editor. Without --cwd, the editor chooses the folder.",
    ),
    ("mcp", "bridges.mcp", "Serve MCP on stdio, so that an agent can start other agents."),
    ("serve", "control.serve", "Run the daemon in the foreground."),
    ("open", "control.open_console", "Open the web console."),
    ("status", "control.status", "Say whether the daemon and its agent runtime are up."),
    (
        "restart",
        "control.restart",
        "Stop every turn and restart the daemon. It keeps its old code; see `reload`.",
    ),
    ("reload", "control.reload", "Load new code and config.toml without stopping a turn."),
    (
        "shutdown",
        "control.shutdown",
        "Stop the daemon. Running turns are recorded as stopped, and can be resumed.",
    ),
)


class _LazyVerb(click.Command):
    """Stands for a verb in the list of commands, and imports it when its arguments are parsed."""

    def __init__(self, name: str, place: str, summary: str) -> None:
        super().__init__(name, help=summary)
        self._module, self._attribute = place.split(".")

    def make_context(self, *args: Any, **kwargs: Any) -> click.Context:
        module = import_module(f"kandev_trio.cli.commands.{self._module}")
        verb: click.Command = getattr(module, self._attribute)
        verb.help = self.help
        return verb.make_context(*args, **kwargs)


@click.group(
    commands=[_LazyVerb(*verb) for verb in _VERBS],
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
    if sys.argv[1:2] == ["agentctl"]:  # A daemon on another machine is calling.
        os.execv(sys.executable, [sys.executable, "-P", "-m", _RELAY, *sys.argv[2:]])
    # If stdin, stdout or stderr is closed, the next file that we opened would take its place.
    while (lowest := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(lowest, True)
    os.close(lowest)
    if os.getpid() == 1:
        from kandev_trio.cli.daemon.init import continue_below_an_init

        continue_below_an_init()
    gc.disable()  # Until a verb begins.
    gc.set_threshold(50_000)  # Batches of events make many objects and no cycles.
    try:
        cli(prog_name="kandev-trio")
    finally:
        gc.freeze()  # Spares the exit a walk through every module.
