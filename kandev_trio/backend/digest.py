"""Reads what a session has done, for a person's report or a new conversation's recap."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from kandev_trio.backend.boot import Boot
from kandev_trio.backend.live_session import LiveSession
from kandev_trio.permissions import answers
from kandev_trio.protocol import codec
from kandev_trio.protocol import events as e
from kandev_trio.protocol.answer import LastAnswer
from kandev_trio.protocol.outcome import Outcome
from kandev_trio.protocol.payloads import EditPayload
from kandev_trio.protocol.values import Json
from kandev_trio.session import recap
from kandev_trio.storage.journal import Journal
from kandev_trio.workspace.git import GitFailed
from kandev_trio.workspace.work import WorkSummary

_PROMPTS_KEPT = 20


class Digest:
    """Folds a journal's milestones into the few things that are asked of it."""

    def __init__(self, cwd: str) -> None:
        self.denied = 0
        self.last_denied: str | None = None
        self.work: WorkSummary | None = None
        """What git says of the session's worktree, if it has one."""
        self._cwd = Path(cwd)
        self._last_answer = ""
        self._answer_starts = [0]
        """Where the turns begin that may have the last answer: from the last that completed."""
        self._answering: str | None = None
        self._edited: set[Path] = set()
        self._edits: dict[str, list[str]] = {}
        self._requests: dict[str, Json] = {}
        self._unsent: dict[str, str] = {}
        self._prompts = deque[str](maxlen=_PROMPTS_KEPT)

    @property
    def history(self) -> recap.History:
        inside = (
            it.relative_to(self._cwd) if it.is_relative_to(self._cwd) else it for it in self._edited
        )
        files = self.work.files if self.work else sorted(set(map(str, inside)))
        return recap.History(
            prompts=tuple(self._prompts), last_answer=self._last_answer, files_changed=tuple(files)
        )

    async def read(self, journal: Journal) -> None:
        """Read the milestones, and then only as many turns as it takes to find the last answer."""
        until = journal.last_seq
        await journal.read(partial(_each, self.see), 0, until, milestones=True)
        while self._answer_starts and not self._last_answer:
            answer, after = LastAnswer(), self._answer_starts.pop()
            await journal.read(partial(_each, answer.see), after, until)
            self._last_answer, until = answer.text, after

    def see(self, event: Json) -> None:
        match event["type"]:
            case e.ToolUpdated.type:
                self._see_tool(event["tool_call_id"], event["status"], event.get("payload"))
            case e.TurnQueued.type if event.get("follows") in self._unsent:
                self._unsent[event["turn_id"]] = self._unsent.pop(event["follows"])
            case e.TurnQueued.type if not event.get("purpose"):
                self._unsent[event["turn_id"]] = recap.cut(event["prompt"], recap.PROMPT_BYTES)
            case e.TurnStarted.type:
                if event["turn_id"] in self._unsent:
                    self._prompts.append(self._unsent.pop(event["turn_id"]))
                if not (event.get("only_checks") or event.get("for_merge")):
                    self._answer_starts.append(event["seq"] - 1)
                    self._answering = event["turn_id"]
            case e.TurnEnded.type if event["turn_id"] == self._answering:
                if event["outcome"] == Outcome.COMPLETED:
                    del self._answer_starts[:-1]
            case e.PermissionRequested.type:
                self._requests[event["permission_id"]] = event
            case e.PermissionResolved.type if event["permission_id"] in self._requests:
                asked = self._requests.pop(event["permission_id"])
                request = codec.structure(asked, e.PermissionRequested)
                if answers.denies(request, event["option_id"], event["by"]):
                    self.denied, self.last_denied = self.denied + 1, request.subject

    def _see_tool(self, call_id: str, status: str, payload: Json) -> None:
        if payload and payload["kind"] == EditPayload.kind:
            self._edits[call_id] = [diff["path"] for diff in payload["diffs"]] or [payload["path"]]
        if status == "completed":
            self._edited.update(Path(path) for path in self._edits.pop(call_id, ()) if path)


def _each(see: Callable[[Json], None], events: list[Json]) -> None:
    for event in events:
        see(event)


async def read_digest(boot: Boot, session: LiveSession) -> Digest:
    """Read the journal, and ask git about the worktree."""
    record = session.committed.record
    digest = Digest(record.works_in)
    await digest.read(session.repository.journal)
    if record.worktree:
        with suppress(GitFailed):  # Removed by hand, say. The journal's account still stands.
            env = boot.environment_of(session)
            digest.work = await boot.worktrees.summarize(record.worktree, env)
    return digest
