"""What is known about each agent, as data."""

import json

from kandev_trio.protocol.agent import Agent

# OpenCode obeys the last rule that matches, and puts the keys of `tools` first. So, named there
# and by patterns that no user writes, our rules come before the user's own, which still win.
_OPENCODE_ASKS = {
    **dict.fromkeys(("bash*", "edit*", "webfetch*", "websearch*"), "ask"),
    # An MCP tool is `SERVER_TOOL`, and its subject is one character. That of `external_directory`
    # is a path, so OpenCode still reads its own temporary files unasked.
    "*_*": {"?": "ask"},
}
# OpenCode never passes a subagent's request on, and would wait for the answer for ever.
_OPENCODE_SUBAGENT = {
    "permission": dict.fromkeys((*_OPENCODE_ASKS, "external_directory", "doom_loop"), "deny")
    | {"read*": {"*.env": "deny", "*.env.*": "deny", "*.env.example": "allow"}}
}
_OPENCODE_SETTINGS = {
    "tools": dict.fromkeys(_OPENCODE_ASKS, False),
    "permission": _OPENCODE_ASKS,
    "agent": {
        "general": _OPENCODE_SUBAGENT,
        "explore": _OPENCODE_SUBAGENT,
        "plan": {"permission": {"edit*": "deny"}},  # Or our "ask" would loosen its own "deny".
    },
}


PRESETS = (
    Agent(
        name="claude",
        command=("claude-agent-acp",),
        known_as="@agentclientprotocol/claude-agent-acp",
        asking_mode="default",
        clearing_prompts=("/clear", "/reset", "/new"),
        take_over=("claude-agent-acp", "--cli", "--resume"),
        error_kinds={
            "authentication_failed": "auth",
            "oauth_org_not_allowed": "auth",
            "verification_required": "access",
            "cloud_credential_error": "access",
            "billing_error": "billing",
            "account_on_hold": "billing",
            "rate_limit": "rate_limit",
            "server_error": "server",
            "overloaded": "server",
            "model_not_found": "model",
        },
        used_up_phrases=(
            r"out of (extra )?usage",
            r"seat type doesn.t include",
            r"usage allocation has been disabled",
            r"usage limit is set to \$0",
            r"requires usage credits",
        ),
        explains_auth_in_text=True,
        saves_cost="at_exit",
        takes_budget=True,
        output_includes_thought=True,
        install="npm install -g @agentclientprotocol/claude-agent-acp",
        login="Log in with `claude-agent-acp --cli auth login`, or set ANTHROPIC_API_KEY.",
    ),
    Agent(
        name="codex",
        command=("codex-acp",),
        known_as="@agentclientprotocol/codex-acp",
        asking_mode="read-only",
        take_over=("codex-acp", "cli", "exec", "resume"),
        error_kinds={"usageLimitExceeded": "billing"},
        used_up_phrases=(r"workspace is out of credits",),
        may_report_cost=False,
        may_report_plan=False,
        output_includes_thought=True,
        install="npm install -g @agentclientprotocol/codex-acp",
        # It does not look at OPENAI_API_KEY by itself.
        login="Log in with `codex login` or `codex-acp cli login`. To use a key: "
        "`printenv OPENAI_API_KEY | codex-acp cli login --with-api-key`.",
    ),
    Agent(
        name="gemini",
        command=("gemini", "--acp"),
        known_as="gemini-cli",
        names_mode_in_text=True,
        drops_images_beside_resources=True,
        take_over=("gemini", "--resume"),
        used_up_phrases=(r"exhausted your daily quota",),
        may_report_cost=False,
        may_report_plan=False,
        input_includes_cache=True,
        install="npm install -g @google/gemini-cli",
        login="Run `gemini` once to log in, or set GEMINI_API_KEY.",
    ),
    Agent(
        name="opencode",
        command=("opencode", "acp"),
        known_as="OpenCode",
        asking_variables=("OPENCODE_PERMISSION", "OPENCODE_CONFIG_CONTENT"),
        keeps_first_folder=True,
        take_over=("opencode", "run", "--session"),
        # Both, so that it asks even if the user has set one of them.
        default_env={
            "OPENCODE_CONFIG_CONTENT": json.dumps(_OPENCODE_SETTINGS),
            "OPENCODE_PERMISSION": json.dumps(_OPENCODE_ASKS),
        },
        error_kinds={"ProviderAuthError": "auth", "ContextOverflowError": "context"},
        used_up_phrases=(r"free usage exceeded",),
        saves_cost="always",
        may_report_plan=False,
        counts_last_request_only=True,
        install="npm install -g opencode-ai",
        login="Log in with `opencode auth login`.",
    ),
)


ERROR_KINDS = {own: kind for each in PRESETS for own, kind in each.error_kinds.items()}
"""The error kinds of all agents together: one may be built on another, and pass its errors on."""

_UNKNOWN = Agent(name="", command=())


def recognise(known_as: str | None) -> Agent:
    """Return the preset of the agent that gave this name in `initialize`, or else a blank one."""
    return next((each for each in PRESETS if each.known_as == known_as), _UNKNOWN)
