"""The requests that start, cancel, answer and wait for turns."""

from kandev_trio.backend.environments import Environments
from kandev_trio.backend.runtime.availability import Availability
from kandev_trio.backend.sessions.recovery import turns_to_resume
from kandev_trio.backend.sessions.registry import Sessions
from kandev_trio.backend.sessions.session import Session
from kandev_trio.backend.storage.store import Store
from kandev_trio.model import requests as r
from kandev_trio.model.errors import InvalidRequest
from kandev_trio.model.info import SessionInfo, TurnInfo
from kandev_trio.model.prompts import DEFAULT_ATTEMPTS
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
                text=request.prompt,
                attachments=request.attachments,
                timeout=request.timeout,
                until=request.until,
                max_attempts=request.max_attempts or DEFAULT_ATTEMPTS,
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
        turns = session.apply(transitions.resume, turns_to_resume(session), fresh=request.fresh)
        self._environments.keep(session, request.env)
        await self._store.committed()
        return r.Resumed(turns=tuple(turn.info for turn in turns), session=session.info)

    async def withdraw(self, request: r.WithdrawTurn) -> r.Done:
        await self._sessions.find(request.session_id).change(transitions.withdraw, request.turn_id)
        return r.Done()

    async def cancel(self, request: r.CancelTurns) -> r.Done:
        session = self._sessions.find(request.session_id)
        named = session.repository.find_turn(request.turn_id) if request.turn_id else None
        # Once the store is closed nothing runs, and nothing can be recorded.
        if (named or request.turn_id is None) and not self._store.is_closed:
            await session.change(transitions.cancel, named.place if named else None)
        return r.Done()

    async def stop_agent(self, request: r.StopAgent) -> r.Done:
        session = self._sessions.find(request.session_id)
        execution = session.execution
        await session.change(transitions.hand_over)
        if execution:
            await execution.gone.wait()
        return r.Done()

    async def respond(self, request: r.Respond) -> r.Done:
        session = self._sessions.find(request.session_id)
        await session.change(
            transitions.respond,
            request.permission_id,
            request.option_id,
            request.by,
            request.message,
            request.rule,
        )
        return r.Done()

    async def wait_for_session(self, request: r.WaitForSession) -> SessionInfo:
        session = self._sessions.find(request.session_id)
        await session.changes.until(lambda: self._store.failure or not session.committed.queue)
        self._store.check()
        return session.info

    async def wait_for_turn(self, request: r.WaitForTurn) -> r.Ended:
        session = self._sessions.find(request.session_id)
        turn, text = await self._wait_for_one(session, request.turn_id, text=request.text)
        while request.chain and turn.followed_by:
            turn, text = await self._wait_for_one(session, turn.followed_by, text=request.text)
        return r.Ended(turn=turn, session=session.info, text=text)

    async def _wait_for_one(
        self, session: Session, turn_id: str, *, text: bool
    ) -> tuple[TurnInfo, str]:
        self._store.check()
        turn, journal = session.repository.find_turn(turn_id), session.repository.journal
        if turn is None:
            raise InvalidRequest(f"the session has no turn {turn_id!r}")
        # What it says from now on is collected in memory: the session may be removed, or the store
        # closed, as soon as the turn has ended. What it has said is read meanwhile.
        ending = session.ending(turn.id, text=text)
        collected_after = (ending and ending.text_after) or journal.last_seq
        said = await journal.text_of(turn, collected_after) if text else ""
        if ending is None:
            return turn.info, said
        return await ending.wait(), said + ending.text * text

    def _check_turns_can_run(self) -> None:
        self._availability.check()
        self._store.check_room()
