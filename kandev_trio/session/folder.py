"""The transitions that concern a session's files: its worktree, a private copy, and removal.

A *private copy* is the agent's own repository, where it cannot use the person's. The session's
worktree is then only a *mirror* of that copy, and `Worktree.synced` is what both last had.
"""

from collections.abc import Mapping, Sequence

from kandev_trio.agents.presets import recognise
from kandev_trio.protocol.errors import InvalidRequest, MergeRefused
from kandev_trio.protocol.events import AgentNotice
from kandev_trio.protocol.merges import Measurement
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.records import CopyState, RemotePaths, SessionRecord, Snapshot, Worktree
from kandev_trio.protocol.values import evolve
from kandev_trio.protocol.work import Loss
from kandev_trio.session import agent_process, work
from kandev_trio.session.draft import Draft
from kandev_trio.session.state import CheckingMerge, FolderUse

_RESTORED = "the session's folder was gone, and has been checked out again without unsaved changes"
_COPY_RESTORED = (
    "the session's folder was gone, and has been made again from the work that had come back"
)


def worktree_of(record: SessionRecord) -> Worktree:
    """Raises InvalidRequest if the session has none."""
    if record.worktree is None:
        why = "is archived, and has" if record.archived else f"works in {record.cwd} itself, with"
        raise InvalidRequest(f"{record.name} {why} no worktree")
    return record.worktree


def worktree_prepared(
    draft: Draft, warnings: Sequence[str], *, restored: bool, filled: bool
) -> None:
    """Git has had to mend the worktree: it was gone (`restored`), or had no files (`filled`)."""
    warn(draft, (_RESTORED, *warnings) if restored else warnings)
    worktree = worktree_of(draft.record)
    if worktree.synced is None:
        if filled:
            draft.record = evolve(draft.record, pending_setup=worktree.setup)
        if restored:
            _retire_agent_of_deleted_folder(draft)
    elif filled:  # Only the mirror was gone. The next fetch brings all that it lacks.
        bare = Snapshot(tip=worktree.synced.tip, tree=worktree.synced.tip)
        has_run = worktree.unfetched or bool(draft.record.last_runtime or draft.state.agent)
        _save(draft, evolve(worktree, synced=bare, unfetched=has_run, is_lent=False))


def tell_warnings(draft: Draft) -> None:
    """Put the worktree's warnings into the active turn, which somebody may be watching."""
    worktree = draft.record.worktree
    if worktree and worktree.warnings and draft.state.active:
        for warning in worktree.warnings:
            draft.emit(AgentNotice(code="worktree", message=warning), draft.head)
        _save(draft, evolve(worktree, warnings=()))


def measured(draft: Draft, found: Measurement | None) -> None:
    """Git has said how the work stands, or with None it could not."""
    draft.record = work.with_measurement(draft.record, found)


def replace_setup(draft: Draft, command: str) -> None:
    """Correct a setup command that has not succeeded."""
    worktree = worktree_of(draft.record)
    if draft.record.pending_setup is None or draft.state.active:
        raise InvalidRequest(f"{draft.record.name} has no failed setup command to replace")
    draft.record = evolve(
        draft.record, worktree=evolve(worktree, setup=command), pending_setup=command
    )


def relocated(draft: Draft, record: SessionRecord) -> None:
    """The home or the project has moved, and `record` has the session's new paths."""
    before, conversation = draft.record.works_in, draft.conversation
    draft.record = evolve(
        draft.record, cwd=record.cwd, worktree=record.worktree, there=record.there
    )
    is_tied = conversation.id and recognise(conversation.known_as).keeps_first_folder
    if is_tied and draft.record.works_in != before:
        agent_process.leave_conversation(draft, with_recap=True)


def followed(draft: Draft, real: Mapping[str, str]) -> None:
    """The project has moved, and left a link. `real` says where its stored paths now lead."""
    record = draft.record
    if worktree := record.worktree:
        repository, origin, git_dir = (real.get(it, it) for it in projects_paths(record))
        worktree = evolve(worktree, repository=repository, origin=origin, git_dir=git_dir)
        relocated(draft, evolve(record, worktree=worktree))
    else:
        relocated(draft, evolve(record, cwd=real.get(record.cwd, record.cwd)))


def projects_paths(record: SessionRecord) -> tuple[str, ...]:
    """The stored paths that lie in the person's project."""
    worktree = record.worktree
    return (worktree.repository, worktree.origin, worktree.git_dir) if worktree else (record.cwd,)


def located(draft: Draft, there: RemotePaths) -> None:
    """The session's machine has said where its folder really is."""
    draft.record = evolve(draft.record, there=there)


# A private copy.


def copy_made(draft: Draft, snapshot: Snapshot, warnings: Sequence[str]) -> None:
    """There was no private copy. Now there is, and it needs its setup."""
    warn(draft, (_COPY_RESTORED, *warnings) if draft.record.there else warnings)
    tell_warnings(draft)
    worktree = worktree_of(draft.record)
    _save(draft, evolve(worktree, is_lent=False))
    fetched(draft, snapshot, (), is_all=True)
    draft.record = evolve(draft.record, pending_setup=worktree.setup)
    _retire_agent_of_deleted_folder(draft)


def copy_updated(draft: Draft, snapshot: Snapshot) -> None:
    """The copy has taken up what was changed in the mirror."""
    _save(draft, evolve(worktree_of(draft.record), synced=snapshot))


def copy_may_change(draft: Draft) -> None:
    """Something is about to run in the session's folder. If that is a copy, the mirror will lag."""
    if (worktree := draft.record.worktree) and worktree.synced:
        is_lent = isinstance(draft.state.phase, CheckingMerge)
        _save(draft, evolve(worktree, unfetched=worktree.unfetched or not is_lent, is_lent=is_lent))


def copy_followed(draft: Draft) -> None:
    """The copy has taken up what a merge has left, and nothing has run in it since."""
    _save(draft, evolve(worktree_of(draft.record), unfetched=False))


def copy_restored(draft: Draft) -> None:
    """The copy is again as it was before a merge's check."""
    _save(draft, evolve(worktree_of(draft.record), is_lent=False))


def fetch_is_incomplete(draft: Draft) -> None:
    """The copy has work that the mirror lacks, or has only in part. That holds until `fetched`."""
    if worktree := draft.record.worktree:
        _save(draft, evolve(worktree, unfetched=True, is_partial=True))


def fetched(
    draft: Draft,
    snapshot: Snapshot,
    only_there: Sequence[Loss],
    state: CopyState | None = None,
    *,
    is_all: bool,
) -> None:
    """The mirror has taken up the copy's work. That is not all if something still runs there."""
    if worktree := draft.record.worktree:
        worktree = evolve(worktree, synced=snapshot, only_there=tuple(only_there))
        if is_all:
            worktree = evolve(worktree, unfetched=False, is_partial=False)
        _save(draft, evolve(worktree, copy_state=state or CopyState()))


def fetch_failed(draft: Draft, problem: str) -> None:
    """The work stays in the copy, and the next turn or `diff` tries again."""
    message = f"the work could not be brought back: {problem}"
    draft.emit(AgentNotice(code="worktree", message=message), draft.state.active_turn)


def update_failed(draft: Draft, problem: str) -> None:
    """The turn goes on with the copy as it is, so that its agent can be asked to mend that."""
    message = f"the session's copy could not be brought up to date: {problem}"
    draft.emit(AgentNotice(code="worktree", message=message), draft.state.active_turn)


def check_copy_can_merge(record: SessionRecord, into: str, why_unfetched: str | None) -> None:
    """Raise MergeRefused if the mirror lacks work, or a worktree in the copy's state would be."""
    worktree, where = worktree_of(record), record.works_in
    if worktree.is_partial:
        raise MergeRefused(f"only a part of the work in {where} has come back; {why_unfetched}")
    worktree.copy_state.check_can_merge(where, worktree.branch, into)


# A removal. It has the folder to itself, from `occupy` until `vacate`.


def check_is_free(draft: Draft) -> None:
    """Raise InvalidRequest if a removal has the folder."""
    if draft.state.folder_use:
        raise InvalidRequest(f"{draft.record.name} is being {draft.state.folder_use}")


def occupy(draft: Draft, use: FolderUse) -> None:
    """Take no more turns, so that what is checked stays true until it is deleted."""
    check_is_free(draft)
    draft.state.folder_use = use


def vacate(draft: Draft) -> None:
    draft.state.folder_use = None


def archive(draft: Draft) -> None:
    """End a removal by keeping the record. It forgets the worktree, whose path may be reused."""
    if worktree := draft.record.worktree:
        draft.record = evolve(draft.record, worktree=None, former_origin=worktree.origin)
    draft.record = evolve(draft.record, archived=True)


def _retire_agent_of_deleted_folder(draft: Draft) -> None:
    if draft.state.agent and draft.agent.is_replaceable:
        agent_process.retire(draft, Reason.FOLDER_RESTORED)


def warn(draft: Draft, warnings: Sequence[str]) -> None:
    """Keep warnings until `tell_warnings`."""
    worktree = worktree_of(draft.record)
    _save(draft, evolve(worktree, warnings=(*worktree.warnings, *warnings)))


def _save(draft: Draft, worktree: Worktree) -> None:
    if worktree != draft.record.worktree:
        draft.record = evolve(draft.record, worktree=worktree)
