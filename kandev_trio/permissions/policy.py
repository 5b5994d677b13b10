"""Which permission requests are answered without a person."""

from pathlib import PurePath

from kandev_trio.permissions import matching
from kandev_trio.permissions.answers import is_question
from kandev_trio.permissions.matching import Place
from kandev_trio.protocol import link
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.events import AgentNotice, PermissionRequested
from kandev_trio.protocol.mcp import HOST_SERVER
from kandev_trio.protocol.outcome import By, Reason
from kandev_trio.protocol.records import SessionRecord
from kandev_trio.protocol.settings import Policy, Settings
from kandev_trio.protocol.values import value

_HOSTS_TOOLS = "tools"


@value
class Answer:
    """The option that was chosen, or None for a cancel, and who or what chose it."""

    option_id: str | None
    by: By | Reason
    rule: str | None = None
    notice: AgentNotice | None = None
    """Why it is not what the person may expect."""


def judge(
    asked: link.Asked, session: SessionRecord, config: Config, home: PurePath
) -> Answer | None:
    """The answer of the rules or the policy, or None if a person must give one.

    A deny rule outranks an allow rule, which outranks the policy. Each picks by kind, and never an
    `_always` option, which would outlive it, nor one of a question's choices.
    """
    request, place = asked.request, _place_of(session, home)
    policy = session.settings.permissions
    allow_once = None if is_question(request) else request.option("allow_once")
    rules = (session.settings.rules, config.rules)
    denial = matching.denial(rules, asked, place)
    if denial and (denial.certain or policy is Policy.ALLOW):
        notice = None if denial.certain else _unreadable(denial.rule)
        reject_once = request.option("reject_once")
        return Answer(option_id=reject_once, by=By.RULE, rule=denial.rule, notice=notice)
    if allow_once and not denial:
        if session.has_tools and asked.mcp_server == HOST_SERVER:  # To give a tool is to allow it.
            return Answer(option_id=allow_once, by=By.RULE, rule=_HOSTS_TOOLS)
        if rule := matching.allowance(rules, asked, place):
            return Answer(option_id=allow_once, by=By.RULE, rule=rule)
        if policy is Policy.READS and reads_are_confined(asked.reads_only, place):
            return Answer(option_id=allow_once, by=By.POLICY)
    if policy in (Policy.ASK, Policy.READS):
        return None
    return _without_waiting(request, allow=policy is Policy.ALLOW)


def landmarks(session: SessionRecord, config: Config) -> tuple[str, ...]:
    """The paths that `judge` needs to have resolved, beside a request's own."""
    return tuple(dict.fromkeys((*session.settings.rules.landmarks, *config.rules.landmarks)))


def host_patterns(settings: Settings, config: Config, *, allow: bool) -> tuple[str, ...]:
    """The hosts that the `fetch` rules name, which a sandbox opens or closes."""
    lists = (each.allow if allow else each.deny for each in (settings.rules, config.rules))
    return tuple(rule.pattern or "*" for each in lists for rule in each.of_kind("fetch"))


def suggest_rule(asked: link.Asked, session: SessionRecord, home: PurePath) -> str | None:
    """A rule that a person who approves this request may want to keep."""
    return matching.suggestion(asked, _place_of(session, home))


def _without_waiting(request: PermissionRequested, *, allow: bool) -> Answer:
    """`allow` and `deny` never wait, so they decline what they cannot answer."""
    allow_once, reject_once = request.option("allow_once"), request.option("reject_once")
    if is_question(request):
        return Answer(option_id=reject_once, by=By.POLICY, notice=_declined(request, "a question"))
    chosen = allow_once if allow else reject_once
    if chosen is None and allow_once is None:
        notice = _declined(request, 'a request that can only be answered with "always"')
        return Answer(option_id=reject_once, by=By.POLICY, notice=notice)
    return Answer(option_id=chosen, by=By.POLICY)


def _declined(request: PermissionRequested, what: str) -> AgentNotice:
    choices = ", ".join(option.name for option in request.options)
    message = f"only a person can answer {what}, so it was declined: {request.title} ({choices})"
    return AgentNotice(code="request_declined", message=message)


def _unreadable(rule: str) -> AgentNotice:
    message = f"the request cannot be parsed, so {rule} might match it, and it was denied"
    return AgentNotice(code="request_unreadable", message=message)


def reads_are_confined(paths: tuple[str, ...] | None, place: Place) -> bool:
    """Whether there are resolved paths, and each is the session's own to read."""
    return bool(paths) and all(place.is_within(PurePath(path)) for path in paths or ())


def _place_of(session: SessionRecord, home: PurePath) -> Place:
    there = session.there
    return Place(PurePath(session.works_in), PurePath(there.home) if there else home)
