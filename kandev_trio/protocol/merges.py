"""A merge as it is ordered, planned and reported, and a session's work at a glance."""

from collections.abc import Sequence
from enum import StrEnum, auto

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


class WorkStatus(StrEnum):
    """The values of `Work.status`."""

    NONE = auto()
    UNCHECKED = auto()
    PASSED = auto()
    FAILED = auto()
    CONFLICT = auto()
    MERGED = auto()


@value
class Work:
    """A worktree session's work, as of its last turn or merge.

    `status` is `none` if it has changed nothing, and `merged` if its target has all of it.
    Otherwise it is `conflict` if its last merge met one, `passed` or `failed` if its check has seen
    exactly these files, and else `unchecked`. `files`, `added` and `removed` count the files and
    lines that a merge would change, or once it is merged those that the last one did.
    """

    status: str
    files: int
    added: int
    removed: int
    commit: str | None
    """The target's commit after its last merge."""


@value
class MergeReport:
    """What a merge's turn has come to so far."""

    into: str | None = None
    has_landed: bool = False
    """The target has all of the work."""
    commit: str | None = None
    """The target's new commit, if it has moved."""
    checkout: str | None = None
    refusal: str | None = None
    """A `Refusal`, which `message` and `paths` explain."""
    message: str = ""
    paths: tuple[str, ...] = ()
    can_fix: bool = False
    """With `fix`, the agent would be asked to remove the refusal's cause."""
    warning: str | None = None


@value
class MergeOrder:
    """What was asked of a merge. It holds for each of its tries, and for the fixes between them."""

    into: str | None = None
    """None stands for the session's target."""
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
class CommitOrder:
    """How to commit what is staged."""

    message: str = ""
    like: str | None = None
    """A commit whose message is taken instead. With no `message`, so is its author."""
    is_merge: bool = False
    """It joins two lines of work, so the hook `pre-merge-commit` runs first."""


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
    has_nested: bool = False
    """It has a repository of its own, whose files neither `tree` nor `size` includes."""
    has_changed: bool = True
    """Whether the session has changed anything, even if the target has all of that by now."""


def listed(paths: Sequence[str]) -> str:
    """Format paths as indented lines, to follow a sentence."""
    lines = list(paths[:_PATHS_LISTED])
    if len(paths) > _PATHS_LISTED:
        lines.append(f"and {len(paths) - _PATHS_LISTED} more")
    return "".join(f"\n  {line}" for line in lines)
