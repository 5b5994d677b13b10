"""Runs the `kandev-trio` command without paying for Python's start each time.

A short command spends most of its time on imports. So a server imports the command line once, and
forks for each command. The child is a process like any other, with its own session, environment,
folder and stdio, and it leaves through Python's usual exit. A daemon that it starts is spawned.

Two things differ from a spawned command. What Python reads only as it starts is the server's, and
so is all that `/proc` shows of its arguments and environment. See `ForkServer.can_run` and `home`.
"""

import gc
import importlib
import os
import pkgutil
import signal
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe

# Python and the C library read these as they start, and the sweep reads its tag from `/proc`.
_FIXED_AT_START = ("PYTHON", "LD_", "LANG", "LC_", "TZ", "KANDEV_TRIO_EXECUTION")


class ForkServer:
    """The tests' end of a server. Its `home` is the HOME that `/proc` shows for every fork."""

    def __init__(self, home, env):
        self.home = home
        self._fixed = _fixed_at_start(env)
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=env | {"HOME": str(home)},
                start_new_session=True,
            )
        self.pid = self._process.pid

    def can_run(self, env):
        """Whether a fork would behave as a command that was spawned with this environment."""
        return _fixed_at_start(env) == self._fixed

    def fork(self, argv, *, stdio, cwd, env):
        """Start a command whose stdin, stdout and stderr are the three files named by `stdio`."""
        return Fork(self, self.ask("fork", (argv, stdio, cwd, env)))

    def ask(self, verb, argument):
        self._connection.send((verb, argument))
        return self._connection.recv()

    def close(self):
        self._connection.close()
        self._process.kill()
        self._process.wait()


class Fork:
    """A forked command, with the part of `subprocess.Popen`'s interface that tests use."""

    def __init__(self, server, pid):
        self._server = server
        self.pid = pid
        self.returncode = None

    def poll(self):
        return self._reap("poll")

    def wait(self):
        return self._reap("wait")

    def send_signal(self, how):
        if self.poll() is None:  # The server reaps only when asked, so the pid is still this one's.
            os.kill(self.pid, how)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _reap(self, verb):
        if self.returncode is None:
            self.returncode = self._server.ask(verb, self.pid)
        return self.returncode


def _fixed_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(_FIXED_AT_START)}


def _import_the_command_line():
    package = importlib.import_module("kandev_trio.cli")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)
    gc.freeze()  # A collection in a fork would otherwise copy every page of what was imported.


def _serve(connection):
    """Answer requests until the tests hang up. This returns only in a fork, with its command."""
    while True:
        try:
            verb, argument = connection.recv()
        except EOFError:
            sys.exit()
        if verb == "fork":
            if (pid := os.fork()) == 0:
                return argument
            connection.send(pid)
        else:
            ended, status = os.waitpid(argument, os.WNOHANG if verb == "poll" else 0)
            connection.send(os.waitstatus_to_exitcode(status) if ended else None)


def _become(argv, stdio, cwd, env):
    os.setsid()
    for target, path in enumerate(stdio):
        opened = os.open(path, os.O_WRONLY if target else os.O_RDONLY)
        os.dup2(opened, target)
        os.close(opened)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = argv


if __name__ == "__main__":
    from kandev_trio.cli.main import main

    _import_the_command_line()
    with Connection(int(sys.argv[1])) as tests:
        command = _serve(tests)
    _become(*command)
    sys.exit(main())
