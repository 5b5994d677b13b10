"""The values that a session's settings take."""

from collections.abc import Container, Mapping
from enum import StrEnum
from typing import Literal

import attrs

from kandev_trio.model.errors import InvalidRequest
from kandev_trio.model.values import value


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

HOST_SERVER = "host"
"""The name of the MCP server through which an agent calls a host program's tools."""


@value
class McpServer:
    """One entry of the usual `mcpServers` object."""

    type: str = "stdio"
    command: str | None = None
    args: tuple[str, ...] = attrs.field(default=(), repr=False)
    env: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    url: str | None = attrs.field(default=None, repr=False)
    headers: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    ignored_keys: tuple[str, ...] = ()
    """The entry's keys that we cannot honour. Each start of the agent warns of them."""
    ignored_file_keys: tuple[str, ...] = ()
    """The same for keys beside `mcpServers`."""
    disabled: bool = False
    """No server: it stands in to hold `ignored_file_keys`, for a file that has none."""
    variables: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    """What was filled in from the agent's environment, for masking. Empty in the store."""


def check_name_is_free(servers: Container[str]) -> None:
    """For the other MCP servers of a session that has tools."""
    if HOST_SERVER in servers:
        raise InvalidRequest(f"tools take the MCP server name {HOST_SERVER!r}: rename yours")
