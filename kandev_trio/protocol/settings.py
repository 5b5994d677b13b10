"""A session's settings, declared once.

The stored record holds one `Settings`. The requests that create and update a session get their flat
fields from it (`with_settings`), and `SessionInfo` inherits those that clients may see.
"""

from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import Any, Literal, TypeVar

import attrs

from kandev_trio.protocol import validation
from kandev_trio.protocol.mcp import McpServer, parse_mcp_servers
from kandev_trio.protocol.rules import check_allow_rules, check_deny_rules
from kandev_trio.protocol.values import FrozenMap, Json, evolve, fields, value

T = TypeVar("T")
Check = Callable[[Any, str], object]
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


@attrs.frozen(kw_only=True)
class Setting:
    """All that is declared of one setting, beside its name, type and default."""

    check: Check | None = None
    restarts_agent: bool = False
    """An agent gets it only as it starts, so a change takes a new process."""
    fixed: bool = False
    """It is given when the session is created, and never changes."""
    parse: Callable[[Json, str], object] | None = None
    """Requests carry it as JSON that people write, from which this makes the stored value."""


def _setting(default: Any, declared: Setting) -> Any:
    return attrs.field(default=default, metadata={"setting": declared})


_FOR_AGENT = Setting(restarts_agent=True)
_AMOUNT = Setting(check=validation.check_amount)
_EMPTY = FrozenMap({})


@value
class VisibleSettings:
    """The settings that any client may read. `Client.create_session` explains each.

    `retry_for` and the caps are None where the session leaves them to `config.toml`, and 0 if off.
    """

    permissions: Policy = _setting(Policy.ASK, Setting())
    model: str | None = _setting(None, _FOR_AGENT)
    mode: str | None = _setting(None, _FOR_AGENT)
    agent_options: Mapping[str, str] = _setting(
        _EMPTY, Setting(check=validation.check_options, restarts_agent=True)
    )
    instructions: str | None = _setting(
        None, Setting(check=validation.check_instructions, restarts_agent=True)
    )
    retry_for: float | None = _setting(None, _AMOUNT)
    max_cost: float | None = _setting(None, _AMOUNT)
    max_tokens: int | None = _setting(None, _AMOUNT)
    allow: tuple[str, ...] = _setting((), Setting(check=check_allow_rules))
    deny: tuple[str, ...] = _setting((), Setting(check=check_deny_rules))
    machine: str | None = _setting(None, Setting(fixed=True))


@value
class Settings(VisibleSettings):
    """All of a session's settings. Those declared here may hold keys, so no client gets them."""

    mcp_servers: Mapping[str, McpServer] = _setting(
        _EMPTY, Setting(parse=parse_mcp_servers, restarts_agent=True)
    )

    def visible(self) -> dict[str, Any]:
        """The fields of `SessionInfo` that come from here."""
        return {field.name: getattr(self, field.name) for field in fields(VisibleSettings)}

    def need_another_agent_than(self, other: "Settings") -> bool:
        """Whether an agent that was started with `other` must be replaced."""
        restarting = (name for name, setting in SETTINGS.items() if setting.restarts_agent)
        return any(getattr(self, name) != getattr(other, name) for name in restarting)

    def changed_by(self, request: object) -> "Settings":
        """Apply a `with_settings` request. None leaves a setting, and "" gives it its default."""
        changes: dict[str, Any] = {}
        for name, setting in SETTINGS.items():
            given = getattr(request, name, None)
            if given is not None and setting.parse:
                changes[name] = setting.parse(given or {}, name)
            elif given is not None:
                changes[name] = None if given == "" else given
        return evolve(self, **changes)


SETTINGS: Mapping[str, Setting] = {each.name: each.metadata["setting"] for each in fields(Settings)}


def with_settings(*, fixed_too: bool) -> Callable[[type[T]], type[T]]:
    """Give a request a field for each setting, None by default. It goes below `@value`."""

    def add_fields(request: type[T]) -> type[T]:
        for field in fields(Settings):
            setting = SETTINGS[field.name]
            if fixed_too or not setting.fixed:
                request.__annotations__[field.name] = _type_in_request(field.type, setting)
                setattr(request, field.name, attrs.field(default=None, repr=not setting.parse))
        return request

    return add_fields


def _type_in_request(stored: Any, setting: Setting) -> Any:
    if setting.parse:
        return Json
    is_number = stored in (int | None, float | None)
    return stored | Literal[""] if is_number else stored | None


def check_setting(name: str, given: Any, what: str) -> None:
    """Raise InvalidRequest, naming `what`, if a request cannot carry this value for the setting."""
    setting = SETTINGS[name]
    if setting.parse:
        setting.parse(given or {}, what)
    elif setting.check:
        setting.check(given, what)
    elif isinstance(given, str):
        validation.check_text(given, what)
