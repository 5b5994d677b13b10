"""Commands that we suggest must work as they are pasted, so they repeat a `--home`."""

import click

from kandev_trio.model import advice
from kandev_trio.model.events import Failure
from kandev_trio.model.requests import Report


def command(*arguments: str) -> str:
    """A command of ours, for the home that this one was given."""
    context = click.get_current_context(silent=True)
    home = context and (context.params.get("home") or context.obj)
    return advice.command_line(*(("--home", home) if home else ()), *arguments)


def hint(error: Failure, session_name: str) -> str:
    """What to do about a session's failure."""
    return advice.hint(error, session_name, command)


def next_command(report: Report) -> str:
    """What to type next for the session."""
    return advice.step_command(report.next_step, report.session, command) or report.next_command
