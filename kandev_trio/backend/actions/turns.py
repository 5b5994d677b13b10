"""The requests that start, cancel, answer and wait for turns."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

import trio

from kandev_trio.backend import results, sandboxes
from kandev_trio.backend.actions.sessions import check_caps, plan_warning
from kandev_trio.backend.boot import Boot
from kandev_trio.backend.live_session import LiveSession
from kandev_trio.protocol import outputs
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.info import SessionInfo, TurnInfo
from kandev_trio.protocol.outcome import By
from kandev_trio.protocol.prompts import DEFAULT_ATTEMPTS
from kandev_trio.protocol.records import Feedback, Goal, PromptRecord
from kandev_trio.session import chains, transitions


class Accepted(NamedTuple):
    """What a request that `SYNCS` gives once it has taken effect."""

    answer: Callable[[], Awaitable[object]]
    """To be called when that is on the disk."""


async def prompt(boot: Boot, request: r.SendPrompt) -> Accepted:
    if request.output_schema is not None:
        await trio.to_thread.run_sync(
            outputs.check_schema, request.output_schema, abandon_on_cancel=True
        )
        await boot.store.committed()  # A repeat must find the first.
    session = boot.sessions.find(request.session_id)
    if session.state.record.settings.sandbox and not session.state.agent:
        env = boot.environment_of(session) if request.env is None else request.env
        await sandboxes.check_can_start(boot, session.state.record, env)
        await boot.store.committed()
    session, request_id = boot.sessions.find(request.session_id), request.request_id or None
    turn = session.repository.turn_of_request(request_id) if request_id else None
    if turn is None and request_id and request.interrupt:
        turn = session.repository.turn_joined_by(request_id)
    interrupted = None
    if turn is None:
        _check_turns_can_run(boot, session)
        text, attachments = request.prompt, request.attachments
        goal = Goal(
            output=request.output_schema,
            timeout=request.timeout,
            until=request.until,
            max_attempts=request.max_attempts or DEFAULT_ATTEMPTS,
        )
        if request.interrupt:
            ids = (request_id,) if request_id else ()
            feedback = Feedback(text=text, attachments=attachments, request_ids=ids)
            interrupted = session.apply(transitions.interrupt, feedback, goal)
        prompt = PromptRecord(text=text, attachments=attachments)
        turn = interrupted or session.apply(transitions.prompt, prompt, goal, request_id)
        boot.give_environment(session, request.env)

    async def answer() -> r.Queued:
        info = await _follow_up_of(boot, session, turn.id) if interrupted else turn.info
        now, warning = session.info, plan_warning(boot, session.state.record)
        earlier = tuple(each for each in now.unsent if each.first_seq < info.first_seq)
        resumption = results.last_resumption(session, results.find_turn(session, info.id))
        return r.Queued(
            turn_id=info.id,
            turn=info,
            session=now,
            unsent=earlier,
            warning=warning,
            resumed_as=resumption.info if resumption else None,
        )

    return Accepted(answer)


async def _follow_up_of(boot: Boot, session: LiveSession, turn_id: str) -> TurnInfo:
    """Wait for an interrupted turn to end. Give itself if a cancel has left it no follow-up."""
    waiting = r.WaitForTurn(session_id=session.id, turn_id=turn_id, text=False)
    ended = (await wait_for_turn(boot, waiting)).turn
    follow_up = session.repository.find_turn(ended.followed_by) if ended.followed_by else None
    return follow_up.info if follow_up else ended


def resume(boot: Boot, request: r.ResumeSession) -> Accepted:
    session = boot.sessions.find(request.session_id)
    _check_turns_can_run(boot, session)
    prompt_of = session.repository.prompt_of
    again = [chains.resume_by_person(turn, prompt_of(turn)) for turn in session.state.interrupted]
    turns = session.apply(transitions.resume, again, fresh=request.fresh, setup=request.setup)
    boot.give_environment(session, request.env)

    async def answer() -> r.Resumed:
        return r.Resumed(turns=tuple(turn.info for turn in turns), session=session.info)

    return Accepted(answer)


async def withdraw(boot: Boot, request: r.WithdrawTurn) -> r.Done:
    await boot.sessions.find(request.session_id).change(transitions.withdraw, request.turn_id)
    return r.Done()


async def cancel(boot: Boot, request: r.CancelTurns) -> r.Done:
    if boot.shutdown.keeps_turns:  # They go on, and only the next boot can end them.
        boot.shutdown.admit()
    session = boot.sessions.find(request.session_id)
    if boot.store.is_closed and not session.state.interrupted:  # There is nothing to record.
        return r.Done()
    named = session.repository.find_turn(request.turn_id) if request.turn_id else None
    if named or request.turn_id is None:
        place = named.place if named else None
        await session.change(transitions.cancel, place, keep_unfinished=request.keep_unfinished)
    return r.Done()


async def stop_agent(boot: Boot, request: r.StopAgent) -> r.Done:
    session = boot.sessions.find(request.session_id)
    execution = session.execution
    await session.change(transitions.stop_agent)
    if execution:
        await session.until(execution.gone.is_set)
    return r.Done()


async def respond(boot: Boot, request: r.Respond) -> r.Done:
    session, request_id = boot.sessions.find(request.session_id), request.request_id or None
    turns = session.repository
    if request_id and (turns.turn_of_request(request_id) or turns.turn_joined_by(request_id)):
        return r.Done()
    await session.change(
        transitions.respond,
        request.permission_id,
        request.option_id,
        By(request.by),
        request.message,
        request.rule,
        request_id,
    )
    sandboxes.tell_rules(boot, session)
    return r.Done()


async def wait_for_session(boot: Boot, request: r.WaitForSession) -> SessionInfo:
    session = boot.sessions.find(request.session_id)
    await session.until(lambda: not session.committed.queue)
    boot.store.check()
    return session.info


async def wait_for_turn(boot: Boot, request: r.WaitForTurn) -> r.Ended:
    session = boot.sessions.find(request.session_id)
    boot.store.check()
    ending = results.ChainEnding(session, text=request.text, chain=request.chain)
    try:
        await ending.begin(results.find_turn(session, request.turn_id))
        turn = await ending.wait()
    finally:
        ending.abandon()
    return r.Ended(
        turn=turn,
        session=session.info,
        text=ending.text,
        final_text=ending.final_text,
        output=outputs.of(ending.answered or turn, ending.final_text),
        answered=ending.answered if turn.answer_in else None,
    )


async def latest_result(boot: Boot, request: r.GetResult) -> r.LatestResult:
    session = boot.sessions.find(request.session_id)
    if first := session.repository.latest_prompt():
        last = results.last_of_chain(session, results.last_resumption(session, first) or first)
        if last.info.outcome:
            waiting = r.WaitForTurn(session_id=session.id, turn_id=last.id)
            return r.LatestResult(ended=await wait_for_turn(boot, waiting))
    return r.LatestResult(ended=None)


def _check_turns_can_run(boot: Boot, session: LiveSession) -> None:
    boot.here.check()
    boot.store.check_room()
    check_caps(boot, session.state.record)
