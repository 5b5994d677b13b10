"""Options and arguments that several verbs share, and their completion.

`main` imports this module, so anything slow is imported where it is used.
"""

import shlex
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from kandev_trio.support.home import Home

Decorator = Callable[[Any], Any]


def together(*decorators: Decorator) -> Decorator:
    """Make one decorator of several. Help lists their options in the order given."""

    def decorate(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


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
    """Complete a session's name from the store itself, so that Tab starts no daemon."""
    from kandev_trio.storage.catalog import session_names

    # bash inserts a candidate unquoted, so a name that needs quoting is offered as its id.
    offered = (
        name if shlex.quote(name) == name or name.isalnum() else session_id
        for session_id, name in session_names(_home_typed(context).database)
    )
    return [word for word in offered if word.startswith(typed)]


def complete_machine(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Complete a machine's name from `config.toml`, leaving out any that would need quoting."""
    from kandev_trio.protocol.errors import InvalidRequest

    try:
        names = _home_typed(context).read_config().machines
    except InvalidRequest:
        return []
    return [name for name in names if name.startswith(typed) and shlex.quote(name) == name]


def _home_typed(context: click.Context) -> "Home":
    from kandev_trio.support.home import Home

    return Home(context.params.get("home") or context.find_root().params.get("home"))


home_option = click.option(
    "--home",
    metavar="DIR",
    help="Where sessions are kept. [default: $KANDEV_TRIO_HOME, or your data folder]",
)
_format = partial(click.option, "--format", "output_format", default="text")
format_option = _format(
    type=choice("text", "json", "quiet"), help="The output format; quiet prints the least."
)
format_or_result_option = _format(
    type=choice("text", "json", "quiet", "result"),
    help="The output format; quiet prints the least, and result one JSON line for each session.",
)
session_argument = click.argument("session", shell_complete=complete_session)
sessions_argument = partial(click.argument, "names", nargs=-1, shell_complete=complete_session)


def sessions_or_all(meaning: str) -> Decorator:
    """`SESSION... | --all`. The verb gets `names` and `every`, for `check_sessions_or_all`."""
    return together(
        sessions_argument(metavar="SESSION...|--all"),
        click.option("--all", "every", is_flag=True, help=meaning),
    )


def check_sessions_or_all(names: Sequence[str], every: bool) -> None:
    """Demand exactly one of the two, so that from here on no names means `--all`."""
    if every and names:
        raise click.UsageError("Give SESSION or --all, not both.")
    if not every and not names:
        raise click.UsageError("Give SESSION or --all.")
