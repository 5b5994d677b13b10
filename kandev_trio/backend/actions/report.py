"""What a session has done, for the person who comes back to it."""

from contextlib import suppress
from pathlib import Path

import orjson
import trio

from kandev_trio.backend.boot import Boot
from kandev_trio.protocol.answer import LastAnswer
from kandev_trio.protocol.events import ToolUpdated, timestamp
from kandev_trio.protocol.payloads import EditPayload
from kandev_trio.protocol.requests import Report, ReportSession
from kandev_trio.protocol.values import Json, evolve
from kandev_trio.session import advice
from kandev_trio.session.advice import Suggestion
from kandev_trio.storage.journal import Journal
from kandev_trio.workspace.git import GitFailed

_TURNS_LISTED = 50


async def report(boot: Boot, request: ReportSession) -> Report:
    session = boot.sessions.find(request.session_id)
    record, repository = session.committed.record, session.repository
    digest = _Digest()
    await digest.read(repository.journal)
    cwd = Path(record.works_in)
    files = sorted(
        {str(path.relative_to(cwd) if path.is_relative_to(cwd) else path) for path in digest.edited}
    )
    step, branch = Suggestion.PROMPT, None
    if worktree := record.worktree:
        env = boot.environment_of(session)
        with suppress(GitFailed):  # Removed by hand, say. The journal's account still stands.
            work = await boot.worktrees.summarize(worktree, env)
            files, branch = list(work.files), work.branch
            if work.has_unsaved_files or work.to_merge:
                step = Suggestion.MERGE
    info = evolve(session.info, branch=branch) if branch else session.info
    if urgent := advice.urgent_step(info):
        step = Suggestion(urgent) if info.archived or not boot.here.is_lost else Suggestion.RESTART
    now = session.state.record
    lease_ends = now.left_working and boot.location_of(now).may_work_until(now.last_runtime)
    return Report(
        session=info,
        turns=tuple(turn.info for turn in repository.latest_turns(_TURNS_LISTED)),
        turn_count=repository.count_turns(),
        files_changed=tuple(files),
        last_answer=digest.answer.text,
        next_step=step.value,
        take_over_command=advice.take_over_command(session.committed.record),
        next_command=advice.step_command(step, info),
        agent_may_work_until=timestamp(lease_ends) if lease_ends else None,
    )


class _Digest:
    """One pass over a journal: the files that edits changed, and the agent's last answer."""

    def __init__(self) -> None:
        self.edited: set[Path] = set()
        self.answer = LastAnswer()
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
        self.answer.see(event)
        if event["type"] == ToolUpdated.type:
            self._see_tool(event["tool_call_id"], event["status"], event.get("payload"))

    def _see_tool(self, call_id: str, status: str, payload: Json) -> None:
        if payload and payload["kind"] == EditPayload.kind:
            self._edits[call_id] = [diff["path"] for diff in payload["diffs"]] or [payload["path"]]
        if status == "completed":
            self.edited.update(Path(path) for path in self._edits.pop(call_id, ()) if path)
