"""From an agent's error to a code and a hint; and no key in any of it."""

from datetime import UTC

import pytest

from kandev_trio.agentctl.faults import fault_from_error, with_reset_time
from kandev_trio.agents.classifier import RULES, classify
from kandev_trio.agents.presets import PRESETS
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.masking import mask, mcp_secrets, secrets_in
from kandev_trio.protocol.mcp import McpServer
from kandev_trio.protocol.outcome import Code
from kandev_trio.protocol.values import evolve
from kandev_trio.session.advice import hint

UNKNOWN = ("agent_runtime_error", "phase.poststart.unknown")


def error(message="failed", code=-32603, stage=Stage.PROMPT, **data):
    return fault_from_error({"code": code, "message": message, "data": data}, stage, ())


def from_api(message):
    return error(message, errorName="APIError")


def gemini(message):
    return with_reset_time(error(message, code=429), UTC)


USED_UP = [
    "You've hit your 5-hour limit · resets 5:10pm (Asia/Kolkata)",
    "You've hit your org's monthly spend limit",
    "You've reached your Fable 5 limit",
    "You're out of extra usage",
    "Your org is out of usage · contact your admin",
    "Your seat type doesn't include usage credits",
    "Your usage allocation has been disabled by your admin",
    "Your group's usage limit is set to $0",
    "Fable 5 requires usage credits",
    "Claude AI usage limit reached|1762952400",
    "5-hour limit reached",
    "You have exhausted your daily quota on this model.",
    "Free usage exceeded, subscribe to Go",
]
CASES = [
    (Fault(stage=Stage.SETUP, message="rate limit"), "setup_failed", "phase.setup"),
    (Fault(stage=Stage.SANDBOX, message="rate limit"), "sandbox_unavailable", "phase.sandbox"),
    (Fault(stage=Stage.INTERNAL, message="rate limit"), "internal_error", "phase.internal"),
    (Fault(stage=Stage.OUTPUT, message="too much"), "output_limit", "phase.output"),
    (Fault(stage=Stage.SILENT, message="no output"), "stalled", "phase.stalled"),
    (Fault(stage=Stage.HUNG, message="grep 'rate limit'"), "stalled", "phase.stalled"),
    (Fault(stage=Stage.LOOP, message="curl: 429"), "looping", "phase.loop"),
    (error(code=-32000), "auth_required", "acp.auth_required"),
    (error(code=-32000, stage=Stage.LOAD), "auth_required", "acp.auth_required"),
    (error(errorName="ProviderAuthError"), "auth_required", "kind.auth"),
    (error(errorKind="billing_error"), "quota_exceeded", "kind.billing"),
    (error(codexErrorInfo="usageLimitExceeded"), "quota_exceeded", "kind.billing"),
    (error("invalid api key", errorKind="rate_limit"), "rate_limited", "kind.rate_limit"),
    (error("rate limit", errorKind="server_error"), "provider_unavailable", "kind.server"),
    (error(errorName="ContextOverflowError"), "context_overflow", "kind.context"),
    (error(code=401), "auth_required", "status.auth"),
    (error(code=402), "quota_exceeded", "status.payment"),
    (error("overloaded", code=429), "rate_limited", "status.rate_limit"),
    (error(code=529), "provider_unavailable", "status.server"),
    (error("Prompt is too long", errorKind="invalid_request"), "context_overflow", "text.context"),
    (from_api("429 You exceeded your current quota"), "quota_exceeded", "text.quota"),
    (from_api("The usage limit has been reached"), "quota_exceeded", "text.used_up"),
    (error("Your project has exceeded its spending cap.", 400), "quota_exceeded", "text.used_up"),
    (from_api("Quota exceeded: requests per minute"), "rate_limited", "text.brief_quota"),
    (evolve(error(errorKind="rate_limit"), plan_used_up=True), "quota_exceeded", "limit.rejected"),
    (evolve(error(code=529), plan_used_up=True), "provider_unavailable", "status.server"),
    *((error(text, errorKind="rate_limit"), "quota_exceeded", "limit.used_up") for text in USED_UP),
    (gemini("Your quota will reset after 3h0m0s."), "quota_exceeded", "limit.quota"),
    (gemini("Your quota will reset after 2s."), "rate_limited", "status.rate_limit"),
    (gemini("Quota exceeded. Please retry in 34.5s."), "rate_limited", "status.rate_limit"),
    (gemini("Quota exceeded. Suggested retry after 10800s."), "quota_exceeded", "limit.quota"),
    (gemini("You have hit your rate limit"), "rate_limited", "status.rate_limit"),
    (from_api("Incorrect API key provided: sk-***"), "auth_required", "text.auth"),
    (error("Selected model is at capacity."), "provider_unavailable", "text.unavailable"),
    (error(errorKind="model_not_found"), "start_failed", "phase.settings"),
    (error(errorKind="verification_required"), "auth_required", "kind.auth"),
    (error(errorKind="cloud_credential_error"), "auth_required", "kind.auth"),
    (error(errorKind="account_on_hold"), "quota_exceeded", "kind.billing"),
    (error(details="Invalid API key"), "auth_required", "text.auth"),
    (error("Too Many Requests"), "rate_limited", "text.rate_limit"),
    (error("Overloaded"), "provider_unavailable", "text.unavailable"),
    (from_api("error 403"), "auth_required", "text.status.auth"),
    (from_api("error 402"), "quota_exceeded", "text.status.payment"),
    (from_api("error (429)"), "rate_limited", "text.status.rate_limit"),
    (from_api("status 529."), "provider_unavailable", "text.status.server"),
    (error("Not found", code=-32002, stage=Stage.LOAD), "resume_failed", "phase.load"),
    (error(stage=Stage.START), "start_failed", "phase.start"),
    (error(stage=Stage.SETTINGS), "start_failed", "phase.settings"),
    (Fault(stage=Stage.SPAWN, message="x"), "agent_not_found", "phase.spawn"),
    (Fault(stage=Stage.EXIT, message="x", stderr="rate limit"), "agent_exited", "phase.exit"),
    (Fault(stage=Stage.PROTOCOL, message="x"), "protocol_error", "phase.protocol"),
    (Fault(stage=Stage.RUNTIME, message="x"), "agentctl_exited", "phase.runtime"),
    (Fault(stage=Stage.UNREACHABLE, message="x"), "machine_unreachable", "phase.unreachable"),
    (Fault(stage=Stage.MISCONFIGURED, message="x"), "machine_unreachable", "phase.misconfigured"),
    (
        Fault(stage=Stage.FOLDER, message="no such folder: /a"),
        "start_failed",
        "machine.no_folder",
    ),
    (Fault(stage=Stage.LOST, message="rate limit"), "machine_lost", "phase.lost"),
    (error("peer disconnected before response"), *UNKNOWN),
    (error("cannot parse line 429"), *UNKNOWN),
    (error("401 tests failed", errorName="UnknownError"), *UNKNOWN),
    (error("ENOENT: open 'src/rate_limit.py'"), *UNKNOWN),
    (error("engine died in /srv/rate-limit-service, at rate_limiter.js"), *UNKNOWN),
    (error("ambiguous call to overloaded function"), *UNKNOWN),
    (error("At most 512 function declarations", code=400), *UNKNOWN),
    (error("exceeds 512 pixels", errorKind="invalid_request"), *UNKNOWN),
    (
        error("Rate limit: you have reached your limit of 50 a minute"),
        "rate_limited",
        "text.rate_limit",
    ),
    (
        error('{"type":"overloaded_error","docs":"https://a.b/c"}'),
        "provider_unavailable",
        "text.unavailable",
    ),
    (from_api("no answer from localhost:429/v1 in 0.503 s, request a-500"), *UNKNOWN),
    (fault_from_error(["odd"], Stage.PROMPT, ()), *UNKNOWN),
]


@pytest.mark.parametrize(("fault", "code", "rule"), CASES)
def test_a_fault_gets_its_code_and_a_hint(fault, code, rule):
    found = classify(fault, PRESETS[0])
    assert found.code == code
    assert found.rule == rule
    passing = ("rate_limited", "provider_unavailable", "machine_unreachable", "machine_lost")
    may_pass = code.endswith("_exited") or code in (*passing, "stalled", "looping", UNKNOWN[0])
    assert found.retryable == (may_pass and rule != "phase.misconfigured")
    assert any(
        step in hint(found, "my session") for step in ("'my session'", "npm install", "update it")
    )


def test_the_table_above_covers_every_rule_and_code():
    assert {rule for _, _, rule in CASES} == {rule.name for rule in RULES}
    assert {code for _, code, _ in CASES} == set(Code)


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("bad key sk-ant-api03-abcdefgh12345.", "bad key sk-***."),
        ("AIzaSyA1234567890abcdefg", "AIza***"),
        ("ghp_0123456789abcdefghij", "ghp_***"),
        ("eyJhbGciOiJIUzI1.eyJzdWIiOiIx.c2ln", "eyJ***"),
        ("Authorization: Bearer abc.def-123456", "Authorization: Bearer ***"),
        ('{"api_key": "hunter2hunter2"}', '{"api_key": "***"}'),
        ("GET /v1?key=abcdef123456&alt=sse", "GET /v1?key=***&alt=sse"),
        ("postgres://me:swordfish@db/x", "postgres://me:***@db/x"),
        ("task-runner used 200000 tokens: too many", "task-runner used 200000 tokens: too many"),
        ("Unexpected token: export", "Unexpected token: export"),
        ("Bearer authentication required", "Bearer authentication required"),
        ("token: abc123def", "token: ***"),
    ],
)
def test_what_looks_like_a_key_is_masked(text, masked):
    assert mask(text) == masked


def test_what_the_agent_was_given_is_masked_whatever_it_looks_like():
    server = McpServer(
        args=("--token", "aardvark", "--api-key=barnacle", "visible"),
        env={"ANY": "capybara"},
        headers={"X-Own": "Scheme dormouse"},
        url="http://[bad/mcp?sig=elephant",
    )
    env = {"MY_KEY": "flamingo", "EDITOR": "gazelle", "GIT_AUTHOR_NAME": "hedgehog"}
    text = "aardvark barnacle capybara dormouse elephant flamingo gazelle hedgehog visible"
    assert mask(text, secrets_in(env, [server])) == "*** " * 6 + "gazelle hedgehog visible"


def test_ordinary_mcp_settings_are_not_masked_in_the_transcript():
    env = {"ROOT": "my-long-project-name", "PASSWORD": "postgres", "KEY_FILE": "/home/me/key.pem"}
    env |= {"API_TOKEN": "opensesame-8f3a", "DATABASE": "postgres://me:swordfish-1234@db/x"}
    env |= {"JIRA_PROJECT_KEY": "infrastructure", "KEYCLOAK_URL": "https://id.example.com"}
    args = (
        "--author",
        "somebody-born-1990",
        "--header",
        "Authorization: Bearer a-header-of-its-own",
    )
    secrets = mcp_secrets({"a": McpServer(env=env, args=args)})
    assert secrets == ["a-header-of-its-own", "opensesame-8f3a", "swordfish-1234"]
