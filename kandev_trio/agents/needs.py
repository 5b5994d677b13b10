"""What each agent needs inside a sandbox, as data. Paths start at a home folder."""

from collections.abc import Mapping
from pathlib import PurePath

import attrs

from kandev_trio.protocol.agent import Agent


@attrs.frozen(kw_only=True)
class Needs:
    """By default, an agent needs only its program and the `env` of its table."""

    program: str = ""
    hosts: tuple[str, ...] = ()
    """Its provider's. A base URL in its variables or settings adds one."""
    variables: tuple[str, ...] = ()
    """Patterns for the names of its own variables."""
    state: tuple[str, ...] = ()
    """What it writes. A folder ends in a slash."""
    settings: tuple[str, ...] = ()
    """The person's. `FOLDER/*` is each entry by itself, so that the agent can add its own."""
    servers_file: str | None = None
    """Holds the person's MCP servers among much that is private, so only those are copied."""
    moved_by: Mapping[str, Mapping[str, str]] = attrs.field(factory=dict)
    """Variables with which the person keeps those elsewhere: each path, and where it is then."""
    keys: tuple[str, ...] = ()
    """Patterns for variables and settings that make a login needless. With none, we cannot tell."""
    with_key: Mapping[str, str] = attrs.field(factory=dict)
    """The variables that make it use a key in its environment."""
    login_file: str | None = None
    login_variable: str | None = None
    """Names the folder of `login_file`. An agent without one gets a link."""
    login_arguments: tuple[str, ...] = ()


def _within(folder: str, names: str) -> tuple[str, ...]:
    return tuple(f"{folder}/{name}" for name in names.split())


_ANTHROPIC = ("api.anthropic.com", "platform.claude.com")
_OPENAI = ("api.openai.com", "auth.openai.com", "chatgpt.com")
_GOOGLE = "generativelanguage.googleapis.com"

NEEDS = {
    "claude": Needs(
        program="claude-agent-acp",
        hosts=_ANTHROPIC,
        variables=(
            *("ANTHROPIC_*", "CLAUDE_*", "DISABLE_*", "MAX_*_TOKENS", "MCP_*TIMEOUT"),
            *("API_TIMEOUT_MS", "BASH_*_TIMEOUT_MS"),
        ),
        state=(".claude/", ".claude.json"),
        settings=_within(
            ".claude",
            "settings.json CLAUDE.md agents/* commands/* skills/* rules/* output-styles/* hooks "
            "plugins",
        ),
        servers_file=".claude.json",
        moved_by={"CLAUDE_CONFIG_DIR": {".claude": ".", ".claude.json": ".claude.json"}},
        keys=(
            *("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
            *("CLAUDE_CODE_USE_*", "apiKeyHelper"),
        ),
        login_file=".claude/.credentials.json",
        login_variable="CLAUDE_SECURESTORAGE_CONFIG_DIR",
        login_arguments=("--cli", "auth", "login"),
    ),
    "codex": Needs(
        program="codex-acp",
        hosts=_OPENAI,
        variables=("OPENAI_*", "CODEX_*", "NO_BROWSER"),
        state=(".codex/",),
        settings=(
            *_within(".codex", "config.toml AGENTS.md AGENTS.override.md prompts/* rules/*"),
            *(".codex/skills/*", ".agents/skills/*"),
        ),
        moved_by={"CODEX_HOME": {".codex": "."}, "CODEX_SQLITE_HOME": {}},
        keys=("OPENAI_API_KEY", "CODEX_API_KEY", "model_provider"),
        with_key={"DEFAULT_AUTH_REQUEST": '{"methodId": "api-key"}'},
        login_file=".codex/auth.json",
        login_arguments=("cli", "login"),
    ),
    "gemini": Needs(
        program="gemini",
        hosts=(_GOOGLE, *(f"{name}.googleapis.com" for name in ("cloudcode-pa", "oauth2", "www"))),
        variables=(
            *("GEMINI_*", "GOOGLE_API_KEY", "GOOGLE_GEMINI_*", "GOOGLE_GENAI_*"),
            *("GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION", "NO_BROWSER"),
        ),
        state=(".gemini/",),
        settings=(
            *_within(".gemini", "settings.json GEMINI.md .env commands/* extensions/* policies/*"),
            *(".gemini/skills/*", ".agents/skills/*"),
        ),
        moved_by={"GEMINI_CLI_HOME": {".gemini": ".gemini"}},
        keys=("GEMINI_API_KEY", "GOOGLE_API_KEY", "GOOGLE_GENAI_USE_VERTEXAI"),
        login_file=".gemini/oauth_creds.json",
    ),
    "opencode": Needs(
        program="opencode",
        hosts=(
            *("opencode.ai", "models.opencode.ai", "openrouter.ai", "api.githubcopilot.com"),
            *(*_ANTHROPIC, *_OPENAI, _GOOGLE),
        ),
        variables=(
            *("OPENCODE_*", "ANTHROPIC_API_KEY", "OPENAI_API_KEY", "OPENROUTER_API_KEY"),
            *("GEMINI_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY"),
            *("npm_config_offline", "npm_config_registry"),  # It installs its own plugins.
        ),
        state=(".config/opencode/", ".local/share/opencode/", ".local/state/opencode/"),
        settings=(
            *_within(".config/opencode", "opencode.json opencode.jsonc config.json AGENTS.md"),
            *_within(".config/opencode", "agent agents command commands plugin plugins tool tools"),
            *(".config/opencode/skill/*", ".config/opencode/skills/*", ".agents/skills/*"),
        ),
        moved_by={"XDG_CONFIG_HOME": {".config": "."}},
        login_file=".local/share/opencode/auth.json",
        login_arguments=("auth", "login"),
    ),
}


def needs_of(agent: Agent) -> Needs:
    """Know an agent by its program, under any name, or else by its name."""
    programs = {PurePath(word).name for word in agent.command}
    by_program = (needs for needs in NEEDS.values() if needs.program in programs)
    return next(by_program, NEEDS.get(agent.name, Needs()))
