"""The settings of `config.toml`."""

import math
import tomllib
from collections.abc import Mapping
from typing import Any

import attrs

from kandev_trio.model import codec
from kandev_trio.model.errors import InvalidRequest
from kandev_trio.model.rules.syntax import check_allow_rules, check_deny_rules
from kandev_trio.model.values import value


def _not_negative(_: object, field: "attrs.Attribute[Any]", number: float) -> None:
    if not 0 <= number < math.inf:
        raise ValueError(f"{field.name} must be 0 or more, not {number:g}")


def _positive(_: object, field: "attrs.Attribute[Any]", number: float) -> None:
    if not 0 < number < math.inf:
        raise ValueError(f"{field.name} must be above 0, not {number:g}")


@value
class AgentConfig:
    """One `[agents.NAME]` table."""

    command: tuple[str, ...] | None = None
    env: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    unset_env: tuple[str, ...] = ()
    auth_method: str | None = None


@value
class Config:
    """The whole file. docs/configuration.md explains each key."""

    default_agent: str = "claude"
    autostart: bool = True
    max_running_turns: int = attrs.field(default=8, validator=_positive)
    start_timeout: float = attrs.field(default=60.0, validator=_positive)
    stall_notice: float = attrs.field(default=300.0, validator=_not_negative)
    idle_agent_timeout: float = attrs.field(default=600.0, validator=_not_negative)
    permission_timeout: float = attrs.field(default=0.0, validator=_not_negative)
    max_turn_bytes: int = attrs.field(default=2**30, validator=_not_negative)
    retry_for: float = attrs.field(default=0.0, validator=_not_negative)
    max_cost: float = attrs.field(default=0.0, validator=_not_negative)
    max_tokens: int = attrs.field(default=0, validator=_not_negative)
    check_timeout: float = attrs.field(default=1800.0, validator=_positive)
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    notify_command: tuple[str, ...] = ()
    agents: Mapping[str, AgentConfig] = attrs.field(factory=dict)


def parse_config(text: str, source: str) -> Config:
    try:
        config = codec.validate(tomllib.loads(text), Config, source)
    except tomllib.TOMLDecodeError as error:
        raise InvalidRequest(f"{source} is not valid TOML: {error}") from None
    check_allow_rules(config.allow, f"{source}: allow")
    check_deny_rules(config.deny, f"{source}: deny")
    return config
