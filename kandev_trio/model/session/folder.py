"""The transitions that concern a session's folder. See `transitions` for what one is."""

from collections.abc import Sequence

from kandev_trio.model.events import AgentNotice
from kandev_trio.model.records import SessionRecord
from kandev_trio.model.session.step import Step
from kandev_trio.model.values import evolve

_RESTORED = "the session's folder was gone, and has been checked out again without unsaved changes"


def worktree_prepared(step: Step, warnings: Sequence[str], *, restored: bool) -> None:
    """The warnings wait for the next turn. If `restored`, any agent is in a deleted folder."""
    worktree, agent = step.state.record.worktree, step.state.agent
    assert worktree is not None
    waiting = (*worktree.warnings, *([_RESTORED] if restored else []), *warnings)
    step.update_record(worktree=evolve(worktree, warnings=waiting))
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
    if step.state.last_turn or step.state.removing:
        return False
    step.state.removing = True
    return True
