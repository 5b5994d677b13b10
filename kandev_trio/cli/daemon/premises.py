"""What a daemon holds from its start to its exit, through restarts and reloads: home and port."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from kandev_trio.cli.daemon.inheritance import Inheritance
from kandev_trio.cli.daemon.options import ServeOptions
from kandev_trio.cli.daemon.takeover import take_over
from kandev_trio.gateway.control import Control
from kandev_trio.gateway.endpoint import Endpoint, listen
from kandev_trio.gateway.tickets import Tickets
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.support.home import Home


@asynccontextmanager
async def move_in(home: Home, options: ServeOptions, control: Control) -> AsyncIterator[Endpoint]:
    """Hold the home and listen, for the block."""
    async with (
        home.hold(serves_api=True, on_demand=True)
        if options.on_demand
        else take_over(home, partial(_check_can_listen, home, options), options.keep_turns)
    ):
        any_host, listener = options.allow_insecure_host, None
        if options.port is None and (last_port := home.last_port()):
            with suppress(InvalidRequest):
                listener = listen(options.host, last_port, any_host=any_host)
        listener = listener or listen(options.host, options.port or 0, any_host=any_host)
        with Endpoint(listener, control, any_host=any_host) as endpoint:
            home.remember_port(endpoint.port)
            yield endpoint


@asynccontextmanager
async def stay_on(home: Home, left: Inheritance, control: Control) -> AsyncIterator[Endpoint]:
    """After a reload: go on holding what this process held before it."""
    on_demand = bool(left.options.on_demand)
    async with home.hold(serves_api=True, on_demand=on_demand, inherited=left.lock_fd):
        with (
            Endpoint(
                socket.socket(fileno=left.listener_fd),
                control,
                any_host=left.options.allow_insecure_host,
                token=left.token,
                tickets=Tickets(left.tickets),
            ) as endpoint,
            home.published(),
        ):
            yield endpoint


def _check_can_listen(home: Home, options: ServeOptions) -> None:
    port = 0 if options.port == home.last_port() else options.port  # That one gets free.
    listen(options.host, port or 0, any_host=options.allow_insecure_host).close()
