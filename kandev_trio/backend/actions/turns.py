"""The requests that start, cancel, answer and wait for turns."""

import trio

from kandev_trio.backend.environments import Environments
from kandev_trio.backend.sessions.recovery import turns_to_resume
from kandev_trio.backend.sessions.registry import Sessions
from kandev_trio.backend.sessions.session import Session
from kandev_trio.protocol import outputs
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.answer import Said
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.info import SessionInfo, TurnInfo
from kandev_trio.protocol.prompts import DEFAULT_ATTEMPTS
from kandev_trio.protocol.records import PromptRecord
from kandev_trio.runtime.availability import Availability
from kandev_trio.session import transitions
from kandev_trio.storage.store import Store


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
        if request.output_schema is not None:
            await trio.to_thread.run_sync(
                outputs.check_schema, request.output_schema, abandon_on_cancel=True
            )
            await self._store.committed()  # A repeat must find the first.
        session = self._sessions.find(request.session_id)
        turn = (
            session.repository.turn_of_request(request.request_id) if request.request_id else None
        )
        if turn is None:
            self._check_turns_can_run()
            prompt = PromptRecord(
                output=request.output_schema,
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
        turn, said = await self._wait_for_one(session, request.turn_id, text=request.text)
        while request.chain and turn.followed_by:
            turn, said = await self._wait_for_one(session, turn.followed_by, text=request.text)
        final_text, answered = said.last_message, turn
        while request.text and answered.only_checked and answered.follows:
            answered, earlier = await self._wait_for_one(session, answered.follows, text=True)
            final_text = earlier.last_message
        return r.Ended(
            turn=turn,
            session=session.info,
            text=said.text,
            final_text=final_text,
            output=outputs.of(turn, final_text),
        )

    async def _wait_for_one(
        self, session: Session, turn_id: str, *, text: bool
    ) -> tuple[TurnInfo, Said]:
        self._store.check()
        turn, journal = session.repository.find_turn(turn_id), session.repository.journal
        if turn is None:
            raise InvalidRequest(f"the session has no turn {turn_id!r}")
        # What it says from now on is collected in memory: the session may be removed, or the store
        # closed, as soon as the turn has ended. What it has said is read meanwhile.
        ending = session.ending(turn.id, text=text)
        collected_after = (ending and ending.text_after) or journal.last_seq
        said = await journal.said_in(turn, collected_after) if text else Said()
        if ending is None:
            return turn.info, said
        ended = await ending.wait()
        if text:
            said.extend(ending.said)
        return ended, said

    def _check_turns_can_run(self) -> None:
        self._availability.check()
        self._store.check_room()
