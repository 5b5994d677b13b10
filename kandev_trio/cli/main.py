"""The command line. Each verb imports only what it uses, because start-up time is felt."""

import functools
import gc
import os
import sys
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import click

from kandev_trio.cli import flags
from kandev_trio.cli.options import (
    choice,
    complete_machine,
    format_option,
    format_or_result_option,
    home_option,
    session_argument,
    sessions_argument,
    sessions_or_all,
)
from kandev_trio.version import VERSION

if TYPE_CHECKING:
    from kandev_trio.support.home import Home

Verb = Callable[..., Awaitable[int | None]]
Names = tuple[str, ...]
_RELAY = "kandev_trio.agentctl.relay"


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@home_option
@click.version_option(VERSION, prog_name="kandev-trio")
@click.pass_context
def cli(context: click.Context, home: str | None) -> None:
    """Leave coding agents working unattended, through rate limits, deploys and crashes.

    Try it without an account: kandev-trio run --agent demo hello
    """
    context.obj = home


def verb(name: str | None = None) -> Callable[[Verb], click.Command]:
    """Register an async function, which takes the home first and returns the exit status."""

    def register(function: Verb) -> click.Command:
        @functools.wraps(function)
        def invoke(home: str | None, **options: Any) -> None:
            from kandev_trio.cli.runner import finish
            from kandev_trio.support.home import Home

            # All that was made so far lives as long as we do, so no collection need look at it.
            gc.freeze()
            gc.enable()
            chosen = home or click.get_current_context().obj
            finish(lambda: function(Home(chosen), **options))

        return cli.command(name)(home_option(invoke))

    return register


@verb()
@flags.serve
async def serve(home: "Home", inherit: int | None, **options: Any) -> None:
    """Run the daemon in the foreground."""
    from kandev_trio.cli.daemon.options import ServeOptions
    from kandev_trio.cli.daemon.serve import run_daemon

    await run_daemon(home, ServeOptions(**options), inherit)


@verb()
@click.argument("prompt", metavar="PROMPT|-")
@click.argument("unquoted", nargs=-1, metavar="")
@flags.run
@format_or_result_option
async def run(home: "Home", output_format: str, standalone: bool, **typed: Any) -> int:
    """Send a prompt and stream the answer. A PROMPT of - is read from stdin."""
    from kandev_trio.cli.commands import inputs, prompting

    options = inputs.run_options(standalone=standalone, **typed)
    options.settings.warn_of_weak_denials()
    work = functools.partial(prompting.run, options=options)
    stdin_was_read = "-" in (typed["prompt"], *typed["attach"])
    if not stdin_was_read:
        inputs.warn_of_unread_stdin(*typed["attach"], typed["mcp_config"], typed["output_schema"])
    return await _before_audience(home, work, output_format, standalone, stdin_was_read)


@verb()
@sessions_or_all("Every stopped or failed session, unless cancelled or at a cap.")
@flags.resume
@format_or_result_option
async def resume(
    home: "Home", names: Names, fresh: bool, standalone: bool, output_format: str, **typed: Any
) -> int:
    """Continue the turns that were stopped or failed."""
    from kandev_trio.cli.commands import resuming
    from kandev_trio.cli.commands.settings import Settings

    settings = Settings(**typed)
    settings.warn_of_weak_denials()
    work = functools.partial(resuming.resume, names=names, fresh=fresh, settings=settings)
    return await _before_audience(home, work, output_format, standalone, stdin_was_read=False)


@verb("ls")
@click.option(
    "--state",
    "states",
    type=choice("idle", "running", "waiting", "stopped", "failed"),
    multiple=True,
    help="Only sessions in this state. Repeatable.",
)
@click.option("--all", "archived_too", is_flag=True, help="Include archived sessions.")
@format_option
async def list_sessions(home: "Home", output_format: str, **which: Any) -> int:
    """List the sessions, most recently active first."""
    from kandev_trio.cli.commands import listings

    return await _with_daemon(home, listings.list_sessions, output_format, **which)


@verb()
@session_argument
@format_option
async def show(home: "Home", session: str, output_format: str) -> int:
    """Say what a session did and cost, and what to type next."""
    from kandev_trio.cli.commands.show import show

    return await _with_daemon(home, show, output_format, session)


@verb()
@session_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing new events.")
@click.option(
    "--after",
    type=click.IntRange(0, 2**62),
    default=0,
    metavar="SEQ",
    help="Start after this event.",
)
@format_option
async def logs(home: "Home", session: str, follow: bool, after: int, output_format: str) -> int:
    """Print a session's transcript."""
    from kandev_trio.cli.commands import sessions

    return await _with_daemon(home, sessions.logs, output_format, session, after, follow=follow)


@verb()
@sessions_or_all("Every session.")
@format_or_result_option
async def wait(home: "Home", names: Names, output_format: str) -> int:
    """Wait until nothing is queued or running. Exits with the last turn's status."""
    from kandev_trio.cli.commands import sessions

    return await _with_daemon(home, sessions.wait, output_format, names)


@verb()
@sessions_or_all("Every session that is running.")
@click.option(
    "--stop-agent", is_flag=True, help="Also end the agent's process, until the next prompt."
)
@format_option
async def cancel(home: "Home", names: Names, stop_agent: bool, output_format: str) -> int:
    """Cancel the running turn and the queued ones."""
    from kandev_trio.cli.commands import sessions

    return await _with_daemon(home, sessions.cancel, output_format, names, stop_agent=stop_agent)


_force = click.option(
    "--force", is_flag=True, help="Do it even if the session is running, or work would be lost."
)


@verb("rm")
@sessions_argument
@_force
@format_option
async def remove(home: "Home", names: Names, force: bool, output_format: str) -> int:
    """Remove a session, its events and its worktree."""
    from kandev_trio.cli.commands import sessions

    return await _with_daemon(home, sessions.remove, output_format, names, force=force)


@verb()
@sessions_argument
@_force
@format_option
async def archive(home: "Home", names: Names, force: bool, output_format: str) -> int:
    """Remove a session's worktree, and keep its history.

    `ls --all`, `show` and `logs` still show it.
    """
    from kandev_trio.cli.commands import sessions

    return await _with_daemon(home, sessions.archive, output_format, names, force=force)


@verb()
@session_argument
@click.option("--stat", is_flag=True, help="List only the files, with their line counts.")
@format_option
async def diff(home: "Home", session: str, stat: bool, output_format: str) -> int:
    """Print a worktree session's changes, as a patch."""
    from kandev_trio.cli.commands import work

    return await _with_daemon(home, work.diff, output_format, session, stat=stat)


@verb()
@session_argument
@click.option("--squash", is_flag=True, help="Put all the work into one commit.")
@click.option("-m", "--message", metavar="TEXT", help="The commit message.")
@format_option
async def merge(
    home: "Home", session: str, squash: bool, message: str | None, output_format: str
) -> int:
    """Merge a worktree session's work into your branch."""
    from kandev_trio.cli.commands import work

    return await _with_daemon(home, work.merge, output_format, session, message, squash=squash)


def _answer_verb(name: str, summary: str, *more: Callable[[Verb], Verb]) -> None:
    @session_argument
    @click.argument("permission_id", required=False)
    @click.option("--always", is_flag=True, help="Ask the agent to remember this answer.")
    @format_option
    async def answer(
        home: "Home", session: str, permission_id: str | None, output_format: str, **which: Any
    ) -> int:
        from kandev_trio.cli.commands import answers

        which["allow"] = name == "approve"
        return await _with_daemon(
            home, answers.answer, output_format, session, permission_id, **which
        )

    answer.__doc__ = summary
    for option in more:
        option(answer)
    verb(name)(answer)


_answer_verb(
    "approve",
    "Allow what a session's agent asks to do.",
    click.option("--option", "option_id", metavar="OPTION_ID", help="Pick one that `show` lists."),
)
_answer_verb(
    "deny",
    "Deny what a session's agent asks to do.",
    click.option("-m", "--message", metavar="TEXT", help="Interrupt the agent, and tell it this."),
)


@verb()
@click.option("--check", "name", metavar="NAME", help="Start this agent and report what it offers.")
@format_option
async def agents(home: "Home", name: str | None, output_format: str) -> int:
    """List the agents, and which are installed."""
    from kandev_trio.cli.commands import inputs, listings

    if name is None:
        return await _with_daemon(home, listings.list_agents, output_format)
    return await _with_daemon(home, listings.check_agent, output_format, name, inputs.folder(None))


@verb()
@click.option(
    "--check",
    "name",
    metavar="NAME",
    shell_complete=complete_machine,
    help="Connect to this machine, and report its version and agents.",
)
@format_option
async def machines(home: "Home", name: str | None, output_format: str) -> int:
    """List the other machines that agents can run on."""
    from kandev_trio.cli.commands.machines import check_machine, list_machines

    if name is None:
        return await _with_daemon(home, list_machines, output_format)
    return await _with_daemon(home, check_machine, output_format, name)


@verb("open")
@click.option("--print", "only_print", is_flag=True, help="Print the link; start no browser.")
@format_option
async def open_console(home: "Home", only_print: bool, output_format: str) -> int:
    """Open the web console."""
    from kandev_trio.cli.commands import control

    return await _with_daemon(home, control.open_console, output_format, launch=not only_print)


@verb()
@flags.session
async def acp(home: "Home", **typed: Any) -> None:
    """Serve ACP on stdio, for an editor. Without --cwd, the editor chooses the folder."""
    from kandev_trio.cli.commands import bridges, inputs

    new_session = inputs.new_session(**typed)
    await bridges.serve_acp(home, new_session, cwd_is_fixed=typed["cwd"] is not None)


@verb()
@flags.session
@click.option(
    "--max-sessions",
    type=click.IntRange(0),
    default=10,
    show_default=True,
    metavar="N",
    help="How many sessions the calling agent may create.",
)
async def mcp(home: "Home", max_sessions: int, **typed: Any) -> None:
    """Serve MCP on stdio, so that an agent can start other agents."""
    from kandev_trio.cli.commands import bridges, inputs

    await bridges.serve_mcp(home, inputs.new_session(**typed), max_sessions)


@verb()
@format_option
async def status(home: "Home", output_format: str) -> int:
    """Say whether the daemon and its agent runtime are up."""
    from kandev_trio.cli.commands import control

    return await _on_screen(home, control.status, output_format)


@verb()
@format_option
async def restart(home: "Home", output_format: str) -> int:
    """Stop every turn and restart the daemon. It keeps its old code; see `reload`."""
    from kandev_trio.cli.commands import control

    return await _on_screen(home, control.restart, output_format)


@verb()
@format_option
async def reload(home: "Home", output_format: str) -> int:
    """Load new code and config.toml without stopping a turn."""
    from kandev_trio.cli.commands import control

    return await _on_screen(home, control.reload, output_format)


@verb()
@format_option
async def shutdown(home: "Home", output_format: str) -> int:
    """Stop the daemon. Running turns are recorded as stopped, and can be resumed."""
    from kandev_trio.cli.commands import control

    return await _on_screen(home, control.shut_down, output_format)


async def _before_audience(
    home: "Home",
    work: Callable[..., Awaitable[int]],
    output_format: str,
    standalone: bool,
    stdin_was_read: bool,
) -> int:
    from kandev_trio.cli.commands.asking import find_keyboard
    from kandev_trio.cli.commands.follow import Audience
    from kandev_trio.cli.runner import as_client

    host = as_client
    if standalone:
        from kandev_trio.cli.daemon.standalone import as_supervisor as host
    keyboard = find_keyboard(stdin_was_read=stdin_was_read)
    audience = functools.partial(
        Audience, output_format=output_format, keyboard=keyboard, standalone=standalone
    )
    return await host(home, lambda port, screen: work(port, audience=audience(screen=screen)))


async def _with_daemon(
    home: "Home", function: Callable[..., Awaitable[int]], *args: Any, **options: Any
) -> int:
    from kandev_trio.cli.runner import as_client

    return await as_client(home, lambda port, screen: function(port, screen, *args, **options))


async def _on_screen(home: "Home", function: Callable[..., Awaitable[int]], *args: Any) -> int:
    from kandev_trio.cli.render.screen import open_screen

    async with open_screen() as screen:
        return await function(home, screen, *args)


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
