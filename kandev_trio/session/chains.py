"""What follows a turn's end: the queue goes on, it stops, or a follow-up is put at its head.

A retry, a failed check and a denial with a message are one mechanism. The turn ends with its true
outcome, and the same commit queues a *follow-up*. A prompt and its follow-ups are a *chain*, of
which only the last turn counts for the session's state.
"""

from datetime import datetime

import attrs

from kandev_trio.protocol.config import Config
from kandev_trio.protocol.events import CheckEnded, Failure
from kandev_trio.protocol.outcome import (
    Outcome,
    Reason,
)
from kandev_trio.protocol.prompts import (
    CHECK_AGAIN,
    CHECK_HAS_FAILED,
    CONTINUATION,
    OUTPUT_IS_INVALID,
)
from kandev_trio.protocol.records import PromptRecord, Retry, SessionRecord, TurnRecord
from kandev_trio.protocol.values import evolve

RETRY_SPACING_SECONDS = 2.0
"""Retries of one agent start at least this far apart, however many sessions wait."""
_FIRST_DELAY_SECONDS = 2.0
_LONGEST_DELAY_SECONDS = 300.0
_JITTER = 0.25
_MOST_UNEXPLAINED = 3
# A retry that is due just inside `retry_for` must not be lost to the time that waking takes.
_LATENESS_SECONDS = 0.5
_TRANSIENT = ("rate_limited", "provider_unavailable", "machine_unreachable")
_HALTS = (Reason.LEASE_EXPIRED, Reason.MACHINE_SHUTDOWN)
_TITLE_CHARACTERS_COMPARED = 24


@attrs.frozen(kw_only=True)
class End:
    """How a turn has ended."""

    turn: TurnRecord
    outcome: Outcome
    reason: str
    error: Failure | None = None
    prompt: PromptRecord | None = None
    """None if it ended in the queue. Nothing follows such a turn."""
    check: CheckEnded | None = None
    made_progress: bool = False
    """One of its tool calls completed."""
    halted: bool = False
    """Its execution was ended from outside, as by the end of its lease."""
    for_good: bool = False
    """A person did that."""


@attrs.frozen(kw_only=True)
class NextTurn:
    """A turn to queue."""

    prompt: PromptRecord
    cause: str = "prompt"
    follows: TurnRecord | None = None
    retry: Retry | None = None


@attrs.frozen
class StopQueue:
    """The turns that wait behind an ended one end too, unsent, and for this reason."""

    reason: str


def after_turn(
    end: End, *, retry_for: float = 0, now: float = 0, jitter: float = 0
) -> NextTurn | StopQueue | None:
    """A follow-up, or the end of the queue, or None if the queue goes on.

    A queued prompt builds on the one before it, so it is not sent after work that went wrong.
    `now` is in seconds since the epoch, and `jitter` is a random number from 0 to 1.
    """
    turn, prompt = end.turn, end.prompt
    if prompt and end.reason == Reason.FEEDBACK and turn.feedback:
        return NextTurn(prompt=_going_on(prompt, turn.feedback), cause="feedback", follows=turn)
    if prompt and (complaint := _complaint_about(end, prompt)):
        prompt = evolve(prompt, checks_made=prompt.checks_made + 1)
        if prompt.checks_made >= prompt.max_attempts:
            return StopQueue(Reason.EARLIER_TURN_FAILED)
        return NextTurn(prompt=_going_on(prompt, complaint), cause="check", follows=turn)
    if prompt and (retry := _retry(end, retry_for, now, jitter)) and retry.at <= retry.latest:
        return NextTurn(prompt=again(turn, prompt), cause="retry", follows=turn, retry=retry)
    if end.halted or end.reason in (Reason.AGENTCTL_EXITED, Reason.BUDGET):
        return StopQueue(end.reason)
    if end.outcome is Outcome.FAILED or end.reason == Reason.RETRY_EXPIRED:
        return StopQueue(Reason.EARLIER_TURN_FAILED)
    return None


def again(turn: TurnRecord, prompt: PromptRecord) -> PromptRecord:
    """The prompt that takes up an interrupted turn.

    One that never reached the agent goes word for word, and one that did is only quoted. If the
    agent's part was done, only the check is left.
    """
    stored_with = (prompt.attachments_from or turn.number) if prompt.attachments else None
    prompt = evolve(prompt, crashes=0, attachments_from=stored_with)
    if turn.output_problem:  # Nothing but another answer can change that.
        return _going_on(prompt, _output_complaint(turn.output_problem))
    if turn.checking or turn.info.reason == Reason.CHECK_FAILED:
        return evolve(_going_on(prompt, f"{CHECK_AGAIN}{prompt.until}"), check_only=True)
    if not turn.started:
        return prompt
    original = prompt.continues or prompt.text
    unseen = turn.info.reason in (
        Reason.BACKEND_CRASH,
        Reason.AGENTCTL_EXITED,
        "machine_lost",
        *_HALTS,
    )
    return evolve(prompt, text=CONTINUATION + original, continues=original, may_be_unseen=unseen)


def is_our_own(title: str) -> bool:
    """Some agents title a conversation with the start of its latest prompt, which may be ours."""
    ours = (CONTINUATION, CHECK_HAS_FAILED, OUTPUT_IS_INVALID, "<instructions>")
    return title.startswith(tuple(words[:_TITLE_CHARACTERS_COMPARED] for words in ours))


def how_it_failed(exit_status: int | None) -> str:
    """Words for the end of a check or a set-up command."""
    return "timed out" if exit_status is None else f"exited with status {exit_status}"


def retry_window(session: SessionRecord, config: Config) -> float:
    """The `retry_for` that holds for this session."""
    return config.retry_for if session.retry_for is None else session.retry_for


def expires_at(retry: Retry, retry_for: float) -> float:
    """From when it is too late to start. It can be missed in a sleep, or in a wait for a slot.

    A `retry_for` that was shortened meanwhile does not call it off, which would stop its queue.
    """
    return max(retry.latest, retry.since + retry_for) + _LATENESS_SECONDS


def _retry(end: End, retry_for: float, now: float, jitter: float) -> Retry | None:
    error, before = end.error, end.turn.retry
    may_come_back = end.halted and end.reason in _HALTS and not end.for_good
    if end.reason == Reason.AGENTCTL_EXITED or not (error or may_come_back):
        return None
    lifts_at = error.retry_at if error else None
    if error and not (error.retryable or lifts_at):
        return None
    unexplained = before.unexplained if before else 0
    if not (lifts_at or end.reason in _TRANSIENT):
        unexplained += 1
        if unexplained > _MOST_UNEXPLAINED:
            return None
    since, attempt = (before.since, before.attempt + 1) if before else (now, 1)
    if end.made_progress:
        since, attempt = now, 1
    delay = _FIRST_DELAY_SECONDS * 2.0 ** min(attempt - 1, 16)
    at = now + min(delay, _LONGEST_DELAY_SECONDS / (1 + _JITTER)) * (1 + _JITTER * jitter)
    if lifts_at:
        at = max(at, datetime.fromisoformat(lifts_at).timestamp())
    return Retry(
        at=at,
        since=since,
        latest=since + retry_for,
        attempt=attempt,
        unexplained=unexplained,
        code=end.reason,
    )


def _going_on(prompt: PromptRecord, text: str) -> PromptRecord:
    """Other words in the same chain, which keeps its check, its count and its timeout."""
    return PromptRecord(
        text=text,
        timeout=prompt.timeout,
        until=prompt.until,
        output=prompt.output,
        max_attempts=prompt.max_attempts,
        checks_made=prompt.checks_made,
        request=prompt.request or prompt.continues or prompt.text,
    )


def _complaint_about(end: End, prompt: PromptRecord) -> str | None:
    if end.turn.output_problem and end.reason == Reason.INVALID_OUTPUT:
        return _output_complaint(end.turn.output_problem)
    if prompt.until and end.check and end.reason == Reason.CHECK_FAILED:
        return _complaint(prompt.until, end.check)
    return None


def _output_complaint(problem: str) -> str:
    return f"{OUTPUT_IS_INVALID}{problem}. Answer again, with only the JSON."


def _complaint(command: str, check: CheckEnded) -> str:
    how = how_it_failed(check.exit_status)
    output = f"Its output ends:\n\n{check.output}" if check.output else "It printed nothing."
    return (
        f"{CHECK_HAS_FAILED}{how}. Fix the cause, so that it passes.\n\n"
        f"The check is:\n\n{command}\n\n{output}"
    )
