"""What follows a turn's end: the queue goes on, it stops, or a follow-up is put at its head.

A retry, a failed check, feedback, a fallback, an automatic merge and its fixes are one mechanism.
The turn ends with its true outcome, and the same commit queues a *follow-up*.

A prompt and its follow-ups are a *chain*, of which only the last turn counts for the session's
state. A chain that was interrupted is taken up in the same way, by `resume` or at the next boot.
"""

from collections.abc import Sequence
from datetime import datetime

import attrs

from kandev_trio.protocol.config import Config
from kandev_trio.protocol.events import CheckEnded, Failure, timestamp
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.merges import MergeOrder, Refusal, listed
from kandev_trio.protocol.outcome import BROKEN_OFF, HALTS, Cause, Code, Outcome, Reason
from kandev_trio.protocol.prompts import (
    CHECK_HAS_FAILED,
    CONTINUATION,
    MERGE,
    NOT_MERGED,
    OUTPUT_IS_INVALID,
    STOPPED_AT_DENIAL,
    Purpose,
)
from kandev_trio.protocol.records import (
    Attempts,
    Chain,
    ConversationRecord,
    Goal,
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
MOST_DENIALS = 3
# Asked to continue, an agent first looks around. Only more than that shows that it gets anywhere.
_CALLS_OF_REAL_WORK = 5
_MOST_RETRIES_WITHOUT_REAL_WORK = 10
# A retry that is due just inside `retry_for` must not be lost to the time that waking takes.
_LATENESS_SECONDS = 0.5
_TITLE_CHARACTERS_COMPARED = 24

_TRANSIENT = (Code.RATE_LIMITED, Code.PROVIDER_UNAVAILABLE, Code.MACHINE_UNREACHABLE)
_NEED_NEW_CONVERSATION = (Code.CONTEXT_OVERFLOW, Code.RESUME_FAILED)
_ADVICE = {
    Stage.SILENT: "Your last process was ended, because {}.",
    Stage.HUNG: "Your last process was ended, because {}. Do not wait for that in the same way.",
    Stage.LOOP: "You were interrupted, because {}. Do not repeat it: try another approach.",
}
_FIXES: dict[str | None, str] = {
    Refusal.CONFLICT: "Resolve each conflict so that both sides' changes keep their purpose, and "
    "leave no conflict markers. Stage with `git add` or `git rm` any file that has none, such as a "
    "binary or a deleted one. Do not abort the merge; it will be committed for you.",
    Refusal.HOOK: "Fix the cause in the files. Do not bypass or change the hook.",
    Refusal.CHECK_FAILED: "Those changes are in your folder now. Fix the cause, so that it passes.",
    Refusal.PROTECTED: "",  # The refusal says what to do.
}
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
    fault: Fault | None = None
    calls_completed: int = 0
    denied: str | None = None
    """The agent gave up at the denial of this command or path, and is to be asked to go on."""
    halted: bool = False
    """Its execution was ended from outside, as by the end of its lease."""

    @property
    def leaves_work_undone(self) -> bool:
        """Whether a resume would have something to do, if no follow-up came."""
        chain = self.turn.chain
        is_short = chain.goal.has_check and chain.verdict is not Verdict.PASSED
        if chain.merge:  # A person who has asked for a merge has been told of its refusal.
            is_short = chain.merge.is_automatic and self.reason != Reason.END_TURN
        return self.outcome in BROKEN_OFF or (is_short and self.reason != Reason.USER)

    @property
    def halted_by_person(self) -> bool:
        return self.halted and bool(self.fault and self.fault.for_good)


@attrs.frozen(kw_only=True)
class NextTurn:
    """A turn to queue."""

    prompt: PromptRecord
    chain: Chain = attrs.field(factory=Chain)
    kind: TurnKind = TurnKind.PROMPT
    cause: Cause = Cause.PROMPT
    follows: TurnRecord | None = None
    retry: Retry | None = None
    request_id: str | None = None
    joined_request_ids: tuple[str, ...] = ()
    starts_afresh: bool = False
    """It needs a new conversation."""

    def purpose(self, agent: str) -> str | None:
        """What it is for, unless its prompt is best shown as the person's own."""
        if self.cause is Cause.FALLBACK:
            return f"{agent} takes over"
        if self.cause is Cause.RETRY and self.kind is TurnKind.PROMPT:
            return Purpose.TRY_AGAIN.value
        return self.prompt.purpose or (Purpose.CONTINUE.value if self.prompt.continues else None)


@attrs.frozen
class StopQueue:
    """The turns that wait behind an ended one end too, unsent, and for this reason."""

    reason: Reason


@attrs.frozen(kw_only=True)
class Remedies:
    """What a session may do about a failure."""

    retry_for: float = 0
    has_fallback: bool = False
    has_new_cap: bool = False
    """Its agent process has an outdated cap, and the present one is not reached."""
    merge: MergeOrder | None = None
    """The automatic merge that is due if this turn has done its work."""
    auto_merge: bool = True
    """False calls off an automatic merge that would start over after its fix."""
    check: str | None = None
    """The session's check."""
    postponed: Retry | None = None
    """The fallback has failed to begin, so the retry of the agent before it is due after all."""
    now: float = 0
    """In seconds since the epoch."""
    jitter: float = 0
    """A random number from 0 to 1."""


def after_turn(end: End, remedies: Remedies) -> NextTurn | StopQueue | None:
    """A follow-up, or the end of the queue, or None if the queue goes on.

    A queued prompt builds on the one before it, so it is not sent after work that is undone.
    """
    if end.prompt and (then := _correction(end, end.prompt) or _new_try(end, end.prompt, remedies)):
        return then
    if end.prompt and (then := _merge_or_fix(end, end.prompt, remedies)):
        return then
    if end.halted or end.reason in (Reason.AGENTCTL_EXITED, Reason.BUDGET):
        return StopQueue(Reason(end.reason))
    # Whatever else has stopped this turn, such as a shutdown, stops the others itself.
    is_own_trouble = end.outcome is not Outcome.STOPPED or end.reason == Reason.RETRY_EXPIRED
    if end.turn.kind is TurnKind.MERGE:  # The prompts behind it do not depend on the target.
        return None
    if end.leaves_work_undone and is_own_trouble:
        return StopQueue(Reason.EARLIER_TURN_FAILED)
    return None


def _correction(end: End, prompt: PromptRecord) -> NextTurn | None:
    """The follow-up that tells the agent something: from the person, of a denial, or of a check."""
    turn, attempts = end.turn, end.turn.chain.attempts.without_failures()
    if end.reason == Reason.FEEDBACK and (said := turn.feedback):
        feedback = evolve(_reworded(prompt, said.text, None), attachments=said.attachments)
        follow_up = _next_turn(turn, feedback, Cause.FEEDBACK, attempts)
        first, joined = next(iter(said.request_ids), None), said.request_ids[1:]
        return attrs.evolve(follow_up, request_id=first, joined_request_ids=joined)
    if end.denied:
        words = (
            f"{STOPPED_AT_DENIAL}{end.denied}\n\nNobody is here to allow it, so do not ask again. "
            "Finish the work in another way that is allowed, or say why that cannot be done."
        )
        attempts = evolve(attempts, denials=attempts.denials + 1)
        return _next_turn(turn, _reworded(prompt, words, Purpose.DENIAL), Cause.FEEDBACK, attempts)
    if turn.chain.has_failed_check and attempts.checks + 1 < turn.chain.goal.max_attempts:
        complaint = _complaint(prompt, turn.chain, end.check)
        return _next_turn(
            turn, complaint, Cause.CHECK, evolve(attempts, checks=attempts.checks + 1)
        )
    return None


def _new_try(end: End, prompt: PromptRecord, remedies: Remedies) -> NextTurn | None:
    """The follow-up that goes on after a failure: with the fallback at once, or else as a retry."""
    turn, retry = end.turn, remedies.postponed
    attempts = turn.chain.attempts
    if end.reason == Reason.BUDGET and remedies.has_new_cap:
        return _take_up(turn, prompt, Cause.RETRY, attempts)
    if not retry and (counted := _attempts_with_retry(end)):
        attempts, retry = counted, _schedule_retry(end, counted.retries, remedies)
    if end.reason == Code.QUOTA_EXCEEDED and remedies.has_fallback:
        return attrs.evolve(_take_up(turn, prompt, Cause.FALLBACK, attempts), retry=retry)
    if retry is None:
        return None
    again = _take_up(turn, prompt, Cause.RETRY, attempts)
    if end.error and end.fault and (advice := _ADVICE.get(end.fault.stage)):
        words = f"\n\n{advice.format(end.fault.message)}"
        advised = evolve(again.prompt, text=again.prompt.text + words, advice=words)
        again = attrs.evolve(again, prompt=advised)
    return attrs.evolve(again, retry=retry, starts_afresh=end.reason in _NEED_NEW_CONVERSATION)


# Merges.


def wants_fix(chain: Chain, refusal: str | None) -> bool:
    """Whether the agent is to be asked to remove this cause of a refusal."""
    order = chain.merge
    has_attempts = bool(order and order.fix and chain.attempts.fixes < order.max_attempts)
    return has_attempts and can_fix(refusal)


def can_fix(refusal: str | None) -> bool:
    return refusal in _FIXES


def _merge_or_fix(end: End, prompt: PromptRecord, remedies: Remedies) -> NextTurn | None:
    """A merge follows work that is done, or a fix. A fix follows a merge that was refused."""
    turn, report = end.turn, end.turn.info.merge
    if end.outcome is not Outcome.COMPLETED:
        return None
    attempts = turn.chain.attempts.without_failures()
    if report and wants_fix(turn.chain, report.refusal):
        words = f"{NOT_MERGED}{report.message}\n\n{_FIXES[report.refusal]}".rstrip()
        if end.check:
            words += f"\n\nThe check is:\n\n{remedies.check}\n\n{_output_of(end.check)}"
        attempts = evolve(attempts, fixes=attempts.fixes + 1)
        return _next_turn(turn, _reworded(prompt, words, Purpose.FIX), Cause.FIX, attempts)
    order = turn.chain.merge or remedies.merge
    if report or order is None or end.reason != Reason.END_TURN:
        return None
    if order.is_automatic and not remedies.auto_merge:
        return None
    # The prompt's goal has been met. Only its timeout goes on, for the fixes.
    goal, attempts = Goal(timeout=turn.chain.goal.timeout), Attempts(fixes=attempts.fixes)
    chain = Chain(goal=goal, attempts=attempts, first_turn=turn.place, merge=order)
    prompt = _reworded(prompt, MERGE, Purpose.MERGE)
    return NextTurn(
        prompt=prompt, chain=chain, kind=TurnKind.MERGE, cause=Cause.MERGE, follows=turn
    )


def breach(paths: Sequence[str]) -> str:
    """Words for the agent, and for a person, on protected files that have changed."""
    advice = "put them back as they were, or delete those that were not there"
    return f"these files are protected, so {advice}:{listed(paths)}"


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
        can_pass = error.retryable or error.retry_at or error.code in _NEED_NEW_CONVERSATION
        is_retried = can_pass and error.code != Code.AGENTCTL_EXITED
    else:
        is_retried = end.halted and end.reason in _RETRIED_HALTS and not end.halted_by_person
    # Some agents wait out a rate limit in silence.
    may_be_limited = end.fault and end.fault.stage is Stage.SILENT
    is_explained = end.reason in _TRANSIENT or may_be_limited or (error and error.retry_at)
    unexplained = before.unexplained if is_explained else before.unexplained + 1
    if not is_retried or unexplained > _MOST_UNEXPLAINED:
        return None
    retries = 1 if end.calls_completed >= _CALLS_OF_REAL_WORK else before.retries + 1
    return evolve(before.without_failures(), retries=retries, unexplained=unexplained)


def _schedule_retry(end: End, attempt: int, remedies: Remedies) -> Retry | None:
    """Back off exponentially, and wait at least until the provider says that its limit lifts.

    None if that is past `retry_for`, which counts from the last sign of progress.
    """
    now, last = remedies.now, end.turn.retry
    has_progressed = end.calls_completed and attempt <= _MOST_RETRIES_WITHOUT_REAL_WORK
    since = last.since if last and attempt > 1 and not has_progressed else now
    delay = _FIRST_DELAY_SECONDS * 2.0 ** min(attempt - 1, 16)
    at = now + min(delay, _LONGEST_DELAY_SECONDS / (1 + _JITTER)) * (1 + _JITTER * remedies.jitter)
    if end.error and end.error.retry_at:
        at = max(at, datetime.fromisoformat(end.error.retry_at).timestamp())
    retry = Retry(at=at, since=since, latest=since + remedies.retry_for, code=end.reason)
    return retry if retry.at <= retry.latest else None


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
        retry, attempts = None, attempts.without_failures()
    resumed = _take_up(turn, prompt, Cause.RESUME, evolve(attempts, crashes=crashes))
    return attrs.evolve(resumed, retry=retry)


def is_due_at_boot(session: SessionRecord, first: TurnRecord) -> bool:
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
    has_answer_to_take = chain.verdict is Verdict.UNFINISHED and (
        not turn.started or turn.info.outcome in (None, *BROKEN_OFF)
    )
    late_answer = chain.late_answer if has_answer_to_take else None
    if kind is TurnKind.MERGE:
        return attrs.evolve(_next_turn(turn, prompt, cause, attempts), kind=kind, cause=Cause.MERGE)
    if prompt.attachments:
        prompt = evolve(prompt, attachments_from=prompt.attachments_from or turn.number)
    if chain.verdict is Verdict.INVALID_OUTPUT:  # Nothing but another answer can change that.
        prompt = _complaint(prompt, chain, None)
    elif chain.verdict in (Verdict.UNCHECKED, Verdict.CHECK_FAILED):
        kind = TurnKind.CHECK
        prompt = _reworded(prompt, f"Run the check again: {chain.goal.until}", Purpose.CHECK_AGAIN)
    elif turn.started and turn.info.reason != Reason.REFUSAL:  # The agent forgets a refused prompt.
        original = prompt.continues or prompt.text
        unseen = turn.info.reason in (*_CRASHES, *_RETRIED_HALTS, Code.MACHINE_LOST)
        text = CONTINUATION + original
        prompt = evolve(prompt, text=text, continues=original, advice="", may_be_unseen=unseen)
    again = _next_turn(turn, prompt, cause, attempts)
    return attrs.evolve(again, kind=kind, chain=evolve(again.chain, late_answer=late_answer))


def _next_turn(
    turn: TurnRecord, prompt: PromptRecord, cause: Cause, attempts: Attempts
) -> NextTurn:
    """A follow-up keeps its prompt's place in the queue. A resumed turn gets a new one."""
    first_turn = None if cause is Cause.RESUME else turn.place
    chain = Chain(
        goal=turn.chain.goal, attempts=attempts, first_turn=first_turn, merge=turn.chain.merge
    )
    return NextTurn(prompt=prompt, chain=chain, cause=cause, follows=turn)


# What the agent is told.


def as_sent(
    prompt: PromptRecord, conversation: ConversationRecord, *, is_same: bool
) -> PromptRecord:
    """What the agent gets. `is_same` says that it has this stored conversation."""
    if prompt.request and not is_same:  # A new conversation knows nothing of the work.
        text = f"{prompt.text}\n\nThe work began with this request:\n\n{prompt.request}"
        return evolve(prompt, text=text)
    if not prompt.continues:
        return prompt
    if not is_same:
        return evolve(prompt, text=prompt.continues) if conversation.is_empty else prompt
    if conversation.is_empty and prompt.may_be_unseen:
        return prompt
    return evolve(prompt, attachments=())  # This conversation has had them.


def is_our_own(title: str) -> bool:
    """Some agents title a conversation with the start of its latest prompt, which may be ours."""
    ours = (CONTINUATION, CHECK_HAS_FAILED, OUTPUT_IS_INVALID, STOPPED_AT_DENIAL, NOT_MERGED)
    starts = tuple(words[:_TITLE_CHARACTERS_COMPARED] for words in ours)
    return title.startswith((*starts, "<instructions>", "<recap>"))


def how_it_failed(exit_status: int | None) -> str:
    """Words for the end of a check or a setup command."""
    return "timed out" if exit_status is None else f"exited with status {exit_status}"


def _reworded(prompt: PromptRecord, text: str, purpose: Purpose | None) -> PromptRecord:
    """A prompt with other words, which remembers the request that began the work."""
    request = prompt.request or prompt.continues or prompt.text
    return PromptRecord(text=text, request=request, purpose=purpose.value if purpose else None)


def _complaint(prompt: PromptRecord, chain: Chain, check: CheckEnded | None) -> PromptRecord:
    """The prompt that gives the agent a failed `check`, or else its invalid output."""
    if check is None:
        words = f"{OUTPUT_IS_INVALID}{chain.output_problem}. Answer again, with only the JSON."
        return _reworded(prompt, words, Purpose.INVALID_OUTPUT)
    words = (
        f"{CHECK_HAS_FAILED}{how_it_failed(check.exit_status)}. Fix the cause, so that it passes."
        f"\n\nThe check is:\n\n{chain.goal.until}\n\n{_output_of(check)}"
    )
    return _reworded(prompt, words, Purpose.FAILED_CHECK)


def _output_of(check: CheckEnded) -> str:
    return f"Its output ends:\n\n{check.output}" if check.output else "It printed nothing."
