"""How interrupted turns are taken up again."""

from kandev_trio.model.outcome import AGENTCTL_EXITED, BACKEND_CRASH, BACKEND_SHUTDOWN
from kandev_trio.model.prompts import CONTINUATION
from kandev_trio.model.records import PromptRecord, SessionRecord, TurnRecord
from kandev_trio.model.values import evolve

MOST_RESUMES_AFTER_CRASHES = 5


def prompt_to_resume(turn: TurnRecord, prompt: PromptRecord, crashes: int = 0) -> PromptRecord:
    """A prompt that never reached the agent goes word for word. One that did is only quoted."""
    if not turn.started:
        return evolve(prompt, crashes=crashes)
    original = prompt.continues or prompt.text
    return evolve(prompt, text=CONTINUATION + original, continues=original, crashes=crashes)


def resumes_unasked(session: SessionRecord, first: TurnRecord) -> bool:
    """For `--resume-stopped`: whether the supervisor's own end interrupted a run at `first`."""
    ours = first.info.reason in (BACKEND_SHUTDOWN, BACKEND_CRASH, AGENTCTL_EXITED)
    return ours and first.run != session.cancelled_run


def crashes_so_far(turn: TurnRecord, prompt: PromptRecord) -> int:
    """How many crashes this turn has been through. It may be their cause, so there is a limit."""
    return prompt.crashes + (turn.info.reason != BACKEND_SHUTDOWN)


def as_sent(prompt: PromptRecord, session: SessionRecord, *, is_same: bool) -> PromptRecord:
    """What the agent gets. `is_same` says that it has the session's stored conversation."""
    if not prompt.continues:
        return prompt
    if session.conversation_is_empty:  # The first try may never have arrived.
        return prompt if is_same else evolve(prompt, text=prompt.continues)
    return evolve(prompt, attachments=()) if is_same else prompt
