"""A worktree session's work, as its readers see it: its changes, and their merge."""

from kandev_trio.model.values import value


@value
class ChangedFile:
    """One file that differs from the session's base.

    `path` is relative to the worktree's top, and `status` is `added`, `modified` or `deleted`.
    `added` and `removed` count lines, and are None for a binary file.
    """

    path: str
    status: str
    added: int | None
    removed: int | None


@value
class SessionDiff:
    """All that a session has changed since its base, committed or not.

    `git apply` takes `patch`, encoded as UTF-8 and with its line ends untouched. If `truncated`,
    it leaves out whole files that were too large for it. `files` always lists them all.
    """

    patch: str
    files: tuple[ChangedFile, ...]
    truncated: bool
    warning: str | None = None
    """Why newer work on the session's machine may be missing."""


@value
class MergeResult:
    """The session's work is now in the branch `into`, which is checked out in `checkout`.

    `commit` is that branch's new tip, or None if it had all of the work already.
    """

    into: str
    checkout: str
    commit: str | None
    warning: str | None = None
    """Why newer work on the session's machine may be missing."""
