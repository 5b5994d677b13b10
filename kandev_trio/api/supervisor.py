"""The supervisor as a guest in another Trio program."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from math import inf

from trio.lowlevel import enable_ki_protection

from kandev_trio.api.handles import Client
from kandev_trio.api.local import LocalPort
from kandev_trio.backend.boot import Boot, open_boot
from kandev_trio.backend.shutdown import Shutdown
from kandev_trio.gateway.endpoint import Endpoint
from kandev_trio.model.errors import InvalidRequest
from kandev_trio.support.home import Home, StrPath


class Supervisor(Client):
    """What `open_supervisor` gives."""

    _port: LocalPort

    def __init__(self, port: LocalPort, endpoint: Endpoint | None = None) -> None:
        super().__init__(port)
        self._endpoint = endpoint

    @property
    def url(self) -> str | None:
        """Where the API is served, if `serve_port` was given."""
        return self._endpoint.url if self._endpoint else None

    def console_url(self) -> str:
        """A link to the web console. It works once, and only for a short time."""
        if self._endpoint is None:
            raise InvalidRequest("the console is served only if open_supervisor gets serve_port")
        return self._endpoint.console_url()

    def begin_shutdown(self) -> None:
        """Start the whole shutdown. Safe in a signal handler, and does not cancel the block."""
        self._port.boot.shutdown.begin()


@asynccontextmanager
@enable_ki_protection
async def open_supervisor(
    home: StrPath | None = None, *, grace: float = 5, serve_port: int | None = None
) -> AsyncIterator[Supervisor]:
    """Run a supervisor for the block. Leaving it, in any way, shuts down within `grace` + 1 s.

    With `serve_port` (0 picks a free one) it also serves the API and console on loopback, so that
    the `kandev-trio` command and `connect` work with this home.
    """
    if not 0 <= grace < inf:
        raise InvalidRequest(f"grace must be 0 or more seconds, not {grace}")
    folder = Home(home)
    config = folder.read_config()
    if serve_port is None:
        async with (
            folder.hold(serves_api=False),
            open_boot(folder, config, Shutdown(grace), {}) as boot,
        ):
            yield Supervisor(LocalPort(boot))
        return

    async with folder.hold(serves_api=True) as withdraw_api:
        with Endpoint("127.0.0.1", serve_port) as endpoint:

            async def serve(boot: Boot) -> None:
                await endpoint.serve(boot)
                # After `begin_shutdown` the block may go on. Clients must not wait for it.
                withdraw_api()
                endpoint.socket.close()

            async with open_boot(folder, config, Shutdown(grace), {}, serve) as boot:
                with folder.publish(endpoint.url, endpoint.token):
                    yield Supervisor(LocalPort(boot), endpoint)
