"""`machines/ID.json`: by these a boot finds what earlier boots have started on other machines."""

import time
from pathlib import Path

import attrs

from kandev_trio.protocol.config import MachineConfig
from kandev_trio.protocol.values import value
from kandev_trio.support import record_files
from kandev_trio.support.home import Home


@value
class Record:
    """One agentctl. It is written before anything is started, and names its home."""

    id: str
    home: str
    machine: str
    config: MachineConfig
    """As it was then. An edit of `config.toml` does not move what runs already."""
    token: str = attrs.field(repr=False)
    session: str | None = None
    """The one session that it is for, if it is not shared."""
    host: str | None = None
    """Known once it has been reached."""
    job_id: str | None = None
    ends_by: float | None = None
    """Set once we have given it up: when its lease will have ended it, if we cannot."""
    has_ended: bool = False
    """Only its leftovers remain, and any processes that it did not live to sweep."""

    @property
    def may_work_until(self) -> float | None:
        """When its lease ends, if we have given it up and it may not have heard of that."""
        # `scancel` succeeds even if the job's node is out of reach.
        may_live = self.job_id or not self.has_ended
        return self.ends_by if may_live and (self.ends_by or 0) > time.time() else None

    @property
    def tag(self) -> str:
        """Not below the home's: a machine may share our process table, and a boot sweeps that."""
        return f"{self.home}-machine/{self.id}"


def find(home: Home) -> list[Record]:
    """Those that were written for this home, and not for one of which it is a copy."""
    records = record_files.read_all(_folder(home), Record)
    return [each for each in records if each.home == home.tag]


def write(home: Home, record: Record) -> None:
    """Raises StoreError."""
    record_files.write(home, _folder(home) / f"{record.id}.json", record)


def forget(home: Home, record: Record) -> None:
    if home.is_still_held():
        record_files.delete([_folder(home) / f"{record.id}.json"])


def _folder(home: Home) -> Path:
    return home.path / "machines"
