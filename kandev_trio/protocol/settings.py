"""A session's settings: what is stored, what a request may change, and the flag for each.

The stored record holds one `Settings`, and `SessionInfo` inherits the part that clients may see.
The requests that create and update a session inherit `SettingChanges`, so their JSON is flat.
The flags of `run`, `resume` and the bridges, and the guard of `mcp`, are made from `SETTINGS`.

To add a setting, declare it in `VisibleSettings` (or in `Settings`, if it may hold a key), and give
its type in a request in `SettingChanges`. A test fails if the two disagree.
"""

from collections.abc import Callable, Mapping
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal, NamedTuple

import attrs

from kandev_trio.protocol import validation
from kandev_trio.protocol.mcp import McpServer, parse_mcp_servers
from kandev_trio.protocol.rules import Rules, check_allow_rules, check_deny_rules, sift_allow_rules
from kandev_trio.protocol.values import FrozenMap, Json, evolve, fields, value

Validator = Callable[[Any, str], object]
"""Takes a value and its name for messages. Raises InvalidRequest if the value is bad."""


class Policy(StrEnum):
    """How a session answers its agent's permission requests. Each member equals its string.

    A policy never picks an "always" option, and answers only what the agent asks about.

    Attributes:
        ASK: Leave every request to a person or to `on_permission`.
        READS: Allow reading and searching under the session's folder, and ask about the rest.
        ALLOW: Allow every request at once.
        DENY: Deny every request at once.
    """

    ASK = "ask"
    READS = "reads"
    ALLOW = "allow"
    DENY = "deny"


Permissions = Policy | Literal["ask", "reads", "allow", "deny"]


class Setting(NamedTuple):
    """All that is declared of one setting, beside its name, type and default."""

    flag: str | None = None
    """As `--on/--off`, or `--flag PLACEHOLDER`, where that also selects how it is read."""
    help: str = ""
    check: Validator | None = None
    parse: Callable[[Json, str], object] | None = None
    """Requests carry it as JSON that people write, from which this makes the stored value."""
    restarts_agent: bool = False
    """An agent gets it only as it starts, so a change takes a new process."""
    fixed: bool = False
    """It never changes, so it is a field of `CreateSession` and not of `SettingChanges`."""
    empty_is_off: bool = False
    """An empty text turns it off. For any other setting, it brings the default back."""
    limits_agent: bool = True
    """It bears on what an agent may do or spend, so `mcp` prompts no session where it differs."""

    def with_default(self, default: object) -> Any:
        """The field that stores this setting."""
        return attrs.field(default=default, metadata={"setting": self})


@value
class VisibleSettings:
    """The settings that any client may read. `Client.create_session` explains each.

    `retry_for`, `fallback` and the caps are None where the session leaves them to `config.toml`.
    """

    permissions: Policy = Setting(
        "--permissions POLICY",
        "How the agent's requests are answered. [default: ask; with --sandbox, allow]",
    ).with_default(Policy.ASK)
    model: str | None = Setting(
        "--model MODEL",
        "One of the agent's models.",
        restarts_agent=True,
        limits_agent=False,
    ).with_default(None)
    mode: str | None = Setting(
        "--mode MODE",
        "One of the agent's modes; some never ask.",
        restarts_agent=True,
    ).with_default(None)
    agent_options: Mapping[str, str] = Setting(
        "--agent-option ID=VALUE",
        "One of the agent's own options, such as its effort; ID= removes it.",
        check=validation.check_options,
        restarts_agent=True,
    ).with_default(FrozenMap({}))
    instructions: str | None = Setting(
        "--instructions TEXT",
        "Instructions for the agent to follow in every turn. '' removes them.",
        check=validation.check_instructions,
        restarts_agent=True,
        limits_agent=False,
    ).with_default(None)
    retry_for: float | None = Setting(
        "--retry-for DURATION",
        "Go on without me for this long, such as 8h: retry limits, outages and stalls. 0 is off.",
        check=validation.check_amount,
        limits_agent=False,
    ).with_default(None)
    fallback: str | None = Setting(
        "--fallback AGENT",
        "Go on with this agent when a plan is used up. '' is off.",
        empty_is_off=True,
    ).with_default(None)
    max_cost: float | None = Setting(
        "--max-cost AMOUNT",
        "Stop once the session has cost this much. 0 is off.",
        check=validation.check_amount,
    ).with_default(None)
    max_tokens: int | None = Setting(
        "--max-tokens N",
        "Stop once it has used this many input and output tokens. 0 is off.",
        check=validation.check_amount,
    ).with_default(None)
    max_plan: float | None = Setting(
        "--max-plan PERCENT",
        "Stop once the account has used this much of its plan's week. 0 is off.",
        check=validation.check_percentage,
    ).with_default(None)
    allow: tuple[str, ...] = Setting(
        "--allow RULE",
        "Allow matching requests, such as 'shell(make test)' or 'edit(src/**)'.",
        check=check_allow_rules,
    ).with_default(())
    deny: tuple[str, ...] = Setting(
        "--deny RULE", "Deny matching requests. Overrides --allow.", check=check_deny_rules
    ).with_default(())
    auto_merge: bool = Setting(
        "--merge/--no-merge",
        "Merge the work once its check has passed, and have the agent fix what stops that.",
    ).with_default(False)
    squash: bool = Setting(
        "--squash/--no-squash",
        "With --merge: put all the work into one commit.",
        limits_agent=False,
    ).with_default(False)
    protect: tuple[str, ...] = Setting(
        "--protect PATTERN",
        "Fail the check if a file that matches this gitignore pattern is changed.",
        check=validation.check_patterns,
    ).with_default(())
    machine: str | None = Setting(fixed=True).with_default(None)
    sandbox: bool = Setting(fixed=True).with_default(False)


@value
class Settings(VisibleSettings):
    """All of a session's settings. Those declared here may hold keys, so no client gets them."""

    mcp_servers: Mapping[str, McpServer] = Setting(
        "--mcp-config FILE",
        "MCP servers for the agent, as JSON with mcpServers.",
        parse=parse_mcp_servers,
        restarts_agent=True,
        limits_agent=False,
    ).with_default(FrozenMap({}))

    @cached_property
    def rules(self) -> Rules:
        return Rules.compile(self.allow, self.deny)

    def visible(self) -> dict[str, Any]:
        """The fields of `SessionInfo` that come from here."""
        return {field.name: getattr(self, field.name) for field in fields(VisibleSettings)}

    def need_another_agent_than(self, other: "Settings") -> bool:
        """Whether an agent that was started with `other` must be replaced."""
        restarting = (name for name, setting in SETTINGS.items() if setting.restarts_agent)
        return any(getattr(self, name) != getattr(other, name) for name in restarting)

    def changed_by(self, request: "SettingChanges") -> "Settings":
        """Apply a request that creates or updates a session."""
        changes: dict[str, Any] = {}
        for name, setting in SETTINGS.items():
            given = getattr(request, name, None)  # An update has no field for a fixed setting.
            if given is not None and setting.parse:
                changes[name] = setting.parse(given or {}, name)
            elif given is not None:
                changes[name] = None if given == "" and not setting.empty_is_off else given
        if request.allow:
            changes["allow"] = sift_allow_rules(request.allow).usable
        return evolve(self, **changes)


@value
class SettingChanges:
    """The settings as a request gives them. None leaves one alone, and "" gives it its default."""

    permissions: Policy | None = None
    model: str | None = None
    mode: str | None = None
    agent_options: Mapping[str, str] | None = None
    instructions: str | None = None
    retry_for: float | Literal[""] | None = None
    fallback: str | None = None
    max_cost: float | Literal[""] | None = None
    max_tokens: int | Literal[""] | None = None
    max_plan: float | Literal[""] | None = None
    allow: tuple[str, ...] | None = None
    deny: tuple[str, ...] | None = None
    auto_merge: bool | None = None
    squash: bool | None = None
    protect: tuple[str, ...] | None = None
    mcp_servers: Json = attrs.field(default=None, repr=False)


SETTINGS: Mapping[str, Setting] = {each.name: each.metadata["setting"] for each in fields(Settings)}


def check_setting(name: str, given: Any, what: str) -> None:
    """Raise InvalidRequest, naming `what`, if a request cannot carry this value for the setting."""
    setting = SETTINGS[name]
    if setting.parse:
        setting.parse(given or {}, what)
    elif setting.check:
        setting.check(given, what)
    elif isinstance(given, str):
        validation.check_text(given, what)
