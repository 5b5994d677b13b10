"""The usual `mcpServers` JSON, VS Code's `servers` or OpenCode's `mcp`, as people copy them."""

import re
from collections.abc import Container, Mapping

import attrs

from kandev_trio.protocol import codec, limits
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.validation import check_environment, check_no_nul, check_size, shorten
from kandev_trio.protocol.values import Json, evolve, value

_TRANSPORTS = {
    "stdio": "stdio",
    "http": "http",
    "streamable-http": "http",
    "streamablehttp": "http",
    "sse": "sse",
}
_OPENCODE_TYPES = {"local": "stdio", "remote": "http"}
_OPENCODE_VARIABLE = re.compile(r"(?<!\$)\{env:(\w+)\}")
_STDIO_KEYS = frozenset({"type", "command", "args", "env"})
_REMOTE_KEYS = frozenset({"type", "url", "headers"})
_KEYS = _STDIO_KEYS | _REMOTE_KEYS
# Top-level keys that need no warning. Each `${input:...}` gets its own where it is used.
_DECLARATIONS = frozenset({"$schema", "inputs"})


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
    """The file's keys beside `mcpServers` that we cannot honour, which are warned of too."""
    disabled: bool = False
    """This entry is never started. It only holds `ignored_file_keys` for a file with no servers."""
    variables: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    """What was filled in from the agent's environment, for masking. Empty in the store."""


def parse_mcp_servers(given: Json, source: str) -> dict[str, McpServer]:
    """Read `{name: server}`, with or without `mcpServers`, `servers` or `mcp` around it.

    Variables stay unfilled. Keys that we cannot honour are kept by name, to be warned of.
    """
    try:
        check_size(len(codec.encode(given)), source, limits.MCP_SERVERS_BYTES)
    except TypeError as error:
        raise InvalidRequest(f"{source} cannot be sent: {error}") from None
    wrapper = _wrapper(given) if isinstance(given, Mapping) else None
    entries = given[wrapper] if wrapper else given
    is_list_of_servers = isinstance(entries, Mapping) and (
        wrapper or not entries or any(isinstance(each, Mapping) for each in entries.values())
    )
    if not is_list_of_servers:
        raise InvalidRequest(f'{source}: expected {{"mcpServers": {{"NAME": {{...}}}}}}')
    servers = {
        name: _parse_server(entry, f"{source}: MCP server {shorten(name)!r}")
        for name, entry in entries.items()
        if not _is_off(entry)
    }
    if wrapper and (beside := given.keys() - {wrapper, *_DECLARATIONS}):
        # Only servers are stored, so one of them carries what is said of the whole file.
        name, first = next(iter(servers.items()), (wrapper, McpServer(disabled=True)))
        servers[name] = evolve(first, ignored_file_keys=tuple(sorted(beside)))
    return servers


def with_mcp_servers(given: Json, more: Mapping[str, Json]) -> Json:
    """Add `{name: server}` to what `parse_mcp_servers` takes. Where names clash, `given` wins."""
    given = given or {}
    wrapper = _wrapper(given)
    return {"mcpServers": {**more, **(given[wrapper] if wrapper else given)}}


def _wrapper(given: Mapping[str, Json]) -> str | None:
    """The key that holds the servers, unless they stand at the top."""
    keys = {key.strip().lower(): key for key in reversed(list(given))}
    if "mcpservers" in keys:
        return keys["mcpservers"]
    for name in ("servers", "mcp"):
        if name in keys and not _is_server(given[keys[name]]):
            return keys[name]
    return None


def _is_server(entry: Json) -> bool:
    """Tells a server that is named `servers` from a list of them, whose values are objects."""
    return isinstance(entry, Mapping) and (
        _is_off(entry)
        or any(
            isinstance(entry.get(key), str | list | tuple) for key in ("command", "url", "httpUrl")
        )
    )


def _is_off(entry: Json) -> bool:
    return isinstance(entry, Mapping) and (
        entry.get("disabled") is True or entry.get("enabled") is False
    )


def _parse_server(entry: Json, where: str) -> McpServer:
    if not isinstance(entry, Mapping):
        raise InvalidRequest(f"{where}: must be an object")
    entry = _in_usual_form(entry)
    # Other tools add keys of their own, so extras pass. A near miss is surely a mistake.
    for key in entry:
        if key not in _KEYS and key.strip().lower() in _KEYS:
            raise InvalidRequest(f"{where}: write {shorten(key)!r} as {key.strip().lower()!r}")
    known = {key: entry[key] for key in entry if key in _KEYS}
    server = codec.validate(known, McpServer, where, allow_extra_keys=True)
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
    ignored = sorted(entry.keys() - (_STDIO_KEYS if transport == "stdio" else _REMOTE_KEYS))
    return evolve(
        server,
        type=transport,
        command=command or None,
        url=url or None,
        ignored_keys=tuple(ignored),
    )


def _in_usual_form(given: Mapping[str, Json]) -> dict[str, Json]:
    """Rewrite what other tools spell in their own way, and drop what only says "on"."""
    entry = dict(given)
    if entry.get("disabled") is False:
        del entry["disabled"]
    if entry.get("enabled") is True:
        del entry["enabled"]
    kind = str(entry.get("type", "local" if isinstance(entry.get("command"), list | tuple) else ""))
    if usual_type := _OPENCODE_TYPES.get(kind.strip().lower()):
        entry = _from_opencode(entry) | {"type": usual_type}
    if "httpUrl" in entry and "url" not in entry:  # Gemini CLI
        entry["url"] = entry.pop("httpUrl")
    if "serverUrl" in entry and not entry.keys() & {"url", "command"}:  # Windsurf
        entry["url"] = entry.pop("serverUrl")
    if isinstance(env := entry.get("env"), Mapping):  # VS Code allows "PORT": 3000.
        entry["env"] = {name: str(v) if type(v) is int else v for name, v in env.items()}
    return entry


def _from_opencode(given: Mapping[str, Json]) -> dict[str, Json]:
    """OpenCode gives a command as one list, and writes a variable as `{env:NAME}`."""

    def respelled(item: Json) -> Json:
        return _OPENCODE_VARIABLE.sub(r"${\1}", item) if isinstance(item, str) else item

    entry = {key: respelled(item) for key, item in given.items()}
    if "environment" in entry and "env" not in entry:
        entry["env"] = entry.pop("environment")
    if isinstance(words := entry.get("command"), list | tuple) and "args" not in entry:
        entry["command"], *entry["args"] = map(respelled, words or [""])
    for key in ("env", "headers"):
        if isinstance(pairs := entry.get(key), Mapping):
            entry[key] = {name: respelled(text) for name, text in pairs.items()}
    return entry


HOST_SERVER = "host"
"""The name of the MCP server through which an agent calls a host program's tools."""


def check_name_is_free(servers: Container[str]) -> None:
    """Raise InvalidRequest if one of a session's servers has the name that its tools need."""
    if HOST_SERVER in servers:
        raise InvalidRequest(f"tools take the MCP server name {HOST_SERVER!r}: rename yours")
