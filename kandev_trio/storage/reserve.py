"""Disk space that is set aside in the home."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from kandev_trio.protocol import limits
from kandev_trio.support.home import open_private

_MOST_RESERVED_BYTES = 8 * limits.MIB
_BLOCK_BYTES = 256 * limits.KIB


class Reserve:
    """A file that a full disk gives back, so that we can still boot and remove a session."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = folder / "reserve"
        self.size = min(
            _MOST_RESERVED_BYTES, shutil.disk_usage(folder).total // 16 or _MOST_RESERVED_BYTES
        )

    def adjust(self) -> bool:
        """Take the space or give it up, as the disk now stands. Return whether it is full."""
        held = self._file.stat().st_size if self._file.exists() else 0
        disk = shutil.disk_usage(self._folder)
        is_full = disk.total > 0 and disk.free + held < self.size * 1.25
        if is_full:
            self.release()
        elif held < self.size:
            # Random, or a file system that compresses would set nothing aside.
            block = os.urandom(_BLOCK_BYTES)
            with suppress(OSError), open_private(self._file) as file:
                # In pieces, or the allocator may keep all that memory for good.
                file.writelines(block[: self.size - at] for at in range(0, self.size, len(block)))
        return is_full

    def release(self) -> None:
        """Give the space back, until the next `adjust`."""
        self._file.unlink(missing_ok=True)
