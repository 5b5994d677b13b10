"""Going on with another agent when a plan is used up.

The change is on trial until the fallback has shown that it can work, because many agents come up
without a login, and say so only when they are prompted.
"""

from kandev_trio.protocol.config import Config
from kandev_trio.protocol.events import Failure
from kandev_trio.protocol.outcome import Code
from kandev_trio.protocol.records import (
    ConversationRecord,
    FormerAgent,
    Retry,
    SessionRecord,
)
from kandev_trio.protocol.values import evolve
from kandev_trio.session.chains import End
from kandev_trio.session.draft import Draft

_CANNOT_BEGIN = (Code.AGENT_NOT_FOUND, Code.START_FAILED, Code.PROTOCOL_ERROR, Code.AUTH_REQUIRED)


def agent_for(session: SessionRecord, config: Config) -> str | None:
    """The name of the session's fallback, unless that is off or is its own agent."""
    own = session.settings.fallback
    name = config.fallback if own is None else own
    return name if name and (session.command or name != session.agent) else None


def switch(draft: Draft, agent: str, retry: Retry | None) -> None:
    """Make this the session's agent. What was chosen for the last one would mean nothing to it."""
    record, chosen = draft.record, draft.record.settings
    former = FormerAgent(
        agent=record.agent,
        command=record.command,
        model=chosen.model,
        mode=chosen.mode,
        agent_options=chosen.agent_options,
        conversation=record.conversation,
        retry=retry,
    )
    draft.record = evolve(
        record,
        agent=agent,
        command=None,
        settings=evolve(chosen, model=None, mode=None, agent_options={}),
        conversation=ConversationRecord(needs_recap=True),
        former=former,
    )


def explained(session: SessionRecord, error: Failure) -> Failure:
    """A fallback that cannot begin is about to be undone, so its error must say whose it is."""
    if not (session.former and error.code in _CANNOT_BEGIN):
        return error
    why = f"the plan of {session.former.agent} is used up, and its fallback {session.agent} failed"
    return evolve(error, message=f"{why}: {error.message}")


def end_trial(draft: Draft, end: End) -> FormerAgent | None:
    """Keep the fallback if this turn shows that it works. If not, restore and return the former."""
    record, former = draft.record, draft.record.former
    if former is None:
        return None
    if end.reason not in _CANNOT_BEGIN or end.calls_completed:
        if end.turn.started:
            draft.record = evolve(record, former=None)
        return None
    settings = evolve(
        record.settings, model=former.model, mode=former.mode, agent_options=former.agent_options
    )
    draft.record = evolve(
        record,
        agent=former.agent,
        command=former.command,
        settings=settings,
        conversation=former.conversation,
        former=None,
    )
    return former
