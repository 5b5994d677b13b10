"""What outlasts a boot: the listening socket, the token, its tickets, and the daemon's control."""

import hashlib
import ipaddress
import secrets
import socket
import time
from importlib import import_module
from typing import Self

import attrs
import trio

from kandev_trio.backend.boot import Boot
from kandev_trio.gateway.drain import Drain
from kandev_trio.protocol.errors import InvalidRequest, Unsupported
from kandev_trio.support.home import closed_in_forks
from kandev_trio.support.tasks import Eventual

TICKET_SECONDS = 120
SAME_USER = "own."
"""Begins a ticket that no other user may redeem. The digest covers it, so it cannot be cut off."""


class Control:
    """What a client may ask of the process that runs the supervisor. The daemon overrides it all.

    As it stands it is that of a host app, which decides for itself when to start and stop.
    """

    @property
    def restart_unsupported(self) -> str | None:
        """Why not, with what to do instead. None where restart is supported."""
        return "the supervisor is embedded in another program; restart that program"

    @property
    def coming_back(self) -> bool:
        """Whether the boot is ending and another will follow, for which clients should wait."""
        return False

    @property
    def on_demand(self) -> bool:
        """Whether a command started it, so that any command may start the next."""
        return False

    def restart(self, *, asked_while_booting: bool) -> str:
        """Begin a restart, or join the one under way. Return the id of the boot it replaces."""
        raise Unsupported(self.restart_unsupported)

    async def reload(self, python: str | None) -> str:
        """Begin a reload, or join the one under way, and wait until nothing can refuse it."""
        raise Unsupported(self.restart_unsupported)

    def shut_down(self) -> None:
        raise Unsupported("the supervisor is embedded in another program; stop that program")

    async def hand_over(self, keep_turns: float, link_version: int | None) -> None:
        """Shut down to make room for another daemon, or raise InvalidRequest saying why not."""
        self.shut_down()


@attrs.define(repr=False)
class Tickets:
    """A ticket lets one browser fetch the token, so that the token itself is never in a URL."""

    expiries: dict[str, float] = attrs.field(factory=dict)
    """By digest, so that the time a look-up takes says nothing about a live ticket."""

    def issue(self, *, same_user: bool = False) -> str:
        # The wall clock, because it goes on while a laptop sleeps.
        now = time.time()
        self.expiries = {key: end for key, end in self.expiries.items() if end > now}
        ticket = (SAME_USER if same_user else "") + secrets.token_urlsafe(24)
        self.expiries[_digest(ticket)] = now + TICKET_SECONDS
        return ticket

    def redeem(self, ticket: str) -> bool:
        return self.expiries.pop(_digest(ticket), 0) > time.time()


def _digest(ticket: str) -> str:
    return hashlib.sha256(ticket.encode()).hexdigest()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def listen(host: str, port: int, *, any_host: bool = False) -> socket.socket:
    """Open the API's listening socket. Only with `any_host` may it be on more than loopback.

    Raises:
        InvalidRequest: The host is not allowed, or the address cannot be bound.
    """
    if not (any_host or is_loopback(host)):
        raise InvalidRequest(
            f"{host} is not a loopback address. The API has no TLS and runs commands as you: "
            "pass --allow-insecure-host if the network is yours, or use an SSH tunnel"
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=512)
    except (OSError, OverflowError, TypeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise InvalidRequest(f"cannot listen on {host} port {port}: {reason}") from None


@attrs.define(eq=False, repr=False)
class Endpoint:
    """Where the API is served. It owns the listener, and closes it at the end of a `with`."""

    socket: socket.socket
    control: Control = attrs.field(factory=Control)
    any_host: bool = False
    token: str = attrs.field(factory=lambda: secrets.token_urlsafe(32))
    tickets: Tickets = attrs.field(factory=Tickets)
    look_ups: trio.CapacityLimiter = attrs.field(factory=lambda: trio.CapacityLimiter(1))
    """For finding a connection's user. Anybody can ask for that, so it takes no shared thread."""
    port: int = attrs.field(init=False)
    url: str = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        address, self.port = closed_in_forks(self.socket).getsockname()[:2]
        address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
        host = f"[{address}]" if ":" in address else address
        self.url = f"http://{host}:{self.port}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def console_url(self, *, same_user: bool = False) -> str:
        """A link that signs one browser in. No request or Referer carries a URL's fragment."""
        return f"{self.url}/#ticket={self.tickets.issue(same_user=same_user)}"

    async def serve(self, ready: Eventual[Boot], drain: Drain | None = None) -> None:
        """Serve until the boot has finished and its clients have their last events."""
        # The web stack takes as long to import as agentctl takes to start, so both go at once.
        server = await trio.to_thread.run_sync(import_module, "kandev_trio.gateway.server")
        await server.serve(ready, self, drain or Drain())
