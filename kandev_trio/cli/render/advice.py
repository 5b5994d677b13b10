"""Commands that we suggest must work as they are pasted."""

import re
import shlex

import click

_OUR_COMMAND = re.compile(r"(?:^|(?<=[ `]))kandev-trio (?=[a-z])")


def at_this_home(advice: str) -> str:
    """Repeat `--home` in our own advice, if this command was given it."""
    context = click.get_current_context(silent=True)
    home = context and (context.params.get("home") or context.obj)
    if not home:
        return advice
    return _OUR_COMMAND.sub(lambda found: f"{found[0]}--home {shlex.quote(home)} ", advice)
