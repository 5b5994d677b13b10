"""How `serve` was asked to run, and the limit on what `--restart auto` does."""

from kandev_trio.protocol.values import value


@value
class ServeOptions:
    """They cross a reload, from one release to another: a new one needs a default."""

    host: str
    port: int | None
    """None: the home's last one if it is free, else any."""
    allow_insecure_host: bool
    grace: float
    restart: str
    resume_stopped: bool
    on_demand: float | None
    """If it was started on demand: for how many idle seconds it stays."""
    keep_turns: float = 0
    log_format: str = "text"


MOST_RESTARTS = 5
WINDOW_SECONDS = 600
_FIRST_DELAY_SECONDS = 0.5


class RestartBudget:
    """How long to wait before an automatic restart, and when to give up."""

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
