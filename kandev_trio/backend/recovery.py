"""How a boot starts: it goes on with the turns that earlier boots kept, and closes all others."""

import logging
from functools import partial

import trio

from kandev_trio.backend import listeners, sandboxes
from kandev_trio.backend.boot import Boot
from kandev_trio.backend.folders import WorktreeFolder, folder_of
from kandev_trio.backend.live_session import LiveSession
from kandev_trio.protocol.errors import InvalidRequest, Unavailable
from kandev_trio.protocol.info import DISK_FULL
from kandev_trio.protocol.packets import START_NUMBER
from kandev_trio.session import chains, folder, reports, transitions
from kandev_trio.storage import catalog
from kandev_trio.support.shutdown import AT_ONCE
from kandev_trio.workspace import worktrees

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 10


async def recover(boot: Boot) -> None:
    """Return when sessions can run. If this raises, the turns that were kept keep their lease."""
    left_open = [boot.sessions.load(entry) for entry in catalog.left_open(boot.store)]
    # Before any link is up, because a runtime kills each execution that nobody owns.
    adopted = {session for session in left_open if _adopt(boot, session)}
    if adopted:  # What the last boot stored for them is about to be sent.
        await boot.store.synced()
    await boot.worktrees.end_earlier_gits()
    await boot.here.start()
    boot.machines.start()  # After the sweep of the home, which would end its client programs.
    await _settle_merges(boot)  # Before their turns are closed: one may have landed.
    for session in left_open:
        if session in adopted:
            await _close_what_has_ended(boot, session)
        else:
            session.apply(transitions.recover)
    await _follow_the_home(boot)
    await _settle_merges(boot)  # Those whose checks have turned out to be over.
    with boot.shutdown.move_on_at(AT_ONCE):
        await boot.store.caught_up()
    await boot.trash.make_room()
    await boot.here.until_ready()
    for session in left_open:
        sandboxes.tell_rules(boot, session)
        for execution in session.executions:
            boot.start_execution(execution)


def open_for_requests(boot: Boot) -> None:
    """It has no checkpoint, so that no client sees a session as stopped that is being resumed."""
    boot.runtimes.stop_when_idle()
    if boot.shutdown.begun:
        return
    boot.tasks.start_soon(partial(boot.shutdown.guard, boot.publish_outage))
    boot.tasks.start_soon(boot.reclaimer.run)
    boot.tasks.start_soon(boot.trash.run)
    boot.tasks.start_soon(partial(_measure_unknown_work, boot))
    if boot.store.disk_is_full():
        log.error("%s", DISK_FULL)
    elif boot.options.resume_stopped:
        _resume_what_we_interrupted(boot)
    boot.started_at, boot.last_request_at = boot.now(), trio.current_time()


def _adopt(boot: Boot, session: LiveSession) -> bool:
    """Give a session the processes that it had. False if the runtime of one is not to be found."""
    state, agent, command = session.state, session.state.agent, session.state.command_process
    agents_runtime = boot.runtimes.find(agent.placement.runtime) if agent else None
    commands_runtime = boot.runtimes.find(command.runtime) if command else None
    if (agent and not agents_runtime) or (command and not commands_runtime):
        return False
    if agent and agents_runtime:
        execution = boot.new_execution(agents_runtime, session.id, agent.execution_id)
        execution.adopt(state.frames_stored, state.commands_sent, state.unconfirmed)
        listeners.listen_to_agent(boot, session, execution)
    if command and commands_runtime:
        execution = boot.new_execution(commands_runtime, session.id, command.execution_id)
        execution.adopt(0, START_NUMBER, ())
        listeners.listen_to_command(boot, session, execution)
    session.apply(reports.inherit)
    return True


async def _close_what_has_ended(boot: Boot, session: LiveSession) -> None:
    """Record the ends that nobody was there for."""
    queue_stops = boot.location_of(session.state.record).why_queue_stops()
    for execution in session.executions:
        if execution.runtime.exit or execution.runtime.is_dismissed:
            await execution.replay()
    if queue_stops:
        session.apply(transitions.recover, queue_stops)


async def _settle_merges(boot: Boot) -> None:
    """Complete or undo each merge that has broken off. What takes long is left to the next turn."""
    for path in boot.worktrees.unsettled():
        for session in map(boot.sessions.load, catalog.mentioning(boot.store, path)):
            worktree, files = session.state.record.worktree, folder_of(boot, session)
            if worktree and worktree.path == path and not session.state.command_process:
                assert isinstance(files, WorktreeFolder)
                try:
                    with trio.move_on_after(_SETTLE_SECONDS):
                        await files.settle(is_late=True)
                except InvalidRequest as problem:
                    about = session.log_fields()
                    log.warning("a merge has yet to be undone: %s", problem, extra=about)


async def _measure_unknown_work(boot: Boot) -> None:
    """After a crash or an upgrade. A session that runs is measured when its turn ends."""
    for session in list(map(boot.sessions.load, catalog.unmeasured(boot.store))):
        if session.state.record.worktree and not (session.state.queue or session.state.folder_use):
            await WorktreeFolder(boot, session).measure()


async def _follow_the_home(boot: Boot) -> None:
    """If the home has been moved or copied, make its sessions work in it, and nowhere else."""
    home = boot.options.home
    if any(worktrees.is_in_another_home(it, home) for it in catalog.worktree_paths(boot.store)):
        every = await boot.sessions.every(archived_too=True)
        records = worktrees.relocate([session.state.record for session in every], home)
        for session, record in zip(every, records, strict=True):
            if record != session.state.record:
                session.apply(folder.relocated, record)


def _resume_what_we_interrupted(boot: Boot) -> None:
    """For `--resume-stopped`. A session that cannot be resumed stays stopped, and alone."""
    for entry in catalog.interrupted(boot.store):
        try:
            boot.held_back.add(boot.sessions.load(entry).id)
            resume_if_equipped(boot, entry.id)
        except Unavailable:
            return  # The shutdown has begun.
        except Exception:
            log.exception("internal error; not resuming", extra={"session_id": entry.id})


def resume_if_equipped(boot: Boot, session_id: str) -> None:
    """Resume a session that is held back, unless it still lacks what its host had given it."""
    session = boot.sessions.find(session_id)
    record = session.state.record
    lacks_tools = record.has_tools and not session.tool_servers
    lacks_environment = record.has_own_environment and boot.environment_of(session) is None
    must_wait = boot.options.has_host and (lacks_tools or lacks_environment)
    if session_id in boot.held_back and not must_wait:
        boot.held_back.remove(session_id)
        _resume_unasked(session)


def _resume_unasked(session: LiveSession) -> None:
    record, prompt_of = session.state.record, session.repository.prompt_of
    if record.archived or not session.state.left_by_last_run:
        return
    first, *rest = session.state.left_by_last_run
    if not chains.is_due_at_boot(record, first):
        return
    if (crashes := chains.crashes_so_far(first)) > chains.MOST_RESUMES_AFTER_CRASHES:
        message = "not resuming %r by itself: its turn has been through %d crashes"
        log.warning(message, record.name, crashes, extra=session.log_fields(first.id))
        return
    turns = [chains.resume_unasked(first, prompt_of(first), crashes)]
    turns += [chains.resume_unasked(turn, prompt_of(turn)) for turn in rest]
    session.apply(transitions.resume, turns, fresh=False)
