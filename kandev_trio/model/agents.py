"""What is known about each agent, as data."""

import json
from collections.abc import Mapping
from typing import Literal

import attrs

from kandev_trio.model.values import value

# Claude Code refuses to start if it inherits this from another Claude Code.
_NEVER_INHERITED = ("CLAUDECODE",)


# OpenCode obeys the last rule that matches, and puts the keys of `tools` first. So, named there
# and by patterns that no user writes, our rules come before the user's own, which still win.
_OPENCODE_ASKS = {"bash*": "ask", "edit*": "ask"}
# It never passes a subagent's request on, and would wait for the answer for ever.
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


@value
class Agent:
    """How to start an agent, and what is known about it."""

    name: str
    command: tuple[str, ...]
    env: Mapping[str, str] = attrs.field(factory=dict)
    default_env: Mapping[str, str] = attrs.field(factory=dict)
    """Used where the user's own environment does not say otherwise."""
    unset_env: tuple[str, ...] = ()
    auth_method: str | None = None
    """The id to `authenticate` with at each start, if it needs that call."""
    known_as: str | None = None
    """The name that it gives in `initialize`, by which it is known under any command."""
    asking_mode: str | None = None
    """Set after every new or load, or the agent would approve its own commands."""
    asking_variables: tuple[str, ...] = ()
    """It has no such mode, and asks only if one of these holds an "ask" rule."""
    names_mode_in_text: bool = False
    """Once a plan is approved, it reports its new mode as a chunk of its answer."""
    drops_images_beside_resources: bool = False
    """It drops a prompt's images, without a word, if that also has an embedded resource."""
    clearing_prompts: tuple[str, ...] = ()
    """After one of these it has a new conversation under the old id, which loads the old one."""
    take_over: tuple[str, ...] = ()
    """With a conversation's id appended, this opens it in the agent's own tool."""
    error_kinds: Mapping[str, str] = attrs.field(factory=dict)
    """Its own names for errors, each with the classifier's name for that kind."""
    used_up_phrases: tuple[str, ...] = ()
    """Patterns for how it says that a plan is used up, where other agents do not say the same."""
    explains_auth_in_text: bool = False
    """Why a log-in was refused is in its last message, and not in its error."""
    saves_cost: Literal["always", "at_exit"] | None = None
    """When it stores the running total of cost that a load carries on from, if we know."""
    is_builtin: bool = False
    """It comes with kandev-trio, so each machine has its own command for it."""
    install: str | None = None
    login: str | None = None

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """The environment to start it with, given the client's or our own."""
        dropped = (*_NEVER_INHERITED, *self.unset_env)
        merged = {**self.default_env, **inherited}
        return {name: text for name, text in merged.items() if name not in dropped} | dict(self.env)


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
        install="npm install -g @google/gemini-cli",
        login="Run `gemini` once to log in, or set GEMINI_API_KEY.",
    ),
    Agent(
        name="opencode",
        command=("opencode", "acp"),
        known_as="OpenCode",
        asking_variables=("OPENCODE_PERMISSION", "OPENCODE_CONFIG_CONTENT"),
        take_over=("opencode", "run", "--session"),
        # Both, so that it asks even if the user has set one of them.
        default_env={
            "OPENCODE_CONFIG_CONTENT": json.dumps(_OPENCODE_SETTINGS),
            "OPENCODE_PERMISSION": json.dumps(_OPENCODE_ASKS),
        },
        error_kinds={"ProviderAuthError": "auth", "ContextOverflowError": "context"},
        used_up_phrases=(r"free usage exceeded",),
        saves_cost="always",
        install="npm install -g opencode-ai",
        login="Log in with `opencode auth login`.",
    ),
)


ERROR_KINDS = {own: kind for each in PRESETS for own, kind in each.error_kinds.items()}
"""Of all agents together, because one may be built on another and pass its errors on."""

_UNKNOWN = Agent(name="", command=())


def recognise(known_as: str | None) -> Agent:
    """What is known of the agent that gave this name in `initialize`. Perhaps nothing."""
    return next((each for each in PRESETS if each.known_as == known_as), _UNKNOWN)
