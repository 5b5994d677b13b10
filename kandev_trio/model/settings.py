"""The values that a session's settings take."""

from collections.abc import Mapping
from enum import StrEnum

import attrs

from kandev_trio.model.values import value


class Policy(StrEnum):
    ASK = "ask"
    READS = "reads"
    ALLOW = "allow"
    DENY = "deny"


@value
class McpServer:
    """One entry of the usual `mcpServers` object."""

    type: str = "stdio"
    command: str | None = None
    args: tuple[str, ...] = attrs.field(default=(), repr=False)
    env: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    url: str | None = attrs.field(default=None, repr=False)
    headers: Mapping[str, str] = attrs.field(factory=dict, repr=False)
