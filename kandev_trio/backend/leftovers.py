"""Gives sessions the frames that an agentctl kept for turns that had been given up."""

from collections.abc import Sequence
from contextlib import suppress

import trio

from kandev_trio.backend.registry import Registry
from kandev_trio.protocol.link import FaultError
from kandev_trio.protocol.packets import Packet
from kandev_trio.runtime.manager import FetchFrames
from kandev_trio.runtime.runtime import Transport
from kandev_trio.session import late
from kandev_trio.storage import catalog
from kandev_trio.storage.store import Store


async def hear_out(
    sessions: Registry, store: Store, runtime_id: str, via: Transport, fetch: FetchFrames
) -> None:
    """Return when that runtime's leftovers may be deleted. Raises as `fetch` does."""
    waiting = [
        (session, unheard)
        for session in map(sessions.load, catalog.mentioning(store, runtime_id))
        if (unheard := session.state.record.unheard) and unheard.runtime == runtime_id
    ]
    if not waiting:
        return
    frames = await fetch()
    for session, unheard in waiting:
        own = (each for each in frames if each.execution == unheard.execution_id)
        new = [each for each in own if each.number > unheard.frames_stored]
        read = await _read(new, unheard.frames_stored + 1, via)
        is_answered = any(map(late.stop_reason_in, read.values()))
        for number, items in read.items():
            await trio.lowlevel.checkpoint()
            if session.id in sessions.loaded:  # It may have been removed meanwhile.
                session.apply(late.heard, items, number, is_answered=is_answered)
        if session.id in sessions.loaded:
            session.apply(late.all_heard)
    await store.synced()


async def _read(frames: Sequence[Packet], first: int, via: Transport) -> dict[int, late.Items]:
    """By their numbers, as far as they have no gap and can be trusted."""
    read: dict[int, late.Items] = {}
    with suppress(FaultError):
        for number, frame in enumerate(frames, first):
            if frame.number != number:
                break
            read[number] = via.read_frame(frame.lines)
            await trio.lowlevel.checkpoint()
    return read
