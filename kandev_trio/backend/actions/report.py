"""What a session has done, for the person who comes back to it."""

import shlex
from contextlib import suppress
from pathlib import Path

import orjson
import trio

from kandev_trio.backend.boot import Boot
from kandev_trio.backend.sessions.session import Session
from kandev_trio.backend.storage.journal import Journal
from kandev_trio.model.events import MessageChunk, ToolUpdated, TurnStarted
from kandev_trio.model.info import SessionInfo, command_line
from kandev_trio.model.outcome import SessionState
from kandev_trio.model.payloads import EditPayload
from kandev_trio.model.requests import Report, ReportSession
from kandev_trio.model.values import Json
from kandev_trio.workspace.worktrees import GitFailed

_TURNS_LISTED = 50
_NEED_A_FRESH_START = ("resume_failed", "context_overflow")


async def report_session(boot: Boot, request: ReportSession) -> Report:
    session = boot.session(request.session_id)
    digest = _Digest()
    await digest.read(session.ledger.journal)
    cwd = Path(session.ledger.record.cwd)
    files = sorted(
        {str(path.relative_to(cwd) if path.is_relative_to(cwd) else path) for path in digest.edited}
    )
    git_step = None
    if worktree := session.ledger.record.worktree:
        with suppress(GitFailed):  # Removed by hand, say. The journal's account still stands.
            files = await boot.services.worktrees.changed_files(worktree)
            git_step = await _git_step(session)
    info = session.info
    urgent = _urgent_step(info)
    if urgent and not boot.services.availability.runtime.available:
        urgent = command_line("restart")
    return Report(
        session=info,
        turns=tuple(turn.info for turn in session.ledger.latest_turns(_TURNS_LISTED)),
        turn_count=session.ledger.count_turns(),
        files_changed=tuple(files),
        last_answer="".join(digest.answer).strip(),
        next_command=urgent or git_step or command_line("run", "-s", info.name, "..."),
    )


class _Digest:
    """One pass over a journal: the files that edits changed, and the agent's last answer."""

    def __init__(self) -> None:
        self.edited: set[Path] = set()
        self.answer: list[str] = []
        self._answer_is_old = False
        self._edits: dict[str, list[str]] = {}

    async def read(self, journal: Journal) -> None:
        after, last = 0, journal.last_seq
        while after < last:
            page = journal.page(after)
            for body in page:
                self._see(orjson.loads(body))
            after += len(page)
            await trio.lowlevel.checkpoint()

    def _see(self, event: Json) -> None:
        if event["type"] == TurnStarted.type:
            self._answer_is_old = True
        elif event["type"] == MessageChunk.type:
            if self._answer_is_old:
                self.answer, self._answer_is_old = [], False
            self.answer.append(event["text"])
        elif event["type"] == ToolUpdated.type:
            if self.answer and not self.answer[-1].endswith("\n"):
                self.answer.append("\n")
            self._see_tool(event["tool_call_id"], event["status"], event.get("payload"))

    def _see_tool(self, call_id: str, status: str, payload: Json) -> None:
        if payload and payload["kind"] == EditPayload.kind:
            self._edits[call_id] = [diff["path"] for diff in payload["diffs"]] or [payload["path"]]
        if status == "completed":
            self.edited.update(Path(path) for path in self._edits.pop(call_id, ()) if path)


def _urgent_step(session: SessionInfo) -> str | None:
    error = session.last_agent_error
    if session.pending_permissions:
        return command_line("approve", session.name, session.pending_permissions[0].permission_id)
    if session.state is SessionState.RUNNING:
        return command_line("logs", session.name, "--follow")
    if error and error.rule == "phase.settings":  # `resume` would only be refused again.
        return command_line("run", "-s", session.name, "--model", "...", "--mode", "...", "...")
    if error and error.code in _NEED_A_FRESH_START:
        return command_line("resume", session.name, "--fresh")
    return None if session.state is SessionState.IDLE else command_line("resume", session.name)


async def _git_step(session: Session) -> str | None:
    worktrees, worktree = session.services.worktrees, session.ledger.record.worktree
    assert worktree is not None
    if await worktrees.has_unsaved_work(worktree):
        return shlex.join(["git", "-C", worktree.path, "status"])
    if await worktrees.unmerged_commits(worktree):
        return shlex.join(["git", "-C", worktree.repository, "merge", worktree.branch])
    return None
