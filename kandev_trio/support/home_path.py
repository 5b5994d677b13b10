"""Where the home is. A command asks before its slow imports, so this module has none."""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from kandev_trio.protocol.errors import InvalidRequest

HOME_VARIABLE = "KANDEV_TRIO_HOME"
ADDRESS_FILE = "daemon.json"
_NAME = "kandev-trio"


def find(named: str | os.PathLike[str] | None) -> Path:
    """Return the named home, else the environment's or the default. Raises InvalidRequest."""
    path = named or os.environ.get(HOME_VARIABLE) or _find_default()
    try:
        return Path(path).expanduser().resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise InvalidRequest(f"cannot use {path} as the home: {error}") from None


def is_default(path: Path) -> bool:
    with suppress(RuntimeError):
        return path == Path(os.path.realpath(data_folder(_NAME)))
    return False


def data_folder(name: str) -> Path:
    """Return the XDG data folder. Raises RuntimeError if this user has no home folder.

    A Mac's own, `Application Support`, would put a space in each worktree's path.
    """
    given = os.environ.get("XDG_DATA_HOME", "")
    return Path(given if given.startswith("/") else "~/.local/share", name).expanduser()


def _find_default() -> Path:
    """Return the default home, unless using it would hide the sessions in 0.1.0's on a Mac."""
    try:
        path = data_folder(_NAME)
    except RuntimeError:
        raise InvalidRequest(
            f"this user has no home folder; set HOME or {HOME_VARIABLE}, or give --home"
        ) from None
    with suppress(OSError, RuntimeError):
        former = Path.home() / "Library/Application Support" / _NAME
        if (former / "state.db").exists() and not (path / "state.db").exists():
            old, new = shlex.quote(str(former)), shlex.quote(str(path))
            raise InvalidRequest(
                f"the default home is now {path}, but your sessions are in {former}. To keep them "
                f"there, set {HOME_VARIABLE} to that folder. To move them:\n"
                f"  kandev-trio shutdown --home {old} && mkdir -p {new} && mv -i {old}/* {new}"
            )
    return path
