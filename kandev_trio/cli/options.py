"""Options and arguments that several verbs share."""

import functools
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from kandev_trio.support.home import Home


class Duration(click.FloatRange):
    """Seconds, typed as a number or with units."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        from kandev_trio.protocol.validation import parse_duration

        try:
            return super().convert(parse_duration(str(value)), param, ctx)
        except ValueError as error:
            self.fail(f"{error}.", param, ctx)


class OrDefault(click.types.StringParamType):
    """A session's setting, where an empty string goes back to the default."""

    def __init__(self, inner: Callable[..., Any]) -> None:
        self._inner = inner

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if value == "" else self._inner(value, param, ctx)


def choice(*words: str) -> click.Choice[str]:
    return click.Choice(words, case_sensitive=False)


def complete_session(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Reads the store itself, so that Tab starts no daemon."""
    from kandev_trio.storage.catalog import session_names

    # bash inserts a candidate unquoted, so a name that needs quoting is offered as its id.
    offered = (
        name if shlex.quote(name) == name or name.isalnum() else session_id
        for session_id, name in session_names(_home_typed(context).database)
    )
    return [word for word in offered if word.startswith(typed)]


def complete_machine(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Reads `config.toml` itself, and leaves out a name that would need quoting."""
    from kandev_trio.protocol.errors import InvalidRequest

    try:
        names = _home_typed(context).read_config().machines
    except InvalidRequest:
        return []
    return [name for name in names if name.startswith(typed) and shlex.quote(name) == name]


def _home_typed(context: click.Context) -> "Home":
    from kandev_trio.support.home import Home

    return Home(context.params.get("home") or context.find_root().params.get("home"))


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
    help="One of the agent's own options, such as its effort; ID= removes it.",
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
    help="The output format; quiet prints the least.",
)
format_or_result_option = click.option(
    "--format",
    "output_format",
    type=choice("text", "json", "quiet", "result"),
    default="text",
    help="The output format; quiet prints the least, and result one JSON line for each session.",
)
session_argument = click.argument("session", shell_complete=complete_session)
sessions_argument = click.argument(
    "names", metavar="SESSION...", nargs=-1, required=True, shell_complete=complete_session
)


def sessions_or_all(meaning: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`SESSION... | --all`. The verb gets `names`, which is empty for `--all`."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @click.argument(
            "names", metavar="SESSION...|--all", nargs=-1, shell_complete=complete_session
        )
        @click.option("--all", "every", is_flag=True, help=meaning)
        @functools.wraps(function)
        def checked(*args: Any, names: tuple[str, ...], every: bool, **options: Any) -> Any:
            if every == bool(names):
                raise click.UsageError(f"Give SESSION or --all{', not both' * every}.")
            return function(*args, names=names, **options)

        return checked

    return decorate
