"""What is known of a worktree session's work: which files a check has seen, and the `status`.

A verdict belongs to a command and a tree, never to a turn. So it stops counting as soon as a file
changes, and counts again if the same files come back.
"""

from kandev_trio.protocol.merges import Measurement, Size, Work, WorkStatus
from kandev_trio.protocol.records import Checked, SessionRecord, WorkRecord
from kandev_trio.protocol.values import evolve

_VERDICTS_KEPT = 8
_SUBJECT_CHARACTERS = 100


def describe(session: SessionRecord) -> Work | None:
    """The session's `work`. Once it is merged, its size is that of the last merge."""
    if (work := session.work) is None:
        return None
    status, size = _status(session, work), work.measured.size if work.measured else Size()
    if status is WorkStatus.MERGED and work.merged:
        size = work.merged.plan.size
    return Work(
        status=status.value,
        files=size.files,
        added=size.added,
        removed=size.removed,
        commit=work.merged.plan.commit if work.merged else None,
    )


def _status(session: SessionRecord, work: WorkRecord) -> WorkStatus:
    now = work.measured
    if now is None:
        return WorkStatus.UNCHECKED
    if now.has_conflicts and work.met_conflict:
        return WorkStatus.CONFLICT
    if not has_changes(session):
        return WorkStatus.MERGED if work.merged or now.has_changed else WorkStatus.NONE
    verdicts = {True: WorkStatus.PASSED, False: WorkStatus.FAILED, None: WorkStatus.UNCHECKED}
    return verdicts[verdict_on(session, now.tree)]


def has_changes(session: SessionRecord) -> bool:
    """Whether the target lacks some of its work, or may."""
    now = session.work and session.work.measured
    return not now or bool(now.size.files or now.has_conflicts or now.has_nested)


def verdict_on(session: SessionRecord, tree: str) -> bool | None:
    """Whether this tree has passed the session's check. None if that has never seen it."""
    seen = reversed(session.work.checked if session.work else ())
    return next((it.passed for it in seen if (it.command, it.tree) == (session.check, tree)), None)


def with_verdict(
    session: SessionRecord, command: str, *, passed: bool, tree: str | None = None
) -> SessionRecord:
    """A check has ended. Unless a `tree` is given, it speaks for the files as it has left them."""
    work = session.work
    if work and work.measured:
        tree = tree or work.measured.tree
    if work and tree:
        checked = (*work.checked, Checked(command=command, tree=tree, passed=passed))
        return evolve(session, work=evolve(work, checked=checked[-_VERDICTS_KEPT:]))
    return session


def with_measurement(session: SessionRecord, measured: Measurement | None) -> SessionRecord:
    """With None, the files may have changed and git cannot say how."""
    work = evolve(session.work or WorkRecord(), measured=measured, is_outdated=False)
    return evolve(session, work=work)


def outdated(session: SessionRecord) -> SessionRecord:
    """The agent is set to work, so the measurement must not outlast this turn."""
    return evolve(session, work=evolve(session.work, is_outdated=True)) if session.work else session


def subject(session: SessionRecord) -> str:
    """The message of a commit that we make of its work."""
    words = (session.title or session.task or "").strip().partition("\n")[0]
    printable = "".join(filter(str.isprintable, " ".join(words.split())))
    return printable[:_SUBJECT_CHARACTERS] or f"Work of the session {session.name}"
