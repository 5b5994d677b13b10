"""How interrupted turns are taken up again."""

from kandev_trio.protocol.events import timestamp
from kandev_trio.protocol.outcome import (
    Reason,
)
from kandev_trio.protocol.records import PromptRecord, SessionRecord, TurnRecord
from kandev_trio.protocol.values import evolve
from kandev_trio.session.chains import NextTurn, again

MOST_RESUMES_AFTER_CRASHES = 5
_OUR_OWN_ENDS = (
    Reason.BACKEND_SHUTDOWN,
    Reason.BACKEND_CRASH,
    Reason.AGENTCTL_EXITED,
    Reason.LEASE_EXPIRED,
    Reason.MACHINE_SHUTDOWN,
)


def by_a_person(turn: TurnRecord, prompt: PromptRecord) -> NextTurn:
    """Take a turn up at once, with all its attempts ahead of it again."""
    prompt = evolve(again(turn, prompt), checks_made=0)
    if prompt.check_only:  # The agent gets a try, even where only one check was allowed.
        prompt = evolve(prompt, max_attempts=max(2, prompt.max_attempts))
    return NextTurn(prompt=prompt, cause="resume", follows=turn)


def unasked(turn: TurnRecord, prompt: PromptRecord, crashes: int = 0) -> NextTurn:
    """Take a turn up as if nothing had happened: a retry that was waiting keeps its time."""
    prompt = evolve(again(turn, prompt), crashes=crashes)
    retry = None if turn.started else turn.retry
    return NextTurn(prompt=prompt, cause="resume", follows=turn, retry=retry)


def resumes_unasked(session: SessionRecord, first: TurnRecord) -> bool:
    """For `--resume-stopped`: whether the supervisor's own end interrupted a run at `first`."""
    return first.info.reason in _OUR_OWN_ENDS and first.run != session.cancelled_run


def crashes_so_far(turn: TurnRecord, prompt: PromptRecord) -> int:
    """How many crashes this turn has been through. It may be their cause, so there is a limit."""
    was_waiting = turn.retry is not None and timestamp(turn.retry.at) > (turn.info.ended_at or "")
    return prompt.crashes + (turn.info.reason != Reason.BACKEND_SHUTDOWN and not was_waiting)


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
