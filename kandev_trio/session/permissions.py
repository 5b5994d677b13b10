"""Permission requests, from the agent's asking to their one answer."""

from math import inf

from kandev_trio.permissions import policy
from kandev_trio.permissions.policy import Answer
from kandev_trio.protocol import events as e
from kandev_trio.protocol import link
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.rules import check_allow_rules, check_deny_rules
from kandev_trio.protocol.values import evolve
from kandev_trio.session.effects import Notify
from kandev_trio.session.state import Pending
from kandev_trio.session.step import Step


def on_asked(step: Step, asked: link.Asked) -> None:
    """Answer a request by the rules and the policy, or else call for a person."""
    state, context, request = step.state, step.context, asked.request
    answer, is_held_back = _judge(step, asked), _is_in_gap(step)
    if not (answer or policy.judge(asked, state.record, context.config, context.home)):
        request = evolve(
            request, suggested_rule=policy.suggest_rule(asked, state.record, context.home)
        )
    request = step.emit(request, state.active_turn)
    deny_at = context.clock + (context.config.permission_timeout or inf)
    pending = Pending(
        asked=evolve(asked, request=request), deny_at=deny_at, is_held_back=is_held_back
    )
    state.requests = {**state.requests, request.permission_id: pending}
    if answer:
        resolve(step, request.permission_id, answer)
    elif not is_held_back:
        step.do(Notify(request))


def call_for_held_back(step: Step) -> None:
    """Call for a person to answer what was asked in a gap."""
    requests = dict(step.state.requests)
    for permission_id, pending in step.state.requests.items():
        if pending.is_held_back:
            requests[permission_id] = evolve(pending, is_held_back=False)  # type: ignore  # FIXME
            step.do(Notify(pending.request))
    step.state.requests = requests


def judge_again(step: Step) -> None:
    """The rules or the policy have changed, and may now answer what waits."""
    for permission_id, pending in step.state.requests.items():
        if answer := _judge(step, pending.asked):
            resolve(step, permission_id, answer)


def keep_rule(step: Step, rule: str, *, allows: bool) -> None:
    """Add a rule to the session's own. Raises InvalidRequest if it is none."""
    (check_allow_rules if allows else check_deny_rules)([rule], "rule")
    name = "allow" if allows else "deny"
    step.update_record(**{name: tuple(dict.fromkeys((*getattr(step.state.record, name), rule)))})
    judge_again(step)


def cancel_all(step: Step, by: str) -> None:
    """Answer every request that waits with none of its options."""
    for permission_id in step.state.requests:
        resolve(step, permission_id, Answer(option_id=None, by=by))


def resolve(step: Step, permission_id: str, answer: Answer) -> None:
    """Record a request's answer, count it for its turn, and send it to the agent."""
    state, option_id, by = step.state, answer.option_id, answer.by
    state.requests = remaining = dict(state.requests)
    request = remaining.pop(permission_id).request
    turn = state.open_turn(request.turn_id)
    resolved = e.PermissionResolved(
        permission_id=permission_id, option_id=option_id, by=by, rule=answer.rule
    )
    step.emit(resolved, turn)
    if answer.notice:
        step.emit(answer.notice, turn)
    if by == "timeout":
        step.update_record(missed_permissions=state.record.missed_permissions + 1)
    if turn:
        info = turn.info
        step.update_turn(
            turn,
            permissions_allowed=info.permissions_allowed + policy.allows(request, option_id),
            permissions_denied=info.permissions_denied + policy.denies(request, option_id, by),
            permissions_timed_out=info.permissions_timed_out + (by == "timeout"),
        )
    if state.agent:
        step.send(link.Permit(permission_id=permission_id, option_id=option_id))


def _judge(step: Step, asked: link.Asked) -> Answer | None:
    turn, context = step.state.active_turn, step.context
    if context.shutting_down:
        return Answer(option_id=None, by=Reason.BACKEND_SHUTDOWN)
    if turn and turn.cancel:
        return Answer(option_id=None, by="cancel")
    if _is_in_gap(step):
        return None
    return policy.judge(asked, step.state.record, context.config, context.home)


def _is_in_gap(step: Step) -> bool:
    agent = step.state.agent
    return agent is not None and (agent.detached or agent.catching_up)
