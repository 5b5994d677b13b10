"""The transitions of a session on another machine. See `transitions` for what one is."""

from collections.abc import Sequence

from kandev_trio.protocol.events import AgentNotice
from kandev_trio.protocol.records import RemotePaths, Snapshot
from kandev_trio.protocol.values import evolve
from kandev_trio.protocol.work import Loss
from kandev_trio.session import execution, turns
from kandev_trio.session.effects import Abort
from kandev_trio.session.step import Step

_RESTORED = (
    "the session's folder on its machine was gone, and has been made again from the work that had "
    "come back"
)
_ASKED_FOR = ("user", "session_removed")


def reached(step: Step, runtime: str) -> None:
    """It has a runtime for the active turn, and nothing of it is left on the one before."""
    step.update_record(last_runtime=runtime, left_working=False)


def found(step: Step, there: RemotePaths) -> None:
    """The machine has said where the session's folder really is."""
    step.update_record(there=there)


def will_act(step: Step) -> None:
    """Something is about to be told to run on the machine, and may change the files there."""
    record = step.state.record
    if record.machine:
        step.is_durable = True
        if record.worktree and not record.worktree.unfetched:
            _update_worktree(step, unfetched=True)


def copy_made(step: Step, snapshot: Snapshot, warnings: Sequence[str]) -> None:
    """The machine had no copy of the worktree. Now it has, and that needs its set-up."""
    state = step.state
    assert state.record.worktree is not None
    if state.record.there:
        warnings = (_RESTORED, *warnings)
    for warning in warnings:
        step.emit(AgentNotice(code="worktree", message=warning), state.active_turn)
    _update_worktree(step, synced=snapshot, unfetched=False, only_there=())
    step.update_record(pending_setup=state.record.worktree.setup)
    if state.agent and state.agent.is_replaceable:  # It is in a deleted folder.
        execution.retire(step, "folder_restored")
    if state.active and not state.queue[0].started:
        step.update_active(command=state.record.pending_setup)


def sent(step: Step, snapshot: Snapshot) -> None:
    """The copy has taken up what was changed in the mirror."""
    _update_worktree(step, synced=snapshot)


def fetched(step: Step, snapshot: Snapshot, only_there: Sequence[Loss], *, is_all: bool) -> None:
    """The mirror has taken up the copy's work. That is not all if something still runs there."""
    _update_worktree(step, synced=snapshot, only_there=only_there)
    if is_all:
        _update_worktree(step, unfetched=False)


def fetch_failed(step: Step, problem: str) -> None:
    """The work stays on the machine, and the next turn or `diff` tries again."""
    message = f"the work could not be brought back from the machine: {problem}"
    step.emit(AgentNotice(code="worktree", message=message), step.state.active_turn)


def give_up_if_cut_off(step: Step) -> None:
    """A person's cancel or removal does not wait for a link. The stop is owed to the machine."""
    state = step.state
    if not (state.record.machine and state.agent and state.agent.detached):
        return
    if state.is_with_agent and state.queue[0].cancel == "user":
        execution.retire(step, "user")
        turns.end(step, state.queue[0], turns.facts_now(step))
        step.do(Abort(None))
    elif state.agent.stop_reason in _ASKED_FOR or (state.agent.stop_reason and state.removing):
        step.do(Abort(None))


def _update_worktree(step: Step, **changes: object) -> None:
    worktree = step.state.record.worktree
    if worktree and (changed := evolve(worktree, **changes)) != worktree:  # type: ignore  # FIXME
        step.update_record(worktree=changed)
