"""Creates a session, with its worktree if it is to have one. A refusal leaves nothing behind."""

import os
import re
import secrets
from functools import partial
from pathlib import Path

from kandev_trio.backend.boot import Boot
from kandev_trio.backend.shutdown import AGENTS
from kandev_trio.model import limits
from kandev_trio.model.errors import InvalidRequest
from kandev_trio.model.events import now
from kandev_trio.model.info import SessionInfo
from kandev_trio.model.mcp import parse_mcp_servers
from kandev_trio.model.records import SessionRecord
from kandev_trio.model.requests import CreateSession


def create_session(boot: Boot, request: CreateSession) -> SessionInfo:
    return _add(boot, _new_record(boot, request), request)


async def create_session_in_worktree(boot: Boot, request: CreateSession) -> SessionInfo:
    return await boot.see_through(partial(_add_with_worktree, boot, request))


async def _add_with_worktree(boot: Boot, request: CreateSession) -> SessionInfo:
    worktrees = boot.services.worktrees
    async with worktrees.lock:
        record = _new_record(boot, request)
        record.worktree, record.cwd = await worktrees.plan(record.cwd, record.name)
        try:
            await worktrees.add(record.worktree, record.cwd)
            return _add(boot, record, request)
        except BaseException:
            with boot.shutdown.until(AGENTS):
                await worktrees.remove(record.worktree)
            raise


def _add(boot: Boot, record: SessionRecord, request: CreateSession) -> SessionInfo:
    if _is_taken(boot, record.name):
        raise _exists(record.name)
    session = boot.add_session(record)
    session.keep_environment(request.env)
    return session.info


def _new_record(boot: Boot, request: CreateSession) -> SessionRecord:
    boot.check_running()
    if request.command is None:
        agent = boot.services.agents.named(request.agent).name
    elif request.agent is not None:
        raise InvalidRequest("give an agent or a command, not both")
    elif not request.command or not request.command[0]:
        raise InvalidRequest("the agent's command is empty")
    else:
        agent = Path(request.command[0]).name
    created_at = now()
    return SessionRecord(
        id=f"s_{secrets.token_hex(6)}",
        name=_new_name(boot, request.name, agent),
        agent=agent,
        command=request.command,
        cwd=existing_folder(request.cwd),
        permissions=request.permissions,
        model=request.model,
        mode=request.mode,
        mcp_servers=parse_mcp_servers(request.mcp_servers or {}, "mcp_servers"),
        created_at=created_at,
        updated_at=created_at,
    )


def existing_folder(path: str) -> str:
    path = os.path.expanduser(path)  # noqa: PTH111 (unlike Path's, it never raises)
    if not Path(path).is_absolute():
        raise InvalidRequest(f"cwd must be an absolute path, not {path!r}")
    if not os.path.isdir(path):  # noqa: PTH112 (unlike Path's, it never raises)
        raise InvalidRequest(f"no such folder: {path}")
    return os.path.realpath(path)


def _new_name(boot: Boot, wanted: str | None, agent: str) -> str:
    if wanted is None:
        stem = re.sub(r"\W+", "-", agent).strip("-")[:16] or "agent"
        while _is_taken(boot, name := f"{stem}-{secrets.token_hex(2)}"):
            pass
        return name
    well_formed = wanted == wanted.strip() and wanted.isprintable() and not wanted.startswith("-")
    if not (well_formed and 0 < len(wanted) <= limits.NAME_CHARACTERS):
        raise InvalidRequest(
            f"{wanted!r} cannot name a session: use 1 to {limits.NAME_CHARACTERS} printable "
            "characters, with no space at either end and no '-' first"
        )
    if _is_taken(boot, wanted):
        raise _exists(wanted)
    return wanted


def _is_taken(boot: Boot, name: str) -> bool:
    sql = "SELECT 1 FROM sessions WHERE id = ?1 OR name = ?1"
    return bool(boot.services.store.query(sql, name))


def _exists(name: str) -> InvalidRequest:
    return InvalidRequest(f"a session named {name!r} exists already")
