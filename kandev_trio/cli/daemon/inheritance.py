"""What a daemon leaves to the code that it execs: descriptors, and a file that has no name.

The two sides may be different releases. So `serve --home DIR --inherit FD` never changes, nothing
here is renamed, a new field has a default, and one that the reader does not know is passed over.
"""

import os
import sys
import tempfile
from collections.abc import Mapping
from typing import IO, NoReturn

import attrs
import cattrs

from kandev_trio.cli.daemon.options import ServeOptions
from kandev_trio.protocol import codec
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.values import value
from kandev_trio.support.home import Home

# -P: a `trio.py` in the current folder must not be imported in place of Trio.
PYTHON = (sys.executable, "-P", "-m")


@value
class Inheritance:
    options: ServeOptions
    config: str = attrs.field(repr=False)
    """The text that was tried. The file may have been spoilt since."""
    lock_fd: int
    listener_fd: int
    signals_fd: int
    """A pipe with a byte for each signal that came at the last moment."""
    token: str = attrs.field(repr=False)
    tickets: Mapping[str, float] = attrs.field(factory=dict, repr=False)
    runtime_tokens: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    environments: Mapping[str, Mapping[str, str]] = attrs.field(factory=dict, repr=False)


def bequeath(home: Home, inheritance: Inheritance) -> NoReturn:
    """Become the installed code's daemon, or raise OSError with nothing changed."""
    with _nameless_file(home) as file:
        file.write(codec.encode(inheritance))
        file.seek(0)
        _let_cross(inheritance, True)
        try:
            os.set_inheritable(file.fileno(), True)
            serve = ("serve", "--home", str(home.path), "--inherit", str(file.fileno()))
            os.execv(sys.executable, [*PYTHON, "kandev_trio", *serve])
        finally:
            _let_cross(inheritance, False)


def inherit(descriptor: int) -> Inheritance:
    """Read what `bequeath` left, and keep it from our own children."""
    try:
        with open(descriptor, "rb") as file:
            inheritance = codec.decode(file.read(), Inheritance)
        _let_cross(inheritance, False)
    except (OSError, ValueError, cattrs.BaseValidationError):
        raise InvalidRequest(f"descriptor {descriptor} holds nothing that a reload left") from None
    return inheritance


def _let_cross(inheritance: Inheritance, crossing: bool) -> None:
    for descriptor in (inheritance.lock_fd, inheritance.listener_fd, inheritance.signals_fd):
        os.set_inheritable(descriptor, crossing)


def _nameless_file(home: Home) -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("kandev-trio"), "w+b")
    return tempfile.TemporaryFile(dir=home.path)
