"""The records by which a boot finds the agentctls that earlier boots left at work."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import attrs
import psutil

from kandev_trio.protocol.values import value
from kandev_trio.support import record_files
from kandev_trio.support.home import Home
from kandev_trio.support.sweep import TAG_VARIABLE


@attrs.frozen(kw_only=True)
class Keeping:
    """A boot that is given this picks up what it finds. Any other stops it."""

    lease: float = 0
    """How long its own agents outlive it. Above 0, the tokens for attaching are on disk."""
    tokens: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    """Those that a reload has handed over, by the runtime's id."""


@value
class Record:
    """`runtimes/ID.json`. It names its home and host, so that a copy of the home ignores it."""

    id: str
    home: str
    host: str
    pid: int
    port: int
    started: float
    lease: float = 0
    token: str | None = attrs.field(default=None, repr=False)

    @property
    def tag(self) -> str:
        return f"{self.home}/{self.id}"

    def is_alive(self) -> bool:
        """By its tag, so that another process with its pid is never taken for it."""
        with suppress(psutil.Error):
            return psutil.Process(self.pid).environ().get(TAG_VARIABLE) == f"{self.tag}/agentctl"
        return False


def this_host() -> str:
    return os.uname().nodename


def find(home: Home) -> list[Record]:
    """The records that were written for this home, on this host; the newest first."""
    records = record_files.read_all(_folder(home), Record)
    records.sort(key=lambda each: -each.started)
    ours = (each for each in records if each.home == home.tag)
    # A laptop's name can change with its network.
    return [each for each in ours if each.host == this_host() or each.is_alive()]


def write(home: Home, record: Record) -> None:
    """Raises StoreError."""
    record_files.write(home, _folder(home) / f"{record.id}.json", record)


def leftovers_path(home: Home, runtime_id: str) -> Path:
    return _folder(home) / f"{runtime_id}.left"


def forget(home: Home, runtime_id: str) -> None:
    """Delete its record, and all that it has left."""
    if home.is_still_held():
        record_files.delete(_folder(home).glob(f"{runtime_id}.*"))


def forget_others(home: Home, records: list[Record]) -> None:
    """Delete every file that belongs to none of these."""
    ours = {record.id for record in records}
    paths = _folder(home).glob("*")
    record_files.delete(path for path in paths if path.name.split(".")[0] not in ours)


def _folder(home: Home) -> Path:
    return home.path / "runtimes"
