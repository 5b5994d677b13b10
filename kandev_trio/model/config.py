"""The settings of `config.toml`."""

import math
import tomllib
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from kandev_trio.model import codec
from kandev_trio.model.durations import parse_duration
from kandev_trio.model.errors import InvalidRequest
from kandev_trio.model.rules.syntax import check_allow_rules, check_deny_rules
from kandev_trio.model.values import fields, value


def _not_negative(_: object, field: "attrs.Attribute[Any]", number: float) -> None:
    if not 0 <= number < math.inf:
        raise ValueError(f"{field.name} must be 0 or more, not {number:g}")


def _positive(_: object, field: "attrs.Attribute[Any]", number: float) -> None:
    if not 0 < number < math.inf:
        raise ValueError(f"{field.name} must be above 0, not {number:g}")


def _duration(default: float, validator: Callable[..., None]) -> Any:
    """Seconds. In the file they may also be a string with units."""
    return attrs.field(default=default, validator=validator, metadata={"duration": True})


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
    start_timeout: float = _duration(60.0, _positive)
    stall_notice: float = _duration(300.0, _not_negative)
    idle_agent_timeout: float = _duration(600.0, _not_negative)
    permission_timeout: float = _duration(0.0, _not_negative)
    max_turn_bytes: int = attrs.field(default=2**30, validator=_not_negative)
    retry_for: float = _duration(0.0, _not_negative)
    max_cost: float = attrs.field(default=0.0, validator=_not_negative)
    max_tokens: int = attrs.field(default=0, validator=_not_negative)
    check_timeout: float = _duration(1800.0, _positive)
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    notify_command: tuple[str, ...] = ()
    agents: Mapping[str, AgentConfig] = attrs.field(factory=dict)


def parse_config(text: str, source: str) -> Config:
    try:
        config = codec.validate(_in_seconds(tomllib.loads(text), source), Config, source)
    except tomllib.TOMLDecodeError as error:
        raise InvalidRequest(f"{source} is not valid TOML: {error}") from None
    check_allow_rules(config.allow, f"{source}: allow")
    check_deny_rules(config.deny, f"{source}: deny")
    return config


def _in_seconds(table: dict[str, Any], source: str) -> dict[str, Any]:
    for field in fields(Config):
        if field.metadata.get("duration") and isinstance(table.get(field.name), str):
            try:
                table[field.name] = parse_duration(table[field.name])
            except ValueError as error:
                raise InvalidRequest(f"{source}: {field.name}: {error}") from None
    return table
