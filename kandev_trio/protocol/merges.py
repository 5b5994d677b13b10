"""A merge as it is ordered, planned and reported, and a session's work at a glance."""

from collections.abc import Iterable, Sequence
from enum import StrEnum, auto

from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.prompts import DEFAULT_ATTEMPTS
from kandev_trio.protocol.values import value

_PATHS_LISTED = 20


class Refusal(StrEnum):
    """Why a merge did not happen. Each member equals its name in lower case."""

    CONFLICT = auto()
    HOOK = auto()
    CHECK_FAILED = auto()
    PROTECTED = auto()
    CHANGED = auto()
    CHECKOUT_BUSY = auto()
    RUNNING = auto()
    OTHER = auto()


class MergeRefused(InvalidRequest):
    """A merge did not happen, and its target has not moved."""

    def __init__(self, message: str, reason: str = "other", paths: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.reason = str(reason)
        self.paths = tuple(paths)


@value
class MergeOrder:
    """What was asked of a merge. It holds for each of its tries, and for the fixes between them."""

    squash: bool = False
    message: str | None = None
    checks: bool = True
    """False if neither the check nor the protected files are to stop it."""
    fix: bool = False
    max_attempts: int = DEFAULT_ATTEMPTS
    """How many fixes the agent may be asked for."""
    expect: str | None = None
    """The only tree that may be merged."""
    is_automatic: bool = False
    warning: str | None = None
    """The session needed attention when this was asked for."""


@value
class Size:
    """How many files differ, and by how many lines."""

    files: int = 0
    added: int = 0
    removed: int = 0


@value
class MergePlan:
    """The session's folder holds the result of a merge, and only the target has yet to move."""

    into: str
    onto: str
    """The target's commit, which was brought in."""
    commit: str
    """The target's next commit. It is `onto` if there is nothing to merge."""
    tree: str
    head: str
    """The session's commit, which has the same tree. It is `commit`, unless that is a squash."""
    size: Size = Size()
    warnings: tuple[str, ...] = ()


@value
class Measurement:
    """How a session's files stand against its target."""

    tree: str
    """The id of the files as they are, committed or not."""
    size: Size = Size()
    has_conflicts: bool = False
    has_changed: bool = True
    """Whether the session has changed anything, even if the target has all of that by now."""


def listed(paths: Sequence[str]) -> str:
    """Format paths as indented lines, to follow a sentence."""
    lines = list(paths[:_PATHS_LISTED])
    if len(paths) > _PATHS_LISTED:
        lines.append(f"and {len(paths) - _PATHS_LISTED} more")
    return "".join(f"\n  {line}" for line in lines)
