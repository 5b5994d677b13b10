"""Resolves paths, always on a worker thread: a mount can hang, and a chain of links be long."""

import errno
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import trio

from kandev_trio.protocol.errors import InvalidRequest

T = TypeVar("T")
_PATIENCE_SECONDS = 5
_MOST_LINKS = 40  # As in Linux.


class MissingFolder(InvalidRequest):
    """The path is well formed, but there is no folder at it."""


async def resolve_paths(
    named: Sequence[str], cwd: str, within: str | None = None
) -> tuple[str, ...] | None:
    """Make each path absolute, and follow its symlinks.

    Permission rules judge the result, so this returns None unless every path has one certain
    meaning. For a sandbox, only the links `within` its own folder are read: others are not there.
    """
    return await _patiently(lambda: _resolve(named, cwd, within))


async def resolve_each(
    named: Iterable[str], cwd: str, within: str | None = None
) -> dict[str, str] | None:
    """As `resolve_paths`, but leave out those with no certain meaning. None if a mount hangs."""
    return await _patiently(
        lambda: {path: found[0] for path in named if (found := _resolve([path], cwd, within))}
    )


async def _patiently(work: Callable[[], T]) -> T | None:
    with trio.move_on_after(_PATIENCE_SECONDS):
        return await trio.to_thread.run_sync(work, abandon_on_cancel=True)
    return None


def _resolve(named: Sequence[str], cwd: str, within: str | None) -> tuple[str, ...] | None:
    if any(path.startswith("~") for path in named):  # The agent may expand it, or may not.
        return None
    try:
        resolved = tuple(_real(Path(cwd, path), within) for path in named)
        # An agent may cancel a `..` against the link before it, where the system follows the link.
        tidied = tuple(_real(Path(os.path.normpath(Path(cwd, path))), within) for path in named)
        "".join(resolved).encode()  # A link's target need not be UTF-8, as the link's JSON must.
    except (OSError, ValueError, RecursionError):
        return None
    return resolved if resolved == tidied else None


def _real(path: Path, within: str | None) -> str:
    if within is None:
        return os.path.realpath(path)
    real, rest, followed = Path("/"), list(reversed(path.parts)), 0
    while rest:
        here = Path(os.path.normpath(real / rest.pop().replace("//", "/")))
        if not (here.is_relative_to(within) and here.is_symlink()):
            real = here
        elif (followed := followed + 1) <= _MOST_LINKS:
            rest += reversed(here.readlink().parts)
        else:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
    return str(real)


async def existing_folder(path: str) -> str:
    """Return the real path of a folder that a client has named. Raises InvalidRequest."""
    return await trio.to_thread.run_sync(_existing_folder, path, abandon_on_cancel=True)


def _existing_folder(path: str) -> str:
    path = os.path.expanduser(path)  # noqa: PTH111 (unlike Path's, it never raises)
    if not Path(path).is_absolute():
        raise InvalidRequest(f"cwd must be an absolute path, not {path!r}").about("cwd")
    if not os.path.isdir(path):  # noqa: PTH112 (unlike Path's, it never raises)
        raise MissingFolder(f"no such folder: {path}")
    return os.path.realpath(path)
