"""What follows a turn's end: the queue goes on, it stops, or a follow-up is put at its head.

A retry, a failed check and a denial with a message are one mechanism. The turn ends with its true
outcome, and the same commit queues a *follow-up*. A prompt and its follow-ups are a *chain*, of
which only the last turn counts for the session's state. A chain that was interrupted is taken up in
the same way, by `resume` or at the next boot.
"""

from datetime import datetime

import attrs

from kandev_trio.protocol.config import Config
from kandev_trio.protocol.events import CheckEnded, Failure, timestamp
from kandev_trio.protocol.outcome import HALTS, Cause, Code, Outcome, Reason
from kandev_trio.protocol.prompts import (
    CHECK_AGAIN,
    CHECK_HAS_FAILED,
    CONTINUATION,
    OUTPUT_IS_INVALID,
)
from kandev_trio.protocol.records import (
    Attempts,
    Chain,
    PromptRecord,
    Retry,
    SessionRecord,
    TurnKind,
    TurnRecord,
    Verdict,
)
from kandev_trio.protocol.values import evolve

RETRY_SPACING_SECONDS = 2.0
"""Retries of one agent start at least this far apart, however many sessions wait."""
MOST_RESUMES_AFTER_CRASHES = 5
_FIRST_DELAY_SECONDS = 2.0
_LONGEST_DELAY_SECONDS = 300.0
_JITTER = 0.25
_MOST_UNEXPLAINED = 3
# A retry that is due just inside `retry_for` must not be lost to the time that waking takes.
_LATENESS_SECONDS = 0.5
_TITLE_CHARACTERS_COMPARED = 24

_TRANSIENT = (Code.RATE_LIMITED, Code.PROVIDER_UNAVAILABLE, Code.MACHINE_UNREACHABLE)
_RETRIED_HALTS = (Reason.LEASE_EXPIRED, Reason.MACHINE_SHUTDOWN)
_CRASHES = (Reason.BACKEND_CRASH, Reason.AGENTCTL_EXITED)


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
    halted_by_person: bool = False


@attrs.frozen(kw_only=True)
class NextTurn:
    """A turn to queue."""

    prompt: PromptRecord
    chain: Chain = attrs.field(factory=Chain)
    kind: TurnKind = TurnKind.PROMPT
    cause: Cause = Cause.PROMPT
    follows: TurnRecord | None = None
    retry: Retry | None = None


@attrs.frozen
class StopQueue:
    """The turns that wait behind an ended one end too, unsent, and for this reason."""

    reason: Reason


def after_turn(
    end: End, *, retry_for: float = 0, now: float = 0, jitter: float = 0
) -> NextTurn | StopQueue | None:
    """A follow-up, or the end of the queue, or None if the queue goes on.

    A queued prompt builds on the one before it, so it is not sent after work that went wrong.
    `now` is in seconds since the epoch, and `jitter` is a random number from 0 to 1.
    """
    turn, prompt, checks = end.turn, end.prompt, end.turn.chain.attempts.checks
    if prompt and end.reason == Reason.FEEDBACK and turn.feedback:
        feedback = _reworded(prompt, turn.feedback)
        return _next_turn(turn, feedback, Cause.FEEDBACK, Attempts(checks=checks))
    if prompt and turn.chain.has_failed_check:
        if checks + 1 >= turn.chain.goal.max_attempts:
            return StopQueue(Reason.EARLIER_TURN_FAILED)
        complaint = _reworded(prompt, _complaint(turn.chain, end.check))
        return _next_turn(turn, complaint, Cause.CHECK, Attempts(checks=checks + 1))
    if prompt and (attempts := _attempts_with_retry(end)):
        retry = _schedule_retry(end, attempts.retries, retry_for, now, jitter)
        if retry.at <= retry.latest:
            return attrs.evolve(_take_up(turn, prompt, Cause.RETRY, attempts), retry=retry)
    if end.halted or end.reason in (Reason.AGENTCTL_EXITED, Reason.BUDGET):
        return StopQueue(Reason(end.reason))
    if end.outcome is Outcome.FAILED or end.reason == Reason.RETRY_EXPIRED:
        return StopQueue(Reason.EARLIER_TURN_FAILED)
    return None


# Retries.


def retry_window(session: SessionRecord, config: Config) -> float:
    """The `retry_for` that holds for this session."""
    own = session.settings.retry_for
    return config.retry_for if own is None else own


def expires_at(retry: Retry, retry_for: float) -> float:
    """From when it is too late to start. It can be missed in a sleep, or in a wait for a slot.

    A `retry_for` that was shortened meanwhile does not call it off, which would stop its queue.
    """
    return max(retry.latest, retry.since + retry_for) + _LATENESS_SECONDS


def _attempts_with_retry(end: End) -> Attempts | None:
    """The chain's attempts with one more retry, or None if this end deserves none."""
    error, before = end.error, end.turn.chain.attempts
    if error:
        is_retried = (error.retryable or error.retry_at) and error.code != Code.AGENTCTL_EXITED
    else:
        is_retried = end.halted and end.reason in _RETRIED_HALTS and not end.halted_by_person
    is_explained = end.reason in _TRANSIENT or (error and error.retry_at)
    unexplained = before.unexplained if is_explained else before.unexplained + 1
    if not is_retried or unexplained > _MOST_UNEXPLAINED:
        return None
    retries = 1 if end.made_progress else before.retries + 1
    return Attempts(checks=before.checks, retries=retries, unexplained=unexplained)


def _schedule_retry(end: End, attempt: int, retry_for: float, now: float, jitter: float) -> Retry:
    """Back off exponentially, and wait at least until the provider says that its limit lifts."""
    since = end.turn.retry.since if end.turn.retry and attempt > 1 else now
    delay = _FIRST_DELAY_SECONDS * 2.0 ** min(attempt - 1, 16)
    at = now + min(delay, _LONGEST_DELAY_SECONDS / (1 + _JITTER)) * (1 + _JITTER * jitter)
    if end.error and end.error.retry_at:
        at = max(at, datetime.fromisoformat(end.error.retry_at).timestamp())
    return Retry(at=at, since=since, latest=since + retry_for, code=end.reason)


# Resuming.


def resume_by_person(turn: TurnRecord, prompt: PromptRecord) -> NextTurn:
    """Take a turn up at once, with all its attempts ahead of it again."""
    resumed = _take_up(turn, prompt, Cause.RESUME, Attempts())
    if resumed.kind is TurnKind.CHECK:  # The agent gets a try, even if only one check was allowed.
        goal = evolve(turn.chain.goal, max_attempts=max(2, turn.chain.goal.max_attempts))
        return attrs.evolve(resumed, chain=evolve(resumed.chain, goal=goal))
    return resumed


def resume_unasked(turn: TurnRecord, prompt: PromptRecord, crashes: int = 0) -> NextTurn:
    """Take a turn up as if nothing had happened: a retry that was waiting keeps its time."""
    retry, attempts = turn.retry, turn.chain.attempts
    if turn.started:
        retry, attempts = None, Attempts(checks=attempts.checks)
    resumed = _take_up(turn, prompt, Cause.RESUME, evolve(attempts, crashes=crashes))
    return attrs.evolve(resumed, retry=retry)


def resumes_unasked(session: SessionRecord, first: TurnRecord) -> bool:
    """For `--resume-stopped`: whether the supervisor's own end interrupted a run at `first`."""
    return first.info.reason in (*HALTS, *_CRASHES) and first.run != session.cancelled_run


def crashes_so_far(turn: TurnRecord) -> int:
    """How many crashes this turn has been through. It may be their cause, so there is a limit."""
    was_waiting = turn.retry is not None and timestamp(turn.retry.at) > (turn.info.ended_at or "")
    is_suspect = turn.info.reason != Reason.BACKEND_SHUTDOWN and not was_waiting
    return turn.chain.attempts.crashes + is_suspect


def _take_up(turn: TurnRecord, prompt: PromptRecord, cause: Cause, attempts: Attempts) -> NextTurn:
    """The turn that goes on from where an interrupted one was.

    A prompt that never reached the agent goes word for word, and one that did is only quoted. If
    the agent's part was done, only the check is left.
    """
    kind, chain = turn.kind, turn.chain
    if prompt.attachments:
        prompt = evolve(prompt, attachments_from=prompt.attachments_from or turn.number)
    if chain.verdict is Verdict.INVALID_OUTPUT:  # Nothing but another answer can change that.
        prompt = _reworded(prompt, _complaint(chain, None))
    elif chain.verdict in (Verdict.UNCHECKED, Verdict.CHECK_FAILED):
        kind, prompt = TurnKind.CHECK, _reworded(prompt, f"{CHECK_AGAIN}{chain.goal.until}")
    elif turn.started:
        original = prompt.continues or prompt.text
        unseen = turn.info.reason in (*_CRASHES, *_RETRIED_HALTS, Code.MACHINE_LOST)
        prompt = evolve(
            prompt, text=CONTINUATION + original, continues=original, may_be_unseen=unseen
        )
    return attrs.evolve(_next_turn(turn, prompt, cause, attempts), kind=kind)


def _next_turn(
    turn: TurnRecord, prompt: PromptRecord, cause: Cause, attempts: Attempts
) -> NextTurn:
    """A follow-up keeps its prompt's place in the queue. A resumed turn gets a new one."""
    first_turn = None if cause is Cause.RESUME else turn.place
    chain = Chain(goal=turn.chain.goal, attempts=attempts, first_turn=first_turn)
    return NextTurn(prompt=prompt, chain=chain, cause=cause, follows=turn)


# What the agent is told.


def as_sent(prompt: PromptRecord, session: SessionRecord, *, is_same: bool) -> PromptRecord:
    """What the agent gets. `is_same` says that it has the session's stored conversation."""
    if prompt.request and not is_same:  # A new conversation knows nothing of the work.
        text = f"{prompt.text}\n\nThe work began with this request:\n\n{prompt.request}"
        return evolve(prompt, text=text)
    if not prompt.continues:
        return prompt
    if not is_same:
        return evolve(prompt, text=prompt.continues) if session.conversation_is_empty else prompt
    if session.conversation_is_empty and prompt.may_be_unseen:
        return prompt
    return evolve(prompt, attachments=())  # This conversation has had them.


def is_our_own(title: str) -> bool:
    """Some agents title a conversation with the start of its latest prompt, which may be ours."""
    ours = (CONTINUATION, CHECK_HAS_FAILED, OUTPUT_IS_INVALID, "<instructions>")
    return title.startswith(tuple(words[:_TITLE_CHARACTERS_COMPARED] for words in ours))


def how_it_failed(exit_status: int | None) -> str:
    """Words for the end of a check or a set-up command."""
    return "timed out" if exit_status is None else f"exited with status {exit_status}"


def _reworded(prompt: PromptRecord, text: str) -> PromptRecord:
    """A prompt with other words, which remembers the request that began the work."""
    return PromptRecord(text=text, request=prompt.request or prompt.continues or prompt.text)


def _complaint(chain: Chain, check: CheckEnded | None) -> str:
    """The prompt that gives the agent a failed `check`, or else its invalid output."""
    if check is None:
        return f"{OUTPUT_IS_INVALID}{chain.output_problem}. Answer again, with only the JSON."
    output = f"Its output ends:\n\n{check.output}" if check.output else "It printed nothing."
    return (
        f"{CHECK_HAS_FAILED}{how_it_failed(check.exit_status)}. Fix the cause, so that it passes."
        f"\n\nThe check is:\n\n{chain.goal.until}\n\n{output}"
    )
