"""The transitions that concern a session's folder. See `transitions` for what one is."""

from collections.abc import Sequence

from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.events import AgentNotice
from kandev_trio.protocol.records import SessionRecord, Snapshot, Squash, Worktree
from kandev_trio.protocol.values import evolve
from kandev_trio.session.step import Step

_RESTORED = "the session's folder was gone, and has been checked out again without unsaved changes"


def worktree_prepared(step: Step, warnings: Sequence[str], *, restored: bool, filled: bool) -> None:
    """The warnings wait for the next turn. If `restored`, any agent is in a deleted folder."""
    worktree, agent = step.state.record.worktree, step.state.agent
    assert worktree is not None
    waiting = (*worktree.warnings, *([_RESTORED] if restored else []), *warnings)
    step.update_record(worktree=evolve(worktree, warnings=waiting))
    if worktree.synced:  # Only the mirror was gone. The next fetch brings all that it lacks.
        if filled:
            bare = Snapshot(tip=worktree.synced.tip, tree=worktree.synced.tip)
            step.update_record(worktree=evolve(worktree, synced=bare, unfetched=True))
        return
    if filled:
        step.update_record(pending_setup=worktree.setup)
    if restored and agent and agent.is_replaceable and not agent.stop_reason:
        step.update_agent(stop_reason="folder_restored")


def tell_warnings(step: Step) -> None:
    """A turn has begun, so somebody may be watching."""
    worktree = step.state.record.worktree
    if worktree and worktree.warnings:
        for warning in worktree.warnings:
            step.emit(AgentNotice(code="worktree", message=warning), step.state.active_turn)
        step.update_record(worktree=evolve(worktree, warnings=()))


def relocated(step: Step, record: SessionRecord) -> None:
    """The home has been moved or copied, and this record has the session's paths in it."""
    step.update_record(cwd=record.cwd, worktree=record.worktree)


def abandon_creation(step: Step) -> bool:
    """Begin to remove a session whose worktree was not made, unless somebody else has used it."""
    if step.state.last_turn or step.state.removing or step.state.merging:
        return False
    step.state.removing = True
    return True


def worktree_of(record: SessionRecord) -> Worktree:
    """Raises InvalidRequest if the session has none."""
    if record.worktree is None:
        why = "is archived, and has" if record.archived else f"works in {record.cwd} itself, with"
        raise InvalidRequest(f"{record.name} {why} no worktree")
    return record.worktree


def check_is_free(step: Step) -> None:
    """A turn, a merge and a removal each need the folder to themselves."""
    if step.state.removing or step.state.merging:
        doing = "removed" if step.state.removing else "merged"
        raise InvalidRequest(f"{step.state.record.name} is being {doing}")


def begin_merge(step: Step) -> Worktree:
    """It takes no turn until `end_merge`, so that its files hold still."""
    worktree = worktree_of(step.state.record)
    check_is_free(step)
    if step.state.queue:
        raise InvalidRequest(f"{step.state.record.name} is running; wait for it, or cancel it")
    step.state.merging = True
    return worktree


def squashing(step: Step, squash: Squash) -> None:
    """Git keeps no trace of which commits a squash stands for, so the session does."""
    worktree = worktree_of(step.state.record)
    step.update_record(worktree=evolve(worktree, squashes=(*worktree.squashes, squash)))


def end_merge(step: Step) -> None:
    """The merge is done, or has been refused."""
    step.state.merging = False


def archive(step: Step) -> None:
    """End a removal by keeping the record. It forgets the worktree, whose path may be reused."""
    if worktree := step.state.record.worktree:
        step.update_record(worktree=None, former_origin=worktree.origin)
    step.update_record(archived=True)
    step.state.removing = False
