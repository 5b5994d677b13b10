"""Gives a real failure its code, from the evidence in a `Fault`. The first rule that holds wins."""

import re
from collections.abc import Callable

import attrs

from kandev_trio.agents.presets import ERROR_KINDS, PRESETS
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.events import Failure
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.outcome import Code


@attrs.frozen(kw_only=True)
class Consequences:
    """What follows from a kind of failure."""

    retryable: bool = False
    keeps_agent: bool = False
    """Otherwise the execution is stopped: its engine may be dead, or its keys out of date."""
    lifts: bool = False
    """It can pass by itself, so a time in its text says when to try again."""


CONSEQUENCES = {
    Code.AUTH_REQUIRED: Consequences(),
    Code.RATE_LIMITED: Consequences(retryable=True, keeps_agent=True, lifts=True),
    Code.QUOTA_EXCEEDED: Consequences(lifts=True),
    Code.PROVIDER_UNAVAILABLE: Consequences(retryable=True, keeps_agent=True, lifts=True),
    Code.CONTEXT_OVERFLOW: Consequences(keeps_agent=True),
    Code.AGENT_NOT_FOUND: Consequences(),
    Code.START_FAILED: Consequences(),
    Code.AGENT_EXITED: Consequences(retryable=True),
    Code.PROTOCOL_ERROR: Consequences(),
    Code.RESUME_FAILED: Consequences(),
    Code.AGENTCTL_EXITED: Consequences(retryable=True),
    Code.AGENT_RUNTIME_ERROR: Consequences(retryable=True),
    Code.MACHINE_UNREACHABLE: Consequences(retryable=True),
    Code.MACHINE_LOST: Consequences(retryable=True),
    Code.SETUP_FAILED: Consequences(),
    Code.SANDBOX_UNAVAILABLE: Consequences(),
    Code.OUTPUT_LIMIT: Consequences(),
    Code.STALLED: Consequences(retryable=True),
    Code.LOOPING: Consequences(retryable=True, keeps_agent=True),
    Code.INTERNAL_ERROR: Consequences(),
}


@attrs.frozen
class _Rule:
    """A fault for which `holds` is true gets this code."""

    name: str
    code: Code
    confidence: str
    holds: Callable[[Fault], object]


_5XX = range(500, 600)
_BRIEF_WAIT = 300
_BARE_STATUS = re.compile(r"(?<![\w./-])(?<!\w:)[45]\d\d(?![\w/-]|\.\d)")
_NAMES_A_FILE = re.compile(r"^\W*[\w.~-]*/|\w\.[a-z]{1,4}\W*$")
_OUR_SUFFIX = re.compile(r" \(error -?\d+\)$")


def _stage(*stages: Stage) -> Callable[[Fault], bool]:
    return lambda fault: fault.stage in stages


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


def _limited_and(holds: Callable[[Fault], object]) -> Callable[[Fault], object]:
    """Providers answer 429 both to a passing limit and to a used-up plan."""
    return lambda fault: (_kind("rate_limit")(fault) or _status(429)(fault)) and holds(fault)


RULES = (
    _Rule("phase.internal", Code.INTERNAL_ERROR, "high", _stage(Stage.INTERNAL)),
    _Rule("phase.output", Code.OUTPUT_LIMIT, "high", _stage(Stage.OUTPUT)),
    _Rule("phase.stalled", Code.STALLED, "high", _stage(Stage.SILENT, Stage.HUNG)),
    _Rule("phase.loop", Code.LOOPING, "high", _stage(Stage.LOOP)),
    _Rule("phase.setup", Code.SETUP_FAILED, "high", _stage(Stage.SETUP)),
    _Rule("phase.sandbox", Code.SANDBOX_UNAVAILABLE, "high", _stage(Stage.SANDBOX)),
    _Rule("phase.runtime", Code.AGENTCTL_EXITED, "high", _stage(Stage.RUNTIME)),
    _Rule("phase.unreachable", Code.MACHINE_UNREACHABLE, "high", _stage(Stage.UNREACHABLE)),
    _Rule("phase.misconfigured", Code.MACHINE_UNREACHABLE, "high", _stage(Stage.MISCONFIGURED)),
    _Rule("phase.lost", Code.MACHINE_LOST, "high", _stage(Stage.LOST)),
    _Rule("phase.spawn", Code.AGENT_NOT_FOUND, "high", _stage(Stage.SPAWN)),
    _Rule("machine.no_folder", Code.START_FAILED, "high", _stage(Stage.FOLDER)),
    _Rule("acp.auth_required", Code.AUTH_REQUIRED, "high", lambda fault: fault.auth_required),
    _Rule("kind.auth", Code.AUTH_REQUIRED, "high", _kind("auth", "access")),
    _Rule("kind.billing", Code.QUOTA_EXCEEDED, "high", _kind("billing")),
    _Rule("limit.rejected", Code.QUOTA_EXCEEDED, "high", _limited_and(lambda it: it.plan_used_up)),
    _Rule("limit.used_up", Code.QUOTA_EXCEEDED, "medium", _limited_and(_says(_USED_UP))),
    _Rule("limit.quota", Code.QUOTA_EXCEEDED, "medium", _limited_and(_quota(brief=False))),
    _Rule("kind.rate_limit", Code.RATE_LIMITED, "high", _kind("rate_limit")),
    _Rule("kind.server", Code.PROVIDER_UNAVAILABLE, "high", _kind("server")),
    _Rule("kind.context", Code.CONTEXT_OVERFLOW, "high", _kind("context")),
    _Rule("status.auth", Code.AUTH_REQUIRED, "high", _status(401, 403)),
    _Rule("status.payment", Code.QUOTA_EXCEEDED, "high", _status(402)),
    _Rule("status.rate_limit", Code.RATE_LIMITED, "high", _status(429)),
    _Rule("status.server", Code.PROVIDER_UNAVAILABLE, "high", _status(*_5XX)),
    _Rule("text.context", Code.CONTEXT_OVERFLOW, "medium", _says(_OVERFLOW)),
    _Rule("text.used_up", Code.QUOTA_EXCEEDED, "medium", _says(_USED_UP)),
    _Rule("text.quota", Code.QUOTA_EXCEEDED, "medium", _quota(brief=False)),
    _Rule("text.brief_quota", Code.RATE_LIMITED, "medium", _quota(brief=True)),
    _Rule("text.auth", Code.AUTH_REQUIRED, "medium", _says(_AUTH)),
    _Rule("text.rate_limit", Code.RATE_LIMITED, "medium", _says(_RATE)),
    _Rule("text.unavailable", Code.PROVIDER_UNAVAILABLE, "medium", _says(_UNAVAILABLE)),
    _Rule("text.status.auth", Code.AUTH_REQUIRED, "medium", _status_in_text(401, 403)),
    _Rule("text.status.payment", Code.QUOTA_EXCEEDED, "medium", _status_in_text(402)),
    _Rule("text.status.rate_limit", Code.RATE_LIMITED, "medium", _status_in_text(429)),
    _Rule("text.status.server", Code.PROVIDER_UNAVAILABLE, "medium", _status_in_text(*_5XX)),
    _Rule("phase.load", Code.RESUME_FAILED, "high", _stage(Stage.LOAD)),
    _Rule("phase.start", Code.START_FAILED, "high", _stage(Stage.START)),
    _Rule("phase.settings", Code.START_FAILED, "high", _refused_settings),
    _Rule("phase.exit", Code.AGENT_EXITED, "high", _stage(Stage.EXIT)),
    _Rule("phase.protocol", Code.PROTOCOL_ERROR, "high", _stage(Stage.PROTOCOL)),
    _Rule("phase.poststart.unknown", Code.AGENT_RUNTIME_ERROR, "low", lambda fault: True),
)


def classify(fault: Fault, agent: Agent | None) -> Failure:
    """Name the fault. Its `hint` is left to `advice`, which needs to know whose failure it is."""
    rule = next(rule for rule in RULES if rule.holds(fault))
    stderr = f".\nIts stderr ends:\n{fault.stderr}" if fault.stderr else ""
    is_missing_there = fault.machine and fault.stage is Stage.SPAWN
    place = f"on the machine {fault.machine}: " if is_missing_there else ""
    return Failure(
        code=rule.code.value,
        message=place + fault.message + stderr,
        confidence=rule.confidence,
        rule=rule.name,
        retryable=CONSEQUENCES[rule.code].retryable and fault.stage is not Stage.MISCONFIGURED,
        hint="",
        retry_at=fault.retry_at if CONSEQUENCES[rule.code].lifts else None,
        remedy=_remedy(rule.code, fault, agent),
    )


def _remedy(code: Code, fault: Fault, agent: Agent | None) -> str | None:
    machine = fault.machine
    if _kind("access")(fault):  # Logging in again would not help.
        return "Fix the account or the credentials that the message names."
    if code is Code.AUTH_REQUIRED:
        login = (agent and agent.login) or "Log in with the agent's own command."
        offers = f" It offers: {'; '.join(fault.auth_methods)}." if fault.auth_methods else ""
        return login + offers
    if code is Code.AGENT_NOT_FOUND:
        if agent and agent.install:
            where = f" on {machine}, or put it on your login PATH there" if machine else ""
            return f"Install it{where}: {agent.install}"
        if machine:
            return f"Give its full path on {machine}, or put it on the PATH that agents get there."
        return "Check the command, and that its program is on your PATH."
    return None
