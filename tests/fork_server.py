"""Starts the command, the daemon and agentctl without paying for their imports each time.

Those imports cost more than most tests do. So a server makes them once, and `subprocess` is given
a fork of it in place of a new interpreter. The fork is the caller's own child. It has the stdio,
folder, environment, limits and ignored signals that an exec would give it, and `/proc` says so.

The fork that waits to become a program is a *spare*. The tests get each of theirs from the server.
A program gets one as it starts: a command's becomes its daemon, and a daemon's its first agentctl.
Any other start is a real one, and so is every start on a system other than Linux.
"""

import atexit
import ctypes
import gc
import importlib
import io
import os
import pickle
import pkgutil
import resource
import runpy
import signal
import socket
import struct
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import attrs
from cattrs.errors import StructureHandlerNotFoundError

COMMAND = str(Path(sys.executable).with_name("kandev-trio"))
_AGENTCTL = [sys.executable, "-P", "-m", "kandev_trio.agentctl"]
_MODULES = ([sys.executable, "-P", "-m", "kandev_trio"], _AGENTCTL)
_LIMITS = {number for name, number in vars(resource).items() if name.startswith("RLIMIT_")}
_PR_SET_MM, _PR_SET_MM_MAP, _PR_SET_MM_MAP_SIZE, _PR_SET_CHILD_SUBREAPER = 35, 14, 15, 36
_LAYOUT = struct.Struct("11QPIi")  # `struct prctl_mm_map`

_libc = ctypes.CDLL(None, use_errno=True)
_libc.malloc.restype = _libc.sbrk.restype = ctypes.c_void_p
_real_fork_exec = subprocess._fork_exec


def _read_at_start(env):
    """The variables that Python and the C library read only once. A fork has the server's."""
    prefixes = ("PYTHON", "LD_", "LANG", "LC_", "TZ")
    return {name: text for name, text in env.items() if name.startswith(prefixes)}


class Order(NamedTuple):
    """What a spare is to become. Its stdin, stdout and stderr travel beside this."""

    argv: list
    env: dict
    cwd: str
    umask: int
    limits: dict
    ignored: set
    blocked: set


class Starter:
    """Has a `fork_exec` to stand for that of `subprocess`. `take_spare` gives a socket, or None."""

    def __init__(self, take_spare, servers_env):
        self._take_spare = take_spare
        self._fixed = _read_at_start(servers_env)

    def fork_exec(self, *arguments):
        argv, _, _, kept_fds, cwd, env, stdin, _, _, stdout, _, stderr = arguments[:12]
        new_session, _, *user, umask, preexec = arguments[15:22]
        argv, cwd = list(map(os.fsdecode, argv)), Path(os.fsdecode(cwd or ".")).absolute()
        env = os.environ if env is None else dict(os.fsdecode(it).split("=", 1) for it in env)
        is_ours = argv[0] == COMMAND or argv[:4] in _MODULES
        # `subprocess` always keeps one descriptor, for the error of the exec.
        is_plain = new_session and len(kept_fds) == 1 and {*user, preexec} == {None}
        can_fork = is_ours and is_plain and cwd.is_dir() and _read_at_start(env) == self._fixed
        if not (spare := can_fork and self._take_spare()):
            return _real_fork_exec(*arguments)
        order = Order(
            argv,
            dict(env),
            str(cwd),
            _own_umask() if umask < 0 else umask,
            {number: resource.getrlimit(number) for number in _LIMITS},
            {each for each in signal.valid_signals() if signal.getsignal(each) == signal.SIG_IGN},
            signal.pthread_sigmask(signal.SIG_BLOCK, []),
        )
        stdio = [own if fd < 0 else fd for own, fd in enumerate((stdin, stdout, stderr))]
        with spare:
            socket.send_fds(spare, [b"."], stdio)
            spare.sendall(pickle.dumps(tuple(order)))
            return int(spare.recv(16))


def _own_umask():
    """`os.umask` would change it for a moment, under the feet of other threads."""
    return int(Path("/proc/self/status").read_text().split("Umask:")[1].split()[0], 8)


def _is_supported():
    """Whether a process can choose what `/proc` shows of it, which is where sweeps read tags."""
    size = ctypes.c_uint()
    with suppress(AttributeError, OSError):  # Only Linux has the call, and not in every build.
        _prctl(_PR_SET_MM, _PR_SET_MM_MAP_SIZE, ctypes.addressof(size))
    return size.value == _LAYOUT.size


@contextmanager
def open_fork_server(env):
    """Yield a replacement for `subprocess._fork_exec`. The server runs with this environment."""
    if not _is_supported():
        yield _real_fork_exec
        return
    server, theirs = socket.socketpair()
    lock = threading.Lock()

    def take_spare():
        ours, spares = socket.socketpair()
        with lock, spares:
            _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # The server makes it an orphan, for us to adopt.
            try:
                socket.send_fds(server, [b"."], [spares.fileno()])
                assert server.recv(1), "the fork server has died"
            finally:
                _prctl(_PR_SET_CHILD_SUBREAPER, 0)
        return ours

    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", __file__], stdin=theirs, env=env, start_new_session=True
        )
    with process, server:
        yield Starter(take_spare, env).fork_exec


def _prctl(*arguments):
    if _libc.prctl(*map(ctypes.c_ulong, (*arguments, 0, 0, 0)[:5])):
        raise OSError(ctypes.get_errno(), "prctl has failed")


def _import_the_programs():
    package = importlib.import_module("kandev_trio.cli")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    for name in ("kandev_trio.agentctl.server", "kandev_trio.gateway.server", "tomllib"):
        importlib.import_module(name)
    _compile_the_values()
    gc.freeze()  # A collection in a fork would otherwise copy every page of what was imported.


def _compile_the_values():
    """A process compiles each value's class and codec on first use, at a third of a short life."""
    from kandev_trio.protocol import codec, values

    for cls in values._frozen_types:
        if cls.__module__.startswith("kandev_trio") and attrs.has(cls):
            with suppress(TypeError, StructureHandlerNotFoundError):  # It is never read as JSON.
                codec._plain_hook(cls)
                codec._compiled(cls, codec._quick)
                if cls.__module__.endswith((".requests", ".config")):
                    codec._compiled(cls, codec._converter(strict=True, detailed=True))


def _serve():
    """Make spares until the tests hang up. This returns only in a spare, with its socket."""
    with socket.socket(fileno=os.dup(0)) as tests:
        while fds := socket.recv_fds(tests, 1, 1)[1]:
            if (parent := os.fork()) == 0:
                if os.fork() == 0:
                    return socket.socket(fileno=fds[0])
                os._exit(0)
            os.close(fds[0])
            os.waitpid(parent, 0)
            tests.send(b".")
    os._exit(0)


def _await_order(caller):
    """Be a spare. This returns once the process is ready to run its program, with the arguments."""
    if not (stdio := socket.recv_fds(caller, 1, 3)[1]):
        os._exit(0)  # The caller has ended, and never needed us.
    with caller.makefile("rb") as stream:
        order = Order(*pickle.load(stream))
    spares = []
    if order.argv[:4] != _AGENTCTL:
        ours, theirs = socket.socketpair()
        if os.fork() == 0:
            for fd in (*stdio, caller.detach(), ours.detach()):
                os.close(fd)
            return _await_order(theirs)
        theirs.close()
        spares.append(ours)
    subprocess._fork_exec = Starter(lambda: spares and spares.pop(), os.environ).fork_exec
    _become(order, stdio)
    with caller:
        caller.send(b"%d" % os.getpid())
    return order.argv


def _become(order, stdio):
    os.setsid()
    os.chdir(order.cwd)
    os.umask(order.umask)
    os.environ.clear()
    os.environ.update(order.env)
    for number, limits in order.limits.items():
        resource.setrlimit(number, limits)
    for number in order.ignored:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, order.blocked)
    for target, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(stdio[target], target)
        os.close(stdio[target])
        old = getattr(sys, name)  # It remembers what kind of file it was opened on.
        file = open(target, old.mode + "b", closefd=False)  # noqa: SIM115
        by_line = name == "stderr" or file.isatty()
        stream = io.TextIOWrapper(file, old.encoding, old.errors, "\n", line_buffering=by_line)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    shebang = [sys.executable] if order.argv[0] == COMMAND else []
    _show_in_proc(shebang + order.argv, [f"{name}={text}" for name, text in order.env.items()])


def _show_in_proc(*lists):
    """Point the kernel at new arguments and a new environment. See PR_SET_MM_MAP(2const)."""
    bounds = []
    for words in lists:
        data = b"".join(os.fsencode(word) + b"\0" for word in words)
        start = _libc.malloc(len(data))  # Never freed: `/proc` is read until the very end.
        ctypes.memmove(start, data, len(data))
        bounds += [start, start + len(data)]
    stat = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    # The call sets these too. They are numbered as in proc_pid_stat(5).
    *segments, stack = (int(stat[field - 3]) for field in (26, 27, 45, 46, 47, 28))
    layout = ctypes.create_string_buffer(_LAYOUT.size)
    heap_end = _libc.sbrk(ctypes.c_long(0))
    _LAYOUT.pack_into(layout, 0, *segments, heap_end, stack, *bounds, 0, 0, -1)
    _prctl(_PR_SET_MM, _PR_SET_MM_MAP, ctypes.addressof(layout), len(layout))


def _run(argv):
    """Run the program, and return what it gives to `sys.exit`."""
    sys.argv = argv if argv[0] == COMMAND else argv[3:]
    try:
        if argv[0] == COMMAND:
            runpy.run_path(COMMAND, run_name="__main__")
        else:
            runpy.run_module(argv[3], run_name="__main__", alter_sys=True)
    except SystemExit as leaving:
        return leaving.code or 0
    return 0


def _skip_the_teardown():
    """Python's last step frees every module, for which a fork must first copy every page."""
    if isinstance(status, int):
        with suppress(OSError, ValueError):  # Then Python reports it, in its own way.
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)


if __name__ == "__main__":
    status = None
    atexit.register(_skip_the_teardown)  # The first to be registered runs last.
    _import_the_programs()
    status = _run(_await_order(_serve()))
    sys.exit(status)
