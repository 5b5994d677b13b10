"""What a boot does about the turns that earlier boots left open or interrupted."""

import logging
from collections.abc import Callable

from kandev_trio.backend.sessions.listeners import Listeners
from kandev_trio.backend.sessions.registry import Sessions
from kandev_trio.backend.sessions.session import Session
from kandev_trio.protocol.errors import Unavailable
from kandev_trio.runtime.executions import Executions
from kandev_trio.runtime.runtime import Runtime
from kandev_trio.session import folder, keeping, resuming, transitions
from kandev_trio.session.chains import NextTurn
from kandev_trio.storage import catalog
from kandev_trio.storage.store import Store
from kandev_trio.support.home import Home
from kandev_trio.workspace import relocation

log = logging.getLogger(__name__)


def adopt_what_was_kept(
    sessions: Sessions,
    store: Store,
    earlier: Callable[[str], Runtime | None],
    executions: Executions,
) -> list[Session]:
    """Load the sessions that earlier boots left open, and give them their kept executions."""
    left_open = [sessions.load(entry) for entry in catalog.left_open(store)]
    for session in left_open:
        state, agent = session.state, session.state.agent
        check = state.active if state.active and state.active.command_runs else None
        agents_runtime = earlier(agent.runtime) if agent else None
        checks_runtime = earlier(check.command_runtime) if check else None
        if (agent and not agents_runtime) or (check and not checks_runtime):
            continue
        if agent and agents_runtime:
            counts = (state.frames_stored, state.commands_sent, state.unconfirmed)
            session.execution = executions.adopt(
                agent.execution_id, agents_runtime, session.id, *counts
            )
        if check and checks_runtime:
            session.command = executions.adopt(check.command_execution, checks_runtime, session.id)
        session.apply(keeping.inherit)
    return left_open


async def close_what_was_not_kept(
    session: Session, listeners: Listeners, queues_stop: str | None
) -> None:
    """Record the ends that nobody was there for. `queues_stop` is the reason, if they do."""
    state = session.state
    had_process = state.agent or (state.active and state.active.command_runs)
    if had_process and not (session.execution or session.command):
        session.apply(transitions.recover)
        return
    for execution, listener in listeners.of(session):
        if execution.runtime.fate or execution.runtime.is_dismissed:
            await execution.recover(listener)
    if queues_stop:
        session.apply(transitions.recover, queues_stop)


def turns_to_resume(session: Session) -> list[NextTurn]:
    """For a person's `resume`: the turns that take up the interrupted ones."""
    prompt_of = session.repository.prompt_of
    return [resuming.by_a_person(turn, prompt_of(turn)) for turn in session.state.interrupted]


def follow_the_home(sessions: Sessions, store: Store, home: Home) -> None:
    """If the home has been moved or copied, make its sessions work in it, and nowhere else."""
    if any(relocation.is_stray(path, home) for path in catalog.worktree_paths(store)):
        every = sessions.every()
        records = relocation.relocate([session.state.record for session in every], home)
        for session, record in zip(every, records, strict=True):
            if record != session.state.record:
                session.apply(folder.relocated, record)


def resume_what_we_interrupted(sessions: Sessions, store: Store) -> None:
    """For `--resume-stopped`. A session that cannot be resumed stays stopped, and alone."""
    for entry in catalog.interrupted(store):
        try:
            _resume_unasked(sessions.load(entry))
        except Unavailable:
            return  # The shutdown has begun.
        except Exception:
            log.exception("internal error; not resuming", extra={"session_id": entry.id})


def _resume_unasked(session: Session) -> None:
    record, prompt_of = session.state.record, session.repository.prompt_of
    if record.archived or not (
        session.state.interrupted and resuming.resumes_unasked(record, session.state.interrupted[0])
    ):
        return
    first, *rest = session.state.interrupted
    crashes = resuming.crashes_so_far(first, prompt := prompt_of(first))
    if crashes > resuming.MOST_RESUMES_AFTER_CRASHES:
        message = "not resuming %r by itself: its turn has been through %d crashes"
        log.warning(message, record.name, crashes, extra=session.log_fields(first.id))
        return
    turns = [resuming.unasked(first, prompt, crashes)]
    turns += [resuming.unasked(turn, prompt_of(turn)) for turn in rest]
    session.apply(transitions.resume, turns, fresh=False)
