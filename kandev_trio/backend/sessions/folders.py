"""Makes a session's worktree ready: when it is created, and again before each turn."""

from kandev_trio.backend.environments import Environments
from kandev_trio.backend.sessions.session import Session
from kandev_trio.session import folder
from kandev_trio.workspace.worktrees import Worktrees


async def prepare_worktree(
    worktrees: Worktrees, environments: Environments, session: Session, *, is_new: bool = False
) -> None:
    """Make a session's worktree ready, and keep its warnings. Raises InvalidRequest."""
    record = session.state.record
    assert record.worktree is not None
    # No agent works in a mirror, and its machine may have made any folder in it a link.
    cwd = record.worktree.path if record.worktree.synced else record.cwd
    prepared = await worktrees.prepare(record.worktree, cwd, environments.of(session.id))
    restored = prepared.was_missing and not is_new
    if restored or prepared.warnings or prepared.was_filled:
        session.apply(
            folder.worktree_prepared,
            prepared.warnings,
            restored=restored,
            filled=prepared.was_filled,
        )
