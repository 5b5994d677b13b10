"""Ctrl-C at `run` and `resume` cancels the chains that they started."""

import signal
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

import trio

from kandev_trio.api.port import Port
from kandev_trio.cli.commands.follow import Audience
from kandev_trio.cli.render import advice
from kandev_trio.cli.render.screen import Screen
from kandev_trio.protocol.errors import KandevError
from kandev_trio.protocol.info import TurnInfo
from kandev_trio.protocol.requests import CancelTurns
from kandev_trio.support.tasks import background


@asynccontextmanager
async def cancelling_on_interrupt(
    port: Port, audience: Audience
) -> AsyncIterator[Callable[[Sequence[TurnInfo]], None]]:
    """Gives a function to name the turns with, once. A second Ctrl-C leaves the block.

    Enter it before the turns are queued, so that no Ctrl-C leaves them running.
    """
    interrupts = _Interrupts(port, audience.screen)
    async with background() as nursery:
        if not audience.standalone:  # There, a signal is a shutdown.
            await nursery.start(interrupts.watch, nursery.cancel_scope)
        yield interrupts.name_turns


class _Interrupts:
    def __init__(self, port: Port, screen: Screen) -> None:
        self._port = port
        self._screen = screen
        self._named = trio.Event()
        self._uncancelled: list[TurnInfo] = []

    def name_turns(self, turns: Sequence[TurnInfo]) -> None:
        self._uncancelled = list(turns)
        self._named.set()

    async def watch(self, following: trio.CancelScope, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGINT) as interrupts:
            task_status.started()
            await anext(interrupts)
            if self._port.is_away:
                self._screen.tell(
                    "The daemon is away, so nothing is cancelled until it is back. "
                    "Ctrl-C again leaves at once, and the turn keeps running.",
                    "yellow",
                )
            else:
                self._screen.tell("Cancelling. Ctrl-C again leaves at once.", "dim")
            async with background() as nursery:
                nursery.start_soon(self._cancel)
                await anext(interrupts)
        if self._port.is_away:
            self._tell_what_is_left()
        following.cancel()

    async def _cancel(self) -> None:
        await self._named.wait()
        while self._uncancelled:
            turn = self._uncancelled[-1]
            with suppress(KandevError):
                await self._port.call(CancelTurns(session_id=turn.session_id, turn_id=turn.id))
            self._uncancelled.pop()

    def _tell_what_is_left(self) -> None:
        if not self._named.is_set():
            self._screen.tell(f"A turn may have been queued. To see: {advice.command('ls')}")
        elif self._uncancelled:
            sessions = [self._port.latest(turn.session_id) for turn in self._uncancelled]
            cancel = advice.command("cancel", *dict.fromkeys(it.name for it in sessions if it))
            self._screen.tell(f"The turn is still running. To cancel it: {cancel}", "yellow")
