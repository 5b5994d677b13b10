"""The requests before and after a command that a person runs in a session's folder."""

from kandev_trio.backend import sandboxes
from kandev_trio.backend.boot import Boot
from kandev_trio.backend.folders import WorktreeFolder, folder_of
from kandev_trio.protocol import limits
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.link import FaultError
from kandev_trio.protocol.values import evolve
from kandev_trio.sandbox import hosts
from kandev_trio.session import approvals, folder


async def enter(boot: Boot, request: r.EnterSession) -> r.Entrance:
    session = boot.sessions.find(request.session_id)
    record = session.state.record
    if record.archived:
        raise InvalidRequest(f"{record.name} is archived, so nothing more runs in it")
    if machine := record.settings.machine:
        raise InvalidRequest(f"{record.name} runs on the machine {machine}, not on this one")
    session.apply(folder.check_is_free)
    if not session.state.queue:
        try:
            await folder_of(boot, session).prepare(boot.here.own)
        except FaultError as problem:
            raise InvalidRequest(str(problem)) from None
    if not record.settings.sandbox:
        return r.Entrance(cwd=record.cwd, sandbox=None)
    await session.change(folder.copy_may_change)
    box = sandboxes.for_agent(boot, sandboxes.sandbox_of(boot, session, {}), {})
    without_keys = evolve(box, agent=evolve(box.agent, env={}))
    return r.Entrance(cwd=session.state.record.works_in, sandbox=without_keys)


async def leave(boot: Boot, request: r.LeaveSession) -> r.Done:
    session = boot.sessions.find(request.session_id)
    rules = sandboxes.host_rules(boot, session.state.record.settings)
    for host in request.blocked[: limits.BLOCKED_HOSTS]:
        session.apply(approvals.host_blocked, hosts.blocked(host, rules))
    files = folder_of(boot, session)
    if isinstance(files, WorktreeFolder) and not (session.state.queue or session.state.folder_use):
        await files.bring_back(insist=True)  # A turn that runs does both as it ends.
        await files.measure()
    return r.Done()
