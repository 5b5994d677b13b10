"""What an agentctl that did not exit in order has left. The next contact clears it away."""

import time
from contextlib import suppress

import trio

from kandev_trio.protocol import operations
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.packets import Leftovers
from kandev_trio.remote import parcels, records
from kandev_trio.remote.host import HostAgentctl
from kandev_trio.remote.records import Record
from kandev_trio.support.home import Home
from kandev_trio.workspace.snapshot import scratch_folder

MARGIN_SECONDS = 60
"""Beyond its lease, after which an agentctl that nobody can ask has certainly ended."""


class Remains:
    """The records of runtimes that this boot no longer dials. Their methods raise LinkDown."""

    def __init__(self, home: Home, found: list[Record]) -> None:
        self._home = home
        self._records = {record.id: record for record in found}

    def find(self, runtime_id: str | None) -> Record | None:
        return self._records.get(runtime_id or "")

    def add(self, way: HostAgentctl) -> None:
        """It has been dismissed. If it has not ended yet, the next boot owes it the stop."""
        if way.left_nothing:
            records.forget(self._home, way.record)
        else:
            way.remember(ends_by=way.ends_by, has_ended=way.runtime.fate is not None)
            self._records[way.record.id] = way.record

    async def examine(self, via: HostAgentctl, record: Record) -> Leftovers | None:
        """Sweep after it, and read its leftovers. They stay there until `clear`."""
        await via.runtime.ask(operations.Sweep(tag=record.tag))
        with scratch_folder() as scratch, suppress(ValueError):
            await parcels.fetch(
                via.runtime, f"{record.id}/{operations.LEFTOVERS}", scratch / "left"
            )
            return Leftovers.decode(await trio.Path(scratch / "left").read_bytes())
        return None

    async def clear(self, via: HostAgentctl) -> None:
        """End and delete all that there is on that runtime's machine."""
        ours = via.record
        for record in [each for each in self._records.values() if each.machine == ours.machine]:
            is_elsewhere = record.host != ours.host
            if is_elsewhere and time.time() < (record.ends_by or 0) + MARGIN_SECONDS:
                continue
            if record.id in self._records:
                await via.runtime.ask(operations.Sweep(tag=record.tag))
                with suppress(InvalidRequest):
                    await via.runtime.ask(operations.DeleteFile(file=record.id))
                self._records.pop(record.id, None)
                records.forget(self._home, record)
