"""Ctrl-C at `run` and `resume` cancels the chains that they started."""

import signal
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

import trio

from kandev_trio.api.port import Port
from kandev_trio.cli.commands.follow import Audience
from kandev_trio.model.errors import KandevError
from kandev_trio.model.info import TurnInfo
from kandev_trio.model.requests import CancelTurns
from kandev_trio.support.tasks import background


@asynccontextmanager
async def cancelling_on_interrupt(
    port: Port, audience: Audience
) -> AsyncIterator[Callable[[Sequence[TurnInfo]], None]]:
    """Gives a function to name the turns with, once. A second Ctrl-C leaves the block.

    Enter it before the turns are queued, so that no Ctrl-C leaves them running.
    """
    sender, receiver = trio.open_memory_channel[Sequence[TurnInfo]](1)
    async with background() as nursery:
        if not audience.standalone:  # There, a signal is a shutdown.
            await nursery.start(_watch, port, receiver, audience, nursery.cancel_scope)
        yield sender.send_nowait


async def _watch(
    port: Port,
    ours: trio.MemoryReceiveChannel[Sequence[TurnInfo]],
    audience: Audience,
    following: trio.CancelScope,
    task_status: trio.TaskStatus[None],
) -> None:
    async def cancel() -> None:
        for turn in reversed(await ours.receive()):
            with suppress(KandevError):
                await port.call(CancelTurns(session_id=turn.session_id, turn_id=turn.id))

    with trio.open_signal_receiver(signal.SIGINT) as interrupts:
        task_status.started()
        await anext(interrupts)
        audience.screen.tell("Cancelling. Ctrl-C again leaves at once.", "dim")
        async with background() as nursery:
            nursery.start_soon(cancel)
            await anext(interrupts)
    following.cancel()
