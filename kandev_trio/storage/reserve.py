"""Disk space that is set aside, so that on a full disk we can still boot and remove a session."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from kandev_trio.protocol import limits
from kandev_trio.support.home import open_private

_MOST_BYTES = 8 * limits.MIB
_BLOCK_BYTES = 256 * limits.KIB


class Reserve:
    """A file that is kept while the disk has room, and deleted when it has none."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = folder / "reserve"
        self.size = min(_MOST_BYTES, shutil.disk_usage(folder).total // 16 or _MOST_BYTES)

    def adjust(self) -> bool:
        """Take the space or give it up, as the disk now stands. Return whether it is full."""
        held = self._file.stat().st_size if self._file.exists() else 0
        disk = shutil.disk_usage(self._folder)
        is_full = disk.total > 0 and disk.free + held < self.size * 1.25
        if is_full:
            self._file.unlink(missing_ok=True)
        elif held < self.size:
            # Random, or a file system that compresses would set nothing aside.
            filling = os.urandom(_BLOCK_BYTES) * (self.size // _BLOCK_BYTES + 1)
            with suppress(OSError), open_private(self._file) as file:
                file.write(filling[: self.size])
        return is_full
