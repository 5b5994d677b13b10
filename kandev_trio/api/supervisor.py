"""The supervisor as a guest in another Trio program."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from math import inf
from typing import TYPE_CHECKING

from trio.lowlevel import enable_ki_protection

from kandev_trio.api.callbacks import in_worker_thread
from kandev_trio.api.client import Client, Tools, require_trio
from kandev_trio.api.local import LocalPort
from kandev_trio.backend.boot import Boot, BootOptions
from kandev_trio.gateway.endpoint import Endpoint, listen
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.supervisor import open_boot
from kandev_trio.support.home import Home, StrPath
from kandev_trio.support.shutdown import Shutdown
from kandev_trio.support.tasks import Eventual

if TYPE_CHECKING:
    from kandev_trio.api.tools import Tool, ToolServer


class Supervisor(Client):
    """A supervisor that runs inside your program. Get one from `open_supervisor`.

    It does all that a `Client` does. Its agents run only while the `async with` block does.
    """

    _port: LocalPort

    def __init__(self, port: LocalPort, endpoint: Endpoint | None = None) -> None:
        super().__init__(port)
        self._endpoint = endpoint
        self._tool_server: ToolServer | None = None
        """Started when a session is first given tools."""

    @property
    def url(self) -> str | None:
        """Where the API is served, if `serve_port` was given."""
        return self._endpoint.url if self._endpoint else None

    def console_url(self) -> str:
        """A link to the web console. It works once, and only for a short time.

        Raises:
            InvalidRequest: If `open_supervisor` was given no `serve_port`.
        """
        if self._endpoint is None:
            raise InvalidRequest("the console is served only if open_supervisor gets serve_port")
        return self._endpoint.console_url()

    def begin_shutdown(self) -> None:
        """Start the whole shutdown, and return at once.

        Turns in flight end `stopped`, and new prompts raise `Unavailable`. It is safe to call from
        a signal handler, and more than once. It does not cancel the `async with` block.
        """
        self._port.shutdown.begin()

    async def _ask_to_shut_down(self) -> None:
        self.begin_shutdown()

    async def _prepare_tools(self, tools: Tools) -> Callable[[str], Awaitable[None]]:
        checked = await in_worker_thread(partial(_check_tools, tools))
        from kandev_trio.api.tools import ToolServer

        server = self._tool_server = self._tool_server or ToolServer(self._port)
        return partial(server.give, checked)

    def _on_equipped(self, session_id: str) -> None:
        self._port.resume_if_equipped(session_id)


def _check_tools(tools: Tools) -> "dict[str, Tool]":
    from kandev_trio.api.tools import tools_of  # It imports pydantic, which is slow.

    return tools_of(tools)


@asynccontextmanager
@enable_ki_protection
async def open_supervisor(
    home: StrPath | None = None,
    *,
    grace: float = 5,
    serve_port: int | None = None,
    resume_stopped: bool = False,
) -> AsyncIterator[Supervisor]:
    """Run a supervisor for the block. Leaving it, in any way, shuts down within `grace` + 1 s.

    Turns in flight are then recorded `stopped`, their `done` events are set, and no process that an
    agent started is left running. A later supervisor of the same home can resume them.

    Args:
        home: The folder that keeps the sessions. By default `$KANDEV_TRIO_HOME`, or else your data
            folder. It is created if need be.
        grace: How many seconds a shutdown may wait for agents before it kills them.
        serve_port: If given, also serve the API and the console on this loopback port, so that the
            `kandev-trio` command and `connect` work with this home. 0 picks a free one.
        resume_stopped: Resume the turns that a shutdown or a crash has interrupted. A retry keeps
            its time. A session that had tools or an `env` waits until it is given them again.

    Raises:
        HomeLocked: If another supervisor holds the home.
        InvalidRequest: If an argument or `config.toml` is wrong.
        Unavailable: If agentctl, the process that runs the agents, cannot start.
        StoreError: If the store cannot be opened, or later cannot be written. That ends the block.
    """
    require_trio("open_supervisor")
    if not 0 <= grace < inf:
        raise InvalidRequest(f"grace must be 0 or more seconds, not {grace}")
    folder = Home(home)
    options = BootOptions(
        folder, folder.read_config(), resume_stopped=resume_stopped, has_host=True
    )
    if serve_port is None:
        async with (
            folder.hold(serves_api=False),
            open_boot(options, Shutdown(grace)) as boot,
        ):
            yield Supervisor(LocalPort(boot))
        return

    async with folder.hold(serves_api=True) as withdraw_api:
        with Endpoint(listen("127.0.0.1", serve_port)) as endpoint:

            async def serve(ready: Eventual[Boot]) -> None:
                await endpoint.serve(ready)
                # After `begin_shutdown` the block may go on. Clients must not wait for it.
                withdraw_api()
                endpoint.socket.close()

            async with open_boot(options, Shutdown(grace), serve) as boot:
                with folder.publish(endpoint.url, endpoint.token):
                    yield Supervisor(LocalPort(boot), endpoint)
