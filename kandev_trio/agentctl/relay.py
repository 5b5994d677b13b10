"""`kandev-trio agentctl relay`: copies bytes between its stdio and this machine's agentctl.

It is what `ssh`, `srun` or a machine's `command` runs, once for each connection, so it uses the
standard library alone. After `MARK` it reads one line of JSON, the order, and writes one, the
answer. Every release must agree on all of that.

    order    {"runtime": ID, "start": a `DetachedStart` or null, "wait": SECONDS}
    answer   {"host": NAME, "state": "up" | "gone" | "failed", "problem": TEXT}

`kandev-trio agentctl serve START` becomes that agentctl.
"""

import fcntl
import json
import os
import select
import shutil
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

MARK = b"kandev-trio relay\n"
SSH_AGENT = "ssh-agent"
_TAG_VARIABLE = "KANDEV_TRIO_EXECUTION"
_BYTES = 256 * 1024
_POLL_SECONDS = 0.02
_LEAVING_SECONDS = 10
_FLUSH_SECONDS = 5
_HANG_UP_SECONDS = 0.5


def socket_folder(runtime: str) -> str:
    """Return the folder of an agentctl's socket. agentctl holds a lock on it while it lives.

    It must be on local disk, short enough for a socket's path, and not cleared at log-out.
    """
    return f"/tmp/kandev-trio-{runtime}"


def main(arguments: list[str]) -> None:
    match arguments:
        case ["relay"]:
            _relay()
        case ["serve", start]:
            _become_agentctl(start)
    sys.exit("kandev-trio: `agentctl` is for a daemon on another machine to run")


def _become_agentctl(start: str) -> NoReturn:
    """Exec agentctl with its tag. A sweep sees only the environment that a process began with."""
    env = {**os.environ, _TAG_VARIABLE: f"{json.loads(start)['tag']}/agentctl"}
    os.execve(sys.executable, [sys.executable, "-P", "-m", "kandev_trio.agentctl", start], env)


def _relay() -> NoReturn:
    # A machine that shuts down signals everybody, and agentctl's last words pass through here.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.write(1, b"\n" + MARK)
    with open(0, "rb", buffering=0, closefd=False) as stdin:
        line = stdin.readline()  # Unbuffered, because what follows it is agentctl's.
    if not line:
        sys.exit(1)
    order = json.loads(line)
    link, state, problem = None, "failed", ""
    try:
        link = _find_agentctl(order)
        state = "up" if link else "gone"
    except OSError as error:
        problem = str(error)
    answer = {"host": os.uname().nodename, "state": state, "problem": problem}
    os.write(1, json.dumps(answer).encode() + b"\n")
    if link:
        _point_at_ssh_agent(f"{socket_folder(order['runtime'])}/{SSH_AGENT}")
        _copy_until_hang_up(link)
    os._exit(0)  # A thread may be stuck on a pipe whose other end is out of reach.


def _find_agentctl(order: dict[str, Any]) -> socket.socket | None:
    """Connect to the agentctl that the order names, starting it if asked. None if it is gone."""
    folder = socket_folder(order["runtime"])
    if order["start"] and not os.path.lexists(folder):
        last_line = _start_detached(json.dumps(order["start"]))
        if link := _connect(folder):
            return link
        raise OSError(f"agentctl could not start: {last_line or 'no message'}")
    deadline = time.monotonic() + order["wait"]
    while not (link := _connect(folder)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    if not (link or order["wait"]):
        _wait_for_exit(folder)
    return link


def _point_at_ssh_agent(name: str) -> None:
    """A forwarded agent's socket ends with its connection, so this link leads to the newest."""
    with suppress(KeyError, OSError):
        os.symlink(os.environ["SSH_AUTH_SOCK"], draft := f"{name}.{os.getpid()}")  # noqa: PTH211
        os.replace(draft, name)  # noqa: PTH105 (pathlib is slow to import)


def _connect(folder: str) -> socket.socket | None:
    with suppress(FileNotFoundError, ConnectionRefusedError), socket.socket(socket.AF_UNIX) as link:
        if os.lstat(folder).st_uid != os.getuid():
            raise PermissionError(f"{folder} belongs to another user")
        link.connect(f"{folder}/link")
        return link.dup()
    return None


def _wait_for_exit(folder: str) -> None:
    """Wait until an agentctl that no longer listens has exited, and remove its folder.

    If we said "gone" sooner, the backend could look for its leftovers before they were written.
    """
    with suppress(FileNotFoundError):
        lock, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + _LEAVING_SECONDS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return shutil.rmtree(folder, ignore_errors=True)
            time.sleep(_POLL_SECONDS)
    return None


def _start_detached(start: str) -> str:
    """Start agentctl as nobody's child and in no session of ours, so that it outlives this link.

    It closes its stderr once it listens. Wait for that, and return the last line that it wrote.
    """
    ours, theirs = os.pipe()
    if not (child := os.fork()):
        try:
            os.setsid()
            if not os.fork():
                null = os.open(os.devnull, os.O_RDWR)
                for source, target in ((null, 0), (null, 1), (theirs, 2)):
                    os.dup2(source, target)
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                _become_agentctl(start)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    os.close(theirs)
    with os.fdopen(ours, errors="replace") as stderr:
        return stderr.read().strip().rpartition("\n")[2]


def _copy_until_hang_up(link: socket.socket) -> None:
    inward = threading.Thread(target=_copy, args=(0, link.fileno(), link))
    outward = threading.Thread(target=_copy, args=(link.fileno(), 1, link))
    inward.start()
    outward.start()
    # `outward` ends with the link, unless it is stuck on a pipe that nobody reads.
    while outward.is_alive() and not _has_hung_up(link):
        outward.join(_HANG_UP_SECONDS)
    outward.join(_FLUSH_SECONDS)


def _has_hung_up(link: socket.socket) -> bool:
    """Look without waiting. On macOS the first data uses a wait up, and it then never returns."""
    poll = select.poll()
    poll.register(link, select.POLLHUP)
    return bool(poll.poll(0))


def _copy(source: int, target: int, link: socket.socket) -> None:
    with suppress(OSError), open(target, "wb", closefd=False) as out:
        while data := os.read(source, _BYTES):
            out.write(data)
            out.flush()
    with suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    main(sys.argv[1:])
