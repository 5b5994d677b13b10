"""Which permission requests are answered without a person, and what an answer amounts to."""

from pathlib import PurePath

from kandev_trio.model.events import PermissionRequested
from kandev_trio.model.records import SessionRecord
from kandev_trio.model.settings import Policy
from kandev_trio.model.values import value

_DECIDERS = ("user", "policy", "timeout", "nobody")


@value
class Answer:
    """The option that was chosen, or None for a cancel, and who or what chose it."""

    option_id: str | None
    by: str


def judge(
    request: PermissionRequested,
    reads_only: tuple[str, ...] | None,
    session: SessionRecord,
    home: PurePath,
) -> Answer | None:
    """The policy's answer, or None if a person must give one.

    A policy picks by kind, and never an `_always` option, which would outlive it.
    """
    allow_once = request.option("allow_once")
    if session.permissions is Policy.DENY:
        return Answer(option_id=request.option("reject_once"), by="policy")
    if session.permissions is Policy.ALLOW or (
        session.permissions is Policy.READS
        and allow_once is not None
        and reads_are_confined(reads_only, PurePath(session.cwd), home)
    ):
        return Answer(option_id=allow_once, by="policy")
    return None


def reads_are_confined(paths: tuple[str, ...] | None, cwd: PurePath, home: PurePath) -> bool:
    """Whether each resolved path lies under `cwd`, and none reaches the home and its token."""
    if not paths:
        return False
    in_worktree = cwd.is_relative_to(home / "worktrees")
    return all(
        path.is_relative_to(cwd)
        and (in_worktree or not (path.is_relative_to(home) or home.is_relative_to(path)))
        for path in map(PurePath, paths)
    )


def allows(request: PermissionRequested, option_id: str | None) -> bool:
    """Whether this option lets the agent go ahead."""
    return any(
        option.option_id == option_id and option.kind.startswith("allow")
        for option in request.options
    )


def denies(request: PermissionRequested, option_id: str | None, by: str) -> bool:
    """Whether this answer is a refusal. A request that ends with its turn was never refused."""
    return not allows(request, option_id) and (option_id is not None or by in _DECIDERS)
