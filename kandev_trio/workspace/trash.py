"""The home's trash, which keeps for a week the files that a removal would have destroyed unasked.

All of this blocks, so call it `on_thread`.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from kandev_trio.workspace import links, strays

KEPT_SECONDS = 7 * 24 * 3600


def put(trash: Path, folder: Path, paths: Iterable[str]) -> Path | None:
    """Move these paths of `folder` to a new place in the trash, and return it.

    Caches are not kept. If there is nothing else, this makes no place and returns None.
    """
    wanted = [path for path in paths if strays.has_work(folder / path)]
    if not wanted:
        return None
    trash.mkdir(mode=0o700, exist_ok=True)
    place = Path(tempfile.mkdtemp(prefix=f"{folder.name}-{time.strftime('%F')}-", dir=trash))
    for path in wanted:
        (place / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(folder / path, place / path)
    for parent, names, _ in os.walk(place):
        for name in list(names):
            if name == ".git":  # A branch in there may have any name.
                names.remove(name)
            elif strays.is_cache(Path(parent, name)):
                links.delete(Path(parent, name))
    return place


def empty(trash: Path, older_than: float) -> None:
    """Delete what was put there before this time."""
    for place in list(trash.glob("*")):
        if place.lstat().st_mtime < older_than:
            links.delete(place)
