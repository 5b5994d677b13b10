"""Small JSON files in the home, by which a boot finds what earlier boots have left running."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import cattrs

from kandev_trio.protocol import codec
from kandev_trio.support.files import replace_privately
from kandev_trio.support.home import Home

T = TypeVar("T")


def read_all(folder: Path, kind: type[T]) -> list[T]:
    """Those that can be read. A damaged one must not keep a boot from the others."""
    records = []
    for path in folder.glob("*.json"):
        with suppress(OSError, ValueError, cattrs.BaseValidationError):
            records.append(codec.decode(path.read_bytes(), kind))
    return records


def write(home: Home, path: Path, record: object) -> None:
    """Raises StoreError."""
    with home.writing():
        replace_privately(path, [codec.encode(record)])


def delete(paths: Iterable[Path]) -> None:
    for path in list(paths):
        with suppress(OSError):
            path.unlink()
