"""Launches a daemon on demand in two steps, so that its imports can overlap the command's own.

The process imports what every verb needs, and waits on its stdin, having touched nothing. It is
released once the command holds the home's start lock and has found no daemon. Otherwise it is
killed, or reads EOF.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.support import home_path

# The daemon outlives this shell and serves others, so it must not keep this one's keys.
_KEPT = (
    "PATH",
    "HOME",
    "USER",
    "LOGNAME",
    "SHELL",
    "TMPDIR",
    "TZ",
    "LANG",
    "LANGUAGE",
    "PYTHONPATH",
    "PYTHONHOME",
    "LD_LIBRARY_PATH",
    "DISPLAY",
    "WAYLAND_DISPLAY",
    "DBUS_SESSION_BUS_ADDRESS",
    "KANDEV_TRIO_EXECUTION",  # A daemon that an agent starts is a descendant like any other.
)
_KEPT_PREFIXES = ("LC_", "XDG_")
_SERVE = (sys.executable, "-P", "-m", "kandev_trio", "serve")
_IDLE_SECONDS = 600
_waiting: dict[Path, subprocess.Popen[bytes]] = {}


@contextmanager
def head_start(named_home: str | None) -> Iterator[None]:
    """Have a process ready during the block, if the home seems to have no daemon."""
    with suppress(InvalidRequest, OSError):  # The verb will say what is wrong.
        home = home_path.find(named_home)
        if not (home / home_path.ADDRESS_FILE).exists():
            _waiting[home] = _start_process(home)
    try:
        yield
    finally:
        dismiss_unused()


def dismiss_unused() -> None:
    """End the process that still waits, as when another command's daemon was quicker."""
    while _waiting:
        with _waiting.popitem()[1] as unused:
            unused.kill()


def launch(home: Path, also_kept: tuple[str, ...]) -> subprocess.Popen[bytes]:
    """Release the process that waits for this home, or a new one, with these variables too."""
    daemon = _waiting.pop(home, None) or _start_process(home)
    assert daemon.stdin is not None
    with suppress(BrokenPipeError), daemon.stdin:  # The caller sees that it has exited.
        daemon.stdin.write(json.dumps(_variables(*also_kept)).encode())
    return daemon


def await_release() -> dict[str, str] | None:
    """In the daemon: return the variables to add once it is released, or None if it never is."""
    order = sys.stdin.buffer.read()
    return json.loads(order) if order else None


def _start_process(home: Path) -> subprocess.Popen[bytes]:
    # Not Trio's: this process is meant to outlive us. It has our stderr until it has its log.
    return subprocess.Popen(
        [*_SERVE, "--home", home, "--on-demand", str(_IDLE_SECONDS), "--launched"],
        cwd="/",
        env=_variables(*_KEPT, *[name for name in os.environ if name.startswith(_KEPT_PREFIXES)]),
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )


def _variables(*names: str) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}
