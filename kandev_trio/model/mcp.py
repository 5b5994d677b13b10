"""The usual `mcpServers` JSON, as people copy it from their other tools."""

from collections.abc import Mapping

from kandev_trio.model import codec, limits
from kandev_trio.model.checks import check_environment, check_no_nul, check_size, shorten
from kandev_trio.model.errors import InvalidRequest
from kandev_trio.model.settings import McpServer
from kandev_trio.model.values import Json, evolve, fields

_TRANSPORTS = {"stdio": "stdio", "http": "http", "streamable-http": "http", "sse": "sse"}
_FIELDS = frozenset(field.name for field in fields(McpServer))


def parse_mcp_servers(servers: Json, source: str) -> dict[str, McpServer]:
    """Read `{name: server}`, with or without the `mcpServers` object around it."""
    try:
        check_size(len(codec.encode(servers)), source, limits.MCP_SERVERS_BYTES)
    except TypeError as error:
        raise InvalidRequest(f"{source} cannot be sent: {error}") from None
    if isinstance(servers, Mapping):
        wrapper = next((key for key in servers if key.strip().lower() == "mcpservers"), None)
        servers = servers[wrapper] if wrapper else servers
    if not isinstance(servers, Mapping):
        raise InvalidRequest(f'{source}: expected {{"mcpServers": {{"NAME": {{...}}}}}}')
    return {
        name: _parse_server(entry, f"{source}: MCP server {shorten(name)!r}")
        for name, entry in servers.items()
        if not (isinstance(entry, Mapping) and entry.get("disabled") is True)
    }


def _parse_server(entry: Json, where: str) -> McpServer:
    if isinstance(entry, Mapping) and "httpUrl" in entry:  # Gemini CLI's name for it.
        entry = {"url": entry["httpUrl"], **entry}
    # Other tools add keys of their own, so extras pass. A near miss would pass silently too.
    server = codec.validate(entry, McpServer, where, allow_extra_keys=True)
    for key in entry:
        if key not in _FIELDS and key.strip().lower() in _FIELDS:
            raise InvalidRequest(f"{where}: write {shorten(key)!r} as {key.strip().lower()!r}")
    named = entry.get("type", "http" if server.url else "stdio")
    transport = _TRANSPORTS.get(named.strip().lower())
    if transport is None:
        raise InvalidRequest(f"{where}: type must be stdio, http or sse, not {shorten(named)!r}")
    command, url = (server.command or "").strip(), (server.url or "").strip()
    if not (command if transport == "stdio" else url):
        raise InvalidRequest(f"{where} needs a {'command' if transport == 'stdio' else 'url'}")
    check_no_nul(command, f"{where}: command")
    check_no_nul("".join(server.args), f"{where}: args")
    check_environment(server.env, f"{where}: env")
    return evolve(server, type=transport, command=command or None, url=url or None)
