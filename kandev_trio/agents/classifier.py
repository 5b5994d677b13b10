"""Names a real failure. The first rule that holds wins."""

import re
from collections.abc import Callable

import attrs

from kandev_trio.agents.presets import ERROR_KINDS, PRESETS
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.events import Failure
from kandev_trio.protocol.link import Fault, Stage


@attrs.frozen(kw_only=True)
class Code:
    """What follows from a kind of failure."""

    retryable: bool = False
    keeps_agent: bool = False
    """Otherwise the execution is stopped: its engine may be dead, or its keys out of date."""
    lifts: bool = False
    """It can pass by itself, so a time in its text says when to try again."""


CODES = {
    "auth_required": Code(),
    "rate_limited": Code(retryable=True, keeps_agent=True, lifts=True),
    "quota_exceeded": Code(lifts=True),
    "provider_unavailable": Code(retryable=True, keeps_agent=True, lifts=True),
    "context_overflow": Code(keeps_agent=True),
    "agent_not_found": Code(),
    "start_failed": Code(),
    "agent_exited": Code(retryable=True),
    "protocol_error": Code(),
    "resume_failed": Code(),
    "agentctl_exited": Code(retryable=True),
    "agent_runtime_error": Code(retryable=True),
    "machine_unreachable": Code(retryable=True),
    "machine_lost": Code(retryable=True),
    "setup_failed": Code(),
    "output_limit": Code(),
    "internal_error": Code(),
}


@attrs.frozen
class Rule:
    """A fault for which `holds` is true gets this code."""

    name: str
    code: str
    confidence: str
    holds: Callable[[Fault], object]


_SERVER_ERRORS = range(500, 600)
_BRIEF_WAIT = 300
_BARE_STATUS = re.compile(r"(?<![\w./-])(?<!\w:)[45]\d\d(?![\w/-]|\.\d)")
_NAMES_A_FILE = re.compile(r"^\W*[\w.~-]*/|\w\.[a-z]{1,4}\W*$")
_NO_FOLDER_THERE = re.compile(r"on the machine [^:]+: no such folder: ")
_OUR_SUFFIX = re.compile(r" \(error -?\d+\)$")


def _phase(*phases: Stage) -> Callable[[Fault], bool]:
    return lambda fault: fault.stage in phases


def _kind(*kinds: str) -> Callable[[Fault], bool]:
    return lambda fault: ERROR_KINDS.get(fault.provider_kind or "") in kinds


def _status(*statuses: int) -> Callable[[Fault], bool]:
    return lambda fault: fault.provider_status in statuses


def _says(pattern: str) -> Callable[[Fault], object]:
    phrase = re.compile(pattern, re.IGNORECASE)

    def holds(fault: Fault) -> object:
        prose = (word for word in fault.message.split() if not _NAMES_A_FILE.search(word))
        return fault.stage in (Stage.PROMPT, Stage.START) and phrase.search(" ".join(prose))

    return holds


def _status_in_text(*statuses: int) -> Callable[[Fault], bool]:
    """A bare number counts only if a structured field marks the text as the provider's."""

    def holds(fault: Fault) -> bool:
        if fault.provider_status or fault.provider_kind not in (None, "unknown", "other"):
            return False  # A structured field has spoken, and the number means something else.
        found = fault.from_provider and _BARE_STATUS.search(_OUR_SUFFIX.sub("", fault.message))
        return bool(found and int(found[0]) in statuses)

    return holds


_OVERFLOW = (
    r"prompt is too long|context[ _](length|window)[ _]exceeded|maximum context length"
    r"|(exceeds?|ran out of room in) the (model's )?(context window|maximum number of tokens)"
)
_USED_UP = "|".join(
    (
        r"insufficient[ _](quota|credits|balance)|credit balance is too low|spend(ing)? cap",
        r"(hit|reached) your ((?!rate\b)[\w.'\u2019-]+ ){0,4}(limit(?! of \d)|budget)",
        r"(usage|hour|daily|weekly|monthly|session)[ _]limit[ _](has been )?(reached|exhausted)",
        r"reached your specified (\w+ )?API usage limits",
        *(phrase for agent in PRESETS for phrase in agent.used_up_phrases),
    )
)
# Providers say this of a limit for each minute too.
_QUOTA = (
    r"quota[ _](exceeded|exhausted)|exceeded your (current|monthly) quota"
    r"|exhausted your capacity|quota will reset"
)
_EACH_MINUTE = r"per[ _-]?(min|second)|\b[RT]PM\b"
_AUTH = (
    r"authentication (required|failed)|(invalid|incorrect)[ _](x-)?api[ _-]key"
    r"|api key (is )?(missing|not valid)"
)
_RATE = r"rate[ _-]limit|too many requests"
_UNAVAILABLE = (
    r"overloaded(?! [a-z])|(is|are) (\w+ )?overloaded"
    r"|service unavailable|bad gateway|experiencing high demand|model is at capacity"
    r"|stream disconnected before completion|unable to connect to api|cannot connect to api"
)


def _quota(*, brief: bool) -> Callable[[Fault], object]:
    """The text speaks of a quota, which is or is not about to lift."""
    says_quota, says_each_minute = _says(_QUOTA), _says(_EACH_MINUTE)

    def holds(fault: Fault) -> object:
        wait = fault.retry_after
        passes = bool(says_each_minute(fault)) if wait is None else wait <= _BRIEF_WAIT
        return says_quota(fault) and passes == brief

    return holds


def _refused_settings(fault: Fault) -> bool:
    return fault.stage is Stage.SETTINGS or _kind("model")(fault)


def _lacks_folder(fault: Fault) -> object:
    return fault.stage is Stage.START and _NO_FOLDER_THERE.match(fault.message)


def _limited_and(holds: Callable[[Fault], object]) -> Callable[[Fault], object]:
    """Providers answer 429 both to a passing limit and to a used-up plan."""
    return lambda fault: (_kind("rate_limit")(fault) or _status(429)(fault)) and holds(fault)


RULES = (
    Rule("phase.internal", "internal_error", "high", _phase(Stage.INTERNAL)),
    Rule("phase.output", "output_limit", "high", _phase(Stage.OUTPUT)),
    Rule("phase.setup", "setup_failed", "high", _phase(Stage.SETUP)),
    Rule("phase.runtime", "agentctl_exited", "high", _phase(Stage.RUNTIME)),
    Rule("phase.unreachable", "machine_unreachable", "high", _phase(Stage.UNREACHABLE)),
    Rule("phase.misconfigured", "machine_unreachable", "high", _phase(Stage.MISCONFIGURED)),
    Rule("phase.lost", "machine_lost", "high", _phase(Stage.LOST)),
    Rule("phase.spawn", "agent_not_found", "high", _phase(Stage.SPAWN)),
    Rule("machine.no_folder", "start_failed", "high", _lacks_folder),
    Rule("acp.auth_required", "auth_required", "high", lambda fault: fault.auth_required),
    Rule("kind.auth", "auth_required", "high", _kind("auth", "access")),
    Rule("kind.billing", "quota_exceeded", "high", _kind("billing")),
    Rule("limit.rejected", "quota_exceeded", "high", _limited_and(lambda it: it.plan_used_up)),
    Rule("limit.used_up", "quota_exceeded", "medium", _limited_and(_says(_USED_UP))),
    Rule("limit.quota", "quota_exceeded", "medium", _limited_and(_quota(brief=False))),
    Rule("kind.rate_limit", "rate_limited", "high", _kind("rate_limit")),
    Rule("kind.server", "provider_unavailable", "high", _kind("server")),
    Rule("kind.context", "context_overflow", "high", _kind("context")),
    Rule("status.auth", "auth_required", "high", _status(401, 403)),
    Rule("status.payment", "quota_exceeded", "high", _status(402)),
    Rule("status.rate_limit", "rate_limited", "high", _status(429)),
    Rule("status.server", "provider_unavailable", "high", _status(*_SERVER_ERRORS)),
    Rule("text.context", "context_overflow", "medium", _says(_OVERFLOW)),
    Rule("text.used_up", "quota_exceeded", "medium", _says(_USED_UP)),
    Rule("text.quota", "quota_exceeded", "medium", _quota(brief=False)),
    Rule("text.brief_quota", "rate_limited", "medium", _quota(brief=True)),
    Rule("text.auth", "auth_required", "medium", _says(_AUTH)),
    Rule("text.rate_limit", "rate_limited", "medium", _says(_RATE)),
    Rule("text.unavailable", "provider_unavailable", "medium", _says(_UNAVAILABLE)),
    Rule("text.status.auth", "auth_required", "medium", _status_in_text(401, 403)),
    Rule("text.status.payment", "quota_exceeded", "medium", _status_in_text(402)),
    Rule("text.status.rate_limit", "rate_limited", "medium", _status_in_text(429)),
    Rule("text.status.server", "provider_unavailable", "medium", _status_in_text(*_SERVER_ERRORS)),
    Rule("phase.load", "resume_failed", "high", _phase(Stage.LOAD)),
    Rule("phase.start", "start_failed", "high", _phase(Stage.START)),
    Rule("phase.settings", "start_failed", "high", _refused_settings),
    Rule("phase.exit", "agent_exited", "high", _phase(Stage.EXIT)),
    Rule("phase.protocol", "protocol_error", "high", _phase(Stage.PROTOCOL)),
    Rule("phase.poststart.unknown", "agent_runtime_error", "low", lambda fault: True),
)


def classify(fault: Fault, agent: Agent | None, machine: str | None = None) -> Failure:
    """Name the fault. Its `hint` is left to `advice`, which needs to know whose failure it is."""
    rule = next(rule for rule in RULES if rule.holds(fault))
    stderr = f". Its stderr ends:\n{fault.stderr}" if fault.stderr else ""
    place = f"on the machine {machine}: " if machine and fault.stage is Stage.SPAWN else ""
    return Failure(
        code=rule.code,
        message=place + fault.message + stderr,
        confidence=rule.confidence,
        rule=rule.name,
        retryable=CODES[rule.code].retryable and fault.stage is not Stage.MISCONFIGURED,
        hint="",
        retry_at=fault.retry_at if CODES[rule.code].lifts else None,
        remedy=_remedy(rule.code, fault, agent, machine),
    )


def _remedy(code: str, fault: Fault, agent: Agent | None, machine: str | None) -> str | None:
    if _kind("access")(fault):  # Logging in again would not help.
        return "Fix the account or the credentials that the message names."
    if code == "auth_required":
        login = (agent and agent.login) or "Log in with the agent's own command."
        offers = f" It offers: {'; '.join(fault.auth_methods)}." if fault.auth_methods else ""
        return login + offers
    if code == "agent_not_found":
        if agent and agent.install:
            return f"Install it{f' on {machine}' if machine else ''}: {agent.install}"
        if machine:
            return f"Give its full path on {machine}, or put it on the PATH that agents get there."
        return "Check the command, and that its program is on your PATH."
    return None
