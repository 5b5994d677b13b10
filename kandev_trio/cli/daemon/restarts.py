"""`--restart auto`: how long to wait before a restart, and when to give up."""

MOST_RESTARTS = 5
WINDOW_SECONDS = 600
_FIRST_DELAY_SECONDS = 0.5


class RestartBudget:
    def __init__(self) -> None:
        self._recent: list[float] = []

    def delay(self, now: float) -> float | None:
        """Spend one restart, and return its back-off. None if none is left."""
        self._recent = [at for at in self._recent if now - at < WINDOW_SECONDS]
        spent = len(self._recent)
        if spent >= MOST_RESTARTS:
            return None
        self._recent.append(now)
        return _FIRST_DELAY_SECONDS * 2.0**spent
