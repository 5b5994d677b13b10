"""The session's one agent process: interrupting, retiring and stopping it.

To *retire* an agent is to mark it as getting no further turn. `transitions.settle`, which ends
every transition, then stops it as soon as it has none. The next turn starts a new process when this
one is gone, so a session never has two.
"""

from math import inf

from kandev_trio.agents.classifier import CONSEQUENCES, classify
from kandev_trio.protocol import events as e
from kandev_trio.protocol import link
from kandev_trio.protocol.outcome import By, Code, Reason
from kandev_trio.protocol.records import TurnRecord
from kandev_trio.protocol.values import evolve
from kandev_trio.session import advice, approvals
from kandev_trio.session.draft import Draft, LogFailure
from kandev_trio.session.state import AtCommand

STOP_PATIENCE_SECONDS = 2.0
# Beyond its patience, agentctl needs time to sweep and to say so.
_REPORT_SECONDS = 3.0


def retire(draft: Draft, reason: Reason | Code) -> None:
    """Give the next turn a new agent process. The first reason stands."""
    if draft.state.agent and not draft.agent.stop_reason:
        draft.agent = evolve(draft.agent, stop_reason=reason)


def interrupt(draft: Draft, by: By | Reason, *, await_commands: bool) -> None:
    """Ask the agent to give up its turn."""
    # Gemini does not answer a cancel while it waits for a permission.
    approvals.cancel_all(draft, by)
    draft.send(link.Cancel(await_commands=await_commands))


def stop(draft: Draft, patience: float = STOP_PATIENCE_SECONDS) -> None:
    """Ask the agent to exit, and set a time for killing it."""
    abort_at = draft.context.clock + patience + _REPORT_SECONDS
    draft.agent = evolve(draft.agent, stop_sent=True, abort_at=abort_at)
    draft.send(link.Stop(patience=patience))


def forget(draft: Draft, reason: str) -> None:
    """Record that the agent is gone, or has been given up."""
    agent = draft.state.agent
    if agent and agent.placement.is_independent:
        # Its time to stop may be up before a silent cut has been noticed.
        never_answered = agent.stop_sent and agent.abort_at == inf
        draft.record = evolve(draft.record, left_working=agent.is_cut_off or never_answered)
    draft.state.agent, draft.state.unconfirmed = None, ()
    if execution_id := draft.record.execution_id:
        draft.emit(e.AgentStopped(execution_id=execution_id, reason=str(reason)), None)
        draft.record = evolve(draft.record, execution_id=None)


def leave_conversation(draft: Draft, *, with_recap: bool) -> None:
    """Make the next turn start a new conversation, in a new process."""
    draft.conversation = evolve(draft.conversation, id=None, is_empty=False, needs_recap=with_recap)
    retire(draft, Reason.FRESH_CONVERSATION)


def report_failure(draft: Draft, fault: link.Fault, turn: TurnRecord | None) -> e.Failure:
    """Classify a real failure, and publish `agent.failed`. A shutdown never comes here."""
    agent = draft.state.agent
    error = classify(fault, agent.agent if agent else None)
    error = evolve(error, hint=advice.hint(error, draft.record.name))
    draft.do(LogFailure(error, turn.id if turn else None))
    if agent:
        is_a_commands = turn and isinstance(draft.state.phase, AtCommand)
        if not is_a_commands:
            draft.emit(e.AgentFailed(execution_id=agent.execution_id, error=error), turn)
        if not CONSEQUENCES[Code(error.code)].keeps_agent:
            retire(draft, Code(error.code))
    return error
