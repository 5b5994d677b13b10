"""What is known about each agent, as data."""

import json
from collections.abc import Mapping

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
    known_as: str | None = None
    """The name that it gives in `initialize`, by which it is known under any command."""
    asking_mode: str | None = None
    """Set after every new or load, or the agent would approve its own commands."""
    clearing_prompts: tuple[str, ...] = ()
    """After one of these it has a new conversation under the old id, which loads the old one."""
    take_over: tuple[str, ...] = ()
    """With a conversation's id appended, this opens it in the agent's own tool."""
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
        install="npm install -g @agentclientprotocol/claude-agent-acp",
        login="Log in with `claude-agent-acp --cli auth login`, or set ANTHROPIC_API_KEY.",
    ),
    Agent(
        name="codex",
        command=("codex-acp",),
        known_as="@agentclientprotocol/codex-acp",
        asking_mode="read-only",
        take_over=("codex-acp", "cli", "exec", "resume"),
        install="npm install -g @agentclientprotocol/codex-acp",
        # It does not look at OPENAI_API_KEY by itself.
        login="Log in with `codex login` or `codex-acp cli login`. To use a key: "
        "`printenv OPENAI_API_KEY | codex-acp cli login --with-api-key`.",
    ),
    Agent(
        name="gemini",
        command=("gemini", "--acp"),
        known_as="gemini-cli",
        take_over=("gemini", "--resume"),
        install="npm install -g @google/gemini-cli",
        login="Run `gemini` once to log in, or set GEMINI_API_KEY.",
    ),
    Agent(
        name="opencode",
        command=("opencode", "acp"),
        known_as="OpenCode",
        take_over=("opencode", "run", "--session"),
        # Both, so that it asks even if the user has set one of them.
        default_env={
            "OPENCODE_CONFIG_CONTENT": json.dumps(_OPENCODE_SETTINGS),
            "OPENCODE_PERMISSION": json.dumps(_OPENCODE_ASKS),
        },
        install="npm install -g opencode-ai",
        login="Log in with `opencode auth login`.",
    ),
)


_UNKNOWN = Agent(name="", command=())


def recognise(known_as: str | None) -> Agent:
    """What is known of the agent that gave this name in `initialize`. Perhaps nothing."""
    return next((each for each in PRESETS if each.known_as == known_as), _UNKNOWN)
