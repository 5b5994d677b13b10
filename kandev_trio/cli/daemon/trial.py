"""A reload's trial run: a daemon asks the installed code whether that could take its place.

It changes nothing. A `Question` comes on stdin. The answer is exit status 0, or `REFUSED` with the
reason on stdout. Any other end means that the code is broken. The two sides may be different
releases, so all of that is fixed, and so is this module's name.
"""

import sys
from importlib import import_module
from pkgutil import get_data

import attrs

from kandev_trio.cli.daemon.options import ServeOptions
from kandev_trio.protocol import codec, link
from kandev_trio.protocol.errors import InvalidRequest, KandevError
from kandev_trio.protocol.values import value
from kandev_trio.storage.store import check_format
from kandev_trio.support.home import Home

REFUSED = 3
_NEEDED = (
    "kandev_trio.cli.main",
    "kandev_trio.cli.commands.control",
    "kandev_trio.cli.daemon.serve",
    "kandev_trio.gateway.server",
    "kandev_trio.agentctl.server",
    # A daemon imports these only when it meets its first rule.
    "pathspec",
)
_PROGRAMS = ("__main__.py", "agentctl/__main__.py")


@value
class Question:
    home: str
    options: ServeOptions
    config: str = attrs.field(repr=False)
    link_version: int


def _examine(question: Question) -> None:
    home = Home(question.home)
    home.parse_config(question.config)
    if question.link_version != link.VERSION:
        raise InvalidRequest(
            f"the running agentctl speaks version {question.link_version} of the link, and the "
            f"installed code version {link.VERSION}"
        )
    check_format(home.database)
    for module in _NEEDED:
        import_module(module)
    for program in _PROGRAMS:  # To import one would be to run it.
        compile(get_data("kandev_trio", program) or b"", program, "exec")


if __name__ == "__main__":
    try:
        _examine(codec.decode(sys.stdin.buffer.read(), Question))
    except KandevError as refusal:
        sys.stdout.buffer.write(str(refusal).encode(errors="replace"))
        sys.exit(REFUSED)
