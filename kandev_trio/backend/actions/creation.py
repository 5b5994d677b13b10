"""Creates a session, with its worktree if it is to have one. A refusal leaves nothing behind.

The session is stored before git makes anything. So whatever a crash leaves has an owner, whose next
turn finishes the checkout, and no clean-up has to guess what it may delete.
"""

import hashlib
import re
import secrets
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import trio

from kandev_trio.backend.agents import Agents
from kandev_trio.backend.environments import Environments
from kandev_trio.backend.jobs import Jobs
from kandev_trio.backend.sessions.folders import prepare_worktree
from kandev_trio.backend.sessions.registry import Sessions
from kandev_trio.backend.sessions.session import Session
from kandev_trio.backend.settings import Settings
from kandev_trio.protocol import limits
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.events import now
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.records import SessionRecord
from kandev_trio.protocol.requests import CreateSession
from kandev_trio.protocol.values import evolve
from kandev_trio.session import folder, transitions
from kandev_trio.workspace.paths import existing_folder
from kandev_trio.workspace.worktrees import Worktrees


class Creation:
    """Performs `session.create`."""

    def __init__(
        self,
        sessions: Sessions,
        agents: Agents,
        settings: Settings,
        worktrees: Worktrees,
        environments: Environments,
        jobs: Jobs,
    ) -> None:
        self._sessions = sessions
        self._agents = agents
        self._settings = settings
        self._worktrees = worktrees
        self._environments = environments
        self._jobs = jobs
        self._planning = trio.Lock()
        """Held from choosing a worktree's path until that is stored. No git runs meanwhile."""
        self._under_way: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()

    async def create(self, request: CreateSession) -> SessionInfo:
        wanted = trio.CancelScope()
        try:
            return await self._jobs.run_to_completion(partial(self._add_once, request, wanted))
        finally:
            wanted.cancel()  # If the client has given up, so does the checkout.

    async def _add_once(self, request: CreateSession, wanted: trio.CancelScope) -> SessionInfo:
        """A repeat waits for the first, which may yet take its session back."""
        session_id = _new_id(request.request_id)
        async with self._under_way.setdefault(session_id, trio.Lock()):
            if self._sessions.exists(session_id):
                session = self._sessions.find(session_id)
                self._environments.keep(session, request.env)
                return session.info
            record = await self._new_record(session_id, request)
            if request.worktree:
                return await self._add_with_worktree(record, request, wanted)
            return (await self._add(record, request)).info

    async def _add_with_worktree(
        self, record: SessionRecord, request: CreateSession, wanted: trio.CancelScope
    ) -> SessionInfo:
        source = await self._worktrees.survey(record.cwd, request.base, request.env)
        async with self._planning:
            taken = self._sessions.worktree_paths()
            worktree, cwd = self._worktrees.plan(source, record.name, taken)
            worktree = evolve(worktree, setup=request.setup)
            record = evolve(record, worktree=worktree, cwd=cwd, pending_setup=request.setup)
            session = await self._add(record, request)
        try:
            with wanted:
                await prepare_worktree(self._worktrees, self._environments, session, is_new=True)
                return session.info
            raise InvalidRequest("the client gave up while the worktree was being made")
        except BaseException:
            with self._jobs.cleaning_up():
                await self._take_back(session)
            raise

    async def _take_back(self, session: Session) -> None:
        """Remove a session that was never handed out. It stays if somebody has worked in it."""
        worktree, env = session.state.record.worktree, self._environments.of(session.id)
        if not (worktree and session.apply(folder.abandon_creation)):
            return
        try:
            if await self._worktrees.losses(worktree, env) or self._sessions.guests_of(session):
                session.apply(transitions.abandon_removal)
                return
            await self._worktrees.remove(worktree, env)
            await self._sessions.remove(session)
        except BaseException:
            session.apply(transitions.abandon_removal)
            raise
        self._environments.forget(session.id)

    async def _add(self, record: SessionRecord, request: CreateSession) -> Session:
        session = await self._sessions.add(record)
        self._environments.keep(session, request.env)
        return session

    async def _new_record(self, session_id: str, request: CreateSession) -> SessionRecord:
        if request.command is None:
            agent = self._agents.named(request.agent).name
        elif request.agent is not None:
            raise InvalidRequest("give an agent or a command, not both")
        elif not request.command or not request.command[0]:
            raise InvalidRequest("the agent's command is empty")
        else:
            agent = Path(request.command[0]).name
        cwd, created_at = await self._folder(request), now()
        record = SessionRecord(
            id=session_id,
            name=self._new_name(request.name, agent),
            agent=agent,
            command=request.command,
            cwd=cwd,
            created_by=request.created_by,
            created_at=created_at,
            updated_at=created_at,
        )
        return record.changed_by(request)  # type: ignore[return-value]

    async def _folder(self, request: CreateSession) -> str:
        """One on a machine is looked for by each turn, so that the machine may be off now."""
        if (machine := getattr(request, "machine", None)) is not None:
            self._settings.machine(machine)
        if machine is None or request.worktree:
            return await existing_folder(request.cwd)
        if not request.cwd.startswith(("/", "~")):
            raise InvalidRequest(f"cwd must be an absolute path, or begin with ~: {request.cwd!r}")
        return request.cwd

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


def _new_id(request_id: str | None) -> str:
    """It follows from `request_id`, so that a repeat finds the session, also in a later boot."""
    seed = request_id or secrets.token_hex()
    return f"s_{hashlib.sha256(seed.encode()).hexdigest()[:12]}"
