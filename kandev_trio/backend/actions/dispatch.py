"""What each request does. The library and the gateway both come through `perform`."""

import inspect
import os
from collections.abc import Callable
from typing import Any, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.backend.actions.creation import (
    create_session,
    create_session_in_worktree,
    existing_folder,
)
from kandev_trio.backend.actions.probe import describe_agent, probe_agent
from kandev_trio.backend.actions.removal import remove_session
from kandev_trio.backend.actions.report import report_session
from kandev_trio.backend.boot import Boot
from kandev_trio.backend.sessions import recovery
from kandev_trio.backend.sessions.session import Session
from kandev_trio.model import limits
from kandev_trio.model import requests as r
from kandev_trio.model.errors import InvalidRequest, Unsupported
from kandev_trio.model.info import SessionInfo
from kandev_trio.model.mcp import parse_mcp_servers
from kandev_trio.model.prompts import check_prompt
from kandev_trio.model.records import PromptRecord
from kandev_trio.version import VERSION

R = TypeVar("R")


def _commit(session: Session) -> None:
    session.commit()
    session.services.store.check()


def update_session(boot: Boot, request: r.UpdateSession) -> SessionInfo:
    boot.check_running()
    session = boot.session(request.session_id)
    record = session.ledger.record
    servers = record.mcp_servers
    if request.mcp_servers is not None:
        servers = parse_mcp_servers(request.mcp_servers, "mcp_servers")
    # An empty string goes back to the agent's default.
    model = record.model if request.model is None else request.model or None
    mode = record.mode if request.mode is None else request.mode or None
    if (model, mode, servers) != (record.model, record.mode, record.mcp_servers):
        ready = session.execution.ready if session.execution else None
        if ready and not ready.abilities.can_continue:
            raise InvalidRequest(
                "new settings need a new agent process, and this agent cannot load its "
                "conversation into one; start a new session"
            )
        record.model, record.mode, record.mcp_servers = model, mode, servers
        session.retire_execution("settings_changed")
    record.permissions = request.permissions or record.permissions
    session.permissions.apply_policy()
    session.ledger.save()
    _commit(session)
    return session.info


def get_session(boot: Boot, request: r.GetSession) -> SessionInfo:
    return boot.session(request.session_id).info


def list_sessions(boot: Boot, request: r.ListSessions) -> r.Sessions:
    sessions = [session.info for session in boot.all_sessions()]
    sessions.sort(key=lambda session: session.updated_at, reverse=True)
    if request.cwd is not None:
        sessions = [each for each in sessions if request.cwd in (each.cwd, each.origin)]
    return r.Sessions(sessions=tuple(sessions))


def send_prompt(boot: Boot, request: r.SendPrompt) -> r.Queued:
    session = boot.session(request.session_id)
    session.check_kept()
    check_prompt(request.prompt, request.attachments)
    r.check_seconds(request.timeout, "timeout")
    boot.check_running()
    boot.services.availability.check()
    if len(session.queue) > limits.QUEUED_TURNS:
        raise InvalidRequest(
            f"the session has {limits.QUEUED_TURNS} turns queued, which is the limit"
        )
    unsent = tuple(turn.info for turn in session.ledger.broken if not turn.info.started_at)
    session.keep_environment(request.env)
    if not session.queue:
        session.ledger.record.missed_permissions = 0
    prompt = PromptRecord(
        text=request.prompt, attachments=request.attachments, timeout=request.timeout
    )
    (turn,) = session.enqueue([prompt], boot.nursery)
    boot.services.store.check()
    info = turn.record.info
    return r.Queued(turn_id=info.id, turn=info, session=session.info, unsent=unsent)


def resume_session(boot: Boot, request: r.ResumeSession) -> r.Resumed:
    session = boot.session(request.session_id)
    session.check_kept()
    boot.check_running()
    boot.services.availability.check()
    session.keep_environment(request.env)
    prompts = recovery.prompts_to_resume(session.ledger)
    if not prompts:
        return r.Resumed(turns=(), session=session.info)
    if request.fresh:
        session.ledger.record.conversation_id = None
        session.ledger.save()
        session.retire_execution("fresh_conversation")
    turns = session.enqueue(prompts, boot.nursery)
    boot.services.store.check()
    return r.Resumed(turns=tuple(turn.record.info for turn in turns), session=session.info)


def cancel_turns(boot: Boot, request: r.CancelTurns) -> r.Done:
    session = boot.session(request.session_id)
    if (boot.shutdown.begun or not session.queue) and not boot.finished.is_set():
        session.cancel_resumption()
    if not boot.shutdown.begun:  # Otherwise shutdown came first, and is ending them already.
        session.cancel(request.turn_id)
    boot.services.store.check()
    return r.Done()


def respond(boot: Boot, request: r.Respond) -> r.Done:
    session = boot.session(request.session_id)
    boot.check_running()
    session.permissions.respond(request.permission_id, request.option_id)
    _commit(session)
    return r.Done()


async def wait_for_session(boot: Boot, request: r.WaitForSession) -> SessionInfo:
    session = boot.session(request.session_id)
    await session.changes.until(lambda: not session.queue)
    boot.services.store.check()
    return session.info


async def wait_for_turn(boot: Boot, request: r.WaitForTurn) -> r.Ended:
    session = boot.session(request.session_id)
    for turn in session.queue:
        if turn.record.info.id == request.turn_id:
            # Answered from memory: the session may be removed as soon as the turn has ended.
            turn.keeps_text |= request.text
            ended = await turn.ending.wait()
            return r.Ended(turn=ended, session=session.info, text=turn.ending.text * request.text)
    boot.services.store.check()
    record = session.ledger.find_turn(request.turn_id)
    if record is None:
        raise InvalidRequest(f"the session has no turn {request.turn_id!r}")
    text = session.ledger.text_of(record) if request.text else ""
    return r.Ended(turn=record.info, session=session.info, text=text)


def list_agents(boot: Boot, request: r.ListAgents) -> r.Agents:
    agents = boot.services.agents
    return r.Agents(
        agents=tuple(describe_agent(agents, agent, request.env) for agent in agents.all().values())
    )


async def check_agent(boot: Boot, request: r.CheckAgent) -> r.AgentReport:
    agent = boot.services.agents.named(request.agent)
    boot.services.availability.check()
    return await probe_agent(boot, agent, existing_folder(request.cwd), request.env)


def get_status(boot: Boot, request: r.GetStatus) -> r.Status:
    return r.Status(
        version=VERSION,
        boot_id=boot.id,
        started_at=boot.started_at,
        pid=os.getpid(),
        runtime=boot.services.availability.runtime,
        running_sessions=boot.running_sessions,
        shutting_down=boot.shutdown.begun,
    )


_ACTIONS: dict[type, Callable[[Boot, Any], Any]] = {
    r.CreateSession: create_session,
    r.UpdateSession: update_session,
    r.GetSession: get_session,
    r.ReportSession: report_session,
    r.RemoveSession: remove_session,
    r.ListSessions: list_sessions,
    r.SendPrompt: send_prompt,
    r.ResumeSession: resume_session,
    r.CancelTurns: cancel_turns,
    r.Respond: respond,
    r.WaitForSession: wait_for_session,
    r.WaitForTurn: wait_for_turn,
    r.ListAgents: list_agents,
    r.CheckAgent: check_agent,
    r.GetStatus: get_status,
}


def _action_for(request: r.Request[Any]) -> Callable[[Boot, Any], Any] | None:
    if isinstance(request, r.CreateSession) and request.worktree:
        return create_session_in_worktree
    return _ACTIONS.get(type(request))


def may_wait(request: r.Request[Any]) -> bool:
    return inspect.iscoroutinefunction(_action_for(request))


@enable_ki_protection
async def perform(boot: Boot, request: r.Request[R]) -> R:
    """Unless `may_wait` says so, this has no checkpoint: it happens whole, or not at all."""
    boot.last_used = trio.current_time()
    action = _action_for(request)
    if action is None:
        raise Unsupported(f"{request.action} is not available here")
    answer: R = await action(boot, request) if may_wait(request) else action(boot, request)
    return answer
