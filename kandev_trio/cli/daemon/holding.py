"""What a daemon holds from its start to its exit, through restarts and reloads: home and port."""

import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import trio

from kandev_trio.api.connect import reach
from kandev_trio.cli.daemon.options import ServeOptions
from kandev_trio.cli.daemon.reload import ExecState
from kandev_trio.gateway.endpoint import Control, Endpoint, Tickets, listen
from kandev_trio.protocol import link
from kandev_trio.protocol.errors import InvalidRequest, Unavailable
from kandev_trio.protocol.requests import ShutDown
from kandev_trio.support.home import HeldByDaemon, Home, NoDaemon

_RELEASE_SECONDS = 15


@asynccontextmanager
async def take_over(
    home: Home, check_ready: Callable[[], None], keep_turns: float
) -> AsyncIterator[None]:
    """Hold the home for the block, or raise HomeLocked.

    `check_ready` raises if we could not serve anyway. Then the other daemon is left alone.
    With `keep_turns`, it leaves its turns to us; without, it must have none.
    """
    async with AsyncExitStack() as holding:
        # Clients start no daemon while we have this, so none can slip in after the old one.
        async with home.starting():
            if (holder := home.holder()) and holder.on_demand:
                check_ready()
                await _ask_to_leave(home, keep_turns)
                with trio.move_on_after(_RELEASE_SECONDS):
                    await home.released_by(holder.pid)
            await holding.enter_async_context(home.hold(serves_api=True))
        yield


async def _ask_to_leave(home: Home, keep_turns: float) -> None:
    with suppress(Unavailable):  # It has left by itself, or is stuck. The lock will tell which.
        async with reach(home, _start_none) as daemon:
            try:
                await daemon.port.call(
                    ShutDown(hand_over=True, keep_turns=keep_turns, link_version=link.VERSION)
                )
            except InvalidRequest as refusal:
                raise HeldByDaemon(home, daemon.address.pid, f": {refusal}") from None


async def _start_none(home: Home) -> None:
    """Without this, `reach` would wait for the daemon that is starting, which is us."""
    raise NoDaemon(home)


@asynccontextmanager
async def hold_anew(home: Home, options: ServeOptions, control: Control) -> AsyncIterator[Endpoint]:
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
async def hold_after_reload(
    home: Home, before_exec: ExecState, control: Control
) -> AsyncIterator[Endpoint]:
    """After a reload: go on holding what this process held before it."""
    on_demand = bool(before_exec.options.on_demand)
    async with home.hold(serves_api=True, on_demand=on_demand, inherited=before_exec.lock_fd):
        with (
            Endpoint(
                socket.socket(fileno=before_exec.listener_fd),
                control,
                any_host=before_exec.options.allow_insecure_host,
                token=before_exec.token,
                tickets=Tickets(before_exec.tickets),
            ) as endpoint,
            home.published(),
        ):
            yield endpoint


def _check_can_listen(home: Home, options: ServeOptions) -> None:
    port = 0 if options.port == home.last_port() else options.port  # That one gets free.
    listen(options.host, port or 0, any_host=options.allow_insecure_host).close()
