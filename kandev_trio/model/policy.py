"""Which permission requests are answered without a person, and what an answer amounts to."""

from pathlib import PurePath

from kandev_trio.model.events import AgentNotice, PermissionRequested
from kandev_trio.model.payloads import QuestionPayload
from kandev_trio.model.records import SessionRecord
from kandev_trio.model.settings import Policy
from kandev_trio.model.values import value

_DECIDERS = ("user", "policy", "timeout", "nobody")


@value
class Answer:
    """The option that was chosen, or None for a cancel, and who or what chose it."""

    option_id: str | None
    by: str
    notice: AgentNotice | None = None
    """Why it is not what the person may expect."""


def judge(
    request: PermissionRequested,
    reads_only: tuple[str, ...] | None,
    session: SessionRecord,
    home: PurePath,
) -> Answer | None:
    """The policy's answer, or None if a person must give one.

    A policy picks by kind. It never picks an `_always` option, which would outlive it, nor one of
    a question's choices. `allow` and `deny` never wait, so they decline what they cannot answer.
    """
    allow_once, reject_once = request.option("allow_once"), request.option("reject_once")
    if session.permissions in (Policy.ASK, Policy.READS):
        may_read = session.permissions is Policy.READS and allow_once and not is_question(request)
        if may_read and reads_are_confined(reads_only, PurePath(session.cwd), home):
            return Answer(option_id=allow_once, by="policy")
        return None
    if is_question(request):
        return Answer(option_id=reject_once, by="policy", notice=_declined(request, "a question"))
    chosen = allow_once if session.permissions is Policy.ALLOW else reject_once
    if chosen is None and (session.permissions is Policy.ALLOW or allow_once is None):
        notice = _declined(request, 'a request that can only be answered with "always"')
        return Answer(option_id=reject_once, by="policy", notice=notice)
    return Answer(option_id=chosen, by="policy")


def is_question(request: PermissionRequested) -> bool:
    """Whether its options are choices, of which only a person may pick one."""
    return isinstance(request.payload, QuestionPayload)


def _declined(request: PermissionRequested, what: str) -> AgentNotice:
    choices = ", ".join(option.name for option in request.options)
    message = f"only a person can answer {what}, so it was declined: {request.title} ({choices})"
    return AgentNotice(code="request_declined", message=message)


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
