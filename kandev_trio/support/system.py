"""What differs between Linux and macOS, and the state that a process inherits from its parent.

No Mac has run this. What it says of macOS comes from the sources of its kernel, XNU.
"""

import fcntl
import os
import re
import resource
import select
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import IO

import trio

_PR_SET_CHILD_SUBREAPER = 36
_PR_GET_CHILD_SUBREAPER = 37
# OPEN_MAX on macOS, whose older releases refuse more even if the hard limit is "unlimited".
_WANTED_DESCRIPTORS = 10240
_POLL_SECONDS = 0.02


def data_folder(name: str) -> Path:
    """Return the XDG data folder. Raises RuntimeError if this user has no home folder.

    A Mac's own, `Application Support`, would put a space in each worktree's path.
    """
    given = os.environ.get("XDG_DATA_HOME", "")
    return Path(given if given.startswith("/") else "~/.local/share", name).expanduser()


def sync_to_disk(file: IO[bytes]) -> None:
    """Make a file outlast a power cut. On macOS, `fsync` leaves it in the drive's cache."""
    if sys.platform == "darwin":
        with suppress(OSError):  # Not every file system can.
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)
            return
    os.fsync(file)


async def wait_for_typing(terminal: int) -> None:
    """Wait until a terminal can be read. Trio cannot on macOS, where kqueue refuses `/dev/tty`."""
    while not select.select([terminal], [], [], 0)[0]:  # noqa: ASYNC110
        await trio.sleep(_POLL_SECONDS)


def adopt_orphans() -> bool:
    """Become the parent of each descendant whose own has ended. Return False if we cannot."""
    adopts = False
    if sys.platform == "linux":
        import ctypes

        libc, setting = ctypes.CDLL(None), ctypes.c_int()
        libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        libc.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(setting), 0, 0, 0)
        adopts = bool(setting.value)
    return adopts


if sys.platform == "darwin":

    class ForkWatch:
        """Tells that a watched process has forked. XNU does not say what the child's pid is."""

        def __init__(self) -> None:
            self._queue = select.kqueue()

        def watch(self, pid: int) -> None:
            event = select.kevent(pid, select.KQ_FILTER_PROC, select.KQ_EV_ADD, select.KQ_NOTE_FORK)
            with suppress(OSError):  # It has ended.
                self._queue.control([event], 0)

        async def wait(self) -> None:
            # Not for ever: a process may have forked just before it was watched.
            with trio.move_on_after(10 * _POLL_SECONDS):
                await trio.lowlevel.wait_readable(self._queue.fileno())
            self._queue.control(None, 1024, 0)

else:

    class ForkWatch:
        """Stands in where nothing reports a fork: any process may have forked after a moment."""

        def watch(self, pid: int) -> None:
            pass

        async def wait(self) -> None:
            await trio.sleep(_POLL_SECONDS)


def raise_descriptor_limit() -> None:
    """A Mac's shell allows 256, which is too few for 50 agents."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _WANTED_DESCRIPTORS:  # "Unlimited" is -1 on Linux.
        wanted = hard if 0 <= hard < _WANTED_DESCRIPTORS else _WANTED_DESCRIPTORS
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def keep_exit_statuses() -> None:
    """Stop ignoring SIGCHLD. While it is ignored, every child seems to exit 0."""
    if signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN:
        try:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        except ValueError:  # Python allows that only on the main thread.
            import ctypes

            ctypes.CDLL(None).signal(signal.SIGCHLD, None)


def read_umask() -> int:
    """Where it can only be read by setting it, another thread's new file is at worst private."""
    with suppress(OSError):
        if found := re.search(rb"^Umask:\s(\d+)", Path("/proc/self/status").read_bytes(), re.M):
            return int(found[1], 8)
    os.umask(umask := os.umask(0o077))
    return umask
