"""Options and arguments that several verbs share."""

import math
import shlex
from contextlib import suppress
from typing import Any

import click


class Seconds(click.FloatRange):
    name = "seconds"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        with suppress(ValueError):
            if math.isfinite(float(value)):
                return super().convert(value, param, ctx)
        self.fail(f"{value!r} is not a number of seconds.", param, ctx)


def choice(*words: str) -> click.Choice[str]:
    return click.Choice(words, case_sensitive=False)


def complete_session(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Reads the store itself, so that Tab starts no daemon."""
    from kandev_trio.backend.storage.catalog import session_names
    from kandev_trio.support.home import Home

    home = Home(context.params.get("home") or context.find_root().params.get("home"))
    # bash inserts a candidate unquoted, so a name that needs quoting is offered as its id.
    offered = (
        name if shlex.quote(name) == name or name.isalnum() else session_id
        for session_id, name in session_names(home.database)
    )
    return [word for word in offered if word.startswith(typed)]


def _read_agent_options(
    _: click.Context, __: click.Parameter, typed: tuple[str, ...]
) -> dict[str, str]:
    options = {}
    for each in typed:
        name, equals, text = each.partition("=")
        if not (name and equals):
            raise click.BadParameter(f"{each!r} is not ID=VALUE, such as effort=high.")
        options[name] = text
    return options


agent_option = click.option(
    "--agent-option",
    "agent_options",
    metavar="ID=VALUE",
    multiple=True,
    callback=_read_agent_options,
    help="One of the agent's own options, such as its effort; ID= drops it.",
)
home_option = click.option(
    "--home",
    metavar="DIR",
    help="Where sessions are kept. [default: $KANDEV_TRIO_HOME, or your data folder]",
)
format_option = click.option(
    "--format",
    "output_format",
    type=choice("text", "json", "quiet"),
    default="text",
    help="For people, for programs, or as little as can be.",
)
session_argument = click.argument("session", shell_complete=complete_session)
