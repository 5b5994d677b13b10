"""Creates a session, with its worktree if it is to have one. A refusal leaves nothing behind."""

import re
import secrets
from functools import partial
from pathlib import Path

from kandev_trio.backend.agents import Agents
from kandev_trio.backend.environments import Environments
from kandev_trio.backend.jobs import Jobs
from kandev_trio.backend.sessions.registry import Sessions
from kandev_trio.model import limits
from kandev_trio.model.errors import InvalidRequest
from kandev_trio.model.events import now
from kandev_trio.model.info import SessionInfo
from kandev_trio.model.mcp import parse_mcp_servers
from kandev_trio.model.records import SessionRecord
from kandev_trio.model.requests import CreateSession
from kandev_trio.model.values import evolve
from kandev_trio.workspace.paths import existing_folder
from kandev_trio.workspace.worktrees import Worktrees


class Creation:
    """Performs `session.create`."""

    def __init__(
        self,
        sessions: Sessions,
        agents: Agents,
        worktrees: Worktrees,
        environments: Environments,
        jobs: Jobs,
    ) -> None:
        self._sessions = sessions
        self._agents = agents
        self._worktrees = worktrees
        self._environments = environments
        self._jobs = jobs

    async def create(self, request: CreateSession) -> SessionInfo:
        add = self._add_with_worktree if request.worktree else self._add_in_place
        return await self._jobs.run_to_completion(partial(add, request))

    async def _add_in_place(self, request: CreateSession) -> SessionInfo:
        return await self._add(await self._new_record(request), request)

    async def _add_with_worktree(self, request: CreateSession) -> SessionInfo:
        worktrees = self._worktrees
        async with worktrees.lock:
            record = await self._new_record(request)
            worktree, cwd = await worktrees.plan(record.cwd, record.name)
            try:
                await worktrees.add(worktree, cwd)
                return await self._add(evolve(record, worktree=worktree, cwd=cwd), request)
            except BaseException:
                with self._jobs.cleaning_up():
                    await worktrees.remove(worktree)
                raise

    async def _add(self, record: SessionRecord, request: CreateSession) -> SessionInfo:
        session = await self._sessions.add(record)
        self._environments.keep(session, request.env)
        return session.info

    async def _new_record(self, request: CreateSession) -> SessionRecord:
        if request.command is None:
            agent = self._agents.named(request.agent).name
        elif request.agent is not None:
            raise InvalidRequest("give an agent or a command, not both")
        elif not request.command or not request.command[0]:
            raise InvalidRequest("the agent's command is empty")
        else:
            agent = Path(request.command[0]).name
        cwd, created_at = await existing_folder(request.cwd), now()
        return SessionRecord(
            id=f"s_{secrets.token_hex(6)}",
            name=self._new_name(request.name, agent),
            agent=agent,
            command=request.command,
            cwd=cwd,
            permissions=request.permissions,
            model=request.model,
            mode=request.mode,
            mcp_servers=parse_mcp_servers(request.mcp_servers or {}, "mcp_servers"),
            created_at=created_at,
            updated_at=created_at,
        )

    def _new_name(self, wanted: str | None, agent: str) -> str:
        if wanted is None:
            stem = re.sub(r"\W+", "-", agent).strip("-")[:16] or "agent"
            while self._sessions.exists(name := f"{stem}-{secrets.token_hex(2)}"):
                pass
            return name
        is_plain = wanted == wanted.strip() and wanted.isprintable() and not wanted.startswith("-")
        if not (is_plain and 0 < len(wanted) <= limits.NAME_CHARACTERS):
            raise InvalidRequest(
                f"{wanted!r} cannot name a session: use 1 to {limits.NAME_CHARACTERS} printable "
                "characters, with no space at either end and no '-' first"
            )
        self._sessions.check_name_is_free(wanted)
        return wanted
