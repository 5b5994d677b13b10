"""The requests for a session's work: to show it, merge it, or give it up with the session."""

from functools import partial

from kandev_trio.backend.actions import turns as turn_actions
from kandev_trio.backend.boot import Boot
from kandev_trio.backend.folders import Folder, folder_of
from kandev_trio.backend.live_session import LiveSession
from kandev_trio.protocol import requests as r
from kandev_trio.protocol import work
from kandev_trio.protocol.errors import InvalidRequest, MergeRefused
from kandev_trio.protocol.merges import MergeOrder
from kandev_trio.protocol.prompts import DEFAULT_ATTEMPTS
from kandev_trio.protocol.records import TurnRecord
from kandev_trio.protocol.values import evolve
from kandev_trio.protocol.work import Loss, MergeResult, SessionDiff
from kandev_trio.session import folder, merges, transitions
from kandev_trio.session.state import FolderUse

Removal = r.RemoveSession | r.ArchiveSession


async def diff(boot: Boot, request: r.DiffSession) -> SessionDiff:
    session = boot.sessions.find(request.session_id)
    if request.merged:
        record, env = session.state.record, boot.environment_of(session)
        if not (record.work and record.work.merged):
            raise InvalidRequest(f"{record.name} has not been merged")
        return await boot.worktrees.diff_merged(record.work.merged, env, with_patch=request.patch)
    worktree, env = folder.worktree_of(session.state.record), boot.environment_of(session)
    warning = await folder_of(boot, session).bring_back()
    found = await boot.worktrees.diff(worktree, env, with_patch=request.patch)
    return evolve(found, warning="\n".join(filter(None, (warning, found.warning))) or None)


async def merge(boot: Boot, request: r.MergeSession) -> MergeResult:
    queued = await start_merge(boot, request)
    waiting = r.WaitForTurn(
        session_id=queued.session.id, turn_id=queued.turn_id, text=False, chain=True
    )
    return work.result_of_merge((await turn_actions.wait_for_turn(boot, waiting)).turn)


async def start_merge(boot: Boot, request: r.MergeFields) -> r.Queued:
    if request.fix and request.expect is not None:
        raise InvalidRequest("expect does not go with fix, which changes the result")
    if request.max_attempts is not None and not request.fix:
        raise InvalidRequest("max_attempts needs fix, which is not given")
    session = boot.sessions.find(request.session_id)
    async with boot.lock(f"merge {session.id}"):  # A repeat waits for the first.
        turn = (
            session.repository.turn_of_request(request.request_id) if request.request_id else None
        )
        try:
            turn = turn or await _queue_merge(boot, session, request)
        except MergeRefused:
            raise
        except InvalidRequest as problem:
            raise MergeRefused(str(problem)) from None
    return r.Queued(turn_id=turn.id, turn=turn.info, session=session.info, unsent=())


async def _queue_merge(boot: Boot, session: LiveSession, request: r.MergeFields) -> TurnRecord:
    boot.shutdown.admit()
    boot.store.check_room()
    merges.check_is_at_rest(session.state)
    worktree, env = folder.worktree_of(session.state.record), boot.environment_of(session)
    into = await boot.worktrees.choose_target(worktree, request.env or env, request.into)
    order = MergeOrder(
        into=into,
        squash=request.squash,
        message=request.message,
        checks=request.check is not False,
        fix=request.fix,
        max_attempts=request.max_attempts or DEFAULT_ATTEMPTS,
        expect=request.expect,
        warning=session.info.merge_warning,
    )
    turn = session.apply(
        merges.queue,
        order,
        names_target=request.into is not None,
        check=request.check if isinstance(request.check, str) else None,
        request_id=request.request_id,
    )
    session.merge_environment = request.env
    if request.fix and env is None:  # Its own has ended with an earlier supervisor.
        boot.give_environment(session, request.env)
    await boot.store.committed()
    return turn


async def list_losses(boot: Boot, request: r.ListLosses) -> r.Losses:
    session = boot.sessions.find(request.session_id)
    return await _losses(boot, session, await folder_of(boot, session).bring_back())


async def remove(boot: Boot, request: Removal) -> r.Removed:
    """Remove or archive a session, with its worktree; and of its work, only what was given up."""
    removed = await boot.tasks.run_to_completion(partial(_remove, boot, request))
    await boot.reclaimer.finished()
    return removed


async def _remove(boot: Boot, request: Removal) -> r.Removed:
    boot.shutdown.admit()
    session = boot.sessions.find(request.session_id)
    boot.reclaimer.make_room()
    with session.occupied(FolderUse.REMOVED):
        with boot.location_of(session.state.record).reserved():
            removed = await _stop_and_release(boot, session, folder_of(boot, session), request)
        if isinstance(request, r.ArchiveSession):
            await session.change(folder.archive)
        else:
            await boot.sessions.remove(session)
    boot.here.set_environment(session.id, None)
    session.tool_servers = {}
    boot.reclaimer.wake()
    return removed


async def _stop_and_release(
    boot: Boot, session: LiveSession, files: Folder, request: Removal
) -> r.Removed:
    """Look twice: before the agent is stopped, so that a refusal changes nothing, and after."""
    bring_back = partial(
        files.bring_back, insist=True, hurry=request.force and request.expect is None
    )
    warning = await bring_back()
    await _given_up(boot, session, request, warning)
    turns, was_at_rest = work.of_turns(session.state.queue), session.is_at_rest
    await session.change(transitions.stop_for_removal)
    await session.changes.until(lambda: not (session.state.queue or session.state.agent))
    if not (worktree := session.state.record.worktree):
        return r.Removed(losses=turns)
    await boot.worktrees.interrupt(worktree)
    if not (was_at_rest or warning):  # The agent may have written as it went.
        warning = await bring_back()
    lost = await _given_up(boot, session, request, warning)
    trash = None
    if not request.force or request.expect is not None:  # Nobody has given up the ignored files.
        trash = await files.move_unkept_to_trash()
        boot.trash.filled()
    return r.Removed(
        losses=turns + lost, left=await files.release(), trash=str(trash) if trash else None
    )


async def _given_up(
    boot: Boot, session: LiveSession, request: Removal, warning: str | None
) -> tuple[Loss, ...]:
    """What would be lost now. Raises InvalidRequest unless the request gives all of it up."""
    found = await _losses(boot, session, warning)
    if found.refusal:
        raise InvalidRequest(found.refusal)
    work.check(session.state.record.name, found.losses, force=request.force, expect=request.expect)
    return found.losses


async def _losses(boot: Boot, session: LiveSession, warning: str | None) -> r.Losses:
    """`warning` says why a private copy may have work that we have not seen."""
    lost: tuple[Loss, ...] = ()
    record, refusal = session.state.record, None
    if worktree := record.worktree:
        lost = await boot.worktrees.losses(worktree, boot.environment_of(session))
        lost += worktree.only_there
        if warning:
            where = record.settings.machine or "sandbox"
            lost += (Loss(kind="unfetched", name=where, detail=warning),)
        refusal = work.occupied(worktree.path, boot.sessions.guests_of(session))
    return r.Losses(losses=work.of_turns(session.state.queue) + lost, refusal=refusal)
