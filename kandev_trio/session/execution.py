"""The session's one agent process: interrupting, retiring and stopping it."""

from math import inf

from kandev_trio.agents.classifier import CODES, classify
from kandev_trio.protocol import events as e
from kandev_trio.protocol import link
from kandev_trio.protocol.link import Fault
from kandev_trio.protocol.records import TurnRecord
from kandev_trio.protocol.values import evolve
from kandev_trio.session import advice, permissions
from kandev_trio.session.effects import Classified
from kandev_trio.session.step import Step

# Beyond its patience, agentctl needs time to sweep and to say so.
_REPORT_SECONDS = 3.0


def retire(step: Step, reason: str) -> None:
    """The next turn gets a new agent process."""
    if step.state.agent and not step.state.agent.stop_reason:
        step.update_agent(stop_reason=reason)


def interrupt(step: Step, by: str, *, await_commands: bool) -> None:
    """Ask the agent to give up its turn."""
    # Gemini does not answer a cancel while it waits for a permission.
    permissions.cancel_all(step, by)
    step.send(link.Cancel(await_commands=await_commands))


def stop(step: Step, patience: float) -> None:
    """Ask the agent to exit, and set a time for killing it."""
    step.update_agent(stop_sent=True, abort_at=step.context.clock + patience + _REPORT_SECONDS)
    step.send(link.Stop(patience=patience))


def forget(step: Step, reason: str) -> None:
    """The agent is gone."""
    if step.state.record.machine and (agent := step.state.agent):
        # Its time to stop may be up before a silent cut has been noticed.
        never_answered = agent.stop_sent and agent.abort_at == inf
        step.update_record(left_working=agent.detached or never_answered)
    step.state.agent, step.state.unconfirmed = None, ()
    if execution_id := step.state.record.execution_id:
        step.emit(e.AgentStopped(execution_id=execution_id, reason=reason), None)
        step.update_record(execution_id=None)


def leave_conversation(step: Step) -> None:
    """The next turn starts a new conversation, in a new process."""
    step.update_record(conversation_id=None, conversation_is_empty=False)
    retire(step, "fresh_conversation")


def report_failure(step: Step, fault: Fault, turn: TurnRecord | None) -> e.Failure:
    """Only a real failure comes here: it runs the classifier and publishes `agent.failed`."""
    agent, active = step.state.agent, step.state.active
    error = (
        classify(fault, agent.agent, step.state.record.machine) if agent else classify(fault, None)
    )
    error = evolve(error, hint=advice.hint(error, step.state.record.name))
    step.do(Classified(error, turn.id if turn else None))
    if agent:
        if not (turn and active and active.command):  # A command's failure is not the agent's.
            step.emit(e.AgentFailed(execution_id=agent.execution_id, error=error), turn)
        if not CODES[error.code].keeps_agent:
            retire(step, error.code)
    return error
