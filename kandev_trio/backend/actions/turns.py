"""The requests that start, cancel, answer and wait for turns."""

from kandev_trio.backend.environments import Environments
from kandev_trio.backend.runtime.availability import Availability
from kandev_trio.backend.sessions.recovery import prompts_to_resume
from kandev_trio.backend.sessions.registry import Sessions
from kandev_trio.backend.storage.store import Store
from kandev_trio.model import requests as r
from kandev_trio.model.errors import InvalidRequest
from kandev_trio.model.info import SessionInfo
from kandev_trio.model.records import PromptRecord
from kandev_trio.model.session import transitions


class TurnActions:
    """One method for each request."""

    def __init__(
        self,
        sessions: Sessions,
        store: Store,
        availability: Availability,
        environments: Environments,
    ) -> None:
        self._sessions = sessions
        self._store = store
        self._availability = availability
        self._environments = environments

    async def prompt(self, request: r.SendPrompt) -> r.Queued:
        session = self._sessions.find(request.session_id)
        turn = (
            session.repository.turn_of_request(request.request_id) if request.request_id else None
        )
        if turn is None:
            self._check_turns_can_run()
            prompt = PromptRecord(
                text=request.prompt, attachments=request.attachments, timeout=request.timeout
            )
            turn = session.apply(transitions.prompt, prompt, request.request_id or None)
            self._environments.keep(session, request.env)
            await self._store.committed()
        superseded = map(session.repository.find_turn, turn.superseded)
        unsent = tuple(each.info for each in superseded if each)
        return r.Queued(turn_id=turn.id, turn=turn.info, session=session.info, unsent=unsent)

    async def resume(self, request: r.ResumeSession) -> r.Resumed:
        session = self._sessions.find(request.session_id)
        self._check_turns_can_run()
        turns = session.apply(transitions.resume, prompts_to_resume(session), fresh=request.fresh)
        self._environments.keep(session, request.env)
        await self._store.committed()
        return r.Resumed(turns=tuple(turn.info for turn in turns), session=session.info)

    async def withdraw(self, request: r.WithdrawTurn) -> r.Done:
        await self._sessions.find(request.session_id).change(transitions.withdraw, request.turn_id)
        return r.Done()

    async def cancel(self, request: r.CancelTurns) -> r.Done:
        session = self._sessions.find(request.session_id)
        if not self._store.is_closed:  # Otherwise nothing runs, and nothing can be recorded.
            await session.change(transitions.cancel, request.turn_id)
        return r.Done()

    async def respond(self, request: r.Respond) -> r.Done:
        session = self._sessions.find(request.session_id)
        await session.change(
            transitions.respond, request.permission_id, request.option_id, request.by
        )
        return r.Done()

    async def wait_for_session(self, request: r.WaitForSession) -> SessionInfo:
        session = self._sessions.find(request.session_id)
        await session.changes.until(lambda: self._store.failure or not session.committed.queue)
        self._store.check()
        return session.info

    async def wait_for_turn(self, request: r.WaitForTurn) -> r.Ended:
        session = self._sessions.find(request.session_id)
        journal = session.repository.journal
        self._store.check()
        turn = session.repository.find_turn(request.turn_id)
        if turn is None:
            raise InvalidRequest(f"the session has no turn {request.turn_id!r}")
        # What it says from now on is collected in memory: the session may be removed, or the store
        # closed, as soon as the turn has ended. What it has said is read meanwhile.
        ending = session.ending(turn.id, text=request.text)
        text = ""
        if request.text:
            collected_after = ending and ending.text_after
            text = await journal.text_of(turn, collected_after or journal.last_seq)
        if ending is None:
            return r.Ended(turn=turn.info, session=session.info, text=text)
        ended = await ending.wait()
        return r.Ended(turn=ended, session=session.info, text=text + ending.text * request.text)

    def _check_turns_can_run(self) -> None:
        self._availability.check()
        self._store.check_room()
