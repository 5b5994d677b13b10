"""How long agentctl lives without a backend, and why it leaves."""

import time
from contextlib import suppress
from math import inf

import trio

from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.packets import BEAT_SECONDS, Attach
from kandev_trio.support.tasks import Changes

# Trio's own clock stands still while the machine sleeps. On macOS, CLOCK_MONOTONIC does not.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
_LOOK_SECONDS = 1.0
# A machine that shuts down signals every process at once, and in no order.
_DOUBT_SECONDS = 0.25


class Lease:
    """It runs from the last byte heard, unless the backend is known to live."""

    def __init__(self, seconds: float, *, has_lifeline: bool) -> None:
        self.reason: str | None = None
        """Why agentctl is leaving. No end that is seen once this is set is an agent's own."""
        self.has_lifeline = has_lifeline
        self._seconds = seconds
        self._attachment: Attach | None = None
        self._heard_at = time.clock_gettime(_CLOCK)
        self._changes = Changes()
        self._token = trio.lowlevel.current_trio_token()

    @property
    def is_awaited(self) -> bool:
        """Whether somebody may ask how its turns ended. A parent with no lease sees for itself."""
        return self._seconds > 0 or bool(self._attachment and not self.has_lifeline)

    def renew(self, seconds: float | None = None) -> None:
        self._heard_at = time.clock_gettime(_CLOCK)
        if seconds is not None and seconds != self._seconds:
            self._seconds = seconds
            self._changes.notify()

    def attach(self, attachment: Attach) -> None:
        self._attachment = attachment
        self.renew(attachment.lease)

    def detach(self) -> None:
        if self._attachment and self._attachment.proves_life:
            self.renew()
        self._attachment = None
        self._changes.notify()

    def lose_lifeline(self) -> None:
        self.has_lifeline = False
        self.renew()
        self._changes.notify()

    def end(self, reason: str) -> None:
        """The first reason stands. Safe in a signal handler."""
        self.reason = self.reason or reason
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(self._changes.notify)

    async def ended(self) -> None:
        """Wait until `reason` is set."""
        await self._changes.until(lambda: self.reason)

    async def run(self) -> str:
        """Watch the clock until agentctl has to leave, and return why."""
        while not self.reason:
            if (left := self._seconds_left()) <= 0:
                self.end(Reason.LEASE_EXPIRED)
            with trio.move_on_after(max(0, min(left, _LOOK_SECONDS))):
                await self._changes.wait()
        return self.reason

    async def doubt(self) -> None:
        """Hold bad news back for a moment, in case our own SIGTERM is on its way."""
        if self.is_awaited:
            with trio.move_on_after(_DOUBT_SECONDS):
                await self.ended()

    def _seconds_left(self) -> float:
        attachment = self._attachment
        if self.has_lifeline or (attachment and attachment.proves_life):
            return inf
        seconds = max(self._seconds, 3 * BEAT_SECONDS) if attachment else self._seconds
        return self._heard_at + seconds - time.clock_gettime(_CLOCK)
