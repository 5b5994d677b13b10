"""The transitions of a session whose link breaks. See `transitions` for what one is."""

from kandev_trio.protocol import events as e
from kandev_trio.session import execution, permissions, turns
from kandev_trio.session.effects import KillCommand
from kandev_trio.session.step import Step


def detach(step: Step, *, link_down: bool = False) -> None:
    """The agent is out of reach, and works on. One break is told once, however often it is seen."""
    agent = step.state.agent
    if agent and not agent.detached:
        step.update_agent(detached=True)
        if agent.ready:
            event = e.AgentDetached(execution_id=agent.execution_id, link_down=link_down)
            step.emit(event, step.state.active_turn)


def attach(step: Step) -> None:
    """The agent is heard again. Its backlog comes next."""
    agent = step.state.agent
    if agent and agent.detached:
        step.update_agent(detached=False, catching_up=True)
        if agent.ready:
            step.emit(e.AgentAttached(execution_id=agent.execution_id), step.state.active_turn)


def caught_up(step: Step) -> None:
    """The backlog is read, so the requests that are still open do wait for an answer."""
    if step.state.agent and step.state.agent.catching_up:
        step.update_agent(catching_up=False)
        permissions.judge_again(step)
        permissions.call_for_held_back(step)


def inherit(step: Step) -> None:
    """A new boot finds the session's processes on a runtime that an earlier one kept."""
    state = step.state
    detach(step)
    if state.agent:
        step.update_agent(kept=True)
    if state.active and state.active.command_runs and state.queue[0].cancel:
        step.do(KillCommand())  # The earlier boot may not have got so far.


def agent_never_began(step: Step) -> None:
    """The order to start it was lost with an earlier boot. A turn that needs one gets another."""
    execution.forget(step, "agent_exited")


def command_never_began(step: Step) -> None:
    """The same for a check or a set-up command."""
    if step.state.active and step.state.active.command_runs:
        step.update_active(command_runs=False)
        if (turn := step.state.queue[0]).cancel:
            turns.end(step, turn, turns.facts_now(step))
