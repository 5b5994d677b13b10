"""The lease: how long agentctl lives without a backend, and why it leaves."""

import time
from contextlib import suppress
from math import inf

import trio

from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.packets import BEAT_SECONDS, Attach
from kandev_trio.support.tasks import Changes

# Trio's own clock stands still while the machine sleeps. On macOS, CLOCK_MONOTONIC does not.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
_POLL_SECONDS = 1.0
_PENDING_SIGNAL_SECONDS = 0.25


class Lease:
    """Counts down from the last packet heard, and can also be ended at once.

    It does not count while the backend is known to live: while it holds our stdin, or is attached
    from this same machine. A backend that is only suspended therefore loses no agent.
    """

    def __init__(self, seconds: float, *, has_lifeline: bool) -> None:
        self.reason: str | None = None
        """Why agentctl is leaving. Once this is set, no agent is blamed for how it ends."""
        self.has_lifeline = has_lifeline
        """Whether the backend that started us still holds our stdin."""
        self._seconds = seconds
        self._attachment: Attach | None = None
        self._heard_at = time.clock_gettime(_CLOCK)
        self._changes = Changes()
        self._token = trio.lowlevel.current_trio_token()

    @property
    def must_report(self) -> bool:
        """Whether a backend may need to be told how the executions ended.

        A parent that gave no lease needs no report: it sees our exit for itself.
        """
        return self._seconds > 0 or bool(self._attachment and not self.has_lifeline)

    def renew(self, seconds: float | None = None) -> None:
        """Count from now. With `seconds`, that is the length of the lease from here on."""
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
        """End the lease now. The first reason stands. This is safe in a signal handler."""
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
            # A short sleep at most, because the machine may be suspended in the middle of it.
            with trio.move_on_after(max(0, min(left, _POLL_SECONDS))):
                await self._changes.wait()
        return self.reason

    async def wait_for_pending_signal(self) -> None:
        """Wait a moment before a failure is reported, in case our own SIGTERM is on its way.

        A machine that shuts down signals every process at once, and in no order. An agent that died
        of that a moment before we heard would otherwise count as failed, not as stopped.
        """
        if self.must_report:
            with trio.move_on_after(_PENDING_SIGNAL_SECONDS):
                await self.ended()

    def _seconds_left(self) -> float:
        attachment = self._attachment
        if self.has_lifeline or (attachment and attachment.proves_life):
            return inf
        # While a backend is attached, even a lease of 0 must outlast the gap between two beats.
        seconds = max(self._seconds, 3 * BEAT_SECONDS) if attachment else self._seconds
        return self._heard_at + seconds - time.clock_gettime(_CLOCK)
