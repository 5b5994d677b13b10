"""`serve` takes the home over from a daemon that was started on demand."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import trio

from kandev_trio.api.connect import reach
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
                if keep_turns:
                    # A release that cannot keep turns can still leave, if it has none.
                    with suppress(InvalidRequest):
                        asked = ShutDown(
                            hand_over=True, keep_turns=keep_turns, link_version=link.VERSION
                        )
                        await daemon.port.call(asked)
                        return
                await daemon.port.call(ShutDown(hand_over=True))
            except InvalidRequest as refusal:
                raise HeldByDaemon(home, daemon.address.pid, f": {refusal}") from None


async def _start_none(home: Home) -> None:
    """Without this, `reach` would wait for the daemon that is starting, which is us."""
    raise NoDaemon(home)
