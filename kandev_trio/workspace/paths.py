"""Resolves paths, always on a worker thread: a mount can hang, and a chain of links be long."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import trio

from kandev_trio.protocol.errors import InvalidRequest

T = TypeVar("T")
_PATIENCE_SECONDS = 5


class MissingFolder(InvalidRequest):
    """The path is well formed, but there is no folder at it."""


async def resolve_paths(named: Sequence[str], cwd: str) -> tuple[str, ...] | None:
    """Make each path absolute, and follow its symlinks.

    Permission rules judge the result, so this returns None unless every path has one certain
    meaning.
    """
    return await _patiently(lambda: _resolve(named, cwd))


async def resolve_each(named: Iterable[str], cwd: str) -> dict[str, str] | None:
    """As `resolve_paths`, but leave out those with no certain meaning. None if a mount hangs."""
    return await _patiently(
        lambda: {path: found[0] for path in named if (found := _resolve([path], cwd))}
    )


async def _patiently(work: Callable[[], T]) -> T | None:
    with trio.move_on_after(_PATIENCE_SECONDS):
        return await trio.to_thread.run_sync(work, abandon_on_cancel=True)
    return None


def _resolve(named: Sequence[str], cwd: str) -> tuple[str, ...] | None:
    if any(path.startswith("~") for path in named):  # The agent may expand it, or may not.
        return None
    try:
        resolved = tuple(os.path.realpath(Path(cwd, path)) for path in named)
        # An agent may cancel a `..` against the link before it, where the system follows the link.
        tidied = tuple(os.path.realpath(os.path.normpath(Path(cwd, path))) for path in named)
        "".join(resolved).encode()  # A link's target need not be UTF-8, as the link's JSON must.
    except (OSError, ValueError, RecursionError):
        return None
    return resolved if resolved == tidied else None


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
