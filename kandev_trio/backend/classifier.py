"""Names a real failure, and says what to do about it. The first rule that holds wins."""

import logging
import re
import shlex
from collections.abc import Callable, Mapping

import attrs

from kandev_trio.backend.agents import Agent
from kandev_trio.model.events import Failure
from kandev_trio.model.link import Fault, Phase

log = logging.getLogger(__name__)


@attrs.frozen
class Code:
    retryable: bool
    hint: str
    keeps_agent: bool = False
    """Otherwise the execution is stopped: its engine may be dead, or its keys out of date."""


CODES = {
    "auth_required": Code(False, "{login} Then: {resume}"),
    "rate_limited": Code(True, "Wait a little, then: {resume}", keeps_agent=True),
    "quota_exceeded": Code(False, "Add credit, or wait for the quota to reset. Then: {resume}"),
    "provider_unavailable": Code(
        True, "Check the network and the provider's status. Then: {resume}", keeps_agent=True
    ),
    "context_overflow": Code(
        False,
        "The conversation is too long for the model. Start it afresh: {resume} --fresh",
        keeps_agent=True,
    ),
    "agent_not_found": Code(False, "{install}"),
    "start_failed": Code(False, "Mend the cause that the message names. Then: {resume}"),
    "agent_exited": Code(True, "Start the agent again and continue: {resume}"),
    "protocol_error": Code(
        False, "Check that the agent speaks ACP v1, and update it if it is old."
    ),
    "resume_failed": Code(
        False, "The agent cannot load this conversation. Go on in a new one: {resume} --fresh"
    ),
    "agentctl_exited": Code(
        True,
        "Saved data is safe. If the runtime is still down, `kandev-trio restart`. Then: {resume}",
    ),
    "agent_runtime_error": Code(True, "Start the agent again and continue: {resume}"),
}


@attrs.frozen
class Rule:
    name: str
    code: str
    confidence: str
    holds: Callable[[Fault], object]


_SERVER_ERRORS = range(500, 600)
_BARE_STATUS = re.compile(r"(?<![\w./-])(?<!\w:)[45]\d\d(?![\w/-]|\.\d)")
_NAMES_A_FILE = re.compile(r"^\W*[\w.~-]*/|\w\.[a-z]{1,4}\W*$")
_OUR_SUFFIX = re.compile(r" \(error -?\d+\)$")


def _phase(*phases: Phase) -> Callable[[Fault], bool]:
    return lambda fault: fault.phase in phases


def _kind(*kinds: str) -> Callable[[Fault], bool]:
    return lambda fault: fault.provider_kind in kinds


def _status(*statuses: int) -> Callable[[Fault], bool]:
    return lambda fault: fault.provider_status in statuses


def _says(pattern: str) -> Callable[[Fault], object]:
    phrase = re.compile(pattern, re.IGNORECASE)

    def holds(fault: Fault) -> object:
        prose = (word for word in fault.message.split() if not _NAMES_A_FILE.search(word))
        return fault.phase in (Phase.PROMPT, Phase.START) and phrase.search(" ".join(prose))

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
_QUOTA = (
    r"insufficient[ _]quota|quota[ _](exceeded|exhausted)|exceeded your current quota"
    r"|credit balance is too low|(hit|reached) your (usage )?limit(?! of \d)|usage limit reached"
)
_AUTH = (
    r"authentication (required|failed)|invalid[ _](x-)?api[ _-]key"
    r"|api key (is )?(missing|not valid)"
)
_RATE = r"rate[ _-]limit|too many requests"
_UNAVAILABLE = (
    r"overloaded(?! [a-z])|(is|are) (\w+ )?overloaded"
    r"|service unavailable|bad gateway|experiencing high demand"
    r"|stream disconnected before completion|unable to connect to api|cannot connect to api"
)

RULES = (
    Rule("phase.runtime", "agentctl_exited", "high", _phase(Phase.RUNTIME)),
    Rule("phase.spawn", "agent_not_found", "high", _phase(Phase.SPAWN)),
    Rule("acp.auth_required", "auth_required", "high", lambda fault: fault.auth_required),
    Rule("kind.auth", "auth_required", "high", _kind("authentication_failed", "ProviderAuthError")),
    Rule("kind.billing", "quota_exceeded", "high", _kind("billing_error", "usageLimitExceeded")),
    Rule("kind.rate_limit", "rate_limited", "high", _kind("rate_limit")),
    Rule("kind.server", "provider_unavailable", "high", _kind("server_error", "overloaded")),
    Rule("kind.context", "context_overflow", "high", _kind("ContextOverflowError")),
    Rule("status.auth", "auth_required", "high", _status(401, 403)),
    Rule("status.payment", "quota_exceeded", "high", _status(402)),
    Rule("status.rate_limit", "rate_limited", "high", _status(429)),
    Rule("status.server", "provider_unavailable", "high", _status(*_SERVER_ERRORS)),
    Rule("text.context", "context_overflow", "medium", _says(_OVERFLOW)),
    Rule("text.quota", "quota_exceeded", "medium", _says(_QUOTA)),
    Rule("text.auth", "auth_required", "medium", _says(_AUTH)),
    Rule("text.rate_limit", "rate_limited", "medium", _says(_RATE)),
    Rule("text.unavailable", "provider_unavailable", "medium", _says(_UNAVAILABLE)),
    Rule("text.status.auth", "auth_required", "medium", _status_in_text(401, 403)),
    Rule("text.status.payment", "quota_exceeded", "medium", _status_in_text(402)),
    Rule("text.status.rate_limit", "rate_limited", "medium", _status_in_text(429)),
    Rule("text.status.server", "provider_unavailable", "medium", _status_in_text(*_SERVER_ERRORS)),
    Rule("phase.load", "resume_failed", "high", _phase(Phase.LOAD)),
    Rule("phase.start", "start_failed", "high", _phase(Phase.START)),
    Rule("phase.settings", "start_failed", "high", _phase(Phase.SETTINGS)),
    Rule("phase.exit", "agent_exited", "high", _phase(Phase.EXIT)),
    Rule("phase.protocol", "protocol_error", "high", _phase(Phase.PROTOCOL)),
    Rule("phase.poststart.unknown", "agent_runtime_error", "low", lambda fault: True),
)


def classify(
    fault: Fault,
    agent: Agent,
    session_name: str | None,
    log_fields: Mapping[str, str | None] | None = None,
) -> Failure:
    rule = next(rule for rule in RULES if rule.holds(fault))
    log.warning(
        "agent failure classified for provider routing "
        "routing_code=%s classifier_rule=%s confidence=%s session=%s",
        *(rule.code, rule.name, rule.confidence, session_name),
        extra=log_fields,
    )
    message = (
        f"{fault.message}. Its stderr ends:\n{fault.stderr}" if fault.stderr else fault.message
    )
    return Failure(
        code=rule.code,
        message=message,
        confidence=rule.confidence,
        rule=rule.name,
        retryable=CODES[rule.code].retryable,
        hint=_hint(rule.code, fault, agent, session_name),
    )


def _hint(code: str, fault: Fault, agent: Agent, session_name: str | None) -> str:
    login = agent.login or "Log in with the agent's own command."
    if fault.auth_methods:
        login += f" It offers: {'; '.join(fault.auth_methods)}."
    install = "Check the command, and that its program is on your PATH."
    if agent.install:
        install = f"Install it: {agent.install}"
    resume = f"kandev-trio agents --check {shlex.quote(agent.name)}"
    if session_name:
        resume = f"kandev-trio resume {shlex.quote(session_name)}"
    if fault.phase is Phase.SETTINGS and session_name and code == "start_failed":
        run = f"kandev-trio run -s {shlex.quote(session_name)}"
        return (
            f"Prompt again with a --model, --mode or --mcp-config that the agent takes: {run} ..."
        )
    return CODES[code].hint.format(login=login, install=install, resume=resume)
