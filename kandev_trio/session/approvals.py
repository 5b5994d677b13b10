"""Permission requests, from the agent's asking to their one answer."""

from math import inf

from kandev_trio.permissions import answers, policy
from kandev_trio.permissions.policy import Answer
from kandev_trio.protocol import events as e
from kandev_trio.protocol import limits, link
from kandev_trio.protocol.outcome import By, Reason
from kandev_trio.protocol.rules import check_deny_rules, check_usable_allow_rule
from kandev_trio.protocol.values import evolve
from kandev_trio.session.draft import Draft, Notify
from kandev_trio.session.state import Contact, LastDenial, Pending


def on_asked(draft: Draft, asked: link.Asked) -> None:
    """Answer a request by the rules and the policy, or else call for a person."""
    state, context, request = draft.state, draft.context, asked.request
    answer, is_held_back = _judge(draft, asked), _is_behind(draft)
    if not (answer or (is_held_back and _by_policy(draft, asked))):
        suggested = policy.suggest_rule(asked, draft.record, context.home)
        request = evolve(request, suggested_rule=suggested)
    request = draft.emit(request, state.active_turn)
    pending = Pending(
        asked=evolve(asked, request=request),
        deny_at=context.clock + (context.config.permission_timeout or inf),
        is_held_back=is_held_back,
    )
    state.requests = {**state.requests, request.permission_id: pending}
    if answer:
        resolve(draft, request.permission_id, answer)
    elif not is_held_back:
        draft.do(Notify(request))


def notify_of_held_back(draft: Draft) -> None:
    """Call for a person to answer what was asked while we were away, and still waits."""
    requests = dict(draft.state.requests)
    for permission_id, pending in draft.state.requests.items():
        if pending.is_held_back:
            requests[permission_id] = evolve(pending, is_held_back=False)
            draft.do(Notify(pending.request))
    draft.state.requests = requests


def judge_again(draft: Draft) -> None:
    """The rules or the policy may have changed. Answer each waiting request that they cover."""
    if draft.state.agent and (paths := policy.landmarks(draft.record, draft.context.config)):
        draft.send(link.Landmarks(paths=paths))
    for permission_id, pending in draft.state.requests.items():
        if answer := _judge(draft, pending.asked):
            resolve(draft, permission_id, answer)


def host_blocked(draft: Draft, blocked: e.BlockedHost) -> None:
    """Tell of a host that the sandbox has refused, once."""
    known = draft.record.blocked_hosts
    if len(known) < limits.BLOCKED_HOSTS and all(each.host != blocked.host for each in known):
        draft.record = evolve(draft.record, blocked_hosts=(*known, blocked))
        notice = e.AgentNotice(
            code="host_blocked", message=blocked.message, host=blocked.host, rule=blocked.rule
        )
        draft.emit(notice, draft.state.active_turn)


def keep_rule(draft: Draft, rule: str, *, allows: bool) -> None:
    """Add a rule to the session's own. Raises InvalidRequest if it cannot be read."""
    settings = draft.record.settings
    if allows:
        check_usable_allow_rule(rule, "rule")
        settings = evolve(settings, allow=tuple(dict.fromkeys((*settings.allow, rule))))
    else:
        check_deny_rules([rule], "rule")
        settings = evolve(settings, deny=tuple(dict.fromkeys((*settings.deny, rule))))
    draft.record = evolve(draft.record, settings=settings)
    judge_again(draft)


def tell_of_skipped_rules(draft: Draft, warning: str) -> None:
    """Put the warning where the console and other clients will see it."""
    draft.emit(e.AgentNotice(code="rules_skipped", message=warning), None)


def cancel_all(draft: Draft, by: By | Reason) -> None:
    """Answer every request that waits with none of its options."""
    for permission_id in draft.state.requests:
        resolve(draft, permission_id, Answer(option_id=None, by=by))


def resolve(draft: Draft, permission_id: str, answer: Answer) -> None:
    """Record a request's answer, count it for its turn, and send it to the agent."""
    state, option_id, by = draft.state, answer.option_id, answer.by
    state.requests = remaining = dict(state.requests)
    request = remaining.pop(permission_id).request
    turn = state.open_turn(request.turn_id)
    resolved = e.PermissionResolved(
        permission_id=permission_id, option_id=option_id, by=by.value, rule=answer.rule
    )
    draft.emit(resolved, turn)
    if answer.notice:
        draft.emit(answer.notice, turn)
    if by is By.TIMEOUT:
        draft.record = evolve(draft.record, missed_permissions=draft.record.missed_permissions + 1)
    if turn:
        info = turn.info
        counted = evolve(
            info,
            permissions_allowed=info.permissions_allowed + answers.allows(request, option_id),
            permissions_denied=info.permissions_denied + answers.denies(request, option_id, by),
            permissions_timed_out=info.permissions_timed_out + (by is By.TIMEOUT),
        )
        draft.save_info(turn, counted)
        is_unasked = by in (By.RULE, By.POLICY, By.TIMEOUT)
        if is_unasked and answers.denies(request, option_id, by):
            state.last_denial = LastDenial(
                tool_call_id=request.tool_call_id, subject=request.subject
            )
    if state.agent:
        permit = link.Permit(permission_id=permission_id, option_id=option_id)
        draft.send(permit, once_synced=answers.allows(request, option_id))


def _judge(draft: Draft, asked: link.Asked) -> Answer | None:
    if draft.context.shutting_down:
        return Answer(option_id=None, by=Reason.BACKEND_SHUTDOWN)
    if draft.state.is_winding_down:
        return Answer(option_id=None, by=By.CANCEL)
    if _is_behind(draft):  # The frames that are still to come may withdraw the request.
        return None
    return _by_policy(draft, asked)


def _by_policy(draft: Draft, asked: link.Asked) -> Answer | None:
    return policy.judge(asked, draft.record, draft.context.config, draft.context.home)


def _is_behind(draft: Draft) -> bool:
    return draft.state.agent is not None and draft.agent.contact is not Contact.LIVE
