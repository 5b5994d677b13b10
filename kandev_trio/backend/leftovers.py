"""Gives sessions the frames that an agentctl kept for turns that had been given up."""

from collections.abc import Sequence
from contextlib import suppress

import attrs
import trio

from kandev_trio.backend.registry import Registry
from kandev_trio.protocol.link import FaultError
from kandev_trio.protocol.packets import Packet
from kandev_trio.protocol.records import Unheard
from kandev_trio.runtime.runtime import Transport
from kandev_trio.session import late
from kandev_trio.storage import catalog
from kandev_trio.storage.store import Store


@attrs.frozen
class LateFrameRecorder:
    """Stores those frames in the journals of the sessions that await them. See `session.late`."""

    _store: Store
    _sessions: Registry

    def are_awaited(self, runtime_id: str) -> bool:
        return bool(catalog.unheard_on(self._store, runtime_id))

    async def store(self, runtime_id: str, frames: Sequence[Packet], via: Transport) -> None:
        """Return when that runtime's leftovers may be deleted."""
        for session in [*map(self._sessions.load, catalog.unheard_on(self._store, runtime_id))]:
            unheard = session.state.record.unheard
            read = await _read(frames, unheard, via) if unheard else {}
            is_answered = any(map(late.stop_reason_in, read.values()))
            for number, items in read.items():
                await trio.lowlevel.checkpoint()
                if session.id in self._sessions.loaded:  # It may have been removed meanwhile.
                    session.apply(late.heard, items, number, is_answered=is_answered)
            if session.id in self._sessions.loaded:
                session.apply(late.all_heard)
        await self._store.synced()


async def _read(
    frames: Sequence[Packet], unheard: Unheard, via: Transport
) -> dict[int, late.Items]:
    """That agent's new frames by their numbers, as far as they have no gap and can be trusted."""
    read: dict[int, late.Items] = {}
    with suppress(FaultError):
        for frame in frames:
            number = unheard.frames_stored + len(read) + 1
            if (frame.execution, frame.number) == (unheard.execution_id, number):
                read[number] = via.read_frame(frame.lines)
                await trio.lowlevel.checkpoint()
    return read
