"""A boot's own agentctl, as a process. This imports little, so a daemon can start it early."""

import io
import os
import secrets
import sys
from contextlib import AsyncExitStack

import attrs

from kandev_trio.support.home import Home, closed_in_forks
from kandev_trio.support.processes import Child, open_child

# -P: a `trio.py` in the current folder must not be imported in place of Trio.
COMMAND = (sys.executable, "-P", "-m", "kandev_trio.agentctl")


@attrs.define(eq=False)
class Agentctl:
    """It lives while we hold its stdin, the *lifeline*, and then for its lease."""

    _home: Home
    id: str = attrs.field(factory=lambda: secrets.token_hex(8))
    child: Child | None = None
    lifeline: io.FileIO = attrs.field(init=False)
    _held: AsyncExitStack = attrs.field(factory=AsyncExitStack)

    async def start(self) -> Child:
        """Start it, unless it is running. Raises OSError.

        One that was started before we held the home may have been ended by another boot's sweep.
        """
        if self.child is None or self.child.process.poll() is not None:
            await self.aclose()
            theirs, ours = os.pipe()
            self.lifeline = self._held.enter_context(closed_in_forks(io.FileIO(ours, "w")))
            try:
                tag = f"{self._home.tag}/{self.id}/agentctl"
                opening = open_child(COMMAND, tag=tag, env=os.environ, stdin=theirs)
                self.child = await self._held.enter_async_context(opening)
            finally:
                os.close(theirs)
        return self.child

    async def aclose(self) -> None:
        """End it, unless its child has been released, and let go of the lifeline."""
        await self._held.aclose()
