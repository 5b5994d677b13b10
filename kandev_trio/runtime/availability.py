"""The one owner of the runtime's availability: in memory, and monotonic within a boot."""

from kandev_trio.protocol.errors import RuntimeUnavailable
from kandev_trio.protocol.events import now
from kandev_trio.protocol.info import RUNTIME_UNAVAILABLE, Runtime
from kandev_trio.protocol.outcome import Reason
from kandev_trio.support.tasks import Changes


class Availability:
    """`runtime` is the published status. `changes` is notified when it is lost."""

    def __init__(self, changes: Changes) -> None:
        self.runtime = Runtime(status="available")
        self._changes = changes

    def lose(self) -> None:
        if self.runtime.available:
            self.runtime = Runtime(
                status="unavailable", reason=Reason.AGENTCTL_EXITED, occurred_at=now()
            )
            self._changes.notify()

    async def lost(self) -> None:
        await self._changes.until(lambda: not self.runtime.available)

    def check(self) -> None:
        if not self.runtime.available:
            raise RuntimeUnavailable(RUNTIME_UNAVAILABLE)
