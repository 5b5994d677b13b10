"""The proxy's pure half: where a request wants to go, and whether it may.

A name is judged before it is looked up, because a look-up alone carries data out. Its addresses
are judged afterwards, and the proxy connects to those very addresses.
"""

import re
from collections.abc import Collection, Iterable
from enum import Enum, auto
from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import NamedTuple

from kandev_trio.protocol.config import FIRST_UNPRIVILEGED_PORT
from kandev_trio.protocol.events import BlockedHost
from kandev_trio.protocol.sandbox import HostRules

LOOPBACK = ("localhost", "127.0.0.1", "::1")
# Stricter than any URL parser, so that no two programs can read different hosts in it.
_AUTHORITY = (
    r"(?:(?P<name>[a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63})*)\.?|\[(?P<v6>[0-9a-f:.]{2,45})\])"
    r"(?::(?P<port>[0-9]{1,5}))?"
)
_TUNNEL = re.compile(_AUTHORITY, re.IGNORECASE | re.ASCII)
_URL = re.compile(
    rf"(?P<scheme>https?)://{_AUTHORITY}(?P<path>[/?][!-~]*)?", re.IGNORECASE | re.ASCII
)
_LONGEST_NAME = 253
_GLOBAL_UNICAST = IPv6Network("2000::/3")
_NAT64 = IPv6Network("64:ff9b::/96")


class Destination(NamedTuple):
    """`host` is in lower case, with no dot at its end and no brackets."""

    host: str
    port: int
    path: str | None = None
    """None for a tunnel."""

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def destination_of(method: str, target: str) -> Destination | None:
    """Read the first line of a request to a proxy. None if it is anything else."""
    if method == "CONNECT":
        found = _TUNNEL.fullmatch(target)
        return _destination(found, 0, None) if found else None
    found = _URL.fullmatch(target)
    if not found or found["scheme"].lower() != "http":
        return None
    return _destination(found, 80, "/" + (found["path"] or "").removeprefix("/"))


def _destination(found: re.Match[str], default_port: int, path: str | None) -> Destination | None:
    port = int(found["port"] or default_port)
    try:
        host = str(IPv6Address(found["v6"])) if found["v6"] else found["name"].lower()
    except ValueError:
        return None
    return (
        Destination(host, port, path) if 0 < port < 2**16 and len(host) <= _LONGEST_NAME else None
    )


def places_of(base_urls: Iterable[str]) -> tuple[list[str], list[int]]:
    """The hosts of a provider's URLs. For one on the host's loopback, only its port is opened."""
    names, ports = [], []
    for found in filter(None, map(_URL.fullmatch, base_urls)):
        place = _destination(found, 80, None)
        if place and not (place.host in LOOPBACK or place.host.endswith(".localhost")):
            names.append(place.host)
        elif place and place.port >= FIRST_UNPRIVILEGED_PORT:
            ports.append(place.port)
    return names, ports


class Reach(Enum):
    """The addresses at which a name may be reached."""

    NONE = auto()
    PUBLIC = auto()
    ANY = auto()


def reach_of(host: str, rules: HostRules, provider: Collection[str], *, any_public: bool) -> Reach:
    """Judge a name. To deny all fetches is not meant to cut the agent off from its model."""
    denials = [pattern for pattern in rules.deny if fnmatchcase(host, pattern)]
    if host in provider and set(denials) <= {"*"}:
        return Reach.ANY
    if denials:
        return Reach.NONE
    if host in rules.allow:
        return Reach.ANY
    is_allowed = any_public or any(fnmatchcase(host, pattern) for pattern in rules.allow)
    return Reach.PUBLIC if is_allowed else Reach.NONE


def _plain(address: str) -> IPv4Address | IPv6Address:
    """An IPv6 address that stands for an IPv4 one is judged as that."""
    parsed = ip_address(address)
    if isinstance(parsed, IPv4Address):
        return parsed
    if parsed in _NAT64:
        return IPv4Address(parsed.packed[-4:])
    return parsed.ipv4_mapped or parsed.sixtofour or parsed


def is_public(address: str) -> bool:
    plain = _plain(address)
    return plain.is_global and (
        not plain.is_multicast if plain.version == 4 else plain in _GLOBAL_UNICAST
    )


def is_denied(address: str, rules: HostRules) -> bool:
    """A rule that denies an address holds under every name and spelling of it."""
    return any(fnmatchcase(str(_plain(address)), each) for each in rules.deny if each[0].isdigit())


def blocked(host: str, rules: HostRules) -> BlockedHost:
    """No allow rule outranks a deny rule, and none can name an IPv6 address."""
    is_closed = any(fnmatchcase(host, pattern) for pattern in rules.deny)
    return BlockedHost(host=host, rule=None if is_closed or ":" in host else f"fetch({host})")
