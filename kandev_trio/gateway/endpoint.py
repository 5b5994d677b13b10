"""The socket, the token and its tickets. They outlast a reload; all else is a boot's own."""

import ipaddress
import secrets
import socket
from importlib import import_module
from typing import Self

import trio

from kandev_trio.backend.boot import Boot
from kandev_trio.gateway.control import Control, EmbeddedControl
from kandev_trio.gateway.departure import Departure
from kandev_trio.gateway.tickets import Tickets
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.support.home import closed_in_forks
from kandev_trio.support.tasks import Eventual


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def listen(host: str, port: int, *, any_host: bool = False) -> socket.socket:
    """Raises InvalidRequest."""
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


class Endpoint:
    def __init__(
        self,
        listener: socket.socket,
        control: Control | None = None,
        *,
        any_host: bool = False,
        token: str | None = None,
        tickets: Tickets | None = None,
    ) -> None:
        self.control = control or EmbeddedControl()
        self.any_host = any_host
        self.token = token or secrets.token_urlsafe(32)
        self.tickets = tickets or Tickets()
        self.socket = closed_in_forks(listener)
        address, port = self.socket.getsockname()[:2]
        self.port: int = port
        address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def console_url(self) -> str:
        """A link that signs one browser in. No request or Referer carries a URL's fragment."""
        return f"{self.url}/#ticket={self.tickets.issue()}"

    async def serve(self, ready: Eventual[Boot], departure: Departure | None = None) -> None:
        """Serve until the boot has finished and its clients have their last events."""
        # The web stack takes as long to import as agentctl takes to start, so both go at once.
        server = await trio.to_thread.run_sync(import_module, "kandev_trio.gateway.server")
        await server.serve(ready, self, departure or Departure())
