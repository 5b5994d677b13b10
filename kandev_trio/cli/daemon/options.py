"""How `serve` was asked to run."""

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
