"""The requests that create, read and change sessions.

A new session is stored before git makes its worktree. So whatever a crash leaves has an owner,
whose next turn finishes the checkout, and no clean-up has to guess what it may delete.
"""

import hashlib
import logging
import os
import re
import secrets
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import attrs
import trio

from kandev_trio.backend import sandboxes
from kandev_trio.backend.boot import Boot
from kandev_trio.backend.folders import SandboxedCopy, WorktreeFolder, folder_of
from kandev_trio.backend.live_session import LiveSession
from kandev_trio.protocol import limits
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.events import timestamp
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.mcp import McpServer
from kandev_trio.protocol.merges import Measurement
from kandev_trio.protocol.records import SessionRecord, WorkRecord
from kandev_trio.protocol.rules import sift_allow_rules
from kandev_trio.protocol.settings import Policy, SettingChanges, Settings
from kandev_trio.protocol.values import evolve
from kandev_trio.session import approvals, caps, fallback, folder, transitions, work
from kandev_trio.session.state import FolderUse
from kandev_trio.storage import catalog
from kandev_trio.support.shutdown import AGENTS
from kandev_trio.workspace.checkout import environment_warnings
from kandev_trio.workspace.git import on_thread
from kandev_trio.workspace.paths import existing_folder, resolve_each
from kandev_trio.workspace.worktrees import Source

log = logging.getLogger(__name__)


def get(boot: Boot, request: r.GetSession) -> SessionInfo:
    return boot.sessions.find(request.session_id).info


async def list_all(boot: Boot, request: r.ListSessions) -> r.SessionList:
    archived_too = request.all or request.since is not None
    found = [session.info for session in await boot.sessions.every(archived_too=archived_too)]
    if request.since is not None:
        earliest = timestamp(max(0, boot.options.wall_clock() - request.since))
        found = [each for each in found if each.open_turns or each.updated_at >= earliest]
    found.sort(key=lambda session: session.updated_at, reverse=True)
    if request.cwd is not None:
        # A project may have moved, and left a link in its place.
        stored = {path for each in found for path in (each.cwd, each.origin) if path}
        real = await resolve_each(stored, "/") or {}
        names = {request.cwd, *(path for path in real if real[path] == request.cwd)}
        found = [each for each in found if not names.isdisjoint((each.cwd, each.origin))]
    return r.SessionList(sessions=tuple(found))


async def update(boot: Boot, request: r.UpdateSession) -> SessionInfo:
    session = boot.sessions.find(request.session_id)
    request = request.rebased(session.state.record.settings)
    settings = session.state.record.settings.changed_by(request)
    _check_has_worktree(settings, has_worktree=session.state.record.worktree is not None)
    if settings != session.state.record.settings:
        _check_settings(boot, evolve(session.state.record, settings=settings))
    session.apply(transitions.change_settings, settings)
    _tell_of_skipped_rules(session, request)
    boot.give_environment(session, request.env)
    await boot.store.committed()
    sandboxes.tell_rules(boot, session)
    return session.info


def offer_tools(boot: Boot, session_id: str, servers: Mapping[str, McpServer]) -> None:
    """For a host program: give the session's agents these servers too. Raises InvalidRequest."""
    session = boot.sessions.find(session_id)
    if session.state.record.settings.machine:
        raise InvalidRequest("tools are for agents on this machine")
    session.apply(transitions.tools_given)
    session.tool_servers = servers


async def create(boot: Boot, request: r.CreateSession) -> SessionInfo:
    """A refusal leaves nothing behind."""
    wanted = trio.CancelScope()
    try:
        return await boot.tasks.run_to_completion(partial(_add_once, boot, request, wanted))
    finally:
        wanted.cancel()  # If the client has given up, so does the checkout.


async def _add_once(boot: Boot, request: r.CreateSession, wanted: trio.CancelScope) -> SessionInfo:
    # The id follows from `request_id`, so that a repeat finds the session, also in a later boot.
    seed = request.request_id or secrets.token_hex()
    session_id = f"s_{hashlib.sha256(seed.encode()).hexdigest()[:12]}"
    # A repeat waits for the first, which may yet take its session back.
    async with boot.lock(f"create {session_id}"):
        if boot.sessions.is_taken(session_id):
            session = boot.sessions.find(session_id)
        elif request.worktree:
            return await _add_with_worktree(
                boot, await _new_record(boot, session_id, request), request, wanted
            )
        else:
            session = await boot.sessions.add(await _new_record(boot, session_id, request))
            _tell_of_skipped_rules(session, request)
        boot.give_environment(session, request.env)
        return session.info


async def _add_with_worktree(
    boot: Boot, record: SessionRecord, request: r.CreateSession, wanted: trio.CancelScope
) -> SessionInfo:
    source = await boot.worktrees.inspect_source(
        record.cwd, request.base, request.into, request.env
    )
    source, warnings = await _with_uncommitted_work(boot, source)
    if not (request.setup or request.machine):
        env = os.environ if request.env is None else request.env
        warnings += await on_thread(environment_warnings, Path(source.repository), env)
    async with boot.lock("worktree paths"):  # From choosing a path until it is stored.
        worktree, cwd = boot.worktrees.plan(source, record.name, catalog.worktree_paths(boot.store))
        worktree = evolve(
            worktree, setup=request.setup, is_target_named=bool(request.into), warnings=warnings
        )
        if request.machine or request.sandbox:  # It is a mirror from its first checkout on.
            worktree = evolve(worktree, synced=worktree.last_synced, is_sandboxed=request.sandbox)
        record = evolve(record, work=WorkRecord(measured=Measurement(tree="", has_changed=False)))
        session = await boot.sessions.add(
            evolve(record, worktree=worktree, cwd=cwd, pending_setup=request.setup)
        )
        boot.give_environment(session, request.env)
        _tell_of_skipped_rules(session, request)
    try:
        with wanted:
            await WorktreeFolder(boot, session).check_out(is_new=True)
            if request.into:
                await boot.worktrees.make_target(worktree, request.into, request.env)
            if request.sandbox:
                await SandboxedCopy(boot, session).send()
            return session.info
        raise InvalidRequest("the client gave up while the worktree was being made")
    except BaseException:
        with boot.shutdown.shield_until(AGENTS):
            await _take_back(boot, session)
        raise


async def _with_uncommitted_work(boot: Boot, source: Source) -> tuple[Source, tuple[str, ...]]:
    """If the base is another session's branch, commit its work first, or else warn."""
    entries = catalog.mentioning(boot.store, source.base_branch) if source.base_branch else []
    for other in list(map(boot.sessions.load, entries)):
        record, worktree = other.state.record, other.state.record.worktree
        if worktree and (worktree.branch, worktree.git_dir) == (source.base_branch, source.git_dir):
            if not (other.state.queue or other.state.folder_use):
                env, subject = boot.environment_of(other), work.subject(record)
                with suppress(InvalidRequest):  # Its folder may be gone.
                    if commit := await boot.worktrees.commit_all(worktree, env, subject):
                        return attrs.evolve(source, base=commit), ()
            return source, (f"this starts without what {record.name} has not committed yet",)
    return source, ()


async def _take_back(boot: Boot, session: LiveSession) -> None:
    """Remove a session that was never handed out. It stays if somebody else has used it."""
    worktree, env = folder.worktree_of(session.state.record), boot.environment_of(session)
    if session.state.last_turn or session.state.folder_use:
        return
    with session.occupied(FolderUse.REMOVED):
        if not (await boot.worktrees.losses(worktree, env) or boot.sessions.guests_of(session)):
            await folder_of(boot, session).release()
            await boot.sessions.remove(session)
            boot.here.set_environment(session.id, None)


async def _new_record(boot: Boot, session_id: str, request: r.CreateSession) -> SessionRecord:
    if request.command is None:
        agent = boot.config_file.agent(request.agent).name
    elif request.agent is not None:
        raise InvalidRequest("give an agent or a command, not both")
    elif not request.command or not request.command[0]:
        raise InvalidRequest("the agent's command is empty")
    else:
        agent = Path(request.command[0]).name
    policy = Policy.ALLOW if request.sandbox else Policy.ASK
    settings = Settings(permissions=policy).changed_by(request)
    _check_has_worktree(settings, has_worktree=request.worktree)
    cwd, created_at = await _checked_cwd(boot, request, settings.machine), boot.now()
    record = SessionRecord(
        id=session_id,
        name=_new_name(boot, request.name, agent),
        agent=agent,
        command=request.command,
        cwd=cwd,
        settings=settings,
        created_by=request.created_by,
        created_at=created_at,
        updated_at=created_at,
    )
    _check_settings(boot, record)
    if settings.sandbox:
        await sandboxes.check_can_start(boot, record, request.env)
    return record


def _check_has_worktree(settings: Settings, *, has_worktree: bool) -> None:
    for name in ("auto_merge", "protect"):
        if getattr(settings, name) and not has_worktree:
            raise InvalidRequest(f"{name} needs a worktree, and the session has none")


def _check_settings(boot: Boot, record: SessionRecord) -> None:
    """Refuse now what would otherwise fail only in the night."""
    if name := fallback.agent_for(record, boot.options.config):
        try:
            boot.config_file.agent(name)
        except InvalidRequest as unknown:
            origin = " in config.toml" if record.settings.fallback is None else ""
            raise InvalidRequest(f"fallback{origin}: {unknown}") from None
    check_caps(boot, record)


def check_caps(boot: Boot, record: SessionRecord) -> None:
    """Refuse a cap that is known to have no effect on the session's agent, or on its fallback."""
    config = boot.options.config
    if caps.limits(record, config).max_cost:
        for role, agent in _agents_of(boot, record).items():
            caps.check_can_count(record, config, agent, role)


def plan_warning(boot: Boot, record: SessionRecord) -> str | None:
    """What to tell the sender of a prompt, if `max_plan` is known not to bind the agent."""
    config = boot.options.config
    agent = _agents_of(boot, record).get("agent") if caps.limits(record, config).max_plan else None
    return caps.plan_warning(record, config, agent) if agent else None


def _agents_of(boot: Boot, record: SessionRecord) -> dict[str, Agent]:
    """By their roles. One that has left `config.toml` is left out: its turn will say so."""
    agents = {}
    with suppress(InvalidRequest):
        agents["agent"] = boot.config_file.agent_of(record)
        if name := fallback.agent_for(record, boot.options.config):
            agents["fallback"] = boot.config_file.agent(name)
    return agents


def _tell_of_skipped_rules(session: LiveSession, request: SettingChanges) -> None:
    if warning := sift_allow_rules(request.allow or ()).warning:
        log.warning("%s", warning, extra=session.log_fields())
        session.apply(approvals.tell_of_skipped_rules, warning)


async def _checked_cwd(boot: Boot, request: r.CreateSession, machine: str | None) -> str:
    """A folder on another machine is looked for by each turn, so that may be off now."""
    if machine is not None:
        boot.config_file.machine(machine)
    if machine is None or request.worktree:
        cwd = await existing_folder(request.cwd)
        if Path(cwd).is_relative_to(boot.options.home.sandboxes):
            # Git, or the agent, would run whatever that folder's settings name.
            raise InvalidRequest(
                f"{cwd} is a sandbox's; to build on its work, use its branch as the base"
            )
        return cwd
    if not request.cwd.startswith(("/", "~")):
        problem = f"cwd must be an absolute path, or begin with ~: {request.cwd!r}"
        raise InvalidRequest(problem).about("cwd")
    return request.cwd


def _new_name(boot: Boot, wanted: str | None, agent: str) -> str:
    if wanted is None:
        stem = re.sub(r"\W+", "-", agent).strip("-")[:16] or "agent"
        while boot.sessions.is_taken(name := f"{stem}-{secrets.token_hex(2)}"):
            pass
        return name
    is_plain = wanted == wanted.strip() and wanted.isprintable() and not wanted.startswith("-")
    if not (is_plain and 0 < len(wanted) <= limits.NAME_CHARACTERS):
        raise InvalidRequest(
            f"{wanted!r} cannot name a session: use 1 to {limits.NAME_CHARACTERS} printable "
            "characters, with no space at either end and no '-' first"
        )
    boot.sessions.check_name_is_free(wanted)
    return wanted
