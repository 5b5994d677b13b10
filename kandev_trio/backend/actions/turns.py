"""The requests that start, cancel, answer and wait for turns."""

import trio

from kandev_trio.backend.boot import Boot
from kandev_trio.backend.live_session import LiveSession
from kandev_trio.protocol import outputs
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.answer import Said
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.info import SessionInfo, TurnInfo
from kandev_trio.protocol.outcome import By
from kandev_trio.protocol.prompts import DEFAULT_ATTEMPTS
from kandev_trio.protocol.records import Goal, PromptRecord
from kandev_trio.session import chains, transitions


async def prompt(boot: Boot, request: r.SendPrompt) -> r.Queued:
    if request.output_schema is not None:
        await trio.to_thread.run_sync(
            outputs.check_schema, request.output_schema, abandon_on_cancel=True
        )
        await boot.store.committed()  # A repeat must find the first.
    session = boot.sessions.find(request.session_id)
    turn = session.repository.turn_of_request(request.request_id) if request.request_id else None
    if turn is None:
        _check_turns_can_run(boot)
        prompt = PromptRecord(text=request.prompt, attachments=request.attachments)
        goal = Goal(
            output=request.output_schema,
            timeout=request.timeout,
            until=request.until,
            max_attempts=request.max_attempts or DEFAULT_ATTEMPTS,
        )
        turn = session.apply(transitions.prompt, prompt, goal, request.request_id or None)
        boot.give_environment(session, request.env)
        await boot.store.committed()
    superseded = map(session.repository.find_turn, turn.superseded)
    unsent = tuple(each.info for each in superseded if each)
    return r.Queued(turn_id=turn.id, turn=turn.info, session=session.info, unsent=unsent)


async def resume(boot: Boot, request: r.ResumeSession) -> r.Resumed:
    session = boot.sessions.find(request.session_id)
    _check_turns_can_run(boot)
    prompt_of = session.repository.prompt_of
    again = [chains.resume_by_person(turn, prompt_of(turn)) for turn in session.state.interrupted]
    turns = session.apply(transitions.resume, again, fresh=request.fresh)
    boot.give_environment(session, request.env)
    await boot.store.committed()
    return r.Resumed(turns=tuple(turn.info for turn in turns), session=session.info)


async def withdraw(boot: Boot, request: r.WithdrawTurn) -> r.Done:
    await boot.sessions.find(request.session_id).change(transitions.withdraw, request.turn_id)
    return r.Done()


async def cancel(boot: Boot, request: r.CancelTurns) -> r.Done:
    session = boot.sessions.find(request.session_id)
    named = session.repository.find_turn(request.turn_id) if request.turn_id else None
    # Once the store is closed nothing runs, and nothing can be recorded.
    if (named or request.turn_id is None) and not boot.store.is_closed:
        await session.change(transitions.cancel, named.place if named else None)
    return r.Done()


async def stop_agent(boot: Boot, request: r.StopAgent) -> r.Done:
    session = boot.sessions.find(request.session_id)
    execution = session.execution
    await session.change(transitions.stop_agent)
    if execution:
        await execution.gone.wait()
    return r.Done()


async def respond(boot: Boot, request: r.Respond) -> r.Done:
    session = boot.sessions.find(request.session_id)
    await session.change(
        transitions.respond,
        request.permission_id,
        request.option_id,
        By(request.by),
        request.message,
        request.rule,
    )
    return r.Done()


async def wait_for_session(boot: Boot, request: r.WaitForSession) -> SessionInfo:
    session = boot.sessions.find(request.session_id)
    await session.changes.until(lambda: boot.store.failure or not session.committed.queue)
    boot.store.check()
    return session.info


async def wait_for_turn(boot: Boot, request: r.WaitForTurn) -> r.Ended:
    session = boot.sessions.find(request.session_id)
    turn, said = await _wait_for_one(boot, session, request.turn_id, text=request.text)
    while request.chain and turn.followed_by:
        turn, said = await _wait_for_one(boot, session, turn.followed_by, text=request.text)
    final_text, answered = said.last_message, turn
    while request.text and answered.only_checked and answered.follows:
        answered, earlier = await _wait_for_one(boot, session, answered.follows, text=True)
        final_text = earlier.last_message
    return r.Ended(
        turn=turn,
        session=session.info,
        text=said.text,
        final_text=final_text,
        output=outputs.of(turn, final_text),
    )


async def _wait_for_one(
    boot: Boot, session: LiveSession, turn_id: str, *, text: bool
) -> tuple[TurnInfo, Said]:
    boot.store.check()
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


def _check_turns_can_run(boot: Boot) -> None:
    boot.here.check()
    boot.store.check_room()
