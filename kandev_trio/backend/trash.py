"""Empties the home's trash: of what is a week old, and of everything when the disk is full."""

import logging
from collections.abc import Callable
from math import inf
from pathlib import Path

import trio

from kandev_trio.storage.store import Store
from kandev_trio.support.tasks import Changes
from kandev_trio.workspace import trash
from kandev_trio.workspace.git import GitFailed, on_thread

log = logging.getLogger(__name__)

_LOOK_SECONDS = 60


class Trash:
    """While the trash is empty, this does nothing at all."""

    def __init__(self, folder: Path, store: Store, wall_clock: Callable[[], float]) -> None:
        self._folder = folder
        self._store = store
        self._wall_clock = wall_clock
        self._has_files = folder.exists()
        self._filled = Changes()
        self._lock = trio.Lock()

    def filled(self) -> None:
        self._has_files = True
        self._filled.notify()

    async def make_room(self) -> None:
        """Call this before anything is refused for a full disk."""
        if self._has_files and self._store.disk_is_full():
            log.warning("the disk is full, so %s is being emptied", self._folder)
            await self._empty(inf)

    async def run(self) -> None:
        while True:
            await self._filled.until(lambda: self._has_files)
            await self.make_room()
            await self._empty(self._wall_clock() - trash.KEPT_SECONDS)
            await trio.sleep(_LOOK_SECONDS)

    async def _empty(self, older_than: float) -> None:
        async with self._lock:
            try:
                await on_thread(trash.empty, self._folder, older_than)
            except GitFailed as error:
                log.warning("cannot empty the trash: %s", error)
            self._has_files = any(self._folder.glob("*"))
